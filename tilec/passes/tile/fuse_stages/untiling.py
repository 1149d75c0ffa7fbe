"""Runs a loop over `tiles` as one trip over the whole axis, which `stream-long-axes` may cut again.

    total = zeros([m], f32)
    for n in tiles(N):                      ─►      total = zeros([m], f32) + sum(x[m, :], axis=1)
        total += sum(x[m, n], axis=1)

A loop without `size=` is right for every size, and so for this one. A loop with one has to show that it is.
"""

from __future__ import annotations

from collections.abc import Collection

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import carries_of, defined_inside, terminator_of, without_views
from tilec.analysis.polynomials import is_of_arguments
from tilec.analysis.signs import kind_of
from tilec.analysis.slices import extents_combined
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Extent, extents_of, is_tile
from tilec.passes.rewriting import move, replace
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.nests import Cut, Nest, is_free
from tilec.passes.tile.fuse_stages.placing import take_pieces, whole_piece
from tilec.passes.tile.fuse_stages.pointwise import effects_follow, sees_its_ranges


def untiled(nest: Nest, ctx: FusionContext) -> Nest:
    """A draft without the loops that can go; the nest itself if none can."""
    return ctx.restyled(nest, _next_loop, _run_once)


def must_fit(op: Operation, extent: Extent) -> bool:
    """Whether the operation needs all of such an axis on the chip at once."""
    held = [value for carry in carries_of(op) for value in carry.values]
    if isinstance(op, tile.SortOp | tile.AtomicOp):
        held += [result for result in op.results if result.uses]
    if isinstance(op, tile.Regrouping | tile.ScaledDotOp):
        held += op.results
    if isinstance(op, tile.LoadOp) and is_tile(op.base):
        held.append(op.base)
    return any(extent in extents_of(value) for value in held)


def _next_loop(nest: Nest) -> Cut | None:
    loops = (nest.cut_of(op) for op in nest.block.ops if isinstance(op, scf.ForOp))
    return next((cut for cut in loops if _can_run_once(nest, cut)), None)


def _can_run_once(nest: Nest, cut: Cut) -> bool:
    if cut.range is None or not (is_of_arguments(cut.low) and is_of_arguments(cut.high)):
        return False
    assert isinstance(cut.loop, scf.ForOp)
    body = list(cut.loop.body.walk())
    if any(must_fit(op, cut.extent) for op in body) or any(x.count(cut.extent) > 1 for x in nest.shapes):
        return False
    return effects_follow(nest, body, cut) and (
        is_free(cut.extent)
        or (not sees_its_ranges(nest, cut.range) and _only_accumulates(cut.loop, cut.extent))
    )


def _run_once(cut: Cut, nest: Nest, ctx: FusionContext) -> None:
    loop = cut.loop
    assert isinstance(loop, scf.ForOp)
    builder, body = Builder.before(loop), loop.body.block
    piece = whole_piece(cut, builder, ctx.symbols)
    take_pieces(loop, {cut: piece}, builder)
    for carried, initial in zip(body.args[1:], loop.iter_args):
        carried.replace_all_uses_with(initial)
    for op in list(body.ops)[:-1]:
        if op is not cut.range:
            move(op, builder)
    results = list(terminator_of(body).operands)
    if ctx.may_be_empty(cut.span):  # an empty axis has no trip at all
        assert piece.stop is not None
        runs = builder.map("lt", piece.start, piece.stop)
        results = [builder.map("select", runs, new, old) for new, old in zip(results, loop.iter_args)]
    replace(loop, results)


def _only_accumulates(loop: scf.ForOp, axis: Extent) -> bool:
    """Whether each carried value is a total over the axis, or a sum relative to a running maximum."""
    body = loop.body.block
    updates = dict(zip(body.args[1:], terminator_of(body).operands))
    tainted: set[SSAValue] = set(updates)  # what depends on where the ranges begin and end
    for op in loop.body.walk():
        if axis in extents_combined(op) or not tainted.isdisjoint(op.operands):
            if op.regions or (not op.results and op is not body.last_op) or isinstance(op, tile.AtomicOp):
                return False
            tainted.update(op.results)
    totals = _Totals(loop, axis, tainted)
    maxima = {old: new for old, new in updates.items() if totals.is_plain(old, new, "max")}
    return all(
        any(totals.is_plain(old, new, kind) for kind in list(tile.ReduceKind))
        or any(totals.is_rescaled(old, new, *maximum) for maximum in maxima.items())
        for old, new in updates.items()
    )


class _Totals:
    def __init__(self, loop: scf.ForOp, axis: Extent, tainted: Collection[SSAValue]) -> None:
        self.loop, self.axis, self.tainted = loop, axis, tainted

    def is_plain(self, old: SSAValue, new: SSAValue, kind: str) -> bool:
        """`new = old + sum(x)`, or likewise for another kind."""
        return any(
            first is old and (terms := self._terms(part, kind)) and all(x not in self.tainted for x in terms)
            for first, part in _both_ways(new, kind)
        )

    def is_rescaled(self, old: SSAValue, new: SSAValue, old_top: SSAValue, new_top: SSAValue) -> bool:
        """`new = old * exp(old_top - new_top) + sum(exp(x - new_top))`"""
        for kept, part in _both_ways(new, "add"):
            terms = self._terms(part, "add")
            for kind in ("exp", "exp2"):
                keeps = (_exponent(keep, kind) for first, keep in _both_ways(kept, "mul") if first is old)
                if len(terms) == 1 and (old_top, new_top) in keeps and (found := _exponent(terms[0], kind)):
                    return (
                        found[0] not in self.tainted and found[1] is new_top and self._by_rows(terms[0], new)
                    )
        return False

    def _by_rows(self, term: SSAValue, total: SSAValue) -> bool:
        """With one other axis at most, a view cannot pair a row with another's maximum."""
        others = [extent for extent in extents_of(term) if extent not in (1, self.axis)]
        return len(set(others)) == len(others) and others == [e for e in extents_of(total) if e != 1]

    def _terms(self, part: SSAValue, kind: str) -> list[SSAValue]:
        """The operands of the reduction over the axis that makes `part`; none if something else does."""
        op = without_views(part).owner
        if isinstance(op, tile.MapOp) and kind == "add" and op.kind.data in ("mul", "div"):
            return [] if self._varies(op.of[1]) else self._terms(op.of[0], kind)
        if not isinstance(op, tile.ReduceOp | tile.DotOp) or self.axis not in extents_combined(op):
            return []
        return list(op.operands) if (kind_of(op) or "add") == kind else []

    def _varies(self, value: SSAValue) -> bool:
        op = value.owner
        if not defined_inside(value, self.loop):
            return False
        return not isinstance(op, tile.ConstantOp | tile.MapOp) or any(map(self._varies, op.operands))


def _both_ways(value: SSAValue, kind: str) -> list[tuple[SSAValue, SSAValue]]:
    operands = tile.operands_of(value, kind)
    return list(zip(operands, reversed(operands)))


def _exponent(value: SSAValue, kind: str) -> tuple[SSAValue, ...]:
    """The two sides of the difference in `exp(a - b)`."""
    inner = tile.operands_of(without_views(value), kind)
    return tuple(map(without_views, tile.operands_of(inner[0], "sub"))) if inner else ()
