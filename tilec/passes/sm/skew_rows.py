"""Gives wide accesses to long rows of narrow elements that start misaligned or have an odd length.

    %x = tile.load %x starts(%row, 0) lengths(1, %n)
becomes
    %s = %row * stride % 4
    %x = tile.load %x starts(%row, -%s) lengths(1, %n + %s) skewed=4

Every tile of the stage is shifted by the same `s`, with padding in front too, so that the threads' runs of
one tensor's row are aligned. Maps and reductions cannot tell. `codegen/skewed.py` copes with the others.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.abi.sizes import Size
from tilec.analysis.accesses import contiguous_axis, widest_vector
from tilec.analysis.bounds import Bounds
from tilec.analysis.polynomials import Polynomials
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.layout import WARP
from tilec.dialects.syntax import IntsAttr
from tilec.dialects.traits import Elementwise
from tilec.dialects.types import dtype_of, is_tile, shape_of, tensor_of
from tilec.passes.rewriting import kernels_in, replace


class SkewRows(ModulePass):
    name = "skew-rows"
    needs = Form.LOWERED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            polynomials = Polynomials(kernel, Bounds(kernel))
            for stage in tile.stages_in(kernel):
                _skew(stage, polynomials)


def _skew(stage: tile.StageOp, polynomials: Polynomials) -> None:
    ops = [op for op in stage.body.walk() if any(map(_padded_length, (*op.operands, *op.results)))]
    accesses = [
        op for op in ops if isinstance(op, tile.LoadOp | tile.StoreOp) and _is_whole_row(op, polynomials)
    ]
    narrow = [op for op in accesses if widest_vector(op, polynomials) * dtype_of(op.tile).bytes < 4]
    if not narrow or not _works_on_one_row(ops, accesses):
        return
    padded, length, run = _padded_length(narrow[0].tile), _length(narrow[0]), tunables.SKEWED_RUN
    # A store has no quick way to cope with another alignment than its own.
    stores = [op for op in accesses if isinstance(op, tile.StoreOp)]
    anchor, builder = (stores or narrow)[0], Builder.before(ops[0])
    if len(stores) > 1 or 3 * polynomials.bounds(length).low < 2 * padded:  # the last runs go piece by piece
        return
    vectors = [op for op in accesses if len(op.starts) == 1 and op is not anchor]
    if len(vectors) > 1 and padded < tunables.RUNS_FOR_TWO_SKEWED_VECTORS * run * WARP * stage.warp_count:
        return
    if not all(_is_known_before(x, ops[0]) for x in (length, *anchor.starts)):
        return
    offset = builder.constant(0)
    for axis, index in enumerate(anchor.indices):
        if index.axis < 0 or shape_of(anchor.tile)[index.axis] == 1:
            stride = Builder(stage.body.block, stage.body.block.first_op).add(sm.StrideOp(anchor.base, axis))
            offset = builder.map("add", offset, builder.map("mul", index.start, stride.result))
    skew = builder.map(
        "select", builder.map("le", length, padded - run + 1), builder.map("and", offset, run - 1), 0
    )
    for op in ops:
        if isinstance(op, tile.IotaOp):
            _shift_positions(op, skew, polynomials.bounds)
        elif isinstance(op, tile.Access):
            _shift_access(op, skew)


def _padded_length(value: SSAValue) -> int:
    """Of a long tile, else 0."""
    longest = max(shape_of(value), default=0) if is_tile(value) else 0
    return longest if longest >= tunables.LEAST_SKEWED_ROW else 0


def _length(access: tile.Access) -> SSAValue:
    return access.lengths[shape_of(access.tile).index(_padded_length(access.tile))]


def _is_whole_row(access: tile.Access, polynomials: Polynomials) -> bool:
    axis = contiguous_axis(access)
    if axis is None or shape_of(access.tile)[axis] != _padded_length(access.tile) or access.mask is not None:
        return False
    tensor = tensor_of(access.base)
    unit = tensor.known.unit_axis or 0
    index = access.indices[unit]
    is_plain = access.axes.data.count(axis) == 1 and not any(map(is_tile, access.starts))
    is_whole = all(size in (tensor.shape[unit], Size.of(0)) for (size,) in polynomials.cases(_length(access)))
    runs_from_0 = (tile.constant_of(index.start), tile.constant_of(index.step)) == (0, 1)
    needs_no_mask = {unit, *(access.inside.data if access.inside else ())} == set(range(len(tensor.shape)))
    return is_plain and is_whole and needs_no_mask and runs_from_0 and tensor.dtype.bits in (8, 16, 32)


def _works_on_one_row(ops: list[Operation], accesses: Sequence[tile.Access]) -> bool:
    shapes = {tuple(e for e in shape_of(x) if e != 1) for op in ops for x in op.results if _padded_length(x)}
    is_plain = all(op.has_trait(Elementwise) or isinstance(op, tile.ReduceOp) or op in accesses for op in ops)
    is_together = len({op.parent for op in ops}) == 1 and len(set(map(_length, accesses))) == 1
    # Another extent may be padded to the same length. Only a tile made from a load is sure to have the row's.
    loaded: set[SSAValue] = set()
    for op in ops:
        if isinstance(op, tile.LoadOp) or not loaded.isdisjoint(op.operands):
            loaded.update(filter(_padded_length, op.results))
    is_one_extent = all(op.source in loaded for op in ops if isinstance(op, tile.ReduceOp))
    return is_plain and is_together and is_one_extent and len(shapes) == 1 and len(shapes.pop()) == 1


def _is_known_before(value: SSAValue, op: Operation) -> bool:
    owner = value.owner
    return not isinstance(owner, Operation) or owner.parent is not op.parent or owner.is_before_in_block(op)


def _shift_positions(iota: tile.IotaOp, skew: SSAValue, bounds: Bounds) -> None:
    """`iota < length` is what masks padding, so it must now be false in front too."""
    builder, positions = Builder.after(iota), iota.result
    users = [use.operation for use in positions.uses]
    own = builder.cast(skew, dtype_of(positions))
    shifted = builder.map("sub", positions, own)
    for user in dict.fromkeys(users):
        limit = tile.operands_of(user.results[0], "lt")[1:] if user.results else ()
        if limit and not is_tile(limit[0]) and bounds(limit[0]).high < 1 << 30:
            here = Builder.before(user)
            below = here.map("lt", positions, here.map("add", limit[0], own))
            replace(user, [here.map("and", below, here.map("ge", positions, own))])
        else:
            user.operands = [shifted if x is positions else x for x in user.operands]


def _shift_access(access: tile.Access, skew: SSAValue) -> None:
    builder, unit = Builder.before(access), tensor_of(access.base).known.unit_axis or 0
    indices, lengths = access.indices, list(access.lengths)
    indices[unit] = indices[unit]._replace(start=builder.map("neg", skew))
    lengths[indices[unit].axis] = builder.map("add", _length(access), skew)
    access.update(None, lengths, indices)
    access.inside = IntsAttr(tuple(range(len(indices))))
    access.skewed = IntAttr(tunables.SKEWED_RUN)
