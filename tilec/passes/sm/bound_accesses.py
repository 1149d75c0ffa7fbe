"""Keeps every access inside its tensor or tile, by lengths where it can and by a mask where it cannot.

    tile.load %x starts(%row, %column) axes=[-1, 0] lengths(%n)
becomes
    tile.load %x starts(%row, %column) axes=[-1, 0] lengths(min(%n, N - %column)) mask(0 <= %row < M)

Afterwards an access checks nothing else, and every step is 1. Indexing a tile becomes slices in
registers, or else a gather from shared memory.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.accesses import contiguous_axis
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import inner_loops_around
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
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
                    if isinstance(access, tile.StoreOp) and access.patch:
                        _store_full_tiles_apart(access, access.patch.data, bounds)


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


def _store_full_tiles_apart(store: tile.StoreOp, patch: tuple[int, ...], bounds: Bounds) -> None:
    """Where a row may end within a thread's run, only the last tile goes an element at a time."""
    if (axis := contiguous_axis(store)) is None or bounds(store.lengths[axis]).divisible_by(patch[axis]):
        return
    builder, lengths = Builder.before(store), list(store.lengths)
    lengths[axis] = builder.constant(shape_of(store.value)[axis])
    _, full, short = add_if(builder, builder.map("eq", store.lengths[axis], lengths[axis]))
    full.add(store.clone()).update(store.mask, lengths)
    move(store, short)
    for side in (full, short):
        side.add(scf.YieldOp())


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
