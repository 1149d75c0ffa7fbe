"""Derived gradients under `jax.grad`."""

import numpy as np
import pytest

import tilec

jax = pytest.importorskip("jax")
jnp = jax.numpy


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def assert_close(ours, theirs):
    for got, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=2e-3, atol=2e-3)


def test_saved_values_under_jit_and_vmap(kernels):
    def gradients(attend):
        return jax.jit(jax.grad(lambda *x: jnp.sin(jax.vmap(attend)(*x)).sum(), (0, 1, 2)))(
            *normal(3, 2, 5, 4)
        )

    with jax.default_matmul_precision("highest"):
        assert_close(gradients(kernels.attend), gradients(lambda q, k, v: jax.nn.softmax(q @ k.T) @ v))


def test_one_input_one_output_and_a_second_derivative(kernels):
    x, w = normal(3, 5), normal(5)
    first = jax.grad(lambda x: kernels.gain(x, w, by=2, POWER=3)[0].sum())
    assert_close(first(x), 6 * x * x * w)
    assert_close(jax.grad(lambda x: first(x).sum())(x), 12 * x * w)


def test_what_has_no_derivative_fails_only_when_a_gradient_arrives(kernels):
    x = normal(4)
    gradient, y = jax.grad(lambda x: (x.sum(), kernels.mangle(x)), has_aux=True)(x)
    assert_close((gradient, y), (jnp.ones(4), x))
    with pytest.raises(tilec.CompileError, match=r"(?s)`mangle`, which has no derivative.*atomic_exchange"):
        jax.grad(lambda x: kernels.mangle(x).sum())(x)
    with pytest.raises(tilec.Error, match="inout"):
        jax.grad(lambda x: kernels.bump(x, x)[1].sum())(x)


def test_saved_positions_need_no_64_bit_mode():
    best = tilec.loads(
        "kernel best(x: f32[M, K], w: f32[K, 8], out y: f32[M, 2]):\n"
        "    grid m in tiles(M):\n"
        "        at = topk(x[m, :] @ w[:, :], 2)[1]\n"
        "        y[m, :] = sin(x[m, 0, None] * w[0, at])"
    ).best

    def plain(x, w):
        return jnp.sin(x[:, :1] * w[0, jax.lax.top_k(x @ w, 2)[1]])

    def gradients(f):
        first = jax.grad(lambda x, w: jax.vmap(f, (0, None))(x, w).sum(), (0, 1))
        return first(x, w), jax.jit(first)(x, w), jax.grad(lambda x: first(x, w)[0].sum())(x)

    x, w = normal(2, 5, 9), normal(9, 8)
    assert best.grad().forward.declaration.parameters[-1].name == "saved_at"
    assert_close(gradients(best), gradients(plain))
