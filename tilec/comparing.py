"""Whether two runs of a program agree, judged by their results alone. `compare` is public.

Two right answers differ by the rounding of the result, and by the noise of what led to it: sums in another
order, fused multiply-adds, approximate functions, a narrow intermediate that rounds the other way. That
noise follows the size of the terms, not of their sum, so an element near zero is allowed as much of it as
a typical neighbour. An element passes when

    |got - expected|  <=  epsilon(its type) * |expected|  +  noise * (|expected| + typical)

where `typical` is the root mean square of its row or of the whole tensor, whichever is larger.
Integers and truth values must be equal; NaN agrees only with NaN, and an infinity only with itself.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import ArgumentError
from tilec.runtime.frameworks import dtype_like

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

_SUM_NOISE = 512  # epsilons of an arithmetic type: room for sums of many thousand terms
_ROUNDING_NOISE = 4  # epsilons of a narrow type that values pass through on the way
_MOST_NOISE = 0.25  # more than this would pass nearly anything


@dataclass(frozen=True)
class Comparison:
    """True if every element agrees."""

    elements: int
    wrong: int
    worst: tuple[int, ...] | None = (
        None  # the position that uses most of its tolerance; None if all are equal
    )
    got: float = 0
    expected: float = 0
    tolerance: float = 0

    @staticmethod
    def of(got: np.ndarray, used: np.ndarray, expected: np.ndarray, tolerance: np.ndarray) -> Comparison:
        """`used` is the share of its tolerance that each element uses."""
        if not used.any():
            return Comparison(got.size, 0)
        worst = tuple(map(int, np.unravel_index(used.argmax(), used.shape)))
        values = (np.asarray(array)[worst].item() for array in (got, expected, tolerance))
        return Comparison(got.size, int(np.count_nonzero(used > 1)), worst, *values)

    def __bool__(self) -> bool:
        return self.wrong == 0

    def __str__(self) -> str:
        if self.worst is None:
            return f"all {self.elements} elements are equal"
        verdict = (
            f"all {self.elements} elements agree"
            if self
            else f"{self.wrong} of {self.elements} elements differ"
        )
        return (
            f"{verdict}; the worst, at {list(self.worst)}, is {self.got} for {self.expected}, "
            f"with {self.tolerance:.3g} allowed"
        )


def compare(got: np.ndarray, expected: np.ndarray, precision: DType | None = None) -> Comparison:
    """`precision` is the coarsest type on the way to the result: by default its arithmetic type."""
    return Comparison.of(got, *usage(got, expected, precision))


def usage(
    got: np.ndarray, expected: np.ndarray, precision: DType | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The share of its tolerance that each element uses, the expected values, and the tolerances."""
    dtype = dtype_like(expected.dtype)
    if dtype is None or (got.dtype, got.shape) != (expected.dtype, expected.shape):
        raise ArgumentError(
            f"cannot compare {got.dtype}{list(got.shape)} with {expected.dtype}{list(expected.shape)}"
        )
    if dtype.is_float:
        with np.errstate(all="ignore"):
            got, expected = got.astype(np.float64), expected.astype(np.float64)
            tolerance = _tolerance(expected, dtype, max(_noise(precision or dtype.wide), _noise(dtype.wide)))
            equal = (got == expected) | (np.isnan(got) & np.isnan(expected))
            both_finite = np.isfinite(got) & np.isfinite(expected)
            used = np.where(equal, 0, np.where(both_finite, np.abs(got - expected) / tolerance, np.inf))
    else:
        tolerance = np.zeros(expected.shape)
        used = np.where(got == expected, 0, 2 + np.abs(got.astype(np.float64) - expected))
    return used, expected, tolerance


def coarsest_type(module: ModuleOp) -> DType | None:
    """The least precise float that the kernel computes in, or rounds to and then goes on with."""
    from xdsl.ir import BlockArgument

    from tilec.dialects import tile
    from tilec.dialects.types import dtype_of

    def is_final(op: tile.MapOp) -> bool:
        users = [use.operation for use in op.result.uses]
        return all(
            isinstance(user, tile.StoreOp)
            and isinstance(user.base, BlockArgument)
            and not any(isinstance(use.operation, tile.LoadOp) for use in user.base.uses)
            for user in users
        )

    found: set[DType] = set()
    for op in module.walk():
        if (
            isinstance(op, tile.MapOp | tile.DotOp | tile.ScaledDotOp | tile.ReduceOp)
            and dtype_of(op.result).is_float
        ):
            rounds = isinstance(op, tile.MapOp) and op.kind.data == "cast" and not is_final(op)
            found.add(dtype_of(op.result) if rounds else dtype_of(op.result).wide)
        if isinstance(op, tile.DotOp) and dtype_of(op.a) is dtypes.tf32:
            found.add(dtypes.tf32)
    return max(found, key=_noise, default=None)


def _epsilon(dtype: DType) -> float:
    return 2.0**-10 if dtype is dtypes.tf32 else float(ml_dtypes.finfo(dtype.numpy).eps)


def _noise(dtype: DType) -> float:
    return min(_epsilon(dtype) * (_SUM_NOISE if dtype is dtype.wide else _ROUNDING_NOISE), _MOST_NOISE)


def _tolerance(expected: np.ndarray, dtype: DType, noise: float) -> np.ndarray:
    size = np.where(np.isfinite(expected), np.abs(expected), 0)
    if size.size == 0:
        return size
    largest = size.max() or 1.0  # scales the squares, which could overflow
    squares = (size / largest) ** 2
    row = squares.mean(axis=-1, keepdims=True) if size.ndim else squares
    typical = np.sqrt(np.maximum(row, squares.mean())) * largest
    # The functions may flush subnormals, and a narrow type's subnormals are evenly spaced.
    floor = max(
        float(np.finfo(dtype.wide.numpy).tiny), float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal)
    )
    return (_epsilon(dtype) + noise) * size + noise * typical + floor
