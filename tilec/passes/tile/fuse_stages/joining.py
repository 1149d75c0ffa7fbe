"""Vertical fusion: puts two stages under one grid, the producer's body first, and forwards what it stores.

    grid m in tiles(M), n in tiles(N):               grid m in tiles(M):
        t[m, n] = x[m, n] + r[m, n]            ─►        t = x[m, :] + r[m, :]
    grid i in range(M):                                  y[m, :] = t / sum(t, axis=1, keepdims=True)
        y[i, :] = t[i, :] / sum(t[i, :])

For each axis that they share, the pieces are those that both can take. Nothing is computed twice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects import scf

from tilec.analysis.polynomials import ScalarPolynomials, is_of_arguments
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.decisions import HintsAttr
from tilec.dialects.types import Axis, Extent, extent_from, extents_of
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.forwarding import forward_stores
from tilec.passes.tile.fuse_stages.nests import Cut, Nest, Refusal, is_free, joint_label, name_of
from tilec.passes.tile.fuse_stages.pairing import Meeting, Pair, meetings_of, pairs_of
from tilec.passes.tile.fuse_stages.placing import Piece, add_grid_axis, place, whole_piece
from tilec.passes.tile.fuse_stages.pointwise import is_pointwise, is_separable
from tilec.passes.tile.fuse_stages.vectorising import can_vectorise, vectorised


class JointAxis(NamedTuple):
    cuts: tuple[Cut | None, Cut | None]  # the producer's and the consumer's, where each has the axis
    extent: Extent
    is_grid: bool  # else each iteration takes it whole

    @property
    def cut(self) -> Cut:
        return next(cut for cut in self.cuts if cut is not None)


class Join(NamedTuple):
    """A plan, which has changed nothing in the kernel yet."""

    nests: tuple[Nest, Nest]
    axes: list[JointAxis]

    def shapes(self, side: int) -> set[tuple[Extent, ...]]:
        """Of the tiles that one of the stages would have."""
        names = self.names(side)
        return {tuple(names.get(e, e) for e in shape) for shape in self.nests[side].shapes}

    def names(self, side: int) -> dict[Extent, Extent]:
        return {cut.extent: x.extent for x in self.axes if (cut := x.cuts[side]) and cut.extent != 1}

    def imposed_on(self, side: int) -> list[tuple[Cut, JointAxis]]:
        """The axes along which one of the stages gets pieces of a fixed length that is not its own."""

        def length(extent: Extent) -> object:
            return extent.size if isinstance(extent, Axis) else extent

        own = [(cut, axis) for axis in self.axes if (cut := axis.cuts[side]) and cut.span.constant != 1]
        return [(cut, axis) for cut, axis in own if length(axis.extent) not in (None, length(cut.extent))]

    def is_large(self, ctx: FusionContext) -> bool:
        """Whether it is known to keep the GPU busy for much longer than a launch takes."""
        return math.prod(ctx.bound(axis.cut.span).low for axis in self.axes) > tunables.MANY_ELEMENTS

    def build(self, ctx: FusionContext) -> Nest:
        """A draft. The two stages are left empty."""
        hints = _joint_hints(self.nests)
        stage = ctx.adopt(tile.StageOp(joint_label(*self.nests)))
        stage.hints = hints
        stage.location = self.nests[0].stage.location
        builder = Builder(stage.body.block, None, stage.location)
        pieces: list[dict[Cut, Piece]] = [{}, {}]
        for axis in sorted(self.axes, key=lambda axis: not axis.is_grid):
            if axis.is_grid:
                piece, builder = add_grid_axis(axis.cut, axis.extent, builder, ctx.symbols)
            else:
                piece = whole_piece(axis.cut, builder, ctx.symbols)
            for side, cut in enumerate(axis.cuts):
                pieces[side] |= {} if cut is None else {cut: piece}
        for nest, own in zip(self.nests, pieces):
            place(nest, own, builder)
        forward_stores(stage, ScalarPolynomials(ctx.kernel))
        return ctx.nest(stage)


def _joint_hints(nests: Sequence[Nest]) -> HintsAttr | None:
    """A stage without any goes by its partner's, unless its products may not allow them."""
    hints = {nest.stage.hints for nest in nests if nest.stage.hints or nest.products}
    if len(hints) > 1:
        raise Refusal("their hints differ")
    return next(iter(hints), None)


def plan_join(
    producer: Nest,
    consumer: Nest,
    ctx: FusionContext,
    meetings_of: Callable[[Nest, Nest], list[Meeting]] = meetings_of,
    repeats_producer: Callable[[Cut], bool] = lambda _: False,
) -> Join:
    """An axis that only the consumer has is taken whole, or stays in the grid if it `repeats_producer`."""
    nests = [producer, consumer]
    while True:
        meetings = meetings_of(*nests)
        axes = [_shared_axis(pair, nests, meetings, ctx) for pair in pairs_of(meetings)]
        for side, nest in enumerate(nests):
            paired = {axis.cuts[side] for axis in axes}
            for cut in (cut for cut in nest.axes if cut not in paired):
                is_kept = side == 1 and repeats_producer(cut)
                axes.append(_lone_axis(side, cut, nest, meetings, is_kept))
        if not (narrow := _scalars_to_widen(axes)):
            break
        side, cut = max(narrow, key=lambda found: nests[found[0]].axes.index(found[1]))  # innermost first
        nests[side] = vectorised(nests[side], cut, ctx)
    for meeting in meetings:
        if any(x.is_grid and None not in x.cuts and x.cuts not in meeting.pairs for x in axes):
            raise meeting.refusal()
    leader = int(bool(nests[1].products) and not nests[0].products)
    order = [*nests[leader].axes, *nests[1 - leader].axes]
    axes.sort(
        key=lambda x: min((order.index(cut) for cut in x.cuts if cut and cut in order), default=len(order))
    )
    return Join((nests[0], nests[1]), axes)


def _scalars_to_widen(axes: list[JointAxis]) -> list[tuple[int, Cut]]:
    cuts = [(side, cut) for axis in axes if axis.extent != 1 for side, cut in enumerate(axis.cuts)]
    return [(side, cut) for side, cut in cuts if cut is not None and cut.is_scalar]


def _shared_axis(pair: Pair, nests: list[Nest], meetings: list[Meeting], ctx: FusionContext) -> JointAxis:
    meeting = next(meeting for meeting in meetings if pair in meeting.pairs)
    name = name_of(meeting.first.base)
    if any(isinstance(cut.loop, scf.ForOp) for cut in pair):
        if isinstance(meeting.second, tile.LoadOp):
            raise Refusal(f"it reads {name} in a loop, which takes the tiles of several iterations")
        raise meeting.refusal()
    for extent, is_grid in _candidates(pair, nests, ctx):
        if all(_can_take(nest, cut, extent, is_grid) for nest, cut in zip(nests, pair)):
            return JointAxis(pair, extent, is_grid)
    raise Refusal(f"the two stages cut {name} into different tiles, and their answers depend on them")


def _candidates(pair: Pair, nests: list[Nest], ctx: FusionContext) -> Iterator[tuple[Extent, bool]]:
    """Best first. A GEMM's own pieces lead; then free ranges, which suit any neighbour."""
    own = [(cut.extent, cut.loop is not None) for cut in pair]
    if own[0] == own[1]:
        yield own[0]
    yield from (choice for choice, nest in zip(own, nests) if nest.products)
    ranges = [cut.extent for cut in pair if isinstance(cut.extent, Axis)]
    if any(cut.is_scalar for cut in pair) and not any(map(_is_inner_axis, nests, pair)):
        yield 1, True
    if all(isinstance(extent, Axis) for nest in nests for shape in nest.shapes for extent in {*shape} - {1}):
        yield from ((axis, True) for axis in ranges[:-1] if axis.size == ranges[-1].size)  # both ask for it
    yield from ((axis, True) for axis in ranges if axis.size is None)
    if ranges or any(cut.is_scalar for cut in pair):
        yield ctx.new_axis(ranges[0].name if ranges else "i"), True
    yield from sorted(own, key=lambda choice: not choice[1])


def _is_inner_axis(nest: Nest, cut: Cut) -> bool:
    """Whether its tiles would be too small without it."""
    return cut.extent != 1 and any(cut.extent in extents_of(op.tile)[-2:] for op in nest.accesses)


def _can_take(nest: Nest, cut: Cut, extent: Extent, is_grid: bool) -> bool:
    if isinstance(cut.extent, Axis) and isinstance(extent, Axis) and cut.extent.size in (None, extent.size):
        return True
    if cut.is_scalar:
        return extent == 1 or can_vectorise(nest, cut)
    if not is_grid and (cut.loop is None or (is_free(cut.extent) and is_separable(nest, cut))):
        return True  # it is whole already, or is right for every size
    return is_pointwise(nest, cut)


def _lone_axis(side: int, cut: Cut, nest: Nest, meetings: list[Meeting], is_kept: bool) -> JointAxis:
    cuts, whole = (None, cut) if side else (cut, None), extent_from(cut.span)
    if side == 0 and whole != 1:
        raise meetings[0].refusal()
    if not (is_of_arguments(cut.low) and is_of_arguments(cut.high)):
        raise Refusal("its grid depends on data, or on its own earlier axes")
    if is_kept:
        return JointAxis(cuts, cut.extent, True)
    if not _can_take(nest, cut, whole, False):
        raise Refusal(f"several of its iterations read each tile of {name_of(meetings[0].first.base)}")
    return JointAxis(cuts, whole, False)
