"""Operators that move elements: gathers, and those that put a tensor together from pieces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilec.torch_backend.operations import Buffer, Gather, Piece, Unsupported, View
from tilec.torch_backend.recorder import Recorder, aten, decomposition, rule
from tilec.torch_backend.rules.elementwise import apply
from tilec.torch_backend.sizes import ONE, ZERO, Size, sizes_of, times


def _gather(
    recorder: Recorder, result: Tensor, x: Tensor, sources: Sequence[int | None], indices: dict[int, View]
) -> None:
    """`sources` has the dimension of `x` that each of the result's walks; `indices` pick from the others."""
    view, buffer = recorder.view(x), recorder.new(result)
    if not x.ndim:
        raise Unsupported("it indexes a tensor of no dimensions")
    strides = tuple(ZERO if dim is None else view.strides[dim] for dim in sources)
    walked = View(view.buffer, buffer.shape, strides, view.offset)
    indexed = view.dims(list(indices))
    reads = (walked, *(index.broadcast_to(buffer.shape) for index in indices.values()))
    recorder.add(Gather(reads, (buffer,), "gathered", indexed.shape, indexed.strides))


def _followed_by(view: View, count: int) -> View:
    return replace(view, shape=(*view.shape, *[ONE] * count), strides=(*view.strides, *[ZERO] * count))


@rule(aten.embedding.default)
def _embedding(recorder: Recorder, result: Tensor, table: Tensor, ids: Tensor, *_: Any) -> None:
    _gather(recorder, result, table, [*[None] * ids.ndim, 1], {0: _followed_by(recorder.view(ids), 1)})


@rule(aten.gather.default)
def _gather_along(recorder: Recorder, result: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> None:
    if index.ndim != x.ndim:
        raise Unsupported("it indexes a tensor of no dimensions")
    dim %= x.ndim or 1
    _gather(
        recorder, result, x, [None if d == dim else d for d in range(x.ndim)], {dim: recorder.view(index)}
    )


@rule(aten.index_select.default)
def _index_select(recorder: Recorder, result: Tensor, x: Tensor, dim: int, index: Tensor) -> None:
    dim %= x.ndim or 1
    sources = [None if d == dim else d for d in range(x.ndim)]
    _gather(recorder, result, x, sources, {dim: _followed_by(recorder.view(index), x.ndim - 1 - dim)})


@rule(aten.index.Tensor)
def _index(recorder: Recorder, result: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> None:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype not in (torch.int64, torch.int32) for index in given.values()):
        raise Unsupported("it selects by a mask")
    others = [dim for dim in range(x.ndim) if dim not in given]
    # As in NumPy, the indices' dimensions replace the indexed ones if those are neighbours, else they lead.
    before = min(given) if max(given) - min(given) < len(given) else 0
    sources = [*others[:before], *[None] * (result.ndim - len(others)), *others[before:]]
    views = {}
    for dim, index in given.items():
        wrapped = torch.empty_like(index, dtype=torch.int64)
        apply(recorder, wrapped, "index", "where({0} < 0, {0} + {1}, {0})", (index, x.shape[dim]))
        views[dim] = _followed_by(recorder.view(wrapped), len(others) - before)
    _gather(recorder, result, x, sources, views)


def _put(recorder: Recorder, source: Tensor, target: View) -> None:
    if source.dtype != target.buffer.dtype:
        cast = torch.empty_like(source, dtype=target.buffer.dtype)
        recorder.copy(recorder.view(source), cast)
        source = cast
    recorder.add(Piece((recorder.broadcast(source, target.shape),), (target.buffer,), target))


def _part(buffer: Buffer, dim: int, start: Size, length: Size) -> View:
    shape = (*buffer.shape[:dim], length, *buffer.shape[dim + 1 :])
    return View(buffer, shape, buffer.strides, times(start, buffer.strides[dim]))


@rule(aten.cat.default)
def _cat(recorder: Recorder, result: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> None:
    parts = [x for x in tensors if all(recorder.known(size) != 0 for size in x.shape)]
    if len(parts) == 1:
        return recorder.copy(recorder.view(parts[0]), result)
    buffer, dim, start = recorder.new(result), dim % result.ndim, ZERO
    for part in parts:
        length = recorder.known(part.shape[dim])
        _put(recorder, part, _part(buffer, dim, start, length))
        start += length


def _overwrite(recorder: Recorder, result: Tensor, x: Tensor, source: Tensor, part: Tensor) -> None:
    """`part` is a view of the result."""
    if sizes_of(part.shape) == sizes_of(result.shape):
        return recorder.copy(recorder.view(source), result)
    buffer, described = recorder.new(result), recorder.describe(part)
    offset = recorder.known(part.storage_offset() - result.storage_offset())
    _put(recorder, x, buffer.whole)
    _put(recorder, source, View(buffer, described.shape, described.strides, offset))


@rule(aten.slice_scatter.default)
def _slice_scatter(recorder: Recorder, result: Tensor, x: Tensor, source: Tensor, *where: Any) -> None:
    _overwrite(recorder, result, x, source, aten.slice(result, *where))


@rule(aten.select_scatter.default)
def _select_scatter(recorder: Recorder, result: Tensor, x: Tensor, source: Tensor, *where: Any) -> None:
    _overwrite(recorder, result, x, source, aten.select(result, *where))


@rule(aten.constant_pad_nd.default)
def _pad(recorder: Recorder, result: Tensor, x: Tensor, pad: Sequence[Any], value: Any = 0) -> None:
    filled, inside = torch.empty_like(result), result
    apply(recorder, filled, "constant", "{0}", [value], [result.dtype], result.dtype, cost=0)
    for dim, before, after in zip(range(x.ndim - 1, -1, -1), pad[::2], pad[1::2]):
        first, last = (-amount if amount < 0 else 0 for amount in (before, after))  # a negative amount crops
        with recorder:
            x = x.narrow(dim, first, x.shape[dim] - first - last)
        inside = inside.narrow(dim, before + first, x.shape[dim])
    _overwrite(recorder, result, filled, x, inside)


@decomposition(aten.repeat.default)
def _repeat(x: Tensor, repeats: Sequence[Any]) -> Tensor:
    pairs = list(zip(repeats, [*[1] * (len(repeats) - x.ndim), *x.shape]))
    spread = x.reshape([n for count, size in pairs for n in (1, size)[bool(count == 1) :]])
    spread = spread.expand([n for count, size in pairs for n in (count, size)[bool(count == 1) :]])
    return spread.clone(memory_format=torch.contiguous_format).view([count * size for count, size in pairs])


@decomposition(aten.scatter.value)
def _scatter_value(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """With one place in each row, as in a loss's gradient, a comparison does it."""
    dim %= x.ndim or 1
    wanted = [1 if d == dim else size for d, size in enumerate(x.shape)]
    if not x.ndim or list(index.shape) != wanted:
        return NotImplemented
    positions = torch.arange(x.shape[dim], device=x.device)
    checked = positions.gather(0, index.reshape(-1)).view(index.shape)  # the same, if all are in range
    return x.masked_fill(positions.view(-1, *[1] * (x.ndim - 1 - dim)) == checked, value)
