"""Takes an axis out of every tile, where an iteration gets just one position of it.

    tile.load … axes=[0, 1, 2] : f32[@b, @m, @n]      ─►      tile.load … axes=[-1, 0, 1] : f32[@m, @n]

An axis of length 1 would be right too, but the fast paths around a GEMM are for matrices.
"""

from __future__ import annotations

from xdsl.dialects.builtin import IntAttr
from xdsl.ir import Operation, SSAValue

from tilec.analysis.slices import axis_of, extents_combined
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.traits import AlongAnAxis, MatrixProduct
from tilec.dialects.types import Extent, dtype_of, extents_of, is_tile, retype, value_type
from tilec.passes.rewriting import replace, values_in


def can_squeeze(root: Operation, extent: Extent) -> bool:
    return not any(
        extent in extents_combined(op)
        or any(extents_of(result).count(extent) > 1 for result in op.results)
        or isinstance(op, tile.Regrouping)
        or (op.has_trait(MatrixProduct) and extent in extents_of(op.results[0])[-2:])
        or (isinstance(op, tile.LoadOp) and extent in extents_of(op.base))
        for op in root.walk()
    )


def squeeze(root: Operation, extent: Extent) -> None:
    ops = list(root.regions[0].walk())
    values = (value for op in root.regions[0].ops for value in values_in(op))
    places = {value: extents_of(value).index(extent) for value in values if extent in extents_of(value)}
    for value in places:
        retype(value, value_type(dtype_of(value), [e for e in extents_of(value) if e != extent]))
    for op in ops:
        main = op.tile if isinstance(op, tile.Access) else next(iter(op.results), None)
        if main is not None and main in places:
            _drop_axis(op, places[main], places)


def _drop_axis(op: Operation, place: int, places: dict[SSAValue, int]) -> None:
    builder = Builder.before(op)

    def lowered(axis: int, gone: int = place) -> int:
        return -1 if axis == gone else axis - (axis > gone)

    def fitted(operand: SSAValue) -> SSAValue:
        """One that was broadcast along the axis loses it too."""
        if operand in places or not is_tile(operand):
            return operand
        return builder.view(operand, [axis for axis in range(len(extents_of(operand))) if axis != place])

    def become(value: SSAValue) -> None:
        places[value] = place
        replace(op, [value])

    if isinstance(op, tile.IotaOp):
        become(builder.constant(0, dtype_of(op.result), extents_of(op.result)))
    elif isinstance(op, tile.ViewOp) and not is_tile(op.source):
        become(builder.add(tile.MapOp("broadcast", [op.source], op.result.type)).result)
    elif isinstance(op, tile.ViewOp):
        axes = [lowered(axis, op.axes.data[place]) for i, axis in enumerate(op.axes.data) if i != place]
        become(builder.add(tile.ViewOp(op.source, axes)).result)
    elif isinstance(op, tile.Access):
        op.operands[len(op.operands) - 1] = fitted(op.value)
        indices = [tile.Index(fitted(start), step, lowered(axis)) for start, step, axis in op.indices]
        op.update(None if op.mask is None else fitted(op.mask), (), indices)
    elif isinstance(op, tile.MapOp):
        op.operands = [fitted(operand) for operand in op.operands]
    elif op.has_trait(AlongAnAxis):
        op.properties["axis"] = IntAttr(lowered(axis_of(op)))
