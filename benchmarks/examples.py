"""A row for each example that no other group times: beside a copy's bandwidth, or PyTorch for a product."""

from __future__ import annotations

import dataclasses

import torch
import torch.nn.functional as functional
from torch import Tensor

from benchmarks import field
from benchmarks.case import Case, Data, Function, example, rows_of, streaming

F32 = torch.float32


def absolute_difference(data: Data) -> Case:
    a, b = data.bytes(16384, 8192), data.bytes(16384, 8192)
    kernel = example("absolute_difference")
    return streaming(kernel, [a, b], lambda a, b: a.maximum(b) - a.minimum(b), a.nbytes)


def adamw(data: Data) -> Case:
    """Nothing may change until all gradients have proved finite. No cache holds them, so they count twice."""

    def plain(weights: Tensor, first: Tensor, second: Tensor, gradients: Tensor) -> tuple[Tensor, ...]:
        g = gradients.float().mean(0)
        m, v = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g * g
        update = m / (1 - 0.9**10) / ((v / (1 - 0.999**10)).sqrt() + 1e-8)
        return g.new_zeros((), dtype=torch.int32), weights - 1e-3 * (update + 0.01 * weights), m, v

    state = [data.normal(1 << 25, dtype=F32) for _ in range(3)]
    arguments = [*state, data.normal(4, 1 << 25, dtype=torch.float16)]
    more = {"keywords": {"step": 10}, "updated": (0, 1, 2), "fill": state[2].abs_}
    return streaming(example("adamw"), arguments, plain, 3 * state[0].nbytes + arguments[3].nbytes, **more)


def batch_norm(data: Data) -> Case:
    """No cache holds x from its statistics to its use, so it counts twice."""

    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        variance, mean = torch.var_mean(x.float(), 0, correction=0)
        return ((x - mean) * (variance + 1e-5).rsqrt() * weight + bias).relu(), mean, variance

    x, vectors = data.normal(128 * 56 * 56, 256), (data.normal(256, dtype=F32) for _ in range(2))
    return streaming(example("batch_norm"), [x, *vectors], plain, 2 * x.nbytes, tolerance=1e-2)


def bias_gelu(data: Data) -> Case:
    x, kernel = data.normal(16384, 8192), example("bias_gelu", "dense")
    return streaming(kernel, [x, data.normal(8192)], lambda x, b: functional.gelu(x.float() + b), x.nbytes)


def box_blur(data: Data) -> Case:
    def plain(image: Tensor) -> Tensor:
        return functional.avg_pool2d(image[None], 3, 1, 1, count_include_pad=False)[0]

    image = data.normal(8192, 8192, dtype=F32)
    return streaming(example("box_blur", "blur"), [image], plain, image.nbytes)


def gaussian_blur(data: Data) -> Case:
    """Its two stages each read and write an image."""

    def plain(image: Tensor) -> Tensor:
        bell = (torch.arange(-4, 5, device=image.device).square() / -4.5).softmax(0)
        for _ in range(2):
            padded = functional.pad(image[None], (4, 4), mode="replicate")[0]
            image = sum((bell[d] * padded[:, d : d + image.shape[1]] for d in range(9)), 0 * image).T
        return image

    image = data.normal(8192, 8192, dtype=F32)
    return streaming(example("gaussian_blur", "blur"), [image], plain, 3 * image.nbytes)


def conv1d(data: Data) -> Case:
    def plain(x: Tensor, taps: Tensor) -> Tensor:
        return sum((taps[k] * x[k : len(x) - 8 + k] for k in range(1, 9)), taps[0] * x[:-8])

    x = data.normal(1 << 26, dtype=F32)
    return streaming(example("conv1d"), [x, data.normal(9, dtype=F32)], plain, x.nbytes)


def cross_entropy_backward(data: Data) -> Case:
    def plain(dloss: Tensor, logits: Tensor, labels: Tensor, _: Tensor) -> Tensor:
        slope = logits.float().softmax(1)
        slope[torch.arange(len(slope)), labels] -= 1
        return slope * dloss[:, None]

    logits, (dloss, lse) = data.normal(4096, 32768), (data.normal(4096, dtype=F32) for _ in range(2))
    labels = data.integers(torch.randint(logits.shape[1], logits.shape[:1]))
    kernel = example("cross_entropy_backward", "cross_entropy")
    return streaming(kernel, [dloss, logits, labels, lse], plain, logits.nbytes)


def patches(x: Tensor, taps: int = 3, fill: float = 0) -> list[Tensor]:
    """A batch of images, channels last, as each tap of a square filter sees it."""
    padded = functional.pad(x, (0, 0, *[taps // 2] * 4), value=fill)
    return [padded[:, r : r + x.shape[1], s : s + x.shape[2]] for r in range(taps) for s in range(taps)]


def depthwise_conv2d(
    data: Data, batch: int = 128, side: int = 56, channels: int = 256, taps: int = 3
) -> Case:
    def plain(x: Tensor, w: Tensor) -> Tensor:
        return sum((patch * tap for patch, tap in zip(patches(x, taps), w.float().flatten(0, 1))), 0 * x)

    x = data.normal(batch, side, side, channels)
    return streaming(example("depthwise_conv2d"), [x, data.normal(taps, taps, channels)], plain, x.nbytes)


def im2col(data: Data) -> Case:
    x = data.normal(64, 56, 56, 128)
    return streaming(example("im2col"), [x], lambda x: torch.cat(patches(x), 3).flatten(0, 2), 9 * x.nbytes)


def embedding(data: Data) -> Case:
    table = data.normal(32768, 4096)
    ids = data.integers(torch.randperm(len(table)))
    return streaming(example("embedding"), [table, ids], lambda table, ids: table[ids], table.nbytes)


def embedding_backward(data: Data) -> Case:
    def plain(dy: Tensor, ids: Tensor, dtable: Tensor) -> Tensor:
        return dtable.index_add(0, ids, dy.float())

    dy, dtable = data.normal(16384, 4096), data.normal(16384, 4096, dtype=F32)
    arguments = [dy, data.integers(torch.randperm(len(dy))), dtable]
    return streaming(
        example("embedding_backward", "embedding"), arguments, plain, dtable.nbytes, updated=(2,)
    )


def grayscale(data: Data) -> Case:
    def plain(image: Tensor) -> Tensor:
        red, green, blue = image.int().unbind(2)
        return (299 * red + 587 * green + 114 * blue + 500) // 1000

    image = data.bytes(8192, 8192, 3)
    return streaming(example("grayscale"), [image], plain, image.nbytes // 3)


def _standardized(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    variance, centre = torch.var_mean(x.float(), 1, correction=0)
    return (x - centre[:, None]) * (scale := (variance + 1e-5).rsqrt())[:, None], centre, scale


_NO_DROPOUT = {"seed": 7, "rate": 0.0}  # the random numbers are drawn all the same


def _dropout(x: Tensor) -> Tensor:
    return x * (torch.rand_like(x) >= _NO_DROPOUT["rate"])


def beside_pytorch(case: Case, plain: Function | None = None) -> Case:
    """For a kernel that arithmetic or latency bounds, of which a copy says little."""
    plain = plain or case.expected
    return dataclasses.replace(case, peer_name="PyTorch", peer=plain, compiled=plain)


def layer_norm_dropout(data: Data) -> Case:
    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        unit, *statistics = _standardized(x)
        return _dropout(unit * weight + bias).to(x.dtype), *statistics

    arguments, kernel = [data.normal(32768, 4096), data.normal(4096), data.normal(4096)], "layer_norm_dropout"
    return beside_pytorch(
        streaming(example(kernel), arguments, plain, arguments[0].nbytes, keywords=_NO_DROPOUT)
    )


def layer_norm_dropout_backward(data: Data) -> Case:
    def plain(dy: Tensor, x: Tensor, weight: Tensor, centres: Tensor, scales: Tensor) -> tuple[Tensor, ...]:
        unit, dy = (x - centres[:, None]) * scales[:, None], _dropout(dy.float())
        g = dy * weight
        dx = (g - g.mean(1, True) - unit * (g * unit).mean(1, True)) * scales[:, None]
        return dx.to(x.dtype), (dy * unit).sum(0), dy.sum(0)

    dy, x, statistics = *(data.normal(16384, 4096) for _ in range(2)), data.normal(2, 16384, dtype=F32)
    kernel = example("layer_norm_dropout_backward", "layer_norm_dropout")
    arguments = [dy, x, data.normal(4096), *statistics]
    return beside_pytorch(streaming(kernel, arguments, plain, x.nbytes, keywords=_NO_DROPOUT))


def linear_recurrence(data: Data) -> Case:
    def plain(gates: Tensor, x: Tensor) -> Tensor:
        keep, h = gates.float().sigmoid(), x.float()
        for t in range(1, h.shape[1]):
            h[:, t].addcmul_(keep[:, t], h[:, t - 1])
        return h

    gates, x = data.normal(8, 2048, 4096), data.normal(8, 2048, 4096)
    return streaming(example("linear_recurrence"), [gates, x], plain, x.nbytes)


def logsumexp(data: Data) -> Case:
    return streaming(example("logsumexp"), [data.normal(4096, 32768, dtype=F32)], lambda x: x.logsumexp(1), 0)


def nearest_neighbours(data: Data, count: int = 4096, among: int = 16384, axes: int = 3, k: int = 8) -> Case:
    def exactly(queries: Tensor, points: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.cdist(queries.double(), points.double()).topk(k, largest=False))

    def plain(queries: Tensor, points: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.cdist(queries, points).topk(k, largest=False))

    arguments, k = (data.normal(count, axes, dtype=F32), data.normal(among, axes, dtype=F32)), data.length(k)
    work = 3 * arguments[0].numel() * len(arguments[1]) / 1e12
    # Rounding may turn two nearly equal distances round, and then their positions differ.
    more = {"peer_name": "PyTorch", "peer": plain, "keywords": {"K": k}, "tolerance": 3e-2}
    return Case(example("nearest_neighbours"), arguments, exactly, work, **more)


def prefix_sum(data: Data) -> Case:
    x = data.normal(1 << 26, dtype=F32)
    return streaming(example("prefix_sum"), [x], lambda x: x.cumsum(0, dtype=torch.float64), x.nbytes)


def rope(data: Data) -> Case:
    def plain(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
        angle, (a, b) = positions[:, None, None] * frequencies, x.chunk(2, 2)
        return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], 2)

    x = data.normal(32768, 32, 128)
    frequencies = 10000 ** -torch.linspace(0, 1, x.shape[2] // 2, device=data.device)
    arguments = [x, data.integers(torch.arange(len(x))), frequencies]
    return streaming(example("rope"), arguments, plain, x.nbytes, updated=(0,))


def _sample(data: Data, name: str, **keywords: int) -> Case:
    """With so small a share, the same work must find the likeliest token."""
    logits, more = data.normal(256, 32768, dtype=F32), {"seed": 7, "p": 1e-9, **keywords}
    return streaming(example(name, "sampling"), [logits], lambda x: x.argmax(1), 0, keywords=more)


def _draw(shares: Tensor, ids: Tensor, p: float) -> Tensor:
    kept = shares * (shares.cumsum(1) - shares < p)
    return ids.gather(1, (kept / torch.empty_like(kept).exponential_()).argmax(1, keepdim=True))[:, 0]


def top_k_sample(data: Data) -> Case:
    def plain(logits: Tensor) -> Tensor:
        best, ids = logits.topk(case.keywords["K"])
        return _draw(best.softmax(1), ids, case.keywords["p"])

    case = _sample(data, "top_k_sample", K=data.length(50))
    return beside_pytorch(case, plain)


def top_p_sample(data: Data) -> Case:
    """A search for the threshold is no single pass, so its peer is the usual way in PyTorch, by a sort."""

    def plain(logits: Tensor) -> Tensor:
        shares, ids = logits.softmax(1).sort(dim=1, descending=True)
        return _draw(shares, ids, case.keywords["p"])

    case = _sample(data, "top_p_sample")
    return dataclasses.replace(case, peer_name="PyTorch", peer=plain, graphs=False)


def saxpy(data: Data) -> Case:
    x, y = (data.normal(1 << 26, dtype=F32) for _ in range(2))
    return streaming(example("saxpy"), [2.5, x, y], lambda a, x, y: y + a * x, y.nbytes, updated=(2,))


def sort_vector(data: Data) -> Case:
    return dataclasses.replace(field.sort(data), kernel=example("sort_vector", "sort"))


def total(data: Data) -> Case:
    x = data.normal(1 << 27, dtype=F32)
    return streaming(example("total", "sum"), [x], lambda x: x.sum(dtype=torch.float64), 0, fill=x.abs_)


_CASES = (
    *(absolute_difference, adamw, batch_norm, bias_gelu, box_blur, conv1d, cross_entropy_backward),
    *(depthwise_conv2d, embedding, embedding_backward, gaussian_blur, grayscale, im2col, layer_norm_dropout),
    *(layer_norm_dropout_backward, linear_recurrence, logsumexp, nearest_neighbours, prefix_sum, rope),
    *(saxpy, sort_vector, top_k_sample, top_p_sample, total),
)
ROWS = rows_of("example", *_CASES)
