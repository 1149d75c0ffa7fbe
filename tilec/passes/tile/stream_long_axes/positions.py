"""One position of a tile that is too long to hold, as in `cumsum(x[:])[N - 1]`, becomes a masked sum."""

from __future__ import annotations

from typing import cast

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.cost.capacity import Capacity
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, extents_of, is_tile


def sum_for_position(load: tile.LoadOp, capacity: Capacity) -> bool:
    """Leaves the load a base of length 1 along that axis. The sum is of bits, so it keeps -0 and NaN."""
    if not is_tile(load.base) or not capacity.is_too_long_to_index(load):
        return False
    extents, dtype, indices = extents_of(load.base), dtype_of(load.base), load.indices
    fixed = [i for i, x in enumerate(indices) if x.axis < 0 and not is_tile(x.start)]
    axis = next((i for i in fixed if isinstance(extents[i], Size)), None)
    if axis is None:
        return False
    builder, wide = Builder.before(load), dtype.wide if dtype.is_float else dtypes.i64
    length = builder.size(cast(Size, extents[axis]), tile.symbols_of(tile.kernel_of(load)))
    integer, (position, step, _) = dtypes.i64 if wide.bits == 64 else dtypes.i32, indices[axis]
    is_meant = builder.map("eq", builder.iota(extents, axis), position)
    bits = builder.map("bitcast", builder.cast(load.base, wide), dtype=integer)
    total = builder.add(tile.ReduceOp("add", builder.map("select", is_meant, bits, 0), axis)).result
    load.operands[0] = builder.cast(builder.map("bitcast", total, dtype=wide), dtype)
    is_inside = builder.map("and", builder.map("ge", position, 0), builder.map("lt", position, length))
    indices[axis] = tile.Index(builder.constant(0), step)
    load.update(builder.all_of([is_inside, *filter(None, [load.mask])]), load.lengths, indices)
    return True
