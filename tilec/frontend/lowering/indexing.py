"""Subscripts: from `x[i, m, :]` to one load or store with an Index for each axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.polynomials import is_of_arguments
from tilec.dialects import tile
from tilec.dialects.queries import maker
from tilec.dialects.types import Axis, Extent, dtype_of, extent_from, extents_of, value_type
from tilec.frontend import limits
from tilec.frontend.lowering.broadcasting import aligned_to, combined_extents
from tilec.frontend.lowering.conversions import (
    as_constant_integer,
    as_operand,
    as_position,
    as_truth,
    convert,
    materialize,
    own_type,
)
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.values import Elements, Operand, Range, Tensor, Value, describe, shape_of

WHOLE = slice(None)


class Located(NamedTuple):
    base: SSAValue
    indices: list[tile.Index]
    extents: tuple[Extent, ...]  # of the tile that is read or written


def index(emit: Emitter, start: Operand = 0, step: Operand = 1, axis: int = -1) -> tile.Index:
    return tile.Index(materialize(emit, start, dtypes.i64), materialize(emit, step, dtypes.i64), axis)


def take(emit: Emitter, located: Located, fill: Operand = 0, mask: SSAValue | None = None) -> SSAValue:
    dtype = dtype_of(located.base)
    # A fill of 0 is all bits clear, which TMA can make, in f8e8m0 too.
    filler = (
        emit.constant(0, dtype)
        if repr(fill) == "0" and dtype is dtypes.f8e8m0
        else materialize(emit, fill, dtype)
    )
    filler = aligned_to(emit, filler, located.extents)
    type = value_type(dtype, located.extents)
    return emit.add(tile.LoadOp(located.base, located.indices, filler, type, mask)).result


def read(emit: Emitter, elements: Elements, fill: Value = 0, where: Value = True) -> SSAValue:
    base, is_plain = elements.base, repr(fill) == "0" and where is True
    indices = _one_for_each_axis(emit, elements)
    if isinstance(base, SSAValue) and is_plain and all(item is None or item == WHOLE for item in indices):
        axes = iter(range(len(indices)))
        return emit.view(base, [-1 if item is None else next(axes) for item in indices])
    located = locate(emit, elements)
    result = take(emit, located, as_operand(emit, fill), mask_for(emit, where, located))
    if isinstance(base, Tensor) and base.access == "in" and is_plain:
        emit.polynomials.add_steady_load(maker(result, tile.LoadOp))
    return result


def write(emit: Emitter, elements: Elements, value: Value, where: Value = True) -> None:
    located = locate_for_writing(emit, elements)
    stored = value_for(emit, value, located)
    emit.add(tile.StoreOp(located.base, located.indices, stored, mask_for(emit, where, located)))


def locate_for_writing(emit: Emitter, elements: Elements) -> Located:
    base = elements.base
    if not isinstance(base, Tensor):
        hint = "assign to a variable that holds it, as in `t[i, :] = v`"
        raise emit.error("a tile is a value, and cannot be stored into", hint)
    if base.access == "in":
        hint = f"declare it `out {base.name}`, or `inout {base.name}` to read it too"
        raise emit.error(f"the tensor `{base.name}` is read only", hint)
    return locate(emit, elements)


def value_for(emit: Emitter, value: Value, located: Located) -> SSAValue:
    """What is written, in the tensor's type and with the access's full extents."""
    operand, dtype = as_operand(emit, value), dtype_of(located.base)
    must_fit = isinstance(operand, int) and dtype.is_integer
    stored = materialize(emit, operand, dtype) if must_fit else convert(emit, operand, dtype)
    return spread(emit, stored, located.extents)


def spread(emit: Emitter, value: SSAValue, extents: Sequence[Extent]) -> SSAValue:
    """The value with exactly these extents."""
    if isinstance(value.owner, tile.ConstantOp) and not extents_of(value):
        return emit.constant(value.owner.number, dtype_of(value), extents)
    return emit.broadcast(aligned_to(emit, value, extents), extents)


def mask_for(emit: Emitter, where: Value, located: Located) -> SSAValue | None:
    truth = as_truth(emit, where)
    return None if truth is True else aligned_to(emit, materialize(emit, truth), located.extents)


def locate(emit: Emitter, elements: Elements) -> Located:
    base, items = elements.base, _one_for_each_axis(emit, elements)
    if isinstance(base, Tensor):
        emit.need_stage("indexing a tensor")
    gathers = [_as_gather(emit, item) for item in items if isinstance(item, SSAValue) and extents_of(item)]
    gathered = combined_extents(emit, gathers)
    dimensions = iter(map(extent_from, base.shape) if isinstance(base, Tensor) else extents_of(base))
    extents: list[Extent] = []
    indices: list[tile.Index | None] = []  # None for a gather, whose rank is not known yet
    gathered_end = None
    for item in items:
        if item is None:
            extents.append(1)
            continue
        dimension = next(dimensions)
        if isinstance(item, Range):
            _warn_of_crossing(emit, item, gathered)
            indices.append(index(emit, item.start, item.step, len(extents)))
            extents.append(item.axis)
        elif isinstance(item, slice):
            start, step, extent = _slice(emit, item, dimension)
            indices.append(index(emit, start, step, len(extents)))
            extents.append(extent)
        elif shape_of(item):
            indices.append(None)
            if gathered_end is None:
                extents += gathered
                gathered_end = len(extents)
        else:
            indices.append(index(emit, _position(emit, item, "an index")))
    if len(extents) > limits.RANK:
        raise emit.error(f"a tile of rank {len(extents)}; the limit is rank {limits.RANK}")
    starts = (_placed(emit, gather, gathered_end or 0, len(extents)) for gather in gathers)
    complete = [found or index(emit, next(starts)) for found in indices]
    return Located(base.memory if isinstance(base, Tensor) else base, complete, tuple(extents))


def _one_for_each_axis(emit: Emitter, elements: Elements) -> tuple[Value, ...]:
    base, items = elements.base, elements.indices
    rank = len(base.shape) if isinstance(base, Tensor) else len(extents_of(base))
    given = sum(item is not None and item is not ... for item in items)
    if items.count(...) > 1:
        raise emit.error("only one `...` may stand among the indices")
    if given > rank or (given < rank and isinstance(base, Tensor) and ... not in items):
        hint = "write `:` for a whole axis" if given < rank else "write `None` for a new axis"
        hint = hint if rank else "one of rank 0 is indexed `x[()]`"
        counted = f"{given} index" if given == 1 else f"{given} indices"
        raise emit.error(f"{describe(base)} has rank {rank}, but has {counted} here", hint)
    gap = items.index(...) if ... in items else len(items)
    return (*items[:gap], *[WHOLE] * (rank - given), *items[gap + 1 :])


def _position(emit: Emitter, value: Value, what: str) -> int | SSAValue:
    position = as_position(emit, value, what)
    if isinstance(position, int) and position < 0:
        hint = f"positions do not count from the end: on an axis of length N, write `N - {-position}`"
        raise emit.error(f"{what} cannot be the negative constant {position}", hint)
    return position


def _slice(emit: Emitter, item: slice, dimension: Extent) -> tuple[Operand, int, Extent]:
    """Its start, its step and its extent."""
    low = 0 if item.start is None else _position(emit, item.start, "the start of a slice")
    step = 1 if item.step is None else as_constant_integer(emit, item.step, "the step of a slice", least=1)
    if item.stop is not None:
        high = emit.polynomials(_position(emit, item.stop, "the end of a slice"))
    elif not isinstance(dimension, Axis):
        high = Size.of(dimension)
    elif (low, step) == (0, 1):
        return 0, 1, dimension
    else:
        hint = "give the slice an end, or `pad` the tile first"
        raise emit.error(
            f"the length of this slice would depend on that of the range `{dimension.name}`", hint
        )
    length = high - emit.polynomials(low)
    if not is_of_arguments(length):
        message = "the length of a slice can depend on constants, sizes and scalar parameters alone"
        raise emit.error(message, "loop over the span instead: `for n in tiles(lo, hi):`")
    return low, step, extent_from(Size.call("cdiv", length, step))


def _as_gather(emit: Emitter, item: SSAValue) -> SSAValue:
    if not own_type(item).is_integer:
        is_mask = own_type(item) is dtypes.bool_
        hint = "to mask, write `load(x[…], where=c)` or `store(y[…], v, where=c)`" if is_mask else None
        raise emit.error(
            f"an index must hold integers, not be {describe(item)}", hint or "`.to(i64)` drops the fraction"
        )
    return emit.cast(item, dtypes.i64)


def _placed(emit: Emitter, gather: SSAValue, end: int, rank: int) -> SSAValue:
    """The gather's tile with the result's rank, and its own axes just before `end`."""
    own = len(extents_of(gather))
    return emit.view(gather, [-1] * (end - own) + list(range(own)) + [-1] * (rank - end))


def _warn_of_crossing(emit: Emitter, span: Range, gathered: Sequence[Extent]) -> None:
    if span.axis in gathered:
        name = span.axis.name
        emit.warn(f"this takes every position of `{name}` at every index; for pairs, write `{name}.index`")
