"""A call on JAX's arrays, made as an operation of XLA's, traced or not.

XLA then owns the outputs and the workspace, and calls back on its own stream when the inputs are ready. Its
arrays never change: a tensor that is passed and written comes back as a new array, which XLA starts as a copy
unless the old one is no longer needed.
"""

from __future__ import annotations

import collections
import importlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilec.errors import ArgumentError, DeviceError, Error
from tilec.runtime.binding.arguments import Binding, tensors_of
from tilec.runtime.call import Runner, returned_as_one
from tilec.runtime.frameworks import NUMPY, WIDEST_ACCESS, dlpack
from tilec.runtime.frameworks.jax import Jax
from tilec.runtime.frameworks.strided import Strided
from tilec.runtime.gpu import InPlaceRunner
from tilec.runtime.gradients import Derive
from tilec.runtime.xla_gradients import differentiable


def jax_in(binding: Binding) -> Jax | None:
    frameworks = (array.framework for array in binding.arrays.values())
    return next((framework for framework in frameworks if isinstance(framework, Jax)), None)


def _as_buffers(binding: Binding) -> Binding:
    """XLA hands over a row-major copy of a NumPy array, whatever its own strides are."""
    arrays = {
        name: replace(
            array, strided=Strided.row_major(array.strided.dtype, array.strided.shape), misalignment=0
        )
        for name, array in binding.arrays.items()
    }
    return replace(binding, arrays=arrays)


class XlaCall:
    """Stands in for a PreparedCall. It returns the `inout` tensors too, in the order of the parameters."""

    def __init__(
        self,
        framework: Jax,
        binding: Binding,
        names: Sequence[str],
        runner_for: Callable[[Binding], Runner],
        derive: Derive,
    ) -> None:
        self._jax = jax = framework.module
        self._binding = binding = _as_buffers(binding)
        self._runner_for = runner_for
        self._given = list(binding.given)
        self._positions = [names.index(name) for name in self._given]
        self._check_tensors()
        runner = runner_for(binding)  # now, so that its errors are raised as themselves
        self._runners: dict[Hashable, Runner] = {(binding.gpu, *[0] * len(binding.arrays)): runner}
        schedule = runner.schedule if isinstance(runner, InPlaceRunner) else None
        self._workspace_bytes = schedule.workspace_bytes if schedule else 0
        self._can_fail_late = schedule is None or schedule.report is not None
        self._failures: collections.deque[Error] = collections.deque(maxlen=16)
        written = [binding.arrays[name].strided for name in binding.written]
        # In rows, because XLA's lengths may have 32 bits.
        workspace = jax.ShapeDtypeStruct((-(-self._workspace_bytes // 256), 256), np.uint8)
        operation = importlib.import_module("jax.experimental.buffer_callback").buffer_callback(
            self._run,
            [*(jax.ShapeDtypeStruct(strided.shape, strided.dtype) for strided in written), workspace],
            has_side_effect=not written,
            vmap_method="sequential",
            input_output_aliases={
                self._given.index(name): number
                for number, name in enumerate(binding.written)
                if name in self._given
            },
        )
        if written:
            operation = differentiable(jax, operation, binding, derive)
        # A kernel that writes nothing still needs a result to wait for.
        self._operation = jax.jit(lambda *arrays: operation(*arrays)[: max(len(written), 1)])

    def _check_tensors(self) -> None:
        for tensor in tensors_of(self._binding.signature):
            array = self._binding.arrays[tensor.name]
            is_constant = array.framework is NUMPY and tensor.access == "in"
            if tensor.name in self._given and not (isinstance(array.framework, Jax) or is_constant):
                raise ArgumentError(
                    f"`{tensor.name}` must be a JAX array, as others of this call are",
                    tensor.place,
                    "jax.numpy.from_dlpack converts it",
                )
            if self._jax.dtypes.canonicalize_dtype(array.strided.dtype) != array.strided.dtype:
                raise ArgumentError(
                    f"`{tensor.name}` holds {tensor.dtype}, which JAX would narrow to 32 bits",
                    tensor.place,
                    'jax.config.update("jax_enable_x64", True)',
                )

    def __call__(self, arguments: list[Any], addresses: Sequence[int], underived: object = None) -> Any:
        try:
            results = self._operation(*[arguments[position] for position in self._positions])
            if self._can_fail_late:
                self._jax.block_until_ready(results)
        except (RuntimeError, ValueError) as error:  # XLA keeps only the text of what the callback raised
            for failure in reversed(list(self._failures)):
                if str(failure) in str(error):
                    raise failure from None
            raise
        return returned_as_one(results[: len(self._binding.written)])

    def _run(self, context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        try:
            self._run_on_buffers(context, outputs, inputs)
        except Error as error:
            self._failures.append(error)
            raise

    def _run_on_buffers(self, context: Any, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        binding = self._binding
        buffers = dict(zip(self._given, inputs)) | dict(zip(binding.written, outputs))
        exported = [dlpack.export(buffers[name]) for name in binding.arrays]
        addresses = tuple(int(tensor.address) for tensor in exported)
        # Tracing could only guess at these.
        gpu, misalignments = exported[0].gpu, [address % WIDEST_ACCESS for address in addresses]
        if (key := (gpu, *misalignments)) not in self._runners:
            arrays = {
                name: replace(array, gpu=gpu, misalignment=misalignment)
                for (name, array), misalignment in zip(binding.arrays.items(), misalignments)
            }
            self._runners[key] = self._runner_for(replace(binding, arrays=arrays, gpu=gpu))
        runner = self._runners[key]
        if not isinstance(runner, InPlaceRunner):
            return runner(addresses)
        if runner.schedule.workspace_bytes > self._workspace_bytes:
            raise DeviceError(
                f"`{binding.signature.name}` was traced for another device than GPU {gpu}",
                hint="trace it under `jax.default_device`",
            )
        workspace = int(dlpack.export(outputs[-1]).address) if self._workspace_bytes else 0
        runner.enqueue(addresses, workspace, context.stream)
