"""The two operators of `torch_backend/attention.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tilec.torch_backend.attention  # noqa: F401 (defines the operators)
from tilec.torch_backend.operations import View
from tilec.torch_backend.recorder import Recorder, rule
from tilec.torch_backend.rules.matmuls import uses_tf32
from tilec.torch_backend.stages.attention import Attention, AttentionBackward, Settings
from tilec.torch_backend.stages.mask_reach import MaskReach, mask_reach

ours = torch.ops.tilec_backend


def _reach(recorder: Recorder, mask: View) -> MaskReach:
    """Every layer of a model has the same mask, so it is looked through once."""
    if (MaskReach, mask) not in recorder.shared:
        recorder.add(recorder.shared.setdefault((MaskReach, mask), mask_reach(mask)))
    return recorder.shared[MaskReach, mask]


@rule(ours.attention.default)
def _attention(recorder: Recorder, results: Sequence[Tensor], *arguments: Any) -> None:
    q, k, v, mask, causal, scale, _ = arguments
    reads = [recorder.view(x) for x in (q, k, v, mask) if x is not None]
    if mask is not None:
        reads += _reach(recorder, reads[-1]).per_head()
    recorder.add(
        Attention(tuple(reads), tuple(map(recorder.new, results)), Settings(causal, scale, uses_tf32(q)))
    )


@rule(ours.attention_backward.default)
def _attention_backward(recorder: Recorder, results: Sequence[Tensor], *arguments: Any) -> None:
    gradient, q, k, v, result, top, share, mask, causal, scale = arguments
    with recorder:
        delta = (gradient.float() * result.float()).sum(-1)
    reads = [recorder.view(x) for x in (q, k, v, gradient, top, share, delta, mask) if x is not None]
    buffers = tuple(map(recorder.new, results))
    recorder.add(AttentionBackward(tuple(reads), buffers, Settings(causal, scale, uses_tf32(q))))
