"""A loop that is dealt out to several blocks gives NumPy's answer, and one that must not be stays whole."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.passes.rewritten import Rewritten, surrounded
from tilec.api.compile_cache import Instance
from tilec.compiler import lower
from tilec.cost import capacity
from tilec.dialects import print_ir, tile
from tilec.dialects.types import tensor_of
from tilec.passes.rewriting import ops_in
from tilec.passes.tile.simplify import Simplify
from tilec.passes.tile.specialize import Specialize
from tilec.passes.tile.split_reductions import SplitReductions
from tilec.passes.tile.stream_long_axes import StreamLongAxes

bf16 = ml_dtypes.bfloat16


def data(*shape, dtype=np.float32, low=-3, high=4):
    """Small integers, so that sums are exact in any order."""
    return surrounded(np.random.default_rng(shape).integers(low, high, shape).astype(dtype))


def blank(*shape, dtype=np.float32):
    return surrounded(np.full(shape, -1, dtype))


def rewrite(source, *inputs, **outputs):
    return Rewritten(
        source, [Specialize(), Simplify(), StreamLongAxes(), SplitReductions()], *inputs, **outputs
    )


def splits_in(module):
    temps = [op for op in ops_in(module, tile.TempOp) if op.label.data == "parts"]
    return tensor_of(temps[0].result).shape[0].constant if temps else 1


def run(source, backend, *inputs, **outputs):
    """Gives the number of shares. On `ref`, the two stages cut their grids differently."""
    split = rewrite(source, *inputs, **outputs)
    with mock.patch.object(
        Instance, "picked", lambda _, variant, *__: variant
    ):  # a pick splits in one launch
        split.run(backend, lambda axis: 999 if axis.name[0] in "kc" else 7 if "_" in axis.name else 12)
    return splits_in(split.module)


MATMUL = """
kernel f(a: bf16[M, K], b: bf16[K, N], out c: f32[M, N]):
    grid m in tiles(M), n in tiles(N):
        acc = zeros([m, n], f32)
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc
"""


def test_a_product_with_an_initial_value_and_an_epilogue(backend):
    source = """
kernel f(a: bf16[M, K], b: bf16[K, N], bias: f32[N], inout c: f32[M, N]):
    grid m in tiles(M), n in tiles(N):
        acc = c[m, n]
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        c[m, n] = maximum(acc + bias[None, n], m.index[:, None])
"""
    a, b, bias, c = data(13, 4112, dtype=bf16), data(4112, 24, dtype=bf16), data(24), data(13, 24)
    expected = np.maximum(c + a.astype(np.float32) @ b.astype(np.float32) + bias, np.arange(13)[:, None])
    assert run(source, backend, a, b, bias, c=c) == 16  # eight of 512 positions, one of 16, and empty ones
    np.testing.assert_array_equal(c, expected)


def test_two_products_in_a_batch(backend):
    source = """
kernel f(a: f16[B, M, K], u: f16[K, N], v: f16[K, N], out c: f32[B, M, N]):
    grid i in range(B), m in tiles(M), n in tiles(N):
        left = zeros([m, n], f32)
        right = zeros([m, n], f32)
        for k in tiles(K):
            left += a[i, m, k] @ u[k, n]
            right += a[i, m, k] @ v[k, n]
        c[i, m, n] = left * right
"""
    a, u, c = data(2, 5, 3100, dtype=np.float16), data(3100, 16, dtype=np.float16), blank(2, 5, 16)
    v = data(3100, 16, dtype=np.float16, low=-1, high=2)
    assert run(source, backend, a, u, v, c=c) > 1
    np.testing.assert_array_equal(c, (a.astype(np.float32) @ u) * (a.astype(np.float32) @ v))


@pytest.mark.parametrize(("length", "splits"), [(140_001, 10), (270_000, 20)])
def test_the_sum_and_extremes_of_a_vector(backend, length, splits, monkeypatch):
    monkeypatch.setattr(capacity, "largest_cluster", lambda stage: 1)  # which would hold it whole
    source = """
kernel f(x: i32[N], out y: i32[3]):
    grid:
        total, least, most = sum(x[:]), min(x[:]), max(-x[:])
        y[0] = total
        y[1] = least
        y[2] = most
"""
    x, y = data(length, dtype=np.int32, low=5, high=90), blank(3, dtype=np.int32)
    x[-1] = 2
    assert run(source, backend, x, y=y) == splits
    np.testing.assert_array_equal(y, [x.sum(), 2, -2])


def test_empty_shares_give_the_identity(backend):
    source = """
kernel f(x: f32[K, N], out top: f32[N], out total: f32[N]):
    grid n in tiles(N):
        top[n] = max(x[:, n], axis=0)
        total[n] = sum(x[:, n], axis=0)
"""
    x, top, total = data(4100, 50, low=-9000, high=-1) % -99 - 1, blank(50), blank(50)
    x[7, 3] = np.nan
    splits = run(source, backend, x, top=top, total=total)
    assert (splits - 1) * 256 > 4100
    np.testing.assert_array_equal(top, x.max(axis=0))
    np.testing.assert_array_equal(total, x.sum(axis=0))


def test_a_matrix_with_few_rows_times_a_vector(backend, monkeypatch):
    monkeypatch.setattr(capacity, "largest_cluster", lambda stage: 1)
    source = """
kernel f(a: bf16[M, K], x: bf16[K], out y: f32[M]):
    grid m in tiles(M):
        y[m] = a[m, :] @ x[:]
"""
    a, x, y = data(2, 140_000, dtype=bf16), data(140_000, dtype=bf16), blank(2)
    assert run(source, backend, a, x, y=y) > 1
    np.testing.assert_array_equal(y, a.astype(np.float32) @ x.astype(np.float32))


def test_ranges_of_a_given_size_keep_their_bounds_and_numbers(backend):
    source = """
kernel f(x: f32[K, N], out y: f32[cdiv(N, 20)]):
    grid n in tiles(N, size=20):
        total = full([1], 5, f32)
        for k in tiles(9, K, size=96):
            total -= max(x[k, n]) * k.number
        y[n.number] = total[0]
"""
    x, y = data(4000, 33, high=900), blank(2)
    assert run(source, backend, x, y=y) > 1
    tops = [[x[k : k + 96, n : n + 20].max() for k in range(9, 4000, 96)] for n in (0, 20)]
    np.testing.assert_array_equal(y, 5 - np.array(tops) @ np.arange(42))


def test_shifted_ranges_and_whole_axes(backend):
    source = """
kernel f(x: f32[K, M, D], out y: f32[M, D]):
    grid m in tiles(2, M):
        total = zeros([m, D], f32)
        for k in tiles(K):
            total += sum(x[k, m - 1, :], axis=0) + len(k) * m.index[:, None]
        y[m, :] = total
"""
    x, y = data(2100, 5, 27), blank(5, 27)
    assert run(source, backend, x, y=y) > 1
    np.testing.assert_array_equal(y[2:], x[:, 1:-1].sum(axis=0) + 2100 * np.arange(2, 5)[:, None])
    np.testing.assert_array_equal(y[:2], -1)


def column_kernel(step, before="total = zeros([n], f32)"):
    return f"""
kernel f(x: f32[K, N], out y: f32[N], out z: f32[K, N]):
    grid n in tiles(N):
        {before}
        for k in tiles(K):
            part = sum(x[k, n], axis=0)
            {step.replace("; ", chr(10) + 12 * " ")}
        y[n] = total
"""


@pytest.mark.parametrize(
    ("source", "is_split"),
    [
        (column_kernel("total += part"), True),
        (column_kernel("total = total * 0.5 + part"), False),
        (column_kernel("total = part - total"), False),
        (column_kernel("total += part * total"), False),
        (column_kernel("total = maximum(total + part, 0)"), False),
        (column_kernel("total += part; z[k, n] = x[k, n]"), True),
        (column_kernel("total += part * (k.number == 0)"), False),
        (column_kernel("total += part - max(part)"), False),
        (column_kernel("total += part * len(n)"), False),
        (column_kernel("total += part * x[0, n.start]"), False),
        (column_kernel("total += sum(x[k, n - n.start], axis=0)"), False),
        (column_kernel("total += part * (n.index - n.start)"), False),
        (column_kernel("total += part", before="total = atomic_add(z[0, n], zeros([n], f32))"), False),
    ],
    ids=lambda value: value.splitlines()[6].strip() if isinstance(value, str) else None,
)
def test_only_sums_of_independent_terms_are_split(source, is_split):
    x = np.empty((8192, 64), np.float32)
    module = rewrite(source, x, y=np.empty(64, np.float32), z=np.empty_like(x)).module
    assert len(tile.stages_in(module)) == 1 + is_split


def matmul_operands(m, n, k):
    return np.empty((m, k), bf16), np.empty((k, n), bf16), np.empty((m, n), np.float32)


@pytest.mark.parametrize(
    ("shape", "splits"),
    [
        ((128, 4096, 14336), 4),
        ((16, 256, 4096), 16),
        ((128, 128, 100_000), 16),
        ((1024, 1024, 1024), 1),
        ((16, 6144, 4096), 1),
        ((16, 256, 3072), 1),
    ],
    ids=str,
)
def test_how_many_shares_a_product_gets(shape, splits):
    a, b, c = matmul_operands(*shape)
    assert splits_in(rewrite(MATMUL, a, b, c=c).module) == splits


def test_shares_end_where_tma_needs_no_help():
    kernel = tilec.loads(MATMUL).f.using(target="sm_90a")
    a, b, c = matmul_operands(128, 4096, 14344)
    call = kernel.classify((a, b), {"c": c})
    module = lower(call.instance.module, call.variant)
    assert splits_in(module) == 4
    assert "sm.fetch" in print_ir(module)
    assert "sm.zero_tail" not in print_ir(module)
