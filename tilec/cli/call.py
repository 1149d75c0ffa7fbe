"""The call of one kernel, as the command line of `run`, `bench`, `tune`, `explain` or `bisect` states it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

import tilec
from tilec.abi.signature import Constant
from tilec.api.inputs import Inputs
from tilec.cli.inputs import gather_inputs, read_arguments
from tilec.cli.options import definitions_option, load_kernels, split_pairs, target_option
from tilec.runtime import driver


@dataclass(frozen=True)
class Call:
    file: str
    files: Mapping[str, str]  # of the tensors
    name: str | None
    definitions: Mapping[str, Constant]
    target: str | None

    def kernel(self, pipeline: tilec.Pipeline | None = None) -> tilec.Kernel:
        kernels = load_kernels(self.file, self.name)
        main = next((kernel for kernel in kernels if kernel.name == Path(self.file).stem), kernels[-1])
        return main.using(target=self.target, pipeline=pipeline)

    def given_arguments(self, kernel: tilec.Kernel) -> dict[str, Any]:
        with kernel.kernel_cache.quoting_source():
            return read_arguments(kernel, self.definitions, self.files)[0]

    def inputs(self, kernel: tilec.Kernel, seed: int = 0) -> Inputs:
        """What is not given comes from the kernel's `example`, or is random."""
        with kernel.kernel_cache.quoting_source():
            return gather_inputs(kernel, self.definitions, self.files, seed)

    def on(self, device: driver.Device) -> str:
        return f"{device.name}, as {self.target or device.target}"

    def choose_backend(self, backend: str | None) -> tuple[str, str]:
        """The backend, and the words that tell the user."""
        if backend == "ref":
            return backend, "ref, the NumPy reference"
        reason = ""
        if backend != "sim":
            try:
                device = driver.opened_device()
                device.check_usable(self.target)
                return "gpu", f"gpu, {self.on(device)}"
            except tilec.DeviceError as error:
                if backend == "gpu":
                    raise
                reason = f", since {error.message}"
        return "sim", f"sim, the simulator, as {self.target or driver.default_target()}{reason}"


def call_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the arguments and the options that state a call. The command gets them as `call`."""

    @click.argument("file")
    @click.argument(
        "files",
        nargs=-1,
        metavar="[NAME=PATH.npy]...",
        callback=lambda _, __, pairs: split_pairs(pairs, "NAME=PATH.npy"),
    )
    @click.option(
        "-k", "--kernel", "name", metavar="KERNEL", help="Default: the one named as the file, or the last."
    )
    @definitions_option
    @target_option
    @functools.wraps(command)
    def with_call(**given: Any) -> None:
        call = Call(*(given.pop(field.name) for field in fields(Call)))
        command(call=call, **given)

    return with_call


def heading(inputs: Inputs, where: str) -> str:
    numbers = ", ".join(f"{name} = {value}" for name, value in inputs.numbers.items())
    return f"{inputs.instance.signature.name}{f' ({numbers})' * bool(numbers)} on {where}"
