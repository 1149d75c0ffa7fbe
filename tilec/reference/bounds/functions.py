"""The true functions, each with the error that the manual allows it on a GPU."""

from __future__ import annotations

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
    hull,
    interval,
    rounded,
    unit,
)
from tilec.reference.functions import FUNCTIONS
from tilec.reference.random import rand

_LOG2_NEAR_ONE = 2.0**-22  # its absolute error from 1/2 to 2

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
    "erf": (FUNCTIONS["erf"], 4, (-1, 1)),
}


# Of those that are exact where their result is representable.
INVERSES: dict[str, Callable[[Any], Any]] = {
    "sqrt": np.square,
    "rsqrt": lambda y: np.where(np.frexp(y)[0] == 0.5, 1 / y**2, np.nan),
    "exp2": lambda y: np.rint(np.log2(y)),
    "log2": lambda y: np.exp2(np.rint(y)),
}
_EXPONENTIALS = ("exp", "exp2", "sigmoid")


def monotonic(kind: str, x: Interval, dtype: DType, is_precise: bool, slack: Any = 0.0) -> Interval:
    """`is_precise` says that a representable result is exact. `slack` is a further error of the operand."""
    function, ulps, limits = MONOTONIC[kind]
    operand = x
    if kind in _EXPONENTIALS:  # the operand is multiplied by log2(e), or takes in a factor
        below, above = (1.25 * ULP * finite(np.abs(end)) + slack for end in (x.low, x.high))
        operand = Interval(x.low - below, x.high + above)
    found = operand.moved(function)
    found = rounded(hull(found.low, found.high), dtype, ulps * 2 * unit(dtype))
    if kind in _EXPONENTIALS:  # a subnormal result may be 0
        found = Interval(np.where(found.low < np.finfo(np.float32).tiny, 0, found.low), found.high)
    if kind == "log2":
        error = np.where((x.high >= 0.5) & (x.low <= 2), _LOG2_NEAR_ONE, 0)
        found = Interval(found.low - error, found.high + error)
    if is_precise:
        value = function(x.low)
        is_exact = x.is_point & fits(value, dtypes.f32) & (INVERSES[kind](value) == x.low)
        found = choose(is_exact, interval(value), found)
    if limits:
        found = found.moved(lambda end: np.clip(end, *limits))
    return found.or_anything(x.is_anything)


def sine(kind: str, x: Interval, dtype: DType) -> Interval:
    value, radius = (np.sin if kind == "sin" else np.cos)(x.middle), finite(x.high / 2 - x.low / 2)
    moves = radius * np.minimum(np.sqrt(1 - value**2) + radius, 1)
    found = Interval(np.maximum(value - moves, -1), np.minimum(value + moves, 1))
    return rounded(found, dtype, 4 * unit(dtype)).or_anything(~x.is_point & np.isinf(x.magnitude))


def quotient(a: Interval, b: Interval, dtype: DType, is_precise: bool) -> Interval:
    found = corners(np.divide, a, b)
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
    crosses = ~b.is_point & (b.low <= 0) & (b.high >= 0)
    return found.or_anything(crosses | a.is_anything)


def power(x: Interval, y: Interval, dtype: DType) -> Interval:
    found = corners(np.power, x, y)
    is_exact = x.is_point & y.is_point & fits(found.low, dtypes.f32) & (dtype is dtypes.f32)
    found = rounded(found, dtype, 2 * unit(dtype), is_exact, x.low)
    meets_zero = ~x.is_point & (x.low <= 0) & (x.high >= 0) & ((x.low < 0) | (y.low <= 0))
    may_be_whole = (x.low < 0) & ~y.is_point & (np.floor(y.high) >= y.low)
    return found.or_anything(either([meets_zero, may_be_whole, x.is_anything, y.is_anything]))


def floored(kind: str, a: Interval, b: Interval) -> Interval:
    """`//` and `%` on floats, which are worked out in f64."""
    whole = corners(np.floor_divide, a, b)
    found = whole if kind == "floor_divide" else corners(np.mod, a, b)
    are_points = a.is_point & b.is_point
    is_huge = (whole.magnitude >= 2.0**52) & np.isfinite(a.magnitude) & (b.magnitude > 0)
    if kind == "floor_divide":
        found = rounded(found, dtypes.f64, unit(dtypes.f64), ~is_huge & whole.is_point)
    jumps = (kind == "remainder") & (~whole.is_point | is_huge)
    return found.or_anything(jumps | (~are_points & ((b.low <= 0) & (b.high >= 0) | np.isinf(a.magnitude))))


def uniform(seed: Interval, i: Interval) -> Interval:
    drawn = interval(rand(seed.low, i.low))
    is_known = seed.is_point & i.is_point
    return drawn if np.all(is_known) else choose(is_known, drawn, Interval(np.zeros(()), np.ones(())))


def normal(seed: Interval, i: Interval) -> Interval:
    first, second = (rand(seed.low, j).astype(np.float64) for j in (i.low & -2, i.low | 1))
    radius, angle = np.sqrt(-2 * np.log1p(-first)), 2 * np.pi * second
    value = radius * np.where(i.low & 1, np.sin(angle), np.cos(angle))
    error = ULP * (radius * angle + 9 * np.abs(value))
    return Interval(value - error, value + error).or_anything(~seed.is_point | ~i.is_point)
