"""The float functions and the random numbers. The bounds here are those of docs/language.md."""

import functools
import math

import numpy as np
import pytest

from tests.frontend import harness
from tests.frontend.harness import array, build, same
from tilec import dtypes
from tilec.frontend.lowering.prelude import expansion_of

evaluate = functools.partial(harness.evaluate, expanded=True)  # the formulas, where `ref` would take NumPy's

EXACT = {
    **{
        name: getattr(np, name)
        for name in ("sqrt", "exp", "exp2", "log", "log2", "log1p", "sin", "cos", "tanh")
    },
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
}
BOUNDS = {
    **dict.fromkeys(("sqrt", "rsqrt", "exp", "exp2", "log2"), 0.5),
    **{"log": 3.5, "log1p": 3.5, "sin": 2, "cos": 2, "tanh": 2, "sigmoid": 2.5, "erf": 3},
}
SPECIAL = array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan], "f32")


def ulps(actual, exact):
    """The largest error, in units of the last place of f32, where the exact result is a normal number."""
    normal = (np.abs(exact) >= 2.0**-126) & (np.abs(exact) < 3e38)
    unit = 2.0 ** (np.floor(np.log2(np.abs(exact[normal]))) - 23)
    return (np.abs(actual[normal] - exact[normal]) / unit).max()


def samples(count, seed=0):
    """Every magnitude up to 1e9, and the interval where the formulas change over."""
    random = np.random.default_rng(seed)
    spread = np.exp(random.uniform(-85, math.log(1e9), count)) * random.choice([-1, 1], count)
    return np.concatenate([spread, random.uniform(-4, 4, count), 1 + spread[: count // 4]]).astype(np.float32)


@pytest.mark.parametrize("name", BOUNDS)
def test_error_bound(name):
    x = samples(40_000)
    with np.errstate(all="ignore"):
        assert ulps(evaluate(f"{name}(x)", x=x), EXACT[name](x.astype(np.float64))) <= BOUNDS[name] + 1e-6


@pytest.mark.parametrize("name", BOUNDS)
def test_zeros_infinities_and_nan_as_data_and_as_constants(name):
    with np.errstate(all="ignore"):
        exact = EXACT[name](SPECIAL.astype(np.float64))
    constants = f"stack([{', '.join(f'{name}({x})' for x in SPECIAL)}])"
    for actual in (evaluate(f"{name}(x)", x=SPECIAL), evaluate(constants)):
        np.testing.assert_allclose(actual, exact, rtol=4e-7)
        same(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))


def test_bounded_functions_stay_bounded_and_saturate_exactly():
    x = np.concatenate([samples(2000), array([3e38, -3e38, 1e20], "f32")])
    for name in ("sin", "cos", "tanh", "erf"):
        assert np.abs(evaluate(f"{name}(x)", x=x)).max() <= 1
    far = x[np.abs(x) > 10]
    same(evaluate("erf(x) + tanh(x)", x=far), 2 * np.sign(far))


@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_epilogue_functions_are_short_and_do_not_branch(name):
    module, _ = build(f"kernel k(inout x: f32[4]):\n grid:\n  x[:] = {name}(x[:])")
    assert [op.kind.data for op in module.walk() if op.name == "tile.map"] == [name]
    names = [op.name for op in expansion_of(name, dtypes.f32).ops]
    assert names.count("tile.map") <= 20 and "scf.if" not in names


def test_float_powers():
    values = array([0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, -np.inf, np.nan], "f32")
    x, y = values[:, None], values[None, :]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(evaluate("x ** y", x=x, y=y), x**y, rtol=5e-7)
        for exponent in (0, 2, -3, 0.5, 5.0):
            np.testing.assert_allclose(
                evaluate(f"x ** {exponent}", x=values[:-2]), values[:-2] ** exponent, rtol=2e-7
            )


def test_a_power_is_all_but_correctly_rounded():
    random = np.random.default_rng(1)
    x, y = (
        np.exp(random.uniform(-9, 9, 20_000)).astype(np.float32),
        random.uniform(-9, 9, 20_000).astype(np.float32),
    )
    exact = x.astype(np.float64) ** y
    error = np.abs(evaluate("x ** y", x=x, y=y) - exact) / np.spacing(exact.astype(np.float32))
    assert error.max() <= 0.51


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_float_division_rounds_down(dtype):
    values = array([0, 1, -1, 0.1, -0.1, 7.5, -3, 1e6, 1e-3, np.inf, -np.inf, np.nan], dtype)
    a, b = values[:, None], values[None, :]
    with np.errstate(all="ignore"):
        same(evaluate("a % b", a=a, b=b), a % b, dtype)
        same(evaluate("a // b", a=a, b=b), (a.astype(np.float64) // b).astype(a.dtype), dtype)


def test_rounding_and_classifying():
    x = array([0.5, 1.5, -2.5, -0.1, np.inf, np.nan], "f16")
    for name in ("floor", "ceil", "round", "isnan", "isinf"):
        same(evaluate(f"{name}(x)", x=x), getattr(np, name)(x))
    same(evaluate("isnan(i) | isinf(i)", i=np.arange(2)), [False, False])


def philox(key, counter):
    words = [counter & 0xFFFFFFFF, counter >> 32, 0, 0]
    keys = [key & 0xFFFFFFFF, key >> 32]
    for _ in range(10):
        (high0, low0), (high1, low1) = (
            divmod(words[0] * 0xD2511F53, 2**32),
            divmod(words[2] * 0xCD9E8D57, 2**32),
        )
        words = [high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words


def test_rand_is_philox():
    known = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # the published answer for zero key and counter
    same(evaluate("rand(0, arange(4))"), [(word >> 8) / 2**24 for word in known], "f32")
    seed, positions = 0xFEDCBA9876543210, [5, 2**40 + 2, 2**62 + 3]
    expected = [(philox(seed, i // 4)[i % 4] >> 8) / 2**24 for i in positions]
    same(evaluate(f"rand({seed}, i)", i=np.array(positions)), expected)


def test_randn_is_normal_and_its_neighbours_are_independent():
    x = np.sort(values := evaluate("randn(7, arange(40000))"))
    normal = 0.5 + 0.5 * EXACT["erf"](x / math.sqrt(2))
    assert np.abs(normal - np.arange(len(x)) / len(x)).max() < 0.01
    assert np.abs(np.corrcoef(values.reshape(-1, 4).T) - np.eye(4)).max() < 0.04


def test_ref_takes_the_functions_from_numpy():
    x, i = samples(500), np.arange(-50, 50) * 2**33 + np.arange(100)
    with np.errstate(all="ignore"):
        for name in ("tanh", "erf", "sin", "log"):
            same(harness.evaluate(f"{name}(x)", x=x), EXACT[name](x.astype(np.float64)).astype(np.float32))
    same(harness.evaluate("rand(-5, i)", i=i), evaluate("rand(-5, i)", i=i))
    np.testing.assert_allclose(harness.evaluate("randn(7, i)", i=i), evaluate("randn(7, i)", i=i), rtol=2e-6)
