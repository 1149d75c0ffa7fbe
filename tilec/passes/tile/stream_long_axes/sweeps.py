"""Builds the loop that does some traces a chunk at a time."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import i64
from xdsl.ir import Block, Operation, SSAValue

from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of, retype, value_type
from tilec.passes.rewriting import erase, inline_combine, ops_in, replace, shift_positions
from tilec.passes.tile.stream_long_axes.tracing import Step, Trace


class Sweeper:
    """`time` orders the stage's operations, and `kept` are the loads that must not be repeated."""

    def __init__(self, stage: tile.StageOp, time: Mapping[Operation, int], kept: Collection[Step]) -> None:
        kernel = tile.kernel_of(stage)
        self.time, self.kept, self._symbols = time, kept, tile.symbols_of(kernel)
        taken = {op.axis.data.name for op in (*ops_in(kernel, tile.CountOp), *ops_in(kernel, tile.RangeOp))}
        self.axes = (Axis(name) for n in itertools.count(1) if (name := f"chunk{n}") not in taken)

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


class _Sweep:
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
        self.sweeper, self.outside, self.length, self.backwards = sweeper, outside, length, backwards
        self.axis = next(sweeper.axes)
        self.count = outside.add(tile.CountOp(low, high, self.axis)).result
        self.body = outside.inside(Block(arg_types=[i64]))
        number = self.trip = self.body.block.args[0]
        if backwards:
            number = self.body.map("sub", outside.map("sub", self.count, 1), self.trip)
        self.range = self.body.add(tile.RangeOp(low, high, number, self.axis))
        self.chunks: dict[tuple[SSAValue, int], SSAValue] = {}
        self.initial: list[SSAValue] = []
        self.updated: dict[Step, Sequence[SSAValue]] = {}  # what each step carries on to the next chunk

    def run(self, steps: Iterable[Step]) -> dict[Step, Sequence[SSAValue]]:
        """Adds the loop, and gives what each step carries out of it. Loads and stores keep their order."""
        for step in sorted(steps, key=lambda step: (self.sweeper.time[step.op], step.axis)):
            self.body.location = step.op.location
            self._emit(step)
        self.body.add(scf.YieldOp(*(value for values in self.updated.values() for value in values)))
        zero, one = self.outside.constant(0), self.outside.constant(1)
        results = iter(self.outside.add(scf.ForOp(zero, self.count, one, self.initial, self.body.block)).res)
        return {step: [next(results) for _ in values] for step, values in self.updated.items()}

    def _carry(self, initial: SSAValue) -> SSAValue:
        self.initial.append(initial)
        return self.body.block.insert_arg(initial.type, len(self.initial))

    def _emit(self, step: Step) -> None:
        op, axis = step
        operands = [x if own is None else self._chunk_of(x, own) for x, own in step.operands()]
        if isinstance(op, tile.DotOp) and axis == len(extents_of(op.a)):
            product = self.body.add(tile.DotOp(operands[0], operands[1])).result
            self._accumulate(step, "add", product, op.addend)
            return
        copy = op.clone()
        copy.operands = operands
        self.body.add(copy)
        if isinstance(op, tile.ReduceOp) and axis == op.axis.data:
            self._accumulate(step, op.kind.data, copy.results[0])
        elif isinstance(op, tile.FoldOp) and axis == op.axis.data:
            self._continue_fold(step, op, copy.results)
        else:
            for result in copy.results:
                retype(result, value_type(dtype_of(result), self._cut(result, axis)))
            results = shift_positions(copy, self.axis, self.range.start)
            results = self._continue_scan(step, step.scan, results) if step.scan else results
            self.chunks |= {(whole, axis): chunk for whole, chunk in zip(op.results, results)}

    def _cut(self, value: SSAValue, axis: int) -> list[Extent]:
        return [self.axis if i == axis else extent for i, extent in enumerate(extents_of(value))]

    def _chunk_of(self, value: SSAValue, axis: int) -> SSAValue:
        if (value, axis) not in self.chunks:  # no step makes it, so it exists whole
            self.chunks[value, axis] = self._slice(value, axis, self.range.start, self.axis)
        return self.chunks[value, axis]

    def _slice(self, value: SSAValue, axis: int, start: SSAValue, extent: Extent) -> SSAValue:
        zero, one, dtype = self.body.constant(0), self.body.constant(1), dtype_of(value)
        extents = [extent if i == axis else own for i, own in enumerate(extents_of(value))]
        indices = [tile.Index(start if i == axis else zero, one, i) for i in range(len(extents))]
        fill = self.body.constant(0, dtype)
        return self.body.add(tile.LoadOp(value, indices, fill, value_type(dtype, extents))).result

    def _accumulate(self, step: Step, kind: str, part: SSAValue, initial: SSAValue | None = None) -> None:
        if initial is None:
            initial = self.outside.constant(
                tile.identity_of(kind, dtype_of(part)), dtype_of(part), extents_of(part)
            )
        self.updated[step] = [self.body.map(kind, self._carry(initial), part)]

    def _continue_fold(self, step: Step, fold: tile.FoldOp, parts: Sequence[SSAValue]) -> None:
        totals = [self._carry(self.outside.broadcast(x, extents_of(parts[0]))) for x in fold.empty]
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
        extents = [1 if axis == step.axis else extent for axis, extent in enumerate(extents_of(parts[0]))]
        earlier = [self._carry(self.outside.constant(0, dtype_of(part), extents)) for part in parts]
        results = self._combine_if(self.body.map("gt", self.trip, 0), scan, [*earlier, *parts], parts)
        length = self.body.map("sub", self.range.stop, self.range.start)
        last = self.body.constant(0) if backwards else self.body.map("sub", length, 1)
        self.updated[step] = [self._slice(result, step.axis, last, 1) for result in results]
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
