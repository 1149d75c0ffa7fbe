"""The decompositions that the partitioner needs, to save a loss's logits and not their larger log-softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.utils.weak import WeakTensorKeyDictionary

aten = torch.ops.aten
_PYTORCHS = get_decompositions(
    [aten._log_softmax, aten._log_softmax_backward_data, aten.nll_loss_forward, aten.nll_loss_backward]
)
_MEAN = 1  # of PyTorch's reductions
# For a gradient with one element in each row, those. Knowing the rows' sums makes the next step elementwise.
_row_sums = WeakTensorKeyDictionary()


def _nll_backward(gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *rest: Any) -> Tensor:
    if x.ndim != 2:
        return _PYTORCHS[aten.nll_loss_backward.default](gradient, x, target, weight, *rest)
    reduction, ignored, total_weight = rest
    is_counted = target.long() != ignored
    target = torch.where(is_counted, target.long(), 0)
    gradient = gradient / total_weight if reduction == _MEAN else gradient
    gradient = gradient if weight is None else gradient * weight[target]
    picked = torch.where(is_counted, -gradient, 0).unsqueeze(1)
    result = torch.where(torch.arange(x.shape[1], device=x.device) == target.unsqueeze(1), picked, 0)
    _row_sums[result] = picked
    return result


def _log_softmax_backward(gradient: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    if gradient not in _row_sums or dim not in (1, -1):
        return _PYTORCHS[aten._log_softmax_backward_data.default](gradient, result, dim, dtype)
    wide = torch.promote_types(gradient.dtype, torch.float32)
    return (gradient.to(wide) - result.to(wide).exp() * _row_sums[gradient].to(wide)).to(dtype)


LOSSES: dict[Any, Callable[..., Any]] = {
    **_PYTORCHS,
    aten.nll_loss_backward.default: _nll_backward,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
}
