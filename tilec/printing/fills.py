"""Finds the stages that `temp t: f32[N] = 0` and `out y: f32[N] = 0` stand for."""

from __future__ import annotations

from xdsl.ir import SSAValue

from tilec.abi.sizes import Size
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.types import extents_of, tensor_of

_OF_A_FILL = (
    tile.StageOp,
    tile.GridOp,
    tile.CountOp,
    tile.RangeOp,
    tile.ConstantOp,
    tile.MapOp,
    tile.StoreOp,
)


def filled_by(stage: tile.StageOp, size: ScalarPolynomials) -> tile.StoreOp | None:
    """The one store of a stage that writes a constant to every element of a tensor."""
    stores, grids = ops_in(stage, tile.StoreOp), ops_in(stage, tile.GridOp)
    if len(stores) != 1 or not all(isinstance(op, _OF_A_FILL) for op in stage.walk()):
        return None
    (store,) = stores
    shape = tensor_of(store.base).shape
    if store.mask is not None or tile.constant_of(store.value) is None or store.value.name_hint:
        return None

    def covers(grid: tile.GridOp, index: tile.Index, length: Size) -> bool:
        counter: SSAValue = grid.body.block.args[0]
        if index.axis < 0:
            return index.start is counter and size(grid.count) in (length, Size.call("max", length, 0))
        span, count = index.start.owner, grid.count.owner
        return (
            isinstance(span, tile.RangeOp)
            and isinstance(count, tile.CountOp)
            and (index.start, span.number, tile.constant_of(index.step)) == (span.start, counter, 1)
            and extents_of(store.value)[index.axis] == span.axis.data == count.axis.data
            and [size(x) for x in (span.low, span.high, count.low, count.high)] == [Size.of(0), length] * 2
        )

    return store if len(grids) == len(shape) and all(map(covers, grids, store.indices, shape)) else None
