"""The online softmax: several reductions over one axis in one loop, though some of them wait for a maximum.

top = max(x)                          for n in tiles(N):
total = sum(exp(x - top))     ─►          new = maximum(top, max(x[n]))
                                          total = total * exp(top - new) + sum(exp(x[n] - new))
                                          top = new
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from xdsl.ir import Operation, SSAValue

from tilec.analysis.slices import Step, Trace
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis
from tilec.dtypes import LEAST_F32
from tilec.passes.rewriting import replace
from tilec.passes.tile.fuse_stages.factoring import Shift
from tilec.passes.tile.strip_mining import ChunkLoop


class OnlineLoop(ChunkLoop):
    def __init__(
        self, shifts: Collection[Shift], low: SSAValue, high: SSAValue, axis: Axis, outside: Builder
    ) -> None:
        super().__init__(outside, low, high, axis)
        self.shifts = shifts
        self.maxima: dict[Operation, tuple[SSAValue, SSAValue]] = {}  # before this trip and with it
        self.rescales: dict[SSAValue, SSAValue] = {}  # for a whole tile: the factor for its sum so far

    def replace_reductions(self, reductions: Sequence[Step]) -> None:
        """The loop's inputs and users may then stand on the wrong side of it."""
        maxima = {shift.maximum for shift in self.shifts}
        for step in sorted(reductions, key=lambda step: step.op not in maxima):
            self._accumulate(step)
        for step, totals in self.finish().items():
            replace(step.op, totals)

    def _accumulate(self, step: Step) -> None:
        op = step.op
        kind = op.kind.data if isinstance(op, tile.ReduceOp) else "add"
        old = carried = self.accumulator(kind, op.results[0])
        # The sum so far is scaled before the next operand is loaded, so that the one hides the other's wait.
        for operand, axis in step.operands():
            root = None if axis is None else step.source(operand, axis)
            for source in sorted(Trace(root).steps, key=_position) if root else ():
                if (source.op.results[0], source.axis) not in self.parts:
                    self._emit(source)
            if operand in self.rescales:
                carried = self.body.map("mul", carried, self.rescales[operand])
        new = self.body.map(kind, carried, self.copy(step).results[0])
        self.updated[step] = [new]
        if any(shift.maximum is op for shift in self.shifts):
            self.maxima[op] = self.body.map("max", old, LEAST_F32), self.body.map("max", new, LEAST_F32)
            self.parts |= {(x.top, None): self.maxima[op][1] for x in self.shifts if x.maximum is op}

    def _emit(self, step: Step) -> None:
        op, (whole,) = step.op, step.op.results
        self.cut(step, self.axis, self.range.start)
        for x in (self.rescales[operand] for operand in op.operands if operand in self.rescales):
            self.rescales[whole] = self.body.view(x, op.axes.data) if isinstance(op, tile.ViewOp) else x
        for shift in (shift for shift in self.shifts if shift.weights is whole):
            self.rescales[whole] = shift.weigh(self.body, self.body.map("sub", *self.maxima[shift.maximum]))


def _position(step: Step) -> int:
    assert step.op.parent is not None
    return step.op.parent.get_operation_index(step.op)
