"""Unrolls the loops that slide a load along a tensor, so that `share-loads` finds their taps side by side.

    scf.for %k = 0 to 2 (%sum) {                  %x0 = tile.load %x starts(%n + 0)
      %x = tile.load %x starts(%n + %k)    ─►     %x1 = tile.load %x starts(%n + 1)
      …                                           …

Inner loops go first, until there would be too many loads. A longer loop, or one of unknown length, takes
several trips at a time, and keeps its variables as they are in those past its end.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec.abi.variant import NARROW_LIMIT
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import has_effect, terminator_of
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.analysis.taps import is_pointwise, taps_in
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.tile.elementwise import RUNNING
from tilec.dialects.types import is_tile, tensor_of
from tilec.passes.rewriting import add_for, kernels_in, replace


class UnrollTaps(ModulePass):
    name = "unroll-taps"
    needs = Form.STREAMED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            for stage in filter(is_pointwise, tile.stages_in(kernel)):
                if loops := [x for x in stage.walk(region_first=True) if isinstance(x, scf.ForOp)]:
                    bounds, polynomials = Bounds(kernel), ScalarPolynomials(kernel)
                    for loop in loops:
                        _unroll(loop, stage, bounds, polynomials)


def _unroll(loop: scf.ForOp, stage: tile.StageOp, bounds: Bounds, polynomials: ScalarPolynomials) -> None:
    ops, step = list(loop.body.ops), tile.constant_of(loop.step)
    if not isinstance(step, int) or any(op.regions or isinstance(op, tile.RangeOp) for op in ops):
        return
    if not (slides := _sliding_axes(loop, step, stage, polynomials)):
        return
    first, end = bounds(loop.lb), bounds(loop.ub)
    trips = len(range(first.low, min(end.high, first.low + NARROW_LIMIT), step))
    loads = sum(isinstance(op, tile.LoadOp) and is_tile(op.result) for op in ops)
    most = min(tunables.MOST_TAPS // loads, tunables.MOST_UNROLLED_OPERATIONS // len(ops))
    is_known = first.low == first.high and end.low == end.high
    if is_known and trips <= most:
        _mark_running_sums(loop)
        builder, carried = Builder.before(loop), list(loop.iter_args)
        for counter in range(first.low, end.high, step):
            carried = _trip(builder, loop, builder.constant(counter), carried)
        replace(loop, carried)
        return
    factor = tunables.TAPS_AT_A_TIME // (2 if trips <= 2 * tunables.TAPS_AT_A_TIME else 1)
    if is_known:  # the most that leaves no trip past the end, or else few
        factors = range(1, min(most, tunables.TAPS_AT_A_TIME) + 1)
        thrifty = (x for x in factors if -trips % x * tunables.TAPS_AT_A_TIME <= trips)
        factor = max(thrifty, key=lambda x: (x > 2 and trips % x == 0, x), default=1)
    may_overrun = not any(has_effect(op) or isinstance(op, tile.AssumeOp) for op in ops)
    if max(slides) >= 0 and may_overrun and 1 < factor <= min(most, trips) and abs(end.high) < 1 << 62:
        _mark_running_sums(loop)
        _unroll_by(loop, factor, step, overruns=not is_known or trips % factor > 0)


def _mark_running_sums(loop: scf.ForOp) -> None:
    """So that `form-fmas` treats them as it would have in the loop."""
    for value, last in zip(loop.body.block.args[1:], terminator_of(loop.body.block).operands):
        steps = []
        while isinstance(op := value.get_user_of_unique_use(), tile.MapOp) and op.kind.data in ("add", "sub"):
            steps.append(op)
            value = op.result
        for op in steps if value is last and value.has_one_use() else ():
            op.attributes[RUNNING] = UnitAttr()


def _sliding_axes(
    loop: scf.ForOp, step: int, stage: tile.StageOp, polynomials: ScalarPolynomials
) -> set[int]:
    """Of its loads' tiles, those that shift a little with each trip; -1 for a step to the next in memory."""
    (counter,) = polynomials(loop.body.block.args[0]).symbols
    axes = set()
    for load, lines in taps_in(loop, stage, polynomials):
        for axis, line in enumerate(lines):
            slope = (line.start.linear_in(counter) or [line.start])[0].constant
            is_near = slope and abs(slope * step) <= tunables.FARTHEST_TAP
            if is_near and (line.axis >= 0 or axis == tensor_of(load.base).known.unit_axis):
                axes.add(line.axis)
    return axes


def _trip(
    builder: Builder, loop: scf.ForOp, counter: SSAValue, carried: Sequence[SSAValue]
) -> list[SSAValue]:
    values: dict[SSAValue, SSAValue] = dict(zip(loop.body.block.args, (counter, *carried)))
    *work, end = loop.body.ops
    for op in work:
        builder.add(op.clone(values))
    return [values.get(value, value) for value in end.operands]


def _unroll_by(loop: scf.ForOp, factor: int, step: int, overruns: bool) -> None:
    outside = Builder.before(loop)
    longer, inside = add_for(outside, loop.lb, loop.ub, outside.constant(factor * step), loop.iter_args)
    first, *carried = inside.block.args
    carried = _trip(inside, loop, first, carried)
    for trip in range(1, factor):
        counter = inside.map("add", first, trip * step)
        counts = inside.map("lt", counter, loop.ub) if overruns else None
        results = _trip(inside, loop, counter, carried)
        carried = [
            inside.map("select", counts, new, old) if counts else new for new, old in zip(results, carried)
        ]
    inside.add(scf.YieldOp(*carried))
    replace(loop, longer.res)
