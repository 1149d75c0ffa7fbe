"""`flex_attention`: attention whose scores and mask are functions, over the blocks that a mask lists."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from tilec import dtypes
from tilec.ir import Range, Value
from tilec.torch_backend.element_functions import ElementFunction
from tilec.torch_backend.operations import Buffer, View
from tilec.torch_backend.sizes import Size, row_major
from tilec.torch_backend.stages.attention import Attention, Bounds, Queries
from tilec.torch_backend.stages.mask_reach import QUERY_TILE
from tilec.torch_backend.stages.standalone import Standalone
from tilec.torch_backend.writer import Writer

_HIDDEN, _PARTIAL, _FULL = range(3)
_NEVER = 1 << 30


@dataclass(eq=False)
class BlockStates(Standalone):
    """Reads the counts and lists of a block mask's partial blocks, and any of its full ones.

    It gives each block's state, and for each row of blocks four numbers: the first block that it shows, the
    one past the last, and likewise for its full blocks, if those are neighbours.
    """

    @staticmethod
    def of(lists: tuple[View, ...], columns: Size) -> BlockStates:
        rows, device = lists[0].shape, lists[0].buffer.device
        shapes = [(*rows, columns), *[rows] * 4]
        types = [torch.int8, *[torch.int32] * 4]
        return BlockStates(lists, tuple(Buffer(t, device, s, row_major(s)) for t, s in zip(types, shapes)))

    @property
    def origins(self) -> list[str]:
        return ["block_states"]

    @property
    def long_sizes(self) -> list[Size]:
        return [self.results[0].shape[3], *(view.shape[3] for view in self.reads[1::2])]

    def write(self, writer: Writer) -> None:
        k, (states, *ends) = writer.k, self.results
        table = writer.tensor(states.whole, "states")
        with k.grid() as grid:
            row = [grid.range(writer.size(length)) for length in states.shape[:3]]
            table[(*row, slice(None))] = _HIDDEN
            first, last = k.full([], _NEVER, dtypes.i32), k.full([], 0, dtypes.i32)
            clear = last, last
            for state, counts, lists in zip((_PARTIAL, _FULL), self.reads[::2], self.reads[1::2]):
                count = writer.load(counts, row, "counts")
                blocks = writer.load(lists, [*row, slice(None)], "blocks").to(dtypes.i32)
                is_listed = k.arange(writer.size(lists.shape[3])) < count
                table.store((*row, blocks), state, where=is_listed)
                low, high = k.where(is_listed, blocks, _NEVER).min(), k.where(is_listed, blocks + 1, 0).max()
                first, last = k.call("minimum", first, low), k.call("maximum", last, high)
                if state == _FULL:
                    clear = [k.where(high - low == count, end, 0) for end in (low, high)]
            for buffer, end in zip(ends, (k.call("minimum", first, last), last, *clear)):
                writer.store(buffer.whole, row, "ends", end)


@dataclass(eq=False)
class FlexAttention(Attention):
    """Also reads the two functions' tables, and then what `BlockStates` gave; a model, only the states."""

    score: ElementFunction = field(kw_only=True)
    mask: ElementFunction = field(kw_only=True)
    block: tuple[int, int] | None = field(kw_only=True)  # its queries and keys

    def _tables(self) -> tuple[tuple[View, ...], ...]:
        first = 3 + self.score.table_count
        second = first + self.mask.table_count
        return self.reads[3:first], self.reads[first:second], self.reads[second:]

    def query_tile(self) -> int | None:
        return None if self.is_model or not self.block else math.gcd(self.block[0], QUERY_TILE)

    def _row(self, at: Queries, states: View) -> list[Value | int]:
        """As in PyTorch's kernel, a mask of fewer batches or heads repeats."""
        return [
            0 if own == 1 else index if own == length else index % at.writer.size(own)
            for index, own, length in zip((at.b, at.h), states.shape, self.reads[0].shape)
        ]

    def _ends(self, at: Queries, views: tuple[View, ...]) -> list[Value]:
        assert self.block
        row = [*self._row(at, views[0]), at.m.start // self.block[0]]
        return [at.writer.load(view, row, "ends").to(dtypes.i64) * self.block[1] for view in views]

    def visited(self, at: Queries, keys: Value | int) -> Bounds:
        if self.is_model or not self.block:
            return super().visited(at, keys)
        start, stop = self._ends(at, self._tables()[2][1:3])
        return start, at.k.call("minimum", stop, keys)

    def scores(self, at: Queries, n: Range, products: Value) -> tuple[Value, float]:
        k, (score_tables, mask_tables, blocks) = at.k, self._tables()
        place = at.b, at.h, at.m.index[:, None], n.index[None, :]
        s = self.score.build(at.writer, (products * self.scale, *place), score_tables).to(dtypes.f32)
        s = k.call("broadcast_to", s, [at.m, n])

        def masked() -> Value:
            is_shown = self.mask.build(at.writer, place, mask_tables).to(dtypes.bool_)
            if self.block:
                row = (place[2] if self.is_model else at.m.start) // self.block[0]
                states = at.writer.tensor(blocks[0], "states")
                state = states[(*self._row(at, blocks[0]), row, place[3] // self.block[1])]
                is_shown = (state == _FULL) | ((state == _PARTIAL) & is_shown)
            return k.where(is_shown, s, -math.inf)

        if self.is_model or not self.block:
            return masked(), 1
        start, stop = self._ends(at, blocks[3:])
        return k.branch((n.start < start) | (n.stop > stop), masked, lambda: s), 1
