"""The part of `lower-to-sm` that has TMA add a main loop's products to a tensor, for the threads' atomics.

On an H200, atomics by the threads add 27% to the loop of attention's five products.
"""

from __future__ import annotations

from typing import NamedTuple

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.analysis.accesses import VECTOR_BYTES, Box, box_of, ends_at_an_edge
from tilec.analysis.dataflow import inner_loops_around
from tilec.analysis.polynomials import Polynomials
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.sm.memory import ADDED_COLUMNS
from tilec.dialects.types import dtype_of, shape_of, tensor_of
from tilec.passes.rewriting import erase, ops_in
from tilec.passes.sm.lower_to_sm.corners import corner_of


class Addition(NamedTuple):
    atomic: tile.AtomicOp
    box: Box
    product: SSAValue  # the atomic's value, or its transpose


def additions_in(stage: tile.StageOp, polynomials: Polynomials) -> list[Addition]:
    accumulators = {shape_of(mma.result) for mma in ops_in(stage, sm.WgmmaOp) if mma.addend is None}
    accesses, found = ops_in(stage, tile.Access), list[Addition]()
    for atomic in filter(inner_loops_around, ops_in(stage, tile.AtomicOp) if stage.warps_across == 1 else ()):
        # TMA's additions are ordered with nothing.
        if not all(_only_adds(x) for x in accesses if x.base is atomic.base):
            continue
        view = atomic.value.owner
        product = view.source if isinstance(view, tile.ViewOp) and view.axes.data == (1, 0) else atomic.value
        shape, box = shape_of(product), box_of(atomic, polynomials)
        if shape not in accumulators or len(shape) != 2 or shape[1] % ADDED_COLUMNS or not box or box.pixels:
            continue
        width = polynomials.bound(tensor_of(atomic.base).shape[box.tensor_axes[1]])
        starts_inside = all(polynomials.bounds(x).low >= 0 for x in atomic.starts)
        if starts_inside and width.divisible_by(VECTOR_BYTES // dtypes.f32.bytes):
            found.append(Addition(atomic, box, product))
    return found


def _only_adds(access: tile.Access) -> bool:
    is_sum = isinstance(access, tile.AtomicOp) and access.kind.data == "add" and not access.result.uses
    return is_sum and dtype_of(access.base) is dtypes.f32


def add_through_tma(addition: Addition, staging: SSAValue, polynomials: Polynomials) -> None:
    """TMA clips only at the tensor's far edges, so any other short tile adds zeros."""
    atomic, box, value = addition
    builder, is_turned = Builder.before(atomic), value is not atomic.value
    for axis, tensor_axis in zip(box.tile_axes, box.tensor_axes):
        if not ends_at_an_edge(atomic, tensor_axis, polynomials):
            places = builder.iota(shape_of(value), axis ^ is_turned, dtypes.i64)
            value = builder.map("select", builder.map("lt", places, atomic.lengths[axis]), value, -0.0)
    corner, is_transposed = corner_of(builder, atomic, box, polynomials), is_turned != (box.tile_axes[0] == 1)
    builder.add(sm.StoreAsyncOp(value, staging, atomic.base, *corner, is_transposed)).adds = UnitAttr()
    erase(atomic)
