"""The tile dialect: what a program means. Its operations are public, for people who write passes.

A kernel is a `func.func` whose attribute `names` names its arguments; size expressions in types use
those names. Its body holds scalar operations, `scf.if`, `scf.for`, requirements, temps and stages.
Inside a stage there may be `scf.while` too. Every `scf.for` has a positive step.

Where an operand is said to *broadcast*, it is a scalar, or a tile of the same rank whose every extent
is the other's or the constant 1. Nothing converts types implicitly.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Self

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DenseArrayBase, IntAttr, StringAttr, i1, i32, i64
from xdsl.ir import Attribute, Block, Dialect, Operation, Region, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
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
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, NoTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from tilec import dtypes
from tilec.dialects.syntax import IntsAttr, Op, TableAttr, parse_operand
from tilec.dialects.types import (
    Axis,
    AxisAttr,
    Extent,
    TensorType,
    TileType,
    dtype_of,
    extents_of,
    tensor_of,
    value_type,
)
from tilec.dtypes import DType

Number = bool | int | float

NO_WRAP = "no_wrap"  # the attribute of a comparison whose operands are far from overflow
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ANY = "add sub mul neg abs min max"
_INTEGER = "floordiv cdiv mod shl shr udiv urem"  # udiv and urem: operands known to be >= 0 and > 0
_LOGIC = "and or xor not"  # on bool too
_FLOAT = "div fma floor ceil round sqrt"
_F32 = "rsqrt exp exp2 log2"
_UNARY = (
    "neg",
    "abs",
    "not",
    "floor",
    "ceil",
    "round",
    "sqrt",
    *_F32.split(),
    "cast",
    "bitcast",
    "broadcast",
)
_WIDE_INTEGERS = (dtypes.i32, dtypes.u32, dtypes.i64, dtypes.u64)
_WIDE_FLOATS = (dtypes.f32, dtypes.f64)

# The kinds of `tile.map`, each with the types that its (last) operand may have.
MAP_KINDS: dict[str, tuple[DType, ...]] = {
    **dict.fromkeys((*_ANY.split(), *COMPARISONS), _WIDE_INTEGERS + _WIDE_FLOATS),
    **dict.fromkeys(_INTEGER.split(), _WIDE_INTEGERS),
    **dict.fromkeys(_LOGIC.split(), (*_WIDE_INTEGERS, dtypes.bool_)),
    **dict.fromkeys(_FLOAT.split(), _WIDE_FLOATS),
    **dict.fromkeys(_F32.split(), (dtypes.f32,)),
    **dict.fromkeys(("select", "cast", "bitcast", "broadcast"), tuple(dtypes.BY_NAME.values())),
}
REDUCE_KINDS = ("add", "mul", "min", "max")
ATOMIC_KINDS = ("add", "min", "max")


def check(condition: object, message: str) -> None:
    if not condition:
        raise VerifyException(message)


def _check_broadcasts(value: SSAValue | None, extents: Sequence[Extent]) -> None:
    own = extents_of(value) if value is not None else ()
    fits = not own or (len(own) == len(extents) and all(a in (1, b) for a, b in zip(own, extents)))
    check(fits, f"extents {list(map(str, own))} do not broadcast to {list(map(str, extents))}")


def argument_names(kernel: func.FuncOp) -> list[str]:
    names = kernel.attributes["names"]
    assert isinstance(names, ArrayAttr)
    return [name.data for name in names.data if isinstance(name, StringAttr)]


@irdl_op_definition
class ConstantOp(Op):
    """A scalar, or a tile that holds one value everywhere. A float is rounded to the type on use."""

    name = "tile.constant"
    value = prop_def(StringAttr)
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, number: Number, type: Attribute) -> None:
        super().__init__(result_types=[type])
        is_float = dtype_of(self.result).is_float
        self.properties["value"] = StringAttr(repr(float(number) if is_float else int(number)))

    @property
    def number(self) -> int | float:
        return float(self.value.data) if dtype_of(self.result).is_float else int(self.value.data)

    def verify_(self) -> None:
        dtype = dtype_of(self.result)
        try:
            fits = self.number is not None and (
                dtype.is_float or dtype.limits[0] <= self.number <= dtype.limits[1]
            )
        except ValueError:
            fits = False
        check(fits, f"{self.value.data} is no {dtype}")


@irdl_op_definition
class IotaOp(Op):
    """0, 1, 2, … along `axis`; every other extent is 1."""

    name = "tile.iota"
    axis = prop_def(IntAttr)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, axis: int, type: Attribute) -> None:
        super().__init__(properties={"axis": IntAttr(axis)}, result_types=[type])

    def verify_(self) -> None:
        extents = extents_of(self.result)
        check(0 <= self.axis.data < len(extents), "the axis is out of range")
        check(all(e == 1 for i, e in enumerate(extents) if i != self.axis.data), "other extents must be 1")


@irdl_op_definition
class MapOp(Op):
    """An elementwise operation, one of MAP_KINDS. Its operands broadcast to its result.

    `cast` is the language's `.to`, `select` its `where`; `broadcast` only broadcasts; `min` and `max`
    pass NaN on; `round` goes to even; `shr` keeps the sign of a signed type.
    """

    name = "tile.map"
    of = var_operand_def()
    kind = prop_def(StringAttr)
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, kind: str, operands: Sequence[SSAValue], type: Attribute) -> None:
        super().__init__(operands=[operands], properties={"kind": StringAttr(kind)}, result_types=[type])

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.kind.data}")
        with printer.in_parens():
            printer.print_list(self.of, printer.print_ssa_value)
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_attribute(self.result.type)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        kind = parser.parse_identifier()
        operands = parser.parse_comma_separated_list(parser.Delimiter.PAREN, lambda: parse_operand(parser))
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        op = cls(kind, operands, parser.parse_type())
        op.attributes |= attributes
        return op

    def verify_(self) -> None:
        kind = self.kind.data
        check(kind in MAP_KINDS, f"there is no kind {kind!r}")
        arity = 1 if kind in _UNARY else 3 if kind in ("select", "fma") else 2
        check(len(self.of) == arity, f"{kind} takes {arity} operands")
        source, result = dtype_of(self.of[-1]), dtype_of(self.result)
        check(source in MAP_KINDS[kind], f"{kind} does not take {source}")
        expected = [dtypes.bool_, source, source] if kind == "select" else [source] * arity
        check([dtype_of(operand) for operand in self.of] == expected, f"{kind} needs operands {expected}")
        if kind == "bitcast":
            check(source.bits == result.bits, "bitcast keeps the number of bits")
        elif kind != "cast":
            check(
                result is (dtypes.bool_ if kind in COMPARISONS else source), f"{kind} does not give {result}"
            )
        for operand in self.of:
            _check_broadcasts(operand, extents_of(self.result))


@irdl_op_definition
class ViewOp(Op):
    """Axes reordered. `axes` gives each result axis's source, or -1 for a new one; those left out are 1."""

    name = "tile.view"
    source = operand_def(TileType)
    axes = prop_def(IntsAttr)
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, source: SSAValue, axes: Sequence[int]) -> None:
        extents = [extents_of(source)[axis] if axis >= 0 else 1 for axis in axes]
        super().__init__(
            operands=[source],
            properties={"axes": IntsAttr(tuple(axes))},
            result_types=[value_type(dtype_of(source), extents)],
        )

    def verify_(self) -> None:
        source, axes = extents_of(self.source), self.axes.data
        check(all(axis < len(source) for axis in axes), "an axis is out of range")
        check(all(e == 1 or axes.count(i) == 1 for i, e in enumerate(source)), "an axis is lost or repeated")
        expected = tuple(source[axis] if axis >= 0 else 1 for axis in axes)
        check(extents_of(self.result) == expected, "the result's extents are not the source's")


class Index(NamedTuple):
    """The position along one axis of a tensor: `start`, plus `step` for each place along the tile's `axis`.

    `start` is an i64 scalar, or for a gather an i64 tile that broadcasts. `step` is an i64 scalar; it is
    ignored where `axis` is -1. (`narrow-indices` may make either i32.)
    """

    start: SSAValue
    step: SSAValue
    axis: int = -1


class Access(Op):
    """An operation on the elements of `base` at an Index for each of its axes, where `mask` holds.

    Positions outside `base` are left alone. After `pad-tiles`, so are the tile's places past `lengths`.
    """

    base = operand_def()
    starts = var_operand_def()
    steps = var_operand_def()
    lengths = var_operand_def()
    mask = opt_operand_def()
    value = operand_def()  # what is written, or a load's fill
    axes = prop_def(IntsAttr)
    vector = opt_prop_def(IntAttr)  # elements that move together along the base's unit axis
    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    def _initialize(
        self,
        base: SSAValue,
        indices: Sequence[Index],
        lengths: Sequence[SSAValue],
        mask: SSAValue | None,
        value: SSAValue,
        results: Sequence[Attribute],
        own_operands: Sequence[SSAValue] = (),
        **properties: Attribute,
    ) -> None:
        starts, steps = [index.start for index in indices], [index.step for index in indices]
        super().__init__(
            operands=[*own_operands, base, starts, steps, lengths, mask, value],
            properties={"axes": IntsAttr(tuple(index.axis for index in indices)), **properties},
            result_types=results,
        )

    def update(
        self, mask: SSAValue | None, lengths: Sequence[SSAValue], indices: Sequence[Index] | None = None
    ) -> None:
        indices = self.indices if indices is None else indices
        starts, steps = [index.start for index in indices], [index.step for index in indices]
        names = [name for name, _ in self.get_irdl_definition().operands]
        groups = [[getattr(self, name)] for name in names[: names.index("starts")]]
        groups += [starts, steps, lengths, [] if mask is None else [mask], [self.value]]
        self.operands = [operand for group in groups for operand in group]
        self.properties["operandSegmentSizes"] = DenseArrayBase.from_list(i32, list(map(len, groups)))
        self.axes = IntsAttr(tuple(index.axis for index in indices))

    @property
    def indices(self) -> list[Index]:
        return [Index(*parts) for parts in zip(self.starts, self.steps, self.axes.data)]

    @property
    def tile(self) -> SSAValue:
        """The tile or scalar that is read or written; it has the access's full extents."""
        return self.results[0] if self.results else self.value

    def verify_(self) -> None:
        extents = extents_of(self.tile)
        rank = len(
            tensor_of(self.base).shape if isinstance(self.base.type, TensorType) else extents_of(self.base)
        )
        check(len(self.starts) == len(self.steps) == len(self.axes.data) == rank, "each axis needs one index")
        check(all(axis < len(extents) for axis in self.axes.data), "an axis is out of range")
        check(len(self.lengths) in (0, len(extents)), "each axis of the tile needs one length")
        check(dtype_of(self.tile) is dtype_of(self.value), "element types differ")
        truncates = (dtype_of(self.base), dtype_of(self.tile)) == (dtypes.f32, dtypes.tf32)
        check(dtype_of(self.tile) is dtype_of(self.base) or truncates, "element types differ")
        check(self.mask is None or dtype_of(self.mask) is dtypes.bool_, "the mask must be bool")
        for operand in (*self.starts, self.mask, self.value):
            _check_broadcasts(operand, extents)


@irdl_op_definition
class LoadOp(Access):
    """Reads a tensor, or indexes a tile. What is left alone becomes `value`, which broadcasts.

    It may read f32 as tf32, for a product to truncate.
    """

    name = "tile.load"
    result = result_def()

    def __init__(
        self,
        base: SSAValue,
        indices: Sequence[Index],
        fill: SSAValue,
        type: Attribute,
        mask: SSAValue | None = None,
        lengths: Sequence[SSAValue] = (),
    ) -> None:
        self._initialize(base, indices, lengths, mask, fill, [type])


@irdl_op_definition
class StoreOp(Access):
    name = "tile.store"

    def __init__(
        self,
        base: SSAValue,
        indices: Sequence[Index],
        value: SSAValue,
        mask: SSAValue | None = None,
        lengths: Sequence[SSAValue] = (),
    ) -> None:
        self._initialize(base, indices, lengths, mask, value, [])


@irdl_op_definition
class AtomicOp(Access):
    """Combines `value` into a tensor by one of ATOMIC_KINDS. Gives the old values, 0 where left alone."""

    name = "tile.atomic"
    kind = prop_def(StringAttr)
    result = result_def()

    def __init__(
        self,
        kind: str,
        base: SSAValue,
        indices: Sequence[Index],
        value: SSAValue,
        mask: SSAValue | None = None,
        lengths: Sequence[SSAValue] = (),
    ) -> None:
        self._initialize(base, indices, lengths, mask, value, [value.type], kind=StringAttr(kind))


@irdl_op_definition
class DotOp(Op):
    """`a @ b`, plus `addend`, in the operands' arithmetic type.

    Both have one rank, 2 or more, and the same batch extents; a vector gets an axis of 1 first.
    """

    name = "tile.dot"
    a = operand_def(TileType)
    b = operand_def(TileType)
    addend = opt_operand_def(TileType)
    unit = opt_prop_def(StringAttr)  # the instruction, from `choose-config`
    result = result_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, a: SSAValue, b: SSAValue, addend: SSAValue | None = None) -> None:
        result = value_type(dtype_of(a).wide, (*extents_of(a)[:-1], extents_of(b)[-1]))
        super().__init__(operands=[a, b, addend], result_types=[result])

    def verify_(self) -> None:
        a, b = extents_of(self.a), extents_of(self.b)
        check(len(a) == len(b) >= 2 and a[:-2] == b[:-2] and a[-1] == b[-2], "the operands' extents differ")
        check(extents_of(self.result) == (*a[:-1], b[-1]), "the result has the wrong extents")
        check(dtype_of(self.a).wide is dtype_of(self.b).wide is dtype_of(self.result), "element types differ")
        check(self.addend is None or self.addend.type == self.result.type, "the addend has the wrong type")


def _reduced_type(source: SSAValue, axis: int) -> Attribute:
    return value_type(dtype_of(source), [1 if i == axis else e for i, e in enumerate(extents_of(source))])


@irdl_op_definition
class ReduceOp(Op):
    """Reduces one axis to length 1 by one of REDUCE_KINDS, in any order; over nothing, to the identity."""

    name = "tile.reduce"
    source = operand_def(TileType)
    kind = prop_def(StringAttr)
    axis = prop_def(IntAttr)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, kind: str, source: SSAValue, axis: int) -> None:
        super().__init__(
            operands=[source],
            properties={"kind": StringAttr(kind), "axis": IntAttr(axis)},
            result_types=[_reduced_type(source, axis)],
        )

    def verify_(self) -> None:
        check(self.kind.data in REDUCE_KINDS, f"there is no kind {self.kind.data!r}")
        check(dtype_of(self.source) in MAP_KINDS[self.kind.data], "the source must have an arithmetic type")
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
    traits = traits_def(Pure())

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
    """An inclusive scan; `combine` is as a fold's. In `reverse`, "earlier" means met earlier."""

    name = "tile.scan"
    sources = var_operand_def(TileType)
    axis = prop_def(IntAttr)
    reverse = prop_def(IntAttr)
    combine = region_def("single_block")
    outputs = var_result_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, sources: Sequence[SSAValue], axis: int, reverse: bool, combine: Block) -> None:
        super().__init__(
            operands=[sources],
            properties={"axis": IntAttr(axis), "reverse": IntAttr(int(reverse))},
            regions=[Region(combine)],
            result_types=[[source.type for source in sources]],
        )


@irdl_op_definition
class SortOp(Op):
    """A stable sort with NaN largest: the sorted values, and the positions that they came from."""

    name = "tile.sort"
    source = operand_def(TileType)
    axis = prop_def(IntAttr)
    descending = prop_def(IntAttr)
    values = result_def(TileType)
    positions = result_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, source: SSAValue, axis: int, descending: bool) -> None:
        super().__init__(
            operands=[source],
            properties={"axis": IntAttr(axis), "descending": IntAttr(int(descending))},
            result_types=[source.type, value_type(dtypes.i64, extents_of(source))],
        )


@irdl_op_definition
class CountOp(Op):
    """How many ranges `tiles(low, high)` has."""

    name = "tile.count"
    low = operand_def(i64)
    high = operand_def(i64)
    axis = prop_def(AxisAttr)
    result = result_def(i64)
    traits = traits_def(Pure())

    def __init__(self, low: SSAValue, high: SSAValue, axis: Axis) -> None:
        super().__init__(operands=[low, high], properties={"axis": AxisAttr(axis)}, result_types=[i64])


@irdl_op_definition
class RangeOp(Op):
    """The range `number` of `tiles(low, high)`, which is never empty.

    Until it runs again, its length is the extent `axis`: so it stands before every tile of that extent,
    there is one for each axis, and it stays even when its results are unused.
    """

    name = "tile.range"
    low = operand_def(i64)
    high = operand_def(i64)
    number = operand_def(i64)
    axis = prop_def(AxisAttr)
    start = result_def(i64)
    stop = result_def(i64)

    def __init__(self, low: SSAValue, high: SSAValue, number: SSAValue, axis: Axis) -> None:
        super().__init__(
            operands=[low, high, number], properties={"axis": AxisAttr(axis)}, result_types=[i64, i64]
        )


@irdl_op_definition
class AssumeOp(Op):
    """Its integer operand, which lies in [`low`, `high`] and is a multiple of `divisor`."""

    name = "tile.assume"
    source = operand_def()
    low = prop_def(IntAttr)
    high = prop_def(IntAttr)
    divisor = prop_def(IntAttr)
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, source: SSAValue, low: int, high: int, divisor: int = 1) -> None:
        properties = {"low": IntAttr(low), "high": IntAttr(high), "divisor": IntAttr(divisor)}
        super().__init__(operands=[source], properties=properties, result_types=[source.type])


@irdl_op_definition
class GridOp(Op):
    """One axis of a grid: runs its body for each number below `count`, in any order.

    A stage's axes nest. Each is the last operation of the block around it, and only scalar operations,
    loads and ranges come before it there.
    """

    name = "tile.grid"
    count = operand_def(i64)
    # From `choose-config`: so many of this axis share each sweep of the next; or long goes with short.
    group = opt_prop_def(IntAttr)
    mirrored = opt_prop_def(IntAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, count: SSAValue) -> None:
        super().__init__(operands=[count], regions=[Region(Block(arg_types=[i64]))])

    def verify_(self) -> None:
        check(isinstance(self.parent_op(), GridOp | StageOp), "a grid axis belongs in a stage")
        check(self.next_op is None, "a grid axis must end its block")


@irdl_op_definition
class StageOp(Op):
    """One GPU launch. Its body may use the scalars and tensors defined before it."""

    name = "tile.stage"
    blocks = opt_operand_def(i64)  # how many to launch, from `schedule-grid`
    label = prop_def(StringAttr)  # the kernel whose text it came from
    # From `choose-config`: the warps that share each tile, each free axis's size, each extent's room.
    warps = opt_prop_def(IntAttr)
    across = opt_prop_def(IntAttr)  # warps side by side on a product's columns, if more than 1
    cluster = opt_prop_def(IntAttr)  # blocks that the warps are spread over, if more than 1
    resident = opt_prop_def(IntAttr)  # blocks to a multiprocessor, where they are persistent
    sizes = opt_prop_def(TableAttr)
    padded = opt_prop_def(TableAttr)
    shared_bytes = opt_prop_def(IntAttr)  # from `plan-shared-memory`
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, label: str) -> None:
        super().__init__(operands=[None], properties={"label": StringAttr(label)}, regions=[Region(Block())])

    @property
    def cluster_size(self) -> int:
        return self.cluster.data if self.cluster else 1

    @property
    def warps_across(self) -> int:
        return self.across.data if self.across else 1

    @property
    def warp_count(self) -> int:
        assert self.warps is not None, "choose-config has not run"
        return self.warps.data


def kernel_of(op: Operation) -> func.FuncOp:
    parent = op.parent_op()
    assert parent is not None, "the operation is in no kernel"
    return parent if isinstance(parent, func.FuncOp) else kernel_of(parent)


def symbols_of(kernel: func.FuncOp) -> dict[str, SSAValue]:
    """Each argument by name, as `specialize` has refined it."""
    symbols: dict[str, SSAValue] = {}
    for name, argument in zip(argument_names(kernel), kernel.args):
        user = argument.get_user_of_unique_use()
        symbols[name] = user.result if isinstance(user, AssumeOp) else argument
    return symbols


def constant_of(value: SSAValue | None) -> int | float | None:
    return value.owner.number if value is not None and isinstance(value.owner, ConstantOp) else None


def operands_of(value: SSAValue, kind: str) -> Sequence[SSAValue]:
    """The operands of the map of this kind that makes `value`; none if something else makes it."""
    return value.owner.of if isinstance(value.owner, MapOp) and value.owner.kind.data == kind else ()


def stages_in(root: Operation) -> list[StageOp]:
    return [op for op in root.walk() if isinstance(op, StageOp)]


@irdl_op_definition
class TempOp(Op):
    """A tensor that lives for this call, with no contents yet."""

    name = "tile.temp"
    label = prop_def(StringAttr)
    result = result_def(TensorType)

    def __init__(self, label: str, type: TensorType) -> None:
        super().__init__(properties={"label": StringAttr(label)}, result_types=[type])


@irdl_op_definition
class RequireOp(Op):
    """Outside stages: the call is refused, before any stage runs, unless the condition holds."""

    name = "tile.require"
    condition = operand_def(i1)
    message = prop_def(StringAttr)

    def __init__(self, condition: SSAValue, message: str) -> None:
        super().__init__(operands=[condition], properties={"message": StringAttr(message)})


@irdl_op_definition
class AssertOp(Op):
    name = "tile.assert"
    condition = operand_def(i1)
    message = prop_def(StringAttr)

    def __init__(self, condition: SSAValue, message: str) -> None:
        super().__init__(operands=[condition], properties={"message": StringAttr(message)})


@irdl_op_definition
class PrintOp(Op):
    """Prints `format`, a `str.format` string with one `{}` for each value."""

    name = "tile.print"
    values = var_operand_def()
    format = prop_def(StringAttr)

    def __init__(self, format: str, values: Sequence[SSAValue]) -> None:
        super().__init__(operands=[values], properties={"format": StringAttr(format)})


@irdl_op_definition
class MessageOp(Op):
    """From `lower-messages`: tells the host how to read the next message of a report, counting from 0."""

    name = "tile.message"
    report = operand_def(TensorType)
    text = prop_def(StringAttr)
    types = prop_def(StringAttr)  # of the printed values' elements, with spaces between
    ranks = prop_def(IntsAttr)

    def __init__(self, report: SSAValue, text: str, values: Sequence[SSAValue]) -> None:
        types = StringAttr(" ".join(dtype_of(value).name for value in values))
        ranks = IntsAttr(tuple(len(extents_of(value)) for value in values))
        super().__init__(
            operands=[report], properties={"text": StringAttr(text), "types": types, "ranks": ranks}
        )


TileDialect = Dialect(
    "tile",
    [
        *(ConstantOp, IotaOp, MapOp, ViewOp, LoadOp, StoreOp, AtomicOp, DotOp, ReduceOp),
        *(YieldOp, FoldOp, ScanOp, SortOp, CountOp, RangeOp, AssumeOp, GridOp, StageOp),
        *(TempOp, RequireOp, AssertOp, PrintOp, MessageOp),
    ],
    [TileType, TensorType, AxisAttr, IntsAttr, TableAttr],
)
