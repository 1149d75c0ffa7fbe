"""Blackwell's tensor memory (TMEM): its allocation, and its way to and from registers.

It has 128 lanes, one for each row, and an address is `lane << 16 | column`. A warp reaches only 32 of them.
Batches and further groups of 128 rows stand side by side.
"""

from __future__ import annotations

import math

from tilec.codegen.assembly import address, vector
from tilec.codegen.elements import Element, Fragment, LocalIndex
from tilec.codegen.emitter import Emitter, emit
from tilec.cost import tunables
from tilec.dialects import sm
from tilec.dialects.queries import maker
from tilec.dialects.types import layout_of


def fence(out: Emitter, side: str) -> None:
    """Orders this thread's use of tensor memory `before` a signal of its own, or `after` another's."""
    out.asm.emit(f"tcgen05.fence::{side}_thread_sync")


def commit(out: Emitter, barrier: str, guard: str | None = None) -> None:
    """Arrives at the mbarrier once this thread's MMAs so far have finished."""
    out.asm.emit(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64", barrier, guard=guard
    )


def first_column(accumulator: sm.Shared, batch: LocalIndex, row_group: int) -> int:
    *batches, rows, columns = accumulator.shape
    number = sum(i * math.prod(batches[axis + 1 :]) for axis, i in enumerate(batch))
    return (number * rows // sm.LANES + row_group) * columns


def own_lanes(out: Emitter, slot: str) -> str:
    return out.asm.value("r", "mad.lo.u32", out.asm.value("r", "and.b32", out.warp, 3), 32 << 16, slot)


@emit.register
def _claim(op: sm.TensorMemoryOp, out: Emitter) -> None:
    assert op.columns is not None, "plan-shared-memory has not run"
    asm, barrier = out.asm, out.shared_memory(op.start)
    out[op.result], where = barrier, address(barrier, sm.MBARRIER_BYTES)
    with out.one_thread():
        asm.emit("mbarrier.init.shared::cta.b64", address(barrier), 1)
    with out.one_warp():
        asm.emit("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32", where, op.columns.data)
        asm.emit("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned")
    fence(out, "before")
    asm.emit("bar.sync", 0)
    fence(out, "after")
    out.tensor_memory = asm.fresh("r", "ld.shared.b32", where)


@emit.register
def _finish_products(op: sm.FinishProductsOp, out: Emitter) -> None:
    with out.one_thread():
        barrier = address(out.shared_address(op.claim))
        commit(out, barrier)
        out.wait_for_phase(barrier, 0)


@emit.register
def _free(op: sm.FreeTensorMemoryOp, out: Emitter) -> None:
    columns = maker(op.claim, sm.TensorMemoryOp).columns
    assert columns is not None
    fence(out, "before")
    out.barrier()
    fence(out, "after")
    with out.one_warp():
        out.asm.emit("tcgen05.dealloc.cta_group::1.sync.aligned.b32", out.tensor_memory, columns.data)


@emit.register
def _read_sums(op: sm.ReadSumsOp, out: Emitter) -> None:
    """A piece at a time, as they are wanted, so that adding them to a tile takes few more registers."""
    asm, accumulator = out.asm, sm.shared_of(op.slot)
    group = asm.value("r", "shr.u32", out.warp, 2)
    start = asm.fresh("r", "mad.lo.u32", group, 16 << 16, own_lanes(out, out.shared_address(op.slot)))
    width, pieces = math.gcd(accumulator.shape[-1], tunables.COLUMNS_AT_ONCE), dict[int, list[str]]()

    def make(index: LocalIndex) -> Element:
        *batch, row, column = index
        piece, within = divmod(column, width // 4)
        offset = first_column(accumulator, tuple(batch), row // 2) + piece * width
        if offset not in pieces:
            pieces[offset] = words = [asm.new("r") for _ in range(width // 2)]
            asm.emit(
                f"tcgen05.ld.sync.aligned.16x256b.x{width // 8}.b32", vector(words), address(start, offset)
            )
            asm.emit("tcgen05.wait::ld.sync.aligned")
        return pieces[offset][within // 2 * 4 + row % 2 * 2 + within % 2]

    out.defer(op.result, Fragment(layout_of(op.result).local_shape, make))
