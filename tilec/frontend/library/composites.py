"""Functions that a few others make up: activations, statistics and rearrangements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import cast

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.dialects.types import dtype_of, extents_of
from tilec.frontend.library.elementwise import as_floats
from tilec.frontend.library.reductions import count_along, named_axes, scan
from tilec.frontend.library.registry import builtin, register
from tilec.frontend.library.shapes import reshape, take_along_axis
from tilec.frontend.lowering.conversions import as_operand, as_position, as_tile, convert, materialize
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.operators import arithmetic, select
from tilec.frontend.lowering.prelude import call_prelude
from tilec.frontend.lowering.values import Builtin, Tensor, Value, describe, shape_of

_call = partial(call_prelude, file="composites")


def _one_of(emit: Emitter, keyword: str, value: Value, choices: Sequence[str]) -> Value:
    if value not in choices:
        raise emit.error(f"""`{keyword}` must be "{'" or "'.join(choices)}\"""")
    return value


def _activation(name: str, emit: Emitter, x: Value) -> Value:
    return _call(emit, name, *as_floats(emit, x))


for _name in ("softplus", "silu"):
    register(_name, partial(_activation, _name))


@builtin
def gelu(emit: Emitter, x: Value, *, approximate: Value = "none") -> Value:
    is_exact = _one_of(emit, "approximate", approximate, ("none", "tanh")) == "none"
    return _activation("gelu" if is_exact else "gelu_by_tanh", emit, x)


@builtin
def softmax(emit: Emitter, x: Value, *, axis: Value = -1) -> Value:
    return _call(emit, "softmax", *as_floats(emit, as_tile(emit, x)), axis)


@builtin
def logsumexp(emit: Emitter, x: Value, *, axis: Value = None, keepdims: Value = False) -> Value:
    return _call(emit, "logsumexp", *as_floats(emit, x), axis, keepdims)


@builtin
def var(emit: Emitter, x: Value, *, axis: Value = None, keepdims: Value = False, ddof: Value = 0) -> Value:
    (source,) = as_floats(emit, x)
    count = count_along(emit, source, named_axes(emit, source, axis))
    return _call(emit, "var", source, axis, keepdims, arithmetic(emit, "sub", count, as_operand(emit, ddof)))


@builtin
def std(emit: Emitter, x: Value, *, axis: Value = None, keepdims: Value = False, ddof: Value = 0) -> Value:
    return _call(emit, "deviation", var(emit, x, axis=axis, keepdims=keepdims, ddof=ddof))


@builtin
def cumprod(emit: Emitter, x: Value, *, axis: Value = None, reverse: Value = False) -> Value:
    source = as_tile(emit, x)
    multiply = Builtin("*", lambda emit, a, b: emit.map("mul", a, b))
    return scan(emit, multiply, convert(emit, source, dtype_of(source).wide), axis=axis, reverse=reverse)


@builtin
def flip(emit: Emitter, x: Value, axis: Value = None) -> Value:
    result = as_tile(emit, x)
    extents = extents_of(result)
    for along in named_axes(emit, result, axis):
        last = emit.map("sub", emit.length(extents[along]), 1)
        positions = emit.map("sub", last, emit.iota(extents, along))
        result = cast(SSAValue, take_along_axis(emit, result, positions, along))
    return result


@builtin
def roll(emit: Emitter, x: Value, shift: Value, axis: Value = None) -> Value:
    result = as_tile(emit, x)
    extents = extents_of(result)
    if axis is None and len(extents) > 1:
        if not all(isinstance(extent, int) for extent in extents):
            raise emit.error(f"`roll` of {describe(result)} needs `axis=`")
        return reshape(emit, roll(emit, reshape(emit, result, -1), shift), cast(tuple[int, ...], extents))
    axes = axis if isinstance(axis, tuple) else (axis,)
    shifts = shift if isinstance(shift, tuple) else (shift,) * len(axes)
    if len(shifts) != len(axes):
        raise emit.error("`roll` needs one shift, or one for each axis")
    for amount, one in zip(shifts, axes):
        (along,) = named_axes(emit, result, one)
        length = emit.length(extents[along])
        steps = emit.map("mod", materialize(emit, as_position(emit, amount, "`shift`")), length)
        positions = emit.map("sub", emit.iota(extents, along), steps)
        wrapped = emit.map(
            "select", emit.map("lt", positions, 0), emit.map("add", positions, length), positions
        )
        result = cast(SSAValue, take_along_axis(emit, result, wrapped, along))
    return result


def _triangle(comparison: str, emit: Emitter, x: Value, k: Value = 0) -> Value:
    source = as_tile(emit, x)
    extents = extents_of(source)
    if len(extents) < 2:
        raise emit.error(f"a triangle needs two axes, and this is {describe(source)}")
    rows, columns = (emit.iota(extents, len(extents) - back) for back in (2, 1))
    diagonal = arithmetic(emit, "add", rows, as_position(emit, k, "`k`"))
    nothing = False if dtype_of(source) is dtypes.bool_ else 0
    return select(emit, arithmetic(emit, comparison, columns, diagonal), source, nothing)


register("tril", partial(_triangle, "le"))
register("triu", partial(_triangle, "ge"))


@builtin
def searchsorted(emit: Emitter, a: Value, v: Value, side: Value = "left") -> Value:
    emit.need_stage("`searchsorted`")
    if len(a.shape if isinstance(a, Tensor) else shape_of(a)) != 1:
        raise emit.error(f"`searchsorted` searches a tile or a tensor of rank 1, not {describe(a)}")
    is_right = _one_of(emit, "side", side, ("left", "right")) == "right"
    return _call(emit, "searchsorted", a, as_operand(emit, v), is_right)
