"""The temps that carry each share's partial results to the stage that combines them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import OpResult, SSAValue

from tilec.abi.plan import TEMP_ROW_ALIGNMENT
from tilec.abi.sizes import Size
from tilec.abi.variant import TensorClass
from tilec.analysis.bounds import Bounds
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, Extent, Tensor, TensorType, dtype_of, extents_of, value_type
from tilec.passes.tile.split_reductions.shares import GridAxis

# From the shares' numbers, and their parts, to the terms of the total. All may have a first axis for shares.
Term = Callable[[SSAValue, Sequence[SSAValue]], SSAValue]


def _numbered_axes(grid: list[GridAxis], total: SSAValue) -> list[GridAxis]:
    """The grid's axes that the total lacks: each of their iterations has a total of its own."""
    return [axis for axis in grid if axis.extent not in extents_of(total)]


def add_temp(
    stage: tile.StageOp, grid: list[GridAxis], total: SSAValue, splits: int, bounds: Bounds
) -> SSAValue:
    """Its axes: the share, the numbered axes, and the total's own, less those of length 1."""
    kernel = tile.kernel_of(stage)
    symbols, spans = tile.symbols_of(kernel), {axis.extent: axis.span for axis in grid}
    shape = [Size.of(splits)]
    for axis in _numbered_axes(grid, total):
        shape.append(Size.call("cdiv", axis.span, axis.extent.size or 1) if axis.extent else axis.span)
    shape += [spans[e] if isinstance(e, Axis) else Size.of(e) for e in extents_of(total) if e != 1]
    least = [bounds.of_size(size, symbols).low for size in shape]
    shape = [size if low >= 0 else Size.call("max", size, 0) for size, low in zip(shape, least)]
    known = TensorClass(len(shape) - 1, TEMP_ROW_ALIGNMENT, mappable=min(least) > 0)
    outermost = kernel.body.block.find_ancestor_op_in_block(stage)  # one temp serves a loop of launches
    assert outermost is not None
    temp = tile.TempOp("parts", TensorType(Tensor(dtype_of(total), tuple(shape), known)))
    temp.result.name_hint = "parts"
    return Builder.before(outermost).add(temp).result


class Parts:
    """Accesses to such temps, at the place of one iteration of a grid."""

    def __init__(self, builder: Builder, grid: list[GridAxis]) -> None:
        self.builder, self.grid = builder, grid

    def _place(self, total: SSAValue, first_axis: int) -> list[tile.Index]:
        """The indices that follow the share's, for a tile that has the total's axes from `first_axis` on."""
        zero, one = self.builder.constant(0), self.builder.constant(1)
        starts: dict[Extent, SSAValue] = {
            cut.axis.data: self.builder.map("sub", cut.start, cut.low) for _, cut, _ in self.grid if cut
        }
        return [tile.Index(axis.number, one) for axis in _numbered_axes(self.grid, total)] + [
            tile.Index(starts.get(extent, zero), one, axis)
            for axis, extent in enumerate(extents_of(total), first_axis)
            if extent != 1
        ]

    def store(self, temp: SSAValue, share: SSAValue, part: SSAValue) -> tile.StoreOp:
        indices = [tile.Index(share, self.builder.constant(1)), *self._place(part, 0)]
        return self.builder.add(tile.StoreOp(temp, indices, part))

    def load(self, temp: SSAValue, share: SSAValue, like: SSAValue) -> SSAValue:
        indices = [tile.Index(share, self.builder.constant(1)), *self._place(like, 0)]
        fill = self.builder.constant(0, dtype_of(like))
        return self.builder.add(tile.LoadOp(temp, indices, fill, like.type)).result

    def _load_all(self, temp: SSAValue, shares: Extent, like: SSAValue, fill: tile.Number = 0) -> SSAValue:
        builder, dtype = self.builder, dtype_of(like)
        indices = [tile.Index(builder.constant(0), builder.constant(1), 0), *self._place(like, 1)]
        type = value_type(dtype, [shares, *extents_of(like)])
        return builder.add(tile.LoadOp(temp, indices, builder.constant(fill, dtype), type)).result

    def _without_shares(self, combined: SSAValue) -> SSAValue:
        return self.builder.view(combined, range(1, len(extents_of(combined))))

    def reduced(
        self,
        kind: str,
        total: SSAValue,
        temps: Sequence[SSAValue],
        splits: int,
        term: Term = lambda _, x: x[0],
    ) -> SSAValue:
        """`total`, and then each share's term."""
        builder = self.builder
        if splits <= tunables.MOST_UNROLLED_PARTS:
            for share in map(builder.constant, range(splits)):
                total = builder.map(kind, total, term(share, [self.load(x, share, total) for x in temps]))
            return total
        parts = [self._load_all(x, splits, total, tile.identity_of(kind, dtype_of(total))) for x in temps]
        terms = term(builder.iota(extents_of(parts[0]), 0), parts)
        return builder.map(
            kind, total, self._without_shares(builder.add(tile.ReduceOp(kind, terms, 0)).result)
        )

    def folded(self, fold: tile.FoldOp, temps: dict[OpResult, SSAValue], shares: Extent) -> list[SSAValue]:
        """A fold has no identity, so `shares` are only those in use."""
        builder, sources = self.builder, [self._load_all(temps[x], shares, x) for x in fold.outputs]
        empty = [builder.constant(0, dtype_of(x)) for x in sources]
        again = builder.add(tile.FoldOp(sources, empty, 0, fold.combine.clone().detach_block(0)))
        return [self._without_shares(x) for x in again.outputs]
