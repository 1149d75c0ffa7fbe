"""Spells out the casts that the target has no instruction for, in integer and float arithmetic.

    %y = tile.map cast(%x) : f32           %bits = tile.map shl(%x as u16, 7)
    (%x is f8e8m0)                  ─►     %y = tile.map cast(%bits as bf16, but for 2⁻¹²⁷ and NaN)

Those are the casts to f4e2m1, to and from f8e8m0, and before Ada to fp8. Rounding is to nearest even, and
what is out of range saturates. (Codegen decodes fp4 and fp8 itself, a register at a time.)
"""

from __future__ import annotations

import ml_dtypes
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of, extents_of
from tilec.dtypes import DType
from tilec.passes.rewriting import ops_in, replace, target_of

# f4e2m1 has no NaN, and gives -0.
_NAN_CODES = {dtypes.f8e4m3: 0x7F, dtypes.f8e5m2: 0x7F, dtypes.f8e8m0: 0xFF, dtypes.f4e2m1: 0x8}
_LEAST_POWER = 2.0**-127


class ExpandNarrowCasts(ModulePass):
    name = "expand-narrow-casts"
    needs = Form.BOUNDED
    leaves = Form.NATIVE

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            for cast in ops_in(stage, tile.MapOp):
                source, result = dtype_of(cast.of[-1]), dtype_of(cast.result)
                if cast.kind.data == "cast" and (source is dtypes.f8e8m0 or _needs_encoding(cast, result)):
                    expand_cast(cast)


def _needs_encoding(cast: tile.MapOp, result: DType) -> bool:
    is_native = result in (dtypes.f8e4m3, dtypes.f8e5m2) and target_of(cast).has_fp8
    return result in _NAN_CODES and not is_native


def expand_cast(cast: tile.MapOp) -> None:
    builder, value, result = Builder.before(cast), cast.of[0], dtype_of(cast.result)
    if dtype_of(value) is dtypes.f8e8m0:
        value = _decode_power(builder, value)
    if dtype_of(value) is result or not _needs_encoding(cast, result):
        value = builder.cast(value, result)
    else:
        value = _encode_power(builder, value) if result is dtypes.f8e8m0 else _encode(builder, value, result)
    replace(cast, [builder.broadcast(value, extents_of(cast.result))])


def _decode_power(builder: Builder, value: SSAValue) -> SSAValue:
    """The byte is a bf16's exponent. At both ends, 2⁻¹²⁷ and NaN, the top bit of the fraction is set too."""
    byte = builder.cast(builder.map("bitcast", value, dtype=dtypes.u8), dtypes.u32)
    is_end = builder.map("ge", builder.map("sub", byte, 1), 254)
    bits = builder.map("shl", byte, 7)
    bits = builder.map("select", is_end, builder.map("or", bits, 1 << 6), bits)
    return builder.map("bitcast", builder.cast(bits, dtypes.u16), dtype=dtypes.bf16)


def _encode(builder: Builder, value: SSAValue, result: DType) -> SSAValue:
    """An f64 is rounded from its own bits. Whatever else f32 cannot hold exactly saturates anyway."""
    source, word = (dtypes.f64, dtypes.u64) if dtype_of(value) is dtypes.f64 else (dtypes.f32, dtypes.u32)
    wide, narrow = ml_dtypes.finfo(source.numpy), ml_dtypes.finfo(result.numpy)
    value, dropped = builder.cast(value, source), wide.nmant - narrow.nmant
    size = builder.map("min", builder.map("abs", value), float(narrow.max))

    # A sum with a power of two, whose last bit is worth one step at this size, rounds to nearest even.
    least = (narrow.minexp - wide.minexp + 1) << wide.nmant
    exponent = builder.map(
        "and", builder.map("bitcast", size, dtype=word), (1 << word.bits) - (1 << wide.nmant)
    )
    exponent = builder.map("max", exponent, least)
    power = builder.map("add", exponent, dropped << wide.nmant)
    total = builder.map("add", size, builder.map("bitcast", power, dtype=source))
    steps = builder.map("sub", builder.map("bitcast", total, dtype=word), power)
    magnitude = builder.map(
        "add", steps, builder.map("sub", builder.map("shr", exponent, dropped), least >> dropped)
    )

    top = builder.map("shr", builder.map("bitcast", value, dtype=word), word.bits - result.bits)
    code = builder.map("or", magnitude, builder.map("and", top, 1 << (result.bits - 1)))
    return _with_nan(builder, value, code, result)


def _encode_power(builder: Builder, value: SSAValue) -> SSAValue:
    """The exponent, after adding half a step. As in ml_dtypes, ties go up, and so does all above 2⁻¹²⁷."""
    dtype = dtype_of(value)
    if dtype.is_integer and dtype.bits == 64:  # f64 would round it first, perhaps to a tie
        shortened = builder.map("shl", builder.map("shr", value, 11), 11)
        value = builder.map("select", builder.map("ge", value, 1 << 53), shortened, value)
    fits_f32 = dtype.bits <= 16 or dtype.wide is dtypes.f32
    source, word = (dtypes.f32, dtypes.u32) if fits_f32 else (dtypes.f64, dtypes.u64)
    wide, value = ml_dtypes.finfo(source.numpy), builder.cast(value, source)
    size = builder.map("max", builder.map("min", value, 1 / _LEAST_POWER), 2 * _LEAST_POWER)
    rounded = builder.map("add", builder.map("bitcast", size, dtype=word), 1 << (wide.nmant - 1))
    code = builder.map("sub", builder.map("shr", rounded, wide.nmant), -126 - wide.minexp)
    code = builder.map("select", builder.map("gt", value, _LEAST_POWER), code, 0)
    return _with_nan(builder, value, code, dtypes.f8e8m0)


def _with_nan(builder: Builder, value: SSAValue, code: SSAValue, result: DType) -> SSAValue:
    code = builder.map("select", builder.map("ne", value, value), _NAN_CODES[result], code)
    return builder.map("bitcast", builder.cast(code, dtypes.u8), dtype=result)
