"""Pooling in two dimensions, and so in one, as elementwise work on each tap's elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilec.torch_backend.elements import wide
from tilec.torch_backend.operations import Unsupported
from tilec.torch_backend.recorder import Recorder, aten, composite, decomposition
from tilec.torch_backend.rules.movement import padded_index
from tilec.torch_backend.sizes import quotient, size_of

_MOST_TAPS = 16  # more would not fit one loop nest


class _Axis(NamedTuple):
    size: int
    stride: int
    padding: int
    dilation: int
    length: Any  # of the image
    count: Any  # of the windows

    def firsts(self, device: torch.device) -> Tensor:
        """Each window's first position inside the image."""
        starts = torch.arange(self.count, device=device) * self.stride - self.padding
        return starts.maximum(starts % self.dilation)

    def taps(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """For each tap, its position in each window, and whether that is inside the image."""
        starts = torch.arange(self.count, device=device) * self.stride - self.padding
        for tap in range(self.size):
            place = starts + tap * self.dilation
            yield place, (place >= 0) & (place < self.length)

    def windows(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """For each position of the image, in turn each window that may span it, and whether it does."""
        places, span = (
            torch.arange(self.length, device=device) + self.padding,
            (self.size - 1) * self.dilation + 1,
        )
        for back in range(-(-span // self.stride)):
            window = places // self.stride - back
            yield window, (window >= 0) & (window < self.count) & (places - window * self.stride < span)

    def divisors(self, windows: Tensor, counts_padding: bool) -> Tensor:
        starts, margin = windows * self.stride - self.padding, self.padding * counts_padding
        return (starts + self.size).clamp_max(self.length + margin) - starts.clamp_min(-margin)


def _axes(
    image: Tensor, pooled: Tensor, size: Any, stride: Any, padding: Any, dilation: Any = 1
) -> list[_Axis]:
    settings = ([x] if isinstance(x, int) else x for x in (size, stride or size, padding, dilation))
    pairs = zip(*((*x, *x)[:2] for x in settings), image.shape[-2:], pooled.shape[-2:])
    axes = [_Axis(*numbers) for numbers in pairs]
    if math.prod((axis.size - 1) * axis.dilation + 1 for axis in axes) > _MOST_TAPS:
        raise Unsupported(f"its window has more than {_MOST_TAPS} elements")
    if not image.is_floating_point():
        raise Unsupported("it pools integers")
    return axes


def _pairs(rows: Any, columns: Any) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    for (i, has_row), (j, has_column) in itertools.product(rows, columns):
        yield i[:, None], j, has_row[:, None] & has_column


def _at(x: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """In the layout of `x`."""
    if x.ndim == 4 and size_of(x.stride(1)) == 1:
        return padded_index(x.permute(0, 2, 3, 1), [None, i, j]).permute(0, 3, 1, 2)
    return padded_index(x, [*[None] * (x.ndim - 2), i, j])


@composite(aten.max_pool2d_with_indices.default)
def _max_pool(recorder: Recorder, promised: Sequence[Tensor], x: Tensor, size: Any, *rest: Any) -> Any:
    axes = _axes(x, promised[0], size, *(*rest, *((), 0, 1)[len(rest) :])[:3])
    with recorder:
        i, j = (axis.firsts(x.device) for axis in axes)
        best, place = torch.full_like(promised[0], -math.inf), i[:, None] * x.shape[-1] + j
        for i, j, is_inside in _pairs(*(axis.taps(x.device) for axis in axes)):
            value = _at(x, i, j)
            wins = is_inside & ((value > best) | value.isnan())
            best, place = value.where(wins, best), (i * x.shape[-1] + j).where(wins, place)
        return best, place


@decomposition(aten.max_pool2d_with_indices_backward.default)
def _max_pool_backward(gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    *settings, _, places = rest
    height, width = x.shape[-2:]
    own = torch.arange(height, device=x.device)[:, None] * width + torch.arange(width, device=x.device)
    total = torch.zeros_like(x, dtype=wide(x.dtype))
    for i, j, spans in _pairs(*(axis.windows(x.device) for axis in _axes(x, gradient, *settings))):
        total = total + _at(gradient, i, j).masked_fill(~spans | (_at(places, i, j) != own), 0)
    return total.to(x.dtype)


def _divisors(axes: Sequence[_Axis], i: Tensor, j: Tensor, counts_padding: Any, divisor: Any) -> Any:
    return divisor or axes[0].divisors(i, counts_padding) * axes[1].divisors(j, counts_padding)


@composite(aten.avg_pool2d.default)
def _average_pool(recorder: Recorder, promised: Tensor, x: Tensor, size: Any, *rest: Any) -> Tensor:
    stride, padding, _, *division = (*rest, *((), 0, False, True, None)[len(rest) :])
    axes = _axes(x, promised, size, stride, padding)
    with recorder:
        total = torch.zeros_like(promised, dtype=wide(x.dtype))
        for i, j, _ in _pairs(*(axis.taps(x.device) for axis in axes)):
            total = total + _at(x, i, j)
        i, j = (torch.arange(axis.count, device=x.device) for axis in axes)
        return (total / _divisors(axes, i[:, None], j, *division)).to(x.dtype)


@decomposition(aten.avg_pool2d_backward.default)
def _average_pool_backward(
    gradient: Tensor, x: Tensor, size: Any, stride: Any, padding: Any, _: bool, *division: Any
) -> Tensor:
    axes, total = _axes(x, gradient, size, stride, padding), torch.zeros_like(x, dtype=wide(x.dtype))
    for i, j, spans in _pairs(*(axis.windows(x.device) for axis in axes)):
        share = _at(gradient, i, j).to(total.dtype) / _divisors(axes, i, j, *division)
        total = total + share.masked_fill(~spans, 0)
    return total.to(x.dtype)


def _factors(image: Tensor, counts: Sequence[Any]) -> list[Any]:
    if any(
        quotient(size_of(length), size_of(count)) is None for length, count in zip(image.shape[-2:], counts)
    ):
        raise Unsupported("its windows differ in size")
    return [n for length, count in zip(image.shape[-2:], counts) for n in (count, length // count)]


@decomposition(aten._adaptive_avg_pool2d.default)
def _adaptive_pool(x: Tensor, counts: Sequence[Any]) -> Tensor:
    return x.reshape(*x.shape[:-2], *_factors(x, counts)).mean((-3, -1))


@decomposition(aten._adaptive_avg_pool2d_backward.default)
def _adaptive_pool_backward(gradient: Tensor, x: Tensor) -> Tensor:
    factors = _factors(x, gradient.shape[-2:])
    shares = gradient[..., None, :, None] / (factors[1] * factors[3])
    return shares.expand(*x.shape[:-2], *factors).reshape(x.shape)
