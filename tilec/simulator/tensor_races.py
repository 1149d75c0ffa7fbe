"""Finds the accesses to one block's tensor memory that nothing orders.

The agents are each thread's `tcgen05.mma`s and `.cp`s, each warp's `.ld`s, and each warp's `.st`s.
An agent has two entries in a clock: what is *over*, and what `fence::before_thread_sync` has *handed*
to other threads. A thread may rely only on what its warp knew at its last `fence::after_thread_sync`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilec.simulator.clocks import AGENT_MASK, GENERIC_PROXY, Clocks
from tilec.simulator.faults import Fault
from tilec.simulator.program import LANES, WARP
from tilec.simulator.syntax import Instruction

COLUMNS = 512
LANE_GROUP = 16  # no access covers fewer lanes
# Further threads that issue products share agents, which can hide a race.
_ISSUERS = 32

_WAIT_HINTS = {
    "ld": "`tcgen05.wait::ld` must come first, and then a barrier if it is another warp that waits",
    "st": "`tcgen05.wait::st` must come first, and then a barrier if it is another warp that waits",
    "issue": "`tcgen05.commit` and a wait on its mbarrier must come first; without them an `mma` only "
    "follows a `cp`, or an `mma` of the same accumulator, shape and kind",
}


def tensor_agents(warps: int) -> int:
    """How many entries of a clock one block needs."""
    return 2 * (_ISSUERS + 2 * warps)


class Region(NamedTuple):
    """An index of [lane group, column]."""

    lane_groups: slice
    columns: slice


class Chain(NamedTuple):
    """MMAs that agree in these run in the order of their issue."""

    accumulator: int
    m: int
    n: int
    kind: str


@dataclass(frozen=True)
class TensorAccess:
    threads: np.ndarray  # one, or a whole warp
    stamp: int
    chain: Chain | None = None  # of an `mma`


class TensorRaceDetector:
    def __init__(self, clocks: Clocks, rank: int) -> None:
        self.clocks = clocks
        self._warps = clocks.threads_per_block // WARP
        count = tensor_agents(self._warps)
        self._first = clocks.first_tensor_agent + rank * count
        self._entries = slice(self._first, self._first + count)
        self._to_handed = count // 2
        self._issuers: dict[int, int] = {}  # agents by thread
        self._fenced = np.zeros((clocks.threads_per_block, count), np.int64)
        self.written = np.zeros((LANES // LANE_GROUP, COLUMNS), np.int64)
        self._reads: dict[int, np.ndarray] = {}  # by agent
        self._chains: dict[int, Chain | None] = {}  # by the stamp of an `mma`; None for a `cp`

    def transfer(self, instruction: Instruction, threads: np.ndarray, direction: str) -> TensorAccess:
        """A warp's `ld` or `st`."""
        return TensorAccess(threads, self.clocks.tick(instruction) + self._warp_agent(threads[0], direction))

    def issue(self, instruction: Instruction, thread: np.ndarray, chain: Chain | None) -> TensorAccess:
        """One thread's `mma`, or without a chain its `cp`."""
        agent = self._issuers.setdefault(int(thread[0]), self._first + len(self._issuers) % _ISSUERS)
        stamp = self.clocks.tick(instruction) + agent
        self._chains[stamp] = chain
        return TensorAccess(thread, stamp, chain)

    def read(self, access: TensorAccess, region: Region) -> None:
        self._check_writes("reads", access, region)
        agent = access.stamp & AGENT_MASK
        if agent not in self._reads:
            self._reads[agent] = np.zeros_like(self.written)
        self._reads[agent][region] = access.stamp

    def write(self, access: TensorAccess, region: Region, verb: str = "writes") -> None:
        for table in self._reads.values():
            if stamp := int(table[region].max()):
                self._check(verb, access, region, "read", table, stamp, is_pipelined=False)
                table[region] = 0
        self._check_writes(verb, access, region)
        self.written[region] = access.stamp

    def wait(self, threads: np.ndarray, direction: str) -> None:
        for thread in threads[::WARP].tolist():
            self._known(thread)[self._warp_agent(thread, direction)] = self.clocks.now

    def fence_before(self, threads: np.ndarray) -> np.ndarray:
        """Returns what even a `.relaxed` arrival then passes on."""
        for thread in self._issuers.keys() & threads.tolist():
            self._known(thread)[self._issuers[thread] + self._to_handed] = self.clocks.now
        for thread in np.unique(threads // WARP * WARP).tolist():
            known = self._known(thread)
            for agent in (self._warp_agent(thread, "ld"), self._warp_agent(thread, "st")):
                known[agent + self._to_handed] = known[agent]
        clock = self.clocks.blank()
        clock[:, self._entries] = self.clocks.release(threads)[:, self._entries]
        return clock

    def fence_after(self, threads: np.ndarray) -> None:
        known = self.clocks.known[threads >> 5, GENERIC_PROXY, self._entries]
        self._fenced[threads % len(self._fenced)] = known

    def commit(self, thread: np.ndarray) -> np.ndarray:
        """What its arrival passes on: the thread's work is over, and so is all that came before that."""
        self.fence_before(thread)
        clock = self.clocks.known[thread[0] >> 5].copy()
        clock[GENERIC_PROXY] = clock.max(axis=0)
        if (agent := self._issuers.get(int(thread[0]))) is not None:
            clock[GENERIC_PROXY, agent] = self.clocks.now
        return clock

    def _known(self, thread: int) -> np.ndarray:
        return self.clocks.known[thread >> 5, GENERIC_PROXY]

    def _warp_agent(self, thread: int, direction: str) -> int:
        return self._first + _ISSUERS + 2 * (int(thread) // WARP % self._warps) + (direction == "st")

    def _check_writes(self, verb: str, access: TensorAccess, region: Region) -> None:
        stamps = self.written[region]
        first, last = int(stamps.min()), int(stamps.max())
        for stamp in filter(None, [last] if first == last else np.unique(stamps).tolist()):
            is_pipelined = (
                access.chain is not None
                and stamp in self._chains
                and self._chains[stamp] in (None, access.chain)
            )
            self._check(verb, access, region, "write", self.written, stamp, is_pipelined)

    def _check(
        self,
        verb: str,
        access: TensorAccess,
        region: Region,
        earlier: str,
        table: np.ndarray,
        stamp: int,
        is_pipelined: bool,
    ) -> None:
        if missing := self._missing(access, stamp, is_pipelined):
            headline, hint = missing
            column = region.columns.start + int((table[region] == stamp).any(axis=0).argmax())
            other = self.clocks.instruction_of(stamp)
            raise Fault(
                f"{headline}: {self.clocks.name_thread(int(access.threads[0]))} {verb} column {column} of "
                f"tensor memory, which a `tcgen05.{other.modifiers[0]}` may still {earlier}"
                f"\n  the {earlier}: {other.cited()}",
                hint,
            )

    def _missing(self, access: TensorAccess, stamp: int, is_pipelined: bool) -> tuple[str, str] | None:
        """What it would take to order an access after a stamp, if anything: a headline and a hint."""
        thread, over = int(access.threads[0]), stamp & AGENT_MASK
        known, handed = self._known(thread), over + self._to_handed
        if over - self._first < _ISSUERS:
            if is_pipelined and over == access.stamp & AGENT_MASK:
                return None
            if known[over] < stamp and not is_pipelined:
                return "missing wait", _WAIT_HINTS["issue"]
            sufficient = [over, handed] if is_pipelined else [over]
        else:
            direction = self.clocks.instruction_of(stamp).modifiers[0]
            if known[over] < stamp:
                return "missing wait", _WAIT_HINTS[direction]
            if over == self._warp_agent(thread, direction):
                return None
            sufficient = [handed]
        fenced = self._fenced[access.threads % len(self._fenced)]
        if any(fenced[:, entry - self._first].min() >= stamp for entry in sufficient):
            return None
        if known[sufficient].max() >= stamp:
            return "missing fence", "put `tcgen05.fence::after_thread_sync` after the barrier or the wait"
        return "missing fence", "put `tcgen05.fence::before_thread_sync` and then a barrier between the two"
