"""The measure of a right answer: how far from the exact one each element of a kernel's results may lie."""

from __future__ import annotations

import contextlib
import io
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tilec.api.inputs import Inputs, Results, complete_inputs
from tilec.api.kernel import Kernel
from tilec.comparing import Comparison
from tilec.errors import ArgumentError
from tilec.reference.bounds.interpreter import BoundingInterpreter
from tilec.reference.bounds.intervals import Analysis, Interval, finite, interval
from tilec.runtime.binding.constants import name_arguments

_TIMES_REF = 4  # where `ref` itself is out of bounds, a result may be this many times as far off
_PIECE = 1 << 16  # elements that are judged at once, to spare memory
_MEANINGFUL = 0.25  # of an element, or of a typical one


@dataclass(frozen=True)
class ErrorBound:
    """The least and the greatest right value of each element of one tensor."""

    ends: Interval
    reference: np.ndarray  # what `ref` gives

    def judge(self, got: np.ndarray) -> Comparison:
        """True if every element is acceptable. It names the one that uses most of its room."""
        expected = self.reference
        if (got.dtype, got.shape) != (expected.dtype, expected.shape):
            raise ArgumentError(
                f"cannot compare {got.dtype}{list(got.shape)} with {expected.dtype}{list(expected.shape)}"
            )
        return Comparison.of(got, *self.usage(got))

    def holds(self, got: np.ndarray) -> np.ndarray:
        """Which elements lie between their ends."""
        ends, value = self.ends, interval(got).low
        is_between = (ends.low <= value) & (value <= ends.high)
        return is_between | (np.isnan(value) & (np.isnan(ends.low) | ends.is_anything))

    def usage(self, got: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The share of its room that each element uses, the middle of that room, and its radius."""
        found = np.empty(got.size), np.empty(got.size, self.ends.low.dtype), np.empty(got.size)
        ends, reference, values = self.ends.moved(np.ravel), self.reference.ravel(), got.ravel()
        for start in range(0, got.size, _PIECE):
            piece = slice(start, start + _PIECE)
            part = ErrorBound(Interval(ends.low[piece], ends.high[piece]), reference[piece])
            for whole, more in zip(found, part._usage(values[piece])):
                whole[piece] = more
        used, middle, radius = (x.reshape(got.shape) for x in found)
        return used, middle, radius

    def _usage(self, got: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            ends, value, reference = self.ends, interval(got).low, interval(self.reference).low
            low, high = ends.low.astype(np.float64), ends.high.astype(np.float64)
            middle = np.where(np.isfinite(high - low), low / 2 + high / 2, reference)
            radius = np.where(ends.is_point, 0, high / 2 - low / 2)
            is_right = self.holds(got)
            if (strays := ~self.holds(self.reference)).any():
                off = np.abs(reference - middle)
                radius = np.where(strays, np.where(np.isfinite(off), _TIMES_REF * off, np.inf), radius)
                is_right = is_right | strays & (np.isinf(radius) | (np.abs(value - middle) <= radius))
            if (is_past := ~is_right & np.isinf(radius)).any():  # it is beyond the one end that is finite
                middle, radius = (
                    np.where(is_past, np.clip(value, low, high), middle),
                    np.where(is_past, 0, radius),
                )
            used = np.abs(value - middle) / radius
            used = np.where(is_right, np.minimum(finite(used), 1), np.where(used > 1, used, np.inf))
            return (
                used,
                middle if ends.is_float else np.where(ends.is_point, ends.low, self.reference),
                radius,
            )

    @property
    def decided(self) -> float:
        """The share of the elements whose bound is finite, and small beside them or a typical element."""
        if not self.reference.size:
            return 1.0
        _, middle, radius = self.usage(self.reference)
        if not self.ends.is_float:
            return float(np.mean(radius <= 0.5))
        size = finite(np.abs(middle))
        floor = 2 * float(ml_dtypes.finfo(self.reference.dtype).tiny)
        return float(np.mean(radius <= _MEANINGFUL * np.maximum(size, np.median(size)) + floor))


def measure(kernel: Kernel, /, *positional: Any, **keywords: Any) -> dict[str, ErrorBound]:
    """The bounds of each tensor that this call would write. It changes none of the NumPy arrays given."""
    named = name_arguments(kernel.declaration, positional, keywords)
    inputs = complete_inputs(kernel, named, kernel.options.seed)
    with contextlib.redirect_stdout(io.StringIO()):
        expected = inputs.run(kernel.using(backend="ref"))
    return error_bounds(inputs, expected, Analysis())


def error_bounds(inputs: Inputs, expected: Results, analysis: Analysis) -> dict[str, ErrorBound]:
    """`expected` is what `ref` makes of the inputs."""
    interpreter = BoundingInterpreter(inputs.instance.module, analysis)
    tensors = interpreter.bounds(list(inputs.function_arguments().values()))
    return {name: ErrorBound(tensors[name].contents(), expected[name]) for name in expected}
