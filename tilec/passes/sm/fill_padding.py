"""Lets a load fill its padding with what a reduction's mask would put there.

    %x = tile.load %t, 0 lengths(%n)                      %x = tile.load %t, -inf lengths(%n)
    %v = tile.map select(iota < %n, cast(%x), -inf)  ─►   %v = tile.map cast(%x)

The fill also stands for what lies outside the tensor, so the load must be known to stay inside it.
"""

from __future__ import annotations

import math

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.accesses import stays_inside
from tilec.analysis.bounds import Bounds
from tilec.analysis.polynomials import Polynomials
from tilec.analysis.rows import only_maps_and_reduces
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of, is_tile, shape_of
from tilec.passes.rewriting import kernels_in, ops_in, replace

_HAVE_INFINITIES = (dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.f64)


class FillPadding(ModulePass):
    name = "fill-padding"
    needs = Form.LOWERED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            if stages := list(filter(only_maps_and_reduces, tile.stages_in(kernel))):
                polynomials = Polynomials(kernel, Bounds(kernel))
                for load in (load for stage in stages for load in ops_in(stage, tile.LoadOp)):
                    _fill(load, polynomials)


def _fill(load: tile.LoadOp, polynomials: Polynomials) -> None:
    value, user = load.result, load.result.get_user_of_unique_use()
    if isinstance(user, tile.MapOp) and user.kind.data == "cast":
        value = user.result
    if load.mask is not None or any(dtype_of(x) not in _HAVE_INFINITIES for x in (load.result, value)):
        return
    users = list(dict.fromkeys(use.operation for use in value.uses))
    # `pad-tiles` counts on the zeros through views, and through maps of this tile alone.
    maps = [op for op in users if isinstance(op, tile.MapOp) and len(set(op.of)) > 1]
    masks = [op for op in maps if _hides_padding(op, value, load)]
    if len(maps) < len(users) or len(masks) != 1:
        return
    if all(stays_inside(load, axis, polynomials) for axis in range(len(load.starts))):
        infinity = tile.constant_of(masks[0].of[2]) or 0
        load.operands[len(load.operands) - 1] = Builder.before(load).constant(infinity, dtype_of(load.result))
        replace(masks[0], [value])


def _hides_padding(op: tile.MapOp, value: SSAValue, load: tile.LoadOp) -> bool:
    """Whether it is `select(iota < length, value, ±inf)`."""
    if op.kind.data != "select" or op.of[1] is not value or op.result.type != value.type:
        return False
    positions, limit = tile.operands_of(op.of[0], "lt") or (value, value)
    if not isinstance(iota := positions.owner, tile.IotaOp) or is_tile(limit):
        return False
    axis = iota.axis.data
    is_own = limit is load.lengths[axis] and shape_of(positions)[axis] == shape_of(value)[axis]
    return is_own and math.isinf(tile.constant_of(op.of[2]) or 0)
