"""The blocks that run at the same time, and the seeded order in which their warpgroups take turns."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilec.errors import ExecutionError
from tilec.simulator.barriers import WarpBarrier
from tilec.simulator.block import Block
from tilec.simulator.clocks import Clocks
from tilec.simulator.faults import Fault
from tilec.simulator.global_races import GlobalRaces
from tilec.simulator.memory import Buffer, Memory
from tilec.simulator.program import LANES, WARP, Program, Strand
from tilec.simulator.tensor_races import tensor_agents
from tilec.simulator.warpgroup import Warpgroup

# Short turns interleave finely; long ones let a warpgroup get as far ahead as its waits allow.
_QUANTA = (20, 500, 10_000, 10_000)
_ROUNDS = (1, 3, 1000)  # likewise, of clusters that run at the same time
# A `try_wait` may fail and lead elsewhere. After this many in a row with no wait ending, it is a deadlock.
_MAX_TIME_OUTS = 16


@dataclass
class Overlap:
    """Of a launch that may start before the one before it has ended."""

    has_waited: bool = False
    lets_next_start_early: bool = False  # before its own wait


@dataclass(frozen=True)
class Launch:
    program: Program
    grid: tuple[int, ...]
    cluster_shape: tuple[int, ...]
    threads: int
    shared_bytes: int  # static and dynamic
    registers_per_thread: int
    parameters: Buffer
    memory: Memory
    step_budget: int  # for each block
    seed: int
    races: GlobalRaces | None  # where blocks communicate
    overlap: Overlap | None


def positions(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Every index of a shape, x varying fastest."""
    return [index[::-1] for index in itertools.product(*map(range, shape[::-1]))]


class Cluster:
    def __init__(self, launch: Launch, index: tuple[int, ...]) -> None:
        self.launch = launch
        self.index = index
        warpgroups = -(-launch.threads // LANES)
        has_tensor_memory = launch.program.entry.architecture.has_tensor_memory
        agents = tensor_agents(warpgroups * LANES // WARP) if has_tensor_memory else 0
        self.clocks = Clocks(math.prod(launch.cluster_shape), warpgroups, agents)
        self.barrier = WarpBarrier("the cluster's barrier")
        self.time_outs = 0
        self.blocks = []
        for rank, inside in enumerate(positions(launch.cluster_shape)):
            place = tuple(at * side + step for at, side, step in zip(index, launch.cluster_shape, inside))
            self.blocks.append(Block(self, rank, place))
        self.live_warps = sum(block.live_warps for block in self.blocks)

    def block_of_rank(self, rank: int) -> Block:
        if not 0 <= rank < len(self.blocks):
            raise Fault(
                f"out of bounds: a shared address in the block of rank {rank}, "
                f"and the cluster has {len(self.blocks)}"
            )
        if self.blocks[rank].live_warps == 0:
            raise Fault(
                f"an access to the shared memory of cluster rank {rank}, which has exited",
                "end the kernel with a cluster barrier",
            )
        return self.blocks[rank]

    def blocks_in_mask(self, ranks: int) -> list[Block]:
        """The receivers of a multicast."""
        return [self.block_of_rank(rank) for rank in range(16) if ranks >> rank & 1]

    def rounds(self, order: random.Random) -> Iterator[bool]:
        """Gives each warpgroup a turn, again and again, and says each time whether any could run."""
        groups = [group for block in self.blocks for group in block.warpgroups]
        budget = self.launch.step_budget * len(self.blocks)
        while groups := [group for group in groups if group.strands]:
            order.shuffle(groups)
            before = budget
            for group in groups:
                budget -= group.run(order.choice(_QUANTA))
                if budget < 0:
                    raise self._over_budget(group)
            yield budget < before

    def give_up_waiting(self) -> None:
        """For when nothing in the launch can run."""
        if not self._time_out([group for block in self.blocks for group in block.warpgroups]):
            raise self._deadlock()

    def _time_out(self, groups: list[Warpgroup]) -> bool:
        """Lets every wait that can give up do so; returns whether any did."""
        self.time_outs += 1
        if self.time_outs > _MAX_TIME_OUTS:
            return False
        gave_up = False
        for group in groups:
            for strand in group.strands:
                if strand.wait and strand.wait.time_out:
                    strand.wait.time_out()
                    strand.wait = None
                    gave_up = True
        return gave_up

    def _over_budget(self, group: Warpgroup) -> ExecutionError:
        fault = Fault(
            f"the step budget of {self.launch.step_budget} instructions for each block is spent",
            "if the loop is not endless, raise `step_budget`",
        )
        return fault.at(group.instruction, group.block.name)

    def _deadlock(self) -> ExecutionError:
        waiters: dict[tuple[str, int, str], list[int]] = {}
        for block in self.blocks:
            for group in block.warpgroups:
                for strand in group.strands:
                    pc = strand.pc - 1 if strand.wait else strand.pc
                    threads = waiters.setdefault((block.name, pc, _awaited(group, strand)), [])
                    threads += group.thread_in_block[strand.lanes].tolist()
        lines, places = ["deadlock: every thread that has not exited is waiting"], []
        for (block_name, pc, awaited), threads in waiters.items():
            instruction = self.launch.program.steps[pc].instruction
            who = f"thread {threads[0]} waits" if len(threads) == 1 else f"threads {_spans(threads)} wait"
            lines += [f"  in {block_name}, {who} {awaited}", f"    at {instruction.cited()}"]
            places.append(instruction.place)
        return ExecutionError("\n".join(lines), next(filter(None, places), None))


def run_clusters(
    launch: Launch, indices: Sequence[tuple[int, ...]], resident: int, order: random.Random
) -> Iterator[None]:
    """So many at a time, in turns of random length. Yields as each one ends."""
    unstarted, running, stalled = iter(indices), dict[Cluster, Iterator[bool]](), set[Cluster]()
    while True:
        for cluster in (Cluster(launch, x) for x in itertools.islice(unstarted, resident - len(running))):
            running[cluster] = cluster.rounds(order)
        if not running:
            return
        if not (ready := [cluster for cluster in running if cluster not in stalled]):
            for cluster in running:
                cluster.give_up_waiting()
            stalled.clear()
            continue
        cluster, rounds = (order.choice(ready), order.choice(_ROUNDS)) if resident > 1 else (ready[0], 1)
        for _ in range(rounds):
            has_run = next(running[cluster], None)
            if has_run is False:
                stalled.add(cluster)
                break
            stalled.clear()
            if has_run is None:
                del running[cluster]
                yield
                break


def _awaited(group: Warpgroup, strand: Strand) -> str:
    if strand.wait:
        return f"on {strand.wait.describe()}"
    unit = "warpgroup" if group.program.steps[strand.pc].together == LANES else "warp"
    return f"for the rest of the {unit}"


def _spans(numbers: list[int]) -> str:
    """As in `0-31, 64`."""
    ascending = np.sort(numbers)
    runs = np.split(ascending, np.flatnonzero(np.diff(ascending) > 1) + 1)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
