"""Builds a sweep: a loop that does some traces a chunk at a time, and carries their reductions and scans."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue

from tilec.analysis.slices import Step, Trace
from tilec.cost.capacity import CHUNK
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, dtype_of, extents_of
from tilec.passes.rewriting import erase, inline_combine, maker, replace
from tilec.passes.tile.strip_mining import AxisNames, ChunkLoop

RUNNING = "running"  # the attribute of a fold whose results its loop joins, in order, by the same function


class Sweeper:
    """`time` orders the stage's operations, and `kept` are the loads that must not be repeated."""

    def __init__(self, stage: tile.StageOp, time: Mapping[Operation, int], kept: Collection[Step]) -> None:
        kernel = tile.kernel_of(stage)
        self.time, self.kept, self._symbols = time, kept, tile.symbols_of(kernel)
        self.names = AxisNames(kernel)

    def replace_sinks(self, builder: Builder, traces: Sequence[Trace]) -> None:
        extent = traces[0].root.extent
        assert not isinstance(extent, Axis)
        builder.location = traces[0].root.op.location
        length = builder.size(extent, self._symbols)
        sweep = _Sweep(self, builder, builder.constant(0), length, length, any(x.backwards for x in traces))
        totals = sweep.run({step: None for trace in traces for step in trace.steps})
        for root in (trace.root for trace in traces):
            if root in totals:
                replace(root.op, totals[root])
            else:
                erase(root.op)


class _Sweep(ChunkLoop):
    """One loop over the part [`low`, `high`) of an axis of `length` elements."""

    def __init__(
        self,
        sweeper: Sweeper,
        outside: Builder,
        low: SSAValue,
        high: SSAValue,
        length: SSAValue,
        backwards: bool,
    ) -> None:
        super().__init__(outside, low, high, sweeper.names.new(CHUNK, 1), backwards)
        self.sweeper, self.length = sweeper, length

    def run(self, steps: Iterable[Step]) -> dict[Step, Sequence[SSAValue]]:
        """Loads and stores keep their order."""
        for step in sorted(steps, key=lambda step: (self.sweeper.time[step.op], step.axis)):
            self.body.location = step.op.location
            self._emit(step)
        return self.finish()

    def _emit(self, step: Step) -> None:
        op, axis = step
        if isinstance(op, tile.DotOp) and axis == len(extents_of(op.a)):
            a, b, *_ = (self.part_of(*operand) for operand in step.operands())
            self._accumulate(step, "add", self.body.add(tile.DotOp(a, b)).result, op.addend)
        elif isinstance(op, tile.ReduceOp) and axis == op.axis.data:
            self._accumulate(step, op.kind.data, self.copy(step).results[0])
        elif isinstance(op, tile.FoldOp) and axis == op.axis.data:
            (fold := self.copy(step)).attributes[RUNNING] = UnitAttr()
            self._continue_fold(step, op, fold.results)
        else:
            parts = self.cut(step, self.axis, self.range.start)
            if step.scan:
                self.record(step, self._continue_scan(step, step.scan, parts))

    def _accumulate(self, step: Step, kind: str, part: SSAValue, initial: SSAValue | None = None) -> None:
        total = self.accumulator(kind, part) if initial is None else self.carry(initial)
        self.updated[step] = [self.body.map(kind, total, part)]

    def _continue_fold(self, step: Step, fold: tile.FoldOp, parts: Sequence[SSAValue]) -> None:
        totals = [self.carry(self.outside.broadcast(x, extents_of(parts[0]))) for x in fold.empty]
        operands = [*parts, *totals] if self.backwards else [*totals, *parts]
        self.updated[step] = self._combine_if(self.body.map("gt", self.trip, 0), fold, operands, parts)

    def _continue_scan(self, step: Step, scan: tile.ScanOp, parts: Sequence[SSAValue]) -> Sequence[SSAValue]:
        """Joins the scan of one chunk to the last value that the chunks before it gave."""
        backwards = bool(scan.reverse.data)
        if backwards != self.backwards:
            # This loop meets the chunks in the wrong order, so another one goes over all that precede this.
            part = (self.range.stop, self.length) if backwards else (self.body.constant(0), self.range.start)
            inner = _Sweep(self.sweeper, self.body, *part, self.length, backwards)
            earlier = inner.run(Trace(step, self.sweeper.kept).steps)[step]
            return self._combine_if(self.body.map("gt", inner.count, 0), scan, [*earlier, *parts], parts)
        maker(parts[0], tile.ScanOp).chunked = UnitAttr()
        extents = [1 if axis == step.axis else extent for axis, extent in enumerate(extents_of(parts[0]))]
        earlier = [self.carry(self.outside.constant(0, dtype_of(part), extents)) for part in parts]
        results = self._combine_if(self.body.map("gt", self.trip, 0), scan, [*earlier, *parts], parts)
        length = self.body.map("sub", self.range.stop, self.range.start)
        last = self.body.constant(0) if backwards else self.body.map("sub", length, 1)
        self.updated[step] = [self.extract(result, step.axis, last, 1) for result in results]
        return results

    def _combine_if(
        self,
        condition: SSAValue,
        op: tile.FoldOp | tile.ScanOp,
        operands: Sequence[SSAValue],
        otherwise: Sequence[SSAValue],
    ) -> list[SSAValue]:
        """A combining function need not have an identity, so the first chunk goes without it."""
        joined = inline_combine(self.body, op.combine.block, operands)
        return [self.body.map("select", condition, new, old) for new, old in zip(joined, otherwise)]
