"""The part of `pipeline-loops` that starts copies some iterations before they are needed.

for i: copy(i); take; use       ─►      for j < 2: copy(j)
                                        for i: if i + 2 < n: copy(i + 2); take; use
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from tilec.analysis.dataflow import GRID_LOOP, defined_inside, inner_loops_around, is_pure, terminator_of
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.passes.rewriting import add_for, add_if, erase, maker, ops_in, target_of

_MOST_SLOTS = 4


def affordable_slots(stage: tile.StageOp) -> int:
    """The distance is part of the code, so unlike other rings these cannot be cut down afterwards."""
    fillers = [op for op in stage.walk() if isinstance(op, sm.FetchOp | sm.CopyOp) and inner_loops_around(op)]
    rings = {maker(op.channel, sm.ChannelOp) for op in fillers}
    others = sum(sm.shared_of(op.result).bytes for op in ops_in(stage, sm.Allocation) if op not in rings)
    each, limit = max(1, sum(ring.slot_bytes for ring in rings)), target_of(stage).shared_bytes
    share = limit // stage.resident_blocks
    return min(_MOST_SLOTS, max((share - others) // each, min(2, (limit - others) // each)))


def _inputs(copy: sm.CopyOp, loop: scf.ForOp, written: set[SSAValue]) -> set[Operation] | None:
    """The loop's operations that a copy needs, if they follow from its counter alone."""
    found: set[Operation] = {copy}
    waiting = list(copy.operands)
    for value in waiting:
        op = value.owner
        if value is loop.body.block.args[0] or not defined_inside(value, loop) or op in found:
            continue
        if not isinstance(op, Operation) or not is_pure(op, written):
            return None
        found.add(op)
        waiting += op.operands
    return found


Copies = dict[sm.CopyOp, set[Operation]]


def foreseeable_copies(loop: scf.ForOp, written: set[SSAValue]) -> Copies:
    if GRID_LOOP in loop.attributes or tile.constant_of(loop.step) != 1:
        return {}
    inputs = {op: _inputs(op, loop, written) for op in loop.body.block.ops if isinstance(op, sm.CopyOp)}
    return {copy: ops for copy, ops in inputs.items() if ops is not None}


def _place_for_copies(body: Block, slots: int, runs_on: bool) -> tuple[Operation, int]:
    """What they go before, and how many iterations ahead they can then be."""
    if not runs_on:
        work = (op for op in body.ops if op.regions or isinstance(op, sm.Mma))
        return next(work, terminator_of(body)), slots - 1
    if slots == 2:  # only after the release is a slot free
        return terminator_of(body), 1
    # Under the products, and as far as can be from the next proxy fence, which would wait for them.
    return next(op for op in body.ops if isinstance(op, sm.AwaitOp)), slots - 2


def copy_ahead(loop: scf.ForOp, copies: Copies, slots: int, runs_on: bool) -> None:
    body, needed = loop.body.block, set().union(*copies.values())
    anchor, distance = _place_for_copies(body, slots, runs_on)
    channels = [copy.channel for copy in copies]

    def copy_for(builder: Builder, counter: SSAValue) -> None:
        values: dict[SSAValue, SSAValue] = {body.args[0]: counter}
        for channel in channels:  # all first, so that the copies' address arithmetic can interleave
            builder.add(sm.AcquireOp(channel))
        for op in [op for op in body.ops if op in needed]:
            builder.add(op.clone(values))
        builder.add(scf.YieldOp())

    before = Builder.before(loop)
    primed = before.map("min", before.map("add", loop.lb, distance), loop.ub)
    _, priming = add_for(before, loop.lb, primed, loop.step)
    copy_for(priming, priming.block.args[0])

    inside = Builder.before(anchor)
    ahead = inside.map("add", body.args[0], distance)
    _, then, otherwise = add_if(inside, inside.map("lt", ahead, loop.ub))
    copy_for(then, ahead)
    otherwise.add(scf.YieldOp())
    acquires = [op for op in body.ops if isinstance(op, sm.AcquireOp) and op.channel in channels]
    for op in (*acquires, *copies):
        erase(op)
