"""Arguments to try a kernel on: those that are given, else its `example`, else random ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilec import dtypes
from tilec.builder import Instance
from tilec.dtypes import DType
from tilec.errors import ArgumentError
from tilec.kernel import Kernel
from tilec.runtime import arguments
from tilec.runtime.constants import choose_constants, describe_tensors
from tilec.runtime.scalars import Number, checked_scalar
from tilec.signature import Constant, Signature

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
    instance = kernel.builder.instance(constants)
    signature = instance.signature
    values = arguments.given_values(declaration, signature, named)
    values = _unstated_scalars(signature, values) | values
    values |= _unstated_sizes(signature, arguments.integers_in(values), tensors)
    origins = {}
    for position, tensor in enumerate(arguments.tensors_of(signature)):
        name = tensor.name
        if name in tensors:
            origins[name] = "given"
        elif name in signature.example:
            origins[name] = "from the example"
            tensors[name] = np.array(signature.example[name]).astype(tensor.dtype.numpy)
        elif tensor.access != "out":
            origins[name] = "random"
            shape = arguments.row_major(tensor, arguments.integers_in(values)).shape
            tensors[name] = random_array(np.random.default_rng([seed, position]), shape, tensor.dtype)
    return Inputs(instance, {**constants, **values}, tensors, origins)


def random_array(generator: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    try:
        if not dtype.is_float:
            return generator.integers(0, min(_INTEGERS_BELOW, dtype.limits[1] + 1), shape).astype(dtype.numpy)
        normal = generator.normal(_MEAN, 1, shape)
    except ValueError:
        raise ArgumentError(f"a tensor of the shape {shape} is too large for any memory") from None
    return np.asarray(np.abs(normal) if dtype is dtypes.f8e8m0 else normal).astype(dtype.numpy)


def _unstated_scalars(signature: Signature, given: Mapping[str, Number]) -> dict[str, Number]:
    found = {}
    for scalar in arguments.scalars_of(signature):
        if scalar.name not in given:
            value = signature.example.get(scalar.name, scalar.default)
            if value is None:
                raise ArgumentError(
                    f"`{scalar.name}` has no default and no `example` value",
                    scalar.place,
                    f"pass -D {scalar.name}=VALUE",
                )
            found[scalar.name] = checked_scalar(scalar.name, value, scalar.dtype, scalar.place)
    return found


def _unstated_sizes(
    signature: Signature, given: Mapping[str, int], tensors: Mapping[str, np.ndarray]
) -> dict[str, int]:
    """From the files' shapes, else the example's sizes, else the shapes of the example's tensors."""
    shapes = {name: array.shape for name, array in tensors.items()}
    known = {**given, **arguments.solve_sizes(signature, shapes, given)}
    example = signature.example
    known = {name: int(example[name]) for name in signature.sizes if name in example} | known
    shapes = {
        t.name: np.shape(example[t.name]) for t in arguments.tensors_of(signature) if t.name in example
    } | shapes
    known |= arguments.solve_sizes(signature, shapes, known)
    return {name: known.get(name, UNSTATED_SIZE) for name in signature.sizes}
