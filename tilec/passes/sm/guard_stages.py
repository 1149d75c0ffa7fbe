"""Moves a branch on a tensor's contents into the stages that it chooses between: the host reads no tensor.

    %safe = tile.load %flag …                   tile.stage {
    scf.if %safe {                                %safe = tile.load %flag …
      tile.stage { … }                 ─►         sm.exit_unless %safe
    }                                             …

The stages of both sides are launched, and those of one end at once.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from tilec.analysis.slices import operand_slice
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.tile.structure import stage_of
from tilec.passes.rewriting import erase, move, ops_in


class GuardStages(ModulePass):
    name = "guard-stages"
    needs = Form.EXCHANGED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not (reads := _reads_by_the_host(op)):
            return
        branches = [x for x in ops_in(op, scf.IfOp) if x.cond.owner in reads and not stage_of(x)]
        for stage in tile.stages_in(op):
            _guard(stage, reads, [branch for branch in branches if branch.is_ancestor(stage)])
        for branch in branches:
            for inner in [inner for side in branch.regions for inner in list(side.ops)[:-1]]:
                move(inner, Builder.before(branch))
            erase(branch)
        for read in reversed(reads):
            erase(read)


def _reads_by_the_host(module: ModuleOp) -> list[Operation]:
    """The loads outside all stages, and the arithmetic there that depends on them, in order."""
    reads: list[Operation] = []
    for op in module.walk():
        follows = reads and isinstance(op, tile.MapOp) and any(x.owner in reads for x in op.of)
        if (follows or isinstance(op, tile.LoadOp)) and not stage_of(op):
            reads.append(op)
    return reads


def _guard(stage: tile.StageOp, reads: Sequence[Operation], branches: Sequence[scf.IfOp]) -> None:
    """Before the stage claims anything, but after the launch that wrote the tensor."""
    users = list(stage.walk())
    wanted = [*(branch.cond for branch in branches), *(x for op in users for x in op.operands)]
    needed = operand_slice((x for x in wanted if x.owner in reads), lambda x: x.owner in reads)
    if not needed:
        return
    builder, copies = Builder(stage.body.block, stage.body.block.first_op, stage.location), {}
    if waits := ops_in(stage, sm.AwaitLaunchOp):
        builder.add(sm.AwaitLaunchOp())
    for read in (op for op in reads if op.results[0] in needed):
        builder.add(read.clone(copies))
    for branch in branches:
        holds = copies[branch.cond]
        builder.add(
            sm.ExitUnlessOp(holds if branch.true_region.is_ancestor(stage) else builder.map("not", holds))
        )
    for user in users:
        user.operands = [copies.get(x, x) for x in user.operands]
    for wait in waits:
        erase(wait)
