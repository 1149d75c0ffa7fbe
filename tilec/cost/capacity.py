"""What fits on the chip: which axes must be streamed, and the errors for those that cannot be."""

from __future__ import annotations

import math
from collections.abc import Collection

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.abi.sizes import Size
from tilec.analysis.accesses import contiguous_axis
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import defining_op
from tilec.analysis.rows import coalescing_extents, held_bytes, largest_cluster, row_extents
from tilec.analysis.slices import Step, Trace
from tilec.cost import tunables
from tilec.cost.stage_model import MMA_COLUMNS, WARP_ROWS, WARPGROUP_ROWS, next_power_of_two, sides_of
from tilec.dialects import tile
from tilec.dialects.queries import ops_in, target_of
from tilec.dialects.syntax import place_of
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of
from tilec.errors import CompileError

CHUNK = "chunk"  # begins the name of a sweep's axis


def _limit(user: Operation, operand: SSAValue, most_held: int) -> int:
    """The most elements that an operand may have."""
    if isinstance(user, tile.SortOp):
        return tunables.MOST_SORTED
    if isinstance(user, tile.LoadOp) and operand is user.base:
        return min(tunables.MOST_HELD, tunables.MOST_INDEXED_BYTES // dtype_of(operand).bytes)
    return most_held


def _least_width(value: SSAValue) -> int:
    """A load such as `x[:, n]` needs room for a run along `n`, or it wastes most of each memory sector."""
    axis = contiguous_axis(value.owner) if isinstance(value.owner, tile.LoadOp) else None
    extent = None if axis is None else extents_of(value)[axis]
    return tunables.LEAST_STREAMED_RUN if isinstance(extent, Axis) and extent.size is None else 1


class Capacity:
    def __init__(self, stage: tile.StageOp, bounds: Bounds, longest_row: int) -> None:
        self._stage, self._bounds = stage, bounds
        self._symbols = tile.symbols_of(tile.kernel_of(stage))
        products = [sides for sides in map(sides_of, ops_in(stage, tile.DotOp)) if 1 not in sides]
        self._most_held = tunables.MOST_HELD
        if (blocks := largest_cluster(stage)) > 1:
            words = max(1, held_bytes(stage, row_extents(stage)) / 4)
            self._most_held = max(self._most_held, min(longest_row, int(blocks * tunables.MOST_HELD / words)))
        self._free_columns = {x for x in coalescing_extents(stage) if isinstance(x, Axis) and x.size is None}
        self._rows = {sides[0] for sides in products}
        held = filter(self._is_held_anyway, {sides[2] for sides in products})
        self._swept_if_long = {extent for sides in products for extent in sides}.difference(held)

    def _is_held_anyway(self, columns: Extent) -> bool:
        """Two warpgroups can share an accumulator this wide, and its operands can be double-buffered."""
        target = target_of(self._stage)
        if not target.has_wgmma or not tunables.SHORT_AXIS < self._longest(columns) <= 2 * MMA_COLUMNS:
            return False
        if not any(columns in extents_of(x) for loop in ops_in(self._stage, scf.ForOp) for x in loop.res):
            return False
        dots = ops_in(self._stage, tile.DotOp)
        operands = {x for dot in dots for x in (dot.a, dot.b) if columns in extents_of(x)}
        shapes = (
            [max(WARP_ROWS, next_power_of_two(self._longest(e))) for e in extents_of(x)[-2:]]
            for x in operands
        )
        needed = sum(math.prod(shape) * dtype_of(x).bytes for shape, x in zip(shapes, operands))
        return 2 * needed <= target.shared_bytes

    def _longest(self, extent: Extent) -> int:
        """A range without a size counts as the least that `choose-config` would want to give it."""
        if isinstance(extent, Axis):
            return extent.size or (WARPGROUP_ROWS if extent in self._rows else 1)
        return self._bounds.of_size(extent, self._symbols).high if isinstance(extent, Size) else extent

    def _elements(self, extents: Collection[Extent]) -> int:
        return math.prod(next_power_of_two(self._longest(extent)) for extent in extents)

    def _whole_elements(self, value: SSAValue) -> int:
        return self._elements([extent for extent in extents_of(value) if not isinstance(extent, Axis)])

    def is_too_large(self, value: SSAValue) -> bool:
        """And not merely for the sizes of its ranges."""
        is_large = self._elements(extents_of(value)) > tunables.MOST_HELD
        return is_large and self._whole_elements(value) > tunables.SHORT_AXIS

    def is_too_long_to_index(self, load: tile.LoadOp) -> bool:
        return self._whole_elements(load.base) > _limit(load, load.base, self._most_held)

    def wants_sweep(self, trace: Trace, short_axes_too: bool) -> bool:
        """Whether cutting this axis relieves some tile. Short axes are for when no long one can be cut."""
        for scan in (step for step in trace.steps if step.scan):
            carried = [e for axis, e in enumerate(extents_of(scan.op.results[0])) if axis != scan.axis]
            if self._elements(carried) > tunables.MOST_CARRIED:
                return False
        extent = trace.root.extent
        is_long = self._longest(extent) > tunables.SHORT_AXIS
        has_product = any(isinstance(step.op, tile.DotOp) for step in trace.steps)
        if is_long and extent in self._swept_if_long and (has_product or not trace.sliced):
            return True
        # What must exist whole anyway shows that a tile of its size is not the trouble.
        unavoidable = max((self._elements(extents_of(value)) for value in trace.sliced), default=0)
        for step in trace.steps:
            for operand in (operand for operand, axis in step.operands() if axis is not None):
                extents = extents_of(operand)
                if isinstance(step.op, tile.ScanOp | tile.FoldOp):
                    is_across = is_long and not self._free_columns.isdisjoint(extents)
                    limit = tunables.MOST_SCANNED // (tunables.COALESCED if is_across else 1)
                else:
                    width = _least_width(operand) if is_long else 1
                    limit = _limit(step.op, operand, self._most_held) // width
                longest = max(self._longest(e) for e in extents if not isinstance(e, Axis))
                worth_cutting = short_axes_too or is_long or self._longest(extent) == longest
                if worth_cutting and self._elements(extents) > max(limit, unavoidable):
                    return True
        return False

    def check_what_stays_whole(self, kept: Collection[Step]) -> None:
        """Tiles of constant extents and of ranges are left to `choose-config`, which knows their sizes."""
        excesses = [
            (user, value)
            for user in self._stage.walk()
            for value in user.operands
            if any(isinstance(extent, Size) for extent in extents_of(value))
            and self._whole_elements(value) > _limit(user, value, self._most_held)
        ]
        if not excesses:
            return
        # Most are large only because of a neighbour, which has the reason.
        user, value = next((x for x in excesses if _why_whole(*x, kept)), excesses[0])
        shape = ", ".join(e.name if isinstance(e, Axis) else str(e) for e in extents_of(value))
        why = _why_whole(user, value, kept) or "has no axis that can be cut"
        raise CompileError(
            f"a tile of {dtype_of(value)}[{shape}] {why}, so it must fit on the chip: at these sizes it "
            f"needs room for {self._whole_elements(value):,} elements, and the limit is "
            f"{_limit(user, value, self._most_held):,}",
            place_of(defining_op(value) if _is_kept(value, kept) else user),
            hint="loop over the long axis with `tiles`",
        )


def _is_kept(value: SSAValue, kept: Collection[Step]) -> bool:
    return any(step.op is value.owner for step in kept)


def _why_whole(user: Operation, value: SSAValue, kept: Collection[Step]) -> str | None:
    if _is_kept(value, kept):
        return "is still needed after the grid overwrites the tensor that it came from"
    if isinstance(user, tile.SortOp):
        return "is sorted"
    if isinstance(user, tile.LoadOp) and value is user.base:
        return "is indexed"
    if isinstance(user, scf.ForOp | scf.WhileOp):
        return "is carried through a loop"
    if isinstance(user, scf.YieldOp) and isinstance(user.parent_op(), scf.IfOp):
        return "is the result of a branch"
    if isinstance(user, tile.AtomicOp) and user.result.uses:
        return "is given back by an atomic"
    return "is printed" if isinstance(user, tile.PrintOp) else None
