"""Thread block clusters: their start, and an all-gather through distributed shared memory."""

from __future__ import annotations

from tilec.codegen.assembly import address
from tilec.codegen.elements import bits_type, local_indices, register
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.shared_memory import address_in
from tilec.dialects import sm
from tilec.dialects.queries import ops_in
from tilec.dialects.types import layout_of


def _mbarrier(op: sm.AllGatherOp, out: Emitter) -> str:
    return out.shared_memory(op.start + op.bytes - sm.MBARRIER_BYTES)


def start_cluster(out: Emitter) -> None:
    """No block may be written to before it has started and set up its mbarriers."""
    asm = out.asm
    is_first = out.is_first_of(out.threads // out.stage.cluster_size - 1)
    for op in ops_in(out.stage, sm.AllGatherOp):
        barrier, expected = address(_mbarrier(op, out)), sm.shared_of(op.result).bytes
        asm.emit("mbarrier.init.shared::cta.b64", barrier, 1, guard=is_first)
        asm.emit("mbarrier.arrive.expect_tx.shared::cta.b64", "_", barrier, expected, guard=is_first)
    asm.emit("fence.mbarrier_init.release.cluster")
    asm.emit("barrier.cluster.arrive.relaxed.aligned")


@emit.register
def _await_cluster(op: sm.AwaitClusterOp, out: Emitter) -> None:
    out.asm.emit("barrier.cluster.wait.aligned")


@emit.register
def _all_gather(op: sm.AllGatherOp, out: Emitter) -> None:
    asm, shared, layout = out.asm, sm.shared_of(op.result), layout_of(op.source)
    out[op.result] = base = out.shared_memory(op.start)
    barrier = _mbarrier(op, out)
    opcode = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{bits_type(shared.dtype)}"
    # Lanes that hold the same elements each send them to another block.
    blocks = out.stage.cluster_size
    lane_bits = 0 if layout.thread_bits & blocks - 1 else blocks - 1
    sends = out.is_first_of(out.threads - 1 & ~layout.thread_bits & ~lane_bits)
    for rank in [asm.value("r", "and.b32", out.thread, lane_bits)] if lane_bits else range(blocks):
        there, told = (asm.value("r", "mapa.shared::cluster.u32", local, rank) for local in (base, barrier))
        for index in local_indices(layout.local_shape):
            value = register(asm, out[op.source][index], shared.dtype)
            asm.emit(opcode, address_in(out, there, shared, layout, index), value, address(told), guard=sends)
    out.wait_for_phase(address(barrier), 0)
