"""What works along an axis: products, reductions, scans and sorts."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import IntAttr, StringAttr, UnitAttr
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsTerminator, Pure

from tilec import dtypes
from tilec.dialects.kinds import ReduceKind
from tilec.dialects.syntax import EnumAttr, Op, check, check_kind
from tilec.dialects.tile.elementwise import MAP_KINDS, Number
from tilec.dialects.traits import AlongAnAxis, MatrixProduct
from tilec.dialects.types import (
    TileType,
    dtype_of,
    extents_of,
    value_type,
)
from tilec.dtypes import DType
from tilec.hardware.targets import MmaUnit

FUSED = "fused"  # the attribute of a sum that takes the products before it unrounded, by FMAs
PACKED = "packed"  # that of a maximum or a minimum that compares 16-bit floats in pairs, before their cast
# For each type of scale, how many elements share one, and their types: NVFP4 and MX.
SCALED_FORMATS: dict[DType, tuple[int, tuple[DType, ...]]] = {
    dtypes.f8e4m3: (16, (dtypes.f4e2m1,)),
    dtypes.f8e8m0: (32, (dtypes.f4e2m1, dtypes.f8e4m3, dtypes.f8e5m2)),
}


@irdl_attr_definition
class UnitKindAttr(EnumAttr[MmaUnit]):
    """The instruction that a `tile.dot` runs on."""

    name = "tile.unit"


@irdl_op_definition
class DotOp(Op):
    """`a @ b`, plus `addend`, in the operands' arithmetic type.

    Both have one rank, 2 or more, and the same batch extents; a vector gets an axis of 1 first.
    With `scales`, which only Blackwell gets, it is a `scaled_dot` in which a `u8` is two `f4e2m1`.
    """

    name = "tile.dot"
    a = operand_def(TileType)
    b = operand_def(TileType)
    addend = opt_operand_def(TileType)
    scales = var_operand_def(TileType)
    unit = opt_prop_def(UnitKindAttr)  # the instruction, from `choose-config`
    promoted = opt_prop_def(UnitAttr)  # by `split-products`: no sum that it is added to becomes its addend
    swapped = opt_prop_def(UnitAttr)  # by `choose-config`: it is the transpose of the product as written
    result = result_def(TileType)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(Pure(), MatrixProduct())

    def __init__(
        self, a: SSAValue, b: SSAValue, addend: SSAValue | None = None, scales: Sequence[SSAValue] = ()
    ) -> None:
        result = value_type(
            dtypes.f32 if scales else dtype_of(a).wide, (*extents_of(a)[:-1], extents_of(b)[-1])
        )
        super().__init__(operands=[a, b, addend, scales], result_types=[result])

    @property
    def runs_on(self) -> MmaUnit | None:
        return self.unit.data if self.unit else None

    @property
    def holds_pairs(self) -> bool:
        return bool(self.scales) and dtype_of(self.a) is dtypes.u8

    def verify_(self) -> None:
        a, b = extents_of(self.a), extents_of(self.b)
        check(len(a) == len(b) >= 2 and a[:-2] == b[:-2] and a[-1] == b[-2], "the operands' extents differ")
        check(extents_of(self.result) == (*a[:-1], b[-1]), "the result has the wrong extents")
        wide = dtype_of(self.a).wide
        check(dtype_of(self.b).wide is wide, "element types differ")
        check(dtype_of(self.result) is (dtypes.f32 if self.scales else wide), "the result has the wrong type")
        check(self.addend is None or self.addend.type == self.result.type, "the addend has the wrong type")


@irdl_op_definition
class ScaledDotOp(Op):
    """`a @ b` in f32, each multiplied first by scales that serve `block` elements along the sum.

    The extents are [m, k], [m, k / block], [k, n] and [k / block, n], and the types those of NVFP4 or MX.
    """

    name = "tile.scaled_dot"
    a = operand_def(TileType)
    a_scale = operand_def(TileType)
    b = operand_def(TileType)
    b_scale = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure(), MatrixProduct())

    def __init__(self, a: SSAValue, a_scale: SSAValue, b: SSAValue, b_scale: SSAValue) -> None:
        result = value_type(dtypes.f32, (extents_of(a)[0], extents_of(b)[1]))
        super().__init__(operands=[a, a_scale, b, b_scale], result_types=[result])

    @property
    def block(self) -> int:
        return SCALED_FORMATS[dtype_of(self.a_scale)][0]

    def verify_(self) -> None:
        _, elements = SCALED_FORMATS.get(dtype_of(self.a_scale), (0, ()))
        check(dtype_of(self.a) in elements and dtype_of(self.b) in elements, "there is no such format")
        check(dtype_of(self.a_scale) is dtype_of(self.b_scale), "the scales' types differ")
        check(all(len(extents_of(x)) == 2 for x in (*self.operands, self.result)), "each tile has rank 2")
        (m, n), k = extents_of(self.result), extents_of(self.a)[1]
        blocks = k // self.block if isinstance(k, int) and k % self.block == 0 else None
        expected = [(m, k), (m, blocks), (k, n), (blocks, n)]
        check([extents_of(x) for x in self.operands] == expected, "the operands' extents differ")


def _reduced_type(source: SSAValue, axis: int) -> Attribute:
    return value_type(dtype_of(source), [1 if i == axis else e for i, e in enumerate(extents_of(source))])


@irdl_op_definition
class ReduceOp(Op):
    """Reduces one axis to length 1 by a ReduceKind, in any order; over nothing, to the identity."""

    name = "tile.reduce"
    source = operand_def(TileType)
    kind = prop_def(StringAttr)
    axis = prop_def(IntAttr)
    result = result_def(TileType)
    traits = traits_def(Pure(), AlongAnAxis())

    def __init__(self, kind: str, source: SSAValue, axis: int) -> None:
        super().__init__(
            operands=[source],
            properties={"kind": StringAttr(kind), "axis": IntAttr(axis)},
            result_types=[_reduced_type(source, axis)],
        )

    def verify_(self) -> None:
        check_kind(self.kind, ReduceKind)
        check(dtype_of(self.source) in MAP_KINDS["add"], "the source must have an arithmetic type")
        check(0 <= self.axis.data < len(extents_of(self.source)), "the axis is out of range")
        expected = tuple(1 if i == self.axis.data else e for i, e in enumerate(extents_of(self.source)))
        check(extents_of(self.result) == expected, "the result has the wrong extents")


def identity_of(kind: str, dtype: DType) -> Number:
    """The value that a reduction ignores."""
    if kind in ("add", "mul"):
        return int(kind == "mul")
    least, greatest = (-float("inf"), float("inf")) if dtype.is_float else dtype.limits
    return least if kind == "max" else greatest


@irdl_op_definition
class YieldOp(Op):
    """Ends the combining region of a fold or a scan."""

    name = "tile.yield"
    values = var_operand_def()
    traits = traits_def(IsTerminator(), Pure())

    def __init__(self, values: Sequence[SSAValue]) -> None:
        super().__init__(operands=[values])


@irdl_op_definition
class FoldOp(Op):
    """Reduces one axis of several tiles of equal extents to length 1, in order; over nothing, to `empty`.

    `combine` takes the earlier scalars, then the later ones, and holds only constants and maps.
    """

    name = "tile.fold"
    sources = var_operand_def(TileType)
    empty = var_operand_def()
    axis = prop_def(IntAttr)
    combine = region_def("single_block")
    outputs = var_result_def(TileType)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(Pure(), AlongAnAxis())

    def __init__(
        self, sources: Sequence[SSAValue], empty: Sequence[SSAValue], axis: int, combine: Block
    ) -> None:
        super().__init__(
            operands=[sources, empty],
            properties={"axis": IntAttr(axis)},
            regions=[Region(combine)],
            result_types=[[_reduced_type(source, axis) for source in sources]],
        )


@irdl_op_definition
class ScanOp(Op):
    """An inclusive scan; `combine` is as a fold's. In `reverse`, "earlier" means met earlier.

    After `lower-collectives` its axis lies within a warp.
    """

    name = "tile.scan"
    sources = var_operand_def(TileType)
    axis = prop_def(IntAttr)
    reverse = prop_def(IntAttr)
    chunked = opt_prop_def(UnitAttr)  # from `stream-long-axes`: its loop joins it to the chunks before
    combine = region_def("single_block")
    outputs = var_result_def(TileType)
    traits = traits_def(Pure(), AlongAnAxis())

    def __init__(self, sources: Sequence[SSAValue], axis: int, reverse: bool, combine: Block) -> None:
        super().__init__(
            operands=[sources],
            properties={"axis": IntAttr(axis), "reverse": IntAttr(int(reverse))},
            regions=[Region(combine)],
            result_types=[[source.type for source in sources]],
        )


@irdl_op_definition
class SortOp(Op):
    """A stable sort with NaN largest: the sorted values, and the positions that they came from.

    After `pad-tiles`, what lies past `length` is padding, and stays there.
    """

    name = "tile.sort"
    source = operand_def(TileType)
    length = opt_operand_def()
    axis = prop_def(IntAttr)
    descending = prop_def(IntAttr)
    values = result_def(TileType)
    positions = result_def(TileType)
    traits = traits_def(Pure(), AlongAnAxis())

    def __init__(self, source: SSAValue, axis: int, descending: bool) -> None:
        super().__init__(
            operands=[source, None],
            properties={"axis": IntAttr(axis), "descending": IntAttr(int(descending))},
            result_types=[source.type, value_type(dtypes.i64, extents_of(source))],
        )
