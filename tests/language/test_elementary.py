"""The functions of elementary.tile and double.tile. The bounds are those of docs/language.md."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilec
from tests.frontend.harness import evaluate, refusal, same
from tests.language.test_arithmetic import every_pair, table_kernel
from tilec.checking.accuracy import measure
from tilec.reference.bounds.elementary import ULPS, ULPS_IN_F64
from tilec.reference.functions import FUNCTIONS

BOUNDS = {
    np.float32: ULPS | {"tan": 7, "copysign": 0, "trunc": 0},
    np.float64: ULPS | ULPS_IN_F64 | {"sin": 2, "cos": 2, "tan": 3, "power": 1},
}
SPECIAL = [0, -0.0, 1, -1, 2, -2, np.inf, -np.inf, np.nan]


def operands(dtype, count, seed=0):
    """Pairs of special values; then every magnitude, steep and flat parts, and the edges of the range."""
    random, limits = np.random.default_rng(seed), np.finfo(dtype)
    top, signs = math.log(limits.max), random.choice([-1, 1], count)
    parts = [
        np.exp2(random.uniform(limits.minexp - limits.nmant, limits.maxexp - 0.01, count)) * signs,
        *(random.uniform(-reach, reach, count) for reach in (1, 4, 30, 1.06 * top)),
        random.integers(-4, 4, count) + np.exp2(random.uniform(-limits.nmant, -1, count)) * signs,
        [top, top + 0.69, -top - 0.69, limits.max, -limits.max, -2.4570248, -2.7476826],
    ]
    a = np.concatenate(parts)
    b = np.where(random.random(a.size) < 0.5, a * random.uniform(-1, 1, a.size), random.permutation(a))
    return np.hstack([every_pair(SPECIAL, dtype), np.array([a, b], dtype)])


def call(name):
    if name == "power":
        return "(a) ** (b)"
    return f"{name}(a, b)" if name in ("atan2", "hypot", "copysign") else f"{name}(a)"


def error_in_ulps(name, actual, a, b):
    """The largest. Zeros, infinities and NaN must be right."""
    limits = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name](*(x.astype(np.float64) for x in (a, b)[: 1 + ("b)" in call(name))]))
        rounded = exact.astype(actual.dtype)
    special = slice(len(SPECIAL) ** 2)
    is_edge = (exact == 0) | ~np.isfinite(exact)
    assert_array_equal(actual[special][is_edge[special]], rounded[special][is_edge[special]], name)
    assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]), name)
    assert_array_equal(np.isnan(actual), np.isnan(exact), name)
    least = np.where((name == "lgamma") & (a < 0) & (limits.bits == 64), 1, limits.tiny)[~np.isnan(exact)]
    actual, exact = (np.clip(x[~np.isnan(x)], -limits.max, limits.max) for x in (actual, exact))
    unit = np.ldexp(float(limits.eps), np.frexp(np.maximum(np.abs(exact), least))[1] - 1)
    return (np.abs(actual - exact) / unit).max()


@pytest.mark.parametrize("dtype", BOUNDS)
def test_bounds_and_special_values(kernel, dtype):
    a, b = operands(dtype, 100)
    table = kernel(table_kernel(list(map(call, BOUNDS[dtype]))))
    rows = table(a, b)
    for row, (name, bound) in zip(rows, BOUNDS[dtype].items()):
        assert error_in_ulps(name, row, a, b) <= bound, name


@pytest.mark.parametrize("dtype", BOUNDS)
def test_check_allows_the_results_and_little_more(dtype):
    a, b = np.random.default_rng(0).uniform(0.1, 0.9, (2, 50)).astype(dtype)
    table = tilec.loads(table_kernel([call(name).replace("(a", "(a * b") for name in BOUNDS[dtype]])).table
    ends, rows = measure(table, a, b)["y"].ends, table(a, b)
    assert ((ends.low <= rows) & (rows <= ends.high)).all()
    assert (ends.high - ends.low <= 100 * np.finfo(dtype).eps * np.abs(rows)).all()


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_bits_and_signs_of_integers(kernel, dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    a = random.integers(limits.min, limits.max, 200, dtype) >> random.integers(0, limits.bits, 200, dtype)
    a[:3] = limits.min, limits.max, 0
    counts, zeros, signs = kernel(table_kernel(["popcount(a)", "clz(a)", "sign(a)"]))(a, a)
    bits = [n % (1 << limits.bits) for n in a.tolist()]
    assert counts.tolist() == [n.bit_count() for n in bits]
    assert zeros.tolist() == [limits.bits - n.bit_length() for n in bits]
    assert_array_equal(signs, np.sign(a))


def test_exact_results():
    x = np.float32([*SPECIAL, 0.25])
    same(evaluate("sign(x)", x=x), np.sign(x), "f32")
    same(evaluate("hypot(3 * x, 4 * x)", x=x), 5 * abs(x))
    same(evaluate("log10(x)", x=np.float32([10**n for n in range(11)])), range(11))
    same(evaluate("log10(x)", x=np.float64([10**n for n in range(23)])), range(23))
    same(evaluate("log2(exp2(x))", x=np.arange(-1074.0, 1024)), range(-1074, 1024))
    same(evaluate("array([popcount(-1), clz(5), sign(-7), trunc(-2.5), hypot(3, 4)])"), [64, 61, -1, -2, 5])


def test_the_hardest_cases_of_f64():
    def compiled(expression, **arrays):
        return evaluate(expression, expanded=True, **arrays)

    nearest_to_a_zero = np.array([6381956970095103 * 2.0**797])
    assert_allclose(compiled("cos(x)", x=nearest_to_a_zero), -4.687165924254628e-19, rtol=3e-16)
    near = np.array([1 + 2.0**-52, 2 - 2.0**-52])
    slopes = [-np.euler_gamma, np.euler_gamma - 1]
    for got in (compiled("lgamma(x)", x=near), evaluate("lgamma(x)", x=near)):
        assert_allclose(got * 2.0**52, slopes, rtol=8e-16)
    x, y = np.float64([(b, n) for b in range(2, 40) for n in range(1, 53) if float(b**n) == b**n]).T
    same(compiled("x ** y", x=x, y=y), [float(int(b) ** int(n)) for b, n in zip(x, y)])
    x = np.random.default_rng(0).uniform(0.6, 1.5, 500)
    y = np.linspace(-700, 700, 500) / np.log(x)
    assert_allclose(compiled("x ** y", x=x, y=y), list(map(math.pow, x, y)), rtol=2.3e-16)


def test_misuse():
    error = refusal("kernel k(inout x: f64[4]):\n grid:\n  x[:] = clz(x[:])")
    assert "takes integers" in error.message and error.place.line == 3
