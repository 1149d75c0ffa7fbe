"""Writes a sort as a bitonic network of gathers from a tile."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of, extents_of
from tilec.passes.rewriting import add_for, ops_in, replace


class ExpandSorts(ModulePass):
    name = "expand-sorts"
    needs = Form.CONFIGURED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            for sort in ops_in(stage, tile.SortOp):
                replace(sort, _Expansion(sort, stage).sort(sort.source, bool(sort.descending.data)))


class _Expansion:
    def __init__(self, op: tile.SortOp, stage: tile.StageOp) -> None:
        self.op, self.stage, self.builder = op, stage, Builder.before(op)
        self.axis, self.extents = op.axis.data, extents_of(op.operands[0])
        self.extent = self.extents[self.axis]
        self.doublings = (stage.padded_extent(self.extent) - 1).bit_length()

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

    def sort(self, source: SSAValue, descending: bool) -> Sequence[SSAValue]:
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
