"""Widens a narrow operand once, in a stage of its own, where a chain of products would do so many times.

    tile.stage {                                     %wide = tile.temp : bf16["L", 128]
      tile.grid m in tiles(S) {                      tile.stage { … tile.store %wide, cast(tile.load %k) }
        scf.for n in tiles(L) {              ─►      tile.stage {
          %s = tile.dot %q, cast(tile.load %k)ᵀ        …  %s = tile.dot %q, (tile.load %wide)ᵀ

Attention over fp8 keys and values converts each of them for every tile of queries, on its way through shared
memory. A plain GEMM is left alone: it can swap its operands, and convert in registers. Like `fuse-stages`,
whose reverse this is, the pass runs while the sizes still have their classes.
"""

from __future__ import annotations

import math
from dataclasses import replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec.abi.sizes import Size
from tilec.analysis.dataflow import without_views
from tilec.analysis.polynomials import is_of_arguments
from tilec.analysis.slices import operand_slice
from tilec.cost import sketches, tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import Axis, TensorType, dtype_of, extents_of, is_tile, tensor_of, value_type
from tilec.dtypes import DType
from tilec.passes import rewriting
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.nests import Cut, Nest, extent_along, number_of
from tilec.passes.tile.fuse_stages.placing import add_grid_axis


class WidenOnce(ModulePass):
    name = "widen-once"
    needs = Form.WRITTEN

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in rewriting.kernels_in(op):
            stages = [stage for stage in tile.stages_in(kernel) if any(map(_widening, _operands(stage)))]
            for stage in stages:
                _widen_operands(stage, FusionContext(kernel))
            if stages:
                rewriting.remove_dead_code(kernel)


def _operands(stage: tile.StageOp) -> list[SSAValue]:
    return list(dict.fromkeys(without_views(dot.b) for dot in rewriting.ops_in(stage, tile.DotOp)))


def _widening(operand: SSAValue) -> tile.LoadOp | None:
    """The load of bytes that it is the cast of."""
    source = tile.operands_of(operand, "cast")
    load = source[0].owner if source else None
    if not isinstance(load, tile.LoadOp) or is_tile(load.base) or tile.constant_of(load.value) != 0:
        return None
    return load if (dtype_of(load.base).bits, dtype_of(operand).bits) == (8, 16) else None


def _widen_operands(stage: tile.StageOp, ctx: FusionContext) -> None:
    nest, temps = ctx.nest(stage), dict[tuple[SSAValue, DType], SSAValue]()
    made_of = operand_slice((dot.a for dot in nest.products), is_tile)
    if not any(dot.result in made_of for dot in nest.products):
        return
    for operand in _operands(stage):
        if (load := _widening(operand)) and load.base not in nest.written and _pays(load, nest, ctx):
            if (key := (load.base, dtype := dtype_of(operand))) not in temps:
                temps[key] = _widened(load.base, dtype, stage, ctx)
            builder = Builder.before(load)
            wide = tile.LoadOp(temps[key], load.indices, builder.constant(0, dtype), operand.type, load.mask)
            operand.replace_all_uses_with(builder.add(wide).result)


def _pays(load: tile.LoadOp, nest: Nest, ctx: FusionContext) -> bool:
    shape = tensor_of(load.base).shape
    shares = [_share_read(load, index, length, nest) for index, length in zip(load.indices, shape)]
    rows = {extents_of(dot.a)[-2] for dot in nest.products} - {*extents_of(load.result)}
    tiles = (
        ctx.bound(cut.span).low / (cut.extent.size or tunables.GEMM_TILE)
        for cut in nest.axes
        if isinstance(cut.extent, Axis) and cut.extent in rows
    )
    repeats, elements = math.prod(tiles) * math.prod(shares), math.prod(ctx.bound(x).high for x in shape)
    lost = sketches.of_instructions(ctx.target, repeats * elements * tunables.WIDENING_INSTRUCTIONS)
    return len(shape) > 1 and repeats > 1 and lost > sketches.of_a_sweep(ctx.target, elements, 1 + 2)


def _share_read(load: tile.LoadOp, index: tile.Index, length: Size, nest: Nest) -> float:
    """Of an axis, by the average block. It is 0 unless the stage surely reads about all of the axis."""
    if is_tile(index.start) or not is_of_arguments(length):
        return 0
    if index.axis < 0:  # an axis of the grid; or a quotient of one, as for a group of heads
        counter = next(iter(tile.operands_of(index.start, "floordiv")), None)
        cuts = (cut for cut in nest.axes if cut.is_scalar)
        return any(
            number_of(x) is counter or (number_of(x) is index.start and x.span == length) for x in cuts
        )
    if tile.constant_of(index.step) != 1:
        return 0
    own = next((x for x in nest.ranges if x.start is index.start), None)
    if own is None:
        return tile.constant_of(index.start) == 0 and extent_along(load, index) in (length, length.constant)
    low, high = nest.polynomials(own.low), nest.polynomials(own.high)
    ends = (high - nest.polynomials(cut.range.stop) + cut.high for cut in nest.axes if cut.range)
    return 0 if low.constant != 0 else 1 if high == length else (length in ends) / 2  # a causal loop


def _widened(tensor: SSAValue, dtype: DType, reader: tile.StageOp, ctx: FusionContext) -> SSAValue:
    host, known = Builder.before(reader), tensor_of(tensor)
    label = f"wide_{tensor.name_hint or 'operand'}"
    temp = host.add(tile.TempOp(label, TensorType(replace(known, dtype=dtype)))).result
    builder, indices = host.inside(host.add(tile.StageOp(label)).body.block), list[tile.Index]()
    extents = [1] * (len(known.shape) - 2) + [ctx.new_axis("rows"), ctx.new_axis("columns")]
    for number, (length, extent) in enumerate(zip(known.shape, extents), 2 - len(extents)):
        piece, builder = add_grid_axis(Cut(Size.of(0), length, extent), extent, builder, ctx.symbols)
        indices.append(tile.Index(piece.start, builder.constant(1), max(number, -1)))
    type = value_type(known.dtype, extents[-2:])
    narrow = builder.add(tile.LoadOp(tensor, indices, builder.constant(0, known.dtype), type)).result
    builder.add(tile.StoreOp(temp, indices, builder.cast(narrow, dtype)))
    return temp
