"""The true functions of frontend/elementary.tile, each with the error that the manual allows it."""

from __future__ import annotations

import numpy as np

from tilec import dtypes
from tilec.dtypes import DType
from tilec.reference.bounds.arithmetic import absolute
from tilec.reference.bounds.intervals import Interval, corners, either, hull, rounded, unit
from tilec.reference.functions import FUNCTIONS

# In f32 and in f64 alike.
ULPS = {
    **{"expm1": 3, "sinh": 4, "cosh": 3, "log10": 3, "hypot": 4, "erfc": 8, "lgamma": 1},
    **{"atan": 4, "atan2": 6, "asin": 6, "acos": 6},
}
# Those whose f32 forms have bounds of their own.
ULPS_IN_F64 = dict.fromkeys(
    ("rsqrt", "exp", "exp2", "log", "log2", "log1p", "tanh", "sigmoid", "erf", "lgamma"), 4
)
_LEAST_GAMMA_AT = 1.4616321449683623


def bounded(kind: str, dtype: DType, *operands: Interval) -> Interval:
    function, is_lost = FUNCTIONS[kind], either(x.is_anything for x in operands)
    x, *others = map(absolute, operands) if kind in ("cosh", "hypot") else operands
    found = corners(function, x, *others) if others else hull(function(x.low), function(x.high))
    if kind == "atan2":  # it jumps at the negative axis
        is_near = (x.low <= 0) & (x.high >= 0) & (others[0].low <= 0)
        is_lost = is_lost | is_near & ~(x.is_point & others[0].is_point)
    elif kind == "lgamma":  # it is convex between its poles
        found = hull(found.low, found.high, function(np.clip(_LEAST_GAMMA_AT, x.low, x.high)))
        is_lost = is_lost | (x.low < 0) & ~x.is_point
    error = (ULPS | ULPS_IN_F64 if dtype is dtypes.f64 else ULPS)[kind] * 2 * unit(dtype)
    if kind == "lgamma" and dtype is dtypes.f64:  # its terms cancel at the zeros between its poles
        room = np.where(x.low < 0, error, 0)
        found = Interval(found.low - room, found.high + room)
    return rounded(found, dtype, error, mark=x.low).or_anything(is_lost)
