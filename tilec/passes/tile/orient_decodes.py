"""Swaps the operands of a GEMM whose right one is decoded, so that it feeds the MMA from registers.

    %w = tile.map cast(…) : [128, @n]                %w = tile.map cast(…) : [128, @n]
    %c = tile.dot %x, %w : [@m, @n]          ─►      %c = tile.dot view(%w)ᵀ, %xᵀ swapped : [@n, @m]

Each thread then decodes just the weights that it hands to `wgmma`, and none goes back to shared memory. The
rows, which may be few, lie along the instruction's N. A decode also moves down to its product, below all
its loads, so that no decoded tile is alive while the thread waits for another.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilec.analysis.dataflow import inner_loops_around, without_views
from tilec.analysis.decodes import decode_of, is_decoded
from tilec.analysis.slices import operand_slice
from tilec.cost.stage_model import can_be_transposed, sides_of
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import is_tile
from tilec.passes.rewriting import kernels_in, move, ops_in, target_of
from tilec.passes.tile.simplify import simplify
from tilec.passes.tile.transposing import transpose_tiles


class OrientDecodes(ModulePass):
    name = "orient-decodes"
    needs = Form.STREAMED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            stages = [stage for stage in tile.stages_in(kernel) if target_of(stage).has_wgmma]
            if sum(map(_swap, stages)):
                simplify(kernel)
            for dot in (dot for stage in stages for dot in ops_in(stage, tile.DotOp)):
                _sink_decode(dot)


def _swap(stage: tile.StageOp) -> bool:
    dots = ops_in(stage, tile.DotOp)
    if not dots or not all(map(_gains, dots)):
        return False
    decodes = {op for dot in dots for op in (*decode_of(dot.a), *decode_of(dot.b))}
    if not all(op in decodes or can_be_transposed(op) for op in stage.walk()):
        return False
    transpose_tiles(stage, kept=decodes)
    return True


def _gains(dot: tile.DotOp) -> bool:
    """In a loop, a left operand that is loaded before it belongs to attention, or to something like it."""
    left = without_views(dot.a).owner
    is_loaded = isinstance(left, tile.LoadOp) and not is_tile(left.base) and left.parent is dot.parent
    return (is_loaded or is_decoded(dot.a)) and 1 not in sides_of(dot) and is_decoded(dot.b)


def _sink_decode(dot: tile.DotOp) -> None:
    decode = decode_of(dot.a) if inner_loops_around(dot) else []
    loads = [op for op in decode if isinstance(op, tile.LoadOp) and not is_tile(op.base)]
    stays = {x.owner for x in operand_slice((load.result for load in loads), is_tile)}
    first = dot
    for op in reversed(decode):
        users = (use.operation for use in op.results[0].uses)
        if op not in stays and all(x.parent is dot.parent and not x.is_before_in_block(first) for x in users):
            move(op, Builder.before(first))
            first = op
