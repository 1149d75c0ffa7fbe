"""Gathers at `position // 8`, as of packed words or of a group's scale, as plain loads that TMA can fetch.

    %x = tile.load %t starts((%start + iota) // 8) : [128]   ─►   %w = tile.load %t starts(%start // 8) : [16]
                                                                  %x = tile.repeat %w times=8

The tile's start must be a multiple of the divisor, or the whole tile lie within one group.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import without_views
from tilec.analysis.slices import operand_slice
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, is_tile, shape_of, value_type
from tilec.passes.rewriting import replace


class _Quotient(NamedTuple):
    """`(start + iota) // divisor`, along an axis."""

    start: SSAValue
    divisor: int
    axis: int


def load_each_once(decode: Sequence[Operation], bounds: Bounds) -> None:
    made = list(operand_slice((op.results[0] for op in decode), is_tile))
    for op in decode:
        if isinstance(op, tile.LoadOp) and not is_tile(op.base) and any(map(is_tile, op.starts)):
            _load_plainly(op, bounds)
    for value in made:  # before the loop too
        if isinstance(value.owner, tile.MapOp) and is_tile(value):
            _drop_start_of_a_remainder(value.owner, bounds)


def _counted_from(value: SSAValue, bounds: Bounds) -> SSAValue | None:
    """The scalar, if this is one plus an iota."""
    sides = tile.operands_of(value := without_views(value), "add")
    if not sides or bounds.may_wrap(value):
        return None
    start, counted = sorted(sides, key=is_tile)
    return start if not is_tile(start) and isinstance(without_views(counted).owner, tile.IotaOp) else None


def _long_axis(value: SSAValue) -> int:
    return max(range(len(shape_of(value))), key=shape_of(value).__getitem__)


def _quotient_of(positions: SSAValue, bounds: Bounds) -> _Quotient | None:
    value, divisor = without_views(positions), 1
    if sides := tile.operands_of(value, "floordiv"):
        value, divisor = sides[0], int(tile.constant_of(sides[1]) or 0)
    elif (sides := tile.operands_of(value, "shr")) and tile.constant_of(sides[1]) in range(32):
        value, divisor = sides[0], 1 << bounds(sides[1]).low
    start, length = _counted_from(value, bounds), max(shape_of(positions))
    if start is None or divisor < 1 or (divisor * length).bit_count() != 1:
        return None
    is_aligned = bounds(start).divisible_by(min(divisor, length))
    return _Quotient(start, divisor, _long_axis(positions)) if is_aligned else None


def hides_its_padding(value: SSAValue) -> bool:
    """Whether `pad-tiles` cannot have counted on its padding's being the fill."""

    def hides(user: Operation) -> bool:
        if isinstance(user, tile.MapOp | tile.ViewOp):
            return len(set(user.operands)) > 1 or hides_its_padding(user.result)
        return False

    return all(hides(use.operation) for use in value.uses)


def _load_plainly(load: tile.LoadOp, bounds: Bounds) -> None:
    if load.mask is not None or is_tile(load.value) or not hides_its_padding(load.result):
        return
    gathers = {i: index for i, index in enumerate(load.indices) if is_tile(index.start)}
    found = {i: x for i, index in gathers.items() if (x := _quotient_of(index.start, bounds))}
    axes = [*(x.axis for x in found.values()), *(axis for axis in load.axes.data if axis >= 0)]
    if len(found) < len(gathers) or len(set(axes)) < len(axes):
        return
    builder, whole = Builder.before(load), shape_of(load.result)
    indices, lengths, shape = load.indices, list(load.lengths), list(whole)
    for i, (start, divisor, axis) in found.items():
        shape[axis] = max(1, whole[axis] // divisor)
        lengths[axis] = builder.constant(shape[axis])
        first = builder.map("floordiv", start, divisor)
        indices[i] = tile.Index(first, builder.constant(1), axis if shape[axis] > 1 else -1)
    type = value_type(dtype_of(load.result), shape)
    plain = builder.add(tile.LoadOp(load.base, indices, load.value, type, None, lengths))
    plain.inside, value = load.inside, plain.result
    for axis, (few, many) in enumerate(zip(shape, whole)):
        if 1 < few < many:
            value = builder.add(tile.RepeatOp(value, axis, many // few)).result
    replace(load, [builder.broadcast(value, whole)])


def _drop_start_of_a_remainder(op: tile.MapOp, bounds: Bounds) -> None:
    """`(start + iota) % 8` is then known before the launch."""
    if op.kind.data not in ("mod", "and") or (number := tile.constant_of(op.of[1])) is None:
        return
    period, start = int(number) + (op.kind.data == "and"), _counted_from(op.of[0], bounds)
    if start and period > 0 and period.bit_count() == 1 and bounds(start).divisible_by(period):
        op.operands[0] = Builder.before(op).iota(shape_of(op.of[0]), _long_axis(op.of[0]), dtype_of(start))
