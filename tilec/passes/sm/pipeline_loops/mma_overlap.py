"""The schedules that keep the tensor cores busy across a loop's iterations, and ping-pong.

A GEMM's main loop, whose MMAs only accumulate, keeps each in flight into the next iteration. In any other, as
in attention's backward pass, MMAs that do not depend on each other start together, and each is awaited late.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr
from xdsl.ir import Block, Operation, SSAValue

from tilec.analysis.dataflow import GRID_LOOP, defined_inside, is_cheap, terminator_of
from tilec.analysis.slices import operand_slice
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.types import is_tile
from tilec.passes.rewriting import erase, maker, move, ops_in, replace


def mmas_of(loop: scf.ForOp) -> list[sm.WgmmaOp]:
    """The loop's MMAs, if nothing in it stands in the way of a schedule."""
    mmas = ops_in(loop, sm.WgmmaOp)
    plain = GRID_LOOP not in loop.attributes and tile.constant_of(loop.step) == 1
    return (
        mmas if plain and all(op.parent_op() is loop for op in mmas) and not ops_in(loop, sm.FetchOp) else []
    )


def await_of(mma: sm.WgmmaOp) -> sm.AwaitOp:
    user = mma.result.get_user_of_unique_use()
    assert isinstance(user, sm.AwaitOp)
    return user


def stays_put(operand: SSAValue, loop: scf.ForOp) -> bool:
    """Whether the next iteration leaves this operand's storage alone."""
    return isinstance(operand.owner, sm.TakeOp) or not defined_inside(operand, loop)


def need_two_slots(releases: Iterable[sm.ReleaseOp]) -> None:
    for release in releases:
        channel = maker(release.channel, sm.ChannelOp)
        channel.least = IntAttr(max(2, channel.least.data))


def accumulator_of(mma: sm.WgmmaOp, loop: scf.ForOp) -> int | None:
    """The loop variable that this MMA's result goes to, alone or through further MMAs' addends."""
    use = await_of(mma).outputs[0].get_unique_use()
    if use is None:
        return None
    if isinstance(following := use.operation, sm.WgmmaOp) and following.addend is not None:
        return accumulator_of(following, loop) if use.index == 2 else None
    return use.index if use.operation is terminator_of(loop.body.block) else None


def keep_mmas_in_flight(loop: scf.ForOp) -> bool:
    mmas, body = mmas_of(loop), loop.body.block
    variables = [accumulator_of(mma, loop) for mma in mmas]
    for mma, variable in zip(mmas, variables):
        if variable is None or mma.addend is None or not (stays_put(mma.a, loop) and stays_put(mma.b, loop)):
            return False
        continues = isinstance(mma.addend.owner, sm.AwaitOp) and defined_inside(mma.addend, loop)
        if not mma.addend.has_one_use() or not (continues or mma.addend is body.args[1 + variable]):
            return False
    read = {x.owner.channel for mma in mmas for x in mma.operands if isinstance(x.owner, sm.TakeOp)}
    releases = [op for op in body.ops if isinstance(op, sm.ReleaseOp) and op.channel in read]
    if not mmas or any(maker(release.channel, sm.ChannelOp).slots.data < 2 for release in releases):
        return False
    for mma in mmas:
        replace(await_of(mma), [mma.result])
    inside, after = Builder.before(terminator_of(body)), Builder.after(loop)
    inside.add(sm.AwaitOp([], pending=len(mmas)))
    sums = [loop.res[i] for i in dict.fromkeys(variables) if i is not None]
    finish = after.add(sm.AwaitOp(sums))
    for pending, done in zip(sums, finish.outputs):
        pending.replace_uses_with_if(done, lambda use: use.operation is not finish)
    has_previous, has_run = inside.map("gt", body.args[0], loop.lb), after.map("gt", loop.ub, loop.lb)
    need_two_slots(releases)
    for release in releases:
        inside.add(sm.ReleaseOp(release.channel, has_previous))
        after.add(sm.ReleaseOp(release.channel, has_run))
        erase(release)
    return True


def interleave_mmas(loop: scf.ForOp) -> bool:
    mmas, body = mmas_of(loop), loop.body.block
    shared = [x for mma in mmas for x in (mma.a, mma.b) if not is_tile(x)]
    if ops_in(loop, sm.CopyOp) or not all(stays_put(operand, loop) for operand in shared):
        return False
    for earlier, mma in itertools.pairwise(mmas):
        if earlier.addend is None and mma.addend is None and not is_tile(mma.a):
            _hoist_behind(earlier, mma)
    for wait in map(await_of, mmas):
        releases = list(itertools.takewhile(lambda op: isinstance(op, sm.ReleaseOp), _following(wait)))
        users = {body.find_ancestor_op_in_block(use.operation) for use in wait.outputs[0].uses}
        first_user = next(op for op in _following(wait) if op in users or op is body.last_op)
        # A mask that was made for that user would otherwise exist whole across the wait.
        while (op := first_user.prev_op) and any(is_tile(x) and is_cheap(x) for x in op.results[:1]):
            first_user = op
        for op in (wait, *releases):
            move(op, Builder.before(first_user))
    count_pending(body)
    if len(mmas) > 2:
        _release_vectors_last(body)
    return any(op.pending.data for op in body.ops if isinstance(op, sm.AwaitOp))


def _release_vectors_last(body: Block) -> None:
    """Releasing what threads have read takes a fence, which is least in the way under the last MMAs."""
    last = [op for op in body.ops if isinstance(op, sm.WgmmaOp)][-1]
    for op in list(itertools.takewhile(lambda op: op is not last, body.ops)):
        if isinstance(op, sm.ReleaseOp) and sm.shared_of(op.channel).shape[0] == 1:
            move(op, Builder.after(last))


def _following(op: Operation) -> Iterator[Operation]:
    while op.next_op is not None:
        op = op.next_op
        yield op


def _hoist_behind(earlier: sm.WgmmaOp, mma: sm.WgmmaOp) -> None:
    """With its slots' waits and the scalars that they need, unless a tile stands in the way."""
    between = list(itertools.takewhile(lambda op: op is not mma, _following(earlier)))
    roots = [mma, *(op for op in between if isinstance(op, sm.ZeroTailOp) and op.slot in (mma.a, mma.b))]
    inputs = operand_slice((x for op in roots for x in op.operands), lambda x: x.owner in between)
    needed = {*roots, *(x.owner for x in inputs)}
    moved = [op for op in between if op in needed]
    only_scalars = not any(is_tile(value) for op in moved for value in (*op.operands, *op.results))
    if only_scalars and all(
        isinstance(op, tile.MapOp | tile.AssumeOp | sm.TakeOp | sm.ZeroTailOp) for op in moved
    ):
        builder = Builder.before(next(op for op in between if op not in needed))
        for op in (*moved, mma):
            move(op, builder)


def count_pending(block: Block) -> None:
    """MMAs finish in order, so a wait may leave those that started after its own.

    It never counts one that has finished: ptxas would take it to be running again, and add a wait.
    """
    started: list[SSAValue] = []
    finished = 0
    for op in block.ops:
        if isinstance(op, sm.WgmmaOp):
            started.append(op.result)
        elif isinstance(op, sm.AwaitOp):
            finished = max(finished, started.index(op.values[0]) + 1)
            op.pending = IntAttr(len(started) - finished)


def ping_pong_at_last_mma(loop: scf.ForOp) -> None:
    """Among many MMAs, this is enough to keep two warpgroups half an iteration apart."""
    mmas = mmas_of(loop)
    if len(mmas) > 2 and is_tile(mmas[-1].a):
        Builder.before(mmas[-1]).add(sm.TurnOp(sm.Turn.TAKE))
        Builder.after(mmas[-1]).add(sm.TurnOp(sm.Turn.PASS))
