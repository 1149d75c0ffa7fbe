"""Allocating tensor memory, and moving it to and from registers."""

import numpy as np
import pytest

from tests.simulator.blackwell.pieces import (
    AFTER,
    ALLOC,
    BEFORE,
    DEALLOC,
    LD,
    RELINQUISH,
    ST,
    SYNC,
    WAIT_LD,
    WAIT_ST,
    allocate,
    free,
    layout_offsets,
    move_rows,
    run,
    wait,
)
from tests.simulator.harness import registers, without
from tests.simulator.test_tensor_cores import accumulator_fragments, transfer
from tilec.errors import ExecutionError

# From CUTLASS, cute/atom/copy_traits_sm100.hpp: the `DstLayout` of SM100_TMEM_LOAD_16dp*b2x as
# (extent, stride in bits) for the thread and then for its registers, and the bits of a lane.
CUTLASS_LAYOUTS = {
    "16x64b": ([(2, 1024), (2, 32), (8, 128)], [(2, 64)], 128),
    "16x128b": ([(4, 32), (8, 256)], [(2, 2048), (2, 128)], 256),
    "16x256b": ([(4, 64), (8, 512)], [(2, 32), (2, 4096), (2, 256)], 512),
}


def load_and_store_back(shape, repeats, count, columns, lane=0):
    """Returns the cells, each thread's registers, and the cells that storing those registers gives."""
    cells = np.arange(128 * columns, dtype=np.uint32).reshape(128, columns)
    held, copy = np.zeros((128, count), np.uint32), np.zeros_like(cells)
    save, vector = transfer("st", "%a1", "%c", held)
    body = f"""
        {allocate(512, 0)}
        {move_rows("st", "%a0", 0, columns)} {move_rows("st", "%a2", 256, columns)}
        {LD}.{shape}.x{repeats}.b32 {vector}, [%r61+{lane << 16}]; {WAIT_LD}
        {save}
        {ST}.{shape}.x{repeats}.b32 [%r61+{lane << 16 | 256}], {vector}; {WAIT_ST}
        {move_rows("ld", "%a2", 256, columns)}
        {free(512)}
    """
    run(body, cells, held, copy, shared=16)
    return cells, held, copy


@pytest.mark.parametrize("lane", [0, 16])
@pytest.mark.parametrize("shape", CUTLASS_LAYOUTS)
def test_fragments_of_16_lanes_are_those_of_cutlass(shape, lane):
    threads, values, lane_bits = CUTLASS_LAYOUTS[shape]
    places = (layout_offsets(threads)[:, None] + layout_offsets(values)) // 32
    cells, held, copy = load_and_store_back(shape, 2, places.shape[1], lane_bits // 32, lane)
    bands = cells.reshape(4, 2, -1)[:, lane // 16]
    np.testing.assert_array_equal(held, bands[:, places].reshape(128, -1))
    np.testing.assert_array_equal(copy, np.where(np.arange(128)[:, None] & 16 == lane, cells, 0))


@pytest.mark.parametrize("repeats", [1, 8, 128])
def test_a_thread_of_32x32b_holds_its_lane(repeats):
    cells, held, copy = load_and_store_back("32x32b", repeats, repeats, repeats)
    np.testing.assert_array_equal(held, cells)
    np.testing.assert_array_equal(copy, cells)


def test_16x256b_is_the_fragment_of_a_wgmma_accumulator():
    cells, held, _ = load_and_store_back("16x256b", 8, 32, 64)
    np.testing.assert_array_equal(
        held, accumulator_fragments(cells.reshape(4, 32, 64)[:, :16].reshape(64, 64))
    )


def test_allocations_do_not_overlap_and_wait_for_room():
    out = np.zeros(3, np.uint32)
    body = f"""
        setp.ge.u32 %p0, %t, 32;
        @!%p0 {ALLOC} [%s], 256; @!%p0 {ALLOC} [%s+4], 256;
        bar.sync 0;
        ld.shared.v2.b32 {{%r0, %r1}}, [%s];
        @%p0 {ALLOC} [%s+8], 64;
        @!%p0 {DEALLOC} %r1, 256;
        bar.sync 0;
        ld.shared.b32 %r2, [%s+8];
        @%p0 {DEALLOC} %r2, 64; @%p0 {DEALLOC} %r0, 256;
        st.global.v2.b32 [%a0], {{%r0, %r1}}; st.global.b32 [%a0+8], %r2;
    """
    run(body, out, threads=64, shared=16)
    assert sorted(out[:2]) == [0, 256]
    assert out[1] <= out[2] <= out[1] + 256 - 64


def ld(address, shape="32x32b"):
    return f"{LD}.{shape}.x1.b32 {{%c0}}, [{address}];"


def st(address):
    return f"{ST}.32x32b.x1.b32 [{address}], {{%t}};"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (f"mov.b32 %r1, 48; {ALLOC} [%s], %r1;", "cannot allocate 48 columns"),
        (f"mov.b32 %r1, 16; {ALLOC} [%s], %r1;", "cannot allocate 16 columns"),
        (f"{ALLOC} [%s], 128;", "128 columns of tensor memory after 64"),
        (f"{RELINQUISH} {ALLOC} [%s], 32;", "after `tcgen05.relinquish_alloc_permit`"),
        (f"setp.eq.u32 %p0, %t, 0; @%p0 {ALLOC} [%s], 32;", "every lane of a warp"),
        (f"{ALLOC} [%s+4], 64;" * 8, r"(?s)deadlock.*wait on 64 columns of tensor memory"),
        ("", "exits with 64 columns of tensor memory still allocated"),
        (f"{DEALLOC} %r0, 32;", "no allocation of tensor memory has 32 columns"),
        (f"{DEALLOC} %r0, 64; {st('%r0')}", "out of bounds: .* has allocated none"),
        (f"mov.b32 %r0, 0; {st('%r0')}", "out of bounds: columns 0-0"),
        (st("%r0+64"), "out of bounds: columns"),
        (st("%r0+0x200000"), "addresses lane 32 of tensor memory, and reaches only lanes 0-31"),
        (st("%r0+0x100000"), "32 lanes of tensor memory cannot start at lane 16"),
        (f"add.u32 %r0, %r0, %t; {st('%r0')}", "disagree on the address"),
        (f"{st('%r0')} {WAIT_ST} {ld('%r0+1')}", "uninitialised read"),
        (f"{st('%r0')} {ld('%r0')}", "missing wait: thread 0 reads .* `tcgen05.st` may still write"),
        (f"{st('%r0')} {WAIT_LD} {st('%r0')}", "missing wait: thread 0 writes .* `tcgen05.st`"),
        (f"{st('%r0')} {WAIT_ST} {ld('%r0')} {st('%r0')}", "missing wait: .* `tcgen05.ld` may still read"),
        (f"{st('%r0')} {DEALLOC} %r0, 64;", "missing wait: thread 0 frees"),
    ],
)
def test_one_warp_breaks_a_rule(lines, message):
    with pytest.raises(ExecutionError, match=message):
        run(f"{ALLOC} [%s], 64; ld.shared.b32 %r0, [%s]; {lines}", threads=32, shared=16)


# Warpgroup 0 stores, and warpgroup 1 loads from the same lanes, with the manual's relaxed arrival.
HANDOVER = f"""
    setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s+8], 128;
    {allocate(32, 0)}
    setp.ge.u32 %p1, %t, 128; @%p1 bra.uni reader;
    {st("%r61")}
    {WAIT_ST} // stored
    {BEFORE} // before
    mbarrier.arrive.relaxed.cluster.shared.b64 _, [%s+8];
    bra.uni end;
reader:
    {wait("handed", "%s+8", 0)}
    {AFTER} // after
    {ld("%r61")}
    {WAIT_LD} // loaded
    mad.wide.u32 %d0, %t, 4, %a0; st.global.b32 [%d0+-512], %c0;
end:
    {free(32)}
"""


def hand_over(body):
    out = np.zeros(128, np.int32)
    run(body, out, threads=256, shared=16)
    return out


def test_a_store_is_handed_to_another_warpgroup():
    np.testing.assert_array_equal(hand_over(HANDOVER), np.arange(128))


@pytest.mark.parametrize(
    ("guard", "message", "hint"),
    [
        ("stored", "missing wait: thread 128 reads", "wait::st"),
        ("before", "missing wait: thread 128 reads", "wait::st"),  # a relaxed arrival then passes on nothing
        ("after", "missing fence: thread 128 reads", "after_thread_sync"),
        ("loaded", "missing wait: thread 0 frees", "wait::ld"),
    ],
)
def test_the_handover_needs_each_guard(guard, message, hint):
    with pytest.raises(ExecutionError, match=message) as caught:
        hand_over(without(HANDOVER, guard))
    assert hint in caught.value.hint


def test_a_fence_before_the_wait_hands_nothing_over():
    body = HANDOVER.replace(f"{BEFORE} // before", "").replace(WAIT_ST, BEFORE + WAIT_ST)
    with pytest.raises(ExecutionError, match="missing fence") as caught:
        hand_over(body.replace(".relaxed.cluster", ""))
    assert "before_thread_sync" in caught.value.hint


def test_each_block_of_a_cluster_has_its_own():
    out = np.zeros(2, np.int32)
    body = f"""
        {allocate(512, 0)}
        mov.b32 %r0, %ctaid.x; {ST}.32x32b.x2.b32 [%r61], {{%r0, %r0}}; {WAIT_ST}
        {SYNC} barrier.cluster.arrive; barrier.cluster.wait;
        {LD}.32x32b.x2.b32 {registers("%c", 2)}, [%r61]; {WAIT_LD}
        mad.wide.u32 %d0, %r0, 4, %a0; add.u32 %c1, %c1, 5; st.global.b32 [%d0], %c1;
        {free(512)}
    """
    run(body, out, blocks=2, shared=16, directives=".reqnctapercluster 2")
    assert out.tolist() == [5, 6]
