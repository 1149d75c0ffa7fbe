"""The general form of `tile.repack`, for any extents: gathers and integer arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable

from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Extent, dtype_of, extents_of, is_tile, value_type

Places = Callable[[Builder, SSAValue], SSAValue]  # from positions in the result to those in the source


def repack_by_gathers(op: tile.RepackOp) -> SSAValue:
    builder, extents, piece = Builder.before(op), extents_of(op.result), dtype_of(op.pieces)

    def bits_at(places: Places) -> SSAValue:
        value = _Gather(op, places).of(op.source)
        is_float = dtype_of(value).is_float
        return builder.cast(
            builder.map("bitcast", value, dtype=dtypes.u8) if is_float else value, op.word_type
        )

    def piece_number(j: int) -> SSAValue:
        return bits_at(lambda at, i: at.map("add", at.map("mul", i, op.ratio), j))

    if op.unpacks:
        place = builder.map("and", builder.iota(extents, len(extents) - 1, op.word_type), op.ratio - 1)
        shift = builder.map("shl", place, piece.bits.bit_length() - 1)
        pieces = builder.map("shr", bits_at(lambda at, i: at.map("floordiv", i, op.ratio)), shift)
        result = builder.cast(pieces, dtypes.u8 if piece.is_float else piece)
        result = builder.map("bitcast", result, dtype=piece) if piece.is_float else result
    else:
        parts = (builder.map("shl", piece_number(j), piece.bits * j) for j in range(op.ratio))
        word = functools.reduce(functools.partial(builder.map, "or"), parts)
        result = builder.cast(word, dtype_of(op.result))
    return builder.broadcast(result, extents)


class _Gather:
    """Tiles at other places along the last axis.

    A whole axis may be too long to hold, so the gather goes back through the maps to the loads of tensors.
    """

    def __init__(self, repack: tile.RepackOp, places: Places) -> None:
        self.repack, self.places, self.extents = repack, places, extents_of(repack.result)
        self.axis = len(self.extents) - 1
        self.is_whole = not isinstance(self.extents[-1], int)
        self.found: dict[SSAValue, SSAValue] = {}

    def of(self, value: SSAValue) -> SSAValue:
        if not is_tile(value) or extents_of(value)[-1] == 1:
            return value
        if value not in self.found:
            self.found[value] = self._make(value, (*extents_of(value)[:-1], self.extents[-1]))
        return self.found[value]

    def _make(self, value: SSAValue, extents: tuple[Extent, ...]) -> SSAValue:
        op, type = value.owner if self.is_whole else None, value_type(dtype_of(value), extents)
        # Beside the original, which may read a tensor that is overwritten later.
        builder = (
            Builder.after_definition(value) if isinstance(op, Operation) else Builder.before(self.repack)
        )
        if isinstance(op, tile.ConstantOp):
            return builder.add(tile.ConstantOp(op.number, type)).result
        if isinstance(op, tile.MapOp):
            copy = builder.add(tile.MapOp(op.kind.data, [self.of(x) for x in op.of], type))
            copy.attributes |= op.attributes
            return copy.result
        positions = self.places(builder, builder.iota(extents, self.axis))
        if isinstance(op, tile.IotaOp):
            return builder.cast(positions, dtype_of(value))
        if isinstance(op, tile.LoadOp):
            indices = [
                tile.Index(builder.map("add", self.of(start), builder.map("mul", positions, step)), step)
                if axis == self.axis
                else tile.Index(self.of(start), step, axis)
                for start, step, axis in op.indices
            ]
            return builder.add(
                tile.LoadOp(op.base, indices, self.of(op.value), type, op.mask and self.of(op.mask))
            ).result
        return builder.gather(value, self.axis, positions)
