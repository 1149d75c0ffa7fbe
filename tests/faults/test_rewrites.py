"""Rewrites of float arithmetic keep the answer at every magnitude."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.conftest import ROOT

BF16 = ml_dtypes.bfloat16
MAGNITUDES = [1, 200, 3e3, 9e4, 9e6, 1e8, 4e12, 4e31, 3e37]


def example(file, backend, target, name=None):
    kernels = tilec.load(ROOT / "examples" / f"{file}.tile")
    return kernels[name or file.rpartition("/")[2]].using(backend=backend, target=target)


def with_scores(scores, width=64):
    """Queries and keys whose products are `scores[i] * (1, 1/2, 1/4, …)`, of either sign, and exact."""
    q, k = np.zeros((len(scores), width), BF16), np.zeros((80, width), BF16)
    q[:, 0] = scores
    k[:, 0] = 0.5 ** (np.arange(80) % 5)
    return q, k


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("scale", ["", "* 0.3", "/ 7", "* scale"])
def test_the_largest_score_weighs_exactly_one(kernel, scale):
    source = f"""
        kernel weights(q: bf16[M, 64], k: bf16[80, 64], scale: f32, out p: f32[M, 80]):
            grid m in tiles(M):
                s = q[m, :] @ k[:, :].T {scale}
                p[m, :] = exp(s - max(s, axis=1, keepdims=True))
    """
    p = kernel(source)(*with_scores([sign * x for x in MAGNITUDES for sign in (1, -1)]), 0.3)
    assert (p.max(axis=1) == 1).all()


@pytest.mark.parametrize(
    ("exponential", "scale", "slope"),
    [
        ("exp(s * 0.3 - top)", 0.3, 0.3),
        ("exp(s * scale - top)", -0.7, -0.7),
        ("exp(s * scale - top)", 1e-30, 1e-30),
        ("exp(s * scale - top)", 0.0, 0.0),
        ("exp2(s * scale - top)", 0.5, 0.5 * np.log(2)),
        ("exp((s * scale - top) * 0.125)", 1.0, 0.125),
    ],
)
def test_a_known_maximum_is_subtracted_at_every_magnitude(kernel, exponential, scale, slope):
    source = f"""
        kernel mix(
            q: bf16[M, 64], k: bf16[N, 64], v: bf16[N, 64], tops: f32[M], scale: f32, out o: f32[M, 64]
        ):
            grid m in tiles(M):
                acc, total, top = zeros([m, 64], f32), zeros([m], f32), tops[m, None]
                for n in tiles(N):
                    s = q[m, :] @ k[n, :].T
                    p = {exponential}
                    total += sum(p, axis=1)
                    acc += p.to(bf16) @ v[n, :]
                o[m, :] = acc / total[:, None]
    """
    q, k = with_scores([sign * x for x in MAGNITUDES for sign in (1, -1)])
    v, scores = (
        np.random.default_rng(0).normal(size=(80, 64)).astype(BF16),
        q.astype(float) @ k.astype(float).T,
    )
    tops = (scores.astype(np.float32) * np.float32(scale)).max(axis=1)
    o = kernel(source)(q, k, v, tops, scale)
    np.testing.assert_allclose(o, softmax(scores * slope) @ v.astype(float), atol=2**-8)


@pytest.mark.parametrize(("dtype", "factor"), [(np.float16, 6e3), (BF16, 2e15), (BF16, 1e18)])
@pytest.mark.parametrize("sign", [1, -1])
def test_attention_to_one_key_gives_its_value(kernel, backend, target, dtype, factor, sign):
    q, k, v = (np.full((1, 1, 1, 128), x, dtype) for x in (factor, sign * factor, 3))
    assert (example("attention", backend, target)(q, k, v) == 3).all()


def huge_heads(length, width=128):
    """Rows of every magnitude, each with several equal largest scores."""
    rng = np.random.default_rng(length)
    q, k = np.zeros((2, length, width))
    q[:, 0] = np.resize([sign * x for x in MAGNITUDES[:-1] for sign in (1, -1)], length)
    k[:, 0] = rng.choice([1, 0.5, 0.25], length)
    k[:, 1:] = rng.normal(size=(length, width - 1))
    return [x.astype(BF16) for x in (q, k, *rng.normal(size=(2, length, width)))]


def exact_weights(q, k, causal):
    scores = q.astype(float) @ k.astype(float).T / 128**0.5
    return softmax(np.where(np.tri(len(q), dtype=bool) | (not causal), scores, -np.inf))


def test_the_attention_examples_take_every_finite_score(kernel, backend, target):
    q, k, v, _ = huge_heads(150)
    heads, tokens = [x[None, None] for x in (q, k, v)], [x[:, None] for x in (q, k, v)]
    cache = [np.pad(x, ((0, 42), (0, 0))).reshape(3, 64, 1, 128) for x in (k, v)]
    plain, causal = (exact_weights(q, k, causal) @ v.astype(float) for causal in (False, True))

    def run(file, *arguments, name=None, **keywords):
        return example(file, backend, target, name)(*arguments, **keywords).reshape(-1, 128).astype(float)

    pages, lengths = np.int32([[0, 1, 2]]), np.int32([150])
    for got, expected in [
        (run("attention", *heads), plain),
        (run("attention", *heads, causal=True), causal),
        (run("packed_attention", *tokens, np.int32([0, 150])), causal),
        (run("gpt2/attention", *(x[None] for x in tokens), name="attend_all"), causal),
        (run("paged_decode", q[None, None, :16], *cache, pages, lengths), plain[:16]),
    ]:
        np.testing.assert_allclose(got, expected, atol=2**-6)


@pytest.mark.parametrize("where", [0, 200, 400, 599])
def test_one_large_score_may_come_in_any_tile(kernel, backend, target, where):
    q, k, v = np.random.default_rng(where).normal(size=(3, 1, 1, 600, 128)).astype(BF16)
    q[..., 0], q[..., 70, 0], k[..., 0], k[..., where, 0] = 0, 3e15, 0, 7e9
    o = example("attention", backend, target)(q, k, v)[0, 0]
    assert (o[70] == v[0, 0, where]).all()
    expected = exact_weights(q[0, 0], k[0, 0], causal=False) @ v[0, 0].astype(float)
    np.testing.assert_allclose(o.astype(float), expected, atol=2**-8)


@pytest.mark.parametrize("causal", [False, True])
def test_the_backward_pass_makes_up_for_what_lse_rounds_away(kernel, backend, target, causal):
    q, k, v, do = huge_heads(100)
    heads = [x[None, None] for x in (q, k, v)]
    o, lse = example("attention_backward", backend, target, "attention_forward")(*heads, causal=causal)
    dq, dk, dv = example("attention_backward", backend, target)(do[None, None], *heads, o, lse, causal=causal)
    p = exact_weights(q, k, causal)
    q, k, v, do = (x.astype(float) for x in (q, k, v, do))
    ds = p * (do @ v.T - (do * (p @ v)).sum(axis=1, keepdims=True))
    for got, expected in ((dv, p.T @ do), (dq, ds @ k / 128**0.5), (dk, ds.T @ q / 128**0.5)):
        np.testing.assert_allclose(got[0, 0].astype(float), expected, atol=2**-6 * abs(expected).max())


def test_a_product_is_divided_exactly_where_that_shows(kernel):
    source = """
        kernel forty_firsts(q: bf16[M, 64], k: bf16[80, 64], out y: f32[M, 80]):
            grid m in tiles(M):
                y[m, :] = floor(q[m, :] @ k[:, :].T / 41)
    """
    assert kernel(source)(*with_scores([41, 82, 164]))[:, 0].tolist() == [1, 2, 4]


FUSED = """
    kernel attend[T = f16](q: T[S, 64], k: T[L, 64], v: T[L, 64], keep: bool[S, L], out o: f32[S, 64]):
        temp s: T[S, L]
        temp p: T[S, L]
        grid m in tiles(S), n in tiles(L):
            s[m, n] = {scores}
        grid m in tiles(S):
            x = s[m, :] {scale}
            top = max(x, axis=1, keepdims=True)
            e = exp(x - top)
            p[m, :] = where({is_hidden}, 0, e / sum(e, axis=1, keepdims=True))
        grid m in tiles(S):
            o[m, :] = p[m, :] @ v[:, :]
"""
PRODUCT = "q[m, :] @ k[n, :].T"


@pytest.mark.parametrize(
    ("dtype", "scores", "scale", "is_hidden"),
    [
        (np.float16, f"where(keep[m, n], {PRODUCT}, -1e9)", "", "top == -inf"),
        (np.float16, f"{PRODUCT} + where(keep[m, n], 0.0, -7e4)", "* 0.001", "top == -inf"),
        (np.float16, f"where(keep[m, n], {PRODUCT}, -1e9)", "* (1 / S)", "top == -inf"),
        (BF16, f"where(keep[m, n], {PRODUCT}, -3.4e38)", "", "top == -inf"),
        (BF16, f"where(keep[m, n], {PRODUCT}, -1e9)", "", "top == full([1, 1], -1e9, T)"),
    ],
)
def test_fused_scores_still_overflow_their_temp(kernel, dtype, scores, scale, is_hidden):
    attend = kernel(FUSED.format(scores=scores, scale=scale, is_hidden=is_hidden))
    q, k, v = (np.full((n, 64), x, dtype) for n, x in ((20, 0.5), (64, 0.25), (64, 7)))
    keep = np.tri(20, 64, -1, dtype=bool)
    o = attend(q, k, v, keep)
    assert len(attend.compile(q, k, v, keep).launches) == 1
    assert (o[0] == 0).all()
    np.testing.assert_allclose(o[1:], 7, rtol=2**-7)


@pytest.mark.parametrize(("dtype", "mask"), [(BF16, -1e4), (np.float16, -65504)])
def test_a_bias_still_swallows_the_fused_scores(kernel, dtype, mask):
    """So a row that is all masked takes the mean of the values."""
    q, k, v = np.zeros((3, 2, 64), dtype)
    q[:, 0], k[:, 0], v[0] = 1, [3, 1], 1
    scores = f"{PRODUCT} + where(keep[m, n], 0.0, {mask})"
    attend = kernel(FUSED.format(scores=scores, scale="", is_hidden="top == -inf"))
    assert (attend(q, k, v, np.zeros((2, 2), bool)) == 0.5).all()


@pytest.mark.parametrize("scale", ["* 0.5", "* 1e-6", "/ S", "+ 1"])
def test_a_fused_product_overflows_its_temp_too(kernel, scale):
    q, k, v = (np.full((20, 64), x, np.float16) for x in (40, -40, 7))
    q[1:] = 1
    o = kernel(FUSED.format(scores=PRODUCT, scale=scale, is_hidden="top == -inf"))(q, k, v, np.eye(20) > 0)
    assert (o[0] == 0).all()
    np.testing.assert_allclose(o[1:], 7, rtol=2**-7)


def test_fused_scores_are_rounded_for_a_threshold(kernel):
    """257 is 256 in bf16."""
    q, k, v = np.zeros((3, 2, 64), BF16)
    q[:, :2], k[:, :2], v[0] = 1, [[256, 1], [256, 0]], 1
    source = FUSED.format(scores=PRODUCT, scale="", is_hidden="top == -inf")
    attend = kernel(source.replace("x = s[m, :]", "x = where(s[m, :] > 256, -inf, s[m, :])"))
    assert (attend(q, k, v, np.ones((2, 2), bool)) == 0.5).all()


@pytest.mark.parametrize("factor", ["1e10", "factor", "exp(log(factor) * (n.number > 0))"])
def test_a_growing_factor_stays_outside_a_sum(kernel, factor):
    source = f"""
        kernel horner(x: f32[N], factor: f32, out y: f32[1]):
            grid:
                total = zeros([1], f32)
                for n in tiles(N, size=512):
                    total = total * {factor} + sum(x[n], keepdims=True)
                y[:] = total
    """
    x = np.zeros(1024, np.float32)
    x[0], x[300], x[512] = 1e30, -1e30, 1
    assert kernel(source)(x, 1e10) == 1


def test_an_infinite_factor_gives_an_infinite_sum(kernel):
    source = """
        kernel horner(x: f32[N], factor: f32[2], out y: f32[1]):
            grid:
                total = zeros([1], f32)
                for n in tiles(N, size=512):
                    total = total * factor[n.number] + sum(x[n] * x[n], keepdims=True)
                y[:] = total
    """
    assert kernel(source)(np.eye(1, 1024, dtype=np.float32)[0], np.float32([1, np.inf])) == np.inf


@pytest.mark.parametrize("width", [64, 63], ids=["aligned", "unaligned"])
def test_a_cast_to_tf32_has_one_value(kernel, width):
    source = """
        kernel split(x: f32[M, K], y: f32[N, K], out high: f32[M, N], out both: f32[M, N]):
            grid m in tiles(M), n in tiles(N):
                first, second = zeros([m, n], f32), zeros([m, n], f32)
                for k in tiles(K):
                    first += x[m, k].to(tf32) @ y[n, k].to(tf32).T
                    second += (x[m, k] - x[m, k].to(tf32)).to(tf32) @ y[n, k].to(tf32).T
                high[m, n], both[m, n] = first, first + second
    """
    x = np.resize(np.float32([1 + i * 2**-12 for i in range(-9, 10)]), (40, width))
    high, both = kernel(source)(x, np.eye(width, dtype=np.float32))
    assert (both == x).all() and (high == x.astype(np.float16)).all()


@pytest.mark.parametrize("width", [64, 63], ids=["aligned", "unaligned"])
def test_a_product_rounds_its_tf32_operands_to_even(kernel, width):
    source = """
        kernel scaled(x: f32[M, K], y: f32[N, K], out z: f32[M, N]):
            grid m in tiles(M), n in tiles(N):
                acc = zeros([m, n], f32)
                for k in tiles(K):
                    acc += x[m, k].to(tf32) @ y[n, k].to(tf32).T
                z[m, n] = acc
    """
    x = np.resize(np.float32([1 + i * 2**-13 for i in range(-20, 21)]), (40, width))
    x[1, 1], x[2, 2], x[3, 3] = np.uint32([0x7FFFFFFF, 0x7F800001, 0x7F7FFFFF]).view(np.float32)
    product, eye = kernel(source), np.eye(width, dtype=np.float32)
    for z in (product(x, eye), product(eye, x).T):
        assert np.isnan(z[1:3]).all() and z[3, 3] == np.inf
        assert (z[4:] == x[4:].astype(np.float16)).all()


def test_minus_zero_is_below_zero(kernel):
    source = """
        kernel extremes(a: f32[2], b: f32[2], out y: f32[4, 2]):
            grid:
                both = stack([a[:], b[:]], 0)
                y[0, :], y[1, :] = minimum(a[:], b[:]), min(both, axis=0)
                y[2, :], y[3, :] = maximum(a[:], b[:]), max(both, axis=0)
    """
    y = kernel(source)(np.float32([0.0, -0.0]), np.float32([-0.0, 0.0]))
    assert np.signbit(y[:2]).all() and not np.signbit(y[2:]).any()


def test_a_product_of_products_compiles(kernel):
    source = """
        kernel product(x: f32[N], out y: f32[]):
            grid:
                y[()] = prod(x[:] * x[:] / 2)
    """
    assert kernel(source)(np.float32([1, 2, 3])) == 4.5


@pytest.mark.parametrize("size", [3e38, 1e-35])
def test_fused_attention_takes_values_of_any_size(kernel, backend, target, size):
    """Their sum over the keys overflows, though their mean does not."""
    q, k = np.random.default_rng(0).normal(size=(2, 1, 150, 128)).astype(BF16)
    q[0, :70], v = 0, np.random.default_rng(1).uniform(size / 2, size, (1, 150, 128)).astype(BF16)
    o = example("fusion/attention", backend, target)(q, k, v)[0]
    expected = exact_weights(q[0], k[0], False) @ v[0].astype(float)
    np.testing.assert_allclose(o.astype(float), expected, rtol=2**-6)
