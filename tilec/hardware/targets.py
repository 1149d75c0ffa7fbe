"""Each GPU generation's abilities and limits, as data."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from tilec.errors import ArgumentError

Capability = tuple[int, int]


class MmaUnit(StrEnum):
    """What multiplies matrices."""

    FMA = "fma"  # no tensor cores
    MMA_SYNC = "mma.sync"
    WGMMA = "wgmma"
    TCGEN05 = "tcgen05"


@dataclass(frozen=True)
class Target:
    name: str
    capability: Capability
    shared_bytes: int  # the most that one block may use
    multiprocessors: int  # of the usual card; guides tile sizes only, a launch uses the real number
    mma: MmaUnit = MmaUnit.MMA_SYNC
    has_run: bool = True  # whether its instructions have been tried on hardware

    @property
    def is_portable(self) -> bool:
        """Whether it keeps to Ampere's instructions, which every later GPU has."""
        return self.mma is MmaUnit.MMA_SYNC

    @property
    def has_tma(self) -> bool:
        return not self.is_portable

    has_fp8 = has_vector_atomics = has_tma
    has_clusters = has_tma  # and with them, launches that overlap the one before

    @property
    def has_wgmma(self) -> bool:
        return self.mma is MmaUnit.WGMMA

    @property
    def mma_rows(self) -> int:
        return {"mma.sync": 16, "wgmma": 64, "tcgen05": 128}[self.mma]

    def runs_on(self, capability: Capability) -> bool:
        return capability >= self.capability if self.is_portable else capability == self.capability

    def spills_badly(self, registers: int, spill_bytes: int) -> bool:
        """`mma.sync` tiles take all 255 registers, and there a few spilled words beat a smaller tile."""
        return spill_bytes > (64 if self.is_portable and registers == 255 else 0)


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", (8, 0), 163 * 1024, 108),
        Target("sm_86", (8, 6), 99 * 1024, 82),
        Target("sm_89", (8, 9), 99 * 1024, 128),
        Target("sm_90a", (9, 0), 227 * 1024, 132, MmaUnit.WGMMA),
        Target("sm_100a", (10, 0), 227 * 1024, 148, MmaUnit.TCGEN05, has_run=False),
        Target("sm_120", (12, 0), 99 * 1024, 170),
    )
}
DEFAULT_TARGET = "sm_90a"


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise ArgumentError(f"there is no target {name!r}", hint=f"the targets are {', '.join(TARGETS)}")
    return TARGETS[name]


def default_for(capability: Capability, shared_bytes: int = TARGETS["sm_80"].shared_bytes) -> Target:
    """The latest of the card's own generation whose code has run, and else a portable one that fits it."""
    own = [x for x in TARGETS.values() if x.capability[0] == capability[0] and x.runs_on(capability)]
    portable = TARGETS["sm_80" if shared_bytes >= TARGETS["sm_80"].shared_bytes else "sm_86"]
    return next((target for target in reversed(own) if target.has_run), portable)
