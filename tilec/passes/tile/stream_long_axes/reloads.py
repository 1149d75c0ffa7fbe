"""Whether a load that a sweep repeats still sees what it saw in its own place."""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Operation

from tilec.analysis.dataflow import ancestors
from tilec.analysis.liveness import Timeline
from tilec.analysis.polynomials import Polynomials
from tilec.analysis.slices import Step
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, extents_of, is_tile
from tilec.passes.rewriting import move, ops_in


class Conflicts:
    """Which accesses of one stage, as it stands, must keep their order."""

    def __init__(self, stage: tile.StageOp, polynomials: Polynomials) -> None:
        self.time, self._polynomials = Timeline(stage).start, polynomials
        self._accesses = [op for op in ops_in(stage, tile.Access) if not is_tile(op.base)]

    def of(self, op: Operation) -> list[tile.Access]:
        """The other accesses that may touch one of its elements, where one of the two writes."""
        if not isinstance(op, tile.Access):
            return []
        return [
            other
            for other in self._accesses
            if other is not op
            and other.base is op.base
            and not (isinstance(op, tile.LoadOp) and isinstance(other, tile.LoadOp))
            and not (self._lies_below(op, other) or self._lies_below(other, op))
        ]

    def _lies_below(self, lower: tile.Access, upper: tile.Access) -> bool:
        """Whether, along some axis of the tensor, one ends before the other begins."""
        for ours, theirs in zip(lower.indices, upper.indices):
            extent = extents_of(lower.tile)[ours.axis] if ours.axis >= 0 else 1
            step, their_step = _step_of(ours), _step_of(theirs)
            if step and their_step and not isinstance(extent, Axis):
                cases = self._polynomials.cases(ours.start, theirs.start)
                if all(self._polynomials.bound(b - a - (extent - 1) * step).low > 0 for a, b in cases):
                    return True
        return False

    def stay_in_their_chunk(self, first: Step, second: Step) -> bool:
        """Whether two accesses can only meet at the same chunk of a sweep that does both."""
        assert isinstance(first.op, tile.Access) and isinstance(second.op, tile.Access)
        return any(
            (ours.axis, theirs.axis) == (first.axis, second.axis)
            and 0 != _step_of(ours) == _step_of(theirs)
            and all(a == b for a, b in self._polynomials.cases(ours.start, theirs.start))
            for ours, theirs in zip(first.op.indices, second.op.indices)
        )

    def write_on_the_way(self, load: Operation, sink: Operation) -> tile.Access | None:
        """A write that may run after a load in an outer block, but before the block of the sink begins."""
        assert sink.parent is not None and sink.parent.first_op is not None
        if load.parent is sink.parent:
            return None
        entry = self.time[sink.parent.first_op]
        loops = [
            x for x in ancestors(sink) if isinstance(x, scf.ForOp | scf.WhileOp) and not x.is_ancestor(load)
        ]
        for write in self.of(load):
            precedes = self.time[load] < self.time[write] < entry and not _on_other_sides(write, sink)
            if precedes or any(loop.is_ancestor(write) for loop in loops):
                return write
        return None

    def delay(self, write: tile.Access, sink: Operation) -> bool:
        """Moves a store below the loop or the branch that holds the sink, unless something there needs it."""
        assert write.parent is not None
        holder = write.parent.find_ancestor_op_in_block(sink)
        if not isinstance(write, tile.StoreOp) or holder is None or holder is sink:
            return False
        first, last = self.time[write], max(self.time[op] for op in holder.walk())
        if first > self.time[holder] or any(first < self.time[other] <= last for other in self.of(write)):
            return False
        move(write, Builder.after(holder))
        return True


def _on_other_sides(first: Operation, second: Operation) -> bool:
    return any(
        isinstance(branch, scf.IfOp)
        and branch.true_region.is_ancestor(first)
        and branch.false_region.is_ancestor(second)
        for branch in ancestors(first)
    )


def _step_of(index: tile.Index) -> int:
    """The positive distance between its positions, or 0 where it is not known."""
    if is_tile(index.start):
        return 0
    return 1 if index.axis < 0 else max(0, int(tile.constant_of(index.step) or 0))
