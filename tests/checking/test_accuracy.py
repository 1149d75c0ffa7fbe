"""The measure of right answers takes the right value of each of these, and refuses a plausible wrong one."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tilec.checking.accuracy import measure

NAN, INF = np.nan, np.inf


def bound_of(expression, x, y=None):
    x = np.array(x, np.float32, ndmin=2)
    kernel = tilec.loads(f"""
kernel k(x: f32{list(x.shape)}, y: f32{list(x.shape)}, out z: f32{list(x.shape)}):
    grid:
        a, b = x[:, :], y[:, :]
        z[:, :] = {expression}
""").k
    return measure(kernel, x, x if y is None else np.array(y, np.float32, ndmin=2))["z"]


def check(bound, right, *wrong):
    assert bound.decided == 1
    assert bound.judge(np.full_like(bound.reference, right))
    assert not any(bound.judge(np.full_like(bound.reference, value)) for value in wrong)


@pytest.mark.parametrize(("score", "wrong"), [(9e4, 0.998), (9e6, 1.14), (1e8, 0.28), (1e30, INF)])
def test_the_greatest_score_has_the_weight_1(score, wrong):
    check(bound_of("exp(a * b - max(a * b))", [score / 0.7], [0.7]), 1, wrong)


@pytest.mark.parametrize(("dtype", "q", "k"), [(np.float16, 6001, 6003), (ml_dtypes.bfloat16, 2e15, -2e15)])
def test_attention_to_one_key_gives_its_value(dtype, q, k):
    kernel = tilec.loads("""
kernel k[T = f16](q: T[1, 128], k: T[S, 128], v: T[S, 128], out o: T[1, 128]):
    grid:
        top, total, acc = full([1], -inf, f32), zeros([1], f32), zeros([1, 128], f32)
        for n in tiles(S):
            s = q[:, :] @ k[n, :].T * rsqrt(128)
            new_top = maximum(top, max(s, axis=1))
            p, keep = exp(s - new_top[:, None]), exp(top - new_top)
            total, top = total * keep + sum(p, axis=1), new_top
            acc = acc * keep[:, None] + p.to(T) @ v[n, :]
        o[:, :] = acc / total[:, None]
""").k
    check(measure(kernel, *(np.full((1, 128), x, dtype) for x in (q, k, 3)))["o"], 3, 0, INF, NAN, 3.1)


def test_a_temp_that_overflows_is_infinite():
    kernel = tilec.loads("""
kernel k(q: f16[4, 16], mask: f32[4, 4], v: f16[4, 16], out o: f16[4, 16]):
    temp s: f16[4, 4]
    grid:
        s[:, :] = q[:, :] @ q[:, :].T * 0.3 + mask[:, :]
    grid:
        top = max(s[:, :], axis=1, keepdims=True)
        e = exp(s[:, :] - top)
        o[:, :] = where(top == -inf, 0, e / sum(e, axis=1, keepdims=True)).to(f16) @ v[:, :]
""").k
    ones = np.ones((4, 16), np.float16)
    check(measure(kernel, ones, np.full((4, 4), -1e9, np.float32), 7 * ones)["o"], 0, 7, NAN)


def test_a_running_sum_whose_terms_cancel_stays_finite():
    kernel = tilec.loads("""
kernel k(x: f32[N], out y: f32[]):
    grid:
        total = 0.0
        for n in tiles(N, size=32):
            total = total * 1e10 + sum(x[n])
        y[()] = total
""").k
    bound = measure(kernel, np.array([1e30, -1e30, *[0] * 30, 1], np.float32))["y"]
    assert bound.judge(np.array(1, np.float32))
    assert not bound.judge(np.array(NAN, np.float32)) and not bound.judge(np.array(INF, np.float32))


def test_a_cast_has_one_value():
    x = np.full((2, 2), 1 + 3 * 2.0**-12)
    check(
        bound_of("a.to(tf32) @ b.to(tf32) + (a - a.to(tf32)).to(tf32) @ b.to(tf32)", x, np.eye(2)), x, 0.99976
    )
    check(bound_of("a.to(tf32) @ b.to(tf32)", x, np.eye(2)), 1 + 2.0**-10, 1)
    check(bound_of("a.bitcast(tf32) @ b.to(tf32)", x, np.eye(2)), 1, 0.999)


@pytest.mark.parametrize(
    ("expression", "x", "y", "right", "wrong"),
    [
        ("sqrt(a * a - b * b)", [1.1], [1.1], 0, [NAN, 1e-4]),
        ("floor(a / b)", [7 * 41], [41], 7, [6]),
        ("(a ** b).to(i64)", [10], [4], 10000, [9999]),
        ("a ** b", [1.0001], [10000], float(np.float32(1.0001)) ** 10000, [2.7206]),
        ("sin(a)", [1e20], None, np.sin(float(np.float32(1e20))), [-0.540]),
        ("a / b", [1e-40], [1e-40], 1, [NAN, 1 - 2.0**-24]),
        ("ceil(log2(a))", [2.0**-13], None, -13, [-12]),
        ("sum(a * b) == 0", [3, -2], [4, 6], 1, [0]),
        ("(a * b).to(f8e4m3)", [1.1], [1.1], 1.25, [1.21, 1.125]),
        ("(a * b).to(f8e4m3)", [110], [11], 448, [1210, NAN]),
        ("argmax(a * b)", [1.1, 2.2, 2.2], None, 1, [2]),
        ("tanh(a)", [0.3], None, np.tanh(0.3), [np.tanh(0.3) * (1 + 2e-6)]),
        ("a - b", [INF], None, NAN, [0, INF]),
    ],
)
def test_what_is_certain_is_decided(expression, x, y, right, wrong):
    check(bound_of(expression, x, y), right, *wrong)


def test_equal_results_of_different_roundings_may_differ():
    bound = bound_of("a * b * 1.7 - a * 1.7 * b", [1.1], [1.3])
    assert bound.judge(np.full((1, 1), 2.0**-22, np.float32))
    assert not bound.judge(np.full((1, 1), 2.0**-18, np.float32))


def test_a_close_comparison_allows_either_side_and_decides_nothing():
    bound = bound_of("where(a * 0.3 > 1, 5, 1)", [10 / 3])
    assert [bool(bound.judge(np.full((1, 1), x, np.float32))) for x in (1, 5, 6, NAN)] == [
        True,
        True,
        False,
        False,
    ]
    assert bound.decided == 0


def test_the_arguments_stay_and_the_worst_element_is_named(capsys):
    kernel = tilec.loads(
        "kernel k(inout x: f32[N]):\n    grid n in tiles(N):\n        print(n)\n        x[n] += 1\n"
    ).k
    x = np.zeros(3, np.float32)
    found = measure(kernel, x)["x"].judge(np.array([1, 1, 2], np.float32))
    assert str(found).startswith("1 of 3 elements differ; the worst, at [2], is 2.0 for 1.0")
    assert not x.any() and capsys.readouterr().out == ""
