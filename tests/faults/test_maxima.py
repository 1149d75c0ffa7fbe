"""A value and the maximum taken of it cancel, however each is computed."""

import numpy as np
import pytest

from tests.faults.test_rewrites import BF16, softmax


def normal(scale, *shape, dtype=np.float32):
    return (np.random.default_rng(sum(shape)).normal(size=shape) * scale).astype(dtype)


@pytest.mark.parametrize("divisor", ["t", "0.7", "3"])
def test_a_maximum_may_be_divided_after_it_is_taken(kernel, divisor):
    source = f"""
        kernel weights(x: f32[M, N], t: f32, out y: f32[M, N]):
            grid m in tiles(M):
                y[m, :] = exp(x[m, :] / {divisor} - max(x[m, :], axis=1, keepdims=True) / {divisor})
    """
    assert (kernel(source)(normal(1e9, 32, 64), 0.7).max(axis=1) == 1).all()


@pytest.mark.parametrize(
    "top", ["max(s, axis=1) / sqrt(80)", "max(r[m, :] @ k[:, :].T / sqrt(80), axis=1)"], ids=["after", "twin"]
)
def test_so_may_that_of_a_product(kernel, top):
    source = f"""
        kernel weights(q: bf16[M, 64], r: bf16[M, 64], k: bf16[64, 64], out y: f32[M, 64]):
            grid m in tiles(M):
                s = q[m, :] @ k[:, :].T
                y[m, :] = exp(s / sqrt(80) - ({top})[:, None])
    """
    q, k = normal(3e4, 2, 64, 64, dtype=BF16)
    assert (kernel(source)(q, q, k).max(axis=1) == 1).all()


@pytest.mark.parametrize("scores", ["x[m, :] / t", "x[m, :] * t + b[None, :]", "x[m, :] / t + b[None, :]"])
def test_another_kernel_may_subtract_a_stored_maximum(kernel, scores):
    head = "kernel f(x: f32[M, N], b: f32[N], t: f32, {}):\n    grid m in tiles(M):\n        "
    largest = kernel(head.format("out top: f32[M]") + f"top[m] = max({scores}, axis=1)\n")
    weights = kernel(
        head.format("top: f32[M], out y: f32[M, N]") + f"y[m, :] = exp({scores} - top[m, None])\n"
    )
    arguments = normal(1e7, 32, 64), normal(10, 64), 0.7
    assert (weights(*arguments, largest(*arguments)).max(axis=1) == 1).all()


def test_two_online_softmaxes_share_a_loop(kernel):
    source = """
        kernel totals(q: bf16[64, 32], r: bf16[64, 32], k: bf16[L, 32], out a: f32[64], out b: f32[64]):
            grid m in tiles(64):
                t, x, u, y = full([m], -inf, f32), zeros([m], f32), full([m], -inf, f32), zeros([m], f32)
                for n in tiles(L):
                    s, z = q[m, :] @ k[n, :].T * 0.3, r[m, :] @ k[n, :].T * 0.3
                    t2, u2 = maximum(t, max(s, axis=1)), maximum(u, max(z, axis=1))
                    x = x * exp(t - t2) + sum(exp(s - t2[:, None]), axis=1)
                    y = y * exp(u - u2) + sum(exp(z - u2[:, None]), axis=1)
                    t, u = t2, u2
                a[m], b[m] = x, y
    """
    a, b = kernel(source)(*normal(3e4, 2, 64, 32, dtype=BF16), normal(3e4, 512, 32, dtype=BF16))
    assert (a == 1).all() and (b == 1).all()


@pytest.mark.parametrize(
    ("top", "result"),
    [("max(x, axis=1).to(bf16)", ""), ("tops[m]", ", out tops: bf16[S]")],
    ids=["cast", "out"],
)
def test_the_maximum_of_fused_scores_may_stay_narrow(kernel, top, result):
    source = f"""
        kernel attend(q: bf16[S, 64], k: bf16[L, 64], v: bf16[L, 64], out o: f32[S, 64]{result}):
            temp s: bf16[S, L]
            temp p: bf16[S, L]
            {"" if result else "temp tops: bf16[S]"}
            grid m in tiles(S), n in tiles(L):
                s[m, n] = q[m, :] @ k[n, :].T * 0.3
            grid m in tiles(S):
                tops[m] = max(s[m, :], axis=1)
            grid m in tiles(S):
                x = s[m, :]
                e = exp(x - {top}[:, None])
                p[m, :] = e / sum(e, axis=1, keepdims=True)
            grid m in tiles(S):
                o[m, :] = p[m, :] @ v[:, :]
    """
    q, (k, v) = normal(1e4, 40, 64).round().astype(BF16), normal(1, 2, 300, 64).round().astype(BF16)
    scores = (q.astype(np.float32) @ k.astype(np.float32).T * np.float32(0.3)).astype(BF16)
    o = kernel(source)(q, k, v)
    np.testing.assert_allclose(
        o[0] if result else o, softmax(scores.astype(float)) @ v.astype(float), atol=0.02
    )


def test_the_least_power_of_two_divides(kernel):
    source = """
        kernel unscale(x: f32[N], e: f32[N], out y: f32[N]):
            grid n in tiles(N):
                y[n] = x[n] / 2 ** e[n]
    """
    x = np.float32([0, 2.0**-100, 2.0**-30])
    assert kernel(source)(x, np.full(3, -127, np.float32)).tolist() == [0, 2.0**27, 2.0**97]


@pytest.mark.parametrize("negated", ["-x[m, :]", "0 - x[m, :]", "x[m, :] * -1"])
def test_extremes_of_negated_integers(kernel, negated):
    """ptxas drops the sign of a `neg` that it folds into a maximum of three."""
    extremes = kernel(f"""
        kernel f(x: i32[M, 64], out most: i32[M], out least: i32[M]):
            grid m in tiles(M):
                most[m], least[m] = max({negated}, axis=1), min({negated}, axis=1)
    """)
    x = np.random.default_rng(0).integers(-999, 999, (500, 64), dtype=np.int32)
    np.testing.assert_array_equal(extremes(x), [(-x).max(1), (-x).min(1)])
    assert "neg.s32" not in extremes.compile(x).ptx
