"""Intervals of numbers, and how a rounding widens them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilec import dtypes
from tilec.dtypes import DType

ULP = 2.0**-23  # of f32, relative to the value, at most


@dataclass(frozen=True)
class Terms:
    """What went into a sum whose terms the compiler may still mix with later ones."""

    count: Any
    size: Any  # the sum of their magnitudes
    grain: Any  # a power of two that divides them all; 0 if they are inexact
    charged: Any  # the rounding error that the sum's interval already holds


@dataclass(frozen=True)
class Interval:
    """Floats have f64 ends, which are both NaN for a NaN. From -inf to inf is anything, be it NaN."""

    low: Any
    high: Any  # the very same array as `low`, if every element is known to be a point
    terms: Terms | None = None

    @property
    def is_float(self) -> bool:
        return self.low.dtype.kind == "f"

    @property
    def is_point(self) -> Any:
        return np.True_ if self.low is self.high else ~(self.low < self.high)

    @property
    def is_anything(self) -> Any:
        if self.low is self.high or not self.is_float:
            return np.False_
        return (self.low == -np.inf) & (self.high == np.inf)

    @property
    def magnitude(self) -> Any:
        return np.abs(self.low) if self.low is self.high else np.maximum(-self.low, self.high)

    @property
    def middle(self) -> Any:
        return self.low if self.low is self.high else self.low / 2 + self.high / 2

    def moved(self, move: Callable[[Any], Any]) -> Interval:
        low = move(self.low)
        return Interval(low, low if self.low is self.high else move(self.high))

    def or_anything(self, where: Any) -> Interval:
        if not np.any(where):
            return self
        if self.is_float:
            least, greatest = -np.inf, np.inf
        elif (dtype := self.low.dtype) == np.bool_:
            least, greatest = False, True
        else:
            least, greatest = dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)
        return Interval(np.where(where, least, self.low), np.where(where, greatest, self.high))

    def twins(self, other: Interval) -> Any:
        """Where the two are one computation on equal inputs, and so equal however they were rounded.

        Different computations get different ends: see `rounded` and `Analysis.distinct`.
        """
        return (self.low == other.low) & (self.high == other.high) & np.isfinite(self.high - self.low)


@dataclass
class Analysis:
    """What the operations of one run share."""

    is_worst_case: bool = True  # otherwise the errors of a sum's terms mostly cancel, as they usually do
    has_short_sums: bool = True  # fp8 products may be summed as on Hopper
    repeats: float = 1  # how many roundings each one stands for
    has_flips: bool = False  # a rounding may change an integer or a truth value
    has_lost_track: bool = False  # a rounding, or the order of atomics, may steer a branch or an address
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def distinct(self, x: Interval, where: Any = True) -> Interval:
        """Moves one end out by a random hair, so that `x` is no twin of an interval with the same ends."""
        if not x.is_float or not np.any(where := where & ~x.is_point):
            return x
        width = np.where(where, finite(x.high - x.low), 0)
        hair = width * self.random.random(np.shape(width)) * 2.0**-12
        return Interval(np.where(x.high == 0, x.low - hair, x.low), np.where(x.high == 0, 0, x.high + hair))


def interval(x: Any) -> Interval:
    """An array of any type as points; an interval as it is."""
    if isinstance(x, Interval):
        return x
    array = np.asarray(x)
    array = array if array.dtype.kind in "iub" else array.astype(np.float64, copy=False)
    return Interval(array, array)


def settled(x: Interval) -> Any:
    """Integers that are certain become a plain array again, which `ref`'s own steps take."""
    return x if x.is_float or not x.is_point.all() else x.low


def finite(x: Any) -> Any:
    is_finite = np.isfinite(x)
    return x if is_finite.all() else np.where(is_finite, x, 0)


def either(flags: Iterable[Any]) -> Any:
    return functools.reduce(np.logical_or, flags, np.False_)


def hull(*ends: Any) -> Interval:
    """The least interval that holds them all. If only some are NaN, that is anything."""
    found = Interval(functools.reduce(np.minimum, ends), functools.reduce(np.maximum, ends))
    if not found.is_float or not (is_nan := np.isnan(found.low)).any():
        return found
    return found.or_anything(is_nan & either(~np.isnan(end) for end in ends))


def corners(function: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
    """For a function that is monotonic in each operand."""
    firsts, seconds = ((x.low,) if x.low is x.high else (x.low, x.high) for x in (a, b))
    return hull(*(function(first, second) for first in firsts for second in seconds))


def choose(condition: Any, a: Interval, b: Interval) -> Interval:
    low = np.where(condition, a.low, b.low)
    return Interval(low, low if a.low is a.high and b.low is b.high else np.where(condition, a.high, b.high))


def unit(dtype: DType) -> float:
    """The relative error of one rounding. For f64 it also holds that of the analysis itself."""
    return 2.0**-52 if dtype is dtypes.f64 else ULP / 2


def fits(x: Any, dtype: DType) -> Any:
    return np.True_ if dtype is dtypes.f64 else x.astype(np.float32) == x


def rounded(x: Interval, dtype: DType, relative: Any, exact: Any = False, mark: Any = 0.0) -> Interval:
    """`x` with an error of this size, except where it is `exact`. It still holds the unrounded values.

    `mark` is a number that follows from the operands. It sets apart equal results of unequal ones.
    """
    if np.all(exact):
        return Interval(x.low, x.low)
    relative = relative * (1 + np.abs(finite(np.frexp(mark)[0])) / 64)
    low, high = x.low * (1 - np.copysign(relative, x.low)), x.high * (1 + np.copysign(relative, x.high))
    result = in_range(Interval(low, high), dtype)
    return choose(exact, x, result) if np.any(exact) else result


def in_range(x: Interval, dtype: DType) -> Interval:
    """Lets small numbers lose digits, and large ones overflow. An FMA may skip either."""
    limits = np.finfo(dtype.numpy)
    tiny, spacing, largest = float(limits.tiny), 4 * float(limits.smallest_subnormal), float(limits.max)

    def upper(end: Any) -> Any:
        size = np.abs(end)
        if (is_small := (size < tiny) & (size > 0)).any():
            end = np.where(is_small, np.where(end > 0, end + spacing, np.minimum(end + spacing, -0.0)), end)
        if (is_large := size > largest).any():
            end = np.where(is_large & (size < np.inf), np.where(end > 0, np.inf, -largest), end)
        return end

    return Interval(-upper(-x.low), upper(x.high))
