"""Refuses the joins that would be right, but slower than two launches, or too large for the chip.

A size whose class is not known counts as large.
"""

from __future__ import annotations

import math

from xdsl.ir import Operation

from tilec.abi.plan import PORTABLE_CLUSTER
from tilec.analysis.slices import extents_combined
from tilec.cost import sketches, tunables
from tilec.dialects.types import Extent, dtype_of, extents_of
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.joining import Join
from tilec.passes.tile.fuse_stages.nests import Nest, Refusal, is_free
from tilec.passes.tile.fuse_stages.product_costs import check_products_pay
from tilec.passes.tile.fuse_stages.untiling import must_fit


def check_join_pays(join: Join, ctx: FusionContext) -> None:
    if any(nest.products for nest in join.nests):
        check_products_pay(join, ctx)
    else:
        _check_parallelism(join, ctx)
    _check_capacity(join, ctx)
    _check_coalescing(join, ctx)


def _mixes(nest: Nest) -> bool:
    return any(map(extents_combined, nest.ops))


def _check_capacity(join: Join, ctx: FusionContext) -> None:
    """`stream-long-axes` cuts what is too large, but not in every case."""
    largest = [max(map(ctx.elements, join.shapes(side)), default=1) for side in (0, 1)]
    for side, nest in enumerate(join.nests):
        grown = [cut.extent for cut, axis in join.imposed_on(side) if axis.extent != 1]
        held = [op for op in nest.ops if not _is_accumulator(op, nest)]
        if largest[side] > tunables.SURELY_HELD and any(
            must_fit(op, extent) for extent in grown for op in held
        ):
            raise Refusal("a tile that is sorted, indexed or carried through a loop would grow too large")
    producer, consumer = join.nests
    overwritten = (producer.written | consumer.written) & (producer.read | (consumer.read - producer.written))
    may_reload = (_mixes(consumer) and overwritten) or (_mixes(producer) and len(overwritten) > 1)
    if may_reload and max(largest) > tunables.MOST_IN_PLACE and not all(axis.is_grid for axis in join.axes):
        raise Refusal("rows this long are read again for each reduction, and the input is overwritten")


def _is_accumulator(op: Operation, nest: Nest) -> bool:
    """A GEMM's main loop, which has limits of its own."""
    return len(op.results) == 1 and any(dot.parent_op() is op for dot in nest.products)


def _check_parallelism(join: Join, ctx: FusionContext) -> None:
    """A long task for each of a few blocks is fine only if neither stage would have done better alone."""
    columns = {extent for extent in _contiguous_extents(join) if is_free(extent)}
    grid = {axis.extent: axis.cut.span for axis in join.axes if axis.is_grid}

    def length(extent: Extent, nest: Nest) -> int:
        if extent in grid:
            return tunables.LEAST_COALESCED if extent in columns else ctx.longest(extent)
        return ctx.bound(nest.span_of(extent)).high  # a loop gets through all of its axis

    works = [
        max((math.prod(length(e, nest) for e in shape) for shape in join.shapes(side)), default=1)
        for side, nest in enumerate(join.nests)
    ]
    wholes = {axis.extent for axis in join.axes if not axis.is_grid} - {1}
    for side, nest in enumerate(join.nests):
        if len(wholes) > 1 and join.imposed_on(side) and works[side] > tunables.SURELY_HELD:
            raise Refusal("the two stages work along different axes, so a block would need all of both")
        # Where the other stage goes along these axes too, its author has reckoned on a large grid.
        is_alike = wholes <= {extent for shape in join.shapes(1 - side) for extent in shape}
        spans = [(ctx.bound(axis.cut.span), axis.extent) for axis in join.axes if axis.is_grid]
        blocks = math.prod(-(-(span.high if is_alike else span.low) // length(e, nest)) for span, e in spans)
        by_rows = is_alike and not columns
        if _keeps_up(nest, works[side], blocks, by_rows, ctx):
            continue
        # `split-reductions` deals out a long sum, with what only feeds it, but not two long tasks.
        other = join.nests[1 - side]
        spoils_a_split = _mixes(other) and not _keeps_up(other, works[1 - side], blocks, by_rows, ctx)
        if (join.imposed_on(side) or spoils_a_split) and not _only_feeds(join, ctx):
            raise Refusal("the joined grid would have too few blocks to fill the GPU")


def _keeps_up(nest: Nest, elements: int, blocks: int, by_rows: bool, ctx: FusionContext) -> bool:
    """Whether so many blocks, with so many elements each, lose less than a launch and a pass of their own."""
    target, total = ctx.target, elements * max(blocks, 1)
    size = min((dtype_of(op.base).bytes for op in nest.accesses), default=4)
    if by_rows:  # a block holds much of a row at once, and may be a cluster
        step, blocks = tunables.MOST_HELD, max(blocks, 1) * (PORTABLE_CLUSTER if target.has_clusters else 1)
    else:  # few blocks take longer steps
        step, blocks = 2 * tunables.TILE_ELEMENTS, max(blocks, 1)
    spread = sketches.of_a_sweep(target, total, size)
    return ctx.pays(sketches.of_a_sweep(target, total, size, blocks, step) - spread, spread)


def _only_feeds(join: Join, ctx: FusionContext) -> bool:
    """Whether the producer is elementwise, and all of its stores would go."""
    producer, consumer = join.nests
    return not _mixes(producer) and all(
        tensor in consumer.read and ctx.is_private(tensor, ctx.readers(tensor)[:1])
        for tensor in producer.written
    )


def _check_coalescing(join: Join, ctx: FusionContext) -> None:
    for side, nest in enumerate(join.nests):
        for cut, axis in join.imposed_on(side) if join.is_large(ctx) else ():
            if axis.is_grid or ctx.bound(cut.span).low <= tunables.LONGEST_TRANSPOSED:
                continue
            # For each store, the extents along the axes of its tensor.
            walks = [[extents_of(op.tile)[i] for i in op.axes.data if i >= 0] for op in nest.writes]
            is_transposed = any(cut.extent in walk[:-1] and walk[-1] != 1 for walk in walks)
            if is_transposed and axis.extent in _contiguous_extents(join):
                raise Refusal("a block holds too few of these rows to store them as columns at full speed")


def _contiguous_extents(join: Join) -> set[Extent]:
    """Those along the last axis of the largest accesses."""
    found: dict[int, set[Extent]] = {}
    for side, nest in enumerate(join.nests):
        names = join.names(side)
        for op in nest.accesses:
            shape = [names.get(e, e) for e in extents_of(op.tile)]
            if op.axes.data and op.axes.data[-1] >= 0:
                found.setdefault(len(shape) - shape.count(1), set()).add(shape[op.axes.data[-1]])
    return found[max(found)] if found else set()
