"""The kinds of array that a kernel takes and returns. No framework but NumPy is imported here."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tilec import dtypes
from tilec.errors import ArgumentError
from tilec.runtime.strided import Strided

WIDEST_ACCESS = 16  # bytes; no alignment beyond it makes a difference, and every new array has it
POISON = 0xFF  # bytes of NaN in every float type, so that an element which nothing wrote stands out


@dataclass(frozen=True)
class Array:
    """An argument, less its address: all that two calls must share to run the same launches."""

    strided: Strided
    misalignment: int  # the address modulo WIDEST_ACCESS
    writable: bool
    framework: Framework
    gpu: int | None  # the device's ordinal; None for host memory


class Framework(Protocol):
    def glance(self, array: Any) -> tuple[int, Hashable]:
        """The address, and a cheap key that is equal only where `describe` is. Runs on every call."""
        ...

    def describe(self, name: str, array: Any) -> Array: ...

    def allocator(self, strided: Strided, gpu: int | None) -> Callable[[], tuple[Any, int]]:
        """A function that gives a new row-major array and its address."""
        ...

    def stream_getter(self, gpu: int) -> Callable[[], int]:
        """A function that gives the calling thread's current stream on that device."""
        ...


class NumPy:
    def glance(self, array: np.ndarray) -> tuple[int, Hashable]:
        address = array.ctypes.data
        return address, (array.dtype, array.shape, array.strides, array.flags.writeable, address & 15)

    def describe(self, name: str, array: np.ndarray) -> Array:
        strided = Strided(array.dtype, array.shape, array.strides)
        return Array(strided, array.ctypes.data % WIDEST_ACCESS, array.flags.writeable, self, None)

    def allocator(self, strided: Strided, gpu: int | None) -> Callable[[], tuple[Any, int]]:
        size = math.prod(strided.shape) * strided.dtype.itemsize

        def allocate() -> tuple[Any, int]:
            spare = np.full(size + WIDEST_ACCESS, 0 if strided.dtype == np.bool_ else POISON, np.uint8)
            array = np.ndarray(strided.shape, strided.dtype, spare, -spare.ctypes.data % WIDEST_ACCESS)
            return array, array.ctypes.data

        return allocate

    def stream_getter(self, gpu: int) -> Callable[[], int]:
        raise AssertionError("a NumPy array is never on a GPU")


class PyTorch:
    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def glance(self, array: Any) -> tuple[int, Hashable]:
        try:
            address = array.data_ptr()
            return address, (
                array.dtype,
                array.shape,
                array.stride(),
                array.device,
                array.is_neg(),
                address & 15,
            )
        except RuntimeError:
            return 0, None  # it has no plain memory, as `describe` will say

    def describe(self, name: str, array: Any) -> Array:
        address, key = self.glance(array)
        if key is None or array.is_neg() or array.device.type not in ("cpu", "cuda"):
            raise ArgumentError(
                f"`{name}` is not a plain strided tensor in CPU or CUDA memory",
                hint="sparse, nested, meta and lazily negated tensors are not supported",
            )
        dtype = dtype_like(array.dtype)
        if dtype is None:
            raise ArgumentError(f"`{name}` holds {array.dtype}, which is no type of the language")
        strided = Strided(dtype.numpy, tuple(array.shape), tuple(s * dtype.bytes for s in array.stride()))
        gpu = array.device.index if array.device.type == "cuda" else None
        return Array(strided, address % WIDEST_ACCESS, True, self, gpu)

    def allocator(self, strided: Strided, gpu: int | None) -> Callable[[], tuple[Any, int]]:
        torch, shape = self._torch, strided.shape
        dtype = getattr(torch, strided.dtype.name, None)
        if dtype is None:
            raise ArgumentError(f"PyTorch {torch.__version__} has no type {strided.dtype.name}")
        device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)

        def allocate() -> tuple[Any, int]:
            array = torch.empty(shape, dtype=dtype, device=device)
            return array, array.data_ptr()

        return allocate

    def stream_getter(self, gpu: int) -> Callable[[], int]:
        # The private getter is what PyTorch's own compiler calls; it is 40 times as fast as the public one.
        if raw := getattr(self._torch._C, "_cuda_getCurrentRawStream", None):
            return functools.partial(raw, gpu)
        return lambda: self._torch.cuda.current_stream(gpu).cuda_stream


NUMPY = NumPy()


@functools.lru_cache(maxsize=256)
def framework_of(kind: type) -> Framework | None:
    if issubclass(kind, np.ndarray):
        return NUMPY
    torch = sys.modules.get("torch")
    return PyTorch(torch) if torch is not None and issubclass(kind, torch.Tensor) else None


def describe(name: str, value: object) -> Array:
    if framework := framework_of(type(value)):
        return framework.describe(name, value)
    kind = type(value).__name__
    if hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        raise ArgumentError(
            f"`{name}` is a {type(value).__module__}.{kind}; only NumPy and PyTorch arrays are supported yet",
            hint="torch.from_dlpack(x) and numpy.from_dlpack(x) convert it with no copy",
        )
    raise ArgumentError(f"`{name}` must be a NumPy array or a PyTorch tensor, not {kind}")


# tf32 is stored as f32, and f4e2m1 as pairs in u8, so no array has either type.
_BY_ARRAY_TYPE_NAME = {
    dtype.numpy.name: dtype for dtype in dtypes.BY_NAME.values() if dtype not in (dtypes.tf32, dtypes.f4e2m1)
}


def dtype_like(foreign: object) -> dtypes.DType | None:
    """The language's type for one of NumPy's or PyTorch's."""
    if isinstance(foreign, type) and issubclass(foreign, np.generic):
        foreign = np.dtype(foreign)
    if isinstance(foreign, np.dtype):
        return _BY_ARRAY_TYPE_NAME.get(foreign.name) if foreign.isnative else None
    if type(foreign).__module__ == "torch":
        return _BY_ARRAY_TYPE_NAME.get(str(foreign).removeprefix("torch."))
    return None
