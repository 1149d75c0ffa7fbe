"""Fuses a GEMM, a softmax over its rows and a second GEMM into one loop over the keys: flash attention.

The stages are joined as if a whole row of scores fitted on the chip. Then `factoring.py` frees the sums from
the softmax's own reductions, and `online_softmax.py` does all of them a tile at a time.
`score_roundings.py` deals with the roundings of the temps that go, and `hidden_keys.py` with masks.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import networkx as nx
from xdsl.ir import Operation, SSAValue

from tilec.abi.sizes import Size
from tilec.analysis.dataflow import is_pure
from tilec.analysis.slices import Step, Trace, extents_combined, sinks_of
from tilec.cost.stage_model import MMA_COLUMNS
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.traits import Elementwise
from tilec.dialects.types import Axis, extents_of
from tilec.passes.rewriting import erase, move, remove_dead_code
from tilec.passes.tile.fuse_stages.batch_axes import rebatched
from tilec.passes.tile.fuse_stages.branches import if_converted
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.factoring import Factoring
from tilec.passes.tile.fuse_stages.hidden_keys import visible_keys
from tilec.passes.tile.fuse_stages.joining import plan_join
from tilec.passes.tile.fuse_stages.loops_to_grid import regridded
from tilec.passes.tile.fuse_stages.nests import Cut, Nest, Refusal, is_free, name_of
from tilec.passes.tile.fuse_stages.online_softmax import OnlineLoop
from tilec.passes.tile.fuse_stages.pointwise import is_pointwise
from tilec.passes.tile.fuse_stages.product_costs import check_stream_pays
from tilec.passes.tile.fuse_stages.score_roundings import loosen_roundings
from tilec.passes.tile.fuse_stages.untiling import untiled
from tilec.passes.tile.strip_mining import rename_axes
from tilec.transforms.cse import Available, merge_if_available

_NEEDS_WHOLE_ROWS = "the work between the two products needs a whole row of scores at once"


def softmax_lengths(nest: Nest) -> set[Size]:
    """Of the axes along which it sums exponentials."""
    exponentials: set[SSAValue] = set()
    for op in nest.ops:
        kind = op.kind.data if isinstance(op, tile.MapOp) else "view" if isinstance(op, tile.ViewOp) else None
        scales = kind in ("view", "cast", "mul", "select") and not exponentials.isdisjoint(op.operands)
        if scales or kind in ("exp", "exp2"):
            exponentials.update(op.results)
    sums = [op for op in nest.ops if isinstance(op, tile.ReduceOp) and op.source in exponentials]
    return {nest.span_of(*extents_combined(op)) for op in sums}


def fused_attention(group: Sequence[tile.StageOp], ctx: FusionContext) -> Nest:
    """A draft of these stages as one: those of the scores, that of the softmax, and the last GEMM's."""
    passed = {tensor for stage in group[:-1] for tensor in ctx.nest(stage).written}
    *earlier, head, last = (_opened(ctx.nest(stage), passed, ctx) for stage in group)
    for scores in reversed(earlier):
        head = plan_join(scores, head, ctx).build(ctx)
    join = plan_join(head, last, ctx, repeats_producer=lambda cut: _may_be_wide(cut, ctx))
    repeating = [axis.cut for axis in join.axes if axis.is_grid and axis.cuts[0] is None]
    head, last = join.nests
    nest = _without_private_stores(join.build(ctx), group, ctx)
    if repeating and (last.written & head.read or any(op in head.writes for op in nest.writes)):
        raise Refusal("the product may have too many columns to compute the softmax just once")
    loosen_roundings(nest, [*head.products], last.products)
    nest = _tidied(nest, ctx)
    scores = [dot for dot in nest.products if dot in head.products]
    reductions = _reductions_over(nest, scores, [dot for dot in nest.products if dot in last.products])
    if not any(isinstance(step.op, tile.ReduceOp) for step in reductions):
        raise Refusal("its iterations would each repeat the product before it")
    check_stream_pays(nest, reductions, repeating, ctx)
    _run(nest, reductions, scores, ctx)
    return ctx.edited(nest.stage)


def _opened(nest: Nest, passed: Collection[SSAValue], ctx: FusionContext) -> Nest:
    """Without loops and branches, and without sizes that were chosen for a stage on its own."""
    nest = rebatched(ctx.draft(nest), passed, ctx)
    for opened in (_without_early_ends, if_converted, regridded, untiled):
        nest = opened(nest, ctx)
    axes = [cut.extent for cut in nest.axes if isinstance(cut.extent, Axis) and is_pointwise(nest, cut)]
    rename_axes(nest.stage, {axis: Axis(axis.name) for axis in axes if axis.size})
    return ctx.edited(nest.stage)


def _without_early_ends(nest: Nest, ctx: FusionContext) -> Nest:
    """A stage that is right for every size of `m` may stop where one range over all of the axis would."""
    for position, cut in enumerate(nest.axes):
        if cut.range is not None and is_free(cut.extent) and cut.range.stop.uses:
            trial = ctx.copy(nest)
            own = trial.axes[position].range
            assert own is not None
            own.stop.replace_all_uses_with(own.high)
            trial = ctx.edited(trial.stage)
            nest = trial if is_pointwise(trial, trial.axes[position]) else nest
    return nest


def _may_be_wide(cut: Cut, ctx: FusionContext) -> bool:
    return cut.span.constant != 1 and (cut.is_scalar or ctx.bound(cut.span).high > MMA_COLUMNS)


def _without_private_stores(nest: Nest, group: Collection[tile.StageOp], ctx: FusionContext) -> Nest:
    for op in nest.writes:
        if isinstance(op, tile.StoreOp) and op.base not in nest.read and ctx.is_private(op.base, group):
            erase(op)
    return ctx.edited(nest.stage)


def _tidied(nest: Nest, ctx: FusionContext) -> Nest:
    """CSE and DCE: a softmax that loops computes each `exp` twice."""
    available: Available = {}
    for op in list(nest.block.ops):
        merge_if_available(op, available, nest.written)
    remove_dead_code(nest.stage)
    return ctx.edited(nest.stage)


def _reductions_over(nest: Nest, scores: Sequence[Operation], products: Sequence[Operation]) -> list[Step]:
    """All that sum away the axis which the last GEMMs do, of tiles that come from the scores."""
    traces = [Trace(step) for op in nest.block.ops for step in sinks_of(op)]
    keys = {step for x in traces if x.root.op in products for step in x.steps if step.op in scores}
    traces = [trace for trace in traces if not keys.isdisjoint(trace.steps)]
    if not traces:
        raise Refusal("the products do not sum over whole rows of the softmax, outside any loop or branch")
    for trace in traces:
        if isinstance(trace.root.op, tile.Access):
            name = name_of(trace.root.op.base)
            raise Refusal(f"{name} is an output or has another reader, so all the scores are stored anyway")
        can_be_chunked = not trace.sliced and all(_can_be_chunked(step.op, nest) for step in trace.steps)
        if trace.root.extent != traces[0].root.extent or not can_be_chunked:
            raise Refusal(_NEEDS_WHOLE_ROWS)
    return [trace.root for trace in traces]


def _can_be_chunked(op: Operation, nest: Nest) -> bool:
    is_plain = op.has_trait(Elementwise) or isinstance(op, tile.LoadOp | tile.DotOp | tile.ReduceOp)
    accumulates = isinstance(op, tile.DotOp) and op.addend is not None
    return is_plain and is_pure(op, nest.written) and not accumulates


def _run(nest: Nest, reductions: Sequence[Step], scores: Collection[Operation], ctx: FusionContext) -> None:
    extent, builder = reductions[0].extent, Builder.before(reductions[0].op)
    assert not isinstance(extent, Axis)
    length, late = builder.size(extent, ctx.symbols), nest.following(step.op for step in reductions)
    weighted, factoring = nest.following(scores), Factoring(reductions, late, length)
    for step in reductions:
        operands = [i for i, operand in enumerate(step.op.operands) if operand in weighted] or [0]
        has_shift = factoring.factor(step, operands[0], ctx.may_be_empty(extent))
        if len(operands) > 1 or (isinstance(step.op, tile.DotOp) and not has_shift):
            raise Refusal(_NEEDS_WHOLE_ROWS)
    _sort(nest)
    low, high = visible_keys(ctx.edited(nest.stage), factoring.reductions, length, builder)
    loop = OnlineLoop(factoring.shifts.values(), low, high, ctx.new_axis("keys"), builder)
    loop.replace_reductions(factoring.reductions)
    remove_dead_code(nest.stage)
    if any(op.parent is nest.block for op in scores if extent in extents_of(op.results[0])):
        raise Refusal(_NEEDS_WHOLE_ROWS)
    _sort(nest)


def _sort(nest: Nest) -> None:
    """Puts each operation after what it uses, and otherwise keeps the order."""
    ops = {op: i for i, op in enumerate(nest.block.ops)}
    graph: nx.DiGraph[Operation] = nx.DiGraph()
    graph.add_nodes_from(ops)
    for op in ops:
        makers = (operand.owner for inner in op.walk() for operand in inner.operands)
        graph.add_edges_from((maker, op) for maker in makers if isinstance(maker, Operation) and maker in ops)
    nx.add_path(graph, [op for op in ops if any(_is_ordered(inner, nest) for inner in op.walk())])
    if not nx.is_directed_acyclic_graph(graph):
        raise Refusal(_NEEDS_WHOLE_ROWS)
    for op in list(nx.lexicographical_topological_sort(graph, key=ops.__getitem__)):
        move(op, Builder(nest.block))


def _is_ordered(op: Operation, nest: Nest) -> bool:
    touches_an_output = isinstance(op, tile.Access) and op.base in nest.written
    return touches_an_output or isinstance(op, tile.PrintOp | tile.AssertOp)
