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
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.passes.rewriting import erase, move, ops_in


class GuardStages(ModulePass):
    name = "guard-stages"
    needs = Form.EXCHANGED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for branch in [x for x in ops_in(op, scf.IfOp) if not x.results and tile.stages_in(x)]:
            if not (test := _what_reads_tensors(branch.cond)):
                continue
            for side in branch.regions:
                for stage in (stage for x in side.ops for stage in tile.stages_in(x)):
                    _guard(stage, test, branch.cond, side is branch.true_region)
                for inner in list(side.ops)[:-1]:
                    move(inner, Builder.before(branch))
            erase(branch)
            for step in reversed(test):
                if not step.results[0].uses:
                    erase(step)


def _what_reads_tensors(value: SSAValue) -> list[Operation]:
    """The loads that a scalar is made of, and the arithmetic from them to it, in order."""
    if isinstance(op := value.owner, tile.LoadOp):
        return [op]
    operands = op.of if isinstance(op, tile.MapOp) else ()
    earlier = list(dict.fromkeys(step for x in operands for step in _what_reads_tensors(x)))
    return [*earlier, op] if earlier and isinstance(op, Operation) else []


def _guard(stage: tile.StageOp, test: Sequence[Operation], condition: SSAValue, wanted: bool) -> None:
    """Before the stage claims anything, but after the launch that wrote the tensor."""
    builder, copies = Builder(stage.body.block, stage.body.block.first_op, stage.location), {}
    if waits := ops_in(stage, sm.AwaitLaunchOp):
        builder.add(sm.AwaitLaunchOp())
    for step in test:
        builder.add(step.clone(copies))
    builder.add(sm.ExitUnlessOp(copies[condition] if wanted else builder.map("not", copies[condition])))
    for wait in waits:
        erase(wait)
