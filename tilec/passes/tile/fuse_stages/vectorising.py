"""Turns a grid axis of single positions into one of ranges, so that it can meet another stage's tiles.

    grid i in range(M):                        grid i in tiles(M):
        y[i, :] = x[i, :] / sum(x[i, :])  ─►       y[i, :] = x[i, :] / sum(x[i, :], axis=1, keepdims=True)

Every value that depends on the position gains a first axis.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import IntAttr
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import ancestors
from tilec.analysis.slices import axis_of
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.traits import AlongAnAxis, Elementwise
from tilec.dialects.types import dtype_of, extents_of, is_tile, retype, value_type
from tilec.passes.rewriting import erase, has_effect, remove_dead_code
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.nests import Cut, Nest, number_of
from tilec.passes.tile.fuse_stages.placing import Piece, take_pieces
from tilec.passes.tile.fuse_stages.pointwise import is_pointwise


def can_vectorise(nest: Nest, cut: Cut) -> bool:
    users = _users(nest, cut)
    varying = {number_of(cut), *(result for op in users for result in op.results)}
    for op in users:
        if isinstance(op, tile.Access):
            fits = not is_tile(op.base) and len(op.data) == 1 and varying.isdisjoint(op.steps)
        elif isinstance(op, tile.FoldOp):
            fits = varying.isdisjoint(op.empty)
        else:
            fits = op.has_trait(Elementwise) or op.has_trait(AlongAnAxis)
        if not fits or any(parent.has_trait(AlongAnAxis) for parent in ancestors(op)):
            return False
    effects = [op for op in nest.ops if has_effect(op) and not isinstance(op, tile.RangeOp)]
    return all(isinstance(op, tile.Access) and not varying.isdisjoint(op.starts) for op in effects)


def vectorised(nest: Nest, cut: Cut, ctx: FusionContext) -> Nest:
    position, nest = nest.axes.index(cut), ctx.draft(nest)
    replaced = set(_Widener(nest, nest.axes[position], ctx).run())
    remove_dead_code(nest.stage, lambda op: has_effect(op) and op not in replaced)
    return ctx.edited(nest.stage)


def by_positions(nest: Nest, cut: Cut, ctx: FusionContext) -> Nest | None:
    """A draft that takes single positions for ranges of a size, if it uses only their `number`.

    Once vectorised, that suits any tiles: `scale[k.number]` has become `scale[k.index // size]`.
    """
    draft = ctx.copy(nest)
    cut = draft.axes[nest.axes.index(cut)]
    own, number = cut.range, number_of(cut)
    assert own is not None and cut.loop is not None and own.axis.data.size
    stand_in = Builder.after(own).constant(0)
    number.replace_uses_with_if(stand_in, lambda use: use.operation is not own)
    if cut.low.constant != 0 or not is_pointwise(ctx.edited(draft.stage), cut):
        return None
    cut.loop.operands = [Builder.before(cut.loop).size(cut.high, ctx.symbols)]
    builder = Builder.before(own)
    stand_in.replace_all_uses_with(builder.map("floordiv", number, own.axis.data.size))
    take_pieces(cut.loop, {cut: Piece(1, number)}, builder)
    erase(own)
    return ctx.edited(draft.stage)


def _users(nest: Nest, cut: Cut) -> list[Operation]:
    varying, users = {number_of(cut)}, []
    for op in nest.ops:
        if not varying.isdisjoint(op.operands):
            varying.update(op.results)
            users.append(op)
    return users


class _Widener:
    """Scalars stay too, with their value at the range's start, for the accesses that they are linear in."""

    def __init__(self, nest: Nest, cut: Cut, ctx: FusionContext) -> None:
        assert isinstance(cut.loop, tile.GridOp)
        self.nest, self.users, self.grid = nest, _users(nest, cut), cut.loop
        self.number = number_of(cut)
        self.axis = ctx.new_axis(self.number.name_hint or "i")
        self.wide: dict[SSAValue, SSAValue] = {}

    def run(self) -> list[Operation]:
        outside, high = Builder.before(self.grid), self.grid.count
        zero = outside.constant(0)
        self.grid.operands = [outside.add(tile.CountOp(zero, high, self.axis)).result]
        own = Builder.after_definition(self.number).add(tile.RangeOp(zero, high, zero, self.axis))
        self.number.replace_all_uses_with(own.start)
        own.operands = [zero, high, self.number]
        self.start = own.start
        builder = Builder.after(own)
        self.wide[own.start] = builder.map("add", own.start, builder.iota([self.axis], 0))
        for op in self.users:
            self.wide |= dict(zip(op.results, self._widen(op, Builder.before(op)).results))
        return self.users

    def _widen(self, op: Operation, builder: Builder) -> Operation:
        if isinstance(op, tile.ViewOp):
            axes = [0, *(axis + (axis >= 0) for axis in op.axes.data)]
            return builder.add(tile.ViewOp(self.wide[op.source], axes))
        rank = len(extents_of(op.tile if isinstance(op, tile.Access) else op.results[0]))
        copy = op.clone()
        if isinstance(op, tile.Access) and isinstance(copy, tile.Access):
            value = self._lift(op.value, rank, builder)
            if not isinstance(op, tile.LoadOp):
                value = builder.broadcast(value, (self.axis, *extents_of(op.value)))
            copy.operands[len(copy.operands) - 1] = value
            mask = None if op.mask is None else self._lift(op.mask, rank, builder)
            copy.update(mask, (), self._indices(op, rank, builder))
        elif op.has_trait(AlongAnAxis):
            copy.properties["axis"] = IntAttr(axis_of(op) + 1)
            copy.operands = [
                builder.broadcast(self._lift(x, rank, builder), (self.axis, *extents_of(x)))
                if is_tile(x)
                else x
                for x in op.operands
            ]
        else:
            copy.operands = [self._lift(operand, rank, builder) for operand in op.operands]
        for result in copy.results:
            retype(result, value_type(dtype_of(result), (self.axis, *extents_of(result))))
        return builder.add(copy)

    def _indices(self, access: tile.Access, rank: int, builder: Builder) -> Sequence[tile.Index]:
        indices = []
        for start, step, axis in access.indices:
            if axis < 0 and (slope := self._slope(start)):
                indices.append(tile.Index(start, builder.constant(slope), 0))
            else:
                indices.append(tile.Index(self._lift(start, rank, builder), step, axis + (axis >= 0)))
        return indices

    def _slope(self, start: SSAValue) -> int | None:
        """How far a scalar moves from one position to the next, if that is a positive constant."""
        polynomials = self.nest.polynomials
        (symbol,) = polynomials(self.start).symbols
        line = polynomials(start).linear_in(symbol)
        numbers = (grid.body.block.args[0] for grid in self.nest.grids if grid is not self.grid)
        steady = {name for number in numbers for name in polynomials(number).symbols}
        if line is None or any(name.startswith("%") for name in line[1].symbols - steady):
            return None
        return slope if (slope := line[0].constant or 0) > 0 else None

    def _lift(self, value: SSAValue, rank: int, builder: Builder) -> SSAValue:
        """An operand of an operation of this rank, for the wider operation."""
        if value not in self.wide:
            return builder.view(value, range(-1, rank)) if is_tile(value) else value
        return self.wide[value] if is_tile(value) else builder.view(self.wide[value], [0, *[-1] * rank])
