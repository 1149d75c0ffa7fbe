"""Matrix products, against NumPy in f64."""

import numpy as np

from tests.gallery.harness import assert_close, bf16, exact, gelu, normal
from tilec import dtypes


def test_gemv(gallery, random):
    rows, columns = gallery.sizes((13, 1031), (1001, 14344))
    a, x = normal(random, rows, columns, dtype=bf16), normal(random, columns, dtype=bf16)
    assert_close(gallery("gemv")(a, x), exact(a) @ exact(x))


def test_matmul_bias_relu(gallery, random):
    m, k, n = gallery.sizes((67, 75, 131), (1001, 520, 1048))
    x, w = normal(random, m, k, dtype=bf16), normal(random, k, n, dtype=bf16)
    bias = normal(random, n, dtype=bf16, scale=10)
    assert_close(gallery("matmul_bias_relu")(x, w, bias), np.maximum(exact(x) @ exact(w) + exact(bias), 0))


def test_split_k_matmul(gallery, random):
    m, k, n = gallery.sizes((19, 603, 37), (67, 20_008, 264))  # at 603, the last splits get nothing
    a, b = normal(random, m, k, dtype=bf16), normal(random, k, n, dtype=bf16)
    assert_close(gallery("split_k_matmul")(a, b), exact(a) @ exact(b))


def test_int8_matmul(gallery, random):
    m, k, n = gallery.sizes((67, 147, 35), (1001, 528, 1048))
    x, w = (random.integers(-128, 128, (rows, k), np.int8) for rows in (m, n))
    x_scale, w_scale = normal(random, m), normal(random, n)
    expected = (exact(x) * x_scale[:, None]) @ (exact(w) * w_scale[:, None]).T
    assert_close(gallery("int8_matmul")(x, w, x_scale, w_scale, T="f32"), expected)


def test_linear_backward(gallery, random):
    m, k, n = gallery.sizes((67, 35, 131), (2001, 520, 1048))
    inputs = [normal(random, *shape, dtype=bf16) for shape in [(m, n), (m, k), (k, n)]]
    dy, x, w = exact(*inputs)
    for got, expected in zip(
        gallery("linear_backward")(*inputs), [dy @ w.T, x.T @ dy, dy.sum(0)], strict=True
    ):
        assert_close(got, expected)


def test_mlp(gallery, random):
    m, d, h = gallery.sizes((67, 64, 139), (2001, 128, 520))
    inputs = [normal(random, *shape, dtype=np.float16, scale=0.4) for shape in [(m, d), (d, h), (h,), (h, d)]]
    x, w_in, bias, w_out = exact(*inputs)
    assert_close(gallery("mlp")(*inputs), gelu(x @ w_in + bias) @ w_out, dtypes.f16)
