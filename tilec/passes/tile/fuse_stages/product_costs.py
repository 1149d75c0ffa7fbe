"""Refuses the fusions that would take from a GEMM its large tiles, or its share of the GPU.

A size whose class is not known counts as large, but for the width of attention's values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilec.analysis.slices import Step, extents_combined
from tilec.cost import sketches, tunables
from tilec.cost.stage_model import MMA_COLUMNS, WARPGROUP_ROWS
from tilec.dialects.types import Extent, extents_of
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.joining import Join
from tilec.passes.tile.fuse_stages.nests import Cut, Nest, Refusal, is_free
from tilec.passes.tile.fuse_stages.siblings import operand_loads

_TEMP_BYTES = 4  # of an element that goes from one launch to the next
_TOO_WIDE = f"whole rows are needed, and may be longer than the {MMA_COLUMNS} columns of a product's tile"


def check_products_pay(join: Join, ctx: FusionContext) -> None:
    shared = {axis.extent for axis in join.axes if None not in axis.cuts} | {1}
    for side, nest in enumerate(join.nests):
        if nest.products:
            _check_tiling_survives(join, side, ctx)
            _check_no_wide_rows(join, side, ctx)
        elif any(not {*shape} <= shared for shape in join.shapes(side)):
            raise Refusal("tiles with other axes than the product's would crowd out its accumulator")
    if all(nest.products for nest in join.nests):
        _check_accumulators(join, shared, ctx)


def check_stream_pays(
    nest: Nest, reductions: Sequence[Step], repeating: Sequence[Cut], ctx: FusionContext
) -> None:
    """`repeating` are the axes of the grid along which the same scores are computed again."""
    if any(ctx.bound(cut.span).low > (1 if cut.is_scalar else MMA_COLUMNS) for cut in repeating):
        raise Refusal(f"the scores would be computed again for every {MMA_COLUMNS} columns of the product")
    totals = [extents_of(step.op.results[0]) for step in reductions]
    products = (shape for step, shape in zip(reductions, totals) if step.op in nest.products)
    columns = sum(max(map(ctx.longest, shape)) for shape in products)
    if columns > MMA_COLUMNS or sum(map(ctx.elements, totals)) > 2 * tunables.MOST_HELD:
        raise Refusal("the running sums would not fit the registers")
    blocks = _blocks([(cut, cut.extent) for cut in nest.axes], ctx)
    # Apart, the scores and their weights go through memory. Both products count as alike.
    keys, rows = ctx.longest(reductions[0].extent), math.prod(ctx.bound(cut.span).high for cut in nest.axes)
    saved = 2 * sketches.of_a_sweep(ctx.target, rows * keys, 2 * _TEMP_BYTES)
    if not ctx.pays(_lost_on_few_blocks(blocks, 2 * columns, keys, ctx), saved):
        raise Refusal("with so few rows and so many keys, one loop would leave most of the GPU idle")


def _lost_on_few_blocks(blocks: int, columns: int, depth: int, ctx: FusionContext) -> float:
    """Against the whole GPU, if each block multiplies its rows by a right operand of this shape."""
    results, target = blocks * WARPGROUP_ROWS * columns, ctx.target
    if not 0 < blocks < target.multiprocessors or not columns:
        return 0
    spread = sketches.of_a_product(target, results, depth, blocks, target.multiprocessors / blocks)
    return sketches.of_a_product(target, results, depth, blocks) - spread


def _blocks(grid: Sequence[tuple[Cut, Extent]], ctx: FusionContext) -> int:
    """The most that these axes can give, in pieces of these extents."""
    sizes = [WARPGROUP_ROWS if is_free(extent) else ctx.longest(extent) for _, extent in grid]
    return math.prod(-(-ctx.bound(cut.span).high // size) for (cut, _), size in zip(grid, sizes))


def _check_tiling_survives(join: Join, side: int, ctx: FusionContext) -> None:
    nest, names = join.nests[side], join.names(side)
    sides = {extent for dot in nest.products for extent in extents_of(dot.result)[-2:]}
    changed = [axis for cut, axis in join.imposed_on(side) if cut.extent in sides]
    least = tunables.GEMM_TILE if join.is_large(ctx) else tunables.LEAST_GEMM_TILE
    for length in (ctx.longest(axis.extent) for axis in changed if axis.is_grid):
        if not least <= length <= MMA_COLUMNS:
            raise Refusal(f"the other stage needs tiles of {length}, which do not suit the tensor cores")
    columns = max((ctx.longest(axis.extent) for axis in changed if not axis.is_grid), default=0)
    if columns > MMA_COLUMNS:
        raise Refusal(_TOO_WIDE)
    for dot in nest.products if changed else ():
        if ctx.elements(names.get(e, e) for e in extents_of(dot.result)) > tunables.MOST_HELD:
            raise Refusal("the product's tile would not fit the registers")
    blocks = _blocks([(axis.cut, axis.extent) for axis in join.axes if axis.is_grid], ctx)
    depth = max(ctx.bound(depth).high for depth in nest.depths)
    saved = sketches.of_a_sweep(ctx.target, blocks * WARPGROUP_ROWS * columns, 2 * _TEMP_BYTES)
    if not ctx.pays(_lost_on_few_blocks(blocks, columns, depth, ctx), saved):
        raise Refusal("with whole rows, too few blocks would share the product")


def _check_no_wide_rows(join: Join, side: int, ctx: FusionContext) -> None:
    """Where a product already takes a long axis whole, it would be repeated for each sweep along it."""
    summed = {extents_of(dot.a)[-1] for dot in join.nests[side].products}
    mixed = {extent for op in join.nests[1 - side].ops for extent in extents_combined(op)}
    for axis in join.axes:
        ours, theirs = axis.cuts[side], axis.cuts[1 - side]
        if ours and theirs and not axis.is_grid and ctx.longest(axis.extent) > MMA_COLUMNS:
            if theirs.extent in mixed:
                raise Refusal(_TOO_WIDE)
            if ours.extent in summed:
                raise Refusal("the product would hold all of its summed axis at once")


def _check_accumulators(join: Join, shared: set[Extent], ctx: FusionContext) -> None:
    """Several accumulators make each smaller, and so need more loads, unless they share an operand."""
    results = [
        {join.names(side).get(e, e) for e in extents_of(dot.result)}
        for side, nest in enumerate(join.nests)
        for dot in nest.products
    ]
    if not all(extents <= shared for extents in results):
        raise Refusal("each tile of one product needs several tiles of the other")
    if len(results) > tunables.MOST_ACCUMULATORS:
        raise Refusal(f"{len(results)} accumulators at once would make each too narrow for the tensor cores")
    if len(results) * max(map(ctx.elements, results)) > tunables.MOST_HELD:
        raise Refusal("the accumulators of these sizes would not fit the registers together")
    first, second = ({load.base for load in operand_loads(nest)} for nest in join.nests)
    is_deep = any(ctx.bound(depth).low > MMA_COLUMNS for nest in join.nests for depth in nest.depths)
    if first.isdisjoint(second) and is_deep and join.is_large(ctx):
        raise Refusal("the two products share no operand, and are faster with a large tile each")
