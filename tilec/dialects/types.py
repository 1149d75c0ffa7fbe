"""The types of the tile dialect. A scalar has one of xDSL's built-in types; `i1` is `bool`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from immutabledict import immutabledict
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.abi.variant import TensorClass
from tilec.dialects.layout import Layout
from tilec.dialects.speed import PlainSubclasses
from tilec.dtypes import DType


@dataclass(frozen=True)
class Axis:
    """The extent of the ranges that one `tiles` cuts. Its name is unique in the kernel."""

    name: str
    size: int | None = None  # `size=`, or None where the compiler picks

    def __str__(self) -> str:
        return f"@{self.name}" if self.size is None else f"@{self.name}:{self.size}"


# A constant is always an `int`, never a Size. A Size that comes out negative means an empty axis.
Extent = int | Size | Axis


def extent_from(size: Size) -> int | Size:
    return size if size.constant is None else max(size.constant, 0)


def _print_extents(extents: Sequence[Extent]) -> str:
    texts = (json.dumps(str(e), ensure_ascii=False) if isinstance(e, Size) else str(e) for e in extents)
    return f"[{', '.join(texts)}]"


def _parse_axis(parser: AttrParser) -> Axis:
    name = parser.parse_symbol_name().data
    return Axis(name, parser.parse_integer() if parser.parse_optional_punctuation(":") else None)


def _parse_extent(parser: AttrParser) -> Extent:
    if (number := parser.parse_optional_integer()) is not None:
        return number
    if (text := parser.parse_optional_str_literal()) is None:
        return _parse_axis(parser)
    try:
        return extent_from(Size.parse(text))
    except ValueError as error:
        parser.raise_error(str(error))


def parse_dtype_and_extents(parser: AttrParser) -> tuple[DType, tuple[Extent, ...]]:
    name = parser.parse_identifier()
    if name not in dtypes.BY_NAME:
        parser.raise_error(f"{name} is not an element type")
    extents = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: _parse_extent(parser))
    return dtypes.BY_NAME[name], tuple(extents)


@irdl_attr_definition
class AxisAttr(Data[Axis]):
    """The extent of the ranges that one `tiles` cuts: `#tile.axis<@m>`, or `<@m:64>` with `size=64`."""

    name = "tile.axis"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Axis:
        with parser.in_angle_brackets():
            return _parse_axis(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@irdl_attr_definition
class ExtentsAttr(Data[immutabledict[Extent, int]]):
    """A constant for each of some extents: `#tile.extents<@m = 128, "N" = 4096>`."""

    name = "tile.extents"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> immutabledict[Extent, int]:
        def entry() -> tuple[Extent, int]:
            extent = _parse_extent(parser)
            parser.parse_punctuation("=")
            return extent, parser.parse_integer()

        return immutabledict(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, entry))

    def print_parameter(self, printer: Printer) -> None:
        entries = (f"{_print_extents([extent])[1:-1]} = {size}" for extent, size in self.data.items())
        printer.print_string(f"<{', '.join(entries)}>")


@dataclass(frozen=True)
class Tile:
    dtype: DType
    extents: tuple[Extent, ...]
    layout: Layout | None = None


@irdl_attr_definition
class TileType(Data[Tile], TypeAttribute, metaclass=PlainSubclasses):
    """A value of rank 1 or more that a block holds: `!tile.tile<f32[@m, "N", 128]>`.

    Each extent is a range's axis, an expression over the kernel's sizes, or a constant. `assign-layouts`
    adds a layout, which says which thread holds which element.
    """

    name = "tile.tile"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Tile:
        with parser.in_angle_brackets():
            dtype, extents = parse_dtype_and_extents(parser)
            if not parser.parse_optional_punctuation(","):
                return Tile(dtype, extents)
            try:
                layout = Layout.parse(parser.parse_str_literal())
            except (ValueError, TypeError) as error:
                parser.raise_error(f"not a layout: {error}")
            if layout.shape != extents:
                parser.raise_error(f"the layout is for a tile of {list(layout.shape)}")
            return Tile(dtype, extents, layout)

    def print_parameter(self, printer: Printer) -> None:
        layout = f', "{self.data.layout}"' if self.data.layout else ""
        printer.print_string(f"<{self.data.dtype}{_print_extents(self.data.extents)}{layout}>")


@dataclass(frozen=True)
class Tensor:
    dtype: DType
    shape: tuple[Size, ...]
    known: TensorClass = TensorClass()  # noqa: RUF009 (it is frozen)


@irdl_attr_definition
class TensorType(Data[Tensor], TypeAttribute, metaclass=PlainSubclasses):
    """An array in global memory: `!tile.tensor<bf16["M", "K"]>`.

    `specialize` adds its class, as in `unit 1 align 16 mappable`: the contiguous axis, the alignment in
    bytes, and that TMA can describe it.
    """

    name = "tile.tensor"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Tensor:
        with parser.in_angle_brackets():
            dtype, extents = parse_dtype_and_extents(parser)
            shape = tuple(Size.of(extent) for extent in extents if not isinstance(extent, Axis))
            if len(shape) != len(extents):
                parser.raise_error("a tensor's dimension cannot be a range")
            unit_axis = parser.parse_integer() if parser.parse_optional_keyword("unit") else None
            alignment = parser.parse_integer() if parser.parse_optional_keyword("align") else 1
            mappable = parser.parse_optional_keyword("mappable") is not None
            return Tensor(dtype, shape, TensorClass(unit_axis, alignment, mappable))

    def print_parameter(self, printer: Printer) -> None:
        known = self.data.known
        text = f"{self.data.dtype}{_print_extents([extent_from(size) for size in self.data.shape])}"
        text += f" unit {known.unit_axis}" if known.unit_axis is not None else ""
        text += f" align {known.alignment}" if known.alignment > 1 else ""
        printer.print_string(f"<{text}{' mappable' if known.mappable else ''}>")


_SCALAR_TYPES: Mapping[DType, Attribute] = {
    dtypes.f64: builtin.Float64Type(),
    dtypes.f32: builtin.Float32Type(),
    dtypes.tf32: builtin.FloatTF32Type(),
    dtypes.f16: builtin.Float16Type(),
    dtypes.bf16: builtin.BFloat16Type(),
    dtypes.f8e4m3: builtin.Float8E4M3FNType(),
    dtypes.f8e5m2: builtin.Float8E5M2Type(),
    dtypes.f8e8m0: builtin.Float8E8M0FNUType(),
    dtypes.f4e2m1: builtin.Float4E2M1FNType(),
    dtypes.bool_: builtin.i1,
} | {
    dtype: builtin.IntegerType(
        dtype.bits, builtin.Signedness.SIGNLESS if dtype.kind == "signed" else builtin.Signedness.UNSIGNED
    )
    for dtype in (*dtypes.INTEGERS, dtypes.i4, dtypes.u4)
}
_SCALAR_DTYPES = {scalar: dtype for dtype, scalar in _SCALAR_TYPES.items()}
# A type is slow to hash, and unless it was parsed it is one of these very objects.
_BY_IDENTITY = {id(scalar): dtype for dtype, scalar in _SCALAR_TYPES.items()}


def value_type(dtype: DType, extents: Sequence[Extent] = (), layout: Layout | None = None) -> Attribute:
    """A tile type, or a scalar type where there are no extents."""
    return TileType(Tile(dtype, tuple(extents), layout)) if extents else _SCALAR_TYPES[dtype]


def is_tile(value: SSAValue) -> bool:
    return isinstance(value.type, TileType)


def is_scalar(value: SSAValue) -> bool:
    own = value.type
    return id(own) in _BY_IDENTITY or (not isinstance(own, TileType) and own in _SCALAR_DTYPES)


def dtype_of(value: SSAValue) -> DType:
    """The element type of a scalar, a tile or a tensor."""
    own = value.type
    if dtype := _BY_IDENTITY.get(id(own)):
        return dtype
    return own.data.dtype if isinstance(own, TileType | TensorType) else _SCALAR_DTYPES[own]


def extents_of(value: SSAValue) -> tuple[Extent, ...]:
    return value.type.data.extents if isinstance(value.type, TileType) else ()


def shape_of(value: SSAValue) -> tuple[int, ...]:
    """The extents of a value after `pad-tiles`, when they are all constants."""
    return cast(tuple[int, ...], extents_of(value))


def layout_of(value: SSAValue) -> Layout:
    """The layout of a value after `assign-layouts`. Every thread holds every scalar."""
    if not isinstance(value.type, TileType):
        return Layout(())
    assert value.type.data.layout is not None, "assign-layouts has not run"
    return value.type.data.layout


def tensor_of(value: SSAValue) -> Tensor:
    assert isinstance(value.type, TensorType)
    return value.type.data


def retype(value: SSAValue, new: Attribute) -> None:
    """Changes a type in place. xDSL's own way makes a new value, which would void every analysis."""
    value._type = new  # pyright: ignore[reportPrivateUsage]
