"""Several loads as one, so that a thread fetches each element once."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import IntAttr, i1, i64
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure

from tilec.dialects.syntax import IntsAttr, Op, check
from tilec.dialects.traits import ReadsTensor
from tilec.dialects.types import TensorType, TileType, dtype_of, extents_of, is_tile, tensor_of


@irdl_op_definition
class WindowOp(Op):
    """The taps of a stencil, from a tensor that the stage does not write. `share-loads` makes it.

    Along each axis of `base`, a tap's position is the `starts`, plus the tap's own `offsets`, plus `steps`
    for each place along the tile's axis that `axes` names (-1 for none). On the `clamped` axes it is held
    within `limits`, which are the tensor's shape. What lies outside becomes `fill`. Padding holds anything.

    Unless `wide` is false, aligned runs of `vector` elements lie all inside the tensor or all outside, and
    none is clamped. A thread's first position is `phase` past the start of one. With `pitch`, runs go on
    through the axis before the contiguous one, whose stride is then so many elements.
    """

    name = "tile.window"
    base = operand_def(TensorType)
    fill = operand_def()
    starts = var_operand_def(i64)
    limits = var_operand_def(i64)
    wide = opt_operand_def(i1)
    axes = prop_def(IntsAttr)
    steps = prop_def(IntsAttr)
    offsets = prop_def(IntsAttr)  # tap by tap
    clamped = opt_prop_def(IntsAttr)
    pitch = opt_prop_def(IntAttr)
    vector = prop_def(IntAttr)  # the most, until `assign-layouts`
    phase = opt_prop_def(IntAttr)  # from `assign-layouts`
    taps = var_result_def(TileType)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(Pure(), ReadsTensor())

    def __init__(
        self,
        base: SSAValue,
        fill: SSAValue,
        starts: Sequence[SSAValue],
        limits: Sequence[SSAValue],
        wide: SSAValue | None,
        types: Sequence[Attribute],
        **properties: Attribute | None,
    ) -> None:
        super().__init__(
            operands=[base, fill, starts, limits, wide], properties=properties, result_types=[types]
        )

    @property
    def tap_offsets(self) -> list[tuple[int, ...]]:
        rank = len(self.starts)
        return [self.offsets.data[i : i + rank] for i in range(0, len(self.offsets.data), rank)]

    @property
    def run_axis(self) -> int:
        """The tensor's axis along which threads hold neighbours in memory."""
        return (tensor_of(self.base).known.unit_axis or 0) - (self.pitch is not None)

    def verify_(self) -> None:
        tensor, lists = tensor_of(self.base), (self.starts, self.limits, self.axes.data, self.steps.data)
        rank, unit = len(tensor.shape), tensor.known.unit_axis
        check(rank and {len(x) for x in lists} == {rank}, "each axis needs a start, a limit and a step")
        check(self.taps and len(self.offsets.data) == rank * len(self.taps), "each tap needs its offsets")
        check(len(set(self.result_types)) == 1, "the taps' types differ")
        check(all(axis < len(extents_of(self.taps[0])) for axis in self.axes.data), "an axis is out of range")
        check(dtype_of(self.taps[0]) is dtype_of(self.fill) is tensor.dtype, "element types differ")
        check(not is_tile(self.fill), "`fill` must be a scalar")
        check(self.vector.data.bit_count() == 1, "`vector` must be a power of 2")
        check(self.vector.data == 1 or unit is not None, "a `vector` needs a contiguous axis")
        check(not self.pitch or (unit and self.wide), "`pitch` needs `wide`, and an axis before the unit one")
