"""Named barriers, the cluster's barrier, and fences."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilec.simulator.barriers import Round, WarpBarrier
from tilec.simulator.decoder import Decoder, define, nothing
from tilec.simulator.faults import Fault
from tilec.simulator.formats import PRED, U32
from tilec.simulator.instructions.spaces import SCOPES
from tilec.simulator.operands import constant
from tilec.simulator.program import WARP, Action, Strand, Wait
from tilec.simulator.warpgroup import Warpgroup, active, each_warp

_REDUCTIONS: dict[str, Callable[[Round], int]] = {
    "popc": lambda over: over.votes_for,
    "and": lambda over: over.votes_against == 0,
    "or": lambda over: over.votes_for > 0,
}


def _wait_for(
    group: Warpgroup,
    lanes: np.ndarray,
    barrier: WarpBarrier,
    awaited: Round,
    live_warps: Callable[[], int],
    then: Callable[[Warpgroup, np.ndarray, Round], None] | None = None,
) -> Strand:
    def finish() -> None:
        group.clocks.acquire(group.threads[lanes], awaited.clock)
        if then:
            then(group, lanes, awaited)

    wait = Wait(lambda: awaited.is_over, finish, lambda: barrier.describe(awaited, live_warps()))
    return Strand(group.pc, lanes, wait)


@define("bar", "barrier")
def _named_barrier(decoder: Decoder) -> Action:
    decoder.ignore(("cta", "aligned"))
    decoder.together = WARP
    mode = decoder.choice(("sync", "arrive", "red"))
    read_vote = write_outcome = None
    if mode == "red":
        outcome = _REDUCTIONS[decoder.choice(_REDUCTIONS)]
        dtype = U32 if decoder.choice(("u32", "pred")) == "u32" else PRED
        destination, *operands, vote = decoder.operands(3, 4)
        write, read_vote = decoder.writer(destination, dtype), decoder.reader(vote, PRED)

        def write_reduction(group: Warpgroup, lanes: np.ndarray, over: Round) -> None:
            write(group, lanes, constant(outcome(over), dtype))

        write_outcome = write_reduction
    else:
        operands = decoder.operands(2) if mode == "arrive" else decoder.operands(1, 2)
    read_number = decoder.reader(operands[0], U32)
    read_count = decoder.reader(operands[1], U32) if len(operands) == 2 else None

    def arrive(group: Warpgroup, lanes: np.ndarray) -> list[Strand] | None:
        group.require_uniform(lanes, "the guard of a barrier")
        block, waiting = group.block, []
        for _, members in each_warp(lanes):
            first = members.argmax()
            barrier = block.named_barrier(int(read_number(group)[first]))
            expected = _warps_in(int(read_count(group)[first])) if read_count else None
            joined = barrier.arrive(group.clocks.release(group.threads[members]), expected, block.live_warps)
            if read_vote:
                joined.votes_for += int(np.count_nonzero(members & read_vote(group)))
                joined.votes_against += int(np.count_nonzero(members & ~read_vote(group)))
            waiting.append(
                _wait_for(group, members, barrier, joined, lambda: block.live_warps, write_outcome)
            )
        return None if mode == "arrive" else waiting

    return arrive


def _warps_in(threads: int) -> int:
    if threads == 0 or threads % WARP:
        raise Fault(f"a barrier's thread count must be a positive multiple of 32, not {threads}")
    return threads // WARP


@define("barrier.cluster.arrive")
def _arrive_at_cluster(decoder: Decoder) -> Action:
    decoder.require_hopper()
    decoder.flag("aligned")
    decoder.operands(0)
    decoder.together = WARP
    is_relaxed = decoder.option(("release", "relaxed")) == "relaxed"

    def arrive(group: Warpgroup, lanes: np.ndarray) -> None:
        group.require_uniform(lanes, "the guard of a barrier")
        cluster = group.cluster
        for warp, members in each_warp(lanes):
            if warp in group.cluster_rounds:
                raise Fault("a warp arrives at the cluster's barrier again, without having waited on it")
            clock = released(group, group.threads[members], is_relaxed)
            group.cluster_rounds[warp] = cluster.barrier.arrive(clock, None, cluster.live_warps)

    return arrive


@define("barrier.cluster.wait")
def _wait_on_cluster(decoder: Decoder) -> Action:
    decoder.require_hopper()
    decoder.ignore(("acquire", "aligned"))
    decoder.operands(0)
    decoder.together = WARP

    def wait(group: Warpgroup, lanes: np.ndarray) -> list[Strand]:
        group.require_uniform(lanes, "the guard of a barrier")
        cluster, waiting = group.cluster, []
        for warp, members in each_warp(lanes):
            if warp not in group.cluster_rounds:
                raise Fault("deadlock: a warp waits on the cluster's barrier without having arrived at it")
            joined = group.cluster_rounds.pop(warp)
            waiting.append(_wait_for(group, members, cluster.barrier, joined, lambda: cluster.live_warps))
        return waiting

    return wait


def released(group: Warpgroup, threads: np.ndarray, is_relaxed: bool) -> np.ndarray:
    """What an arrival passes on. A `.relaxed` one passes on only what a fence has released before it."""
    if not is_relaxed:
        return group.clocks.release(threads)
    return group.clocks.blank() if group.fenced_clock is None else group.fenced_clock


def release_by_fence(group: Warpgroup, clock: np.ndarray) -> None:
    group.fenced_clock = clock if group.fenced_clock is None else np.maximum(group.fenced_clock, clock)


@define("fence", "membar")
def _fence(decoder: Decoder) -> Action:
    decoder.operands(0)
    ordering = decoder.option(("sc", "acq_rel", "acquire", "release"))
    decoder.option(("sync_restrict::shared::cta", "sync_restrict::shared::cluster"))
    decoder.choice((*SCOPES, "gl"))

    def fence(group: Warpgroup, lanes: np.ndarray) -> None:
        if ordering != "acquire":
            release_by_fence(group, group.clocks.release(active(group.threads, lanes)))
        if races := group.cluster.launch.races:
            races.fence(group, active(group.threads, lanes))

    return fence


@define("fence.mbarrier_init.release.cluster")
def _fence_initialisation(decoder: Decoder) -> Action:
    decoder.require_hopper()
    decoder.operands(0)

    def fence(group: Warpgroup, lanes: np.ndarray) -> None:
        clock = group.clocks.release(active(group.threads, lanes))
        clock[:, : group.clocks.first_mbarrier_agent] = 0
        release_by_fence(group, clock)

    return fence


@define("fence.proxy.async")
def _fence_proxy(decoder: Decoder) -> Action:
    decoder.require_hopper()
    decoder.operands(0)
    if decoder.option(("global", "shared::cta", "shared::cluster")) == "global":
        return nothing
    return lambda group, lanes: group.clocks.fence_proxy(active(group.threads, lanes))


@define("fence.proxy.tensormap::generic")
def _fence_tensor_map(decoder: Decoder) -> Action:
    decoder.require_hopper()
    decoder.operands(2 if decoder.choice(("acquire", "release")) == "acquire" else 0)
    decoder.choice(SCOPES)
    return nothing
