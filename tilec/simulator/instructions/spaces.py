"""From a state space and an address to the memory that is meant."""

from __future__ import annotations

import numpy as np

from tilec.simulator.barriers import MBarrier
from tilec.simulator.block import Block
from tilec.simulator.decoder import Decoder
from tilec.simulator.faults import Fault
from tilec.simulator.instructions.control import EVICTION_PRIORITIES
from tilec.simulator.memory import PARAMETER_WINDOW, SHARED_WINDOW, WINDOW_BYTES, partition
from tilec.simulator.shared import RANK_SHIFT, offsets_of
from tilec.simulator.warpgroup import Warpgroup

SPACES = {
    "global": "global",
    "param": "param",
    "param::entry": "param",
    "shared": "shared",
    "shared::cta": "shared",
    "shared::cluster": "cluster",
}
SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")
WINDOWS = {"global": 0, "param": PARAMETER_WINDOW, "shared": SHARED_WINDOW, "cluster": SHARED_WINDOW}
SCOPES = ("cta", "cluster", "gpu", "sys")
_CACHE_HINTS = {"L2::64B", "L2::128B", "L2::256B", *EVICTION_PRIORITIES}


def take_space(decoder: Decoder, choices: tuple[str, ...] = tuple(SPACES)) -> str:
    name = decoder.option(choices)
    if name == "shared::cluster":
        decoder.require_hopper()
    return SPACES[name] if name else "generic"


def take_cache_hints(decoder: Decoder) -> int:
    """Returns how many operands they add: 1 if there is a cache policy."""
    decoder.ignore(_CACHE_HINTS)
    return int(decoder.flag("L2::cache_hint"))


def resolve(space: str, addresses: np.ndarray) -> tuple[str, np.ndarray]:
    """A generic address as one in the space that it points into."""
    if space != "generic":
        return space, addresses
    for name in ("cluster", "param"):
        if 0 <= addresses[0] - WINDOWS[name] < WINDOW_BYTES:
            return name, addresses - WINDOWS[name]
    return "global", addresses


def blocks_of(group: Warpgroup, space: str, addresses: np.ndarray) -> list[tuple[Block, slice | np.ndarray]]:
    """The blocks that shared addresses point into, each with an index that selects its addresses."""
    if space not in ("shared", "cluster"):
        raise Fault(f"the address {int(addresses[0]):#x} is not in shared memory")
    owners = partition(addresses >> RANK_SHIFT)
    if space == "shared" and [rank for rank, _ in owners] != [group.block.rank]:
        stray = int(addresses[addresses >> RANK_SHIFT != group.block.rank][0])
        raise Fault(f"out of bounds: the address {stray:#x} is not in this block's shared memory")
    return [(group.cluster.block_of_rank(rank), chosen) for rank, chosen in owners]


def mbarriers_of(
    group: Warpgroup, space: str, addresses: np.ndarray, threads: np.ndarray
) -> list[tuple[MBarrier, slice | np.ndarray]]:
    """The mbarriers that threads address, each with an index that selects its threads."""
    space, addresses = resolve(space, addresses)
    found = []
    for _, chosen in partition(addresses):
        address = addresses[chosen][:1]
        ((block, _),) = blocks_of(group, space, address)
        found.append((block.mbarrier(int(offsets_of(address)[0]), threads[chosen]), chosen))
    return found
