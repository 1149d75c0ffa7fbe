"""JAX's arrays, on the CPU and on a GPU."""

import numpy as np
import pytest

import tilec

jax = pytest.importorskip("jax")
jnp = jax.numpy
X = np.arange(6, dtype=np.float32)


@pytest.fixture(autouse=True, params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request):
    if request.param not in ("cpu", jax.default_backend()):
        pytest.skip("this JAX has no CUDA")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


@pytest.fixture(params=["eager", "jit"])
def maybe_jit(request):
    return jax.jit if request.param == "jit" else lambda function: function


def test_outputs_are_jax_arrays_on_the_same_device(kernels, maybe_jit):
    x = jnp.asarray(X.reshape(2, 3), jnp.bfloat16)
    y = maybe_jit(lambda x: kernels.add(x.T, x.T + 1, T=jnp.bfloat16))(x)
    assert (y.dtype, y.devices()) == (x.dtype, x.devices()) and (y == 2 * x.T + 1).all()
    assert maybe_jit(kernels.scale)(jnp.zeros(0)).shape == (0,)
    assert np.array_equal(maybe_jit(kernels.rotate4)(jnp.asarray(X)), np.roll(X, -4))


def test_written_tensors_come_back_new_and_the_old_stay(kernels, maybe_jit):
    total, x = jnp.ones(6), jnp.asarray(X)
    after, before = maybe_jit(kernels.tally)(total, x)
    assert np.array_equal(after, X + 1) and (before == 1).all() and (total == 1).all()
    y = maybe_jit(lambda x: kernels.reverse_start(x, 4, y=x))(x)
    assert y.tolist() == [3, 2, 1, 0, 4, 5] and np.array_equal(x, X)


def test_a_call_is_ordered_with_the_work_round_it(kernels, platform, maybe_jit):
    length = 4096 if platform == "gpu" else 16
    step = maybe_jit(lambda x: kernels.add(*[x @ jnp.eye(length)] * 2) / 2 + 1)
    x = jnp.zeros((length, length))
    for _ in range(10):
        x = step(x)
    assert (x == 10).all()


def test_under_scan_vmap_and_a_custom_gradient(kernels):
    rows = jnp.asarray(X.reshape(3, 2))
    total, _ = jax.lax.scan(kernels.tally, jnp.zeros(2), rows)
    assert total.tolist() == [6, 9]
    assert (jax.vmap(kernels.scale)(rows) == 2 * rows).all()
    double = jax.custom_vjp(lambda x: kernels.scale(x))
    double.defvjp(lambda x: (double(x), None), lambda _, dy: (kernels.scale(dy),))
    assert jax.jit(jax.grad(lambda x: double(x).sum()))(rows[0]).tolist() == [2, 2]


def test_errors_are_ours(kernels, platform):
    x, deleted = jnp.asarray(X), jnp.ones(6)
    deleted.delete()
    for fail, message in [
        (lambda: jax.jit(kernels.scale)(x, 2.0), "`by` is f32 and must be a number, not .*Tracer"),
        (lambda: jax.jit(kernels.tally)(x, x[1:]), "axis 0 should be 6"),
        (lambda: kernels.reverse_start(x, 7), "too many"),
        (lambda: kernels.positions(x), "jax_enable_x64"),
        (lambda: kernels.scale(x, y=X.copy()), "`y` must be a JAX array|`y` is on the CPU"),
        (lambda: kernels.scale(deleted), "deleted"),
    ]:
        with pytest.raises(tilec.ArgumentError, match=message):
            fail()
    with jax.enable_x64():
        assert kernels.positions(x).tolist() == list(range(6))
        with pytest.raises(tilec.ExecutionError, match="negative"):
            kernels.positions.using(check=True)(x - 1)


def test_numpy_inputs_may_have_any_strides(kernels, platform):
    if platform == "gpu":
        pytest.skip("NumPy's arrays are on the CPU")
    for view in (X.reshape(2, 3).T, X.reshape(3, 2)[::-1], np.broadcast_to(X[1:3], (3, 2))):
        assert np.array_equal(kernels.add(jnp.ones((3, 2)), view), view + 1)


def test_a_kernel_that_writes_nothing_still_runs(capsys):
    show = tilec.loads("kernel show(x: f32[N]):\n    grid:\n        print(x[1])\n").show
    assert show(jnp.asarray(X)) is None and capsys.readouterr().out == "1.0\n"


def test_the_simulator_takes_arrays_on_the_cpu(kernels, platform):
    if platform == "cpu":
        x = jnp.asarray(X.reshape(2, 3))
        assert (jax.jit(lambda x: kernels.add.using(backend="sim")(X.reshape(2, 3), x))(x) == 2 * x).all()
    else:
        with pytest.raises(tilec.ArgumentError, match="runs on the CPU"):
            kernels.scale.using(backend="sim")(jnp.asarray(X))


def test_a_plain_call_has_a_gradient_but_no_tangent(kernels, maybe_jit):
    x = jnp.asarray(X)
    assert (maybe_jit(jax.grad(lambda x: (kernels.scale(x) + x).sum()))(x) == 3).all()
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(maybe_jit(kernels.scale), (x,), (x,))
    stopped = jax.grad(lambda x: (kernels.scale(jax.lax.stop_gradient(x)) * x).sum())
    assert np.array_equal(maybe_jit(stopped)(x), 2 * X)
