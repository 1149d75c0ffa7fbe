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
    if source.bits == result.bits:
        return _as_type_of_its_width(emit, value, result)
    if dtypes.bool_ in (source, result):
        raise emit.error("a bool has no bits to `bitcast`", "convert it with `.to(…)`")
    _check_last_extent(emit, value, result)
    # The dialect packs unsigned integers, and f4e2m1 into bytes.
    ends = [x if x is dtypes.f4e2m1 else dtypes.BY_NAME[f"u{x.bits}"] for x in (source, result)]
    value = _as_type_of_its_width(emit, value, ends[0])
    for step in (*[dtypes.u8] * (dtypes.f4e2m1 in ends and dtypes.u8 not in ends), ends[1]):
        value = emit.add(tile.RepackOp(value, step)).result
    return _as_type_of_its_width(emit, value, result)


def _as_type_of_its_width(emit: Emitter, value: SSAValue, result: dtypes.DType) -> SSAValue:
    source = dtype_of(value)
    if source is result:
        return value
    if dtypes.i4 not in (source, result):
        return emit.map("bitcast", value, dtype=result)
    # A cast between integers keeps the low bits.
    unsigned = (
        emit.cast(value, dtypes.u4) if source is dtypes.i4 else _as_type_of_its_width(emit, value, dtypes.u4)
    )
    return (
        emit.cast(unsigned, result) if result is dtypes.i4 else _as_type_of_its_width(emit, unsigned, result)
    )


def _check_last_extent(emit: Emitter, value: SSAValue, result: dtypes.DType) -> None:
    source = dtype_of(value)
    widths = f"{source} has {source.bits} bits and {result} has {result.bits}"
    changes = f"{widths}, so `bitcast` changes the last extent"
    widens = "arithmetic widens narrow types, and `.to(…)` narrows them again"
    if not extents_of(value):
        hint = f"make it a tile, as in `full([1], x)`; {widens}" if source.bits > result.bits else None
        raise emit.error(f"{changes}, and {describe(value)} has none", hint)
    if isinstance(last := extents_of(value)[-1], Axis):
        hint = f"take a slice of a constant length, or give the range a `size=` and `pad` the tile; {widens}"
        raise emit.error(f"{changes}, which cannot be the range `{last.name}`", hint)
    if source.bits > result.bits:
        return
    count = result.bits // source.bits
    rest = Size.call("mod", last, count)
    problem = f"{count} of {source} make one {result}, but the last extent, {last}, is no multiple of {count}"
    if rest.constant:
        raise emit.error(problem)
    if rest.constant is None:
        with emit.into(emit.kernel_block):
            emit.add(tile.RequireOp(emit.map("eq", emit.value_of(rest), 0), problem))
