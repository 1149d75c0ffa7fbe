"""The first examples, against NumPy in f64, at both tilings."""

import math

import ml_dtypes
import numpy as np
import pytest

from tilec import reference
from tilec.dialects.types import Axis
from tilec.frontend import load_file

pytestmark = pytest.mark.parametrize("tiling", [reference.FIRST_TILING, reference.SECOND_TILING])


def inputs(*shapes):
    random = np.random.default_rng(0)
    return [(random.standard_normal(shape) + 0.25).astype(ml_dtypes.bfloat16) for shape in shapes]


def check(path, tiling, arrays, sizes, exact, **constants):
    module, signature = load_file(path).build(path.stem, constants)
    result = np.full(exact.shape, np.nan, ml_dtypes.bfloat16)
    arguments = [*arrays, result, *(sizes[name] for name in signature.sizes)]
    reference.run(module, arguments, tiling, unwritten=[signature.parameters[-1].name])
    np.testing.assert_allclose(
        result.astype(np.float64), exact, rtol=2**-7, atol=2**-7 * np.abs(exact).max(initial=0)
    )


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@pytest.mark.parametrize(("m", "k", "n"), [(130, 75, 33), (1, 1, 1), (0, 16, 16), (16, 0, 16)])
def test_matmul(examples, tiling, m, k, n):
    a, b = inputs((m, k), (k, n))
    check(
        examples / "matmul.tile", tiling, [a, b], {"M": m, "K": k, "N": n}, a.astype(float) @ b.astype(float)
    )


def test_softmax(examples, tiling):
    (x,) = inputs((40, 301))
    check(examples / "softmax.tile", tiling, [x], {"M": 40, "N": 301}, softmax(x.astype(float)), T="bf16")


@pytest.mark.parametrize("causal", [False, True])
def test_attention(examples, tiling, causal):
    arrays = inputs((1, 4, 131, 16), (1, 2, 131, 16), (1, 2, 131, 16))
    q, k, v = (np.repeat(x.astype(float), 4 // x.shape[1], axis=1) for x in arrays)
    scores = np.where(np.tri(131, dtype=bool) | (not causal), q @ k.mT / 4, -np.inf)
    sizes = {"B": 1, "H": 4, "G": 2, "S": 131}
    check(examples / "attention.tile", tiling, arrays, sizes, softmax(scores) @ v, D=16, causal=causal)


def test_dense(examples, tiling):
    arrays = inputs((40, 9), (9, 50), (50,))
    x, w, bias = (array.astype(float) for array in arrays)
    h = x @ w + bias
    exact = 0.5 * h * (1 + np.vectorize(math.erf)(h / math.sqrt(2)))
    check(examples / "dense.tile", tiling, arrays, {"M": 40, "K": 9, "N": 50}, exact)


def test_tilings_are_positive_and_the_second_is_odd_and_unequal(tiling):
    sizes = [tiling(Axis(name)) for name in ("m", "n", "k", "i", "j")]
    assert len(set(sizes)) == (5 if tiling is reference.SECOND_TILING else 1)
    assert all(size % 2 == (tiling is reference.SECOND_TILING) for size in sizes)
