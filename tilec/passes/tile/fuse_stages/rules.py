"""What `fuse-stages` tries on an earlier stage and a later one.

A rule gives the stages that it made or changed, or none where it does not apply. Where it would be wrong or
slower it raises a Refusal, and has changed nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import inner_loops_around, is_pure
from tilec.analysis.polynomials import is_of_arguments
from tilec.dialects import tile
from tilec.dialects.types import dtype_of
from tilec.passes.rewriting import erase
from tilec.passes.tile.fuse_stages.attention import fused_attention, softmax_lengths
from tilec.passes.tile.fuse_stages.batch_axes import rebatched
from tilec.passes.tile.fuse_stages.branches import if_converted
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.costs import check_join_pays
from tilec.passes.tile.fuse_stages.dependences import Footprint, followers, substitute
from tilec.passes.tile.fuse_stages.inlining import inline_tensor
from tilec.passes.tile.fuse_stages.joining import Join, plan_join
from tilec.passes.tile.fuse_stages.loops_to_grid import regridded
from tilec.passes.tile.fuse_stages.nests import Nest, Refusal
from tilec.passes.tile.fuse_stages.row_prologues import inline_rows
from tilec.passes.tile.fuse_stages.siblings import meetings_of_siblings, merge_loops, operand_loads
from tilec.passes.tile.fuse_stages.slices import inline_slices, takes_slices
from tilec.passes.tile.fuse_stages.untiling import untiled

Changed = Sequence[tile.StageOp]
Rule = Callable[[Nest, Nest, FusionContext], Changed]


def join(producer: Nest, consumer: Nest, ctx: FusionContext) -> Changed:
    shared = producer.written & (consumer.read | consumer.written)
    if not shared:
        return []
    group = [producer.stage, consumer.stage]
    following = followers(group, ctx)
    shared |= consumer.written & producer.read
    first, second = (_restyled_for(shared, nest, ctx) for nest in (producer, consumer))
    plan = plan_join(first, second, ctx)
    if any(axis.cuts[0] is None and axis.extent != 1 for axis in plan.axes):
        with contextlib.suppress(Refusal):  # a broadcast keeps its grid where the producer can be repeated
            if changed := (inline if consumer.products else inline_early)(producer, consumer, ctx):
                return changed
    return _carry_out(plan, group, following, ctx)


def join_early(producer: Nest, consumer: Nest, ctx: FusionContext) -> Changed:
    """Leaves GEMMs alone, but for an epilogue that puts no more in memory than it takes out."""
    freed = [x for x in producer.written & consumer.read if ctx.is_private(x, [consumer.stage])]
    if consumer.products or (producer.products and _bits(freed) < _bits(consumer.written)):
        return []
    return join(producer, consumer, ctx)


def join_but_prologues(producer: Nest, consumer: Nest, ctx: FusionContext) -> Changed:
    return [] if makes_an_operand(producer, consumer) else join(producer, consumer, ctx)


def makes_an_operand(producer: Nest, consumer: Nest) -> bool:
    return any(load.base in producer.written for load in operand_loads(consumer))


def fuse_attention(producer: Nest, consumer: Nest, ctx: FusionContext) -> Changed:
    """Where the producer follows a GEMM, and sums exponentials along the axis that the consumer sums."""
    may_end_early = not all(map(is_of_arguments, consumer.depths))
    is_summed = any(may_end_early or length in consumer.depths for length in softmax_lengths(producer))
    if not (makes_an_operand(producer, consumer) and is_summed):
        return []
    writers = reversed(ctx.last_writers(producer.read, producer.stage))
    scores = [nest.stage for nest in writers if nest.products and not makes_an_operand(nest, producer)]
    if not (scores or producer.products):
        return []
    group = [*scores, producer.stage, consumer.stage]
    following = followers(group, ctx)
    fused = fused_attention(group, ctx).stage
    substitute(group, following, fused, ctx)
    return [fused]


def inline(producer: Nest, consumer: Nest, ctx: FusionContext) -> Changed:
    tensors = _passed(producer, consumer)
    reduces = any(isinstance(op, tile.ReduceOp) for op in producer.ops) and not producer.products
    if ctx.takes_parts and reduces and len(producer.writes) == 1 and makes_an_operand(producer, consumer):
        return inline_rows(tensors[0], producer, ctx)
    for tensor in tensors[:-1]:
        with contextlib.suppress(Refusal):
            return inline_tensor(tensor, producer, ctx)
    return inline_tensor(tensors[-1], producer, ctx) if tensors else []


def inline_in_slices(producer: Nest, consumer: Nest, ctx: FusionContext) -> Changed:
    packed = [x for x in _passed(producer, consumer) if takes_slices(x, producer, consumer)]
    return inline_slices(packed[0], producer, ctx) if packed and ctx.takes_parts else []


def _passed(producer: Nest, consumer: Nest) -> list[SSAValue]:
    return list(dict.fromkeys(load.base for load in consumer.loads if load.base in producer.written))


def inline_early(producer: Nest, consumer: Nest, ctx: FusionContext) -> Changed:
    """Leaves GEMMs alone."""
    readers = (ctx.nest(stage) for x in producer.written & consumer.read for stage in ctx.readers(x))
    return [] if any(nest.products for nest in readers) else inline(producer, consumer, ctx)


def join_siblings(first: Nest, second: Nest, ctx: FusionContext) -> Changed:
    if not (first.products and second.products):
        return []
    if Footprint.of(first.stage, ctx).conflicts_with(Footprint.of(second.stage, ctx)):
        return []
    group = [first.stage, second.stage]
    following = followers(group, ctx)
    return _carry_out(plan_join(first, second, ctx, meetings_of_siblings), group, following, ctx)


def _carry_out(plan: Join, group: Changed, following: Sequence[Operation], ctx: FusionContext) -> Changed:
    check_join_pays(plan, ctx)
    fused = plan.build(ctx)
    substitute(group, following, fused.stage, ctx)
    for op in reversed(fused.ops):  # far quicker than `remove_dead_code`, which can wait for the end
        is_unread = isinstance(op, tile.StoreOp) and ctx.is_private(op.base, [])
        if is_unread or (is_pure(op, set()) and not op.regions and not any(x.uses for x in op.results)):
            erase(op)
    return [merge_loops(ctx.edited(fused.stage), ctx).stage]


def _restyled_for(tensors: Collection[SSAValue], nest: Nest, ctx: FusionContext) -> Nest:
    """Without loops and branches around these tensors' accesses, but for those that a GEMM is in."""
    nest = rebatched(nest, tensors, ctx)
    stores_in_a_branch = any(op.base in tensors and _is_in_a_branch(op) for op in nest.writes)
    if stores_in_a_branch and not any(map(_is_in_a_branch, nest.products)):
        nest = if_converted(nest, ctx)
    for opened in [regridded] if nest.products else [regridded, untiled]:
        if any(op.base in tensors and inner_loops_around(op) for op in nest.accesses):
            nest = opened(nest, ctx)
    return nest


def _is_in_a_branch(op: Operation) -> bool:
    return isinstance(op.parent_op(), scf.IfOp)


def _bits(tensors: Collection[SSAValue]) -> int:
    return sum(dtype_of(tensor).bits for tensor in tensors)
