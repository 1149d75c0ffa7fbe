"""Horizontal fusion: GEMMs that share an operand get one main loop, where `simplify` leaves one load of it.

for k in tiles(K):
    gate += x[m, k] @ w_gate[k, n]              for k in tiles(K):
for k in tiles(K):                       ─►         gate += x[m, k] @ w_gate[k, n]
    up += x[m, k] @ w_up[k, n]                      up += x[m, k] @ w_up[k, n]
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Operation

from tilec.analysis.dataflow import Slice, defining_op, is_pure, terminator_of
from tilec.analysis.slices import operand_slice
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, extents_of
from tilec.passes.rewriting import erase, has_effect, move, ops_in, replace
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.dependences import ops_between
from tilec.passes.tile.fuse_stages.nests import Cut, Nest, Refusal, is_free, number_of
from tilec.passes.tile.fuse_stages.pairing import Meeting, meet
from tilec.passes.tile.fuse_stages.placing import Piece, take_pieces


def operand_loads(nest: Nest) -> list[tile.LoadOp]:
    """The loads that a GEMM multiplies, as they are or after elementwise work."""
    sides = (operand for dot in nest.products for operand in (dot.a, dot.b))
    found = operand_slice(sides, lambda x: isinstance(x.owner, tile.MapOp | tile.ViewOp | tile.Regrouping))
    return [op for op in nest.loads if op.result in found]


def meetings_of_siblings(first: Nest, second: Nest) -> list[Meeting]:
    """Pairs independent stages as if they wrote one tensor, provided that they then load one tile."""
    if first.writes and second.writes and len(first.writes[0].starts) == len(second.writes[0].starts):
        meeting = meet(first, first.writes[0], second, second.writes[0])

        def moves_together(ours: Cut, theirs: Cut) -> bool:
            in_grids = ours in first.axes or theirs in second.axes
            return (ours, theirs) in meeting.pairs if in_grids else ours[:2] == theirs[:2]

        for ours in operand_loads(first):
            for theirs in (load for load in operand_loads(second) if load.base is ours.base):
                left, right = first.cuts(ours), second.cuts(theirs)
                if left and right and all(map(moves_together, left, right)):
                    return [meeting]
    raise Refusal("the products take different tiles of their common operand")


def merge_loops(nest: Nest, ctx: FusionContext) -> Nest:
    """Main loops over the same interval, where the later needs nothing from the earlier."""
    loops = [
        op for op in nest.block.ops if isinstance(op, scf.ForOp) and any(map(op.is_ancestor, nest.products))
    ]
    for i, second in enumerate(loops):
        for first in loops[:i]:
            if _merge(nest, nest.cut_of(first), nest.cut_of(second), ctx):
                return merge_loops(ctx.edited(nest.stage), ctx)
    return nest


def _merge(nest: Nest, ours: Cut, theirs: Cut, ctx: FusionContext) -> bool:
    first, second = ours.loop, theirs.loop
    assert isinstance(first, scf.ForOp) and isinstance(second, scf.ForOp)
    if not _keep_step(ours, theirs, most_rows(nest, ctx) <= tunables.SCALED_SUM_ROWS):
        return False
    inside = [op for loop in (first, second) for op in loop.body.walk() if not isinstance(op, tile.RangeOp)]
    needed = Slice([*second.walk(), *map(defining_op, second.iter_args)]).ops
    moving = [op for op in ops_between(first, second) if op in needed]
    loads = ops_in(second, tile.LoadOp)
    if (
        first in needed
        or any(map(has_effect, inside))
        or not all(is_pure(op, nest.written) for op in (*moving, *loads))
    ):
        return False
    for op in (*moving, second):
        move(op, Builder.before(first))
    kept, absorbed = (theirs, ours) if is_free(ours.extent) and not is_free(theirs.extent) else (ours, theirs)
    _absorb(kept, absorbed, Builder.after(first))
    return True


def most_rows(nest: Nest, ctx: FusionContext) -> int:
    """That any of its products may have, over the whole grid."""
    rows = (nest.span_of(extents_of(dot.result)[-2]) for dot in nest.products)
    return max((ctx.bound(span).high for span in rows), default=0)


def _keep_step(ours: Cut, theirs: Cut, has_few_rows: bool) -> bool:
    """Whether both can take the same tiles, or both count through groups, as of quantised weights."""
    if ours[:2] != theirs[:2]:
        return False
    if isinstance(ours.extent, Axis) and isinstance(theirs.extent, Axis):
        return len({ours.extent.size, theirs.extent.size} - {None}) <= 1
    return all(cut.is_scalar and _only_accumulates(cut.loop, has_few_rows) for cut in (ours, theirs))


def _only_accumulates(loop: Operation | None, has_few_rows: bool) -> bool:
    """Products that are scaled before they are added need the registers to be in flight together."""
    assert isinstance(loop, scf.ForOp)
    dots = [op for op in loop.body.ops if isinstance(op, tile.DotOp)]
    sums = [tile.operands_of(value, "add") for value in terminator_of(loop.body.block).operands]
    is_added = all(any(dot.result in terms for terms in sums) for dot in dots)
    return bool(dots) and (is_added or has_few_rows) and tile.constant_of(loop.step) == 1


def _absorb(kept: Cut, absorbed: Cut, builder: Builder) -> None:
    loop, other = kept.loop, absorbed.loop
    assert isinstance(loop, scf.ForOp) and isinstance(other, scf.ForOp)
    body, end = loop.body.block, terminator_of(loop.body.block)
    ends = (kept.range.start, kept.range.stop) if kept.range else (number_of(kept), None)
    piece = Piece(kept.extent, *ends, number_of(kept))
    take_pieces(other, {absorbed: piece}, builder)
    for carried in other.body.block.args[1:]:
        carried.replace_all_uses_with(body.insert_arg(carried.type, len(body.args)))
    *work, other_end = other.body.block.ops
    for op in (op for op in work if op is not absorbed.range):
        move(op, Builder.before(end))
    end.operands = [*end.operands, *other_end.operands]
    initial, region = [*loop.iter_args, *other.iter_args], loop.detach_region(loop.body)
    merged = builder.add(scf.ForOp(loop.lb, loop.ub, loop.step, initial, region))
    count = len(loop.results)
    replace(other, merged.res[count:])
    for old, new in zip(loop.results, merged.res):
        old.replace_all_uses_with(new)
    erase(loop)
