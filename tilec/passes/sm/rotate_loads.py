"""Starts a main loop's small loads a trip ahead, as of scales whose rows are too short for TMA.

    scf.for %i {                           %first = tile.load %scales starts(%lb)
      %s = tile.load %scales starts(%i)    scf.for %i iter_args(%s = %first) {
      …                             ─►       %next = tile.load %scales starts(%i + 1) mask(%i + 1 < %ub)
                                             …

Such a loop has too few warps to hide a trip to memory behind each other.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.dataflow import terminator_of, written_tensors
from tilec.analysis.decodes import is_a_gemms
from tilec.cost import tunables
from tilec.cost.resources import registers_of
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.traits import Elementwise
from tilec.dialects.types import is_tile
from tilec.passes.rewriting import ops_in, remove_dead_code, replace
from tilec.passes.sm.pipeline_loops.graph import Graph, is_counted


class RotateLoads(ModulePass):
    name = "rotate-loads"
    needs = Form.LAID_OUT

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            loops = [loop for loop in ops_in(stage, scf.ForOp) if is_counted(loop) and is_a_gemms(loop)]
            if sum(_rotate(Graph(loop, written_tensors(stage))) for loop in loops):
                remove_dead_code(stage)


def _rotate(graph: Graph) -> bool:
    carried = sum(map(registers_of, filter(is_tile, graph.loop.res)))
    spare = max(tunables.ROTATED_REGISTERS, tunables.REGISTERS_WITH_ROTATED - carried)
    loads, inputs = list[tile.LoadOp](), set[Operation]()
    for load in sorted((op for op in graph.ops if isinstance(op, tile.LoadOp)), key=_registers):
        needed = None if load.base in graph.written else graph.inputs_from_the_counter(load)
        users = (use.operation for use in load.result.uses)
        # What says where to fetch is the producer's to load.
        if (
            needed is None
            or _registers(load) > spare
            or any(map(_places_an_access, graph.after(users, graph.ops)))
        ):
            continue
        if all(op.has_trait(Elementwise) or isinstance(op, tile.AssumeOp) for op in needed):
            loads.append(load)
            inputs |= needed
            spare -= _registers(load)
    if loads:
        _carry(graph.loop, loads, [op for op in graph.ops if op in inputs])
    return bool(loads)


def _places_an_access(op: Operation) -> bool:
    return isinstance(op, sm.FetchOp | sm.CopyOp)


def _registers(load: tile.LoadOp) -> int:
    return registers_of(load.result, load.vector.data if load.vector else 1)


def _carry(loop: scf.ForOp, loads: Sequence[tile.LoadOp], inputs: Sequence[Operation]) -> None:
    body = loop.body.block

    def loaded_for(builder: Builder, trip: SSAValue) -> list[SSAValue]:
        values: dict[SSAValue, SSAValue] = {body.args[0]: trip}
        exists = builder.map("lt", trip, loop.ub)
        for op in inputs:
            builder.add(op.clone(values))
        for load in loads:
            mask = (
                exists if load.mask is None else builder.map("and", values.get(load.mask, load.mask), exists)
            )
            copy = builder.add(load.clone(values))
            copy.update(mask, copy.lengths)
        return [values[load.result] for load in loads]

    top = Builder(body, body.first_op, loop.location)
    first, following = (
        loaded_for(Builder.before(loop), loop.lb),
        loaded_for(top, top.map("add", body.args[0], 1)),
    )
    end = terminator_of(body)
    end.operands = [*end.operands, *following]
    for load in loads:
        replace(load, [body.insert_arg(load.result.type, len(body.args))])
    longer = scf.ForOp(loop.lb, loop.ub, loop.step, [*loop.iter_args, *first], loop.body.detach_block(body))
    longer.attributes |= loop.attributes
    replace(loop, Builder.before(loop).add(longer).res[: len(loop.res)])
