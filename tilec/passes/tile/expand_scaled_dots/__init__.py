"""Decodes the operands of a block-scaled GEMM to 16 bits, for the ordinary tensor-core instructions.

    %c = tile.scaled_dot %a, %sa, %b, %sb   ─►   %x = tile.map mul(cast(%a), repeat(cast(%sa))) : f16
                                                 %y = tile.map mul(cast(%b), repeat(cast(%sb))) : f16
                                                 %c = tile.dot %x, %y

An NVFP4 element times its scale has six bits, between 2⁻¹⁰ and 2688, so f16 holds it exactly. An MX scale
only moves the exponent, and bf16 has all of f32's. Blackwell needs neither: its `tile.dot` keeps the scales.

The other things that later passes need not know go here too: a long K of narrow numbers, a `tile.repack` of
a whole axis, which may have to be streamed, and casts from f8e8m0, which has no zero to be padded with.
So do packed integers (`integers.py`).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.bounds import Bounds
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import Axis, dtype_of, extents_of
from tilec.passes.rewriting import kernels_in, ops_in, remove_dead_code, replace, target_of
from tilec.passes.sm.expand_narrow_casts import expand_cast
from tilec.passes.tile.expand_scaled_dots.decoding import LeftOperands, decoded
from tilec.passes.tile.expand_scaled_dots.integers import expand_integers
from tilec.passes.tile.expand_scaled_dots.k_loop import add_k_loops, shorten_steps
from tilec.passes.tile.regroup_in_registers.gathers import repack_by_gathers

_LONGEST_SIDE, _SCALES_IN_A_ROW = 256, (4, 8, 16, 32)
_DEEPEST_BYTES = 256  # a GEMM that keeps its scales is not streamed along K


@dataclass(frozen=True)
class ExpandScaledDots(ModulePass):
    name = "expand-scaled-dots"
    needs = Form.SPECIALIZED
    leaves = Form.DECODED

    temps: bool = True
    """Whether, for `wgmma`, a left operand may be decoded once, by a stage of its own."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            add_k_loops(stage)
            lefts = LeftOperands(stage) if self.temps and target_of(stage).has_wgmma else None
            if lefts:
                shorten_steps(stage)
            for dot in ops_in(stage, tile.ScaledDotOp):
                if not (target_of(dot).has_block_scaling and _leave_to_the_tensor_cores(dot)):
                    replace(dot, [_expanded(dot, lefts)])
            if lefts and lefts.temps:
                remove_dead_code(stage)
        for kernel in kernels_in(op):
            expand_integers(kernel)
        for stage in tile.stages_in(op):
            for repack in ops_in(stage, tile.RepackOp):
                if _may_be_streamed(repack, stage):
                    replace(repack, [repack_by_gathers(repack)])
            for cast in ops_in(stage, tile.MapOp):
                if cast.kind.data == "cast" and dtype_of(cast.of[0]) is dtypes.f8e8m0:
                    expand_cast(cast)


def _may_be_streamed(repack: tile.RepackOp, stage: tile.StageOp) -> bool:
    extents = extents_of(repack.pieces)
    if not any(isinstance(extent, Size) for extent in extents):
        return False
    kernel = tile.kernel_of(stage)
    bounds, symbols = Bounds(kernel), tile.symbols_of(kernel)
    longest = (
        e.size or 1 if isinstance(e, Axis) else bounds.of_size(Size.of(e), symbols).high for e in extents
    )
    return math.prod(longest) > tunables.SURE_TO_FIT or bool(ops_in(stage, tile.DotOp))


def _leave_to_the_tensor_cores(dot: tile.ScaledDotOp) -> bool:
    """They take operands of one width, packed along K, and scales in whole words of four."""
    (rows, depth), columns = extents_of(dot.a), extents_of(dot.b)[1]
    if not all(
        isinstance(e, Axis) or (isinstance(e, int) and 1 < e <= _LONGEST_SIDE) for e in (rows, columns)
    ):
        return False
    if depth not in [x * dot.block for x in _SCALES_IN_A_ROW] or dtype_of(dot.a).bits != dtype_of(dot.b).bits:
        return False
    assert isinstance(depth, int)
    if (depth_bytes := depth * dtype_of(dot.a).bits // 8) > _DEEPEST_BYTES:
        return False
    # Equal constants are padded alike, and the bytes and scales along K must not be padded.
    along_k = (depth, extents_of(dot.a_scale)[1], depth_bytes)
    if any(isinstance(e, int) and e % target_of(dot).mma_rows and e in along_k for e in (rows, columns)):
        return False
    builder, a, b = Builder.before(dot), dot.a, dot.b
    if dtype_of(a) is dtypes.f4e2m1:
        view = b.owner
        if not isinstance(view, tile.ViewOp) or view.axes.data != (1, 0):
            return False
        left, right = a.owner, view.source.owner
        if not isinstance(left, tile.RepackOp) or not isinstance(right, tile.RepackOp):
            return False
        a, b = left.source, builder.view(right.source, (1, 0))
    replace(dot, builder.add(tile.DotOp(a, b, scales=(dot.a_scale, dot.b_scale))).results)
    return True


def _expanded(dot: tile.ScaledDotOp, lefts: LeftOperands | None) -> SSAValue:
    builder = Builder.before(dot)
    if 1 in extents_of(dot.result) and dtype_of(dot.a_scale) is dtypes.f8e4m3:
        return _with_a_vector(builder, dot)
    once = lefts.from_a_temp(dot) if lefts and 1 not in extents_of(dot.result) else None
    a = once or decoded(builder, dot.a, dot.a_scale, 1, dot.block)
    b = decoded(builder, dot.b, dot.b_scale, 0, dot.block)
    return builder.add(tile.DotOp(a, b)).result


def _with_a_vector(builder: Builder, dot: tile.ScaledDotOp) -> SSAValue:
    """No decoded element would be used twice. So eight products are summed as integers, and scaled once."""
    sides = [(dot.a, dot.a_scale), (builder.view(dot.b, (1, 0)), builder.view(dot.b_scale, (1, 0)))]
    is_column = extents_of(dot.result)[1] == 1
    (matrix, scales), (vector, vector_scales) = sides if is_column else sides[::-1]
    words = (builder.add(tile.RepackOp(values, dtypes.i32)).result for values in (matrix, vector))
    sums = builder.cast(builder.map("dot_fp4", *words), dtypes.f32)
    quarters = builder.map("mul", builder.cast(vector_scales, dtypes.f32), 0.25)
    factors = builder.repeat(
        builder.map("mul", builder.cast(scales, dtypes.f32), quarters), 1, dot.block // 8
    )
    total = builder.add(tile.ReduceOp("add", builder.map("mul", sums, factors), 1)).result
    return builder.view(total, (0, 1) if is_column else (1, 0))
