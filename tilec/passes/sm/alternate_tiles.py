"""Ping-pong over tiles: two consumer warpgroups take alternate ones, so an epilogue overlaps a main loop.

    sm.role "consumer" threads=128 {          sm.role "consumer" threads=256 {
      scf.for %tile {                           sm.turn "start"
        scf.for %k = 0 to %n {                  scf.for %tile {
          sm.take %ring …             ─►          scf.if (sm.owns_tile) {
        }                                           sm.turn "take"; scf.for %k { … }; sm.turn "pass"
        epilogue                                    epilogue
      }                                           } else { sm.skip %ring, %n }
    }                                         } }

One producer fills the rings for both, in the tiles' order. A wait for a slot tells only two phases apart, so
a warpgroup takes slots only in its turn: by then, the other has seen all earlier slots full.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, ModuleOp, UnitAttr
from xdsl.ir import Block
from xdsl.passes import ModulePass

from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import GRID_LOOP, Slice, terminator_of
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.layout import WARPGROUP
from tilec.dialects.traits import FillsSlot
from tilec.passes.rewriting import add_if, erase, has_effect, move, ops_in, repeat_in_else


class AlternateTiles(ModulePass):
    name = "alternate-tiles"
    needs = Form.LAID_OUT.up_to(Form.PIPELINED)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            if stage.ping_pong and (loop := _tile_loop(stage)):
                _add_a_warpgroup(stage)
                _alternate(loop)
            else:
                stage.ping_pong = None


def _tile_loop(stage: tile.StageOp) -> scf.ForOp | None:
    """The consumer's, if all its work is in there, and a producer of one thread fills every ring."""
    roles = ops_in(stage, sm.RoleOp)
    if [role.kind.data for role in roles] != [sm.Role.PRODUCER, sm.Role.CONSUMER]:
        return None
    consumer = roles[-1]
    loops = [op for op in ops_in(consumer, scf.ForOp) if GRID_LOOP in op.attributes]
    if not loops or ops_in(stage, sm.CopyOp) or any(op.has_trait(FillsSlot) for op in consumer.walk()):
        return None
    work = [op for op in consumer.walk() if has_effect(op) and not isinstance(op, sm.DrainStoresOp)]
    return loops[-1] if all(map(loops[-1].is_ancestor, work)) else None


def _add_a_warpgroup(stage: tile.StageOp) -> None:
    producer, consumer = ops_in(stage, sm.RoleOp)
    producer.threads, consumer.threads = IntAttr(WARPGROUP), IntAttr(2 * WARPGROUP)
    # One warpgroup holds a whole tile, and so needs all that the producer can spare.
    can_spare = len(ops_in(stage, sm.ChannelOp)) <= tunables.MOST_RINGS
    shares = tunables.REGISTER_SPLIT_FOR_MANY_MMAS if can_spare else tunables.REGISTER_SPLIT
    producer.registers, consumer.registers = map(IntAttr, shares)
    for store in ops_in(consumer, sm.StoreAsyncOp):
        store.paced = UnitAttr()
    Builder(consumer.body.block, consumer.body.block.first_op, stage.location).add(sm.TurnOp(sm.Turn.START))


def _alternate(loop: scf.ForOp) -> None:
    *ops, end = loop.body.block.ops
    for_both, builder = Slice([end]).ops, Builder.before(end)
    branch, own, other = add_if(builder, builder.add(sm.OwnsTileOp()).result)
    for op in (op for op in ops if op not in for_both):
        move(op, own)
    own.add(scf.YieldOp())
    other.add(scf.YieldOp())
    repeat_in_else(branch, lambda op: isinstance(op, sm.TakeOp))
    _skip_slots(branch.false_region.block, Bounds(loop))
    _take_turns(own.block)


def _skip_slots(block: Block, bounds: Bounds) -> None:
    """In place of each take. A loop that does no more is one skip for each ring."""
    for op in list(block.ops):
        builder = Builder.before(op)
        for inner in (inner for region in op.regions for inner in region.blocks):
            _skip_slots(inner, bounds)
        if isinstance(op, sm.TakeOp):
            builder.add(sm.SkipOp(op.channel, builder.constant(1)))
            erase(op)
        elif isinstance(op, scf.ForOp) and (skips := _only_skips(op, bounds)):
            trips = builder.map("max", builder.map("sub", op.ub, op.lb), 0)
            for skip in skips:
                builder.add(sm.SkipOp(skip.channel, trips))
            erase(op)


def _only_skips(loop: scf.ForOp, bounds: Bounds) -> list[sm.SkipOp]:
    """Those of a loop that is short enough to count, and only skips single slots."""
    work = [op for op in loop.body.block.ops if not isinstance(op, tile.ConstantOp | scf.YieldOp)]
    skips = [op for op in work if isinstance(op, sm.SkipOp) and tile.constant_of(op.count) == 1]
    is_short = bounds(loop.ub).high - bounds(loop.lb).low <= sm.SkipOp.MOST
    return skips if skips == work and is_short and tile.constant_of(loop.step) == 1 and not loop.res else []


def _take_turns(block: Block) -> None:
    """From the first take to the last. The last MMAs then still run, while the other warpgroup starts."""
    takers = [op for op in block.ops if ops_in(op, sm.TakeOp)]
    if len(takers) == 1 and isinstance(branch := takers[0], scf.IfOp) and branch.false_region.blocks:
        for region in branch.regions:  # so that an epilogue within stays out of the turn
            _take_turns(region.block)
        return
    Builder.before(takers[0] if takers else terminator_of(block)).add(sm.TurnOp(sm.Turn.TAKE))
    passer = Builder.after(takers[-1]) if takers else Builder.before(terminator_of(block))
    passer.add(sm.TurnOp(sm.Turn.PASS))
