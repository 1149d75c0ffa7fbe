"""Norms, losses, embeddings and the optimiser, against NumPy in f64."""

import numpy as np
import pytest

from tests.gallery.harness import assert_close, bf16, exact, normal, softmax, uniform

SEED = 0x1234_5678_9ABC_DEF0


def standardized(x, axis, eps=1e-5):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


def dropout_factors(shape, rate):
    return (uniform(SEED, np.arange(np.prod(shape))).reshape(shape) >= rate) / (1 - rate)


def slopes(loss, x, step=1e-5):
    """The gradient by central differences, where `loss` gives one number for each row of x."""
    return np.stack([loss(x + h) - loss(x - h) for h in step * np.eye(x.shape[-1])], -1) / (2 * step)


def test_rms_norm(gallery, random):
    m, n = gallery.sizes((7, 1031), (1001, 4104))
    x, weight = normal(random, m, n, dtype=bf16), normal(random, n, dtype=bf16)
    expected = exact(x) / np.sqrt((exact(x) ** 2).mean(1, keepdims=True) + 0.5) * exact(weight)
    assert_close(gallery("rms_norm")(x, weight, eps=0.5), expected)


def test_layer_norm(gallery, random):
    m, n = gallery.sizes((7, 1031), (1001, 4104))
    x, (weight, bias) = normal(random, m, n), normal(random, 2, n)
    assert_close(
        gallery("layer_norm")(x, weight, bias, eps=0.5), standardized(exact(x), 1, 0.5) * weight + bias
    )


def constant_rows(length):
    return np.repeat(np.float32([[0.1], [12345.678], [-7.7e11], [1.2345e30], [-3.3e38]]), length, 1)


def test_norms_of_equal_elements_give_the_bias(gallery, random):
    x, (weight, bias) = constant_rows(gallery.sizes(771, 50257)), normal(random, 2, gallery.sizes(771, 50257))
    np.testing.assert_array_equal(gallery("layer_norm")(x, weight, bias), np.broadcast_to(bias, x.shape))
    x = np.ascontiguousarray(x.T)
    y, means, variances = gallery("batch_norm")(x, weight[:5], bias[:5])
    np.testing.assert_array_equal(y, np.broadcast_to(np.maximum(bias[:5], 0), x.shape))
    np.testing.assert_array_equal((means, variances), (x[0], np.zeros(5)))


def test_an_outlier_at_an_end_of_a_row_costs_its_mean_no_digits(gallery, random):
    x, (weight, bias) = normal(random, 2, 1031), normal(random, 2, 1031)
    x[0, 0], x[1, -1] = 1e8, -1e8
    _, centres, _ = gallery("layer_norm_dropout")(x, weight, bias, SEED)
    np.testing.assert_allclose(centres, exact(x).mean(1), rtol=1e-6)


def test_layer_norm_dropout(gallery, random):
    m, n = gallery.sizes((7, 131), (1001, 1031))
    x, (weight, bias) = normal(random, m, n), normal(random, 2, n)
    y, centres, scales = gallery("layer_norm_dropout")(x, weight, bias, SEED, rate=0.25)
    assert_close(y, (standardized(exact(x), 1) * weight + bias) * dropout_factors(x.shape, 0.25))
    assert_close(centres, exact(x).mean(1))
    assert_close(scales, (exact(x).var(1) + 1e-5) ** -0.5)


def test_layer_norm_dropout_backward(gallery, random):
    m, n = gallery.sizes((37, 131), (1001, 264))
    (x, dy), weight = normal(random, 2, m, n), normal(random, n)
    centres, scales = x.mean(1), (x.var(1) + 1e-5) ** -0.5
    backward = gallery("layer_norm_dropout", "layer_norm_dropout_backward")
    dx, dweight, dbias = backward(dy, x, weight, centres, scales, SEED, rate=0.25)
    kept = dy * dropout_factors(x.shape, 0.25)
    assert_close(dx, slopes(lambda x: (standardized(x, 1) * weight * kept).sum(1), exact(x)))
    assert_close(dweight, (kept * standardized(exact(x), 1)).sum(0))
    assert_close(dbias, kept.sum(0))


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_batch_norm(gallery, random, activation):
    m, c = gallery.sizes((301, 19), (25_001, 136))
    # Far from 0, where a variance from the sum of squares would lose its digits; and drifting between chunks.
    x = normal(random, m, c) + np.linspace(100, 103, m, dtype=np.float32)[:, None]
    weight, bias = normal(random, 2, c)
    y, means, variances = gallery("batch_norm")(x, weight, bias, activation=activation)
    z = standardized(exact(x), 0) * weight + bias
    assert_close(y, np.maximum(z, 0) if activation == "relu" else z / (1 + np.exp(-z)))
    assert_close(means, exact(x).mean(0))
    assert_close(variances, exact(x).var(0))


def test_cross_entropy_and_its_backward(gallery, random):
    m, v = gallery.sizes((7, 1031), (67, 50257))
    logits, dloss = normal(random, m, v, dtype=bf16, scale=3), normal(random, m)
    labels = random.integers(0, v, m, np.int32)
    labels[:3] = 0, -100, v - 1
    chances, is_label = softmax(exact(logits)), labels[:, None] == np.arange(v)
    loss, lse = gallery("cross_entropy")(logits, labels)
    assert_close(loss, -(np.log(chances) * is_label).sum(1))
    assert_close(lse, np.logaddexp.reduce(exact(logits), 1))
    dlogits = gallery("cross_entropy", "cross_entropy_backward")(dloss, logits, labels, lse)
    assert_close(dlogits, (chances - is_label) * (dloss * (labels >= 0))[:, None])


def test_cross_entropy_of_large_and_masked_logits(gallery):
    logits, labels = constant_rows(1031), np.int32([0, 1, 2, 3, -100])
    logits[:, 4:] = logits[4] = -np.inf
    loss, lse = gallery("cross_entropy")(logits, labels)
    assert_close(loss, np.log(4) * (labels >= 0))
    np.testing.assert_allclose(lse, exact(logits[:, 0]) + np.log(4), rtol=1e-6)
    dlogits = gallery("cross_entropy", "cross_entropy_backward")(np.ones(5, np.float32), logits, labels, lse)
    columns = np.arange(1031)
    assert_close(dlogits, ((columns < 4) / 4 - (columns == labels[:, None])) * (labels >= 0)[:, None])


def test_logsumexp_at_any_magnitude(gallery):
    x = constant_rows(1031)
    x[0], x[1, 700] = -np.inf, np.inf
    np.testing.assert_allclose(gallery("logsumexp")(x), np.logaddexp.reduce(exact(x), 1), rtol=1e-6)


def test_embedding_and_its_backward(gallery, random):
    v, d, m = gallery.sizes((11, 67, 45), (1001, 520, 5003))
    table, dy = normal(random, v, d, dtype=bf16), normal(random, m, d, dtype=bf16)
    ids = random.integers(0, v, m, np.int32)
    ids[[1, 2]] = -1, v
    one_hot = (ids[:, None] == np.arange(v)).astype(np.float64)
    np.testing.assert_array_equal(exact(gallery("embedding")(table, ids)), one_hot @ exact(table))
    dtable = normal(random, v, d)
    expected = dtable + one_hot.T @ exact(dy)
    gallery("embedding", "embedding_backward")(dy, ids, dtable)
    assert_close(dtable, expected)


def optimiser_inputs(gallery, random):
    n = gallery.sizes(3001, 1_000_003)
    state = normal(random, 3, n)
    state[2] **= 2
    return state, normal(random, 3, n, dtype=np.float16, scale=128)


def test_adamw(gallery, random):
    state, gradients = optimiser_inputs(gallery, random)
    weights, first, second = exact(state)
    g = exact(gradients).mean(0) / 128
    first, second = 0.8 * first + 0.2 * g, 0.9 * second + 0.1 * g * g
    weights = weights * (1 - 0.5 * 0.1) - 0.5 * first / (1 - 0.8**3) / (np.sqrt(second / (1 - 0.9**3)) + 0.01)
    settings = {"loss_scale": 128, "rate": 0.5, "beta1": 0.8, "beta2": 0.9, "eps": 0.01, "decay": 0.1}
    assert gallery("adamw")(*state, gradients, step=3, **settings) == 0
    assert_close(state, [weights, first, second])


@pytest.mark.parametrize("poison", [np.inf, np.nan])
def test_adamw_skips_a_step_that_overflowed(gallery, random, poison):
    state, gradients = optimiser_inputs(gallery, random)
    gradients[1, -1], before = poison, state.copy()
    assert gallery("adamw")(*state, gradients, step=3) == 1
    np.testing.assert_array_equal(state, before)
