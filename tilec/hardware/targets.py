"""Each target's features and limits, as data.

A feature is a flag of its own, set where tilec uses it: code asks for the feature that it needs, never for
a target's name or generation. The simulator has its own table, so that it can catch a wrong flag here.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Protocol

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import ArgumentError
from tilec.hardware import cards

Capability = tuple[int, int]

# A multiprocessor has four register files, and a warp takes its registers from one, 256 at a time.
REGISTER_FILES, REGISTERS_IN_A_FILE, REGISTER_UNIT = 4, 16384, 256
REGISTERS, MOST_THREADS = REGISTER_FILES * REGISTERS_IN_A_FILE, 1024  # of a multiprocessor; of a block
LEAST_ASYNC_BYTES = 4  # that `cp.async` moves
BUNDLES_IN_A_CLUSTER = 2  # multiprocessors come in pairs, so no cluster of two leaves one out
MOST_CLUSTER_BLOCKS = 8  # on every GPU that has clusters
SHARED_UNIT, RESERVED_SHARED_BYTES = 128, 1024  # the driver keeps so much for each block


def bundles_hold_whole_tiles(members: int, split_k: int) -> bool:
    """Whether a cluster of bundles has all the blocks that share each of its tiles."""
    return split_k > 1 and BUNDLES_IN_A_CLUSTER * members % split_k == 0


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
    card: cards.DataSheet  # the usual one
    other_cards: tuple[cards.DataSheet, ...] = ()
    resident_warps: int = 64  # the most on one multiprocessor
    resident_blocks: int = 32
    mma: MmaUnit = MmaUnit.MMA_SYNC
    f64_mma: tuple[int, int] | None = (8, 4)  # the rows and the depth of its quickest `mma.sync` of f64
    has_run: bool = True  # whether its instructions have been tried on hardware
    is_portable: bool = True  # whether every later GPU has its instructions
    has_async_copy: bool = True  # `cp.async` and mbarriers, and so channels
    has_ampere_arithmetic: bool = True  # on bf16; `max.NaN`; rounding two floats in one `cvt`
    has_ampere_mma: bool = True  # of bf16 and tf32, and of 16 rows by 32 bytes of K
    has_tma: bool = False
    has_clusters: bool = False
    has_dependent_launch: bool = False  # a launch may overlap the end of the one before
    has_elect: bool = False  # `elect.sync`
    has_try_wait: bool = False  # a wait for an mbarrier that can sleep
    has_vector_atomics: bool = False
    has_bf16_atomics: bool = False
    has_fp8: bool = False  # MMAs and conversions
    has_f32_sums_of_fp8: bool = False  # or else its fp8 MMAs accumulate in fewer bits
    has_block_scaling: bool = False  # in its MMAs
    has_tf32_rounding: bool = False  # to nearest even, in one `cvt`

    @property
    def multiprocessors(self) -> int:
        """Guides tile sizes only: a launch uses the real number."""
        return self.card.multiprocessors

    @property
    def has_async_mma(self) -> bool:
        """Whether its MMAs run on in the background, and read their operands from shared memory."""
        return self.mma is not MmaUnit.MMA_SYNC

    @property
    def has_wgmma(self) -> bool:
        return self.mma is MmaUnit.WGMMA

    @property
    def mma_types(self) -> tuple[DType, ...]:
        """Of the operands that `mma` multiplies. For f64, see `f64_mma`."""
        fp8 = (dtypes.f8e4m3, dtypes.f8e5m2) * self.has_fp8
        return dtypes.f16, dtypes.i8, dtypes.u8, *(dtypes.bf16, dtypes.tf32) * self.has_ampere_mma, *fp8

    @property
    def mma_rows(self) -> int:
        return {"mma.sync": 16, "wgmma": 64, "tcgen05": 128}[self.mma]

    @functools.cached_property
    def with_warp_mma(self) -> Target:
        """As a stage sees it whose products are of f64, which only `mma.sync` takes."""
        return replace(self, mma=MmaUnit.MMA_SYNC)

    def runs_on(self, capability: Capability) -> bool:
        return capability >= self.capability if self.is_portable else capability == self.capability

    def spills_badly(self, registers: int, spill_bytes: int) -> bool:
        """`mma.sync` tiles take all 255 registers, and there a few spilled words beat a smaller tile."""
        return spill_bytes > (64 if not self.has_async_mma and registers == 255 else 0)


_HOPPER_AND_BLACKWELL: dict[str, Any] = {
    "f64_mma": (16, 8),
    "is_portable": False,
    "has_tma": True,
    "has_clusters": True,
    "has_dependent_launch": True,
    "has_elect": True,
    "has_try_wait": True,
    "has_vector_atomics": True,
    "has_bf16_atomics": True,
    "has_fp8": True,
}
_HOPPER: dict[str, Any] = _HOPPER_AND_BLACKWELL | {"mma": MmaUnit.WGMMA, "has_tf32_rounding": True}
_BLACKWELL: dict[str, Any] = _HOPPER_AND_BLACKWELL | {
    "mma": MmaUnit.TCGEN05,
    "has_f32_sums_of_fp8": True,
    "has_block_scaling": True,
}
_TURING: dict[str, Any] = {
    "resident_warps": 32,
    "resident_blocks": 16,
    "f64_mma": None,
    "has_async_copy": False,
    "has_ampere_arithmetic": False,
    "has_ampere_mma": False,
}
_ADA: dict[str, Any] = {"resident_warps": 48, "resident_blocks": 24, "has_fp8": True}
TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", (7, 5), 64 * 1024, cards.T4, **_TURING),
        Target("sm_80", (8, 0), 163 * 1024, cards.A100),
        Target("sm_86", (8, 6), 99 * 1024, cards.RTX_3090, resident_warps=48, resident_blocks=16),
        Target("sm_89", (8, 9), 99 * 1024, cards.RTX_4090, **_ADA),
        Target("sm_90a", (9, 0), 227 * 1024, cards.H100, (cards.H200,), **_HOPPER),
        Target("sm_100a", (10, 0), 227 * 1024, cards.B200, has_run=False, **_BLACKWELL),
        Target("sm_120", (12, 0), 99 * 1024, cards.RTX_5090, **_ADA),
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


class Gpu(Protocol):
    """One that the driver has found."""

    name: str
    capability: Capability
    multiprocessors: int

    def attribute(self, name: str) -> int: ...


def data_sheet_of(gpu: Gpu) -> cards.DataSheet:
    """At the clocks that the driver reports. It reports no rates, so only its capability can tell those."""
    usual = next((x.card.rates for x in TARGETS.values() if x.capability == gpu.capability), None)
    clock, memory_clock = (gpu.attribute(name) / 1000 for name in ("CLOCK_RATE", "MEMORY_CLOCK_RATE"))
    bus_bits, rates = gpu.attribute("GLOBAL_MEMORY_BUS_WIDTH"), usual if usual and not usual.vary else None
    return cards.DataSheet(gpu.name, gpu.multiprocessors, clock, memory_clock, bus_bits, rates)
