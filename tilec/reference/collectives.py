"""Operations along an axis: products, reductions, folds, scans and sorts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilec import dtypes
from tilec.dtypes import DType

Arrays = Sequence[np.ndarray]
Combine = Callable[[Arrays, Arrays], Arrays]  # on the earlier values and the later ones, elementwise

UFUNCS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def dot(a: np.ndarray, b: np.ndarray, result: DType) -> np.ndarray:
    if result.is_integer and a.itemsize == 1:  # exact in f64, where BLAS is far quicker
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(result.numpy)
    if result.is_float:  # BLAS's order depends on an element's place, which f64 hides as a GPU does
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(result.numpy)
    return a.astype(result.numpy, copy=False) @ b.astype(result.numpy, copy=False)


def reduce(kind: str, x: np.ndarray, axis: int, identity: Any) -> np.ndarray:
    # NumPy adds down a column one element at a time, which in f32 would lose more than a GPU's tree does.
    precise = np.float64 if kind == "add" and x.dtype == np.float32 else x.dtype
    total = UFUNCS[kind].reduce(x, axis, precise, keepdims=True, initial=identity).astype(x.dtype)
    if kind in ("min", "max") and x.dtype.kind == "f" and (total == 0).any():  # -0 is below 0
        zero = x.dtype.type(-0.0 if kind == "min" else 0.0)
        has_it = ((x == 0) & (np.signbit(x) == np.signbit(zero))).any(axis, keepdims=True)
        return np.where((total == 0) & has_it, zero, total)
    return total


def fold(combine: Combine, sources: Arrays, empty: Sequence[Any], axis: int) -> Arrays:
    """Combines neighbours, in a tree that keeps their order."""
    rows = [np.moveaxis(x, axis, 0) for x in sources]
    if not len(rows[0]):
        rows = [np.full((1, *x.shape[1:]), value, x.dtype) for x, value in zip(rows, empty)]
    while (length := len(rows[0])) > 1:
        even = length - length % 2
        pairs = combine([x[0:even:2] for x in rows], [x[1:even:2] for x in rows])
        rows = [np.concatenate([paired, x[even:]]) for paired, x in zip(pairs, rows)]
    return [np.moveaxis(x, 0, axis) for x in rows]


def scan(combine: Combine, sources: Arrays, axis: int, reverse: bool) -> Arrays:
    """Hillis and Steele's: each round doubles the reach of every element."""
    direction = -1 if reverse else 1
    rows = [np.moveaxis(x, axis, 0)[::direction] for x in sources]
    reach = 1
    while reach < len(rows[0]):
        joined = combine([x[:-reach] for x in rows], [x[reach:] for x in rows])
        rows = [np.concatenate([x[:reach], tail]) for x, tail in zip(rows, joined)]
        reach *= 2
    return [np.moveaxis(x[::direction], 0, axis) for x in rows]


def sort(x: np.ndarray, dtype: DType, axis: int, descending: bool) -> Arrays:
    keys = x.astype(dtype.wide.numpy)
    if descending:  # flipped twice, so that equals stay in their order
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(keys, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(keys, axis, kind="stable")
    return np.take_along_axis(x, order, axis), order.astype(np.int64)


def tally(digits: np.ndarray, bins: int) -> Arrays:
    counts = np.stack([np.bincount(row, minlength=bins) for row in digits])
    places = np.argsort(np.argsort(digits, kind="stable"))
    earlier = places - np.take_along_axis(np.cumsum(counts, axis=1) - counts, digits, axis=1)
    return counts.astype(np.int32), earlier.astype(np.int32)


def unpacked(packed: np.ndarray) -> np.ndarray:
    """Two f4e2m1 for each byte, low nibble first."""
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1)
    return nibbles.reshape(*packed.shape[:-1], 2 * packed.shape[-1]).view(dtypes.f4e2m1.numpy)


def scaled_dot(a: np.ndarray, a_scale: np.ndarray, b: np.ndarray, b_scale: np.ndarray) -> np.ndarray:
    def scaled(values: np.ndarray, scales: np.ndarray, axis: int) -> np.ndarray:
        block = values.shape[axis] // max(scales.shape[axis], 1)
        return values.astype(np.float32) * np.repeat(scales.astype(np.float32), block, axis)

    return scaled(a, a_scale, 1) @ scaled(b, b_scale, 0)
