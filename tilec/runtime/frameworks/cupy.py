"""CuPy's arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from tilec.runtime.frameworks.base import WIDEST_ACCESS, Allocator, Array, Framework
from tilec.runtime.frameworks.strided import Strided


class CuPy(Framework):
    module_name, has_streams = "cupy", True

    @staticmethod
    def owns(cupy: Any, kind: type) -> bool:
        return issubclass(kind, cupy.ndarray)

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def glance(self, array: Any) -> tuple[int, Hashable]:
        address = array.data.ptr
        return address, (self, array.dtype, array.shape, array.strides, array.device.id, address & 15)

    def describe(self, name: str, array: Any) -> Array:
        strided = Strided(array.dtype, array.shape, array.strides)
        return Array(strided, array.data.ptr % WIDEST_ACCESS, True, self, array.device.id)

    def allocator(self, strided: Strided, gpu: int | None) -> Allocator:
        def allocate() -> tuple[Any, int]:
            with self._cupy.cuda.Device(gpu):
                array = self._cupy.empty(strided.shape, strided.dtype)
            return array, array.data.ptr

        return allocate

    def stream_getter(self, gpu: int) -> Callable[[], int]:
        return lambda: self._cupy.cuda.get_current_stream(gpu).ptr
