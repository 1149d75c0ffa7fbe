"""Where a tensor's elements lie in memory, whoever owns it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

# Whether strided arrays meet is NP-complete. Real views take a few steps; past this, assume that they do.
_MOST_OVERLAP_STEPS = 1_000_000


@dataclass(frozen=True)
class Strided:
    """A tensor's elements, relative to the address of the one at position 0."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes

    @staticmethod
    def row_major(dtype: np.dtype[Any], shape: Sequence[int], row_alignment: int = 1) -> Strided:
        strides = [dtype.itemsize] * len(shape)
        for axis in reversed(range(len(shape) - 1)):
            strides[axis] = round_up(strides[axis + 1] * shape[axis + 1], row_alignment)
        return Strided(dtype, tuple(shape), tuple(strides))

    @property
    def is_empty(self) -> bool:
        return math.prod(self.shape) == 0

    @property
    def span(self) -> tuple[int, int]:
        """The offsets of the lowest byte, and of the one after the highest."""
        if self.is_empty:
            return 0, 0
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + self.dtype.itemsize

    def view(self, address: int) -> np.ndarray:
        """The elements at `address`, with no copy. The caller keeps their owner alive."""
        if self.is_empty:
            return np.empty(self.shape, self.dtype)
        interface = {
            "version": 3,
            "data": (address, False),
            "typestr": f"=u{self.dtype.itemsize}",  # the interface has no names for the narrow floats
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(self.dtype)

    def span_view(self, address: int) -> np.ndarray:
        """Every byte of the span, the gaps between elements too."""
        low, high = self.span
        return Strided(np.dtype(np.uint8), (high - low,), (1,)).view(address + low)

    def overlaps(self, other: Strided, distance: int) -> bool:
        """Whether a byte belongs to both, when `other`'s address is `distance` above this one's."""
        # NumPy only does arithmetic on these views, so any address serves that leaves both spans positive.
        address = 1 << 60
        try:
            return np.shares_memory(
                self.view(address),
                other.view(address + distance),
                _MOST_OVERLAP_STEPS,  # pyright: ignore[reportArgumentType]
            )
        except np.exceptions.TooHardError:
            return True

    def overlaps_itself(self) -> bool:
        """Two positions that share memory first differ on some axis; slide them until one is 0 there."""
        if self.is_empty:
            return False
        for axis, (length, stride) in enumerate(zip(self.shape, self.strides)):
            first = Strided(self.dtype, self.shape[axis + 1 :], self.strides[axis + 1 :])
            rest = Strided(self.dtype, (length - 1, *first.shape), self.strides[axis:])
            if first.overlaps(rest, stride):
                return True
        return False


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
