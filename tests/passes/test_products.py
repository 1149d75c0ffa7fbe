"""The passes from `choose-config` on, each on the case that it exists for. Small integers are exact."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.passes.rewritten import surrounded
from tilec.passes.sm.pipeline_loops import PipelineLoops

BF16 = ml_dtypes.bfloat16


@pytest.fixture(params=["sm_90a", "sm_80"])
def target(request):
    return request.param


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request, target):
    def run(source, *arguments, pipeline=None, **keywords):
        kernel = tilec.loads(source).f.using(backend=request.param, target=target, pipeline=pipeline)
        return kernel(*arguments, **keywords)

    return run


def integers(*shape, dtype=BF16):
    return np.random.default_rng(shape).integers(-2, 4, shape).astype(dtype)


def exact(array):
    return array.astype(np.float64)


PRODUCT = """
kernel f[T = bf16](a: T[M, K], b: T[K, N], out c: wide(T)[M, N]):
    grid m in tiles(M), n in tiles(N):
        acc = zeros([m, n], wide(T))
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc
"""


@pytest.mark.parametrize("order", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("dtype", [np.float16, np.int8, ml_dtypes.float8_e4m3fn, np.float32])
def test_every_type_and_storage_order(run, dtype, order):
    a, b = (np.asarray(integers(*s, dtype=dtype), order=o) for s, o in zip([(80, 144), (144, 48)], order))
    np.testing.assert_array_equal(run(PRODUCT, a, b), exact(a) @ exact(b))


@pytest.mark.parametrize("depth", [75, 76, 74])
def test_operands_of_odd_pitch_between_nans(run, depth):
    a, b = surrounded(integers(70, depth)), surrounded(integers(depth, 33))
    np.testing.assert_array_equal(run(PRODUCT, a, b), exact(a) @ exact(b))


@pytest.mark.parametrize("slots", [1, 2, 3])
def test_rings_carry_on_from_tile_to_tile(run, slots):
    pipeline = tilec.Pipeline.default().without("pipeline-loops")
    pipeline = pipeline.insert_before("split-masked-loops", PipelineLoops(slots=slots))
    source = PRODUCT.replace("tiles(M)", "tiles(M, size=64)").replace("tiles(N)", "tiles(N, size=16)")
    a, b = integers(130, 328), integers(328, 88)
    np.testing.assert_array_equal(run(source, a, b, pipeline=pipeline), exact(a) @ exact(b))


def test_a_sum_that_ends_inside_its_tensors_sees_no_nan(run):
    source = PRODUCT.replace("tiles(K)", "tiles(depth)").replace("out c", "depth: i32, out c")
    a, b = integers(64, 256), integers(256, 64)
    a[:, 77:], b[77:] = np.nan, np.nan
    np.testing.assert_array_equal(run(source, a, b, 77), exact(a[:, :77]) @ exact(b[:77]))


def test_gathered_rows(run):
    source = PRODUCT.replace("a[m, k]", "a[rows[m], k]").replace("out c", "rows: i32[M], out c")
    a, b, rows = integers(100, 200), integers(200, 72), np.arange(100, dtype=np.int32) * 37 % 110
    gathered = np.where(rows[:, None] < 100, exact(a)[rows % 100], 0)
    np.testing.assert_array_equal(run(source, a, b, rows), gathered @ exact(b))


def test_a_batch_within_a_tile(run):
    source = """
kernel f(a: bf16[B, 48, 32], b: bf16[B, 24, 32], out c: f32[B, 48, 24]):
    grid i in tiles(B, size=2):
        c[i, :, :] = a[i, :, :] @ transpose(b[i, :, :], (0, 2, 1))
"""
    a, b = integers(5, 48, 32), integers(5, 24, 32)
    np.testing.assert_array_equal(run(source, a, b), exact(a) @ exact(b).transpose(0, 2, 1))


BANDED = """
kernel f(q: bf16[S, 32], k: bf16[S, 32], out o: f32[S, 32], out totals: f32[S]):
    grid m in tiles(S):
        acc = zeros([m, 32], f32)
        total = full([m], 3, f32)
        for n in tiles(m.stop, size=32):
            age = m.index[:, None] - n.index[None, :]
            s = where((age >= 0) & (age < 230), q[m, :] @ k[n, :].T, 0)
            total += sum(s, axis=1)
            acc += s.to(bf16) @ k[n, :]
        o[m, :] = acc
        totals[m] = total
"""
OPTIONAL = ["simplify", "defer-reductions", "pipeline-loops", "split-masked-loops", "narrow-indices"]


@pytest.mark.parametrize("left_out", [None, *OPTIONAL])
def test_a_masked_chain_with_and_without_each_optional_pass(run, left_out):
    """Its loop has masked iterations at both ends, a running sum, and an operand that both products share."""
    q, k = integers(390, 32), integers(391, 32)[1:]
    scores = np.triu(np.tril(exact(q) @ exact(k).T), -229)
    pipeline = left_out and tilec.Pipeline.default().without(left_out)
    o, totals = run(BANDED, q, k, pipeline=pipeline)
    np.testing.assert_array_equal(o, scores @ exact(k))
    np.testing.assert_array_equal(totals, scores.sum(axis=1) + 3)


def test_a_huge_finite_mask_does_not_overflow_the_exponential(run):
    source = """
kernel f(a: bf16[64, 64], out p: f32[64, 64]):
    grid:
        s = where(arange(64)[:, None] < 32, a[:, :] @ a[:, :].T * 0.125, -1e30)
        p[:, :] = exp(s - max(s, axis=1, keepdims=True))
"""
    np.testing.assert_array_equal(run(source, integers(64, 64))[32:], 1)


def test_buffers_that_share_bytes_do_not_disturb_each_other(run):
    source = """
kernel f(x: f32[B, 64, 64], out y: f32[B, 64, 64]):
    grid i in range(B):
        t = x[i, :, :]
        for step in range(3):
            t = t.T + max(t, axis=0, keepdims=True)
        y[i, :, :] = t
"""
    x = expected = integers(5, 64, 64, dtype=np.float32)
    for _ in range(3):
        expected = expected.transpose(0, 2, 1) + expected.max(axis=1, keepdims=True)
    np.testing.assert_array_equal(run(source, x), expected)


def test_a_pipeline_without_a_needed_pass_says_so():
    with pytest.raises(tilec.ArgumentError, match="cannot do without plan-shared-memory"):
        tilec.loads(PRODUCT).f.compile(pipeline=tilec.Pipeline.default().without("plan-shared-memory"))


def test_f32_goes_to_tf32_products_as_it_is_stored(run):
    source = PRODUCT.replace("a[m, k] @ b[k, n]", "a[m, k].to(tf32) @ b[k, n].to(tf32)")
    a, b = integers(70, 100, dtype=np.float32), np.asfortranarray(integers(100, 40, dtype=np.float32))
    np.testing.assert_array_equal(run(source, a, b), exact(a) @ exact(b))


@pytest.mark.parametrize("order", "CF")
def test_weights_that_are_decoded_in_the_loop(run, order):
    source = PRODUCT.replace("b: T[K, N]", "b: i8[K, N]").replace("@ b[k, n]", "@ b[k, n].to(T)")
    a, b = integers(70, 336), np.asarray(integers(336, 80, dtype=np.int8) * 20, order=order)
    np.testing.assert_array_equal(run(source, a, b), exact(a) @ exact(b))


@pytest.mark.parametrize("rounds", [0, 3])
def test_nested_loops_of_products(run, rounds):
    source = """
kernel f(a: bf16[R, 64, K], b: bf16[K, 32], out c: f32[64, 32]):
    grid:
        acc = zeros([64, 32], f32)
        for r in range(R):
            for shift in range(-1, 2):
                for k in tiles(K):
                    acc += a[r, arange(64) + shift, k] @ b[k, :]
        c[:, :] = acc
"""
    a, b = integers(rounds, 64, 136), integers(136, 32)
    rows = np.pad(exact(a).sum(axis=0), [(1, 1), (0, 0)])
    np.testing.assert_array_equal(run(source, a, b), (rows[:-2] + rows[1:-1] + rows[2:]) @ exact(b))


def test_three_products_of_which_two_start_together(run):
    source = """
kernel f(q: bf16[64, 32], k: bf16[S, 32], v: bf16[S, 32], keys: i32, out o: f32[64, 32]):
    grid:
        acc = zeros([64, 32], f32)
        for n in tiles(keys, size=32):
            gate = q[:, :] @ k[n, :].T > 4
            acc += where(gate, q[:, :] @ v[n, :].T, 0).to(bf16) @ k[n, :]
        o[:, :] = acc
"""
    q, k, v = integers(64, 32), integers(200, 32), integers(201, 32)[1:]
    k[150:], v[150:] = np.nan, np.nan
    scores = np.where(exact(q) @ exact(k[:150]).T > 4, exact(q) @ exact(v[:150]).T, 0)
    np.testing.assert_array_equal(run(source, q, k, v, 150), scores @ exact(k[:150]))


@pytest.mark.parametrize("length", [50257, 131072])
def test_a_row_that_spans_a_cluster(run, length):
    source = """
kernel f(x: f32[M, N], out y: f32[M, N]):
    grid m in tiles(M):
        y[m, :] = x[m, :] * max(x[m, :], axis=1, keepdims=True) - sum(x[m, :], axis=1, keepdims=True)
"""
    x = integers(2, length, dtype=np.float32)
    x[1, -1] = 9
    expected = exact(x) * x.max(axis=1, keepdims=True) - exact(x).sum(axis=1, keepdims=True)
    np.testing.assert_array_equal(run(source, x), expected)


def test_a_row_that_spans_a_cluster_and_is_only_reduced(run):
    source = """
kernel f(x: bf16[M, N], out y: f32[M]):
    grid m in tiles(M):
        y[m] = sum(x[m, :] * max(x[m, :], axis=1, keepdims=True), axis=1)
"""
    x = integers(3, 50257)
    x[1, -1] = 9
    np.testing.assert_array_equal(run(source, x), exact(x).sum(axis=1) * exact(x).max(axis=1))


def test_a_spill_does_not_cost_the_tensor_cores():
    source = PRODUCT.replace("tiles(M)", "tiles(M, size=256)").replace("tiles(N)", "tiles(N, size=256)")
    with pytest.warns(tilec.TileWarning, match="spills"):
        built = tilec.loads(source.replace("tiles(K)", "tiles(K, size=16)")).f.compile(target="sm_80")
    assert "mma.sync" in built.ptx


@pytest.mark.parametrize("order", ["C", "F"])
def test_sums_too_wide_for_one_warpgroup_are_reduced_over_both(run, order):
    source = """
kernel f(a: bf16[M, K], b: bf16[K, N], out c: f32[M, N]):
    grid m in tiles(M):
        acc = zeros([m, N], f32)
        for k in tiles(K):
            acc += a[m, k] @ b[k, :]
        c[m, :] = acc - max(acc, axis=1, keepdims=True)
"""
    a, b = integers(100, 136), np.asarray(integers(136, 440), order=order)
    product = exact(a) @ exact(b)
    np.testing.assert_array_equal(run(source, a, b), product - product.max(axis=1, keepdims=True))


def test_a_sum_of_two_products_is_added_to_rows_that_repeat(run, target):
    source = """
kernel f(a: bf16[M, K], b: bf16[K, N], rows: i32[M], out c: f32[7, N] = 1, out totals: f32[N] = 0):
    grid m in tiles(M), n in tiles(N):
        acc = zeros([m, n], f32)
        for k in tiles(K):
            acc += a[m, k] @ b[k, n] + abs(a[m, k]).to(bf16) @ b[k, n]
        atomic_add(c[rows[m], n], acc)
    grid i in range(7), n in tiles(N):
        atomic_add(totals[n], c[i, n])
"""
    a, b, rows = integers(150, 136), integers(136, 1040), np.arange(150, dtype=np.int32) % 8
    product = (exact(a) + abs(exact(a))) @ exact(b)
    expected = np.stack([1 + product[rows == row].sum(axis=0) for row in range(7)])
    c, totals = run(source, a, b, rows)
    np.testing.assert_array_equal(c, expected)
    np.testing.assert_array_equal(totals, expected.sum(axis=0))
    ptx = tilec.loads(source).f.compile(a, b, rows, target=target).ptx
    assert ("red.global.add.v2.f32" in ptx) == (target == "sm_90a")
