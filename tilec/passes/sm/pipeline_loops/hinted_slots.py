"""The part of `pipeline-loops` that holds a stage's rings to the slots that its hint asks for."""

from __future__ import annotations

from xdsl.dialects.builtin import IntAttr

from tilec.analysis.dataflow import inner_loops_around
from tilec.cost.hints import unmet
from tilec.dialects import sm, tile
from tilec.passes.rewriting import maker, ops_in


def pin_slots(stage: tile.StageOp, slots: int) -> None:
    """Of the rings that main loops fill. `plan-shared-memory` then cannot shorten them."""
    fillers = (op for op in stage.walk() if isinstance(op, sm.FetchOp | sm.CopyOp) and inner_loops_around(op))
    rings = {maker(op.channel, sm.ChannelOp) for op in fillers}
    pinned = [ring for ring in rings if ring.slots.data == slots]
    if not pinned and any(map(inner_loops_around, ops_in(stage, sm.Mma))):
        raise unmet(stage, ["no load of its main loop can run ahead of the products, through a ring"])
    for ring in pinned:
        ring.least = IntAttr(slots)
