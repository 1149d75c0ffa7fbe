"""Keeps every access inside its tensor or tile, by lengths where it can and by a mask where it cannot.

    tile.load %x starts(%row, %column) axes=[-1, 0] lengths(%n)
becomes
    tile.load %x starts(%row, %column) axes=[-1, 0] lengths(min(%n, N - %column)) mask(0 <= %row < M)

Afterwards an access checks nothing else, and every step is 1. Indexing a tile becomes slices in
registers, or else a gather from shared memory. Where a long row may end within a thread's run, its full tiles
get an access of their own, which can be wide.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.accesses import contiguous_axis, widest_vector
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import inner_loops_around
from tilec.analysis.polynomials import Polynomials
from tilec.analysis.rows import only_maps_and_reduces
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.tile.structure import stage_of
from tilec.dialects.types import dtype_of, is_tile, shape_of, tensor_of
from tilec.passes.rewriting import add_if, kernels_in, move, ops_in, replace


class BoundAccesses(ModulePass):
    name = "bound-accesses"
    needs = Form.LOWERED
    leaves = Form.BOUNDED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            bounds, symbols = Bounds(kernel), tile.symbols_of(kernel)
            accesses = ops_in(kernel, tile.Access)
            slices = {op for op in accesses if is_tile(op.base) and _stays_in_registers(op.base)}
            for access in accesses:
                if is_tile(access.base):
                    _index_tile(access, access in slices)
                else:
                    _bound(access, bounds, symbols)
            polynomials = Polynomials(kernel, bounds)
            dense = [op for op in accesses if op.parent and isinstance(op, tile.LoadOp | tile.StoreOp)]
            for access in [op for op in dense if _is_ragged_only_at_its_end(op, polynomials)]:
                _move_full_tiles_apart(access)


def _inside(builder: Builder, position: SSAValue, limit: SSAValue | int) -> SSAValue:
    return builder.map("and", builder.map("ge", position, 0), builder.map("lt", position, limit))


def _bound(access: tile.Access, bounds: Bounds, symbols: dict[str, SSAValue]) -> None:
    builder, shape = Builder.before(access), shape_of(access.tile)
    lengths, indices = list(access.lengths), []
    conditions = [] if access.mask is None else [access.mask]
    inside, access.inside = access.inside.data if access.inside else (), None
    for axis, (index, size) in enumerate(zip(access.indices, tensor_of(access.base).shape)):
        dimension, runs = builder.size(size, symbols), tile.constant_of(index.step) == 1 and index.axis >= 0
        if axis in inside:
            indices.append(index)
        elif runs and not is_tile(index.start) and bounds(index.start).low >= 0:
            left = builder.map("max", builder.map("sub", dimension, index.start), 0)
            lengths[index.axis] = builder.map("min", lengths[index.axis], left)
            indices.append(index)
        else:
            position = builder.position(index, shape)
            conditions.append(_inside(builder, position, dimension))
            indices.append(index if runs and not is_tile(index.start) else tile.Index(position, index.step))
    access.update(builder.all_of(conditions), lengths, indices)


def _is_ragged_only_at_its_end(access: tile.Access, polynomials: Polynomials) -> bool:
    """Whether just the row's length keeps it from wider accesses, and most of its tiles are full."""
    axis, stage = contiguous_axis(access), stage_of(access)
    if axis is None or stage is None or isinstance(access, tile.AtomicOp) or access.skewed:
        return False
    if isinstance(access, tile.StoreOp) and access.patch:
        return not polynomials.bounds(access.lengths[axis]).divisible_by(access.patch.data[axis])
    tensor, size = tensor_of(access.base), shape_of(access.tile)[axis]
    is_long = polynomials.bound(tensor.shape[tensor.known.unit_axis or 0]).low >= size
    may_be_full = polynomials.bounds(access.lengths[axis]).high >= size
    gains = widest_vector(access, polynomials, is_full=True) > widest_vector(access, polynomials)
    return is_long and may_be_full and gains and not _plans_its_accesses(stage)


def _plans_its_accesses(stage: tile.StageOp) -> bool:
    """A main loop and a stage of rows are timed and scheduled as straight code."""
    return only_maps_and_reduces(stage) or any(isinstance(op, sm.Accumulator) for op in stage.walk())


def _move_full_tiles_apart(access: tile.Access) -> None:
    """Only the last tile of a row then goes an element at a time."""
    builder, lengths, axis = Builder.before(access), list(access.lengths), contiguous_axis(access) or 0
    lengths[axis] = builder.constant(shape_of(access.tile)[axis])
    branch, full, short = add_if(
        builder, builder.map("eq", access.lengths[axis], lengths[axis]), access.results
    )
    for result, joined in zip(access.results, branch.results):
        result.replace_all_uses_with(joined)
    copy = full.add(access.clone())
    copy.update(access.mask, lengths)
    move(access, short)
    full.add(scf.YieldOp(*copy.results))
    short.add(scf.YieldOp(*access.results))


def _sliced_axes(load: tile.Access) -> list[int] | None:
    """Those of the base on which it takes one position, if it takes all of the others as they are."""
    shape, source, axes = shape_of(load.tile), shape_of(load.base), []
    for i, (start, step, axis) in enumerate(load.indices):
        is_whole = (tile.constant_of(start), tile.constant_of(step), load.axes.data.count(axis)) == (0, 1, 1)
        if not is_tile(start) and (axis < 0 or shape[axis] == 1):
            axes.append(i)
        elif not is_whole or shape[axis] != source[i]:
            return None
    return axes


def _stays_in_registers(base: SSAValue) -> bool:
    """If it is only sliced, and seldom. Else one copy in shared memory serves all, as in a later loop."""
    loads = [op for use in base.uses if isinstance(op := use.operation, tile.LoadOp) and op.base is base]
    block = base.owner if isinstance(base.owner, Block) else base.owner.parent
    assert block is not None and block.first_op is not None
    loops = inner_loops_around(block.first_op)
    are_slices = all(_sliced_axes(op) is not None and inner_loops_around(op) == loops for op in loads)
    return are_slices and len(loads) <= tunables.MOST_SLICES


def _index_tile(load: tile.Access, in_registers: bool) -> None:
    builder, shape, source = Builder.before(load), shape_of(load.tile), shape_of(load.base)
    positions = [builder.position(index, shape) for index in load.indices]
    conditions = [_inside(builder, position, extent) for position, extent in zip(positions, source)]
    if in_registers:
        taken = _slices(builder, load)
    else:
        safe = [builder.map("select", inside, position, 0) for inside, position in zip(conditions, positions)]
        shared = sm.ToSharedOp(load.base, sm.Shared(dtype_of(load.base), source))
        Builder.after_definition(load.base).add(shared)
        taken = builder.add(sm.FromSharedOp(shared.result, load.tile.type, safe)).result
    conditions += [] if load.mask is None else [load.mask]
    conditions += [builder.map("lt", builder.iota(shape, i), length) for i, length in enumerate(load.lengths)]
    valid = builder.all_of(conditions)
    assert valid is not None
    replace(load, [builder.map("select", valid, taken, load.value)])


def _slices(builder: Builder, load: tile.Access) -> SSAValue:
    value, sliced, shape = load.base, _sliced_axes(load) or [], shape_of(load.tile)
    for axis in sliced:
        value = builder.add(sm.SliceOp(value, load.starts[axis], axis)).result
    kept = {axis: i for i, axis in enumerate(load.axes.data) if i not in sliced}
    return builder.broadcast(builder.view(value, [kept.get(axis, -1) for axis in range(len(shape))]), shape)
