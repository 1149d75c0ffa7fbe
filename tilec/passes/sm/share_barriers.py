"""Rings that one loop goes round in step get one set of mbarriers between them.

    %w = sm.channel slots=9 barriers=0                 %w = sm.channel slots=8 barriers=0
    %x = sm.channel slots=8 barriers=144     ─►        %x = sm.channel slots=8 barriers=0

A trip then waits once, at its first take, and arrives once, at its last release. That pays where the
consumers are short of time for instructions, as when they decode or scale an operand.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass

from tilec.cost import tunables
from tilec.cost.resources import accumulator_registers, operand_registers
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.decisions import schedule_of
from tilec.dialects.forms import Form
from tilec.dialects.kinds import Overlap
from tilec.passes.rewriting import move, ops_in

_STEPS = (sm.FetchOp, sm.TakeOp, sm.ReleaseOp)
_Blocks = tuple[frozenset[Block | None], frozenset[Block | None]]  # that fetch, and that take


class ShareBarriers(ModulePass):
    name = "share-barriers"
    needs = Form.PLANNED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            has_one_fetcher = not any(fetch.warp for fetch in ops_in(stage, sm.FetchOp))
            if stage.ping_pong or stage.multicast or not has_one_fetcher:
                continue
            in_step: dict[_Blocks, list[sm.ChannelOp]] = {}
            for ring in ops_in(stage, sm.ChannelOp):
                # A short ring would shorten the others.
                blocks = _blocks_of(ring)
                is_crowded = blocks and all(map(_is_short_of_registers, blocks[1]))
                if blocks and ring.slots.data >= (2 if is_crowded else tunables.LEAST_SHARED_SLOTS):
                    in_step.setdefault(blocks, []).append(ring)
            for rings in in_step.values():
                _share(rings)


def _is_short_of_time(block: Block | None) -> bool:
    schedule = schedule_of(loop) if block and isinstance(loop := block.parent_op(), scf.ForOp) else None
    return schedule is not None and schedule.overlap in (Overlap.DECODING, Overlap.PROMOTED)


def _is_short_of_registers(block: Block | None) -> bool:
    """Each ring's cursors take three."""
    loop = block.parent_op() if block else None
    if not isinstance(loop, scf.ForOp) or not (schedule := schedule_of(loop)):
        return False
    is_full = accumulator_registers(loop) + operand_registers(loop) >= tunables.SCHEDULED_TILE_REGISTERS
    return is_full and schedule.overlap is Overlap.INTERLEAVED


def _blocks_of(ring: sm.ChannelOp) -> _Blocks | None:
    """If a producer fetches each slot, and such loops take and release one in each trip."""
    users = [
        x.operation for x in ring.result.uses if not isinstance(x.operation, sm.InboxOp | sm.FetchEarlyOp)
    ]
    fetching, taking, releasing = (frozenset(op.parent for op in users if isinstance(op, x)) for x in _STEPS)
    is_once_each = len(users) == len(fetching) + 2 * len(taking) and taking == releasing
    pays = all(_is_short_of_time(block) or _is_short_of_registers(block) for block in taking)
    return (fetching, taking) if is_once_each and fetching and pays else None


def _share(rings: list[sm.ChannelOp]) -> None:
    slots, (first, *others) = min(ring.slots.data for ring in rings), rings
    if not others or any(ring.least.data > slots for ring in rings):
        return
    for ring in rings:
        ring.slots, ring.barriers = IntAttr(slots), first.barriers
    takes = {op for ring in rings for use in ring.result.uses if isinstance(op := use.operation, sm.TakeOp)}
    for block in {take.parent for take in takes if take.parent}:
        leading, *later = (op for op in block.ops if isinstance(op, sm.TakeOp) and op in takes)
        # They go together: the last moves on to the next slot, which an MMA may then test.
        for take in reversed(later):
            take.peeks = None
            if leading.next_op is not take:
                move(take, Builder.after(leading))
