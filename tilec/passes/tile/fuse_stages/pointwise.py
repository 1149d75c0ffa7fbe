"""Whether a stage can tell how one of its axes is cut into pieces."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation

from tilec.abi.sizes import Size
from tilec.analysis.dataflow import inner_loops_around
from tilec.analysis.polynomials import is_of_arguments
from tilec.analysis.slices import extents_combined
from tilec.dialects import tile
from tilec.dialects.types import extents_of, is_scalar, is_tile
from tilec.passes.tile.fuse_stages.nests import Cut, Nest, extent_along


def is_pointwise(nest: Nest, cut: Cut) -> bool:
    """Whether each position along the axis is computed alone, so that pieces of any size give one answer."""
    return is_separable(nest, cut) and not (cut.range is not None and sees_its_ranges(nest, cut.range))


def is_separable(nest: Nest, cut: Cut) -> bool:
    """Likewise, except that it may look at where its range begins and ends."""
    return (
        not any(cut.extent in extents_combined(op) for op in nest.ops)
        and not any(shape.count(cut.extent) > 1 for shape in nest.shapes)
        and effects_follow(nest, nest.ops, cut)
    )


def effects_follow(nest: Nest, ops: Sequence[Operation], cut: Cut) -> bool:
    """Whether each piece of the axis writes its own elements, and reads no other piece's."""
    return (
        not any(isinstance(op, tile.AssertOp | tile.PrintOp) for op in ops)
        and all(_keeps_to_its_piece(nest, op, cut) for op in nest.writes if op in ops)
        and touches_one_place(nest, ops)
    )


def _keeps_to_its_piece(nest: Nest, write: tile.Access, cut: Cut) -> bool:
    """One write has no two elements in one place, but a loop may bring it back to where another piece was."""
    may_come_in_any_order = (
        isinstance(write, tile.AtomicOp) and write.commutes and write.base not in nest.read
    )
    if may_come_in_any_order or not inner_loops_around(write):
        return cut.extent in extents_of(write.tile)
    origin = Size.of(0) if cut.range is None else nest.polynomials(cut.range.start)
    along = [index for index in write.indices if extent_along(write, index) == cut.extent]
    return any(is_of_arguments(nest.polynomials(x.start) - origin * nest.polynomials(x.step)) for x in along)


def touches_one_place(nest: Nest, ops: Sequence[Operation]) -> bool:
    """Whether, for each tensor that these operations write, all of their accesses have the same indices."""
    written = {op.base for op in ops if isinstance(op, tile.StoreOp | tile.AtomicOp)}
    own = (op for op in ops if isinstance(op, tile.Access) and op.base in written)
    places = {(op.base, op.tile.type, op.axes, *map(nest.polynomials, (*op.starts, *op.steps))) for op in own}
    return len(places) == len(written)


def sees_its_ranges(nest: Nest, own: tile.RangeOp) -> bool:
    """Whether it uses a range for more than the positions of elements."""
    polynomials = nest.polynomials
    axis, (symbol,) = own.axis.data, polynomials(own.start).symbols
    if own.stop.uses or not own.number.has_one_use():
        return True
    iotas = {op.result for op in nest.ops if isinstance(op, tile.IotaOp) and axis in extents_of(op.result)}
    moving = {own.start, *iotas}  # what changes with the tiling
    for op in nest.ops:
        if isinstance(op, tile.Access) and not is_tile(op.base):
            for index in op.indices:
                along = extent_along(op, index) == axis
                line = polynomials(index.start).linear_in(symbol)
                if line is None or line[0] != (polynomials(index.step) if along else Size.of(0)):
                    return True
            if not moving.isdisjoint((*op.steps, *op.data, *iotas.intersection(op.starts))):
                return True
        elif isinstance(op, tile.MapOp) and not moving.isdisjoint(op.of):
            if op.kind.data == "add" and not iotas.isdisjoint(op.of):
                position = next(x for x in op.of if x not in iotas or x is op.of[-1])
                line = polynomials(position).linear_in(symbol)
                if line is None or line[0] != Size.of(1):
                    return True
            elif is_scalar(op.result) and symbol in polynomials(op.result).symbols:
                moving.add(op.result)
            else:
                return True
        elif not moving.isdisjoint(op.operands):
            return True
    return False
