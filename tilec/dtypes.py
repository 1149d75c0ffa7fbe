"""The element types of the language."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    """One element type. There is one instance of each, so they compare by identity."""

    name: str
    kind: Literal["float", "signed", "unsigned", "bool"]
    bits: int
    numpy: np.dtype[Any]

    def __repr__(self) -> str:
        return self.name

    @property
    def bytes(self) -> int:
        return (self.bits + 7) // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def wide(self) -> DType:
        """The type that arithmetic on this one is done in."""
        if self.bits >= 32 and self is not tf32:
            return self
        return f32 if self.is_float else i32

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type or `bool`."""
        if self.kind == "signed":
            return -(1 << (self.bits - 1)), (1 << (self.bits - 1)) - 1
        return 0, (1 << self.bits) - 1


f64 = DType("f64", "float", 64, np.dtype(np.float64))
f32 = DType("f32", "float", 32, np.dtype(np.float32))
tf32 = DType("tf32", "float", 32, np.dtype(np.float32))
f16 = DType("f16", "float", 16, np.dtype(np.float16))
bf16 = DType("bf16", "float", 16, np.dtype(ml_dtypes.bfloat16))
f8e4m3 = DType("f8e4m3", "float", 8, np.dtype(ml_dtypes.float8_e4m3fn))
f8e5m2 = DType("f8e5m2", "float", 8, np.dtype(ml_dtypes.float8_e5m2))
f8e8m0 = DType("f8e8m0", "float", 8, np.dtype(ml_dtypes.float8_e8m0fnu))
f4e2m1 = DType("f4e2m1", "float", 4, np.dtype(ml_dtypes.float4_e2m1fn))
i64 = DType("i64", "signed", 64, np.dtype(np.int64))
u64 = DType("u64", "unsigned", 64, np.dtype(np.uint64))
i32 = DType("i32", "signed", 32, np.dtype(np.int32))
u32 = DType("u32", "unsigned", 32, np.dtype(np.uint32))
i16 = DType("i16", "signed", 16, np.dtype(np.int16))
u16 = DType("u16", "unsigned", 16, np.dtype(np.uint16))
i8 = DType("i8", "signed", 8, np.dtype(np.int8))
u8 = DType("u8", "unsigned", 8, np.dtype(np.uint8))
# NumPy keeps each of these in a byte, as its value.
i4 = DType("i4", "signed", 4, np.dtype(np.int8))
u4 = DType("u4", "unsigned", 4, np.dtype(np.uint8))
bool_ = DType("bool", "bool", 1, np.dtype(np.bool_))

FLOATS = (f64, f32, tf32, f16, bf16, f8e4m3, f8e5m2, f8e8m0, f4e2m1)
INTEGERS = (i64, u64, i32, u32, i16, u16, i8, u8)
BY_NAME = {dtype.name: dtype for dtype in (*FLOATS, *INTEGERS, i4, u4, bool_)}
IN_TILES_ALONE = (f4e2m1, i4, u4)  # a tensor holds them packed

LEAST_F32 = float(np.finfo(np.float32).min)
F16_OVERFLOW = 65520  # the least magnitude that rounds to infinity
