"""Computes a packed temp where its slices are loaded, if no element is then computed twice.

grid m in tiles(M), n in tiles(2 * N):              grid m in tiles(M), n in tiles(N):
    t[m, n] = x[m, :] @ w[:, n]             ─►          low = x[m, :] @ w[:, n]
grid m in tiles(M), n in tiles(N):                      high = x[m, :] @ w[:, n + N]
    y[m, n] = t[m, n] * t[m, n + N]                     y[m, n] = low * high

The reader keeps its grid, so its indices may be anything. Outside the temp it still gets its fill.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.abi.sizes import Size
from tilec.analysis.accesses import is_dense
from tilec.analysis.polynomials import is_of_arguments
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, extents_of, tensor_of
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.inlining import (
    check_inputs_last,
    check_ranges_used_once,
    compute_at,
    finish_inlining,
    only_store,
    recipe_of,
)
from tilec.passes.tile.fuse_stages.loops_to_grid import regridded
from tilec.passes.tile.fuse_stages.nests import Nest, Refusal, extent_along, is_free, name_of, number_of
from tilec.passes.tile.fuse_stages.pointwise import is_pointwise
from tilec.passes.tile.fuse_stages.recompute_costs import check_slices_pay
from tilec.passes.tile.fuse_stages.siblings import merge_loops
from tilec.passes.tile.fuse_stages.vectorising import can_vectorise, vectorised
from tilec.passes.tile.strip_mining import rename_axes


def takes_slices(tensor: SSAValue, producer: Nest, consumer: Nest) -> bool:
    """Whether it is stored once, and some load goes over other intervals than that store."""
    stores = [producer.cuts(op) for op in producer.writes if op.base is tensor]
    if len(stores) != 1 or stores[0] is None or not isinstance(tensor.owner, tile.TempOp):
        return False
    loads = (consumer.cuts(op) or [] for op in consumer.loads if op.base is tensor)
    return any([x[:2] for x in cuts] != [x[:2] for x in stores[0]] for cuts in loads)


def inline_slices(tensor: SSAValue, producer: Nest, ctx: FusionContext) -> list[tile.StageOp]:
    """Into all the stages that read it, which it gives, or into none."""
    store, recipe = only_store(tensor, producer, ctx), recipe_of(tensor, regridded(producer, ctx), ctx)
    if not all(_runs_anywhere(op, recipe) for op in recipe.ops):
        raise Refusal(f"{name_of(tensor)} comes from an atomic, or from a loop whose length varies")
    readers = [ctx.nest(stage) for stage in ctx.readers(tensor)]
    sizes: dict[Axis, Axis] = {}
    for reader in readers:
        check_inputs_last(recipe, producer, reader, ctx)
        for load in (load for load in reader.loads if load.base is tensor):
            recipe = _fitted(recipe, reader, load, sizes, ctx)
    check_slices_pay(recipe, producer, readers, ctx)
    for reader in readers:
        rename_axes(reader.stage, sizes)
        reader = ctx.edited(reader.stage)
        for load in (load for load in reader.loads if load.base is tensor):
            _mask_the_outside(load, reader, ctx)
            copy = ctx.copy(recipe)
            inner = [op.axis.data for op in copy.ranges if op not in [cut.range for cut in copy.axes]]
            rename_axes(copy.stage, {x: Axis(ctx.new_axis(x.name).name, x.size) for x in inner})
            compute_at(load, reader, ctx.edited(copy.stage), ctx)
        reader.stage.hints = reader.stage.hints or (producer.stage.hints if recipe.products else None)
    stages = finish_inlining(store, producer, readers, ctx)
    return [merge_loops(ctx.nest(stage), ctx).stage for stage in stages]


def _runs_anywhere(op: Operation, recipe: Nest) -> bool:
    """A load may lie outside the temp, and the recipe then runs at positions that it was not written for."""
    if isinstance(op, scf.ForOp):
        cut = recipe.cut_of(op)
        return is_of_arguments(cut.low) and is_of_arguments(cut.high)
    return not isinstance(op, scf.WhileOp | tile.AtomicOp)


def _fitted(
    recipe: Nest, reader: Nest, load: tile.LoadOp, sizes: dict[Axis, Axis], ctx: FusionContext
) -> Nest:
    """A recipe that can make the load's tile anywhere, once its ranges have the `sizes` added here."""
    (store,), name = recipe.writes, name_of(load.base)
    cuts, shape = recipe.cuts(store) or [], tensor_of(load.base).shape
    if not is_dense(load) or not reader.block.is_ancestor(load):
        raise Refusal(f"it may read another iteration's tile of {name}")
    if any(x[:2] != (Size.of(0), size) for x, size in zip(cuts, shape)):
        raise Refusal(f"the two stages cover different parts of {name}")
    check_ranges_used_once(recipe, cuts, name)
    for cut, index in reversed(list(zip(cuts, load.indices))):
        extent = extent_along(load, index)
        if cut.is_scalar and extent != 1 and can_vectorise(recipe, cut):
            return _fitted(vectorised(recipe, cut, ctx), reader, load, sizes, ctx)
        if recipe.products and isinstance(cut.extent, Axis) and cut.extent.size == 1:  # as after a norm
            if isinstance(extent, Axis) and is_free(extent):
                extent = sizes.setdefault(extent, Axis(extent.name, 1))
            is_alike = cut.range and not cut.range.stop.uses and number_of(cut).has_one_use()
            if isinstance(extent, Axis) and extent.size == 1 and is_alike:
                continue  # a single position is the same piece wherever it lies
        is_whole = cut.loop is None and extent == cut.extent and tile.constant_of(index.start) == 0
        if not (is_whole or (extent == 1 if cut.extent == 1 else is_pointwise(recipe, cut))):
            raise Refusal(f"the two stages cut {name} into different tiles, and their answers depend on them")
    return recipe


def _mask_the_outside(load: tile.LoadOp, reader: Nest, ctx: FusionContext) -> None:
    builder, extents = Builder.before(load), extents_of(load.result)
    conditions = [] if load.mask is None else [load.mask]
    for index, size in zip(load.indices, tensor_of(load.base).shape):
        first, last = _reach(load, index, reader, ctx)
        position = builder.position(index, extents)
        if first is None or not ctx.is_never_negative(first):
            conditions.append(builder.map("ge", position, 0))
        if last is None or not ctx.is_never_negative(size - 1 - last):
            conditions.append(builder.map("lt", position, builder.size(size, ctx.symbols)))
    load.update(builder.all_of(conditions), load.lengths)


def _reach(
    load: tile.LoadOp, index: tile.Index, reader: Nest, ctx: FusionContext
) -> tuple[Size | None, Size | None]:
    """Its first and last positions over the whole grid, where they rise with every axis."""
    extent, start = extent_along(load, index), reader.polynomials(index.start)
    ends = [start, start if isinstance(extent, Axis) else start + extent - 1]
    is_counted = not isinstance(extent, Axis)
    for cut in reader.loops_around(load):
        (symbol,) = reader.polynomials(cut.range.start if cut.range else number_of(cut)).symbols
        lines = [end.linear_in(symbol) for end in ends]
        slopes = [line[0] for line in lines if line]
        if len(slopes) < 2 or not all(map(ctx.is_never_negative, slopes)):
            return None, None
        is_counted |= cut.extent == extent and slopes[1].constant == 1
        ends = [end.substitute({symbol: at}) for end, at in zip(ends, (cut.low, cut.high - 1))]
    return (ends[0], ends[1]) if is_counted and all(map(is_of_arguments, ends)) else (None, None)
