"""What the sm_100a kernels share. No GPU has run them: they are assembled and simulated.

After `allocate`, `%r60` is the address of tensor memory, `%r61` that of the warp's own lanes, `%p14`
is true in warp 0 and `%p15` in thread 0.
"""

import functools

import ml_dtypes
import numpy as np

from tests.simulator import test_tensor_cores
from tests.simulator.harness import assemble_and_simulate

run = functools.partial(assemble_and_simulate, target="sm_100a")

DTYPES = test_tensor_cores.DTYPES | {"e2m1": ml_dtypes.float4_e2m1fn}
ALLOC = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32"
DEALLOC = "tcgen05.dealloc.cta_group::1.sync.aligned.b32"
RELINQUISH = "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
COMMIT = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64"
MMA = "tcgen05.mma.cta_group::1.kind"
COPY_SCALES = "tcgen05.cp.cta_group::1.32x128b.warpx4"
LD, ST = "tcgen05.ld.sync.aligned", "tcgen05.st.sync.aligned"
WAIT_LD, WAIT_ST = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
SYNC = f"{BEFORE} bar.sync 0; {AFTER}"


def allocate(columns, slot):
    return f"""
        setp.lt.u32 %p14, %t, 32; setp.eq.u32 %p15, %t, 0;
        @%p14 {ALLOC} [%s+{slot}], {columns};
        @%p14 {RELINQUISH}
        bar.sync 0; // address stored
        ld.shared.b32 %r60, [%s+{slot}];
        and.b32 %r61, %t, 96; shl.b32 %r61, %r61, 16; add.u32 %r61, %r61, %r60;
    """


def free(columns):
    return f"""
        {SYNC} // all done
        @%p14 {DEALLOC} %r60, {columns}; // freed
    """


def wait(label, barrier, parity):
    return f"{label}: mbarrier.try_wait.parity.shared.b64 %p13, [{barrier}], {parity}; @!%p13 bra {label};"


def fill_shared(argument, size):
    """128 threads copy an image into shared memory."""
    return f"""
        shl.b32 %r0, %t, 4;
    fill:
        mad.wide.u32 %d0, %r0, 1, {argument}; add.u32 %r1, %s, %r0;
        ld.global.v2.b64 {{%d1, %d2}}, [%d0]; st.shared.v2.b64 [%r1], {{%d1, %d2}};
        add.u32 %r0, %r0, 2048; setp.lt.u32 %p0, %r0, {size}; @%p0 bra fill;
        fence.proxy.async.shared::cta; // proxy fenced
    """


def move_rows(direction, argument, first, columns):
    """Each thread moves its row of an array [128, columns] to (`st`) or from (`ld`) its lane."""
    label = f"{direction}{first}"
    move = {
        "st": f"ld.global.b32 %r2, [%d0]; {ST}.32x32b.x1.b32 [%r1+{first}], {{%r2}}; {WAIT_ST}",
        "ld": f"{LD}.32x32b.x1.b32 {{%r2}}, [%r1+{first}]; {WAIT_LD} st.global.b32 [%d0], %r2;",
    }[direction]
    return f"""
        and.b32 %r0, %t, 127; mad.wide.u32 %d0, %r0, {4 * columns}, {argument}; mov.b32 %r0, 0;
    {label}:
        add.u32 %r1, %r61, %r0; {move}
        add.u64 %d0, %d0, 4; add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, {columns}; @%p0 bra.uni {label};
    """


def matrix_descriptor(start=0, leading=0, stride=0, mode=0):
    """The manual's "Shared memory descriptor layout". The kernel adds the address of shared memory."""
    return start // 16 | leading // 16 << 16 | stride // 16 << 32 | 1 << 46 | mode << 61


def describe(register, descriptor, base="%s"):
    return f"bfe.u32 %r59, {base}, 4, 14; cvt.u64.u32 %d15, %r59; add.u64 {register}, %d15, {descriptor:#x};"


_OPERAND_CODES = {"f16": 0, "bf16": 1, "tf32": 2, "e4m3": 0, "e5m2": 1, "u8": 0, "s8": 1, "e2m1": 1}


def _operands(a_type, b_type, n, transposed):
    types = _OPERAND_CODES[a_type] << 7 | _OPERAND_CODES[b_type] << 10
    return types | ("a" in transposed) << 15 | ("b" in transposed) << 16 | n // 8 << 17


def plain_descriptor(d_type, a_type, b_type, m, n, transposed=""):
    return ("f16", "f32", "s32").index(d_type) << 4 | _operands(a_type, b_type, n, transposed) | m // 16 << 24


def scaled_descriptor(a_type, b_type, scale_type, n, a_byte=0, b_byte=0):
    scales = b_byte << 4 | (scale_type == "ue8m0") << 23 | a_byte << 29
    return _operands(a_type, b_type, n, "") | scales | 1 << 27


def stored(matrix):
    """With two 4-bit numbers to a byte, the first in the low half."""
    if matrix.dtype != DTYPES["e2m1"]:
        return matrix
    codes = matrix.view(np.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4


def scale_tiles(scales):
    """Scales [128 i, 4 j] as tiles [j, i] of 512 bytes, in the order that `tcgen05.cp` takes."""
    rows, count = scales.shape
    tiles = scales.view(np.uint8).reshape(rows // 128, 4, 32, count // 4, 4).transpose(3, 0, 2, 1, 4)
    return np.ascontiguousarray(tiles)


def random_scales(rng, scale_type, shape):
    """Small enough that sums of products stay exact in f32."""
    if scale_type == "ue8m0":
        return rng.choice([0.5, 1, 2, 4], shape).astype(ml_dtypes.float8_e8m0fnu)
    return rng.choice([0.5, 0.75, 1, 1.5, 3], shape).astype(ml_dtypes.float8_e4m3fn)


def random_factor(rng, name, shape):
    if name == "e2m1":
        return rng.integers(0, 16, shape, np.uint8).view(DTYPES[name])
    return test_tensor_cores.small_integers(rng, name, shape)


def scaled(matrix, scales):
    return matrix.astype(float) * scales.astype(float).repeat(matrix.shape[1] // scales.shape[1], axis=1)


def layout_offsets(modes):
    """Every offset of a CuTe layout given as (extent, stride), the first varying fastest."""
    result = np.zeros(1, int)
    for extent, stride in modes:
        result = (np.arange(extent)[:, None] * stride + result).reshape(-1)
    return result
