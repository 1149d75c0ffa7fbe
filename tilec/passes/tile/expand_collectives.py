"""Writes scans and folds as loops of gathers from a tile, which go through shared memory.

    %s = tile.scan %x axis=0 { combine }         %s = scf.for %step = 0 to log₂ n iter_args(%v = %x) {
                                          ─►       %earlier = tile.load %v starts(-(1 << %step))
                                                   scf.yield select(inside, combine(%earlier, %v), %v)

A fold is the last element of a scan.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import Axis, extents_of
from tilec.passes.rewriting import add_for, inline_combine, ops_in, replace

Collective = tile.ScanOp | tile.FoldOp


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


def _count_to(builder: Builder, stop: SSAValue, carried: Sequence[SSAValue]) -> tuple[scf.ForOp, Builder]:
    return add_for(builder, builder.constant(0), stop, builder.constant(1), carried)
