"""Sorts a tile as unsigned keys, by a network in registers, shuffles and shared memory.

    %values, %at = tile.sort %x     ─►     %key, %position = sm.compare_exchange words(key of %x, iota) …
                                           %values = sm.from_shared (sm.to_shared %x) indices(%position)

A position in a key's lowest bits keeps equal elements in order. Where only values are wanted, and equal keys
mean equal bits, there is none. A radix pass's tally and permutation get their shared memory here too.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of, layout_of, retype, shape_of, value_type
from tilec.passes.rewriting import add_if, ops_in, remove_dead_code, replace
from tilec.passes.sm.lower_sorts.network import Network, gathered, positions_in, to_shared
from tilec.passes.sort_keys import element_of, key_of, loses_bits

_ONES = dtypes.u32.limits[1]


class LowerSorts(ModulePass):
    name = "lower-sorts"
    needs = Form.LAID_OUT.up_to(Form.FOLDED)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            for sort in (sorts := ops_in(stage, tile.SortOp)):
                replace(sort, _results_of(sort))
            for tally in ops_in(stage, tile.TallyOp):
                builder = Builder.before(tally)
                counters = builder.add(sm.CountersOp(stage.warp_count)).result
                replace(tally, builder.add(sm.WarpTallyOp(tally.digits, counters, tally.counts.type)).results)
            for permute in ops_in(stage, tile.PermuteOp):
                builder = Builder.before(permute)
                buffer = builder.add(sm.ScatterOp(permute.source, permute.places)).result
                replace(permute, builder.add(sm.FromSharedOp(buffer, permute.result.type)).results)
            if sorts:
                remove_dead_code(stage)


def _results_of(op: tile.SortOp) -> Sequence[SSAValue]:
    builder, dtype = Builder.before(op), dtype_of(op.source)
    if op.positions.uses or dtype.bits < 32:  # a narrow key has room for its position anyway
        return _with_positions(builder, op)
    unused = builder.add(tile.ConstantOp(0, op.positions.type)).result
    if not dtype.is_float:
        return _without_positions(builder, op), unused
    branch, rare, usual = add_if(builder, _any(builder, loses_bits(builder, op.source)), [op.values])
    rare.add(scf.YieldOp(_with_positions(rare, op)[0]))
    usual.add(scf.YieldOp(_without_positions(usual, op)))
    return branch.results[0], unused


def _any(builder: Builder, truths: SSAValue) -> SSAValue:
    found = builder.cast(truths, dtypes.i32)
    for axis in reversed(range(len(shape_of(found)))):
        layout, found = layout_of(found), builder.add(tile.ReduceOp("max", found, axis)).result
        retype(found, value_type(dtypes.i32, shape_of(found), layout.projected(shape_of(found))))
    return builder.map("gt", builder.view(found, []), 0)


def _words_of(builder: Builder, op: tile.SortOp) -> list[SSAValue]:
    """The padding gets the largest key."""
    key = key_of(builder, op.source, bool(op.descending.data))
    parts = [builder.map("shr", key, 32), key] if dtype_of(key).bits == 64 else [key]
    words = [builder.cast(part, dtypes.u32) for part in parts]
    if op.length is None:
        return words
    positions = positions_in(builder, layout_of(op.source), op.axis.data)
    is_valid = builder.map("lt", positions, builder.cast(op.length, dtypes.i32))
    return [builder.map("select", is_valid, word, _ONES) for word in words]


def _without_positions(builder: Builder, op: tile.SortOp) -> SSAValue:
    network = Network(builder, layout_of(op.source), op.axis.data)
    key, *lower = map(network.restored, network.sorted(_words_of(builder, op)))
    for word in lower:
        high, low = (builder.cast(x, dtypes.u64) for x in (key, word))
        key = builder.map("or", builder.map("shl", high, 32), low)
    return element_of(builder, key, dtype_of(op.source), bool(op.descending.data))


def _with_positions(builder: Builder, op: tile.SortOp) -> Sequence[SSAValue]:
    layout, axis, dtype = layout_of(op.source), op.axis.data, dtype_of(op.source)
    # The source waits in shared memory, unless the network needs the room.
    is_small = sm.Shared(dtype, layout.shape).bytes <= tunables.MOST_PARKED_BYTES
    parked = to_shared(builder, op.source) if is_small else None
    words, bits = _words_of(builder, op), (layout.shape[axis] - 1).bit_length()
    last = builder.cast(positions_in(builder, layout, axis), dtypes.u32)
    if dtype.bits + bits <= 32:
        last = builder.map("or", builder.map("shl", words.pop(), bits), last)
    last = builder.add(tile.MapOp("broadcast", [last], value_type(dtypes.u32, layout.shape, layout))).result
    network = Network(builder, layout, axis)
    positions = builder.map("and", network.restored(network.sorted([*words, last])[-1]), (1 << bits) - 1)
    values = gathered(builder, parked or to_shared(builder, op.source), layout, axis, positions)
    return values, builder.cast(positions, dtypes.i64)
