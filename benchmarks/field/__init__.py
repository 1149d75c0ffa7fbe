"""Kernels without a large product, as their users wrote them: scans, sorts, stencils, sparse rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor

import tilec
from benchmarks.case import Case, Data, Function, example, streaming

F32 = torch.float32


def _case(
    file: str, arguments: Sequence[Tensor], expected: Function, written: int, tolerance: float, **more: Any
) -> Case:
    library = tilec.load(Path(__file__).with_name(f"{file}.tile"))
    (kernel,) = (library[name].using(tuning=False) for name in library)
    return streaming(kernel, arguments, expected, written, tolerance=tolerance, **more)


def histogram(data: Data) -> Case:
    x = data.bytes(1 << 27)
    return streaming(example("histogram"), [x], lambda x: torch.bincount(x, minlength=256), 0, tolerance=0)


def prefix_sum(data: Data) -> Case:
    x = data.normal(1 << 26, dtype=F32)
    peer = {"peer_name": "CUB", "peer": lambda x: x.cumsum(0)}
    return _case("prefix_sum", [x], lambda x: x.cumsum(0, dtype=torch.float64), x.nbytes, 1e-4, **peer)


def row_cumsum(data: Data) -> Case:
    x = data.normal(8192, 8192, dtype=F32)
    return _case("row_cumsum", [x], lambda x: x.cumsum(1), x.nbytes, 1e-5, compiled=lambda x: x.cumsum(1))


def sort(data: Data) -> Case:
    """PyTorch also sorts positions, so it does more than a sort of keys alone."""
    x = data.normal(1 << 24, dtype=F32)
    peer = {"peer_name": "PyTorch, with positions", "peer": lambda x: x.sort().values}
    return _case("sort", [x], peer["peer"], x.nbytes, 0, graphs=False, **peer)


def row_sort(data: Data) -> Case:
    def plain(x: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.sort(dim=1, stable=True))

    x = data.normal(8192, 1024, dtype=F32)
    return _case("row_sort", [x], plain, 3 * x.nbytes, 0, peer_name="PyTorch", peer=plain)


def topk(data: Data) -> Case:
    x, k = data.normal(4096, 32768, dtype=F32), data.length(32)

    def break_ties() -> None:
        x.view(torch.int32).bitwise_and_(-32768).bitwise_or_(
            torch.randperm(x.shape[1], device=x.device).int()
        )

    def plain(x: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.topk(k, dim=1))

    more = {"peer_name": "PyTorch", "peer": plain, "keywords": {"K": k}, "fill": break_ties}
    return _case("topk", [x], plain, 12 * k * len(x), 0, **more)


def sampling(data: Data) -> Case:
    logits, most = data.normal(64, 151936, dtype=F32), data.length(64)
    temperature, k, p, u = torch.rand(4, len(logits), device=data.device)
    settings = [0.6 + 0.4 * temperature, (most * (1 + 2 * k) / 3).int(), 0.8 + 0.15 * p, 0.999 * u]

    def pick(best: Tensor, ids: Tensor, temperature: Tensor, k: Tensor, p: Tensor, u: Tensor) -> Tensor:
        is_kept = torch.arange(most, device=best.device) < k[:, None]
        weight = ((best - best[:, :1]) / temperature[:, None]).exp() * is_kept
        weight = weight * (weight.cumsum(1) - weight < p[:, None] * weight.sum(1, keepdim=True))
        passed = weight.cumsum(1) < u[:, None] * weight.sum(1, keepdim=True)
        return ids.gather(1, passed.sum(1, keepdim=True))[:, 0]

    def exactly(logits: Tensor, *settings: Tensor) -> Tensor:
        best, ids = logits.sort(dim=1, descending=True, stable=True)
        return pick(best[:, :most].double(), ids[:, :most], *settings)

    def plain(logits: Tensor, *settings: Tensor) -> Tensor:
        return pick(*logits.topk(most), *settings)

    more = {"peer_name": "PyTorch", "peer": plain, "compiled": plain, "keywords": {"MOST": most}}
    return _case("sampling", [logits, *settings], exactly, 0, 0, fill=lambda: logits.mul_(3), **more)


def selective_scan(
    data: Data, batch: int = 2, width: int = 5120, length: int = 4096, states: int = 16
) -> Case:
    def recurrent(*arguments: Tensor) -> tuple[Tensor, Tensor]:
        u, delta, a, b, c, skip, z = (x.float() for x in arguments)
        dt = functional.softplus(delta)
        state, y, added = a.new_zeros(len(u), *a.shape), torch.empty_like(dt), dt * u
        for t in range(u.shape[2]):
            state.mul_((dt[:, :, t, None] * a).exp_()).addcmul_(added[:, :, t, None], b[:, None, :, t])
            y[:, :, t] = (state * c[:, None, :, t]).sum(2)
        return (y + skip[:, None] * u) * functional.silu(z), state

    u, delta, z = (data.normal(batch, width, length) for _ in range(3))
    b, c = (data.normal(batch, states, length) for _ in range(2))
    rates = 0.5 + torch.rand(u.shape[1], b.shape[1], device=data.device)
    a = -torch.arange(1, b.shape[1] + 1, device=data.device) * rates
    arguments = [u, delta, a, b, c, data.normal(width, dtype=F32), z]
    return _case("selective_scan", arguments, recurrent, u.nbytes, 1e-2, fill=lambda: delta.sub_(3))


def gated_delta(data: Data, batch: int = 2, length: int = 4096, heads: int = 32, head: int = 128) -> Case:
    def recurrent(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        batch, length, heads, head = q.shape
        state, o, keep = g.new_zeros(batch, heads, head, head), g.new_empty(q.shape), g.exp()
        q, k = q.float()[..., None, :], k.float()[..., None, :]
        for t in range(length):
            state.mul_(keep[:, t, :, None, None])
            fresh = (v[:, t, :, None] - k[:, t] @ state) * beta[:, t, :, None, None]
            o[:, t] = (q[:, t] @ state.addcmul_(k[:, t].mT, fresh))[:, :, 0]
        return o * head**-0.5, state

    def normalize() -> None:
        for x in (q, k):
            x.copy_(functional.normalize(x.float(), dim=-1))

    q, k, v = (data.normal(batch, length, heads, head) for _ in range(3))
    g, beta = (scale * torch.rand(q.shape[:3], device=data.device) for scale in (-0.1, 1))
    return _case("gated_delta", [q, k, v, g, beta], recurrent, v.nbytes, 2e-2, fill=normalize)


def bn_stats(data: Data, rows: int = 128 * 56 * 56, channels: int = 256) -> Case:
    def plain(x: Tensor) -> tuple[Tensor, ...]:
        return torch.var_mean(x.float(), 0, correction=0)[::-1]

    x = data.normal(rows, channels)
    return _case("bn_stats", [x], plain, 0, 1e-3, compiled=plain, fill=lambda: x.add_(0.5))


def groupnorm_silu(data: Data, batch: int = 32, pixels: int = 64 * 64, channels: int = 320) -> Case:
    x, weight, bias = data.normal(batch, pixels, channels), data.normal(channels), data.normal(channels)
    groups = math.gcd(32, len(bias) // 2)

    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        normed = functional.group_norm(x.mT.float(), groups, weight.float(), bias.float())
        return functional.silu(normed).mT.to(x.dtype).contiguous()

    more = {"compiled": plain, "keywords": {"G": groups}, "fill": lambda: x.add_(0.5)}
    return _case("groupnorm_silu", [x, weight, bias], plain, x.nbytes, 1e-2, **more)


def blur(data: Data) -> Case:
    def plain(image: Tensor, weights: Tensor) -> Tensor:
        (height, width), padded = image.shape, functional.pad(image, (2, 2, 2, 2))
        taps = (weights[r, s] * padded[r : r + height, s : s + width] for r in range(5) for s in range(5))
        return sum(taps, torch.zeros_like(image))

    image, weights = data.normal(8192, 8192, dtype=F32), data.normal(5, 5, dtype=F32)
    return _case("blur", [image, weights], plain, image.nbytes, 1e-5, compiled=plain)


def causal_conv1d(
    data: Data, batch: int = 4, length: int = 4096, channels: int = 5376, taps: int = 4
) -> Case:
    def plain(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        padded = functional.pad(x, (0, 0, taps - 1, 0))
        y = sum((padded[:, i : i + x.shape[1]].float() * w[:, i].float() for i in range(taps)), bias.float())
        return functional.silu(y).to(x.dtype)

    x = data.normal(batch, length, channels)
    arguments = [x, data.normal(channels, taps), data.normal(channels)]
    return _case("causal_conv1d", arguments, plain, x.nbytes, 1e-2, compiled=plain)


def spmv(data: Data, rows: int = 1 << 20, median: int = 7, skewed: bool = True, band: int = 0) -> Case:
    """Skewed lengths follow a power law, up to 50,000. A `band` keeps the entries so near the diagonal."""
    count = data.length(rows)
    draws = torch.rand(count, generator=torch.Generator().manual_seed(0)).clamp_min(1e-9)
    lengths = median * ((6 * draws**-0.75 - 3) / 7 if skewed else draws + 0.5)
    lengths = lengths.clamp_max(min(count, 50000)).long()
    lengths[::17] = 0
    starts = data.integers(functional.pad(lengths.cumsum(0), (1, 0)))
    columns = torch.empty(int(lengths.sum()), dtype=torch.int32, device=data.device)
    values, made = torch.empty_like(columns, dtype=F32), {}

    def fill() -> None:
        made["rows"] = rows = torch.repeat_interleave(starts.diff().long())
        places = (rows + torch.randint_like(rows, band or count)) % count
        columns.copy_((rows * count + places).sort().values % count)
        matrix = (starts, columns, values.normal_(), (count, count))
        made["matrix"] = torch.sparse_csr_tensor(*matrix, check_invariants=False)

    def exactly(_: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
        return torch.zeros_like(x, dtype=torch.float64).index_add_(
            0, made["rows"], values.double() * x[columns]
        )

    x = data.normal(count, dtype=F32)
    more = {"peer_name": "cuSPARSE", "peer": lambda *tensors: made["matrix"] @ tensors[-1], "fill": fill}
    return _case("spmv", [starts, columns, values, x], exactly, x.nbytes, 1e-5, graphs=False, **more)
