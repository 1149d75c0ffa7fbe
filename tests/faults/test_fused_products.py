"""A product is fused into a sum only where no exact cancellation is lost."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilec
from tests.language.test_arithmetic import table_kernel

CANCELLING = {
    "sqrt(a * a - b * b)": 0,
    "a * b - a * b": 0,
    "a * b + (-a) * b": 0,
    "(a * 0.7 + (a - b)) - a * 0.7": 0,
    "a * 0.3 - b * 0.3": 0,
}


def inexact(*shape, dtype=np.float32):
    return np.random.default_rng(0).uniform(1, 1000, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_equal_products_cancel(kernel, dtype):
    a = inexact(200, dtype=dtype)
    for row, (text, right) in zip(kernel(table_kernel(CANCELLING))(a, a.copy()), CANCELLING.items()):
        assert_array_equal(row, right, text)


@pytest.mark.parametrize(
    ("function", "right"),
    [("exp(@)", 1), ("sqrt(@)", 0), ("log(@)", -np.inf), ("1 / (@)", np.inf), ("@ == 0", 1), ("ceil(@)", 0)],
)
def test_a_product_less_its_stored_rounding_is_0(kernel, function, right):
    a = inexact(200) * np.float32(1e28)
    (got,) = kernel(table_kernel([function.replace("@", "a * 0.3 - b")]))(a, a * np.float32(0.3))
    assert_array_equal(got, right)


@pytest.mark.parametrize("length", [100, 70_000])
def test_a_product_less_its_maximum_is_0_there(kernel, length):
    x = inexact(2, length)
    y = kernel("""
        kernel shifted(x: f32[M, N], c: f32, out y: f32[M, N]):
            grid m in tiles(M):
                y[m, :] = x[m, :] * c - max(x[m, :] * c, axis=1, keepdims=True)
    """)(x, 0.3)
    scaled = x * np.float32(0.3)
    assert_array_equal(y, scaled - scaled.max(axis=1, keepdims=True))


def test_a_product_has_one_value_in_two_stages(kernel):
    x = inexact(3, 300)
    y = kernel("""
        kernel shifted(x: f32[M, N], c: f32, out y: f32[M, N]):
            temp top: f32[N]
            grid n in tiles(N):
                top[n] = max(c * x[:, n], axis=0)
            grid i in range(M):
                y[i, :] = x[i, :] * c - top[:]
    """)(x, 0.3)
    scaled = x * np.float32(0.3)
    assert_array_equal(y, scaled - scaled.max(axis=0))


def test_opposite_terms_of_a_sum_cancel_before_a_root(kernel):
    a = np.repeat(inexact(4, 1), 1024, axis=1)
    b = a * np.resize(np.float32([1, -1]), 1024)
    a[:, 2:] = 0
    y = kernel("""
        kernel root(a: f32[M, 1024], b: f32[M, 1024], out y: f32[M]):
            grid m in tiles(M):
                y[m] = sqrt(sum(a[m, :] * b[m, :], axis=1))
    """)(a, b)
    assert_array_equal(y, 0)


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_harmless_product_is_fused(kernel):
    a, b = inexact(2, 200)
    (got,) = kernel(table_kernel(["b - a * a"]))(a, b)
    assert_array_equal(got, (b - a.astype(np.float64) * a).astype(np.float32))


@pytest.mark.parametrize(
    "name", ["layer_norm", "cross_entropy", "gelu", "dense", "attention", "adamw", "rope"]
)
def test_ptxas_is_left_nothing_to_fuse(examples, name, target):
    ptx = tilec.load(examples / f"{name}.tile")[name].compile(target=target).ptx
    assert set(re.findall(r"\s(?:add|sub|mul|mad|fma)(\S*)\.b?f(?:16|32|64)", ptx)) == {".rn"}
