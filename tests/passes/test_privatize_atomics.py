"""Atomics give NumPy's answer on copies in shared memory, and those that need the tensor itself keep it."""

import numpy as np
import pytest

import tilec
from tests.passes.rewritten import surrounded
from tilec.compiler import lower
from tilec.dialects import sm
from tilec.passes.rewriting import ops_in

HISTOGRAM = """
kernel f[T = u8](x: T[N], inout counts: i32[B]):
    grid n in tiles(N):
        atomic_add(counts[x[n]], 1)
"""


def copies_in(f, *arguments):
    instance, variant = f.specialize(arguments, {})
    return [
        sm.shared_of(op.result).shape for op in ops_in(lower(instance.module, variant), sm.PrivateCopiesOp)
    ]


@pytest.mark.parametrize(
    ("dtype", "length", "bins", "shape"),
    [(np.uint8, 40_000, 256, (256, 32)), (np.int16, 5003, 11, (16, 32)), (np.int64, 33_000, 3000, (3072, 4))],
)
def test_a_histogram_drops_what_is_outside(kernel, dtype, length, bins, shape):
    f, random = kernel(HISTOGRAM), np.random.default_rng(bins)
    x = np.where(random.random(length) < 0.3, 7, random.integers(-9, bins + 9, length)).astype(dtype)
    counts = surrounded(np.arange(bins, dtype=np.int32))
    assert copies_in(f, x, counts) == [shape]
    f(x, counts)
    expected = np.bincount(x[(x >= 0) & (x.astype(int) < bins)], minlength=bins)
    np.testing.assert_array_equal(counts, expected + np.arange(bins))
    assert (counts.base[:8] == 99).all() and (counts.base[-8:] == 99).all()


def test_weights_extremes_and_two_axes(kernel):
    f = kernel("""
        kernel f(i: i32[N], j: u8[N], w: f32[N], inout sums: f32[A, 5], inout top: f32[A], inout low: i64[A]):
            grid n in tiles(N):
                atomic_add(sums[i[n], j[n]], w[n], where=w[n] != 2)
                atomic_max(top[i[n]], w[n])
                atomic_min(low[i[n]], n.index - 7)
    """)
    random = np.random.default_rng(0)
    i, j = random.integers(1, 20, 3000).astype(np.int32), random.integers(0, 5, 3000).astype(np.uint8)
    w = random.integers(-9, 4, 3000).astype(np.float32)
    w[5], w[i == 3] = np.nan, -4
    ours = [np.full((20, 5), -0.0, np.float32), np.full(20, -6, np.float32), np.full(20, 50, np.int64)]
    sums, tops, lows = (x.copy() for x in ours)
    assert len(copies_in(f, i, j, w, *ours)) == 3
    f(i, j, w, *ours)
    with np.errstate(invalid="ignore"):
        np.add.at(sums, (i[w != 2], j[w != 2]), w[w != 2])
        np.maximum.at(tops, i, w)
    np.minimum.at(lows, i, np.arange(3000) - 7)
    for found, expected in zip(ours, (sums, tops, lows)):
        np.testing.assert_array_equal(found, expected)
    assert np.signbit(ours[0][0]).all()


def test_rows_are_added_to_their_labels(kernel):
    f = kernel("""
        kernel f(label: i32[N], x: f64[N, D], inout sums: f64[K, D]):
            grid n in tiles(N):
                atomic_add(sums[label[n], :], x[n, :])
    """)
    random = np.random.default_rng(1)
    label, x = random.integers(0, 6, 300).astype(np.int32), random.integers(-9, 9, (300, 12)).astype(float)
    sums = np.zeros((6, 12))
    assert copies_in(f, label, x, sums)
    f(label, x, sums)
    np.testing.assert_array_equal(sums, (label == np.arange(6)[:, None]) @ x)


@pytest.mark.parametrize(
    ("body", "length", "bins"),
    [
        ("x[n] = atomic_add(counts[x[n]], 1)", 50_000, 256),
        ("atomic_add(counts[x[n]], 1); atomic_max(counts[x[n] + 128], 1)", 50_000, 256),
        ("atomic_add(counts[0], sum(x[n]))", 50_000, 256),
        ("atomic_add(counts[x[n]], 1)", 1000, 1000),
        ("atomic_add(counts[x[n]], 1)", 5_000_000, 70_000),
    ],
)
def test_what_stays_in_global_memory(body, length, bins):
    lines = body.replace("; ", "\n        ")
    f = tilec.loads(
        f"kernel f(inout x: i32[N], inout counts: i32[B]):\n    grid n in tiles(N):\n        {lines}"
    ).f
    assert not copies_in(f.using(target="sm_90a"), np.empty(length, np.int32), np.empty(bins, np.int32))


def test_a_flag_stays_in_global_memory():
    f = tilec.loads("""
kernel f(x: i32[N], inout flag: i32[1]):
    grid n in tiles(N):
        atomic_max(flag[x[n] * 0], 1, where=x[n] < 0)
""").f
    assert not copies_in(f.using(target="sm_90a"), np.empty(50_000, np.int32), np.empty(1, np.int32))
