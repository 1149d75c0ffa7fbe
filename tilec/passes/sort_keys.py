"""Elements as unsigned integers in the order of a sort, for the passes that lower sorts."""

from __future__ import annotations

import numpy as np
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of
from tilec.dtypes import DType

UNSIGNED = {1: dtypes.u8, 4: dtypes.u8, 8: dtypes.u8, 16: dtypes.u16, 32: dtypes.u32, 64: dtypes.u64}


def key_of(builder: Builder, x: SSAValue, descending: bool) -> SSAValue:
    """A u32 or a u64 with as many bits as `x`. Both zeros have one key, and so have all NaNs."""
    dtype, bits = dtype_of(x), _bits_of(builder, x)
    sign, ones = 1 << (dtype.bits - 1), (1 << dtype.bits) - 1
    if dtype.is_float and dtype is not dtypes.f8e8m0:
        size = builder.map("and", bits, sign - 1)
        above, below = builder.map("add", sign, size), builder.map("sub", sign, size)
        key = builder.map("select", builder.map("lt", bits, sign), above, below)
        key = builder.map("select", builder.map("gt", size, _largest_number(dtype)), ones, key)
    else:
        key = builder.map("xor", bits, sign) if dtype.kind == "signed" else bits
    return builder.map("xor", key, ones) if descending else key


def loses_bits(builder: Builder, x: SSAValue) -> SSAValue:
    """Of floats: whether each is a NaN or -0, which `element_of` cannot give back."""
    bits, sign = _bits_of(builder, x), 1 << (dtype_of(x).bits - 1)
    is_nan = builder.map("gt", builder.map("and", bits, sign - 1), _largest_number(dtype_of(x)))
    return builder.map("or", is_nan, builder.map("eq", bits, sign))


def element_of(builder: Builder, key: SSAValue, dtype: DType, descending: bool) -> SSAValue:
    """The inverse of `key_of`, for types of 32 or 64 bits."""
    sign, ones = 1 << (dtype.bits - 1), (1 << dtype.bits) - 1
    key = builder.map("xor", key, ones) if descending else key
    bits = key if dtype.kind == "unsigned" else builder.map("xor", key, sign)
    if dtype.is_float:
        bits = builder.map("select", builder.map("lt", key, sign), builder.map("sub", 0, key), bits)
    return bits if dtype_of(bits) is dtype else builder.map("bitcast", bits, dtype=dtype)


def _bits_of(builder: Builder, x: SSAValue) -> SSAValue:
    dtype = dtype_of(x)
    if dtype.kind not in ("bool", "unsigned"):
        x = builder.map("bitcast", x, dtype=UNSIGNED[dtype.bits])
    return builder.cast(x, dtypes.u64 if dtype.bits == 64 else dtypes.u32)


def _largest_number(dtype: DType) -> int:
    """Its bits; any larger magnitude is a NaN."""
    without_infinity = {dtypes.f8e4m3: 0x7E, dtypes.f4e2m1: 7}
    return without_infinity.get(dtype) or int.from_bytes(np.array(np.inf, dtype.numpy).tobytes(), "little")
