"""The dependence graph of one trip of a loop, and the recurrences that run from trip to trip."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import GRID_LOOP, defined_inside, is_pure
from tilec.dialects import sm, tile
from tilec.passes.rewriting import maker

_SYNCHRONIZED_BY_RINGS = sm.TakeOp | sm.ReleaseOp | sm.AcquireOp | sm.PutOp | sm.CopyOp | sm.ZeroTailOp
_ON_THE_WAY = sm.AwaitOp | tile.MapOp


def is_counted(loop: scf.ForOp) -> bool:
    """Whether the trip before is the counter less one."""
    return GRID_LOOP not in loop.attributes and tile.constant_of(loop.step) == 1


def await_of(mma: sm.WgmmaOp) -> sm.AwaitOp:
    """Its own, or that of the last MMA that adds to its pending result."""
    user = mma.result.get_user_of_unique_use()
    assert isinstance(user, sm.AwaitOp | sm.WgmmaOp)
    return user if isinstance(user, sm.AwaitOp) else await_of(user)


def stays_put(operand: SSAValue, loop: scf.ForOp) -> bool:
    """Whether the next trip leaves this operand's storage alone."""
    return isinstance(operand.owner, sm.TakeOp) or not defined_inside(operand, loop)


def reads_lasting_buffers(mma: sm.WgmmaOp, loop: scf.ForOp) -> bool:
    return all(stays_put(x, loop) for x in (mma.a, mma.b) if isinstance(x.type, sm.SharedType))


def rings_of(op: Operation) -> Iterator[sm.ChannelOp]:
    """Those that it, or what is inside it, names or has a slot of."""
    for operand in (x for inner in op.walk() for x in inner.operands):
        channel = operand.owner.channel if isinstance(operand.owner, sm.TakeOp) else operand
        if isinstance(channel.type, sm.ChannelType):
            yield maker(channel, sm.ChannelOp)


class Graph:
    """`needs` has, for each operation of the body, those of the same trip that must come first."""

    def __init__(self, loop: scf.ForOp, written: set[SSAValue]) -> None:
        self.loop, self.body, self.written = loop, loop.body.block, written
        *self.ops, self.end = self.body.ops
        self.mmas = [op for op in self.ops if isinstance(op, sm.WgmmaOp)]
        self.needs = {op: self._makers(op) for op in self.ops}
        self._order_rings()
        self._order_effects()

    def _makers(self, op: Operation) -> set[Operation]:
        owners = (x.owner for inner in op.walk() for x in inner.operands)
        return {x for x in owners if isinstance(x, Operation) and x.parent is self.body}

    def _order_rings(self) -> None:
        """Only reads of a slot may pass each other, and an MMA reads until it is awaited."""
        reads: dict[sm.ChannelOp, set[Operation]] = {}
        changes: dict[sm.ChannelOp, set[Operation]] = {}
        for op in self.ops:
            for ring in set(rings_of(op)):
                self.needs[op] |= changes.get(ring, set())
                if isinstance(op, sm.Mma | sm.FromSharedOp):
                    reads.setdefault(ring, set()).add(await_of(op) if isinstance(op, sm.WgmmaOp) else op)
                else:
                    readers = reads.get(ring, set())
                    self.needs[op] |= {x for x in readers if not isinstance(op, sm.ZeroTailOp)}
                    changes[ring] = {op}

    def _order_effects(self) -> None:
        """Nothing passes control flow that uses rings: the producer may be waiting within it."""
        last: set[Operation] = set()
        fence: set[Operation] = set()
        for op in self.ops:
            self.needs[op] |= fence
            if not isinstance(op, _SYNCHRONIZED_BY_RINGS | sm.Mma | sm.AwaitOp) and not is_pure(
                op, self.written
            ):
                self.needs[op] |= last
                last = {op}
                fence = last if any(rings_of(op)) else fence

    def before(self, ops: Iterable[Operation], among: Iterable[Operation]) -> set[Operation]:
        """These, and all that they need by way of those others."""
        found, waiting, allowed = set[Operation](), list(ops), set(among)
        while waiting:
            if (op := waiting.pop()) not in found:
                found.add(op)
                waiting += self.needs[op] & allowed
        return found

    def after(self, ops: Iterable[Operation], among: Iterable[Operation]) -> list[Operation]:
        """Those among others, in their order, that are these or need them."""
        roots, found = set(ops), list[Operation]()
        for op in among:
            found += [op] if op in roots or not self.needs[op].isdisjoint(found) else []
        return found

    def after_an_mma(self) -> set[Operation]:
        """What needs the result of one."""
        found: set[Operation] = set()
        for op in self.ops:
            if isinstance(op, sm.AwaitOp) or not found.isdisjoint(self._makers(op)):
                found.add(op)
        return found

    def added_to_memory(self) -> list[sm.WgmmaOp]:
        """The MMAs whose results TMA adds to a tensor, so that nothing in the trip needs to wait for them."""

        def ends_in_atomics(value: SSAValue) -> bool:
            users = [use.operation for use in value.uses]
            return bool(users) and all(
                (isinstance(op, sm.StoreAsyncOp) and op.adds is not None)
                or (isinstance(op, _ON_THE_WAY) and ends_in_atomics(op.results[0]))
                for op in users
            )

        return [mma for mma in self.mmas if ends_in_atomics(mma.result)]

    def accumulations(self) -> list[list[Operation]]:
        """For each variable that MMAs add to and nothing else reads, the operations on its way round."""
        ways = (self._way_round(variable) for variable in range(len(self.loop.res)))
        return [way for way in ways if any(isinstance(op, sm.WgmmaOp) for op in way)]

    def _way_round(self, variable: int) -> list[Operation]:
        way: list[Operation] = []
        value: SSAValue = self.body.args[1 + variable]
        while (use := value.get_unique_use()) and (op := use.operation).parent is self.body:
            if op is self.end:
                return way if use.index == variable else []
            adds = isinstance(op, sm.WgmmaOp) and op.addend is value and reads_lasting_buffers(op, self.loop)
            if not (adds or isinstance(op, tile.MapOp | sm.AwaitOp)):
                break
            way.append(op)
            value = op.results[0]
        return []

    def inputs_from_the_counter(self, op: Operation) -> set[Operation] | None:
        """What its operands are made by, if they follow from the counter alone and so can be foreseen."""
        found, waiting = set[Operation](), list(op.operands)
        while waiting:
            value = waiting.pop()
            if value is self.body.args[0] or not defined_inside(value, self.loop) or value.owner in found:
                continue
            if not isinstance(value.owner, Operation) or not is_pure(value.owner, self.written):
                return None
            found.add(value.owner)
            waiting += value.owner.operands
        return found
