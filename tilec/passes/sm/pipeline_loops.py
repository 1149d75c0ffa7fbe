"""Overlaps loads, tensor-core work and arithmetic.

    scf.for {                           sm.role "producer" { scf.for { sm.fetch %ring } }
      sm.fetch %ring                    sm.role "consumer" {
      %a = sm.take %ring                  scf.for {
      %p = sm.mma %a, …          ─►         %a = sm.take %ring
      sm.await %p pending=0                 %p = sm.mma %a, …
      sm.release %ring                      sm.await pending=1
    }                                       sm.release %ring when(not the first iteration)
                                          } …

Fetches, with the scalar code and control flow that they need, move to a producer thread, which runs
ahead as far as the rings allow. Copies need all threads, so they stay with the consumers, some
iterations early (`lookahead.py`). Each loop of products takes one of the schedules of `overlap.py`.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.dataflow import Slice, inner_loops_around, is_pure, written_tensors
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.layout import WARP, WARPGROUP
from tilec.dialects.types import is_tile
from tilec.passes.rewriting import erase, kernels_in, maker, move, ops_in, remove_dead_code, target_of
from tilec.passes.sm.lookahead import affordable_slots, copy_ahead, foreseeable_copies
from tilec.passes.sm.overlap import delay_last_product, let_products_run_on, start_early_and_await_late

# Two consumer warpgroups and a producer's share the 65,536 registers of a multiprocessor. The producer gives
# up what it can only for more than two products, since it may then spill itself.
_REGISTERS, _REGISTERS_FOR_MANY_PRODUCTS = (40, 232), (24, 240)


@dataclass(frozen=True)
class PipelineLoops(ModulePass):
    name = "pipeline-loops"

    slots: int = 8
    """The most that a ring in an inner loop gets; `plan-shared-memory` cuts it to what fits."""

    turns: bool = True
    """Whether two consumer warpgroups take turns at the tensor cores."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            for stage in tile.stages_in(kernel):
                self._pipeline(stage)
            remove_dead_code(kernel)

    def _pipeline(self, stage: tile.StageOp) -> None:
        written = written_tensors(stage)
        fetches = [fetch for fetch in ops_in(stage, sm.FetchOp) if _can_run_ahead(fetch, stage, written)]
        for fetch in fetches:
            channel = maker(fetch.channel, sm.ChannelOp)
            channel.slots = IntAttr(self.slots if inner_loops_around(fetch) else min(2, self.slots))
        consumer = _split_roles(stage, fetches) if fetches else stage
        ring_bytes = sum(op.slot_bytes for op in ops_in(stage, sm.ChannelOp) if op.slots.data > 2)
        if self.slots < 2 or 2 * ring_bytes > target_of(stage).shared_bytes:  # every schedule needs two slots
            return
        copy_slots = min(self.slots, affordable_slots(stage))
        for loop in ops_in(consumer, scf.ForOp):
            copies = foreseeable_copies(loop, written) if copy_slots > 1 else {}
            for copy in copies:
                channel = maker(copy.channel, sm.ChannelOp)
                channel.slots = channel.least = IntAttr(copy_slots)
            runs_on = let_products_run_on(loop)
            if copies:
                copy_ahead(loop, copies, copy_slots, runs_on)
            elif not runs_on:
                start_early_and_await_late(loop)
                delay_last_product(loop, turns=self.turns and stage.warp_count == 8)
        if ops_in(consumer, sm.TurnOp):
            Builder(consumer.body.block, consumer.body.block.first_op, stage.location).add(sm.TurnOp("start"))


def _can_run_ahead(fetch: sm.FetchOp, stage: tile.StageOp, written: set[SSAValue]) -> bool:
    """One thread can work out its coordinates, and whether it runs at all, from unchanging data."""
    needs = Slice([fetch])
    work = [op for op in needs.ops if op is not fetch and stage.is_ancestor(op) and not op.regions]
    return not any(map(is_tile, needs.values)) and all(
        isinstance(op, sm.ChannelOp) or is_pure(op, written) for op in work
    )


def _split_roles(stage: tile.StageOp, fetches: list[sm.FetchOp]) -> sm.RoleOp:
    body: Block = stage.body.block
    opening = [op for op in body.ops if isinstance(op, sm.OpenChannelsOp | sm.AwaitLaunchOp)][-1]
    work = list(body.ops)[body.get_operation_index(opening) + 1 :]
    trades = stage.warp_count == 8  # registers are traded between whole warpgroups
    builder = Builder(body, None, stage.location)
    shares = _REGISTERS_FOR_MANY_PRODUCTS if len(ops_in(stage, sm.MmaOp)) > 2 else _REGISTERS
    producer = builder.add(
        sm.RoleOp("producer", WARPGROUP if trades else WARP, shares[0] if trades else None)
    )
    consumer = builder.add(sm.RoleOp("consumer", stage.warp_count * WARP, shares[1] if trades else None))
    copies: dict[SSAValue, SSAValue] = {}
    for op in work:
        producer.body.block.add_op(op.clone(copies))
        move(op, builder.inside(consumer.body.block))
    channels = {fetch.channel for fetch in fetches}
    remove_dead_code(producer, wanted=lambda op: isinstance(op, sm.FetchOp) and op.channel in channels)
    for fetch in fetches:
        erase(fetch)
    return consumer
