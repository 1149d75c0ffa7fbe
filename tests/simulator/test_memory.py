"""Loads, stores and atomics, and the accesses that are refused."""

import struct

import ml_dtypes
import numpy as np
import pytest

from tests.simulator.harness import aligned, kernel, registers, simulate
from tilec.errors import ExecutionError
from tilec.simulator import Memory, Module


def test_narrow_loads_extend_and_narrow_stores_truncate(run):
    source, out = np.arange(-64, 64, dtype=np.int8), np.zeros((128, 4), np.int32)
    body = """
        mad.wide.u32 %d0, %t, 1, %a0; add.u64 %d0, %d0, 8; mad.wide.u32 %d1, %t, 16, %a1;
        ld.global.nc.s8 %r0, [%d0+-8]; ld.global.L1::no_allocate.u8 %r1, [%d0+-8];
        st.global.v4.b32 [%d1], {%r0, %r1, 0x3F800000, 0};
        st.global.b16 [%d1+14], %r0;
    """
    run(body, source, out)
    assert out.tolist() == [[value, value & 255, 0x3F800000, value << 16] for value in source.tolist()]


def test_a_generic_address_reaches_shared_memory(run):
    out = np.zeros(128, np.int32)
    body = """
        mad.lo.u32 %r0, %t, 4, %s; cvt.u64.u32 %d0, %r0; cvta.shared.u64 %d0, %d0; st.b32 [%d0], %t;
        bar.sync 0;
        xor.b32 %r1, %t, 127; mad.lo.u32 %r1, %r1, 4, %s; ld.shared.b32 %r2, [%r1];
        mad.wide.u32 %d1, %t, 4, %a0; st.b32 [%d1], %r2;
    """
    run(body, out, shared=512)
    assert out.tolist() == list(range(127, -1, -1))


def test_what_was_never_written_is_not_a_number():
    out = np.zeros(4, np.float32)
    simulate(
        "ld.shared.v2.b32 {%r0, %r1}, [%s]; st.global.v4.b32 [%a0], {%r0, %r1, %r2, %r3};", out, shared=8
    )
    for dtype in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn):
        assert np.isnan(out.view(dtype)).all()


def test_atomics_take_turns(run):
    counters, sums, tickets = np.zeros(8, np.int32), np.zeros(2, np.float32), np.zeros(256, np.int32)
    halves = np.zeros(2, ml_dtypes.bfloat16)
    body = """
        atom.global.add.u32 %r0, [%a0], 1; mad.wide.u32 %d0, %t, 4, %a2; st.global.b32 [%d0], %r0;
        red.relaxed.gpu.global.max.s32 [%a0+4], %t;
        atom.global.inc.u32 %r1, [%a0+8], 9;
        atom.global.cas.b32 %r1, [%a0+12], 0, 5;
        red.global.add.v2.f32 [%a1], {0f3F000000, 0f40000000};
        mov.b32 %r3, 0x3F804000; red.global.add.noftz.bf16x2 [%a3], %r3;
        st.shared.b32 [%s], 0; bar.sync 0; red.shared.add.u32 [%s], %t; bar.sync 0;
        ld.shared.b32 %r2, [%s]; st.global.b32 [%a0+16], %r2;
    """
    run(body, counters, sums, tickets, halves, threads=256, shared=4)
    assert counters[:5].tolist() == [256, 255, 256 % 10, 5, 255 * 128]
    assert sorted(tickets) == list(range(256))
    assert sums.tolist() == [128, 512]
    assert halves.tolist() == [512, 256]


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transpose", ["", ".trans"])
def test_ldmatrix_and_stmatrix_move_fragments(run, count, transpose):
    rows = np.arange(64 * 8, dtype=np.uint16).reshape(2, 4, 8, 8)  # warp, matrix, row, column
    fragments, stored = np.zeros((2, 32, 4, 2), np.uint16), np.zeros_like(rows)
    form, held = f"sync.aligned.m8n8.x{count}{transpose}.shared.b16", registers("%c", count)
    body = f"""
        mad.wide.u32 %d0, %t, 16, %a0; mad.wide.u32 %d1, %t, 16, %a1; mad.wide.u32 %d2, %t, 16, %a2;
        mad.lo.u32 %r0, %t, 16, %s;
        ld.global.v4.b32 {registers("%c", 4)}, [%d0]; st.shared.v4.b32 [%r0], {registers("%c", 4)};
        bar.warp.sync -1;
        ldmatrix.{form} {held}, [%r0];
        st.global.v4.b32 [%d1], {registers("%c", 4)};
        stmatrix.{form} [%r0+1024], {held};
        bar.warp.sync -1;
        ld.shared.v4.b32 {registers("%c", 4)}, [%r0+1024]; st.global.v4.b32 [%d2], {registers("%c", 4)};
    """
    run(body, rows, fragments, stored, threads=64, shared=2048)
    matrices = rows.swapaxes(2, 3) if transpose else rows
    expected = matrices.reshape(2, 4, 32, 2).swapaxes(1, 2)
    np.testing.assert_array_equal(fragments[:, :, :count], expected[:, :, :count])
    np.testing.assert_array_equal(stored[:, :count], rows[:, :count])


def test_movmatrix_transposes_each_warps_fragment(run):
    matrices = np.arange(128, dtype=np.uint16).reshape(2, 8, 8)
    turned = np.zeros_like(matrices)
    body = """
        mad.wide.u32 %d0, %t, 4, %a0; mad.wide.u32 %d1, %t, 4, %a1; ld.global.b32 %r0, [%d0];
        movmatrix.sync.aligned.m8n8.trans.b16 %r1, %r0; st.global.b32 [%d1], %r1;
    """
    run(body, matrices, turned, threads=64)
    np.testing.assert_array_equal(turned, matrices.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("ld.global.b32 %r0, [%a1+64];", "out of bounds: a read of byte 67 of `argument1`, which has 64"),
        ("st.global.b32 [%a0+-4], 0;", "out of bounds: a write of byte -4 of `argument0`"),
        ("mov.b64 %d0, 0; ld.global.b32 %r0, [%d0];", "out of bounds: a read .* of `argument0`"),
        ("ld.global.b32 %r0, [%d0];", "out of bounds: a read .* of `argument1`"),
        ("red.global.add.u32 [%a0+64], 1;", "out of bounds"),
        ("ld.global.v2.b32 {%r0, %r1}, [%a0+4];", "misaligned .* not a multiple of 8"),
        ("ld.shared.b32 %r0, [%s+40];", "out of bounds: byte 43 of shared memory, of which the block has 40"),
        ("ld.shared.b32 %r0, [%s+-4];", "out of bounds: byte -4 of shared memory"),
        ("ld.shared.b32 %r0, [%r1];", "not in this block's shared memory"),
        ("st.shared.b32 [%s+2], 0;", "misaligned"),
        ("ld.param.u64 %d0, [argument1+8];", "out of bounds: .* `the parameters`"),
    ],
)
def test_a_bad_access_is_reported(lines, message):
    with pytest.raises(ExecutionError, match=message):
        simulate(lines, np.zeros(16, np.int32), np.zeros(16, np.int32), shared=40)


def test_a_masked_lane_accesses_nothing():
    data = np.arange(40, dtype=np.int32)
    body = """
        setp.lt.u32 %p0, %t, 40; mad.wide.u32 %d0, %t, 4, %a0;
        @%p0 ld.global.b32 %r0, [%d0]; add.u32 %r0, %r0, 1; @%p0 st.global.b32 [%d0], %r0;
    """
    simulate(body, data)
    assert data.tolist() == list(range(1, 41))


def store_one(memory, address):
    module = Module(kernel("st.global.b32 [%a0], 1;", [None]))
    module.launch("test", (1, 1, 1), 32, 0, [struct.pack("Q", address)], memory)


def test_a_read_only_buffer_refuses_a_write():
    memory = Memory()
    address = memory.map(aligned(np.zeros(4, np.uint8)), "x", writable=False)
    with pytest.raises(ExecutionError, match="`x`, which is read-only"):
        store_one(memory, address)


def test_a_buffer_keeps_its_alignment_and_is_used_in_place():
    memory, buffer = Memory(), aligned(np.zeros(16, np.uint8))[3:]
    address = memory.map(buffer, "x")
    assert address % 1024 == buffer.ctypes.data % 1024
    store_one(memory, address + 5)
    assert np.flatnonzero(buffer).tolist() == [5]
