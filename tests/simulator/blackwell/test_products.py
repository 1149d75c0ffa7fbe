"""`tcgen05.mma` and `.cp`, on operands that are laid out element by element as the manual describes."""

import numpy as np
import pytest

from tests.simulator.blackwell.pieces import (
    AFTER,
    BEFORE,
    COMMIT,
    COPY_SCALES,
    DTYPES,
    MMA,
    SYNC,
    allocate,
    describe,
    fill_shared,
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
from tests.simulator.harness import without
from tilec.errors import ExecutionError

MODES = {0: 0, 32: 6, 64: 4, 128: 2, "128 in 32s": 1}
B_START, SCALES_START, IMAGE_BYTES = 16384, 49152, 51200
# Columns of tensor memory, after the accumulator's.
A_COLUMN, A_SCALES, B_SCALES = 256, 264, 268


def lay_out(image, start, matrix, swizzle, transposed=False):
    """Puts a matrix [m or n, k] into an image by the manual's "Canonical Layouts"; returns its descriptor."""
    row, k = np.indices(matrix.shape)
    size = matrix.itemsize
    span, unit = (128, 32) if swizzle == "128 in 32s" else (swizzle or 16, 16)
    if not transposed:
        leading, stride = (16, 8 * span) if swizzle else (128, 256)
        offsets = row // 8 * stride + row % 8 * span + k * size // 16 * leading + k * size % 16
    else:
        depth = 128 // unit
        k_step, row_step = depth * span, matrix.shape[1] * span
        leading, stride = (row_step, k_step) if swizzle else (k_step, row_step)
        offsets = row * size // span * row_step + row * size % span + k % depth * span + k // depth * k_step
    offsets = start + offsets
    offsets ^= offsets // 128 % (span // unit) * unit
    image.view(matrix.dtype)[offsets // size] = matrix
    return matrix_descriptor(start, leading, stride, MODES[swizzle])


def issue(lines, image, a_descriptor, b_descriptor, d, cells=None, guard=None):
    """Thread 0 runs `lines`, with the descriptors in `%d4` and `%d5`, and `cells` from `A_COLUMN` on."""
    cells = np.zeros((128, 1), np.uint32) if cells is None else cells
    body = f"""
        {fill_shared("%a0", IMAGE_BYTES)}
        setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s+{IMAGE_BYTES}], 1;
        {allocate(512, IMAGE_BYTES + 8)}
        {move_rows("st", "%a1", 0, d.shape[1])} {move_rows("st", "%a2", A_COLUMN, cells.shape[1])}
        {SYNC} // stored
        {describe("%d4", a_descriptor)} {describe("%d5", b_descriptor)}
        @!%p15 bra issued;
        {lines}
        {COMMIT} [%s+{IMAGE_BYTES}];
    issued:
        {wait("done", f"%s+{IMAGE_BYTES}", 0)} {AFTER}
        {move_rows("ld", "%a1", 0, d.shape[1])}
        {free(512)}
    """
    run(without(body, guard) if guard else body, image, d, cells, shared=IMAGE_BYTES + 16)


def to_cells(matrix):
    return matrix.view(np.uint16).astype(np.uint32) if matrix.itemsize == 2 else matrix.view(np.uint32).copy()


# The kind, the types, n, the swizzle, where A is, and which operands are transposed.
FORMS = [
    *[("f16", "f32.bf16.bf16", 24, swizzle, "shared", "") for swizzle in (0, 32, 64, 128)],
    *[("f16", "f32.f16.f16", 80, swizzle, "shared", "ab") for swizzle in (0, 32, 64, 128)],
    *[("f8f6f4", "f32.e4m3.e5m2", 48, swizzle, "shared", "ab") for swizzle in (0, 32, 64, 128)],
    ("f16", "f32.bf16.bf16", 256, 128, "tensor", "b"),
    ("f16", "f16.f16.f16", 8, 128, "shared", "a"),
    ("tf32", "f32.tf32.tf32", 8, 128, "tensor", ""),
    ("tf32", "f32.tf32.tf32", 40, "128 in 32s", "shared", "ab"),
    ("f8f6f4", "f16.e5m2.e4m3", 16, 64, "tensor", ""),
    ("i8", "s32.s8.u8", 48, 128, "tensor", "b"),
    ("i8", "s32.u8.s8", 24, 32, "shared", ""),
    ("f16", "f32.f16.f16", 16, 64, "copied", ""),
    ("f16", "f32.f16.f16", 16, 0, "copied by halves", ""),
]


@pytest.mark.parametrize(("kind", "types", "n", "swizzle", "a_home", "transposed"), FORMS)
def test_a_product_follows_its_descriptors(kind, types, n, swizzle, a_home, transposed):
    d_type, a_type, b_type = types.split(".")
    depth, rng = 32 // np.dtype(DTYPES[a_type]).itemsize, np.random.default_rng(0)
    a, b = random_factor(rng, a_type, (128, depth)), random_factor(rng, b_type, (n, depth))
    c, image = random_factor(rng, d_type, (128, n)), np.zeros(IMAGE_BYTES, np.uint8)
    # A later step along k starts inside the swizzle's span.
    b_start = B_START + (32 if swizzle in (64, 128) and "b" not in transposed else 0)
    a_descriptor = lay_out(image, 0, a, swizzle, "a" in transposed)
    b_descriptor = lay_out(image, b_start, b, swizzle, "b" in transposed)
    negates = kind != "i8"
    descriptor = plain_descriptor(d_type, a_type, b_type, 128, n, transposed) | negates << 14
    copies = {
        "copied": f"tcgen05.cp.cta_group::1.128x256b [%r60+{A_COLUMN}], %d4;",
        "copied by halves": f"""
            tcgen05.cp.cta_group::1.128x128b [%r60+{A_COLUMN}], %d4; add.u64 %d4, %d4, 8;
            tcgen05.cp.cta_group::1.128x128b [%r60+{A_COLUMN + 4}], %d4;""",
    }.get(a_home, "")
    a_operand = "%d4" if a_home == "shared" else f"[%r60+{A_COLUMN}]"
    d, cells = to_cells(c), a.view(np.uint32) if a_home == "tensor" else None
    lines = f"{copies} {MMA}::{kind} [%r60], {a_operand}, %d5, {descriptor:#x}, 1;"
    issue(lines, image, a_descriptor, b_descriptor, d, cells)
    expected = (-1 if negates else 1) * a.astype(float) @ b.astype(float).T + c
    result = d.astype(np.uint16).view(c.dtype) if d_type == "f16" else d.view(c.dtype)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("lane", [0, 16])
def test_64_rows_take_half_of_each_warps_lanes(lane):
    rng, image = np.random.default_rng(0), np.zeros(IMAGE_BYTES, np.uint8)
    a, b = random_factor(rng, "f16", (64, 16)), random_factor(rng, "f16", (8, 16))
    d, descriptor = np.full((128, 8), 0.5, np.float32), plain_descriptor("f32", "f16", "f16", 64, 8)
    lines = f"{MMA}::f16 [%r60+{lane << 16}], %d4, %d5, {descriptor:#x}, 0;"
    issue(lines, image, lay_out(image, 0, a, 32), lay_out(image, B_START, b, 32), d)
    is_written = np.arange(128) & 16 == lane
    np.testing.assert_array_equal(d[is_written], a.astype(float) @ b.astype(float).T)
    np.testing.assert_array_equal(d[~is_written], 0.5)


@pytest.mark.parametrize(("saturates", "expected"), [(0, -(2**31) + 30), (1, 2**31 - 1)])
def test_integer_sums_wrap_or_saturate(saturates, expected):
    d, descriptor = np.full((128, 8), 2**31 - 2, np.int32), plain_descriptor("s32", "s8", "s8", 128, 8)
    ones = matrix_descriptor(0, 128, 256)
    lines = f"{MMA}::i8 [%r60], %d4, %d5, {descriptor | saturates << 3:#x}, 1;"
    issue(lines, np.ones(IMAGE_BYTES, np.uint8), ones, ones, d)
    np.testing.assert_array_equal(d, expected)


def scale_cells(scales):
    """Row r goes to lane r % 32 of column r // 32, in each warp's lanes: CUTLASS's `tmem_sf_frg`."""
    lane, column = np.indices((128, len(scales) // 32))
    return scales.view(np.uint32)[column * 32 + lane % 32, 0]


# The kind, the operands' types, the scales' type and how many a row has, their first bytes, and n.
SCALED_FORMS = [
    ("mxf8f6f4.block_scale.scale_vec::1X", "e4m3.e5m2", "ue8m0", 1, (1, 3), 136),
    ("mxf8f6f4.block_scale", "e4m3.e4m3", "ue8m0", 1, (2, 0), 8),
    ("mxf4.block_scale.block32", "e2m1.e2m1", "ue8m0", 2, (2, 0), 40),
    ("mxf4nvf4.block_scale.scale_vec::2X", "e2m1.e2m1", "ue8m0", 2, (0, 2), 64),
    ("mxf4nvf4.block_scale.scale_vec::4X", "e2m1.e2m1", "ue4m3", 4, (0, 0), 256),
    ("mxf4nvf4.block_scale.block16", "e2m1.e2m1", "ue8m0", 4, (0, 0), 32),
]


@pytest.mark.parametrize("route", ["st", "cp"])
@pytest.mark.parametrize(("kind", "types", "scale_type", "count", "first_bytes", "n"), SCALED_FORMS)
def test_block_scales_multiply_their_blocks(kind, types, scale_type, count, first_bytes, n, route):
    (a_type, b_type), (a_byte, b_byte) = types.split("."), first_bytes
    depth, rng = 64 if a_type == "e2m1" else 32, np.random.default_rng(0)
    a, b = random_factor(rng, a_type, (128, depth)), random_factor(rng, b_type, (n, depth))
    scales, image = random_scales(rng, scale_type, (384, 4)), np.zeros(IMAGE_BYTES, np.uint8)
    descriptors = lay_out(image, 0, stored(a), 32), lay_out(image, B_START, stored(b), 32)
    if route == "st":
        cells, copies = np.hstack([stored(a).view(np.uint32), scale_cells(scales)]), ""
    else:
        image[SCALES_START:][: scales.size] = scale_tiles(scales).reshape(-1)
        cells, copies = None, describe("%d6", matrix_descriptor(SCALES_START, stride=128))
        for tile in range(3):
            copies += f"{COPY_SCALES} [%r60+{A_SCALES + 4 * tile}], %d6; add.u64 %d6, %d6, 32;"
    descriptor = scaled_descriptor(a_type, b_type, scale_type, n, a_byte, b_byte)
    lines = f"""
        {copies}
        {MMA}::{kind} [%r60], {f"[%r60+{A_COLUMN}]" if route == "st" else "%d4"}, %d5, {descriptor:#x},
            [%r60+{A_SCALES}], [%r60+{B_SCALES}], 0;
    """
    d = np.full((128, n), np.nan, np.float32)
    issue(lines, image, *descriptors, d, cells)
    a_scales, b_scales = scales[:128, a_byte:][:, :count], scales[128:][:n, b_byte:][:, :count]
    np.testing.assert_array_equal(d, scaled(a, a_scales) @ scaled(b, b_scales).T)


def mma(d=0, a="%d4", n=16, keeps=0, m=128, transposed=""):
    descriptor = plain_descriptor("f32", "f16", "f16", m, n, transposed)
    return f"{MMA}::f16 [%r60+{d}], {a}, %d5, {descriptor:#x}, {keeps};"


def nvfp4(a_scales=A_COLUMN, b_scales=A_COLUMN):
    descriptor = scaled_descriptor("e2m1", "e2m1", "ue4m3", 16)
    scales = f"[%r60+{a_scales}], [%r60+{b_scales}]"
    return f"{MMA}::mxf4nvf4.block_scale.block16 [%r60], %d4, %d5, {descriptor:#x}, {scales}, 0;"


def issue_on_zeros(lines, cells=None, guard=None):
    zeros, d = matrix_descriptor(0, 128, 256), np.ones((128, 16), np.float32)
    cells = np.zeros((128, 8), np.uint32) if cells is None else cells
    issue(lines, np.zeros(IMAGE_BYTES, np.uint8), zeros, zeros, d, cells, guard)
    return d


COPY = f"{COPY_SCALES} [%r60+{A_COLUMN}], %d4;"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (mma(d=16, keeps=1), "uninitialised read: nothing has written column 16"),
        (nvfp4(b_scales=300), "uninitialised read: nothing has written column 300"),
        (mma(d=500), "out of bounds: columns 500-515"),
        (mma(d=2), "column 2 of tensor memory is not a multiple of 4"),
        (nvfp4(a_scales=A_COLUMN + 2), "is not a multiple of 4"),
        (mma(d=16 << 16), "128 rows in tensor memory cannot start at lane 16"),
        (mma(d=16 << 16, m=64, a=f"[%r60+{A_COLUMN}]"), "A and D must start in the same lane"),
        (mma(a=f"[%r60+{A_COLUMN}]", transposed="a"), "cannot be transposed"),
        (f"or.b64 %d4, %d4, {1 << 61}; {mma()}", "no other operand may have it"),
        # Pairs that are not among the manual's pipelined ones.
        (mma() + mma(n=8), "missing wait: thread 0 writes column 0 .* `tcgen05.mma` may still write"),
        (mma() + mma(d=32, a="[%r60]"), "missing wait: thread 0 reads column 0"),
        (mma(a=f"[%r60+{A_COLUMN}]") + mma(d=A_COLUMN), "missing wait: .* `tcgen05.mma` may still read"),
        (COPY + nvfp4() + COPY, "missing wait: .* `tcgen05.mma` may still read"),
        (COPY + COPY, "missing wait: .* `tcgen05.cp` may still write"),
        (
            f"{COPY} st.shared.b32 [%s], 0;",
            "missing wait: .* shared memory, which a `tcgen05.cp` may still read",
        ),
    ],
)
def test_the_issuing_thread_breaks_a_rule(lines, message):
    with pytest.raises(ExecutionError, match=message):
        issue_on_zeros(lines)


@pytest.mark.parametrize(
    ("guard", "message"), [("proxy fenced", "missing proxy fence"), ("stored", "missing wait|uninitialised")]
)
def test_a_product_needs_its_operands_handed_over(guard, message):
    with pytest.raises(ExecutionError, match=message):
        issue_on_zeros(mma(keeps=1), guard=guard)


def test_scales_must_be_the_same_in_each_warps_lanes():
    cells = np.zeros((128, 8), np.uint32)
    cells[70, 1] = 0x3800
    with pytest.raises(ExecutionError, match="column 257 of tensor memory differ between lanes 6 and 70"):
        issue_on_zeros(nvfp4(), cells)


def test_a_negative_ue4m3_scale_gives_nan():
    cells = np.zeros((128, 8), np.uint32)
    cells[5::32, 1] = 0xB8
    is_nan = np.isnan(issue_on_zeros(nvfp4(), cells))
    np.testing.assert_array_equal(is_nan, np.indices(is_nan.shape)[0] == 37)


# Warp 1 goes on with the accumulator that warp 0 has begun, and commits for itself.
RELAY = f"""
    {fill_shared("%a0", 4096)}
    setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s+4096], 1;
    {allocate(32, 4104)}
    {describe("%d4", matrix_descriptor(0, 128, 256))} mov.b64 %d5, %d4;
    @%p15 {mma()}
    {BEFORE} // before
    bar.sync 0;
    {AFTER} // after
    setp.eq.u32 %p1, %t, 32; @%p1 {mma(keeps=1)} @%p1 {COMMIT} [%s+4096];
    {wait("done", "%s+4096", 0)} {AFTER}
    {move_rows("ld", "%a1", 0, 16)}
    {free(32)}
"""


def relay(body):
    d = np.zeros((128, 16), np.float32)
    run(body, np.ones(2048, np.float16), d, shared=4112)
    return d


def test_fences_carry_the_pipeline_to_another_thread():
    np.testing.assert_array_equal(relay(RELAY), 32)
    for fence in ("before", "after"):
        with pytest.raises(ExecutionError, match="missing fence: thread 32 writes") as caught:
            relay(without(RELAY, fence))
        assert f"{fence}_thread_sync" in caught.value.hint


def test_a_commit_covers_only_its_own_thread():
    with pytest.raises(ExecutionError, match=r"missing wait: .* `tcgen05.mma` may still write"):
        relay(RELAY.replace(f"@%p1 {COMMIT}", f"setp.eq.u32 %p1, %t, 33; @%p1 {COMMIT}"))


def test_a_whole_warp_that_issues_a_product_races_with_itself():
    with pytest.raises(ExecutionError, match="thread 1 writes column"):
        relay(RELAY.replace("@%p15 tcgen05.mma", "@%p14 tcgen05.mma"))


def test_a_commit_can_signal_several_blocks():
    out = np.zeros(2, np.int32)
    body = f"""
        mbarrier.init.shared.b64 [%s], 1; barrier.cluster.arrive; barrier.cluster.wait;
        mov.b32 %r0, %ctaid.x; setp.eq.u32 %p0, %r0, 1; mov.b16 %h0, 3;
        @%p0 {COMMIT.replace(".b64", ".multicast::cluster.b64")} [%s], %h0;
        {wait("signalled", "%s", 0)}
        mad.wide.u32 %d0, %r0, 4, %a0; st.global.b32 [%d0], 1;
        barrier.cluster.arrive; barrier.cluster.wait;
    """
    run(body, out, threads=1, blocks=2, shared=16, directives=".reqnctapercluster 2")
    assert out.tolist() == [1, 1]
