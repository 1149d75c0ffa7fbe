"""Writes a scheduled loop out: prologue, steady state and epilogue, with the waits' counts and the turns.

Trip `i` of the steady state runs each operation, in its order, for iteration `i - lag`. At the loop's ends
some have no iteration to run for.

- Copies, which are ahead, stand under a condition, and a short loop starts the first ones.
- So do late releases, while a late wait just leaves the latest MMAs running.
- If MMAs or arithmetic are late, the first trip and a last one are peeled, so that the loop has no branch:

    for i: early(i); late(i)    ─►    early(0);  for i from 1: early(i) with late(i - 1);  late(n - 1)
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr
from xdsl.ir import Block, Operation, SSAValue

from tilec.analysis.dataflow import defined_inside
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.decisions import Issue, IssueAttr, schedule_of
from tilec.dialects.kinds import Overlap
from tilec.dialects.types import is_scalar
from tilec.passes.rewriting import add_for, add_if, erase, move, replace
from tilec.passes.sm.pipeline_loops.bands import make_banded
from tilec.passes.sm.pipeline_loops.graph import Graph

Values = dict[SSAValue, SSAValue]


def expand(loop: scf.ForOp, written: set[SSAValue]) -> None:
    """Uses up the `issue` of each of its operations."""
    graph, issues = Graph(loop, written), dict[Operation, Issue]()
    for op in graph.ops:
        issue = op.attributes.pop("issue")
        assert isinstance(issue, IssueAttr)
        issues[op] = issue.data
    order = sorted(graph.ops, key=lambda op: issues[op].order)
    late, turn = [op for op in order if issues[op].lag > 0], [op for op in order if issues[op].in_turn]
    if not all(isinstance(op, sm.AwaitOp | sm.ReleaseOp) for op in late):
        _Peeler(graph, order, late).run(turn)
        return
    for op in order:
        move(op, Builder.before(graph.end))
    for lag, ops in itertools.groupby(order, key=lambda op: issues[op].lag):
        if lag < 0:
            _run_ahead(graph, list(ops), -lag)
    if turn:
        _take_turn(turn[0], turn[-1])
    if late:
        _leave_in_flight(graph, late)
    elif (schedule := schedule_of(loop)) and schedule.overlap is Overlap.PROMOTED:
        make_banded(graph)
    else:
        _count_pending(graph.body)


def _take_turn(first: Operation, last: Operation) -> None:
    Builder.before(first).add(sm.TurnOp(sm.Turn.TAKE))
    Builder.after(last).add(sm.TurnOp(sm.Turn.PASS))


def _count_pending(block: Block) -> None:
    """MMAs finish in order, so a wait may leave those that started after its own.

    It never counts one that has finished: ptxas would take it to be running again, and add a wait.
    """
    started: list[SSAValue] = []
    finished = 0
    for op in block.ops:
        if isinstance(op, sm.WgmmaOp):
            started.append(op.result)
        elif isinstance(op, sm.AwaitOp) and op.values and op.values[0] in started:
            finished = max(finished, started.index(op.values[0]) + 1)
            op.pending = IntAttr(len(started) - finished)


def _run_ahead(graph: Graph, ops: list[Operation], distance: int) -> None:
    loop, counter = graph.loop, graph.body.args[0]
    inputs = {x for op in ops for x in graph.inputs_from_the_counter(op) or ()}
    acquires = [op for op in ops if isinstance(op, sm.AcquireOp)]
    others = [op for op in graph.ops if op in inputs or (op in ops and op not in acquires)]

    def run_for(builder: Builder, iteration: SSAValue) -> None:
        _copy(builder, (*acquires, *others), {counter: iteration})
        builder.add(scf.YieldOp())

    before = Builder.before(loop)
    primed = before.map("min", before.map("add", loop.lb, distance), loop.ub)
    _, priming = add_for(before, loop.lb, primed, loop.step)
    run_for(priming, priming.block.args[0])

    inside = Builder.before(ops[0])
    ahead = inside.map("add", counter, distance)
    _, then, otherwise = add_if(inside, inside.map("lt", ahead, loop.ub))
    run_for(then, ahead)
    otherwise.add(scf.YieldOp())
    for op in ops:
        erase(op)


def _leave_in_flight(graph: Graph, late: list[Operation]) -> None:
    """The accumulators go round the loop pending."""
    loop, waits = graph.loop, [op for op in late if isinstance(op, sm.AwaitOp)]
    inside, after = Builder.before(waits[0]), Builder.after(loop)
    inside.add(sm.AwaitOp([], pending=len(graph.mmas)))
    sums = [loop.res[graph.end.operands.index(wait.outputs[0])] for wait in waits]
    finish = after.add(sm.AwaitOp(sums))
    for pending, done in zip(sums, finish.outputs):
        pending.replace_uses_with_if(done, lambda use: use.operation is not finish)
    has_previous, has_run = inside.map("gt", graph.body.args[0], loop.lb), after.map("gt", loop.ub, loop.lb)
    for release in (op for op in late if isinstance(op, sm.ReleaseOp)):
        Builder.before(release).add(sm.ReleaseOp(release.channel, has_previous))
        after.add(sm.ReleaseOp(release.channel, has_run))
        erase(release)
    for wait in waits:
        replace(wait, wait.values)


class _Peeler:
    def __init__(self, graph: Graph, order: list[Operation], late: list[Operation]) -> None:
        self.loop, self.body, self.end = graph.loop, graph.body, graph.end
        self.order, self.late, self.early = order, late, [op for op in order if op not in late]
        self.accumulators = {
            self.body.args[1 + i]: i for i, x in enumerate(self.end.operands) if x.owner in late
        }
        self.of_the_counter = self._functions_of_the_counter()
        inputs = dict.fromkeys(x for op in late for x in op.operands if defined_inside(x, self.loop))
        at_hand = {*self.of_the_counter, *self.accumulators}
        self.handed_on = [x for x in inputs if x not in at_hand and x.owner not in late]

    def _functions_of_the_counter(self) -> set[SSAValue]:
        """These are worked out again for the iteration before, so that what is known of them stays known."""
        found: set[SSAValue] = {self.body.args[0]}
        for op in self.early:
            scalar = isinstance(op, tile.MapOp | tile.AssumeOp) and is_scalar(op.result)
            if scalar and all(x in found or not defined_inside(x, self.loop) for x in op.operands):
                found.add(op.results[0])
        return found

    def run(self, turn: Sequence[Operation]) -> None:
        loop, outer = self.loop, Builder.before(self.loop)
        branch, builder, never = add_if(outer, outer.map("lt", loop.lb, loop.ub), loop.res)
        never.add(scf.YieldOp(*loop.iter_args))

        first: Values = dict(zip(self.body.args, (loop.lb, *loop.iter_args)))
        _copy(builder, self.early, first)
        unchanged = {self.end.operands[i]: loop.iter_args[i] for i in self.accumulators.values()}
        state = self._state(first, unchanged)
        steady, inner = add_for(builder, builder.map("add", loop.lb, 1), loop.ub, loop.step, state)
        steady.attributes |= loop.attributes
        self._steady_state(inner, turn)

        last = self._late_values(builder, builder.map("sub", loop.ub, 1), steady.res)
        _copy(builder, self.late, last)
        _count_pending(builder.block)
        builder.add(
            scf.YieldOp(
                *(last[x] if x.owner in self.late else y for x, y in zip(self.end.operands, steady.res))
            )
        )
        replace(loop, branch.results)

    def _state(self, early: Values, late: Values) -> list[SSAValue]:
        """The loop's variables, then what the late part needs of the early part."""
        variables = [late[x] if x.owner in self.late else early.get(x, x) for x in self.end.operands]
        return variables + [early[value] for value in self.handed_on]

    def _late_values(self, builder: Builder, counter: SSAValue, state: Sequence[SSAValue]) -> Values:
        values: Values = {x: state[i] for x, i in self.accumulators.items()}
        values[self.body.args[0]] = counter
        _copy(builder, [op for op in self.early if self.of_the_counter.intersection(op.results)], values)
        return values | dict(zip(self.handed_on, state[len(self.loop.res) :]))

    def _steady_state(self, builder: Builder, turn: Sequence[Operation]) -> None:
        counter, *state = builder.block.args
        early: Values = dict(zip(self.body.args, builder.block.args))
        late = self._late_values(builder, builder.map("sub", counter, 1), state)
        copies = {op: builder.add(op.clone(late if op in self.late else early)) for op in self.order}
        if turn:
            _take_turn(copies[turn[0]], copies[turn[-1]])
        _count_pending(builder.block)
        builder.add(scf.YieldOp(*self._state(early, late)))


def _copy(builder: Builder, ops: Iterable[Operation], values: Values) -> None:
    for op in ops:
        builder.add(op.clone(values))
