"""The error analysis holds every right answer, on awkward numbers, and yet decides most of them."""

import functools

import numpy as np
import pytest

import tilec
from tilec.checking.accuracy import measure
from tilec.reference import SECOND_TILING

SHAPE = (8, 32)
SPECIAL = [0, -0.0, 1, -1, 0.5, 2, 3, np.inf, -np.inf, np.nan, 1e-40, -1e-45, 3e38, -3e38, 65520, 1e-30, 1e20]
DATA = {
    "normal": lambda random: random.normal(size=SHAPE),
    "whole": lambda random: random.integers(-9, 10, SHAPE),
    "large": lambda random: random.normal(size=SHAPE) * 1e4,
    "constant": lambda random: np.broadcast_to(random.normal(size=(SHAPE[0], 1)), SHAPE),
    "wide": lambda random: random.normal(size=SHAPE) * 10.0 ** random.uniform(-44, 37, SHAPE),
    "special": lambda random: random.choice(SPECIAL, SHAPE),
}
EXPRESSIONS = [
    *(f"{f}(a)" for f in ("exp", "exp2", "sin", "cos", "tanh", "sigmoid", "erf", "log", "log1p", "rsqrt")),
    *(
        f"{f}(a * b + 0.1)"
        for f in ("exp", "sin", "cos", "tanh", "erf", "log2", "sqrt", "floor", "round", "abs")
    ),
    *(
        f"(a * 0.3).to({t})"
        for t in ("f16", "bf16", "tf32", "f8e4m3", "f8e5m2", "f4e2m1", "i8", "u32", "bool")
    ),
    *(f"{f}(a * b, axis=1, keepdims=True)" for f in ("sum", "mean", "max", "min", "argmax", "prod")),
    *(f"a {operator} b" for operator in ("/", "**", "//", "%")),
    *(f"(a * 1.1) {operator} (b + 0.3)" for operator in ("/", "**", "//", "%", "<", "==", "-")),
    *(f"{x} + b" for x in ("a / b", "sqrt(a)", "rsqrt(a)", "log2(a)", "exp2(a)", "a ** 5", "a ** -2")),
    "sqrt(a * a - b * b)",
    "where(a * 0.1 > b / 10, a, b * 3)",
    "sqrt(maximum(a * 0.1, b / 10) - a * 0.1)",
    "(a * 0.7).to(i32) * 3 - (b * 0.1).to(i32) // 2",
    "(a * 0.3).bitcast(i32) >> 23",
    "abs(a * 0.3).to(f8e8m0)",
    "cumsum(a * b, axis=1, reverse=True)",
    "scan(compose, (sigmoid(a), b), axis=1)[1]",
    "reduce(compose, (sigmoid(a), b), axis=1, keepdims=True)[1]",
    "sort(a * b)",
    "argsort(a * 0.1 + b / 10, descending=True)",
    "take_along_axis(a, (b * 0.7).to(i32), 1)",
    "exp(a * b - max(a * b, axis=1, keepdims=True))",
    "sqrt(mean((a - mean(a, axis=1, keepdims=True)) ** 2, axis=1, keepdims=True))",
    "(a @ b.T) @ a",
    "(a.to(tf32) @ b.to(tf32).T).to(bf16) @ a.to(bf16)",
    "exp(a @ b.T * 0.1).to(f16) @ a.to(f16)",
    "(a.to(f8e4m3) @ b.to(f8e5m2).T) @ a",
    "((a * 0.7).to(i8) @ b.to(i8).T).to(f32) @ a",
    "a.to(f64) * b / 3 + a",
    "randn(7, arange(32)) * a + rand(7, arange(32))",
    "a if sum(a * 0.1) > 0 else b",
]


@functools.cache
def kernel_of(expression):
    return tilec.loads(f"""
fn compose(f, g):
    return f[0] * g[0], f[1] * g[0] + g[1]

kernel k(x: f32[8, 32], y: f32[8, 32], out z: f32[8, 32]):
    grid:
        a, b = x[:, :], y[:, :]
        z[:, :] = {expression}
""").k


def inputs(data, seed=0):
    random = np.random.default_rng(seed)
    return [np.array(DATA[data](random), np.float32) for _ in range(2)]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_ref_lies_within_the_bounds(expression):
    for data in DATA:
        bound = measure(kernel_of(expression), *inputs(data))["z"]
        assert bound.holds(bound.reference).all(), data
        assert data != "normal" or bound.decided > 0.9


@pytest.mark.parametrize("on", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("expression", [x for x in EXPRESSIONS if " @ " in x or x.endswith(" + b")])
def test_compiled_products_and_quick_forms_lie_within_them(expression, on):
    kernel = kernel_of(expression)
    compiled = kernel.using(backend=on)
    for data in DATA:
        found = measure(kernel, *inputs(data))["z"].judge(compiled(*inputs(data)))
        assert found, f"{data}: {found}"


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("step", ["total + sum(x[n])", "(total + sum(x[n])).to(T).to(f32)"])
def test_a_running_sum_is_within_them_at_any_tiling(dtype, step):
    kernel = tilec.loads(f"""
kernel k[T = {dtype}](x: f32[N], out y: f32[], out z: f32[] = 0):
    grid:
        total = 0.0
        for n in tiles(N):
            total = {step}
        y[()] = total
    grid n in tiles(N):
        atomic_add(z[()], sum(x[n]))
""").k
    for x in (np.full(1000, 0.1), np.array([1e30, *[1] * 998, -1e30])):
        bounds = measure(kernel, x.astype(np.float32))
        y, z = kernel.using(tile_size=SECOND_TILING)(x.astype(np.float32))
        assert bounds["y"].holds(y) and bounds["z"].holds(z)
