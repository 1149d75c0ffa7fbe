"""The multistage pipeline: `cp.async` copies start some iterations before they are needed.

for i: copy(i); take; use       ─►      for j < 2: copy(j)
                                        for i: if i + 2 < n: copy(i + 2); take; use
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from tilec.analysis.dataflow import GRID_LOOP, defined_inside, is_pure, terminator_of
from tilec.analysis.slices import operand_slice
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.passes.rewriting import add_for, add_if, erase


def _inputs(copy: sm.CopyOp, loop: scf.ForOp, written: set[SSAValue]) -> set[Operation] | None:
    """The loop's operations that a copy needs, if they follow from its counter alone."""

    def varies(value: SSAValue) -> bool:
        return value is not loop.body.block.args[0] and defined_inside(value, loop)

    owners = {value.owner for value in operand_slice(copy.operands, varies) if varies(value)}
    pure = {op for op in owners if isinstance(op, Operation) and is_pure(op, written)}
    return {copy, *pure} if pure == owners else None


Copies = dict[sm.CopyOp, set[Operation]]


def foreseeable_copies(loop: scf.ForOp, written: set[SSAValue]) -> Copies:
    if GRID_LOOP in loop.attributes or tile.constant_of(loop.step) != 1:
        return {}
    inputs = {op: _inputs(op, loop, written) for op in loop.body.block.ops if isinstance(op, sm.CopyOp)}
    return {copy: ops for copy, ops in inputs.items() if ops is not None}


def _place_for_copies(body: Block, slots: int, in_flight: bool) -> tuple[Operation, int]:
    """What they go before, and how many iterations ahead they can then be."""
    if not in_flight:
        work = (op for op in body.ops if op.regions or isinstance(op, sm.Mma))
        return next(work, terminator_of(body)), slots - 1
    if slots == 2:  # only after the release is a slot free
        return terminator_of(body), 1
    # Under the MMAs, and as far as can be from the next proxy fence, which would wait for them.
    return next(op for op in body.ops if isinstance(op, sm.AwaitOp)), slots - 2


def copy_ahead(loop: scf.ForOp, copies: Copies, slots: int, in_flight: bool) -> None:
    body, needed = loop.body.block, set().union(*copies.values())
    anchor, distance = _place_for_copies(body, slots, in_flight)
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
