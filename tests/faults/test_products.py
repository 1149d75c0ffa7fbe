"""Where products go wrong: short loops, odd shapes and pitches, and what does not fit."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilec
from tests.faults.fences import blank, fenced
from tilec.passes.sm.pipeline_loops import PipelineLoops

MATMUL = """
kernel matmul[T = bf16, STEP = 32](a: T[M, K], b: T[K, N], out c: f32[M, N]):
    grid m in tiles(M), n in tiles(N):
        acc = zeros([m, n], f32)
        for k in tiles(K, size=STEP):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc
"""
DEPTHS = (0, 1, 32, 33, 96)


def ones(shape, packed=False):
    return fenced(np.ones(shape), "bf16", packed)


def with_slots(slots):
    steps = tilec.Pipeline.default().passes
    return tilec.Pipeline(
        tuple(PipelineLoops(slots=slots) if isinstance(x, PipelineLoops) else x for x in steps)
    )


@pytest.mark.parametrize("depth", DEPTHS)
def test_a_sum_shorter_than_the_ring(guarded, depth):
    guarded(MATMUL)(ones((16, depth)), ones((depth, 16)), c=(c := blank((16, 16), "f32")))
    assert_array_equal(c, depth)


@pytest.mark.parametrize("slots", range(1, 9))
def test_short_sums_follow_each_other_round_a_ring_of_any_depth(guarded, slots):
    a, b = np.full((10, 16, 96), np.nan), np.full((10, 96, 16), np.nan)
    for i, depth in enumerate(depths := DEPTHS * 2):
        a[i, :, :depth] = b[i, :depth] = 1
    guarded(
        """
        kernel products(a: bf16[B, 16, K], b: bf16[B, K, 16], depths: i32[B], out c: f32[B, 16, 16]):
            grid:
                for i in range(B):
                    acc = zeros([16, 16], f32)
                    for k in tiles(depths[i], size=32):
                        acc += a[i, :, k] @ b[i, k, :]
                    c[i, :, :] = acc
        """,
        pipeline=with_slots(slots),
    )(fenced(a, "bf16"), fenced(b, "bf16"), fenced(depths, "i32"), c=(c := blank((10, 16, 16), "f32")))
    assert_array_equal(c, np.broadcast_to(np.reshape(depths, (10, 1, 1)), c.shape))


@pytest.mark.parametrize(("m", "n", "k"), [(64, 64, 24), (16, 104, 16), (16, 1, 16), (2, 8, 4)])
def test_one_product_of_a_shape_that_no_instruction_has(guarded, m, n, k):
    guarded("""
        kernel product[M = 1, N = 1, K = 1](a: bf16[M, K], b: bf16[K, N], out c: f32[M, N]):
            grid:
                c[:, :] = a[:, :] @ b[:, :]
    """)(ones((m, k)), ones((k, n)), c=(c := blank((m, n), "f32")))
    assert_array_equal(c, k)


@pytest.mark.parametrize("packed", [True, False])
def test_rows_that_are_no_multiple_of_16_bytes(guarded, packed):
    guarded(MATMUL)(
        ones((64, 511), packed), ones((511, 64), packed), c=(c := blank((64, 64), "f32")), STEP=64
    )
    assert_array_equal(c, 511)


@pytest.mark.parametrize("dtype", ["i8", "bf16"])
def test_a_store_ends_in_the_middle_of_16_bytes(guarded, dtype):
    wide = fenced(np.full((16, 512), 7), dtype)
    guarded("""
        kernel product[T = i8](a: bf16[M, 16], b: bf16[16, N], out c: T[M, N]):
            grid m in tiles(M), n in tiles(N, size=128):
                c[m, n] = a[m, :] @ b[:, n]
    """)(ones((16, 16)), ones((16, 466)), c=wide[:, :466], T=dtype)
    assert (wide[:, :466] == 16).all() and (wide[:, 466:] == 7).all()


def test_a_product_with_no_rows(kernel):
    assert kernel(MATMUL)(ones((0, 16)), ones((16, 16))).shape == (0, 16)


def test_f32_operands_keep_all_their_bits(guarded):
    a, c = fenced(np.full((64, 64), 1 + 2.0**-12), "f32"), blank((64, 64), "f32")
    guarded(MATMUL)(a, fenced(np.eye(64), "f32"), c=c)
    assert_array_equal(c, a)


def test_every_tile_of_a_grouped_persistent_grid_runs_once(guarded):
    visits, c = blank((3, 9), "i32"), blank((3 * 64, 9 * 16), "f32")
    guarded("""
        kernel visit(a: bf16[M, 16], b: bf16[16, N], out c: f32[M, N], out visits: i32[3, 9] = 0):
            grid m in tiles(M, size=64), n in tiles(N, size=16):
                c[m, n] = a[m, :] @ b[:, n]
                atomic_add(visits[m.number, n.number], 1)
    """)(ones((3 * 64, 16)), ones((16, 9 * 16)), c=c, visits=visits)
    assert_array_equal(visits, 1)
    assert_array_equal(c, 16)


SQUARE_MATMUL = MATMUL.replace("tiles(M)", "tiles(M, size=128)").replace("tiles(N)", "tiles(N, size=128)")


def test_a_ring_with_room_for_one_slot_gets_one(guarded):
    guarded(SQUARE_MATMUL)(ones((64, 600)), ones((600, 64)), c=(c := blank((64, 64), "f32")), STEP=256)
    assert_array_equal(c, 600)


def test_tiles_too_large_for_shared_memory_are_refused_with_a_list(target):
    with pytest.raises(tilec.CompileError, match=r"(?s)of shared memory.*bf16\[\d+, \d+\], line 6.*size="):
        tilec.loads(SQUARE_MATMUL).matmul.compile(target=target, STEP=512)


def test_huge_constant_tiles_become_short_code_or_are_refused_before_any(target):
    add = tilec.loads("""
kernel add[sorted = False](a: f32[4, 65536], b: f32[4, 65536], out c: f32[4, 65536]):
    grid i in range(a[0, 0].to(i64)):      # with an axis from data, a sort must stay on the chip
        c[:, :] = a[:, :] + (sort(b[:, :]) if sorted else b[:, :])
""").add
    assert add.compile(target=target).ptx.count("\n") < 2000
    with pytest.raises(tilec.CompileError, match="fit"):
        add.compile(target=target, sorted=True)
