"""Holds a derived gradient to finite differences, both in f64.

The outputs are weighted at random into one number. Its slope along a random direction of one input
involves every element of that input's gradient, so a few runs test them all.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilec.api.derived import derivation_of
from tilec.api.inputs import Inputs
from tilec.api.kernel import DerivedPair
from tilec.checking.exact import ExactKernel, Tiling
from tilec.reference import SECOND_TILING

# Of an input's scale. Small ones cross fewer kinks, and large ones have less noise.
_STEPS = (1e-6, 1e-8, 1e-4, 1e-10)
_TOLERANCE = 2e-5  # of the terms of a slope; a derivative's constants have the precision of f32
_LAST_PLACE = float(np.finfo(np.float64).eps)
_NOISE = 256 * _LAST_PLACE  # of an output
_JITTER = 1e-3
_DIRECTIONS = 2
_MOST_DIRECTIONS = 5


@dataclass(frozen=True)
class Finding:
    """True unless the gradient is wrong."""

    verdict: str  # "agrees", "differs", or "undecided"
    detail: str

    def __bool__(self) -> bool:
        return self.verdict != "differs"

    def __str__(self) -> str:
        return self.detail


@dataclass(frozen=True)
class _Slope:
    derived: float
    measured: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return abs(self.derived - self.measured) <= self.tolerance


class Differences:
    """For a kernel's inputs, and its pair for the same constants, which runs at `tiling`."""

    def __init__(
        self, inputs: Inputs, pair: DerivedPair, seed: int = 0, tiling: Tiling = SECOND_TILING
    ) -> None:
        derivation = derivation_of(pair.forward.kernel_cache)
        self._names, self._random = derivation.input_gradients, np.random.default_rng(seed)
        self._kernel = ExactKernel(inputs.instance.module, inputs.instance.signature)
        self._point: dict[str, Any] = dict(inputs.arguments)
        self._scales: dict[str, float] = {}
        for name in self._names:
            self._move_off_ties(name)
        self._outputs = self._kernel(self._point)
        self._weights = {
            name: np.where(np.isfinite(y := self._outputs[name]), self._random.normal(size=y.shape), 0)
            for name in derivation.output_gradients
        }
        instances = [kernel.kernel_cache.instance({}) for kernel in pair]
        forward, backward = (ExactKernel(x.module, x.signature, tiling) for x in instances)
        self._results = forward(self._point)
        incoming = {derivation.output_gradients[name]: x for name, x in self._weights.items()}
        self._gradients = backward({**self._point, **self._results, **incoming})

    def _move_off_ties(self, name: str) -> None:
        """Narrow types make many elements equal, and at a tie a function has no one slope."""
        x = np.asarray(self._point[name], np.float64)
        sizes = np.abs(x[np.isfinite(x) & (x != 0)])
        scale = self._scales[name] = min(float(np.median(sizes)), 1.0) if sizes.size else 1.0
        noise = _JITTER * self._random.uniform(0.1, 1, x.shape)
        self._point[name] = np.where(x == 0, scale * noise, x * (1 - noise))

    def findings(self) -> dict[str, Finding]:
        """By the name of each gradient, and of any output that the forward kernel gets wrong."""
        found = {gradient: self._finding(name, gradient) for name, gradient in self._names.items()}
        for name, y in self._outputs.items():
            size = np.abs(y[np.isfinite(y)].astype(np.float64)).max(initial=0)
            if not np.allclose(self._results[name], y, _TOLERANCE, _TOLERANCE * size, equal_nan=True):
                found[name] = Finding("differs", "the forward kernel does not give what the kernel does")
        return found

    def _finding(self, name: str, label: str) -> Finding:
        x, gradient = self._point[name], self._gradients[label]
        moves = np.isfinite(x)
        if not all(np.isfinite(self._outputs[y]).all() for y in self._weights):
            moves &= np.isfinite(gradient)  # what is not finite may have reached it
        if x.size and not moves.any():
            return Finding("undecided", "not checked: no element is finite at these inputs")
        agreed = 0
        for _ in range(_MOST_DIRECTIONS):
            direction = np.where(moves, self._scales[name] * self._random.normal(size=x.shape), 0)
            slope = self._settled_slope(name, gradient, direction)
            if slope is not None and not slope.agrees:
                return Finding("differs", self._narrowed_down(name, label, direction))
            agreed += slope is not None
            if agreed == _DIRECTIONS:
                left_out = f"; {x.size - moves.sum()} are not finite" * (not moves.all())
                return Finding("agrees", f"all {moves.sum()} elements agree{left_out}")
        return Finding("undecided", "not checked: the kernel is not smooth at these inputs")

    def _settled_slope(self, name: str, gradient: np.ndarray, direction: np.ndarray) -> _Slope | None:
        """One that agrees, or else one that two steps confirm."""
        slopes: list[_Slope] = []
        for step in _STEPS:
            slopes.append(slope := self._slope(name, gradient, direction, step))
            if slope.agrees and slope.tolerance <= 4 * slopes[0].tolerance:
                return slope
        for a, b in itertools.combinations(slopes, 2):
            gap, allowed = (
                abs(a.measured - b.measured),
                1e-3 * abs(a.measured) + min(a.tolerance, b.tolerance),
            )
            if gap <= allowed and not abs(a.derived - a.measured) <= 10 * gap + a.tolerance:
                return a
        return None

    def _slope(self, name: str, gradient: np.ndarray, direction: np.ndarray, step: float) -> _Slope:
        x, moves = self._point[name], direction != 0
        ends = [x + sign * step * direction for sign in (1, -1)]
        above, below = (self._kernel({**self._point, name: end}, is_nearby=True) for end in ends)
        with np.errstate(all="ignore"):
            terms = (gradient * (ends[0] - ends[1]))[moves]  # the step as rounded
            rises = _weighted(self._weights, {y: above[y] - below[y] for y in self._weights})
            levels = _weighted(self._weights, above)
            # Where no output moves at all, the true rise may still be a part of their last place.
            noise = _NOISE * _norm(levels[rises != 0]) if rises.any() else _LAST_PLACE * _norm(levels)
            tolerance = _TOLERANCE * _norm(terms[np.isfinite(terms)], rises) + noise
        tolerance += _NOISE * step
        return _Slope(*(float(number) / (2 * step) for number in (terms.sum(), rises.sum(), tolerance)))

    def _narrowed_down(self, name: str, label: str, direction: np.ndarray) -> str:
        """Halves the elements that move, as long as one half still disagrees."""
        gradient, places = self._gradients[label], np.flatnonzero(direction)

        def slope_of(some: np.ndarray) -> _Slope | None:
            part = np.zeros(direction.size)
            part[some] = direction.flat[some]
            slope = self._settled_slope(name, gradient, part.reshape(direction.shape))
            return None if slope is None or slope.agrees else slope

        while len(places) > 1:
            half = next((some for some in np.array_split(places, 2) if slope_of(some)), None)
            if half is None:
                return "it differs from them"
            places = half
        slope, place = slope_of(places), [int(i) for i in np.unravel_index(places[0], direction.shape)]
        assert slope is not None
        measured = slope.measured / direction.flat[places[0]]
        return f"it differs: at {place} it is {gradient.flat[places[0]]:.7g}, and they give {measured:.7g}"


def _weighted(weights: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.concatenate(
        [np.ravel(weight * outputs[name])[np.ravel(weight) != 0] for name, weight in weights.items()]
    )


def _norm(*parts: np.ndarray) -> float:
    return float(np.hypot.reduce(np.concatenate([[0.0], *parts])))
