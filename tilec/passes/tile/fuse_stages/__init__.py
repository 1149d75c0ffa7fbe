"""Fuses stages, so that the tiles that pass between them stay on the chip.

    %t = tile.temp
    tile.stage label="matmul" {                       tile.stage label="matmul+relu" {
      tile.store %t, %c starts(%m, %n)                  %r = tile.map max(%c, %zero)
    }                                          ─►       tile.store %y, %r starts(%m, %n)
    tile.stage label="relu" {                         }
      %x = tile.load %t starts(%m2, %n2)
      %r = tile.map max(%x, %zero)
      tile.store %y, %r starts(%m2, %n2)
    }

The rules are in `rules.py`; this file says in which order they are tried, and on which stages. A stage
that stays apart from a producer says why in its attribute `unfused`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass

from tilec.dialects import tile
from tilec.dialects.forms import Form
from tilec.passes.rewriting import erase, kernels_in, ops_in, remove_dead_code
from tilec.passes.tile.fuse_stages import rules
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.nests import Nest, Refusal
from tilec.passes.tile.fuse_stages.roundings import settle_roundings
from tilec.passes.tile.fuse_stages.siblings import operand_loads
from tilec.passes.tile.fuse_stages.unpacking import unpack_temps

UNFUSED = "unfused"  # the attribute of a stage that says why it stays apart from its producers

# The first round leaves a GEMM's other readers to join each other, as the steps of a norm do. Prologues
# come last, since a stage between two GEMMs is better as the first one's epilogue.
_ROUNDS: Sequence[Sequence[rules.Rule]] = (
    (rules.join_early, rules.inline_early),
    (rules.join_but_prologues,),
    (rules.fuse_attention, rules.inline, rules.join, rules.inline_in_slices),
    (rules.fuse_attention, rules.inline, rules.join, rules.inline_in_slices, rules.join_siblings),
)


@dataclass(frozen=True)
class FuseStages(ModulePass):
    name = "fuse-stages"
    needs = Form.WRITTEN.up_to(Form.SPECIALIZED)

    eagerness: float = 1
    """A fusion may lose so many times the time that it saves, by the estimates."""
    parts: bool = True
    """Whether it computes the parts of a temp that another stage takes: its slices, or a norm's rows."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            if len(tile.stages_in(kernel)) > 1:
                _fuse_all(FusionContext(kernel, self.eagerness, self.parts))


def _fuse_all(ctx: FusionContext) -> None:
    if ctx.takes_parts:
        unpack_temps(ctx)
    for current in _ROUNDS:
        waiting = list(ctx.stages)
        while waiting:
            if (stage := waiting.pop(0)).parent is not None:
                waiting[:0] = _fuse_one(ctx.nest(stage), current, ctx)  # with new producers
    for stage in ctx.stages:
        settle_roundings(stage, has_products=bool(ctx.nest(stage).products))
    for temp in ops_in(ctx.kernel, tile.TempOp):
        users = [use.operation for use in temp.result.uses]
        if all(isinstance(user, tile.StoreOp) for user in users):
            for user in (*users, temp):
                erase(user)
    remove_dead_code(ctx.kernel)


def _fuse_one(consumer: Nest, current: Sequence[rules.Rule], ctx: FusionContext) -> Sequence[tile.StageOp]:
    consumer.stage.attributes.pop(UNFUSED, None)
    reasons = []
    for earlier in _relatives_of(consumer, ctx):
        refusals = []
        for rule in current:
            try:
                with ctx.attempt():
                    if changed := rule(earlier, consumer, ctx):
                        return changed
            except Refusal as refusal:
                refusals.append(refusal)
        if refusals and earlier.written & consumer.read:
            # A GEMM's operand can hardly be joined, so what stops the rules before that matters more.
            reason = refusals[0 if rules.makes_an_operand(earlier, consumer) else -1]
            reasons.append(f"from {earlier.stage.label.data}: {reason}")
    if reasons:
        consumer.stage.attributes[UNFUSED] = StringAttr("; ".join(reasons))
    return []


def _relatives_of(consumer: Nest, ctx: FusionContext) -> list[Nest]:
    """Latest first: the last writer of each tensor that it touches, then GEMMs that share an operand."""
    writers = ctx.last_writers(consumer.read | consumer.written, consumer.stage)
    operands = {load.base for load in operand_loads(consumer)}
    others = (nest for nest in ctx.before(consumer.stage) if nest not in writers)
    return writers + [nest for nest in others if nest.products and operands & nest.read]
