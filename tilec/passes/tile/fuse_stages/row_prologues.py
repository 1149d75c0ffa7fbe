"""Folds a stage that reduces rows, such as a norm, into the GEMM that takes those rows as its left operand.

grid m in tiles(M):                                 grid m in tiles(M, size=1), n in tiles(N):
    u[m, :] = x[m, :] / sum(x[m, :], …)                 total = sum(x[m, :], …)
grid m in tiles(M), n in tiles(N):          ─►          for k in tiles(K):
    for k in tiles(K):                                      acc += (x[m, k] / total).to(T) @ w[k, n]
        acc += u[m, k] @ w[k, n]

Every block repeats the reductions while its first weights are on their way, which pays only for one row.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from tilec.analysis.dataflow import inner_loops_around, is_pure
from tilec.analysis.slices import Step, Trace
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.traits import Elementwise
from tilec.dialects.types import Axis, extents_of
from tilec.passes.rewriting import erase
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.forwarding import forward
from tilec.passes.tile.fuse_stages.inlining import check_inputs_last, finish_inlining, only_store, recipe_of
from tilec.passes.tile.fuse_stages.loops_to_grid import regridded
from tilec.passes.tile.fuse_stages.nests import Cut, Nest, Refusal, extent_along, name_of, number_of
from tilec.passes.tile.fuse_stages.pairing import meet
from tilec.passes.tile.fuse_stages.placing import Piece, place, whole_piece
from tilec.passes.tile.fuse_stages.pointwise import is_pointwise
from tilec.passes.tile.fuse_stages.recompute_costs import check_reducing_again_pays
from tilec.passes.tile.fuse_stages.untiling import untiled
from tilec.passes.tile.strip_mining import Chunk, rename_axes


def inline_rows(tensor: SSAValue, producer: Nest, ctx: FusionContext) -> list[tile.StageOp]:
    """Into all the stages that read it, which it gives, or into none."""
    store = only_store(tensor, producer, ctx)
    recipe = recipe_of(tensor, untiled(regridded(producer, ctx), ctx), ctx)
    readers = [ctx.nest(stage) for stage in ctx.readers(tensor)]
    sizes: dict[Axis, Axis] = {}
    for reader in readers:
        check_inputs_last(recipe, producer, reader, ctx)
        for load in (load for load in reader.loads if load.base is tensor):
            _check_fits(recipe, reader, load)
            rows = extents_of(load.result)[0]
            assert isinstance(rows, Axis)
            check_reducing_again_pays(recipe, reader, load, ctx)
            sizes[rows] = Axis(rows.name, 1)
    for reader in readers:
        rename_axes(reader.stage, sizes)
        reader = ctx.edited(reader.stage)
        for load in (load for load in reader.loads if load.base is tensor):
            _compute_at(load, reader, ctx.copy(recipe), ctx)
    return finish_inlining(store, producer, readers, ctx)


def _check_fits(recipe: Nest, reader: Nest, load: tile.LoadOp) -> None:
    """The recipe must take the summed axis whole, and be able to take a single row."""
    (store,), name = recipe.writes, name_of(load.base)
    repeats = Refusal(f"its iterations would each repeat the reduction or loop that makes {name}")
    loop, extents = load.parent_op(), extents_of(load.result)
    is_operand = load.mask is None and any(dot.a is load.result for dot in reader.products)
    is_in_a_main_loop = isinstance(loop, scf.ForOp) and loop.parent is reader.block
    if not (is_operand and is_in_a_main_loop and len(extents) == 2 and isinstance(extents[0], Axis)):
        raise repeats
    meet(recipe, store, reader, load)
    cuts = list(zip(recipe.cuts(store) or (), reader.cuts(load) or ()))
    if any(x not in dict(cuts) and x.span.constant != 1 for x in recipe.axes):
        raise repeats
    for ours, theirs in cuts:
        if theirs.loop is loop:
            fits = ours.loop is None and ours.low.constant == 0 and theirs.extent == extents[1]
        else:
            is_single = ours.extent == 1 or (
                None not in (ours.loop, theirs.loop) and is_pointwise(recipe, ours)
            )
            fits = is_single and theirs.extent in (1, extents[0])
        if not fits:
            raise repeats
    work = [op for op in recipe.block.ops if op is not store and not isinstance(op, tile.RangeOp)]
    is_plain = all(op.has_trait(Elementwise) or isinstance(op, tile.LoadOp | tile.ReduceOp) for op in work)
    summed = [index.axis for index, (_, theirs) in zip(store.indices, cuts) if theirs.loop is loop]
    if not (is_plain and summed and summed[0] >= 0 and all(is_pure(op, set()) for op in work)):
        raise repeats
    if Trace(Step(store, summed[0])).sliced:
        raise repeats


def _compute_at(load: tile.LoadOp, reader: Nest, recipe: Nest, ctx: FusionContext) -> None:
    """All of the recipe goes before the main loop, and a chunk of its elementwise work into it."""
    (store,), (loop,) = recipe.writes, inner_loops_around(load)
    assert isinstance(store, tile.StoreOp) and isinstance(loop, scf.ForOp)
    builder, depth = Builder.before(loop), reader.cut_of(loop)
    assert isinstance(depth.extent, Axis) and depth.range is not None
    pieces: dict[Cut, Piece] = {x: whole_piece(x, builder, ctx.symbols) for x in recipe.axes}
    for ours, theirs in zip(recipe.cuts(store) or (), reader.cuts(load) or ()):
        if ours.loop is not None and theirs.loop is not None:
            start = theirs.range.start if theirs.range else number_of(theirs)
            pieces[ours] = Piece(1, start)  # not the range, which is padded for the MMA
    along = next(i for i, index in enumerate(load.indices) if extent_along(load, index) == depth.extent)
    place(recipe, pieces, builder)
    steps, chunk = Trace(Step(store, store.indices[along].axis)).steps, Chunk(Builder.before(load))
    order = {op: i for i, op in enumerate(reader.block.ops)}
    for step in sorted(steps, key=lambda step: order[step.op]):
        if step.op is not store:
            chunk.cut(step, depth.extent, depth.range.start)
    store.operands[len(store.operands) - 1] = chunk.part_of(store.value, store.indices[along].axis)
    forward(store, load)
    erase(store)
