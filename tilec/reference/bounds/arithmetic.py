"""The kinds of `tile.map` that are neither conversions nor functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilec import dtypes
from tilec.dtypes import DType
from tilec.reference.bounds import sums
from tilec.reference.bounds.intervals import (
    Analysis,
    Interval,
    choose,
    corners,
    either,
    fits,
    hull,
    interval,
    rounded,
    unit,
)
from tilec.reference.elementwise import maximum, minimum

_MARGIN = 2  # each rounding counts twice: moving a factor past an operation can add one


def negated(x: Interval) -> Interval:
    low = -x.high
    return Interval(low, low if x.low is x.high else -x.low, x.terms)


def absolute(x: Interval) -> Interval:
    if x.low is x.high:
        return x.moved(np.abs)
    return Interval(np.abs(np.maximum(np.maximum(x.low, -x.high), 0)), x.magnitude).or_anything(x.is_anything)


def add(a: Interval, b: Interval, dtype: DType, analysis: Analysis) -> Interval:
    if a.terms or b.terms:
        return sums.joined(a, b, dtype, analysis)
    found = hull(a.low + b.low, a.high + b.high)
    exact = a.is_point & b.is_point
    if exact.any():
        exact = exact & fits(found.low, dtype) & (found.low - a.low == b.low) & (found.low - b.low == a.low)
    exact = exact | (a.magnitude == 0) | (b.magnitude == 0)
    widened = rounded(found, dtype, _MARGIN * analysis.repeats * unit(dtype), mark=a.low * b.low)
    return found if exact.all() else choose(exact, found, widened)


def subtract(a: Interval, b: Interval, dtype: DType, analysis: Analysis, cancels: bool) -> Interval:
    """`cancels` says that twins leave exactly 0. The ends of an f64 are too coarse to tell twins by."""
    found = add(a if b.terms else Interval(a.low, a.high), negated(b), dtype, analysis)
    if not cancels or dtype is dtypes.f64 or not (twins := a.twins(b)).any():
        return found
    return choose(twins, interval(0.0), found)


def multiply(a: Interval, b: Interval, dtype: DType, analysis: Analysis) -> Interval:
    found = corners(np.multiply, a, b).or_anything(a.is_anything | b.is_anything)
    if a is b:
        found = Interval(np.maximum(found.low, 0), found.high).or_anything(a.is_anything)
    exact = a.is_point & b.is_point
    if exact.any():
        exact = exact & fits(found.low, dtype) & fits(a.low, dtypes.f32) & fits(b.low, dtypes.f32)
    widened = rounded(found, dtype, _MARGIN * analysis.repeats * unit(dtype), exact, a.low + b.low)
    terms = sums.scaled_terms(a.terms, b) if a.terms else sums.scaled_terms(b.terms, a) if b.terms else None
    return Interval(widened.low, widened.high, terms)


def extreme(kind: str, a: Interval, b: Interval, analysis: Analysis) -> Interval:
    function = maximum if kind == "max" else minimum
    if a.low is a.high and b.low is b.high:
        return interval(function(a.low, b.low))
    found = Interval(function(a.low, b.low), function(a.high, b.high))
    if not found.is_float:
        return found
    is_open = (a.low < b.high) & (b.low < a.high) & ~a.twins(b)
    return analysis.distinct(found, is_open).or_anything(a.is_anything | b.is_anything)


def compared(kind: str, a: Interval, b: Interval, dtype: DType) -> Interval:
    if kind in ("gt", "ge"):
        return compared("lt" if kind == "gt" else "le", b, a, dtype)
    if kind == "ne":
        return inverted(compared("eq", a, b, dtype))
    if kind == "eq":
        surely, maybe = (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high)
    else:
        function = np.less if kind == "lt" else np.less_equal
        surely, maybe = function(a.high, b.low), function(a.low, b.high)
    twins = ~np.isnan(a.low) if a is b else a.twins(b) if dtype is dtypes.f32 else np.False_
    found = choose(twins, interval(kind != "lt"), Interval(surely, maybe))
    return found.or_anything(a.is_anything | b.is_anything)


def inverted(x: Interval) -> Interval:
    return Interval(~x.high, ~x.low)


def selected(condition: Interval, a: Interval, b: Interval, analysis: Analysis) -> Interval:
    found = choose(condition.low, a, b)
    if condition.is_point.all():
        return found
    return choose(condition.is_point, found, analysis.distinct(hull(a.low, a.high, b.low, b.high)))


def on_integers(kind: str, function: Callable[..., Any], operands: list[Interval], dtype: DType) -> Interval:
    """`function` is `ref`'s. Few kinds keep any order; the others give anything for an unsure operand."""
    unsure = either(~x.is_point for x in operands)
    if kind == "not":
        return inverted(*operands)
    if dtype is dtypes.bool_ and kind in ("and", "or"):
        return corners(function, *operands)
    if kind in ("add", "sub", "mul"):
        a, b = operands
        true = corners(function, *(x.moved(lambda end: end.astype(np.float64)) for x in (a, b)))
        wraps = (true.low < dtype.limits[0] / 2) | (true.high > dtype.limits[1] / 2)
        return corners(function, a, b).or_anything(unsure & wraps)
    if kind in ("shr", "floordiv", "cdiv"):
        a, b = operands
        return corners(function, a, b).or_anything(unsure & (b.low <= 0))
    return interval(function(*(x.low for x in operands))).or_anything(unsure)
