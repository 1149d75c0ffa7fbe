"""The schedule for two chained MMAs with arithmetic between, as in FlashAttention-3's forward pass.

The second is delayed by an iteration, under the next arithmetic, and two warpgroups play ping-pong:

    first(i); between(i); last(i)     ─►     start first(i); start last(i - 1); between(i); await both
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import defined_inside
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.types import is_scalar
from tilec.passes.rewriting import add_for, add_if, maker, ops_in, replace
from tilec.passes.sm.pipeline_loops.mma_overlap import (
    accumulator_of,
    await_of,
    count_pending,
    mmas_of,
    need_two_slots,
    stays_put,
)

Values = dict[SSAValue, SSAValue]


def delay_last_mma(loop: scf.ForOp, turns: bool) -> scf.ForOp | None:
    """Gives the loop of the steady state, if it could."""
    mmas = mmas_of(loop)
    # With more MMAs there is work to overlap anyway, and the registers are better spent on tiles.
    if len(mmas) == 2 and not ops_in(loop, sm.CopyOp) and (late := _late_operations(loop, mmas[-1])):
        return _Expander(loop, mmas[0], mmas[-1], late).expand(turns)
    return None


def _late_operations(loop: scf.ForOp, mma: sm.WgmmaOp) -> list[Operation]:
    """The MMA, its accumulator's arithmetic, and its slots' waits; none if they cannot be delayed."""
    body, variable = loop.body.block, accumulator_of(mma, loop)
    shared = [operand for operand in (mma.a, mma.b) if isinstance(operand.type, sm.SharedType)]
    if variable is None or not all(stays_put(operand, loop) for operand in shared):
        return []
    late: set[Operation] = {mma, await_of(mma)}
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
    """Writes the software pipeline: the first early part, the steady state, and the last late part."""

    def __init__(self, loop: scf.ForOp, first: sm.WgmmaOp, last: sm.WgmmaOp, late: list[Operation]) -> None:
        self.loop, self.body = loop, loop.body.block
        *ops, self.end = self.body.ops
        variable = accumulator_of(last, loop)
        assert variable is not None
        self.variable = variable
        self.early = [op for op in ops if op not in late]
        self.late = late
        self.first, self.last = first, last
        self.of_the_counter = self._functions_of_the_counter()
        made_late = {result for op in late for result in op.results}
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

    def expand(self, turns: bool) -> scf.ForOp:
        loop, outer = self.loop, Builder.before(self.loop)
        need_two_slots(op for op in self.late if isinstance(op, sm.ReleaseOp))
        branch, builder, never = add_if(outer, outer.map("lt", loop.lb, loop.ub), loop.res)
        never.add(scf.YieldOp(*loop.iter_args))

        first: Values = dict(zip(self.body.args, (loop.lb, *loop.iter_args)))
        _copy(builder, self.early, first)
        state = self._state(first, first[self.accumulator])
        steady, inner = add_for(builder, builder.map("add", loop.lb, 1), loop.ub, loop.step, state)
        self._overlap(inner, turns)

        last = self._late_values(builder, builder.map("sub", loop.ub, 1), steady.res)
        _copy(builder, self.late, last)
        count_pending(builder.block)
        results: list[SSAValue] = list(steady.res[: len(loop.res)])
        results[self.variable] = last[self.end.operands[self.variable]]
        builder.add(scf.YieldOp(*results))
        replace(loop, branch.results)
        return steady

    def _state(self, early: Values, accumulator: SSAValue) -> list[SSAValue]:
        """The loop's variables, then what the late part needs of the early part."""
        variables = [
            accumulator if i == self.variable else early.get(x, x) for i, x in enumerate(self.end.operands)
        ]
        return variables + [early[value] for value in self.handed_on]

    def _late_values(self, builder: Builder, counter: SSAValue, state: Sequence[SSAValue]) -> Values:
        values: Values = {self.body.args[0]: counter, self.accumulator: state[self.variable]}
        _copy(builder, [op for op in self.early if self.of_the_counter.intersection(op.results)], values)
        return values | dict(zip(self.handed_on, state[len(self.loop.res) :]))

    def _overlap(self, builder: Builder, turns: bool) -> None:
        counter, *state = builder.block.args
        early: Values = dict(zip(self.body.args, builder.block.args))
        late = self._late_values(builder, builder.map("sub", counter, 1), state)
        early_split = self.early.index(self.first) + 1
        late_split = self.late.index(self.last) + 1
        # The next A operand overwrites the one in flight, so it is made after the wait.
        remade = [op for op in self.early[early_split:] if self._only_feeds_late(op)]

        _copy(builder, self.early[:early_split], early)
        _copy(builder, self.late[:late_split], late)
        # A barrier within a turn would wait for the warpgroup that is waiting for the turn.
        if turns and not any(isinstance(op, sm.ZeroTailOp) for op in self.late):
            Builder.before(maker(early[self.first.result], sm.WgmmaOp)).add(sm.TurnOp(sm.Turn.TAKE))
            builder.add(sm.TurnOp(sm.Turn.PASS))
        _copy(builder, [op for op in self.early[early_split:] if op not in remade], early)
        _copy(builder, self.late[late_split:], late)
        _copy(builder, remade, early)
        count_pending(builder.block)
        builder.add(scf.YieldOp(*self._state(early, late[self.end.operands[self.variable]])))

    def _only_feeds_late(self, op: Operation) -> bool:
        is_cast = isinstance(op, tile.MapOp) and op.kind.data == "cast"
        return is_cast and all(use.operation is self.last for use in op.results[0].uses)


def _copy(builder: Builder, ops: Iterable[Operation], values: Values) -> None:
    for op in ops:
        builder.add(op.clone(values))
