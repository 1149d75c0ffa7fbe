"""Lets loop fusion see through concatenations, slices and gathers, which else put a tensor into memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch

from tilec.cost import tunables
from tilec.ir import KernelBuilder, Value
from tilec.torch_backend.elements import identity
from tilec.torch_backend.operations import (
    Buffer,
    Formula,
    Gather,
    Map,
    Operation,
    Piece,
    Pointwise,
    Position,
    Scalar,
    Scatter,
    View,
)
from tilec.torch_backend.recorder import MOST_DIMENSIONS
from tilec.torch_backend.sizes import ONE, ZERO, Size, Sizes, times, typical
from tilec.torch_backend.windows import operands_at, window_of

_MOST_PIECES = 4
_SMALL_SHARE = 16  # a gather that reads less than one in so many elements computes them again


def select_pieces(operations: Sequence[Operation], cheap: Collection[Buffer]) -> list[Operation]:
    """A tensor of pieces that only elementwise work reads becomes such work: each element picks its piece."""
    pieces = defaultdict[Buffer, list[Piece]](list)
    computed, in_memory = set[Buffer](), set[Buffer]()
    for operation in operations:
        tables = operation.reads[: operation.tables] if isinstance(operation, Pointwise) else operation.reads
        in_memory.update(view.buffer for view in tables)
        if isinstance(operation, Piece):
            pieces[operation.results[0]].append(operation)
        elif isinstance(operation, Pointwise):
            computed.add(operation.result)
    instead: dict[Operation, list[Operation]] = {}
    for buffer, own in pieces.items():
        windows = [window_of(piece.target) for piece in own]
        is_boxes = all(
            window and all(step in (None, (dim, 1)) for dim, step in enumerate(window.steps))
            for window in windows
        )
        ranks = {len(piece.target.shape) for piece in own}
        if buffer in in_memory or len(own) > _MOST_PIECES or not is_boxes or ranks != {len(buffer.shape)}:
            continue
        boxes = [(piece.reads[0], window.starts) for piece, window in zip(own, windows) if window]
        sources = {view.buffer for view, _ in boxes if view.shape != buffer.shape}
        made = (
            list(_by_halves(buffer, boxes)) if all(x in cheap or x not in computed for x in sources) else []
        )
        if not made and not sources <= computed:  # else each is computed straight into its place
            made = list(_by_positions(buffer, boxes))
        if made:
            for operation in made:
                operation.origin = own[-1].origin
            instead |= {piece: [] for piece in own} | {own[-1]: made}
    return [new for operation in operations for new in instead.get(operation, [operation])]


def _positions(buffer: Buffer, shape: Sizes, dim: int) -> tuple[Position, View]:
    counted = Buffer(torch.int64, buffer.device, (shape[dim],), (ONE,))
    strides = tuple(ONE if other == dim else ZERO for other in range(len(shape)))
    return Position((), (counted,)), View(counted, shape, strides)


def _by_halves(buffer: Buffer, boxes: Sequence[tuple[View, Sequence[Size]]]) -> Iterator[Operation]:
    """Short, equal parts, as in a rotary embedding, become one more dimension, which `where` picks along."""
    cuts = {(dim, n) for view, _ in boxes for dim, n in enumerate(view.shape) if n != buffer.shape[dim]}
    if len(cuts) != 1 or len(buffer.shape) == MOST_DIMENSIONS:
        return
    ((dim, length),) = cuts
    count, numbers = buffer.shape[dim] / length, [starts[dim] / length for _, starts in boxes]
    is_short = (
        typical(times(length, buffer.strides[dim])) < tunables.ENOUGH_ELEMENTS
    )  # a tile holds all parts
    if not (is_short and all(x.is_Integer for x in (count, *numbers)) and count <= _MOST_PIECES):
        return

    def split(view: View) -> View:
        step = times(length, view.strides[dim]) if view.shape[dim] != length else ZERO
        shape = (*view.shape[:dim], count, length, *view.shape[dim + 1 :])
        return replace(view, shape=shape, strides=(*view.strides[:dim], step, *view.strides[dim:]))

    def pick(k: KernelBuilder, part: Value, chosen: Value, *others: Value) -> Value:
        for number, other in zip(numbers[1:], others):
            chosen = k.where(part == int(number), other, chosen)
        return chosen

    whole = split(buffer.whole)
    picked = replace(buffer, shape=whole.shape, strides=whole.strides)
    position, part = _positions(buffer, whole.shape, dim)
    yield position
    yield Map((part, *(split(view) for view, _ in boxes)), (picked,), pick, cost=len(boxes))
    yield Map((replace(buffer.whole, buffer=picked),), (buffer,), identity, cost=0)


def _by_positions(buffer: Buffer, boxes: Sequence[tuple[View, Sequence[Size]]]) -> Iterator[Operation]:
    """Each part is read at shifted positions, which outside it cost no traffic."""

    def like(dtype: torch.dtype) -> Buffer:
        return replace(buffer, dtype=dtype)

    chosen: View | None = None
    for view, starts in boxes:
        dims = [dim for dim, length in enumerate(view.shape) if length != buffer.shape[dim]]
        shifted: list[View] = []
        for dim in dims:
            (position, places), start = _positions(buffer, buffer.shape, dim), starts[dim]
            moved = replace(position.result)
            yield position
            yield _with_numbers((position.result.whole,), moved, lambda _, i, start: i - start, [start])
            shifted.append(replace(places, buffer=moved))
        if dims:
            strides = tuple(ZERO if dim in dims else stride for dim, stride in enumerate(view.strides))
            walked, table = View(view.buffer, buffer.shape, strides, view.offset), view.dims(dims)
            view = like(buffer.dtype).whole
            yield Gather((walked, *shifted), (view.buffer,), table.shape, table.strides, is_checked=False)
            if chosen:
                picked = like(buffer.dtype)
                yield _with_numbers((view, chosen, *shifted), picked, _where_inside, table.shape)
                view = picked.whole
        chosen = view
    assert chosen
    yield Map((chosen,), (buffer,), identity, cost=0)


def _where_inside(k: KernelBuilder, inside: Value, outside: Value, *places_and_lengths: Value) -> Value:
    count = len(places_and_lengths) // 2
    for place, length in zip(places_and_lengths, places_and_lengths[count:]):
        inside = k.where((place >= 0) & (place < length), inside, outside)
    return inside


def _with_numbers(reads: tuple[View, ...], result: Buffer, formula: Formula, numbers: Sequence[Size]) -> Map:
    """The formula takes the numbers after the reads."""
    if all(number.is_Integer for number in numbers):
        return Map(reads, (result,), lambda k, *xs: formula(k, *xs, *map(int, numbers)))
    return Map(reads, (result,), formula, tuple(Scalar(number, torch.int64) for number in numbers))


def slice_maps(operations: Sequence[Operation], cheap: Collection[Buffer]) -> list[Operation]:
    """A slice of a map's result becomes a map of its operands' slices, unless that repeats costly work."""
    readers = defaultdict[Buffer, list[tuple[Operation, int]]](list)
    backwards: list[Operation] = []
    for operation in reversed(operations):
        made = [operation]
        if isinstance(operation, Map) and operation.reads:
            uses = readers[operation.result]
            views = dict.fromkeys(reader.reads[number] for reader, number in uses)
            fused = [
                (x, n)
                for x, n in uses
                if isinstance(x, Piece) or (isinstance(x, Pointwise) and n >= x.tables)
            ]
            whole = operation.result.whole
            parts = {
                view: window for view in views if view.bytes < whole.bytes and (window := window_of(view))
            }
            is_once = len(parts) == len(views) and sum(view.bytes for view in parts) <= whole.bytes
            if parts and len(fused) == len(uses) and (is_once or operation.result in cheap):
                made = [operation] * (len(parts) < len(views))
                for view, window in parts.items():
                    own = tuple(ONE if stride == 0 else n for n, stride in zip(view.shape, view.strides))
                    result = replace(view, shape=own).dense(operation.result.dtype)
                    reads = tuple(window.through(read, own) for read in operation.reads)
                    made.append(replace(operation, reads=reads, results=(result,)))
                    for reader, _ in uses:
                        new = result.whole.broadcast_to(view.shape)
                        reader.reads = tuple(new if read == view else read for read in reader.reads)
        for each in made:
            for number, view in enumerate(each.reads):
                readers[view.buffer].append((each, number))
        backwards += made
    return backwards[::-1]


def gather_operands(operations: Sequence[Operation], in_memory: Collection[Buffer]) -> list[Operation]:
    """Gathered elements of a map's result come from those of its operands, unless that repeats its work.

    It does not if they are few, as a loss takes of a log-softmax, or whole rows that nothing else reads.
    """
    readers = Counter(buffer for op in operations for buffer in {view.buffer for view in op.reads})
    maps = {op.result: op for op in operations if isinstance(op, Map) and op.result not in in_memory}

    def rewritten(gather: Operation) -> Iterator[Operation]:
        if not isinstance(gather, Gather) or isinstance(gather, Scatter) or not gather.is_checked:
            yield gather
            return
        (walked, *indices), result, count = gather.reads, gather.result, len(gather.lengths)
        shape, maker = (*gather.lengths, *walked.shape), maps.get(walked.buffer)
        table = View(walked.buffer, shape, (*gather.strides, *walked.strides), walked.offset)
        tables = (maker and operands_at(maker, table)) or []
        share = 1 if readers[walked.buffer] == 1 and 1 in walked.strides else _SMALL_SHARE
        is_few = typical(result.count) * share <= typical(walked.buffer.count)
        if not (maker and is_few and any(any(table.strides[:count]) for table in tables)):
            yield gather
            return
        reads = []
        for table in tables:
            reads.append(table.dims(range(count, len(shape))))
            if any(table.strides[:count]):
                picked = replace(result, dtype=table.buffer.dtype)
                own = replace(
                    gather, reads=(reads[-1], *indices), results=(picked,), strides=table.strides[:count]
                )
                yield from rewritten(own)
                reads[-1] = picked.whole
        yield replace(maker, reads=tuple(reads), results=(result,))

    return [new for operation in operations for new in rewritten(operation)]
