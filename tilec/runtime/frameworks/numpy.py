"""NumPy's arrays."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from tilec.errors import ArgumentError
from tilec.runtime.frameworks.base import POISON, WIDEST_ACCESS, Allocator, Array, Framework
from tilec.runtime.frameworks.strided import Strided


class NumPy(Framework):
    def glance(self, array: np.ndarray) -> tuple[int, Hashable]:
        address = array.ctypes.data
        return address, (array.dtype, array.shape, array.strides, array.flags.writeable, address & 15)

    def describe(self, name: str, array: np.ndarray) -> Array:
        strided = Strided(array.dtype, array.shape, array.strides)
        return Array(strided, array.ctypes.data % WIDEST_ACCESS, array.flags.writeable, self, None)

    def allocator(self, strided: Strided, gpu: int | None) -> Allocator:
        size = math.prod(strided.shape) * strided.dtype.itemsize

        def allocate() -> tuple[Any, int]:
            try:
                spare = np.full(size + WIDEST_ACCESS, 0 if strided.dtype == np.bool_ else POISON, np.uint8)
            except MemoryError:
                raise ArgumentError(f"the host has no memory for a tensor of {size} bytes") from None
            array = np.ndarray(strided.shape, strided.dtype, spare, -spare.ctypes.data % WIDEST_ACCESS)
            return array, array.ctypes.data

        return allocate


NUMPY = NumPy()
