"""Scatters: a copy of a tensor, with the elements that indices pick overwritten or added to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilec.torch_backend.elements import typed, wide
from tilec.torch_backend.operations import Buffer, Gather, Map, Piece, Position, Scatter, Unsupported, View
from tilec.torch_backend.recorder import Recorder, aten, decomposition, rule
from tilec.torch_backend.rules.elementwise import infix
from tilec.torch_backend.rules.movement import Picks, along, numpy_picks, patch, slices
from tilec.torch_backend.sizes import ONE, Sizes, row_major, size_of, times, typical


class _Writes(NamedTuple):
    recorder: Recorder
    picks: Picks
    shape: Sizes  # of what is written
    device: torch.device

    def buffer(self, dtype: torch.dtype, shape: Sizes | None = None) -> Buffer:
        shape = self.shape if shape is None else shape
        return Buffer(dtype, self.device, shape, row_major(shape))

    def write(self, target: View, kind: str, *operands: View) -> None:
        nothing, (reads, *layout) = self.buffer(torch.bool), self.picks.of(target, self.shape)
        self.recorder.add(Scatter((*reads, *operands), (nothing,), *layout, kind=kind))
        self.recorder.add(Piece((nothing.whole,), (target.buffer,), nothing.whole))

    def last_of_equals(self, shape: Sizes) -> View:
        """Which of the writes no later one overwrites."""
        add, order = self.recorder.add, self.buffer(torch.int64, (times(*self.shape),))
        zeros, lasts = (self.buffer(torch.int64, shape) for _ in range(2))
        last, is_last, numbered = self.buffer(torch.int64), self.buffer(torch.bool), row_major(self.shape)
        add(Position((), (order,)))
        add(Map((), (zeros,), lambda k: typed(k, 0, torch.int64), cost=0))
        add(Piece((zeros.whole,), (lasts,), lasts.whole))
        self.write(lasts.whole, "max", View(order, self.shape, numbered))
        reads, *layout = self.picks.of(lasts.whole, self.shape)
        add(Gather(reads, (last,), *layout))
        add(Map((last.whole, View(order, self.shape, numbered)), (is_last,), infix("eq")))
        return is_last.whole


def _scatter(
    recorder: Recorder, result: Tensor, x: Tensor, picks: Picks, shape: Any, values: Tensor, kind: str
) -> None:
    """`values` broadcast to `shape`."""
    if not x.ndim or values.ndim > len(shape):
        raise Unsupported("it indexes a tensor of no dimensions")
    is_ordered = not result.is_cuda or torch.are_deterministic_algorithms_enabled()
    if kind == "add" and is_ordered and result.is_cuda and result.is_floating_point():
        raise Unsupported("PyTorch is set to be deterministic")
    if kind != "store" and not result.is_floating_point() and result.dtype.itemsize < 4:
        raise Unsupported(f"no atomic takes {result.dtype}")
    dtype = result.dtype if kind == "store" else wide(result.dtype)
    updated = result if dtype == result.dtype else torch.empty_like(result, dtype=dtype)
    writes = _Writes(recorder, picks, tuple(map(recorder.known, shape)), x.device)
    if 0 in writes.shape:
        raise Unsupported("a tensor is empty")
    operands = [recorder.broadcast(values, writes.shape)]
    # Of writes to one element, a GPU keeps any, as PyTorch's own kernels do.
    if kind == "store" and is_ordered and any(times(*x.shape) != ONE for x in picks.indices.values()):
        operands.append(writes.last_of_equals(recorder.view(x).shape))
    patch(recorder, updated, x, lambda target: writes.write(target, kind, *operands))
    if updated is not result:
        recorder.copy(recorder.view(updated), result)


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(
    recorder: Recorder, result: Tensor, x: Tensor, indices: Sequence[Any], values: Tensor, adds: bool = False
) -> None:
    *skipped, mask = indices
    if mask is not None and mask.dtype == torch.bool and all(x is None for x in skipped) and not values.ndim:
        with recorder:
            mask = mask[(..., *[None] * (x.ndim - len(skipped) - mask.ndim))]
            chosen = torch.where(mask, x + values if adds else values, x)
        return recorder.copy(recorder.view(chosen), result)
    picks = numpy_picks(recorder, x, indices)
    _scatter(recorder, result, x, picks, aten.index(x, indices).shape, values, "add" if adds else "store")


@rule(aten.index_copy.default)
def _index_copy(
    recorder: Recorder, result: Tensor, x: Tensor, dim: int, index: Tensor, values: Tensor
) -> None:
    if values.ndim != x.ndim:
        raise Unsupported("it indexes a tensor of no dimensions")
    _scatter(recorder, result, x, slices(recorder, x, dim, index), values.shape, values, "store")


@rule(aten.index_add.default)
def _index_add(
    recorder: Recorder, result: Tensor, x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: Any = 1
) -> None:
    with recorder:
        values = values if isinstance(alpha, int | float) and alpha == 1 else values * alpha
    _scatter(recorder, result, x, slices(recorder, x, dim, index), values.shape, values, "add")


@rule(aten.scatter.src)
def _scatter_along(
    recorder: Recorder,
    result: Tensor,
    x: Tensor,
    dim: int,
    index: Tensor,
    values: Tensor,
    kind: str = "store",
) -> None:
    picks = along(recorder, x, dim, index)
    with recorder:
        for number, length in enumerate(index.shape if values.ndim else ()):
            is_whole = size_of(values.shape[number]) == size_of(length)
            values = values if is_whole else values.narrow(number, 0, length)
    _scatter(recorder, result, x, picks, index.shape, values, kind)


@rule(aten.scatter_add.default)
def _scatter_add(recorder: Recorder, result: Tensor, *arguments: Any) -> None:
    _scatter_along(recorder, result, *arguments, kind="add")


@rule(aten.scatter_reduce.two)
def _scatter_reduce(recorder: Recorder, result: Tensor, *arguments: Any, include_self: bool = True) -> None:
    *operands, reduce = arguments
    kinds = {"sum": "add"} | ({} if result.is_floating_point() else {"amax": "max", "amin": "min"})
    if reduce not in kinds or not include_self:
        raise Unsupported("no atomic reduces as it does")
    _scatter_along(recorder, result, *operands, kind=kinds[reduce])


@decomposition(aten.scatter.value)
def _scatter_value(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """With one place in each row, as in a loss's gradient, a comparison does it."""
    dim %= x.ndim or 1
    wanted = [1 if d == dim else size for d, size in enumerate(x.shape)]
    if not x.ndim or list(index.shape) != wanted:
        return x.scatter(dim, index, torch.full_like(index, value, dtype=x.dtype))
    # A gather's table is in memory, and the comparison must not read its positions from there.
    positions, table = (torch.arange(x.shape[dim], device=x.device) for _ in range(2))
    checked = table.gather(0, index.reshape(-1)).view(index.shape)  # the same, if all are in range
    return x.masked_fill(positions.view(-1, *[1] * (x.ndim - 1 - dim)) == checked, value)


@decomposition(aten.embedding_dense_backward.default)
def _embedding_gradient(gradient: Tensor, ids: Tensor, rows: Any, padding: int, by_frequency: bool) -> Tensor:
    if by_frequency:
        raise Unsupported("it scales by frequency")
    ids = ids.reshape(-1).long()
    count, terms = ids.shape[0], gradient.to(wide(gradient.dtype)).reshape(ids.shape[0], -1)
    terms = terms.masked_fill((ids == padding)[:, None], 0) if padding >= 0 else terms
    if 2 * typical(size_of(count)) >= typical(size_of(rows)):
        return terms.new_zeros(rows, terms.shape[1]).index_add(0, ids, terms).to(gradient.dtype)
    # Most rows get nothing, so each id sums into the place of its first use, and one more row stays 0.
    places = torch.arange(count, device=ids.device)
    first = places.new_full([rows], count).scatter_reduce(0, ids, places, "amin")
    sums = terms.new_zeros(count + 1, terms.shape[1]).index_add(0, first.index_select(0, ids), terms)
    return sums.index_select(0, first).to(gradient.dtype)


@decomposition(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    if not x.ndim:
        raise Unsupported("it indexes a tensor of no dimensions")
    value = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full([], value)
    return aten.index_put(x, [*[None] * (dim % x.ndim), index.reshape(-1)], value)
