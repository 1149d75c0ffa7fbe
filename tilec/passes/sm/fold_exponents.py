"""Takes an online softmax's scale off its scores, and into one FMA with log2(e).

    %x = tile.map mul(%s, %scale)                 %own = sm.thread_max %s
    %d = tile.map sub(%x, %top)                   %d = tile.map sub(%s, %own)
    %e = tile.map mul(%d, log2(e))       ─►       %e = tile.map fma(%d, %scale * log2(e), %rest)
    %p = tile.map exp2(%e)                        with %rest = (%own * %scale - %top) * log2(e)

The largest score still gets an exponent of exactly 0, however large it is. An FMA of the scores themselves
would lose that, and overflow from 10⁹ on; a branch to guard one costs more than it saves. The differences
need no other thread, so they fill the wait for the shuffles that find `%top`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.monotonic import Step, maximum_below, rising_step_to
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.types import layout_of
from tilec.dtypes import LEAST_F32
from tilec.passes.rewriting import ops_in, remove_dead_code

_LEAST_SCORES = 8  # of a row in one thread, to pay for the four operations on their maximum
# Under a smaller slope, it would matter that a score below the maximum overflows f16.
_SLOPES = (2.0**-8, 2.0**64)


@dataclass(frozen=True)
class FoldExponents(ModulePass):
    name = "fold-exponents"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            powers = [each for each in ops_in(stage, tile.MapOp) if each.kind.data == "exp2"]
            if [power for power in powers if _fold(power)]:
                remove_dead_code(stage)


def _fold(power: tile.MapOp) -> bool:
    difference, outer = _private_steps(power.of[0])
    if not (terms := tile.operands_of(difference, "sub")) or not difference.has_one_use():
        return False
    (scores, inner), top = _private_steps(terms[0]), terms[1]
    maximum, slope = maximum_below(top, scores), _slope_of(outer) * _slope_of(inner)
    if not (inner and maximum and _SLOPES[0] <= slope <= _SLOPES[1]) or scores.type != power.result.type:
        return False
    if layout_of(scores).local_shape[maximum.axis.data] < _LEAST_SCORES or top.type != maximum.result.type:
        return False
    builder = Builder.before(maximum)
    own = builder.add(sm.ThreadMaxOp(scores, maximum.axis.data, maximum.result.type)).result
    builder = Builder.before(power)
    below = builder.map("sub", scores, builder.map("max", own, LEAST_F32))  # a mask may hide them all
    rest = _through(builder, outer, builder.map("sub", _through(builder, inner, own), top))
    power.operands = [builder.map("fma", below, slope, rest)]
    return True


def _private_steps(value: SSAValue) -> tuple[SSAValue, list[Step]]:
    """Where the rising steps to this value start whose results nothing else uses, and those steps."""
    steps: list[Step] = []
    while value.has_one_use() and (step := rising_step_to(value)):
        steps.insert(0, step)
        value = step.source
    return value, steps


def _slope_of(steps: list[Step]) -> float:
    return math.prod(tile.constant_of(step.scale) or 1 for step in steps)


def _through(builder: Builder, steps: list[Step], value: SSAValue) -> SSAValue:
    for step in steps:
        value = step.applied_to(builder, value)
    return value
