"""Rows at every alignment, with sentinels round them. Small integers are exact."""

import numpy as np
import pytest

SOURCE = """
kernel f[T = f16, W = f16](x: T[M, N], w: W[N], out y: T[M, N], out top: i64[M], out total: f32[M]):
    grid m in tiles(M):
        rows = x[m, :].to(f32)
        y[m, :] = rows - min(rows + 9, axis=1, keepdims=True) + w[None, :] + (arange(N) % 3)[None, :]
        top[m] = max(where(rows > 3, arange(N)[None, :], -1), axis=1)
        total[m] = sum(rows + (arange(N) < 5)[None, :], axis=1)
"""


@pytest.fixture
def target():
    return "sm_90a"


@pytest.mark.parametrize(
    ("columns", "dtype", "weights", "pitch", "offset"),
    [
        (4201, np.float16, np.float16, 4201, 0),
        (4201, np.float16, np.float32, 4208, 1),  # input and output differ in alignment
        (5117, np.int8, np.int8, 5117, 0),  # the longest that leaves room to shift
        (5119, np.float16, np.float16, 5119, 0),
        (33001, np.float16, np.float16, 33003, 3),
    ],
)
def test_every_alignment(kernel, backend, columns, dtype, weights, pitch, offset):
    rng = np.random.default_rng(columns)

    def view(pitch, offset):
        whole = np.full(5 * pitch + 16, 99, dtype)
        return whole, whole[offset : offset + 5 * pitch].reshape(5, pitch)[:, :columns]

    (_, x), (around_y, y) = view(pitch, 0), view(columns + offset % 2 * 2, offset)
    x[...], w = (
        rng.integers(-4, 5, x.shape),
        rng.integers(-4, 5, columns + 1).astype(weights)[offset % 2 :][:columns],
    )
    f, positions = kernel(SOURCE), np.arange(columns)
    assert "prmt.b32" in f.compile(x, w, y=y).ptx and "$stored" in f.compile(x, w, y=y).ptx
    _, top, total = f(x, w, y=y)
    wide = x.astype(np.int64)
    np.testing.assert_array_equal(y, wide - (wide + 9).min(axis=1, keepdims=True) + w + positions % 3)
    np.testing.assert_array_equal(top, np.where(wide > 3, positions, -1).max(axis=1))
    np.testing.assert_array_equal(total, wide.sum(axis=1) + 5)
    assert np.count_nonzero(around_y == 99) == around_y.size - y.size


@pytest.mark.parametrize("other", [5119, 5120])
def test_another_extent_with_the_same_room_loses_nothing(kernel, other):
    f = kernel(f"""
        kernel f(x: f16[M, N], out y: f32[M]):
            grid m in range(M):
                y[m] = sum(x[m, :]) + sum(arange({other}) // 5000)
    """)
    np.testing.assert_array_equal(f(np.ones((4, 5001), np.float16)), 5001 + other - 5000)
