"""Finds the memory through which blocks add up their partial sums, and for split-K the blocks that finish.

                                                %inbox = sm.inbox over(%a, %b) : !sm.shared<u32[2, 3, 64, 32]>
    %f, %acc = sm.cluster_sum parts(%p)   ─►    …
                                                %f, %acc = sm.cluster_sum parts(%p) inbox(%inbox)

Where each warp can run the epilogue alone, the sum is a reduce-scatter: above, each of 4 blocks finishes the
rows of 2 of the 8 warps. Otherwise the first block finishes all. A large inbox reuses the drained rings, and
one that has no room for all the other blocks takes them in rounds. Stream-K's sums go through workspace.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.dataflow import written_tensors
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.layout import WARP
from tilec.dialects.tile.structure import configured
from tilec.dialects.traits import Elementwise
from tilec.dialects.types import dtype_of, layout_of, shape_of
from tilec.passes.rewriting import ops_in, replace, target_of
from tilec.passes.sm.lower_collectives import shuffle_for

_COUNTERS_IN_A_ROW = 256


class PlacePartialSums(ModulePass):
    name = "place-partial-sums"
    needs = Form.LAID_OUT

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            for sums in ops_in(stage, sm.ClusterSumOp):
                placed = sm.ClusterSumOp(sums.parts, _add_inbox(sums, stage))
                replace(sums, Builder.before(sums).add(placed).results)
            for sums in ops_in(stage, sm.StreamSumOp):
                numbers = sums.block, sums.first, sums.last, sums.sharers
                placed = sm.StreamSumOp(sums.parts, numbers, _add_workspace(sums, stage))
                replace(sums, Builder.before(sums).add(placed).results)


def _add_workspace(sums: sm.StreamSumOp, stage: tile.StageOp) -> list[SSAValue]:
    host = Builder.before(stage)
    parts = sm.WorkspaceOp(host.map("mul", sums.sharers, 2), sums.words * stage.warp_count * WARP)
    counters = sm.WorkspaceOp(host.map("cdiv", sums.sharers, _COUNTERS_IN_A_ROW), _COUNTERS_IN_A_ROW, True)
    return [host.add(parts).result, host.add(counters).result]


def _add_inbox(sums: sm.ClusterSumOp, stage: tile.StageOp) -> SSAValue:
    blocks, later = configured(stage.split_k).data, list(_after(sums))
    accesses = Counter(op.base for op in ops_in(stage, tile.Access) if not isinstance(op, sm.PrefetchOp))
    needs_barriers = any(accesses[tensor] > 1 for tensor in written_tensors(stage))
    scatters = not needs_barriers and all(map(_is_within_a_warp, later))
    warps = -(-stage.warp_count // blocks) if scatters else stage.warp_count
    for store in (op for op in later if isinstance(op, sm.StoreAsyncOp) and warps % op.team_warps):
        store.alone = UnitAttr()
    slot_bytes, slots, over = warps * sums.words * WARP * 4, blocks - 1, []
    room = target_of(stage).shared_bytes // stage.resident_blocks
    if slot_bytes * slots > room * tunables.INBOX_BESIDE_RINGS:
        over = [ring.result for ring in ops_in(stage, sm.ChannelOp) if _is_drained_before(ring, sums)]
        room -= sum(
            op.bytes for op in ops_in(stage, sm.Allocation) if op.result not in over and _is_shared(op)
        )
        room -= max(map(_exchanged_bytes, later), default=0) + tunables.SCRATCH_BYTES
        slots = max(1, min(slots, room // slot_bytes))
    opening = next((op for op in stage.body.ops if isinstance(op, sm.OpenChannelsOp)), None)
    top = Builder.before(opening) if opening else Builder(stage.body.block, stage.body.block.first_op)
    inbox = top.add(sm.InboxOp(warps, slots, sums.words, over))
    inbox.location = sums.location
    (Builder.after(opening) if opening else top).add(sm.AwaitClusterOp())
    return inbox.result


def _after(sums: sm.ClusterSumOp) -> Iterator[Operation]:
    """The epilogue, and the conversions that stand before its branch."""
    op: Operation | None = sums
    while sums.epilogues and op not in sums.epilogues and (op := op and op.next_op):
        yield from op.walk()


def _is_within_a_warp(op: Operation) -> bool:
    if isinstance(op, sm.ConvertOp):
        return shuffle_for(op) is not None
    if isinstance(op, tile.ReduceOp):
        return all(digit.size * digit.stride <= WARP for digit in layout_of(op.source).axes[op.axis.data])
    if isinstance(op, tile.Access):
        return not (isinstance(op, tile.AtomicOp) and op.result.uses)
    is_control = isinstance(op, scf.IfOp | scf.ForOp | scf.YieldOp | tile.AssumeOp)
    return is_control or op.has_trait(Elementwise) or isinstance(op, tile.Regrouping | sm.StoreAsyncOp)


def _exchanged_bytes(op: Operation) -> int:
    """The shared memory that `lower-collectives` will want for it."""
    if not isinstance(op, sm.ConvertOp) or shuffle_for(op) is not None:
        return 0
    return sm.Shared(dtype_of(op.source), shape_of(op.source)).bytes


def _is_shared(op: sm.Allocation) -> bool:
    return not sm.shared_of(op.result).in_tensor_memory


def _is_drained_before(ring: sm.ChannelOp, sums: sm.ClusterSumOp) -> bool:
    assert sums.parent is not None
    users = (sums.parent.find_ancestor_op_in_block(use.operation) for use in ring.result.uses)
    return _is_shared(ring) and all(user and user.is_before_in_block(sums) for user in users)
