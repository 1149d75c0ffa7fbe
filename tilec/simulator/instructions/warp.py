"""Exchanges among the lanes of a warp. None of them orders memory; `bar.warp.sync` does."""

from __future__ import annotations

import numpy as np

from tilec.simulator.decoder import Decoder, define
from tilec.simulator.faults import Fault
from tilec.simulator.formats import INTEGERS, POISON, PRED, S32, U16, U32, join, split
from tilec.simulator.instructions.integer import LOGIC
from tilec.simulator.operands import integer_literal
from tilec.simulator.program import ALL_LANES, LANE_INDEX, WARP, Action, Strand
from tilec.simulator.syntax import Operand
from tilec.simulator.warpgroup import Warpgroup, active

_LANE = LANE_INDEX % WARP
_WARP_START = LANE_INDEX - _LANE
_LANE_BIT = (1 << _LANE).astype(U32)


def _ballot(lanes: np.ndarray) -> np.ndarray:
    """For each lane, the bits of its warp's lanes."""
    return np.packbits(lanes, bitorder="little").view(U32).repeat(WARP)


def _among(decoder: Decoder, mask: Operand, exchange: Action) -> Action:
    """An action that waits until all the lanes in its member mask have come."""
    read_members = decoder.reader(mask, U32)
    if integer_literal(mask) in (-1, 0xFFFFFFFF):
        decoder.together = WARP

    def gather(group: Warpgroup, lanes: np.ndarray) -> list[Strand] | None:
        members = read_members(group)
        if np.count_nonzero(lanes & (members & _LANE_BIT == 0)):
            raise Fault("a lane runs this instruction without being in its member mask")
        if lanes is not group.live:
            if (members & _ballot(group.running & ~lanes))[lanes].any():
                raise Fault("the member mask names a lane whose guard skips this instruction")
            if (members & _ballot(group.live & ~lanes))[lanes].any():
                return [Strand(group.pc - 1, lanes, awaits_lanes=True)]
        return exchange(group, lanes)

    return gather


@define("shfl.sync")
def _shuffle(decoder: Decoder) -> Action:
    mode = decoder.choice(("up", "down", "bfly", "idx"))
    decoder.expect("b32")
    destination, value, lane_operand, bounds_operand, mask = decoder.operands(5)
    result, in_range = decoder.pair(destination)
    write, write_in_range = decoder.writer(result, U32), decoder.writer(in_range, PRED)
    read = decoder.reader(value, U32)
    read_lane, read_bounds = decoder.reader(lane_operand, S32), decoder.reader(bounds_operand, S32)

    def shuffle(group: Warpgroup, lanes: np.ndarray) -> None:
        given, bounds = read_lane(group) & 31, read_bounds(group)
        segment = bounds >> 8 & 31
        first = _LANE & segment
        limit = first | bounds & 31 & ~segment
        if mode == "up":
            source = _LANE - given
        elif mode == "down":
            source = _LANE + given
        else:
            source = _LANE ^ given if mode == "bfly" else first | given & ~segment
        valid = source >= limit if mode == "up" else source <= limit
        source = _WARP_START + np.where(valid, source, _LANE)
        values = read(group)[source]
        if lanes is not ALL_LANES:
            values = np.where(lanes[source], values, POISON * 0x10001)
        write(group, lanes, values)
        write_in_range(group, lanes, valid)

    return _among(decoder, mask, shuffle)


@define("vote.sync")
def _vote(decoder: Decoder) -> Action:
    mode = decoder.choice(("all", "any", "uni", "ballot"))
    decoder.choice(("b32",) if mode == "ballot" else ("pred",))
    destination, source, mask = decoder.operands(3)
    write = decoder.writer(destination, U32 if mode == "ballot" else PRED)
    read, members = decoder.reader(source, PRED), decoder.reader(mask, U32)

    def vote(group: Warpgroup, lanes: np.ndarray) -> None:
        voters = _ballot(lanes) & members(group)
        ayes = _ballot(read(group)) & voters
        outcomes = {"ballot": ayes, "any": ayes != 0, "all": ayes == voters}
        write(group, lanes, outcomes["all"] | ~outcomes["any"] if mode == "uni" else outcomes[mode])

    return _among(decoder, mask, vote)


@define("elect.sync")
def _elect(decoder: Decoder) -> Action:
    decoder.require_hopper()
    destination, mask = decoder.operands(2)
    leader, is_leader = decoder.pair(destination)
    write_leader, write_is_leader = decoder.writer(leader, U32), decoder.writer(is_leader, PRED)
    members = decoder.reader(mask, U32)

    def elect(group: Warpgroup, lanes: np.ndarray) -> None:
        candidates = _ballot(lanes) & members(group)
        lowest = np.bitwise_count(~candidates & (candidates - 1)).astype(U32)
        write_leader(group, lanes, lowest)
        write_is_leader(group, lanes, lowest == _LANE)

    return _among(decoder, mask, elect)


_REDUCTIONS: dict[str, np.ufunc] = {**LOGIC, "add": np.add, "min": np.minimum, "max": np.maximum}


@define("redux.sync")
def _reduce(decoder: Decoder) -> Action:
    operation = decoder.choice(_REDUCTIONS)
    dtype = INTEGERS[decoder.choice(("u32", "s32", "b32"))]
    destination, source, mask = decoder.operands(3)
    write, read = decoder.writer(destination, dtype), decoder.reader(source, dtype)
    members, limits = decoder.reader(mask, U32), np.iinfo(dtype)
    identity = {"min": limits.max, "max": limits.min, "and": limits.max}.get(operation, 0)

    def reduce(group: Warpgroup, lanes: np.ndarray) -> None:
        takes_part = (_ballot(lanes) & members(group))[:, None] & _LANE_BIT[:WARP] != 0
        values = np.where(takes_part, read(group).reshape(-1, WARP).repeat(WARP, axis=0), identity)
        write(group, lanes, _REDUCTIONS[operation].reduce(values, axis=1, dtype=dtype))

    return _among(decoder, mask, reduce)


@define("movmatrix")
def _transpose_matrix(decoder: Decoder) -> Action:
    decoder.expect("sync", "aligned", "m8n8", "trans", "b16")
    decoder.together = WARP

    def transpose(pairs: np.ndarray) -> np.ndarray:
        return join(split(pairs, U16).reshape(-1, 8, 8).transpose(0, 2, 1).reshape(-1, 2))

    return decoder.elementwise(transpose, U32, U32)


@define("activemask")
def _active_mask(decoder: Decoder) -> Action:
    decoder.expect("b32")
    write = decoder.writer(decoder.operands(1)[0], U32)
    return lambda group, lanes: write(group, lanes, _ballot(lanes))


@define("bar.warp.sync")
def _synchronise_warp(decoder: Decoder) -> Action:
    (mask,) = decoder.operands(1)

    def synchronise(group: Warpgroup, lanes: np.ndarray) -> None:
        group.clocks.synchronise_warps(active(group.threads, lanes))

    return _among(decoder, mask, synchronise)
