"""The terms of operations that compute."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.analysis.polynomials import is_of_arguments
from tilec.dialects import tile
from tilec.dialects.tile.elementwise import CLIPS, STOP_GRADIENT
from tilec.dialects.types import Extent, dtype_of, extents_of, is_scalar
from tilec.frontend.folding import SPELLINGS
from tilec.frontend.library import BUILTINS
from tilec.printing import terms
from tilec.printing.terms import Term, binary, call, converted, literal, text
from tilec.printing.values import Values, View, number_of, uncast, unprintable, unspread

_OPERATORS = {**SPELLINGS, "udiv": "//", "urem": "%", "power": "**", "floor_divide": "//", "remainder": "%"}
_FUNCTIONS = {"min": "minimum", "max": "maximum", "select": "where"}
_REDUCTIONS = {"add": "sum", "mul": "prod", "min": "min", "max": "max"}
_REDUCED_STEMS = {"add": "total", "mul": "product", "min": "least", "max": "greatest"}
_RANDOM = ("rand", "randn")
_SHORT_SIZE = 20  # characters


def meaning_of(values: Values, op: Operation) -> Term | View:
    """Of an operation with one result."""
    exact, result = values.exact, op.results[0]
    match op:
        case tile.ConstantOp():
            return _cheap(values.filled(op.number, dtype_of(result), extents_of(result)))
        case tile.IotaOp():
            term = call("arange", values.extent(extents_of(result)[op.axis.data]))
            term = term if dtype_of(result) is dtypes.i64 else converted(term, dtype_of(result))
            return _along(term, extents_of(result), op.axis.data)
        case tile.ViewOp():
            return values.view(op.source).viewed(op.axes.data)
        case tile.AssumeOp():
            return values.view(op.source)
        case tile.MapOp():
            return _of_a_range(values, op) or _mean(values, op) or _map(values, op)
        case tile.ReduceOp():
            return _reduction(values, op)
        case tile.DotOp() if not op.scales:
            return _product(values, op)
        case tile.ScaledDotOp():
            return call("scaled_dot", *map(exact, op.operands))
        case tile.RepackOp():
            return converted(exact(op.source), dtype_of(result), "bitcast")
        case tile.RepeatOp():
            return call("repeat", exact(op.source), literal(op.times.data), axis=op.axis.data)
        case tile.ReshapeOp():
            return call("reshape", exact(op.source), values.shape(extents_of(result)))
    raise unprintable(op, f"`{op.name}`")


def _cheap(term: Term) -> Term:
    term.is_cheap = True
    return term


def _along(vector: Term, extents: Sequence[Extent], axis: int) -> View:
    return View(vector, (extents[axis],), tuple(0 if i == axis else -1 for i in range(len(extents))))


def _of_a_range(values: Values, op: tile.MapOp) -> Term | View | None:
    """`m.index` or `len(m)`."""
    if op.kind.data not in ("add", "sub"):
        return None
    for start, other in (op.of[::-1], op.of)[: 1 + (op.kind.data == "add")]:
        if not isinstance(span := start.owner, tile.RangeOp) or start is not span.start:
            continue
        variable, extents = values.ranges[span.axis.data].variable, extents_of(other)
        if op.kind.data == "sub":
            return _cheap(call("len", variable)) if other is span.stop else None
        if _counts(other) and span.axis.data in extents and extents == extents_of(op.result):
            return _along(terms.postfix(variable, ".index"), extents, extents.index(span.axis.data))
    return None


def _counts(value: SSAValue) -> bool:
    if (factors := tile.operands_of(value, "mul")) and tile.constant_of(factors[1]) == 1:
        return _counts(factors[0]) and factors[0].type == value.type
    op = value.owner
    return _counts(op.source) if isinstance(op, tile.ViewOp) else isinstance(op, tile.IotaOp)


def _map(values: Values, op: tile.MapOp) -> Term:
    kind, dtype, extents = op.kind.data.removeprefix("quick_"), dtype_of(op.result), extents_of(op.result)
    if kind == "broadcast":
        return _cheap(call("broadcast_to", values.alone(op.of[0]), values.shape(extents)))
    if kind == "ptx":
        *operands, meaning = map(values.exact, op.of)
        return call(
            "ptx", terms.string(cast(StringAttr, op.attributes["text"]).data), *operands, meaning=meaning
        )
    if STOP_GRADIENT in op.attributes:
        term = call("stop_gradient", values.exact(op.of[0]))
    elif kind in ("cast", "bitcast"):
        term = converted(values.exact(op.of[0]), dtype, "to" if kind == "cast" else kind)
        term.is_cheap = dtype_of(op.of[0]).wide is dtype or (is_scalar(op.result) and dtype.is_integer)
    elif CLIPS in op.attributes:
        term = _clip(values, op)
    elif kind == "ne" and op.of[0] is op.of[1]:
        term = call("isnan", values.exact(op.of[0]))
    else:
        term = _applied(op, kind, _operands(values, op))
    if not _cover(op.of, extents):
        return call("broadcast_to", term, values.shape(extents))
    if kind in tile.COMPARISONS or dtype is dtypes.bool_:
        term.stem = "mask" if extents else "holds"
    elif is_scalar(op.result) and dtype is dtypes.i64:
        size = values.polynomials(op.result)
        is_simple = not any(isinstance(x.owner, tile.MapOp) and not x.name_hint for x in op.of)
        term.stem = "at"
        term.is_cheap |= is_simple or (is_of_arguments(size) and len(str(size)) <= _SHORT_SIZE)
    return term


def _clip(values: Values, op: tile.MapOp) -> Term:
    (x, bound), inner = _operands(values, op), op.of[0].owner
    if op.kind.data == "max":
        return call("clip", x, bound, text("None"))
    is_unnamed = not op.of[0].name_hint
    if (
        is_unnamed
        and isinstance(inner, tile.MapOp)
        and CLIPS in inner.attributes
        and inner.kind.data == "max"
    ):
        return call("clip", *_operands(values, inner), bound)
    return call("clip", x, text("None"), bound)


def _divides_a_total(op: Operation | None) -> bool:
    if not isinstance(op, tile.MapOp) or op.kind.data != "div" or op.result.name_hint:
        return False
    total, count = op.of
    return isinstance(total.owner, tile.ReduceOp) and total.type == op.result.type and is_scalar(count)


def _mean(values: Values, op: tile.MapOp) -> View | None:
    """The frontend divides before it drops the axis, but a program drops it first."""
    if not _divides_a_total(op) or (total := values.view(op.of[0])).is_plain:
        return None
    count = values.spreading(op.of[1] if dtype_of(uncast(op.of[1])).is_float else uncast(op.of[1]))
    return total._replace(core=values.place(binary("/", total.core, count)))


def _applied(op: tile.MapOp, kind: str, operands: Sequence[Term]) -> Term:
    if kind in _OPERATORS:
        return binary(_OPERATORS[kind], *operands)
    if kind in ("neg", "not"):
        return terms.unary("-" if kind == "neg" else "~", *operands)
    if kind == "reciprocal":
        return binary("/", literal(1), *operands)
    if (name := _FUNCTIONS.get(kind, kind)) not in BUILTINS:
        raise unprintable(op, f"the map `{kind}`")
    return call(name, *operands)


def _cover(operands: Sequence[SSAValue], extents: Sequence[Extent]) -> bool:
    """Whether they broadcast to these extents by themselves."""
    tiles = [extents_of(x) for x in operands if extents_of(x)]
    return tuple(next((e for e in axis if e != 1), 1) for axis in zip(*tiles)) == tuple(extents)


def _operands(values: Values, op: tile.MapOp) -> list[Term]:
    """Each as briefly as the others allow: they must still give the result its type and its extents."""
    kind, chosen = op.kind.data, list(op.of)
    is_literal = [False] * len(chosen)
    first = int(kind == "select")  # a condition has no say in the type

    def still_cover(i: int, replacement: Sequence[SSAValue]) -> bool:
        others = [x for j, x in enumerate(chosen) if j != i and not is_literal[j]]
        return _cover([*others, *replacement], extents_of(op.result))

    def is_typed_without(i: int) -> bool:
        others = (j for j in range(first, len(chosen)) if j != i and not is_literal[j])
        return any(dtype_of(chosen[j]).wide is dtype_of(op.of[i]).wide for j in others)

    has_own_type = kind == "select" and dtype_of(op.result) in (dtypes.f32, dtypes.i64)
    for i in reversed(range(len(chosen))):
        if still_cover(i, [unspread(chosen[i])]):
            chosen[i] = unspread(chosen[i])
        if i >= first and number_of(chosen[i]) is not None and still_cover(i, []):
            is_literal[i] = is_typed_without(i) or (has_own_type and number_of(chosen[0]) is None)
    for i, operand in enumerate(chosen):
        source, dtype = dtype_of(uncast(operand)), dtype_of(operand)
        widens = source.wide is dtype and source is not dtypes.bool_
        mixes = not source.is_float and (
            dtype.is_float or (dtype is dtypes.i64 and source.wide is dtypes.i32)
        )
        if kind not in ("select", *_RANDOM) and (widens or (mixes and is_typed_without(i))):
            chosen[i] = uncast(operand)
    return [
        literal(number, dtype_of(x), may_be_whole=is_typed_without(i))
        if is_literal[i] and (number := number_of(x)) is not None
        else values.exact(x)
        for i, x in enumerate(chosen)
    ]


def widening(values: Values, value: SSAValue) -> Term:
    """For a function that widens its argument."""
    return values.exact(uncast(value) if dtype_of(uncast(value)).wide is dtype_of(value) else value)


def _reduction(values: Values, op: tile.ReduceOp) -> Term | View:
    kind, source, axes = op.kind.data, op.source, [op.axis.data]
    while isinstance(inner := source.owner, tile.ReduceOp) and source.has_one_use() and not source.name_hint:
        if inner.kind != op.kind or inner.axis.data <= axes[-1]:
            break
        source = inner.source
        axes.append(inner.axis.data)
    extents = extents_of(op.result)
    user = op.result.get_user_of_unique_use()
    result = user.results[0] if user and _divides_a_total(user) else op.result
    keeps = op.result.name_hint or not any(
        isinstance(view := use.operation, tile.ViewOp) and not set(axes) & set(view.axes.data)
        for use in result.uses
    )
    named = text(str(axes[0] if len(axes) == 1 else tuple(axes))) if len(axes) < len(extents) else None
    term = call(_REDUCTIONS[kind], widening(values, source), axis=named, keepdims=True if keeps else None)
    term.stem = _REDUCED_STEMS[kind]
    return term if keeps else _without(values, term, extents, axes)


def _without(values: Values, term: Term, extents: Sequence[Extent], axes: Sequence[int]) -> View:
    """A value of these extents, from a term that lacks some of its axes of 1."""
    kept = [axis for axis in range(len(extents)) if axis not in axes]
    order = tuple(kept.index(axis) if axis in kept else -1 for axis in range(len(extents)))
    return View(values.place(term), tuple(extents[axis] for axis in kept), order)


def _product(values: Values, op: tile.DotOp) -> Term | View:
    a, b, lacking = values.view(op.a), values.view(op.b), []
    if op.addend is None and a.axes == (-1, 0) and len(a.extents) == 1:
        a, lacking = a.viewed([1]), [0]
    if op.addend is None and b.axes == (0, -1) and len(b.extents) == 1:
        b, lacking = b.viewed([0]), [*lacking, 1]
    term = binary("@", values.of_view(a), values.of_view(b))
    if lacking:
        return _without(values, term, extents_of(op.result), lacking)
    return term if op.addend is None else binary("+", values.exact(op.addend), term)


def sorted_by(values: Values, op: tile.SortOp, function: str) -> Term:
    axis = op.axis.data if op.axis.data < len(extents_of(op.source)) - 1 else None
    return call(function, values.exact(op.source), axis=axis, descending=bool(op.descending.data) or None)


def count_of(values: Values, op: tile.CountOp, size: int) -> Term:
    low, high = values.position(op.low), values.position(op.high)
    span = high if tile.constant_of(op.low) == 0 else binary("-", high, low)
    return call("maximum", call("cdiv", span, literal(size)), literal(0))
