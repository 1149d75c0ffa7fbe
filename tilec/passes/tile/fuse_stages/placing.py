"""Moves the body of a stage or a loop elsewhere, to work there on other pieces of its axes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, Extent, extent_from
from tilec.passes.rewriting import move, rename_extents, shift_positions
from tilec.passes.tile.fuse_stages.nests import Cut, Nest, number_of
from tilec.passes.tile.fuse_stages.squeezing import can_squeeze, squeeze


class Piece(NamedTuple):
    """The part of an axis that one iteration takes."""

    extent: Extent
    start: SSAValue
    stop: SSAValue | None = None  # this and the number may be absent for a body that is pointwise
    number: SSAValue | None = None


def whole_piece(cut: Cut, builder: Builder, symbols: Mapping[str, SSAValue]) -> Piece:
    low, high = builder.size(cut.low, symbols), builder.size(cut.high, symbols)
    return Piece(extent_from(cut.span), low, high, builder.constant(0))


def add_grid_axis(
    cut: Cut, extent: Extent, builder: Builder, symbols: Mapping[str, SSAValue]
) -> tuple[Piece, Builder]:
    """An axis over the cut's interval, in ranges or single positions, and a builder for its body."""
    low, high = builder.size(cut.low, symbols), builder.size(cut.high, symbols)
    count = builder.add(tile.CountOp(low, high, extent)).result if isinstance(extent, Axis) else high
    inner = builder.inside(builder.add(tile.GridOp(count)).body.block)
    (number,) = inner.block.args
    number.name_hint = number_of(cut).name_hint if cut.loop else None
    if not isinstance(extent, Axis):
        return Piece(1, number), inner
    own = inner.add(tile.RangeOp(low, high, number, extent))
    return Piece(extent, own.start, own.stop, number), inner


def take_pieces(root: Operation, pieces: Mapping[Cut, Piece], builder: Builder) -> None:
    """Rewrites what is within `root` for these pieces. `builder` must come before all of it."""
    for cut, piece in pieces.items():
        if cut.range is not None:
            olds = (cut.range.start, cut.range.stop, number_of(cut))
            for old, new in zip(olds, (piece.start, piece.stop, piece.number)):
                if new is not None:
                    new.name_hint = new.name_hint or old.name_hint
                    old.replace_all_uses_with(new)
        elif cut.loop is not None:
            number_of(cut).replace_all_uses_with(piece.start)
        elif (piece.extent, tile.constant_of(piece.start)) != (cut.extent, cut.low.constant):
            assert cut.low.constant is not None
            offset = builder.map("sub", piece.start, cut.low.constant)
            for op in list(root.regions[0].walk()):
                shift_positions(op, cut.extent, offset)
    for cut, piece in pieces.items():
        if piece.extent == 1 != cut.extent and can_squeeze(root, cut.extent):
            squeeze(root, cut.extent)
    if names := {cut.extent: new.extent for cut, new in pieces.items() if cut.extent not in (1, new.extent)}:
        rename_extents(root, names)


def place(nest: Nest, pieces: Mapping[Cut, Piece], builder: Builder) -> None:
    """Empties the stage, each of whose grid axes must have a piece."""
    left = {*nest.grids, *(axis.range for axis in nest.axes)}
    take_pieces(nest.stage, pieces, builder)
    for parent in (nest.stage, *nest.grids):
        for op in list(parent.body.block.ops):
            if op not in left:
                move(op, builder)
