"""Activations, statistics and rearrangements, against NumPy."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.frontend.harness import evaluate, refusal, same

ON_ROWS = {
    "softplus(t)": lambda x: np.logaddexp(0, x),
    "silu(t)": lambda x: x / (1 + np.exp(-x)),
    "gelu(t)": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    'gelu(t, approximate="tanh")': lambda x: x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2,
    "softmax(t)": lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
    "logsumexp(t, axis=1)[:, None]": lambda x: np.log(np.exp(x).sum(1, keepdims=True)),
    "var(t, axis=1, keepdims=True)": lambda x: x.var(1, keepdims=True),
    "std(t, axis=1, ddof=1)[:, None]": lambda x: x.std(1, ddof=1, keepdims=True),
    "cumprod(t, axis=1)": lambda x: x.cumprod(1),
    "flip(t, 1)": lambda x: x[:, ::-1],
    "roll(t, -N - 3, 1)": lambda x: np.roll(x, -3, 1),
    "tril(t, m.start + 1)": lambda x: np.tril(x, 1),
    "triu(t, m.start)": np.triu,
}


def test_on_rows(kernel):
    rows = "".join(f"  y[{i}, m, :] = {expression}\n" for i, expression in enumerate(ON_ROWS))
    head = f"kernel k(x: f32[M, N], out y: f32[{len(ON_ROWS)}, M, N]):\n grid m in tiles(M, size=4):\n"
    x = np.random.default_rng(0).normal(0, 2, (7, 21)).astype(np.float32)
    for found, (text, exact) in zip(kernel(f"{head}  t = x[m, :]\n{rows}")(x), ON_ROWS.items()):
        assert_allclose(
            found, np.broadcast_to(exact(x.astype(np.float64)), x.shape), 1e-5, 1e-6, err_msg=text
        )


def test_a_short_range_flips_and_rolls_within_itself(kernel):
    source = "kernel k(inout x: i32[N]):\n grid n in tiles(N, size=8):\n  x[n] = roll(flip(x[n]), 1)"
    kernel(source)(x := np.arange(11, dtype=np.int32))
    assert x.tolist() == [0, 7, 6, 5, 4, 3, 2, 1, 8, 10, 9]


def test_searchsorted_in_a_tile_and_in_a_tensor(kernel):
    search = kernel("""
        kernel k(a: f32[K], v: f32[N], out left: i64[N], out right: i64[N]):
            grid n in tiles(N):
                left[n], right[n] = searchsorted(a[:], v[n]), searchsorted(a, v[n], side="right")
    """)
    v = np.float32([-np.inf, *np.arange(-1, 9, 0.5), np.inf, np.nan])
    for a in (np.float32([0, 1, 1, 1, 2, 5, 7, 7, np.inf, np.nan, np.nan]), np.float32([])):
        assert_array_equal(search(a, v), [np.searchsorted(a, v, side) for side in ("left", "right")])


def test_defaults_and_edges():
    x = np.arange(24, dtype=np.int8).reshape(2, 3, 4)
    same(evaluate("flip(x)", x=x), np.flip(x), "i8")
    same(evaluate("roll(x, 5)", x=x), np.roll(x, 5), "i8")
    same(evaluate("roll(x, (1, -1), (2, 1))", x=x), np.roll(x, (1, -1), (2, 1)))
    same(evaluate("tril(x > 2, -1)", x=x), np.tril(x > 2, -1), "bool")
    same(evaluate("searchsorted(x[0, 1], 6)", x=x), 2)
    assert_allclose(evaluate("var(x)", x=x.astype(np.float64)), x.var(), 1e-15)
    edges = np.float32([[-np.inf, -np.inf], [np.inf, 0], [1e30, -1e30], [np.nan, 0]])
    same(evaluate("logsumexp(x, axis=1)", x=edges), edges[:, 0])
    same(evaluate("softplus(x)", x=edges[:3, 0]), np.maximum(edges[:3, 0], 0))


def test_a_users_own_hides_the_built_in_one():
    same(evaluate("gelu(x) + var", "fn gelu(x):\n return 2 * x\nconst var = 1", x=np.int32([3])), [7])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("softmax(x[:, :], axis=2)", "has no axis 2"),
        ("gelu(x[:, :], approximate=True)", 'must be "none" or "tanh"'),
        ("roll(x[:, :], 1)", "needs `axis=`"),
        ("roll(x[:, :], (1, 2), 0)", "one for each axis"),
        ("tril(x[0, :])", "needs two axes"),
        ("searchsorted(x, 1)", "of rank 1"),
    ],
)
def test_misuse(value, message):
    error = refusal(f"kernel k(inout x: f32[N, 4]):\n grid:\n  t = {value}")
    assert message in error.message and error.place.line == 3
