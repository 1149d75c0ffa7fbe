"""Reductions, scans and sorts of intervals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilec import dtypes
from tilec.dialects import tile
from tilec.dtypes import DType
from tilec.reference import collectives
from tilec.reference.bounds import sums
from tilec.reference.bounds.intervals import Analysis, Interval, interval


def reduced(kind: str, x: Interval, axis: int, dtype: DType, analysis: Analysis) -> Interval:
    def reduce(kind: str, end: Any) -> Any:
        return collectives.reduce(kind, end, axis, tile.identity_of(kind, dtype))

    def somewhere(flags: Any) -> Any:
        return np.broadcast_to(flags, x.low.shape).any(axis, keepdims=True)

    if dtype.is_float and kind == "add":
        return sums.total(
            x, lambda end: end.sum(axis, keepdims=True), lambda end: reduce("min", end), dtype, analysis
        )
    if dtype.is_float and kind == "mul":
        return sums.product(x, axis, dtype)
    found = x.moved(lambda end: reduce(kind, end))
    if kind in ("add", "mul"):
        may_wrap = (
            np.abs(np.stack([x.low, x.high]).astype(np.float64)).max(0).sum(axis, keepdims=True)
            > dtype.limits[1]
        )
        return found.or_anything(somewhere(~x.is_point) & (may_wrap | (kind == "mul")))
    if not dtype.is_float or x.low is x.high:
        return found
    is_open = somewhere((x.high > found.low) & (x.low < found.high) & ~x.twins(found))
    return analysis.distinct(found, is_open).or_anything(somewhere(x.is_anything))


def running_sum(x: Interval, axis: int, reverse: bool, dtype: DType, analysis: Analysis) -> Interval:
    def scan(function: np.ufunc) -> Callable[[Any], Any]:
        if reverse:
            return lambda end: np.flip(function.accumulate(np.flip(end, axis), axis), axis)
        return lambda end: function.accumulate(end, axis)

    return sums.total(x, scan(np.add), scan(np.minimum), dtype, analysis)


def ends_of(values: Sequence[Any]) -> list[np.ndarray]:
    return [end for x in map(interval, values) for end in (x.low, x.high)]


def from_ends(ends: Sequence[np.ndarray]) -> list[Interval]:
    return [Interval(low, high) for low, high in zip(ends[::2], ends[1::2])]


def sort(x: Interval, axis: int, descending: bool, analysis: Analysis) -> list[Interval]:
    """The values, and their positions, which are certain for an element that overlaps no other."""
    dtype = dtypes.f64 if x.is_float else dtypes.u64 if x.low.dtype == np.uint64 else dtypes.i64
    values = x.moved(lambda end: collectives.sort(end, dtype, axis, descending)[0])
    order = collectives.sort(x.low, dtype, axis, descending)[1]
    if x.is_point.all():
        return [values, interval(order)]

    def ascending(end: Any) -> Any:
        return np.flip(end, axis) if descending else end

    def outward(end: Any, limit: float) -> Any:  # so that only equal points can touch without overlapping
        end = np.where(x.is_point, end, np.nextafter(end.astype(np.float64), limit))
        return np.moveaxis(ascending(np.take_along_axis(end, order, axis)), axis, 0)

    low, high = outward(x.low, -np.inf), outward(x.high, np.inf)
    overlaps = np.zeros(low.shape, bool)
    overlaps[1:] = np.fmax.accumulate(high)[:-1] > low[1:]
    overlaps[:-1] |= high[:-1] > low[1:]
    overlaps = ascending(np.moveaxis(overlaps, 0, axis))
    is_lost = np.broadcast_to(x.is_anything, order.shape).any(axis, keepdims=True)
    return [
        analysis.distinct(values, overlaps).or_anything(is_lost),
        interval(order).or_anything(overlaps | is_lost),
    ]
