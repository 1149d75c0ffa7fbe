"""Leaves one FMA before each `exp2` of an online softmax, and does the rare large rows again.

    %x = tile.map mul(%s, %scale)               %e = tile.map fma(%s, %scale * log2(e), %top * -log2(e))
    %d = tile.map sub(%x, %top)                 %p = tile.map exp2(%e)
    %e = tile.map mul(%d, log2(e))      ─►      %h = tile.map cast(%p)
    %p = tile.map exp2(%e)                      %h' = scf.if (some row's |%top| > 256) { as on the left }
    %h = tile.map cast(%p)                            else { %h }

The FMA's terms are rounded before they cancel, so the exponent is off by up to 3 · 2⁻²⁴ · |top|: 2⁻¹⁴ at the
limit, and an overflow at 10⁹. The warp tests that afterwards, where its loop branches anyway: on an H200 a
branch before the FMA costs attention 4 to 6%, and one more operation for each score 7 to 10%. Beside
`mma.sync` the scores have no registers to wait in, so there the test comes first. The headroom of a fused
softmax, a factor `exp2(-k)` after the power, goes into the FMA too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.monotonic import Step, is_at_most_one, rising_step_to, step_to
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.decisions import Cause, search_of
from tilec.dialects.forms import Form
from tilec.dialects.tile.elementwise import SMOOTH
from tilec.dialects.types import dtype_of, is_tile, layout_of
from tilec.passes.rewriting import add_if, kernels_in, maker, move, ops_in, remove_dead_code, replace
from tilec.passes.sm.pipeline_loops.warp_specialization import favour_the_consumers

_LARGEST_INTERCEPT = 256 * math.log2(math.e)
# Under a smaller slope, a score could overflow f16 in a row that is not large.
_SLOPES = (2.0**-7, 2.0**64)
_LARGE_ACCUMULATOR_WORDS = 128  # half of a thread's registers
_WITHIN_A_WARP = (tile.MapOp, tile.ViewOp, sm.WarpReduceOp)


class FoldExponents(ModulePass):
    name = "fold-exponents"
    needs = Form.LAID_OUT.up_to(Form.PIPELINED)
    leaves = Form.FOLDED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            for number, stage in enumerate(tile.stages_in(kernel)):
                if ops_in(stage, sm.Mma):
                    _merge_factors(stage)
                    if not search_of(kernel).has_retried(number, Cause.RARE_BRANCH):
                        _fold_all(stage)


def _merge_factors(stage: tile.StageOp) -> None:
    for product in ops_in(stage, tile.MapOp):
        step = step_to(product.result)
        if step and step.scale and is_tile(step.source) and step.source.has_one_use():
            exponents = [*tile.operands_of(step.source, "exp2"), *tile.operands_of(step.scale, "exp2")]
            if len(exponents) == 2 and _uses_of(product, product.result) and is_at_most_one(step.scale):
                power = maker(step.source, tile.MapOp)
                power.operands = [Builder.before(power).map("add", *exponents)]
                replace(product, power.results)


def _fold_all(stage: tile.StageOp) -> None:
    for power in ops_in(stage, tile.MapOp):
        if (exponent := _exponent_of(power)) and (uses := _uses_of(power, exponent.scores)):
            if isinstance(uses.end, sm.WarpMmaOp):
                _test_first(power, exponent)
            elif isinstance(uses.end, scf.YieldOp | scf.ForOp) and _has_room(stage, exponent):
                _test_afterwards(power, exponent, uses)
    if ops_in(stage, sm.AnyInWarpOp):
        remove_dead_code(stage)
        favour_the_consumers(stage)


class _Exponent(NamedTuple):
    """`outer(inner(scores) - top)`, perhaps plus a scalar `offset`."""

    outer: list[Step]
    top: SSAValue
    inner: list[Step]
    scores: SSAValue
    offset: SSAValue | None


def _exponent_of(power: tile.MapOp) -> _Exponent | None:
    if power.kind.data != "exp2":
        return None
    sums = tile.operands_of(power.of[0], "add")
    has_offset = bool(sums) and not is_tile(sums[1]) and power.of[0].has_one_use()
    shifted, offset = sums if has_offset else (power.of[0], None)
    difference, outer = _private_steps(shifted)
    if not (terms := tile.operands_of(difference, "sub")) or not difference.has_one_use():
        return None
    (scores, inner), top = _private_steps(terms[0]), terms[1]
    if scores.type != power.result.type or not is_tile(top) or _words(top) >= _words(scores):
        return None
    is_moderate = _SLOPES[0] <= _slope_of(outer) * _slope_of(inner) <= _SLOPES[1]
    return _Exponent(outer, top, inner, scores, offset) if outer and is_moderate else None


def _has_room(stage: tile.StageOp, exponent: _Exponent) -> bool:
    """A power of two rounds nothing, so `form-fmas` takes it, and beside a large accumulator that will do."""
    words = [_words(op.results[0]) for op in ops_in(stage, sm.WgmmaOp)]
    is_exact = all(x.scale for x in exponent.inner) and math.frexp(_slope_of(exponent.inner))[0] == 0.5
    return bool(words) and not (is_exact and max(words) >= _LARGE_ACCUMULATOR_WORDS)


def _private_steps(value: SSAValue) -> tuple[SSAValue, list[Step]]:
    """Where the rising steps to this value start whose results nothing else uses, and those steps."""
    steps: list[Step] = []
    while value.has_one_use() and (step := rising_step_to(value)):
        steps.insert(0, step)
        value = step.source
    return value, steps


def _slope_of(steps: list[Step]) -> float:
    return math.prod(tile.constant_of(step.scale) or 1 for step in steps)


def _words(value: SSAValue) -> float:
    return math.prod(layout_of(value).local_shape) * dtype_of(value).bits / 32


class _Uses(NamedTuple):
    """What a warp computes from the powers by itself, the values that leave that, and their first user."""

    ops: list[Operation]
    results: Sequence[SSAValue]
    end: Operation


def _uses_of(power: tile.MapOp, scores: SSAValue) -> _Uses | None:
    """None unless they are rounded or summed, which hides the error."""
    ops: list[Operation] = [power]
    made, end = {power.result}, power.next_op
    while end is not None:
        if any(not made.isdisjoint(inner.operands) for inner in end.walk()):
            if not isinstance(end, _WITHIN_A_WARP):
                break
            ops.append(end)
            made.add(end.result)
        end = end.next_op
    results = [op.results[0] for op in ops if any(use.operation not in ops for use in op.results[0].uses)]
    inputs = [x for op in ops[1:] for x in op.operands if x not in made]
    if end is None:
        return None
    # Until the test, the scores and the inputs keep their registers, as they do beside a delayed MMA.
    return _Uses(ops, results, end) if all(_words(x) < _words(scores) for x in (*results, *inputs)) else None


def _any_is_large(builder: Builder, exponent: _Exponent) -> SSAValue:
    limit = _LARGEST_INTERCEPT / _slope_of(exponent.outer)
    is_large = builder.map("gt", builder.map("abs", exponent.top), limit)
    maker(is_large, tile.MapOp).attributes[SMOOTH] = UnitAttr()
    return builder.add(sm.AnyInWarpOp(is_large)).result


def _test_first(power: tile.MapOp, exponent: _Exponent) -> None:
    """Large rows subtract their top from the scores, and leave the FMA nothing to add."""
    outer, top, inner, scores, offset = exponent
    builder = Builder.before(power)
    any_is_large = _any_is_large(builder, exponent)
    branch, large, small = add_if(builder, any_is_large, [scores])
    difference = large.map("sub", _through(large, inner, scores), top)
    large.add(scf.YieldOp(large.map("mul", difference, 1 / _slope_of(inner))))
    small.add(scf.YieldOp(scores))
    intercept = builder.map("select", any_is_large, 0, builder.map("mul", top, -_slope_of(outer)))
    slope = _slope_of(inner) * _slope_of(outer)
    power.operands = [builder.map("fma", branch.results[0], slope, _plus(builder, intercept, offset))]


def _test_afterwards(power: tile.MapOp, exponent: _Exponent, uses: _Uses) -> None:
    outer, top, inner, scores, offset = exponent
    builder, factor = Builder.before(power), _slope_of(outer)
    intercept = _plus(builder, builder.map("mul", top, -factor), offset)
    quick = builder.map("fma", scores, _slope_of(inner) * factor, intercept)
    any_is_large = _any_is_large(builder, exponent)
    power.operands = [quick]

    later = [[use for use in value.uses if use.operation not in uses.ops] for value in uses.results]
    branch, again, done = add_if(Builder.before(uses.end), any_is_large, uses.results)
    difference = again.map("sub", _through(again, inner, scores), top)
    copies: dict[SSAValue, SSAValue] = {quick: _plus(again, _through(again, outer, difference), offset)}
    for op in uses.ops:
        again.add(op.clone(copies))
    again.add(scf.YieldOp(*(copies[value] for value in uses.results)))
    done.add(scf.YieldOp(*uses.results))
    branch.attributes[sm.RARE] = UnitAttr()
    for result, its_uses in zip(branch.results, later):
        for use in its_uses:
            use.operation.operands[use.index] = result
    _hold_back_the_wait(maker(any_is_large, sm.AnyInWarpOp), scores)


def _hold_back_the_wait(vote: sm.AnyInWarpOp, scores: SSAValue) -> None:
    """ptxas lifts the wait for a delayed MMA above the softmax that should hide it, but not above a release.

    So the release before goes right after the vote, on which the code generator then makes it depend. On an
    H200 that gains up to 6% with heads of 64, and loses 2% with heads of 128, which the tensor cores bound.
    """
    before, after = vote.prev_op, vote.next_op
    while isinstance(before, (*_WITHIN_A_WARP, tile.ReduceOp, tile.ConstantOp)):
        before = before.prev_op
    while after and not isinstance(after, sm.AwaitOp):
        after = after.next_op
    if after and isinstance(before, sm.ReleaseOp) and 2 * sum(map(_words, after.results)) <= _words(scores):
        move(before, Builder.after(vote))


def _plus(builder: Builder, value: SSAValue, offset: SSAValue | None) -> SSAValue:
    return value if offset is None else builder.map("add", value, offset)


def _through(builder: Builder, steps: list[Step], value: SSAValue) -> SSAValue:
    for step in steps:
        value = step.applied_to(builder, value)
    return value
