"""Deals a grid's iterations out to blocks.

    tile.grid %rows { tile.grid %columns { body } }
becomes
    scf.for %t = block to %rows * %columns step blocks { %i = %t // %columns; %j = %t % %columns; body }

Most stages launch a block for each iteration. Those with tensor cores are persistent kernels, so that
one tile's loads overlap the last one's epilogue. Axes whose lengths depend on earlier axes or on data stay
loops that every block walks, each taking every `blocks`-th iteration; the host never reads a tensor.
A queued grid has a block for each iteration, longest first, so that the GPU evens out the multiprocessors.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.bounds import MAX_BLOCKS, Bounds
from tilec.analysis.dataflow import GRID_LOOP, defined_inside, inner_loops_around
from tilec.analysis.slices import operand_slice
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.tile.structure import configured, stage_of
from tilec.hardware.targets import MmaUnit
from tilec.passes.rewriting import add_for, erase, kernels_in, move, ops_in
from tilec.passes.tile.cluster_tiles import blocks_at_once, give_neighbours_to_a_cluster
from tilec.passes.tile.simplify import simplify

_LARGEST_GROUP = 1024


class ScheduleGrid(ModulePass):
    name = "schedule-grid"
    needs = Form.PADDED
    leaves = Form.SCHEDULED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            for grid in ops_in(kernel, tile.GridOp):
                if grid.clustered:
                    give_neighbours_to_a_cluster(grid)
            simplify(kernel)  # hoists each count as far as it can go, which tells what it depends on
            bounds = Bounds(kernel)
            for stage in tile.stages_in(kernel):
                _schedule(stage, bounds)


def _schedule(stage: tile.StageOp, bounds: Bounds) -> None:
    grids, host = ops_in(stage, tile.GridOp), Builder.before(stage)
    if not grids:
        stage.operands = [host.constant(stage.cluster_size)]
        return
    split = next(
        i for i, grid in enumerate(grids) if not any(defined_inside(g.count, grid) for g in grids[i:])
    )
    ragged, flat = grids[:split], grids[split:]
    builder = Builder.before(grids[0])
    block = builder.add(sm.QueryOp(sm.Query.BLOCK)).result
    usual = max(1, min(tunables.RESIDENT_BLOCKS, tunables.RESIDENT_WARPS // stage.warp_count))
    resident = stage.resident.data if stage.resident else usual
    blocks = blocks_at_once(host, stage, resident)
    is_known = not ragged and not any(defined_inside(grid.count, stage) for grid in flat)
    total = _product(host, _counts(host, flat)) if is_known else None
    if total is None:
        _walk(builder, ragged, flat, block)
    elif stage.resident:
        # So many tiles would fill a terabyte. The promise keeps the loop's divisions in 32 bits.
        message = f"a grid of tensor-core products may have at most {MAX_BLOCKS} iterations"
        host.add(tile.RequireOp(host.map("le", total, MAX_BLOCKS), message))
        if any(grid.queued for grid in flat) and not stage.split_k:
            blocks = host.map("min", total, MAX_BLOCKS)
            _run_iteration(builder, block, _counts(builder, flat), flat)
        else:
            blocks = host.map("min", total, blocks)
            _walk(builder, [], flat, block, is_short=True)
    else:
        blocks = host.map("min", total, MAX_BLOCKS)
        if bounds(total).high <= MAX_BLOCKS:
            _run_iteration(builder, block, _counts(builder, flat), flat)
        else:
            _walk(builder, [], flat, block)
    stage.operands = [host.map("mul", blocks, stage.blocks_as_one)]
    erase(grids[0])


def _product(builder: Builder, factors: Sequence[SSAValue]) -> SSAValue:
    return functools.reduce(lambda a, b: builder.map("mul", a, b), factors)


def _counts(builder: Builder, grids: Sequence[tile.GridOp]) -> list[SSAValue]:
    counts = [builder.map("max", grid.count, 0) for grid in grids]
    return [builder.map("cdiv", count, 2) if grid.mirrored else count for grid, count in zip(grids, counts)]


def _grid_loop(
    builder: Builder, start: SSAValue, stop: SSAValue, step: SSAValue, carried: Sequence[SSAValue] = ()
) -> tuple[scf.ForOp, Builder]:
    loop, inner = add_for(builder, start, stop, step, carried)
    loop.attributes[GRID_LOOP] = UnitAttr()
    return loop, inner


def _inline(builder: Builder, body: Block, number: SSAValue) -> None:
    number.name_hint = body.args[0].name_hint
    body.args[0].replace_all_uses_with(number)
    for op in [op for op in body.ops if not isinstance(op, tile.GridOp)]:
        move(op, builder)


def _walk(
    builder: Builder,
    ragged: list[tile.GridOp],
    flat: list[tile.GridOp],
    cursor: SSAValue,
    is_short: bool = False,
) -> SSAValue:
    """`cursor` is how many iterations to skip before this block's next. Gives the cursor afterwards."""
    if ragged:
        loop, inner = _grid_loop(builder, builder.constant(0), ragged[0].count, builder.constant(1), [cursor])
        _inline(inner, ragged[0].body.block, inner.block.args[0])
        inner.add(scf.YieldOp(_walk(inner, ragged[1:], flat, inner.block.args[1])))
        return loop.res[0]
    counts, blocks = _counts(builder, flat), builder.add(sm.QueryOp(sm.Query.BLOCKS)).result
    total, cursor = _product(builder, counts), builder.add(tile.AssumeOp(cursor, 0, MAX_BLOCKS)).result
    total = builder.map("min", total, MAX_BLOCKS) if is_short else total
    loop, inner = _grid_loop(builder, cursor, total, blocks, [cursor])
    end = inner.add(scf.YieldOp(inner.map("add", inner.block.args[0], blocks)))
    _run_iteration(Builder.before(end), inner.block.args[0], counts, flat)
    return builder.map("sub", loop.res[0], total)


def _run_iteration(
    builder: Builder, flat: SSAValue, counts: list[SSAValue], grids: list[tile.GridOp]
) -> None:
    order = sorted(grids, key=lambda grid: (bool(grid.queued), not _is_a_phase(grid)))
    unflatten = _longest_first if order[-1].queued else _unflatten
    numbers = unflatten(builder, flat, [counts[grids.index(grid)] for grid in order], order)
    for grid in grids:
        number = numbers[order.index(grid)]
        if grid.mirrored:
            builder, number = _mirror(builder, number, grid.count)
        _inline(builder, grid.body.block, number)


def _is_a_phase(grid: tile.GridOp) -> bool:
    """Whether it is short and sets the main loops' trips, as a pixel's parity does in a strided gradient.

    It then moves slowest. Otherwise a persistent block could meet the same phase in every wave.
    """
    is_short = 1 < (tile.constant_of(grid.count) or 0) <= tunables.MOST_PHASES
    if not is_short or grid.mirrored or grid.group or getattr(grid.parent_op(), "group", None):
        return False
    mmas = (dot for dot in ops_in(grid, tile.DotOp) if dot.runs_on is not MmaUnit.FMA)
    loops = (loop for dot in mmas for loop in inner_loops_around(dot))
    ends = [x for loop in loops if isinstance(loop, scf.ForOp) for x in (loop.lb, loop.ub)]
    return grid.body.block.args[0] in operand_slice(ends, lambda value: defined_inside(value, grid))


def _unflatten(
    builder: Builder, flat: SSAValue, counts: list[SSAValue], grids: list[tile.GridOp]
) -> list[SSAValue]:
    """Each axis's number, the last moving fastest."""
    numbers: list[SSAValue] = []
    while grids:
        if len(grids) >= 2 and (group := grids[-2].group):
            taken, inner = 2, builder.map("mul", counts[-2], counts[-1])
            within = flat if len(grids) == 2 else builder.map("urem", flat, inner)
            numbers[:0] = _grouped(builder, within, counts[-2], counts[-1], group.data)
        else:
            taken, inner = 1, counts[-1]
            # The first axis needs no remainder, but its limit tells the analyses its range.
            numbers.insert(0, builder.map("urem" if len(grids) > 1 else "min", flat, inner))
        grids, counts = grids[:-taken], counts[:-taken]
        flat = builder.map("udiv", flat, inner)
    return numbers


def _longest_first(
    builder: Builder, flat: SSAValue, counts: list[SSAValue], grids: list[tile.GridOp]
) -> list[SSAValue]:
    """The last axis is uneven. A few waves of its lines are sorted at a time, since a line shares operands.

    It counts backwards, so that the launch ends with a full group, and with that one's shortest iterations.
    """
    stage, count = configured(stage_of(grids[-1])), counts[-1]
    host, lines = Builder.before(stage), _product(builder, [builder.constant(1), *counts[:-1]])
    wave = blocks_at_once(host, stage, stage.resident_blocks)
    sorted_at_once = builder.map(
        "cdiv", builder.map("mul", wave, tunables.QUEUED_WAVES), stage.blocks_in_cluster
    )
    group = builder.map("cdiv", sorted_at_once, builder.map("max", count, 1))
    group = builder.map("min", builder.map("max", group, 1), _LARGEST_GROUP)
    total = builder.map("min", builder.map("mul", lines, count), MAX_BLOCKS)
    backwards = builder.map("max", builder.map("sub", builder.map("sub", total, 1), flat), 0)
    line, number = _grouped(builder, backwards, lines, count, group)
    last = builder.map("max", builder.map("sub", count, 1), 0)
    number = builder.map("min", number, last)
    if configured(grids[-1].queued).data < 0:
        number = builder.map("max", builder.map("sub", last, number), 0)
    return [*_unflatten(builder, line, counts[:-1], grids[:-1]), number]


def _grouped(
    builder: Builder, flat: SSAValue, rows: SSAValue, columns: SSAValue, group: SSAValue | int
) -> list[SSAValue]:
    """Grouped rasterisation: down `group` rows, then across, so that a wave shares operands in L2."""
    group_size = builder.map("mul", columns, group)
    number = builder.map("udiv", flat, group_size)
    within = builder.map("min", builder.map("sub", flat, builder.map("mul", number, group_size)), group_size)
    within = builder.map("max", within, 0)  # these limits never bind; they tell the analyses the ranges
    top = builder.map("min", builder.map("mul", number, group), rows)
    height = builder.map("min", builder.map("sub", rows, top), group)
    height = builder.add(tile.AssumeOp(height, 1, group if isinstance(group, int) else _LARGEST_GROUP)).result
    return [builder.map("add", top, builder.map("urem", within, height)), builder.map("udiv", within, height)]


def _mirror(builder: Builder, pair: SSAValue, count: SSAValue) -> tuple[Builder, SSAValue]:
    """Runs `count - 1 - pair`, then `pair`: where work grows along the axis, every pair has the same."""
    partner = builder.map("max", builder.map("sub", builder.map("sub", count, 1), pair), 0)
    members = builder.map("select", builder.map("eq", partner, pair), builder.constant(1), 2)
    _, inner = _grid_loop(builder, builder.constant(0), members, builder.constant(1))
    number = inner.map("select", inner.map("eq", inner.block.args[0], 0), partner, pair)
    return Builder.before(inner.add(scf.YieldOp())), number
