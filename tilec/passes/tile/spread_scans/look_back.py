"""Decoupled look-back, in an order that does not depend on timing, so that results repeat bit for bit.

Each chunk posts one entry to the mailbox. With a window of 4:

    chunk      0    1    2    3    4      5    6    7    8      9
    posts      a0   a1   a2   a3   a0…4   a5   a6   a7   a0…8   a9

Chunk 7 waits for the entries 4 to 6, and chunk 8 for 4 to 7. Each loads them as one tile, and folds it.
Only the chunks that open a window wait before they post, so there is one serial step for each window.
A word of the mailbox has 32 bits of an entry and a flag, and so needs no fence.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, SSAValue

from tilec import dtypes
from tilec.cost.long_scans import Spread
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of, value_type
from tilec.dtypes import DType
from tilec.passes.rewriting import add_if, inline_combine

_POSTED = 1 << 32


def words_of(value: SSAValue) -> int:
    """For each element."""
    return -(-dtype_of(value).bits // 32)


def _to_words(builder: Builder, value: SSAValue) -> list[SSAValue]:
    if dtype_of(value) is not dtypes.bool_:
        unsigned = dtypes.u64 if words_of(value) == 2 else dtypes.u32
        value = value if dtype_of(value) is unsigned else builder.map("bitcast", value, dtype=unsigned)
    bits = builder.cast(value, dtypes.u64)
    halves = [builder.map("and", bits, _POSTED - 1), builder.map("shr", bits, 32)]
    return [builder.map("or", half, _POSTED) for half in halves[: words_of(value)]]


def _from_words(builder: Builder, words: Sequence[SSAValue], dtype: DType) -> SSAValue:
    bits = builder.cast(words[0], dtypes.u32)
    if len(words) == 2:
        bits = builder.map("or", builder.cast(bits, dtypes.u64), builder.map("shl", words[1], 32))
    if dtype is dtypes.bool_:
        return builder.map("ne", bits, 0)
    return bits if dtype_of(bits) is dtype else builder.map("bitcast", bits, dtype=dtype)


class LookBack:
    """For the chunk `trip` of `count`, in a row whose entries begin at the word `start` of the mailbox."""

    def __init__(
        self, mailbox: SSAValue, start: SSAValue, trip: SSAValue, count: SSAValue, spread: Spread, axis: Axis
    ) -> None:
        self.mailbox, self.start, self.trip, self.count = mailbox, start, trip, count
        self.spread, self.axis = spread, axis
        self._taken = 0  # words of each chunk, by earlier chains

    def before(
        self, builder: Builder, totals: Sequence[SSAValue], combine: Block, is_wanted: SSAValue | None = None
    ) -> Sequence[SSAValue]:
        """The totals of all earlier chunks, combined. They mean nothing in the first, or if not wanted."""
        extents, window = extents_of(totals[0]), self.spread.window
        width, planes = self.spread.elements(extents, self.axis), []
        for _ in range(sum(map(words_of, totals))):
            planes.append(builder.map("add", self.start, builder.map("mul", self.count, self._taken)))
            self._taken += width
        has_earlier, place = builder.map("gt", self.trip, 0), builder.map("mod", self.trip, window)
        opens = builder.map("and", has_earlier, builder.map("eq", place, 0))
        self._post(builder, planes, totals, builder.map("not", opens))
        if is_wanted is None:
            earlier = self._fold_window(builder, planes, totals, combine)
        else:
            branch, then, otherwise = add_if(builder, builder.map("or", opens, is_wanted), totals)
            then.add(scf.YieldOp(*self._fold_window(then, planes, totals, combine)))
            otherwise.add(scf.YieldOp(*totals))
            earlier = branch.results
        whole = inline_combine(builder, combine, [*earlier, *totals])
        self._post(builder, planes, [builder.broadcast(x, extents) for x in whole], opens)
        return earlier

    def _post(
        self, builder: Builder, planes: Sequence[SSAValue], values: Sequence[SSAValue], mask: SSAValue
    ) -> None:
        for plane, word in zip(planes, [word for value in values for word in _to_words(builder, value)]):
            index = self._index(builder, plane, self.trip, extents_of(word), -1)
            builder.add(tile.StoreOp(self.mailbox, [index], word, mask))

    def _fold_window(
        self, builder: Builder, planes: Sequence[SSAValue], like: Sequence[SSAValue], combine: Block
    ) -> list[SSAValue]:
        window, rank = self.spread.window, len(extents_of(like[0]))
        extents, previous = (window, *extents_of(like[0])), builder.map("sub", self.trip, 1)
        first = builder.map("mul", builder.map("floordiv", builder.map("max", previous, 0), window), window)
        last = builder.map("sub", previous, first)
        mask, type = builder.map("le", builder.iota(extents, 0), last), value_type(dtypes.u64, extents)
        indices = [self._index(builder, plane, first, extents, 0) for plane in planes]
        zero = builder.constant(0, dtypes.u64)
        words = (builder.add(tile.LoadOp(self.mailbox, [x], zero, type, mask)).result for x in indices)
        entries = [_from_words(builder, [next(words) for _ in range(words_of(x))], dtype_of(x)) for x in like]
        scan = builder.add(tile.ScanOp(entries, 0, False, _copy_of(builder, combine)))
        return [builder.view(builder.slice(output, 0, last), range(1, 1 + rank)) for output in scan.outputs]

    def _index(
        self, builder: Builder, plane: SSAValue, entry: SSAValue, extents: Sequence[Extent], along: int
    ) -> tile.Index:
        """Of the words of a tile that begins at this entry, and goes on to the next ones `along` an axis."""
        start, stride = plane, 1
        for axis in reversed(range(along + 1, len(extents))):
            if (length := self.spread.elements([extents[axis]], self.axis)) > 1:
                start = builder.map("add", start, builder.map("mul", builder.iota(extents, axis), stride))
                stride *= length
        return tile.Index(
            builder.map("add", start, builder.map("mul", entry, stride)), builder.constant(stride), along
        )


def _copy_of(builder: Builder, combine: Block) -> Block:
    copy = Block(arg_types=combine.arg_types)
    body = builder.inside(copy)
    body.add(tile.YieldOp(inline_combine(body, combine, copy.args)))
    return copy
