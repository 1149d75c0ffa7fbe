"""Recomputes a temp's elements at each load, as in a GEMM's prologue, so a cheap producer needs no launch.

grid k in tiles(K), n in tiles(N):
    w[k, n] = q[k, n] * scale[None, n]
grid m in tiles(M), n in tiles(N):           ─►      grid m in tiles(M), n in tiles(N):
    for k in tiles(K):                                   for k in tiles(K):
        acc += x[m, k] @ w[k, n]                             acc += x[m, k] @ (q[k, n] * scale[None, n]).to(T)
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from tilec.analysis.accesses import is_dense
from tilec.analysis.dataflow import without_views
from tilec.cost import tunables
from tilec.cost.stage_model import MMA_COLUMNS
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, tensor_of
from tilec.passes.rewriting import erase, remove_dead_code
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.dependences import Footprint, ops_between
from tilec.passes.tile.fuse_stages.forwarding import forward
from tilec.passes.tile.fuse_stages.loops_to_grid import regridded
from tilec.passes.tile.fuse_stages.nests import (
    Cut,
    Nest,
    Refusal,
    extent_along,
    is_free,
    joint_label,
    name_of,
)
from tilec.passes.tile.fuse_stages.pairing import check_plainly_stored, meet
from tilec.passes.tile.fuse_stages.placing import Piece, place, whole_piece
from tilec.passes.tile.fuse_stages.pointwise import is_pointwise
from tilec.passes.tile.fuse_stages.recompute_costs import check_repeating_pays, is_elementwise
from tilec.passes.tile.fuse_stages.siblings import operand_loads
from tilec.passes.tile.fuse_stages.vectorising import by_positions, can_vectorise, vectorised
from tilec.passes.tile.strip_mining import rename_axes


def inline_tensor(tensor: SSAValue, producer: Nest, ctx: FusionContext) -> list[tile.StageOp]:
    """Into all the stages that read it, which it gives, or into none."""
    store = only_store(tensor, producer, ctx)
    recipe = recipe_of(tensor, regridded(producer, ctx), ctx)
    if not is_elementwise(recipe):
        what = "product" if recipe.products else "reduction or loop"
        raise Refusal(f"its iterations would each repeat the {what} that makes {name_of(tensor)}")
    readers = [ctx.nest(stage) for stage in ctx.readers(tensor)]
    sizes: dict[Axis, Axis] = {}
    for reader in readers:
        check_inputs_last(recipe, producer, reader, ctx)
        loads = [load for load in reader.loads if load.base is tensor]
        for load in loads:
            recipe = _fitted(recipe, reader, load, sizes, ctx)
            check_repeating_pays(recipe, reader, load, _is_copy(recipe), ctx)
        grids = {tuple(x.loop if x in reader.axes else None for x in reader.cuts(op) or ()) for op in loads}
        if len(grids) > 1:
            raise Refusal(f"it may read another iteration's tile of {name_of(tensor)}")
    for reader in readers:
        rename_axes(reader.stage, sizes)
        for load in (load for load in reader.loads if load.base is tensor):
            compute_at(load, reader, ctx.copy(recipe), ctx)
    return finish_inlining(store, producer, readers, ctx)


def finish_inlining(
    store: tile.Access, producer: Nest, readers: Sequence[Nest], ctx: FusionContext
) -> list[tile.StageOp]:
    """Once no load is left of what the store wrote."""
    for reader in readers:
        reader.stage.label = StringAttr(joint_label(producer, reader))
        remove_dead_code(reader.stage)
        ctx.edited(reader.stage)
    erase(store)
    remove_dead_code(producer.stage)
    if not ctx.edited(producer.stage).ops:
        ctx.discard(producer.stage)
    return [reader.stage for reader in readers]


def only_store(tensor: SSAValue, producer: Nest, ctx: FusionContext) -> tile.Access:
    writes, name = [op for op in producer.writes if op.base is tensor], name_of(tensor)
    if not isinstance(tensor.owner, tile.TempOp):
        raise Refusal(f"{name} is an output, so computing it a second time would save nothing")
    later = ctx.stages[ctx.stages.index(producer.stage) + 1 :]
    if len(writes) > 1 or not ctx.is_private(tensor, later):
        raise Refusal(f"{name} is written more than once")
    return writes[0]


def recipe_of(tensor: SSAValue, producer: Nest, ctx: FusionContext) -> Nest:
    """A draft of the producer that stores only this tensor."""
    (store,) = (op for op in producer.writes if op.base is tensor)
    check_plainly_stored(producer, [store])
    draft = ctx.draft(producer)
    kept = draft.writes[producer.writes.index(store)]
    remove_dead_code(draft.stage, lambda op: op is kept)
    return ctx.edited(draft.stage)


def check_inputs_last(recipe: Nest, producer: Nest, reader: Nest, ctx: FusionContext) -> None:
    (store,) = recipe.writes
    for op in (producer.stage, *ops_between(producer.stage, reader.stage), reader.stage):
        written = Footprint.of(op, ctx).written
        if op is not producer.stage and store.base in written:
            raise Refusal(f"{name_of(store.base)} is written more than once")
        for load in (load for load in recipe.loads if load.base in written):
            raise Refusal(
                f"{name_of(load.base)} is overwritten, so {name_of(store.base)} cannot be made again"
            )


def _is_copy(recipe: Nest) -> bool:
    """Of a whole tensor, perhaps transposed: then any read of it is a read of that one, outside too."""
    (store,) = recipe.writes
    load = next((op for op in recipe.loads if op.result is without_views(store.value)), None)
    if load is None or load.mask is not None or tile.constant_of(load.value) != 0:
        return False
    ours, theirs = (_whole_tensor_cuts(recipe, op) for op in (store, load))
    return ours is not None and theirs is not None and set(ours) == set(theirs)


def _whole_tensor_cuts(nest: Nest, access: tile.Access) -> list[Cut] | None:
    cuts, shape = nest.cuts(access), tensor_of(access.base).shape
    is_whole = cuts and all(x.low.constant == 0 and x.high == size for x, size in zip(cuts, shape))
    return cuts if is_whole else None


def _fitted(
    recipe: Nest, reader: Nest, load: tile.LoadOp, sizes: dict[Axis, Axis], ctx: FusionContext
) -> Nest:
    """A recipe that can make the load's tile, once the reader's free ranges have the `sizes` added here."""
    (store,), name = recipe.writes, name_of(load.base)
    cuts = recipe.cuts(store) or []
    # A GEMM may take any part of a copy, as several heads do of one transposed matrix of keys.
    may_go_anywhere = (
        _is_copy(recipe) and load in operand_loads(reader) and all(cut.span.constant != 1 for cut in cuts)
    )
    if not (may_go_anywhere and is_dense(load) and tile.constant_of(load.value) == 0):
        meet(recipe, store, reader, load)
    if not reader.block.is_ancestor(load):
        raise Refusal(f"its grid depends on {name}")
    check_ranges_used_once(recipe, cuts, name)
    for cut, index in reversed(list(zip(cuts, load.indices))):
        extent = extent_along(load, index)
        if cut.is_scalar and extent != 1 and can_vectorise(recipe, cut):
            return _fitted(vectorised(recipe, cut, ctx), reader, load, sizes, ctx)
        if extent == 1 if cut.extent == 1 else is_pointwise(recipe, cut):
            continue
        # A producer that counts its ranges, say for a scale to each group, keeps them where it can.
        size = cut.extent.size if isinstance(cut.extent, Axis) else None
        if size and isinstance(extent, Axis) and not _is_copy(recipe):
            if is_free(extent) and size % tunables.LEAST_GEMM_TILE == 0 and size <= MMA_COLUMNS:
                extent = sizes.setdefault(extent, Axis(extent.name, size))
            if extent.size == size:
                continue
        if size and (single := by_positions(recipe, cut, ctx)):
            return _fitted(single, reader, load, sizes, ctx)
        raise Refusal(f"the two stages cut {name} into different tiles, and their answers depend on them")
    return recipe


def check_ranges_used_once(recipe: Nest, cuts: Sequence[Cut], name: str) -> None:
    wholes = [cut.extent for cut in cuts if cut.loop is None and cut.extent != 1]
    if len(set(wholes)) < len(wholes) or any(x not in cuts and x.span.constant != 1 for x in recipe.axes):
        raise Refusal(f"{name} is not stored at the producer's own ranges, each used once")


def compute_at(load: tile.LoadOp, reader: Nest, recipe: Nest, ctx: FusionContext) -> None:
    (store,), builder = recipe.writes, Builder.before(load)
    assert isinstance(store, tile.StoreOp)
    pieces = {cut: whole_piece(cut, builder, ctx.symbols) for cut in recipe.axes if cut.span.constant == 1}
    for cut, index in zip(recipe.cuts(store) or (), load.indices):
        extent = extent_along(load, index)
        own = next((op for op in reader.ranges if op.axis.data == extent), None)
        if cut.loop is not None or cut.extent != 1:
            pieces[cut] = Piece(extent, index.start, *((own.stop, own.number) if own else ()))
    place(recipe, pieces, builder)
    forward(store, load)
    erase(store)
