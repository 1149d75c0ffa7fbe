"""PyTorch's element types, numbers and conversions, as the tile language has them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from tilec import dtypes
from tilec.ir import KernelBuilder, Value
from tilec.torch_backend.operations import Formula, Unsupported

TYPES = {
    torch.float64: dtypes.f64,
    torch.float32: dtypes.f32,
    torch.float16: dtypes.f16,
    torch.bfloat16: dtypes.bf16,
    torch.float8_e4m3fn: dtypes.f8e4m3,
    torch.float8_e5m2: dtypes.f8e5m2,
    torch.int64: dtypes.i64,
    torch.int32: dtypes.i32,
    torch.int16: dtypes.i16,
    torch.int8: dtypes.i8,
    torch.uint8: dtypes.u8,
    torch.bool: dtypes.bool_,
}


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that the language computes in."""
    return dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32


def identity(_: KernelBuilder, x: Any) -> Any:
    return x


def typed(k: KernelBuilder, x: Value | bool | int | float, dtype: torch.dtype) -> Value:
    return x.to(TYPES[dtype]) if isinstance(x, Value) else k.full([], x, TYPES[dtype])


def converted(x: Value, source: torch.dtype, target: torch.dtype) -> Value:
    """As PyTorch converts: to narrow floats by way of f32, and floats to narrow integers by way of i64."""
    if source == target:
        return x
    if target.is_floating_point and target.itemsize < 4:
        x = converted(x, source, torch.float32)
        if target.itemsize == 1 and (limit := _overflows_above(target)):
            # The language clamps, and the code after the largest number is that of an overflow.
            code = x.to(TYPES[target]).bitcast(dtypes.u8) + (abs(x) > limit)
            return code.to(dtypes.u8).bitcast(TYPES[target])
    elif source.is_floating_point and target.itemsize < 4 and target != torch.bool:
        x = converted(x, source, torch.int64)
    return x.to(TYPES[target])


@functools.cache
def _overflows_above(dtype: torch.dtype) -> float | None:
    """Some releases of PyTorch clamp `float8_e4m3fn`."""
    limit = {torch.float8_e4m3fn: 464.0, torch.float8_e5m2: 61439.996}[dtype]
    with _disable_current_modes():
        return None if torch.tensor(2 * limit, device="cpu").to(dtype).float().isfinite() else limit


def conversion(source: torch.dtype, target: torch.dtype) -> Formula:
    return identity if source == target else lambda _, x: converted(x, source, target)


def literal(number: object, dtype: torch.dtype) -> bool | int | float:
    """The number as that type holds it."""
    if not isinstance(number, int | float):
        raise Unsupported(f"it has an operand of type {type(number).__name__}")
    if dtype == torch.bool:
        return bool(number)
    if dtype.is_floating_point:
        if math.isfinite(number) and abs(number) > torch.finfo(dtype).max:
            raise Unsupported(f"{number} does not fit {dtype}")
        return float(number if dtype == torch.float64 else np.float32(number))
    if math.isfinite(number) and torch.iinfo(dtype).min <= int(number) <= torch.iinfo(dtype).max:
        return int(number)
    raise Unsupported(f"{number} does not fit {dtype}")
