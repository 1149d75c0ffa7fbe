"""Stencils and convolutions, against NumPy's sliding windows."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.gallery.harness import assert_close, bf16, exact, normal


def patches_of(x, rows, columns):
    """[B, H, W, C] to [B, H, W, C, rows, columns], padded with zeros."""
    padded = np.pad(exact(x), [(0, 0), (rows // 2,) * 2, (columns // 2,) * 2, (0, 0)])
    return sliding_window_view(padded, (rows, columns), axis=(1, 2))


def convolved(x, w):
    return np.einsum("bhwcrs,rscf->bhwf", patches_of(x, *w.shape[:2]), exact(w), optimize=True)


def test_grayscale(gallery, random):
    image = random.integers(0, 256, (*gallery.sizes((37, 131), (1080, 1920)), 3), np.uint8)
    expected = np.floor(exact(image) @ [299, 587, 114] / 1000 + 0.5)
    np.testing.assert_array_equal(gallery("grayscale")(image), expected)


def test_box_blur(gallery, random):
    image = normal(random, *gallery.sizes((19, 67), (481, 643)))
    windows = sliding_window_view(np.pad(exact(image), 2, constant_values=np.nan), (5, 5))
    assert_close(gallery("blur", "box_blur")(image, RADIUS=2), np.nanmean(windows, axis=(2, 3)))


def test_gaussian_blur(gallery, random):
    image = normal(random, *gallery.sizes((19, 67), (481, 643)))
    i, j = np.mgrid[-4:5, -4:5]
    weights = np.exp(-(i * i + j * j) / (2 * 2.5**2))
    windows = sliding_window_view(np.pad(exact(image), 4, mode="edge"), (9, 9))
    expected = np.einsum("hwij,ij->hw", windows, weights / weights.sum())
    assert_close(gallery("blur", "gaussian_blur")(image, sigma=2.5), expected)


def test_conv1d(gallery, random):
    x, taps = (normal(random, length) for length in gallery.sizes((3001, 7), (1_000_003, 127)))
    assert_close(gallery("conv1d")(x, taps), np.correlate(*exact(x, taps), "valid"))


@pytest.mark.parametrize(("stride", "window"), [(1, (3, 3)), (2, (1, 5))])
def test_conv2d(gallery, random, stride, window):
    *shape, filters = gallery.sizes((2, 7, 9, 19, 21), (5, 27, 29, 72, 136))
    x, w = normal(random, *shape, dtype=bf16), normal(random, *window, shape[-1], filters, dtype=bf16)
    assert_close(gallery("conv2d")(x, w, STRIDE=stride), convolved(x, w)[:, ::stride, ::stride])


def test_conv2d_by_rows(gallery, random):
    *shape, filters = gallery.sizes((1, 3, 67, 24, 40), (3, 27, 131, 72, 136))
    x, w = normal(random, *shape, dtype=bf16), normal(random, 3, 3, shape[-1], filters, dtype=bf16)
    assert_close(gallery("conv2d", "conv2d_by_rows")(x, w), convolved(x, w))


def test_conv2d_backward(gallery, random):
    *shape, filters = gallery.sizes((1, 6, 8, 16, 24), (5, 28, 30, 72, 136))
    x, w = normal(random, *shape, dtype=bf16), normal(random, 3, 3, shape[-1], filters, dtype=bf16)
    spread = np.zeros((*shape[:-1], filters), bf16)
    spread[:, ::2, ::2] = dy = normal(random, *spread[:, ::2, ::2].shape, dtype=bf16)
    dx = gallery("conv2d_backward", "conv2d_data_gradient")(dy, w, STRIDE=2)
    assert_close(dx, convolved(spread, w[::-1, ::-1].swapaxes(2, 3)))
    dw = gallery("conv2d_backward", "conv2d_weight_gradient")(x, dy, STRIDE=2)
    assert_close(dw, np.einsum("bhwcrs,bhwf->rscf", patches_of(x, 3, 3), exact(spread), optimize=True))


def test_im2col(gallery, random):
    x = normal(random, *gallery.sizes((2, 5, 7, 11), (5, 27, 29, 72)), dtype=bf16)
    expected = np.moveaxis(patches_of(x, 3, 5), 3, 5).reshape(-1, 15 * x.shape[-1])
    np.testing.assert_array_equal(exact(gallery("im2col")(x, S=5)), expected)


def test_depthwise_conv2d(gallery, random):
    x = normal(random, *gallery.sizes((2, 7, 9, 19), (5, 27, 29, 136)), dtype=bf16)
    w = normal(random, 3, 5, x.shape[-1], dtype=bf16)
    expected = np.einsum("bhwcrs,rsc->bhwc", patches_of(x, 3, 5), exact(w))
    assert_close(gallery("depthwise_conv2d")(x, w), expected)
