"""Each GPU generation's abilities and limits, as data."""

from __future__ import annotations

from dataclasses import dataclass

from tilec.errors import ArgumentError


@dataclass(frozen=True)
class Target:
    name: str
    shared_bytes: int  # the most that one block may use
    multiprocessors: int  # of the usual card; guides tile sizes only, a launch uses the real number
    has_wgmma: bool
    has_tma: bool
    has_fp8: bool
    has_clusters: bool  # and launches that overlap the one before
    # `mma.sync` tiles sit at the limit of 255 registers, where a few spilled words beat a smaller tile.
    tolerated_spill_bytes: int = 0

    def spills_badly(self, registers: int, spill_bytes: int) -> bool:
        return spill_bytes > (self.tolerated_spill_bytes if registers == 255 else 0)


TARGETS = {
    "sm_80": Target(
        "sm_80",
        163 * 1024,
        108,
        has_wgmma=False,
        has_tma=False,
        has_fp8=False,
        has_clusters=False,
        tolerated_spill_bytes=64,
    ),
    "sm_90a": Target(
        "sm_90a", 227 * 1024, 132, has_wgmma=True, has_tma=True, has_fp8=True, has_clusters=True
    ),
}
DEFAULT_TARGET = "sm_90a"


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise ArgumentError(f"there is no target {name!r}", hint=f"the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
