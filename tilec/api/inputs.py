"""Arguments to try a kernel on: those that are given, else its `example`, else random ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilec import dtypes
from tilec.abi.signature import Constant
from tilec.api.compile_cache import Instance
from tilec.api.kernel import Kernel
from tilec.dtypes import DType
from tilec.errors import ArgumentError
from tilec.reference.elementwise import cast
from tilec.runtime.binding import arguments
from tilec.runtime.binding.constants import choose_constants, describe_tensors
from tilec.runtime.binding.examples import with_example

Results = dict[str, np.ndarray]  # the `out` and `inout` tensors after a run

UNSTATED_SIZE = 32  # small enough to simulate at rank 4
_MEAN = 0.25  # not 0, where a term that is dropped or counted twice would hide in the noise
_INTEGERS_BELOW = 16


@dataclass(frozen=True)
class Inputs:
    instance: Instance
    numbers: Mapping[str, Constant]  # the constants that were set or read off, all scalars and all sizes
    tensors: Mapping[str, np.ndarray]
    origins: Mapping[str, str]  # where each tensor came from, in words

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.numbers, **self.tensors}

    def function_arguments(self) -> dict[str, Any]:
        """For the kernel's IR, in order, with zeros for a missing tensor and a copy of a written one."""
        signature, values = self.instance.signature, self.arguments
        for tensor in arguments.tensors_of(signature):
            if tensor.name not in values:
                shape = arguments.row_major(tensor, arguments.integers_in(values)).shape
                values[tensor.name] = np.zeros(shape, tensor.dtype.numpy)
            elif tensor.access != "in":
                values[tensor.name] = values[tensor.name].copy()
        return {name: values[name] for name in signature.argument_names}

    def run(self, kernel: Kernel) -> Results:
        """The inputs stay as they are."""
        written = [
            tensor for tensor in arguments.tensors_of(self.instance.signature) if tensor.access != "in"
        ]
        copies = {t.name: self.tensors[t.name].copy(order="K") for t in written if t.name in self.tensors}
        returned = kernel(**self.arguments | copies)
        outs = [tensor.name for tensor in written if tensor.access == "out"]
        return copies | dict(zip(outs, [returned] if len(outs) == 1 else returned or ()))


def complete_inputs(kernel: Kernel, named: Mapping[str, Any], seed: int) -> Inputs:
    declaration = kernel.declaration
    arrays = describe_tensors(declaration, named)
    tensors = {name: named[name] for name in arrays}
    for name, tensor in tensors.items():
        if not isinstance(tensor, np.ndarray):
            raise ArgumentError(f"`{name}` must be a NumPy array here, not {type(tensor).__name__}")
    constants = choose_constants(declaration, named, arrays)
    instance = kernel.kernel_cache.instance(constants)
    signature = instance.signature
    known, examples = with_example(signature, arguments.given_values(declaration, signature, named), arrays)
    for scalar in arguments.scalars_of(signature):
        if scalar.name not in known:
            raise ArgumentError(
                f"`{scalar.name}` has no default and no `example` value",
                scalar.place,
                f"pass -D {scalar.name}=VALUE",
            )
    values = {scalar.name: known[scalar.name] for scalar in arguments.scalars_of(signature)}
    values |= {name: known.get(name, UNSTATED_SIZE) for name in signature.sizes}
    origins = {}
    for position, tensor in enumerate(arguments.tensors_of(signature)):
        name = tensor.name
        if name in tensors:
            origins[name] = "given"
        elif name in examples:
            origins[name] = "from the example"
            tensors[name] = _example_array(signature.example[name], tensor.dtype)
        elif tensor.access != "out":
            origins[name] = "random"
            shape = arguments.row_major(tensor, arguments.integers_in(values)).shape
            tensors[name] = random_array(np.random.default_rng([seed, position]), shape, tensor.dtype)
    return Inputs(instance, {**constants, **values}, tensors, origins)


def rounded_array(array: np.ndarray, source: DType, result: DType) -> np.ndarray:
    """The language's `.to`, to a float type."""
    if source is result:
        return array
    with np.errstate(all="ignore"):
        return np.asarray(cast(array, source, result))


def rounded_number(number: int | float, dtype: DType) -> float:
    """The language's `.to`, to a float type, in one rounding even for an integer that f64 cannot hold."""
    if isinstance(number, int) and dtype is not dtypes.f64 and (excess := number.bit_length() - 53) > 0:
        kept, lost = divmod(number, 1 << excess)
        number = (kept | bool(lost)) << excess  # to odd, which leaves a trace for the narrower rounding
    try:
        wide = float(number)
    except OverflowError:
        wide = math.inf if number > 0 else -math.inf
    return float(rounded_array(np.array(wide), dtypes.f64, dtype))


def _example_array(nested: Any, dtype: DType) -> np.ndarray:
    """Number by number: NumPy would first find one type for them all, which can round them."""
    numbers = np.array(nested, object)
    typed = [rounded_number(number, dtype) if dtype.is_float else number for number in numbers.flat]
    return np.array(typed, dtype.numpy).reshape(numbers.shape)


def random_array(generator: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    try:
        if not dtype.is_float:
            return generator.integers(0, min(_INTEGERS_BELOW, dtype.limits[1] + 1), shape).astype(dtype.numpy)
        normal = generator.normal(_MEAN, 1, shape)
    except ValueError:
        raise ArgumentError(f"a tensor of the shape {shape} is too large for any memory") from None
    return np.asarray(np.abs(normal) if dtype is dtypes.f8e8m0 else normal).astype(dtype.numpy)
