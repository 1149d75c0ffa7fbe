"""Tensor maps, and the movement of a box between a tensor and a dense array of bytes."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilec.errors import ExecutionError
from tilec.simulator.faults import Fault
from tilec.simulator.formats import F32, FLOATS, U8
from tilec.simulator.memory import Memory

MAP_BYTES = 128
_MAX_RANK = 5
_MAGIC = b"tensormp"
# Magic, address, element bytes, swizzle, rank, rounding; then shape, strides and box, each padded to rank 5.
# In the im2col mode the box has two sides and then the traversal strides, and the corners follow.
_LAYOUT = struct.Struct("<8sQ4H5Q5Q5H?6h")
_CORNER_BITS = {3: 16, 4: 8, 5: 5}  # by the rank; the im2col offsets have as many

Sides = Sequence[tuple[int, int, int]]  # along W, H and D: the lower corner, the upper one, and the stride


def encode_tensor_map(
    address: int,
    element_bytes: int,
    shape: Sequence[int],
    strides_bytes: Sequence[int],
    box: Sequence[int],
    swizzle_bytes: int,
    rounds_to_tf32: bool = False,
    bounding_box: Sides = (),
) -> bytes:
    """The counterpart of `cuTensorMapEncodeTiled`, innermost axis first, with zero fill.

    With a `bounding_box`, of `cuTensorMapEncodeIm2col`: `box` then has the channels and the pixels.
    """

    def require(condition: bool, rule: str) -> None:
        if not condition:
            raise ExecutionError(
                f"invalid tensor map: {rule} (address {address:#x}, shape {list(shape)}, "
                f"strides {list(strides_bytes)}, box {list(box)}, swizzle {swizzle_bytes})"
            )

    rank = len(shape)
    require(1 <= rank <= _MAX_RANK, "the rank must be 1 to 5")
    if bounding_box:
        require(len(bounding_box) == rank - 2, "the bounding box needs a side for each axis of an image")
        require(len(box) == 2 and 1 <= box[1] <= 1024, "a column must have 1 to 1024 pixels")
        limit = 1 << _CORNER_BITS[rank] - 1
        for (lower, upper, stride), extent in zip(bounding_box, shape[1:]):
            require(
                -limit <= min(lower, upper) <= max(lower, upper) < limit, f"a corner must be within {limit}"
            )
            require(lower < extent + upper, "the bounding box must not be empty")
            require(1 <= stride <= 8, "a traversal stride must be 1 to 8")
    else:
        require(len(box) == rank, "the box needs a side for each axis")
    require(len(strides_bytes) == rank - 1, "each axis but the innermost needs a stride")
    require(element_bytes in (1, 2, 4, 8), "an element must have 1, 2, 4 or 8 bytes")
    require(address >= 0 and address % 16 == 0, "the address must be a multiple of 16")
    require(all(1 <= extent <= 2**32 for extent in shape), "each extent must be 1 to 2^32")
    require(all(stride % 16 == 0 for stride in strides_bytes), "each stride must be a multiple of 16")
    require(all(0 <= stride < 2**40 for stride in strides_bytes), "each stride must be 0 to 2^40 - 1")
    require(
        all(1 <= side <= 256 for side in box[: 1 if bounding_box else rank]),
        "each side of the box must be 1 to 256",
    )
    require(swizzle_bytes in (0, 32, 64, 128), "the swizzle must be 0, 32, 64 or 128 bytes")
    row_bytes = box[0] * element_bytes
    require(row_bytes % 16 == 0, "a row of the box must be a multiple of 16 bytes")
    require(not swizzle_bytes or row_bytes <= swizzle_bytes, "a row of the box must fit in the swizzle")
    unused = [0] * (_MAX_RANK - rank)
    axes = [*shape, *unused, element_bytes, *strides_bytes, *unused]
    sides = [*box, *(stride for *_, stride in bounding_box), *unused]
    corners = [*(corner for side in bounding_box for corner in side[:2]), *[0] * 6][:6]
    require(element_bytes == 4 or not rounds_to_tf32, "only f32 is rounded to tf32")
    fields = (address, element_bytes, swizzle_bytes, rank, rounds_to_tf32)
    return _LAYOUT.pack(_MAGIC, *fields, *axes, *sides, bool(bounding_box), *corners).ljust(MAP_BYTES, b"\0")


@dataclass(frozen=True)
class TensorMap:
    """Innermost axis first. That axis is measured in bytes, so that elements need no type."""

    address: int
    element_bytes: int
    swizzle_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    rounds_to_tf32: bool

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box)

    def read_box(self, memory: Memory, corner: Sequence[int]) -> np.ndarray:
        box = np.zeros(self.box[::-1], U8)
        if overlap := self._overlap(memory, corner, self.shape, writing=False):
            in_tensor, in_box = overlap
            box[in_box] = in_tensor
        return self._rounded(box)

    def _rounded(self, box: np.ndarray) -> np.ndarray:
        if self.rounds_to_tf32:
            box = FLOATS["tf32"].encode(box.view(F32)).view(U8)
        return box.reshape(-1)

    def write_box(self, memory: Memory, corner: Sequence[int], data: np.ndarray) -> None:
        if min(corner) < 0:
            raise Fault(f"a TMA store cannot start at the negative coordinates {list(corner)}")
        # The hardware clips in units of 16 bytes, so it overruns a row that ends inside one.
        shape = (-(-self.shape[0] // 16) * 16, *self.shape[1:])
        if overlap := self._overlap(memory, corner, shape, writing=True):
            in_tensor, in_box = overlap
            in_tensor[...] = data.reshape(self.box[::-1])[in_box]

    def _origin(self, corner: Sequence[int]) -> list[int]:
        """The corner, with its column in bytes."""
        if len(corner) != len(self.shape):
            raise Fault(f"{len(corner)} coordinates for a tensor map of rank {len(self.shape)}")
        origin = [corner[0] * self.element_bytes, *corner[1:]]
        if origin[0] % 16:
            raise Fault(
                f"misaligned access: a TMA box starts {origin[0]} bytes into a row, not at a multiple of 16"
            )
        return origin

    def _overlap(
        self, memory: Memory, corner: Sequence[int], shape: Sequence[int], writing: bool
    ) -> tuple[np.ndarray, tuple[slice, ...]] | None:
        """The part of the box that is inside the tensor: a view of the tensor, and slices of the box."""
        origin = self._origin(corner)
        first, last = self.address, self.address
        extents, in_box = [], []
        for start, side, extent, stride in zip(origin, self.box, shape, self.strides):
            low, high = max(start, 0), min(start + side, extent)
            if low >= high:
                return None
            first += low * stride
            last += (high - 1) * stride
            extents.append(high - low)
            in_box.append(slice(low - start, high - start))
        span = memory.nearest(self.address).span(first, last + 1 - first, writing)
        return as_strided(span, extents[::-1], self.strides[::-1]), tuple(in_box[::-1])


@dataclass(frozen=True)
class Im2colMap(TensorMap):
    """Its box is a column of pixels. They step through the bounding box, and then on to the next image."""

    bounding_box: Sides

    def read_pixels(self, memory: Memory, base: Sequence[int], offsets: Sequence[int]) -> np.ndarray:
        if not all(0 <= offset < 1 << _CORNER_BITS[len(self.shape)] for offset in offsets):
            raise Fault(f"the im2col offsets {list(offsets)} do not fit {_CORNER_BITS[len(self.shape)]} bits")
        box = np.zeros(self.box[::-1], U8)
        if overlap := self._pixels_inside(memory, base, offsets, writing=False):
            span, in_span, in_box = overlap
            box[in_box] = span[in_span]
        return self._rounded(box)

    def write_pixels(self, memory: Memory, base: Sequence[int], data: np.ndarray) -> None:
        if min(base) < 0:
            raise Fault(f"a TMA store cannot start at the negative coordinates {list(base)}")
        if any(lower < 0 or upper > 0 for lower, upper, _ in self.bounding_box):
            raise Fault("the bounding box of a TMA store must lie inside the tensor")
        if overlap := self._pixels_inside(memory, base, [0] * len(self.bounding_box), writing=True):
            span, in_span, in_box = overlap
            span[in_span] = data.reshape(self.box[::-1])[in_box]

    def _places(self, base: Sequence[int]) -> list[np.ndarray]:
        """Each pixel's filter base, along every axis but the channels'."""
        places, steps = [], np.arange(self.box[1])
        for start, (lower, upper, stride), extent in zip(base[1:], self.bounding_box, self.shape[1:]):
            if not lower <= start < extent + upper:
                raise Fault(f"the filter base {list(base)} is outside the bounding box")
            # The first line runs from the base, and the others from the lower corner.
            first, whole = (-(-(extent + upper - begin) // stride) for begin in (start, lower))
            lines, within = np.divmod(steps - first, whole)
            places.append(np.where(steps < first, start + steps * stride, lower + within * stride))
            steps = np.where(steps < first, 0, lines + 1)
        return [*places, base[-1] + steps]

    def _pixels_inside(
        self, memory: Memory, base: Sequence[int], offsets: Sequence[int], writing: bool
    ) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, slice]] | None:
        """Some bytes of the tensor, which of them are in the box, and where."""
        column = self._origin(base)[0]
        width = -(-self.shape[0] // 16) * 16 if writing else self.shape[0]
        low, high = max(column, 0), min(column + self.box[0], width)
        places = np.stack(self._places(base), axis=1) + np.array([*offsets, 0])
        (rows,) = np.nonzero(((places >= 0) & (places < self.shape[1:])).all(axis=1))
        if low >= high or not len(rows):
            return None
        starts = places[rows] @ self.strides[1:] + low
        first, size = int(starts.min()), int(np.ptp(starts)) + high - low
        span = memory.nearest(self.address).span(self.address + first, size, writing)
        in_span = (starts - first)[:, None] + np.arange(high - low)
        return span, in_span, (rows, slice(low - column, high - column))


@functools.lru_cache(maxsize=64)
def decode_tensor_map(encoded: bytes) -> TensorMap:
    magic, address, element_bytes, swizzle_bytes, rank, rounds, *axes = _LAYOUT.unpack_from(encoded)
    if magic != _MAGIC:
        raise Fault("the operand does not point at a tensor map")
    shape, strides, box = (axes[start : start + rank] for start in range(0, 3 * _MAX_RANK, _MAX_RANK))
    shape[0] *= element_bytes
    box[0] *= element_bytes
    strides[0] = 1
    is_im2col, *corners = axes[3 * _MAX_RANK :]
    if swizzle_bytes and box[0] != swizzle_bytes:
        raise Fault(f"the simulator does not model rows of {box[0]} bytes in a swizzle of {swizzle_bytes}")
    tensor = address, element_bytes, swizzle_bytes, tuple(shape), tuple(strides)
    if is_im2col:
        return Im2colMap(
            *tensor, tuple(box[:2]), bool(rounds), tuple(zip(corners[::2], corners[1::2], box[2:]))
        )
    return TensorMap(*tensor, tuple(box), bool(rounds))


def swizzle(addresses: np.ndarray, swizzle_bytes: int) -> np.ndarray:
    """Shared addresses with bits 7 and up folded into bits 4 and up: one, two or three of them."""
    if not swizzle_bytes:
        return addresses
    return addresses ^ ((addresses >> 3) & (swizzle_bytes - 16))
