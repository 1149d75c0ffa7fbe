"""Whether a stage is one accumulating loop, whose iterations split-K could give to other blocks."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.abi.sizes import Size
from tilec.analysis.accumulators import has_effects_up_to, reduction_of
from tilec.analysis.dataflow import Slice, innermost_block, terminator_of
from tilec.analysis.polynomials import ScalarPolynomials, is_of_arguments
from tilec.analysis.slices import extents_combined
from tilec.dialects import tile
from tilec.dialects.types import Axis, extents_of, is_scalar, is_tile
from tilec.passes.rewriting import ops_in


class GridAxis(NamedTuple):
    number: SSAValue
    range: tile.RangeOp | None  # None for a scalar axis
    span: Size  # in positions

    @property
    def extent(self) -> Axis | None:
        return self.range.axis.data if self.range else None


class Accumulation(NamedTuple):
    stage: tile.StageOp
    grid: list[GridAxis]
    loop: scf.ForOp
    range: tile.RangeOp  # the loop's
    kinds: list[str]  # the reduction that each carried value undergoes


def accumulation_in(stage: tile.StageOp, polynomials: ScalarPolynomials) -> Accumulation | None:
    loops = [
        (op, cut)
        for op in innermost_block(stage).ops
        if isinstance(op, scf.ForOp) and (cut := _range_of(op, op.ub)) is not None
    ]
    if len(loops) != 1 or (grid := _rectangular_grid(stage, polynomials)) is None:
        return None
    ((loop, cut),) = loops
    if cut.axis.data.size is None and not cut.number.has_one_use():
        return None  # until the size is chosen, a share cannot tell how many ranges precede it
    kinds = [kind for carried in loop.body.block.args[1:] if (kind := reduction_of(carried, loop))]
    if not kinds or len(kinds) < len(loop.res) or has_effects_up_to(loop, stage):
        return None
    end = terminator_of(loop.body.block)
    needed = Slice([end]).ops
    work = [op for op in stage.walk() if op in needed]
    for own in (axis.range for axis in grid if axis.range):
        counts = {extents_of(total).count(own.axis.data) for total in loop.res}
        is_free = own.axis.data.size is None
        if max(counts) > 1 or (is_free and (counts != {1} or _sees_the_tiling(work, own, polynomials))):
            return None
    return Accumulation(stage, grid, loop, cut, kinds)


def _range_of(loop: scf.ForOp | tile.GridOp, count: SSAValue) -> tile.RangeOp | None:
    """The range of a loop or a grid axis that runs forwards over `tiles`."""
    if not isinstance(counting := count.owner, tile.CountOp) or not count.has_one_use():
        return None
    ranges = (op for op in loop.body.ops if isinstance(op, tile.RangeOp) and op.axis == counting.axis)
    return next((op for op in ranges if op.number is loop.body.block.args[0]), None)


def _rectangular_grid(stage: tile.StageOp, polynomials: ScalarPolynomials) -> list[GridAxis] | None:
    axes = []
    for grid in ops_in(stage, tile.GridOp):
        cut = _range_of(grid, grid.count)
        low, high = (
            (polynomials(cut.low), polynomials(cut.high)) if cut else (Size.of(0), polynomials(grid.count))
        )
        if not (is_of_arguments(low) and is_of_arguments(high)):
            return None
        axes.append(GridAxis(grid.body.block.args[0], cut, high - low))
    return axes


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
