"""Indexing a tile where it lies, in the threads' registers."""

from __future__ import annotations

from xdsl.dialects.builtin import IntAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def, traits_def
from xdsl.traits import Pure

from tilec.dialects.syntax import Op, check
from tilec.dialects.traits import Forwards
from tilec.dialects.types import TileType, dtype_of, extents_of, is_tile, layout_of, value_type


@irdl_op_definition
class SliceOp(Op):
    """The elements at `position` along `axis`, which keeps a length of 1. Outside the tile, any of them.

    After `lower-collectives` the axis lies within a warp. Where it lies within a thread, `position` may be a
    tile along that axis, and the result then takes the axis from it.
    """

    name = "sm.slice"
    source = operand_def(TileType)
    position = operand_def()
    axis = prop_def(IntAttr)
    result = result_def(TileType)
    traits = traits_def(Pure(), Forwards())

    def __init__(self, source: SSAValue, position: SSAValue, axis: int) -> None:
        assert isinstance(source.type, TileType)
        extents, layout = list(extents_of(source)), source.type.data.layout
        extents[axis] = extents_of(position)[axis] if is_tile(position) else 1
        layout = layout and layout.with_axis(
            axis, layout_of(position).axes[axis] if is_tile(position) else ()
        )
        result = value_type(dtype_of(source), extents, layout)
        super().__init__(
            operands=[source, position], properties={"axis": IntAttr(axis)}, result_types=[result]
        )

    def verify_(self) -> None:
        axis, extents = self.axis.data, list(extents_of(self.source))
        check(0 <= axis < len(extents), "the axis is out of range")
        check(dtype_of(self.position).is_integer, "the position must be an integer")
        extents[axis] = extents_of(self.position)[axis] if is_tile(self.position) else 1
        check(list(extents_of(self.result)) == extents, "the result has the wrong extents")
        if is_tile(self.position):
            check(not layout_of(self.source).thread_digits(axis), "a tile of positions cannot cross threads")
