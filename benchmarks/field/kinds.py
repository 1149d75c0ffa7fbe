"""The cases of `kinds.tile`, and the histogram, for any shape and type."""

from __future__ import annotations

import functools
from pathlib import Path

import torch
import torch.nn.functional as functional
from torch import Tensor

import tilec
from benchmarks.case import Case, Data, example, streaming
from benchmarks.examples import patches

TYPES = {
    **{"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16},
    **{"i64": torch.int64, "i32": torch.int32, "i16": torch.int16, "u8": torch.uint8},
}


@functools.cache
def _kernel(name: str) -> tilec.Kernel:
    return tilec.load(Path(__file__).with_name("kinds.tile"))[name].using(tuning=False)


def _values(data: Data, dtype: str, *shape: int, below: int | None = None, skew: float = 1) -> Tensor:
    """Normal floats, or integers. Those `below` a bound crowd towards 0 as `skew` grows past 1."""
    if data.blank or TYPES[dtype].is_floating_point:
        return data.normal(*shape, dtype=TYPES[dtype])
    draws = data.normal(*shape, dtype=torch.float32)
    if below is None:
        return torch.empty_like(draws, dtype=TYPES[dtype]).random_()
    return draws.uniform_().pow_(skew).mul_(below).clamp_max_(below - 1).to(TYPES[dtype])


def scan_rows(data: Data, rows: int, length: int, dtype: str, reverse: bool = False) -> Case:
    def exactly(x: Tensor) -> Tensor:
        return x.flip(1).double().cumsum(1).flip(1) if reverse else x.double().cumsum(1)

    x = _values(data, dtype, rows, length, below=8)
    more = {"keywords": {"reverse": reverse}, "tolerance": 1e-2 if x.itemsize == 2 else 1e-4}
    return streaming(_kernel("scan_rows"), [x], exactly, x.nbytes, **more)


def scan_columns(data: Data, length: int, columns: int, dtype: str) -> Case:
    def exactly(x: Tensor) -> Tensor:
        return x.T.contiguous().double().cumsum(1).T

    x = _values(data, dtype, length, columns, below=8)
    return streaming(
        _kernel("scan_columns"), [x], exactly, x.nbytes, tolerance=1e-2 if x.itemsize == 2 else 1e-4
    )


def compact(data: Data, length: int, dtype: str, percent: int) -> Case:
    """It also clears what it does not fill."""

    def exactly(x: Tensor, least: float) -> tuple[Tensor, Tensor]:
        kept = x[x.float() > least]
        return functional.pad(kept, (0, len(x) - len(kept))), torch.tensor(len(kept), device=x.device)

    x, least = (
        _values(data, dtype, length),
        float(torch.tensor(1 - percent / 100).mul(2).sub(1).erfinv() * 2**0.5),
    )
    return streaming(_kernel("compact"), [x, least], exactly, x.nbytes * (100 + percent) // 100, tolerance=0)


def sort_rows(data: Data, rows: int, length: int, dtype: str, below: int | None = None) -> Case:
    def plain(x: Tensor) -> Tensor:
        return x.sort(dim=1).values

    x = _values(data, dtype, rows, length, below=below, skew=4)
    more = {"peer_name": "PyTorch, with positions", "peer": plain, "graphs": False}
    return streaming(_kernel("sort_rows"), [x], plain, x.nbytes, tolerance=0, **more)


def argsort_rows(data: Data, rows: int, length: int, dtype: str, below: int | None = None) -> Case:
    def plain(x: Tensor) -> Tensor:
        return x.argsort(dim=1, descending=True, stable=True)

    def exactly(x: Tensor) -> Tensor:
        return plain(x + 0)  # -0 and 0 are equal

    x = _values(data, dtype, rows, length, below=below, skew=4)
    more = {"peer_name": "PyTorch", "peer": plain, "graphs": False}
    return streaming(_kernel("argsort_rows"), [x], exactly, 8 * x.numel(), **more)


def largest(data: Data, rows: int, length: int, k: int, dtype: str) -> Case:
    def exactly(x: Tensor) -> tuple[Tensor, ...]:
        return tuple(part[:, :k] for part in x.sort(dim=1, descending=True, stable=True))

    x, k = _values(data, dtype, rows, length), data.length(k)
    more = {"peer_name": "PyTorch, no order among equals", "peer": lambda x: x.topk(k), "keywords": {"K": k}}
    return streaming(_kernel("largest"), [x], exactly, (8 + x.itemsize) * k * len(x), tolerance=0, **more)


def histogram(data: Data, length: int, bins: int, dtype: str, skew: int) -> Case:
    x = _values(data, dtype, length, below=bins, skew=skew)
    return streaming(example("histogram"), [x, bins], lambda x, bins: x.bincount(minlength=bins), 4 * bins)


def weighted_histogram(data: Data, length: int, bins: int, dtype: str, skew: int) -> Case:
    def exactly(x: Tensor, weights: Tensor, bins: int) -> Tensor:
        return x.bincount(weights.double(), minlength=bins)

    arguments = [_values(data, dtype, length, below=bins, skew=skew), _values(data, "f32", length), bins]
    return streaming(_kernel("weighted_histogram"), arguments, exactly, 4 * bins, tolerance=1e-3)


def filter_image(data: Data, batch: int, height: int, width: int, taps: int, dtype: str) -> Case:
    def plain(image: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros_like(image, dtype=torch.float32)
        for patch, weight in zip(patches(image[..., None], taps), weights.flatten()):
            total.addcmul_(patch[..., 0], weight)
        return total

    image, weights = _values(data, dtype, batch, height, width), _values(data, "f32", taps, taps)
    return streaming(_kernel("filter_image"), [image, weights], plain, image.nbytes, tolerance=1e-2)


def laplacian(data: Data, depth: int, height: int, width: int, dtype: str) -> Case:
    def plain(u: Tensor) -> Tensor:
        padded = functional.pad(u.float(), [1] * 6)
        return sum((padded.roll(d, axis) for d in (-1, 1) for axis in range(3)), -6 * padded)[
            1:-1, 1:-1, 1:-1
        ]

    u = _values(data, dtype, depth, height, width)
    return streaming(_kernel("laplacian"), [u], plain, u.nbytes, tolerance=1e-2)


def max_pool(data: Data, batch: int, side: int, channels: int) -> Case:
    def plain(x: Tensor) -> Tensor:
        return functools.reduce(torch.maximum, (patch[:, ::2, ::2] for patch in patches(x, 3, -torch.inf)))

    x = data.normal(batch, side, side, channels)
    return streaming(_kernel("max_pool"), [x], plain, x.nbytes // 4, tolerance=0)


def depthwise_planes(data: Data, batch: int, channels: int, side: int, taps: int) -> Case:
    def plain(x: Tensor, w: Tensor) -> Tensor:
        pairs = zip(patches(x.permute(0, 2, 3, 1), taps), w.float().flatten(1).T)
        return functools.reduce(torch.add, (patch * tap for patch, tap in pairs)).permute(0, 3, 1, 2)

    x = data.normal(batch, channels, side, side)
    return streaming(_kernel("depthwise_planes"), [x, data.normal(channels, taps, taps)], plain, x.nbytes)


def to_planes(data: Data, height: int, width: int, channels: int) -> Case:
    def plain(image: Tensor, centres: Tensor) -> Tensor:
        return ((image - centres) / 64).permute(2, 0, 1)

    image = data.bytes(height, width, channels)
    return streaming(_kernel("to_planes"), [image, _values(data, "f32", channels)], plain, 2 * image.nbytes)


def blur_pixels(data: Data, height: int, width: int, channels: int) -> Case:
    def plain(image: Tensor) -> Tensor:
        return functools.reduce(torch.add, patches(image[None].short()))[0] // 9

    image = data.bytes(height, width, channels)
    return streaming(_kernel("blur_pixels"), [image], plain, image.nbytes)


def gated_linear_attention(data: Data, batch: int, length: int, heads: int, head: int) -> Case:
    def recurrent(*arguments: Tensor) -> Tensor:
        q, k, v, g = (x.float()[..., None, :] for x in arguments)
        state, o, keep = q.new_zeros(len(q), *q.shape[2:3], q.shape[4], q.shape[4]), q.clone(), g.exp()
        for t in range(q.shape[1]):
            o[:, t] = q[:, t] @ state.mul_(keep[:, t].mT).addcmul_(k[:, t].mT, v[:, t])
        return o[..., 0, :] * q.shape[4] ** -0.5

    q, k, v, g = (data.normal(batch, length, heads, head) for _ in range(4))
    more = {"tolerance": 2e-2, "fill": lambda: g.abs_().mul_(-0.05)}
    return streaming(_kernel("gated_linear_attention"), [q, k, v, g], recurrent, v.nbytes, **more)
