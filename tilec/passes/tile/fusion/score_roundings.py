"""What becomes of the roundings of the 16-bit temps between attention's two products.

The weights' go, since a running sum cannot round what it has yet to normalise. Ordinary scores keep the
digits of f32, which costs less than rounding them. Large ones are rounded as their temp would have it, so a
mask of -1e9 still overflows f16, and hides its row. Scores that meet a threshold are always rounded.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.analysis.dataflow import Slice
from tilec.analysis.monotonic import rising_step_to, step_to
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, extents_of, is_scalar
from tilec.passes.rewriting import remove_dead_code, replace
from tilec.passes.tile.fusion.forwarding import ROUNDED
from tilec.passes.tile.fusion.nests import Nest

_STEPWISE = (*tile.COMPARISONS, "floor", "ceil", "round")


def loosen_roundings(nest: Nest, first: Sequence[Operation], second: Sequence[Operation]) -> None:
    between = nest.following(first) & Slice(second).values
    maps = [op for op in nest.block.ops if isinstance(op, tile.MapOp) and op.result in between]
    reductions = [op for op in nest.block.ops if isinstance(op, tile.ReduceOp) and op.result in between]
    exponentials = [op for op in maps if op.kind.data in ("exp", "exp2")]
    scores = (Slice(exponentials).values - nest.following(reductions)) if exponentials else set()
    loose: dict[SSAValue, SSAValue] = {}
    for op in maps:
        if op.kind.data == "mul":
            op.attributes.pop(ROUNDED, None)
        elif op.kind.data == "cast" and dtype_of(op.result).is_float:
            wide = _unrounded(op.of[0], loose if op.result in scores else None)
            if wide is not None and dtype_of(op.result) is dtypes.f32:
                replace(op, [wide])
            elif wide is not None:
                op.operands = [wide]
    remove_dead_code(nest.stage)
    # A product alone is not large on purpose, and here its rounding would cost every element.
    for op in [rounded.owner for rounded in loose.values() if rounded.uses]:
        if isinstance(op, tile.MapOp) and _is_product(op.of[0], first) and not _only_rises(op.result):
            replace(op, [op.of[0]])


def _decides_something(value: SSAValue) -> bool:
    """Whether a rounding could carry it across a threshold, which 0 and the infinities are not."""

    def decides(user: Operation) -> bool:
        if isinstance(user, tile.MapOp) and user.kind.data in _STEPWISE:
            return {0, math.inf, -math.inf}.isdisjoint(map(tile.constant_of, user.of))
        if not isinstance(user, tile.MapOp | tile.ViewOp) or not dtype_of(user.result).is_float:
            return False
        moves = isinstance(user, tile.ViewOp) or user.kind.data in ("cast", "select")
        return bool(moves or step_to(user.result)) and _decides_something(user.result)

    return any(decides(use.operation) for use in value.uses)


def _unrounded(value: SSAValue, loose: dict[SSAValue, SSAValue] | None) -> SSAValue | None:
    """In f32, where the store to a 16-bit temp has rounded it. With `loose`, large elements stay rounded."""
    op = value.owner
    if not isinstance(op, tile.MapOp | tile.ViewOp) or dtype_of(value) not in dtypes.ROUND_LARGE:
        return None
    builder = Builder.before(op)
    if ROUNDED in op.attributes:
        if dtype_of(source := op.operands[0]) is not dtypes.f32 or _decides_something(value):
            return None
        if loose is not None and value not in loose:
            loose[value] = builder.map(dtypes.ROUND_LARGE[dtype_of(value)], source)
        return source if loose is None else loose[value]
    if isinstance(op, tile.ViewOp):
        return (source := _unrounded(op.source, loose)) and builder.view(source, op.axes.data)
    if op.kind.data == "select" and any(sides := [_unrounded(side, loose) for side in op.of[1:]]):
        wide = (exact or _widened(side, builder) for exact, side in zip(sides, op.of[1:]))
        return builder.broadcast(builder.map("select", op.of[0], *wide), extents_of(value))
    return None


def _widened(value: SSAValue, builder: Builder) -> SSAValue:
    """An infinity or a zero stays a constant, which is how later rules know a mask."""
    number = tile.constant_of(value)
    if number is not None and (number == 0 or math.isinf(number)):
        return builder.constant(number, dtypes.f32, extents_of(value))
    return builder.cast(value, dtypes.f32)


def _is_product(value: SSAValue, products: Collection[Operation]) -> bool:
    """Perhaps scaled, or added to the zeros that its loop began with."""
    op = value.owner
    if not isinstance(op, tile.MapOp | tile.ViewOp):
        return op in products
    terms = [x for x in op.operands if tile.constant_of(x) != 0]
    if isinstance(op, tile.MapOp) and op.kind.data != "add":
        terms = [x for x in op.of if not is_scalar(x)] if op.kind.data in ("mul", "div") else []
    return len(terms) == 1 and _is_product(terms[0], products)


def _only_rises(value: SSAValue) -> bool:
    """Whether its way to the maximum and to the difference from that keeps the order of its elements."""

    def keeps_order(user: Operation) -> bool:
        if isinstance(user, tile.ReduceOp):
            return user.kind.data == "max"
        if not isinstance(user, tile.MapOp) or user.kind.data == "sub":
            return isinstance(user, tile.MapOp) and user.of[0] is value
        numbers = [tile.constant_of(x) or 0 for x in user.of[1:]]
        masks = user.kind.data == "select" and any(map(math.isinf, numbers))
        divides = user.kind.data == "div" and numbers[0] > 0
        return bool(masks or divides or rising_step_to(user.result)) and _only_rises(user.result)

    return all(keeps_order(use.operation) for use in value.uses)
