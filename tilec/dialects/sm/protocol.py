"""Verifies what spans several operations of a stage: the channel protocol, pending MMAs and ping-pong turns.

Each role is run on paper, through both arms of a branch and two trips of a loop: the first and a steady one.
Conditions and trip counts are not evaluated. So a `release` with a `when` counts wherever it would be right,
and that a ring is filled as often as it is taken from is left to the simulator.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from tilec.dialects import sm, tile
from tilec.dialects.queries import ops_in
from tilec.dialects.traits import FillsSlot, MatrixProduct, WritesTensor

_CONSUMERS_WORK = sm.TakeOp | sm.ReleaseOp | sm.PutOp | sm.PutScalesOp | sm.BarrierOp | sm.TurnOp
_PING_PONG = sm.SkipOp | sm.OwnsTileOp


class Violation(Exception):
    def __init__(self, op: Operation, reason: str) -> None:
        super().__init__(reason)
        self.op = op


def _check(condition: object, op: Operation, reason: str) -> None:
    if not condition:
        raise Violation(op, reason)


def verify_protocol(stage: tile.StageOp) -> None:
    """Raises a Violation. Each operation must have passed its own verifier."""
    roles = ops_in(stage, sm.RoleOp)
    for role in roles:
        _verify_work_of(role, has_issuer=any(x.kind.data is sm.Role.ISSUER for x in roles))
    for ring in ops_in(stage, sm.ChannelOp):
        _verify_sides(ring)
    for op in stage.walk():
        if isinstance(op, _PING_PONG):
            _check(
                (role := _role_of(op)) and role.is_ping_pong, op, "it needs two warpgroups on alternate tiles"
            )
    if any(isinstance(op, sm.ChannelOp | sm.WgmmaOp | sm.AwaitOp | sm.TurnOp) for op in stage.walk()):
        _Run().whole(stage.body.block)


def _verify_work_of(role: sm.RoleOp, has_issuer: bool) -> None:
    kind = role.kind.data
    converts = kind is sm.Role.PRODUCER and ops_in(role, sm.FromSharedOp) and ops_in(role, sm.PutOp)
    for op in role.body.walk():
        owner = None
        if sm.is_the_issuers(op):
            owner = sm.Role.ISSUER if has_issuer else sm.Role.CONSUMER
        elif converts and isinstance(op, sm.TakeOp | sm.ReleaseOp | sm.PutOp):
            owner = kind
        elif isinstance(op, _CONSUMERS_WORK) or op.has_trait(MatrixProduct) or op.has_trait(WritesTensor):
            owner = sm.Role.CONSUMER
        _check(owner in (None, kind), op, f"it is the {owner}'s work, but stands in the {kind}")


def _fills(op: Operation) -> bool:
    return op.has_trait(FillsSlot) or isinstance(op, sm.PublishOp)


def _role_of(op: Operation | None) -> sm.RoleOp | None:
    return op if op is None or isinstance(op, sm.RoleOp) else _role_of(op.parent_op())


def _verify_sides(ring: sm.ChannelOp) -> None:
    """Each role has its own place in the ring, so two on one side would use the same slots."""
    users = [use.operation for use in ring.result.uses]
    fillers = [op for op in users if _fills(op)]
    takes = [op for op in users if isinstance(op, sm.TakeOp)]
    _check(len(set(map(_role_of, fillers))) <= 1, ring, "more than one role fills it")
    _check(len(set(map(_role_of, takes))) <= 1, ring, "more than one role takes from it")
    _check(fillers or not takes, ring, "nothing fills it, so its sm.take would wait for ever")
    if ring.multicast:
        _check(all(isinstance(op, sm.FetchOp) for op in fillers), ring, "only TMA can multicast")
        drains = [_role_of(op) for op in users if isinstance(op, sm.DrainRingOp)]
        is_drained = set(drains) == set(map(_role_of, fillers))
        _check(is_drained, ring, "its filler must end with sm.drain_ring, or the block may exit too early")


@dataclass(frozen=True, eq=False)
class _Event:
    """One execution of a `take`, an `acquire`, an MMA or the taking of a turn."""

    op: Operation
    reads: tuple[_Event | None, ...] = ()  # the takes that an MMA's operands come from


@dataclass(frozen=True)
class _State:
    held: tuple[_Event, ...] = ()  # the takes, acquires and turn that are still open, oldest first
    running: tuple[_Event, ...] = ()  # MMAs, which finish in this order
    released: frozenset[_Event] = frozenset()

    def open(self, kind: type[Operation], channel: SSAValue | None = None) -> list[_Event]:
        return [x for x in self.held if isinstance(x.op, kind) and channel in (None, *x.op.operands)]

    def opening(self, event: _Event) -> _State:
        return replace(self, held=(*self.held, event))

    def closing(self, event: _Event) -> _State:
        return replace(self, held=tuple(x for x in self.held if x is not event))

    def surplus_over(self, other: _State) -> Operation | None:
        """An operation of which more are open here than there."""
        for event in reversed(self.held):
            key = (type(event.op), *event.op.operands)
            if len(self.open(*key)) > len(other.open(*key)):
                return event.op
        return None


def _unclosed(op: Operation, where: str) -> Violation:
    ends = {sm.TakeOp: "its slot is not released", sm.AcquireOp: "its slot is not filled"}
    return Violation(op, f"{ends.get(type(op), 'the turn is not passed')} {where}")


class _Run:
    def __init__(self, is_ping_pong: bool = False) -> None:
        self.is_ping_pong = is_ping_pong
        self.events: dict[SSAValue, _Event | None] = {}  # what each slot and pending accumulator comes from
        self.filled: set[SSAValue] = set()
        self.has_started_turns = False

    def whole(self, block: Block) -> None:
        end = self._block(block, _State())
        if end.running:
            raise Violation(end.running[0].op, "it is never awaited")
        if end.held:
            raise _unclosed(end.held[0].op, "by the end of its role or stage")

    def _block(self, block: Block, state: _State) -> _State:
        for op in block.ops:
            if not isinstance(op, scf.YieldOp) and state.released:
                is_stale = any(self.events.get(x) in state.released for x in op.operands)
                _check(not is_stale, op, "it uses a slot that has been released")
            state = self._step(op, state)
        return state

    def _step(self, op: Operation, state: _State) -> _State:
        match op:
            case sm.RoleOp():
                _Run(op.is_ping_pong).whole(op.body.block)
            case scf.IfOp():
                return self._branch(op, state)
            case scf.ForOp() | scf.WhileOp() | tile.GridOp():
                return self._loop(op, state)
            case sm.TakeOp():
                return self._take(op, state)
            case sm.ReleaseOp():
                return self._release(op, state)
            case sm.AcquireOp() | sm.FetchOp():
                _check(not state.open(sm.AcquireOp, op.channel), op, "the slot acquired before is not filled")
                if isinstance(op, sm.AcquireOp):
                    return state.opening(_Event(op))
                self.filled.add(op.channel)
            case sm.CopyOp() | sm.PutOp() | sm.PutScalesOp() | sm.PublishOp():
                acquired = state.open(sm.AcquireOp, op.channel)
                _check(acquired, op, "no slot has been acquired for it")
                self.filled.add(op.channel)
                return state.closing(acquired[0])
            case sm.TensorMmaOp():
                _check(state.open(sm.AcquireOp, op.sums), op, "no slot has been acquired for it")
            case sm.WgmmaOp():
                event = self.events[op.result] = _Event(op, (self.events.get(op.a), self.events.get(op.b)))
                return replace(state, running=(*state.running, event))
            case sm.AwaitOp():
                return self._await(op, state)
            case sm.TurnOp():
                return self._turn(op, state)
            case sm.SkipOp():
                _check(not state.open(sm.TakeOp, op.channel), op, "a slot that was taken is not released")
            case sm.BarrierOp() if not self.is_ping_pong:
                _check(not state.open(sm.TurnOp), op, "the other warpgroup is waiting for the turn")
            case sm.FromSharedOp() if op.ahead is not None:  # it reads the slot as late as its uses
                self.events[op.result] = self.events.get(op.source)
            case tile.MapOp():  # of such a read, or of a banded MMA's result
                self.events[op.result] = next(filter(None, map(self.events.get, op.of)), None)
        return state

    def _bind(self, values: Sequence[SSAValue], sources: Sequence[SSAValue]) -> None:
        self.events |= {value: self.events.get(source) for value, source in zip(values, sources)}

    def _branch(self, op: scf.IfOp, state: _State) -> _State:
        then, otherwise = (self._block(x.block, state) if x.blocks else state for x in op.regions)
        if lacking := then.surplus_over(otherwise) or otherwise.surplus_over(then):
            raise _unclosed(lacking, "on every path through an scf.if")
        running = tuple(dict.fromkeys((*then.running, *otherwise.running)))
        return replace(then, running=running, released=then.released | otherwise.released)

    def _loop(self, op: Operation, state: _State) -> _State:
        first = self._trip(op, state, op.iter_args if isinstance(op, scf.ForOp) else ())
        end = op.regions[-1].block.last_op
        carried = end.operands if isinstance(op, scf.ForOp) and end else ()
        # Only a `release` with a `when` can let the first trip end with more slots than it began with.
        lags = {x.channel for x in ops_in(op, sm.ReleaseOp) if x.when is not None}
        if (lacking := first.surplus_over(state)) and lags.isdisjoint(lacking.operands):
            raise _unclosed(lacking, "on every trip of its loop")
        second = self._trip(op, first, carried)
        if lacking := second.surplus_over(first):
            raise _unclosed(lacking, "on every trip of its loop, once the MMAs that read it are awaited")
        _check(not first.surplus_over(second), op, "each trip releases more slots than it takes")
        self._bind(op.results, carried)
        return second

    def _trip(self, op: Operation, state: _State, carried: Sequence[SSAValue]) -> _State:
        self._bind(op.regions[0].block.args[1:], carried)
        for region in op.regions:
            state = self._block(region.block, state)
        return state

    def _take(self, op: sm.TakeOp, state: _State) -> _State:
        if not isinstance(ring := op.channel.owner, sm.ChannelOp):
            raise Violation(op, "its channel must come straight from an sm.channel")
        in_turn = not self.is_ping_pong or state.open(sm.TurnOp)
        _check(in_turn, op, "out of turn, it could take the other warpgroup's slot for its own")
        if op.channel not in self.filled:
            fills_it = any(
                _fills(x.operation) and _role_of(x.operation) is _role_of(op) for x in op.channel.uses
            )
            _check(not fills_it, op, "it would wait for ever: its own threads fill the ring only later")
        has_room = len(state.open(sm.TakeOp, op.channel)) < ring.slots.data
        _check(
            has_room, op, f"it would wait for ever: none of the ring's {ring.slots.data} slots is released"
        )
        event = self.events[op.result] = _Event(op)
        return state.opening(event)

    def _release(self, op: sm.ReleaseOp, state: _State) -> _State:
        taken = state.open(sm.TakeOp, op.channel)
        is_read = bool(taken) and any(taken[0] in mma.reads for mma in state.running)
        if op.when is not None:
            return state.closing(taken[0]) if taken and not is_read else state
        _check(taken, op, "no slot has been taken")
        _check(not is_read, op, "a pending MMA still reads the slot")
        return replace(state.closing(taken[0]), released=state.released | {taken[0]})

    def _await(self, op: sm.AwaitOp, state: _State) -> _State:
        pending, count = op.pending.data, len(state.running)
        _check(pending <= count, op, f"pending={pending}, but the number of MMAs that are running is {count}")
        running = state.running[count - pending :]
        is_early = any(self.events.get(value) in running for value in op.values)
        _check(not is_early, op, f"pending={pending} does not wait for the MMA whose result it gives")
        return replace(state, running=running)

    def _turn(self, op: sm.TurnOp, state: _State) -> _State:
        turn = state.open(sm.TurnOp)
        if op.action.data is sm.Turn.START:
            _check(not self.has_started_turns, op, "the turns have been started already")
            self.has_started_turns = True
            return state
        if op.action.data is sm.Turn.PASS:
            _check(turn, op, "the turn has not been taken")
            return state.closing(turn[0])
        _check(self.has_started_turns, op, "the turns have not been started")
        _check(not turn, op, "the turn has been taken already")
        return state.opening(_Event(op))
