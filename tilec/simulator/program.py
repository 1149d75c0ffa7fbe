"""A decoded entry, and the terms in which instructions steer the lanes that run them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilec.simulator.syntax import Entry, Instruction

if TYPE_CHECKING:
    from tilec.simulator.warpgroup import Warpgroup

WARP = 32
LANES = 128  # of a warpgroup: the length of every register and lane mask
ALL_LANES = np.ones(LANES, np.bool_)
LANE_INDEX = np.arange(LANES)


@dataclass
class Wait:
    is_over: Callable[[], bool]
    finish: Callable[[], None]
    describe: Callable[[], str]
    time_out: Callable[[], None] | None = None  # for a wait that may give up and report failure


@dataclass(eq=False)
class Strand:
    """Lanes of one warpgroup that are at the same instruction. A wait belongs to the one before `pc`."""

    pc: int
    lanes: np.ndarray
    wait: Wait | None = None
    awaits_lanes: bool = False  # the instruction at `pc` needs lanes that have not come yet


Reader = Callable[["Warpgroup"], np.ndarray]
Writer = Callable[["Warpgroup", np.ndarray, np.ndarray], None]  # the group, its active lanes, the values
# Runs an instruction for the active lanes. They go on to the next, unless it returns strands for them.
Action = Callable[["Warpgroup", np.ndarray], "list[Strand] | None"]


@dataclass(frozen=True, slots=True)
class Step:
    instruction: Instruction
    action: Action
    guard: Reader | None
    together: int  # how many neighbouring lanes must run it at once: 1, WARP or LANES


@dataclass(frozen=True)
class Program:
    entry: Entry
    steps: list[Step]
    initial_registers: list[np.ndarray]
    register_names: list[str]
    parameter_offsets: list[int]
    static_shared_bytes: int
    cell_bytes: int  # the narrowest access to shared memory
