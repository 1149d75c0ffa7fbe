"""Separates accesses by different threads to the same memory. It runs last: reuse makes hazards.

    %s = sm.to_shared %x offset=0               %s = sm.to_shared %x offset=0
    %y = sm.from_shared %s              ─►      sm.barrier
                                                %y = sm.from_shared %s

Tensors count too, since within an iteration statements take effect in order. Channels, staging and
mailboxes have their own synchronisation.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import GRID_LOOP, written_tensors
from tilec.analysis.strides import moves_on
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.tile.structure import is_mailbox
from tilec.passes.rewriting import ops_in


class _Touch(NamedTuple):
    memory: range | SSAValue  # bytes of shared memory, or a tensor
    how: str  # "read", "write", or the kind of an atomic whose old values nobody looks at

    def clashes(self, other: _Touch) -> bool:
        if self.how == other.how != "write":
            return False
        if isinstance(self.memory, range) and isinstance(other.memory, range):
            return self.memory.start < other.memory.stop and other.memory.start < self.memory.stop
        return self.memory is other.memory


@dataclass
class _Stretch:
    """What some code does, as seen from outside it."""

    opening: dict[Operation, set[_Touch]] = field(default_factory=dict)  # before its first barrier
    closing: set[_Touch] = field(default_factory=set)  # since its last barrier
    has_barrier: bool = False  # on every path


class InsertBarriers(ModulePass):
    name = "insert-barriers"
    needs = Form.PLANNED
    leaves = Form.SYNCHRONIZED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        bounds = Bounds(op)
        for stage in tile.stages_in(op):
            copied = {copy.channel for copy in ops_in(stage, sm.CopyOp)}
            takes = [take for take in ops_in(stage, sm.TakeOp) if take.channel in copied]
            for buffer in (*ops_in(stage, sm.ToSharedOp), *takes):
                if any(isinstance(use.operation, sm.WgmmaOp | sm.TensorMmaOp) for use in buffer.result.uses):
                    Builder.after(buffer).add(sm.ProxyFenceOp())
            consumers = [role for role in ops_in(stage, sm.RoleOp) if role.kind.data is sm.Role.CONSUMER]
            _Inserter(written_tensors(stage), bounds).visit((consumers[0] if consumers else stage).body.block)


def _clash(earlier: set[_Touch], later: set[_Touch]) -> bool:
    return any(a.clashes(b) for a in earlier for b in later)


class _Inserter:
    def __init__(self, written: set[SSAValue], bounds: Bounds) -> None:
        self.written, self.bounds = written, bounds
        self.in_flight: set[_Touch] = set()  # an MMA reads until it is awaited

    def visit(self, block: Block) -> _Stretch:
        stretch = _Stretch()
        for op in list(block.ops):
            opening, closing = self._effects(op)
            if _clash(stretch.closing, opening):
                Builder.before(op).add(sm.BarrierOp())
                stretch.closing, stretch.has_barrier = set(), True
            if not stretch.has_barrier:
                stretch.opening[op] = opening
            stretch.closing |= closing
        return stretch

    def _effects(self, op: Operation) -> tuple[set[_Touch], set[_Touch]]:
        """What may come before any barrier of the operation's, and what may come after its last."""
        if isinstance(op, sm.TurnOp) and op.action.data is sm.Turn.TAKE:
            return self._touches_of_turn(op), set()
        if not op.regions:
            touches = self._touches(op)
            return (set() if isinstance(op, sm.AwaitOp) else touches), touches
        parts = [self.visit(block) for region in op.regions for block in region.blocks]
        closing = set().union(*(part.closing for part in parts))
        if isinstance(op, scf.ForOp | scf.WhileOp):
            repeated = {x for x in closing if isinstance(x.memory, range) or self._may_revisit(op, x.memory)}
            for part in parts:
                self._guard_the_back_edge(part, repeated)
        return set().union(*(touches for part in parts for touches in part.opening.values())), closing

    def _may_revisit(self, loop: scf.ForOp | scf.WhileOp, tensor: SSAValue) -> bool:
        """Whether two trips may touch one element."""
        if GRID_LOOP in loop.attributes:
            return False
        accesses = [op for op in ops_in(loop, tile.Access) if op.base is tensor]
        return not (
            isinstance(loop, scf.ForOp) and len(accesses) == 1 and moves_on(accesses[0], loop, self.bounds)
        )

    def _touches_of_turn(self, take: sm.TurnOp) -> set[_Touch]:
        """A barrier within a turn would wait for the warpgroup that waits for the turn, so it goes before."""
        touches, op = set[_Touch](), take.next_op
        while op is not None and not isinstance(op, sm.TurnOp):
            touches, op = touches | self._touches(op), op.next_op
        return touches

    def _guard_the_back_edge(self, body: _Stretch, previous: set[_Touch]) -> None:
        ops = list(body.opening)
        for i, op in enumerate(ops):
            if _clash(previous, body.opening[op]):
                Builder.before(op).add(sm.BarrierOp())
                body.opening = {earlier: body.opening[earlier] for earlier in ops[:i]}
                return

    def _touches(self, op: Operation) -> set[_Touch]:
        if isinstance(op, sm.PrivateAtomicOp | sm.JoinCopiesOp):
            copies = sm.copies_of(op.copies)
            how = "read" if isinstance(op, sm.JoinCopiesOp) else copies.kind.data
            return {_Touch(range(copies.start, copies.start + copies.bytes), how)}
        if isinstance(op, tile.Access) and not isinstance(op, sm.PrefetchOp):
            how = "read" if isinstance(op, tile.LoadOp) else "write"
            how = (
                op.kind.data if isinstance(op, tile.AtomicOp) and op.commutes and not op.result.uses else how
            )
            return {_Touch(op.base, how)} if op.base in self.written and not is_mailbox(op.base) else set()
        if isinstance(op, sm.ToSharedOp | sm.ScatterOp | sm.PrivateCopiesOp):
            return {_Touch(range(op.start, op.start + op.bytes), "write")}
        if isinstance(op, sm.AwaitOp):
            reads, self.in_flight = self.in_flight, self.in_flight if op.pending.data else set()
            return set(reads)
        buffers = [x.owner for x in op.operands if isinstance(x.owner, sm.ToSharedOp | sm.ScatterOp)]
        reads = {_Touch(range(buffer.start, buffer.start + buffer.bytes), "read") for buffer in buffers}
        if isinstance(op, sm.WgmmaOp):
            self.in_flight |= reads
        return reads
