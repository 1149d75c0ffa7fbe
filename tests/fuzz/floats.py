"""Recipes for tensors of inexact floats."""

from dataclasses import dataclass, fields

import ml_dtypes
import numpy as np


@dataclass(frozen=True, repr=False)
class Floats:
    """Tensors of one recipe and shape are equal. Rows lie along the last axis."""

    key: int
    kind: str  # one of `_KINDS`
    exponent: int = 0  # of a typical element
    digits: int | None = None  # binary places of the fraction; so few keep sums and products exact
    sign: int = 0  # of every element, unless 0
    mask: tuple[str, float] | None = None  # one of `MASKS`, and its fill; the type's least stands in for less
    has_infinities: bool = False

    def __repr__(self):
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return " ".join(f"{field.name}={value}" for field, value in values if value != field.default)

    def elements(self, dtype, shape, seed):
        rng, limits = np.random.default_rng([seed, self.key]), ml_dtypes.finfo(dtype.numpy)
        largest, flat = float(limits.max), (int(np.prod(shape[:-1])), shape[-1])
        with np.errstate(all="ignore"):
            x = np.broadcast_to(_KINDS[self.kind](rng, flat, limits), flat)
            if self.digits is not None:
                x = np.rint(x * 2.0**self.digits) / 2.0**self.digits
            x = np.clip(np.ldexp(np.abs(x) * self.sign if self.sign else x, self.exponent), -largest, largest)
            infinity = largest if dtype.name == "f8e4m3" else np.inf
            if self.mask:
                pattern, fill = self.mask
                x = np.where(
                    MASKS[pattern](rng, flat), -infinity if fill == -np.inf else max(fill, -largest), x
                )
            if self.has_infinities:
                x = np.where(rng.random(flat) < 0.3 / flat[1], rng.choice([infinity, -infinity], flat), x)
            return x.astype(dtype.numpy).reshape(shape)


def _any_magnitude(rng, shape, limits):
    exponents = rng.integers(limits.minexp - limits.nmant, limits.maxexp, shape)
    return np.ldexp(rng.uniform(1, 2, shape) * rng.choice([1, -1], shape), exponents)


def _edges(rng, shape, limits):
    ends = [float(x) for x in (limits.max, limits.tiny, limits.smallest_subnormal, limits.eps)]
    edges = [*ends, ends[0] / 2, ends[0] ** 0.5, 1 + ends[3], 1 - ends[3] / 2, 0, 0.5, 1, 2]
    return rng.choice(edges, shape) * rng.choice([1, -1], shape)


def _cancelling(rng, shape, limits):
    """Zeros and small whole numbers, and in each row one pair of huge opposites, mostly early and close."""
    rows, length = np.arange(shape[0]), shape[1]
    x = (
        rng.integers(-3, 4, shape)
        * (np.arange(length) >= rng.choice([0, 32, 64, length - 1], (shape[0], 1)))
        * 1.0
    )
    huge = np.ldexp(1.0, rng.integers(limits.maxexp // 2, limits.maxexp - 1, shape[0]))
    first = rng.integers(0, min(length, 8), shape[0])
    x[rows, (first + rng.choice([1, 2, 4, 8, length // 2], shape[0])) % length] = -huge
    x[rows, first] = huge
    return x


def _opposites(rng, shape, limits):
    """Rows that add up to nothing."""
    half = rng.normal(size=(shape[0], shape[1] // 2))
    return rng.permuted(np.hstack([half, -half, np.zeros((shape[0], shape[1] % 2))]), axis=1)


def _normal(rng, shape):
    return rng.normal(size=shape)


_KINDS = {
    "normal": lambda rng, shape, _: _normal(rng, shape),
    "uniform": lambda rng, shape, _: rng.random(shape),
    "spread": lambda rng, shape, _: np.ldexp(_normal(rng, shape), rng.integers(-12, 2, shape)),
    "scaled rows": lambda rng, shape, _: np.ldexp(_normal(rng, shape), rng.integers(-20, 2, (shape[0], 1))),
    "constant rows": lambda rng, shape, _: _normal(rng, (shape[0], 1)),
    "equal rows": lambda rng, shape, _: _normal(rng, (1, shape[1])),
    "near 1": lambda rng, shape, limits: 1 + _normal(rng, shape) * 2.0 ** -rng.integers(2, limits.nmant + 1),
    "rising": lambda rng, shape, _: np.sort(_normal(rng, shape)),
    "sparse": lambda rng, shape, _: rng.choice([1.0, -1.0], shape) * (rng.random(shape) < 1 / max(shape)),
    "opposites": _opposites,
    "whole": lambda rng, shape, _: rng.integers(1, 201, shape) * 1.0,
    "small whole": lambda rng, shape, _: rng.integers(-9, 10, shape) * 1.0,
    "powers": lambda rng, shape, limits: np.ldexp(1.0, rng.integers(limits.minexp, limits.maxexp, shape)),
    "any magnitude": _any_magnitude,
    "edges": _edges,
    "cancelling": _cancelling,
}

MASKS = {
    "scattered": lambda rng, shape: rng.random(shape) < 0.4,
    "rows": lambda rng, shape: rng.random(shape) < rng.choice([0, 0.5, 1], (shape[0], 1)),
    "start": lambda rng, shape: np.arange(shape[1]) < rng.integers(0, shape[1] + 1, (shape[0], 1)),
    "causal": lambda rng, shape: np.arange(shape[1]) >= np.arange(shape[0])[:, None],
}
