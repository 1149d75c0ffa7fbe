"""Chains of reductions over a long axis are spread over the grid, and give what one block would."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.passes.test_split_reductions import blank, data, rewrite
from tilec.cost import capacity
from tilec.dialects import tile

STATISTICS = """
kernel f(x: f32[M, C], out means: f32[C], out variances: f32[C]):
    grid c in tiles(C):
        centre = mean(x[:, c], axis=0)
        means[c] = centre
        variances[c] = mean((x[:, c] - centre) ** 2, axis=0)
"""


@pytest.fixture(autouse=True)
def without_clusters(monkeypatch):
    """They would hold these short rows whole."""
    monkeypatch.setattr(capacity, "largest_cluster", lambda stage: 1)


def run(source, backend, *inputs, **outputs):
    """Gives what each stage does. On `ref`, the stages cut their grids differently."""
    split = rewrite(source, *inputs, **outputs)
    split.run(
        backend, lambda axis: 999 if axis.name.startswith(("chunk", "k")) else 12 - 2 * axis.name.count("_")
    )
    return [stage.attributes["split"].data.does for stage in tile.stages_in(split.module)]


def test_argmax_takes_the_first_of_equals_and_any_nan(backend):
    source = """
kernel f(x: f32[M, N], out y: i64[M]):
    grid m in tiles(M):
        y[m] = argmax(x[m, :], axis=1)
"""
    x, y = data(2, 40_000), blank(2, dtype=np.int64)
    x[0, [20_001, 39_999]], x[1, [30_000, 39_000]] = 9, np.nan
    assert run(source, backend, x, y=y) == ["parts", "parts", "total"]
    np.testing.assert_array_equal(y, [20_001, 30_000])


def test_a_fold_keeps_its_order_and_needs_no_identity(backend):
    source = """
fn after(a, b):
    return a[0] * b[0], a[1] * b[0] + b[1]

kernel f(keep: u32[K, N], x: u32[K, N], out y: u32[N], out p: u32[N]):
    grid n in tiles(N):
        y[n] = reduce(after, (keep[:, n], x[:, n]), axis=0, init=77)[1]
        p[n] = prod(keep[:, n], axis=0)
"""
    keep, x = 2 * data(4100, 8, dtype=np.uint32, low=0) + 1, data(4100, 8, dtype=np.uint32, low=0)
    y, p, expected = np.zeros(8, np.uint32), np.zeros(8, np.uint32), np.zeros(8, np.uint32)
    assert run(source, backend, keep, x, y=y, p=p) == ["parts", "total"]
    for factors, terms in zip(keep, x):
        expected = expected * factors + terms
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(p, keep.prod(axis=0, dtype=np.uint32))


def test_a_loop_that_stores_as_it_sums(backend):
    source = """
kernel f(inout x: i32[N], out y: i32[]):
    grid:
        total = zeros([], i32)
        for k in tiles(N):
            v = x[k]
            x[k] = v + 1
            total += sum(v)
        y[()] = total
"""
    x, y = data(33_000, dtype=np.int32), np.zeros((), np.int32)
    before = x.copy()
    assert run(source, backend, x=x, y=y) == ["parts", "spread"]
    assert y == before.sum()
    np.testing.assert_array_equal(x, before + 1)


def test_a_softmax_in_place(backend):
    source = """
kernel f(inout x: f32[N], inout calls: i32[]):
    grid:
        calls[()] = 5
        e = exp(x[:] - max(x[:]))
        x[:] = e / sum(e)
"""
    x, calls = data(33_000), np.zeros((), np.int32)
    expected = np.exp(x.astype(float)) / np.exp(x.astype(float)).sum()
    assert run(source, backend, x=x, calls=calls) == ["parts", "parts", "spread"]
    np.testing.assert_allclose(x, expected, rtol=2e-6)
    assert calls == 5


@pytest.mark.parametrize("rows", [2100, 4400])
def test_a_variance_reads_once_and_is_as_good_as_two_sweeps(backend, rows):
    x = np.random.default_rng(0).standard_normal((rows, 64)).astype(np.float32)
    x[:, 0] += 1e6
    x[:, 1] = 0.1
    x[:32, 2] += 1e4  # a pivot far from its share's mean
    x[0, 3] = 1e9
    x[:, 4] += np.arange(rows)
    x[:, 5] *= 1e-15
    x[:, 6] = 3e38  # whose sum overflows
    x[5, 7], x[900, 8], x[40, 9], x[41, 9], x[2000, 10], x[1, 11] = (
        np.inf,
        -np.inf,
        np.inf,
        -np.inf,
        np.nan,
        1e30,
    )
    means, variances = blank(64), blank(64)
    assert run(STATISTICS, backend, x, means=means, variances=variances) == ["parts", "total"]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(means, x.mean(axis=0), rtol=1e-4, atol=1e-6)
        exact = ((x.astype(float) - means) ** 2).mean(axis=0).astype(np.float32)
    np.testing.assert_allclose(variances, exact, rtol=2e-6)


def test_many_parts_are_combined_once_for_the_sweep_that_stores(backend):
    source = """
kernel f(x: bf16[M, C], out y: f32[M, C], inout counts: i32[C]):
    grid c in tiles(C):
        centred = x[:, c] - mean(x[:, c], axis=0)
        atomic_add(counts[c], 1)
        y[:, c] = centred * rsqrt(mean(centred * centred, axis=0))
"""
    x, y, counts = data(2100, 70, dtype=ml_dtypes.bfloat16), blank(2100, 70), np.zeros(70, np.int32)
    assert run(source, backend, x, y=y, counts=counts) == ["parts", "total", "spread"]
    x = x.astype(float)
    np.testing.assert_allclose(y, (x - x.mean(axis=0)) / x.std(axis=0), rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(counts, 1)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("for k in tiles(N):; .t = t * 0.5 + sum(x[k])", "each step needs"),
        ("for k in tiles(N):; .t += sum(x[k]) * k.number", "numbers of ranges"),
        ("x[0] = 1; for k in tiles(N):; .t += sum(x[k])", "reads what its stage has written"),
        ("for k in tiles(N):; .t += sum(x[k]); .x[k + 1] = 0", "reads what its stage has written"),
        ("for k in tiles(N):; .x[k + 1] = x[k]", "more than one step"),
        ("for k in tiles(N):; .x[k - k.start] = x[k - k.start] + 1", "more than one step"),
        ("t = x[0]; for k in tiles(N):; .x[k] = x[k] - t", "more than one step"),
        ("for i in range(N):; .t += x[i]", "over a `range`"),
    ],
)
def test_explain_says_why_one_block_has_a_long_loop(body, reason):
    lines = body.replace("; .", "\n" + 12 * " ").replace("; ", "\n" + 8 * " ")
    head = "kernel f(inout x: f32[N], out y: f32[]):\n    grid:\n        t = 0.0\n"
    f = tilec.loads(f"{head}        {lines}\n        y[()] = t").f.using(target="sm_90a")
    (launch,) = f.explain(np.empty(100_000, np.float32)).launches
    assert (launch.blocks, launch.split.does) == (launch.cluster, "whole")
    assert reason in launch.split.why_whole
