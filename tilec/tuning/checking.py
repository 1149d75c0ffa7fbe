"""Whether a candidate's answer is that of the untuned kernel."""

from __future__ import annotations

import math

import numpy as np

from tilec.comparing import compare
from tilec.dtypes import DType
from tilec.tuning.rig import Tensors

SAMPLE_ELEMENTS = 1 << 19


def difference(got: Tensors, expected: Tensors, precision: DType | None, whole: bool) -> str | None:
    """In words, or None. Unless `whole`, a large tensor that is not equal is judged by some of its rows."""
    for name, right in expected.items():
        bits = f"u{right.dtype.itemsize}"
        if np.array_equal(got[name].view(bits), right.view(bits)):
            continue
        pair = (got[name], right) if whole else (_sample(got[name]), _sample(right))
        if not (comparison := compare(*pair, precision)):
            return f"`{name}` is wrong: {comparison.wrong} of {comparison.elements} elements differ"
    return None


def _sample(array: np.ndarray) -> np.ndarray:
    """The step is odd, to meet every place within a tile. It starts at the end, among the short tiles."""
    if array.size <= SAMPLE_ELEMENTS:
        return array
    rows = array.reshape(-1, array.shape[-1]) if array.ndim > 1 else array
    return rows[:: -(math.ceil(array.size / SAMPLE_ELEMENTS) | 1)]
