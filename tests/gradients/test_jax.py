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
