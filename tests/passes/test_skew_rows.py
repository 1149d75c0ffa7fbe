"""Rows at every alignment, with sentinels round them. Small integers are exact."""

import numpy as np
import pytest

from tilec.hardware.targets import Target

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


@pytest.fixture(autouse=True)
def one_multiprocessor(monkeypatch):
    """A few rows are then shared out as very many would be."""
    monkeypatch.setattr(Target, "multiprocessors", 1)


def view(rows, columns, pitch, offset, dtype):
    whole = np.full(rows * pitch + 16, 99, dtype)
    return whole, whole[offset : offset + rows * pitch].reshape(rows, pitch)[:, :columns]


@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "weights", "pitch", "offset"),
    [
        (70, 65, np.float16, np.float16, 65, 0),  # short runs
        (37, 767, np.float16, np.float16, 767, 1),
        (9, 1026, np.float16, np.float16, 1026, 0),
        (9, 1024, np.float16, np.float16, 1025, 0),  # no padding, but misaligned
        (5, 4201, np.float16, np.float16, 4201, 0),
        (5, 4201, np.float16, np.float32, 4208, 1),  # input and output differ in alignment
        (5, 5117, np.int8, np.int8, 5117, 0),
        (5, 5119, np.float16, np.float16, 5119, 0),
        (5, 33001, np.float16, np.float16, 33003, 3),
    ],
)
def test_every_alignment(kernel, backend, rows, columns, dtype, weights, pitch, offset):
    rng = np.random.default_rng(columns)
    _, x = view(rows, columns, pitch, 0, dtype)
    around_y, y = view(rows, columns, columns + offset % 2 * 2, offset, dtype)
    x[...], w = (
        rng.integers(-4, 5, x.shape),
        rng.integers(-4, 5, columns + 1).astype(weights)[offset % 2 :][:columns],
    )
    f, positions = kernel(SOURCE), np.arange(columns)
    assert "$misaligned" in f.compile(x, w, y=y).ptx
    _, top, total = f(x, w, y=y)
    wide = x.astype(np.int64)
    np.testing.assert_array_equal(y, wide - (wide + 9).min(axis=1, keepdims=True) + w + positions % 3)
    np.testing.assert_array_equal(top, np.where(wide > 3, positions, -1).max(axis=1))
    np.testing.assert_array_equal(total, wide.sum(axis=1) + 5)
    assert np.count_nonzero(around_y == 99) == around_y.size - y.size


@pytest.mark.parametrize("columns", [13, 1025, 1039, 2047])
def test_each_range_of_a_loop_has_its_own_ends(kernel, backend, columns):
    f = kernel("""
        kernel f(x: f16[M, N], out y: f16[M, N], out z: f16[M, N], out total: f32[M]):
            grid m in tiles(M, size=4):
                seen = zeros([m], f32)
                for n in tiles(N, size=1024):
                    seen += sum(x[m, n] * (n.index % 5)[None, :], axis=1)
                    y[m, n], z[m, n] = x[m, n] + 1, x[m, n] - 1
                total[m] = seen
    """)
    x = np.random.default_rng(columns).integers(-4, 5, (9, columns)).astype(np.float16)
    (around_y, y), (around_z, z) = (view(9, columns, columns + more, more, np.float16) for more in (0, 3))
    assert "$misaligned" in f.compile(x, y=y, z=z).ptx
    total = f(x, y=y, z=z)[2]
    np.testing.assert_array_equal([y, z], [x + 1, x - 1])
    np.testing.assert_array_equal(total, x.astype(np.int64) @ (np.arange(columns) % 5))
    assert np.count_nonzero(around_y != 99) == np.count_nonzero(around_z != 99) == x.size


@pytest.mark.parametrize("other", [5119, 5120])
def test_another_extent_with_the_same_room_loses_nothing(kernel, other):
    f = kernel(f"""
        kernel f(x: f16[M, N], out y: f32[M]):
            grid m in range(M):
                y[m] = sum(x[m, :]) + sum(arange({other}) // 5000)
    """)
    np.testing.assert_array_equal(f(np.ones((4, 5001), np.float16)), 5001 + other - 5000)
