"""Spells out what threads exchange: shuffles within a warp, shared memory between warps.

%m = tile.reduce %x            %parts = sm.warp_reduce %x : tile<f32[4], "t4:32">
                         ─►    %all = sm.from_shared (sm.to_shared %parts) : tile<f32[4], "r4">
                               %m = sm.warp_reduce %all
"""

from __future__ import annotations

import itertools

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.dataflow import ancestors
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.layout import WARP, Digit, Layout
from tilec.dialects.tile.collectives import PACKED
from tilec.dialects.types import dtype_of, is_tile, layout_of, retype, shape_of, value_type
from tilec.passes.rewriting import ops_in, replace
from tilec.passes.sm.segments import lower_scan, lower_slice


class LowerCollectives(ModulePass):
    name = "lower-collectives"
    needs = Form.LAID_OUT.up_to(Form.FOLDED)
    leaves = Form.EXCHANGED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            for reduction in ops_in(stage, tile.ReduceOp):
                _lower_reduction(reduction)
            for reduction in filter(_can_go_in_pairs, ops_in(stage, sm.WarpReduceOp)):
                reduction.attributes[PACKED] = UnitAttr()
            for scan in ops_in(stage, tile.ScanOp):
                lower_scan(scan)
            for taken in ops_in(stage, sm.SliceOp):
                lower_slice(taken)
            for convert in ops_in(stage, sm.ConvertOp):
                _lower_conversion(convert)
            for atomic in ops_in(stage, tile.AtomicOp):
                if atomic.result.uses and layout_of(atomic.result).thread_bits != stage.warp_count * WARP - 1:
                    _share_old_values(atomic)
            if stage.cluster_size > 1:
                _await_cluster(stage)


def _await_cluster(stage: tile.StageOp) -> None:
    """After the first loads, so that they are on their way while the other blocks start."""
    body, meets = stage.body.block, sm.AllGatherOp | sm.ToSharedOp | tile.StoreOp | tile.AtomicOp
    opening = itertools.takewhile(lambda op: not op.regions and not isinstance(op, meets), body.ops)
    loads = [op for op in opening if isinstance(op, tile.LoadOp | sm.PrefetchOp)]
    builder = Builder.after(loads[-1]) if loads else Builder(body, body.first_op, stage.location)
    builder.add(sm.AwaitClusterOp())


def _typed(like: SSAValue, layout: Layout) -> Attribute:
    return value_type(dtype_of(like), layout.shape, layout)


def _exchange(builder: Builder, source: SSAValue, type: Attribute) -> SSAValue:
    around = list(ancestors(builder.anchor)) if builder.anchor else []
    in_a_cluster = any(isinstance(op, tile.StageOp) and op.cluster_size > 1 for op in around)
    runs_once = bool(around) and isinstance(around[0], tile.StageOp)
    kind = sm.AllGatherOp if in_a_cluster and runs_once and dtype_of(source).bits >= 32 else sm.ToSharedOp
    shared = builder.add(kind(source, sm.Shared.swizzled(dtype_of(source), shape_of(source))))
    return builder.add(sm.FromSharedOp(shared.result, type)).result


def shuffle_for(op: sm.ConvertOp) -> tuple[type[sm.TransposeQuadsOp | sm.TransposeSquaresOp], int] | None:
    """The operation that makes this conversion within each warp, and its axis, if there is one."""
    source, result = layout_of(op.source), layout_of(op.result)
    for axis in range(len(source.axes)) if dtype_of(op.source).bits in (8, 16) else ():
        if source.quads_transposed(axis) == result or result.quads_transposed(axis) == source:
            return sm.TransposeQuadsOp, axis
        if dtype_of(op.source).bits == 16 and source.squares_transposed(axis) == result:
            return sm.TransposeSquaresOp, axis
    return None


def _lower_conversion(op: sm.ConvertOp) -> None:
    builder = Builder.before(op)
    if shuffle := shuffle_for(op):
        kind, axis = shuffle
        replace(op, builder.add(kind(op.source, axis, op.result.type)).results)
    else:
        replace(op, [_exchange(builder, op.source, op.result.type)])


def _lower_reduction(op: tile.ReduceOp) -> None:
    builder, kind, axis, value = Builder.before(op), op.kind.data, op.axis.data, op.source
    layout = layout_of(value)
    across_warps = [
        Digit(digit.size * digit.stride // max(digit.stride, WARP), max(digit.stride, WARP))
        for digit in layout.axes[axis]
        if digit.size * digit.stride > WARP
    ]
    if across_warps:
        parts = layout.with_axis(axis, across_warps)
        value = builder.add(sm.WarpReduceOp(kind, value, axis, _typed(value, parts))).result
        value = _exchange(
            builder, value, _typed(value, parts.with_axis(axis, _gathered(layout, axis, parts)))
        )
    replace(op, builder.add(sm.WarpReduceOp(kind, value, axis, op.result.type)).results)


def _can_go_in_pairs(op: sm.WarpReduceOp) -> bool:
    """That halves the comparisons, and the row stays in half the registers until it is next used."""
    narrow = [x for x in tile.operands_of(op.source, "cast") if dtype_of(x) in (dtypes.f16, dtypes.bf16)]
    if not narrow or op.kind.data not in ("max", "min") or dtype_of(op.source) is not dtypes.f32:
        return False
    return (
        layout_of(narrow[0]) == layout_of(op.source)
        and layout_of(op.source).run_length(op.axis.data) % 2 == 0
    )


def _gathered(source: Layout, axis: int, parts: Layout) -> list[Digit]:
    """Each thread reads a few of the warps' parts. Many are shared among the lanes that the axis had."""
    count = parts.shape[axis]
    lanes = next((digit for digit in source.axes[axis] if 0 < digit.stride < WARP), None)
    if lanes is None or count <= tunables.PARTS_IN_A_THREAD:
        return [Digit(count)]
    sharing = min(lanes.size, WARP // lanes.stride, count // tunables.PARTS_IN_A_THREAD)
    return [Digit(count // sharing), Digit(sharing, lanes.stride)]


def _share_old_values(atomic: tile.AtomicOp) -> None:
    """Of the threads that hold one element, only the first ran the atomic."""
    builder, old = Builder.after(atomic), atomic.result
    users = {use.operation for use in old.uses}
    if is_tile(old):
        shared = _exchange(builder, old, old.type)
    else:
        boxed = builder.broadcast(old, [1])
        retype(boxed, _typed(old, Layout(((),))))
        shared = builder.view(_exchange(builder, boxed, boxed.type), [])
    old.replace_uses_with_if(shared, lambda use: use.operation in users)
