"""Gives a ring to each operand that a main loop converts or decodes on its way to shared memory.

    %x = sm.from_shared %raw                    %x = sm.from_shared %raw
    %y = tile.map cast(%x)                      %y = tile.map cast(%x)
    %b = sm.to_shared %y                ─►      sm.acquire %ring; sm.put %ring, %y
    %p = sm.mma %a, %b                          %b = sm.take %ring
                                                %p = sm.mma %a, %b

The next tile is then written while the MMA reads this one. Where one warpgroup can keep up with the tensor
cores, the producer takes the conversion over, and the consumers' loop is as if the tile had been fetched. The
producer is then its own customer, so the fetches of that loop run a fixed number of trips ahead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import Slice, is_pure, last_user_in
from tilec.cost import tunables
from tilec.cost.latency import Unit, total_latency
from tilec.cost.resources import register_split, registers_of, spare_shared_bytes
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.layout import WARP, WARPGROUP
from tilec.dialects.traits import Elementwise
from tilec.dialects.types import dtype_of, is_tile, layout_of
from tilec.passes.rewriting import maker, move, ops_in, replace
from tilec.passes.sm.pipeline_loops.graph import Graph, await_of, is_counted, stays_put


def give_operands_rings(stage: tile.StageOp, written: set[SSAValue]) -> None:
    """As far as shared memory goes. Under `ping_pong` each warpgroup has buffers of its own."""
    openings = ops_in(stage, sm.OpenChannelsOp)
    for loop in filter(is_counted, ops_in(stage, scf.ForOp) if openings and not stage.ping_pong else ()):
        buffers = [op for op in loop.body.block.ops if _is_an_operand(op)]
        if not buffers or ops_in(loop, sm.CopyOp):
            continue
        graph = Graph(loop, written)
        follows_an_mma = graph.after_an_mma()  # then the MMA before has long finished
        unawaited = {x.owner for mma in graph.added_to_memory() for x in mma.operands}  # others may pass it
        buffers = [op for op in buffers if op not in follows_an_mma or op in unawaited]
        decoded = (mma.a for mma in graph.mmas if is_tile(mma.a) and mma.a.owner not in follows_an_mma)
        if not all(stays_put(a, loop) for a in decoded):  # its registers would hold the next tile up anyway
            continue
        # A slot that the threads read is free again at once, so a block that is alone can do with one.
        takes = [op for op in ops_in(loop, sm.TakeOp) if stage.resident_blocks > 1 or _is_multiplied(op)]
        doubled = [*(op.results[0] for op in buffers), *(op.channel for op in takes)]
        for buffer in buffers if spare_shared_bytes(stage, doubled) >= 0 else ():
            _give_a_ring(buffer, Builder.before(openings[0]))


def _is_an_operand(op: Operation) -> bool:
    users = [use.operation for result in op.results for use in result.uses]
    return isinstance(op, sm.ToSharedOp) and all(
        isinstance(x, sm.WgmmaOp) and x.parent is op.parent for x in users
    )


def _is_multiplied(take: sm.TakeOp) -> bool:
    return any(isinstance(use.operation, sm.Mma) for use in take.result.uses)


def _give_a_ring(buffer: Operation, top: Builder) -> None:
    assert buffer.parent is not None
    (source,), (result,) = buffer.operands, buffer.results
    ring, builder = top.add(sm.ChannelOp(sm.shared_of(result))), Builder.before(buffer)
    ring.location, ring.slots, ring.least = buffer.location, IntAttr(2), IntAttr(2)
    builder.add(sm.AcquireOp(ring.result))
    builder.add(sm.PutOp(ring.result, source))
    last = last_user_in(buffer.parent, result)
    assert isinstance(last, sm.WgmmaOp)
    Builder.after(await_of(last)).add(sm.ReleaseOp(ring.result))
    replace(buffer, builder.add(sm.TakeOp(ring.result)).results)


def conversions_for_a_producer(
    stage: tile.StageOp, fillers: Sequence[Operation], written: set[SSAValue]
) -> tuple[list[sm.PutOp], list[SSAValue]]:
    """All or none, and the rings that they read. It takes a warpgroup that waits for no other block."""
    puts, fetches = ops_in(stage, sm.PutOp), ops_in(stage, sm.FetchOp)
    loop = puts[0].parent_op() if puts else None
    has_a_warpgroup = stage.warp_count == 8 and ops_in(stage, sm.WgmmaOp) and not stage.multicast
    if not (has_a_warpgroup and isinstance(loop, scf.ForOp) and list(fillers) == fetches):
        return [], []
    graph, work = Graph(loop, written), Slice(puts).ops
    takes = [op for op in ops_in(stage, sm.TakeOp) if op in work]
    foreseen = [op for op in fetches if op in graph.ops and graph.inputs_from_the_counter(op) is not None]
    filled, sources, fetched = ([op.channel for op in ops] for ops in (puts, takes, foreseen))
    is_one_loop = all(op in graph.ops for op in (*puts, *takes)) and foreseen == ops_in(loop, sm.FetchOp)
    suits = is_one_loop and sources and set(sources) <= set(fetched) and _can_convert(work, graph, stage)
    if not (suits and _share_out_slots(stage, filled, sources, fetched)):
        return [], []
    registers = register_split(stage, [*fillers, *puts])[0] - tunables.CONVERTER_OTHER_REGISTERS
    for put in puts:
        _gather_conversion(put, registers)
    # All four warps convert, and the slowest sets the pace, so they share out the fetches.
    for number, fetch in enumerate(fetches):
        fetch.warp = IntAttr(number % (WARPGROUP // WARP))
    return puts, sources


def _can_convert(work: set[Operation], graph: Graph, stage: tile.StageOp) -> bool:
    """Element by element, in the time of the loop's MMAs, from slots that only one conversion reads."""
    steps = [op for op in work if stage.is_ancestor(op) and not op.regions]
    reads = [op for op in steps if isinstance(op, sm.TakeOp | sm.FromSharedOp)]

    def suits(op: Operation) -> bool:
        if isinstance(op, sm.ChannelOp | sm.PutOp | sm.TakeOp) or not any(map(is_tile, op.results)):
            return isinstance(op, sm.ChannelOp | sm.PutOp | sm.TakeOp) or is_pure(op, graph.written)
        if isinstance(op, sm.FromSharedOp):
            return not op.indices and isinstance(op.source.owner, sm.TakeOp) and op.parent is graph.body
        is_load = isinstance(op, tile.LoadOp) and not is_tile(op.base) and is_pure(op, graph.written)
        return op.has_trait(Elementwise) or is_load

    if not all(map(suits, steps)) or not all(_ends_in_one_put(op) for op in reads):
        return False
    # The producer has few registers for what is loaded, or made before the loop.
    held = [op for op in steps if isinstance(op, tile.LoadOp) or op.parent is not graph.body]
    registers = sum(registers_of(x) for op in held for x in op.results if is_tile(x))
    keeps_up = total_latency(op for op in steps if op.parent is graph.body) <= total_latency(
        graph.mmas, Unit.TENSOR_CORES
    )
    return keeps_up and registers * stage.warp_count * WARP // WARPGROUP <= tunables.CONVERTER_TILE_REGISTERS


def _ends_in_one_put(read: Operation) -> bool:
    found, waiting = set[Operation](), [read]
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [use.operation for result in op.results for use in result.uses]
    ends = [op for op in found if not op.results]
    return len(ends) == 1 and isinstance(ends[0], sm.PutOp)


def _share_out_slots(
    stage: tile.StageOp, filled: Sequence[SSAValue], sources: Sequence[SSAValue], fetched: Sequence[SSAValue]
) -> bool:
    """Fetches go as far ahead as there is room. The consumers hold one more slot of their own rings."""
    others = [ring for ring in fetched if ring not in sources]

    def fits(distance: int, slots: int) -> bool:
        return (
            spare_shared_bytes(
                stage, [*filled] * (slots - 1) + [*sources] * (distance - 1) + others * distance
            )
            >= 0
        )

    choices = [(distance, tunables.CONVERTED_SLOTS) for distance in range(tunables.COPY_SLOTS, 1, -1)]
    distance = next((distance for distance, slots in (*choices, (2, 2), (1, 2)) if fits(distance, slots)), 0)
    for channel in (*filled, *fetched) if distance else ():
        ring = maker(channel, sm.ChannelOp)
        least = 2 if channel in filled else distance + (channel in others)
        most = distance if channel in sources else tunables.CONVERTED_SLOTS + distance * (channel in others)
        ring.least, ring.slots = IntAttr(least), IntAttr(most)
    return distance > 0


def _gather_conversion(put: sm.PutOp, registers: int) -> None:
    """With every wait before the arithmetic, no converted tile exists whole.

    Sources that fit these `registers` are read at once, and their slots are refilled during the conversion.
    Larger ones are read as they are wanted, and released after it.
    """
    assert put.parent is not None
    ops, needed = list(put.parent.ops), Slice([put]).ops
    work = [op for op in ops if op in needed and any(map(is_tile, op.results))]
    reads = [op for op in work if isinstance(op, sm.FromSharedOp)]
    rings = [maker(read.source, sm.TakeOp).channel for read in reads]
    takes = [op for op in ops if isinstance(op, sm.TakeOp) and op.channel in rings]
    releases = [op for op in ops if isinstance(op, sm.ReleaseOp) and op.channel in rings]
    acquires = [op for op in ops if isinstance(op, sm.AcquireOp) and op.channel is put.channel]
    is_whole = sum(_producers_registers(read.result) for read in reads) <= registers
    before, after, moved = Builder.before(put), Builder.after(put), set[Operation](reads)
    for op in (*takes, *reads, *releases, *acquires) if is_whole else (*takes, *reads):
        move(op, before)
    for op in work:
        if any(x.owner in moved for x in op.operands):
            move(op, before)
            moved.add(op)
    if not is_whole:
        for op in releases:
            move(op, after)
        for read in reads:
            read.ahead = IntAttr(tunables.CONVERTER_READS_AHEAD)


def _producers_registers(value: SSAValue) -> int:
    layout, size = layout_of(value).on_threads(WARPGROUP), dtype_of(value).bytes
    together = math.gcd(layout.run_length(len(layout.axes) - 1), max(1, 4 // size))
    return math.prod(layout.local_shape) // together * max(1, size // 4)
