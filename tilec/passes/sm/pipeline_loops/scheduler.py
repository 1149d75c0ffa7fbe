"""Gives each operation of a loop its *lag*, in trips, and its place in the order, for `expander.py`.

| lag | what | why |
|---|---|---|
| below 0 | copies whose addresses follow from the counter | as far ahead as their rings have slots |
| 0 | all else | |
| 1 | the waits, if the MMAs only accumulate | each runs on into the next trip |
| 1 | the MMAs that accumulate, if the arithmetic would hide under no other | they run under the next trip's |

The budgets are `tunables.SCHEDULED_TILE_REGISTERS` and the slots of the rings.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import is_cheap
from tilec.cost import tunables
from tilec.cost.latency import total_latency
from tilec.cost.resources import accumulator_registers, operand_registers, packed_registers, registers_of
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.decisions import Issue, IssueAttr, Schedule, ScheduleAttr
from tilec.dialects.kinds import Obstacle, Overlap
from tilec.dialects.types import is_tile
from tilec.passes.rewriting import maker, move, ops_in, replace
from tilec.passes.sm.pipeline_loops.bands import can_run_in_bands, order_in_bands
from tilec.passes.sm.pipeline_loops.decodes import only_decodes, order_around_decodes
from tilec.passes.sm.pipeline_loops.graph import (
    Graph,
    await_of,
    is_counted,
    reads_lasting_buffers,
    rings_of,
    stays_put,
)
from tilec.passes.sm.pipeline_loops.ordering import (
    hidden_share,
    hide_atomics,
    hide_latencies,
    list_schedule,
    postpone_early_operands,
    read_vectors_late,
    release_vectors_last,
    turn_of,
)
from tilec.passes.sm.pipeline_loops.packed_reads import refine_reads


@dataclass(frozen=True)
class Budget:
    has_room: bool  # for two slots in each ring
    copy_slots: int  # for each ring that the loop's own threads fill
    turns: bool  # whether there are two warpgroups to take them


def schedule(loop: scf.ForOp, written: set[SSAValue], budget: Budget) -> None:
    """Writes the loop's `schedule`, each operation's `issue`, and the slots that the rings then need."""
    obstacle = _obstacle_to_any_overlap(loop) if budget.has_room else Obstacle.SLOTS
    if obstacle is Obstacle.NONE:
        _chain_accumulators(loop)
    _Scheduler(Graph(loop, written), obstacle).run(budget.copy_slots if budget.has_room else 1, budget.turns)


def schedule_conversions(loop: scf.ForOp, written: set[SSAValue]) -> None:
    """A producer's loop. It refills a ring of its own as soon as it has read a slot, and the others last."""
    graph = Graph(loop, written)
    fetches = {op.channel: op for op in graph.ops if isinstance(op, sm.FetchOp)}
    order = [op for op in graph.ops if not isinstance(op, sm.FetchOp)]
    releases = {op.channel: op for op in order if isinstance(op, sm.ReleaseOp)}
    distance = min(maker(channel, sm.ChannelOp).slots.data for channel in releases)
    for channel, fetch in fetches.items():
        order.insert(order.index(releases[channel]) + 1 if channel in releases else len(order), fetch)
    _write_issues(order, dict.fromkeys(fetches.values(), -distance))


def _obstacle_to_any_overlap(loop: scf.ForOp) -> Obstacle:
    mmas = ops_in(loop, sm.WgmmaOp)
    if not mmas:
        return Obstacle.SYNCHRONOUS
    if any(mma.parent_op() is not loop for mma in mmas):
        return Obstacle.CONTROL_FLOW
    return Obstacle.FETCH if ops_in(loop, sm.FetchOp) else Obstacle.NONE


def _chain_accumulators(loop: scf.ForOp) -> None:
    """MMAs run in order, so one that only adds to another's result need not wait for it."""
    for mma in ops_in(loop, sm.WgmmaOp):
        wait = await_of(mma)
        user = wait.outputs[0].get_user_of_unique_use()
        if (
            isinstance(user, sm.WgmmaOp)
            and user.addend is wait.outputs[0]
            and reads_lasting_buffers(mma, loop)
        ):
            builder = Builder.after(await_of(user))
            while isinstance(wait.next_op, sm.ReleaseOp):
                move(wait.next_op, builder)
            later: Operation | None = wait.next_op
            while later and not isinstance(later, sm.AwaitOp):  # of a slot that the threads have read too
                op, later = later, later.next_op
                if isinstance(op, sm.ReleaseOp) and not set(rings_of(op)).isdisjoint(rings_of(mma)):
                    move(op, builder)
            replace(wait, [mma.result])


class _Scheduler:
    def __init__(self, graph: Graph, obstacle: Obstacle) -> None:
        self.graph, self.loop, self.obstacle = graph, graph.loop, obstacle
        self.late: set[Operation] = set()
        self.overlap = Overlap.SERIAL

    def run(self, copy_slots: int, turns: bool) -> None:
        copies = self._foreseeable_copies(copy_slots)
        order = [op for op in self.graph.ops if op not in copies]
        if self.obstacle is Obstacle.NONE:
            order = self._overlapped(order, bool(copies))
        for release in (op for op in self.late if isinstance(op, sm.ReleaseOp)):
            ring = maker(release.channel, sm.ChannelOp)
            ring.least = IntAttr(max(2, ring.least.data))
        takes_turns = turns and self._alternates_units(order)
        turn = turn_of(order, self.late, self.graph.added_to_memory()) if takes_turns else []
        lags = dict.fromkeys(self.late, 1)
        if copies:
            place, held = self._place_for_copies(order, copy_slots)
            order[place:place] = copies
            lags |= dict.fromkeys(copies, held - copy_slots)
        _write_issues(order, lags, turn)
        obstacle = self.obstacle if self.overlap is Overlap.SERIAL else Obstacle.NONE
        if copies or any(isinstance(op, sm.Mma) for op in order):
            self.loop.attributes["schedule"] = ScheduleAttr(
                Schedule(self.overlap, bool(copies), bool(turn), obstacle)
            )

    def _foreseeable_copies(self, slots: int) -> list[Operation]:
        """All their acquires first, so that their address arithmetic can interleave."""
        copies = [
            op for op in self.graph.ops if isinstance(op, sm.CopyOp) and slots > 1 and is_counted(self.loop)
        ]
        copies = [op for op in copies if self.graph.inputs_from_the_counter(op) is not None]
        for copy in copies:
            ring = maker(copy.channel, sm.ChannelOp)
            ring.slots = ring.least = IntAttr(slots)
        acquires = {op.channel: op for op in self.graph.ops if isinstance(op, sm.AcquireOp)}
        return [*(acquires[copy.channel] for copy in copies), *copies]

    def _place_for_copies(self, order: Sequence[Operation], slots: int) -> tuple[int, int]:
        """Where in the order, and how many slots of each ring are in use there."""
        if not self.late:
            return next(
                (i for i, op in enumerate(order) if op.regions or isinstance(op, sm.Mma | sm.FmaDotOp)),
                len(order),
            ), 1
        if slots == 2:  # only after the release is a slot free
            return len(order), 1
        # Under the MMAs, and as far as can be from the next proxy fence, which would wait for them.
        return len(order) - len(self.late), 2

    def _overlapped(self, ops: list[Operation], has_copies: bool) -> list[Operation]:
        graph = self.graph
        if not has_copies and can_run_in_bands(graph):
            self.overlap = Overlap.PROMOTED
            return order_in_bands(graph)
        accumulating = {op for way in graph.accumulations() for op in way}
        if self._only_accumulates(accumulating):
            waits = self._with_releases({op for op in accumulating if isinstance(op, sm.AwaitOp)}, graph.mmas)
            if self._can_lag(waits):
                self.late, self.overlap = waits, Overlap.ACCUMULATING
                return sorted(ops, key=lambda op: (op in waits, op in waits and isinstance(op, sm.ReleaseOp)))
        if not has_copies and only_decodes(graph, accumulating):
            self.overlap = Overlap.DECODING
            refine_reads(graph)
            return order_around_decodes(graph)
        late_results = sum(registers_of(mma.result) for mma in graph.added_to_memory())
        spare = tunables.SCHEDULED_TILE_REGISTERS - accumulator_registers(self.loop) + late_results
        ops = hide_latencies(graph, ops, spare >= 0)
        if self._registers([], []) > tunables.SCHEDULED_TILE_REGISTERS:
            ops = postpone_early_operands(graph, ops, accumulating)
        ops = hide_atomics(graph, ops)
        order = list_schedule(graph, ops, can_hoist=spare >= 0)
        is_exposed = hidden_share(order, graph.after_an_mma()) < tunables.LEAST_HIDDEN_SHARE
        if is_exposed and (delayed := self._delayed(ops, accumulating, has_copies)):
            self.overlap = Overlap.CHAINED
            return release_vectors_last(delayed)
        if hidden_share(order, set(order)) or _leaves_an_mma_running(order):
            self.overlap = Overlap.INTERLEAVED
            return read_vectors_late(graph, release_vectors_last(order), spare)
        return order

    def _only_accumulates(self, accumulating: Collection[Operation]) -> bool:
        """Whether no thread touches an MMA's registers from one trip to the next."""
        in_place = all(mma in accumulating and stays_put(mma.a, self.loop) for mma in self.graph.mmas)
        return in_place and not any(isinstance(op, tile.MapOp) for op in accumulating)

    def _with_releases(self, ops: set[Operation], mmas: Sequence[sm.WgmmaOp]) -> set[Operation]:
        rings = {ring.result for mma in mmas for ring in rings_of(mma)}
        return ops | {op for op in self.graph.ops if isinstance(op, sm.ReleaseOp) and op.channel in rings}

    def _can_lag(self, ops: Collection[Operation]) -> bool:
        """A slot that is released late is still in use when the next is taken."""
        if not is_counted(self.loop):
            self.obstacle = Obstacle.CONTROL_FLOW
        elif any(ring.slots.data < 2 for op in ops if isinstance(op, sm.ReleaseOp) for ring in rings_of(op)):
            self.obstacle = Obstacle.SLOTS
        return self.obstacle is Obstacle.NONE

    def _delayed(
        self, ops: list[Operation], accumulating: set[Operation], has_copies: bool
    ) -> list[Operation]:
        """The order with the accumulating MMAs a trip late; or none, with the obstacle noted."""
        graph = self.graph
        mmas = [mma for mma in graph.mmas if mma in accumulating]
        if not mmas or has_copies:
            lasting = all(reads_lasting_buffers(mma, self.loop) for mma in graph.mmas)
            self.obstacle = Obstacle.COPIES if mmas else Obstacle.RESULT if lasting else Obstacle.OPERAND
            return []
        late = self._with_releases(accumulating, mmas)
        for take in (op for op in ops if isinstance(op, sm.TakeOp)):
            users = {use.operation for use in take.result.uses}
            if all(user in late or isinstance(user, sm.ZeroTailOp) for user in users):
                late |= {take, *users}
        early = [op for op in ops if op not in late]
        makers = [_maker_of_registers(mma.a) for mma in mmas if not stays_put(mma.a, self.loop)]
        # The next A operand overwrites the one in flight, so it is made after the wait. ptxas would merge a
        # second copy of its registers with the first, and then serialise the MMAs.
        held = graph.after(filter(None, makers), early)
        first = [op for op in early if op not in held]
        if None in makers or any(isinstance(op, sm.WgmmaOp) for op in held) or not total_latency(first):
            self.obstacle = Obstacle.OPERAND if makers else Obstacle.RESULT
        elif self._registers(first, [*held, *late]) > tunables.SCHEDULED_TILE_REGISTERS:
            self.obstacle = Obstacle.REGISTERS
        if not self._can_lag(late):
            return []
        self.late = late
        for op in held:
            graph.needs[op] |= set(map(await_of, mmas))
        return list_schedule(graph, [*first, *(op for op in ops if op in late), *held], late)

    def _registers(self, first: Collection[Operation], later: Collection[Operation]) -> int:
        """At the wait for the late MMAs. What is made from an MMA's result takes the place of that."""
        made = set(first) - self.graph.after_an_mma()
        waiting = {
            x for op in later for x in op.operands if is_tile(x) and x.owner in made and not is_cheap(x)
        }
        in_mmas = accumulator_registers(self.loop) + operand_registers(self.loop)
        return in_mmas + sum(map(packed_registers, waiting))

    def _alternates_units(self, order: Sequence[Operation]) -> bool:
        """Whether arithmetic stands between MMAs, so that one warpgroup's can run under the other's MMAs."""
        if self.overlap is Overlap.DECODING:
            return True
        if self.overlap not in (Overlap.CHAINED, Overlap.INTERLEAVED):
            return False
        last = next(op for op in reversed(order) if isinstance(op, sm.WgmmaOp))
        return (is_tile(last.a) or last in self.late) and last.a.owner in self.graph.after_an_mma()


def _leaves_an_mma_running(order: Sequence[Operation]) -> bool:
    steps = [op for op in order if isinstance(op, sm.WgmmaOp | sm.AwaitOp)]
    return any(isinstance(a, sm.AwaitOp) and isinstance(b, sm.AwaitOp) for a, b in itertools.pairwise(steps))


def _maker_of_registers(value: SSAValue) -> Operation | None:
    """Past what only renames them. None for a loop's variable."""
    while isinstance(op := value.owner, Operation):
        renames = isinstance(op, tile.MapOp) and op.kind.data in ("bitcast", "broadcast")
        if not (renames or isinstance(op, tile.ViewOp | tile.Regrouping)):
            return op
        value = op.operands[0]
    return None


def _write_issues(
    order: Sequence[Operation], lags: dict[Operation, int], turn: Collection[Operation] = ()
) -> None:
    for place, op in enumerate(order):
        op.attributes["issue"] = IssueAttr(Issue(place, lags.get(op, 0), op in turn))
