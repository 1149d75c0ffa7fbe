"""Moves, selection, and conversions between address spaces."""

from __future__ import annotations

import numpy as np

from tilec.simulator.decoder import Decoder, define
from tilec.simulator.faults import Fault
from tilec.simulator.formats import INTEGERS, PRED, STORAGE, U32, UNSIGNED, bits_of, join, split
from tilec.simulator.instructions.spaces import SPACES, WINDOWS
from tilec.simulator.program import Action
from tilec.simulator.shared import RANK_SHIFT
from tilec.simulator.warpgroup import Warpgroup

_TYPES = (*INTEGERS, "f32", "f64")
_RANK_BITS = 0xFF << RANK_SHIFT


@define("mov")
def _move(decoder: Decoder) -> Action:
    dtype = STORAGE[decoder.choice((*_TYPES, "pred"))]
    destination, source = decoder.operands(2)
    if isinstance(source, tuple):
        reads = [decoder.reader(part, _part_type(dtype, source)) for part in source]
        write = decoder.writer(destination, dtype)
        return lambda group, lanes: write(group, lanes, join(np.array([read(group) for read in reads]).T))
    if not isinstance(destination, tuple):
        return decoder.elementwise(lambda values: values, dtype, dtype)
    part_type = _part_type(dtype, destination)
    read, writes = decoder.reader(source, dtype), [decoder.writer(part, part_type) for part in destination]

    def unpack(group: Warpgroup, lanes: np.ndarray) -> None:
        for write, part in zip(writes, split(read(group), part_type).T):
            write(group, lanes, part)

    return unpack


def _part_type(whole: np.dtype, parts: tuple[str, ...]) -> np.dtype:
    if len(parts) not in (1, 2, 4) or whole.itemsize < len(parts):
        raise Fault(f"{bits_of(whole)} bits cannot be made of {len(parts)} registers")
    return UNSIGNED[bits_of(whole) // len(parts)]


@define("selp")
def _select(decoder: Decoder) -> Action:
    dtype = STORAGE[decoder.choice(_TYPES)]
    return decoder.elementwise(lambda a, b, condition: np.where(condition, a, b), dtype, dtype, dtype, PRED)


@define("cvta")
def _convert_address(decoder: Decoder) -> Action:
    from_generic = decoder.flag("to")
    window = WINDOWS[SPACES[decoder.choice(SPACES)]]
    dtype = INTEGERS[decoder.choice(("u64",))]
    return decoder.elementwise(
        lambda address: address - window if from_generic else address + window, dtype, dtype
    )


@define("mapa")
def _map_to_block(decoder: Decoder) -> Action:
    decoder.require_hopper()
    decoder.flag("shared::cluster")
    dtype = INTEGERS[decoder.choice(("u32", "u64"))]

    def in_block(address: np.ndarray, rank: np.ndarray) -> np.ndarray:
        return address & ~dtype.type(_RANK_BITS) | rank << RANK_SHIFT

    return decoder.elementwise(in_block, dtype, dtype, U32)


@define("getctarank")
def _rank_of_address(decoder: Decoder) -> Action:
    decoder.require_hopper()
    decoder.flag("shared::cluster")
    dtype = INTEGERS[decoder.choice(("u32", "u64"))]
    return decoder.elementwise(lambda address: address.astype(U32) >> RANK_SHIFT, U32, dtype)
