"""Strip-mines axes that are too long for the chip into loops over chunks, whose size `choose-config` picks.

    %x = tile.load … : f32["N"]              %s = scf.for … iter_args(%total = %zero) {
    %s = tile.reduce %x kind="add"             %x = tile.load … : f32[@chunk1]
    tile.store %y, div(%x, %s)        ─►       scf.yield add(%total, tile.reduce %x kind="add")
                                             }
                                             scf.for … {
                                               %x = tile.load … : f32[@chunk2]
                                               tile.store %y, div(%x, %s)

A long axis ends in a *sink*: a store, a reduction or the K of a GEMM. A *sweep* is a loop that makes
a chunk of all that some sinks need, from the loads on, and finishes them for that chunk. Each round takes
one extent in one block, last users first; what is still too large inside a sweep is cut in a later round.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.traits import IsTerminator

from tilec.analysis.bounds import Bounds
from tilec.analysis.polynomials import Polynomials
from tilec.analysis.slices import Step, Trace, sinks_of
from tilec.cost import tunables
from tilec.cost.capacity import Capacity
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.traits import AlongAnAxis, MatrixProduct
from tilec.passes.rewriting import kernels_in, move, ops_in, remove_dead_code
from tilec.passes.tile.simplify import simplify
from tilec.passes.tile.stream_long_axes.branches import select_large_result
from tilec.passes.tile.stream_long_axes.ordering import order_block
from tilec.passes.tile.stream_long_axes.positions import sum_for_position
from tilec.passes.tile.stream_long_axes.reloads import Conflicts
from tilec.passes.tile.stream_long_axes.sweeps import Sweeper


@dataclass(frozen=True)
class StreamLongAxes(ModulePass):
    name = "stream-long-axes"
    needs = Form.REPORTED
    leaves = Form.STREAMED

    longest_row: int = tunables.MOST_IN_A_CLUSTER
    """The most elements that a cluster may hold."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            polynomials = Polynomials(kernel, Bounds(kernel))
            stages = tile.stages_in(kernel)
            if any([_Streamer(stage, polynomials, self.longest_row).run() for stage in stages]):
                simplify(kernel)


class _Streamer:
    def __init__(self, stage: tile.StageOp, polynomials: Polynomials, longest_row: int) -> None:
        self.stage, self.polynomials = stage, polynomials
        self.capacity = Capacity(stage, polynomials.bounds, longest_row)
        self.kept: set[Step] = set()  # loads that must stay whole, since a reload could see a new value

    def run(self) -> bool:
        """Says whether it changed the stage."""
        changed = False
        while self._open_a_branch() or self._sum_for_a_position() or self._stream_an_extent():
            remove_dead_code(self.stage)
            changed = True
        self.capacity.check_what_stays_whole(self.kept)
        return changed

    def _open_a_branch(self) -> bool:
        return any(
            select_large_result(branch, self.capacity, Conflicts(self.stage, self.polynomials))
            for branch in ops_in(self.stage, scf.IfOp)
            if any(map(self.capacity.is_too_large, branch.results))
        )

    def _sum_for_a_position(self) -> bool:
        return any(sum_for_position(load, self.capacity) for load in ops_in(self.stage, tile.LoadOp))

    def _stream_an_extent(self) -> bool:
        """Makes the next sweeps, or else removes one obstacle to them. False when none are wanted."""
        if not (traces := self._next_traces()):
            return False
        conflicts, block = Conflicts(self.stage, self.polynomials), traces[0].root.op.parent
        assert block is not None and block.last_op is not None
        reloads = [
            (step, trace.root.op)
            for trace in traces
            for step in trace.steps
            if isinstance(step.op, tile.LoadOp) and conflicts.of(step.op)
        ]
        for step, sink in reloads:
            if write := conflicts.write_on_the_way(step.op, sink):
                if not conflicts.delay(write, sink):
                    self.kept.add(step)
                return True
        if (order := order_block(block, traces, conflicts)) is None:
            assert reloads, "without reloads, the block's own order serves"
            self.kept.update(step for step, _ in reloads)
            return True
        builder = Builder(block, block.last_op if block.last_op.has_trait(IsTerminator) else None)
        sweeper = Sweeper(self.stage, conflicts.time, self.kept)
        for item in order:
            if isinstance(item, Operation):
                move(item, builder)
            else:
                sweeper.replace_sinks(builder, item)
        return True

    def _next_traces(self) -> list[Trace]:
        """The last sink that wants a sweep, and the others of its block and extent."""
        traces = [Trace(sink, self.kept) for op in self.stage.walk() for sink in sinks_of(op)]
        wanted = [x for x in traces if self.capacity.wants_sweep(x, short_axes_too=False)]
        wanted = wanted or [x for x in traces if self.capacity.wants_sweep(x, short_axes_too=True)]
        # A reduction whose own result is about to be cut waits for that, and is then inside a sweep.
        recomputed = {step.op for trace in wanted for step in trace.steps if step != trace.root}
        best: dict[Operation, Trace] = {}
        for trace in (trace for trace in wanted if trace.root.op not in recomputed):
            best[trace.root.op] = max(best.get(trace.root.op, trace), trace, key=_merit)
        if not best:
            return []
        last = next(reversed(best.values())).root
        return [
            x for x in best.values() if x.root.op.parent is last.op.parent and x.root.extent == last.extent
        ]


def _merit(trace: Trace) -> int:
    """Of a store's axes, the outermost should be one that reductions keep: each chunk then needs its own."""
    collectives = (x for x in trace.steps if x.op.has_trait(AlongAnAxis) or x.op.has_trait(MatrixProduct))
    return sum(not step.scan for step in collectives) - len(trace.sliced)
