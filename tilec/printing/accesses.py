"""Loads, stores and atomics, from an Index for each axis back to a subscript."""

from __future__ import annotations

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.polynomials import is_of_arguments
from tilec.dialects import tile
from tilec.dialects.types import Axis, Extent, dtype_of, extent_from, extents_of, is_tile, tensor_of
from tilec.printing import terms
from tilec.printing.statements import Line, Statement, Store
from tilec.printing.terms import Term, binary, call, literal, text
from tilec.printing.values import Range, Values, View, number_of, uncast, unprintable, unspread

_DEEPEST_MOVE = 6  # operations between a range and the start of an index


class Subscript:
    """`term` names the elements. `order` has, for each axis that it gives, the tile's axis or -1."""

    def __init__(self, values: Values, op: tile.Access) -> None:
        self._values, self._op, self._extents = values, op, extents_of(op.tile)
        if op.lengths:
            raise unprintable(op, "an access with `lengths`")
        indices, extents = op.indices, self._extents
        varying = {axis for x in indices for axis, e in enumerate(extents_of(x.start)) if e != 1}
        items: dict[int, Term] = {}  # by the base's axis; the others gather
        for i, (index, dimension) in enumerate(zip(indices, _dimensions(op.base))):
            has_own_axis = index.axis not in varying and op.axes.data.count(index.axis) == 1
            if index.axis < 0 and not is_tile(index.start):
                items[i] = self._scalar(index.start)
            elif has_own_axis and not is_tile(index.start) and (span := self._span(index, dimension)):
                items[i] = span
        claimed = {indices[i].axis for i in items}
        gathered = [axis for axis, extent in enumerate(extents) if axis not in claimed and extent != 1]
        if gathered and len(items) == len(indices):  # nothing but a gather can repeat elements
            if not indices:
                raise unprintable(op, "a tile of the one element of a tensor")
            axis = indices[spare := min(items, key=lambda i: indices[i].axis)].axis
            del items[spare]
            gathered = sorted({*gathered, axis} - {-1})
        first_gather = next((i for i in range(len(indices)) if i not in items), None)
        given: list[tuple[Term, list[int]]] = []
        for i, index in enumerate(indices):
            if i in items:
                given.append((items[i], [index.axis] * (index.axis >= 0)))
            else:
                given.append((self._gather(index, gathered), gathered * (i == first_gather)))
        reached = varying | {index.axis for index in indices}
        if first_gather is not None and not reached.issuperset(gathered):
            shape = values.shape([extents[axis] for axis in gathered])
            given[first_gather] = call("broadcast_to", given[first_gather][0], shape), gathered
        if self._needs_axes_of_one({axis for _, axes in given for axis in axes}):
            given = _with_new_axes(given, len(extents))
        self.order = [axis for _, axes in given for axis in axes]
        self.term = terms.subscript(values.exact(op.base), [item for item, _ in given])

    def _needs_axes_of_one(self, given: set[int]) -> bool:
        """Not to write what has them only by a view."""
        op = self._op
        if isinstance(op, tile.LoadOp):
            return True
        views = [self._values.view(unspread(uncast(x))) for x in (*op.data, op.mask) if x is not None]
        return any(own >= 0 for view in views for axis, own in enumerate(view.axes) if axis not in given)

    def operand(self, value: SSAValue) -> Term:
        return self._values.spreading(value, self.order)

    def result(self, term: Term) -> View:
        axes = (self.order.index(axis) if axis in self.order else -1 for axis in range(len(self._extents)))
        return View(term, tuple(self._extents[axis] for axis in self.order), tuple(axes))

    def _scalar(self, start: SSAValue) -> Term:
        is_negative = (tile.constant_of(start) or 0) < 0  # the language refuses such a constant
        return self._values.exact(start) if is_negative else self._values.position(start)

    def _span(self, index: tile.Index, dimension: Extent) -> Term | None:
        """A range or a slice."""
        values, extent = self._values, self._extents[index.axis]
        start, step = values.polynomials(index.start), tile.constant_of(index.step)
        if (start.constant, step, extent) == (0, 1, dimension):
            return text(":")
        if isinstance(extent, Axis):
            return self._range(values.ranges[extent], index)
        if not isinstance(step, int) or step < 1 or (start.constant or 0) < 0:
            return None
        if is_of_arguments(start):
            high = start + Size.of(extent) * step
            if (high.constant or 0) < 0:
                return None
            low_text = "" if start.constant == 0 else terms.size_term(start)
            high_text = "" if extent_from(high) == dimension else terms.size_term(high)
        else:
            low_text = values.position(index.start)
            high_text = binary("+", low_text, terms.size_term(Size.of(extent) * step))
        return text(low_text, ":", high_text, f":{step}" * (step != 1))

    def _range(self, span: Range, index: tile.Index) -> Term:
        values = self._values
        found = self._moved(span, index.start, _DEEPEST_MOVE)
        if found and found[1] == values.polynomials(index.step):
            return found[0]
        term = binary("-", span.variable, terms.postfix(span.variable, ".start"))
        if tile.constant_of(index.step) != 1:
            term = binary("*", term, values.position(index.step))
        return term if tile.constant_of(index.start) == 0 else binary("+", term, values.position(index.start))

    def _moved(self, span: Range, start: SSAValue, depth: int) -> tuple[Term, Size] | None:
        """The range whose start this is, made from `span` by arithmetic, and its step."""
        if start is span.op.start:
            return span.variable, Size.of(1)
        op = start.owner
        if not depth or not isinstance(op, tile.MapOp) or op.kind.data not in ("add", "sub", "mul"):
            return None
        for side, (inner, other) in enumerate((op.of, op.of[::-1])):
            if found := self._moved(span, inner, depth - 1):
                (term, step), amount = found, self._values.position(other)
                if op.kind.data == "mul":
                    return binary("*", term, amount), step * self._values.polynomials(other)
                operator = "+" if op.kind.data == "add" else "-"
                moved = binary(operator, amount, term) if side else binary(operator, term, amount)
                return moved, -step if side and operator == "-" else step
        return None

    def _gather(self, index: tile.Index, axes: list[int]) -> Term:
        values, (start, step, axis) = self._values, index
        if axis not in axes:
            return values.positions(start, axes) if is_tile(start) else self._scalar(start)
        extent = self._extents[axis]
        span = values.ranges[extent] if isinstance(extent, Axis) else None
        is_own = span is not None and start is span.op.start and tile.constant_of(step) == 1
        vector = (
            terms.postfix(span.variable, ".index")
            if span and is_own
            else call("arange", values.extent(extent))
        )
        term = values.of_view(View(vector, (extent,), tuple(0 if x == axis else -1 for x in axes)))
        if tile.constant_of(step) != 1:
            term = binary("*", term, values.position(step))
        if is_own or (tile.constant_of(start) == 0 and not is_tile(start)):
            return term
        return binary("+", term, values.positions(start, axes) if is_tile(start) else values.position(start))


def _dimensions(base: SSAValue) -> list[Extent]:
    return list(extents_of(base) if is_tile(base) else map(extent_from, tensor_of(base).shape))


def _with_new_axes(given: list[tuple[Term, list[int]]], rank: int) -> list[tuple[Term, list[int]]]:
    """With a `None` for each axis that no index gives, if that puts all of them in order."""
    result, following = [], 0
    for item, axes in given:
        if axes:
            result += [(text("None"), [axis]) for axis in range(following, axes[0])]
            following = axes[-1] + 1
        result.append((item, axes))
    result += [(text("None"), [axis]) for axis in range(following, rank)]
    return result if [axis for _, axes in result for axis in axes] == list(range(rank)) else given


def loaded(values: Values, op: tile.LoadOp, is_volatile: bool) -> Term | View:
    if is_tile(op.base) and (named := _by_a_function(values, op)):
        return named
    elements = Subscript(values, op)
    term = elements.term
    if op.mask is not None or not _is_zero(op.value):
        fill = None if _is_zero(op.value) else elements.operand(op.value)
        term = call("load", term, fill=fill, where=op.mask and elements.operand(op.mask))
    if dtype_of(op.result) is not dtype_of(op.base):
        term = terms.converted(term, dtype_of(op.result))
    term.is_volatile = is_volatile
    if not is_tile(op.base):
        tensor = values.exact(op.base)
        term.stem = f"{tensor.name or tensor.hint or 't'}_{'tile' if is_tile(op.result) else 'value'}"
    view = elements.result(term)
    return term if view.is_plain else view._replace(core=values.place(term))


def _is_zero(fill: SSAValue) -> bool:
    return repr(number_of(unspread(fill))) in ("0", "0.0")


def _by_a_function(values: Values, op: tile.LoadOp) -> Term | None:
    """What the shape functions make, which passes know better than the same gather."""
    base, own, extents = values.exact(op.base), extents_of(op.base), extents_of(op.result)
    if op.mask is not None or not _is_zero(op.value):
        return None
    if op.attributes.get(tile.REGROUPS) == StringAttr("reshape"):
        return call("reshape", base, values.shape(extents))
    whole = [
        x.axis == i
        and (tile.constant_of(x.start), tile.constant_of(x.step)) == (0, 1)
        and not is_tile(x.start)
        for i, x in enumerate(op.indices)
    ]
    if len(own) != len(extents) or whole.count(False) != 1:
        return None
    axis = whole.index(False)
    start, before, after = op.starts[axis], own[axis], extents[axis]
    if op.axes.data[axis] >= 0 or not is_tile(start) or extents_of(start)[axis] != after:
        return None
    if any(a != b for i, (a, b) in enumerate(zip(own, extents)) if i != axis):
        return None
    repeats = op.attributes.get(tile.REGROUPS) == StringAttr("repeat")
    if repeats and isinstance(before, int) and isinstance(after, int) and before > 0:
        return call("repeat", base, literal(after // before), axis=axis)
    varies = any(extent != 1 for i, extent in enumerate(extents_of(start)) if i != axis)
    return call("take_along_axis", base, values.exact(start), literal(axis)) if varies else None


def written(values: Values, op: tile.StoreOp | tile.AtomicOp) -> Statement:
    elements = Subscript(values, op)
    # Writing converts, though to bool not as `cast` does.
    data = [unspread(x) if dtype_of(x) is dtypes.bool_ else uncast(unspread(x)) for x in op.data]
    operands, mask = [elements.operand(x) for x in data], op.mask and elements.operand(op.mask)
    if isinstance(op, tile.StoreOp):
        if mask is None:
            return Store(reads=[elements.term, *operands], has_effect=True)
        return Line(reads=[call("store", elements.term, *operands, where=mask)], has_effect=True)
    term = call(f"atomic_{op.kind.data}", elements.term, *operands, where=mask)
    old = [values.variable(op.result, "old")] if op.result.uses else []
    if old:
        values.bind(op.result, elements.result(old[0]))
    return Line(reads=[term], makes=old, has_effect=True)
