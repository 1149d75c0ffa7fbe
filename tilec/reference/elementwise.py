"""What each kind of `tile.map` computes. The runtime and the constant folder use this too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from tilec import dtypes
from tilec.dtypes import DType
from tilec.reference.functions import FUNCTIONS
from tilec.reference.random import rand, randn


def _through_f64(function: Callable[..., Any], result: DType) -> Callable[..., Any]:
    """NumPy's f32 functions differ between processors; rounding the f64 result does not."""
    return lambda *operands: function(*(x.astype(np.float64) for x in operands)).astype(result.numpy)


def _fma(a: Any, b: Any, c: Any, dtype: DType) -> Any:
    if dtype is not dtypes.f64:  # the product is exact in f64
        total = _sum_to_odd(a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64))
        return cast(total, dtypes.f64, dtype)
    a, b, c = np.broadcast_arrays(a, b, c)
    # Dekker's product: the halves multiply exactly, and so give what rounding `a * b` lost.
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    lost = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, dropped = _exact_sum(product, c)
    # Boldo and Melquiond: if the small parts' sum is rounded to odd, the last rounding is the true one.
    rest = _sum_to_odd(dropped, lost)
    multiplies = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    result = np.where(multiplies & (rest != 0), total + rest, total)
    # None of that is exact where a part overflows or underflows.
    is_exact = np.isfinite(result) & np.isfinite(rest) & (abs(product) > 2.0**-900)
    for at in map(tuple, np.argwhere(multiplies & ~is_exact)):
        result[at] = _exact_fma(float(a[at]), float(b[at]), float(c[at]))
    return result


def _exact_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded sum, and what it lacks."""
    total = a + b
    of_b = total - a
    return total, (a - (total - of_b)) + (b - of_b)


def _sum_to_odd(a: Any, b: Any) -> Any:
    """Of the two f64 beside an inexact sum, the odd one: it is no tie for a later rounding."""
    total, lost = _exact_sum(a, b)
    is_inexact_and_even = (abs(lost) > 0) & (np.asarray(total).view(np.int64) & 1 == 0)
    return np.where(is_inexact_and_even, np.nextafter(total, np.copysign(np.inf, lost)), total)


def _exact_fma(a: float, b: float, c: float) -> float:
    """`a` and `b` are finite."""
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _halves(x: Any) -> tuple[Any, Any]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def minimum(a: Any, b: Any) -> Any:
    """With -0 below 0, as on a GPU; NumPy takes either."""
    least = np.minimum(a, b)
    return (
        np.where((a == b) & np.signbit(a), a, np.where(a == b, b, least))
        if least.dtype.kind == "f"
        else least
    )


def maximum(a: Any, b: Any) -> Any:
    return -minimum(-a, -b) if np.result_type(a, b).kind == "f" else np.maximum(a, b)


def _dot_fp4(a: Any, b: Any) -> Any:
    values = np.arange(16, dtype=np.uint8).view(dtypes.f4e2m1.numpy).astype(np.float32)
    doubled = (2 * values).astype(np.int32)
    return sum(doubled[a >> shift & 15] * doubled[b >> shift & 15] for shift in range(0, 32, 4))


def _field(word: Any, amount: Any, mask: Any, pattern: Any) -> Any:
    return (word.astype(np.int64) >> amount & mask ^ pattern).astype(np.uint16)


# NumPy's integers already wrap, divide by zero to 0, and shift everything out.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"neg": np.negative, "abs": np.abs, "min": minimum, "max": maximum},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "select": np.where, "broadcast": lambda x: x},
    "ptx": lambda *operands: operands[-1],
    **{"floordiv": np.floor_divide, "mod": np.mod, "udiv": np.floor_divide, "urem": np.mod},
    "cdiv": lambda a, b: np.add(np.floor_divide(a, b), np.mod(a, b) != 0),
    **{"shl": np.left_shift, "shr": np.right_shift},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"floor": np.floor, "ceil": np.ceil, "round": np.rint, "sqrt": np.sqrt},
    "dot_fp4": _dot_fp4,
    "overflow_f16": lambda x: np.where(abs(x) < dtypes.F16_OVERFLOW, x, x * np.float32(np.inf)),
    **{"reciprocal": np.reciprocal, "floor_divide": np.floor_divide, "remainder": np.remainder},
    **{"rand": rand, "randn": randn},
}


def map_function(kind: str, source: DType, result: DType) -> Callable[..., Any]:
    """The function on NumPy values of the right types. Call it with NumPy's warnings off."""
    if kind == "cast":
        return lambda x: cast(x, source, result)
    if kind == "fma":
        return lambda a, b, c: _fma(a, b, c, result)
    if kind == "field":
        return lambda word, by, mask, pattern: _field(word, by, mask, pattern).view(result.numpy)
    if kind == "bitcast" and result is dtypes.f4e2m1:
        return lambda x: np.asarray(x & 15).view(result.numpy)
    if kind == "bitcast":
        return lambda x: np.asarray(x).view(result.numpy)
    name = kind.removeprefix("quick_")
    return _FUNCTIONS.get(name) or _through_f64(FUNCTIONS[name], result)


def evaluate_map(kind: str, operands: Sequence[Any], source: DType, result: DType) -> np.ndarray:
    """`source` is the last operand's type. A Python number is rounded to its operand's type first."""
    types = [dtypes.bool_, source, source] if kind == "select" else [source] * len(operands)
    with np.errstate(all="ignore"):
        arrays = [typed(operand, dtype) for operand, dtype in zip(operands, types)]
        return np.asarray(map_function(kind, source, result)(*arrays))


def typed(value: Any, dtype: DType) -> np.ndarray:
    """A number or an array, as an array of `dtype`."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype == dtype.numpy:
        return np.asarray(value)
    if dtype.is_float:
        with np.errstate(all="ignore"):
            return np.asarray(cast(np.asarray(value, np.float64), dtypes.f64, dtype))
    return np.asarray(value, dtype.numpy)


def cast(x: Any, source: DType, result: DType) -> Any:
    """The language's `.to`."""
    if source.is_float and source.bits < 32:
        x = x.astype(np.float32)
    if result is dtypes.bool_:
        return x != 0
    if result.is_integer and result.bits == 4 and not source.is_float:
        return np.asarray(x.astype(result.numpy) << 4 >> 4)
    if result.is_integer:
        return _truncate(x, result) if source.is_float else x.astype(result.numpy)
    if result is result.wide:
        return x.astype(result.numpy, copy=False)
    x = _to_f32_without_double_rounding(x)
    if result is dtypes.tf32:
        return _round_to_tf32(x)
    if result.bits <= 8:
        limits = ml_dtypes.finfo(result.numpy)
        x = np.clip(x, np.float32(limits.min), np.float32(limits.max))
    if result is dtypes.f4e2m1:  # it has no NaN, and a NaN's sign is not to be relied on
        x = np.where(np.isnan(x), np.float32(-0.0), x)
    return x.astype(result.numpy)


def _truncate(x: Any, result: DType) -> Any:
    least, greatest = result.limits
    x = x.astype(np.float64)
    too_big = x >= float(greatest + 1)  # a power of two, so exact
    inside = np.where(too_big | np.isnan(x), 0.0, np.maximum(x, float(least)))
    return np.where(too_big, result.numpy.type(greatest), inside.astype(result.numpy))


def _to_f32_without_double_rounding(x: Any) -> Any:
    """Rounds to odd: the last bit remembers that something was lost, for the narrower rounding after it."""
    if x.dtype == np.float32:
        return x
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:  # too long for f64 too: keep 53 bits, and a trace
        low = x & 0x7FF
        x = np.where(np.abs(x.astype(np.float64)) < 2.0**53, x, (x - low) | (np.minimum(low, 1) << 11))
    exact = np.asarray(x, np.float64)
    rounded = exact.astype(np.float32)
    inexact = np.isfinite(rounded) & (rounded != exact)
    toward_zero = np.subtract(rounded.view(np.uint32), inexact & (np.abs(rounded) > np.abs(exact)))
    return np.asarray(toward_zero | inexact).view(np.float32)


def _round_to_tf32(x: Any) -> Any:
    bits = np.asarray(x).view(np.uint32)
    rounded = np.add(bits, 0xFFF + ((bits >> 13) & 1)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(x), x, np.asarray(rounded).view(np.float32))
