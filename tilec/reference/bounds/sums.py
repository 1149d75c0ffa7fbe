"""Sums and products of many terms, in any order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from tilec import dtypes
from tilec.dtypes import DType
from tilec.reference.bounds.intervals import (
    Analysis,
    Interval,
    Terms,
    choose,
    finite,
    hull,
    in_range,
    interval,
    rounded,
    unit,
)
from tilec.reference.bounds.roundings import digits

_DEVIATIONS = 5  # how far a random walk may stray, in root sums of the squares of its longest steps
_USUAL_ROUNDINGS = 4
_BINS = 1024
# Hopper sums up to 256 fp8 products in 14 bits, truncating. 128 positive ones were seen to lose 6e-4.
_FP8_DIGITS, _FP8_LOSS = 13, 2.0**-7


def grain_of(x: Interval) -> Any:
    """The value of each element's lowest set bit: inf for 0, and 0 for what is not a point."""
    fraction, exponent = np.frexp(finite(x.low))
    whole = (fraction * 2.0**53).astype(np.int64)
    grain = np.where(whole == 0, np.inf, np.ldexp((whole & -whole).astype(np.float64), exponent - 53))
    return grain if x.low is x.high else np.where(x.is_point, grain, 0)


def terms_of(x: Interval) -> Terms:
    return x.terms or Terms(1, finite(x.magnitude), grain_of(x), 0.0)


def error_rate(count: Any, size: Any, grain: Any, dtype: DType, analysis: Analysis) -> Any:
    """A sum's rounding error, as a share of `size`. It is 0 if every partial sum is representable."""
    limits = np.finfo(dtype.numpy)
    is_exact = (size <= grain * 2.0 ** digits(dtype)) & (grain >= limits.tiny) & (size <= limits.max)
    roundings = count if analysis.is_worst_case else np.minimum(count, _USUAL_ROUNDINGS)
    return np.where(is_exact, 0, np.minimum((roundings + 1) * unit(dtype), 0.5))


def total(
    x: Interval, add: Callable[[Any], Any], least: Callable[[Any], Any], dtype: DType, analysis: Analysis
) -> Interval:
    """`add` and `least` reduce or scan an array."""
    count, size, grain = add(x.magnitude != 0), add(finite(x.magnitude)), least(grain_of(x))
    rate = error_rate(count, size, grain, dtype, analysis)
    low, high = add(x.low), add(x.high)
    # Each end errs by the size of its own terms, so that a sum of squares stays above 0.
    found = Interval(low - rate * add(finite(np.abs(x.low))), high + rate * add(finite(np.abs(x.high))))
    found = choose(rate == 0, found, in_range(found, dtype))
    if (size > np.finfo(dtype.numpy).max / 2).any():  # some order may overflow
        below, above = (
            add(np.maximum(finite(end), 0)) * (1 + rate) > np.finfo(dtype.numpy).max
            for end in (-x.low, x.high)
        )
        found = Interval(np.where(below, -np.inf, found.low), np.where(above, np.inf, found.high))
    found = analysis.distinct(hull(found.low, found.high))  # equal rows may be summed in different orders
    return Interval(found.low, found.high, Terms(count, size, grain, rate * size))


def joined(a: Interval, b: Interval, dtype: DType, analysis: Analysis) -> Interval:
    """`a + b` as one sum of the terms of both."""
    first, second = terms_of(a), terms_of(b)
    count, size = first.count + second.count, first.size + second.size
    grain, charged = np.minimum(first.grain, second.grain), first.charged + second.charged
    rate = error_rate(count, size, grain, dtype, analysis)
    more = np.maximum(rate * size - charged, np.minimum(rate, unit(dtype)) * size)
    low, high = a.low + b.low - more, a.high + b.high + more
    low = np.where((a.low >= 0) & (b.low >= 0), np.maximum(low, 0), low)
    found = hull(low, high)
    found = choose(rate == 0, found, in_range(found, dtype))
    return Interval(found.low, found.high, Terms(count, size, grain, charged + more))


def scaled_terms(terms: Terms, factor: Interval) -> Terms:
    """A factor of at most 1 may be applied to the parts of a sum. A larger one waits for their total."""
    scale = finite(factor.magnitude)
    size = np.where(scale <= 1, terms.size * scale, np.minimum(terms.size * scale, terms.size))
    grain = np.where(scale == 0, np.inf, terms.grain * grain_of(factor))
    return Terms(
        terms.count + 1, size, np.where(np.isnan(grain), 0, grain), terms.charged * np.minimum(scale, 1)
    )


def product(x: Interval, axis: int, dtype: DType) -> Interval:
    def multiply(factors: Any) -> Any:
        return np.prod(factors, axis, keepdims=True)

    limits, most = np.finfo(dtype.numpy), x.magnitude
    least = np.maximum(np.maximum(x.low, -x.high), 0)
    sign, large, small = multiply(np.copysign(1, x.middle)), multiply(most), multiply(least)
    crosses = ((x.low < 0) & (x.high > 0)).any(axis, keepdims=True)
    found = hull(sign * large, sign * np.where(crosses, -large, small))
    bits = multiply(np.where(most == 0, 1, most / grain_of(x)))
    found = rounded(found, dtype, min(2 * x.low.shape[axis] * unit(dtype), 0.5), bits <= 2.0 ** digits(dtype))
    overflows = ~(multiply(np.maximum(most, 1)) < limits.max / 2)
    underflows = multiply(np.where(most == 0, 1, np.minimum(least, 1))) < 2 * limits.tiny
    lost = np.where(underflows, multiply(np.maximum(most, 1)) * 2 * float(limits.tiny), 0)
    return Interval(found.low - lost, found.high + lost).or_anything(overflows)


def dot(a: Interval, b: Interval, source: DType, mark: float, analysis: Analysis) -> Interval:
    """`a @ b` for floats. `mark`, below 1, tells this product from others, which may sum in other orders."""
    dtype, depth = source.wide, a.low.shape[-1]
    limits = np.finfo(dtype.numpy)
    (a_middle, a_radius), (b_middle, b_radius) = _ball(a), _ball(b)
    a_size, b_size = np.abs(a_middle), np.abs(b_middle)
    middle, size, inherited = a_middle @ b_middle, a_size @ b_size, 0.0
    if a_radius is not None:
        inherited = _spread(
            a_size, a_radius, b_size if b_radius is None else b_size + b_radius, source, analysis
        )
    if b_radius is not None:
        inherited = inherited + _spread(b_size.mT, b_radius.mT, a_size.mT, source, analysis).mT
    # Tensor cores align the terms by their operands' exponents, which for a subnormal number is too large.
    least = float(ml_dtypes.finfo(source.numpy).tiny)
    if any(((x > 0) & (x < least)).any() for x in (a_size, b_size)):
        size = np.matmul(*(np.where(x > 0, np.maximum(x, least), 0) for x in (a_size, b_size)))
    size = size + inherited
    grain = grain_of(a).min(-1, keepdims=True, initial=np.inf) * grain_of(b).min(
        -2, keepdims=True, initial=np.inf
    )
    grain = np.where(size == 0, np.inf, np.where(np.isnan(grain), 0, grain))
    count = depth + 4  # tensor cores truncate, which for a few terms is worse than rounding each
    rate = error_rate(count, size, grain, dtype, analysis)
    rounding = rate * size * (1 + mark / 64) + np.where(rate > 0, depth * float(limits.tiny), 0)
    radius = inherited + rounding
    if source.bits == 8 and analysis.has_short_sums:
        radius = radius + np.where(size <= grain * 2.0**_FP8_DIGITS, 0, _FP8_LOSS * size)
    found = Interval(middle - radius, middle + radius)
    if not (np.isfinite(a.magnitude).all() and np.isfinite(b.magnitude).all()):
        found = _with_infinities(found, a, b, float(limits.tiny))
    found = found.or_anything(~(size + radius <= limits.max))
    return Interval(found.low, found.high, Terms(count, size, grain, rounding))


def integer_dot(a: Interval, b: Interval, exact: np.ndarray) -> Interval:
    """`exact` is the product of the low ends."""
    a, b = (x.moved(lambda end: end.astype(np.float64)) for x in (a, b))
    radius = (a.high - a.low) @ b.magnitude + a.magnitude @ (b.high - b.low)
    may_wrap = (radius > 0) & (np.abs(exact.astype(np.float64)) + radius >= dtypes.i32.limits[1])
    may_wrap |= (exact.dtype.kind == "u") & (radius > exact)
    radius = np.where(may_wrap, 0, radius).astype(exact.dtype)
    return Interval(exact - radius, exact + radius).or_anything(may_wrap)


def _ball(x: Interval) -> tuple[Any, Any]:
    """The middle, and the radius if there is one. Both are 0 for what is not finite."""
    radius = None if x.is_point.all() else finite(x.high / 2 - x.low / 2)
    return finite(x.middle), radius


def _spread(size: Any, radius: Any, weights: Any, source: DType, analysis: Analysis) -> Any:
    """How far the errors of a left operand can move a product."""
    worst = radius @ weights
    if source is source.wide and analysis.is_worst_case:
        return worst
    # The last rounding to a narrow type differs from term to term, so its errors add as a random walk does.
    steps = np.minimum(radius, size * 2.0 ** -digits(source)) if analysis.is_worst_case else radius
    squares = steps**2 * np.maximum(_equals_in_row(size, source) / 3, 1)
    walk = np.sqrt(squares @ weights**2) * (_DEVIATIONS if analysis.is_worst_case else 1)
    return np.fmin(worst, (radius - steps) @ weights + walk)


def _equals_in_row(size: Any, dtype: DType) -> Any:
    """At least how many elements of its row round as each one does. Their errors do not cancel."""
    rows = np.arange(size[..., :1].size).reshape(*size.shape[:-1], -1)
    bins = rows * _BINS + (size.view(np.int64) >> 53 - digits(dtype)) % (_BINS - 3)
    return np.bincount(bins.ravel())[bins]


def _with_infinities(found: Interval, a: Interval, b: Interval, tiny: float) -> Interval:
    def meet(left: Any, right: Any) -> Any:
        return left.astype(np.float32) @ right.astype(np.float32) > 0

    def sign(x: Interval) -> Any:
        return np.where(np.isfinite(x.magnitude), np.sign(x.middle), x.low)

    a_wild, b_wild = (~np.isfinite(x.magnitude) for x in (a, b))
    a_faint, b_faint = ((x.low < tiny) & (x.high > -tiny) & (x.magnitude > 0) for x in (a, b))
    unsure = meet(a_wild, b_faint) | meet(a_faint, b_wild)
    unsure |= (a_wild & ~a.is_point).any(-1, keepdims=True) | (b_wild & ~b.is_point).any(-2, keepdims=True)
    signs = sign(a) @ sign(b)
    return choose(np.isfinite(signs), found, interval(signs)).or_anything(unsure)
