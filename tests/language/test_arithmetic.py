"""Operators and functions in each arithmetic type, with the hardware's own approximations."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.frontend.test_functions import BOUNDS, EXACT, SPECIAL, philox, samples


def table_kernel(expressions, dtype="T"):
    """Gives a row for each expression in `a` and `b`."""
    head = f"kernel table[T = f32](p: T[N], q: T[N], out y: {dtype}[{len(expressions)}, N]):\n"
    rows = "".join(f"  y[{i}, n] = {expression}\n" for i, expression in enumerate(expressions))
    return f"{head} grid n in tiles(N, size=128):\n  a, b = p[n], q[n]\n{rows}"


def every_pair(values, dtype):
    return np.array(list(itertools.product(values, repeat=2)), dtype).T.copy()


ON_INTEGERS = {
    "a + b": lambda a, b: a + b,
    "a - b": lambda a, b: a - b,
    "a * b": lambda a, b: a * b,
    "a // b": lambda a, b: b and a // b,
    "a % b": lambda a, b: b and a % b,
    "cdiv(a, b)": lambda a, b: b and -(-a // b),
    "a // 8 + a % 8 * 3 + cdiv(a, 4) + a // 7": lambda a, b: a // 8 + a % 8 * 3 - (-a // 4) + a // 7,
    "a << b": lambda a, b: a << b if 0 <= b < 64 else 0,
    "a >> b": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "(a << 70) + (a >> 70)": lambda a, b: a >> 70,
    "(a & b) ^ (~a | 5)": lambda a, b: (a & b) ^ (~a | 5),
    "abs(a) - -b": lambda a, b: abs(a) + b,
    "minimum(a, b) + 2 * maximum(a, b)": lambda a, b: min(a, b) + 2 * max(a, b),
    "(a < b) + 2 * (a >= b) + 4 * (a == b)": lambda a, b: (a < b) + 2 * (a >= b) + 4 * (a == b),
    "a ** 3": lambda a, b: a**3,
}


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_integers_wrap_round_down_and_shift_everything_out(kernel, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = {low, low + 1, -7, -1, 0, 1, 2, 7, 31, 32, 63, 64, 2**32, high - 1, high}
    a, b = every_pair([n for n in values if low <= n <= high], dtype)
    for row, (text, exact) in zip(kernel(table_kernel(ON_INTEGERS))(a, b), ON_INTEGERS.items()):
        wrapped = [(exact(x, y) - low) % (high - low + 1) + low for x, y in zip(a.tolist(), b.tolist())]
        assert row.tolist() == wrapped, text


ON_FLOATS = {
    "a + b": np.add,
    "a - b": np.subtract,
    "a * b": np.multiply,
    "minimum(a, b)": np.minimum,
    "maximum(a, b)": np.maximum,
    "clip(a, -1, b)": lambda a, b: np.clip(a, -1, b),
    "floor(a)": lambda a, b: np.floor(a),
    "ceil(a)": lambda a, b: np.ceil(a),
    "round(a)": lambda a, b: np.rint(a),
    "-abs(a)": lambda a, b: -abs(a),
    "a // b": np.floor_divide,
    "a % b": np.mod,
    "isnan(a) + 2 * isinf(a)": lambda a, b: np.isnan(a) + 2 * np.isinf(a),
    "(a < b) + 2 * (a >= b) + 4 * (a != b)": lambda a, b: (a < b) + 2 * (a >= b) + 4 * (a != b),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_operators_are_exact_and_pass_nan_on(kernel, dtype):
    a, b = every_pair([0, 0.1, -0.5, 1.5, 2.5, -3, 1e4, np.inf, -np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        for row, (text, exact) in zip(kernel(table_kernel(ON_FLOATS))(a, b), ON_FLOATS.items()):
            assert_array_equal(row, exact(a, b), text)


def test_mixed_operands_widen_first(kernel):
    y = kernel("""
        kernel mixed(a: i8[1], b: u8[1], c: u32[1], h: f16[1], t: bool[1], out y: f64[7, 1]):
            grid:
                y[0, :], y[1, :], y[2, :] = a[:] * b[:], a[:] - c[:], c[:] + c[:]
                y[3, :], y[4, :], y[5, :], y[6, :] = h[:] * h[:], b[:] * 0.5, t[:] + t[:], ~t[:]
    """)(np.int8([-128]), np.uint8([255]), np.uint32([2**32 - 1]), np.float16([1000]), np.array([True]))
    assert y.ravel().tolist() == [-128 * 255, -127 - 2**32, 2**32 - 2, 1e6, 127.5, 2, 0]


def test_bool_tensors(kernel):
    a, b = np.random.default_rng(0).random((2, 5, 48)) < 0.6
    a[0], a[1] = True, False
    logic, summary = kernel("""
        kernel truths(a: bool[M, N], b: bool[M, N], out logic: bool[N, M], out summary: i32[3, M]):
            grid m in tiles(M):
                p, q = a[m, :], b[m, :]
                logic[:, m] = where(p, ~q, q | (p ^ q[:, :1])).T
                summary[0, m], summary[1, m], summary[2, m] = any(p, axis=1), all(p, axis=1), sum(p, axis=1)
    """)(a, b)
    assert_array_equal(logic, np.where(a, ~b, b | (a ^ b[:, :1])).T)
    assert_array_equal(summary, [a.any(axis=1), a.all(axis=1), a.sum(axis=1)])


@pytest.mark.parametrize("dtype", [np.float64, np.uint64])
def test_64_bit_reductions_scans_and_products_keep_every_bit(kernel, dtype):
    x = np.random.default_rng(0).integers(1, 2**44 if dtype is np.float64 else 2**64, (3, 150), np.uint64)
    x, w = x.astype(dtype), (np.arange(150) % 3).astype(dtype)
    summary, running = kernel("""
        kernel wide[T = f64](x: T[M, N], w: T[N], out summary: T[5, M], out running: T[M, N]):
            grid m in tiles(M):
                t = x[m, :]
                summary[0, m], summary[1, m], summary[2, m] = sum(t, axis=1), max(t, axis=1), min(t, axis=1)
                summary[3, m], summary[4, m] = argmin(t, axis=1), t @ w[:]
                running[m, :] = cumsum(t, axis=1)
    """)(x, w)
    assert_array_equal(summary, [x.sum(1), x.max(1), x.min(1), x.argmin(1).astype(dtype), x @ w])
    assert_array_equal(running, x.cumsum(axis=1))


def test_f64_division_and_square_roots_are_correctly_rounded(kernel):
    a, b = np.random.default_rng(0).uniform(0.1, 9, (2, 100))
    assert_array_equal(kernel(table_kernel(["a / b", "sqrt(a)"]))(a, b), [a / b, np.sqrt(a)])


@pytest.mark.parametrize(
    ("left", "right"), [("tf32",) * 2, ("f8e4m3", "f8e5m2"), ("i8",) * 2, ("u8",) * 2, ("i16",) * 2]
)
def test_products_of_narrow_types_accumulate_wide(kernel, left, right):
    rng = np.random.default_rng(0)
    low, high = {"i8": (-128, 128), "u8": (0, 256), "i16": (-999, 999)}.get(left, (-3, 6))
    a, b = rng.integers(low, high, (2, 20, 40), np.int32), rng.integers(low, high, (2, 40, 9), np.int32)
    c = kernel("""
        kernel product[L = i8, R = i8](a: i32[B, M, K], b: i32[B, K, N], out c: i32[B, M, N]):
            grid i in range(B):
                c[i, :, :] = a[i, :, :].to(L) @ b[i, :, :].to(R)
    """)(a, b, L=left, R=right)
    assert_array_equal(c, a @ b)


def test_batches_and_vectors_multiply(kernel):
    a, b = np.random.default_rng(0).integers(0, 4, (2, 3, 5, 5)).astype(ml_dtypes.bfloat16)
    batch, vector, scalar = kernel("""
        kernel f(a: bf16[B, 5, 5], b: bf16[B, 5, 5], out c: f32[B, 5, 5], out vector: f32[5], out dot: f32[]):
            grid i in tiles(B, size=2):
                c[i, :, :] = a[i, :, :] @ b[i, :, :]
            grid:
                vector[:] = a[0, 1, :] @ b[2, :, :]
                dot[()] = a[0, 1, :] @ b[2, :, 3]
    """)(a, b)
    a, b = a.astype(np.float32), b.astype(np.float32)
    assert_array_equal(batch, a @ b)
    assert_array_equal(vector, a[0, 1] @ b[2])
    assert scalar == a[0, 1] @ b[2, :, 3]


def test_rand_is_philox_and_randn_its_box_muller_transform(kernel):
    seed, positions = 0xFEDCBA9876543210, [*range(8), *range(2**40, 2**40 + 4), *range(2**62, 2**62 + 4)]
    uniform, normal = kernel("""
        kernel draw(seed: u64, i: i64[N], out uniform: f32[N], out normal: f32[N]):
            grid n in tiles(N):
                uniform[n], normal[n] = rand(seed, i[n]), randn(seed, i[n])
    """)(seed, np.int64(positions))
    words = np.array([(philox(seed, i // 4)[i % 4] >> 8) / 2**24 for i in positions])
    assert_array_equal(uniform, words)
    radius, angle = np.sqrt(-2 * np.log(1 - words[::2])), 2 * np.pi * words[1::2]
    assert_allclose(normal, np.ravel([radius * np.cos(angle), radius * np.sin(angle)], "F"), atol=4e-6)


def compiled_bound(name, x, ulp):
    """The manual's bound for compiled code, in ulp."""
    return {
        **dict.fromkeys(("sqrt", "rsqrt", "exp2"), 2.5),
        **dict.fromkeys(("log", "log1p", "tanh"), 6),
        **{"sin": 2, "cos": 2, "erf": 4},
        "exp": 2.5 + 1.25 * np.abs(x),
        "sigmoid": 6 + 1.25 * np.maximum(-x, 0),
        "log2": np.where((x >= 0.5) & (x <= 2), np.maximum(2.5, 2.0**-22 / ulp), 2.5),
    }[name]


# A result that is computed on takes the quick form, and one that is stored takes the exact form.
QUICK = "-({} * -1)"
WHEN_STORED = {"sqrt": 0.5, "rsqrt": 1.5, "log2": 2}


@pytest.mark.parametrize("form", ["{}", QUICK])
def test_each_function_is_within_its_bound(kernel, backend, form):
    x = np.concatenate([SPECIAL, samples(200_000 if backend == "gpu" else 1000)])
    rows, excesses = kernel(table_kernel([form.format(f"{name}(a)") for name in BOUNDS]))(x, x), {}
    for name, got in zip(BOUNDS, rows):
        with np.errstate(all="ignore"):
            exact = EXACT[name](x.astype(np.float64))
            assert_allclose(got[: len(SPECIAL)], exact[: len(SPECIAL)], rtol=6e-7, err_msg=name)
            normal = (np.abs(exact) >= 2.0**-125) & (np.abs(exact) < 3e38)
        ulp = 2.0 ** (np.floor(np.log2(np.abs(exact[normal]))) - 23)
        error = np.abs(got[normal] - exact[normal]) / ulp
        bound = compiled_bound(name, x[normal].astype(np.float64), ulp)
        share = error / (bound if form == QUICK else WHEN_STORED.get(name, bound))
        if not share.max() <= 1:
            excesses[name] = f"{error[share.argmax()]:.2f} ulp at {x[normal][share.argmax()]!r}"
    assert excesses == {}


def test_division_is_correctly_rounded_or_within_2_ulp(kernel):
    a, b = samples(1000, seed=1), samples(1000, seed=2)
    with np.errstate(all="ignore"):
        assert_array_equal(kernel(table_kernel(["a / b"]))(a, b)[0], a / b)
    (got,), exact = kernel(table_kernel([QUICK.format("a / b")]))(a, b), a.astype(np.float64) / b
    normal = (np.abs(exact) >= 2.0**-126) & (np.abs(exact) < 3e38)
    assert (
        np.abs(got[normal] - exact[normal]) <= 2 * np.spacing(np.abs(exact[normal]).astype(np.float32))
    ).all()
