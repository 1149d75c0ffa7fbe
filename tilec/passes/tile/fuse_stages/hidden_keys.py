"""Finds the keys that a mask hides from all of a tile's rows, so that the online loop can leave them out.

    s = where(m.index[:, None] >= arange(L), s, -inf)      ─►      for n in tiles(min(m.stop, L)):

It asks where every reduction's operand is that reduction's identity, and follows the question backwards: a
weight is 0 where its exponent is `-inf`, that is so where a mask is false, and a comparison that is linear in
the key's position is false from some key on. A NaN that only a hidden key would have brought is lost.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.slices import Step
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, dtype_of, extents_of, is_tile
from tilec.passes.tile.fuse_stages.nests import Nest

_ALIGNED = 16  # keys; the loop starts at a multiple, in case they lie along a tensor's rows
_SMALL = 1 << 30  # scalars up to this cannot overflow the arithmetic of an edge

# The position at which a fact starts or stops to hold. True where it holds for all keys; None if unknown.
Edge = SSAValue | bool | None


class _Line(NamedTuple):
    """Every element is `slope * key + rest`, for some `rest` from `low` to `high`."""

    slope: int
    low: Size
    high: Size

    def times(self, factor: int) -> _Line:
        ends = self.low * factor, self.high * factor
        return _Line(self.slope * factor, *(ends if factor >= 0 else ends[::-1]))

    def plus(self, other: _Line) -> _Line:
        return _Line(self.slope + other.slope, self.low + other.low, self.high + other.high)


def visible_keys(
    nest: Nest, reductions: Sequence[Step], length: SSAValue, builder: Builder
) -> tuple[SSAValue, SSAValue]:
    """An interval within [0, `length`), outside which nothing is added to any of the reductions."""
    low, high = (_End(nest, reductions, length, builder, is_last).edge() for is_last in (False, True))
    start = builder.constant(0)
    if isinstance(low, SSAValue):
        start = builder.map("mul", builder.map("floordiv", builder.map("max", low, 0), _ALIGNED), _ALIGNED)
    return start, builder.map("min", high, length) if isinstance(high, SSAValue) else length


class _End:
    """Its facts hold of the keys from an edge on if it `is_last`, and else of those before an edge."""

    def __init__(
        self, nest: Nest, reductions: Sequence[Step], length: SSAValue, builder: Builder, is_last: bool
    ) -> None:
        self._nest, self._reductions, self._length, self._builder = nest, reductions, length, builder
        self._is_last, self._late = is_last, nest.following(step.op for step in reductions)
        self._equals = functools.cache(self._find)

    def edge(self) -> Edge:
        def idle(step: Step) -> Edge:
            kind = step.op.kind.data if isinstance(step.op, tile.ReduceOp) else "add"
            return self._any(
                self._equals(x, axis, tile.identity_of(kind, dtype_of(x))) for x, axis in step.operands()
            )

        return self._all(map(idle, self._reductions))

    def _any(self, edges: Iterable[Edge]) -> Edge:
        known = [edge for edge in edges if edge is not None]
        return True if any(edge is True for edge in known) else self._extreme(known, not self._is_last)

    def _all(self, edges: Iterable[Edge]) -> Edge:
        edges = list(edges)
        return None if None in edges else self._extreme(edges, self._is_last) or True

    def _extreme(self, edges: Sequence[Edge], is_greatest: bool) -> SSAValue | None:
        positions = dict.fromkeys(edge for edge in edges if isinstance(edge, SSAValue))
        pick = functools.partial(self._builder.map, "max" if is_greatest else "min")
        return functools.reduce(pick, positions) if positions else None

    def _when(self, condition: SSAValue, outcome: bool = True) -> Edge:
        """For all keys or for none, as a scalar decides."""
        ends = self._builder.constant(0), self._length
        return self._builder.map("select", condition, *(ends if outcome == self._is_last else ends[::-1]))

    def _find(self, value: SSAValue, axis: int | None, number: tile.Number) -> Edge:
        """Where the value is this number. `axis` is its own along the keys, if it has one."""
        op = value.owner
        if (known := tile.constant_of(value)) is not None:
            return known == number or None
        if not is_tile(value) and dtype_of(value) is dtypes.bool_:
            return None if value in self._late else self._when(value, bool(number))
        if isinstance(op, tile.ViewOp):
            return self._equals(op.source, _source_axis(op, axis), number)
        if not isinstance(op, tile.MapOp):
            return None

        def operand(i: int, wanted: tile.Number = number) -> Edge:
            return self._equals(op.of[i], _own_axis(op.of[i], axis), wanted)

        is_zero, is_lowest = number == 0, number == -math.inf
        match op.kind.data:
            case "broadcast":
                return operand(0)
            case "cast" | "overflow_f16" if (is_zero or is_lowest) and dtype_of(value).bits >= 16:
                return operand(0)  # narrower floats clamp
            case "select":
                sides = operand(1), operand(2)
                chosen = (self._all([x, operand(0, i == 0)]) for i, x in enumerate(sides) if x is not None)
                return self._any([self._all(sides), *chosen])
            case "not" if dtype_of(value) is dtypes.bool_:
                return operand(0, not number)
            case "and" | "or" as kind if dtype_of(value) is dtypes.bool_:
                return (self._all if (kind == "and") == bool(number) else self._any)(map(operand, (0, 1)))
            case "lt" | "le" | "gt" | "ge":
                return self._comparison(op, axis, bool(number))
            case "exp" | "exp2" if is_zero:
                return operand(0, -math.inf)
            case "add" | "sub" as kind if is_lowest:
                return self._any(map(operand, (0, 1) if kind == "add" else (0,)))
            case "mul" | "div" as kind if is_zero or is_lowest:
                found = ((operand(i), op.of[1 - i]) for i in ((0, 1) if kind == "mul" else (0,)))
                return self._any(self._all([x, is_zero or self._positive(by)]) for x, by in found if x)
        return None

    def _positive(self, value: SSAValue) -> Edge:
        if (known := tile.constant_of(value)) is not None:
            return known > 0 or None
        return (
            None if is_tile(value) or value in self._late else self._when(self._builder.map("gt", value, 0))
        )

    def _comparison(self, op: tile.MapOp, axis: int | None, outcome: bool) -> Edge:
        greater, lesser = op.of if (op.kind.data in ("gt", "ge")) == outcome else op.of[::-1]
        first, second = (self._line(x, _own_axis(x, axis)) for x in (greater, lesser))
        if first is None or second is None:
            return None
        slope, rest, _ = first.plus(second.times(-1))  # it has the outcome where slope * key + rest >= 0
        rest -= int((op.kind.data in ("lt", "gt")) == outcome)
        if slope == 0 or (slope > 0) != self._is_last or any(abs(x) > _SMALL for _, x in rest.terms):
            return None
        edge = Size.call("cdiv", -rest, slope) if slope > 0 else Size.call("floordiv", rest, -slope) + 1
        builder, symbols = self._builder, self._nest.polynomials.symbols
        scalars = (symbols[name] for name in sorted(rest.symbols))
        wide = (builder.cast(x, dtypes.i64) for x in scalars if not isinstance(x.owner, tile.RangeOp))
        limits = (builder.map(kind, x, end) for x in wide for kind, end in (("gt", -_SMALL), ("lt", _SMALL)))
        return self._all([builder.size(edge, symbols), *map(self._when, limits)])

    def _line(self, value: SSAValue, axis: int | None) -> _Line | None:
        op, polynomials = value.owner, self._nest.polynomials
        if dtype_of(value) is not dtypes.i64 or value in self._late:
            return None
        if not is_tile(value):
            return _Line(0, polynomials(value), polynomials(value))
        if isinstance(op, tile.IotaOp):
            if op.axis.data == axis:
                return _Line(1, Size.of(0), Size.of(0))
            length = extents_of(value)[op.axis.data]
            if isinstance(length, Axis):
                own = self._nest.range_of(length)
                length = polynomials(own.stop) - polynomials(own.start)
            return _Line(0, Size.of(0), Size.of(length) - 1)
        if isinstance(op, tile.ViewOp):
            return self._line(op.source, _source_axis(op, axis))
        if not isinstance(op, tile.MapOp):
            return None
        lines = [line for x in op.of if (line := self._line(x, _own_axis(x, axis)))]
        factors = [tile.constant_of(x) for x in op.of]
        match op.kind.data if len(lines) == len(op.of) else None:
            case "broadcast":
                return lines[0]
            case "neg":
                return lines[0].times(-1)
            case "add" | "sub" as kind:
                return lines[0].plus(lines[1].times(1 if kind == "add" else -1))
            case "mul":
                return next(
                    (lines[1 - i].times(int(x)) for i, x in enumerate(factors) if x is not None), None
                )
        return None


def _own_axis(operand: SSAValue, axis: int | None) -> int | None:
    return axis if axis is not None and is_tile(operand) and extents_of(operand)[axis] != 1 else None


def _source_axis(view: tile.ViewOp, axis: int | None) -> int | None:
    return None if axis is None or view.axes.data[axis] < 0 else view.axes.data[axis]
