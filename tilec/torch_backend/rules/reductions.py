"""Reductions. Six are the language's own, and the others are written with those."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tilec.cost import tunables
from tilec.torch_backend.elements import conversion, wide
from tilec.torch_backend.operations import Buffer, Map, Reduce, Unsupported, View
from tilec.torch_backend.recorder import DECOMPOSITIONS, RULES, Recorder, aten, decomposition, prims
from tilec.torch_backend.sizes import ONE, ZERO, row_major, typical

Dims = int | list[int] | None


def reduced_dims(x: Tensor, dims: Dims) -> list[int]:
    """No dimensions stands for all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(dim % x.ndim for dim in listed) if x.ndim else []


def enter_reduction(function: str, *operators: Any) -> None:
    def record(
        recorder: Recorder, result: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False, **_: Any
    ) -> None:
        if function in ("any", "all") and dim is not None and not isinstance(dim, int) and not dim:
            raise Unsupported("it reduces no dimension")
        view, buffer = recorder.view(x), recorder.new(result)
        dtype = torch.bool if function in ("any", "all") else result.dtype
        if dtype != x.dtype and not (x.is_floating_point() and dtype == wide(x.dtype)):
            view = _cast(recorder, view, dtype).whole
        reduced = reduced_dims(x, dim)
        # In the order of memory, so that two reductions of one tensor walk it alike.
        removed = view.dims([d for d in view.memory_order if d in reduced and view.shape[d] != 1])
        kept = [(ONE, ZERO) if d in reduced else pair for d, pair in enumerate(zip(view.shape, view.strides))]
        strides = [stride for d, (_, stride) in enumerate(kept) if keepdim or d not in reduced]
        operand = View(
            view.buffer, (*buffer.shape, *removed.shape), (*strides, *removed.strides), view.offset
        )
        if removed.shape:
            gives = dtype if function in ("any", "all") else wide(dtype)
            if function != "pivot" and _goes_by_rows(buffer, removed):
                shape = operand.shape[:-1]
                rows = Buffer(gives, buffer.device, shape, row_major(shape))
                recorder.add(Reduce((operand,), (rows,), function))
                operand = rows.whole
            total = Buffer(gives, buffer.device, buffer.shape, buffer.strides)
            recorder.add(Reduce((operand,), (total,), function))
            operand = total.whole
        recorder.copy(operand, result)

    RULES.update(dict.fromkeys(operators, record))


def _goes_by_rows(result: Buffer, removed: View) -> bool:
    """Where its dimensions do not merge, blocks share only the outermost, which may be short."""
    *outer, row = map(typical, removed.shape)
    return result.count == 1 and len(outer) > 1 and min(math.prod(outer), row) >= tunables.ENOUGH_ELEMENTS


def _cast(recorder: Recorder, view: View, dtype: torch.dtype) -> Buffer:
    buffer = view.dense(dtype)
    recorder.add(Map((view,), (buffer,), conversion(view.buffer.dtype, dtype)))
    return buffer


enter_reduction("sum", aten.sum.default, aten.sum.dim_IntList, prims.sum)
enter_reduction("prod", aten.prod.default, aten.prod.dim_int)
enter_reduction("max", aten.amax, aten.max.default)
enter_reduction("min", aten.amin, aten.min.default)
enter_reduction("any", aten.any.default, aten.any.dim, aten.any.dims)
enter_reduction("all", aten.all.default, aten.all.dim, aten.all.dims)


def reduced_count(x: Tensor, dim: Dims) -> Any:
    return math.prod(x.shape[d] for d in reduced_dims(x, dim))


@decomposition(aten.mean.default, aten.mean.dim)
def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or x.dtype
    return (x.to(dtype).sum(dim, keepdim, dtype=wide(dtype)) / reduced_count(x, dim)).to(dtype)


def _best(reduce: Any, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The best value, and the first place that has it or a NaN."""
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    best, length = reduce(x, dim, keepdim=True), x.shape[dim]
    positions = torch.arange(length, device=x.device).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    first = positions.masked_fill((x != best) & (x == x), length).amin(dim, keepdim)
    return best if keepdim else best.squeeze(dim), first


def _place_of_best(reduce: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        return _best(reduce, x.reshape(-1), 0, False)[1].view([1] * x.ndim * keepdim)
    return _best(reduce, x, dim, keepdim)[1]


DECOMPOSITIONS[aten.max.dim] = functools.partial(_best, torch.amax)
DECOMPOSITIONS[aten.min.dim] = functools.partial(_best, torch.amin)
DECOMPOSITIONS[aten.argmax] = functools.partial(_place_of_best, torch.amax)
DECOMPOSITIONS[aten.argmin] = functools.partial(_place_of_best, torch.amin)


@decomposition(aten.logsumexp.default)
def _logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    x = x.to(wide(dtype))
    top = x.amax(reduced_dims(x, dim), keepdim=True)
    top = top.masked_fill(top.isinf(), 0)
    total = (x - top).exp().sum(dim, keepdim=True).log() + top
    return (total if keepdim else total.squeeze(reduced_dims(x, dim))).to(dtype)
