"""What `tilec bench` and `tilec tune` share: their options, and the call that those describe."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import click

import tilec
from tilec.abi.signature import Constant
from tilec.api.inputs import Inputs
from tilec.cli.inputs import gather_inputs
from tilec.cli.options import definitions_option, load_kernels, split_pairs, target_option
from tilec.cli.run import main_kernel
from tilec.runtime import driver


def timed_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.argument("file"),
        click.argument(
            "files",
            nargs=-1,
            metavar="[NAME=PATH.npy]...",
            callback=lambda _, __, pairs: split_pairs(pairs, "NAME=PATH.npy"),
        ),
        click.option(
            "-k",
            "--kernel",
            "name",
            metavar="KERNEL",
            help="Default: the one named as the file, or the last.",
        ),
        definitions_option,
        target_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@dataclass(frozen=True)
class TimedCall:
    kernel: tilec.Kernel
    inputs: Inputs
    device: driver.Device

    @property
    def arguments(self) -> dict[str, Any]:
        return self.inputs.arguments

    @property
    def heading(self) -> str:
        numbers = ", ".join(f"{name} = {value}" for name, value in self.inputs.numbers.items())
        target = self.kernel.options.target or self.device.target
        return f"{self.kernel.name}{f' ({numbers})' * bool(numbers)} on {self.device.name}, as {target}"


def timed_call(
    file: str,
    files: Mapping[str, str],
    name: str | None,
    definitions: Mapping[str, Constant],
    target: str | None,
    pipeline: tilec.Pipeline | None = None,
) -> TimedCall:
    kernel = main_kernel(load_kernels(file, name), file).using(target=target, pipeline=pipeline)
    device = driver.device_for_timing(0, target)
    with kernel.kernel_cache.quoting_source():
        return TimedCall(kernel, gather_inputs(kernel, definitions, files, seed=0), device)
