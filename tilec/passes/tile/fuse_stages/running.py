"""Does several reductions over one axis in a single loop, though some of them wait for a maximum.

top = max(x)                          for n in tiles(N):
total = sum(exp(x - top))     ─►          new = maximum(top, max(x[n]))
                                          total = total * exp(top - new) + sum(exp(x[n] - new))
                                          top = new
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import i64
from xdsl.ir import Block, Operation, SSAValue

from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, dtype_of, extents_of, retype, value_type
from tilec.dtypes import LEAST_F32
from tilec.passes.rewriting import replace, shift_positions
from tilec.passes.tile.fuse_stages.factoring import Shift
from tilec.passes.tile.stream_long_axes.tracing import Step, Trace, step_for


def run_in_one_loop(
    reductions: Sequence[Step], shifts: Collection[Shift], length: SSAValue, axis: Axis, builder: Builder
) -> None:
    """Replaces the reductions. The loop's inputs and users may then stand on the wrong side of it."""
    loop = _Loop(shifts, length, axis, builder)
    maxima = {shift.maximum for shift in shifts}
    ordered = sorted(reductions, key=lambda step: step.op not in maxima)
    loop.body.add(scf.YieldOp(*[loop.accumulate(step) for step in ordered]))
    zero, one = builder.constant(0), builder.constant(1)
    totals = builder.add(scf.ForOp(zero, loop.count, one, loop.initial, loop.body.block)).res
    for step, total in zip(ordered, totals):
        replace(step.op, [total])


class _Loop:
    def __init__(self, shifts: Collection[Shift], length: SSAValue, axis: Axis, outside: Builder) -> None:
        self.shifts, self.axis, self.outside = shifts, axis, outside
        zero = outside.constant(0)
        self.count = outside.add(tile.CountOp(zero, length, axis)).result
        self.body = outside.inside(Block(arg_types=[i64]))
        self.range = self.body.add(tile.RangeOp(zero, length, self.body.block.args[0], axis))
        self.initial: list[SSAValue] = []
        self.chunks: dict[tuple[SSAValue, int | None], SSAValue] = {}
        self.maxima: dict[Operation, tuple[SSAValue, SSAValue]] = {}  # before this trip and with it
        self.keeps: dict[SSAValue, SSAValue] = {}  # for a whole tile: what its sum so far must be scaled by

    def accumulate(self, step: Step) -> SSAValue:
        op, (total,) = step.op, step.op.results
        kind = op.kind.data if isinstance(op, tile.ReduceOp) else "add"
        identity = tile.identity_of(kind, dtype_of(total))
        self.initial.append(self.outside.constant(identity, dtype_of(total), extents_of(total)))
        old = carried = self.body.block.insert_arg(total.type, len(self.initial))
        # The sum so far is scaled before the next operand is loaded, so that the one hides the other's wait.
        for operand, axis in step.operands():
            self._make_chunks(operand, axis)
            if operand in self.keeps:
                carried = self.body.map("mul", carried, self.keeps[operand])
        new = self.body.map(kind, carried, self._copy(step))
        if any(shift.maximum is op for shift in self.shifts):
            self.maxima[op] = self.body.map("max", old, LEAST_F32), self.body.map("max", new, LEAST_F32)
            self.chunks |= {(x.top, None): self.maxima[op][1] for x in self.shifts if x.maximum is op}
        return new

    def _make_chunks(self, value: SSAValue, axis: int | None) -> None:
        root = None if axis is None else step_for(value, axis, ())
        for step in sorted(Trace(root, ()).steps, key=self._depth) if root else ():
            if (step.op.results[0], step.axis) not in self.chunks:
                self._make_chunk(step)

    def _depth(self, step: Step) -> int:
        assert step.op.parent is not None
        return step.op.parent.get_operation_index(step.op)

    def _copy(self, step: Step) -> SSAValue:
        copy = step.op.clone()
        copy.operands = [self.chunks.get((operand, axis), operand) for operand, axis in step.operands()]
        return self.body.add(copy).results[0]

    def _make_chunk(self, step: Step) -> None:
        op, (whole,), chunk = step.op, step.op.results, self._copy(step)
        extents = [self.axis if i == step.axis else extent for i, extent in enumerate(extents_of(whole))]
        retype(chunk, value_type(dtype_of(whole), extents))
        assert not isinstance(chunk.owner, Block)
        (self.chunks[whole, step.axis],) = shift_positions(chunk.owner, self.axis, self.range.start)
        for keep in (self.keeps[operand] for operand in op.operands if operand in self.keeps):
            self.keeps[whole] = self.body.view(keep, op.axes.data) if isinstance(op, tile.ViewOp) else keep
        for shift in (shift for shift in self.shifts if shift.weights is whole):
            self.keeps[whole] = shift.weigh(self.body, self.body.map("sub", *self.maxima[shift.maximum]))
