"""The two operators of `torch_backend/attention.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tilec.torch_backend.attention  # noqa: F401 (defines the operators)
from tilec.cost import tunables
from tilec.torch_backend.operations import View
from tilec.torch_backend.recorder import Recorder, composite, rule
from tilec.torch_backend.rules.matmuls import uses_tf32
from tilec.torch_backend.sizes import times, typical
from tilec.torch_backend.stages.attention import (
    BAND,
    BAND_UNIT,
    CLEARING,
    Attention,
    CausalAttention,
    MaskedAttention,
)
from tilec.torch_backend.stages.gradient import Gradient
from tilec.torch_backend.stages.mask_reach import QUERY_TILE, MaskReach, mask_reach

ours = torch.ops.tilec_backend


def _reach(recorder: Recorder, mask: View) -> MaskReach:
    """Every layer of a model has the same mask, so it is looked through once."""
    if (MaskReach, mask) not in recorder.shared:
        recorder.add(recorder.shared.setdefault((MaskReach, mask), mask_reach(mask)))
    return recorder.shared[MaskReach, mask]


def band(recorder: Recorder, behind: Tensor, ahead: Tensor) -> dict[str, View]:
    """From distances between queries and the keys that they see."""
    with recorder:
        widest = [((x.amax().long() + (BAND_UNIT - 1)) // BAND_UNIT).int() for x in (behind, ahead)]
    return dict(zip(BAND, map(recorder.view, widest)))


def _band_of_mask(recorder: Recorder, mask: Tensor) -> dict[str, View]:
    view = recorder.view(mask)
    if 0 in view.strides[2:] or 1 in view.shape[2:]:
        return {}
    if (BAND, view) not in recorder.shared:
        with recorder:
            own = mask[tuple(slice(1 if stride == 0 else None) for stride in view.strides[:2])]
            hidden = ~own if mask.dtype == torch.bool else own == -math.inf
            rows, columns = (torch.arange(n, device=mask.device, dtype=torch.int32) for n in mask.shape[2:])
            age = (rows[:, None] - columns).masked_fill(hidden, 0)
            youth = -age
            untouched, far = own if mask.dtype == torch.bool else own == 0, torch.iinfo(torch.int32).max
            sides = [rows[:, None] - columns, columns - rows[:, None]]
            nearest = [x.masked_fill(untouched | (x < 0), far).amin() for x in sides]
        clearing = dict(zip(CLEARING, map(recorder.view, nearest)))
        recorder.shared[BAND, view] = band(recorder, age, youth) | clearing
    return recorder.shared[BAND, view]


def _kind(mask: Tensor | None, causal: bool) -> type[Attention]:
    return CausalAttention if causal else Attention if mask is None else MaskedAttention


def _attend(
    recorder: Recorder, results: Sequence[Tensor], operands: Sequence[Any], causal: bool, scale: float
) -> None:
    q, _, _, mask = operands
    reads = [recorder.view(x) for x in operands if x is not None]
    if mask is not None:
        reads += _reach(recorder, reads[-1]).per_head()
    recorder.add(_kind(mask, causal)(tuple(reads), tuple(map(recorder.new, results)), scale, uses_tf32(q)))


def _shares(views: Sequence[View]) -> int:
    """Among how many blocks to share each head's keys, if a few queries would leave the GPU idle."""
    (batches, heads, queries, _), (_, groups, keys, _) = views[0].shape, views[1].shape
    is_flat = 1 in (batches, heads) or all(x.strides[0] == times(heads, x.strides[1]) for x in views[1:])
    if not (is_flat and heads == groups and keys.is_Integer and typical(queries) <= QUERY_TILE // 2):
        return 1
    most = min(tunables.BLOCKS_TO_SHARE_KEYS // typical(times(batches, heads)), keys // QUERY_TILE)
    return next((n for n in range(most, tunables.LEAST_SHARES_OF_KEYS - 1, -1) if keys % n == 0), 1)


def _weighed(tops: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
    top = tops.amax(1, keepdim=True)
    return top, (tops - top).exp() * totals


@composite(ours.attention.default)
def _attention(recorder: Recorder, results: Sequence[Tensor], *arguments: Any) -> Sequence[Tensor]:
    *operands, causal, scale, _ = arguments
    shares = 1 if causal else _shares([recorder.view(x) for x in operands if x is not None])
    if shares == 1:
        _attend(recorder, results, operands, causal, scale)
        return results
    with recorder:  # flash-decoding, with the shares in the place of heads
        (q, k, v), mask = (x.flatten(0, 1) for x in operands[:3]), operands[3]
        q, k, v = q[:, None].expand(-1, shares, -1, -1), *(x.unflatten(1, (shares, -1)) for x in (k, v))
        mask = None if mask is None else mask.flatten(0, 1).unflatten(2, (shares, -1)).transpose(1, 2)
    shapes = [(*q.shape[:3], v.shape[3]), q.shape[:3], q.shape[:3]]
    parts, tops, totals = (torch.empty(shape, dtype=torch.float32, device=q.device) for shape in shapes)
    _attend(recorder, (parts, tops, totals), (q, k, v, mask), causal, scale)
    with recorder:
        # With a weight for each element of the result, it is all one loop nest.
        _, weights = _weighed(*(x[..., None].expand_as(parts) for x in (tops, totals)))
        top, row_weights = _weighed(tops, totals)
        joined = (parts * weights).sum(1) / weights.sum(1), top, row_weights.sum(1)
        return [x.reshape(like.shape).to(like.dtype) for x, like in zip(joined, results)]


@rule(ours.attention_backward.default)
def _attention_backward(recorder: Recorder, results: Sequence[Tensor], *arguments: Any) -> None:
    gradient, q, k, v, result, top, total, mask, causal, scale = arguments
    reads = tuple(recorder.view(x) for x in (q, k, v, mask) if x is not None)
    limits = {} if mask is None else _band_of_mask(recorder, mask)
    described = (recorder.describe(result),)
    model = _kind(mask, causal)(reads, described, scale, uses_tf32(q), is_model=True, has_band=bool(limits))
    known = {"o": recorder.view(result), "top": recorder.view(top), "total": recorder.view(total), **limits}
    buffers = dict(enumerate(map(recorder.new, results)))
    recorder.add(Gradient.of(model, buffers, [recorder.view(gradient)], known))
