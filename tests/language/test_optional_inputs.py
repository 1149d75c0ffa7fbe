"""`bias: T[N] = None`, by each way of calling a kernel."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilec
from tests.frontend.harness import refusal

SHIFT = """
kernel shift[T = f32](x: T[N], bias: T[N] = None, table: T[K] = None, out y: T[N]):
    example N = 5, K = 3
    grid n in tiles(N):
        v = x[n] if bias is None else x[n] + bias[n]
        if table is not None:
            v *= table[K - 1]
        y[n] = v
"""
X, BIAS = np.arange(5, dtype=np.float32), np.full(5, 10, np.float32)


def test_given_left_out_and_none_in_turn(kernel):
    shift = kernel(SHIFT)
    for _ in range(2):
        assert_array_equal(shift(X), X)
        assert_array_equal(shift(X, BIAS), X + 10)
        assert_array_equal(shift(X, None), X)
        assert_array_equal(shift(X, bias=None, table=X[:3]), 2 * X)


def test_a_kernel_passes_its_own_on():
    caller = (
        "kernel twice(x: f32[N], b: f32[N] = None, out y: f32[N]):\n shift(shift(shift(x), b), b, x, y=y)"
    )
    twice = tilec.loads(SHIFT + caller).twice
    assert_array_equal(twice(X), 4 * X)
    assert_array_equal(twice(X, BIAS), 4 * (X + 20))


def test_a_torch_operator_and_its_gradient():
    torch = pytest.importorskip("torch")
    backward = """
kernel back(dy: f32[N], bias: f32[N] = None, out dx: f32[N], out dbias: f32[N]):
    grid n in tiles(N):
        dx[n], dbias[n] = dy[n], dy[n]
"""
    kernels = tilec.loads(SHIFT + backward)
    shift = kernels.shift.as_torch_op(backward=kernels.back)
    x, bias = (torch.tensor(values, requires_grad=True) for values in (X, BIAS))
    y = shift(x) + shift(x, bias) + shift(x, None, torch.ones(2))
    y.sum().backward()
    assert y.tolist() == (3 * X + 10).tolist()
    assert (x.grad.tolist(), bias.grad.tolist()) == ([3] * 5, [1] * 5)
    assert shift(x.to("meta"), bias.to("meta")).shape == (5,)


@pytest.mark.parametrize(
    ("parameter", "value", "message"),
    [
        ("b: f32[K] = None", "b[0]", "`None` cannot be indexed"),
        ("b: f32[K] = None", "K", "an input that is left out"),
        ("b: f32[K] = None", "b is y", "only tests for `None`"),
        ("inout b: f32[K] = None", "0", "can be optional"),
        ("b: f32 = None", "0", "can be optional"),
    ],
)
def test_misuse(parameter, value, message):
    assert message in refusal(f"kernel k({parameter}, out y: f32[]):\n grid:\n  y[()] = {value}").message
