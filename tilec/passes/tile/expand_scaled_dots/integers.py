"""Spells out the packing of integers in shifts and masks, and keeps each `i4` and `u4` in a byte.

    %q = tile.repack %words : u4[128]   ─►   %q = tile.map cast(shr(repeat(%words), iota % 8 * 4) & 15) : u8

So later passes see a `bitcast` just as they would see it written by hand.
"""

from __future__ import annotations

import dataclasses

from xdsl.dialects import func
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.build import Builder, mark_regrouping
from tilec.dialects.types import (
    TensorType,
    dtype_of,
    extents_of,
    is_scalar,
    is_tile,
    retype,
    tensor_of,
    value_type,
)
from tilec.passes.rewriting import ops_in, replace, values_in
from tilec.passes.tile.regroup_in_registers.gathers import repack_by_gathers

_BYTES = {dtypes.i4: dtypes.i8, dtypes.u4: dtypes.u8}


def expand_integers(kernel: func.FuncOp) -> None:
    for op in ops_in(kernel, tile.RepackOp):
        if dtype_of(op.pieces).is_integer:
            is_constant = isinstance(extents_of(op.source)[-1], int)
            replace(
                op, [(_unpacked if op.unpacks else _packed)(op) if is_constant else repack_by_gathers(op)]
            )
    for op in ops_in(kernel, tile.MapOp):
        if op.kind.data == "cast" and dtype_of(op.result) in _BYTES:
            op.operands[0] = _within_four_bits(op)
    for value in values_in(kernel):
        if isinstance(value.type, TensorType) and (byte := _BYTES.get(dtype_of(value))):
            retype(value, TensorType(dataclasses.replace(tensor_of(value), dtype=byte)))
        elif (is_tile(value) or is_scalar(value)) and (byte := _BYTES.get(dtype_of(value))):
            retype(value, value_type(byte, extents_of(value)))


def _unpacked(op: tile.RepackOp) -> SSAValue:
    builder, extents, dtype = Builder.before(op), extents_of(op.result), dtype_of(op.result)
    words = builder.repeat(builder.cast(op.source, op.word_type), len(extents) - 1, op.ratio)
    places = builder.map("and", builder.iota(extents, len(extents) - 1, op.word_type), op.ratio - 1)
    return builder.cast(builder.map("shr", words, builder.map("mul", places, dtype.bits)), dtype)


def _packed(op: tile.RepackOp) -> SSAValue:
    """The pieces have no bit in common, so their sum packs them."""
    builder, rank = Builder.before(op), len(extents_of(op.source))
    extents, zero, one = (*extents_of(op.result), op.ratio), builder.constant(0), builder.constant(1)
    within = builder.iota(extents, rank)
    places = builder.map("add", builder.map("mul", builder.iota(extents, rank - 1), op.ratio), within)
    indices = [*(tile.Index(zero, one, axis) for axis in range(rank - 1)), tile.Index(places, one)]
    source, fill = builder.cast(op.source, op.word_type), builder.constant(0, op.word_type)
    groups = builder.add(tile.LoadOp(source, indices, fill, value_type(op.word_type, extents))).result
    amounts = builder.map("mul", builder.cast(within, op.word_type), dtype_of(op.source).bits)
    moved = builder.map("shl", mark_regrouping(groups, "reshape"), amounts)
    words = builder.view(builder.add(tile.ReduceOp("add", moved, rank)).result, range(rank))
    return builder.cast(words, dtype_of(op.result))


def _within_four_bits(cast: tile.MapOp) -> SSAValue:
    """A float is clamped, and an integer keeps its low bits."""
    builder, (source,), (least, greatest) = Builder.before(cast), cast.of, dtype_of(cast.result).limits
    whole = builder.cast(source, dtypes.i32)
    if dtype_of(source).is_float:
        return builder.map("min", builder.map("max", whole, least), greatest)
    return builder.map("shr", builder.map("shl", whole, 28), 28) if least else builder.map("and", whole, 15)
