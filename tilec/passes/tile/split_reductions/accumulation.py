"""Whether a loop only accumulates, so that split-K could give its iterations to other blocks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Operation, OpResult, SSAValue

from tilec.analysis.accumulators import reduction_of
from tilec.analysis.dataflow import Slice, has_effect, inner_loops_around, terminator_of
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.analysis.slices import extents_combined
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.kinds import Unsplit
from tilec.dialects.types import dtype_of, extents_of, is_scalar, is_tile
from tilec.passes.rewriting import inline_combine, replace
from tilec.passes.tile.split_reductions.independent import keep_to_their_range
from tilec.passes.tile.split_reductions.shares import GridAxis, loops_over_tiles, runs_forwards
from tilec.passes.tile.stream_long_axes.sweeps import RUNNING

Join = str | OpResult  # a ReduceKind, or the result of a fold that goes on from chunk to chunk


class Accumulation(NamedTuple):
    stage: tile.StageOp
    grid: list[GridAxis]
    loop: scf.ForOp
    range: tile.RangeOp  # the loop's
    joins: list[Join]  # for each carried value
    needs: list[scf.ForOp]  # the earlier loops over `tiles` whose results it takes


def accumulation_in(
    stage: tile.StageOp, grid: list[GridAxis], loop: scf.ForOp, polynomials: ScalarPolynomials
) -> Accumulation | Unsplit:
    loops = loops_over_tiles(stage)
    cut, joins = loops[loop], [join for x in loop.body.block.args[1:] if (join := _join_of(x, loop))]
    if len(joins) < len(loop.res):
        return Unsplit.CARRIED
    # Until the size is chosen, a share cannot tell how many ranges precede it.
    is_numbered = not cut.number.has_one_use() and all(isinstance(join, str) for join in joins)
    if not runs_forwards(loop, cut) or (cut.axis.data.size is None and is_numbered):
        return Unsplit.NUMBERED
    end, ops = terminator_of(loop.body.block), list(stage.walk())
    needed = Slice([end]).ops
    work = [op for op in ops if op in needed]
    # The shares run ahead of all the stage's effects, which wait for the stage that has the totals.
    effects = [op for op in ops[: ops.index(end)] if has_effect(op) and not isinstance(op, tile.RangeOp)]
    if not needed.isdisjoint(effects):
        return Unsplit.EFFECTS
    for load, write in itertools.product(work, effects):
        if isinstance(load, tile.LoadOp) and isinstance(write, tile.Access) and load.base is write.base:
            repeats = any(x.is_ancestor(write) for x in inner_loops_around(load))
            is_its_own = load.parent is write.parent is cut.parent and keep_to_their_range(
                [load, write], cut, polynomials
            )
            if ops.index(write) < ops.index(load) or (repeats and not is_its_own):
                return Unsplit.EFFECTS
    if depends_on_tiling(work, loop.res, grid, polynomials):
        return Unsplit.TILING
    return Accumulation(stage, grid, loop, cut, joins, [x for x in loops if x in needed and x is not loop])


def depends_on_tiling(
    work: list[Operation], totals: Sequence[SSAValue], grid: list[GridAxis], polynomials: ScalarPolynomials
) -> bool:
    """Whether a stage that cuts the grid's ranges in its own way could not take the totals over."""
    for own in (axis.range for axis in grid if axis.range):
        counts, is_free = {extents_of(x).count(own.axis.data) for x in totals}, own.axis.data.size is None
        if counts - {0, 1} or (is_free and (0 in counts or _sees_the_tiling(work, own, polynomials))):
            return True
    return False


def _join_of(carried: SSAValue, loop: scf.ForOp) -> Join | None:
    update = terminator_of(loop.body.block).operands[loop.body.block.args.index(carried) - 1]
    match tile.operands_of(update, "select"):
        case [_, _, OpResult(op=tile.FoldOp() as fold) as part] if RUNNING in fold.attributes:
            return part
    factors = tile.operands_of(update, "mul")
    is_product = any(isinstance(x.owner, tile.ReduceOp) and x.owner.kind.data == "mul" for x in factors)
    if is_product and carried in factors and carried.has_one_use() and update.has_one_use():
        return "mul"
    return reduction_of(carried, loop)


def carry_whole_folds(loop: scf.ForOp) -> scf.ForOp:
    """A result that is dead in one share may be needed to join two. Gives the loop, or a new one."""
    body, end, initial = loop.body.block, terminator_of(loop.body.block), list(loop.iter_args)
    totals: dict[Join | None, SSAValue] = {_join_of(carried, loop): carried for carried in body.args[1:]}
    for fold in [op for op in body.ops if isinstance(op, tile.FoldOp) and RUNNING in op.attributes]:
        if not (dead := [part for part in fold.outputs if part not in totals]):
            continue
        for part in dead:
            initial.append(Builder.before(loop).constant(0, dtype_of(part), extents_of(part)))
            totals[part] = body.insert_arg(part.type, len(body.args))
        builder = Builder.before(end)
        joined = inline_combine(
            builder, fold.combine.block, [*(totals[x] for x in fold.outputs), *fold.outputs]
        )
        is_later = builder.map("gt", body.args[0], 0)
        end.operands = [*end.operands, *(builder.map("select", is_later, joined[x.index], x) for x in dead)]
    if len(initial) == len(loop.res):
        return loop
    wider = Builder.before(loop).add(scf.ForOp(loop.lb, loop.ub, loop.step, initial, loop.detach_region(0)))
    replace(loop, wider.res[: len(loop.res)])
    return wider


def _sees_the_tiling(work: list[Operation], cut: tile.RangeOp, polynomials: ScalarPolynomials) -> bool:
    """Whether an element's value could depend on the tile that it lies in: each stage picks its own."""
    axis = cut.axis.data
    moving: set[SSAValue] = {cut.start}  # the scalars that follow the range's start
    for op in (op for op in work if op is not cut):
        if cut.stop in op.operands or cut.number in op.operands or axis in extents_combined(op):
            return True
        if isinstance(op, tile.LoadOp):
            if not _loads_by_position(op, cut, moving, polynomials):
                return True
        elif isinstance(op, tile.IotaOp) and axis in extents_of(op.result):
            if not all(_is_index_of(use.operation, cut) for use in op.result.uses):
                return True
        elif not moving.isdisjoint(op.operands) and not _is_index_of(op, cut):
            is_offset = isinstance(op, tile.MapOp) and op.kind.data in ("add", "sub", "mul")
            if not is_offset or not is_scalar(op.results[0]):
                return True
            moving.add(op.results[0])
    return False


def _is_index_of(op: Operation, cut: tile.RangeOp) -> bool:
    """Whether it is `m.index`: the places in the tile, plus the tile's start."""
    terms = tile.operands_of(op.result, "add") if isinstance(op, tile.MapOp) else ()
    return cut.start in terms and any(
        isinstance(term.owner, tile.IotaOp) and cut.axis.data in extents_of(term) for term in terms
    )


def _loads_by_position(
    load: tile.LoadOp, cut: tile.RangeOp, moving: set[SSAValue], polynomials: ScalarPolynomials
) -> bool:
    """Whether a step of the range's start moves the load as far as a step within the tile does."""
    axis, (start,) = cut.axis.data, polynomials(cut.start).symbols
    for i, index in enumerate(load.indices):
        follows = index.axis >= 0 and extents_of(load.result)[index.axis] == axis
        if is_tile(load.base) and extents_of(load.base)[i] == axis:
            continue  # taken as it is, since the load does not combine along the axis
        if follows:
            line = polynomials(index.start).linear_in(start)
            fine = line is not None and line[0] == polynomials(index.step)
        else:
            fine = index.start not in moving
        if not fine:
            return False
    return moving.isdisjoint((*load.steps, load.value))
