"""What the hardware can do with a tensor's load or store: coalesced, vectorised accesses, and TMA boxes."""

from __future__ import annotations

import math
from typing import NamedTuple

from xdsl.ir import SSAValue

from tilec.abi.sizes import Size
from tilec.abi.variant import NARROW_LIMIT
from tilec.analysis.dataflow import only_multiplied, without_views
from tilec.analysis.im2col import Pixels, counts_pixels, pixels_or_obstacle
from tilec.analysis.polynomials import Polynomials
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.tile.structure import is_mailbox
from tilec.dialects.types import TensorType, dtype_of, extents_of, is_tile, shape_of, tensor_of
from tilec.hardware.targets import LEAST_ASYNC_BYTES

VECTOR_BYTES = 16
TMA_MAX_RANK = 5


def contiguous_axis(access: tile.Access) -> int | None:
    """The axis of the tile along which neighbours are neighbours in memory."""
    if (
        not isinstance(access.base.type, TensorType)
        or (unit := tensor_of(access.base).known.unit_axis) is None
    ):
        return None
    index = access.indices[unit]
    if index.axis >= 0:
        return index.axis
    # A computed index, such as `2 * n.index`, probably moves slowest along its own last axis.
    return next((axis for axis, e in reversed(list(enumerate(extents_of(index.start)))) if e != 1), None)


def channels_of(base: SSAValue) -> int:
    """Of a tensor of pixels or points, whose contiguous axis is constant and short. 0 for any other."""
    if not isinstance(base.type, TensorType) or not (unit := tensor_of(base).known.unit_axis):
        return 0
    count = tensor_of(base).shape[unit].constant or 0
    return count if 1 < count <= tunables.MOST_CHANNELS else 0


def pixel_axis(access: tile.Access) -> int | None:
    """If it takes one channel of neighbouring pixels, the axis of the tile along which they lie."""
    if not channels_of(access.base) or contiguous_axis(access) is not None:
        return None
    start, step, axis = access.indices[(tensor_of(access.base).known.unit_axis or 0) - 1]
    is_a_run = axis >= 0 and not is_tile(start) and tile.constant_of(step) == 1
    return axis if is_a_run and access.axes.data.count(axis) == 1 else None


def run_axis(access: tile.Access) -> int | None:
    """The axis of the tile along which a thread should have neighbours."""
    return contiguous_axis(access) if (axis := pixel_axis(access)) is None else axis


def widest_vector(access: tile.Access, polynomials: Polynomials, is_full: bool = False) -> int:
    """How many elements along the contiguous axis are aligned together and valid together."""
    tensor, axis = tensor_of(access.base), contiguous_axis(access)
    if access.skewed:
        return min(access.skewed.data, VECTOR_BYTES // tensor.dtype.bytes)
    if axis is None or tensor.known.unit_axis is None or is_mailbox(access.base):
        return 1
    index = access.indices[tensor.known.unit_axis]
    if index.axis != axis or tile.constant_of(index.step) != 1 or access.axes.data.count(axis) != 1:
        return 1
    if any(is_tile(x) and extents_of(x)[axis] != 1 for x in (*access.starts, access.mask) if x is not None):
        return 1
    most = max(1, min(tensor.known.alignment, VECTOR_BYTES) // tensor.dtype.bytes)
    length = shape_of(access.tile)[axis] if is_full else polynomials.bounds(access.lengths[axis]).divisor
    return math.gcd(most, polynomials.bounds(index.start).divisor, length)


def is_dense(access: tile.Access) -> bool:
    """Whether each axis of its tile runs along one axis of the base, in steps of 1."""
    walked = [index for index in access.indices if index.axis >= 0]
    return (
        not any(map(is_tile, access.starts))
        and all(tile.constant_of(index.step) == 1 for index in walked)
        and len({index.axis for index in walked}) == len(walked)
        and all(e == 1 or axis in access.axes.data for axis, e in enumerate(extents_of(access.tile)))
    )


def stays_inside(access: tile.Access, tensor_axis: int, polynomials: Polynomials) -> bool:
    """Whether, once padded, it cannot leave the tensor along an axis: as `x[:]`, or `x[n]` in a loop."""
    if access.inside and tensor_axis in access.inside.data:
        return True
    index, dimension = access.indices[tensor_axis], tensor_of(access.base).shape[tensor_axis]
    if index.axis < 0 or is_tile(index.start) or tile.constant_of(index.step) != 1:
        return False
    stop = access.lengths[index.axis]
    if tile.constant_of(index.start) != 0:
        terms = tile.operands_of(stop.owner.source if isinstance(stop.owner, tile.AssumeOp) else stop, "sub")
        if not terms or terms[1] is not index.start or polynomials.bounds(index.start).low < 0:
            return False
        stop = terms[0]
    if polynomials.bounds(stop).high <= polynomials.bound(dimension).low:
        return True
    limits = (stop, *tile.operands_of(stop, "min"))
    return any(all(size in (dimension, Size.of(0)) for (size,) in polynomials.cases(x)) for x in limits)


class Box(NamedTuple):
    """A rectangle, or one row, that TMA can move; its columns are contiguous."""

    tensor_axes: tuple[int, ...]  # for the rows and for the columns
    tile_axes: tuple[int, ...]
    pixels: Pixels | None = None  # in the im2col mode its rows are these, and wrap round to further axes


def box_of(access: tile.Access, polynomials: Polynomials, rank: int = 2) -> Box | None:
    found = box_or_obstacle(access, polynomials, rank)
    return found if isinstance(found, Box) else None


def box_or_obstacle(access: tile.Access, polynomials: Polynomials, rank: int = 2) -> Box | str:
    """The box, or else why there is none, in words for `tilec explain`."""
    if not isinstance(access.base.type, TensorType):
        return "it indexes a tile"
    tensor, indices = tensor_of(access.base), access.indices
    unit, running = tensor.known.unit_axis, [i for i, index in enumerate(indices) if index.axis >= 0]
    pixels = None
    if any(map(counts_pixels, indices)):
        if rank != 2 or unit not in running or counts_pixels(indices[unit]):
            is_computed = any(map(is_tile, access.starts))
            return "its positions are computed, not ranges" if is_computed else "it has a step other than 1"
        if isinstance(pixels := pixels_or_obstacle(access, unit, polynomials), str):
            return pixels
    elif len(running) != rank or len({indices[i].axis for i in running}) != rank:
        return "it is not a rectangle of two axes" if rank == 2 else "it is not one row"
    if access.mask is not None:
        return "it has a mask"
    if unit is None or unit not in running:
        return "none of its axes is contiguous in the tensor"
    if len(indices) > TMA_MAX_RANK:
        return f"the tensor has more than {TMA_MAX_RANK} axes"
    if not tensor.known.mappable:
        if tensor.known.alignment < VECTOR_BYTES:
            return f"the tensor's address or a stride is no multiple of {VECTOR_BYTES} bytes"
        return "the tensor may be empty, or a stride is zero, negative or too large"
    if any(polynomials.bound(size).high > NARROW_LIMIT for size in tensor.shape):
        return f"an axis of the tensor may be longer than {NARROW_LIMIT}"
    if not polynomials.bounds(indices[unit].start).divisible_by(VECTOR_BYTES // tensor.dtype.bytes):
        return f"its first column may not be at a multiple of {VECTOR_BYTES} bytes"
    if pixels:
        return Box((pixels.sides[-1].axis, unit), (pixels.tile_axis, indices[unit].axis), pixels)
    tensor_axes = (*(axis for axis in running if axis != unit), unit)
    return Box(tensor_axes, tuple(indices[axis].axis for axis in tensor_axes))


def ends_at_an_edge(access: tile.Access, tensor_axis: int, polynomials: Polynomials) -> bool:
    """Whether the valid part always reaches the tile's edge or the tensor's, where TMA clips by itself."""
    start, _, axis = access.indices[tensor_axis]
    edge = tensor_of(access.base).shape[tensor_axis]
    box = box_of(access, polynomials) if any(map(counts_pixels, access.indices)) else None
    if box and box.pixels and tensor_axis == box.tensor_axes[0]:
        start, axis, edge = box.pixels.first, box.pixels.tile_axis, box.pixels.edge
    length: SSAValue = access.lengths[axis]
    padded, never_empty = shape_of(access.tile)[axis], polynomials.bounds(length).low > 0
    return all(
        (never_empty and polynomials.bound(case).divisible_by(padded))
        or (edge is not None and polynomials.bound(sum(first, case) - edge).low >= 0)
        for case, *first in polynomials.cases(length, *filter(None, [start]))
    )


def piece_bytes(access: tile.Access) -> int:
    """The most of a tensor that one instruction can move."""
    each = dtype_of(access.base).bytes
    return each if contiguous_axis(access) is None else max(each, tensor_of(access.base).known.alignment)


def passes_through_registers(operand: SSAValue) -> bool:
    """On its way from a tensor to shared memory, since no asynchronous copy moves so little."""
    load = without_views(operand).owner
    return (
        isinstance(load, tile.LoadOp)
        and not is_tile(load.base)
        and piece_bytes(load) < LEAST_ASYNC_BYTES
        and only_multiplied(load.result)
    )
