"""Conversions. Rounding to a narrow type is a step function like any other, unless builds differ in it."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from tilec import dtypes
from tilec.dtypes import DType
from tilec.reference.bounds.intervals import Analysis, Interval, choose, hull, interval
from tilec.reference.elementwise import cast, map_function


def digits(dtype: DType) -> int:
    return 11 if dtype is dtypes.tf32 else int(ml_dtypes.finfo(dtype.numpy).nmant) + 1


def converted(x: Interval, source: DType, result: DType, analysis: Analysis) -> Interval:
    """The language's `.to`, but for `bool`."""
    if source.is_float and result is result.wide and result.is_float and result.bits >= source.bits:
        return x
    found = x.moved(lambda end: interval(cast(end, dtypes.f64 if source.is_float else source, result)).low)
    if result.is_integer and not source.is_float:
        least, greatest = result.limits
        return found.or_anything(~x.is_point & ((x.low < least) | (x.high > greatest)))
    found = found.or_anything(x.is_anything)
    if found.is_float:
        found = found.or_anything(np.isnan(found.low) != np.isnan(found.high))
    return analysis.distinct(found)


def loosely_rounded(x: Interval, source: DType, result: DType, analysis: Analysis) -> Interval:
    """A rounding that a build may skip, or apply to a multiple of `x`. Overflow and clamping still count."""
    firm = converted(x, source, result, analysis)
    limits = ml_dtypes.finfo(result.numpy)
    largest, share = float(limits.max), 2.0 ** -digits(result)

    def error(end: Any) -> Any:
        return np.where(end == 0, 0, np.maximum(np.abs(end), float(limits.tiny)) * share)

    low, high = x.low - error(x.low), x.high + error(x.high)
    loose = Interval(
        np.where(x.low >= 0, np.maximum(low, 0), low), np.where(x.high <= 0, np.minimum(high, 0), high)
    )
    loose = Interval(
        np.where(x.low < -largest, firm.low, loose.low), np.where(x.high > largest, firm.high, loose.high)
    )
    is_firm = (x.low > largest) | (x.high < -largest) | (x.is_point & (firm.low == x.low)) | firm.is_anything
    return choose(is_firm, firm, loose)


def with_low_bits_dropped(x: Interval) -> Interval:
    """A tensor of tf32 may hold all the bits of an f32. Tensor cores ignore the last 13; `ref` does not."""
    cut = (stored_form(x.low, dtypes.f32).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    return choose(x.is_point, hull(x.low, cut), x)


def stored_form(end: Any, dtype: DType) -> Any:
    """An end as an array of its own type."""
    return np.asarray(end).astype(dtype.numpy)


def reinterpreted(x: Interval, source: DType, result: DType, analysis: Analysis) -> Interval:
    """The language's `bitcast`. Numbers of one sign and their bits are in the same order, or the reverse."""
    function = map_function("bitcast", source, result)
    found = x.moved(lambda end: interval(function(stored_form(end, source))).low)
    is_monotonic = ((x.low > 0) | (x.high < 0)) & (source.is_float != result.is_float) & (source.bits >= 8)
    is_monotonic &= (source.kind != "unsigned") | ((found.low > 0) == (found.high > 0))
    if x.low is not x.high:
        found = analysis.distinct(hull(found.low, found.high))
    unknown = ~x.is_point & ~(is_monotonic & ~np.isnan(found.low))
    return found.or_anything(unknown | np.isnan(x.low))  # a NaN's bits are not defined
