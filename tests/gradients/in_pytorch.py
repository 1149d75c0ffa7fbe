"""Each example that has a gradient, in plain PyTorch. They take its inputs in order, with floats in f64."""

import itertools

import torch
import torch.nn.functional as F

import tilec
from tests.conftest import ROOT


def attend(q, k, v, visible=None, cap=None):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    scores = cap * torch.tanh(scores / cap) if cap else scores
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def ages(length):
    return torch.arange(length)[:, None] - torch.arange(length)


def grouped(q, k, v, visible=None, cap=None):
    return attend(q, *(x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v)), visible, cap)


def attention_forward(q, k, v, causal=False):
    return grouped(q, k, v, ages(q.shape[2]) >= 0 if causal else None)


def window_attention(q, k, v, window=50):
    return grouped(q, k, v, (ages(q.shape[2]) >= 0) & (ages(q.shape[2]) < window), cap=50)[0]


def attend_all(q, k, v):
    """The heads follow the tokens."""
    return attend(*(x.transpose(-3, -2) for x in (q, k, v)), ages(q.shape[-3]) >= 0)[0].transpose(-3, -2)


def spans(starts):
    return [slice(*ends) for ends in itertools.pairwise(starts.tolist())]


def paged_decode(q, k, v, pages, lengths):
    def cached(x, b):
        return x[pages[b]].flatten(0, 1)[: lengths[b]].transpose(0, 1)

    return torch.stack([attend(q[b], cached(k, b), cached(v, b))[0] for b in range(len(q))])


def latent_decode(q, q_rope, cache, k_rope):
    return attend(torch.cat([q, q_rope], -1), torch.cat([cache, k_rope], -1), cache)[0]


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, True).relu(), x.mean(0), x.var(0, correction=0)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def layer_norm_dropout(x, weight, bias, results):
    """What was dropped is read off the kernel's own result."""
    y = layer_norm(x, weight, bias) * (results[0] != 0) / 0.9
    return y, x.mean(1), (x.var(1, correction=0) + 1e-5).rsqrt()


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none", ignore_index=-1), logits.logsumexp(1)


def gaussian_blur(image):
    taps = torch.exp(-0.5 * (torch.arange(-4.0, 5, dtype=image.dtype) / 1.5) ** 2)
    return (
        F.conv2d(F.pad(image[None], [4] * 4, "replicate"), torch.outer(taps, taps)[None, None])[0]
        / taps.sum() ** 2
    )


def conv2d(x, w, groups=1):
    return F.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), padding=1, groups=groups).permute(
        0, 2, 3, 1
    )


def im2col(x):
    patches = F.unfold(x.permute(0, 3, 1, 2), 3, padding=1).unflatten(1, (-1, 9))
    return patches.permute(0, 3, 2, 1).reshape(-1, 9 * x.shape[3])


def linear_recurrence(gates, x):
    steps = zip(gates.sigmoid().unbind(1), x.unbind(1))
    states = itertools.accumulate(steps, lambda h, step: h * step[0] + step[1], initial=0)
    return torch.stack(list(states)[1:], 1)


def nearest_neighbours(queries, points):
    return tuple((queries[:, None] - points).norm(dim=2).topk(8, largest=False))


def gated(x, w_gate, w_up):
    return F.silu(x @ w_gate) * (x @ w_up)


def swiglu(x):
    return F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1]


def rotate(x, cosines, sines):
    (low, high), cos, sin = x.unflatten(1, (-1, 128)).chunk(2, 2), cosines[:, None], sines[:, None]
    return torch.cat([low * cos - high * sin, low * sin + high * cos], 2)


def llama_attend_all(q, keys, values):
    """The example's layer is 1."""
    length = q.shape[1]
    o, _ = attention_forward(q.transpose(1, 2), keys[1, :, :, :length], values[1, :, :, :length], causal=True)
    return o.transpose(1, 2).flatten(2).flatten(0, 1)


def llama_attend_last(q, keys, values, lengths):
    each = zip(q.transpose(1, 2), keys[1], values[1], lengths)
    return torch.stack([grouped(x[None], k[None, :, :n], v[None, :, :n])[0].flatten() for x, k, v, n in each])


def row_scales(x):
    return x.abs().amax(1) / 127


def add_norm_quantise(x, residual, weight):
    return x + residual, None, row_scales(rms_norm(x + residual, weight))


def fp8_block_matmul(a, b, a_scales, b_scales):
    b_scales = b_scales.repeat_interleave(128, 0)[: len(b)]
    a, b = (x * s.repeat_interleave(128, 1)[:, : x.shape[1]] for x, s in ((a, a_scales), (b, b_scales)))
    return a @ b.T


def last_of(x, lengths):
    return x[torch.arange(len(x)), lengths - 1]


def dense(x, w, bias):
    return F.gelu(x @ w + bias)


def nibbles(words, count, dim):
    """The lowest first, along an axis."""
    return torch.stack([words >> 4 * i & 15 for i in range(count)], dim + 1).flatten(dim, dim + 1)


def gptq_matmul(x, packed, scales, points):
    zeros, scales = (t.repeat_interleave(128, 0) for t in (nibbles(points, 8, 1) + 1, scales))
    return x @ ((nibbles(packed, 8, 0) - zeros) * scales)


def awq_matmul(x, packed, scales, points):
    q, zeros = (nibbles(t, 8, 1).unflatten(1, (-1, 2, 4)).mT.flatten(1) for t in (packed, points))
    return x @ ((q - zeros.repeat_interleave(128, 0)) * scales.repeat_interleave(128, 0))


def fp4(packed, scales):
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=scales.dtype)
    values = torch.cat([sizes, -sizes])[nibbles(packed, 2, packed.ndim - 1)]
    return values * scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)


def grouped_matmul(x, w, starts):
    return torch.cat([x[rows] @ each for rows, each in zip(spans(starts), w)])


def backward_of(function, inputs, dy):
    """As a function of the inputs and `dy`, to be differentiated again."""
    return torch.autograd.grad(function(*inputs), inputs, dy, create_graph=True)


def conv2d_data_gradient(dy, w):
    x = dy.new_zeros([*dy.shape[:3], w.shape[2]], requires_grad=True)
    return backward_of(lambda x: conv2d(x, w), [x], dy)


def conv2d_weight_gradient(x, dy):
    w = dy.new_zeros([3, 3, x.shape[3], dy.shape[3]], requires_grad=True)
    return backward_of(lambda w: conv2d(x, w), [w], dy)


def cross_entropy_backward(dloss, logits, labels, lse):
    return backward_of(lambda x: cross_entropy(x + 0 * lse[:, None], labels)[0], [logits], dloss)


def attention_backward(do, q, k, v, o, lse):
    """For one head of keys."""
    p = (q @ k.mT / q.shape[-1] ** 0.5 - lse[..., None]).exp()
    ds = p * (do @ v.mT - (do * o).sum(-1, True)) / q.shape[-1] ** 0.5
    return ds @ k, (ds.mT @ q).sum(1, True), (p.mT @ do).sum(1, True)


def layer_norm_dropout_backward(dy, x, weight, centres, scales):
    forward = tilec.load(ROOT / "examples/layer_norm_dropout.tile").layer_norm_dropout
    zeros = torch.zeros(x.shape)
    dy = dy * forward(zeros, zeros[0], zeros[0] + 1, seed=7)[0]
    g, unit = dy * weight, (x - centres[:, None]) * scales[:, None]
    dx = (g - g.mean(1, True) - unit * (g * unit).mean(1, True)) * scales[:, None]
    return dx, (dy * unit).sum(0), dy.sum(0)


# By the file's name, then the kernel's if that differs.
IN_PYTORCH = {
    "attention": lambda *inputs, causal=False: attention_forward(*inputs, causal)[0],
    "attention_backward": attention_backward,
    "attention_backward:attention_forward": attention_forward,
    "batch_norm": batch_norm,
    "batched_matmul": torch.matmul,
    "blur:box_blur": lambda image: F.avg_pool2d(image[None], 3, 1, 1, count_include_pad=False)[0],
    "blur:gaussian_blur": gaussian_blur,
    "conv1d": lambda x, taps: F.conv1d(x[None], taps[None, None])[0],
    "conv2d": conv2d,
    "conv2d:conv2d_by_rows": conv2d,
    "conv2d_backward:conv2d_data_gradient": conv2d_data_gradient,
    "conv2d_backward:conv2d_weight_gradient": conv2d_weight_gradient,
    "cross_entropy": cross_entropy,
    "cross_entropy:cross_entropy_backward": cross_entropy_backward,
    "dense": dense,
    "dense:bias_gelu": lambda x, bias: F.gelu(x + bias),
    "depthwise_conv2d": lambda x, w: conv2d(x, w[:, :, None], groups=x.shape[3]),
    "distributed/layers:down": torch.matmul,
    "distributed/layers:finish": torch.add,
    "distributed/layers:up": dense,
    "embedding": lambda table, ids: table[ids],
    "fusion/attention": lambda q, k, v: attend(q, k, v)[0],
    "fusion/attention:hide_future": lambda x: x.masked_fill(ages(x.shape[1]) < 0, -torch.inf),
    "fusion/attention:matmul": torch.matmul,
    "fusion/attention:softmax": lambda x: x.softmax(-1),
    "fusion/attention:transposed": lambda x: x.mT,
    "fusion/decoder:normed_linear": lambda x, gain, w: rms_norm(x, gain) @ w,
    "fusion/decoder:packed_gated": lambda x, w: swiglu(x @ w),
    "fusion/decoder:rotate": rotate,
    "fusion/decoder:rotated_heads": lambda x, w, *turns: rotate(x @ w, *turns),
    "fusion/decoder:swiglu": swiglu,
    "fusion/layers:add_norm_quantise": add_norm_quantise,
    "fusion/layers:dequantised_linear": lambda x, q, scale: x @ (q * scale),
    "fusion/layers:gated": gated,
    "fusion/layers:linear": lambda x, w, bias, residual: F.silu(x @ w + bias) + residual,
    "fusion/layers:turned_sum": lambda x, bias, other: F.silu(x + bias).T + other,
    "fusion/parts:add": torch.add,
    "fusion/parts:add_bias": torch.add,
    "fusion/parts:dequantise": torch.mul,
    "fusion/parts:matmul": torch.matmul,
    "fusion/parts:multiply": torch.mul,
    "fusion/parts:rms_norm": rms_norm,
    "fusion/parts:row_scales": row_scales,
    "fusion/parts:silu": F.silu,
    "fusion/parts:transposed": torch.t,
    "gated_matmul": gated,
    "gelu": F.gelu,
    "gemv": torch.matmul,
    "gpt2/attention:attend_all": attend_all,
    "gpt2/layers:embed": lambda tokens, words, places: words[tokens] + places[: tokens.shape[1]],
    "gpt2/layers:embed_last": lambda tokens, lengths, words, places: (
        words[last_of(tokens, lengths)] + places[lengths - 1]
    ),
    "gpt2/layers:layer_norm": layer_norm,
    "gpt2/layers:linear_gelu": lambda x, w, bias: F.gelu(F.linear(x, w, bias), approximate="tanh"),
    "gpt2/layers:product": F.linear,
    "gpt2/layers:project": lambda x, w, bias: F.linear(x, w, bias).chunk(3, -1),
    "gpt2/layers:take_last": last_of,
    "grouped_matmul": grouped_matmul,
    "im2col": im2col,
    "int8_matmul": lambda x, w, x_scale, w_scale: (x * x_scale[:, None]) @ (w.T * w_scale),
    "latent_decode": latent_decode,
    "layer_norm": layer_norm,
    "layer_norm_dropout": layer_norm_dropout,
    "layer_norm_dropout:layer_norm_dropout_backward": layer_norm_dropout_backward,
    "linear_backward": lambda dy, x, w: (dy @ w.T, x.T @ dy, dy.sum(0)),
    "linear_recurrence": linear_recurrence,
    "llama/parts:attend_all": llama_attend_all,
    "llama/parts:attend_last": llama_attend_last,
    "llama/parts:linear": lambda x, w: x @ w[1],
    "llama/parts:rms_norm": lambda x, gains: F.rms_norm(x, x.shape[1:], gains[1], 1e-5),
    "llama/parts:swiglu": lambda gate, up: F.silu(gate) * up,
    "logsumexp": lambda x: x.logsumexp(1),
    "matmul": torch.matmul,
    "matmul_bias_relu": lambda x, w, bias: (x @ w + bias).relu(),
    "mlp": lambda x, w_in, bias, w_out: dense(x, w_in, bias) @ w_out,
    "narrow/fp8_block_matmul": fp8_block_matmul,
    "narrow/fp8_matmul": lambda a, b, a_scale, b_scale: a @ b.T * a_scale * b_scale,
    "narrow/int_weights:awq_matmul": awq_matmul,
    "narrow/int_weights:gptq_matmul": gptq_matmul,
    "narrow/int_weights:int8_matmul": lambda x, w, scales: x @ (w.T * scales),
    "narrow/mxfp4:mxfp4_grouped_matmul": lambda x, w, s, starts: grouped_matmul(x, fp4(w, s).mT, starts),
    "narrow/mxfp4:mxfp4_matmul": lambda x, *w: x @ fp4(*w).T,
    "narrow/nvfp4:nvfp4_dual_matmul": lambda *t: gated(fp4(*t[:2]), fp4(*t[2:4]).T, fp4(*t[4:]).T),
    "narrow/nvfp4:nvfp4_gemv": lambda *t: fp4(*t[:2]) @ fp4(*t[2:]),
    "narrow/nvfp4:nvfp4_grouped_matmul": lambda *t: grouped_matmul(fp4(*t[:2]), fp4(*t[2:4]).mT, t[4]),
    "narrow/nvfp4:nvfp4_matmul": lambda *t: fp4(*t[:2]) @ fp4(*t[2:]).T,
    "narrow/quantize:quantize_nvfp4": lambda x: (None, x.unflatten(1, (-1, 16)).abs().amax(2) / 6),
    "nearest_neighbours": nearest_neighbours,
    "packed_attention": lambda q, k, v, starts: torch.cat(
        [attend_all(q[at], k[at], v[at]) for at in spans(starts)]
    ),
    "paged_decode": paged_decode,
    "prefix_sum": lambda x: x.cumsum(0),
    "rms_norm": rms_norm,
    "softmax": lambda x: x.softmax(1),
    "sort:sort_vector": lambda x: x.sort(stable=True).values,
    "split_k_matmul": torch.matmul,
    "sum:total": torch.sum,
    "transpose": torch.t,
    "vector_add": torch.add,
    "window_attention": window_attention,
}
