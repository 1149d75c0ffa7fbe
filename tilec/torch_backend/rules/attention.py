"""The two operators of `torch_backend/attention.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tilec.torch_backend.attention  # noqa: F401 (defines the operators)
from tilec.torch_backend.operations import View
from tilec.torch_backend.recorder import Recorder, rule
from tilec.torch_backend.rules.matmuls import uses_tf32
from tilec.torch_backend.stages.attention import BAND, BAND_UNIT, Attention, CausalAttention, MaskedAttention
from tilec.torch_backend.stages.gradient import Gradient
from tilec.torch_backend.stages.mask_reach import MaskReach, mask_reach

ours = torch.ops.tilec_backend


def _reach(recorder: Recorder, mask: View) -> MaskReach:
    """Every layer of a model has the same mask, so it is looked through once."""
    if (MaskReach, mask) not in recorder.shared:
        recorder.add(recorder.shared.setdefault((MaskReach, mask), mask_reach(mask)))
    return recorder.shared[MaskReach, mask]


def band(recorder: Recorder, behind: Tensor, ahead: Tensor) -> dict[str, View]:
    """From distances between queries and the keys that they see."""
    with recorder:
        widest = [(x.amax().long() + (BAND_UNIT - 1)) // BAND_UNIT for x in (behind, ahead)]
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
        recorder.shared[BAND, view] = band(recorder, age, youth)
    return recorder.shared[BAND, view]


def _kind(mask: Tensor | None, causal: bool) -> type[Attention]:
    return CausalAttention if causal else Attention if mask is None else MaskedAttention


@rule(ours.attention.default)
def _attention(recorder: Recorder, results: Sequence[Tensor], *arguments: Any) -> None:
    q, k, v, mask, causal, scale, _ = arguments
    reads = [recorder.view(x) for x in (q, k, v, mask) if x is not None]
    if mask is not None:
        reads += _reach(recorder, reads[-1]).per_head()
    recorder.add(_kind(mask, causal)(tuple(reads), tuple(map(recorder.new, results)), scale, uses_tf32(q)))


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
