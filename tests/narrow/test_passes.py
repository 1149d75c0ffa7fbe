"""The passes that make narrow numbers fast, on kernels that no example has."""

import numpy as np
import pytest

from tests.narrow.formats import E4M3, random_nvfp4

BANDED = """
    kernel banded(
        a: f8e4m3[M, K], b: f8e4m3[2, N, K], rows: f32[cdiv(K, 128), M], columns: f32[cdiv(K, 128), N],
        stops: i32[cdiv(M, 256)], out c: f32[2, M, N],
    ):
        grid m in tiles(M, size=256), n in tiles(N, size=32):
            first, second = zeros([m, n], f32), full([m, n], 1, f32)
            for k in tiles(stops[m.number], size=128):
                first += rows[k.number, m, None] * (a[m, k] @ b[0, n, k].T) * columns[k.number, None, n]
                second += maximum(a[m, k] @ b[1, n, k].T, 0)
            c[0, m, n], c[1, m, n] = first, second
"""


@pytest.mark.parametrize("target", ["sm_90a"])
def test_products_added_in_bands(kernel, target):
    """Loops of no trips, of one, and of more than a ring has slots; one ends inside the tensors."""
    rng, stops = np.random.default_rng(0), np.int32([0, 1200, 128, 0, 1280])
    a, b = rng.integers(-2, 3, (1100, 1280)), rng.integers(-2, 3, (2, 64, 1280))
    rows, columns = (rng.integers(1, 5, (10, length)).astype(np.float32) for length in (1100, 64))
    arguments = a.astype(E4M3), b.astype(E4M3), rows, columns, stops
    seen = np.where(np.arange(1280) < stops.repeat(256)[:1100, None], a, 0).astype(float)
    steps = np.stack([seen[:, k : k + 128] @ b[..., k : k + 128].swapaxes(1, 2) for k in range(0, 1280, 128)])
    first, second = kernel(BANDED)(*arguments)
    np.testing.assert_array_equal(first, (steps[:, 0] * rows[:, :, None] * columns[:, None]).sum(0))
    np.testing.assert_array_equal(second, 1 + np.maximum(steps[:, 1], 0).sum(0))
    assert "mbarrier.test_wait" in kernel(BANDED).compile(*arguments).ptx


def test_reshapes_and_repeats_beside_a_product_and_a_transpose(kernel):
    rng = np.random.default_rng(0)
    a, b, scales = (rng.integers(-4, 5, shape) for shape in ((70, 32), (32, 128), (70, 8)))
    tops, turned, counted = kernel("""
        kernel regrouped(
            a: f16[M, 32], b: f16[32, 128], scales: f32[M, 8],
            out tops: f32[M, 8], out turned: f32[M, 128], out counted: i64[4, 8],
        ):
            grid m in tiles(M):
                blocks = reshape(a[m, :] @ b[:, :] * repeat(scales[m, :], 16, axis=1), [m, 8, 16])
                tops[m, :] = max(blocks, axis=2)
                turned[m, :] = reshape(transpose(blocks, [0, 2, 1]), [m, 128])
            grid:
                counted[:, :] = repeat(reshape(arange(16), [2, 8]), 2, axis=0)
    """)(a.astype(np.float16), b.astype(np.float16), scales.astype(np.float32))
    blocks = (a @ b * scales.repeat(16, 1)).reshape(70, 8, 16)
    np.testing.assert_array_equal(tops, blocks.max(2))
    np.testing.assert_array_equal(turned, blocks.swapaxes(1, 2).reshape(70, 128))
    np.testing.assert_array_equal(counted, np.arange(16).reshape(2, 8).repeat(2, 0))


def test_interleaved_operands_with_a_short_last_step(kernel):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, shape).astype(np.int8) for shape in ((70, 80), (80, 48)))
    c = kernel("""
        kernel decoded(a: i8[M, K], b: i8[K, N], out c: f32[M, N]):
            grid m in tiles(M), n in tiles(N):
                acc = zeros([m, n], f32)
                for k in tiles(K):
                    acc += (a[m, k] + 1).to(bf16) @ (b[k, n] - 1).to(bf16)
                c[m, n] = acc
    """)(a, b)
    np.testing.assert_array_equal(c, (a + 1.0) @ (b - 1.0))


def test_padded_ranges_serve_as_slices_do(kernel):
    """The range of a ends with the tensor, and that of b inside it."""
    rng = np.random.default_rng(0)
    (*a, x), (*b, w) = random_nvfp4(rng, 20, 160), random_nvfp4(rng, 24, 192)
    c = kernel("""
        kernel padded(a: u8[M, K], sa: f8e4m3[M, S], b: u8[N, L], sb: f8e4m3[N, T], out c: f32[M, 2, N]):
            grid m in tiles(M), n in tiles(N):
                acc, total = zeros([m, n], f32), zeros([n], f32)
                for k in tiles(K, size=32):
                    x, w = pad(a[m, k], axis=1).bitcast(f4e2m1), pad(b[n, k], axis=1).bitcast(f4e2m1)
                    j = 4 * k.number
                    acc += scaled_dot(x, sa[m, j : j + 4], w.T, sb[n, j : j + 4].T)
                    total += sum(w * repeat(sb[n, j : j + 4], 16, axis=1), axis=1)
                c[m, 0, n], c[m, 1, n] = acc, total[None, :]
    """)(*a, *b)
    np.testing.assert_allclose(c[:, 0], x @ w[:, :160].T, atol=1e-4)
    np.testing.assert_allclose(c[0, 1], w[:, :160].sum(1), atol=1e-4)
