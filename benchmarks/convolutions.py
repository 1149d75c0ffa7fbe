"""The rows of convolutions and their gradients, channels last. A layer is named by its input, H x W x C."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor

import tilec
from benchmarks.case import Case, Data, Function, Rows, example


def _users(name: str) -> tilec.Kernel:
    return tilec.load(Path(__file__).with_name("field") / f"{name}.tile")[name].using(tuning=False)


def _first(x: Tensor) -> Tensor:
    """With the channels second, as PyTorch counts axes. Nothing moves."""
    return x.permute(0, 3, 1, 2)


def _last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _filters(w: Tensor) -> Tensor:
    """From [R, S, C, F], as cuDNN likes them."""
    return w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)


def _gradient(which: int, dy: Tensor, x: Tensor, filters: Tensor, stride: int) -> Tensor:
    """For the input, or for the weights."""
    geometry = [stride] * 2, [1, 1], [1, 1], False, [0, 0], 1
    wanted = [which == 0, which == 1, False]
    return torch.ops.aten.convolution_backward(_first(dy), _first(x), filters, None, *geometry, wanted)[which]


def _case(kernel: tilec.Kernel, arguments: Sequence[Tensor], peer: Function, terms: int, **more: Any) -> Case:
    more = {"expected": peer} | more
    return Case(kernel, tuple(arguments), work=2 * terms / 1e12, peer_name="cuDNN", peer=peer, **more)


def forward(data: Data, side: int, channels: int, stride: int = 1) -> Case:
    x, w = data.normal(128, side, side, channels), data.normal(3, 3, channels, channels)
    filters = _filters(w)

    def peer(x: Tensor, _: Tensor) -> Tensor:
        return _last(functional.conv2d(_first(x), filters, stride=stride, padding=1))

    terms = x[:, ::stride, ::stride, 0].numel() * w.numel()
    return _case(example("conv2d"), (x, w), peer, terms, keywords={"STRIDE": stride})


def with_relu(data: Data) -> Case:
    def plain(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        return _last(functional.conv2d(_first(x).float(), _first(w).float(), bias.float(), 2, 1).relu())

    def peer(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        if not x.is_cuda:
            return plain(x, w, bias).half()
        return _last(torch.cudnn_convolution_relu(_first(x), _first(w), bias, (2, 2), (1, 1), (1, 1), 1))

    x, w, bias = (
        data.normal(*shape, dtype=torch.half) for shape in ((128, 56, 56, 128), (128, 3, 3, 128), [128])
    )
    terms = x[:, ::2, ::2, 0].numel() * w.numel()
    return _case(_users("conv_relu"), (x, w, bias), peer, terms, expected=plain, tolerance=2e-3)


def users_weight_gradient(data: Data) -> Case:
    x, dy = (data.normal(256, 28, 28, 128) for _ in range(2))
    filters = _first(data.normal(128, 3, 3, 128))

    def peer(x: Tensor, dy: Tensor) -> Tensor:
        return _last(_gradient(1, dy, x, filters, 1))

    return _case(_users("conv_wgrad"), (x, dy), peer, x[..., 0].numel() * filters.numel(), tolerance=1e-2)


def weight_gradient(data: Data, side: int, channels: int) -> Case:
    x, dy = (data.normal(128, side, side, channels) for _ in range(2))
    filters = _filters(data.normal(3, 3, channels, channels))

    def peer(x: Tensor, dy: Tensor) -> Tensor:
        return _gradient(1, dy, x, filters, 1).permute(2, 3, 1, 0)

    kernel = example("conv2d_weight_gradient", "conv2d_backward")
    return _case(kernel, (x, dy), peer, x[..., 0].numel() * filters.numel(), tolerance=1e-2)


def data_gradient(data: Data, side: int, channels: int, stride: int = 1) -> Case:
    dy, w = data.normal(128, side // stride, side // stride, channels), data.normal(3, 3, channels, channels)
    x, filters = dy.new_empty(len(dy), *(stride * n for n in dy.shape[1:3]), w.shape[2]), _filters(w)

    def peer(dy: Tensor, _: Tensor) -> Tensor:
        return _last(_gradient(0, dy, x, filters, stride))

    kernel, terms = example("conv2d_data_gradient", "conv2d_backward"), dy[..., 0].numel() * w.numel()
    return _case(kernel, (dy, w), peer, terms, keywords={"STRIDE": stride})


RESNET: Rows = {
    f"conv-{side}x{side}x{channels}{'-stride-2' * (stride - 1)}": partial(
        forward, side=side, channels=channels, stride=stride
    )
    for side, channels, stride in (
        *((56, 64, 1), (56, 128, 2), (28, 128, 1), (28, 256, 2), (14, 256, 1), (14, 512, 2), (7, 512, 1)),
        (28, 256, 1),  # of Wide ResNet-50
    )
}
FUSED: Rows = {"conv-relu": with_relu}
GRADIENTS: Rows = {
    "conv-wgrad-28x28x128": users_weight_gradient,
    "conv-wgrad-14x14x256": partial(weight_gradient, side=14, channels=256),
    "conv-dgrad-28x28x128": partial(data_gradient, side=28, channels=128),
    "conv-dgrad-28x28x256-stride-2": partial(data_gradient, side=28, channels=256, stride=2),
}
