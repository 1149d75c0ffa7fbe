"""The arrays of libraries that we do not know, seen through DLPack or the CUDA array interface."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tilec.errors import ArgumentError
from tilec.runtime import driver
from tilec.runtime.frameworks import dlpack
from tilec.runtime.frameworks.base import WIDEST_ACCESS, Allocator, Array, Framework
from tilec.runtime.frameworks.dlpack import Exported
from tilec.runtime.frameworks.numpy import NUMPY
from tilec.runtime.frameworks.strided import Strided

_LEGACY_STREAM = 1  # how both protocols, and the driver too, may spell the default stream


class Foreign(Framework):
    """One protocol; for an array that it has described, also the way to make others of its kind."""

    protocol: str

    def __init__(self, make: Callable[[Strided], Any] | None = None) -> None:
        self._make = make

    def export(self, array: Any) -> Exported:
        raise NotImplementedError

    def glance(self, array: Any) -> tuple[int, Hashable]:
        try:
            address, *rest = self.export(array)
        except Exception:  # `describe` will say why
            return 0, None
        return address, (type(array), *rest, address % WIDEST_ACCESS)

    def describe(self, name: str, array: Any) -> Array:
        try:
            address, strided, writable, gpu = self.export(array)
        except Exception as error:  # the protocols leave its class to the producer
            raise ArgumentError(f"`{name}` cannot be read through {self.protocol}: {error}") from error
        return Array(strided, address % WIDEST_ACCESS, writable, type(self)(_maker_like(array)), gpu)

    def allocator(self, strided: Strided, gpu: int | None) -> Allocator:
        make, hint = self._make, "pass each `out` tensor by keyword"
        if make is None and gpu is None:
            return NUMPY.allocator(strided, None)
        if make is None:
            raise ArgumentError(
                "these arrays have no `__array_namespace__` to make an output with", hint=hint
            )

        def allocate() -> tuple[Any, int]:
            array = make(strided)
            made = self.export(array)
            is_dense = made.strided.view(1 << 60).flags.c_contiguous and made.address % WIDEST_ACCESS == 0
            if not (is_dense and made.writable and made.gpu == gpu and made.strided.dtype == strided.dtype):
                raise ArgumentError(
                    "a new array of this kind is not writable, aligned and row-major", hint=hint
                )
            return array, made.address

        return allocate


def _maker_like(array: Any) -> Callable[[Strided], Any] | None:
    """By the array API standard."""
    if not hasattr(array, "__array_namespace__"):
        return None
    namespace, device = array.__array_namespace__(), array.device

    def make(strided: Strided) -> Any:
        if not hasattr(namespace, strided.dtype.name):
            raise ArgumentError(f"these arrays have no type {strided.dtype.name} to make an output of")
        return namespace.empty(strided.shape, dtype=getattr(namespace, strided.dtype.name), device=device)

    return make


class DLPack(Foreign):
    protocol = "DLPack"

    def export(self, array: Any) -> Exported:
        return dlpack.export(array)

    def hand_over(self, array: Any, gpu: int, stream: int) -> int | None:
        dlpack.capsule_of(array, stream or _LEGACY_STREAM)
        return None


class CudaInterface(Foreign):
    protocol, places_empty_arrays = "`__cuda_array_interface__`", False

    def export(self, array: Any) -> Exported:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise ValueError("it has a mask")
        address, is_read_only = interface["data"]
        strided = Strided.row_major(np.dtype(interface["typestr"]), interface["shape"])
        if interface.get("strides") is not None:
            strided = Strided(strided.dtype, strided.shape, tuple(interface["strides"]))
        gpu = driver.gpu_at(address) if address else driver.opened_device().ordinal
        return Exported(address, strided, not is_read_only, gpu)

    def hand_over(self, array: Any, gpu: int, stream: int) -> int | None:
        return array.__cuda_array_interface__.get("stream")


DLPACK, CUDA_INTERFACE = DLPack(), CudaInterface()
