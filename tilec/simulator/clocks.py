"""Vector clocks: which accesses to shared memory each warp may rely on being over.

An *agent* is whatever accesses shared memory: a thread, a thread's `cp.async` copies, a warp's bulk
stores, a warpgroup's `wgmma`s, or the bulk loads that signal one mbarrier; `tensor_races` adds those
of `tcgen05`. A *stamp* is the time of an access with its agent in the low bits. Each warp holds, for
each agent, the latest stamp that is ordered before it; barriers and waits pass this knowledge on.

Asynchronous work therefore moves its data at once, and nobody may look until a wait has told them of
it. A missing wait is found even where the data would have come in time.
"""

from __future__ import annotations

import numpy as np

from tilec.simulator.syntax import Instruction

AGENT_BITS = 16
AGENT_MASK = (1 << AGENT_BITS) - 1
# The two planes of a clock: what ordinary accesses may rely on, and what TMA and `wgmma` may.
GENERIC_PROXY, ASYNC_PROXY = 0, 1
# Further mbarriers share agents, which can hide a race but cannot invent one.
MBARRIERS_PER_BLOCK = 64


class Clocks:
    """One cluster's clocks. Threads, warps and warpgroups are numbered across the cluster."""

    def __init__(self, blocks: int, warpgroups_per_block: int, tensor_agents_per_block: int) -> None:
        self.threads_per_block = 128 * warpgroups_per_block
        threads = blocks * self.threads_per_block
        self.first_copy_agent = threads
        self.first_bulk_agent = 2 * threads
        self.first_mma_agent = self.first_bulk_agent + threads // 32
        self.first_tensor_agent = self.first_mma_agent + threads // 128
        self.first_mbarrier_agent = self.first_tensor_agent + blocks * tensor_agents_per_block
        self.agents = self.first_mbarrier_agent + blocks * MBARRIERS_PER_BLOCK
        self.known = np.zeros((threads // 32, 2, self.agents), np.int64)
        self._history: list[Instruction] = []

    @property
    def now(self) -> int:
        """No stamp so far is later than this, and every stamp to come is."""
        return len(self._history) << AGENT_BITS | AGENT_MASK

    def tick(self, instruction: Instruction) -> int:
        """A new time, to which the caller adds its agent."""
        self._history.append(instruction)
        return len(self._history) << AGENT_BITS

    def instruction_of(self, stamp: int) -> Instruction:
        return self._history[(stamp >> AGENT_BITS) - 1]

    def blank(self) -> np.ndarray:
        return np.zeros((2, self.agents), np.int64)

    def release(self, threads: np.ndarray) -> np.ndarray:
        """What these threads know, their own accesses included."""
        clock = self.known[warps_of(threads)].max(axis=0)
        clock[GENERIC_PROXY, threads] = self.now
        return clock

    def acquire(self, threads: np.ndarray, clock: np.ndarray) -> None:
        warps = warps_of(threads)
        self.known[warps] = np.maximum(self.known[warps], clock)

    def learn(self, threads: np.ndarray, agents: np.ndarray, stamps: np.ndarray | int) -> None:
        """Each thread's warp learns that its agent's accesses are over, up to a stamp."""
        np.maximum.at(self.known.reshape(-1), self._places(threads, GENERIC_PROXY, agents), stamps)

    def synchronise_warps(self, threads: np.ndarray) -> None:
        self.known[threads >> 5, GENERIC_PROXY, threads] = self.now

    def fence_proxy(self, threads: np.ndarray) -> None:
        warps = warps_of(threads)
        self.known[warps, ASYNC_PROXY] = self.known[warps].max(axis=1)
        self.known[threads >> 5, ASYNC_PROXY, threads] = self.now

    def unordered(self, threads: np.ndarray, stamps: np.ndarray, proxy: int = GENERIC_PROXY) -> np.ndarray:
        """Which stamps are not known to be over, for threads that broadcast against them."""
        agents = stamps & AGENT_MASK
        late = stamps > self.known.reshape(-1)[self._places(threads, proxy, agents)]
        return late & (agents != threads) if proxy == GENERIC_PROXY else late

    def _places(self, threads: np.ndarray, proxy: int, agents: np.ndarray) -> np.ndarray:
        """Flat indices into `known`, which are quicker than three."""
        return ((threads >> 5) * 2 + proxy) * self.agents + agents

    def name_thread(self, thread: int) -> str:
        rank, index = divmod(thread, self.threads_per_block)
        alone = self.first_copy_agent == self.threads_per_block
        return f"thread {index}" if alone else f"thread {index} of cluster rank {rank}"


def warps_of(threads: np.ndarray) -> slice | np.ndarray:
    """An index of the warps of some ascending threads of one warpgroup."""
    first, last = int(threads[0]) >> 5, int(threads[-1]) >> 5
    if last - first < 2 or len(threads) == 128:
        return slice(first, last + 1)
    return np.unique(threads >> 5)
