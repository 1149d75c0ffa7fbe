"""FlashAttention: an online softmax over tiles of keys, so that no score reaches memory.

Subclasses say which keys a tile of queries visits, and what happens to the scores. Each stage also has a
*model*, from which `gradient.py` derives its backward pass: the same loop, without the shortcuts that the
derivation could not turn round for the keys' gradients.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from tilec import dtypes
from tilec.ir import KernelBuilder, Range, Value
from tilec.torch_backend.elements import TYPES
from tilec.torch_backend.operations import View
from tilec.torch_backend.sizes import Size
from tilec.torch_backend.stages.gemm import product
from tilec.torch_backend.stages.mask_reach import QUERY_TILE
from tilec.torch_backend.stages.standalone import Standalone, indexed
from tilec.torch_backend.writer import Writer, named

LEAST = torch.finfo(torch.float32).min
_NO_TOTAL = 2.0**-30  # of a row that sees no key; any other has at least 1
BAND = ("behind", "ahead")  # a model's parameters: how far from its own position a query may see a key
BAND_UNIT = 128  # of those, which keeps tiles aligned
# Two more: how far behind and ahead of a query the nearest keys are that a mask touches.
CLEARING = ("touched_behind", "touched_ahead")

Bounds = tuple[Value | int, Value | int]


class Queries(NamedTuple):
    """One iteration of the grid."""

    writer: Writer
    b: Value
    h: Value
    m: Range

    @property
    def k(self) -> KernelBuilder:
        return self.writer.k

    def load(self, view: View, names: str, role: str, **more: Value | Range) -> Value:
        return self.writer.load(*indexed(view, names).at(b=self.b, h=self.h, m=self.m, **more), role)


@dataclass(eq=False)
class Attention(Standalone):
    """Reads q, k and v. Gives the result, each row's top score, and its total.

    The last two stay apart, because `top + log(total)` rounds the total away where the scores are large. A
    model gives the result, and that sum if it has a second buffer.
    """

    scale: float
    uses_tf32: bool
    is_model: bool = False
    has_band: bool = False

    STATISTICS: ClassVar = ("top", "total")  # as the derivation names what it saves

    def query_tile(self) -> int | None:
        return None

    def visited(self, at: Queries, keys: Value | int) -> Bounds:
        if not self.has_band:
            return 0, keys
        k = at.k
        behind, ahead = (k.call("maximum", k.scalar(name, dtypes.i64), 0) * BAND_UNIT for name in BAND)
        return k.call("maximum", at.m.start - behind, 0), k.call("minimum", at.m.stop + ahead, keys)

    def scores(self, at: Queries, n: Range, products: Value) -> tuple[Value, float]:
        """And a factor that they still lack."""
        return products * self.scale, 1

    def _size(self, length: Size) -> int | None:
        """Every loop must round a score alike, and a product with a side of 1 sums in its layout's order."""
        return (
            2 if length == 1 and self.reads[0].buffer.dtype == torch.float32 and not self.uses_tf32 else None
        )

    def write(self, writer: Writer) -> None:
        (queries, keys, values), k = self.reads[:3], writer.k
        batches, heads, length, _ = map(writer.size, queries.shape)
        _, groups, key_length, width = map(writer.size, values.shape)
        with k.grid() as grid:
            b, h = grid.range(batches), grid.range(heads)
            m = grid.tiles(length, size=self.query_tile() or self._size(queries.shape[2]))
            at, g = (
                Queries(writer, b, h, m),
                h if queries.shape[1] == keys.shape[1] else h // (heads // groups),
            )

            def absorb(n: Range, carried: tuple[Value, ...]) -> tuple[Value, ...]:
                top, total, acc = map(named, carried, (*self.STATISTICS, "acc"))
                q = writer.load(queries, [b, h, m, slice(None)], "q")
                key = writer.load(keys, [b, g, n, slice(None)], "k")
                s, factor = self.scores(at, n, product(q, key.transpose(), self.uses_tf32))
                highest, s = named(s, "s").max(1), s if factor == 1 else s * factor
                new_top = named(
                    k.call("maximum", top, highest if factor == 1 else highest * factor), "new_top"
                )
                p, keep = named(k.call("exp", s - new_top[:, None]), "p"), k.call("exp", top - new_top)
                total, kept = total * named(keep, "keep") + p.sum(1), acc * keep[:, None]
                value = writer.load(values, [b, g, n, slice(None)], "v")
                weights = p.to(TYPES[values.buffer.dtype])
                return new_top, total, kept + product(weights, value, self.uses_tf32)

            # The top is finite, so that no row takes -inf from -inf.
            initial = k.full([m], LEAST, dtypes.f32), k.zeros([m]), k.zeros([m, width])
            start, stop = self.visited(at, key_length)
            final = k.for_tiles(stop, initial, absorb, start=start, size=self._size(keys.shape[2]), name="n")
            top, total, acc = map(named, final, (*self.STATISTICS, "acc"))
            if self.is_model:
                statistics = {"lse": top + k.call("log", total)} if self.results[1:] else {}
            else:
                total = k.call("maximum", total, _NO_TOTAL)
                statistics = {"tops": top, "totals": total}
            writer.store(self.results[0].whole, [b, h, m, slice(None)], "o", acc / total[:, None])
            for buffer, (role, value) in zip(self.results[1:], statistics.items()):
                writer.store(buffer.whole, [b, h, m], role, value)


class CausalAttention(Attention):
    def visited(self, at: Queries, keys: Value | int) -> Bounds:
        is_square = self.reads[0].shape[2] == self.reads[1].shape[2]
        return 0, at.m.stop if is_square else at.k.call("minimum", at.m.stop, keys)

    def scores(self, at: Queries, n: Range, products: Value) -> tuple[Value, float]:
        return at.k.where(at.m.index[:, None] >= n.index[None, :], products * self.scale, -math.inf), 1


class MaskedAttention(Attention):
    """Also reads a mask, and then, unless it is a model, the two results of its `MaskReach`."""

    def query_tile(self) -> int | None:
        return None if self.is_model or self.reads[4].shape[2] == 1 else QUERY_TILE

    def visited(self, at: Queries, keys: Value | int) -> Bounds:
        if self.is_model:
            return super().visited(at, keys)
        reach = at.load(self.reads[5], "b h tile", "reach", tile=at.m.number)
        return 0, at.k.call("minimum", at.k.call("cdiv", reach, QUERY_TILE) * QUERY_TILE, keys)

    def scores(self, at: Queries, n: Range, products: Value) -> tuple[Value, float]:
        k, view = at.k, self.reads[3]
        is_bool = view.buffer.dtype == torch.bool
        # After the branch, the scale can fuse with the exponential.
        is_late = is_bool and not self.is_model and self.scale >= torch.finfo(torch.float32).tiny
        s = products if is_late else products * self.scale

        def masked() -> Value:
            mask = at.load(view, "b h m n", "mask", n=n)
            mask = mask[:, None] if indexed(view, "b h m n").names[-1:] == ["m"] else mask
            if self.has_band:  # the loop is cut where this holds for whole tiles, which then load no mask
                behind, ahead = (k.scalar(name, dtypes.i64) for name in CLEARING)
                age = at.m.index[:, None] - n.index[None, :]
                is_clear = (age < behind) & (-age < ahead)
                mask = mask | is_clear if is_bool else k.where(is_clear, 0, mask)
            if is_bool:
                return k.where(mask, s, -math.inf)
            # All loops must round a score alike, so no unscaled product may start its sum from the mask.
            return (k.call("maximum", s, LEAST) if self.scale == 1 else s) + mask

        if self.is_model:
            return masked(), 1
        clear = at.load(self.reads[4], "b h tile", "clear", tile=at.m.number)
        return k.branch(n.stop > clear, masked, lambda: s), self.scale if is_late else 1
