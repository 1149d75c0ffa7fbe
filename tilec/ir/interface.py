"""How a kernel's function says what its callers must know: in attributes beside `names`, all optional.

    attributes {names = ["x", "eps", "y", "N"], roles = ["in", "in", "out", "size"],
                defaults = {eps = "1e-05"}, example = {N = "1000"}, doc = "…"}

A number, or an example's nested lists, is a string of JSON.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, BytesAttr, DictionaryAttr, ModuleOp, StringAttr, i64
from xdsl.ir import Attribute, SSAValue
from xdsl.utils.exceptions import VerifyException

from tilec.abi.signature import (
    Access,
    Declaration,
    DeclaredParameter,
    ScalarParameter,
    Signature,
    TensorParameter,
)
from tilec.abi.sizes import Size
from tilec.dialects import tile
from tilec.dialects.queries import kernels_in, token_symbols, values_in
from tilec.dialects.syntax import check, place_of
from tilec.dialects.traits import ReadsTensor, WritesTensor
from tilec.dialects.types import TensorType, dtype_of, extents_of, is_scalar, tensor_of
from tilec.dtypes import DType
from tilec.errors import Place
from tilec.frontend.lowering.conversions import fits

SIZE = "size"
_ACCESSES: dict[str, Access] = {"in": "in", "out": "out", "inout": "inout"}


def with_interface(module: ModuleOp, signature: Signature, doc: str = "") -> ModuleOp:
    """A copy of one kernel's module from which its signature can be read back."""
    module = module.clone()
    (kernel,) = kernels_in(module)
    scalars = [p for p in signature.parameters if isinstance(p, ScalarParameter)]
    roles = [p.access if isinstance(p, TensorParameter) else "in" for p in signature.parameters]
    kernel.attributes["roles"] = ArrayAttr(map(StringAttr, [*roles, *[SIZE] * len(signature.sizes)]))
    defaults = {p.name: p.default for p in scalars if p.default is not None}
    for key, values in (("defaults", defaults), ("example", signature.example)):
        if values:
            kernel.attributes[key] = DictionaryAttr({k: StringAttr(json.dumps(v)) for k, v in values.items()})
    if doc:
        kernel.attributes["doc"] = StringAttr(doc)
    return module


def interface_of(kernel: func.FuncOp) -> tuple[Declaration, Signature]:
    """Takes the attributes off. Raises xDSL's VerifyException if they are wrong."""
    name, place = kernel.sym_name.data, place_of(kernel)
    assert place is not None
    arguments = dict(zip(tile.argument_names(kernel), kernel.args))
    stated = kernel.attributes.pop("roles", None)
    roles = (
        dict(zip(arguments, _strings(stated, "roles", len(arguments)))) if stated else _roles_in(arguments)
    )
    sizes = tuple(name for name, role in roles.items() if role == SIZE)
    check(
        list(arguments)[len(arguments) - len(sizes) :] == list(sizes), "the sizes must be the last arguments"
    )
    for size in sizes:
        check(arguments[size].type == i64, f"the size `{size}` must be an i64")
    defaults, example = (_numbers(kernel.attributes.pop(key, None), key) for key in ("defaults", "example"))
    parameters = tuple(
        _parameter(name, value, roles[name], defaults.pop(name, None), place)
        for name, value in arguments.items()
        if name not in sizes
    )
    check(not defaults, f"`defaults` has `{next(iter(defaults), '')}`, which is no parameter")
    for key, value in example.items():
        check(key in arguments, f"`example` has `{key}`, which is no argument")
        rank = 0 if is_scalar(arguments[key]) else len(tensor_of(arguments[key]).shape)
        _check_numbers(value, dtype_of(arguments[key]), rank, f"the example's `{key}`")
        check(key not in sizes or value >= 0, f"the example's size `{key}` is negative")
    declared = tuple(
        DeclaredParameter(p.name, p.access, p.dtype.name, p.shape)
        if isinstance(p, TensorParameter)
        else DeclaredParameter(p.name, "in", p.dtype.name, None)
        for p in parameters
    )
    doc = text_of(kernel.attributes.pop("doc", StringAttr("")), "doc")
    extents = (e for value in values_in(kernel) for e in extents_of(value) if isinstance(e, Size))
    symbols = frozenset(symbol for extent in extents for symbol in extent.symbols)
    return (
        Declaration(name, doc, place, {}, (), declared),
        Signature(name, parameters, sizes, symbols, {}, example, {}, token_symbols(kernel)),
    )


def text_of(attribute: Attribute, what: str) -> str:
    if isinstance(attribute, BytesAttr):  # as xDSL parses a string that has an escape and is not ASCII
        return attribute.data.decode(errors="replace")
    if not isinstance(attribute, StringAttr):
        raise VerifyException(f"`{what}` takes strings, not {attribute}")
    return attribute.data


def names_of(kernel: func.FuncOp) -> list[str]:
    return _strings(kernel.attributes.get("names"), "names", len(kernel.args))


def _strings(attribute: Attribute | None, what: str, count: int) -> list[str]:
    if not isinstance(attribute, ArrayAttr) or len(attribute) != count:
        raise VerifyException(f"the attribute `{what}` must list a string for each of the {count} arguments")
    return [text_of(item, what) for item in attribute.data]


def _numbers(attribute: Attribute | None, what: str) -> dict[str, Any]:
    if attribute is None:
        return {}
    if not isinstance(attribute, DictionaryAttr):
        raise VerifyException(f'`{what}` must be a dictionary, as in {{N = "1000"}}')
    try:
        return {name: json.loads(text_of(value, what)) for name, value in attribute.data.items()}
    except (ValueError, RecursionError) as error:
        raise VerifyException(f"a value of `{what}` is no JSON: {error}") from None


def _check_numbers(value: Any, dtype: DType, rank: int, what: str) -> None:
    numbers = np.array(value, object)
    check(numbers.ndim == rank or (not numbers.size and rank), f"{what} must have rank {rank}")
    for number in numbers.flat:
        check(
            isinstance(number, int | float) and fits(number, dtype),
            f"{what} has {number!r}, which is no {dtype}",
        )


def _roles_in(arguments: Mapping[str, SSAValue]) -> dict[str, str]:
    """A tensor is `out` if it is only stored to. The sizes are the last i64 that dimensions mention."""
    roles: dict[str, str] = {}
    for name, value in arguments.items():
        reads, writes = (
            any(x.operation.has_trait(t) for x in value.uses) for t in (ReadsTensor, WritesTensor)
        )
        roles[name] = "in" if is_scalar(value) or not writes else "inout" if reads else "out"
    tensors = (tensor_of(value) for value in arguments.values() if isinstance(value.type, TensorType))
    mentioned = {symbol for tensor in tensors for size in tensor.shape for symbol in size.symbols}
    for name in reversed(list(arguments)):
        if name not in mentioned or arguments[name].type != i64:
            break
        roles[name] = SIZE
    return roles


def _parameter(
    name: str, value: SSAValue, role: str, default: Any, place: Place
) -> TensorParameter | ScalarParameter:
    check(role in _ACCESSES, f"the role of `{name}` is {role!r}, and must be in, out, inout or size")
    if is_scalar(value):
        check(role == "in", f"the scalar `{name}` cannot be {role}")
        if default is not None:
            _check_numbers(default, dtype_of(value), 0, f"the default of `{name}`")
        return ScalarParameter(name, dtype_of(value), default, place)
    check(default is None, f"the tensor `{name}` cannot have a default")
    return TensorParameter(name, _ACCESSES[role], dtype_of(value), tensor_of(value).shape, place)
