"""The most that a card can do: the figures of its data sheet, at the clocks that the driver reports."""

from __future__ import annotations

from tilec import dtypes
from tilec.dtypes import DType
from tilec.runtime.driver import Device

# Operations of a multiprocessor in a cycle, by compute capability: dense 16-bit products, and f32 ones.
# Cards of the other capabilities differ among themselves.
_OPERATIONS_PER_CYCLE = {(8, 0): (2048, 128), (9, 0): (4096, 256), (10, 0): (8192, 256)}


def most_bytes_per_second(device: Device) -> float | None:
    """Memory moves data twice in a cycle."""
    return (
        2 * device.attribute("MEMORY_CLOCK_RATE") * 1e3 * device.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        or None
    )


def most_operations_per_second(
    device: Device, operands: DType, rates: tuple[int, int] | None = None
) -> float | None:
    """In products of this type. None where it is not known."""
    if (rates := rates or _OPERATIONS_PER_CYCLE.get(device.capability)) is None:
        return None
    tensor_cores, plain = rates
    if (
        operands is dtypes.tf32
        or operands.bits in (8, 16)
        or (operands.bits == 4 and device.capability == (10, 0))
    ):
        per_cycle = tensor_cores * 16 / operands.bits
    elif operands.is_float and operands.bits >= 32:
        per_cycle = plain * 4 / operands.bytes
    else:
        return None
    return per_cycle * device.multiprocessors * device.attribute("CLOCK_RATE") * 1e3 or None
