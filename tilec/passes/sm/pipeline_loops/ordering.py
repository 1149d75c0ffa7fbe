"""List scheduling: the order of one trip in the steady state.

Operations keep the order that they are given in, but a wait for an MMA gives way: first to any MMA that could
start at once, then to the work that follows, up to the first that needs the result.

    mma; await; exp2; mma; await; mul      ─►      mma; mma; await; exp2; await; mul
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import is_cheap, without_views
from tilec.cost import tunables
from tilec.cost.latency import Unit, latency_of, unit_of
from tilec.cost.resources import packed_registers, registers_of
from tilec.dialects import sm, tile
from tilec.dialects.types import is_tile
from tilec.passes.sm.pipeline_loops.graph import Graph, await_of, reads_lasting_buffers, rings_of


def list_schedule(
    graph: Graph, ops: Sequence[Operation], late: Collection[Operation] = (), can_hoist: bool = True
) -> list[Operation]:
    """`late` are a trip behind, and so need nothing of the others. An MMA that is hoisted holds registers."""
    return _ListScheduler(graph, ops, late, can_hoist).run()


def _is_mask(op: Operation) -> bool:
    return any(is_tile(x) and is_cheap(x) for x in op.results[:1])


def _is_arithmetic(op: Operation) -> bool:
    return unit_of(op) is Unit.ARITHMETIC and latency_of(op) > 0 and not _is_mask(op)


def _held_operands(op: Operation) -> set[SSAValue]:
    operands = (x for inner in op.walk() for x in inner.operands if is_tile(x))
    return {without_views(x) for x in operands if not is_cheap(x) and not op.is_ancestor(x.owner)}


class _ListScheduler:
    def __init__(
        self, graph: Graph, ops: Sequence[Operation], late: Collection[Operation], can_hoist: bool
    ) -> None:
        self.graph, self.late, self.can_hoist = graph, late, can_hoist
        self.waiting, self.order = list(ops), list[Operation]()
        # A buffer outside a ring is free for others once its MMA is awaited, so that wait cannot give way.
        self.urgent = {await_of(mma) for mma in graph.mmas if not reads_lasting_buffers(mma, graph.loop)}

    def run(self) -> list[Operation]:
        while self.waiting:
            first, instead = self.waiting[0], []
            if isinstance(first, sm.AwaitOp) and first not in self.urgent:
                instead = self._next_mma() or self._other_work() or self._oldest_wait()
            elif _is_arithmetic(first) and all(
                op in self.late for op in self.graph.mmas if op in self.waiting
            ):
                instead = self._next_mma()  # those of the trip before are there to cover it
            for op in instead or [first]:
                self.waiting.remove(op)
                self.order.append(op)
        return self.order

    def _lacks(self, op: Operation) -> set[Operation]:
        """It, and what it is still waiting for."""
        return self.graph.before([op], (x for x in self.waiting if op not in self.late or x in self.late))

    def _next_mma(self) -> list[Operation]:
        """The first that needs no wait, with what it does need. Only a late one brings arithmetic along."""
        for mma in (
            op for op in self.waiting if isinstance(op, sm.WgmmaOp) and await_of(op) not in self.urgent
        ):
            needed = self._lacks(mma)
            is_light = not any(is_tile(x) for op in needed - {mma} for x in (*op.operands, *op.results))
            can_start = not any(isinstance(op, sm.AwaitOp) for op in needed)
            if can_start and (mma in self.late or (is_light and self._has_room_for(mma))):
                return [op for op in self.waiting if op in needed]
        return []

    def _has_room_for(self, mma: sm.WgmmaOp) -> bool:
        """For its result, beside all that lives between here and its own place."""
        if self.can_hoist or mma.addend is not None:
            return True
        alive, most, place = _held_operands(self.graph.end), 0, self.waiting.index(mma)
        for i, op in reversed(list(enumerate(self.waiting))):
            alive = alive.difference(op.results) | _held_operands(op)
            most = max(most, sum(map(packed_registers, alive))) if i <= place else 0
        return most + packed_registers(mma.result) <= tunables.REGISTERS_WITH_A_HOISTED_MMA

    def _other_work(self) -> list[Operation]:
        """The next operation, unless it needs a wait. A mask goes with its user, or it would exist whole."""
        work = (op for op in self.waiting if not self._is_waiting_for_an_mma(op))
        run: list[Operation] = []
        for op in work:
            run.append(op)
            if not _is_mask(op):
                is_ready = self._lacks(op) <= set(run)
                return run if is_ready and op not in self.late else []
        return run

    def _oldest_wait(self) -> list[Operation]:
        """MMAs finish in the order that they started in."""
        waits: list[Operation] = [await_of(op) for op in self.order if isinstance(op, sm.WgmmaOp)]
        return [op for op in waits if op in self.waiting and self._lacks(op) == {op}][:1]

    def _is_waiting_for_an_mma(self, op: Operation) -> bool:
        return isinstance(op, sm.AwaitOp) or (isinstance(op, sm.ReleaseOp) and len(self._lacks(op)) > 1)


def postpone_early_operands(
    graph: Graph, ops: list[Operation], accumulating: Collection[Operation]
) -> list[Operation]:
    """Where registers are short. An operand that is rounded from a tile which is still needed would exist
    beside it, so its MMA goes last: in attention's backward pass, `p @ do` follows the making of `ds`.
    """
    results, order = graph.after_an_mma(), ops
    for mma in (op for op in graph.mmas if op in accumulating and is_tile(op.a)):
        own: set[Operation] = {mma}
        for op in reversed(ops[: ops.index(mma)]):
            if isinstance(op, tile.MapOp | tile.IotaOp) and is_tile(op.result):
                own |= {op} if all(use.operation in own for use in op.result.uses) else set()
        sources = {x for op in own for x in op.operands if x.owner in results and x.owner not in own}
        later = set(ops[min(map(ops.index, {mma, *(own & results)})) :]) - own
        if any(use.operation in later for x in sources for use in x.uses):
            moved = graph.after(own, order)
            order = [*(op for op in order if op not in moved), *moved]
    return order


def hide_latencies(graph: Graph, ops: list[Operation], has_room: bool) -> list[Operation]:
    """Shuffles and barriers take few instructions and much time, so they go under an MMA that can do without
    them: a scan's and a reduction's under the first, and those of a store under the last. Without room, a
    store's value waits for no other MMA on the way.
    """

    def after(anchor: Operation, roots: Collection[Operation]) -> list[Operation]:
        moved = graph.after(roots, ops[: ops.index(anchor) + 1])
        kept = [op for op in ops if op not in moved]
        if not moved or anchor in moved or not set(graph.mmas).isdisjoint(moved):
            return ops
        return [*kept[: kept.index(anchor) + 1], *moved, *kept[kept.index(anchor) + 1 :]]

    first, last = graph.mmas[0], graph.mmas[-1]
    collectives = {op for op in ops[: ops.index(first)] if isinstance(op, tile.ScanOp | tile.ReduceOp)}
    # Behind a wait that gives way, so that other MMAs can start before them too.
    anchor = await_of(first) if reads_lasting_buffers(first, graph.loop) else first
    ops = after(anchor, collectives - graph.before([first], ops))
    before = ops[0 if has_room or last is first else ops.index(graph.mmas[-2]) : ops.index(last)]
    stores = [op for op in before if isinstance(op, tile.StoreOp) and is_tile(op.value)]
    conversions = [op.value.owner for op in stores if isinstance(op.value.owner, sm.ConvertOp)]
    return after(last, {*stores, *conversions})


def hide_atomics(graph: Graph, ops: list[Operation]) -> list[Operation]:
    """An MMA whose result is added to memory goes last but one. The MMA before it then covers the exchange
    of its operand, and the last its atomics, as in FlashAttention-3's backward pass.
    """
    added = graph.added_to_memory()
    others = [op for op in ops if op in graph.mmas and op not in added]
    if len(added) != 1 or not others or not reads_lasting_buffers(added[0], graph.loop):
        return ops
    takes = [x.owner for x in added[0].operands if isinstance(x.owner, sm.TakeOp) and x.has_one_use()]
    rest = [op for op in ops if op not in graph.after([*takes, *added], ops)]
    if not set(others) <= set(rest):
        return ops
    finishing = graph.after([await_of(added[0])], ops)
    starting = [op for op in ops if op not in rest and op not in finishing]
    last = rest.index(others[-1])
    order = [*rest[:last], *starting, rest[last], *finishing, *rest[last + 1 :]]
    # ptxas moves a wait above the arithmetic that is to run under the MMA, but not past an acquire's branch.
    for acquire in [op for op in order if isinstance(op, sm.AcquireOp)]:
        if waits := [op for op in order[: order.index(acquire)] if isinstance(op, sm.AwaitOp)]:
            order.remove(acquire)
            order.insert(order.index(waits[-1]), acquire)
    is_valid = all(graph.needs[op].isdisjoint(order[i:]) for i, op in enumerate(order))
    return order if is_valid else ops


def read_vectors_late(graph: Graph, order: list[Operation], spare_registers: int) -> list[Operation]:
    """One that is read before a wait exists whole. Without room for that, it is read at its first use."""
    order = list(order)
    for op in order[::-1]:
        read = without_views(op.results[0]).owner if isinstance(op, sm.FromSharedOp | tile.ViewOp) else None
        if not isinstance(read, sm.FromSharedOp) or sm.shared_of(read.source).shape[0] != 1:
            continue
        later = [i for i, other in enumerate(order) if op in graph.needs[other]]  # its slot's release too
        if later and registers_of(read.result) > spare_registers:
            order.insert(later[0] - 1, order.pop(order.index(op)))
    return order


def release_vectors_last(order: list[Operation]) -> list[Operation]:
    """Releasing what threads have read takes a fence, which is least in the way under the last MMAs."""
    last = max(i for i, op in enumerate(order) if isinstance(op, sm.WgmmaOp)) + 1
    releases = (op for op in order[:last] if isinstance(op, sm.ReleaseOp))
    moved = [op for op in releases if all(sm.shared_of(ring.result).shape[0] == 1 for ring in rings_of(op))]
    return [*(op for op in order[:last] if op not in moved), *reversed(moved), *order[last:]]


def hidden_share(order: Sequence[Operation], counted: Collection[Operation]) -> float:
    """How much of this arithmetic's time the tensor cores are busy for, in one trip on its own."""
    now = busy_until = hidden = total = 0.0
    finishes: dict[Operation, float] = {}
    for op in order:
        latency = latency_of(op)
        if isinstance(op, sm.WgmmaOp):
            finishes[await_of(op)] = busy_until = max(now, busy_until) + latency
        elif isinstance(op, sm.AwaitOp):
            now = max(now, finishes[op])
        else:
            if op in counted:
                hidden, total = hidden + min(latency, max(busy_until - now, 0)), total + latency
            now += latency
    return hidden / total if total else 0


def turn_of(
    order: Sequence[Operation], late: Collection[Operation], added: Collection[Operation]
) -> list[Operation]:
    """What a warpgroup does in its turn at the tensor cores; nothing if it would have to meet the other.

    That is the last MMA, which keeps two warpgroups half a trip apart. If it is late, it is also those
    that start together with it. They meet for the operand of one that is `added` to memory, so then it is the
    MMA before that.
    """
    last = max(i for i, op in enumerate(order) if isinstance(op, sm.WgmmaOp))
    if order[last] not in late:
        mmas = [op for op in order if isinstance(op, sm.WgmmaOp)]
        return [next((one for one, other in itertools.pairwise(mmas) if other in added), order[last])]
    together = itertools.takewhile(lambda op: not isinstance(op, sm.AwaitOp), reversed(order[: last + 1]))
    turn = list(itertools.dropwhile(lambda op: not isinstance(op, sm.WgmmaOp), reversed(list(together))))
    meets = any(isinstance(op, sm.ZeroTailOp) or (op not in late and _is_arithmetic(op)) for op in turn)
    return [] if meets else turn
