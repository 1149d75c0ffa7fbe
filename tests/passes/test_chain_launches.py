"""Launches that start beside the one before."""

import dataclasses
import re

import numpy as np
import pytest

import tilec
from tests.passes.test_tile_shapes import BF16
from tilec.passes.sm import chain_launches

LAYERS = """
kernel layers(inout x: bf16[M, K], w: bf16[L, K, K]):
    temp t: bf16[M, K]
    grid m in tiles(M), n in tiles(K):
        x[m, n] -= 1
    for l in range(L):
        grid m in tiles(M), n in tiles(K):
            acc = zeros([m, n], f32)
            for k in tiles(K):
                acc += x[m, k] @ w[l, n, k].T
            t[m, n] = acc
        grid m in tiles(M), n in tiles(K):
            x[m, n] = t[m, K - 1 - n.index] + 1
"""


@pytest.fixture(scope="module")
def layers():
    return tilec.loads(LAYERS).layers.using(target="sm_90a")


def check(kernel, rows, width, count):
    """Each weight permutes the columns, so the answer is exact."""
    dice = np.random.default_rng(width)
    x, orders = dice.integers(-9, 9, (rows, width)), [dice.permutation(width) for _ in range(count)]
    got = (x + 1).astype(BF16)
    kernel(got, np.eye(width, dtype=BF16)[orders])
    for order in orders:
        x = x[:, order][:, ::-1] + 1
    np.testing.assert_array_equal(got, x)


def test_a_chain_on_the_simulator(layers):
    check(layers.using(backend="sim"), 3, 136, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 29])
def test_a_long_chain_on_the_gpu(layers, rows):
    check(layers.using(backend="gpu"), rows, 2056, 40)


def test_only_products_of_few_rows_are_chained(layers):
    x, w = np.zeros((4096, 1024), BF16), np.zeros((2, 1024, 1024), BF16)
    assert "launch_dependents" not in layers.compile(x, w).ptx
    chained = layers.compile(x[:4], w)
    assert "launch_dependents" in chained.ptx and "$fetched" in chained.ptx
    assert "evict_first" in chained.ptx and "evict_first" not in layers.compile(x, w).ptx


@pytest.mark.parametrize(
    ("source", "pattern", "cause"),
    [
        ("y[n] = x[n]", "griddepcontrol.wait;", "a read of `x` while the launch before"),
        ("y[n] = 1", "griddepcontrol.wait;", "a write to global memory while the launch before"),
        ("y[n] = 1", r"(?s)griddepcontrol.wait;.*(?=ret;)", "ends without waiting"),
    ],
)
def test_the_simulator_reports_a_missing_wait(source, pattern, cause):
    kernels = tilec.loads(f"kernel f(x: f32[8], out y: f32[8]):\n    grid n in tiles(8): {source}\n")
    kernel, x = kernels.f.using(backend="sim", target="sm_90a"), np.zeros(8, np.float32)
    built = kernel.compile(x)
    instance, variant = kernel.specialize((x,), {})
    instance.adopt(variant, dataclasses.replace(built, ptx=re.sub(pattern, "", built.ptx)))
    with pytest.raises(tilec.ExecutionError, match=cause):
        kernel(x)


@pytest.mark.parametrize(
    ("rule", "wrong", "source", "tensor"),
    [
        ("_follows_a_launch", lambda *_: True, re.sub(r".*\n.*-= 1\n", "", LAYERS), "w"),
        ("written_tensors", lambda _: set(), LAYERS, "x"),
    ],
    ids=["by the first launch", "of what the call writes"],
)
def test_the_simulator_reports_an_early_fetch(monkeypatch, rule, wrong, source, tensor):
    monkeypatch.setattr(chain_launches, rule, wrong)
    kernel = tilec.loads(source).layers.using(backend="sim", target="sm_90a")
    with pytest.raises(tilec.ExecutionError, match=f"a read of `{tensor}` while the launch before"):
        kernel(np.ones((3, 136), BF16), np.eye(136, dtype=BF16)[None])
