"""Loads whose rows are too short for TMA, such as one scale for each row of a tile, or are ragged.

TMA fetches the aligned 16 bytes that each row lies in, and the threads pick theirs out of the slot.
"""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from tilec.analysis.accesses import VECTOR_BYTES, ends_at_an_edge
from tilec.analysis.polynomials import Polynomials
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import is_tile, shape_of, tensor_of, value_type


def with_whole_rows(load: tile.LoadOp, polynomials: Polynomials) -> tuple[tile.LoadOp, list[SSAValue]] | None:
    """A load of those bytes, and the positions in it of this one's elements."""
    if is_tile(load.base) or load.mask or any(map(is_tile, (*load.starts, load.value))):
        return None
    tensor, indices, shape = tensor_of(load.base), load.indices, shape_of(load.result)
    unit, width = tensor.known.unit_axis, VECTOR_BYTES // tensor.dtype.bytes
    others = [i for i, index in enumerate(indices) if index.axis >= 0 and i != unit]
    if unit is None or len(others) != 1:
        return None
    rows, columns = indices[others[0]], indices[unit]
    count = shape[columns.axis] if columns.axis >= 0 else 1
    is_within = count < width and width % count == 0 and polynomials.bounds(columns.start).divisible_by(count)
    if not is_within or rows.axis == columns.axis or shape[rows.axis] == 1:
        return None
    if columns.axis >= 0 and (
        tile.constant_of(columns.step) != 1 or not ends_at_an_edge(load, unit, polynomials)
    ):
        return None
    builder = Builder.before(load)
    first = builder.map("mul", builder.map("floordiv", columns.start, width), width)
    indices[others[0]], indices[unit] = rows._replace(axis=0), tile.Index(first, builder.constant(1), 1)
    type, lengths = (
        value_type(tensor.dtype, [shape[rows.axis], width]),
        [load.lengths[rows.axis], builder.constant(width)],
    )
    wide = builder.add(tile.LoadOp(load.base, indices, load.value, type, None, lengths))
    number = builder.map("mod", builder.map("floordiv", columns.start, count), width // count)
    within = builder.map("mul", number, count)  # so that its alignment shows
    places = builder.map("add", builder.iota(shape, columns.axis), within) if count > 1 else within
    return wide, [builder.iota(shape, rows.axis), places]


def with_aligned_ends(load: tile.LoadOp, polynomials: Polynomials) -> tuple[tile.LoadOp, SSAValue] | None:
    """For a vector that starts or ends anywhere: a load of one row around it, and its start in that."""
    if is_tile(load.base) or load.mask or any(map(is_tile, (*load.starts, load.value))):
        return None
    tensor, indices, shape = tensor_of(load.base), load.indices, shape_of(load.result)
    unit, width = tensor.known.unit_axis, VECTOR_BYTES // tensor.dtype.bytes
    if unit is None or (own := indices[unit]).axis < 0 or tile.constant_of(own.step) != 1:
        return None
    if (length := shape[own.axis]) != math.prod(shape) or length % width or length == 1:
        return None
    if any(x.axis == own.axis for i, x in enumerate(indices) if i != unit):
        return None
    builder = Builder.before(load)
    first, within = own.start, builder.constant(0)
    if not polynomials.bounds(own.start).divisible_by(width):
        first = builder.map("mul", builder.map("floordiv", own.start, width), width)
        within, length = builder.map("mod", own.start, width), length + width
    indices = [
        own._replace(start=first, axis=0) if i == unit else x._replace(axis=-1) for i, x in enumerate(indices)
    ]
    type = value_type(tensor.dtype, [length])
    return builder.add(
        tile.LoadOp(load.base, indices, load.value, type, None, [builder.constant(length)])
    ), within
