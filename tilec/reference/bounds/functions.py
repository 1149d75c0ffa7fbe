"""The true functions, each with the error that the manual allows it on a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilec import dtypes
from tilec.dtypes import DType
from tilec.reference.bounds.intervals import (
    ULP,
    Interval,
    choose,
    corners,
    either,
    finite,
    fits,
    flushed,
    hull,
    rounded,
    unit,
)

_LOG2_NEAR_ONE = 2.0**-22  # its absolute error from 1/2 to 2


def _erf(x: Any) -> Any:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)


# The monotonic ones: the function, its error in ulp, and the range that it never leaves.
MONOTONIC: dict[str, tuple[Callable[[Any], Any], float, tuple[float, float] | None]] = {
    "sqrt": (np.sqrt, 2.5, None),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2.5, None),
    "exp": (np.exp, 2.5, None),
    "exp2": (np.exp2, 2.5, None),
    "log2": (np.log2, 2.5, None),
    "log": (np.log, 6, None),
    "log1p": (np.log1p, 6, None),
    "tanh": (np.tanh, 6, (-1, 1)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 6, (0, 1)),
    "erf": (_erf, 4, (-1, 1)),
}


def monotonic(kind: str, x: Interval, dtype: DType, is_precise: bool, slack: Any = 0.0) -> Interval:
    """`is_precise` says that a representable result is exact. `slack` is a further error of the operand."""
    function, ulps, limits = MONOTONIC[kind]
    operand = flushed(x, dtype)
    if kind in ("exp", "exp2", "sigmoid"):  # the operand is multiplied by log2(e), or takes in a factor
        share = 1.25 * ULP
        operand = Interval(
            operand.low - share * finite(np.abs(x.low)) - slack,
            operand.high + share * finite(np.abs(x.high)) + slack,
        )
    found = operand.moved(function)
    found = hull(found.low, found.high)
    exact = np.False_
    if is_precise and kind in ("sqrt", "log2"):
        back = found.low**2 if kind == "sqrt" else np.exp2(np.rint(found.low))
        exact = operand.is_point & fits(found.low, dtypes.f32) & (back == x.low)
    found = rounded(found, dtype, ulps * 2 * unit(dtype), exact)
    if kind == "log2":
        error = np.where((x.high >= 0.5) & (x.low <= 2) & ~exact, _LOG2_NEAR_ONE, 0)
        found = Interval(found.low - error, found.high + error)
    if limits:
        found = found.moved(lambda end: np.clip(end, *limits))
    return found.or_anything(x.is_anything)


def sine(kind: str, x: Interval) -> Interval:
    x = flushed(x, dtypes.f32)
    value, radius = (np.sin if kind == "sin" else np.cos)(x.middle), finite(x.high / 2 - x.low / 2)
    moves = radius * np.minimum(np.sqrt(1 - value**2) + radius, 1)
    found = Interval(np.maximum(value - moves, -1), np.minimum(value + moves, 1))
    return rounded(found, dtypes.f32, 2 * ULP).or_anything(~x.is_point & np.isinf(x.magnitude))


def quotient(a: Interval, b: Interval, dtype: DType, is_precise: bool) -> Interval:
    top, bottom = flushed(a, dtype), flushed(b, dtype)
    found = corners(np.divide, top, bottom)
    exact = np.False_
    if is_precise:
        exact = (
            found.is_point
            & fits(found.low, dtypes.f32)
            & fits(b.low, dtypes.f32)
            & (found.low * b.low == a.low)
        )
        exact &= np.abs(found.low) >= np.finfo(np.float32).tiny
    found = rounded(found, dtype, 4 * unit(dtype), exact, a.low)
    if (is_huge := b.magnitude * np.finfo(dtype.numpy).tiny > 1).any():  # its reciprocal is subnormal
        found = choose(is_huge, Interval(np.minimum(found.low, 0), np.maximum(found.high, 0)), found)
    crosses = ~bottom.is_point & (bottom.low <= 0) & (bottom.high >= 0)
    return found.or_anything(crosses | a.is_anything)


def power(x: Interval, y: Interval, is_precise: bool) -> Interval:
    base, exponent = flushed(x, dtypes.f32), flushed(y, dtypes.f32)
    found = corners(np.power, base, exponent)
    # Those of `ref`, and those of exp2(y * log2(x)), where log2 errs by 2.5 ulp or by an absolute amount.
    logarithm = np.minimum(
        np.maximum(*(finite(np.abs(np.log2(np.abs(end)))) for end in (found.low, found.high))), 300
    )
    near_one = np.where(
        (x.magnitude >= 0.5) & (np.minimum(np.abs(x.low), np.abs(x.high)) <= 2), _LOG2_NEAR_ONE, 0
    )
    relative = np.expm1(ULP * (3.5 + 4 * logarithm) + near_one * finite(y.magnitude))
    exact = is_precise & base.is_point & exponent.is_point & fits(found.low, dtypes.f32) & (logarithm < 126)
    found = rounded(found, dtypes.f32, np.minimum(relative, 1), exact)
    crosses = ~base.is_point & (base.low <= 0) & ((base.high >= 0) & ((base.low < 0) | (exponent.low <= 0)))
    may_be_whole = (base.low < 0) & ~exponent.is_point & (np.floor(exponent.high) >= exponent.low)
    wild = (relative >= 1) & ~exact
    return found.or_anything(either([crosses, may_be_whole, wild, x.is_anything, y.is_anything]))


def floored(kind: str, a: Interval, b: Interval) -> Interval:
    """`//` and `%` on floats, which are worked out in f64."""
    whole = corners(np.floor_divide, a, b)
    found = whole if kind == "floordiv" else corners(np.mod, a, b)
    are_points = a.is_point & b.is_point
    is_huge = (whole.magnitude >= 2.0**52) & np.isfinite(a.magnitude) & (b.magnitude > 0)
    if kind == "floordiv":
        found = rounded(found, dtypes.f64, unit(dtypes.f64), ~is_huge & whole.is_point)
    jumps = (kind == "mod") & (~whole.is_point | is_huge)
    return found.or_anything(jumps | (~are_points & ((b.low <= 0) & (b.high >= 0) | np.isinf(a.magnitude))))


def box_muller(first: Interval, second: Interval, is_odd: Interval) -> Interval:
    """`randn`, from the two uniform numbers that it draws."""
    radius, angle = np.sqrt(-2 * np.log1p(-first.low)), 2 * np.pi * second.low
    value = radius * np.where(is_odd.low, np.sin(angle), np.cos(angle))
    error = ULP * (radius * angle + 9 * np.abs(value))
    return Interval(value - error, value + error).or_anything(
        either(~x.is_point for x in (first, second, is_odd))
    )
