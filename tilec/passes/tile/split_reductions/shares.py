"""Shares of a loop over `tiles`: the grid axis that counts them, and the positions that each has."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from tilec.abi.sizes import Size
from tilec.analysis.dataflow import innermost_block
from tilec.analysis.polynomials import ScalarPolynomials, is_of_arguments
from tilec.cost.split_k import share_multiple
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis
from tilec.passes.rewriting import move, ops_in


class GridAxis(NamedTuple):
    number: SSAValue
    range: tile.RangeOp | None  # None for a scalar axis
    span: Size  # in positions

    @property
    def extent(self) -> Axis | None:
        return self.range.axis.data if self.range else None


def range_of(loop: scf.ForOp | tile.GridOp) -> tile.RangeOp | None:
    """The range of a loop or a grid axis over `tiles`."""
    count = loop.ub if isinstance(loop, scf.ForOp) else loop.count
    if not isinstance(counting := count.owner, tile.CountOp):
        return None
    return next(
        (op for op in loop.body.ops if isinstance(op, tile.RangeOp) and op.axis == counting.axis), None
    )


def runs_forwards(loop: scf.ForOp | tile.GridOp, cut: tile.RangeOp) -> bool:
    """And nothing else asks how many ranges there are."""
    count = loop.ub if isinstance(loop, scf.ForOp) else loop.count
    return cut.number is loop.body.block.args[0] and count.has_one_use()


def loops_over_tiles(stage: tile.StageOp) -> dict[scf.ForOp, tile.RangeOp]:
    """The outermost ones."""
    loops = (op for op in innermost_block(stage).ops if isinstance(op, scf.ForOp))
    return {loop: cut for loop in loops if (cut := range_of(loop))}


def rectangular_grid(stage: tile.StageOp, polynomials: ScalarPolynomials) -> list[GridAxis] | None:
    axes = []
    for grid in ops_in(stage, tile.GridOp):
        cut = cut if (cut := range_of(grid)) and runs_forwards(grid, cut) else None
        low, high = (
            (polynomials(cut.low), polynomials(cut.high)) if cut else (Size.of(0), polynomials(grid.count))
        )
        if not (is_of_arguments(low) and is_of_arguments(high)):
            return None
        axes.append(GridAxis(grid.body.block.args[0], cut, high - low))
    return axes


def add_share_axis(stage: tile.StageOp, splits: int) -> SSAValue:
    ops, builder = list(stage.body.block.ops), Builder(stage.body.block, None, stage.location)
    shares = builder.add(tile.GridOp(builder.constant(splits))).body.block
    for op in ops:
        move(op, builder.inside(shares))
    shares.args[0].name_hint = "share"
    return shares.args[0]


def ends_of_share(
    builder: Builder, cut: tile.RangeOp, share: SSAValue, splits: int
) -> tuple[SSAValue, SSAValue]:
    """The last shares may be empty, and then end before they start."""
    multiple, span = share_multiple(cut.axis.data), builder.map("sub", cut.high, cut.low)
    length = builder.map("mul", builder.map("cdiv", span, multiple * splits), multiple)
    low = builder.map("add", cut.low, builder.map("mul", share, length))
    return low, builder.map("min", builder.map("add", low, length), cut.high)


def shares_in_use(span: Size, axis: Axis, splits: int) -> Size:
    length = Size.call("cdiv", span, share_multiple(axis) * splits) * share_multiple(axis)
    return Size.call("min", Size.call("cdiv", span, length), splits)


def run_over(loop: scf.ForOp, cut: tile.RangeOp, low: SSAValue, high: SSAValue) -> None:
    """Keeps a loop to a part of its positions. `k.number` still counts from the start of the whole."""
    builder, axis, number = Builder.before(loop), cut.axis.data, cut.number
    other_uses = [use for use in number.uses if use.operation is not cut]
    if other_uses and axis.size:  # without a size, they are those of a sweep's folds, which start afresh
        earlier = builder.map("floordiv", builder.map("sub", low, cut.low), axis.size)
        overall = Builder.after_definition(number).map("add", number, earlier)
        for use in other_uses:
            use.operation.operands[use.index] = overall
    loop.operands[1] = builder.add(tile.CountOp(low, high, axis)).result
    cut.operands = [low, high, number]
