"""A block of threads: its shared and tensor memory, its barriers and its warpgroups."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from tilec.simulator.barriers import MBarrier, WarpBarrier
from tilec.simulator.clocks import GENERIC_PROXY, MBARRIERS_PER_BLOCK
from tilec.simulator.faults import Fault
from tilec.simulator.program import LANES, WARP
from tilec.simulator.shared import RANK_SHIFT, SharedMemory
from tilec.simulator.syntax import Instruction
from tilec.simulator.tensor_memory import TensorMemory
from tilec.simulator.warpgroup import Warpgroup

if TYPE_CHECKING:
    from tilec.simulator.cluster import Cluster

NAMED_BARRIERS = 16
# Stands in an mbarrier's eight bytes, so that a store over them is noticed.
_MBARRIER_MARK = b"\xffmbarr\xff\x7f"


class Block:
    def __init__(self, cluster: Cluster, rank: int, index: tuple[int, ...]) -> None:
        launch = cluster.launch
        self.cluster = cluster
        self.clocks = cluster.clocks
        self.rank = rank
        self.index = index
        self.name = f"block {index} of `{launch.program.entry.name}`"
        self.shared_window = rank << RANK_SHIFT
        self.shared = SharedMemory(launch.shared_bytes, launch.program.cell_bytes, self.clocks)
        self.live_warps = -(-launch.threads // WARP)
        self.spare_registers = 0  # given up by `setmaxnreg`, counted once for a warp
        self.last_bulk_stores: dict[int, int] = {}  # the stamp of each bulk agent's last store
        self._named_barriers: dict[int, WarpBarrier] = {}
        self._mbarriers: dict[int, MBarrier] = {}
        self._mbarrier_agents: dict[int, int] = {}
        self.warpgroups = [Warpgroup(self, number) for number in range(-(-launch.threads // LANES))]

    @functools.cached_property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory(self.clocks, self.rank)

    def named_barrier(self, number: int) -> WarpBarrier:
        if number >= NAMED_BARRIERS:
            raise Fault(f"there is no barrier {number}: a block has {NAMED_BARRIERS}")
        if number not in self._named_barriers:
            self._named_barriers[number] = WarpBarrier(f"barrier {number}")
        return self._named_barriers[number]

    def initialise_mbarrier(self, offset: int, count: int, thread: int, instruction: Instruction) -> None:
        self.shared.check(np.array(offset), 8)
        self.shared.data[offset : offset + 8] = np.frombuffer(_MBARRIER_MARK, np.uint8)
        number = self._mbarrier_agents.setdefault(offset, len(self._mbarrier_agents) % MBARRIERS_PER_BLOCK)
        agent = self.clocks.first_mbarrier_agent + self.rank * MBARRIERS_PER_BLOCK + number
        stamp = self.clocks.tick(instruction) + agent
        self.clocks.known[thread >> 5, GENERIC_PROXY, agent] = stamp
        self._mbarriers[offset] = MBarrier(self.clocks, offset, count, agent, stamp)

    def invalidate_mbarrier(self, barrier: MBarrier) -> None:
        self._mbarriers.pop(barrier.offset, None)

    def owns(self, barrier: MBarrier) -> bool:
        return self._mbarriers.get(barrier.offset) is barrier

    def mbarrier(self, offset: int, threads: np.ndarray) -> MBarrier:
        """The mbarrier at an offset, for use by these threads."""
        barrier = self._mbarriers.get(offset)
        if barrier is None:
            self.shared.check(np.array(offset), 8)
        if barrier is None or self._is_early(barrier, threads):
            raise Fault(
                f"the mbarrier at byte {offset} of shared memory is used, and may not be initialised",
                "a barrier must follow `mbarrier.init`; a `.relaxed` one needs `fence.mbarrier_init` first",
            )
        if self.shared.data[offset : offset + 8].tobytes() != _MBARRIER_MARK:
            raise Fault(f"the mbarrier at byte {offset} of shared memory has been overwritten")
        return barrier

    def _is_early(self, barrier: MBarrier, threads: np.ndarray) -> bool:
        return self.clocks.known[threads >> 5, GENERIC_PROXY, barrier.agent].min() < barrier.initialised

    def retire_warps(self, count: int) -> None:
        self.live_warps -= count
        self.cluster.live_warps -= count
        for barrier in self._named_barriers.values():
            barrier.settle(self.live_warps)
        self.cluster.barrier.settle(self.cluster.live_warps)
        if self.live_warps == 0:
            self._check_nothing_in_flight()
            if self.cluster.launch.program.entry.architecture.has_tensor_memory:
                self.tensor_memory.check_all_freed()

    def _check_nothing_in_flight(self) -> None:
        """The next block gets this shared memory, so some warp must have waited for all that lands in it."""
        warps = self.clocks.threads_per_block // WARP
        known = self.clocks.known[self.rank * warps :][:warps, GENERIC_PROXY]
        loads = [(barrier.agent, barrier.last_load) for barrier in self._mbarriers.values()]
        for agent, stamp in [*self.last_bulk_stores.items(), *loads]:
            if known[:, agent].max() < stamp:
                raise Fault(
                    "missing wait: the block exits while a bulk copy may still use its shared memory"
                    f"\n  the copy: {self.clocks.instruction_of(stamp).cited()}",
                    "wait on a load's mbarrier, and for a store with `cp.async.bulk.wait_group.read 0`",
                )
        for thread, stamp in (visit for x in self._mbarriers.values() for visit in x.visits.items()):
            if known[:, thread].max() < stamp:
                raise Fault(
                    f"early exit: the block exits while {self.clocks.name_thread(thread)} may still arrive "
                    f"at its mbarrier\n  the arrival: {self.clocks.instruction_of(stamp).cited()}",
                    "wait for the phase that it arrives in, or end the kernel with a cluster barrier",
                )
