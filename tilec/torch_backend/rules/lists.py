"""The `_foreach_` operators of optimisers: one operator for each tensor, which then fuses as any other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilec.torch_backend.recorder import DECOMPOSITIONS, aten, decomposition

_NAMESAKES = """
    abs add ceil clamp_max clamp_min cos div erf exp expm1 floor lerp log log10 log1p log2 max mul neg pow
    reciprocal round rsqrt sigmoid sign sin sqrt sub tanh trunc
"""


def _enter(name: str, function: Callable[..., Tensor]) -> None:
    def each(*arguments: Any, **keywords: Any) -> list[Tensor]:
        count = next(len(x) for x in arguments if isinstance(x, list | tuple))
        columns = (x if isinstance(x, list | tuple) else [x] * count for x in arguments)
        return [function(*row, **keywords) for row in zip(*columns)]

    packet = getattr(aten, f"_foreach_{name}")
    for overload in packet.overloads():
        if not overload.endswith("out") and not (name.startswith("addc") and overload == "Tensor"):
            DECOMPOSITIONS[getattr(packet, overload)] = each


for _name in _NAMESAKES.split():
    _enter(_name, getattr(torch, _name))
_enter("maximum", torch.clamp_min)
_enter("minimum", torch.clamp_max)
_enter("zero", torch.zeros_like)
_enter("copy", lambda x, source, *_: aten.copy.default(x, source))
_enter("addcmul", lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value))
_enter("addcdiv", lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value))


@decomposition(aten._foreach_norm.Scalar)
def _norms(tensors: list[Tensor], order: Any = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]
