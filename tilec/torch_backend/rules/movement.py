"""Operators that move elements: gathers, and those that put a tensor together from pieces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for

from tilec.torch_backend.operations import Buffer, Gather, Piece, Unsupported, View
from tilec.torch_backend.recorder import Recorder, aten, composite, decomposition, rule
from tilec.torch_backend.rules.elementwise import apply, fill
from tilec.torch_backend.sizes import ONE, ZERO, Size, Sizes, same_strides, sizes_of, times
from tilec.torch_backend.windows import window_of

# It exists only while a graph is recorded: `index`, but a position outside the tensor gives 0.
torch.library.define("tilec_backend::padded_index", "(Tensor x, Tensor?[] indices) -> Tensor")
torch.library.register_fake("tilec_backend::padded_index", aten.index.Tensor)
padded_index = torch.ops.tilec_backend.padded_index.default


class Picks(NamedTuple):
    """The elements of a tensor that a gather reads or a scatter writes."""

    sources: Sequence[int | None]  # the tensor's dimension that each dimension of the picked walks
    indices: dict[int, View]  # for each of its others

    def of(self, table: View, shape: Sizes) -> tuple[tuple[View, ...], Sizes, Sizes]:
        """A `Gather`'s reads, lengths and strides."""
        strides = tuple(ZERO if dim is None else table.strides[dim] for dim in self.sources)
        walked, indexed = View(table.buffer, shape, strides, table.offset), table.dims(list(self.indices))
        return (
            (walked, *(x.broadcast_to(shape) for x in self.indices.values())),
            indexed.shape,
            indexed.strides,
        )


def _gather(recorder: Recorder, result: Tensor, x: Tensor, picks: Picks, is_checked: bool = True) -> None:
    view, buffer = recorder.view(x), recorder.new(result)
    reads, *layout = picks.of(view, buffer.shape)
    recorder.add(Gather(reads, (buffer,), *layout, is_checked=is_checked))


def _followed_by(view: View, count: int) -> View:
    return replace(view, shape=(*view.shape, *[ONE] * count), strides=(*view.strides, *[ZERO] * count))


def _others(x: Tensor, dim: int) -> list[int | None]:
    if not x.ndim:
        raise Unsupported("it indexes a tensor of no dimensions")
    return [None if d == dim % x.ndim else d for d in range(x.ndim)]


def along(recorder: Recorder, x: Tensor, dim: int, index: Tensor) -> Picks:
    """As `gather` picks."""
    if index.ndim != x.ndim:
        raise Unsupported("it indexes a tensor of no dimensions")
    return Picks(_others(x, dim), {dim % x.ndim: recorder.view(index)})


def slices(recorder: Recorder, x: Tensor, dim: int, index: Tensor) -> Picks:
    """As `index_select` picks."""
    return Picks(_others(x, dim), {dim % x.ndim: _followed_by(recorder.view(index), (-1 - dim) % x.ndim)})


def numpy_picks(recorder: Recorder, x: Tensor, indices: Sequence[Tensor | None], wraps: bool = True) -> Picks:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype not in (torch.int64, torch.int32) for index in given.values()):
        raise Unsupported("it selects by a mask")
    others = [dim for dim in range(x.ndim) if dim not in given]
    # As in NumPy, the indices' dimensions replace the indexed ones if those are neighbours, else they lead.
    before = min(given) if max(given) - min(given) < len(given) else 0
    sources = [*others[:before], *[None] * max(index.ndim for index in given.values()), *others[before:]]
    views = {}
    for dim, index in given.items():
        wrapped = torch.empty_like(index, dtype=torch.int64) if wraps else index
        if wraps:
            apply(recorder, wrapped, lambda k, i, n: k.where(i < 0, i + n, i), (index, x.shape[dim]))
        views[dim] = _followed_by(recorder.view(wrapped), len(others) - before)
    return Picks(sources, views)


@rule(aten.embedding.default)
def _embedding(recorder: Recorder, result: Tensor, table: Tensor, ids: Tensor, *_: Any) -> None:
    _gather(recorder, result, table, Picks([*[None] * ids.ndim, 1], {0: _followed_by(recorder.view(ids), 1)}))


@rule(aten.gather.default)
def _gather_along(recorder: Recorder, result: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> None:
    _gather(recorder, result, x, along(recorder, x, dim, index))


@rule(aten.index_select.default)
def _index_select(recorder: Recorder, result: Tensor, x: Tensor, dim: int, index: Tensor) -> None:
    _gather(recorder, result, x, slices(recorder, x, dim, index))


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(recorder: Recorder, result: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> None:
    _gather(recorder, result, x, numpy_picks(recorder, x, indices))


@rule(padded_index)
def _padded_index(recorder: Recorder, result: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> None:
    _gather(recorder, result, x, numpy_picks(recorder, x, indices, wraps=False), is_checked=False)


@decomposition(aten.flip.default)
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.ndim else ():
        last = x.shape[dim] - 1
        x = padded_index(x, [*[None] * (dim % x.ndim), last - torch.arange(last + 1, device=x.device)])
    return x.clone()


@decomposition(aten.roll.default)
def _roll(x: Tensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Tensor:
    if x.numel() == 0:
        return x.clone()
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims):
        length = x.shape[dim]
        sources = torch.arange(length, device=x.device) + -shift % length
        x = padded_index(x, [*[None] * (dim % x.ndim), sources.where(sources < length, sources - length)])
    return x


def _as_type(recorder: Recorder, source: Tensor, dtype: torch.dtype, shape: Sizes) -> View:
    if source.dtype != dtype:
        cast = torch.empty_like(source, dtype=dtype)
        recorder.copy(recorder.view(source), cast)
        source = cast
    return recorder.broadcast(source, shape)


def put(recorder: Recorder, source: Tensor, target: View) -> None:
    recorder.add(
        Piece((_as_type(recorder, source, target.buffer.dtype, target.shape),), (target.buffer,), target)
    )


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
        put(recorder, part, _part(buffer, dim, start, length))
        start += length


def _same(a: View, b: View) -> bool:
    steps = same_strides(a.strides, b.strides, a.shape)
    return steps and (a.buffer, a.shape, a.offset) == (b.buffer, b.shape, b.offset)


class Patched(NamedTuple):
    """How a buffer was made: as a copy of `base`, to which `write` then did what it can do to any view."""

    base: View
    write: Callable[[View], None]


def patch(recorder: Recorder, result: Tensor, x: Tensor, write: Callable[[View], None]) -> None:
    whole = recorder.new(result).whole
    if recorder.view(x).buffer not in recorder.undefined:
        put(recorder, x, whole)
    write(whole)
    if x.dtype == result.dtype:
        recorder.shared[Patched, whole] = Patched(recorder.view(x), write)


def _overwrite(
    recorder: Recorder, result: Tensor, x: Tensor, source: Tensor, part: Tensor, is_slice: bool = True
) -> None:
    """`part` is a view of the result."""
    if sizes_of(part.shape) == sizes_of(result.shape):
        return recorder.copy(recorder.view(source), result)
    buffer, described = recorder.describe(result), recorder.describe(part)
    offset = recorder.known(part.storage_offset() - result.storage_offset())
    target = View(buffer, described.shape, described.strides, offset)
    window, new = window_of(target, is_slice), _as_type(recorder, source, buffer.dtype, target.shape)
    if not window:  # as in a padding of dynamic sizes
        buffer = recorder.new(result)
        put(recorder, x, buffer.whole)
        return recorder.add(Piece((new,), (buffer,), replace(target, buffer=buffer)))
    # `x[a][b] = y` overwrites `x[a]` with a copy of itself in which only `[b]` is new.
    inner = recorder.shared.get((Patched, recorder.view(source)))
    is_nested = inner and _same(inner.base, window.through(recorder.view(x), target.shape))

    def write(whole: View) -> None:
        own = window.through(whole, target.shape)
        inner.write(own) if inner and is_nested else recorder.add(Piece((new,), (own.buffer,), own))

    patch(recorder, result, x, write)


@rule(aten.slice_scatter.default)
def _slice_scatter(recorder: Recorder, result: Tensor, x: Tensor, source: Tensor, *where: Any) -> None:
    _overwrite(recorder, result, x, source, aten.slice(result, *where))


@rule(aten.select_scatter.default)
def _select_scatter(recorder: Recorder, result: Tensor, x: Tensor, source: Tensor, *where: Any) -> None:
    _overwrite(recorder, result, x, source, aten.select(result, *where))


@rule(aten.constant_pad_nd.default)
def _pad(recorder: Recorder, result: Tensor, x: Tensor, pad: Sequence[Any], value: Any = 0) -> None:
    filled, inside = torch.empty_like(result), result
    fill(recorder, filled, value)
    for dim, before, after in zip(range(x.ndim - 1, -1, -1), pad[::2], pad[1::2]):
        first, last = (-amount if amount < 0 else 0 for amount in (before, after))  # a negative amount crops
        with recorder:
            x = x.narrow(dim, first, x.shape[dim] - first - last)
        inside = inside.narrow(dim, before + first, x.shape[dim])
    _overwrite(recorder, result, filled, x, inside, is_slice=False)


@decomposition(aten.repeat.default)
def _repeat(x: Tensor, repeats: Sequence[Any]) -> Tensor:
    pairs = list(zip(repeats, [*[1] * (len(repeats) - x.ndim), *x.shape]))
    spread = x.reshape([n for count, size in pairs for n in (1, size)[bool(count == 1) :]])
    spread = spread.expand([n for count, size in pairs for n in (count, size)[bool(count == 1) :]])
    return spread.clone(memory_format=torch.contiguous_format).view([count * size for count, size in pairs])


@composite(aten.pixel_shuffle.default)
def _pixel_shuffle(recorder: Recorder, result: Tensor, x: Tensor, factor: Any) -> Tensor:
    """PyTorch's decomposition gives dynamic sizes other formulas than the result has."""
    with recorder:
        parts = x.unflatten(-3, (result.shape[-3], factor, factor)).movedim((-4, -3), (-3, -1))
        dense = parts.clone(memory_format=torch.contiguous_format)
        return dense.as_strided(result.shape, make_contiguous_strides_for(result.shape))
