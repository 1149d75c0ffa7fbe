"""Stencils against `ref`. Small integers are exact, and NaN lies round each view."""

import numpy as np
import pytest

from tilec.cost import tunables

BLUR = """
kernel f[T = f32, R = 5](x: T[H, W], w: f32[R, R], out y: T[H, W]):
    grid i in tiles(H), j in tiles(W):
        total = zeros([i, j], f32)
        for r in range(R):
            for s in range(R):
                total += w[r, s] * x[i + r - R // 2, j + s - R // 2]
        y[i, j] = total
"""
CLAMPED = """
kernel f[T = f32](x: T[H, W], out y: T[H, W]):
    grid i in tiles(1, H), j in tiles(1, W):
        total = zeros([i, j], f32)
        for d in range(-2, 3):
            total += x[clip(i.index + d, 0, H - 1), j] - 2 * x[i, clip(j.index + d, 0, W - 1)]
        y[i, j] = total
"""
DEPTHWISE = """
kernel f(x: f16[H, W, C], w: f16[C, 4], out y: f16[H, W, C]):
    grid i in tiles(H), j in tiles(W), c in tiles(C):
        total = zeros([i, j, c], f32)
        for r in range(2):
            for s in range(2):
                total += x[i - r, j + s, c] * w[c, 2 * r + s]
        y[i, j, c] = total
"""
SLIDING = """
kernel f(x: f32[N], w: f32[K], out y: f32[N - K + 1]):
    grid n in tiles(N - K + 1):
        total = zeros([n], f32)
        for k in range(K):
            total += (w[k] + 1) * x[n + k]
        y[n] = total
"""
PIXELS = """
kernel f(x: u8[H, W, 3], out y: u8[H, W]):
    grid i in tiles(H), j in tiles(W):
        y[i, j] = x[i, j, 0] + 2 * x[i, j, 1] + 5 * x[i, j + 1, 2]
"""


@pytest.fixture
def target():
    return "sm_90a"


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(tunables, "FULL_WAVES", 0)


def numbers(*shape, dtype=np.float32, margin=0):
    whole = np.full((*shape[:-1], shape[-1] + margin), np.nan if margin else 0).astype(dtype)
    view = whole[..., : shape[-1]]
    view[...] = np.random.default_rng(shape).integers(0, 5, shape)
    return view


def agrees(f, *arguments, shape=None):
    """Gives the PTX."""
    got, expected = (np.zeros(shape or arguments[0].shape, arguments[0].dtype) for _ in range(2))
    f(*arguments, y=got)
    f.using(backend="ref")(*arguments, y=expected)
    np.testing.assert_array_equal(got, expected)
    return f.compile(*arguments, y=got).ptx


def test_a_thread_loads_its_window_once_and_sums_by_fmas(kernel):
    ptx = agrees(kernel(BLUR), numbers(19, 144), numbers(5, 5))
    assert (ptx.count("ld.global.v4"), ptx.count("ld.global.v2"), ptx.count("st.global.v4")) == (8, 16, 4)
    assert ptx.count("fma.rn.f32") == 25 * 16


@pytest.mark.parametrize(
    ("width", "margin", "dtype", "side"),
    [(75, 0, np.float32, 3), (141, 3, np.float32, 3), (80, 0, np.float16, 3), (48, 0, np.float32, 9)],
)
def test_any_width_type_and_radius(kernel, width, margin, dtype, side):
    agrees(kernel(BLUR), numbers(11, width, dtype=dtype, margin=margin), numbers(side, side))


def test_edges_that_repeat_and_a_grid_that_starts_within(kernel):
    assert "$narrow" in agrees(kernel(CLAMPED), numbers(13, 528))


def test_channels_last(kernel):
    agrees(kernel(DEPTHWISE), numbers(5, 7, 48, dtype=np.float16), numbers(48, 4, dtype=np.float16))


@pytest.mark.parametrize("taps", [1, 9, 21])
def test_trips_past_the_end_of_a_loop_do_not_count(kernel, taps):
    assert "st.global.v4" in agrees(kernel(SLIDING), numbers(1303), numbers(taps), shape=(1304 - taps,))


@pytest.mark.parametrize("view", [np.s_[:, :80], np.s_[:, :77], np.s_[:, 1:81], np.s_[:, ::2]], ids=str)
def test_interleaved_pixels_move_together_where_they_can(kernel, view):
    x = numbers(9, 160, 3, dtype=np.uint8)[view]
    ptx = agrees(kernel(PIXELS), x, shape=x.shape[:2])
    assert "ld.global.v4" in ptx or x.shape[1] % 16


@pytest.mark.parametrize("taps", [9, 11])
def test_a_filter_too_large_to_unroll_takes_some_rows_at_a_time(kernel, taps):
    agrees(kernel(BLUR), numbers(12, 37), numbers(taps, taps))
