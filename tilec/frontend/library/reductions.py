"""Reductions, scans and sorts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from xdsl.ir import Block, SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.types import dtype_of, extents_of, is_scalar, value_type
from tilec.frontend.library.registry import builtin, register
from tilec.frontend.lowering.broadcasting import combined_extents
from tilec.frontend.lowering.calls import call
from tilec.frontend.lowering.conversions import (
    as_axis,
    as_extent,
    as_flag,
    as_operand,
    as_tile,
    convert,
    materialize,
    own_type,
)
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.indexing import WHOLE, read, spread
from tilec.frontend.lowering.operators import offset
from tilec.frontend.lowering.values import Builtin, Elements, Operand, Value, describe, is_function, shape_of

# Takes a kind of `tile.reduce`, and leaves the axes there, with length 1.
Reduction = Callable[[Emitter, str, SSAValue, Sequence[int]], SSAValue]
_NOWHERE = dtypes.i64.limits[1]  # what a minimum of positions gives over nothing


def named_axes(emit: Emitter, x: SSAValue, axis: Value) -> list[int]:
    """The axes to reduce, the last first."""
    rank = len(extents_of(x))
    if axis is None:
        return list(range(rank))[::-1]
    axes = [as_axis(emit, item, rank) for item in (axis if isinstance(axis, tuple) else (axis,))]
    if len(set(axes)) < len(axes):
        raise emit.error("an axis is named twice")
    return sorted(axes, reverse=True)


def _dropping(emit: Emitter, x: SSAValue, axes: Sequence[int], keepdims: Value) -> SSAValue:
    keeps = as_flag(emit, keepdims, "keepdims")
    return emit.view(x, [axis for axis in range(len(extents_of(x))) if keeps or axis not in axes])


def _reduce(emit: Emitter, kind: str, x: SSAValue, axes: Sequence[int]) -> SSAValue:
    x = convert(emit, x, dtype_of(x).wide)
    for axis in axes:
        x = emit.add(tile.ReduceOp(kind, x, axis)).result
    return x


def _logical(emit: Emitter, kind: str, x: SSAValue, axes: Sequence[int]) -> SSAValue:
    """The identity of `max` is below 0 and that of `min` above, so `any` and `all` are right over nothing."""
    return emit.map("gt", _reduce(emit, kind, convert(emit, x, dtypes.bool_), axes), 0)


def count_along(emit: Emitter, x: SSAValue, axes: Sequence[int]) -> Operand:
    count: Operand = 1
    for axis in axes:
        count = offset(emit, 0, count, emit.length(extents_of(x)[axis]))
    return count


def _mean(emit: Emitter, kind: str, x: SSAValue, axes: Sequence[int]) -> SSAValue:
    dtype, count = dtypes.f64 if dtype_of(x) is dtypes.f64 else dtypes.f32, count_along(emit, x, axes)
    return emit.map("div", _reduce(emit, kind, convert(emit, x, dtype), axes), convert(emit, count, dtype))


def _position_of(emit: Emitter, kind: str, x: SSAValue, axes: Sequence[int]) -> SSAValue:
    x, extents = convert(emit, x, dtype_of(x).wide), extents_of(x)
    is_best = emit.map("eq", x, _reduce(emit, kind, x, axes))
    if dtype_of(x).is_float:  # a NaN makes the best NaN, which nothing equals
        is_best = emit.map("or", is_best, emit.map("ne", x, x))
    position: Operand = 0
    for axis in reversed(axes):  # over several axes, it counts in row-major order
        iota = emit.iota(extents, axis)
        position = iota if position == 0 else offset(emit, iota, position, emit.length(extents[axis]))
    first = _reduce(emit, "min", emit.map("select", is_best, materialize(emit, position), _NOWHERE), axes)
    return emit.map("select", emit.map("eq", first, _NOWHERE), 0, first)


def _apply(
    reduction: Reduction, kind: str, emit: Emitter, x: Value, *, axis: Value = None, keepdims: Value = False
) -> Value:
    source = materialize(emit, as_operand(emit, x))
    axes = named_axes(emit, source, axis)
    return _dropping(emit, reduction(emit, kind, source, axes), axes, keepdims)


for _reduction, _kinds in (
    (_reduce, {"sum": "add", "prod": "mul", "max": "max", "min": "min"}),
    (_mean, {"mean": "add"}),
    (_logical, {"any": "max", "all": "min"}),
    (_position_of, {"argmax": "max", "argmin": "min"}),
):
    for _name, _kind in _kinds.items():
        register(_name, partial(_apply, _reduction, _kind))


def _sources(emit: Emitter, x: Value) -> list[SSAValue]:
    """The tiles of a `reduce` or a `scan`, widened and of equal extents. Truth values wait to see `f`."""
    tiles = [as_tile(emit, item) for item in (x if isinstance(x, tuple) and x else (x,))]
    extents = combined_extents(emit, tiles)
    types = [dtypes.bool_ if dtype_of(t) is dtypes.bool_ else dtype_of(t).wide for t in tiles]
    return [spread(emit, convert(emit, t, dtype), extents) for t, dtype in zip(tiles, types)]


def _combiner(emit: Emitter, f: Value, sources: list[SSAValue], is_tuple: bool) -> Block:
    """`f` on scalars. A source of truth values on which `f` does arithmetic is widened, in `sources`."""
    if not is_function(f):
        raise emit.error(f"the first argument must be a fn of two values, not {describe(f)}")
    count = len(sources)
    block = Block(arg_types=[value_type(dtype_of(source)) for source in sources] * 2)
    earlier, later = block.args[:count], block.args[count:]
    with emit.into(block):
        result = call(emit, f, (earlier, later) if is_tuple else (earlier[0], later[0]), {})
    items = result if is_tuple and isinstance(result, tuple) else (result,)
    if len(items) != count:
        raise emit.error(f"{describe(f)} must return a tuple of {count}, not {describe(result)}")
    if any(not isinstance(op, tile.ConstantOp | tile.MapOp) or not is_scalar(op.result) for op in block.ops):
        raise emit.error(f"{describe(f)} combines elements, so it can only do arithmetic on scalars")
    operands = [as_operand(emit, item) for item in items]
    for position, (source, operand) in enumerate(zip(sources, operands)):
        if dtype_of(source) is dtypes.bool_ and own_type(operand) is not dtypes.bool_:
            sources[position] = convert(emit, source, dtypes.i32)
            return _combiner(emit, f, sources, is_tuple)
        if isinstance(operand, SSAValue) and dtype_of(operand) is not dtype_of(source):
            message = (
                f"{describe(f)} must return {dtype_of(source)}, which it is given, not {dtype_of(operand)}"
            )
            raise emit.error(message, "convert the tile first, with `.to(…)`")
    with emit.into(block):
        emit.add(
            tile.YieldOp([materialize(emit, x, dtype_of(source)) for x, source in zip(operands, sources)])
        )
    return block


@builtin
def reduce(
    emit: Emitter, f: Value, x: Value, *, axis: Value = None, keepdims: Value = False, init: Value = 0
) -> Value:
    sources, is_tuple = _sources(emit, x), isinstance(x, tuple)
    inits = init if isinstance(init, tuple) else (init,) * len(sources)
    if len(inits) != len(sources) or any(map(shape_of, inits)):
        raise emit.error("`init` must have one scalar for each tile that is reduced")
    axes = named_axes(emit, sources[0], axis)
    for one in axes:
        combine = _combiner(emit, f, sources, is_tuple)
        empty = [
            materialize(emit, as_operand(emit, v), dtype_of(source)) for v, source in zip(inits, sources)
        ]
        sources[:] = list(emit.add(tile.FoldOp(sources, empty, one, combine)).results)
    results = tuple(_dropping(emit, source, axes, keepdims) for source in sources)
    return results if is_tuple else results[0]


@builtin
def scan(emit: Emitter, f: Value, x: Value, *, axis: Value = None, reverse: Value = False) -> Value:
    sources = _sources(emit, x)
    rank = len(extents_of(sources[0]))
    if axis is None and rank > 1:
        raise emit.error(f"a scan of a tile of rank {rank} needs `axis=`")
    along, backwards = as_axis(emit, axis or 0, rank), as_flag(emit, reverse, "reverse")
    combine = _combiner(emit, f, sources, isinstance(x, tuple))
    results = emit.add(tile.ScanOp(sources, along, backwards, combine)).results
    return tuple(results) if isinstance(x, tuple) else results[0]


@builtin
def cumsum(emit: Emitter, x: Value, *, axis: Value = None, reverse: Value = False) -> Value:
    source = as_tile(emit, x)
    add = Builtin("+", lambda emit, a, b: emit.map("add", a, b))
    return scan(emit, add, convert(emit, source, dtype_of(source).wide), axis=axis, reverse=reverse)


def _sort(emit: Emitter, x: Value, axis: Value, descending: Value) -> tile.SortOp:
    source = as_tile(emit, x)
    along = as_axis(emit, axis, len(extents_of(source)))
    return emit.add(tile.SortOp(source, along, as_flag(emit, descending, "descending")))


@builtin
def sort(emit: Emitter, x: Value, *, axis: Value = -1, descending: Value = False) -> Value:
    return _sort(emit, x, axis, descending).values


@builtin
def argsort(emit: Emitter, x: Value, *, axis: Value = -1, descending: Value = False) -> Value:
    return _sort(emit, x, axis, descending).positions


@builtin
def topk(emit: Emitter, x: Value, k: Value, *, axis: Value = -1, largest: Value = True) -> Value:
    op, count = _sort(emit, x, axis, as_flag(emit, largest, "largest")), as_extent(emit, k)
    extent = extents_of(op.values)[op.axis.data]
    if isinstance(count, int) and isinstance(extent, int) and count > extent:
        raise emit.error(f"cannot take the top {count} of {extent} elements")
    first = (*[WHOLE] * op.axis.data, slice(None, k))
    return read(emit, Elements(op.values, first)), read(emit, Elements(op.positions, first))
