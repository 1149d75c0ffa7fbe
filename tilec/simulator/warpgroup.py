"""128 threads that run together: a register is one NumPy vector, an instruction one NumPy operation.

A branch that the lanes disagree on splits them into strands. The strand furthest behind runs first,
and strands that meet are merged, so lanes reconverge as soon as they can.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tilec.simulator.barriers import Round
from tilec.simulator.faults import Fault
from tilec.simulator.program import ALL_LANES, LANE_INDEX, LANES, WARP, Strand
from tilec.simulator.races import Access
from tilec.simulator.syntax import Instruction

if TYPE_CHECKING:
    from tilec.simulator.block import Block

_PATIENCE = 100


class CommitGroups:
    """When each lane committed its latest groups of asynchronous copies, the newest first."""

    _REMEMBERED = 64

    def __init__(self) -> None:
        self._times: list[np.ndarray] = []

    def commit(self, lanes: np.ndarray, now: int) -> None:
        if lanes is ALL_LANES:
            self._times.insert(0, np.full(LANES, now))
        else:
            before = [*self._times, np.zeros(LANES, np.int64)]
            self._times = list(np.where(lanes, [np.full(LANES, now), *self._times], before))
        del self._times[self._REMEMBERED :]

    def complete_until(self, still_pending: int) -> np.ndarray:
        """For each lane, the time before which its copies are over once so few groups are pending."""
        return self._times[still_pending] if still_pending < len(self._times) else np.zeros(LANES, np.int64)


@dataclass
class PendingMma:
    instruction: Instruction
    accumulators: tuple[int, ...]  # register slots
    operands: tuple[int, ...]
    clock: np.ndarray  # what a wait for it teaches the warpgroup


@dataclass
class MmaQueue:
    uncommitted: list[PendingMma] = field(default_factory=list)
    committed: list[list[PendingMma]] = field(default_factory=list)
    fenced_registers: list[np.ndarray] | None = None  # as they were at the last `wgmma.fence`


class Warpgroup:
    def __init__(self, block: Block, index: int) -> None:
        self.block = block
        self.cluster = block.cluster
        self.clocks = block.cluster.clocks
        self.program = block.cluster.launch.program
        self.thread_in_block = LANE_INDEX + LANES * index
        self.threads = self.thread_in_block + block.rank * self.clocks.threads_per_block
        exists = self.thread_in_block < self.cluster.launch.threads
        self.live = ALL_LANES if exists.all() else exists
        # A register's vector is replaced, never changed, so registers and constants can share one.
        self.registers = list(self.program.initial_registers)
        self.strands = [Strand(0, self.live)]
        self.pc = 0  # of the instruction after the one that is running
        self.running = self.live  # the lanes that are at that instruction, whatever its guard says
        self._contested_turns = 0

        self.copy_groups = CommitGroups()
        self.bulk_groups = CommitGroups()
        self.mmas = MmaQueue()
        self.unreadable: dict[int, PendingMma] = {}  # registers that a `wgmma` in flight writes
        self.unwritable: dict[int, PendingMma] = {}  # and those that it writes or reads
        self.fenced_clock: np.ndarray | None = None  # what a `.relaxed` arrival still releases
        self.cluster_rounds: dict[int, Round] = {}  # by warp, between its arrival and its wait
        self.register_limit = self.cluster.launch.registers_per_thread
        # The lanes that have yet to wait for the launch before.
        self.early: np.ndarray | None = self.live if self.cluster.launch.overlap else None

    @property
    def instruction(self) -> Instruction:
        return self.program.steps[self.pc - 1].instruction

    def access(self, lanes: np.ndarray) -> Access:
        threads = active(self.threads, lanes)
        return Access(self.instruction, threads, threads)

    def is_early(self, lanes: np.ndarray) -> bool:
        """Whether one of them has yet to wait for the launch before."""
        return self.early is not None and bool((self.early & lanes).any())

    def require_waited(self, lanes: np.ndarray, read: Iterable[int] | None = None) -> None:
        """Before a write to global memory, or a `read` at these addresses."""
        if not self.is_early(lanes):
            return
        buffers = [] if read is None else [self.cluster.launch.memory.nearest(int(x)) for x in read]
        if (names := [buffer.name for buffer in buffers if buffer.is_in_flux]) or read is None:
            access = f"a read of `{names[0]}`" if names else "a write to global memory"
            raise Fault(
                f"{access} while the launch before may still be running",
                "each thread needs `griddepcontrol.wait` first",
            )

    def require_uniform(self, lanes: np.ndarray, what: str) -> None:
        """In each warp, the guard must let all running lanes through, or none."""
        if lanes is not self.running:
            skipping = (self.running & ~lanes).reshape(-1, WARP).any(axis=1)
            if (skipping & lanes.reshape(-1, WARP).any(axis=1)).any():
                raise Fault(f"the lanes of a warp disagree on {what}")

    def run(self, quantum: int) -> int:
        """Runs about `quantum` instructions, fewer if all lanes wait or exit, and returns how many."""
        done = 0
        try:
            while done < quantum and (ready := self._ready_strands()):
                strand = self._pick(ready)
                self.strands.remove(strand)
                ahead = [other.pc for other in self.strands if other.pc > strand.pc]
                done += self._run_strand(strand, stop=min(ahead, default=len(self.program.steps)))
        except Fault as fault:
            raise fault.at(self.instruction, self.block.name) from None
        return done

    def exit(self, lanes: np.ndarray) -> None:
        before = count_warps(self.live)
        self.live = self.live & ~lanes
        for strand in self.strands:
            strand.awaits_lanes = False
        self.block.retire_warps(before - count_warps(self.live))

    def _pick(self, ready: list[Strand]) -> Strand:
        """The strand furthest behind; now and then another, which one that spins would starve."""
        self._contested_turns = self._contested_turns + 1 if len(ready) > 1 else 0
        rounds, turn = divmod(self._contested_turns, _PATIENCE)
        return ready[rounds % len(ready) if turn == 0 else 0]

    def _ready_strands(self) -> list[Strand]:
        """Ends the waits that are over and merges strands; returns those that can run, by position."""
        for strand in self.strands:
            if strand.wait and strand.wait.is_over():
                self.pc = strand.pc
                strand.wait.finish()
                strand.wait = None
                self.cluster.time_outs = 0
        if len(self.strands) > 1:
            self._merge_strands()
        if len(self.strands) == 1:
            self.strands[0].lanes = self.live  # this very object lets register writes skip the mask
        return [strand for strand in self.strands if not strand.wait and not strand.awaits_lanes]

    def _merge_strands(self) -> None:
        by_position: dict[int, Strand] = {}
        for strand in self.strands:
            if not strand.wait:
                met = by_position.get(strand.pc)
                by_position[strand.pc] = Strand(strand.pc, met.lanes | strand.lanes) if met else strand
        waiting = [strand for strand in self.strands if strand.wait]
        self.strands = [by_position[pc] for pc in sorted(by_position)] + waiting

    def _run_strand(self, strand: Strand, stop: int) -> int:
        """Runs a strand until it branches, waits or reaches `stop`, and puts what follows in `strands`."""
        steps, start, lanes = self.program.steps, strand.pc, strand.lanes
        self.running = lanes
        lane_count = np.count_nonzero(lanes)
        for pc in range(start, stop):
            step = steps[pc]
            self.pc = pc + 1
            if step.together > 1 and lanes is not self.live and self._hold_back(pc, lanes, step.together):
                return pc + 1 - start
            chosen = lanes
            if step.guard:
                guarded = step.guard(self) & lanes
                count = np.count_nonzero(guarded)
                if count == 0:
                    continue
                if count < lane_count:
                    chosen = guarded
            successors = step.action(self, chosen)
            if successors is not None:
                self.strands += successors
                if chosen is not lanes:
                    self.strands.append(Strand(pc + 1, lanes & ~chosen))
                return pc + 1 - start
        self.strands.append(Strand(stop, lanes))
        return stop - start

    def _hold_back(self, pc: int, lanes: np.ndarray, together: int) -> bool:
        """If some lanes lack their companions, parks them at `pc` and takes the others past it."""
        missing = (self.live & ~lanes).reshape(-1, together).any(axis=1).repeat(together)
        early, complete = lanes & missing, lanes & ~missing
        if not early.any():
            return False
        if complete.any():
            # Left at `pc`, the complete warps would only be merged with the parked lanes again.
            self._run_strand(Strand(pc, complete), stop=pc + 1)
        self.strands.append(Strand(pc, early, awaits_lanes=True))
        return True


def active(values: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    return values if lanes is ALL_LANES else values[lanes]


def spread(values: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    """The inverse of `active`, with zeros for the other lanes."""
    if lanes is ALL_LANES:
        return values
    everyone = np.zeros((LANES, *values.shape[1:]), values.dtype)
    everyone[lanes] = values
    return everyone


def count_warps(lanes: np.ndarray) -> int:
    return int(np.count_nonzero(lanes.reshape(-1, WARP).any(axis=1)))


_WARP_MASKS = [np.equal(LANE_INDEX // WARP, warp) for warp in range(LANES // WARP)]


def each_warp(lanes: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """The warps that have active lanes: each one's number in the warpgroup, and those lanes."""
    if lanes is ALL_LANES:
        return list(enumerate(_WARP_MASKS))
    masks = [lanes & mask for mask in _WARP_MASKS]
    return [(warp, mask) for warp, mask in enumerate(masks) if mask.any()]


def require_whole_warps(lanes: np.ndarray) -> None:
    if lanes is not ALL_LANES and np.count_nonzero(lanes) != WARP * count_warps(lanes):
        raise Fault("every lane of a warp must run this instruction, and some are masked or have exited")
