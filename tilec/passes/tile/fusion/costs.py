"""Refuses the joins that would be right, but slower than two launches, or too large for the chip.

A size whose class is not known counts as large.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tilec.analysis.bounds import Bound
from tilec.dialects.types import Axis, Extent, extents_of
from tilec.passes.tile.fusion.joining import Join, JointAxis
from tilec.passes.tile.fusion.nests import Cut, Nest, Refusal, extents_combined
from tilec.passes.tile.fusion.siblings import operand_loads
from tilec.passes.tile.fusion.unlooping import must_fit
from tilec.passes.tile.fusion.workbench import Workbench
from tilec.passes.tile.streaming.tracing import Step

WIDEST_PRODUCT = 256  # columns of one accumulator
PRODUCT_TILE = 128
_LEAST_PRODUCT_TILE = 32
_LEAST_ROWS = 64  # of one tensor-core instruction
_MOST_ACCUMULATED = 128 * 256
_ENOUGH_BLOCKS = 128
_MOST_FOR_ONE_BLOCK = 32768  # elements that a block gets through in about the time of a launch
_MOST_IN_A_ROW = 131072  # which a cluster shares
_SURELY_HELD = 4096  # elements of a tile that fits beside several others
_MOST_IN_PLACE = 16384
_COALESCED = 32  # positions of a contiguous axis that one block takes together
_MOST_ACCUMULATORS = 3
_MOST_MULTIPLIED_ALONE = 65536  # elements of an operand that a block gets through in the time of a launch
_MANY_KEYS = 4096
_MANY_ELEMENTS = 1 << 20
_LONGEST_TURNED = 1024  # a row of which a block can hold enough to store them as columns


def check_join_pays(join: Join, bench: Workbench) -> None:
    if any(nest.products for nest in join.nests):
        _check_products(join, bench)
    _check_capacity(join, bench)
    _check_parallelism(join, bench)
    _check_coalescing(join, bench)


def check_stream_pays(
    nest: Nest, reductions: Sequence[Step], repeating: Sequence[Cut], bench: Workbench
) -> None:
    """`repeating` are the axes of the grid along which the same scores are computed again."""
    if any(bench.bound(cut.span).low > (1 if cut.is_scalar else WIDEST_PRODUCT) for cut in repeating):
        raise Refusal(f"the scores would be computed again for every {WIDEST_PRODUCT} columns of the product")
    totals = [extents_of(step.op.results[0]) for step in reductions]
    if any(_longest(e, bench) > WIDEST_PRODUCT for shape in totals for e in shape) or (
        sum(_elements(shape, bench) for shape in totals) > 2 * _MOST_ACCUMULATED
    ):
        raise Refusal("the running sums would not fit the registers")
    rows = [(cut.span, _LEAST_ROWS if cut.is_free else _longest(cut.extent, bench)) for cut in nest.axes]
    blocks = math.prod(-(-bench.bound(span).high // size) for span, size in rows)
    if blocks < _ENOUGH_BLOCKS // 4 and _longest(reductions[0].extent, bench) > _MANY_KEYS:
        raise Refusal("with so few rows and so many keys, one loop would leave most of the GPU idle")


def _longest(extent: Extent, bench: Workbench) -> int:
    """A free range counts as 1, since it can shrink to that."""
    return extent.size or 1 if isinstance(extent, Axis) else bench.bound(extent).high


def _elements(shape: Iterable[Extent], bench: Workbench) -> int:
    return math.prod(_longest(extent, bench) for extent in shape)


def _is_large(join: Join, bench: Workbench) -> bool:
    """Whether it is known to keep the GPU busy for much longer than a launch takes."""
    return math.prod(bench.bound(axis.cut.span).low for axis in join.axes) > _MANY_ELEMENTS


def _changes(axis: JointAxis, side: int) -> bool:
    """Whether one stage gets pieces that are fixed, and not its own."""
    cut, extent = axis.cuts[side], axis.extent
    if cut is None or isinstance(extent, Axis):
        return (
            cut is not None and isinstance(extent, Axis) and extent.size not in (None, _size_of(cut.extent))
        )
    return cut.extent != extent and cut.span.constant != 1


def _size_of(extent: Extent) -> int | None:
    return extent.size if isinstance(extent, Axis) else None


def _check_products(join: Join, bench: Workbench) -> None:
    shared = {axis.extent for axis in join.axes if None not in axis.cuts} | {1}
    for side, nest in enumerate(join.nests):
        if not nest.products:
            if any(not {*shape} <= shared for shape in join.shapes(side)):
                raise Refusal("tiles with other axes than the product's would crowd out its accumulator")
            continue
        _check_tiling_survives(join, side, bench)
        summed = {extents_of(dot.a)[-1] for dot in nest.products}
        mixed = {extent for op in join.nests[1 - side].ops for extent in extents_combined(op)}
        for axis in join.axes:
            ours, theirs = axis.cuts[side], axis.cuts[1 - side]
            if ours and theirs and not axis.is_grid and _longest(axis.extent, bench) > WIDEST_PRODUCT:
                if theirs.extent in mixed:
                    raise _rows_too_wide()
                if side == 1 and ours.extent in summed:
                    raise Refusal("the product would hold all of its summed axis at once")
    if all(nest.products for nest in join.nests):
        _check_accumulators(join, shared, bench)


def _rows_too_wide() -> Refusal:
    return Refusal(
        f"whole rows are needed, and may be longer than the {WIDEST_PRODUCT} columns of a product's tile"
    )


def _check_tiling_survives(join: Join, side: int, bench: Workbench) -> None:
    nest, names = join.nests[side], join.names(side)
    sides = {extent for dot in nest.products for extent in extents_of(dot.result)[-2:]}
    changed = [
        (cut, x) for x in join.axes if (cut := x.cuts[side]) and cut.extent in sides and _changes(x, side)
    ]
    for _, axis in changed:
        length = _longest(axis.extent, bench)
        if not axis.is_grid and length > WIDEST_PRODUCT:
            raise _rows_too_wide()
        least = PRODUCT_TILE if _is_large(join, bench) else _LEAST_PRODUCT_TILE
        if axis.is_grid and not least <= length <= WIDEST_PRODUCT:
            raise Refusal(f"the other stage needs tiles of {length}, which do not suit the tensor cores")
    for dot in nest.products if changed else ():
        if _elements((names.get(e, e) for e in extents_of(dot.result)), bench) > _MOST_ACCUMULATED:
            raise Refusal("the product's tile would not fit the registers")
    columns = max((_longest(axis.extent, bench) for _, axis in changed if not axis.is_grid), default=0)
    is_sparse = _blocks(join, _LEAST_ROWS, bench) < _ENOUGH_BLOCKS // 2
    if is_sparse and columns * _deepest(nest, bench).high > _MOST_MULTIPLIED_ALONE:
        raise Refusal("with whole rows, too few blocks would share the product")


def _deepest(nest: Nest, bench: Workbench) -> Bound:
    """The longest of the axes that its products sum over."""
    return max(map(bench.bound, nest.depths))


def _check_accumulators(join: Join, shared: set[Extent], bench: Workbench) -> None:
    """Several accumulators make each smaller, and so need more loads, unless they share an operand."""
    results = [
        {join.names(side).get(e, e) for e in extents_of(dot.result)}
        for side, nest in enumerate(join.nests)
        for dot in nest.products
    ]
    if not all(extents <= shared for extents in results):
        raise Refusal("each tile of one product needs several tiles of the other")
    if len(results) > _MOST_ACCUMULATORS:
        raise Refusal(f"{len(results)} accumulators at once would make each too narrow for the tensor cores")
    if len(results) * max(_elements(extents, bench) for extents in results) > _MOST_ACCUMULATED:
        raise Refusal("the accumulators of these sizes would not fit the registers together")
    first, second = ({load.base for load in operand_loads(nest)} for nest in join.nests)
    is_deep = any(_deepest(nest, bench).low > WIDEST_PRODUCT for nest in join.nests)
    if first.isdisjoint(second) and is_deep and _is_large(join, bench):
        raise Refusal("the two products share no operand, and are faster with a large tile each")


def _check_capacity(join: Join, bench: Workbench) -> None:
    """`stream-long-axes` cuts what is too large, but not in every case."""
    largest = max((_elements(x, bench) for side in (0, 1) for x in join.shapes(side)), default=1)
    for side, nest in enumerate(join.nests):
        grown = [
            cut.extent for x in join.axes if (cut := x.cuts[side]) and _changes(x, side) and x.extent != 1
        ]
        own = max((_elements(shape, bench) for shape in join.shapes(side)), default=1)
        if own > _SURELY_HELD and any(must_fit(op, extent) for extent in grown for op in nest.ops):
            raise Refusal("a tile that is sorted, indexed or carried through a loop would grow too large")
    producer, consumer = join.nests
    overwritten = (producer.written | consumer.written) & (producer.read | (consumer.read - producer.written))
    mixes = any(extents_combined(op) for nest in join.nests for op in nest.ops)
    if overwritten and mixes and largest > _MOST_IN_PLACE and any(not x.is_grid for x in join.axes):
        sweeps = sum(bool(extents_combined(op)) for op in consumer.ops)
        if sweeps or len(overwritten) > 1:
            raise Refusal("rows this long are read again for each reduction, and the input is overwritten")


def _check_parallelism(join: Join, bench: Workbench) -> None:
    """A stage that gives up a grid axis must keep enough blocks, or have little to do in each."""
    for side, nest in enumerate(join.nests):
        if nest.products or not any(_changes(axis, side) for axis in join.axes):
            continue
        wholes = {axis.extent for axis in join.axes if not axis.is_grid} - {1}
        least = {e: _COALESCED for e in _contiguous_extents(join) if _is_free(e)}
        shapes = [[least.get(e) or _longest(e, bench) for e in shape] for shape in join.shapes(side)]
        work = max(map(math.prod, shapes), default=1)
        if len(wholes) > 1 and work > _SURELY_HELD:
            raise Refusal("the two stages work along different axes, so a block would need all of both")
        # Where the other stage goes along these axes too, its author has reckoned on a large grid.
        is_alike = wholes <= {extent for shape in join.shapes(1 - side) for extent in shape}
        spans = [(bench.bound(x.cut.span), x.extent) for x in join.axes if x.is_grid]
        blocks = math.prod(
            -(-(span.high if is_alike else span.low) // (least.get(e) or _longest(e, bench)))
            for span, e in spans
        )
        # `split-reductions` can still deal out a sum whose terms come straight from memory.
        only_feeds = side == 0 and not any(map(extents_combined, nest.ops)) and _only_feeds(join, bench)
        most = _MOST_IN_A_ROW if is_alike and not least else _MOST_FOR_ONE_BLOCK
        if work > most and blocks < _ENOUGH_BLOCKS * (4 if least else 1) and not only_feeds:
            raise Refusal("the joined grid would have too few blocks to fill the GPU")


def _check_coalescing(join: Join, bench: Workbench) -> None:
    for side, nest in enumerate(join.nests):
        for axis in (axis for axis in join.axes if not axis.is_grid and _changes(axis, side)):
            cut = axis.cuts[side]
            assert cut is not None
            # For each store, the extents along the axes of its tensor.
            walks = [[extents_of(op.tile)[i] for i in op.axes.data if i >= 0] for op in nest.writes]
            is_turned = any(cut.extent in walk[:-1] and walk[-1] != 1 for walk in walks)
            is_row = cut.extent != 1 and axis.extent in _contiguous_extents(join)
            if (
                is_turned
                and is_row
                and bench.bound(cut.span).low > _LONGEST_TURNED
                and _is_large(join, bench)
            ):
                raise Refusal("a block holds too few of these rows to store them as columns at full speed")


def _only_feeds(join: Join, bench: Workbench) -> bool:
    return all(
        tensor in join.nests[1].read
        and len(bench.readers(tensor)) == 1
        and bench.is_private(tensor, bench.stages)
        for tensor in join.nests[0].written
    )


def _is_free(extent: Extent) -> bool:
    return isinstance(extent, Axis) and extent.size is None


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


def _blocks(join: Join, free_size: int, bench: Workbench) -> int:
    sizes = {
        x: free_size if _is_free(x.extent) else _longest(x.extent, bench) for x in join.axes if x.is_grid
    }
    return math.prod(-(-bench.bound(axis.cut.span).high // size) for axis, size in sizes.items())
