"""The attention kernels, against whole score matrices in f64. They run in f16, whose tolerance is tighter."""

import numpy as np
import pytest

from tests.gallery.harness import assert_close, exact, normal, softmax
from tilec import dtypes


def heads(random, batch, query_heads, key_heads, length, width):
    counts = (query_heads, key_heads, key_heads)
    return [normal(random, batch, count, length, width, dtype=np.float16) for count in counts]


def for_each_query_head(q, k, v):
    return [np.repeat(exact(x), q.shape[1] // x.shape[1], axis=1) for x in (q, k, v)]


def test_window_attention(gallery, random):
    *shape, window = gallery.sizes((1, 2, 1, 203, 64, 45), (2, 6, 2, 1031, 128, 300))
    inputs = heads(random, *shape)
    q, k, v = for_each_query_head(*inputs)
    scores = 2 * np.tanh(q @ k.mT / np.sqrt(shape[4]) / 2)
    seen = np.tri(shape[3], dtype=bool) & ~np.tri(shape[3], k=-window, dtype=bool)
    expected = softmax(np.where(seen, scores, -np.inf)) @ v
    assert_close(gallery("window_attention")(*inputs, window, cap=2), expected, dtypes.f16)


@pytest.mark.parametrize(("causal", "width"), [(False, 64), (True, 128), (False, 256)])
def test_attention_forward_and_backward(gallery, random, causal, width):
    batch, query_heads, key_heads, length = gallery.sizes((1, 2, 1, 139), (2, 6, 2, 523))
    inputs = heads(random, batch, query_heads, key_heads, length, width)
    q, k, v = for_each_query_head(*inputs)
    scores = np.where(np.tri(length, dtype=bool) | (not causal), q @ k.mT / np.sqrt(width), -np.inf)
    p = softmax(scores)
    o, lse = gallery("attention_backward", "attention_forward")(*inputs, causal=causal)
    assert_close(o, p @ v, dtypes.f16)
    assert_close(lse, np.logaddexp.reduce(scores, -1))

    do = normal(random, *o.shape, dtype=np.float16)
    dq, dk, dv = gallery("attention_backward")(do, *inputs, o, lse, causal=causal)
    # The softmax's Jacobian takes away `sum(p * (do @ v.T))`. That is `sum(do * o)`, and o is an input.
    ds = p * (exact(do) @ v.mT - (exact(do) * exact(o)).sum(-1, keepdims=True)) / np.sqrt(width)
    grouped = (batch, key_heads, -1, length, width)
    assert_close(dq, ds @ k, dtypes.f16)
    assert_close(dk, (ds.mT @ q).reshape(grouped).sum(2), dtypes.f16)
    assert_close(dv, (p.mT @ exact(do)).reshape(grouped).sum(2), dtypes.f16)


def test_latent_decode(gallery, random):
    batch, count, length = gallery.sizes((1, 70, 139), (70, 128, 523))
    shapes = [(batch, rows, width) for rows in (count, length) for width in (512, 64)]
    inputs = [normal(random, *shape, dtype=np.float16) for shape in shapes]
    q, q_rope, cache, k_rope = map(exact, inputs)
    expected = softmax((q @ cache.mT + q_rope @ k_rope.mT) / 24) @ cache
    assert_close(gallery("latent_decode")(*inputs), expected, dtypes.f16)


@pytest.mark.parametrize(("page", "group"), [(64, 4), (16, 1)])
def test_paged_decode(gallery, random, page, group):
    lengths, key_heads = gallery.sizes(([1, 0, 275], 2), ([1, 0, 275, 4096, 64, 3001, 777] * 3, 8))
    counts = [-(-length // page) for length in lengths]
    q = normal(random, len(lengths), key_heads, group, 128, dtype=np.float16)
    # What no sequence owns is NaN, the rest of a last page included.
    cache = np.full((2, sum(counts) + 1, page, key_heads, 128), np.nan, np.float16)
    pages, expected = np.zeros((len(lengths), max(counts)), np.int32), np.zeros(q.shape)
    owned = np.split(1 + random.permutation(sum(counts)), np.cumsum(counts))
    for b, length in enumerate(lengths):
        if length:
            pages[b, : counts[b]], t = owned[b], np.arange(length)
            tokens = normal(random, 2, length, key_heads, 128, dtype=np.float16)
            cache[:, pages[b, t // page], t % page] = tokens
            k, v = exact(tokens).swapaxes(1, 2)
            expected[b] = softmax(exact(q[b]) @ k.mT / np.sqrt(128)) @ v
    assert_close(gallery("paged_decode")(q, *cache, pages, np.array(lengths, np.int32)), expected, dtypes.f16)
