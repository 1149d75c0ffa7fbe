"""The schedules of `pipeline-loops` that keep the tensor cores busy across a loop's iterations.

A loop whose products only accumulate lets each run on into the next iteration. A loop that goes from one
product through arithmetic to a second delays the second by an iteration, under the next arithmetic:

    first(i); between(i); last(i)     ─►     start first(i); start last(i - 1); between(i); await both

Within an iteration, products that do not depend on each other start together, and each is awaited late.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr
from xdsl.ir import Block, Operation, SSAValue

from tilec.analysis.dataflow import GRID_LOOP, defined_inside, is_cheap, terminator_of
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.types import is_scalar, is_tile
from tilec.passes.rewriting import add_for, add_if, erase, maker, move, ops_in, replace

Values = dict[SSAValue, SSAValue]


def _products(loop: scf.ForOp) -> list[sm.MmaOp]:
    """The loop's MMAs, if nothing in it stands in the way of a schedule."""
    mmas = ops_in(loop, sm.MmaOp)
    plain = GRID_LOOP not in loop.attributes and tile.constant_of(loop.step) == 1
    return (
        mmas if plain and all(op.parent_op() is loop for op in mmas) and not ops_in(loop, sm.FetchOp) else []
    )


def _await_of(mma: sm.MmaOp) -> sm.AwaitOp:
    user = mma.result.get_user_of_unique_use()
    assert isinstance(user, sm.AwaitOp)
    return user


def _stays_put(operand: SSAValue, loop: scf.ForOp) -> bool:
    """Whether the next iteration leaves this operand's storage alone."""
    return isinstance(operand.owner, sm.TakeOp) or not defined_inside(operand, loop)


def _need_two_slots(releases: Iterable[sm.ReleaseOp]) -> None:
    for release in releases:
        channel = maker(release.channel, sm.ChannelOp)
        channel.least = IntAttr(max(2, channel.least.data))


def _variable_summed_by(mma: sm.MmaOp, loop: scf.ForOp) -> int | None:
    """The loop variable that this product's result goes to, alone or through further products' addends."""
    use = _await_of(mma).outputs[0].get_unique_use()
    if use is not None and isinstance(following := use.operation, sm.MmaOp) and following.addend is not None:
        return _variable_summed_by(following, loop) if use.index == 2 else None
    return use.index if use is not None and use.operation is terminator_of(loop.body.block) else None


def let_products_run_on(loop: scf.ForOp) -> bool:
    mmas, body = _products(loop), loop.body.block
    variables = [_variable_summed_by(mma, loop) for mma in mmas]
    for mma, variable in zip(mmas, variables):
        if (
            variable is None
            or mma.addend is None
            or not (_stays_put(mma.a, loop) and _stays_put(mma.b, loop))
        ):
            return False
        continues = isinstance(mma.addend.owner, sm.AwaitOp) and defined_inside(mma.addend, loop)
        if not mma.addend.has_one_use() or not (continues or mma.addend is body.args[1 + variable]):
            return False
    read = {x.owner.channel for mma in mmas for x in mma.operands if isinstance(x.owner, sm.TakeOp)}
    releases = [op for op in body.ops if isinstance(op, sm.ReleaseOp) and op.channel in read]
    if not mmas or any(maker(release.channel, sm.ChannelOp).slots.data < 2 for release in releases):
        return False
    for mma in mmas:
        replace(_await_of(mma), [mma.result])
    inside, after = Builder.before(terminator_of(body)), Builder.after(loop)
    inside.add(sm.AwaitOp([], pending=len(mmas)))
    sums = [loop.res[i] for i in dict.fromkeys(variables) if i is not None]
    finish = after.add(sm.AwaitOp(sums))
    for pending, done in zip(sums, finish.outputs):
        pending.replace_uses_with_if(done, lambda use: use.operation is not finish)
    has_previous, has_run = inside.map("gt", body.args[0], loop.lb), after.map("gt", loop.ub, loop.lb)
    for release in releases:
        inside.add(sm.ReleaseOp(release.channel, has_previous))
        after.add(sm.ReleaseOp(release.channel, has_run))
    _need_two_slots(releases)
    for release in releases:
        erase(release)
    return True


def start_early_and_await_late(loop: scf.ForOp) -> None:
    mmas, body = _products(loop), loop.body.block
    shared = [x for mma in mmas for x in (mma.a, mma.b) if not is_tile(x)]
    if ops_in(loop, sm.CopyOp) or not all(_stays_put(operand, loop) for operand in shared):
        return
    for earlier, mma in itertools.pairwise(mmas):
        if earlier.addend is None and mma.addend is None and not is_tile(mma.a):
            _hoist_behind(earlier, mma)
    for wait in map(_await_of, mmas):
        releases = list(itertools.takewhile(lambda op: isinstance(op, sm.ReleaseOp), _following(wait)))
        users = {body.find_ancestor_op_in_block(use.operation) for use in wait.outputs[0].uses}
        first_user = next(op for op in _following(wait) if op in users or op is body.last_op)
        # A mask that was made for that user would otherwise exist whole across the wait.
        while (
            (before := first_user.prev_op)
            and before.results
            and is_tile(before.results[0])
            and is_cheap(before.results[0])
        ):
            first_user = before
        for op in (wait, *releases):
            move(op, Builder.before(first_user))
    _count_pending(body)


def _following(op: Operation) -> Iterator[Operation]:
    while op.next_op is not None:
        op = op.next_op
        yield op


def _hoist_behind(earlier: sm.MmaOp, mma: sm.MmaOp) -> None:
    """With its slots' waits and the scalars that they need, unless a tile stands in the way."""
    between = list(itertools.takewhile(lambda op: op is not mma, _following(earlier)))
    needed: set[Operation] = {mma}
    for op in reversed(between):
        zeroes = isinstance(op, sm.ZeroTailOp) and op.slot in (mma.a, mma.b)
        if zeroes or any(use.operation in needed for result in op.results for use in result.uses):
            needed.add(op)
    moved = [op for op in between if op in needed]
    only_scalars = not any(is_tile(value) for op in moved for value in (*op.operands, *op.results))
    if only_scalars and all(
        isinstance(op, tile.MapOp | tile.AssumeOp | sm.TakeOp | sm.ZeroTailOp) for op in moved
    ):
        builder = Builder.before(next(op for op in between if op not in needed))
        for op in (*moved, mma):
            move(op, builder)


def _count_pending(block: Block) -> None:
    """Products finish in order, so a wait may leave those that started after its own.

    It never counts one that has finished: ptxas would take it to be running again, and add a wait.
    """
    started: list[SSAValue] = []
    finished = 0
    for op in block.ops:
        if isinstance(op, sm.MmaOp):
            started.append(op.result)
        elif isinstance(op, sm.AwaitOp):
            finished = max(finished, started.index(op.values[0]) + 1)
            op.pending = IntAttr(len(started) - finished)


def take_turns_at_last_product(loop: scf.ForOp) -> None:
    """Among many products, this is enough to keep two warpgroups half an iteration apart."""
    mmas = _products(loop)
    if len(mmas) > 2 and is_tile(mmas[-1].a):
        Builder.before(mmas[-1]).add(sm.TurnOp("take"))
        Builder.after(mmas[-1]).add(sm.TurnOp("pass"))


def delay_last_product(loop: scf.ForOp, turns: bool) -> None:
    mmas = _products(loop)
    # With more products there is work to overlap anyway, and the registers are better spent on tiles.
    if len(mmas) == 2 and not ops_in(loop, sm.CopyOp) and (late := _late_operations(loop, mmas[-1])):
        _Expander(loop, mmas[0], mmas[-1], late).expand(turns)


def _late_operations(loop: scf.ForOp, mma: sm.MmaOp) -> list[Operation]:
    """The product, its accumulator's arithmetic, and its slots' waits; none if they cannot be delayed."""
    body, variable = loop.body.block, _variable_summed_by(mma, loop)
    shared = [operand for operand in (mma.a, mma.b) if isinstance(operand.type, sm.SharedType)]
    if variable is None or not all(_stays_put(operand, loop) for operand in shared):
        return []
    late: set[Operation] = {mma, _await_of(mma)}
    value: SSAValue = body.args[1 + variable]
    while value is not mma.addend:
        user = value.get_user_of_unique_use()
        if not isinstance(user, tile.MapOp) or user.parent is not body:
            return []
        late.add(user)
        value = user.result
    if not value.has_one_use():
        return []
    for slot in shared:
        if isinstance(take := slot.owner, sm.TakeOp) and take.parent is body:
            users = {use.operation for use in slot.uses}
            if all(user is mma or isinstance(user, sm.ZeroTailOp) for user in users):
                late |= {take, *users}
            late |= {use.operation for use in take.channel.uses if isinstance(use.operation, sm.ReleaseOp)}
    return [op for op in body.ops if op in late]


class _Expander:
    """Writes the first iteration's early part, the overlapped loop, and the last iteration's late part."""

    def __init__(self, loop: scf.ForOp, first: sm.MmaOp, last: sm.MmaOp, late: list[Operation]) -> None:
        self.loop, self.body = loop, loop.body.block
        *ops, self.end = self.body.ops
        self.variable = _variable_summed_by(last, loop)
        self.early = [op for op in ops if op not in late]
        self.late = late
        self.first, self.last = first, last
        self.of_the_counter = self._functions_of_the_counter()
        made_late = {result for op in late for result in op.results}
        assert self.variable is not None
        self.accumulator = self.body.args[1 + self.variable]
        inputs = dict.fromkeys(x for op in late for x in op.operands if defined_inside(x, loop))
        self.handed_on = [x for x in inputs if x not in {*made_late, *self.of_the_counter, self.accumulator}]

    def _functions_of_the_counter(self) -> set[SSAValue]:
        """These are worked out again for the iteration before, so that what is known of them stays known."""
        found: set[SSAValue] = {self.body.args[0]}
        for op in self.early:
            scalar = isinstance(op, tile.MapOp | tile.AssumeOp) and is_scalar(op.result)
            if scalar and all(x in found or not defined_inside(x, self.loop) for x in op.operands):
                found.add(op.results[0])
        return found

    def expand(self, turns: bool) -> None:
        loop, outer = self.loop, Builder.before(self.loop)
        _need_two_slots(op for op in self.late if isinstance(op, sm.ReleaseOp))
        branch, builder, never = add_if(outer, outer.map("lt", loop.lb, loop.ub), loop.res)
        never.add(scf.YieldOp(*loop.iter_args))

        first: Values = dict(zip(self.body.args, (loop.lb, *loop.iter_args)))
        _copy(builder, self.early, first)
        state = self._state(first, first[self.accumulator])
        steady, inner = add_for(builder, builder.map("add", loop.lb, 1), loop.ub, loop.step, state)
        self._overlap(inner, turns)

        last = self._late_values(builder, builder.map("sub", loop.ub, 1), steady.res)
        _copy(builder, self.late, last)
        _count_pending(builder.block)
        results: list[SSAValue] = list(steady.res[: len(loop.res)])
        assert self.variable is not None
        results[self.variable] = last[self.end.operands[self.variable]]
        builder.add(scf.YieldOp(*results))
        replace(loop, branch.results)

    def _state(self, early: Values, accumulator: SSAValue) -> list[SSAValue]:
        """The loop's variables, then what the late part needs of the early part."""
        variables = [
            accumulator if i == self.variable else early.get(x, x) for i, x in enumerate(self.end.operands)
        ]
        return variables + [early[value] for value in self.handed_on]

    def _late_values(self, builder: Builder, counter: SSAValue, state: Sequence[SSAValue]) -> Values:
        assert self.variable is not None
        values: Values = {self.body.args[0]: counter, self.accumulator: state[self.variable]}
        _copy(builder, [op for op in self.early if self.of_the_counter.intersection(op.results)], values)
        return values | dict(zip(self.handed_on, state[len(self.loop.res) :]))

    def _overlap(self, builder: Builder, turns: bool) -> None:
        counter, *state = builder.block.args
        early: Values = dict(zip(self.body.args, builder.block.args))
        late = self._late_values(builder, builder.map("sub", counter, 1), state)
        early_split = self.early.index(self.first) + 1
        late_split = self.late.index(self.last) + 1
        # The next left operand overwrites the one in flight, so it is made after the wait.
        remade = [op for op in self.early[early_split:] if self._only_feeds_late(op)]

        _copy(builder, self.early[:early_split], early)
        _copy(builder, self.late[:late_split], late)
        # A barrier within a turn would wait for the warpgroup that is waiting for the turn.
        if turns and not any(isinstance(op, sm.ZeroTailOp) for op in self.late):
            Builder.before(maker(early[self.first.result], sm.MmaOp)).add(sm.TurnOp("take"))
            builder.add(sm.TurnOp("pass"))
        _copy(builder, [op for op in self.early[early_split:] if op not in remade], early)
        _copy(builder, self.late[late_split:], late)
        _copy(builder, remade, early)
        _count_pending(builder.block)
        assert self.variable is not None
        builder.add(scf.YieldOp(*self._state(early, late[self.end.operands[self.variable]])))

    def _only_feeds_late(self, op: Operation) -> bool:
        is_cast = isinstance(op, tile.MapOp) and op.kind.data == "cast"
        return is_cast and all(use.operation is self.last for use in op.results[0].uses)


def _copy(builder: Builder, ops: Iterable[Operation], values: Values) -> None:
    for op in ops:
        builder.add(op.clone(values))
