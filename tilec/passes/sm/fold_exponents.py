"""Leaves one FMA before each `exp2` of an online softmax, for the rows where that is safe.

    %x = tile.map mul(%s, %scale)                 %s', %top' = scf.if (some row's |%top| is large) {
    %d = tile.map sub(%x, %top)                     in those rows, ((%s * %scale - %top) / %scale, 0)
    %e = tile.map mul(%d, log2(e))       ─►       } else { %s, %top }
    %p = tile.map exp2(%e)                        %e = tile.map fma(%s', %scale * log2(e), %top' * -log2(e))

The FMA's terms are rounded before they cancel, so the exponent is off by up to 3 · 2⁻²⁴ · |top|. That is
2⁻¹⁴ at the limit of 256, and would overflow at 10⁹. Larger rows subtract first, as the program says, in a
branch that a warp takes together. Only those rows get the roundings of fused temps. No row's result depends
on another's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.dataflow import inner_loops_around, last_user_in
from tilec.analysis.monotonic import Step, step_to
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, is_tile, layout_of
from tilec.passes.rewriting import add_if, ops_in, remove_dead_code

_LARGEST_INTERCEPT = 256 * math.log2(math.e)
_MODERATE = 2.0**40  # a scale up to this, or down to its inverse, can be divided out again


@dataclass(frozen=True)
class FoldExponents(ModulePass):
    name = "fold-exponents"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            for each in ops_in(stage, tile.MapOp):
                if exponent := _exponent_of(each):
                    _fold(exponent)
                    remove_dead_code(stage)


class _Exponent(NamedTuple):
    """`exp2(outer(inner(scores) - top))`."""

    op: tile.MapOp
    outer: list[Step]
    top: SSAValue
    inner: list[Step]
    scores: SSAValue


def _exponent_of(op: tile.MapOp) -> _Exponent | None:
    loops = inner_loops_around(op) if op.kind.data == "exp2" and is_tile(op.result) else []
    if not loops or not ops_in(loops[0], sm.Sums) or not _is_narrowed_or_summed(op.result):
        return None
    difference, outer = _private_steps(op.of[0])
    terms = tile.operands_of(difference, "sub")
    if not terms or not difference.has_one_use() or any(step.scale is None for step in outer):
        return None
    (scores, inner), top = _private_steps(terms[0]), terms[1]
    if not is_tile(top) or scores.type != op.result.type or _held(top) == _held(scores):
        return None
    # The branch works in place, or else a second tile of scores would need registers.
    assert op.parent is not None
    last = last_user_in(op.parent, scores)
    is_free = last is not None and last.is_before_in_block(op) and scores.owner.parent is op.parent
    return _Exponent(op, outer, top, inner, scores) if is_free and (outer or inner) else None


def _private_steps(value: SSAValue) -> tuple[SSAValue, list[Step]]:
    """Where the steps to this value start whose results nothing else uses, and those steps."""
    steps: list[Step] = []
    while value.has_one_use() and (step := step_to(value)):
        steps.insert(0, step)
        value = step.source
    return value, steps


def _held(value: SSAValue) -> int:
    return math.prod(layout_of(value).local_shape)


def _is_narrowed_or_summed(weights: SSAValue) -> bool:
    """Then nothing sees that the largest is not exactly 1."""

    def hides(user: Operation) -> bool:
        kind = user.kind.data if isinstance(user, tile.MapOp | tile.ReduceOp | sm.WarpReduceOp) else None
        if isinstance(user, tile.ViewOp | sm.ConvertOp) or kind in ("mul", "div", "select"):
            return _is_narrowed_or_summed(user.results[0])
        result = dtype_of(user.results[0]) if kind == "cast" else None
        return kind == "add" or (result is not None and result.is_float and result is not result.wide)

    return all(hides(use.operation) for use in weights.uses)


def _fold(exponent: _Exponent) -> None:
    op, outer, top, inner, scores = exponent
    builder = Builder.before(op)
    factor, scale = _product(builder, outer), _product(builder, inner)
    # With any other scale, every row takes the branch, and keeps the scale there.
    magnitude = builder.map("abs", scale)
    is_moderate = builder.map(
        "and", builder.map("le", magnitude, _MODERATE), builder.map("ge", magnitude, 1 / _MODERATE)
    )
    scale = builder.map("select", is_moderate, scale, 1)
    limit = builder.map("div", _LARGEST_INTERCEPT, builder.map("abs", factor))
    limit, inverse = builder.map("select", is_moderate, limit, -1), builder.map("div", 1, scale)

    def is_large(builder: Builder) -> SSAValue:
        return builder.map("gt", builder.map("abs", top), limit)

    branch, slow, fast = add_if(builder, builder.add(sm.AnyInWarpOp(is_large(builder))).result, [scores, top])
    shifted = scores
    for step in inner:
        shifted = slow.map(step.op.kind.data, *step.operands_for(shifted))
    shifted, rows = slow.map("mul", slow.map("sub", shifted, top), inverse), is_large(slow)
    slow.add(scf.YieldOp(slow.map("select", rows, shifted, scores), slow.map("select", rows, 0, top)))
    fast.add(scf.YieldOp(scores, top))
    intercept = builder.map("mul", branch.results[1], builder.map("neg", factor))
    op.operands = [builder.map("fma", branch.results[0], builder.map("mul", scale, factor), intercept)]


def _product(builder: Builder, steps: Sequence[Step]) -> SSAValue:
    scales = [step.scale for step in steps if step.scale is not None] or [builder.constant(1, dtypes.f32)]
    return functools.reduce(lambda a, b: builder.map("mul", a, b), scales)
