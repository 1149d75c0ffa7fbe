"""Whole sm_100a kernels: each gives the right answer, and fails once any of its guards is taken out."""

from dataclasses import dataclass

import numpy as np
import pytest

from tests.simulator.blackwell.pieces import (
    AFTER,
    BEFORE,
    COMMIT,
    COPY_SCALES,
    LD,
    MMA,
    ST,
    WAIT_LD,
    WAIT_ST,
    allocate,
    describe,
    free,
    matrix_descriptor,
    move_rows,
    plain_descriptor,
    random_factor,
    random_scales,
    run,
    scale_tiles,
    scaled,
    scaled_descriptor,
    stored,
    wait,
)
from tests.simulator.harness import TensorMap, registers, without
from tilec.errors import ExecutionError

LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
LOAD_BYTES = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
N, STEPS, TILES = 32, 3, 2
# Two slots, each of A [128, 128 bytes], B [N, 128 bytes] and their scales; then the barriers.
B_TILE, A_SCALES, B_SCALES, SLOT = 16384, 20480, 22528, 24576
FULL, EMPTY, READY, DRAINED, ADDRESS = (2 * SLOT + offset for offset in (0, 16, 32, 40, 48))
SWIZZLED = matrix_descriptor(stride=1024, mode=2)


@dataclass(frozen=True)
class Format:
    kind: str
    element: str
    depth: int  # of a slot, which holds four products
    scale_type: str | None = None
    scales: int = 0  # of a row in one product

    def products(self):
        """`%r3` is the slot, `%r9` its columns for scales, and `%p3` false in a tile's first step."""
        lines = []
        for tile in range(self.scales):
            for start, column in ((A_SCALES, 0), (B_SCALES, 16)):
                lines.append(describe("%d6", matrix_descriptor(start + 512 * tile, stride=128), "%r3"))
                lines.append(f"{COPY_SCALES} [%r9+{column + 4 * tile}], %d6;")
        for step in range(4):
            lines += [
                describe(f"%d{4 + b}", SWIZZLED + (b * B_TILE + 32 * step) // 16, "%r3") for b in (0, 1)
            ]
            if self.scales:
                tile, byte = divmod(step * self.scales, 4)
                descriptor = scaled_descriptor(self.element, self.element, self.scale_type, N, byte, byte)
                rest = f"{descriptor:#x}, [%r9+{4 * tile}], [%r9+{16 + 4 * tile}]"
            else:
                rest = hex(plain_descriptor("f32", self.element, self.element, 128, N))
            lines.append(f"{MMA}::{self.kind} [%r60], %d4, %d5, {rest}, {1 if step else '%p3'};")
        return "\n".join(lines)

    def scale_loads(self):
        size = 512 * self.scales
        return f"""
            mad.wide.u32 %d0, %r0, {size}, %a3; {LOAD_BYTES} [%r3+{A_SCALES}], [%d0], {size}, [%r2+{FULL}];
            mad.wide.u32 %d0, %r7, {size}, %a4; {LOAD_BYTES} [%r3+{B_SCALES}], [%d0], {size}, [%r2+{FULL}];
        """


FORMATS = {
    "bf16": Format("f16", "bf16", 64),
    "mxfp8": Format("mxf8f6f4.block_scale.scale_vec::1X", "e4m3", 128, "ue8m0", 1),
    "mxfp4": Format("mxf4.block_scale.scale_vec::2X", "e2m1", 256, "ue8m0", 2),
    "nvfp4": Format("mxf4nvf4.block_scale.scale_vec::4X", "e2m1", 256, "ue4m3", 4),
}
# From the count of steps in `%r0`: the slot's barriers, the slot, its parity, the tile, and the step in it.
STEP = f"""
    and.b32 %r1, %r0, 1; mad.lo.u32 %r2, %r1, 8, %s; mad.lo.u32 %r3, %r1, {SLOT}, %s; bfe.u32 %r4, %r0, 1, 1;
    div.u32 %r6, %r0, {STEPS}; rem.u32 %r7, %r0, {STEPS};
"""


def ring(form):
    """c[tile] = a[tile] @ b.T. Thread 128 loads, thread 160 multiplies, and warpgroup 0 stores."""
    counts = {FULL: 1, FULL + 8: 1, EMPTY: 1, EMPTY + 8: 1, READY: 1, DRAINED: 128}
    return f"""
        setp.eq.u32 %p0, %t, 0;
        {" ".join(f"@%p0 mbarrier.init.shared.b64 [%s+{at}], {count};" for at, count in counts.items())}
        {allocate(128, ADDRESS)}
        mov.b32 %r0, 0; mov.b32 %r10, 0;
        setp.lt.u32 %p1, %t, 128; @%p1 bra.uni store;
        setp.eq.u32 %p1, %t, 160; @%p1 bra multiply;
        setp.ne.u32 %p1, %t, 128; @%p1 bra end;
    load:
        {STEP} xor.b32 %r4, %r4, 1;
        {wait("empty", f"%r2+{EMPTY}", "%r4")} // slot empty
        shl.b32 %r5, %r7, 7; shl.b32 %r6, %r6, 7;
        mbarrier.arrive.expect_tx.shared.b64 _, [%r2+{FULL}], {128 * (128 + N) + 1024 * form.scales};
        {LOAD} [%r3], [%a0, {{%r5, %r6}}], [%r2+{FULL}];
        {LOAD} [%r3+{B_TILE}], [%a1, {{%r5, 0}}], [%r2+{FULL}];
        {form.scale_loads() if form.scales else ""}
        add.u32 %r0, %r0, 1; setp.lt.u32 %p2, %r0, {TILES * STEPS}; @%p2 bra load;
        bra end;

    multiply:
        {STEP} setp.ne.u32 %p3, %r7, 0; @%p3 bra begun;
        xor.b32 %r5, %r6, 1; and.b32 %r5, %r5, 1;
        {wait("drained", f"%s+{DRAINED}", "%r5")} // accumulator free
    begun:
        {wait("full", f"%r2+{FULL}", "%r4")} // slot full
        {AFTER} // issuer fenced
        mad.lo.u32 %r9, %r1, 32, %r60; add.u32 %r9, %r9, {N};
        {form.products()}
        {COMMIT} [%r2+{EMPTY}]; // slot released
        setp.eq.u32 %p2, %r7, {STEPS - 1}; @%p2 {COMMIT} [%s+{READY}];
        add.u32 %r0, %r0, 1; setp.lt.u32 %p2, %r0, {TILES * STEPS}; @%p2 bra multiply;
        bra end;

    store:
        and.b32 %r4, %r10, 1;
        {wait("ready", f"%s+{READY}", "%r4")} // accumulator ready
        {AFTER} // reader fenced
        {LD}.32x32b.x{N}.b32 {registers("%c", N)}, [%r61];
        {WAIT_LD} // loaded
        {BEFORE} // handed back
        mbarrier.arrive.shared.b64 _, [%s+{DRAINED}];
        mad.lo.u32 %r5, %r10, 128, %t; mad.wide.u32 %d0, %r5, {4 * N}, %a2;
        {" ".join(f"st.global.v4.b32 [%d0+{4 * at}], {registers('%c', 4, at)};" for at in range(0, N, 4))}
        add.u32 %r10, %r10, 1; setp.lt.u32 %p2, %r10, {TILES}; @%p2 bra.uni store;
    end:
        {free(128)}
    """


def multiply(form, body, seed=0):
    rng = np.random.default_rng(0)
    a, b = (random_factor(rng, form.element, (rows, form.depth * STEPS)) for rows in (128 * TILES, N))
    c = np.zeros((128 * TILES, N), np.float32)
    maps = [TensorMap(stored(x).view(np.uint8), (rows, 128), 128) for x, rows in ((a, 128), (b, N))]
    tiles = []
    if form.scales:
        scales = [
            random_scales(rng, form.scale_type, (128, 4 * form.scales * STEPS)) for _ in range(TILES + 1)
        ]
        tiles = [np.stack([scale_tiles(x) for x in scales[:-1]]), scale_tiles(scales[-1])]
        a, b = scaled(a, np.vstack(scales[:-1])), scaled(b, scales[-1][:N])
    run(body, *maps, c, *tiles, threads=192, shared=ADDRESS + 16, seed=seed)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float).T)


@pytest.mark.parametrize("name", FORMATS)
def test_a_ring_of_tma_loads_feeds_the_products_in_any_order(name):
    for seed in range(3):
        multiply(FORMATS[name], ring(FORMATS[name]), seed)


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        ("address stored", "shared-memory race|may not be initialised"),
        ("slot empty", "missing wait: thread 128 writes|too many arrivals"),
        ("slot full", "missing wait|deadlock"),
        ("slot released", r"(?s)deadlock.*thread 128 waits on parity 0"),
        ("accumulator free", "missing wait|deadlock"),
        ("issuer fenced", r"missing fence: thread 160 writes .* `tcgen05.ld` may still read"),
        ("accumulator ready", "missing wait|uninitialised read"),
        ("reader fenced", r"missing fence: thread 0 reads .* `tcgen05.mma` may still write"),
        ("loaded", r"missing wait: thread 160 writes .* `tcgen05.ld` may still read"),
        ("handed back", r"missing fence: thread 160 writes .* `tcgen05.ld` may still read"),
        ("all done", "thread 0 frees"),
        ("freed", "exits with 128 columns of tensor memory still allocated"),
    ],
)
def test_the_ring_needs_each_guard(guard, message):
    for seed in range(3):
        with pytest.raises(ExecutionError, match=message):
            multiply(FORMATS["bf16"], without(ring(FORMATS["bf16"]), guard), seed)


def test_an_ordinary_arrival_does_not_release_a_slot():
    body = ring(FORMATS["bf16"]).replace(f"{COMMIT} [%r2", "mbarrier.arrive.shared.b64 _, [%r2")
    with pytest.raises(ExecutionError, match=r"thread 128 writes .* which a `tcgen05.mma` may still read"):
        multiply(FORMATS["bf16"], body)


def test_each_slot_needs_its_own_columns_for_scales():
    body = ring(FORMATS["nvfp4"]).replace("%r9, %r1, 32,", "%r9, %r1, 0,")
    with pytest.raises(ExecutionError, match=r"missing wait: thread 160 writes column .* of tensor memory"):
        multiply(FORMATS["nvfp4"], body)


# relu(q @ k.T) @ v, as in attention: the second A overwrites the first accumulator, and V is n-major.
K_TILE, V_TILE, LOADED, DONE, OUT_COLUMN = 16384, 20480, 24576, 24584, 64
CHAINED = f"""
    setp.eq.u32 %p0, %t, 0;
    @%p0 mbarrier.init.shared.b64 [%s+{LOADED}], 1; @%p0 mbarrier.init.shared.b64 [%s+{DONE}], 1;
    {allocate(128, DONE + 8)}
    @!%p15 bra scored;
    mbarrier.arrive.expect_tx.shared.b64 _, [%s+{LOADED}], {LOADED};
    {LOAD} [%s], [%a0, {{0, 0}}], [%s+{LOADED}];
    {LOAD} [%s+{K_TILE}], [%a1, {{0, 0}}], [%s+{LOADED}];
    {LOAD} [%s+{V_TILE}], [%a2, {{0, 0}}], [%s+{LOADED}];
    {wait("loaded", f"%s+{LOADED}", 0)}
    {describe("%d4", SWIZZLED)} {describe("%d5", SWIZZLED + K_TILE // 16)} mov.b32 %r0, 0;
score:
    setp.ne.u32 %p1, %r0, 0;
    {MMA}::f16 [%r60], %d4, %d5, {plain_descriptor("f32", "f16", "f16", 128, 32):#x}, %p1;
    add.u64 %d4, %d4, 2; add.u64 %d5, %d5, 2; add.u32 %r0, %r0, 1; setp.lt.u32 %p1, %r0, 4; @%p1 bra score;
    {COMMIT} [%s+{DONE}];
scored:
    {wait("first", f"%s+{DONE}", 0)} {AFTER}
    {LD}.16x256b.x4.b32 {registers("%c", 16)}, [%r61];
    {LD}.16x256b.x4.b32 {registers("%c", 16, 16)}, [%r61+0x100000];
    {" ".join(f"cvt.rn.relu.f16x2.f32 %c{32 + i}, %c{2 * i + 1}, %c{2 * i};" for i in range(16))}
    {WAIT_LD} // loaded
    {ST}.16x128b.x4.b32 [%r61], {registers("%c", 8, 32)};
    {ST}.16x128b.x4.b32 [%r61+0x100000], {registers("%c", 8, 40)};
    {WAIT_ST} // stored
    {BEFORE} // before
    bar.sync 0;
    {AFTER} // after
    {describe("%d5", SWIZZLED + V_TILE // 16)} add.u64 %d6, %d5, {2048 // 16};
    mov.b32 %r0, {plain_descriptor("f32", "f16", "f16", 128, 64, "b"):#x};
    @%p15 {MMA}::f16 [%r60+{OUT_COLUMN}], [%r60], %d5, %r0, 0;
    @%p15 {MMA}::f16 [%r60+{OUT_COLUMN}], [%r60+8], %d6, %r0, 1;
    @%p15 {COMMIT} [%s+{DONE}];
    {wait("second", f"%s+{DONE}", 1)} {AFTER}
    {move_rows("ld", "%a3", OUT_COLUMN, 64)}
    {free(128)}
"""


def chain(body):
    rng, out = np.random.default_rng(0), np.zeros((128, 64), np.float32)
    q, k, v = (random_factor(rng, "f16", (rows, 64)) for rows in (128, 32, 32))
    run(body, *(TensorMap(x, x.shape, 128) for x in (q, k, v)), out, shared=DONE + 24)
    np.testing.assert_array_equal(out, np.maximum(q.astype(float) @ k.T, 0) @ v)


def test_one_product_feeds_the_next_through_tensor_memory():
    chain(CHAINED)


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        ("loaded", r"missing wait: thread 0 writes .* `tcgen05.ld` may still read"),
        ("stored", r"missing wait: thread 0 reads .* `tcgen05.st` may still write"),
        ("before", r"(?s)missing fence: thread 0 reads .*before_thread_sync"),
        ("after", r"(?s)missing fence: thread 0 reads .*after_thread_sync"),
    ],
)
def test_the_chain_needs_each_guard(guard, message):
    with pytest.raises(ExecutionError, match=message):
        chain(without(CHAINED, guard))
