"""What is known of the order of floats: enough to follow the running maximum of an online softmax."""

from __future__ import annotations

import math
from typing import NamedTuple

from xdsl.ir import SSAValue

from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, is_scalar


class Step(NamedTuple):
    """A map of one tile: `source` times `scale`, or with no scale its overflow to infinity."""

    op: tile.MapOp
    source: SSAValue
    scale: SSAValue | None

    def applied_to(self, builder: Builder, source: SSAValue) -> SSAValue:
        return builder.map(self.op.kind.data, source, *([] if self.scale is None else [self.scale]))


def step_to(value: SSAValue) -> Step | None:
    op = value.owner
    if not isinstance(op, tile.MapOp) or not dtype_of(value).is_float:
        return None
    if op.kind.data == "overflow_f16":
        return Step(op, op.of[0], None)
    pairs = zip(op.of, op.of[::-1]) if op.kind.data == "mul" else ()
    return next((Step(op, x, y) for x, y in pairs if is_scalar(y) and tile.constant_of(x) is None), None)


def rising_step_to(value: SSAValue) -> Step | None:
    """A step that keeps the order of elements, their signs and their infinities."""
    step = step_to(value)
    rises = step and (step.scale is None or 0 < (tile.constant_of(step.scale) or 0) < math.inf)
    return step if rises else None


def is_at_most_one(factor: SSAValue) -> bool:
    """Whether it is `exp2(min(…, 0))`."""
    exponents = tile.operands_of(factor, "exp2")
    return bool(exponents) and 0 in map(tile.constant_of, tile.operands_of(exponents[0], "min"))


def _unviewed(value: SSAValue) -> SSAValue:
    """Without axes of 1 that were added or dropped."""
    while isinstance(view := value.owner, tile.ViewOp):
        kept = [axis for axis in view.axes.data if axis >= 0]
        if kept != sorted(kept):
            break
        value = view.source
    return value


def lower_bounds(value: SSAValue) -> list[SSAValue]:
    """Itself, and the values that it is a maximum of."""
    value = _unviewed(value)
    below = tile.operands_of(value, "max") or _unless_minus_infinity(value)
    return [value, *(x for operand in below for x in lower_bounds(operand))]


def maximum_below(top: SSAValue, scores: SSAValue) -> tile.ReduceOp | None:
    """The maximum of the scores that goes into `top`, perhaps through rising steps."""
    for bound in lower_bounds(top):
        while step := rising_step_to(bound):
            bound = _unviewed(step.source)
        if isinstance(op := bound.owner, tile.ReduceOp) and op.kind.data == "max" and op.source is scores:
            return op
    return None


def _unless_minus_infinity(value: SSAValue) -> list[SSAValue]:
    """The `x` of `where(x == -inf, c, x)` or `where(x > -inf, x, c)`."""
    condition, *sides = tile.operands_of(value, "select") or [value]
    for kind, side in (("eq", 1), ("ne", 0), ("gt", 0)) if sides else ():
        x, limit = tile.operands_of(condition, kind) or (None, None)
        if x is sides[side] and tile.constant_of(limit) == -math.inf:
            return [sides[side]]
    return []


def is_at_most(low: SSAValue, high: SSAValue) -> bool:
    """Element by element, or else one of them is NaN."""
    if low.type == high.type and _unviewed(low) in lower_bounds(high):
        return True
    terms = tile.operands_of(low, "max")
    bounds = lower_bounds(high)
    return bool(terms) and all(is_at_most(x, high) or (is_scalar(x) and x in bounds) for x in terms)


def never_grows(factor: SSAValue) -> bool:
    """Whether it lies from -1 to 1, as `exp(old - new)` does for a running maximum."""
    factor = _unviewed(factor)
    if (number := tile.constant_of(factor)) is not None:
        return abs(number) <= 1
    if terms := tile.operands_of(factor, "select")[1:] or tile.operands_of(factor, "mul"):
        return all(map(never_grows, terms))
    exponents = tile.operands_of(factor, "exp2") or tile.operands_of(factor, "exp")
    return bool(exponents) and _is_never_positive(exponents[0])


def _is_never_positive(value: SSAValue) -> bool:
    while step := rising_step_to(value := _unviewed(value)):
        value = step.source
    terms = tile.operands_of(value, "sub")
    return bool(terms) and is_at_most(*terms)
