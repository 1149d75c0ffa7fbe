"""RoPE, sampling and the linear recurrence, against NumPy."""

import numpy as np
import pytest

from tests.gallery.harness import assert_close, bf16, exact, normal, softmax, uniform

SEED = 2**40 + 5


def test_rope(gallery, random):
    s, h, d = gallery.sizes((13, 3, 96), (1001, 7, 128))
    x, positions = normal(random, s, h, d, dtype=bf16), random.integers(0, 131072, s, np.int32)
    frequencies = (10000 ** -np.linspace(0, 1, d // 2, endpoint=False)).astype(np.float32)
    angles = exact(positions.astype(np.float32)[:, None, None] * frequencies)  # rounded to f32, as models do
    turned = (exact(x[..., : d // 2]) + 1j * exact(x[..., d // 2 :])) * np.exp(1j * angles)
    gallery("rope")(x, positions, frequencies)
    assert_close(x, np.concatenate([turned.real, turned.imag], -1))


def sampled(logits, temperature, p, k=None):
    """Sorts each row, cuts it at k and at p, and lets the survivors race."""
    clocks = -np.log(uniform(SEED, np.arange(logits.size)).reshape(logits.shape))
    tokens = []
    for row, clock in zip(exact(logits), clocks):
        order = np.argsort(-row, kind="stable")[:k]
        chances = softmax(row[order] / temperature)
        count = np.searchsorted(chances.cumsum(), p) + 1
        tokens.append(order[np.argmin(clock[order[:count]] / chances[:count])])
    return tokens


def vocabulary(gallery):
    return {"sim": (4, 1103), "ref": (4, 128_256), "gpu": (64, 128_256)}[gallery.options["backend"]]


def test_top_k_sample(gallery, random):
    logits = normal(random, *vocabulary(gallery))
    logits[0, -1] = 50  # a certain winner, in the last and shorter chunk
    tokens = gallery("sampling", "top_k_sample")(logits, SEED, temperature=0.7, p=0.5, K=20)
    np.testing.assert_array_equal(tokens, sampled(logits, 0.7, 0.5, 20))


def test_top_p_sample(gallery, random):
    logits = normal(random, *vocabulary(gallery))
    tokens = gallery("sampling", "top_p_sample")(logits, SEED, temperature=0.7, p=0.4)
    np.testing.assert_array_equal(tokens, sampled(logits, 0.7, 0.4))


@pytest.mark.parametrize(("temperature", "best"), [(0, 50), (1, np.inf)])
def test_a_certain_token_is_drawn(gallery, random, temperature, best):
    logits = normal(random, 2, 1103)
    logits[:, 700] = best
    for name in ("top_k_sample", "top_p_sample"):
        assert gallery("sampling", name)(logits, SEED, temperature=temperature).tolist() == [700, 700]


def test_linear_recurrence(gallery, random):
    gates, x = normal(random, 2, *gallery.sizes((2, 139, 19), (3, 2051, 264)))
    gates += 3  # a long memory, which crosses many tiles
    expected = exact(x)
    for t in range(1, x.shape[1]):
        expected[:, t] += expected[:, t - 1] / (1 + np.exp(-exact(gates[:, t])))
    assert_close(gallery("linear_recurrence")(gates, x), expected)
