"""Starts loads, or at least their way into L2, before the waits that would expose their latency.

- A small load moves above the exchanges between threads before it. ptxas cannot move it across a barrier.
- An epilogue's load, as of a bias or a residual, moves above the main loop if there are registers to
  keep it in, and is otherwise prefetched there.
- A cluster or a large block holds its rows in registers through several exchanges, during which it has no
  load on its way. So it prefetches what a later one will load. So does one that stores skewed rows,
  whose registers leave room for few blocks, and one of a long scan, which waits for the blocks before it.
- A loop that walks down rows, as a norm's backward pass does, prefetches those of a later trip.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.accesses import contiguous_axis
from tilec.analysis.dataflow import Slice, is_pure, written_tensors
from tilec.analysis.rows import only_maps_and_reduces
from tilec.analysis.signs import kind_of
from tilec.analysis.slices import operand_slice
from tilec.cost import tunables
from tilec.cost.resources import registers_of, spare_registers
from tilec.cost.row_timing import prefetches
from tilec.cost.stage_model import next_power_of_two
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.layout import Layout
from tilec.dialects.tile.structure import is_mailbox
from tilec.dialects.traits import Elementwise, WritesTensor
from tilec.dialects.types import dtype_of, is_tile, layout_of, shape_of, tensor_of, value_type
from tilec.passes.rewriting import maker, move, ops_in, remove_dead_code
from tilec.passes.sm.pipeline_loops.graph import is_counted

_LINE_BYTES = 128
_EXCHANGES = tile.ReduceOp | tile.ScanOp | sm.ConvertOp


class PrefetchLoads(ModulePass):
    name = "prefetch-loads"
    needs = Form.LAID_OUT

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            written, loads = written_tensors(stage), ops_in(stage, tile.LoadOp)
            if ops_in(stage, sm.Accumulator):
                _hoist_above_main_loop(loads, stage, written)
            else:
                small = [load for load in loads if _is_small(load.result)]
                for load in small[: tunables.MOST_SMALL_LOADS]:
                    _move_above_exchanges(load, written)
                for loop in filter(_walks_rows, ops_in(stage, scf.ForOp)):
                    _prefetch_for_a_later_trip(loop, stage, written)
            if only_maps_and_reduces(stage) or _distances_of_tickets(stage):
                _prefetch_for_a_later_block(loads, stage, written)


def _distances_of_tickets(stage: tile.StageOp) -> list[SSAValue]:
    """How far the chunk of a scan that a block has drawn lies from the one that its number suggests."""
    tickets = (op.result for op in ops_in(stage, tile.AtomicOp) if is_mailbox(op.base))
    casts = (cast.results[0] for ticket in tickets if (cast := ticket.get_user_of_unique_use()))
    return [use.operation.results[0] for x in casts for use in x.uses if kind_of(use.operation) == "sub"]


def _is_small(value: SSAValue) -> bool:
    return math.prod(layout_of(value).local_shape) <= tunables.SMALL_LOAD


def _is_a_rectangle(load: tile.LoadOp) -> bool:
    axis = contiguous_axis(load)
    is_long = axis is not None and shape_of(load.result)[axis] * dtype_of(load.result).bytes >= _LINE_BYTES
    return is_long and not any(is_tile(x) for x in (*load.starts, load.mask) if x is not None)


def _needed_since(
    first: Operation, values: list[SSAValue], written: set[SSAValue], given: Collection[SSAValue] = ()
) -> list[Operation] | None:
    """What makes these values from `first` on, in order; None unless all that is small and can move."""
    block = first.parent
    assert block is not None

    def is_late(value: SSAValue) -> bool:
        op = value.owner
        around = block.find_ancestor_op_in_block(op) if isinstance(op, Operation) else None
        return around is not None and value not in given and not around.is_before_in_block(first)

    needed = {maker(value, Operation) for value in operand_slice(values, is_late) if is_late(value)}
    for op in needed:
        is_light = op.has_trait(Elementwise) or isinstance(op, tile.AssumeOp | tile.LoadOp)
        if not (is_light and is_pure(op, written) and _is_small(op.results[0])):
            return None
    return [op for op in block.walk() if op in needed]


def _earlier(load: tile.LoadOp) -> list[Operation]:
    """In its block; or, in the epilogue of a main loop that blocks share, before that epilogue."""
    branch = load.parent_op()
    op = branch if isinstance(branch, scf.IfOp) and isinstance(branch.cond.owner, sm.PartialSums) else load
    assert op.parent is not None
    return list(op.parent.ops)[: op.parent.get_operation_index(op)]


def _move_above_exchanges(load: tile.LoadOp, written: set[SSAValue]) -> None:
    first = next((op for op in _earlier(load) if isinstance(op, _EXCHANGES)), None)
    # One load that waits for another would hold the reduction up for two trips to memory.
    if first is None or any(isinstance(op, tile.LoadOp) and op is not load for op in Slice([load]).ops):
        return
    for op in _needed_since(first, [load.result], written) or ():
        move(op, Builder.before(first))


def _places(load: tile.LoadOp) -> list[SSAValue]:
    return [x for x in (*load.starts, *load.steps, *load.lengths, load.mask) if x is not None]


def _hoist_above_main_loop(loads: list[tile.LoadOp], stage: tile.StageOp, written: set[SSAValue]) -> None:
    taken: defaultdict[Operation, int] = defaultdict(int)
    for load in sorted(loads, key=lambda load: registers_of(load.result)):
        loops = [op for op in _earlier(load) if isinstance(op, scf.ForOp) and ops_in(op, sm.Accumulator)]
        if not loops:
            continue
        loop, size = loops[-1], registers_of(load.result, load.vector.data if load.vector else 1)
        # A bias serves every row, so the epilogue would hold it beside all the accumulators anyway.
        is_shared = stage.ping_pong and sum(extent > 1 for extent in shape_of(load.result)) == 1
        total = tunables.PING_PONG_LOOP_REGISTERS if is_shared else tunables.MAIN_LOOP_REGISTERS
        fits = taken[loop] + size <= spare_registers(loop, total) and not _is_written_since(loop, load, stage)
        needed = _needed_since(loop, list(load.operands), written) if fits else None
        if needed is not None:
            taken[loop] += size
            for op in (*needed, load):
                move(op, Builder.before(loop))
        elif _is_a_rectangle(load) and (needed := _needed_since(loop, _places(load), written)) is not None:
            _add_prefetch(Builder.before(loop), load, stage, needed, {})


def _is_written_since(loop: Operation, load: tile.LoadOp, stage: tile.StageOp) -> bool:
    """A residual that is updated in place is not: its store comes later."""
    ops = list(stage.walk())
    between = ops[ops.index(loop) : ops.index(load)]
    return any(op.has_trait(WritesTensor) and load.base in op.operands for op in between)


def _unskewed(load: tile.LoadOp) -> tile.LoadOp:
    """For a skewed load of whole rows, one more that takes the same elements in their own order."""
    tensor, axis, indices = tensor_of(load.base), contiguous_axis(load), load.indices
    unit, is_bounded = tensor.known.unit_axis or 0, load.mask and tile.operands_of(load.mask, "and")
    if not load.skewed or axis is None or is_bounded or tile.operands_of(indices[unit].start, "add"):
        return load
    builder, lengths = Builder.before(load), list(load.lengths)
    indices[unit] = tile.Index(builder.constant(0), builder.constant(1), axis)
    lengths[axis] = builder.size(tensor.shape[unit], tile.symbols_of(tile.kernel_of(load)))
    return builder.add(tile.LoadOp(load.base, indices, load.value, load.result.type, None, lengths))


def _always_runs(load: tile.LoadOp, block: Block) -> bool:
    """Or else its twin for full tiles does, on the other side of a branch."""
    branch = load.parent_op()
    if not isinstance(branch, scf.IfOp) or branch.parent is not block:
        return load.parent is block
    return load.parent_region() is branch.false_region and isinstance(
        branch.true_region.ops.first, tile.LoadOp
    )


def _prefetch_for_a_later_block(
    loads: list[tile.LoadOp], stage: tile.StageOp, written: set[SSAValue]
) -> None:
    body = stage.body.block
    number = next(
        (op for op in body.ops if isinstance(op, sm.QueryOp) and op.what.data is sm.Query.BLOCK), None
    )
    distances = _distances_of_tickets(stage)
    loads = [
        x
        for x in loads
        if _always_runs(x, body) and (len(x.starts) > 1 or distances) and not is_mailbox(x.base)
    ]
    size = sum(math.prod(shape_of(load.result)) * dtype_of(load.result).bytes for load in loads)
    stores_skewed = any(store.skewed for store in ops_in(stage, tile.StoreOp))
    if not (number and number.next_op and (distances or prefetches(size, stage.cluster_size, stores_skewed))):
        return
    for load in loads:
        plain = _unskewed(load)
        needed = (
            _needed_since(number.next_op, _places(plain), written, distances)
            if _is_a_rectangle(plain)
            else None
        )
        if needed and any(number.result in op.operands for op in needed):
            builder = Builder.after(body.find_ancestor_op_in_block(load) or load)
            last = builder.map("sub", builder.add(sm.QueryOp(sm.Query.BLOCKS)).result, 1)
            ahead = builder.map("add", number.result, -(-tunables.PREFETCHED_BYTES // size))
            later = {number.result: builder.map("min", ahead, last)} | {
                x: builder.constant(0) for x in distances
            }
            _add_prefetch(builder, plain, stage, needed, later)
    remove_dead_code(stage)


def _walks_rows(loop: scf.ForOp) -> bool:
    """It carries sums of columns, and stores what it makes of the rows' totals."""
    reduced = {shape_of(op.source)[op.axis.data] for op in ops_in(loop, tile.ReduceOp) if op.axis.data == 1}
    carries = any(is_tile(x) and shape_of(x)[-1] in reduced for x in loop.res)
    is_plain = is_counted(loop) and not any(op.regions for op in loop.body.ops)
    return carries and is_plain and bool(ops_in(loop, tile.StoreOp))


def _prefetch_for_a_later_trip(loop: scf.ForOp, stage: tile.StageOp, written: set[SSAValue]) -> None:
    body = loop.body.block
    loads = [op for op in body.ops if isinstance(op, tile.LoadOp) and contiguous_axis(op) is not None]
    size = sum(math.prod(shape_of(load.result)) * dtype_of(load.result).bytes for load in loads)
    first, trips = body.first_op, -(-tunables.WALKED_BYTES_AHEAD // max(size, 1))
    for load in loads if first else ():
        assert first is not None
        if not any(map(is_tile, _places(load))) and (needed := _needed_since(first, _places(load), written)):
            builder = Builder.after(loads[-1])
            ahead = builder.map(
                "min", builder.map("add", body.args[0], trips), builder.map("sub", loop.ub, 1)
            )
            _add_prefetch(builder, load, stage, needed, {body.args[0]: ahead})


def _add_prefetch(
    builder: Builder,
    load: tile.LoadOp,
    stage: tile.StageOp,
    needed: list[Operation],
    values: dict[SSAValue, SSAValue],
) -> None:
    for op in needed:
        builder.add(op.clone(values))
    shape, dtype, axis = list(shape_of(load.result)), dtype_of(load.result), contiguous_axis(load)
    assert axis is not None
    # A power of two is dealt out evenly; otherwise one block of a cluster could get all the lines.
    shape[axis] = next_power_of_two(shape[axis])
    layout = Layout.coalesced(shape, stage.warp_count, axis, _LINE_BYTES // dtype.bytes)
    like = builder.add(tile.ConstantOp(0, value_type(dtype, shape, layout))).result
    indices = [
        tile.Index(values.get(x.start, x.start), values.get(x.step, x.step), x.axis) for x in load.indices
    ]
    mask, lengths = load.mask and values.get(load.mask, load.mask), [values.get(x, x) for x in load.lengths]
    builder.add(sm.PrefetchOp(load.base, indices, like, mask, lengths, _LINE_BYTES // dtype.bytes))
