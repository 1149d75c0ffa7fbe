"""The second half of binding a call: every argument checked against the signature, and the sizes solved."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tilec import dtypes
from tilec.abi.signature import Declaration, ScalarParameter, Signature, TensorParameter
from tilec.errors import ArgumentError
from tilec.runtime.binding.scalars import Number, checked_scalar
from tilec.runtime.binding.solving import Equation, solve
from tilec.runtime.frameworks import NUMPY, Array, Framework, dtype_like
from tilec.runtime.frameworks.strided import Strided


@dataclass(frozen=True)
class Binding:
    """A call that fits its kernel, less the addresses."""

    signature: Signature
    values: Mapping[str, Number]  # the scalars and the sizes
    arrays: Mapping[str, Array]  # every tensor
    fresh: tuple[str, ...]  # the `out` tensors that were not passed
    framework: Framework  # of the first tensor; it allocates the fresh ones
    gpu: int | None

    @property
    def given(self) -> dict[str, Array]:
        return {name: array for name, array in self.arrays.items() if name not in self.fresh}

    @property
    def written(self) -> list[str]:
        return [tensor.name for tensor in tensors_of(self.signature) if tensor.access != "in"]


def tensors_of(signature: Signature) -> list[TensorParameter]:
    return [parameter for parameter in signature.parameters if isinstance(parameter, TensorParameter)]


def scalars_of(signature: Signature) -> list[ScalarParameter]:
    return [parameter for parameter in signature.parameters if isinstance(parameter, ScalarParameter)]


def integers_in(values: Mapping[str, Number]) -> dict[str, int]:
    return {name: value for name, value in values.items() if isinstance(value, int)}


def bind(
    declaration: Declaration, signature: Signature, named: Mapping[str, object], given: Mapping[str, Array]
) -> Binding:
    """`named` holds all the arguments, and `given` describes the tensors among them."""
    values = given_values(declaration, signature, named)
    for parameter in signature.parameters:
        if parameter.name in given and isinstance(parameter, TensorParameter):
            _check_array(parameter, given[parameter.name])
        elif isinstance(parameter, ScalarParameter) and parameter.default is not None:
            default = checked_scalar(parameter.name, parameter.default, parameter.dtype, parameter.place)
            values.setdefault(parameter.name, default)
        elif parameter.name not in values and getattr(parameter, "access", "in") != "out":
            raise ArgumentError(f"`{signature.name}` needs the argument `{parameter.name}`", parameter.place)
    framework, gpu = _home_of(given)
    shapes = {name: array.strided.shape for name, array in given.items()}
    values |= solve_sizes(signature, shapes, integers_in(values))
    if missing := [name for name in signature.sizes if name not in values]:
        raise ArgumentError(
            f"the size {missing[0]} does not follow from the arguments",
            declaration.place,
            f"pass it by keyword: {missing[0]}=...",
        )
    fresh = {
        tensor.name: Array(row_major(tensor, integers_in(values)), 0, True, framework, gpu)
        for tensor in tensors_of(signature)
        if tensor.name not in given
    }
    for name, array in fresh.items():
        if math.prod(filter(None, array.strided.shape)) * array.strided.dtype.itemsize >= 1 << 62:
            raise ArgumentError(
                f"`{name}` would have the shape {array.strided.shape}, too large for any memory"
            )
    return Binding(signature, values, {**given, **fresh}, tuple(fresh), framework, gpu)


def given_values(
    declaration: Declaration, signature: Signature, named: Mapping[str, object]
) -> dict[str, Number]:
    """The scalars and sizes among the arguments. Any name that the kernel does not have is an error."""
    allowed = [*signature.argument_names, *declaration.constants, *declaration.tunables]
    for name in named:
        if name not in allowed:
            raise ArgumentError(
                f"`{signature.name}` has no parameter, size or `tune` constant named `{name}`",
                declaration.place,
                suggestion(name, allowed),
            )
    values = {
        scalar.name: checked_scalar(scalar.name, named[scalar.name], scalar.dtype, scalar.place)
        for scalar in scalars_of(signature)
        if scalar.name in named
    }
    for name in signature.sizes:
        if name in named:
            values[name] = checked_scalar(name, named[name], dtypes.i64, declaration.place)
            if values[name] < 0:
                raise ArgumentError(f"the size {name} cannot be negative: {values[name]}", declaration.place)
    return values


def suggestion(name: str, choices: Collection[str]) -> str | None:
    if close := difflib.get_close_matches(name, list(choices), n=1):
        return f"did you mean `{close[0]}`?"
    return f"it has {', '.join(choices)}" if choices else None


def solve_sizes(
    signature: Signature, shapes: Mapping[str, tuple[int, ...]], integers: Mapping[str, int]
) -> dict[str, int]:
    """The sizes that follow from these tensors' shapes, which are checked as far as the sizes are known."""
    tensors = {tensor.name: tensor for tensor in tensors_of(signature)}
    for name, shape in shapes.items():
        if len(shape) != len(tensors[name].shape):
            raise ArgumentError(
                f"`{name}` must have rank {len(tensors[name].shape)}, as {_type_text(tensors[name])}, "
                f"but its shape is {shape}",
                tensors[name].place,
            )
    equations = [
        Equation(name, axis, dimension, length)
        for name, shape in shapes.items()
        for axis, (dimension, length) in enumerate(zip(tensors[name].shape, shape))
    ]
    known = dict(integers)
    sources = solve(equations, known, signature.sizes)
    for equation in equations:
        if problem := _mismatch(equation, known, sources):
            tensor = tensors[equation.tensor]
            raise ArgumentError(
                f"`{tensor.name}` is {_type_text(tensor)} but has the shape {shapes[tensor.name]}: {problem}",
                tensor.place,
            )
    return {name: known[name] for name in sources}


def _mismatch(equation: Equation, known: Mapping[str, int], sources: Mapping[str, Equation]) -> str | None:
    dimension = equation.dimension
    if unknown := sorted(name for name in dimension.symbols if name not in known):
        line = dimension.linear_in(unknown[0]) if len(unknown) == 1 else None
        if line is None or line[0].evaluate(known) == 0:
            return None
        return f"no size {unknown[0]} makes {dimension} equal {equation.length}"
    expected = dimension.evaluate(known)
    if expected == equation.length:
        return None
    reasons = [
        f"{name} = {known[name]}"
        + (f" from axis {sources[name].axis} of `{sources[name].tensor}`" if name in sources else "")
        for name in sorted(dimension.symbols)
    ]
    return f"axis {equation.axis} should be {expected}" + (
        f", since {' and '.join(reasons)}" if reasons else ""
    )


def row_major(tensor: TensorParameter, integers: Mapping[str, int]) -> Strided:
    shape = [dimension.evaluate(integers) for dimension in tensor.shape]
    if any(length < 0 for length in shape):
        raise ArgumentError(
            f"`{tensor.name}` is {_type_text(tensor)}, and these sizes give it the shape {tuple(shape)}",
            tensor.place,
        )
    return Strided.row_major(tensor.dtype.numpy, shape)


def _type_text(tensor: TensorParameter) -> str:
    return f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]"


def _check_array(tensor: TensorParameter, array: Array) -> None:
    def refuse(problem: str, hint: str | None = None) -> ArgumentError:
        return ArgumentError(f"`{tensor.name}` {problem}", tensor.place, hint)

    strided, size = array.strided, tensor.dtype.bytes
    if strided.dtype != tensor.dtype.numpy:
        raise refuse(f"must hold {tensor.dtype}, not {dtype_like(strided.dtype) or strided.dtype}")
    if strided.is_empty:
        return
    steps = [stride for length, stride in zip(strided.shape, strided.strides) if length > 1]
    if any(offset % size for offset in (array.misalignment, *steps)):
        raise refuse(
            f"is misaligned: its address and strides must be multiples of {size} bytes", "pass a copy"
        )
    if tensor.access != "in" and not array.writable:
        raise refuse("is written by the kernel, but the array is read-only")
    if tensor.access != "in" and strided.overlaps_itself():
        raise refuse(
            f"is written by the kernel, but overlaps itself: its strides are {strided.strides} bytes"
        )


def _home_of(given: Mapping[str, Array]) -> tuple[Framework, int | None]:
    if not given:
        return NUMPY, None
    # One that may be on any GPU goes where the others are.
    placed = {
        name: a for name, a in given.items() if a.framework.places_empty_arrays or not a.strided.is_empty
    }
    first_name, first = next(iter((placed or given).items()))
    for name, array in given.items():
        if array.gpu != first.gpu and (name in placed or first.gpu is None):
            raise ArgumentError(
                f"`{first_name}` is on {_device_text(first)}, but `{name}` is on {_device_text(array)}",
                hint="all the tensors of a call must be on one device",
            )
    return next(iter(given.values())).framework, first.gpu


def _device_text(array: Array) -> str:
    return "the CPU" if array.gpu is None else f"GPU {array.gpu}"
