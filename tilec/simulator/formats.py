"""PTX's data types as NumPy sees them, and rounding to its floating-point formats."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

PRED = np.dtype(np.bool_)
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
S32, S64 = np.dtype(np.int32), np.dtype(np.int64)
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
UNSIGNED = {1: PRED, 8: U8, 16: U16, 32: U32, 64: U64}

INTEGERS = {
    f"{kind}{bits}": np.dtype(f"{'i' if kind == 's' else 'u'}{bits // 8}")
    for kind in "bus"
    for bits in (8, 16, 32, 64)
}
# How a register holds each type. Narrow floats travel as their bits.
STORAGE = INTEGERS | {
    "pred": PRED,
    "f32": F32,
    "f64": F64,
    "tf32": U32,
    "f16": U16,
    "bf16": U16,
    "f16x2": U32,
    "bf16x2": U32,
    "e4m3x2": U16,
    "e5m2x2": U16,
}

# Repeated, these two bytes are a NaN in every format from fp8 to f64, and far from any valid address.
POISON = 0x7FFF

TO_INTEGER: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda values: np.trunc(values + np.copysign(0.5, values)),
}


@dataclass(frozen=True)
class FloatFormat:
    dtype: np.dtype
    fraction_bits: int
    least_exponent: int
    largest: float

    @property
    def bits(self) -> np.dtype:
        return UNSIGNED[8 * self.dtype.itemsize]

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """The values of these bits, as f32 (f64 stays f64)."""
        values = stored.view(self.dtype)
        return values if self.dtype.itemsize >= 4 else values.astype(F32)

    def encode(self, values: np.ndarray, rounding: str = "rn", finite: bool = False) -> np.ndarray:
        """The bits of f32 or f64 `values`, rounded once; `finite` saturates instead of overflowing."""
        if self.dtype == F64:
            return values.astype(F64).view(U64)
        if finite:
            values = np.clip(values, -self.largest, self.largest)
        # NumPy rounds to nearest, but takes f64 to the narrow formats by way of f32.
        native = rounding == "rn" and values.dtype == F32 and self is not FLOATS["tf32"]
        rounded = values if native else self._round(values.astype(F64), rounding)
        bits = rounded.astype(self.dtype).view(self.bits)
        canonical_nan = self.bits.type(np.iinfo(self.bits).max >> 1)
        return np.where(values != values, canonical_nan, bits)

    def flush(self, values: np.ndarray) -> np.ndarray:
        """Subnormals to zeros of the same sign."""
        return values * (np.abs(values) >= 2.0**self.least_exponent)

    def _round(self, values: np.ndarray, rounding: str) -> np.ndarray:
        exponent = np.maximum(np.frexp(values)[1] - 1, self.least_exponent)
        spacing = np.ldexp(1.0, exponent - self.fraction_bits)
        rounded = TO_INTEGER[rounding](values / spacing) * spacing
        # Rounding towards zero never overflows to infinity.
        highest = self.largest if rounding in ("rz", "rm") else np.inf
        lowest = -self.largest if rounding in ("rz", "rp") else -np.inf
        rounded = np.where(rounded > self.largest, highest, rounded)
        rounded = np.where(rounded < -self.largest, lowest, rounded)
        return np.where(np.isinf(values), values, rounded)


def _native(scalar: type) -> FloatFormat:
    limits = ml_dtypes.finfo(scalar)
    return FloatFormat(np.dtype(scalar), int(limits.nmant), int(limits.minexp), float(limits.max))


FLOATS = {
    "f64": _native(np.float64),
    "f32": _native(np.float32),
    "tf32": FloatFormat(F32, 10, -126, (2 - 2.0**-10) * 2.0**127),
    "f16": _native(np.float16),
    "bf16": _native(ml_dtypes.bfloat16),
    "e4m3": _native(ml_dtypes.float8_e4m3fn),
    "e5m2": _native(ml_dtypes.float8_e5m2),
}


_E2M1_VALUES = np.arange(16, dtype=U8).view(ml_dtypes.float4_e2m1fn).astype(F32)
_E2M1_PAIRS = _E2M1_VALUES[np.arange(256)[:, None] >> np.array([0, 4]) & 15]


def decode_e2m1_pairs(packed: np.ndarray) -> np.ndarray:
    """Two f32 for each byte of the last axis, the low half first."""
    return _E2M1_PAIRS.take(packed, axis=0).reshape(*packed.shape[:-1], -1)


def encode_e2m1(values: np.ndarray) -> np.ndarray:
    """Four bits for each f32, to nearest and saturating. The format has no NaN, which becomes 6."""
    return np.where(values != values, 6, np.clip(values, -6, 6)).astype(ml_dtypes.float4_e2m1fn).view(U8)


def decode_ue8m0(stored: np.ndarray) -> np.ndarray:
    return stored.view(ml_dtypes.float8_e8m0fnu).astype(F32)


def encode_ue8m0(values: np.ndarray, rounding: str, finite: bool) -> np.ndarray:
    """The biased exponent of each f32's magnitude, rounded by `rz` or `rp`. 0 is 2^-127, and 255 NaN."""
    magnitudes = np.abs(values)
    exponents = magnitudes.view(U32) >> 23
    if rounding == "rp":
        exponents = exponents + (magnitudes > decode_ue8m0(exponents.astype(U8)))
    return np.where(values != values, 255, np.minimum(exponents, 254 if finite else 255)).astype(U8)


def bits_of(dtype: np.dtype) -> int:
    return 1 if dtype == PRED else 8 * dtype.itemsize


def split(packed: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Each lane's value as a row of narrower ones, the lowest bits first."""
    return np.ascontiguousarray(packed).view(dtype).reshape(len(packed), -1)


def join(parts: np.ndarray) -> np.ndarray:
    """The inverse of `split`."""
    dtype = UNSIGNED[8 * parts.itemsize * parts.shape[1]]
    return np.ascontiguousarray(parts).view(dtype).reshape(-1)


def saturate(values: np.ndarray) -> np.ndarray:
    """`.sat`: into [0, 1], with NaN going to 0."""
    return np.where(values > 0, np.minimum(values, 1), 0).astype(values.dtype)
