"""Numbers on the host: checked as arguments, computed by a plan, and packed for a launch."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilec import dtypes
from tilec.abi import sizes
from tilec.dtypes import DType
from tilec.errors import ArgumentError, Place
from tilec.reference.elementwise import evaluate_map, typed

Number = bool | int | float

# What sizes and grids need, on Python's integers. The reference backend defines everything else.
_ON_INTEGERS: dict[str, Callable[..., int]] = {
    **sizes.FUNCTIONS,
    **{kind: getattr(operator, kind) for kind in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{kind: getattr(operator, kind) for kind in ("lt", "le", "gt", "ge", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "udiv": sizes.FUNCTIONS["floordiv"],
    "urem": sizes.FUNCTIONS["mod"],
    "select": lambda condition, a, b: a if condition else b,
    "cast": int,
}

_F32 = struct.Struct("<f")  # the usual type of a scalar, which NumPy would take ten times as long over


def plain_number(value: object) -> Number | None:
    """Python's number for Python's or NumPy's; None for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, Number) else None


def checked_scalar(name: str, value: object, dtype: DType, place: Place | None = None) -> Number:
    """The value that the kernel will see: a float is rounded to its type, but nothing wraps or overflows."""
    number = plain_number(value)
    if number is None or (isinstance(number, float) and not dtype.is_float):
        wanted = "a number" if dtype.is_float else "an integer" if dtype.is_integer else "True or False"
        given = type(value).__name__ if number is None else repr(number)
        is_array = number is None and hasattr(value, "shape")
        hint = f"a value that is in an array needs a tensor, `{dtype}[]`" if is_array else None
        raise ArgumentError(f"`{name}` is {dtype} and must be {wanted}, not {given}", place, hint)
    if dtype.is_float:
        if (rounded := _rounded(number, dtype)) is None:
            raise ArgumentError(f"`{name}` is {dtype}, which cannot hold {_shown(number)}", place)
        return rounded
    low, high = dtype.limits
    if not low <= number <= high:
        raise ArgumentError(f"`{name}` is {dtype}, from {low} to {high}, not {_shown(number)}", place)
    return int(number) if dtype.is_integer else bool(number)


def _shown(number: Number) -> str:
    is_endless = isinstance(number, int) and number.bit_length() > 128
    return f"an integer of {int(number).bit_length()} bits" if is_endless else repr(number)


def _rounded(number: Number, dtype: DType) -> float | None:
    try:
        exact = float(number)
        if dtype is dtypes.f32:
            return _F32.unpack(_F32.pack(exact))[0]
    except OverflowError:
        return None
    with np.errstate(all="ignore"):
        rounded = float(np.array(exact).astype(dtype.numpy))
    keeps_its_kind = math.isinf(exact) == math.isinf(rounded) and math.isnan(exact) == math.isnan(rounded)
    return float(typed(exact, dtype)) if keeps_its_kind else None


def evaluate(kind: str, operands: Sequence[Number], source: DType, result: DType) -> Number:
    """One `tile.map` on scalars."""
    if kind in _ON_INTEGERS and not source.is_float and not result.is_float:
        exact = _ON_INTEGERS[kind](*operands)
        if result is dtypes.bool_:
            return bool(exact)
        low, high = result.limits
        return (int(exact) - low) % (high - low + 1) + low
    value: Any = evaluate_map(kind, operands, source, result)
    return value[()] if result.is_float else value.item()  # Python's float would not keep a NaN's bits


def scalar_bytes(value: Number, dtype: DType) -> bytes:
    if dtype is dtypes.f32 and type(value) is float and abs(value) < 1e38:
        return _F32.pack(value)
    return np.array(value, dtype.numpy).tobytes().ljust(4, b"\0")
