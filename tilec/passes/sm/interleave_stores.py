"""Stores the channels of a thread's pixels together, by wide accesses.

    tile.store %y, %r starts(%i, %j, 0)          scf.if the pixels lie side by side, and are aligned {
    tile.store %y, %g starts(%i, %j, 1)    ─►      tile.store %y, %rgb starts(%i, %j, 0) vector=16
    tile.store %y, %b starts(%i, %j, 2)          } else { the three stores }

The wide store runs on past the end of the channels' axis, into the next pixels. `bound-accesses` has already
put all checks into the lengths and the mask.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.accesses import VECTOR_BYTES, channels_of, pixel_axis
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.layout import Digit, Layout
from tilec.dialects.types import dtype_of, is_tile, layout_of, retype, shape_of, tensor_of, value_type
from tilec.passes.rewriting import add_if, move, ops_in
from tilec.passes.tile.share_loads import is_multiple, pixels_are_dense


class InterleaveStores(ModulePass):
    name = "interleave-stores"
    needs = Form.LAID_OUT.up_to(Form.FOLDED)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            for stores, axis in list(_whole_pixels(stage)):
                _interleave(stores, axis)


def _unit(access: tile.Access) -> int:
    return tensor_of(access.base).known.unit_axis or 0


def _but_for_the_channel(access: tile.Access) -> object:
    indices = [index for axis, index in enumerate(access.indices) if axis != _unit(access)]
    return type(access), access.parent, indices, [*access.lengths], access.mask, access.value.type


def _whole_pixels(stage: tile.StageOp) -> Iterator[tuple[list[tile.Access], int]]:
    """A store for each channel, with no other access to their tensor between, and their axis of pixels."""
    accesses = ops_in(stage, tile.Access)
    for base in dict.fromkeys(op.base for op in accesses if pixel_axis(op) is not None):
        left, count = [op for op in accesses if op.base is base], channels_of(base)
        while left:
            first, group = left[0], left[:count]
            channels = {tile.constant_of(op.starts[_unit(op)]) for op in group}
            is_whole = channels == {*range(count)} and isinstance(first, tile.StoreOp)
            are_alike = all(_but_for_the_channel(op) == _but_for_the_channel(first) for op in group)
            if is_whole and are_alike and (axis := pixel_axis(first)) is not None and _has_runs(first, axis):
                yield group, axis
                del left[: count - 1]
            del left[0]


def _has_runs(store: tile.Access, axis: int) -> bool:
    varies = any(is_tile(x) and shape_of(x)[axis] > 1 for x in (*store.starts, store.mask) if x is not None)
    return not varies and layout_of(store.value).run_length(axis) > 1


def _interleave(stores: Sequence[tile.Access], axis: int) -> None:
    last, count, builder = stores[-1], len(stores), Builder.before(stores[-1])
    unit, indices, lengths = _unit(last), last.indices, list(last.lengths)
    run = layout_of(last.value).run_length(axis) * count
    vector = math.gcd(run, VECTOR_BYTES // dtype_of(last.base).bytes)
    ends = [builder.map("mul", x, count) for x in (indices[unit - 1].start, lengths[axis])]
    conditions = [
        *pixels_are_dense(builder, last.base, vector),
        *(is_multiple(builder, x, vector) for x in ends),
    ]
    _, wide, narrow = add_if(builder, builder.all_of(conditions) or conditions[0])
    values = [op.value for op in sorted(stores, key=lambda op: tile.constant_of(op.starts[unit]) or 0)]
    indices[unit - 1], lengths[axis] = indices[unit - 1]._replace(axis=-1), ends[1]
    indices[unit] = tile.Index(wide.constant(0), wide.constant(1), axis)
    store = tile.StoreOp(last.base, indices, _interleaved(wide, values, axis), last.mask, lengths)
    wide.add(store).vector = IntAttr(vector)
    for op in stores:
        move(op, narrow)
    for side in (wide, narrow):
        side.add(scf.YieldOp())


def _interleaved(builder: Builder, values: Sequence[SSAValue], axis: int) -> SSAValue:
    """Each element stays in its register."""
    axes, dtype, channels = layout_of(values[0]).axes, dtype_of(values[0]), Digit(len(values))

    def reshaped(value: SSAValue, layout: Layout) -> SSAValue:
        op = builder.add(tile.ReshapeOp(value, layout.shape))
        retype(op.result, value_type(dtype, layout.shape, layout))
        return op.result

    apart = Layout((*axes[: axis + 1], (), *axes[axis + 1 :]))
    across = Layout.of([channels] if i == axis + 1 else [] for i in range(len(apart.axes)))
    channel = builder.add(tile.IotaOp(axis + 1, value_type(dtypes.i32, across.shape, across))).result
    stacked = reshaped(values[-1], apart)
    for number in reversed(range(len(values) - 1)):
        is_meant = builder.map("lt", channel, number + 1)
        stacked = builder.map("select", is_meant, reshaped(values[number], apart), stacked)
    return reshaped(stacked, layout_of(values[0]).with_axis(axis, [channels, *axes[axis]]))
