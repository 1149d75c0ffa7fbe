import numpy as np
import pytest

import tilec


@pytest.fixture(scope="module")
def sampling(examples):
    return tilec.load(examples / "generation" / "sampling.tile")


def test_the_composed_layer_is_one_launch(examples):
    kernel = tilec.load(examples / "gpt2" / "layers.tile").linear_gelu
    assert len(kernel.compile(target="sm_90a", M=8192, N=768, K=768).launches) == 1


def test_keep_largest_keeps_k_and_their_equals(sampling, backend):
    rows = np.random.default_rng(0).normal(size=(4, 700)).astype(np.float32)
    rows[1] -= 100
    rows[2] = rows[2].round()  # ties, and both zeros
    rows[3, 3:] = -np.inf
    for k in (1, 5, 350, 701):
        logits = rows.copy()
        sampling.keep_largest.using(backend=backend)(logits, k)
        least = np.sort(rows)[:, -min(k, 700), None]
        np.testing.assert_array_equal(logits, np.where(rows >= least, rows, -np.inf))


def test_keep_likeliest_keeps_the_least_set_that_holds_p(sampling, backend):
    chances = np.array([[0.05, 0.5, 0.15, 0.3, 0], [0.2, 0.2, 0.35, 0.2, 0.05]])
    with np.errstate(divide="ignore"):
        rows = (2 * np.log(chances) + [[-300], [90]]).astype(np.float32)
    for p, least in {0.1: [0.5, 0.35], 0.6: [0.3, 0.2], 0.9: [0.15, 0.2], 0.99: [0.05, 0.05]}.items():
        logits = rows.copy()
        sampling.keep_likeliest.using(backend=backend)(logits, p, temperature=2)
        np.testing.assert_array_equal(logits, np.where(chances >= np.array(least)[:, None], rows, -np.inf))


def append(kernel, logits, position, temperature):
    tokens, lengths = np.full((len(logits), 3), -1, np.int32), np.full(len(logits), position, np.int32)
    kernel(logits, tokens, lengths, temperature, seed=7)
    assert (lengths == position + 1).all() and (np.delete(tokens, position, axis=1) == -1).all()
    return tokens[:, position]


def test_at_no_temperature_the_first_likeliest_token_is_appended(sampling, backend):
    logits = np.random.default_rng(0).normal(size=(3, 2051)).astype(np.float32) - 50
    logits[0, 2050] = logits[1, [1030, 1031, 2049]] = -40
    drawn = append(sampling.append_token.using(backend=backend), logits, 2, temperature=0)
    assert drawn.tolist() == [2050, 1030, logits[2].argmax()]


def test_large_logits_do_not_swallow_the_noise(sampling, backend):
    logits = np.zeros((8, 2051), np.float32)
    kernel = sampling.append_token.using(backend=backend)
    small, large = (append(kernel, logits + shift, 2, temperature=1) for shift in (0, -1e30))
    assert small.tolist() == large.tolist()
    assert len(set(small)) > 4


@pytest.mark.parametrize("split", [False, True])
def test_a_norm_of_equal_elements_is_its_bias(examples, backend, split):
    layers = tilec.load(examples / "gpt2" / "layers.tile")
    rows = np.repeat(np.float32([[0.1], [12345.678], [-3.3e38]]), 96, 1)
    gain, shift = np.random.default_rng(0).normal(size=(2, 96)).astype(np.float32)
    x, w, bias = (np.ones(shape, np.float32) for shape in [(3, 16), (96, 16), 96])
    assert (layers.layer_norm.using(backend=backend)(rows, gain, shift) == shift).all()
    y = layers.linear_add_norm.using(backend=backend)(x, w, bias, rows, gain, shift, split=split)
    assert (y == shift).all()


def test_tokens_are_drawn_with_the_chances_of_softmax(sampling):
    count, chances = 600, {3: 0.1, 4: 0.3, 1026: 0.6}
    logits = np.full((count, 1030), -np.inf, np.float32)
    logits[:, list(chances)] = 2 * np.log(list(chances.values()))
    first, second = (append(sampling.append_token, logits, position, temperature=2) for position in (0, 1))
    assert set(first) == set(chances)
    agreement = sum(chance**2 for chance in chances.values())  # of two independent draws
    for happened, chance in [
        *((first == token, p) for token, p in chances.items()),
        (first == second, agreement),
    ]:
        assert abs(happened.mean() - chance) < 4 * np.sqrt(chance * (1 - chance) / count)
