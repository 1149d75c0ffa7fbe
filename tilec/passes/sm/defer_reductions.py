"""Lets each thread keep its own part of a running sum or maximum, and joins the parts after the loop.

    scf.for (%total) {                              scf.for (%parts) {
      %s = tile.reduce %p                  ─►         %s = sm.warp_reduce %p    (within each thread only)
      yield %total * %keep + %s                       yield %parts * %keep + %s
    }                                               }
                                                    %total = tile.reduce %parts

The loop loses its shuffles and barriers. Nothing else in it may look at the running value. A factor must be
known not to exceed 1: parts that cancel in their sum could otherwise overflow.
"""

from __future__ import annotations

from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.dataflow import GRID_LOOP, terminator_of
from tilec.analysis.monotonic import never_grows
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of, is_tile, layout_of, retype, shape_of, value_type
from tilec.passes.rewriting import maker, ops_in, remove_dead_code
from tilec.passes.sm.assign_layouts import set_layout


class DeferReductions(ModulePass):
    name = "defer-reductions"
    needs = Form.LAID_OUT

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            for loop in ops_in(stage, scf.ForOp):
                for variable in range(0 if GRID_LOOP in loop.attributes else len(loop.res)):
                    if running := _running_reduction(loop, variable):
                        _defer(loop, variable, running)
            remove_dead_code(stage)


class _Running(NamedTuple):
    reduction: tile.ReduceOp
    axes: tuple[int, ...]  # the view from the reduction's result to the variable
    factor: SSAValue | None  # of a sum's earlier value


def _running_reduction(loop: scf.ForOp, variable: int) -> _Running | None:
    body = loop.body.block
    earlier, update = body.args[1 + variable], terminator_of(body).operands[variable]
    join, factor = earlier.get_user_of_unique_use(), None
    if isinstance(join, tile.MapOp) and join.kind.data == "mul" and tile.operands_of(update, "add"):
        factor, earlier = join.of[join.of[0] is earlier], join.result
        if dtype_of(factor).is_float and not never_grows(factor):
            return None
        join = earlier.get_user_of_unique_use()
    if not isinstance(join, tile.MapOp) or join.result is not update or not update.has_one_use():
        return None
    if join.kind.data not in list(tile.ReduceKind):
        return None
    term = join.of[join.of[0] is earlier]
    axes = tuple(range(len(shape_of(term))))
    if term.type != update.type or not term.has_one_use():
        return None
    if isinstance(view := term.owner, tile.ViewOp):
        term, axes = view.source, view.axes.data
    reduction = term.owner
    if not isinstance(reduction, tile.ReduceOp) or reduction.kind != join.kind or not term.has_one_use():
        return None
    crosses_threads = layout_of(reduction.source).thread_digits(reduction.axis.data)
    return _Running(reduction, axes, factor) if crosses_threads and reduction.parent is body else None


def _defer(loop: scf.ForOp, variable: int, running: _Running) -> None:
    reduction, body = running.reduction, loop.body.block
    kind, axis, dtype = reduction.kind.data, reduction.axis.data, dtype_of(reduction.source)
    source = layout_of(reduction.source)
    layout = source.with_axis(axis, [digit for digit, _ in source.thread_digits(axis)])
    parts_type, identity = value_type(dtype, layout.shape, layout), tile.identity_of(kind, dtype)

    def like_the_parts(builder: Builder, value: SSAValue) -> SSAValue:
        back = [running.axes.index(i) if i in running.axes else -1 for i in range(len(layout.axes))]
        return _viewed(builder, value, back) if is_tile(value) else value

    def mapped(builder: Builder, kind: str, *operands: SSAValue) -> SSAValue:
        return builder.add(tile.MapOp(kind, operands, parts_type)).result

    before = Builder.before(loop)
    positions = before.iota(layout.shape, axis)
    set_layout(positions, layout.projected(shape_of(positions)))
    first = like_the_parts(before, loop.iter_args[variable])
    start = mapped(before, "select", before.map("eq", positions, 0), first, before.constant(identity, dtype))
    loop.operands[3 + variable] = start

    end, parts = terminator_of(body), body.args[1 + variable]
    inside = Builder.before(maker(end.operands[variable], tile.MapOp))
    retype(parts, parts_type)
    term = Builder.before(reduction).add(sm.WarpReduceOp(kind, reduction.source, axis, parts_type)).result
    if running.factor is not None:
        parts = mapped(inside, "mul", parts, like_the_parts(inside, running.factor))
    end.operands[variable] = mapped(inside, kind, parts, term)

    after, result = Builder.after(loop), loop.res[variable]
    retype(result, parts_type)
    total = after.add(tile.ReduceOp(kind, result, axis))
    retype(total.result, reduction.result.type)
    joined = _viewed(after, total.result, list(running.axes))
    result.replace_uses_with_if(joined, lambda use: use.operation is not total)


def _viewed(builder: Builder, value: SSAValue, axes: list[int]) -> SSAValue:
    view = builder.add(tile.ViewOp(value, axes)).result
    set_layout(view, layout_of(value).viewed(axes))
    return view
