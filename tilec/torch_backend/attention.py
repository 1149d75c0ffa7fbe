"""Routes `scaled_dot_product_attention` to an operator of our own, before autograd sees it.

PyTorch would pick one of five operators, by device and version, and each saves other things for its backward.
"""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import multi_head_attention_forward, scaled_dot_product_attention

from tilec.torch_backend.repeated_heads import unrepeat_heads

WIDEST_HEAD = 256
_LARGEST_SCALE = 1e30


def route_attention(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        if isinstance(promised := node.meta.get("example_value"), Tensor):
            strides = [s.node.hint if isinstance(s, torch.SymInt) else s for s in promised.stride()]
            if None not in strides:
                node.target = _attend
                order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
                repeats = unrepeat_heads(node)
                node.args = (order, repeats, *node.args)
    for node in module.graph.find_nodes(op="call_function", target=multi_head_attention_forward):
        node.target = _multi_head_attention()
    module.recompile()
    for node in module.graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint
    ):
        route_attention(getattr(module, node.args[0].target))


@functools.cache
def _multi_head_attention() -> Callable[..., Any]:
    """Dynamo does not look inside `nn.MultiheadAttention`'s function. This copy of it calls `_attend`."""
    original = multi_head_attention_forward
    names = original.__globals__ | {
        "scaled_dot_product_attention": functools.partial(_attend, [2, 0, 1, 3], 1)
    }
    copy = types.FunctionType(original.__code__, names, None, original.__defaults__)
    copy.__module__, names[original.__name__] = __name__, copy
    return copy


def _attend(
    order: list[int],
    repeats: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`order` lists the result's dimensions as they lie in memory, which later views rely on.

    The model had repeated each head of keys and values `repeats` times.
    """
    q, k, v, mask = (_autocast(x) if x is not None else None for x in (query, key, value, attn_mask))
    assert q is not None and k is not None and v is not None
    is_plain = dropout_p == 0 and (
        scale is None or (isinstance(scale, int | float) and abs(scale) < _LARGEST_SCALE)
    )
    if not is_plain or not _fits(q, k, v, mask, is_causal):
        key, value = (x.repeat_interleave(repeats, 1) if repeats > 1 else x for x in (key, value))
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    width, _ = int(q.shape[-1]), int(v.shape[-1])  # `int` makes the graph hold for these head sizes alone
    scale = 1 / math.sqrt(width) if scale is None else scale
    if q.ndim == 3:
        q, k, v, order = q[None], k[None], v[None], [0, *(dim + 1 for dim in order)]
    if mask is not None:
        mask = mask.expand(*q.shape[:3], k.shape[2])
    shape, groups = (*q.shape[:3], v.shape[3]), k.shape[1]
    is_one_query = statically_known_true(q.shape[2] == 1) and [dim for dim in order if dim != 2] == [0, 1, 3]
    if is_one_query and not is_causal:  # the heads of a group become the rows of one product
        q, order = q.squeeze(2).unflatten(1, (groups, -1)), [0, 1, 2, 3]
        mask = None if mask is None else mask.squeeze(2).unflatten(1, (groups, -1))
    result = attention(q, k, v, mask, bool(is_causal), float(scale), order)[0]
    result = result.view(shape) if is_one_query and not is_causal else result
    return result[0] if query.ndim == 3 else result


def _autocast(x: Tensor) -> Tensor:
    is_cast = torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


def _fits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    """Dynamo has run the call on fake tensors, so it is a valid one."""
    tensors = [x for x in (q, k, v, mask) if x is not None]
    if torch._C._are_functorch_transforms_active() or q.device.type not in ("cpu", "cuda"):
        return False
    if any(x.is_nested or hasattr(x, "__tensor_flatten__") or x.device != q.device for x in tensors):
        return False
    if any(isinstance(size, torch.SymInt) and size.node.hint is None for x in tensors for size in x.shape):
        return False
    if mask is not None and (is_causal or mask.requires_grad or mask.ndim > q.ndim):
        return False
    return (
        q.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and q.ndim == k.ndim == v.ndim
        and q.ndim in (3, 4)
        and all(x.numel() > 0 for x in tensors)
        and q.shape[:-3] == k.shape[:-3]
        and k.shape[:-1] == v.shape[:-1]
        and q.shape[-3] % k.shape[-3] == 0
        and q.shape[-1] <= WIDEST_HEAD
        and v.shape[-1] <= WIDEST_HEAD
    )


# The two bodies run only where PyTorch has to run a whole graph. `rules/attention.py` has the usual way.
def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = q.float() @ _for_each_head(k, q).mT * scale
    if causal:
        mask = torch.ones_like(scores, dtype=torch.bool).tril()
    if mask is None:
        return scores
    return scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _results(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*q.shape[:3], v.shape[3])
    result = torch.empty_permuted(shape, rest[-1], dtype=q.dtype, device=q.device)
    top, total = (q.new_empty(shape[:3], dtype=torch.float32) for _ in range(2))
    return result, top, total


def _gradients(_: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, order: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, each row's top score, and the sum of its powers, which is 1 if it sees no key."""
    result, top, total = _results(q, k, v, order)
    scores = _scores(q, k, mask, causal, scale)
    top.copy_(scores.amax(-1).clamp_min(torch.finfo(torch.float32).min))
    p = (scores - top[..., None]).exp()
    total.copy_(p.sum(-1).clamp_min(1))
    return result.copy_(p / total[..., None] @ _for_each_head(v, q)), top, total


def _backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Tensor,
    top: Tensor,
    total: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = _gradients(gradient, q, k, v)
    p = (_scores(q, k, mask, causal, scale) - top[..., None]).exp() / total[..., None]
    gradient = gradient.float()
    ds = p * (gradient @ _for_each_head(v, q).mT - (gradient * result).sum(-1, keepdim=True)) * scale
    for summed, parts in ((dk, ds.mT @ q.float()), (dv, p.mT @ gradient)):
        summed.copy_(parts.unflatten(1, (k.shape[1], -1)).sum(2))
    return dq.copy_(ds @ _for_each_head(k, q)), dk, dv


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, mask, ctx.causal, ctx.scale, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(q, k, v, *output, mask)


def _differentiate(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *attention_backward(gradient, *ctx.saved_tensors, ctx.causal, ctx.scale), None, None, None, None


attention = torch.library.custom_op("tilec_backend::attention", _forward, mutates_args=())
attention_backward = torch.library.custom_op("tilec_backend::attention_backward", _backward, mutates_args=())
attention.register_fake(_results)
attention_backward.register_fake(_gradients)
attention.register_autograd(_differentiate, setup_context=_save)
