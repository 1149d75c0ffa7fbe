"""The language's float functions in double precision, for `ref`, for constants and for error bounds."""

from __future__ import annotations

import decimal
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

_HALF_LOG_2_PI = Decimal("0.91893853320467274178032973640561763986139747")
_STIRLING = (
    *((1, 12), (-1, 360), (1, 1260), (-1, 1680), (1, 1188), (-691, 360360), (1, 156), (-3617, 122400)),
    *((43867, 244188), (-174611, 125400), (77683, 5796)),
)


def _on_arrays(function: Callable[[float], float]) -> Callable[[Any], Any]:
    return lambda x: np.asarray(np.frompyfunc(function, 1, 1)(x), np.float64)


def _lgamma(x: float) -> float:
    try:
        rough = math.lgamma(x)
    except (ValueError, OverflowError):  # at a pole, or past the largest float
        return math.inf
    return _long_lgamma(x) if abs(rough) < 16 and x not in (1, 2) else rough


def _long_lgamma(x: float) -> float:
    """By Stirling's series from z = 40 on. Python's own has only an absolute error, where terms cancel."""
    with decimal.localcontext(decimal.Context(prec=45)):
        z, product = Decimal(x), Decimal(1)
        while z < 40:
            product, z = product * z, z + 1
        series = sum(Decimal(p) / q / z ** (2 * n + 1) for n, (p, q) in enumerate(_STIRLING))
        return float((z - Decimal("0.5")) * z.ln() - z + _HALF_LOG_2_PI + series - abs(product).ln())


_IN_NUMPY = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot copysign power"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in f"{_IN_NUMPY} floor ceil round trunc".split()},
    **{"asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2},
    **{"erf": _on_arrays(math.erf), "erfc": _on_arrays(math.erfc), "lgamma": _on_arrays(_lgamma)},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
}
