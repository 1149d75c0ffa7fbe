"""Loads whose rows are too short for TMA, such as one scale for each row of a tile.

TMA fetches the aligned 16 bytes that each row lies in, and the threads pick theirs out of the slot.
"""

from __future__ import annotations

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
