"""Which elements an access touches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Position = tuple[Any, Any, int]  # the values of a tile.Index: start, step, axis


class Box:
    """The common case: a slice along each axis of the tile, with no mask. Needs no index arrays."""

    def __init__(self, base: Shape, shape: Shape, positions: Sequence[Position], lengths: Shape) -> None:
        self.shape = shape
        key: list[slice] = []
        places = [slice(0, min(length, extent)) for length, extent in zip(lengths, shape)]
        for size, (start, step, axis) in zip(base, positions):
            start = int(start)
            if axis < 0:
                key.append(slice(start, start + 1) if 0 <= start < size else slice(0, 0))
                continue
            step = int(step)
            first = max(0, -(start // step))
            count = max(0, min(places[axis].stop, -((start - size) // step)) - first)
            places[axis] = slice(first, first + count)
            key.append(slice(start + first * step, start + (first + count) * step, step))
        self._places = (*places, ...)
        self._lengths = tuple(place.stop - place.start for place in places)
        self.is_empty = 0 in self._lengths or any(part.start == part.stop for part in key)
        self.key: Any = (*key, ...)  # indexes the base
        self._order = sorted(range(len(base)), key=lambda i: positions[i][2])  # the base's axes in the tile

    def read(self, base: np.ndarray, fill: Any) -> np.ndarray:
        if self.is_empty:
            return np.full(self.shape, fill, base.dtype)
        found = base[self.key].transpose(self._order).reshape(self._lengths)
        if self._lengths == self.shape:
            return found.copy()
        result = np.full(self.shape, fill, base.dtype)
        result[self._places] = found
        return result

    def write(self, base: np.ndarray, value: np.ndarray) -> None:
        target = base[self.key].transpose(self._order)
        target[...] = np.asarray(value)[self._places].reshape(target.shape)

    def element(self, flags: np.ndarray) -> Shape:
        """The position in the base of the first true flag; `flags` is shaped like `base[key]`."""
        offsets = np.unravel_index(flags.argmax(), flags.shape)
        return tuple(int(part.start + i * (part.step or 1)) for part, i in zip(self.key, offsets))


class Scattered:
    """Any access at all, as one index array for each axis of the base."""

    def __init__(
        self, base: Shape, shape: Shape, positions: Sequence[Position], lengths: Shape, mask: Any
    ) -> None:
        self.shape = shape
        places = np.indices(shape, np.int64, sparse=True)
        self.active = np.full(shape, True if mask is None else mask)
        for place, length in zip(places, lengths):
            self.active &= place < length
        indices = [start + step * places[axis] if axis >= 0 else start for start, step, axis in positions]
        for index, size in zip(indices, base):
            self.active &= (index >= 0) & (index < np.int64(size))
        self.key: Any = tuple(np.broadcast_to(index, shape)[self.active] for index in indices)
        self.is_empty = not self.active.any()
        self._base = base

    def read(self, base: np.ndarray, fill: Any) -> np.ndarray:
        result = np.full(self.shape, fill, base.dtype)
        result[self.active] = base[self.key]
        return result

    def write(self, base: np.ndarray, value: np.ndarray) -> None:
        base[self.key] = np.asarray(value)[self.active]

    def element(self, flags: np.ndarray) -> Shape:
        return tuple(int(index[flags.argmax()]) for index in self.key)

    def turns(self) -> np.ndarray:
        """For each active place, how many before it touch the same element."""
        flat = np.ravel_multi_index(self.key, self._base)
        order = np.argsort(flat, kind="stable")
        turns = np.empty_like(order)
        turns[order] = np.arange(len(flat)) - np.searchsorted(flat[order], flat[order])
        return turns


Selection = Box | Scattered


def is_box(shape: Shape, positions: Sequence[Position]) -> bool:
    axes = [axis for _, _, axis in positions if axis >= 0]
    return (
        all(not start.ndim and (axis < 0 or step > 0) for start, step, axis in positions)
        and len(set(axes)) == len(axes)
        and all(extent == 1 or axis in axes for axis, extent in enumerate(shape))
    )
