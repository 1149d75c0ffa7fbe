"""Flattens nested loops of MMAs into one main loop, so that the software pipeline fills only once.

    scf.for %r = 0 to 3 {                       scf.for %i = 0 to 3 * %n {
      scf.for %c = 0 to %n { … }       ─►         %r = %i // %n; %c = %i % %n; …
    }                                           }

A convolution as an implicit GEMM is the usual case. What stood between the two loops is recomputed in each
iteration, so it must be light: no loads. Loops with masks stay apart, since `split-masked-loops` needs
their counters.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import GRID_LOOP, defined_inside, maps_float_tiles
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.hardware.targets import MmaUnit
from tilec.passes.rewriting import add_for, kernels_in, move, ops_in, replace
from tilec.passes.tile.simplify import simplify

_MOST_TRIPS = 1 << 31  # of either loop, so that their product fits


class CollapseLoops(ModulePass):
    name = "collapse-loops"
    needs = Form.PADDED.up_to(Form.SCHEDULED)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            while _collapse_one(kernel):
                simplify(kernel)  # hoists the new loop's count, which the next one out needs


def _collapse_one(kernel: func.FuncOp) -> bool:
    for outer in ops_in(kernel, scf.ForOp):
        if (inner := _only_inner_loop(outer)) and _is_gemm_loop(inner):
            bounds = Bounds(kernel)
            if _is_plain(outer, bounds) and _is_plain(inner, bounds):
                _collapse(outer, inner)
                return True
    return False


def _is_plain(loop: scf.ForOp, bounds: Bounds) -> bool:
    is_short = all(bounds(end).within(-_MOST_TRIPS, _MOST_TRIPS) for end in (loop.lb, loop.ub))
    return is_short and GRID_LOOP not in loop.attributes and (tile.constant_of(loop.step) or 0) > 0


def _only_inner_loop(outer: scf.ForOp) -> scf.ForOp | None:
    """The loop that ends this one's body, carries just its variables, and always runs as many times."""
    *light, end = outer.body.block.ops
    inner, variables = light.pop() if light else None, list(outer.body.block.args[1:])
    if not isinstance(inner, scf.ForOp) or any(defined_inside(x, outer) for x in inner.operands[:3]):
        return None
    passes_on = list(inner.iter_args) == variables and list(end.operands) == list(inner.res)
    is_light = all(isinstance(op, tile.MapOp | tile.ViewOp | tile.IotaOp | tile.AssumeOp) for op in light)
    return inner if passes_on and is_light and all(x.has_one_use() for x in variables) else None


def _is_gemm_loop(loop: scf.ForOp) -> bool:
    dots = ops_in(loop, tile.DotOp)
    return bool(dots) and not maps_float_tiles(loop) and all(dot.runs_on is not MmaUnit.FMA for dot in dots)


def _collapse(outer: scf.ForOp, inner: scf.ForOp) -> None:
    builder = Builder.before(outer)
    spans = ((builder.map("max", builder.map("sub", x.ub, x.lb), 0), x.step) for x in (outer, inner))
    rounds, trips = (builder.map("cdiv", span, step) for span, step in spans)
    total = builder.map("mul", rounds, trips)
    loop, body = add_for(builder, builder.constant(0), total, builder.constant(1), outer.iter_args)
    counter, *variables = body.block.args
    outer_count = body.map("min", body.map("udiv", counter, trips), rounds)  # tells the analyses its range
    outer.body.block.args[0].replace_all_uses_with(
        body.map("add", outer.lb, body.map("mul", outer_count, outer.step))
    )
    inner_count = body.map("add", inner.lb, body.map("mul", body.map("urem", counter, trips), inner.step))
    for argument, value in zip(inner.body.block.args, (inner_count, *variables)):
        argument.replace_all_uses_with(value)
    for op in [*list(outer.body.block.ops)[:-2], *inner.body.block.ops]:
        move(op, body)
    replace(outer, loop.res)
