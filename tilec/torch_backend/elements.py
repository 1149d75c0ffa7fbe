"""PyTorch's element types, numbers and conversions, as the tile language spells them."""

from __future__ import annotations

import math

import numpy as np
import torch

from tilec.torch_backend.operations import Unsupported

TYPE_NAMES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "bool",
}


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that the language computes in."""
    return dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32


def converted(text: str, source: torch.dtype, target: torch.dtype) -> str:
    """As PyTorch converts: to narrow floats by way of f32, and floats to narrow integers by way of i64."""
    if source == target:
        return text
    if target.is_floating_point and target.itemsize < 4:
        text = converted(text, source, torch.float32)
    elif source.is_floating_point and target.itemsize < 4 and target != torch.bool:
        text = converted(text, source, torch.int64)
    return f"{text}.to({TYPE_NAMES[target]})"


def literal(number: object, dtype: torch.dtype) -> str:
    """The number as that type holds it."""
    if not isinstance(number, int | float):
        raise Unsupported(f"it has an operand of type {type(number).__name__}")
    if dtype == torch.bool:
        return str(bool(number))
    if dtype.is_floating_point:
        text = repr(float(number)) if dtype == torch.float64 else _narrow_float(number, dtype)
    elif math.isfinite(number) and torch.iinfo(dtype).min <= int(number) <= torch.iinfo(dtype).max:
        text = str(int(number))
    else:
        raise Unsupported(f"{number} does not fit {dtype}")
    return f"({text})" if text.startswith("-") else text


def _narrow_float(number: float, dtype: torch.dtype) -> str:
    if math.isfinite(number) and abs(number) > torch.finfo(dtype).max:
        raise Unsupported(f"{number} does not fit {dtype}")
    text = str(np.float32(number))
    # The shortest digits for the largest f32 lie just beyond it.
    return repr(float(number)) if abs(float(text)) > torch.finfo(dtype).max else text
