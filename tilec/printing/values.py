"""The term for each value, in the forms that its users can take.

The frontend makes conversions, broadcasts and views that the program did not write. They are left out again
wherever it would make the same ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.dialects import tile
from tilec.dialects.syntax import place_of
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of
from tilec.dtypes import DType
from tilec.errors import CompileError
from tilec.printing import terms
from tilec.printing.statements import Define, Statement
from tilec.printing.terms import Term, call, converted, listed, literal, text

_OWN_TYPES = (dtypes.f32, dtypes.i64, dtypes.bool_)  # of a constant with nothing beside it


class View(NamedTuple):
    """A term of these extents, with its axes reordered as by `tile.view`."""

    core: Term
    extents: tuple[Extent, ...]
    axes: tuple[int, ...]

    @staticmethod
    def plain(term: Term, extents: Sequence[Extent]) -> View:
        return View(term, tuple(extents), tuple(range(len(extents))))

    def viewed(self, axes: Sequence[int]) -> View:
        return self._replace(axes=tuple(self.axes[axis] if axis >= 0 else -1 for axis in axes))

    @property
    def is_plain(self) -> bool:
        return self.axes == tuple(range(len(self.extents)))


class Range(NamedTuple):
    variable: Term
    op: tile.RangeOp


def unprintable(op: Operation, what: str) -> CompileError:
    return CompileError(f"the language has no way to write {what}", place_of(op))


class Values:
    def __init__(self, kernel: func.FuncOp) -> None:
        self.polynomials = ScalarPolynomials(kernel)
        self.ranges: dict[Axis, Range] = {}
        self.body: list[Statement] | None = []  # None in the head of a grid or a `while`, which has no room
        self._views: dict[SSAValue, View] = {}
        self._placed = set[Term]()

    def variable(self, value: SSAValue, stem: str = "t") -> Term:
        term = Term(hint=value.name_hint, stem=stem, type=value.type)
        self._placed.add(term)
        self.bind(value, term)
        return term

    def bind(self, value: SSAValue, meaning: Term | View) -> None:
        self._views[value] = meaning if isinstance(meaning, View) else View.plain(meaning, extents_of(value))

    def place(self, term: Term) -> Term:
        """Lets it be a variable from here on."""
        if self.body is not None:
            self._placed.add(term)
            self.body.append(Define(term))
        return term

    def define(self, value: SSAValue, meaning: Term | View) -> None:
        view = meaning if isinstance(meaning, View) else View.plain(meaning, extents_of(value))
        if view.is_plain and view.core in self._placed:
            if view.core.parts:
                view.core.hint = view.core.hint or value.name_hint
        elif value.name_hint or isinstance(meaning, Term):
            term = self.place(self.of_view(view))
            term.hint, term.type = value.name_hint, value.type
            view = View.plain(term, extents_of(value))
        self._views[value] = view

    def view(self, value: SSAValue) -> View:
        if value not in self._views:  # a scalar constant
            assert isinstance(value.owner, tile.ConstantOp)
            return View.plain(converted(literal(value.owner.number, dtype_of(value)), dtype_of(value)), ())
        return self._views[value]

    def exact(self, value: SSAValue) -> Term:
        """A term of just this type and these extents."""
        return self.of_view(self.view(value))

    def alone(self, value: SSAValue) -> Term:
        """As `exact`, where a constant would take its own type."""
        number, dtype = tile.constant_of(value), dtype_of(value)
        if number is not None and not extents_of(value) and dtype in _OWN_TYPES:
            return literal(number, dtype)
        return self.exact(value)

    def spreading(self, value: SSAValue, axes: Sequence[int] | None = None) -> Term:
        """For a place that fixes the type, and broadcasts. `axes` views a tile first."""
        value = unspread(value)
        if (number := number_of(value)) is not None:
            return literal(number, dtype_of(value), may_be_whole=True)
        view = self.view(value)
        if not view.extents:
            return view.core
        return self.of_view(view if axes is None or not view.axes else view.viewed(axes))

    def position(self, value: SSAValue) -> Term:
        """For a place that takes an integer scalar of any type."""
        return self.spreading(uncast(value) if dtype_of(uncast(value)).is_integer else value)

    def positions(self, value: SSAValue, axes: Sequence[int]) -> Term:
        """For a place that takes an integer tile of any type, viewed by `axes`."""
        while isinstance(view := value.owner, tile.ViewOp) and not value.name_hint:
            value, axes = view.source, [view.axes.data[axis] if axis >= 0 else -1 for axis in axes]
        return self.of_view(
            self.view(uncast(value) if dtype_of(uncast(value)).is_integer else value).viewed(axes)
        )

    def shape(self, extents: Sequence[Extent]) -> Term:
        return listed(map(self.extent, extents))

    def extent(self, extent: Extent) -> Term:
        return self.ranges[extent].variable if isinstance(extent, Axis) else terms.size_term(extent)

    def filled(self, number: int | float, dtype: DType, extents: Sequence[Extent]) -> Term:
        name = terms.built_in(dtype.name)
        if not extents:
            return converted(literal(number, dtype), dtype)
        if repr(number) in ("0", "0.0"):
            return call("zeros", self.shape(extents), name)
        return call("full", self.shape(extents), literal(number, dtype, may_be_whole=True), name)

    def of_view(self, view: View) -> Term:
        term, extents, axes = view
        if view.is_plain:
            return term
        if not extents:
            return call("broadcast_to", term, listed([1] * len(axes)))
        kept = [axis for axis in axes if axis >= 0]
        if kept != sorted(kept):
            order = [*kept, *(axis for axis in range(len(extents)) if axis not in kept)]
            is_reversed = order == sorted(order, reverse=True)
            term = terms.postfix(term, ".T") if is_reversed else call("transpose", term, listed(order))
        if len(kept) < len(extents):
            return call("reshape", term, self.shape([extents[axis] if axis >= 0 else 1 for axis in axes]))
        if len(kept) < len(axes):
            return terms.subscript(term, [text(":" if axis >= 0 else "None") for axis in axes])
        return term


def _through(value: SSAValue, kind: str) -> SSAValue:
    """The operand of a map of this kind, unless the program named the result."""
    return value if value.name_hint else next(iter(tile.operands_of(value, kind)), value)


def uncast(value: SSAValue) -> SSAValue:
    source = _through(value, "cast")
    converts = dtype_of(source) is not dtype_of(value)  # unlike `stop_gradient`
    is_simple = converts and number_of(source) is None and extents_of(source) == extents_of(value)
    return source if is_simple else value


def unspread(value: SSAValue) -> SSAValue:
    while (source := _through(value, "broadcast")) is not value:
        value = source
    return value


def number_of(value: SSAValue) -> int | float | None:
    """That of a constant, unless it is a tile that the program named."""
    return None if value.name_hint and extents_of(value) else tile.constant_of(value)
