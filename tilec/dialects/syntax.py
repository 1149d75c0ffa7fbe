"""One textual form for all our operations, derived from their definitions:

    %t = tile.load %x, %zero starts(%i, %j) steps(%one, %one) axes=[0, 1] : !tile.tile<f32[@m, @n]>

First the plain operands, then each optional or variadic group under its name, the properties, any
other attributes, the regions, and the result types.
"""

from __future__ import annotations

import functools
import typing
from collections.abc import Iterator
from enum import StrEnum
from typing import Self, TypeVar
from urllib.parse import quote, unquote

from xdsl.dialects.builtin import BytesAttr, FileLineColLoc, IntAttr, StringAttr
from xdsl.ir import Attribute, Data, Operation, SSAValue
from xdsl.irdl import IRDLOperation, VariadicDef, irdl_attr_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from tilec.dialects.speed import PlainSubclasses, in_program_order
from tilec.errors import Place

KindT = TypeVar("KindT", bound=StrEnum)


@irdl_attr_definition
class IntsAttr(Data[tuple[int, ...]]):
    """A list of integers. As a property it is written `[0, 1]`."""

    name = "tile.ints"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[int, ...]:
        return tuple(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parser.parse_integer))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(map(str, self.data))}>")


class EnumAttr(Data[KindT]):
    """A member of an enum. As a property it is written as a string."""

    @classmethod
    def kinds(cls) -> type[KindT]:
        return typing.get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]

    @classmethod
    def of(cls, name: str) -> Self:
        if name not in list(kinds := cls.kinds()):
            raise ValueError(f"{name!r} is not one of {', '.join(kinds)}")
        return cls(kinds(name))

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> KindT:
        with parser.in_angle_brackets():
            return cls.of(parser.parse_str_literal()).data

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f'<"{self.data}">')


def check_kind(kind: StringAttr, kinds: type[StrEnum]) -> None:
    """For the kinds that users' passes read and assign, which are therefore plain strings in the IR."""
    check(kind.data in list(kinds), f"there is no kind {kind.data!r}")


def check(condition: object, message: str) -> None:
    if not condition:
        raise VerifyException(message)


@functools.lru_cache(maxsize=256)
def _escaped(file: str) -> str:
    """As in a URL, what xDSL could not print or parse back, such as the bytes of a name that is not UTF-8."""
    return "".join(
        c if c.isprintable() and c not in '%"\\' else quote(c, errors="surrogatepass") for c in file
    )


def _unescaped(file: str) -> str:
    try:
        return unquote(file, errors="surrogatepass")
    except UnicodeDecodeError:  # IR that was written by hand
        return file


def location_of(place: Place) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(_escaped(place.file)), IntAttr(place.line), IntAttr(place.column))


def place_of(op: Operation | None) -> Place | None:
    """Where an operation, or else the nearest one around it, came from."""
    while op is not None:
        if isinstance(location := op.location, FileLineColLoc):
            return Place(_unescaped(location.filename.data), location.line.data, location.column.data)
        op = op.parent_op()
    return None


def parse_operand(parser: Parser) -> SSAValue:
    """Our operands carry no type in the text, since each is defined before its use."""
    operand = parser.parse_unresolved_operand()
    defined = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(defined):
        parser.raise_error("this value is not defined here", operand.span)
    return defined[operand.index]


class Op(IRDLOperation, metaclass=PlainSubclasses):
    """The base of our operations."""

    def walk(self, *, reverse: bool = False, region_first: bool = False) -> Iterator[Operation]:
        if reverse or region_first:
            return super().walk(reverse=reverse, region_first=region_first)
        return in_program_order(self)

    def print(self, printer: Printer) -> None:
        groups = self.get_irdl_definition().operands
        if plain := [getattr(self, name) for name, group in groups if not isinstance(group, VariadicDef)]:
            printer.print_string(" ")
            printer.print_list(plain, printer.print_ssa_value)
        for name, group in groups:
            values = getattr(self, name)
            if isinstance(group, VariadicDef) and values:
                printer.print_string(f" {name}")
                with printer.in_parens():
                    printer.print_list(
                        [values] if isinstance(values, SSAValue) else values, printer.print_ssa_value
                    )
        for name in self.get_irdl_definition().properties:
            if name in self.properties and name != "operandSegmentSizes":
                printer.print_string(f" {name}=")
                _print_property(printer, self.properties[name])
        printer.print_op_attributes(self.attributes, print_keyword=True)
        for region in self.regions:
            printer.print_string(" ")
            printer.print_region(region)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        definition = cls.get_irdl_definition()
        operands: dict[str, SSAValue | list[SSAValue]] = {}
        for name in (name for name, group in definition.operands if not isinstance(group, VariadicDef)):
            if operands:
                parser.parse_punctuation(",")
            operands[name] = parse_operand(parser)
        for name in (name for name, group in definition.operands if isinstance(group, VariadicDef)):
            operands[name] = []
            if parser.parse_optional_keyword(name):
                operands[name] = parser.parse_comma_separated_list(
                    parser.Delimiter.PAREN, lambda: parse_operand(parser)
                )
        properties: dict[str, Attribute] = {}
        for name, declared in definition.properties.items():
            if parser.parse_optional_keyword(name):
                parser.parse_punctuation("=")
                properties[name] = _parse_property(parser, getattr(declared.constr, "attr", object))
        attributes = parser.parse_optional_attr_dict_with_keyword()
        regions = [parser.parse_region() for _ in definition.regions]
        types: list[Attribute] = []
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        variadic_results = any(isinstance(group, VariadicDef) for _, group in definition.results)
        try:
            return cls.build(
                operands=[operands[name] for name, _ in definition.operands],
                result_types=[types] if variadic_results else types,
                properties=properties,
                attributes=attributes.data if attributes else None,
                regions=regions,
            )
        except ValueError as error:
            parser.raise_error(str(error))


def _print_property(printer: Printer, value: Attribute) -> None:
    if isinstance(value, IntAttr):
        printer.print_string(str(value.data))
    elif isinstance(value, IntsAttr):
        printer.print_string(str(list(value.data)))
    else:
        printer.print_attribute(StringAttr(str(value.data)) if isinstance(value, EnumAttr) else value)


def _parse_property(parser: Parser, declared: type) -> Attribute:
    if issubclass(declared, EnumAttr):
        start = parser.pos
        try:
            return declared.of(parser.parse_str_literal())
        except ValueError as error:
            parser.raise_error(str(error), start)
    if (number := parser.parse_optional_integer()) is not None:
        return IntAttr(number)
    if (text := parser.parse_optional_str_literal()) is not None:
        return StringAttr(text)
    numbers = parser.parse_optional_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_integer)
    value = parser.parse_attribute() if numbers is None else IntsAttr(tuple(numbers))
    # xDSL takes a string for bytes once it has an escape and is not ASCII.
    return StringAttr(value.data.decode(errors="replace")) if isinstance(value, BytesAttr) else value
