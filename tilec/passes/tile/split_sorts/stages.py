"""Takes work out of a stage, into an earlier one whose grid also runs along the long axis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import Slice, defining_op, has_effect, innermost_block
from tilec.analysis.liveness import Timeline
from tilec.analysis.slices import Step, Trace, operand_slice
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.traits import WritesTensor
from tilec.dialects.types import extents_of
from tilec.passes.rewriting import add_for, erase, move, ops_in, remove_dead_code
from tilec.passes.tile.split_sorts.rows import Sizes
from tilec.passes.tile.strip_mining import AxisNames, ChunkLoop, rename_axes


def add_loop(builder: Builder, count: SSAValue) -> tuple[Builder, SSAValue]:
    """One that carries nothing: a builder for its body, and its counter."""
    _, body = add_for(builder, builder.constant(0), count, builder.constant(1))
    return Builder.before(body.add(scf.YieldOp())), body.block.args[0]


def can_come_first(op: Operation, stage: tile.StageOp) -> bool:
    """Whether it runs once in an iteration, and needs nothing that the stage has done before it."""
    if op.parent is not innermost_block(stage):
        return False
    time, needed = Timeline(stage).start, Slice([op]).ops - {op}
    if any(has_effect(x) and not isinstance(x, tile.RangeOp) for x in needed if stage.is_ancestor(x)):
        return False
    earlier = [x for x in ops_in(stage, tile.Access) if time[x] < time[op] and x.has_trait(WritesTensor)]
    return {x.base for x in earlier}.isdisjoint(x.base for x in needed if isinstance(x, tile.LoadOp))


def is_light(inputs: Iterable[SSAValue], sizes: Sizes) -> bool:
    """Whether each chunk of a row can afford to compute these for itself."""
    needed = Slice([])
    needed.extend(values=inputs)
    ops = [op for op in needed.ops if sizes.stage.is_ancestor(op)]
    longest = max((sizes.bound(e).high for op in ops for x in op.results for e in extents_of(x)), default=0)
    return longest <= tunables.SURELY_HELD and not any(isinstance(op, scf.ForOp | scf.WhileOp) for op in ops)


def detach(work: Sequence[Operation], stage: tile.StageOp, axes: int) -> None:
    """The first so many loops of a nest become axes of the new stage's grid."""
    numbers = {op: number for number, op in enumerate(stage.walk())}
    copy = Builder.before(stage).add(stage.clone())
    copies = list(copy.walk())
    own = [copies[numbers[op]] for op in work]
    remove_dead_code(copy, lambda op: has_effect(op) and any(x.is_ancestor(op) for x in own))
    for op in work:
        erase(op)
    for _ in range(axes):
        _make_grid_axis(copy)
    names = AxisNames(tile.kernel_of(stage))
    cut = dict.fromkeys(op.axis.data for op in (*ops_in(copy, tile.CountOp), *ops_in(copy, tile.RangeOp)))
    rename_axes(copy, {axis: names.new(f"{axis.name}_", 2, axis.size) for axis in cut})


def _make_grid_axis(stage: tile.StageOp) -> None:
    """Of the loop that ends its iteration."""
    *earlier, loop = innermost_block(stage).ops
    assert isinstance(loop, scf.ForOp)
    ranges = [op.start for op in earlier if isinstance(op, tile.RangeOp)]
    head = set(map(defining_op, operand_slice([loop.ub, *ranges], lambda x: x.owner in earlier)))
    body = Builder.before(loop).add(tile.GridOp(loop.ub)).body.block
    loop.body.block.args[0].replace_all_uses_with(body.args[0])
    for op in (*(op for op in earlier if op not in head), *list(loop.body.ops)[:-1]):
        move(op, Builder(body))
    erase(loop)


def spread_stores(stores: Sequence[tile.StoreOp], axis: int, sizes: Sizes) -> bool:
    """Stores of one shape get a stage, if each chunk along this axis can be made without the others."""
    traces, stage = [Trace(Step(store, axis)) for store in stores], sizes.stage
    steps = [step for trace in traces for step in trace.steps]
    inputs = [x for trace in traces for x in trace.inputs]
    if any(x.sliced for x in traces) or any(step.scan for step in steps) or not is_light(inputs, sizes):
        return False
    builder, time = Builder.before(stores[-1]), Timeline(stage).start
    length, chunks = sizes.length(builder, traces[0].root.extent), AxisNames(sizes.kernel).new("part", 1)
    loop = ChunkLoop(builder, builder.constant(0), length, chunks)
    for step in sorted(set(steps), key=lambda step: (time[step.op], step.axis)):
        loop.body.location = step.op.location
        loop.cut(step, chunks, loop.range.start)
    loop.finish()
    nest = stores[-1].prev_op
    assert nest is not None
    detach([nest], stage, axes=1)
    for store in stores:
        erase(store)
    return True
