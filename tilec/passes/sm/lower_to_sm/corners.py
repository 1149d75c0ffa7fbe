"""The part of `lower-to-sm` that works out where a TMA box starts, and the operands of the im2col mode."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.analysis.accesses import Box
from tilec.analysis.im2col import Pixels
from tilec.analysis.polynomials import Polynomials
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.tile.structure import configured, stage_of
from tilec.dialects.types import tensor_of

_COORDINATE_LIMIT = 1 << 30  # beyond every tensor that TMA serves, and within its 32 bits


class Corner(NamedTuple):
    """As `sm.fetch` and `sm.store_async` take it."""

    starts: list[SSAValue]
    axes: tuple[int, ...]
    im2col: sm.Im2col | None = None


def corner_of(builder: Builder, access: tile.Access, box: Box, polynomials: Polynomials) -> Corner:
    def coordinate(start: SSAValue) -> SSAValue:
        if not polynomials.bounds(start).within(-_COORDINATE_LIMIT, _COORDINATE_LIMIT):
            start = builder.map("max", builder.map("min", start, _COORDINATE_LIMIT), -_COORDINATE_LIMIT)
        return builder.cast(start, dtypes.i32)

    if not (pixels := box.pixels):
        return Corner(list(map(coordinate, access.starts)), box.tensor_axes)
    starts, shape = list(access.starts), tensor_of(access.base).shape
    for axis, offset in (pixels.offsets | pixels.uniform).items():
        starts[axis] = builder.size(offset, polynomials.symbols)
    for axis in (side.axis for side in pixels.sides if side.axis not in pixels.offsets):
        past_the_end = builder.size(shape[axis], polynomials.symbols)  # TMA must start in the bounding box
        starts[axis] = builder.map("max", builder.map("min", starts[axis], past_the_end), -1)
    axes = (pixels.image_axis, *(side.axis for side in pixels.sides), box.tensor_axes[-1])
    return Corner(list(map(coordinate, starts)), axes, _im2col(builder, access, pixels, polynomials))


def _im2col(builder: Builder, access: tile.Access, pixels: Pixels, polynomials: Polynomials) -> sm.Im2col:
    host = Builder.before(configured(stage_of(access)))
    first = pixels.first or builder.constant(0)
    dtype = dtypes.u32 if polynomials.bounds(first).high <= _COORDINATE_LIMIT else dtypes.u64
    counts = [host.map("max", host.size(side.count, polynomials.symbols), 1) for side in pixels.sides]
    counts = [host.cast(count, dtype) for count in counts]
    reciprocals = [host.map("floordiv", dtype.limits[1], count) for count in counts[-pixels.digits :]]
    strides, lower = zip(*((side.stride, side.lower) for side in pixels.sides))
    return sm.Im2col(builder.cast(first, dtype), counts, reciprocals, strides, lower, pixels.digits)
