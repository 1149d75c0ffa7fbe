"""`rsqrt`, `exp2` and `log2` of an f32, exact where the true result is one.

Each needs no more of an approximate instruction than its bound and its special values in the PTX manual.
"""

from __future__ import annotations

import math

from tilec import dtypes
from tilec.codegen.assembly import Assembly
from tilec.codegen.elements import Literal, operand

# log2(1 + f) / f for 1 + f from √½ to √2, highest power first.
_LOG2 = (
    *(-0.0966636837, 0.178482667, -0.19314304, 0.206167907, -0.239525944),
    *(0.288459539, -0.360697478, 0.480901003, -0.721347332, math.log2(math.e)),
)
_BITS_OF_ROOT_HALF = "0x3f3504f3"


def _do(asm: Assembly, opcode: str, *operands: str | float) -> str:
    texts = (x if isinstance(x, str) else operand(asm, Literal(x), dtypes.f32) for x in operands)
    return asm.value("p" if opcode.startswith("setp") else "r", opcode, *texts)


def rsqrt(asm: Assembly, x: str) -> str:
    """One step of Newton's. It gives NaN for 0 and infinity, where the estimate is right."""
    estimate = _do(asm, "rsqrt.approx.f32", x)
    excess = _do(asm, "fma.rn.f32", _do(asm, "mul.rn.f32", x, estimate), estimate, -1)
    better = _do(asm, "fma.rn.f32", excess, _do(asm, "mul.rn.f32", estimate, -0.5), estimate)
    return _do(asm, "selp.b32", estimate, better, _do(asm, "setp.nan.f32", better, better))


def exp2(asm: Assembly, x: str) -> str:
    """The whole part goes into the exponent, in two halves, since its own power may be no normal f32."""
    x = _do(asm, "min.NaN.f32", _do(asm, "max.NaN.f32", x, -200), 200)
    whole = asm.value("r", "cvt.rni.s32.f32", x)
    result = _do(asm, "ex2.approx.ftz.f32", _do(asm, "sub.rn.f32", x, _do(asm, "cvt.rn.f32.s32", whole)))
    half = asm.value("r", "shr.s32", whole, 1)
    for part in (half, asm.value("r", "sub.s32", whole, half)):
        result = _do(asm, "mul.rn.f32", result, asm.value("r", "mad.lo.s32", part, 1 << 23, 127 << 23))
    return result


def log2(asm: Assembly, x: str) -> str:
    """The exponent, plus a polynomial in the rest. Near 1, the instruction bounds only its absolute error."""
    is_subnormal = _do(asm, "setp.lt.f32", x, 2.0**-126)
    normal = _do(asm, "selp.b32", _do(asm, "mul.rn.f32", x, 2.0**23), x, is_subnormal)
    field = asm.value("r", "and.b32", asm.value("r", "sub.s32", normal, _BITS_OF_ROOT_HALF), "0xff800000")
    offset = _do(asm, "selp.b32", -23, 0, is_subnormal)
    exponent = _do(asm, "fma.rn.f32", _do(asm, "cvt.rn.f32.s32", field), 2.0**-23, offset)
    rest, result = _do(asm, "sub.rn.f32", asm.value("r", "sub.s32", normal, field), 1), _LOG2[0]
    for coefficient in _LOG2[1:]:
        result = _do(asm, "fma.rn.f32", rest, result, coefficient)
    result, estimate = _do(asm, "fma.rn.f32", rest, result, exponent), _do(asm, "lg2.approx.f32", x)
    is_finite = _do(asm, "setp.lt.f32", _do(asm, "abs.f32", estimate), math.inf)
    return _do(asm, "selp.b32", result, estimate, is_finite)


EXACT = {"rsqrt": rsqrt, "exp2": exp2, "log2": log2}
