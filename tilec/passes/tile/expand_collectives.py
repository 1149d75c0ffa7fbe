"""Writes scans, folds and sorts as loops of gathers from a tile, which go through shared memory.

    %s = tile.scan %x axis=0 { combine }         %s = scf.for %step = 0 to log₂ n iter_args(%v = %x) {
                                          ─►       %earlier = tile.load %v starts(-(1 << %step))
                                                   scf.yield select(inside, combine(%earlier, %v), %v)

A fold is the last element of a scan. A sort is a bitonic network on (value, position) whose comparators all
point the same way, so an element whose partner is past the length just stays.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import Axis, dtype_of, extents_of
from tilec.passes.rewriting import add_for, inline_combine, ops_in, replace

Collective = tile.ScanOp | tile.FoldOp | tile.SortOp


class ExpandCollectives(ModulePass):
    name = "expand-collectives"
    needs = Form.CONFIGURED
    leaves = Form.EXPANDED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            for collective in [x for x in ops_in(stage, Operation) if isinstance(x, Collective)]:
                replace(collective, _Expansion(collective, stage).results())


class _Expansion:
    def __init__(self, op: Collective, stage: tile.StageOp) -> None:
        self.op, self.stage, self.builder = op, stage, Builder.before(op)
        self.axis, self.extents = op.axis.data, extents_of(op.operands[0])
        self.extent = self.extents[self.axis]
        self.doublings = (stage.padded_extent(self.extent) - 1).bit_length()

    def results(self) -> Sequence[SSAValue]:
        op = self.op
        if isinstance(op, tile.SortOp):
            return self._sort(op.source, bool(op.descending.data))
        if isinstance(op, tile.ScanOp):
            return self._scan(op.sources, op.combine.block, bool(op.reverse.data))
        scanned = self._scan(op.sources, op.combine.block, reverse=False)
        last = self.builder.map("sub", self._length(), 1)
        return [
            self._gather(self.builder, source, last, empty, like=output)
            for source, empty, output in zip(scanned, op.empty, op.outputs)
        ]

    def _length(self) -> SSAValue:
        if not isinstance(self.extent, Axis):
            return self.builder.size(self.extent, tile.symbols_of(tile.kernel_of(self.stage)))
        span = next(op for op in ops_in(self.stage, tile.RangeOp) if op.axis.data == self.extent)
        return self.builder.map("sub", span.stop, span.start)

    def _gather(
        self, builder: Builder, source: SSAValue, positions: SSAValue, fill: SSAValue, like: SSAValue
    ) -> SSAValue:
        zero, one = builder.constant(0), builder.constant(1)
        indices = [
            tile.Index(positions, one) if axis == self.axis else tile.Index(zero, one, axis)
            for axis in range(len(self.extents))
        ]
        return builder.add(tile.LoadOp(source, indices, fill, like.type)).result

    def _power_of_two(self, builder: Builder, exponent: SSAValue) -> SSAValue:
        power = builder.map("shl", 1, exponent)
        return builder.add(tile.AssumeOp(power, 1, 1 << self.doublings)).result

    def _scan(self, sources: Sequence[SSAValue], combine: Block, reverse: bool) -> Sequence[SSAValue]:
        """The Hillis-Steele prefix scan: each step doubles the reach of every element."""
        if not self.doublings:
            return list(sources)
        length = self._length() if reverse else None
        loop, body = _count_to(self.builder, self.builder.constant(self.doublings), sources)
        step, *later = body.block.args
        own, reach = body.iota(self.extents, self.axis), self._power_of_two(body, step)
        partner = body.map("add" if reverse else "sub", own, reach)
        inside = body.map("ge", partner, 0) if length is None else body.map("lt", partner, length)
        earlier = [self._gather(body, x, partner, x, like=x) for x in later]
        joined = inline_combine(body, combine, [*earlier, *later])
        body.add(scf.YieldOp(*(body.map("select", inside, new, old) for new, old in zip(joined, later))))
        return loop.res

    def _sort(self, source: SSAValue, descending: bool) -> Sequence[SSAValue]:
        """Round r merges runs of 2ʳ: an element meets its mirror image, then neighbours ever nearer."""
        builder = self.builder
        origins = builder.broadcast(builder.iota(self.extents, self.axis, dtypes.i32), self.extents)
        rounds, merging = _count_to(builder, builder.constant(self.doublings), [source, origins])
        number = merging.block.args[0]
        steps, body = _count_to(merging, merging.map("add", number, 1), merging.block.args[1:])
        merging.add(scf.YieldOp(*steps.res))

        step, *mine = body.block.args
        distance = self._power_of_two(body, body.map("sub", number, step))
        mirror = body.map("sub", body.map("mul", distance, 2), 1)
        flipped = body.map("select", body.map("eq", step, 0), mirror, distance)
        own = body.iota(self.extents, self.axis)
        partner = body.map("xor", own, flipped)
        theirs = [self._gather(body, x, partner, x, like=x) for x in mine]
        stays = body.map("xor", _precedes(body, mine, theirs, descending), body.map("lt", partner, own))
        body.add(scf.YieldOp(*(body.map("select", stays, a, b) for a, b in zip(mine, theirs))))
        return [rounds.res[0], builder.cast(rounds.res[1], dtypes.i64)]


def _count_to(builder: Builder, stop: SSAValue, carried: Sequence[SSAValue]) -> tuple[scf.ForOp, Builder]:
    return add_for(builder, builder.constant(0), stop, builder.constant(1), carried)


def _precedes(
    builder: Builder, mine: Sequence[SSAValue], theirs: Sequence[SSAValue], descending: bool
) -> SSAValue:
    """Whether one (value, origin) belongs before another. Origins break ties, so the sort is stable."""
    a, b = (builder.cast(pair[0], dtype_of(pair[0]).wide) for pair in (mine, theirs))
    if descending:
        a, b = b, a
    less, greater = _is_less(builder, a, b), _is_less(builder, b, a)
    ties_first = builder.map("and", builder.map("not", greater), builder.map("lt", mine[1], theirs[1]))
    return builder.map("or", less, ties_first)


def _is_less(builder: Builder, a: SSAValue, b: SSAValue) -> SSAValue:
    """With NaN as the largest value."""
    if not dtype_of(a).is_float:
        return builder.map("lt", a, b)
    return builder.map("and", builder.map("not", builder.map("ge", a, b)), builder.map("eq", a, a))
