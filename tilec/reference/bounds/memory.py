"""Tensors of intervals. Races and unwritten elements are for the plain `ref` to find."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilec.dtypes import DType
from tilec.reference.bounds import sums
from tilec.reference.bounds.intervals import Analysis, Interval, choose, finite, hull, in_range, interval
from tilec.reference.collectives import UFUNCS
from tilec.reference.selection import Scattered, Selection


class BoundedMemory:
    def __init__(self, array: np.ndarray, dtype: DType, analysis: Analysis) -> None:
        self.shape, self._dtype, self._analysis = array.shape, dtype, analysis
        self.array = array if array.ndim else array[None]  # as it was at first; it is never written
        self._ends: Interval | None = None
        self._added: list[np.ndarray] | None = None  # the count, size and grain of this stage's atomic sums
        self.is_lost = False  # any element may hold anything

    def contents(self) -> Interval:
        ends = self._ends or interval(self.array)
        return ends.or_anything(self.is_lost).moved(lambda x: x.reshape(self.shape))

    def load(self, selection: Selection, fill: Interval) -> Interval:
        self.finish_sums()
        ends = self._ends or Interval(self.array, self.array)
        return gathered(ends, selection, fill).or_anything(self.is_lost)

    def store(self, selection: Selection, value: Interval) -> None:
        self.finish_sums()
        if not selection.is_empty:
            ends = self._writable()
            selection.write(ends.low, np.broadcast_to(value.low, selection.shape))
            selection.write(ends.high, np.broadcast_to(value.high, selection.shape))

    def atomic(self, kind: str, selection: Scattered, value: Interval) -> None:
        def active(x: Any) -> Any:
            return np.broadcast_to(x, selection.shape)[selection.active]

        ends = self._writable()
        if kind == "add" and value.is_float:
            if self._added is None:
                self._added = [np.zeros(ends.low.shape), finite(ends.magnitude), sums.grain_of(ends)]
            terms = sums.terms_of(value)
            for function, sofar, more in zip(
                (np.add, np.add, np.minimum), self._added, (terms.count, terms.size, terms.grain)
            ):
                function.at(sofar, selection.key, active(more))
        elif kind == "add":
            self.is_lost |= bool((active(value.high).astype(np.float64) - active(value.low) > 2**16).any())
        else:
            self.is_lost |= bool(active(value.is_anything).any())
        UFUNCS[kind].at(ends.low, selection.key, active(value.low))
        UFUNCS[kind].at(ends.high, selection.key, active(value.high))

    def finish_sums(self) -> None:
        """Charges for the atomic additions so far, whose order is free."""
        if self._added is None or self._ends is None:
            return
        (count, size, grain), self._added = self._added, None
        error = np.where(
            count > 0, sums.error_rate(count, size, grain, self._dtype, self._analysis) * size, 0
        )
        limits = np.finfo(self._dtype.numpy)
        error += np.where(error > 0, (count + 1) * float(limits.tiny), 0)  # they flush subnormal numbers
        found = hull(self._ends.low - error, self._ends.high + error)
        found = choose(error > 0, self._analysis.distinct(in_range(found, self._dtype)), found)
        found = found.or_anything((count > 0) & (size + error > limits.max))
        self._ends = Interval(np.array(found.low), np.array(found.high))

    def _writable(self) -> Interval:
        if self._ends is None:
            start = interval(self.array).low
            self._ends = Interval(start.copy(), start.copy())
        return self._ends


def gathered(base: Interval, selection: Selection, fill: Interval) -> Interval:
    low = interval(selection.read(base.low, fill.low)).low
    if base.low is base.high and fill.low is fill.high:
        return Interval(low, low)
    high = interval(selection.read(base.high, fill.high)).low
    return Interval(low, low if np.array_equal(low, high) else high)
