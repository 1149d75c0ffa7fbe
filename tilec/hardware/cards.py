"""The most that a card can do: the figures of its data sheet, and the peak rates that follow from them."""

from __future__ import annotations

from dataclasses import dataclass

from tilec import dtypes
from tilec.dtypes import DType


@dataclass(frozen=True)
class Rates:
    """The operations of one multiprocessor in a cycle."""

    mma: int  # dense, of 16 bits
    fma: int  # of f32
    f64_mma: int
    mma_bits: tuple[int, ...] = (8, 16)  # the operand widths to which `mma` scales, tf32 aside
    vary: bool = False  # whether other cards of the same compute capability have other rates


@dataclass(frozen=True)
class DataSheet:
    name: str
    multiprocessors: int
    megahertz: float
    memory_megahertz: float
    bus_bits: int
    rates: Rates | None

    @property
    def most_bytes_per_second(self) -> float | None:
        """Memory moves data twice in a cycle. None where it is not known."""
        return 2 * self.memory_megahertz * 1e6 * self.bus_bits / 8 or None

    def most_operations_per_second(self, operands: DType) -> float | None:
        """In matrix products of this type. None where it is not known."""
        if self.rates is None:
            return None
        if operands is dtypes.tf32 or operands.bits in self.rates.mma_bits:
            per_cycle = self.rates.mma * 16 / operands.bits
        elif operands.is_float and operands.bits >= 32:
            per_cycle = self.rates.f64_mma if operands is dtypes.f64 else self.rates.fma
        else:
            return None
        return per_cycle * self.multiprocessors * self.megahertz * 1e6 or None


_GEFORCE = Rates(512, 256, 4, vary=True)
T4 = DataSheet("T4", 40, 1590, 5001, 256, Rates(1024, 128, 4, vary=True))
A100 = DataSheet("A100 SXM 80GB", 108, 1410, 1593, 5120, Rates(2048, 128, 128))
RTX_3090 = DataSheet("RTX 3090", 82, 1695, 9751, 384, _GEFORCE)
RTX_4090 = DataSheet("RTX 4090", 128, 2520, 10501, 384, _GEFORCE)
H100 = DataSheet("H100 SXM", 132, 1980, 2619, 5120, Rates(4096, 256, 256))
H200 = DataSheet("H200", 132, 1980, 3201, 6016, Rates(4096, 256, 256))
B200 = DataSheet("B200", 148, 1965, 3996, 7680, Rates(8192, 256, 128, mma_bits=(4, 8, 16)))
RTX_5090 = DataSheet("RTX 5090", 170, 2407, 14001, 512, _GEFORCE)
