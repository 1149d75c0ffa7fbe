"""Swaps the operands of a stage's products, by transposing every tile that it has.

    %a = tile.load %x … axes=[0, 1] : [@m, @k]            %a = tile.load %x … axes=[1, 0] : [@k, @m]
    %c = tile.dot %a, %b : [@m, @n]               ─►      %c = tile.dot %b, %a swapped : [@n, @m]
    tile.store %y, %c … axes=[0, 1]                       tile.store %y, %c … axes=[1, 0]

Since all tiles turn together, no element moves: operations only number their axes anew. A short or ragged M
then lies along the MMA's N, which has the finest steps. `StageModel.can_swap` says which stages qualify.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

from xdsl.dialects.builtin import IntAttr, UnitAttr
from xdsl.ir import Operation, SSAValue

from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.syntax import IntsAttr
from tilec.dialects.types import dtype_of, extents_of, is_tile, retype, value_type
from tilec.passes.rewriting import ops_in, values_in

T = TypeVar("T")


def transpose_tiles(stage: tile.StageOp, kept: Collection[Operation] = ()) -> None:
    """The `kept` operations stay as they are, with a view at each way in and out."""
    ops, tiles = [op for op in stage.walk() if op not in kept], list(filter(is_tile, values_in(stage)))
    crossings = [
        (value, use.operation)
        for value in tiles
        for use in value.uses
        if len(extents_of(value)) > 1 and (value.owner in kept) != (use.operation in kept)
    ]
    transpose(ops, (value for value in tiles if value.owner not in kept))
    for value, user in crossings:
        turned = Builder.before(user).view(value, _turned(range(len(extents_of(value)))))
        user.operands = [turned if x is value else x for x in user.operands]
    for dot in ops_in(stage, tile.DotOp):
        dot.swapped = UnitAttr()


def transpose(ops: Iterable[Operation], tiles: Iterable[SSAValue]) -> None:
    """Exchanges the last two axes of these tiles, for the operations that make and use them. Vectors stay."""
    for op in ops:
        if isinstance(op, tile.DotOp):
            op.operands = [op.b, op.a, *op.operands[2:]]
        elif isinstance(op, tile.IotaOp | tile.ReduceOp):
            op.axis = IntAttr(_new_axis(op.axis.data, op.result))
        elif isinstance(op, tile.ViewOp):
            op.axes = IntsAttr(tuple(_new_axis(axis, op.source) for axis in _turned(op.axes.data)))
        elif isinstance(op, tile.Access):
            indices = [index._replace(axis=_new_axis(index.axis, op.tile)) for index in op.indices]
            op.update(op.mask, op.lengths, _turned(indices) if is_tile(op.base) else indices)
    for value in tiles:
        retype(value, value_type(dtype_of(value), _turned(extents_of(value))))


def _turned(by_axis: Sequence[T]) -> list[T]:
    return [*by_axis[:-2], *reversed(by_axis[-2:])]


def _new_axis(axis: int, value: SSAValue) -> int:
    return axis if axis < 0 else _turned(range(len(extents_of(value))))[axis]
