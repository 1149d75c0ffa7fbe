"""On a target with no fp8 instructions, spells out casts to and from fp8 in integer and float arithmetic.

    %y = tile.map cast(%x) : f32           %bits = tile.map shl(%x as u32, 8)
    (%x is f8e5m2)                  ─►     %half = tile.map bitcast(%bits as u16) : f16
                                           %y = tile.map cast(%half) : f32

The results are those of the instructions: rounding is to nearest even, what is too large becomes the
largest finite value, and NaN stays NaN. It runs after `lower-to-sm`, which makes such casts too.
"""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, extents_of
from tilec.dtypes import DType
from tilec.passes.rewriting import ops_in, replace, target_of

_FP8 = (dtypes.f8e4m3, dtypes.f8e5m2)
_SIGN, _NAN = 0x80, 0x7F


@dataclass(frozen=True)
class ExpandFp8Casts(ModulePass):
    name = "expand-fp8-casts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            for cast in () if target_of(stage).has_fp8 else ops_in(stage, tile.MapOp):
                source, result = dtype_of(cast.of[-1]), dtype_of(cast.result)
                if cast.kind.data == "cast" and source is not result and (source in _FP8 or result in _FP8):
                    builder, value = Builder.before(cast), cast.of[0]
                    value = _decode(builder, value) if source in _FP8 else value
                    value = _encode(builder, value, result) if result in _FP8 else builder.cast(value, result)
                    replace(cast, [builder.broadcast(value, extents_of(cast.result))])


def _decode(builder: Builder, value: SSAValue) -> SSAValue:
    """To f32 by way of f16, whose fields these are but for their widths; so subnormals need no care."""
    byte = builder.cast(builder.map("bitcast", value, dtype=dtypes.u8), dtypes.u32)

    def widened(bits: SSAValue) -> SSAValue:
        return builder.cast(
            builder.map("bitcast", builder.cast(bits, dtypes.u16), dtype=dtypes.f16), dtypes.f32
        )

    if dtype_of(value) is dtypes.f8e5m2:
        return widened(builder.map("shl", byte, 8))
    # Adding the sign to itself moves it up one bit. The exponent's bias is 7 where f16's is 15.
    spread = builder.map("add", byte, builder.map("and", byte, _SIGN))
    number = builder.map("mul", widened(builder.map("shl", spread, 7)), 2.0 ** (15 - 7))
    is_nan = builder.map("eq", builder.map("and", byte, _NAN), _NAN)
    return builder.map("select", is_nan, float("nan"), number)


def _encode(builder: Builder, value: SSAValue, result: DType) -> SSAValue:
    """An f64 is rounded from its own bits. Whatever else f32 cannot hold exactly saturates anyway."""
    source, word = (dtypes.f64, dtypes.u64) if dtype_of(value) is dtypes.f64 else (dtypes.f32, dtypes.u32)
    wide, narrow = ml_dtypes.finfo(source.numpy), ml_dtypes.finfo(result.numpy)
    value, dropped = builder.cast(value, source), wide.nmant - narrow.nmant
    size = builder.map("min", builder.map("abs", value), float(narrow.max))

    # Just under half a step rounds to nearest; the last kept bit tips a tie to even. A carry is right too.
    bits = builder.map("bitcast", size, dtype=word)
    odd = builder.map("and", builder.map("shr", bits, dropped), 1)
    rounded = builder.map("add", builder.map("add", bits, (1 << (dropped - 1)) - 1), odd)
    rebias = (narrow.minexp - wide.minexp) << narrow.nmant
    normal = builder.map("sub", builder.map("shr", rounded, dropped), rebias)

    steps = builder.map("round", builder.map("mul", size, 1 / float(narrow.smallest_subnormal)))
    is_subnormal = builder.map("lt", size, float(narrow.smallest_normal))
    magnitude = builder.map("select", is_subnormal, builder.cast(steps, word), normal)

    top = builder.map("shr", builder.map("bitcast", value, dtype=word), word.bits - 8)
    byte = builder.map("or", magnitude, builder.map("and", top, _SIGN))
    byte = builder.map("select", builder.map("ne", value, value), _NAN, byte)
    return builder.map("bitcast", builder.cast(byte, dtypes.u8), dtype=result)
