"""What `tilec bench` counts, against the formulas."""

import pytest

import tilec
from tilec.cli.inputs import gather_inputs
from tilec.cost import counting
from tilec.cost.roofline import work_of_call
from tilec.dialects.queries import kernels_in


def work_of(kernel, **definitions):
    inputs = gather_inputs(kernel, definitions, {}, seed=0)
    _, instance, binding = kernel._bind((), {**inputs.numbers, **inputs.tensors})
    read_only = {name: array for name, array in inputs.tensors.items() if name not in binding.written}
    work = work_of_call(next(kernels_in(instance.module)), binding.values, read_only)
    return sum(work.operations.values()), work.bytes_read, work.bytes_written, work.is_exact


@pytest.fixture
def example(examples):
    return lambda name: tilec.load(examples / f"{name}.tile")[name]


def test_a_product_counts_each_tensor_once(example):
    assert work_of(example("matmul"), M=100, N=30, K=7) == (42000, 2 * 7 * 130, 6000, True)


@pytest.mark.parametrize(("causal", "pairs"), [(False, 300 * 300), (True, 300 * 301 // 2)])
def test_attention_counts_no_work_past_the_diagonal(example, causal, pairs):
    assert work_of(example("attention"), B=1, H=2, G=1, S=300, causal=causal)[0] == 2 * 4 * pairs * 128


def test_a_scaled_product_counts_as_a_product():
    source = """
kernel scaled(a: f8e4m3[16, 64], s: f8e8m0[16, 2], out c: f32[16, 16]):
    grid:
        c[:, :] = scaled_dot(a[:, :], s[:, :], a[:, :].T, s[:, :].T)
"""
    assert work_of(tilec.loads(source).scaled)[0] == 2 * 16 * 16 * 64


def test_bounds_are_read_from_the_inputs():
    source = """
kernel prefix(x: f32[N], used: i32[2], out y: f32[N]):
    example N = 1000, used = [10, 300]
    for i in range(3):
        grid n in tiles(used[i], size=64):
            if n.number != 1:
                y[n] = x[n]
"""
    elements = 10 + 300 - 64
    assert work_of(tilec.loads(source).prefix) == (0, 4 * elements + 8, 4 * elements, True)


def test_a_loop_that_the_kernel_steers_makes_an_estimate():
    source = """
kernel halve(x: f32[N], out y: f32[N]):
    grid n in tiles(N):
        v = x[n]
        while max(v) > 1:
            v = v / 2
        y[n] = v
"""
    assert work_of(tilec.loads(source).halve, N=10) == (0, 40, 40, False)


def test_too_many_iterations_are_sampled(example, monkeypatch):
    monkeypatch.setattr(counting, "_MOST_ITERATIONS", 2000)
    operations, _, _, is_exact = work_of(example("attention"), B=1, H=16, G=1, S=300, causal=True)
    assert operations == pytest.approx(16 * 2 * 300 * 301 * 128, rel=0.05) and not is_exact
