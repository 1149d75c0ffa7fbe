"""Small programs that once went wrong, each with its right value."""

import ml_dtypes
import numpy as np

import tilec


def kernel(source, backend, **options):
    return tilec.loads(source).f.using(backend=backend, **options)


def small_integers(shape, dtype):
    return np.random.default_rng(shape).integers(-2, 4, shape).astype(dtype)


def test_a_copy_from_columns_to_rows(backend):
    source = """
kernel f(x: f16[M, N], out y: f16[M, N]):
    grid m in tiles(M, size=64):
        y[m, :] = x[m, :]
"""
    x, y = small_integers((16, 27), np.float16).T, np.zeros((27, 16), np.float16)
    kernel(source, backend)(x, y=y)
    np.testing.assert_array_equal(y, x)


def test_warpgroups_that_take_turns_meet_outside_a_turn(backend):
    source = """
kernel f(q: f16[M, 64], k: f16[64, N], v: f16[N, 32], out y: f32[M, 32]):
    grid m in tiles(M, size=128):
        acc = zeros([m, 32], f32)
        for n in tiles(N, size=32):
            acc += (q[m, :] @ (k[:, n] + 1).to(f16)).to(f16) @ v[n, :]
        y[m, :] = acc
"""
    q, k, v = (small_integers(shape, np.float16) for shape in ((128, 64), (64, 96), (96, 32)))
    expected = q.astype(np.float32) @ (k + 1) @ v
    np.testing.assert_array_equal(kernel(source, backend)(q, k, v), expected)


def test_a_round_trip_through_f32_saturates_an_8_bit_infinity(backend):
    source = """
kernel f(x: f8e5m2[N], out y: f8e5m2[N]):
    grid n in tiles(N):
        y[n] = x[n].to(f32)
"""
    x = np.array([np.inf, -np.inf, 3], ml_dtypes.float8_e5m2)
    assert kernel(source, backend)(x).astype(np.float32).tolist() == [57344, -57344, 3]


def test_a_masked_left_operand_where_warps_stand_side_by_side(backend):
    source = """
kernel f(a: f16[16, K], b: f16[K, 64], out c: f32[16, 64]):
    grid:
        c[:, :] = load(a[:, :], fill=1) @ b[:, :]
"""
    a, b = small_integers((16, 100), np.float16), small_integers((100, 64), np.float16)
    np.testing.assert_array_equal(kernel(source, backend, target="sm_80")(a, b), a.astype(np.float32) @ b)


def test_a_product_keeps_the_instruction_chosen_for_it_when_simplify_is_left_out(backend):
    source = """
kernel f(a: f8e4m3[32, 32], b: f8e4m3[32, 32], out c: f32[32, 32]):
    grid:
        c[:, :] = a[:, :] @ b[:, :]
"""
    a = small_integers((32, 32), ml_dtypes.float8_e4m3fn)
    f = kernel(source, backend, target="sm_80", pipeline=tilec.Pipeline.default("sm_80").without("simplify"))
    np.testing.assert_array_equal(f(a, a), a.astype(np.float32) @ a.astype(np.float32))


def test_a_reshaped_tile_is_no_copy_of_a_tensor(backend):
    source = """
kernel f(x: i32[N, 6], out y: i32[N, 2], which: i64):
    temp t: i32[N, 2, 3] = 0
    grid m in tiles(2, N):
        t[m, :, :] = reshape(x[m, :], [m, 2, 3])
    grid m in tiles(N):
        y[m, :] = t[m, :, which]
"""
    x = small_integers((10, 6), np.int32)
    expected = x[:, 1::3] * (np.arange(10) >= 2)[:, None]
    np.testing.assert_array_equal(kernel(source, backend)(x, which=1), expected)
