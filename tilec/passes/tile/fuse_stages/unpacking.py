"""Takes apart a temp that every stage addresses by the same offsets, so that its accesses can meet.

t[m + h * S, n]             ─►      t[h, m, n]
t[m, n], t[m, n + N]        ─►      t[m, n], t_2[m, n]
t[m, h * D + arange(D)]     ─►      t[m, h * D : h * D + D]
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.accesses import is_dense
from tilec.analysis.polynomials import is_of_arguments
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, TensorType, dtype_of, extents_of, is_tile, retype, tensor_of
from tilec.passes.rewriting import erase, ops_in, remove_dead_code
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.nests import Nest, extent_along, number_of

_MOST_AXES = 5  # that TMA takes


class _Window(NamedTuple):
    """Along one axis, an access is at `offset + position`, where the positions are within [0, `length`)."""

    access: tile.Access
    nest: Nest
    offset: Size
    length: Size
    position: SSAValue | None  # of its first element; None for 0


def unpack_temps(ctx: FusionContext) -> None:
    for nest in map(ctx.nest, ctx.stages):
        if sum(_slice_runs(op) for op in nest.accesses if isinstance(op.base.owner, tile.TempOp)):
            remove_dead_code(nest.stage)
            ctx.edited(nest.stage)
    waiting = ops_in(ctx.kernel, tile.TempOp)
    while waiting:
        temp = waiting.pop()
        nests = [nest for nest in map(ctx.nest, ctx.stages) if temp.result in nest.read | nest.written]
        for axis in range(len(tensor_of(temp.result).shape)) if len(nests) > 1 else ():
            found = [_window(x, op, axis) for x in nests for op in x.accesses if op.base is temp.result]
            windows = [window for window in found if window]
            if len(windows) < len(found) or not any(window.offset.terms for window in windows):
                continue
            if made := _split_axis(temp, axis, windows, ctx) or _split_temp(temp, axis, windows, ctx):
                waiting += made
                for nest in nests:
                    ctx.edited(nest.stage)
                break


def _slice_runs(access: tile.Access) -> bool:
    """Says whether one of its tiles of indices has become a slice."""
    indices, builder = access.indices, Builder.before(access)
    for i, index in enumerate(indices):
        if index.axis < 0 and (run := _run_of(index.start)) and run[0] not in (x.axis for x in indices):
            axis, offsets = run
            start = functools.reduce(functools.partial(builder.map, "add"), offsets, builder.constant(0))
            indices[i] = tile.Index(start, builder.constant(1), axis)
    if is_changed := indices != access.indices:
        access.update(access.mask, access.lengths, indices)
    return is_changed


def _run_of(positions: SSAValue) -> tuple[int, list[SSAValue]] | None:
    """The axis along which they count up from the sum of some scalars."""
    op = positions.owner
    if isinstance(op, tile.IotaOp):
        extent = extents_of(positions)[op.axis.data]
        return None if extent == 1 or isinstance(extent, Axis) else (op.axis.data, [])
    if isinstance(op, tile.ViewOp) and (run := _run_of(op.source)):
        return op.axes.data.index(run[0]), run[1]
    for counted, offset in itertools.permutations(tile.operands_of(positions, "add"), 2):
        if not is_tile(offset) and dtype_of(offset) is dtypes.i64 and (run := _run_of(counted)):
            return run[0], [*run[1], offset]
    return None


def _window(nest: Nest, access: tile.Access, axis: int) -> _Window | None:
    index = access.indices[axis]
    extent, start = extent_along(access, index), nest.polynomials(index.start)
    if not is_dense(access):
        return None
    if not isinstance(extent, Axis):
        return None if extent == 1 else _Window(access, nest, start, Size.of(extent), None)
    own = nest.range_of(extent)
    if nest.polynomials(own.low).constant != 0 or not is_of_arguments(length := nest.polynomials(own.high)):
        return None
    return _Window(access, nest, start - nest.polynomials(own.start), length, own.start)


def _move(window: _Window, axis: int, outer: Sequence[SSAValue] = ()) -> None:
    access, builder = window.access, Builder.before(window.access)
    indices = access.indices
    inner = indices[axis]._replace(start=window.position or builder.constant(0))
    indices[axis : axis + 1] = [*(tile.Index(x, builder.constant(1)) for x in outer), inner]
    access.update(access.mask, access.lengths, indices)


def _with_axes(temp: tile.TempOp, axis: int, lengths: Sequence[Size]) -> TensorType:
    tensor = tensor_of(temp.result)
    return TensorType(replace(tensor, shape=(*tensor.shape[:axis], *lengths, *tensor.shape[axis + 1 :])))


def _split_axis(
    temp: tile.TempOp, axis: int, windows: Sequence[_Window], ctx: FusionContext
) -> list[tile.TempOp]:
    """Where an axis of each grid counts the windows."""
    shape, length = tensor_of(temp.result).shape, windows[0].length
    counters = [
        cut
        for window in windows
        for cut in window.nest.axes
        if cut.is_scalar and window.offset == window.nest.polynomials(number_of(cut)) * length
    ]
    count = counters[0].high if counters else Size.of(0)
    is_alike = all(x.length == length for x in windows) and all(cut.high == count for cut in counters)
    if not is_alike or len(counters) != len(windows) or count * length != shape[axis]:
        return []
    if len(shape) >= _MOST_AXES or not (ctx.is_never_negative(count) and ctx.is_never_negative(length)):
        return []
    for window, cut in zip(windows, counters):
        _move(window, axis, [number_of(cut)])
    retype(temp.result, _with_axes(temp, axis, [count, length]))
    return [temp]


def _split_temp(
    temp: tile.TempOp, axis: int, windows: Sequence[_Window], ctx: FusionContext
) -> list[tile.TempOp]:
    """Where the windows are fixed, lie inside the temp, and are the same or apart."""
    size, parts = tensor_of(temp.result).shape[axis], dict.fromkeys((x.offset, x.length) for x in windows)
    is_sure = ctx.is_never_negative
    if not all(is_sure(offset) and is_sure(x) and is_sure(size - offset - x) for offset, x in parts):
        return []
    if not all(
        is_sure(b - a - m) or is_sure(a - b - n) for (a, m), (b, n) in itertools.combinations(parts, 2)
    ):
        return []
    builder = Builder.before(temp)
    made = {x: builder.add(tile.TempOp(temp.label.data, _with_axes(temp, axis, [x[1]]))) for x in parts}
    for window in windows:
        _move(window, axis)
        window.access.operands[0] = made[window.offset, window.length].result
    erase(temp)
    return list(made.values())
