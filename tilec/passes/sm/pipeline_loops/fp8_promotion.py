"""The schedule for fp8 accumulator promotion: each MMA starts from zero, and is added into an f32 sum.

    %p = sm.mma %a, %b                         %p = sm.mma %a, %b banded
    %q = sm.await %p                  ─►       %sum = tile.map add(%acc, %p * %scale)
    sm.release %ring                           sm.await %sum
    %sum = tile.map add(%acc, %q * %scale)     sm.release %ring

A *band* is 64 rows for each warpgroup. Each is multiplied, awaited and added before the next starts, so the
MMA needs the registers of one band, and the sum can fill the rest. While one warpgroup adds, the other
multiplies. That leaves a warpgroup one band's time for all else, so scales are read, and the next slots are
tested, under its first band.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, UnitAttr
from xdsl.ir import Operation

from tilec.analysis.dataflow import defined_inside, maps_into_a_sum
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.types import is_tile, shape_of
from tilec.passes.rewriting import maker, move, ops_in, replace
from tilec.passes.sm.pipeline_loops.mma_overlap import stays_put


def promote_in_bands(loop: scf.ForOp) -> bool:
    """Says whether every MMA of the loop is of this kind; if not, it changes nothing."""
    mmas = ops_in(loop, sm.WgmmaOp)
    waits = [mma.result.get_user_of_unique_use() for mma in mmas]
    chains = [maps_into_a_sum(wait.outputs[0]) if isinstance(wait, sm.AwaitOp) else [] for wait in waits]
    if not mmas or not all(chains) or not all(_can_wait(mma, loop) for mma in mmas):
        return False
    if len({chain[-1] for chain in chains}) < len(chains) or ops_in(loop, sm.FetchOp):
        return False
    for mma, wait, chain in zip(mmas, waits, chains):
        assert wait is not None
        replace(wait, [mma.result])
        mma.banded = UnitAttr()
        _gather_at_the_end(mma, chain[-1])
        for take in (x.owner for x in (mma.a, mma.b) if defined_inside(x, loop)):
            assert isinstance(take, sm.TakeOp)
            take.peeks = UnitAttr()
    return True


def _can_wait(mma: sm.WgmmaOp, loop: scf.ForOp) -> bool:
    """Whether its operands last until they are released, or all through the loop."""
    lasting = all(not is_tile(x) and stays_put(x, loop) for x in (mma.a, mma.b))
    return lasting and mma.addend is None and mma.parent_op() is loop and len(shape_of(mma.result)) == 2


def _gather_at_the_end(mma: sm.WgmmaOp, addition: tile.MapOp) -> None:
    """All that only serves the addition, such as reading its scales, goes under the first band."""
    assert addition.parent is not None
    earlier = list(addition.parent.ops)[: addition.parent.get_operation_index(addition)]
    serving: set[Operation] = {addition}
    for op in reversed(earlier):
        is_light = isinstance(op, tile.MapOp | tile.ViewOp) and is_tile(op.result)
        is_read = isinstance(op, sm.FromSharedOp | sm.TakeOp)
        if (is_light or is_read) and all(use.operation in serving for use in op.results[0].uses):
            serving.add(op)
    scales = [op.channel for op in serving if isinstance(op, sm.TakeOp)]
    operands = [x.owner.channel for x in (mma.a, mma.b) if isinstance(x.owner, sm.TakeOp)]
    releases = [op for op in earlier if isinstance(op, sm.ReleaseOp)]
    serving.update(op for op in releases if op.channel in scales)
    # A take would make the maps before it whole, so they come last.
    reads = [op for op in earlier if op in serving and not isinstance(op, tile.MapOp | tile.ViewOp)]
    builder = Builder.after(addition)
    for op in (mma, *reads, *(op for op in earlier if op in serving and op not in reads), addition):
        move(op, builder)
    finish = builder.add(sm.AwaitOp([addition.result]))
    addition.result.replace_uses_with_if(finish.outputs[0], lambda use: use.operation is not finish)
    for release in (op for op in releases if op.channel in operands):
        move(release, builder)
    for ring in (maker(channel, sm.ChannelOp) for channel in scales):
        # It is free again at once, and must not cost an operand a slot.
        if ring.slot_bytes <= tunables.SMALL_SLOT_BYTES:
            ring.slots = IntAttr(min(2, ring.slots.data))
