"""Takes out of a sum over an axis all that waits for another reduction over that axis.

    w = exp(x - max(x))                     top = max(max(x), the least float)
    y = (w / sum(w)) @ v          ─►        w = exp(x - top)
                                            y = (w @ v) * exp(top - max(x)) / (sum(w) * exp(top - max(x)))

What stays inside depends on `top` alone, in a way that `online_softmax.py` can follow.
The factor `exp(top - max(x))` is 1 for a plain softmax. It is there for any other shift, and it
makes a row of `-inf` come out as it did.

Weights that add up to as much as the axis's length could overflow `w @ v` where the normalised ones do not.
So they are divided by a power of two above that length, and each result is multiplied by it last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.analysis.slices import Step
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, extents_of, is_tile
from tilec.passes.tile.fuse_stages.forwarding import ROUNDED
from tilec.passes.tile.fuse_stages.nests import Refusal

_NO_SOFTMAX = "the weights are not `exp` of the scores times a factor for each row, so whole rows are needed"


class Shift(NamedTuple):
    """`weights` is `weigh(x - top)`, where `top` is `maximum`, but finite."""

    maximum: tile.ReduceOp
    top: SSAValue
    weights: SSAValue
    weigh: Callable[[Builder, SSAValue], SSAValue]
    lowered: SSAValue  # the weights, less the headroom


class Term(NamedTuple):
    """A tile as `inner`, then `mul`, `div` or `select` (it or 0) by values that the axis does not change."""

    inner: SSAValue
    outer: Sequence[tuple[str, SSAValue]] = ()
    top: SSAValue | None = None  # of the Shift in it, with the tile's axes


class Factoring:
    """`late` are the values that wait for some of the `reductions`. It leaves the block to be sorted."""

    def __init__(self, reductions: Sequence[Step], late: Collection[SSAValue], length: SSAValue) -> None:
        self.reductions, self._late, self._length = list(reductions), late, length
        self.shifts: dict[object, Shift] = {}
        self._headroom = _headroom_of(reductions, length)

    def factor(self, step: Step, operand: int, may_be_empty: bool) -> bool:
        """Rewrites one reduction, and says whether it has a shift."""
        op, (source, axis) = step.op, step.operands()[operand]
        assert axis is not None
        is_sum = isinstance(op, tile.DotOp) or (isinstance(op, tile.ReduceOp) and op.kind.data == "add")
        term = self._term(source, axis, []) if is_sum else self._plain(source)
        if term.top is None:
            self._plain(source)
            return False
        op.operands[operand] = term.inner
        (total,), users = op.results, list(op.results[0].uses)
        builder, value = Builder.after(op), total
        for kind, other in term.outer:
            if kind == "select":  # weights of 0 still let a NaN of the other operand through
                is_sound = builder.map("lt", term.top, math.inf)
                zeros = builder.map("select", is_sound, builder.map("mul", total, 0), 0)
                value = builder.map("select", other, value, zeros)
            else:
                value = builder.map(kind, value, other)
        if self._headroom is not None:
            value = builder.map("mul", value, builder.map("exp2", builder.map("neg", self._headroom)))
        if may_be_empty:
            value = builder.map("select", builder.map("gt", self._length, 0), value, total)
        for use in users:
            use.operation.operands[use.index] = value
        self._late = {*self._late, value}
        return True

    def _plain(self, value: SSAValue) -> Term:
        if value in self._late:
            raise Refusal(_NO_SOFTMAX)
        return Term(value)

    def _term(self, value: SSAValue, axis: int, masks: list[SSAValue]) -> Term:
        """`masks` are false where this value goes unused."""
        op = value.owner
        if isinstance(op, tile.ViewOp):
            return self._viewed(op, self._term(op.source, op.axes.data[axis], []))
        if not isinstance(op, tile.MapOp) or not dtype_of(value).is_float or not _varies(value, axis):
            return self._plain(value)
        kind, builder = op.kind.data, Builder.before(op)
        if kind in ("exp", "exp2"):
            return self._exponential(op, axis, masks)
        if kind == "select" and 0 in map(tile.constant_of, op.of[1:]):
            return self._selection(op, axis, masks)
        if kind == "cast" and dtype_of(op.of[0]).is_float and 16 <= dtype_of(value).bits <= 32:
            term = self._term(op.of[0], axis, masks)
            if self._headroom is not None and dtype_of(value) is dtypes.f16:
                return term if term.top else Term(value)  # f16 has no range for lowered weights
            return term._replace(inner=builder.cast(term.inner, dtype_of(value))) if term.top else Term(value)
        for i in {"mul": (0, 1), "div": (0,)}.get(kind, ()):
            main, other = op.of[i], op.of[1 - i]
            if _varies(main, axis) and not (_varies(other, axis) and other in self._late):
                term = self._term(main, axis, masks)
                if term.top is not None and _varies(other, axis):
                    return term._replace(inner=builder.map(kind, term.inner, other))
                if term.top is not None:
                    return term._replace(outer=[*term.outer, (kind, other)])
        return self._plain(value)

    def _viewed(self, view: tile.ViewOp, term: Term) -> Term:
        def turned(value: SSAValue) -> SSAValue:
            return Builder.before(view).view(value, view.axes.data) if is_tile(value) else value

        if term.top is None:
            return Term(view.result)
        return Term(turned(term.inner), [(kind, turned(x)) for kind, x in term.outer], turned(term.top))

    def _selection(self, op: tile.MapOp, axis: int, masks: list[SSAValue]) -> Term:
        builder, is_negated = Builder.before(op), tile.constant_of(op.of[1]) == 0
        condition, source = op.of[0], op.of[2 if is_negated else 1]
        kept = builder.map("not", condition) if is_negated else condition
        if not _varies(condition, axis):
            term = self._term(source, axis, masks)
            return (
                term._replace(outer=[*term.outer, ("select", kept)]) if term.top else self._plain(op.result)
            )
        self._plain(condition)
        term = self._term(source, axis, [*masks, kept])
        if term.top is None:
            return self._plain(op.result)
        counted = self._reduce("max", builder.cast(kept, dtypes.u32), axis, builder)
        outer = [*term.outer, ("select", builder.map("ne", counted.result, 0))]
        return Term(builder.map("select", kept, term.inner, 0), outer, term.top)

    def _exponential(self, op: tile.MapOp, axis: int, masks: list[SSAValue]) -> Term:
        """`exp(g(x))`, for a straight line `g`, is `exp(slope * (x - top)) * exp(g(top))`."""
        x, line = self._line(op.of[0], axis)
        scales = tuple(
            (step.kind.data, step.of[1 - i]) for step, i in line if step.kind.data in ("mul", "div")
        )
        if self._maximum_of(x, axis) is not None:
            masks = []  # else what is masked out could be far larger than the rest, or NaN
        builder, key = Builder.before(op), (x, op.kind.data, scales, *masks)
        sign = _sign_of(scales, builder)

        def weigh(builder: Builder, difference: SSAValue) -> SSAValue:
            for kind, scale in scales if sign is None else (*scales, ("mul", sign)):
                difference = builder.map(kind, difference, scale)
            return builder.map(op.kind.data, difference)

        if key not in self.shifts:
            rising = x if sign is None else builder.map("mul", x, sign)
            for mask in masks:
                rising = builder.map("select", mask, rising, -math.inf)
            maximum = self._maximum_of(rising, axis) or self._reduce("max", rising, axis, builder)
            if isinstance(x.owner, tile.MapOp) and x.owner.kind.data == "mul" and _may_be_huge(x):
                x.owner.attributes[ROUNDED] = UnitAttr()  # else `x - top` is far from 0 where x is the top
            top = builder.map("max", maximum.result, dtypes.LEAST_F32)
            lowered = weights = weigh(builder, builder.map("sub", rising, top))
            if self._headroom is not None:
                lowered = builder.map("mul", weights, builder.map("exp2", self._headroom))
            self.shifts[key] = Shift(maximum, top, weights, weigh, lowered)
        shift = self.shifts[key]
        offset = shift.top if sign is None else builder.map("mul", shift.top, sign)
        for step, i in line:
            offset = builder.map(step.kind.data, *(offset if j == i else y for j, y in enumerate(step.of)))
        return Term(shift.lowered, [("mul", builder.map(op.kind.data, offset))], shift.top)

    def _line(self, value: SSAValue, axis: int) -> tuple[SSAValue, list[tuple[tile.MapOp, int]]]:
        """Its early part, and the steps from there on, each with the operand that comes from that part."""
        line: list[tuple[tile.MapOp, int]] = []
        while value in self._late:
            op = value.owner
            if not isinstance(op, tile.MapOp) or op.kind.data not in ("add", "sub", "mul", "div"):
                raise Refusal(_NO_SOFTMAX)
            i = int(_varies(op.of[1], axis))
            other = op.of[1 - i]
            is_late_scale = op.kind.data in ("mul", "div") and other in self._late
            if _varies(other, axis) or is_late_scale or (i and op.kind.data in ("sub", "div")):
                raise Refusal(_NO_SOFTMAX)
            line.insert(0, (op, i))
            value = op.of[i]
        return value, line

    def _maximum_of(self, value: SSAValue, axis: int) -> tile.ReduceOp | None:
        ops = (op for op, own in self.reductions if isinstance(op, tile.ReduceOp) and own == axis)
        return next((op for op in ops if op.kind.data == "max" and op.source is value), None)

    def _reduce(self, kind: str, value: SSAValue, axis: int, builder: Builder) -> tile.ReduceOp:
        op = builder.add(tile.ReduceOp(kind, value, axis))
        self.reductions.append(Step(op, axis))
        return op


def _headroom_of(reductions: Sequence[Step], length: SSAValue) -> SSAValue | None:
    """As the exponent of a factor. None where the products take f16, whose sums cannot overflow f32."""
    products = [step.op for step in reductions if isinstance(step.op, tile.DotOp)]
    are_f16 = {dtype_of(op.operands[0]) is dtypes.f16 for op in products}
    if len(are_f16) > 1:
        raise Refusal("the weights go into products of both f16 and a type of wider range")
    if False not in are_f16:
        return None
    builder = Builder.after_definition(length)
    bits = builder.map("ceil", builder.map("log2", builder.cast(length, dtypes.f32)))
    return builder.map("min", builder.map("sub", -1, bits), 0)


def _varies(value: SSAValue, axis: int) -> bool:
    return is_tile(value) and extents_of(value)[axis] != 1


def _may_be_huge(value: SSAValue) -> bool:
    """Whether a finite mask such as -1e30 can have come into it since the product."""
    op = value.owner
    if isinstance(op, tile.MapOp | tile.ViewOp):
        is_select = bool(tile.operands_of(value, "select"))
        return any(_may_be_huge(x) for x in op.operands[is_select:] if is_select or is_tile(x))
    number = tile.constant_of(value)
    return not isinstance(op, tile.DotOp) and (number is None or not (number == 0 or math.isinf(number)))


def _sign_of(scales: Sequence[tuple[str, SSAValue]], builder: Builder) -> SSAValue | None:
    """Of their product, as 1 or -1; None where it is known to be 1."""
    if all((tile.constant_of(scale) or 0) > 0 for _, scale in scales):
        return None
    sign = builder.constant(1, dtypes.f32)
    for _, scale in scales:
        sign = builder.map("select", builder.map("lt", scale, 0), builder.map("neg", sign), sign)
    return sign
