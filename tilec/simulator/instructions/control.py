"""Branches, exits, the register pool, and instructions that only affect speed."""

from __future__ import annotations

import numpy as np

from tilec.simulator.decoder import Decoder, define, nothing
from tilec.simulator.faults import Fault
from tilec.simulator.formats import U64
from tilec.simulator.operands import constant
from tilec.simulator.program import LANES, WARP, Action, Strand, Wait
from tilec.simulator.warpgroup import Warpgroup, count_warps

EVICTION_PRIORITIES = {
    f"{level}::{priority}"
    for level in ("L1", "L2")
    for priority in ("evict_normal", "evict_first", "evict_last", "evict_unchanged", "no_allocate")
}


@define("bra")
def _branch(decoder: Decoder) -> Action:
    is_uniform = decoder.flag("uni")
    (label,) = decoder.vector(decoder.operands(1)[0], 1)
    target = decoder.binder.entry.labels.get(label)
    if target is None:
        raise Fault(f"there is no label `{label}`")

    def branch(group: Warpgroup, lanes: np.ndarray) -> list[Strand]:
        if is_uniform:
            group.require_uniform(lanes, "a branch that is marked `.uni`")
        return [Strand(target, lanes)]

    return branch


@define("ret", "exit")
def _exit(decoder: Decoder) -> Action:
    decoder.flag("uni")
    decoder.operands(0)

    def leave(group: Warpgroup, lanes: np.ndarray) -> list[Strand]:
        group.exit(lanes)
        return []

    return leave


@define("trap")
def _trap(decoder: Decoder) -> Action:
    decoder.operands(0)

    def trap(group: Warpgroup, lanes: np.ndarray) -> None:
        raise Fault(f"thread {group.thread_in_block[lanes][0]} trapped: a check in the kernel has failed")

    return trap


@define("setmaxnreg")
def _set_register_limit(decoder: Decoder) -> Action:
    decoder.require(decoder.architecture.is_specific, "sm_90a or a later target with a suffix")
    decoder.choice(("inc", "dec"))
    decoder.ignore(("sync", "aligned", "u32"))
    decoder.together = LANES
    limit = decoder.integer(decoder.operands(1)[0])
    if not 24 <= limit <= 256 or limit % 8:
        raise Fault("the register count must be a multiple of 8 from 24 to 256")

    def resize(group: Warpgroup, lanes: np.ndarray) -> list[Strand]:
        block, more = group.block, (limit - group.register_limit) * count_warps(lanes)

        def take() -> None:
            block.spare_registers -= more
            group.register_limit = limit

        def describe() -> str:
            return f"{more * WARP} more registers, where the block can spare {block.spare_registers * WARP}"

        return [Strand(group.pc, lanes, Wait(lambda: block.spare_registers >= more, take, describe))]

    return resize


@define("griddepcontrol")
def _grid_dependency(decoder: Decoder) -> Action:
    # Launches run one after another here, so a wait only ends the time in which accesses are reported.
    decoder.require_hopper()
    is_wait = decoder.choice(("launch_dependents", "wait")) == "wait"
    decoder.operands(0)

    def wait(group: Warpgroup, lanes: np.ndarray) -> None:
        if (overlap := group.cluster.launch.overlap) and group.early is not None:
            overlap.has_waited, group.early = True, left if (left := group.early & ~lanes).any() else None

    def launch_next(group: Warpgroup, lanes: np.ndarray) -> None:
        if (overlap := group.cluster.launch.overlap) and group.is_early(lanes):
            overlap.lets_next_start_early = True

    return wait if is_wait else launch_next


@define("nanosleep")
def _sleep(decoder: Decoder) -> Action:
    decoder.expect("u32")
    decoder.operands(1)

    def sleep(group: Warpgroup, lanes: np.ndarray) -> list[Strand] | None:
        if (races := group.cluster.launch.races) is None:
            return None
        seen = races.publications
        wait = Wait(
            lambda: races.publications > seen, lambda: None, lambda: "another block's write", lambda: None
        )
        return [Strand(group.pc, lanes, wait)]

    return sleep


@define("prefetch")
def _prefetch(decoder: Decoder) -> Action:
    decoder.choice(("tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal"))
    decoder.option(("global", "param", "const"))
    decoder.address(decoder.operands(1)[0])
    return nothing


@define("createpolicy.fractional")
def _create_policy(decoder: Decoder) -> Action:
    decoder.ignore(EVICTION_PRIORITIES)
    decoder.expect("b64")
    write = decoder.writer(decoder.operands(1, 2)[0], U64)
    return lambda group, lanes: write(group, lanes, constant(0, U64))
