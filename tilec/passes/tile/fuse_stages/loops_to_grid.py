"""Makes a loop whose trips are independent into an axis of the grid, where another stage can share it.

grid m in tiles(M):                               grid m in tiles(M), n in tiles(N):
    for n in tiles(N):                  ─►            c[m, n] = a[m, :] @ b[:, n]
        c[m, n] = a[m, :] @ b[:, n]
"""

from __future__ import annotations

from xdsl.dialects import scf

from tilec.analysis.dataflow import is_pure
from tilec.analysis.polynomials import is_of_arguments
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.traits import Elementwise
from tilec.passes.rewriting import erase, move
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.nests import Cut, Nest, number_of
from tilec.passes.tile.fuse_stages.placing import add_grid_axis, take_pieces
from tilec.passes.tile.fuse_stages.pointwise import touches_one_place


def regridded(nest: Nest, ctx: FusionContext) -> Nest:
    """A draft; the nest itself if it has no such loop."""
    return ctx.restyled(nest, _independent_loop, _make_grid_axis)


def _independent_loop(nest: Nest) -> Cut | None:
    """It ends the iteration, and what comes before it is cheap enough to do for each trip."""
    loop = nest.block.last_op
    if not isinstance(loop, scf.ForOp) or loop.results:
        return None
    cut, before = nest.cut_of(loop), list(nest.block.ops)[:-1]
    counts_up = (tile.constant_of(loop.lb), tile.constant_of(loop.step)) == (0, 1)
    if not (counts_up and is_of_arguments(cut.low) and is_of_arguments(cut.high)):
        return None
    others = (op for op in before if not (op.has_trait(Elementwise) or isinstance(op, tile.RangeOp)))
    if not all(isinstance(op, tile.LoadOp | tile.CountOp) and is_pure(op, nest.written) for op in others):
        return None

    def follows(write: tile.Access) -> bool:
        if cut.range is not None:
            return cut in (nest.cuts(write) or ())
        return any(start is number_of(cut) and axis < 0 for start, _, axis in write.indices)

    if any(isinstance(op, tile.PrintOp) for op in nest.ops):
        return None
    return cut if all(map(follows, nest.writes)) and touches_one_place(nest, nest.ops) else None


def _make_grid_axis(cut: Cut, nest: Nest, ctx: FusionContext) -> None:
    assert cut.loop is not None
    *before, _ = (op for op in nest.block.ops if op not in [axis.range for axis in nest.axes])
    builder = Builder(nest.block, None, cut.loop.location)
    piece, inside = add_grid_axis(cut, cut.extent, builder, ctx.symbols)
    take_pieces(cut.loop, {cut: piece}, inside)
    for op in (*before, *list(cut.loop.body.block.ops)[:-1]):
        if op is not cut.range:
            move(op, inside)
    erase(cut.loop)
