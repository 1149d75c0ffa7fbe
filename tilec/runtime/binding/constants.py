"""The first half of binding a call: names for its arguments, and values for the compile-time parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilec import dtypes
from tilec.abi.signature import Constant, Declaration
from tilec.errors import ArgumentError
from tilec.runtime.binding.scalars import plain_number
from tilec.runtime.binding.solving import Equation, solve
from tilec.runtime.frameworks import Array, describe, dtype_like


def name_arguments(
    declaration: Declaration, positional: Sequence[object], keywords: Mapping[str, object]
) -> dict[str, object]:
    """Every argument under its name, in the order given."""
    names = [parameter.name for parameter in declaration.parameters if parameter.access != "out"]
    if len(positional) > len(names):
        outs = [parameter.name for parameter in declaration.parameters if parameter.access == "out"]
        raise ArgumentError(
            f"`{declaration.name}` takes {len(names)} positional arguments ({', '.join(names)}), "
            f"not {len(positional)}",
            declaration.place,
            f"an `out` tensor is passed by keyword: {outs[0]}=..." if outs else None,
        )
    named = dict(zip(names, positional))
    for name in keywords:
        if name in named:
            raise ArgumentError(f"`{name}` is given both by position and by keyword", declaration.place)
    return named | dict(keywords)


def describe_tensors(declaration: Declaration, named: Mapping[str, object]) -> dict[str, Array]:
    """The tensors that were passed, the inputs first, since they have the first say. `y=None` passes none."""
    tensors = [p for p in declaration.parameters if p.shape is not None and p.name in named]
    return {
        parameter.name: describe(parameter.name, named[parameter.name])
        for parameter in sorted(tensors, key=lambda parameter: parameter.access == "out")
        if (parameter.access != "out" or named[parameter.name] is not None)
        and not (parameter.is_optional and isinstance(named[parameter.name], bool | None))
    }


def choose_constants(
    declaration: Declaration, named: Mapping[str, object], arrays: Mapping[str, Array]
) -> dict[str, Constant]:
    """The constants that are given, or that the arrays show. The other defaults may depend on these."""
    given = {
        name: _constant(declaration, name, named[name])
        for name in (*declaration.constants, *declaration.tunables)
        if name in named and name not in declaration.optional
    }
    given |= {name: True for name in declaration.optional if name in arrays or named.get(name) is True}
    chosen = _types_of(declaration, arrays) | _lengths_of(declaration, named, arrays) | given
    all_defaults = all(repr(value) == repr(declaration.constants.get(name)) for name, value in chosen.items())
    return {} if all_defaults else chosen  # one spelling, so that a call finds what `compile()` built


def _constant(declaration: Declaration, name: str, value: object) -> Constant:
    if isinstance(value, str):
        return value
    if (number := plain_number(value)) is not None:
        return number
    if dtype := value if isinstance(value, dtypes.DType) else dtype_like(value):
        return dtype.name
    raise ArgumentError(
        f"`{name}` is fixed at compile time and cannot be a {type(value).__name__}",
        declaration.place,
        "pass a number, True or False, or the name of a type or a `fn`",
    )


def _types_of(declaration: Declaration, arrays: Mapping[str, Array]) -> dict[str, Constant]:
    type_names = {parameter.name: parameter.type_name for parameter in declaration.parameters}
    found: dict[str, Constant] = {}
    for tensor, array in arrays.items():
        name, dtype = type_names[tensor], dtype_like(array.strided.dtype)
        if name is not None and name in declaration.constants and dtype is not None:
            default = dtypes.BY_NAME.get(str(declaration.constants[name]), dtype)
            # A float32 array leaves `T = tf32` as it is.
            found.setdefault(name, default.name if default.numpy == dtype.numpy else dtype.name)
    return found


def _lengths_of(
    declaration: Declaration, named: Mapping[str, object], arrays: Mapping[str, Array]
) -> dict[str, Constant]:
    shapes = {parameter.name: parameter.shape or () for parameter in declaration.parameters}
    equations = [
        Equation(tensor, axis, dimension, length)
        for tensor, array in arrays.items()
        if len(shapes[tensor]) == len(array.strided.shape)
        for axis, (dimension, length) in enumerate(zip(shapes[tensor], array.strided.shape))
        if dimension is not None
    ]
    known = {name: n for name, value in named.items() if isinstance(n := plain_number(value), int)}
    symbols = {name for equation in equations for name in equation.dimension.symbols}
    solved = solve(equations, known, symbols - shapes.keys() - set(declaration.tunables))
    return {name: known[name] for name in solved if type(declaration.constants.get(name)) is int}
