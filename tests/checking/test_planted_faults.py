"""What the check catches that `compare`'s formula lets through, and which right answers it spares."""

import numpy as np
import pytest

import tilec
from tilec.api.inputs import complete_inputs
from tilec.checking.accuracy import measure
from tilec.checking.judging import Judge
from tilec.comparing import coarsest_type, compare

ATTENTION = """
kernel k(q: bf16[32, 64], k: bf16[S, 64], v: bf16[S, 64], out y: bf16[32, 64]):
    example S = 1000
    grid:
        top, total, acc = full([32], -inf, f32), zeros([32], f32), zeros([32, 64], f32)
        for n in tiles(S):
            s = q[:, :] @ k[n, :].T * 0.03125
            s = where(n.index[None, :] < 990, s, -inf)
            new_top = maximum(top, max(s, axis=1))
            p, keep = exp(s - new_top[:, None]), exp(top - new_top)
            total = total * keep + sum(p, axis=1)
            acc = acc * keep[:, None] + p.to(bf16) @ v[n, :]
            top = new_top
        y[:, :] = acc / total[:, None]
"""
TWO_PRODUCTS = """
kernel k(x: bf16[32, K], w: bf16[K, 32], v: bf16[32, 32], out y: f32[32, 32]):
    example K = 1024
    grid:
        acc = zeros([32, 32], f32)
        for k in tiles(K, size=128):
            acc = acc + x[:, k] @ w[k, :]
        y[:, :] = acc.to(bf16) @ v[:, :]
"""
FP8_BLOCKS = """
kernel k(x: f32[16, 1024], w: f8e4m3[1024, 16], out y: f32[16, 16]):
    grid:
        acc = zeros([16, 16], f32)
        for k in tiles(1024, size=64):
            scale = max(abs(x[:, k]), axis=1, keepdims=True) / 448
            acc += ((x[:, k] / scale).to(f8e4m3) @ w[k, :]) * scale
        y[:, :] = acc
"""
SOFTMAX = """
kernel k(x: f32[8, 100], out y: f32[8, 100]):
    grid:
        e = exp(x[:, :] - max(x[:, :], axis=1, keepdims=True))
        y[:, :] = e / sum(e, axis=1, keepdims=True)
"""
FAULTS = {
    "a dropped last term": (TWO_PRODUCTS, "tiles(K,", "tiles(K - 1,"),
    "a scale off by 1%": (ATTENTION, "acc / total", "1.01 * acc / total"),
    "an accumulator in bf16": (
        TWO_PRODUCTS,
        "acc + x[:, k] @ w[k, :]",
        "(acc + x[:, k] @ w[k, :]).to(bf16) * 1",
    ),
    "a mask off by one": (ATTENTION, "< 990", "<= 990"),
    "a wrong scale for one fp8 block": (
        FP8_BLOCKS,
        ") * scale",
        ") * scale * (1.25 if k.number == 3 else 1)",
    ),
    "fp8 of the wrong kind": (FP8_BLOCKS, "scale).to(f8e4m3)", "scale).to(f8e5m2)"),
    "a rough constant in f32": (
        SOFTMAX,
        "e = exp(x[:, :] - max(x[:, :], axis=1, keepdims=True))",
        "e = exp2(x[:, :] * 1.44266)",
    ),
}


def judge_of(source, **arguments):
    kernel = tilec.loads(source).k
    inputs = complete_inputs(kernel, arguments, 0)
    expected = inputs.run(kernel)
    return Judge(inputs, expected, "sim"), inputs, expected


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_the_formula_passes_is_caught(fault):
    source, right, wrong = FAULTS[fault]
    judge, inputs, expected = judge_of(source)
    got = inputs.run(tilec.loads(source.replace(right, wrong)).k)
    assert compare(got["y"], expected["y"], coarsest_type(inputs.instance.module))
    assert "elements differ" in judge.difference(got)


@pytest.mark.parametrize(
    "source", [ATTENTION, TWO_PRODUCTS, FP8_BLOCKS, SOFTMAX], ids=["attention", "products", "fp8", "softmax"]
)
@pytest.mark.parametrize("on", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_kernels_without_a_fault_pass(source, on):
    kernel = tilec.loads(source).k
    inputs = complete_inputs(kernel, {}, 0)
    assert Judge(inputs, inputs.run(kernel), on).difference(inputs.run(kernel.using(backend=on))) is None


def test_a_long_sum_keeps_the_formula_where_its_bound_is_wide():
    source = "kernel k(x: f32[200000], out y: f32[]):\n    grid:\n        y[()] = sum(x[:])\n"
    judge, inputs, expected = judge_of(source)
    got = {"y": np.asarray(expected["y"] * np.float32(1.001))}
    assert measure(tilec.loads(source).k, **inputs.arguments)["y"].judge(got["y"])
    assert judge.difference(got)


def test_small_differences_of_large_terms_are_spared():
    judge, inputs, expected = judge_of("""
kernel k(x: f32[64, 100], out y: f32[64]):
    grid:
        y[:] = sum(x[:, :] - mean(x[:, :], axis=1, keepdims=True), axis=1)
""")
    x = inputs.tensors["x"]
    right = (x - x.mean(1, keepdims=True)).sum(1)
    assert not compare(right, expected["y"])
    assert judge.difference({"y": right}) is None
    assert judge.difference({"y": right + np.float32(1e-3)})


def test_a_flipped_comparison_is_spared_where_it_is_close():
    x = np.linspace(0, 5, 100, dtype=np.float32)
    x[7] = 10 / 3
    source = "kernel k(x: f32[100], out y: bool[100]):\n    grid:\n        y[:] = x[:] * 0.3 > 1\n"
    judge, _, expected = judge_of(source, x=x)
    assert judge.difference({"y": expected["y"] ^ (np.arange(100) == 7)}) is None
    assert judge.difference({"y": expected["y"] ^ (np.arange(100) == 8)})


@pytest.mark.parametrize(
    "value", ["(x[:] * 0.3).bitcast(i32) & 0xFF0000", "1 if sum(x[:] * 0.3 - x[:] / 3 * 0.9) > 0 else 2"]
)
def test_nothing_is_spared_because_the_analysis_cannot_follow_it(value):
    judge, _, expected = judge_of(
        f"kernel k(x: f32[100], out y: i32[100]):\n    grid:\n        y[:] = {value}\n"
    )
    assert judge.difference({"y": expected["y"] + (np.arange(100) == 7).astype(np.int32)})
