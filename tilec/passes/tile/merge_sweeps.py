"""Reads a streamed row less often from memory.

    %top = scf.for { max(%top, reduce max(%x)) }
    %sum = scf.for { %sum + reduce add(exp(%x - %top)) }
becomes
    %top, %sum = scf.for {
      %new = max(%top, reduce max(%x))
      scf.yield %new, %sum * exp(%top - %new) + reduce add(exp(%x - %new))
    }

A sum of exponentials joins the sweep of their maximum, as an online softmax. The sweeps that remain go to
and fro, so that each begins with what the last one left in L2.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, OpResult, SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import terminator_of, written_tensors
from tilec.analysis.rows import only_maps_and_reduces
from tilec.cost.capacity import CHUNK
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of, extents_of
from tilec.passes.rewriting import add_for, kernels_in, move, ops_in, remove_dead_code, replace

_LOWEST = float(np.finfo(np.float32).min)


class MergeSweeps(ModulePass):
    name = "merge-sweeps"
    needs = Form.STREAMED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            for stage in tile.stages_in(kernel):
                if len(_sweeps_in(stage)) > 1 and only_maps_and_reduces(stage):
                    _merge_all(stage)
                    _alternate(_sweeps_in(stage))
                    remove_dead_code(stage)


class _Sweep(NamedTuple):
    loop: scf.ForOp
    range: tile.RangeOp


def _sweeps_in(stage: tile.StageOp) -> list[_Sweep]:
    """Those that go forwards. The order of a program's own loops is the program's business."""
    return [
        _Sweep(loop, cut)
        for cut in ops_in(stage, tile.RangeOp)
        if isinstance(loop := cut.parent_op(), scf.ForOp) and cut.axis.data.name.startswith(CHUNK)
        if cut.number is loop.body.block.args[0] and cut.number.has_one_use()
    ]


def _only_reduction(sweep: _Sweep, kind: str) -> tile.ReduceOp | None:
    """Of a sweep that does nothing but reduce its axis."""
    loop, body = sweep.loop, sweep.loop.body.block
    if len(loop.res) != 1 or ops_in(loop, tile.StoreOp) or not body.args[1].has_one_use():
        return None
    terms = tile.operands_of(terminator_of(body).operands[0], kind)
    part = terms[1].owner if terms and terms[0] is body.args[1] else None
    if not isinstance(part, tile.ReduceOp) or part.kind.data != kind:
        return None
    is_fresh = tile.constant_of(loop.iter_args[0]) == tile.identity_of(kind, dtype_of(part.result))
    return part if is_fresh and extents_of(part.source)[part.axis.data] == sweep.range.axis.data else None


def _merge_all(stage: tile.StageOp) -> None:
    bounds, written, merged = Bounds(tile.kernel_of(stage)), written_tensors(stage), set[_Sweep]()
    for first, second in itertools.combinations(_sweeps_in(stage), 2):
        if first in merged or second in merged:
            continue
        is_beside = first.loop.parent is second.loop.parent
        is_never_empty = bounds(first.range.high).low > bounds(first.range.low).high
        if is_beside and is_never_empty and (found := _exponentials(first, second, written)):
            _merge(first.loop, second.loop, *found)
            merged |= {first, second}


def _exponentials(
    first: _Sweep, second: _Sweep, written: set[SSAValue]
) -> tuple[tile.ReduceOp, float] | None:
    """The maximum of `x`, and `slope`, if the second sweep sums `exp2((x - maximum) * slope)`."""
    maximum, total = _only_reduction(first, "max"), _only_reduction(second, "add")
    if not (maximum and total) or maximum.axis != total.axis or dtype_of(total.result) != dtypes.f32:
        return None
    if not (powers := tile.operands_of(total.source, "exp2")):
        return None
    factors = tile.operands_of(powers[0], "mul")
    difference, slope = (factors[0], tile.constant_of(factors[1]) or 0) if factors else (powers[0], 1)
    if not (terms := tile.operands_of(difference, "sub")) or not 0 < slope < math.inf:
        return None
    top, found = terms[1], first.loop.res[0]
    if isinstance(view := top.owner, tile.ViewOp) and top.type == found.type:
        is_in_place = all(source in (axis, -1) for axis, source in enumerate(view.axes.data))
        top = view.source if is_in_place else top

    def are_alike(a: SSAValue, b: SSAValue) -> bool:
        if a is b or not (isinstance(a, OpResult) and isinstance(b, OpResult)):
            return a is b
        if a.op is first.range and b.op is second.range:
            return a.index == b.index and a.op.operands[:2] == b.op.operands[:2]
        if not isinstance(a.op, tile.MapOp | tile.ViewOp | tile.IotaOp | tile.ConstantOp | tile.LoadOp):
            return False
        renamed = [second.range.axis.data if e == first.range.axis.data else e for e in extents_of(a)]
        return (
            (a.op.name, a.op.properties, a.op.attributes) == (b.op.name, b.op.properties, b.op.attributes)
            and (dtype_of(a), renamed) == (dtype_of(b), list(extents_of(b)))
            and written.isdisjoint(a.op.operands)
            and len(a.op.operands) == len(b.op.operands)
            and all(map(are_alike, a.op.operands, b.op.operands))
        )

    is_same = top is found and second.loop.res[0].type == found.type and are_alike(maximum.source, terms[0])
    return (maximum, slope) if is_same else None


def _merge(first: scf.ForOp, second: scf.ForOp, maximum: tile.ReduceOp, slope: float) -> None:
    """The exponents are taken from a maximum that is kept finite, since a row may begin with -inf."""
    outside, old = Builder.before(first), first.body.block
    starts = [outside.constant(x, dtypes.f32, extents_of(maximum.result)) for x in (-math.inf, _LOWEST, 0)]
    loop, body = add_for(outside, first.lb, first.ub, first.step, starts)
    for argument, new in zip(old.args, body.block.args):
        argument.replace_all_uses_with(new)
    *work, end = old.ops
    for op in work:
        move(op, body)
    _, _, earlier, total = body.block.args
    finite = body.map("max", earlier, maximum.result)

    def power(value: SSAValue) -> SSAValue:
        return body.map("exp2", body.map("mul", body.map("sub", value, finite), slope))

    part = body.add(tile.ReduceOp("add", power(maximum.source), maximum.axis.data)).result
    body.add(
        scf.YieldOp(*end.operands, finite, body.map("add", body.map("mul", total, power(earlier)), part))
    )
    top, _, total = loop.res
    replace(second, [outside.map("select", outside.map("eq", top, -math.inf), math.nan, total)])
    replace(first, [top])


def _alternate(sweeps: list[_Sweep]) -> None:
    """A sweep that writes keeps its way. One that only reduces can go either way."""
    follows_forwards = dict[Block | None, bool]()
    for loop, cut in reversed(sweeps):
        ends = terminator_of(loop.body.block).operands
        joins = all(any(tile.operands_of(x, kind) for kind in tile.ReduceKind) for x in ends)
        turns = follows_forwards.get(loop.parent, False) and joins and not ops_in(loop, tile.StoreOp)
        if turns:
            last = Builder.before(loop).map("sub", loop.ub, 1)
            cut.operands[2] = Builder.before(cut).map("sub", last, cut.number)
        follows_forwards[loop.parent] = not turns
