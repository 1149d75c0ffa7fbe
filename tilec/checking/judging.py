"""What `--check`, `check_pass` and `bisect` take for the same answer.

An element must lie within its error bound. That is for the worst case, and so wide after a long sum:
it must also pass `compare`'s formula, unless the program itself shows that the formula asks too much.
"""

from __future__ import annotations

import functools

import numpy as np

from tilec import dtypes
from tilec.api.inputs import Inputs, Results
from tilec.checking.accuracy import ErrorBound, error_bounds
from tilec.comparing import Comparison, coarsest_type, usage
from tilec.dialects import tile
from tilec.dialects.types import dtype_of
from tilec.reference.bounds.intervals import Analysis

_FEW = 0.1  # of the elements; if more are undecided, the analysis is more likely at fault than they are
_REALISTIC = 256  # a bound that is more times the error of `ref` is no evidence of cancellation


class Judge:
    def __init__(self, inputs: Inputs, expected: Results, backend: str) -> None:
        """`expected` are results that count as right, and `backend` gives the others."""
        self._inputs, self._expected = inputs, expected
        module = inputs.instance.module
        self._has_short_sums = backend == "gpu" and any(
            isinstance(op, tile.DotOp) and dtype_of(op.a) in (dtypes.f8e4m3, dtypes.f8e5m2)
            for op in module.walk()
        )
        self._precision = coarsest_type(module)
        if self._has_short_sums and self._precision in (dtypes.f32, dtypes.f64):
            self._precision = dtypes.tf32  # about what Hopper's sums of fp8 products keep
        self._usual = Analysis(is_worst_case=False, has_short_sums=False)

    def compare(self, got: Results) -> dict[str, Comparison]:
        return {name: self._compare(name, got[name]) for name in self._expected}

    def difference(self, got: Results) -> str | None:
        return next((f"`{name}`: {found}" for name, found in self.compare(got).items() if not found), None)

    @functools.cached_property
    def _bounds(self) -> dict[str, ErrorBound]:
        return error_bounds(self._inputs, self._expected, Analysis(has_short_sums=self._has_short_sums))

    @functools.cached_property
    def _usual_bounds(self) -> dict[str, ErrorBound]:
        return error_bounds(self._inputs, self._expected, self._usual)

    def _compare(self, name: str, got: np.ndarray) -> Comparison:
        by_formula = usage(got, self._expected[name], self._precision)
        used, _, tolerance = by_formula
        if not used.any():
            return Comparison(got.size, 0)
        by_bound = self._bounds[name].usage(got)
        is_bound = by_bound[0] > used
        if (is_doubtful := (used > 1) & (by_bound[0] <= 1)).any():
            is_bound |= is_doubtful & self._is_excused(name, got, tolerance)
        for merged, other in zip(by_bound, by_formula):
            np.copyto(merged, other, where=~is_bound)
        return Comparison.of(got, *by_bound)

    def _is_excused(self, name: str, got: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
        """Where a few roundings explain the difference: large terms cancel, or a comparison flips."""
        bound, expected = self._usual_bounds[name], self._expected[name]
        share, _, radius = bound.usage(expected)
        is_open = radius > tolerance
        cancels = (
            not self._usual.has_flips
            and np.isfinite(radius[is_open]).all()
            and np.sum(share[is_open] ** 2) * _REALISTIC**2 >= np.sum(is_open)
        )
        is_credible = not self._usual.has_lost_track and (is_open.mean() <= _FEW or cancels)
        return is_credible & bound.holds(got) & bound.holds(expected)
