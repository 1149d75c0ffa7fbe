"""Elementwise kernels, sums, scans and sorts, against NumPy."""

import numpy as np
import pytest

from tests.gallery.harness import assert_close, bf16, exact, gelu, normal


def test_vector_add(gallery, random):
    a, b = normal(random, 2, gallery.sizes(5003, 3_000_017))
    np.testing.assert_array_equal(gallery("vector_add")(a, b), a + b)


def test_saxpy(gallery, random):
    x, y = normal(random, 2, gallery.sizes(5003, 3_000_017))
    expected = -1.5 * exact(x) + y
    gallery("saxpy")(-1.5, x, y)
    assert_close(y, expected)


def test_absolute_difference(gallery, random):
    a, b = random.integers(0, 256, (2, *gallery.sizes((37, 131), (1080, 1920))), np.uint8)
    np.testing.assert_array_equal(gallery("absolute_difference")(a, b), np.maximum(a, b) - np.minimum(a, b))


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(gallery, random, approximate):
    x = normal(random, gallery.sizes(3001, 300_007), scale=2)  # in f32, where the two forms differ
    v = exact(x)
    expected = v / (1 + np.exp(-np.sqrt(8 / np.pi) * (v + 0.044715 * v**3))) if approximate else gelu(v)
    assert_close(gallery("gelu")(x, approximate=approximate), expected)


@pytest.mark.parametrize("dtype", [np.float32, bf16])
def test_transpose(gallery, random, dtype):
    x = normal(random, *gallery.sizes((67, 131), (1000, 2056)), dtype=dtype)
    np.testing.assert_array_equal(gallery("transpose")(x), x.T)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_sum(gallery, random, dtype):
    x = normal(random, gallery.sizes(20_011, 5_000_011), dtype=dtype, scale=20)
    assert_close(gallery("sum", "total")(x), exact(x).sum())


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_prefix_sum(gallery, random, dtype):
    x = normal(random, gallery.sizes(9001, 5_000_011), dtype=dtype, scale=20)
    assert_close(gallery("prefix_sum")(x), exact(x).cumsum())


def test_histogram_drops_values_outside_its_bins(gallery, random):
    x = random.integers(-5, 60, gallery.sizes(5003, 1_000_003), np.int32)
    expected = np.bincount(x[(x >= 0) & (x < 50)], minlength=50)
    np.testing.assert_array_equal(gallery("histogram")(x, bins=50), expected)


def test_sort(gallery, random):
    x = normal(random, gallery.sizes(2501, 3_000_007))
    x[[3, 1500, 2200, 2300, 2400]] = np.nan, np.inf, -np.inf, np.nan, x[0]
    np.testing.assert_array_equal(gallery("sort", "sort_vector")(x), np.sort(x))


def test_nearest_neighbours(gallery, random):
    # Whole coordinates make the squares exact, so equal distances are equal, and the earlier point wins.
    queries, points = (
        random.integers(-9, 10, (count, 3)).astype(np.float32)
        for count in gallery.sizes((5, 301), (1001, 3001))
    )
    all_distances = np.linalg.norm(exact(queries)[:, None] - points, axis=2)
    distances, neighbours = gallery("nearest_neighbours")(queries, points, K=5)
    np.testing.assert_array_equal(neighbours, np.argsort(all_distances, kind="stable")[:, :5])
    assert_close(distances, np.sort(all_distances)[:, :5])
