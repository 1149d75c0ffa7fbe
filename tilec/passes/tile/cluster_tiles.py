"""The part of `schedule-grid` that gives neighbouring tiles to the blocks of a cluster, for multicast.

    tile.grid %rows clustered { body(%i) }
becomes
    tile.grid cdiv(%rows, 2) { scf.if 2 * %i + rank < %rows { body(2 * %i + rank) } }

The rest of the pass then deals out the grid as if each cluster were one block.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, UnitAttr
from xdsl.ir import SSAValue

from tilec.analysis.dataflow import HAS_TILE, innermost_block
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.tile.structure import configured, stage_of
from tilec.passes.rewriting import add_if, move


def give_neighbours_to_a_cluster(grid: tile.GridOp) -> None:
    stage, body, count = configured(stage_of(grid)), grid.body.block, grid.count
    blocks, innermost = stage.multicast_size, innermost_block(stage)
    work, uses = list(innermost.ops), set(body.args[0].uses)
    outside, top = Builder.before(grid), Builder(body, body.first_op, grid.location)
    grid.operands, grid.clustered = [outside.map("cdiv", outside.map("max", count, 0), blocks)], None
    grid.group = grid.group and IntAttr(max(1, grid.group.data // blocks))
    own = top.map("add", top.map("mul", body.args[0], blocks), top.add(sm.QueryOp(sm.Query.RANK)).result)
    # Loads that trust the number may stand outside the branch, so it stays within the grid.
    number = top.map("min", own, outside.map("max", outside.map("sub", count, 1), 0))
    body.args[0].replace_uses_with_if(number, lambda use: use in uses)
    branch, then, otherwise = add_if(top.inside(innermost), top.map("lt", own, count))
    branch.attributes[HAS_TILE] = UnitAttr()
    for op in work:
        move(op, then)
    then.add(scf.YieldOp())
    otherwise.add(scf.YieldOp())


def blocks_at_once(host: Builder, stage: tile.StageOp, resident: int) -> SSAValue:
    """With so many on each multiprocessor. A cluster that multicasts counts as one."""
    multiprocessors, cluster = host.add(sm.QueryOp(sm.Query.MULTIPROCESSORS)).result, stage.multicast_size
    if cluster > 2:  # multiprocessors come in pairs, so pairs fill them all
        left_out = host.map("floordiv", multiprocessors, tunables.ONE_LEFT_OUT_OF)
        multiprocessors = host.map("sub", multiprocessors, left_out)
    blocks = host.map("mul", multiprocessors, resident)
    return host.map("max", host.map("floordiv", blocks, cluster), 1) if cluster > 1 else blocks
