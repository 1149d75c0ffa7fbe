"""Division, roots, powers and logarithms are exact where the true result is representable."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilec
from tests.frontend.test_functions import ulps
from tests.language.test_arithmetic import every_pair, table_kernel

F32 = np.float32
N = np.arange(1, 201, dtype=F32)
EDGES = [0, 1e-45, 3e-42, 2.0**-126, 1e-30, 0.1, 1, 3, 7, 1e30, 2.0**127, 3.4e38, np.inf, np.nan]


def any_floats(count, seed=0):
    """Of every magnitude, subnormal ones too."""
    x = np.random.default_rng(seed).integers(0, 2**32, count, np.uint32).view(F32)
    return np.where(np.isfinite(x), x, F32(1))


@pytest.mark.parametrize(
    ("expression", "right"),
    [
        ("a / b", 7),
        ("floor(a / b) + 0.5", 7.5),
        ("ceil(2 * (a / b) + 1) * 2", 30),
        ("(a / b).to(i32)", 7),
        ("a / b == 7", 1),
        ("(a / b) % 7 * 2", 0),
        ("sqrt(7 - a / b) * 2", 0),
        ("(a / b).to(bf16)", 7),
        ("sqrt(b * b) == b", 1),
        ("(17 * b / b).to(f8e4m3)", 16),
        ("(19 * b / b).to(f8e4m3)", 20),
        ("(3 * (a / b)).to(f8e4m3)", 20),
        ("round(2.5 * b / b) * 2", 4),
    ],
)
def test_whole_quotients_and_roots(kernel, expression, right):
    assert_array_equal(kernel(table_kernel([expression]))(7 * N, N), right)


def test_a_quotient_is_followed_through_loops_branches_and_stages(kernel):
    y, best = kernel("""
        kernel far(a: f32[N], b: f32[N], steps: i32, out y: i32[N], out best: i64[]):
            temp t: f32[N]
            grid n in tiles(N):
                q = a[n] / b[n]
                for i in range(steps):
                    if i == 1:
                        q = q * 2
                t[n] = q
            grid:
                y[:] = t[:] + 1
                best[()] = argmax(b[:] / a[:])
    """)(7 * N, N, 3)
    assert_array_equal(y, 15)
    assert best == 0


ROWS = """
    kernel rows(x: f32[M, N], d: f32[M], out y: f32[M, N]):
        grid m in tiles(M):
            y[m, :] = x[m, :] / d[m, None]
"""


def test_a_shared_divisor_keeps_zeros_infinities_and_subnormals(kernel):
    d = np.concatenate([F32(EDGES), -F32(EDGES)])
    x = np.tile(d, (len(d), 1))
    got = kernel(ROWS)(x, d)
    with np.errstate(all="ignore"):
        right = x / d[:, None]
    is_subnormal = (np.abs(right) < 2.0**-126) & (right != 0)
    assert_array_equal(got[~is_subnormal], right[~is_subnormal])
    assert np.abs(got[is_subnormal] - right[is_subnormal]).max() <= 2.0**-149
    assert_array_equal(np.signbit(got[right == 0]), np.signbit(right[right == 0]))


def test_a_shared_divisor_gives_every_representable_quotient(kernel):
    random = np.random.default_rng(0)
    d = np.ldexp(random.integers(1, 4096, 128), random.integers(-149, 116, 128))
    q = np.ldexp(random.integers(-4096, 4096, (128, 256)), random.integers(-149, 116, (128, 256)))
    with np.errstate(over="ignore"):
        x = (q * d[:, None]).astype(F32)
    is_exact = x == q * d[:, None]
    assert is_exact.mean() > 0.5
    assert_array_equal(kernel(ROWS)(x, d.astype(F32))[is_exact], q[is_exact])


def test_constant_and_scalar_divisors(kernel):
    y = kernel("""
        kernel by(x: f32[N], d: f32, out y: f32[4, N]):
            grid n in tiles(N):
                y[0, n], y[1, n], y[2, n], y[3, n] = x[n] / 41, x[n] / d, x[n] / -8, x[n] / 0
    """)(41 * N, 41)
    assert_array_equal(y, [N, N, 41 * N / -8, N * np.inf])


@pytest.mark.parametrize("length", [41, 70_001])
def test_a_constant_row_less_its_mean_is_0(kernel, length):
    y = kernel("""
        kernel centred(x: f32[M, N], out y: bf16[M, N]):
            grid m in tiles(M):
                y[m, :] = x[m, :] * 3 - mean(x[m, :] * 3, axis=1, keepdims=True)
    """)(np.repeat(N[:6, None], length, axis=1))
    assert_array_equal(y.astype(F32), 0)


def test_powers_of_two(kernel):
    n = np.arange(-149, 128, dtype=F32)
    powers, even = np.ldexp(F32(1), n.astype(int)), n % 2 == 0
    y = kernel(table_kernel(["log2(b)", "ceil(log2(exp2(a)))", "2 ** a", "rsqrt(b)", "sqrt(b)", "log(b)"]))(
        n, powers
    )
    assert_array_equal(y[:3], [n, n, powers])
    assert_array_equal(y[3:5, even], np.ldexp(F32(1), (np.outer([-1, 1], n[even]) // 2).astype(int)))
    assert y[5, n == 0] == 0 and ulps(y[5], n * np.log(2.0)) <= 6


def test_scalars_and_constants(kernel):
    y = kernel("""
        kernel scalars(x: f32[1], h: f32, out y: f32[3, 5]):
            on_host = log2(h), rsqrt(h), 10 ** (h / 16), 7 * h / h, sqrt(h)
            grid:
                s = x[0]
                y[0, :] = stack([log2(s), rsqrt(s), 10 ** (s / 16), 7 * s / s, sqrt(s)])
                y[1, :] = stack(on_host)
                y[2, :] = stack([log2(64), rsqrt(64), floor(10 ** 4.0), 7 * 3 ** 40 / 3 ** 40, sqrt(64)])
    """)(F32([64]), 64)
    assert_array_equal(y, [[6, 0.125, 1e4, 7, 8]] * 3)


def test_representable_powers(kernel):
    x, y = every_pair([*range(-12, 13), 0.25, 0.5, 1.5, 16, 81, 100, 625], F32)
    with np.errstate(all="ignore"):
        right = x.astype(np.float64) ** y
        is_exact = right == right.astype(F32)
    assert_array_equal(kernel(table_kernel(["a ** b"]))(x, y)[0, is_exact], right[is_exact])
    whole = kernel(table_kernel(["(10 ** a).to(i64)"], "i64"))(N[:11] - 1, N[:11])
    assert_array_equal(whole[0], 10 ** np.arange(11))


def test_powers_are_accurate_at_every_magnitude(kernel):
    random = np.random.default_rng(0)
    x = np.concatenate([np.abs(any_floats(500)), 1 + F32(random.normal(size=500) * 1e-4), F32([1.0001])])
    y = F32(random.uniform(-126, 127, len(x)) / np.log2(np.where(x == 1, 2, x)))
    y[-1] = 10000
    assert ulps(kernel(table_kernel(["a ** b"]))(x, y)[0], x.astype(np.float64) ** y) <= 0.51


def test_whole_constant_exponents(kernel):
    x = F32([*np.random.default_rng(0).uniform(-4, 4, 300), 2.0**64, 2.0**-40, 1e19])
    exponents = (-64, -7, -2, -1, 2, 3, 4, 25, 64, 65)
    y = kernel(table_kernel([f"a ** {n}" for n in exponents]))(x, x)
    for got, n in zip(y, exponents):
        with np.errstate(over="ignore"):
            assert ulps(got, x.astype(np.float64) ** n) <= (1.5 if n == 3 else 0.51), n
    assert y[2, -3] == 2.0**-128


def test_sines_of_any_finite_angle(kernel):
    # The first is the f32 nearest to a multiple of pi / 2.
    edges = [
        16367173 * 2.0**72,
        1e20,
        3.4e38,
        *(2.0**e * f for e in (49, 76, 102) for f in (1, 1 - 2.0**-24)),
    ]
    x = np.concatenate([F32(edges), any_floats(3000)])
    sines, cosines = kernel(table_kernel(["sin(a)", "cos(a)"]))(x, x)
    assert ulps(sines, np.sin(x.astype(np.float64))) <= 2
    assert ulps(cosines, np.cos(x.astype(np.float64))) <= 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_of_large_quotients(kernel, dtype):
    a, b = (any_floats(1000, seed) * dtype(1 if dtype is F32 else np.pi) for seed in (1, 2))
    assert_array_equal(kernel(table_kernel(["a % b"]))(a, b)[0], a % b)


def test_remainders_across_the_range_of_f64(kernel):
    edges = np.array([0, 5e-324, 7e-320, 2.0**-1022, 0.1, 3, 2.0**53 - 1, 1e300, 1.79e308, np.inf, np.nan])
    pairs = np.reshape(np.meshgrid([*edges, *-edges], [*edges, *-edges]), (2, -1))
    a, b = np.hstack([pairs, np.random.default_rng(0).integers(0, 2**64, (2, 1000), np.uint64).view(float)])
    with np.errstate(all="ignore"):
        expected = a % b
    assert_array_equal(kernel(table_kernel(["a % b"]))(a, b)[0], expected)


def test_a_scaled_exponential_keeps_its_quick_form():
    source = "kernel f(x: f32[N], out y: f32[N]):\n    grid n in tiles(N):\n        y[n] = {}(x[n] * -0.3)"
    quick, exact = (
        tilec.loads(source.format(name)).f.compile(target="sm_90a").ptx for name in ("exp", "exp2")
    )
    assert "cvt.r" in exact
    assert "cvt.r" not in quick
