"""Interleaved pixels and points against `ref`, through `unroll-channels` and `interleave-stores`."""

import numpy as np
import pytest

from tilec.cost import tunables

BLUR = """
kernel f[T = u8, C = 3](x: T[H, W, C], out y: T[H, W, C]):
    grid i in tiles(H), j in tiles(W):
        total = zeros([i, j, C], i32)
        for r in range(2):
            total += (x[i + r, j - 1, :] + 2 * x[i + r, j, :]).to(i32)
        y[i, j, :] = total + arange(C)
"""
COLOURS = """
kernel f(x: u8[H, W, 3], out y: u8[H, W, 3]):
    grid i in tiles(H), j in tiles(W):
        pixels = x[i, j, :]
        mixed = sum(pixels[:, :, None, :] * array([[1, 2, 3], [0, 1, 0], [4, 0, 1]], i32), axis=3)
        blue = pixels[:, :, 2][:, :, None]
        y[i, j, :] = mixed + pixels[:, :, 1:4] + max(pixels, axis=2, keepdims=True) * blue
"""
REVERSED = """
kernel f(x: u8[H, W, 3], out y: u8[H, W, 3]):
    grid i in tiles(H), j in tiles(W):
        for c in unroll(3):
            y[i, j + 16, 2 - c] = x[i, j, c]
"""
BODIES = """
kernel f(x: f32[N, 3], out y: f32[N, 3]):
    grid i in tiles(N):
        pull = zeros([i, 3], f32)
        for j in tiles(N):
            apart = x[None, j, :] - x[i, None, :]
            pull += sum(apart * sum(apart * apart, axis=2, keepdims=True), axis=1)
        y[i, :] = pull
"""


@pytest.fixture
def target():
    return "sm_90a"


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


def agrees(f, shape, view=np.s_[:], dtype=np.uint8):
    """Gives the PTX. Nothing outside the view may change."""
    x = np.random.default_rng(0).integers(0, 5, shape).astype(dtype)
    got, expected = np.full_like(x, 99), np.full_like(x, 99)
    f(x[view], y=got[view])
    f.using(backend="ref")(x[view], y=expected[view])
    np.testing.assert_array_equal(got, expected)
    return f.compile(x[view], y=got[view]).ptx


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(tunables, "FULL_WAVES", 0)


@pytest.mark.parametrize("view", [np.s_[:, :77], np.s_[:, 1:78], np.s_[:, :154:2]], ids=str)
def test_whole_pixels_are_stored_together_where_they_can_be(kernel, view):
    ptx = agrees(kernel(BLUR), (5, 160, 3), view)
    assert "st.global.v" in ptx and "ld.global.v" in ptx


@pytest.mark.parametrize(
    ("dtype", "channels"), [(np.float32, 3), pytest.param(np.float16, 2, marks=pytest.mark.gpu)]
)
def test_other_types_and_counts(kernel, dtype, channels):
    assert "st.global.v4" in agrees(kernel(BLUR), (5, 80, channels), dtype=dtype)


@pytest.mark.parametrize("source", [COLOURS, REVERSED], ids=["colours", "reversed"])
def test_channels_are_mixed_sliced_and_stored_in_any_order(kernel, source):
    ptx = agrees(kernel(source), (5, 80, 3))
    assert "st.global.v" in ptx and ".shared" not in ptx.replace(".extern .shared", "")


def test_points_that_a_loop_carries(kernel):
    agrees(kernel(BODIES), (70, 3), dtype=np.float32)
