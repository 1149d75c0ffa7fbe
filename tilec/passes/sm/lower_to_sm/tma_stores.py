"""The part of `lower-to-sm` that gives a GEMM's epilogue TMA stores, staged in swizzled shared memory."""

from __future__ import annotations

import math

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from tilec.analysis.accesses import VECTOR_BYTES, Box, box_of, ends_at_an_edge
from tilec.analysis.dataflow import inner_loops_around
from tilec.analysis.im2col import counts_pixels, is_storable
from tilec.analysis.polynomials import Polynomials
from tilec.cost.buffers import is_worth_staging, staging_for
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.decisions import Cause, search_of
from tilec.dialects.types import shape_of, tensor_of
from tilec.passes.rewriting import add_if, erase, move, ops_in, target_of
from tilec.passes.sm.lower_to_sm.corners import corner_of
from tilec.passes.sm.lower_to_sm.tma_adds import add_through_tma, additions_in


def store_through_tma(stage: tile.StageOp, top: Builder, polynomials: Polynomials, room: float) -> None:
    accumulators = {shape_of(product.result) for product in ops_in(stage, sm.Accumulator)}
    accesses = ops_in(stage, tile.Access)
    boxes: dict[tile.StoreOp, Box] = {}
    for store in ops_in(stage, tile.StoreOp):
        # TMA's writes are ordered with nothing but the making of their value.
        others = [access for access in accesses if access.base is store.base and access is not store]
        alone = all(_is_updated_by(other, store) for other in others) and not inner_loops_around(store)
        if (
            alone
            and shape_of(store.value) in accumulators
            and (box := _storable_box(store, stage, polynomials))
        ):
            boxes[store] = box
    # A warp has its buffers to itself, or shares them with its warpgroup, but not both.
    boxes = {store: box for store, box in boxes.items() if not _is_transposed(box)} or boxes
    if additions := additions_in(stage, polynomials):
        boxes = {store: box for store, box in boxes.items() if not _is_transposed(box)}
    elif not boxes:
        return
    shapes = [(rows, columns) for rows, columns in (shape_of(store.value) for store in boxes)]
    shapes += [(rows, 2 * columns) for rows, columns in (shape_of(x.product) for x in additions)]
    shared = staging_for(shapes, stage.warp_count, stage.warps_across)
    if shared.bytes > room:
        return
    staging = top.add(sm.StagingOp(shared))
    top.inside(stage.body.block).add(sm.DrainStoresOp(staging.result))
    for store, box in boxes.items():
        _replace(store, box, staging.result, polynomials)
    for addition in additions:
        add_through_tma(addition, staging.result, polynomials)


def _is_transposed(box: Box) -> bool:
    return box.tile_axes == (1, 0)


def _is_updated_by(load: tile.Access, store: tile.StoreOp) -> bool:
    """As in `y[m, n] += …`: each element that is stored was made from the one that it replaces."""
    if not isinstance(load, tile.LoadOp) or load.indices != store.indices or load.parent is not store.parent:
        return False
    made = {load.result}
    for op in store.parent.ops if store.parent else ():
        if isinstance(op, tile.MapOp) and op.kind.data in ("add", "sub", "mul", "cast") and made & {*op.of}:
            made.add(op.result)
    return store.value in made and shape_of(load.result) == shape_of(store.value)


def _storable_box(store: tile.StoreOp, stage: tile.StageOp, polynomials: Polynomials) -> Box | None:
    box, tensor, shape = box_of(store, polynomials), tensor_of(store.base), shape_of(store.value)
    if box is None or len(shape) != 2 or tensor.dtype.bits != 16:
        return None
    if box.pixels and not is_storable(box.pixels, store, polynomials):
        return None
    if _is_transposed(box) and not target_of(stage).has_wgmma:  # it needs 64 rows in a row to a warpgroup
        return None
    if not is_worth_staging(math.prod(shape), stage.warp_count, _is_transposed(box)):
        return None
    # A TMA store writes on to the end of a row's last 16 bytes.
    width = polynomials.bound(tensor.shape[box.tensor_axes[1]])
    return box if width.divisible_by(VECTOR_BYTES // tensor.dtype.bytes) else None


def _replace(store: tile.StoreOp, box: Box, staging: SSAValue, polynomials: Polynomials) -> None:
    """TMA clips only at the tensor's far edges, so any other short tile keeps the ordinary store."""
    builder, shape = Builder.before(store), shape_of(store.value)
    starts = [index.start for index in store.indices if not counts_pixels(index)]
    conditions = [builder.map("ge", start, 0) for start in starts if polynomials.bounds(start).low < 0]
    for axis, tensor_axis in zip(box.tile_axes, box.tensor_axes):
        if not ends_at_an_edge(store, tensor_axis, polynomials):
            conditions.append(builder.map("ge", store.lengths[axis], shape[axis]))
    corner = corner_of(builder, store, box, polynomials)
    fast = sm.StoreAsyncOp(store.value, staging, store.base, *corner, _is_transposed(box))
    kernel = tile.kernel_of(store)
    number = next(i for i, stage in enumerate(tile.stages_in(kernel)) if stage.is_ancestor(store))
    fast.paced = UnitAttr() if search_of(kernel).has_retried(number, Cause.EPILOGUE) else None
    if (is_whole := builder.all_of(conditions)) is None:
        builder.add(fast)
        erase(store)
        return
    _, whole, partial = add_if(builder, is_whole)
    whole.add(fast)
    move(store, partial)
    whole.add(scf.YieldOp())
    partial.add(scf.YieldOp())
