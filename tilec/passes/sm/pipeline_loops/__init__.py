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
far as the rings allow; so does an issuer of MMAs into tensor memory (`warp_specialization.py`). An
operand that is converted on its way gets a ring too (`operand_rings.py`). Then each loop is scheduled on its
dependence graph (`graph.py`, `scheduler.py`) and written out (`expander.py`).
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.passes import ModulePass

from tilec.analysis.dataflow import inner_loops_around, written_tensors
from tilec.cost import tunables
from tilec.cost.buffers import ring_slots
from tilec.cost.hints import hints_of
from tilec.cost.resources import affordable_copy_slots, can_double_buffer
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.passes.rewriting import kernels_in, maker, ops_in, remove_dead_code
from tilec.passes.sm.pipeline_loops.expander import expand
from tilec.passes.sm.pipeline_loops.hinted_slots import pin_slots
from tilec.passes.sm.pipeline_loops.operand_rings import conversions_for_a_producer, give_operands_rings
from tilec.passes.sm.pipeline_loops.scheduler import Budget, schedule, schedule_conversions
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

    converter: bool = True
    """Whether the producer may convert operands, so that the consumers need not."""

    expand: bool = True
    """Without it the loops stay in program order, and each operation shows its place in the schedule."""

    def __post_init__(self) -> None:
        if self.slots < 1:
            raise ValueError("`slots` must be at least 1")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            for stage in tile.stages_in(kernel):
                if slots := hints_of(stage).slots:
                    replace(self, slots=slots, converter=False)._pipeline(stage, slots)
                    pin_slots(stage, slots)
                else:
                    self._pipeline(stage)
            remove_dead_code(kernel)

    def _pipeline(self, stage: tile.StageOp, hinted_slots: int = 0) -> None:
        written = written_tensors(stage)
        if self.slots > 1:
            give_operands_rings(stage, written)
        fillers, issued = fillers_for_a_producer(stage), work_for_an_issuer(stage)
        rings = {op.channel for op in fillers if inner_loops_around(op)}
        slots = min(self.slots, ring_slots(sum(sm.shared_of(x).bytes for x in rings) or tunables.RING_BYTES))
        slots = hinted_slots or slots
        for op in (*fillers, *(op for op in issued if isinstance(op, sm.TakeOp | sm.AcquireOp))):
            streams = inner_loops_around(op) and not isinstance(op, sm.AcquireOp)
            maker(op.channel, sm.ChannelOp).slots = IntAttr(slots if streams else min(2, slots))
        may_convert = self.converter and self.slots >= tunables.COPY_SLOTS + tunables.CONVERTED_SLOTS
        puts, sources = conversions_for_a_producer(stage, fillers, written) if may_convert else ([], [])
        fillers += puts
        consumer = specialize_warps(stage, fillers, bool(issued), sources) if fillers or issued else stage
        if ops_in(stage, sm.TensorMmaOp):  # the roles alone overlap these
            return
        for loop in {put.parent_op() for put in ops_in(stage, sm.PutOp) if not consumer.is_ancestor(put)}:
            assert isinstance(loop, scf.ForOp)
            schedule_conversions(loop, written)
            if self.expand:
                expand(loop, written)
        budget = Budget(
            has_room=self.slots > 1 and can_double_buffer(stage),
            copy_slots=hinted_slots or min(self.slots, affordable_copy_slots(stage)),
            turns=stage.warp_count == 8 and stage.warps_across == 1,
        )
        for loop in reversed(ops_in(consumer, scf.ForOp)):  # inner ones first, as peeling copies them
            if any(isinstance(op, sm.Mma | sm.CopyOp) for op in loop.body.block.ops):
                schedule(loop, written, budget)
                if self.expand:
                    expand(loop, written)
        if ops_in(consumer, sm.TurnOp):
            start = Builder(consumer.body.block, consumer.body.block.first_op, stage.location)
            start.add(sm.TurnOp(sm.Turn.START))
