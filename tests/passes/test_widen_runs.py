"""Iterations that share a block give what each would alone."""

import ml_dtypes
import numpy as np
import pytest

from tests.passes.rewritten import Rewritten, surrounded
from tilec.dialects import tile
from tilec.passes.rewriting import ops_in
from tilec.passes.tile.simplify import Simplify
from tilec.passes.tile.specialize import Specialize
from tilec.passes.tile.widen_runs import WidenRuns


def widened(source, *inputs, **outputs):
    """And the iterations that the last axis of the grid has left."""
    rewritten = Rewritten(source, [Specialize(), Simplify(), WidenRuns()], *inputs, **outputs)
    return rewritten, tile.constant_of(ops_in(rewritten.module, tile.GridOp)[-1].count)


@pytest.mark.parametrize(("pixels", "channels", "left"), [(300, 24, 1), (1100, 320, 2), (100, 24, 1)])
def test_group_norm(backend, pixels, channels, left):
    source = f"""
kernel f[G = {channels // 10 if left > 1 else 8}](x: bf16[B, P, C], weight: f32[C], out y: f32[B, P, C]):
    width = C // G
    grid b in range(B), g in range(G):
        v = x[b, :, g * width : (g + 1) * width]
        centred = v - mean(v)
        scale = weight[g * width : (g + 1) * width] * rsqrt(mean(centred * centred))
        y[b, :, g * width : (g + 1) * width] = centred * scale
"""
    random, shape = np.random.default_rng(0), (2 // left, pixels, channels)
    x = (random.standard_normal(shape) + np.arange(channels)).astype(ml_dtypes.bfloat16)
    weight, y = random.standard_normal(channels).astype(np.float32), np.empty(shape, np.float32)
    rewritten, iterations = widened(source, x, weight, y=y)
    assert iterations == left
    rewritten.run(backend)
    groups = x.astype(float).reshape(shape[0], pixels, -1, 10 if left > 1 else 3)
    normal = (groups - groups.mean((1, 3), keepdims=True)) / groups.std((1, 3), keepdims=True)
    np.testing.assert_allclose(y, normal.reshape(shape) * weight, rtol=1e-4, atol=1e-4)


def test_what_an_iteration_has_once_and_what_all_have_alike(backend):
    source = """
kernel f(x: i32[P, 31], taps: i32[5], by: i32[6], inout tops: i32[6], out first: i64[6], out z: i32[5, 6]):
    grid g in range(6):
        v = x[:, 1 + 5 * g : 6 + 5 * g] * taps[:] + by[g] * arange(5) + arange(P)[:, None] % 2
        tops[g] += max(v) - g
        first[g] = argmax(v)
        z[:, g] = sum(v, axis=0)
"""
    random = np.random.default_rng(1)
    x, taps, shifts = (random.integers(-99, 99, shape).astype(np.int32) for shape in ((260, 31), 5, 6))
    tops, first, z = np.ones(6, np.int32), np.empty(6, np.int64), np.empty((5, 6), np.int32)
    rewritten, iterations = widened(source, surrounded(x), taps, shifts, tops=tops, first=first, z=z)
    assert iterations == 1
    rewritten.run(backend)
    v = (
        x[:, 1:].reshape(260, 6, 5) * taps
        + shifts[:, None] * np.arange(5)
        + np.arange(260)[:, None, None] % 2
    )
    np.testing.assert_array_equal(tops, 1 + v.max((0, 2)) - np.arange(6))
    np.testing.assert_array_equal(first, v.transpose(1, 0, 2).reshape(6, -1).argmax(1))
    np.testing.assert_array_equal(z, v.sum(0).T)


@pytest.mark.parametrize(
    "total",
    [
        "sum(x[:, 11 * g : 11 * g + 10])",
        "sum(x[:9, 10 * g : 10 * g + 10])",
        "sum(max(x[:, 10 * g : 10 * g + 10], axis=1))",
        "sum(cumsum(x[:, 10 * g : 10 * g + 10], axis=1))",
        "sum(x[:, 40 * g : 40 * g + 40])",
    ],
)
def test_what_keeps_its_iterations(total):
    source = f"kernel f(x: f32[P, 320], out y: f32[8]):\n    grid g in range(8):\n        y[g] = {total}"
    assert widened(source, np.empty((1000, 320), np.float32), y=np.empty(8, np.float32))[1] == 8


def test_an_atomic_that_is_alike_in_all_iterations_happens_in_each(backend):
    source = """
kernel f(x: i32[P, 30], inout y: i32[6], inout count: i32[1]):
    grid g in range(6):
        y[g] = sum(x[:, 5 * g : 5 * g + 5])
        atomic_add(count[0], 1)
"""
    y, count = np.zeros(6, np.int32), np.zeros(1, np.int32)
    widened(source, np.ones((300, 30), np.int32), y=y, count=count)[0].run(backend)
    assert (y.tolist(), count[0]) == ([1500] * 6, 6)


def test_a_width_whose_class_has_one_value():
    source = """
kernel f(x: f16[P, C], out y: f16[P, C]):
    width = C // 32
    grid g in range(32):
        v = x[:, g * width : (g + 1) * width]
        y[:, g * width : (g + 1) * width] = v - mean(v)
"""
    x = np.zeros((300, 256), np.float16)
    assert widened(source, x, y=x.copy())[1] == 1
