"""Constants, positions, and what works on each element alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import IntAttr, StringAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from tilec import dtypes
from tilec.dialects.kinds import MapKind
from tilec.dialects.syntax import IntsAttr, Op, check, check_kind, parse_operand
from tilec.dialects.tile import inline_ptx
from tilec.dialects.traits import Elementwise, Forwards
from tilec.dialects.types import (
    Extent,
    TileType,
    dtype_of,
    extents_of,
    value_type,
)
from tilec.dtypes import DType

Number = bool | int | float

NO_WRAP = "no_wrap"  # the attribute of a comparison whose operands are far from overflow
# The attribute of a map inside a built-in function's approximation: it may be quick, and it makes no step.
SMOOTH = "smooth"
OF_EXP = "of_exp"  # that of an `exp2` that was `exp`, where a scale has hidden its log2(e)
STOP_GRADIENT = "stop_gradient"  # that of a cast to the same type, through which no gradient passes
CLIPS = "clips"  # that of a `max` or `min` of floats whose first operand gets all the gradient at a tie
RUNNING = "running"  # that of a step of an unrolled loop's sum, which nothing looks at before the last
# That of a `field`: the axis along which each two amounts are a multiple of 8, and 4 more. Only a hint.
NIBBLES = "nibbles"
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ANY = "add sub mul neg abs min max"
_INTEGER = "floordiv cdiv mod shl shr udiv urem"  # udiv and urem: operands known to be >= 0 and > 0
_LOGIC = "and or xor not"  # on bool too
_FLOAT = "div fma floor ceil round sqrt"
HAVE_QUICK_FORMS = ("div", "sqrt", "rsqrt", "exp2", "log2")
_F32 = "quick_sqrt quick_rsqrt quick_exp2 quick_log2 quick_reciprocal overflow_f16"
_NATIVE_IN_F32 = ("rsqrt", "exp", "exp2", "log2")
_OF_ONE = "log log1p log10 expm1 sin cos tan asin acos atan sinh cosh tanh sigmoid erf erfc lgamma"
_FUNCTIONS = (*_OF_ONE.split(), "power", "hypot", "atan2")
_FLOORED = ("floor_divide", "remainder")
INLINE_PTX = ("ptx", "asm")
RANDOM = ("rand", "randn")
_EXPANDED = frozenset((*_FUNCTIONS, *_FLOORED, *RANDOM))
_UNARY = {
    *f"neg abs not floor ceil round sqrt cast bitcast broadcast {_F32} {_OF_ONE}".split(),
    *_NATIVE_IN_F32,
}
_WIDE_INTEGERS = (dtypes.i32, dtypes.u32, dtypes.i64, dtypes.u64)
_WIDE_FLOATS = (dtypes.f32, dtypes.f64)

# The kinds of `tile.map`, each with the types that its (last) operand may have.
MAP_KINDS: dict[str, tuple[DType, ...]] = {
    **dict.fromkeys((*_ANY.split(), *COMPARISONS), _WIDE_INTEGERS + _WIDE_FLOATS),
    # The language itself widens 16-bit floats.
    **dict.fromkeys(("add", "sub", "mul"), (*_WIDE_INTEGERS, *_WIDE_FLOATS, dtypes.f16, dtypes.bf16)),
    **dict.fromkeys(_INTEGER.split(), _WIDE_INTEGERS),
    "dot_fp4": (dtypes.i32,),
    "field": (dtypes.i32,),
    **dict.fromkeys(_LOGIC.split(), (*_WIDE_INTEGERS, dtypes.bool_)),
    **dict.fromkeys((*_FLOAT.split(), *_NATIVE_IN_F32, *_FUNCTIONS), _WIDE_FLOATS),
    "fma": (*_WIDE_FLOATS, dtypes.f16, dtypes.bf16),
    **dict.fromkeys(_FLOORED, (dtypes.f64,)),
    **dict.fromkeys(RANDOM, (dtypes.i64,)),
    **dict.fromkeys((*_F32.split(), "quick_div"), (dtypes.f32,)),
    **dict.fromkeys(("select", "cast", "bitcast", "broadcast", *INLINE_PTX), tuple(dtypes.BY_NAME.values())),
}


def arity_of(kind: str) -> int:
    return 1 if kind in _UNARY else 3 if kind in ("select", "fma") else 2


def result_dtype(kind: str, source: DType) -> DType:
    """Of a map that is no cast, from the type of its last operand."""
    return dtypes.bool_ if kind in COMPARISONS else dtypes.f32 if kind in RANDOM else source


def has_expansion(kind: str, source: DType) -> bool:
    """Whether `expand-functions` replaces such a map by others."""
    return kind in _EXPANDED or (source is dtypes.f64 and kind in _NATIVE_IN_F32)


def check_broadcasts(value: SSAValue | None, extents: Sequence[Extent]) -> None:
    own = extents_of(value) if value is not None else ()
    fits = not own or (len(own) == len(extents) and all(a in (1, b) for a, b in zip(own, extents)))
    check(fits, f"extents {list(map(str, own))} do not broadcast to {list(map(str, extents))}")


@irdl_op_definition
class ConstantOp(Op):
    """A scalar, or a tile that holds one value everywhere. A float is rounded to the type on use."""

    name = "tile.constant"
    value = prop_def(StringAttr)
    result = result_def()
    traits = traits_def(Pure(), Elementwise())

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
    traits = traits_def(Pure(), Elementwise())

    def __init__(self, axis: int, type: Attribute) -> None:
        super().__init__(properties={"axis": IntAttr(axis)}, result_types=[type])

    def verify_(self) -> None:
        extents = extents_of(self.result)
        check(0 <= self.axis.data < len(extents), "the axis is out of range")
        check(all(e == 1 for i, e in enumerate(extents) if i != self.axis.data), "other extents must be 1")


@irdl_op_definition
class MapOp(Op):
    """An elementwise operation, a MapKind. Its operands broadcast to its result.

    `cast` is the language's `.to`, `select` its `where`; `broadcast` only broadcasts; `min` and `max`
    pass NaN on; `round` goes to even; `shr` keeps the sign of a signed type. A `bitcast` between u8 and
    f4e2m1 takes or gives the low four bits. `dot_fp4` takes eight f4e2m1 in each operand, and gives four
    times the sum of their products. `overflow_f16` makes infinite what f16 cannot hold.
    `field(word, amount, mask, pattern)` is the 16-bit float with the bits `word >> amount & mask ^ pattern`;
    the last two are constants, and the field lies within the word.

    `tanh`, `erf`, `power` and their like are the language's functions, until `expand-functions`.
    `floor_divide` and `remainder` are `//` and `%` on f64. `rand` and `randn` take the seed and the position.

    `ptx` runs its attribute `text` on all operands but the last, which is its meaning: what the text is
    claimed to give, and what `ref` takes. `expand-functions` drops that operand, leaving an `asm`.

    A kind with a `quick_` twin is exact where the true result is representable; the twin may be 2 ulp off.
    `exp`, `quick_exp2` and `quick_reciprocal` may also take subnormal numbers for 0.
    """

    name = "tile.map"
    of = var_operand_def()
    kind = prop_def(StringAttr)
    result = result_def()
    traits = traits_def(Pure(), Elementwise())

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

    @property
    def is_inline_ptx(self) -> bool:
        return self.kind.data in INLINE_PTX

    @property
    def snippet(self) -> inline_ptx.Snippet:
        text = self.attributes.get(inline_ptx.TEXT)
        if not isinstance(text, StringAttr):
            raise ValueError("it needs the attribute `text`, in ASCII")
        return inline_ptx.parse(text.data, len(self.of) - (self.kind.data == "ptx"))

    def _verify_inline_ptx(self) -> None:
        has_meaning = self.kind.data == "ptx"
        check(len(self.of) > has_meaning, "it needs an operand")
        check(
            not has_meaning or dtype_of(self.of[-1]) is dtype_of(self.result), "its meaning differs in type"
        )
        for dtype in map(dtype_of, (*self.of, self.result)):
            check(
                dtype.bits >= 16 or dtype is dtypes.bool_,
                f"PTX has no register for {dtype}: convert or `bitcast` it",
            )
        try:
            _ = self.snippet
        except ValueError as error:
            raise VerifyException(str(error)) from None

    def verify_(self) -> None:
        check_kind(self.kind, MapKind)
        if self.is_inline_ptx:
            self._verify_inline_ptx()
        elif self.kind.data == "field":
            self._verify_field()
        else:
            self._verify_types()
        for operand in self.of:
            check_broadcasts(operand, extents_of(self.result))

    def _verify_types(self) -> None:
        kind = self.kind.data
        arity = arity_of(kind)
        check(len(self.of) == arity, f"{kind} takes {arity} operands")
        source, result = dtype_of(self.of[-1]), dtype_of(self.result)
        check(source in MAP_KINDS[kind], f"{kind} does not take {source}")
        expected = [dtypes.bool_, source, source] if kind == "select" else [source] * arity
        check([dtype_of(operand) for operand in self.of] == expected, f"{kind} needs operands {expected}")
        if kind == "bitcast":
            is_nibble = {source, result} == {dtypes.u8, dtypes.f4e2m1}
            check(source.bits == result.bits or is_nibble, "bitcast keeps the number of bits")
        elif kind != "cast":
            check(result is result_dtype(kind, source), f"{kind} does not give {result}")

    def _verify_field(self) -> None:
        word, *others = map(dtype_of, self.of)
        check(word.is_integer and word.bits <= 32, "field takes a word of at most 32 bits")
        check(others == [dtypes.i32] * 3, "field takes an amount, a mask and a pattern of i32")
        check(dtype_of(self.result) in (dtypes.f16, dtypes.bf16), "field gives a 16-bit float")


@irdl_op_definition
class ViewOp(Op):
    """Axes reordered. `axes` gives each result axis's source, or -1 for a new one; those left out are 1."""

    name = "tile.view"
    source = operand_def(TileType)
    axes = prop_def(IntsAttr)
    result = result_def()
    traits = traits_def(Pure(), Elementwise(), Forwards())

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


def constant_of(value: SSAValue | None) -> int | float | None:
    return value.owner.number if value is not None and isinstance(value.owner, ConstantOp) else None


def operands_of(value: SSAValue, kind: str) -> Sequence[SSAValue]:
    """The operands of the map of this kind that makes `value`; none if something else makes it."""
    return value.owner.of if isinstance(value.owner, MapOp) and value.owner.kind.data == kind else ()
