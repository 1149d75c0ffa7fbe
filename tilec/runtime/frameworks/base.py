"""What the runtime needs of a library of arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilec import dtypes
from tilec.errors import ArgumentError
from tilec.runtime.frameworks.strided import Strided

WIDEST_ACCESS = 16  # bytes; no alignment beyond it makes a difference, and every new array has it
POISON = 0xFF  # bytes of NaN in every float type, so that an element which nothing wrote stands out

Allocator = Callable[[], tuple[Any, int]]  # gives a new row-major array and its address
# Whether the objects are arrays that `describe` finds like some earlier ones, but for their addresses.
Guard = Callable[..., bool]


@dataclass(frozen=True)
class Array:
    """An argument, less its address: all that two calls must share to run the same launches."""

    strided: Strided
    misalignment: int  # the address modulo WIDEST_ACCESS
    writable: bool
    framework: Framework
    gpu: int | None  # the device's ordinal; None for host memory


class Framework:
    has_streams = False  # whether `stream_getter` works
    knows_graphs = False  # whether its allocator reserves for a graph what was freed during the capture
    places_empty_arrays = True  # whether it tells on which GPU an array with no elements is

    def glance(self, array: Any) -> tuple[int, Hashable]:
        """The address, and a cheap key that is equal only where `describe` is. It raises no Error."""
        raise NotImplementedError

    def describe(self, name: str, array: Any) -> Array:
        raise NotImplementedError

    def allocator(self, strided: Strided, gpu: int | None) -> Allocator:
        raise NotImplementedError

    def address(self, array: Any) -> int:
        return self.glance(array)[0]

    def guard(self, arrays: Sequence[Any]) -> Guard | None:
        """A test that is quicker than `glance`, if there is one. Arrays that pass it have `data_ptr()`."""
        return None

    def stream_getter(self, gpu: int) -> Callable[[], int]:
        """A function that gives the calling thread's current stream on that device."""
        raise NotImplementedError

    def hand_over(self, array: Any, gpu: int, stream: int) -> int | None:
        """Before `stream` uses the array: the stream on which its owner works.

        None if that is unknown; the owner has then made `stream` wait for the work that it has begun.
        """
        return self.stream_getter(gpu)()


# tf32 is stored as f32, and the types of 4 bits as pairs in u8, so no array has them.
_BY_ARRAY_TYPE_NAME = {
    dtype.numpy.name: dtype
    for dtype in dtypes.BY_NAME.values()
    if dtype not in (dtypes.tf32, *dtypes.IN_TILES_ALONE)
}


def dtype_like(foreign: object) -> dtypes.DType | None:
    """The language's type for one of NumPy's (which CuPy uses too), PyTorch's or JAX's."""
    if isinstance(foreign, type):
        foreign = np.dtype(foreign) if issubclass(foreign, np.generic) else getattr(foreign, "dtype", None)
    if isinstance(foreign, np.dtype):
        return _BY_ARRAY_TYPE_NAME.get(foreign.name) if foreign.isnative else None
    if type(foreign).__module__ == "torch":
        return _BY_ARRAY_TYPE_NAME.get(str(foreign).removeprefix("torch."))
    return None


def element_type(name: str, foreign: object) -> np.dtype[Any]:
    if (dtype := dtype_like(foreign)) is None:
        raise ArgumentError(f"`{name}` holds {foreign}, which is no type of the language")
    return dtype.numpy
