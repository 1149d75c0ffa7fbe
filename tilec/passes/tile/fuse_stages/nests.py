"""A stage as a nest of loops, and how each of its accesses walks a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from tilec.abi.sizes import Size
from tilec.analysis.accesses import is_dense
from tilec.analysis.dataflow import ancestors, innermost_block
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.dialects import tile
from tilec.dialects.syntax import place_of
from tilec.dialects.types import Axis, Extent, extents_of, is_tile, tensor_of


class Refusal(Exception):
    """Why a stage stays apart from its producer, in words for the person who wrote them."""


class Cut(NamedTuple):
    """How an axis is walked: [`low`, `high`) is covered in pieces of `extent`."""

    low: Size
    high: Size
    extent: Extent
    loop: tile.GridOp | scf.ForOp | None = None  # None where one piece is all
    range: tile.RangeOp | None = None  # None where the pieces are single positions, or there is no loop

    @property
    def span(self) -> Size:
        return self.high - self.low

    @property
    def dimension(self) -> Hashable:
        """What the cuts that move together within a stage have in common."""
        return self.loop or self.extent

    @property
    def is_scalar(self) -> bool:
        return self.loop is not None and self.range is None


class Nest:
    """What a stage holds. It describes the stage as it was, so an edit calls for a new one."""

    def __init__(self, stage: tile.StageOp, polynomials: ScalarPolynomials) -> None:
        self.stage, self.polynomials = stage, polynomials
        self.ops = list(stage.body.walk())
        self.accesses = [op for op in self.ops if isinstance(op, tile.Access) and not is_tile(op.base)]
        self.loads = [op for op in self.accesses if isinstance(op, tile.LoadOp)]
        self.writes = [op for op in self.accesses if not isinstance(op, tile.LoadOp)]
        self.written = {op.base for op in self.writes}
        fetching = [op for op in self.writes if any(old.uses for old in op.results)]  # atomics
        self.read = {op.base for op in (*self.loads, *fetching)}
        self.ranges = [op for op in self.ops if isinstance(op, tile.RangeOp)]
        self.grids = [op for op in self.ops if isinstance(op, tile.GridOp)]
        self.block = innermost_block(stage)
        # A GEMV reuses nothing, and counts as a reduction.
        dots = (op for op in self.ops if isinstance(op, tile.DotOp | tile.ScaledDotOp))
        self.products = [dot for dot in dots if 1 not in (*extents_of(dot.a)[-2:], extents_of(dot.b)[-1])]

    @cached_property
    def axes(self) -> list[Cut]:
        return [self.cut_of(grid) for grid in self.grids]

    @cached_property
    def shapes(self) -> set[tuple[Extent, ...]]:
        return {extents_of(result) for op in self.ops for result in op.results} - {()}

    def following(self, first: Iterable[Operation]) -> set[SSAValue]:
        """The results of these operations, and all that is computed from them."""
        found: set[SSAValue] = {result for op in first for result in op.results}
        for op in self.block.ops:
            if any(not found.isdisjoint(inner.operands) for inner in op.walk()):
                found.update(op.results)
        return found

    def span_of(self, extent: Extent) -> Size:
        """The length of the whole axis that a tile's extent is a piece of."""
        if not isinstance(extent, Axis):
            return Size.of(extent)
        own = self.range_of(extent)
        return self.polynomials(own.high) - self.polynomials(own.low)

    def range_of(self, axis: Axis) -> tile.RangeOp:
        return next(op for op in self.ranges if op.axis.data == axis)

    @cached_property
    def depths(self) -> set[Size]:
        """The K of each of its GEMMs."""
        return {self.span_of(extents_of(dot.a)[-1]) for dot in self.products}

    def cut_of(self, loop: tile.GridOp | scf.ForOp) -> Cut:
        number = loop.body.block.args[0]
        for own in self.ranges:
            if own.number is number:
                return Cut(self.polynomials(own.low), self.polynomials(own.high), own.axis.data, loop, own)
        if isinstance(loop, scf.ForOp):
            return Cut(self.polynomials(loop.lb), self.polynomials(loop.ub), 1, loop)
        return Cut(Size.of(0), self.polynomials(loop.count), 1, loop)

    def loops_around(self, op: Operation) -> list[Cut]:
        """Within the stage, with its grid's axes. Innermost first."""
        within = itertools.takewhile(lambda x: x is not self.stage, ancestors(op))
        return [self.cut_of(x) for x in within if isinstance(x, tile.GridOp | scf.ForOp)]

    def cuts(self, access: tile.Access) -> list[Cut] | None:
        """One for each axis of the tensor. None unless it takes a box, with a loop to an axis at most."""
        if not is_dense(access):
            return None
        cuts = [cut for index in access.indices if (cut := self._cut(access, index))]
        loops = [cut.loop for cut in cuts if cut.loop is not None]
        return cuts if len(cuts) == len(access.starts) and len(set(loops)) == len(loops) else None

    def _cut(self, access: tile.Access, index: tile.Index) -> Cut | None:
        start = self.polynomials(index.start)
        extent = extent_along(access, index)
        if isinstance(extent, Axis):
            own = self.range_of(extent)
            loop = own.number.owner.parent_op() if isinstance(own.number, BlockArgument) else None
            is_own = start == self.polynomials(own.start)
            return self.cut_of(loop) if is_own and isinstance(loop, tile.GridOp | scf.ForOp) else None
        for axis in self.axes if extent == 1 else ():
            if axis.is_scalar and start == self.polynomials(number_of(axis)):
                return axis
        return Cut(start, start + extent, extent)


def extent_along(access: tile.Access, index: tile.Index) -> Extent:
    return extents_of(access.tile)[index.axis] if index.axis >= 0 else 1


def is_free(extent: Extent) -> bool:
    """Whether the compiler picks its size, so that the program is right for every size."""
    return isinstance(extent, Axis) and extent.size is None


def number_of(cut: Cut) -> SSAValue:
    assert cut.loop is not None
    return cut.loop.body.block.args[0]


def lies_inside(cuts: list[Cut], tensor: SSAValue) -> bool:
    """Outside the tensor a store is dropped and a load gives its fill, so the two would not match."""
    gaps = [x for cut, size in zip(cuts, tensor_of(tensor).shape) for x in (cut.low, size - cut.high)]
    return all(gap.constant is not None and gap.constant >= 0 for gap in gaps)


def name_of(tensor: SSAValue) -> str:
    """As the program spells it, in backquotes. A call's result may share its name, and then has a place."""
    temp = tensor.owner
    if not isinstance(temp, tile.TempOp):
        assert isinstance(tensor, BlockArgument) and tensor.block.first_op is not None
        return f"`{tile.argument_names(tile.kernel_of(tensor.block.first_op))[tensor.index]}`"
    kernel = tile.kernel_of(temp)
    others = [op.label.data for op in kernel.body.ops if isinstance(op, tile.TempOp) and op is not temp]
    place = place_of(temp) if temp.label.data in (*tile.argument_names(kernel), *others) else None
    return f"`{temp.label.data}`" + (f" (line {place.line}, column {place.column})" if place else "")


def joint_label(*nests: Nest) -> str:
    return "+".join(dict.fromkeys(label for nest in nests for label in nest.stage.label.data.split("+")))
