"""The language's float functions in double precision, for `ref`, for constants and for error bounds."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def _on_arrays(function: Callable[[float], float]) -> Callable[[Any], Any]:
    return lambda x: np.asarray(np.frompyfunc(function, 1, 1)(x), np.float64)


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # at a pole, or past the largest float
        return math.inf


_IN_NUMPY = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot copysign power"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in f"{_IN_NUMPY} floor ceil round trunc".split()},
    **{"asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2},
    **{"erf": _on_arrays(math.erf), "erfc": _on_arrays(math.erfc), "lgamma": _on_arrays(_lgamma)},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
}
