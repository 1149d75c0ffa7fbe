"""What moves elements by a fixed rule, so that each can stay in its thread."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import IntAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def, traits_def
from xdsl.traits import Pure

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.dialects.syntax import Op, check
from tilec.dialects.traits import Forwards
from tilec.dialects.types import Extent, TileType, dtype_of, extent_from, extents_of, value_type
from tilec.dtypes import DType

# The attribute of a `tile.load` that indexes a tile as "reshape" or "repeat" would. Only a hint.
REGROUPS = "regroups"
_REPACKINGS = ((dtypes.u8, dtypes.f4e2m1), (dtypes.f4e2m1, dtypes.u8), (dtypes.f4e2m1, dtypes.i32))


class Regrouping(Op):
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure(), Forwards())


@irdl_op_definition
class RepackOp(Regrouping):
    """The language's `bitcast` between widths: the last extent grows or shrinks, lowest bits first.

    It takes unsigned integers, or f4e2m1 to and from u8. Passes may also pack eight f4e2m1 into an i32.
    """

    name = "tile.repack"

    def __init__(self, source: SSAValue, dtype: DType) -> None:
        (*others, last), bits = extents_of(source), dtype_of(source).bits
        assert isinstance(last, int | Size)
        grows = bits > dtype.bits
        size = (
            Size.of(last) * (bits // dtype.bits) if grows else Size.call("floordiv", last, dtype.bits // bits)
        )
        super().__init__(operands=[source], result_types=[value_type(dtype, [*others, extent_from(size)])])

    @property
    def unpacks(self) -> bool:
        return dtype_of(self.result).bits < dtype_of(self.source).bits

    @property
    def packed(self) -> SSAValue:
        return self.source if self.unpacks else self.result

    @property
    def pieces(self) -> SSAValue:
        return self.result if self.unpacks else self.source

    @property
    def ratio(self) -> int:
        """How many pieces each packed element holds."""
        return dtype_of(self.packed).bits // dtype_of(self.pieces).bits

    @property
    def word_type(self) -> DType:
        """In which a packed element can be shifted."""
        return dtypes.u64 if dtype_of(self.packed).bits == 64 else dtypes.u32

    def verify_(self) -> None:
        types = dtype_of(self.source), dtype_of(self.result)
        are_unsigned = types[0].kind == types[1].kind == "unsigned" and self.ratio > 1
        check(are_unsigned or types in _REPACKINGS, "it does not take these types")
        *others, count = extents_of(self.packed)
        pieces = extents_of(self.pieces)
        check(tuple(others) == pieces[:-1], "only the last extent changes")
        if isinstance(count, int) or isinstance(pieces[-1], int):
            check(isinstance(count, int) and pieces[-1] == self.ratio * count, "it keeps the number of bits")


@irdl_op_definition
class RepeatOp(Regrouping):
    """Each element `times` over, along an axis of constant extent."""

    name = "tile.repeat"
    axis = prop_def(IntAttr)
    times = prop_def(IntAttr)

    def __init__(self, source: SSAValue, axis: int, times: int) -> None:
        super().__init__(
            operands=[source],
            properties={"axis": IntAttr(axis), "times": IntAttr(times)},
            result_types=[value_type(dtype_of(source), _repeated(extents_of(source), axis, times))],
        )

    def verify_(self) -> None:
        expected = _repeated(extents_of(self.source), self.axis.data, self.times.data)
        check(extents_of(self.result) == expected, "the result has the wrong extents")


def _repeated(extents: Sequence[Extent], axis: int, times: int) -> tuple[Extent, ...]:
    return tuple(e * times if i == axis and isinstance(e, int) else e for i, e in enumerate(extents))


@irdl_op_definition
class ReshapeOp(Regrouping):
    """The same elements in the same row-major order. Only constant extents change."""

    name = "tile.reshape"

    def __init__(self, source: SSAValue, extents: Sequence[Extent]) -> None:
        super().__init__(operands=[source], result_types=[value_type(dtype_of(source), extents)])

    def verify_(self) -> None:
        check(can_reshape(extents_of(self.source), extents_of(self.result)), "the extents do not agree")


def can_reshape(old: Sequence[Extent], new: Sequence[Extent]) -> bool:
    """Whether the extents that are not constants stay, with as many elements after each."""

    def outline(extents: Sequence[Extent]) -> list[tuple[Extent, int]]:
        return [
            (extent, math.prod(e for e in extents[i:] if isinstance(e, int)))
            for i, extent in enumerate((0, *extents))
            if i == 0 or not isinstance(extent, int)
        ]

    return outline(old) == outline(new)
