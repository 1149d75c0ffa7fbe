"""fp8 accumulator promotion: each MMA starts from zero, and is added into an f32 sum, a band at a time.

    %p = sm.mma %a, %b                         %p = sm.mma %a, %b banded
    %q = sm.await %p                  ─►       %sum = tile.map add(%acc, %p * %scale)
    sm.release %ring                           sm.await %sum
    %sum = tile.map add(%acc, %q * %scale)     sm.release %ring

A *band* is 64 rows for each warpgroup. Each is multiplied, awaited and added before the next starts, so the
MMA needs the registers of one band, and the sum can fill the rest. While one warpgroup adds, the other
multiplies. That leaves a warpgroup one band's time for all else, so scales are read, and the next slots are
tested, under its first band.

To the scheduler, such an MMA and its maps are one operation, which uses two units in turn.
"""

from __future__ import annotations

from xdsl.dialects.builtin import IntAttr, UnitAttr
from xdsl.ir import Operation

from tilec.analysis.dataflow import defined_inside, maps_into_a_sum
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.types import is_tile, shape_of
from tilec.passes.rewriting import maker, replace
from tilec.passes.sm.pipeline_loops.graph import Graph, await_of, rings_of, stays_put


def can_run_in_bands(graph: Graph) -> bool:
    """Whether each MMA ends in an addition of its own, and has operands that last until then."""
    for mma in graph.mmas:
        lasting = all(not is_tile(x) and stays_put(x, graph.loop) for x in (mma.a, mma.b))
        is_summed = mma.addend is None and maps_into_a_sum(await_of(mma).outputs[0])
        if not (lasting and is_summed and len(shape_of(mma.result)) == 2):
            return False
    return len(set(map(_addition_of, graph.mmas))) == len(graph.mmas)


def _addition_of(mma: sm.WgmmaOp) -> tile.MapOp:
    return maps_into_a_sum(await_of(mma).outputs[0])[-1]


def order_in_bands(graph: Graph) -> list[Operation]:
    """Each MMA moves to its addition. All that only serves that, such as reading scales, goes under it."""
    order = graph.ops
    for mma in graph.mmas:
        addition = _addition_of(mma)
        earlier, later = order[: order.index(addition)], order[order.index(addition) + 1 :]
        serving: set[Operation] = {addition}
        for op in reversed(earlier):
            is_light = isinstance(op, tile.MapOp | tile.ViewOp) and is_tile(op.result)
            is_read = isinstance(op, sm.FromSharedOp | sm.TakeOp)
            if (is_light or is_read) and all(use.operation in serving for use in op.results[0].uses):
                serving.add(op)
        scales = [maker(op.channel, sm.ChannelOp) for op in serving if isinstance(op, sm.TakeOp)]
        releases = {op: maker(op.channel, sm.ChannelOp) for op in earlier if isinstance(op, sm.ReleaseOp)}
        serving.update(op for op, ring in releases.items() if ring in scales)
        # A take would make the maps before it whole, so they come last.
        under = sorted(
            filter(serving.__contains__, earlier), key=lambda op: isinstance(op, tile.MapOp | tile.ViewOp)
        )
        freed = [op for op, ring in releases.items() if ring in rings_of(mma)]
        group = [mma, *under, addition, await_of(mma), *freed]
        order = [*(op for op in earlier if op not in group), *group, *(op for op in later if op not in group)]
        for ring in scales:  # it is free again at once, and must not cost an operand a slot
            if ring.slot_bytes <= tunables.SMALL_SLOT_BYTES:
                ring.slots = IntAttr(min(2, ring.slots.data))
    return order


def make_banded(graph: Graph) -> None:
    """The maps take each MMA's pending result, and its wait takes their sum."""
    for mma in graph.mmas:
        wait, total = await_of(mma), _addition_of(mma).result
        finish = sm.AwaitOp([total])
        total.replace_uses_with_if(finish.outputs[0], lambda use, own=finish: use.operation is not own)
        Builder.before(wait).add(finish)
        replace(wait, [mma.result])
        mma.banded = UnitAttr()
        for slot in (x for x in (mma.a, mma.b) if defined_inside(x, graph.loop)):
            maker(slot, sm.TakeOp).peeks = UnitAttr()
