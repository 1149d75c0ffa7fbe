"""Overlaps loads, MMAs and arithmetic, by warp specialisation and software pipelining.

    scf.for {                           sm.role "producer" { scf.for { sm.fetch %ring } }
      sm.fetch %ring                    sm.role "consumer" {
      %a = sm.take %ring                  scf.for {
      %p = sm.mma %a, …          ─►         %a = sm.take %ring
      sm.await %p pending=0                 %p = sm.mma %a, …
      sm.release %ring                      sm.await pending=1
    }                                       sm.release %ring when(not the first iteration)
                                          } …

What fills the rings, with the code and control flow that it needs, moves to a producer, which runs ahead as
far as the rings allow; so does an issuer of MMAs into tensor memory (`warp_specialization.py`). Copies that
stay with the consumers start some iterations early (`multistage.py`). Each main loop takes one of the
schedules of `mma_overlap.py`, `chained_mma.py` and `fp8_promotion.py`.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.passes import ModulePass

from tilec.analysis.dataflow import inner_loops_around, written_tensors
from tilec.cost import tunables
from tilec.cost.buffers import ring_slots
from tilec.cost.resources import affordable_copy_slots, can_double_buffer
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.decisions import Schedule, ScheduleAttr
from tilec.dialects.forms import Form
from tilec.dialects.kinds import Overlap
from tilec.passes.rewriting import kernels_in, maker, ops_in, remove_dead_code
from tilec.passes.sm.pipeline_loops.chained_mma import delay_last_mma
from tilec.passes.sm.pipeline_loops.fp8_promotion import promote_in_bands
from tilec.passes.sm.pipeline_loops.mma_overlap import (
    interleave_mmas,
    keep_mmas_in_flight,
    ping_pong_at_last_mma,
)
from tilec.passes.sm.pipeline_loops.multistage import copy_ahead, foreseeable_copies
from tilec.passes.sm.pipeline_loops.warp_specialization import (
    fillers_for_a_producer,
    specialize_warps,
    work_for_an_issuer,
)


@dataclass(frozen=True)
class PipelineLoops(ModulePass):
    name = "pipeline-loops"
    needs = Form.LAID_OUT
    leaves = Form.PIPELINED

    slots: int = tunables.MOST_TMA_SLOTS
    """The most that a ring in an inner loop gets; `plan-shared-memory` cuts it to what fits."""

    turns: bool = True
    """Whether two consumer warpgroups take turns at the tensor cores (ping-pong)."""

    def __post_init__(self) -> None:
        if self.slots < 1:
            raise ValueError("`slots` must be at least 1")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            for stage in tile.stages_in(kernel):
                self._pipeline(stage)
            remove_dead_code(kernel)

    def _pipeline(self, stage: tile.StageOp) -> None:
        written = written_tensors(stage)
        fillers, issued = fillers_for_a_producer(stage), work_for_an_issuer(stage)
        rings = {op.channel for op in fillers if inner_loops_around(op)}
        slots = min(self.slots, ring_slots(sum(sm.shared_of(x).bytes for x in rings) or tunables.RING_BYTES))
        for op in (*fillers, *(op for op in issued if isinstance(op, sm.TakeOp | sm.AcquireOp))):
            streams = inner_loops_around(op) and not isinstance(op, sm.AcquireOp)
            maker(op.channel, sm.ChannelOp).slots = IntAttr(slots if streams else min(2, slots))
        consumer = specialize_warps(stage, fillers, bool(issued)) if fillers or issued else stage
        if ops_in(stage, sm.TensorMmaOp):  # the roles alone overlap these
            return
        if self.slots < 2 or not can_double_buffer(stage):  # every schedule needs two slots
            return
        copy_slots = min(self.slots, affordable_copy_slots(stage))
        for loop in ops_in(consumer, scf.ForOp):
            copies = foreseeable_copies(loop, written) if copy_slots > 1 else {}
            for copy in copies:
                channel = maker(copy.channel, sm.ChannelOp)
                channel.slots = channel.least = IntAttr(copy_slots)
            in_flight = keep_mmas_in_flight(loop)
            overlap = Overlap.ACCUMULATING if in_flight else Overlap.SERIAL
            if copies:
                copy_ahead(loop, copies, copy_slots, in_flight)
            elif not in_flight:
                loop, overlap = self._overlap(loop, stage)
            if copies or any(op.parent_op() is loop for op in ops_in(loop, sm.Mma)):
                ping_pong = any(isinstance(op, sm.TurnOp) for op in loop.body.block.ops)
                schedule = Schedule(overlap, bool(copies), ping_pong)
                loop.attributes["schedule"] = ScheduleAttr(schedule)
        if ops_in(consumer, sm.TurnOp):
            Builder(consumer.body.block, consumer.body.block.first_op, stage.location).add(
                sm.TurnOp(sm.Turn.START)
            )

    def _overlap(self, loop: scf.ForOp, stage: tile.StageOp) -> tuple[scf.ForOp, Overlap]:
        """For MMAs whose results the loop reads. Gives the loop that then has the steady state."""
        if promote_in_bands(loop):
            return loop, Overlap.PROMOTED
        is_interleaved = interleave_mmas(loop)
        turns = self.turns and stage.warp_count == 8 and stage.warps_across == 1
        if turns:
            ping_pong_at_last_mma(loop)
        if steady := delay_last_mma(loop, turns):
            return steady, Overlap.CHAINED
        return loop, Overlap.INTERLEAVED if is_interleaved else Overlap.SERIAL
