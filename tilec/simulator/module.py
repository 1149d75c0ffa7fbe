"""A module of PTX, and the launch of one of its entries."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence

import numpy as np

from tilec.errors import ExecutionError
from tilec.simulator.cluster import Launch, Overlap, positions, run_clusters
from tilec.simulator.global_races import GlobalRaces, blocks_communicate, blocks_wait
from tilec.simulator.instructions import decode
from tilec.simulator.memory import PARAMETER_WINDOW, Buffer, Memory
from tilec.simulator.parser import parse
from tilec.simulator.program import Program
from tilec.simulator.syntax import Entry

DEFAULT_STEP_BUDGET = 10_000_000
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_THREADS = 1024
_MAX_CLUSTER_BLOCKS = 16
_REGISTER_FILE = 65536
_RESIDENT_IF_WAITING = 4  # so few that a wait for a block that has not started shows as a deadlock


class Module:
    def __init__(self, ptx: str) -> None:
        self._entries = parse(ptx)
        self._programs: dict[str, Program] = {}

    def launch(
        self,
        entry: str,
        grid: tuple[int, int, int],
        threads: int,
        shared_bytes: int,
        arguments: Sequence[bytes],
        memory: Memory,
        *,
        overlaps: bool = False,
        seed: int = 0,
        step_budget: int | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """Runs an entry to its end, or raises `ExecutionError`. Clusters overlap if they wait for each other.

        `arguments` has the bytes of each `.param`. `seed` picks the order in which warpgroups run, that of
        blocks that communicate, and the errors of approximate instructions.
        `overlaps` makes it a programmatic dependent launch, which must wait for the one before.
        `step_budget` bounds the instructions of each block, counted once for a warpgroup.
        `progress` is told how many blocks are done, and how many there are.
        """
        program = self._program(entry)
        cluster_shape = (*program.entry.directives.get("reqnctapercluster", ()), 1, 1, 1)[:3]
        launch = Launch(
            program=program,
            grid=tuple(grid),
            cluster_shape=cluster_shape,
            threads=threads,
            shared_bytes=program.static_shared_bytes + shared_bytes,
            registers_per_thread=_registers_per_thread(program.entry, threads),
            parameters=_pack_parameters(program, arguments),
            memory=memory,
            step_budget=DEFAULT_STEP_BUDGET if step_budget is None else step_budget,
            seed=seed,
            races=GlobalRaces(memory) if blocks_communicate(program.entry) else None,
            overlap=Overlap() if overlaps else None,
        )
        _check_limits(launch)
        order = random.Random(seed)
        clusters = tuple(blocks // side for blocks, side in zip(grid, cluster_shape))
        indices = positions(clusters)
        if launch.races and seed:
            order.shuffle(indices)
        # Overflow and NaN are ordinary results on a GPU.
        with np.errstate(all="ignore"):
            resident = _RESIDENT_IF_WAITING if blocks_wait(program.entry) else 1
            for done, _ in enumerate(run_clusters(launch, indices, resident, order), start=1):
                if progress:
                    progress(done * math.prod(cluster_shape), math.prod(grid))
        if launch.overlap and not launch.overlap.has_waited:
            raise ExecutionError(f"`{entry}` ends without waiting, so a later launch could overtake")
        memory.end_launch(earlier_may_run=bool(launch.overlap and launch.overlap.lets_next_start_early))

    def _program(self, name: str) -> Program:
        if name not in self._entries:
            raise ExecutionError(f"the PTX has no entry `{name}`, only: {', '.join(self._entries)}")
        if name not in self._programs:
            self._programs[name] = decode(self._entries[name])
        return self._programs[name]


def _pack_parameters(program: Program, arguments: Sequence[bytes]) -> Buffer:
    entry = program.entry
    if len(arguments) != len(entry.parameters):
        raise ExecutionError(f"`{entry.name}` takes {len(entry.parameters)} arguments, not {len(arguments)}")
    packed = b""
    for parameter, offset, argument in zip(entry.parameters, program.parameter_offsets, arguments):
        if len(argument) != parameter.size:
            raise ExecutionError(
                f"the parameter `{parameter.name}` of `{entry.name}` has {parameter.size} bytes, "
                f"and its argument {len(argument)}"
            )
        packed = packed.ljust(offset, b"\0") + bytes(argument)
    return Buffer(np.frombuffer(packed, np.uint8), "the parameters", PARAMETER_WINDOW, writable=False)


def _registers_per_thread(entry: Entry, threads: int) -> int:
    """What ptxas gives a kernel that uses `setmaxnreg`: all that its directives allow."""
    directives = entry.directives
    most_threads = math.prod(directives.get("maxntid") or directives.get("reqntid") or (threads,))
    resident_threads = max(most_threads, 1) * math.prod(directives.get("minnctapersm", ()))
    return min(_REGISTER_FILE // resident_threads, 256, *directives.get("maxnreg", ())) // 8 * 8


def _check_limits(launch: Launch) -> None:
    """Refuses what the driver would."""
    entry, grid, threads = launch.program.entry, launch.grid, launch.threads

    def require(condition: bool, problem: str) -> None:
        if not condition:
            raise ExecutionError(f"cannot launch `{entry.name}`: {problem}")

    require(all(1 <= side <= most for side, most in zip(grid, _MAX_GRID)), f"the grid {grid} is out of range")
    most_threads = min(math.prod(entry.directives.get("maxntid", (_MAX_THREADS,))), _MAX_THREADS)
    require(1 <= threads <= most_threads, f"{threads} threads, where a block may have 1 to {most_threads}")
    required = (*entry.directives.get("reqntid", (threads,)), 1, 1)[:3]
    require((threads, 1, 1) == required, f"{threads} threads, where `.reqntid` asks for {required}")
    most_shared = entry.architecture.shared_bytes
    require(
        0 <= launch.shared_bytes <= most_shared,
        f"{launch.shared_bytes} bytes of shared memory, where a block may have {most_shared}",
    )
    shape = launch.cluster_shape
    require(1 <= math.prod(shape) <= _MAX_CLUSTER_BLOCKS, f"a cluster cannot have the shape {shape}")
    require(
        all(blocks % side == 0 for blocks, side in zip(grid, shape)),
        f"the grid {grid} is not a multiple of the cluster {shape}",
    )
