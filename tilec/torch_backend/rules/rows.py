"""Scans, sorts and top-k."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilec.cost import tunables
from tilec.ir import KernelBuilder, Value
from tilec.torch_backend.elements import TYPES, converted
from tilec.torch_backend.operations import Formula, Unsupported
from tilec.torch_backend.recorder import RULES, Recorder, aten, rule
from tilec.torch_backend.stages.rows import Rows


def _add(recorder: Recorder, results: Sequence[Tensor], x: Tensor, dim: int, formula: Formula) -> None:
    if not x.ndim:
        raise Unsupported("its tensor has no dimensions")
    recorder.add(Rows((recorder.view(x),), tuple(map(recorder.new, results)), dim % x.ndim, formula))
    if results[1:] and (length := recorder.known(x.shape[dim])).is_Integer:
        recorder.shared[Rows, recorder.view(results[1]).buffer] = int(length)  # its positions are below that


def _enter_scan(name: str) -> None:
    def record(recorder: Recorder, result: Tensor, x: Tensor, dim: int, **_: Any) -> None:
        types = x.dtype, result.dtype
        _add(recorder, [result], x, dim, lambda k, x, axis: [k.call(name, converted(x, *types), axis=axis)])

    RULES[getattr(aten, name).default] = record


_enter_scan("cumsum")
_enter_scan("cumprod")


@rule(aten.sort.default, aten.sort.stable)
def _sort(
    recorder: Recorder,
    results: Sequence[Tensor],
    x: Tensor,
    dim: int = -1,
    descending: bool = False,
    **_: Any,
) -> None:
    # A radix sort takes a pass for each byte, and positions, as of the experts that `topk` chose, have few.
    limit = recorder.shared.get((Rows, recorder.view(x).buffer), math.inf)
    narrow = next(
        (t for t in (torch.uint8, torch.int16, torch.int32) if limit <= torch.iinfo(t).max + 1), None
    )

    def sort(k: KernelBuilder, x: Value, axis: int) -> list[Value]:
        x = x.to(TYPES[narrow]) if narrow else x
        return [k.call(name, x, axis=axis, descending=descending) for name in ("sort", "argsort")]

    _add(recorder, results, x, dim, sort)


@rule(aten.topk.default)
def _topk(
    recorder: Recorder,
    results: Sequence[Tensor],
    x: Tensor,
    count: Any,
    dim: int = -1,
    largest: bool = True,
    *_: Any,
) -> None:
    if isinstance(count, torch.SymInt) or count > tunables.SURELY_HELD:
        raise Unsupported(f"its k is dynamic or above {tunables.SURELY_HELD}")
    _add(recorder, results, x, dim, lambda k, x, axis: k.call("topk", x, count, axis=axis, largest=largest))
