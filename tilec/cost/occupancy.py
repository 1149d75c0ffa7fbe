"""Occupancy: how many blocks share a multiprocessor."""

from __future__ import annotations

import math

from tilec.dialects.layout import WARP
from tilec.hardware import targets


def blocks_allowed(target: targets.Target, threads: int, registers: int, shared_bytes: int) -> dict[str, int]:
    """By each resource. `registers` are a thread's."""
    warps, reserved = math.ceil(threads / WARP), targets.RESERVED_SHARED_BYTES
    of_a_warp = math.ceil(max(registers, 1) * WARP / targets.REGISTER_UNIT) * targets.REGISTER_UNIT
    shared = math.ceil((shared_bytes + reserved) / targets.SHARED_UNIT) * targets.SHARED_UNIT
    return {
        "registers": targets.REGISTERS_IN_A_FILE // of_a_warp * targets.REGISTER_FILES // warps,
        "shared memory": (target.shared_bytes + reserved) // shared,
        "threads": target.resident_warps // warps,
        "block slots": target.resident_blocks,
    }


def shared_bytes_each(target: targets.Target, blocks: int) -> int:
    """The most that each of so many blocks on a multiprocessor can have."""
    reserved, unit = targets.RESERVED_SHARED_BYTES, targets.SHARED_UNIT
    return (target.shared_bytes + reserved) // blocks // unit * unit - reserved
