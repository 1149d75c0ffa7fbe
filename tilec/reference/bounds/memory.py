"""Tensors of intervals. Races and unwritten elements are for the plain `ref` to find."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from tilec.dtypes import DType
from tilec.reference.bounds import sums
from tilec.reference.bounds.intervals import Analysis, Interval, choose, finite, hull, in_range, interval
from tilec.reference.memory import COMBINING
from tilec.reference.selection import Scattered, Selection


class BoundedMemory:
    def __init__(self, array: np.ndarray, dtype: DType, analysis: Analysis) -> None:
        self.shape, self._dtype, self._analysis = array.shape, dtype, analysis
        self.array = array if array.ndim else array[None]  # as it was at first; it is never written
        self._ends: Interval | None = None
        self._added: list[np.ndarray] | None = None  # the count, size and grain of this stage's atomic sums
        self._swapped: list[np.ndarray] | None = None  # the count, least and greatest of its swaps
        self.is_lost = False  # any element may hold anything

    def contents(self) -> Interval:
        ends = self._ends or interval(self.array)
        return ends.or_anything(self.is_lost).moved(lambda x: x.reshape(self.shape))

    def load(self, selection: Selection, fill: Interval) -> Interval:
        self.finish_atomics()
        ends = self._ends or Interval(self.array, self.array)
        return gathered(ends, selection, fill).or_anything(self.is_lost)

    def store(self, selection: Selection, value: Interval) -> None:
        self.finish_atomics()
        if not selection.is_empty:
            ends = self._writable()
            selection.write(ends.low, np.broadcast_to(value.low, selection.shape))
            selection.write(ends.high, np.broadcast_to(value.high, selection.shape))

    def atomic(self, kind: str, selection: Scattered, value: Interval) -> None:
        def active(x: Any) -> Any:
            return np.broadcast_to(x, selection.shape)[selection.active]

        self._finish_swaps()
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
        elif kind in ("and", "or", "xor"):  # they keep no order, so each end must be the value itself
            is_sure = active(value.is_point) & (ends.low[selection.key] == ends.high[selection.key])
            self.is_lost |= not is_sure.all()
        else:
            self.is_lost |= bool(active(value.is_anything).any())
        COMBINING[kind].at(ends.low, selection.key, active(value.low))
        COMBINING[kind].at(ends.high, selection.key, active(value.high))

    def swap(self, selection: Scattered, value: Interval, expected: Interval | None) -> None:
        """An exchange, or with `expected` a compare-and-swap."""

        def active(x: Interval) -> Interval:
            return x.moved(lambda end: np.broadcast_to(end, selection.shape)[selection.active])

        self._finish_sums()
        ends, new, key = self._writable(), active(value), selection.key
        if self._swapped is None:
            self._swapped = [np.zeros(ends.low.shape, np.int64), ends.low.copy(), ends.high.copy()]
        for function, sofar, more in zip(
            (np.add, np.minimum, np.maximum), self._swapped, (1, new.low, new.high)
        ):
            function.at(sofar, key, more)
        if expected is not None:
            old, expected = Interval(ends.low[key], ends.high[key]), active(expected)
            is_sure = old.is_point & expected.is_point & (old.low == old.low)
            np.add.at(self._swapped[0], key, ~is_sure)
            is_same = (old.low == expected.low) & (np.signbit(old.low) == np.signbit(expected.low))
            new = choose(is_same, new, old)
        ends.low[key], ends.high[key] = new.low, new.high

    def finish_atomics(self) -> None:
        self._finish_sums()
        self._finish_swaps()

    def _finish_swaps(self) -> None:
        """An element that several swaps met may hold the value of any."""
        if self._swapped is None or self._ends is None:
            return
        (count, low, high), self._swapped = self._swapped, None
        found = choose(count > 1, Interval(low, high).or_anything(low != low), self._ends)
        self._ends = Interval(np.array(found.low), np.array(found.high))

    def _finish_sums(self) -> None:
        """Charges for the atomic additions so far, whose order is free."""
        if self._added is None or self._ends is None:
            return
        (count, size, grain), self._added = self._added, None
        limits = ml_dtypes.finfo(self._dtype.numpy)
        if self._dtype.bits == 16:  # each addition rounds to the narrow type, and subnormal numbers stay
            is_exact = (count == 0) | (size <= grain * 2.0 ** (limits.nmant + 1))
            error = np.where(is_exact, 0, np.expm1(count * float(limits.eps) / 2) * size)
            error = np.where(size > 0, error, 0)
        else:
            rate = sums.error_rate(count, size, grain, self._dtype, self._analysis)
            error = np.where(count > 0, rate * size, 0)
            error += np.where(error > 0, (count + 1) * float(limits.tiny), 0)  # they flush subnormal numbers
        found = hull(self._ends.low - error, self._ends.high + error)
        found = choose(error > 0, self._analysis.distinct(in_range(found, self._dtype.wide)), found)
        found = found.or_anything((count > 0) & (size + error > float(limits.max)))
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
