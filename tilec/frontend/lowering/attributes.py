"""What may follow a dot."""

from __future__ import annotations

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.dialects import tile
from tilec.dialects.types import Axis, Extent, dtype_of, extent_from, extents_of
from tilec.frontend.folding import Number
from tilec.frontend.library import BUILTINS
from tilec.frontend.lowering.conversions import as_type, convert, materialize, own_type
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.operators import offset
from tilec.frontend.lowering.values import Builtin, Operand, Range, Tensor, Value, describe, shape_of
from tilec.frontend.suggestions import suggest

_OF_RANGES = ("start", "stop", "number", "index")
_OF_TENSORS = ("shape", "ndim", "dtype")
_OF_TILES = ("T", "to", "bitcast", *_OF_TENSORS)


def attributes_of(value: Value) -> tuple[str, ...]:
    return _OF_RANGES if isinstance(value, Range) else _OF_TENSORS if isinstance(value, Tensor) else _OF_TILES


def attribute(emit: Emitter, value: Value, name: str) -> Value:
    if isinstance(value, Range):
        if name == "index":
            return offset(emit, value.start, value.step, emit.iota([value.axis], 0))
        if name in _OF_RANGES:
            return getattr(value, name)
        hint = f"a range has {', '.join(f'`.{known}`' for known in _OF_RANGES)} and `len(…)`"
    elif isinstance(value, Tensor):
        if name in _OF_TENSORS:
            return _layout(emit, name, tuple(map(extent_from, value.shape)), value.dtype)
        hint = f"index it to get a tile, as in `{value.name}[…].{name}`" if name in _OF_TILES else None
    elif isinstance(value, Number | SSAValue):
        if name in _OF_TILES:
            return _of_operand(emit, value, name)
        hint = f"it is a function: write `{name}(x, …)`" if name in BUILTINS else suggest(name, _OF_TILES)
    else:
        hint = None
    raise emit.error(f"{describe(value)} has no `.{name}`", hint)


def _of_operand(emit: Emitter, value: Operand, name: str) -> Value:
    if name in _OF_TENSORS:
        return _layout(emit, name, shape_of(value), own_type(value))
    if name == "T":
        return emit.view(value, range(len(extents_of(value)))[::-1]) if isinstance(value, SSAValue) else value
    conversion = convert if name == "to" else _bitcast
    return Builtin(name, lambda emit, dtype: conversion(emit, value, as_type(emit, dtype)))


def _layout(emit: Emitter, name: str, extents: tuple[Extent, ...], dtype: dtypes.DType) -> Value:
    if name != "shape":
        return dtype if name == "dtype" else len(extents)
    return tuple(
        e if isinstance(e, int) else emit.ranges[e] if isinstance(e, Axis) else emit.value_of(e)
        for e in extents
    )


def _bitcast(emit: Emitter, value: Operand, result: dtypes.DType) -> SSAValue:
    if isinstance(value, int) and result.bits >= 8:  # a bit pattern, such as 0x7F800000
        value = materialize(emit, value, dtypes.BY_NAME[f"{'i' if value < 0 else 'u'}{result.bits}"])
    value = materialize(emit, value)
    source = dtype_of(value)
    if source is result:
        return value
    if dtypes.f4e2m1 in (source, result):
        return _repack(emit, value, result)
    if source.bits != result.bits:
        hint = "arithmetic widens narrow types; `.to(…)` narrows them again, and converts values"
        raise emit.error(
            f"`bitcast` keeps the bits: {source} has {source.bits}, {result} has {result.bits}", hint
        )
    return emit.map("bitcast", value, dtype=result)


def _repack(emit: Emitter, value: SSAValue, result: dtypes.DType) -> SSAValue:
    """A `bitcast` to or from f4e2m1, by way of u8."""
    unpacks = result is dtypes.f4e2m1
    if (other := dtype_of(value) if unpacks else result).bits != 8:
        raise emit.error(f"`bitcast` takes two f4e2m1 to or from a type of 8 bits, such as u8, not {other}")
    if not extents_of(value):
        hint = "make it a tile, as in `full([1], x)`" if unpacks else None
        raise emit.error(f"this `bitcast` changes the last extent, and {describe(value)} has none", hint)
    if isinstance(last := extents_of(value)[-1], Axis):
        hint = "take a slice of a constant length, or give the range a `size=` and `pad` the tile"
        raise emit.error(
            f"this `bitcast` changes the last extent, which cannot be the range `{last.name}`", hint
        )
    if unpacks:
        return emit.add(tile.RepackOp(_bitcast(emit, value, dtypes.u8), result)).result
    odd, problem = Size.call("mod", last, 2), f"f4e2m1 packs in pairs, but the last extent, {last}, is odd"
    if odd.constant:
        raise emit.error(problem)
    if odd.constant is None:
        with emit.into(emit.kernel_block):
            is_even = emit.map("eq", emit.value_of(odd), 0)
            emit.add(tile.RequireOp(is_even, problem))
    return _bitcast(emit, emit.add(tile.RepackOp(value, dtypes.u8)).result, result)
