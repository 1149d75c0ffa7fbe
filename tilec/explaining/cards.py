"""All that an explanation knows of particular GPUs. A new target needs a row in `_USUAL_CARDS`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import cast

from tilec import dtypes
from tilec.abi import plan
from tilec.dialects.layout import WARP
from tilec.dtypes import DType
from tilec.explaining.facts import Card, Occupancy
from tilec.hardware.targets import Target
from tilec.runtime import driver
from tilec.runtime.frameworks.strided import round_up
from tilec.tuning import limits

# A multiprocessor has four register files, and a warp takes its registers from one, 256 at a time.
_REGISTER_FILES, _REGISTERS_IN_A_FILE, _REGISTER_UNIT = 4, 16384, 256
_WARPS_AND_BLOCKS, _ON_CONSUMER_CARDS = (64, 32), {"sm_86": (48, 16), "sm_89": (48, 24), "sm_120": (48, 24)}
_SHARED_UNIT, _RESERVED_SHARED_BYTES = 128, 1024  # the driver keeps so much for each block


@dataclass(frozen=True)
class _DataSheet:
    """Answers what `tuning.limits` asks of a device."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    clock_megahertz: int
    memory_megahertz: int
    bus_bits: int
    rates: tuple[int, int] | None = None  # as in `tuning.limits`, where cards of its capability differ

    def attribute(self, name: str) -> int:
        return {
            "CLOCK_RATE": self.clock_megahertz * 1000,
            "MEMORY_CLOCK_RATE": self.memory_megahertz * 1000,
            "GLOBAL_MEMORY_BUS_WIDTH": self.bus_bits,
        }[name]


_USUAL_CARDS = {
    "sm_80": _DataSheet("A100 SXM 80GB", (8, 0), 108, 1410, 1593, 5120),
    "sm_86": _DataSheet("RTX 3090", (8, 6), 82, 1695, 9751, 384, (512, 256)),
    "sm_89": _DataSheet("RTX 4090", (8, 9), 128, 2520, 10501, 384, (512, 256)),
    "sm_90a": _DataSheet("H100 SXM", (9, 0), 132, 1980, 2619, 5120),
    "sm_100a": _DataSheet("B200", (10, 0), 148, 1965, 3996, 7680),
    "sm_120": _DataSheet("RTX 5090", (12, 0), 170, 2407, 14001, 512, (512, 256)),
}


def device_for(target: str, gpu: int | None) -> driver.Device:
    """This machine's GPU, if the target is its own and its limits are known; else the target's usual card."""
    if not driver.why_no_gpu():
        device = driver.device(gpu)
        is_known = limits.most_bytes_per_second(device) and limits.most_operations_per_second(
            device, dtypes.f32
        )
        if device.target == target and is_known:
            return device
    return cast(driver.Device, _USUAL_CARDS[target])


def card_of(device: driver.Device) -> Card:
    return Card(device.name, device.multiprocessors, limits.most_bytes_per_second(device) or math.inf)


def most_operations_per_second(device: driver.Device, operands: DType) -> float:
    """Wide integers have no published figure, and are at best as fast as f32."""
    stated = device.rates if isinstance(device, _DataSheet) else None
    rates = (limits.most_operations_per_second(device, dtype, stated) for dtype in (operands, dtypes.f32))
    return next(filter(None, rates))


def occupancy_of(launch: plan.Launch, target: Target, launched: int | None) -> Occupancy:
    """`launched` is how many persistent blocks the plan starts for each multiprocessor."""
    warps = math.ceil(launch.threads / WARP)
    registers = round_up(max(launch.registers, 1) * WARP, _REGISTER_UNIT)
    shared = round_up(launch.shared_bytes + _RESERVED_SHARED_BYTES, _SHARED_UNIT)
    most_warps, most_blocks = _ON_CONSUMER_CARDS.get(target.name, _WARPS_AND_BLOCKS)
    allowed = {
        "registers": _REGISTERS_IN_A_FILE // registers * _REGISTER_FILES // warps,
        "shared memory": (target.shared_bytes + _RESERVED_SHARED_BYTES) // shared,
        "threads": most_warps // warps,
        "block slots": most_blocks,
        **({} if launched is None else {"the persistent grid": launched}),
    }
    return Occupancy(min(allowed.values()), allowed)
