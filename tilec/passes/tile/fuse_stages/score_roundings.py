"""What becomes of the roundings of the 16-bit temps between attention's two products.

The weights' go, since a running sum cannot round what it has yet to normalise. Scores that are only a scaled
product keep the digits of f32, which costs less than rounding them, but still overflow f16. All others are
rounded as their temp would have it: beside a bias of -1e4, or at a threshold, that decides the answer.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.analysis.bounds import is_integral
from tilec.analysis.dataflow import Slice
from tilec.analysis.monotonic import step_to
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, extents_of, is_scalar
from tilec.dtypes import DType
from tilec.passes.rewriting import replace
from tilec.passes.tile.fuse_stages.forwarding import ROUNDED
from tilec.passes.tile.fuse_stages.nests import Nest
from tilec.reference.elementwise import typed

_STEPWISE = (*tile.COMPARISONS, "floor", "ceil", "round", "floor_divide", "remainder")


def loosen_roundings(nest: Nest, first: Sequence[Operation], second: Sequence[Operation]) -> None:
    between = nest.following(first) & Slice(second).values
    maps = [op for op in nest.block.ops if isinstance(op, tile.MapOp) and op.result in between]
    reductions = [op for op in nest.block.ops if isinstance(op, tile.ReduceOp) and op.result in between]
    exponentials = [op for op in maps if op.kind.data in ("exp", "exp2")]
    scores = Slice(exponentials).values - nest.following(reductions)
    for op in maps:
        if op.kind.data == "mul":
            op.attributes.pop(ROUNDED, None)
        elif op.kind.data == "cast" and dtype_of(op.result).is_float:
            wide = _unrounded(op.of[0], first if op.result in scores else None)
            if wide is not None and dtype_of(op.result) is dtypes.f32:
                replace(op, [wide])
            elif wide is not None:
                op.operands = [wide]


def _decides_something(value: SSAValue, is_maximum: bool = False) -> bool:
    """Whether a rounding could carry it across a threshold, which 0 and the infinities are not.

    So does the narrowing of its maximum, which is exact only while the scores are narrow too.
    """

    def decides(user: Operation) -> bool:
        if isinstance(user, tile.MapOp) and user.kind.data in _STEPWISE:
            return {0, math.inf, -math.inf}.isdisjoint(map(tile.constant_of, user.of))
        if not isinstance(user, tile.MapOp | tile.ViewOp | tile.ReduceOp) or is_integral(user.result):
            return False
        if is_maximum and dtype_of(user.result).bits < dtype_of(value).bits:
            return True
        moves = isinstance(user, tile.ViewOp) or user.kind.data in ("cast", "select", "max", "min")
        return bool(moves or step_to(user.result)) and _decides_something(
            user.result, is_maximum or isinstance(user, tile.ReduceOp)
        )

    return any(decides(use.operation) for use in value.uses)


def _unrounded(value: SSAValue, products: Collection[Operation] | None) -> SSAValue | None:
    """In f32, where the store to a 16-bit temp has rounded it. Scores come with their `products`."""
    op, narrow = value.owner, dtype_of(value)
    if not isinstance(op, tile.MapOp | tile.ViewOp) or narrow not in (dtypes.f16, dtypes.bf16):
        return None
    builder = Builder.before(op)
    if ROUNDED in op.attributes:
        if dtype_of(source := op.operands[0]) is not dtypes.f32:
            return None
        if products is None:
            return source
        if not _is_product(source, products) or _decides_something(value):
            return None
        return _as_stored(builder, source, narrow)
    if isinstance(op, tile.ViewOp):
        return (source := _unrounded(op.source, products)) and builder.view(source, op.axes.data)
    if op.kind.data == "select" and any(sides := [_unrounded(side, products) for side in op.of[1:]]):
        wide = (exact or _widened(builder, side, narrow) for exact, side in zip(sides, op.of[1:]))
        return builder.broadcast(builder.map("select", op.of[0], *wide), extents_of(value))
    return None


def _as_stored(builder: Builder, scores: SSAValue, narrow: DType) -> SSAValue:
    """With a mask's constant rounded, and the product overflowing."""
    if tile.constant_of(scores) is not None:
        return _widened(builder, scores, narrow)
    if terms := tile.operands_of(scores, "select"):
        return builder.map("select", terms[0], *(_as_stored(builder, side, narrow) for side in terms[1:]))
    return builder.map("overflow_f16", scores) if narrow is dtypes.f16 else scores


def _widened(builder: Builder, value: SSAValue, narrow: DType) -> SSAValue:
    """A constant stays one, which is how later rules know a mask."""
    if (number := tile.constant_of(value)) is None:
        return builder.cast(value, dtypes.f32)
    return builder.constant(
        float(typed(typed(number, dtype_of(value)), narrow)), dtypes.f32, extents_of(value)
    )


def _is_product(value: SSAValue, products: Collection[Operation]) -> bool:
    """Perhaps scaled, masked with a constant, or added to the zeros that its loop began with."""
    op = value.owner
    if not isinstance(op, tile.MapOp | tile.ViewOp):
        return op in products
    match "view" if isinstance(op, tile.ViewOp) else op.kind.data:
        case "view" | "mul" | "div" | "overflow_f16":
            terms = [x for x in op.operands if not is_scalar(x)]
        case "add":
            terms = [x for x in op.operands if tile.constant_of(x) != 0]
        case "select":
            terms = [x for x in op.operands[1:] if tile.constant_of(x) is None]
        case _:
            terms = []
    return len(terms) == 1 and _is_product(terms[0], products)
