"""Asynchronous pipelines: each gives the right answer, and fails once any of its guards is taken out."""

import numpy as np
import pytest

from tests.simulator.harness import TensorMap, registers, simulate, without
from tilec.errors import ExecutionError

SEEDS = range(3)
STEPS = 5
LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
MMA = "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16"
ACCUMULATOR = registers("%c", 8)
# Two slots, each of A [64, 16] and B [16, 16] in a 32-byte swizzle; then the result; then the barriers.
SLOT, B_TILE, RESULT, FULL, EMPTY = 3072, 2048, 6144, 10240, 10256

# c[tile] = a[tile] @ b.T for two tiles. Warpgroup 0 produces, warpgroup 1 consumes.
RING = f"""
    setp.eq.u32 %p0, %t, 0;
    @%p0 mbarrier.init.shared.b64 [%s+{FULL}], 1; @%p0 mbarrier.init.shared.b64 [%s+{FULL + 8}], 1;
    @%p0 mbarrier.init.shared.b64 [%s+{EMPTY}], 1; @%p0 mbarrier.init.shared.b64 [%s+{EMPTY + 8}], 1;
    fence.mbarrier_init.release.cluster;
    bar.sync 0; // initialised
    mov.b32 %r0, 0; // counts the steps of both tiles
    setp.ge.u32 %p1, %t, 128; @%p1 bra.uni consumer;

    setmaxnreg.dec.sync.aligned.u32 40; // registers given
    @!%p0 ret;
produce:
    and.b32 %r1, %r0, 1; mad.lo.u32 %r2, %r1, 8, %s; mad.lo.u32 %r3, %r1, {SLOT}, %s;
    bfe.u32 %r4, %r0, 1, 1; xor.b32 %r4, %r4, 1;
until_empty:
    mbarrier.try_wait.parity.shared.b64 %p2, [%r2+{EMPTY}], %r4; @!%p2 bra until_empty; // slot empty
    rem.u32 %r5, %r0, {STEPS}; shl.b32 %r5, %r5, 4; div.u32 %r6, %r0, {STEPS}; shl.b32 %r6, %r6, 6;
    mbarrier.arrive.expect_tx.shared.b64 _, [%r2+{FULL}], 2560;
    {LOAD} [%r3], [%a0, {{%r5, %r6}}], [%r2+{FULL}];
    {LOAD} [%r3+{B_TILE}], [%a1, {{%r5, 0}}], [%r2+{FULL}]; // second load
    add.u32 %r0, %r0, 1; setp.lt.u32 %p2, %r0, {2 * STEPS}; @%p2 bra produce;
    ret;

consumer:
    setmaxnreg.inc.sync.aligned.u32 200;
    setp.eq.u32 %p0, %t, 128; mov.b32 %r10, 0;
tile:
    mov.b32 %r7, 0;
consume:
    and.b32 %r1, %r0, 1; mad.lo.u32 %r2, %r1, 8, %s; mad.lo.u32 %r3, %r1, {SLOT}, %s; bfe.u32 %r4, %r0, 1, 1;
until_full:
    mbarrier.try_wait.parity.shared.b64 %p2, [%r2+{FULL}], %r4; @!%p2 bra until_full; // slot full
    bfe.u32 %r5, %r3, 4, 14; add.u32 %r6, %r5, {B_TILE // 16}; setp.ne.u32 %p3, %r7, 0;
    mov.b64 %d0, {{%r5, 0xC0000010}}; mov.b64 %d1, {{%r6, 0xC0000010}};
    wgmma.fence.sync.aligned; // registers fenced
    {MMA} {ACCUMULATOR}, %d0, %d1, %p3, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned; // committed
    wgmma.wait_group.sync.aligned 1; // previous step done
    and.pred %p4, %p0, %p3;
    @%p4 mbarrier.arrive.shared.b64 _, [%r8+{EMPTY}]; // slot released
    mov.b32 %r8, %r2; add.u32 %r0, %r0, 1; add.u32 %r7, %r7, 1;
    setp.lt.u32 %p2, %r7, {STEPS}; @%p2 bra consume;
    wgmma.wait_group.sync.aligned 0; // last step done

    bfe.u32 %r11, %t, 5, 2; bfe.u32 %r12, %t, 2, 3; and.b32 %r13, %t, 3;
    mad.lo.u32 %r14, %r11, 1024, %s; mad.lo.u32 %r14, %r12, 64, %r14; mad.lo.u32 %r14, %r13, 8, %r14;
    @%p0 cp.async.bulk.wait_group.read 0; // result free
    bar.sync 1, 128; // all know that it is free
    st.shared.v2.b32 [%r14+{RESULT}], {{%c0, %c1}}; st.shared.v2.b32 [%r14+{RESULT + 512}], {{%c2, %c3}};
    st.shared.v2.b32 [%r14+{RESULT + 32}], {{%c4, %c5}}; st.shared.v2.b32 [%r14+{RESULT + 544}], {{%c6, %c7}};
    @%p0 mbarrier.arrive.shared.b64 _, [%r8+{EMPTY}];
    fence.proxy.async.shared::cta; // proxy fenced
    bar.sync 1, 128; // result written
    @%p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%a2, {{0, %r10}}], [%s+{RESULT}];
    @%p0 cp.async.bulk.commit_group; // store committed
    add.u32 %r10, %r10, 64; setp.lt.u32 %p2, %r10, 128; @%p2 bra tile;
    @%p0 cp.async.bulk.wait_group.read 0; // last store done
"""


def multiply(run, body, **options):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (rows, 16 * STEPS)).astype(np.float16) for rows in (128, 16))
    c = np.zeros((128, 16), np.float32)
    maps = TensorMap(a, (64, 16), 32), TensorMap(b, (16, 16), 32), TensorMap(c, (64, 16))
    run(body, *maps, threads=256, shared=EMPTY + 16, directives=".maxntid 256 .minnctapersm 2", **options)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32).T)


def test_a_ring_of_tma_loads_feeds_wgmma(run):
    multiply(run, RING)


def test_the_ring_is_right_in_any_order():
    for seed in range(12):
        multiply(simulate, RING, seed=seed)


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        ("initialised", "may not be initialised"),
        ("registers given", r"(?s)deadlock.*more registers, where the block can spare 0"),
        ("slot empty", "missing wait: thread 0 writes"),
        ("second load", r"(?s)deadlock.*lacks 0 of 1 arrivals and 512 bytes"),
        # A consumer that runs first releases slots that were never filled, and the producer loses count.
        ("slot full", "missing wait|deadlock"),
        ("registers fenced", "missing fence: no `wgmma.fence`"),
        ("committed", "missing wait: .* which a `wgmma` may still read"),
        ("previous step done", "missing wait: .* which a `wgmma` may still read"),
        ("slot released", r"(?s)deadlock.*thread 0 waits on parity 0 .*threads 128-255 wait on parity 1"),
        ("last step done", "pending accumulator: `%c0` is read"),
        ("result free", "missing wait: .* which a bulk store may still read"),
        ("all know that it is free", "missing wait: thread 160 writes .* which a bulk store may still read"),
        ("proxy fenced", "missing proxy fence"),
        ("result written", "shared-memory race"),
        ("store committed", "missing wait: .* which a bulk store may still read"),
        ("last store done", "the block exits while a bulk copy may still use its shared memory"),
    ],
)
def test_each_guard_of_the_ring_is_needed(guard, message):
    for seed in SEEDS:
        with pytest.raises(ExecutionError, match=message):
            multiply(simulate, without(RING, guard), seed=seed)


def test_a_byte_count_that_is_too_small_ends_the_wait_too_soon():
    with pytest.raises(ExecutionError, match="which a bulk load may still write"):
        multiply(simulate, RING.replace("2560", "2048"))


def test_the_proxy_fence_may_come_after_the_barrier():
    fence, barrier = "fence.proxy.async.shared::cta;", "bar.sync 1, 128; // result written"
    multiply(simulate, without(RING, "proxy fenced").replace(barrier, f"{barrier}\n@%p0 {fence}"))


REGISTER_OPERAND = f"""
    mad.lo.u32 %r0, %t, 4, %s; st.shared.b32 [%r0], 0x3C003C00;
    fence.proxy.async; // proxy fenced
    bar.sync 0;
    bfe.u32 %r1, %s, 4, 14; mov.b64 %d0, {{%r1, 0xC0000010}}; mov.b32 %r2, 0x3C003C00;
    wgmma.fence.sync.aligned;
    {MMA} {ACCUMULATOR}, {{%r2, %r2, %r2, %r2}}, %d0, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0; // first done
    mov.b32 %r2, 0x40004000;
    wgmma.fence.sync.aligned; // operand fenced
    {MMA} {ACCUMULATOR}, {{%r2, %r2, %r2, %r2}}, %d0, 1, 1, 1, 0;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0; // second done
    mov.b32 %c1, 0;
    st.global.b32 [%a0], %c0;
"""


def test_wgmma_reads_what_threads_have_stored_and_fenced(run):
    out = np.zeros(1, np.float32)
    run(REGISTER_OPERAND, out, shared=512)
    assert out[0] == 16 + 32


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        ("proxy fenced", "missing proxy fence"),
        ("first done", "pending operand: `%r2` is written"),
        ("operand fenced", "missing fence: `%r2` has been written"),
        ("second done", "pending accumulator: `%c1` is written"),
    ],
)
def test_each_guard_of_a_register_operand_is_needed(guard, message):
    with pytest.raises(ExecutionError, match=message):
        simulate(without(REGISTER_OPERAND, guard), np.zeros(1, np.float32), shared=512)


# Each thread sums the mirrored column of a matrix [STEPS, 128], fetched one row ahead.
DOUBLE_BUFFER = f"""
    mad.wide.u32 %d0, %t, 4, %a0; mad.lo.u32 %r1, %t, 4, %s; xor.b32 %r2, %t, 127; mad.lo.u32 %r2, %r2, 4, %s;
    cp.async.ca.shared.global [%r1], [%d0], 4; cp.async.commit_group;
    mov.b32 %r0, 0; mov.b32 %r3, 0; mov.b32 %r4, 1;
again:
    add.u32 %r6, %r2, %r3; xor.b32 %r3, %r3, 512; add.u32 %r5, %r1, %r3; add.u64 %d0, %d0, 512;
    setp.lt.u32 %p0, %r4, {STEPS}; add.u32 %r4, %r4, 1;
    @%p0 cp.async.ca.shared.global [%r5], [%d0], 4;
    cp.async.commit_group; // committed
    cp.async.wait_group 1; // copied
    bar.sync 0; // all copied
    ld.shared.b32 %r7, [%r6]; add.u32 %r0, %r0, %r7;
    bar.sync 0; // all read
    @%p0 bra.uni again;
    mad.wide.u32 %d1, %t, 4, %a1; st.global.b32 [%d1], %r0;
"""

# The same for one row, with an mbarrier in place of the groups.
SIGNALLED_COPY = """
    mad.wide.u32 %d0, %t, 4, %a0; mad.lo.u32 %r1, %t, 4, %s; xor.b32 %r2, %t, 127; mad.lo.u32 %r2, %r2, 4, %s;
    setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s+512], 128; bar.sync 0;
    cp.async.ca.shared.global [%r1], [%d0], 4;
    cp.async.mbarrier.arrive.shared.b64 [%s+512]; // copies tracked
    mbarrier.arrive.shared.b64 %d2, [%s+512];
wait:
    mbarrier.test_wait.shared.b64 %p1, [%s+512], %d2; @!%p1 bra wait;
    ld.shared.b32 %r0, [%r2]; mad.wide.u32 %d1, %t, 4, %a1; st.global.b32 [%d1], %r0;
"""
COUNTED_COPY = (
    SIGNALLED_COPY.replace("mbarrier.arrive.shared.b64 %d2, [%s+512];", "")
    .replace("cp.async.mbarrier.arrive", "cp.async.mbarrier.arrive.noinc")
    .replace("test_wait.shared.b64 %p1, [%s+512], %d2", "test_wait.parity.shared.b64 %p1, [%s+512], 0")
)


def sum_columns(run, body, rows):
    matrix, out = np.arange(rows * 128, dtype=np.int32).reshape(rows, 128), np.zeros(128, np.int32)
    run(body, matrix, out, shared=1024, target="sm_80")
    np.testing.assert_array_equal(out, matrix.sum(axis=0)[::-1])


@pytest.mark.parametrize(
    ("body", "rows"),
    [(DOUBLE_BUFFER, STEPS), (SIGNALLED_COPY, 1), (COUNTED_COPY, 1)],
    ids=["groups", "mbarrier", "noinc"],
)
def test_cp_async_fills_a_buffer(run, body, rows):
    sum_columns(run, body, rows)


@pytest.mark.parametrize(
    ("body", "guard", "message"),
    [
        (DOUBLE_BUFFER, "committed", "which a `cp.async` may still write"),
        (DOUBLE_BUFFER, "copied", "which a `cp.async` may still write"),
        (DOUBLE_BUFFER, "all copied", "which a `cp.async` may still write"),
        (DOUBLE_BUFFER, "all read", "shared-memory race"),
        (SIGNALLED_COPY, "copies tracked", "which a `cp.async` may still write"),
    ],
    ids=["committed", "copied", "all copied", "all read", "copies tracked"],
)
def test_each_guard_of_cp_async_is_needed(body, guard, message):
    with pytest.raises(ExecutionError, match=message):
        sum_columns(simulate, without(body, guard), STEPS)


def test_a_wait_that_leaves_too_many_groups_pending_is_too_weak():
    with pytest.raises(ExecutionError, match="missing wait"):
        sum_columns(simulate, DOUBLE_BUFFER.replace("wait_group 1", "wait_group 2"), STEPS)
