"""Has the blocks of a cluster fetch together what all their tiles need: each a part, which TMA multicasts.

    %b = sm.channel                             %b = sm.channel multicast=2
    scf.if %has_tile {                          scf.if %has_tile {
      sm.fetch %a …; sm.fetch %b …     ─►         …
      …                                         } else {
    }                                             sm.fetch %b …; sm.take %b; sm.release %b
                                                }
                                                sm.drain_ring %b

A ring qualifies if neither what it fetches, nor how often, depends on the block's rank. Its slots are free
only once every block has released them, so a block without a tile, at the grid's edge, still goes through
these steps. No block may leave while releases are on their way to it.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from tilec.analysis.dataflow import HAS_TILE, Slice, is_pure, written_tensors
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.traits import FillsSlot
from tilec.passes.rewriting import ops_in, repeat_in_else


class MulticastOperands(ModulePass):
    name = "multicast-operands"
    needs = Form.LAID_OUT

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            if stage.multicast:
                _multicast(stage)


def _multicast(stage: tile.StageOp) -> None:
    guards = [op for op in ops_in(stage, scf.IfOp) if HAS_TILE in op.attributes]
    rings = [ring for ring in ops_in(stage, sm.ChannelOp) if _is_common(ring, guards, stage)]
    for ring in rings:
        ring.multicast = IntAttr(stage.multicast_size)
        Builder(stage.body.block, None, ring.location).add(sm.DrainRingOp(ring.result))

    def is_a_step(op: Operation) -> bool:
        return isinstance(op, sm.FetchOp | sm.TakeOp | sm.ReleaseOp) and op.channel.owner in rings

    for guard in guards:
        repeat_in_else(guard, is_a_step)


def _is_common(ring: sm.ChannelOp, guards: list[scf.IfOp], stage: tile.StageOp) -> bool:
    fillers = [use.operation for use in ring.result.uses if use.operation.has_trait(FillsSlot)]
    needs = Slice([])
    needs.ops.update(guards)  # so that it leaves their conditions out
    needs.extend(fillers)
    differs = any(isinstance(op, sm.QueryOp) and op.what.data is sm.Query.RANK for op in needs.ops)
    written = written_tensors(stage)
    # Only unchanging data is sure to give every block the same addresses.
    is_fetched = all(
        isinstance(op, sm.FetchOp) or op is ring or op.regions or is_pure(op, written) for op in needs.ops
    )
    return (
        is_fetched
        and not differs
        and sm.can_be_fetched_in_parts(sm.shared_of(ring.result), stage.multicast_size)
    )
