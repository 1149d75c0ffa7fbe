"""The ways that operands and results take around a loop of products. Small integers are exact."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.passes.rewritten import surrounded

BF16 = ml_dtypes.bfloat16


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    """Runs a kernel after making sure that its code has the instruction under test."""

    def run(source, instruction, *arguments, **keywords):
        kernel = tilec.loads(source).f.using(backend=request.param, target="sm_90a")
        assert instruction in kernel.compile(*arguments, **keywords).ptx
        return kernel(*arguments, **keywords)

    return run


def integers(*shape, dtype=BF16):
    return np.random.default_rng(shape).integers(-1, 3, shape).astype(dtype)


def exact(array):
    return array.astype(np.float64)


def test_a_producer_gathers_rows_that_move_with_the_loop(run):
    source = """
kernel f(a: bf16[R, K], rows: i32[M], b: bf16[3, K, N], out c: f32[M, N]):
    grid m in tiles(M, size=128), n in tiles(N):
        acc = zeros([m, n], f32)
        for r in range(3):
            for k in tiles(K):
                acc += a[rows[m] + r - 1, k] @ b[r, k, n]
        c[m, n] = acc
"""
    a, b = surrounded(integers(50, 200))[::-1], integers(3, 200, 48)
    rows = np.arange(300, dtype=np.int32) * 37 % 54 - 2
    padded = np.pad(exact(a), ((3, 3), (0, 0)))
    expected = sum(padded[rows + r + 2] @ exact(b[r]) for r in range(3))
    np.testing.assert_array_equal(run(source, "cp.async.wait_all", a, rows, b), expected)


UPDATE = """
kernel f[T = f16](a: bf16[M, K], b: bf16[K, N], bias: f32[N], rows: i32[M], inout c: T[M, N]):
    grid m in tiles(M, size=128), n in tiles(N, size=96):
        acc = zeros([m, n], f32)
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        c[ROWS, n] += acc + bias[None, n]
"""


@pytest.mark.parametrize(
    ("place", "columns", "dtype", "instruction"),
    [
        ("m", 96, np.float16, "stmatrix"),
        ("m", 96, np.float32, "ld.global.v2.b32"),
        ("m", 256, np.float32, "prefetch.global.L2"),  # too large to wait in registers
        ("rows[m]", 96, np.float16, "st.global.v4.b32"),
        ("rows[m]", 96, np.int8, "st.global.v2.b32"),
    ],
)
def test_an_epilogue_that_updates_its_output(run, place, columns, dtype, instruction):
    source = UPDATE.replace("ROWS", place).replace("96", str(columns))
    a, b, bias = integers(150, 80), integers(80, 112), integers(112, dtype=np.float32)
    rows = np.arange(150, dtype=np.int32)[:: 1 if place == "m" else -1]
    c = integers(150, 112, dtype=dtype)
    expected = exact(c)
    expected[rows] += exact(a) @ exact(b) + bias
    run(source, instruction, a, b, bias, rows, c)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("columns", [127, 126])
def test_rows_of_an_odd_width_leave_through_shared_memory(run, columns):
    source = """
kernel f(a: bf16[M, K], b: bf16[N, K], out c: f16[M, N]):
    grid m in tiles(M), n in tiles(N, size=128):
        c[m, n] = a[m, :] @ b[n, :].T
"""
    a, b = integers(70, 32), integers(columns, 32)
    np.testing.assert_array_equal(run(source, "ld.shared", a, b), exact(a) @ exact(b).T)


def test_a_vector_for_each_step_comes_by_tma(run):
    source = """
kernel f(q: bf16[M, 32], k: bf16[S, 32], weight: f32[S], out o: f32[M, 32]):
    grid m in tiles(M):
        acc = zeros([m, 32], f32)
        for n in tiles(S, size=64):
            acc += (q[m, :] @ k[n, :].T * weight[None, n]).to(bf16) @ k[n, :]
        o[m, :] = acc
"""
    q, k, weight = integers(70, 32), integers(203, 32), surrounded(integers(203, dtype=np.float32))
    expected = (exact(q) @ exact(k).T * weight) @ exact(k)
    np.testing.assert_array_equal(run(source, "cp.async.bulk.tensor.1d", q, k, weight), expected)


def test_rows_across_a_cluster_prefetch_and_gather(run):
    source = """
kernel f(x: f32[M, N], where_to: i32[M], out y: f32[M]):
    grid m in tiles(M):
        y[m] = sum(x[m, :], axis=1) - x[m.index, where_to[m]]
"""
    x, where_to = integers(300, 33001, dtype=np.float32)[:3], np.array([5, 33000, 33001], np.int32)
    expected = x.sum(axis=1) - [x[0, 5], x[1, 33000], 0]
    np.testing.assert_array_equal(run(source, "prefetch.global.L2", x, where_to), expected)


@pytest.mark.parametrize("top", [0.0, -np.inf, np.nan])
def test_padding_stays_out_of_a_sum_of_exponentials(run, top):
    source = """
kernel f(q: bf16[64, 32], k: bf16[S, 32], top: f32, out most: f32[64], out total: f32[64]):
    grid:
        seen, summed = full([64], -inf, f32), zeros([64], f32)
        for n in tiles(S):
            s = q[:, :] @ k[n, :].T
            seen = maximum(seen, max(s, axis=1))
            summed += sum(exp(s - top), axis=1)
        most[:], total[:] = seen, summed
"""
    q, k = integers(64, 32) / BF16(8), integers(21, 32)
    scores = exact(q) @ exact(k).T
    most, total = run(source, "ex2", q, k, top)
    np.testing.assert_array_equal(most, scores.max(axis=1))
    np.testing.assert_allclose(total, np.exp(scores - top).sum(axis=1), rtol=1e-5)


def test_the_full_tiles_of_a_row_of_odd_length_move_by_wide_accesses(run):
    source = """
kernel f(x: bf16[N], out y: f32[N]):
    grid n in tiles(N, size=1024):
        y[n] = cumsum(x[n])
"""
    x, y = surrounded(integers(2051)), surrounded(np.zeros(2051, np.float32))
    run(source, "ld.global.v4", x, y=y)
    np.testing.assert_array_equal(
        y, np.concatenate([exact(part).cumsum() for part in np.split(x, [1024, 2048])])
    )
    assert np.isnan(y.base).sum() == 16
