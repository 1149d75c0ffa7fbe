"""Variances, and the norms that are made of them. Equal elements are exactly their own mean."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tilec.torch_backend.elements import wide
from tilec.torch_backend.recorder import aten, decomposition
from tilec.torch_backend.rules.reductions import Dims, enter_reduction, reduced_count, reduced_dims

# These two exist only while a graph is recorded.
ours = torch.ops.tilec_backend
torch.library.define("tilec_backend::pivot", "(Tensor x, int[] dim, bool keepdim) -> Tensor")
torch.library.define("tilec_backend::centre", "(Tensor x, int[]? dim=None, bool keepdim=False) -> Tensor")
torch.library.register_fake("tilec_backend::pivot", torch.amax)
enter_reduction("pivot", ours.pivot.default)


@decomposition(ours.centre.default)
def _centre(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The mean, summed as distances from a pivot. One outlier is never the pivot, nor is an infinity."""
    dims, widened = reduced_dims(x, dim), x.to(wide(x.dtype))
    pivot = ours.pivot(widened, dims, True)
    pivot = pivot.masked_fill(pivot.isinf(), 0)
    mean = pivot + (widened - pivot).mean(dims, keepdim=True)
    return (mean if keepdim else mean.squeeze(dims)).to(x.dtype)


def refined_operator(node: fx.Node) -> Any:
    """Autograd writes the gradient of a variance with `x - x.mean()`, which needs the variance's own mean."""
    is_mean = node.target in (aten.mean.default, aten.mean.dim) and not node.kwargs
    if not is_mean or node.meta.get("partitioner_tag") != "is_backward":
        return node.target
    centres = any(user.target is aten.sub.Tensor and user.args == (node.args[0], node) for user in node.users)
    return ours.centre.default if centres else node.target


def _moments(x: Tensor, dim: Dims, correction: Any, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The variance and the mean, not yet rounded. Squares are taken about the mean, so nothing cancels."""
    x = x.to(wide(x.dtype))
    mean = _centre(x, dim, keepdim=True)
    centred = x - mean
    freedom = torch.sym_max(reduced_count(x, dim) - (1 if correction is None else correction), 0)
    variance = (centred * centred).sum(dim, keepdim) / freedom
    return variance, mean if keepdim else mean.squeeze(reduced_dims(x, dim))


@decomposition(aten.var_mean.correction)
def _var_mean(x: Tensor, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Any:
    return tuple(moment.to(x.dtype) for moment in _moments(x, dim, correction, keepdim))


@decomposition(aten.var.correction)
def _var(x: Tensor, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    return _var_mean(x, dim, correction, keepdim)[0]


@decomposition(aten.std_mean.correction)
def _std_mean(x: Tensor, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Any:
    variance, mean = _moments(x, dim, correction, keepdim)
    return variance.sqrt().to(x.dtype), mean.to(x.dtype)


@decomposition(aten.std.correction)
def _std(x: Tensor, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    return _std_mean(x, dim, correction, keepdim)[0]


# PyTorch's own decompositions of group norm scale `x` and its mean apart, and those products cancel.
@decomposition(aten.native_group_norm.default)
def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Any:
    batch, channels, places, groups, eps = settings
    grouped = x.to(wide(x.dtype)).reshape(batch, groups, channels // groups, places)
    variance, mean = _moments(grouped, [2, 3], 0, keepdim=True)
    scale = torch.rsqrt(variance + eps)
    y = (grouped - mean) * scale
    y = y if weight is None else y * weight.reshape(groups, -1, 1)
    y = y if bias is None else y + bias.reshape(groups, -1, 1)
    return y.reshape(x.shape).to(x.dtype), mean.squeeze((2, 3)), scale.squeeze((2, 3))


@decomposition(aten.native_group_norm_backward.default)
def _group_norm_backward(
    gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *settings: Any
) -> Sequence[Tensor | None]:
    batch, channels, places, groups, wanted = settings
    dtype, shape = wide(x.dtype), (batch, groups, channels // groups, places)
    mean, scale = (moment.to(dtype)[..., None, None] for moment in (mean, scale))
    dy, unit = gradient.to(dtype).reshape(shape), (x.to(dtype).reshape(shape) - mean) * scale
    along, total = (dy * unit).sum(3, keepdim=True), dy.sum(3, keepdim=True)
    gain = 1 if weight is None else weight.to(dtype).reshape(groups, -1, 1)
    slope, offset = ((sums * gain).sum(2, keepdim=True) / (shape[2] * places) for sums in (along, total))
    dx = ((dy * gain - offset - unit * slope) * scale).reshape(x.shape)
    results = dx, along.sum(0).reshape(channels), total.sum(0).reshape(channels)
    return [result if is_wanted else None for result, is_wanted in zip(results, wanted)]
