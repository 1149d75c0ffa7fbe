"""Launches the split-K blocks that are to share a multiprocessor as one block.

    tile.stage blocks(512) resident=4 split_k=8 bundled
becomes
    tile.stage blocks(128) resident=1 split_k=8 bundle=4

The hardware spreads small blocks unevenly, and leaves multiprocessors out of clusters of more than two. A
bundle fills one, and two bundles make a cluster. Each member keeps its own warps, rings and barriers.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.passes import ModulePass

from tilec.analysis.bounds import Bounds
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.layout import WARP, WARPGROUP
from tilec.dialects.tile.structure import configured
from tilec.hardware.targets import BUNDLES_IN_A_CLUSTER, bundles_hold_whole_tiles
from tilec.passes.rewriting import ops_in, target_of

_ALIGNMENT = 1024  # of swizzled tiles
_REGISTERS_OF_FOUR = 32, 112  # their producers are a warpgroup, which can trade; all start with 96


class BundleBlocks(ModulePass):
    name = "bundle-blocks"
    needs = Form.PLANNED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            if stage.bundled and _can_be_bundled(stage):
                _bundle(stage)
            stage.bundled = None


def _bytes_each(stage: tile.StageOp) -> int:
    return target_of(stage).shared_bytes // stage.resident_blocks // _ALIGNMENT * _ALIGNMENT


def _can_be_bundled(stage: tile.StageOp) -> bool:
    """Shared memory may have left fewer blocks resident than were asked for, and the loop no producer."""
    members, threads = stage.resident_blocks, [role.threads.data for role in ops_in(stage, sm.RoleOp)]
    has_whole_tiles = stage.split_k and bundles_hold_whole_tiles(members, stage.split_k.data)
    fits = configured(stage.shared_bytes).data <= _bytes_each(stage)
    return members > 1 and threads == [WARP, WARPGROUP] and bool(has_whole_tiles) and fits


def _bundle(stage: tile.StageOp) -> None:
    host, members, blocks = Builder.before(stage), stage.resident_blocks, configured(stage.blocks)
    together = BUNDLES_IN_A_CLUSTER * members
    roles, is_even = ops_in(stage, sm.RoleOp), Bounds(tile.kernel_of(stage))(blocks).divisible_by(together)
    # The last cluster's spare members leave within their roles, so that they have traded their registers.
    for role in () if is_even else roles:
        builder = Builder(role.body.block, role.body.block.first_op, stage.location)
        builder.add(
            sm.ExitUnlessOp(builder.map("lt", builder.add(sm.QueryOp(sm.Query.BLOCK)).result, blocks))
        )
    for role, registers in zip(roles, _REGISTERS_OF_FOUR if members * WARP == WARPGROUP else ()):
        role.registers = IntAttr(registers)
    stage.operands = [host.map("mul", host.map("cdiv", blocks, together), BUNDLES_IN_A_CLUSTER)]
    stage.shared_bytes = IntAttr(members * _bytes_each(stage))
    stage.bundle, stage.resident = IntAttr(members), IntAttr(1)
