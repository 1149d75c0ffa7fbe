"""A sort's rows, in all iterations of its grid: how long they are, and their places in a temp."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from tilec.abi.plan import TEMP_ROW_ALIGNMENT
from tilec.abi.sizes import Size
from tilec.abi.variant import TensorClass
from tilec.analysis.bounds import Bound, Bounds
from tilec.analysis.dataflow import Slice
from tilec.analysis.polynomials import ScalarPolynomials, is_of_arguments
from tilec.analysis.slices import extents_combined
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, Extent, Tensor, TensorType, dtype_of, extents_of, value_type
from tilec.dtypes import DType
from tilec.passes.rewriting import ops_in
from tilec.passes.tile.strip_mining import rename_axes


class Sizes:
    """The extents of one stage, as bounds and as values."""

    def __init__(self, stage: tile.StageOp) -> None:
        self.stage, self.kernel = stage, tile.kernel_of(stage)
        self.bounds, self._symbols = Bounds(self.kernel), tile.symbols_of(self.kernel)

    def bound(self, extent: Extent) -> Bound:
        """A range without a size counts as one position, which it can always be."""
        if isinstance(extent, Axis):
            return Bound(1, extent.size or 1)
        return self.bounds.of_size(Size.of(extent), self._symbols)

    def elements(self, extents: Sequence[Extent]) -> int:
        return math.prod(max(0, self.bound(extent).high) for extent in extents)

    def length(self, builder: Builder, extent: Extent) -> SSAValue:
        if not isinstance(extent, Axis):
            return builder.size(extent, self._symbols)
        cut = self.ranges[extent]
        return builder.map("sub", cut.stop, cut.start)

    @property
    def ranges(self) -> dict[Axis, tile.RangeOp]:
        return {op.axis.data: op for op in ops_in(self.stage, tile.RangeOp)}

    def never_negative(self, size: Size | int) -> Size:
        return Size.of(size) if self.bound(size).low >= 0 else Size.call("max", size, 0)

    def temp(self, label: str, dtype: DType, shape: Sequence[Size | int]) -> SSAValue:
        sizes = tuple(map(self.never_negative, shape))
        known = TensorClass(len(shape) - 1, TEMP_ROW_ALIGNMENT, all(self.bound(x).low > 0 for x in sizes))
        outermost = self.kernel.body.block.find_ancestor_op_in_block(self.stage)
        assert outermost is not None
        temp = Builder.before(outermost).add(tile.TempOp(label, TensorType(Tensor(dtype, sizes, known))))
        temp.result.name_hint = label
        return temp.result


def spans_of_grid(stage: tile.StageOp) -> dict[tile.GridOp, Size] | None:
    """The positions along each axis, if they follow from the kernel's arguments."""
    polynomials, spans = ScalarPolynomials(tile.kernel_of(stage)), {}
    for grid in ops_in(stage, tile.GridOp):
        count = grid.count.owner
        is_cut = isinstance(count, tile.CountOp)
        spans[grid] = polynomials(count.high) - polynomials(count.low) if is_cut else polynomials(grid.count)
    return spans if all(map(is_of_arguments, spans.values())) else None


class Rows:
    """Numbers them. A range whose size would change a row, or its number, gets `size=1`."""

    def __init__(self, sort: tile.SortOp, sizes: Sizes) -> None:
        self.sort, self.sizes, self.axis = sort, sizes, sort.axis.data
        spans = spans_of_grid(sizes.stage)
        assert spans is not None
        self._settle_ranges(list(spans))
        self.others = {i: e for i, e in enumerate(extents_of(sort.source)) if i != self.axis and e != 1}
        # The digits of a row's number: how far each counts, from where, and the tile's axis that adds to it.
        self._digits: list[tuple[Size, tile.RangeOp | SSAValue | None, int | None]] = []
        left = dict(self.others)
        for grid, span in spans.items():
            cut = self._range_of(grid)
            own = next((i for i, extent in left.items() if cut and extent == cut.axis.data), None)
            if own is not None:
                del left[own]
                self._digits.append((span, cut, own))
            else:
                count = Size.call("cdiv", span, cut.axis.data.size or 1) if cut else span
                self._digits.append((count, grid.body.block.args[0], None))
        self._digits += [
            (Size.of((e.size or 1) if isinstance(e, Axis) else e), None, i) for i, e in left.items()
        ]
        self.count = math.prod((sizes.never_negative(x) for x, _, _ in self._digits), start=Size.of(1))

    def number(self, builder: Builder, positions: Mapping[int, SSAValue]) -> SSAValue:
        """Of this iteration's row at some positions along the other axes."""
        number = builder.constant(0)
        for count, start, axis in self._digits:
            number = builder.map("mul", number, self.sizes.length(builder, count))
            if start is not None:
                first = (
                    builder.map("sub", start.start, start.low) if isinstance(start, tile.RangeOp) else start
                )
                number = builder.map("add", number, first)
            number = number if axis is None else builder.map("add", number, positions[axis])
        return number

    def indices(self, builder: Builder) -> list[tile.Index]:
        """For the sort's whole tile, in a temp whose last axes are the row and the place in it."""
        extents, one = extents_of(self.sort.source), builder.constant(1)
        number = self.number(builder, {axis: builder.iota(extents, axis) for axis in self.others})
        return [tile.Index(number, one), tile.Index(builder.constant(0), one, self.axis)]

    def load(self, builder: Builder, temp: SSAValue, length: Extent, side: int | None = None) -> SSAValue:
        extents = [length if i == self.axis else e for i, e in enumerate(extents_of(self.sort.source))]
        sides = [] if side is None else [tile.Index(builder.constant(side), builder.constant(1))]
        return load(builder, temp, [*sides, *self.indices(builder)], extents)

    def _range_of(self, grid: tile.GridOp) -> tile.RangeOp | None:
        count = grid.count.owner
        return self.sizes.ranges.get(count.axis.data) if isinstance(count, tile.CountOp) else None

    def _settle_ranges(self, grids: Sequence[tile.GridOp]) -> None:
        extents, work = extents_of(self.sort.source), Slice([self.sort]).ops
        of_the_grid = set(filter(None, map(self._range_of, grids)))
        fixed = [
            axis
            for axis, cut in self.sizes.ranges.items()
            if (cut in of_the_grid or axis in extents)
            and (cut not in of_the_grid or extents.count(axis) != 1 or any(_sees(op, cut) for op in work))
        ]
        rename_axes(self.sizes.stage, {axis: Axis(axis.name, 1) for axis in fixed if axis.size is None})


def _sees(op: Operation, cut: tile.RangeOp) -> bool:
    """Whether it could tell where the ranges are cut."""
    if op is cut or isinstance(op, tile.StageOp | tile.GridOp):
        return False
    is_index = (
        isinstance(op, tile.MapOp)
        and op.kind.data == "add"
        and any(isinstance(x.owner, tile.IotaOp) for x in op.of)
    )
    uses_start = cut.start in op.operands and not (is_index or isinstance(op, tile.Access))
    return (
        uses_start
        or not {cut.stop, cut.number}.isdisjoint(op.operands)
        or cut.axis.data in extents_combined(op)
    )


def load(
    builder: Builder, base: SSAValue, indices: Sequence[tile.Index], extents: Sequence[Extent]
) -> SSAValue:
    dtype = dtype_of(base)
    return builder.add(
        tile.LoadOp(base, indices, builder.constant(0, dtype), value_type(dtype, extents))
    ).result
