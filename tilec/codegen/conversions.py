"""The language's `.to` on single elements. A narrow type goes by way of its arithmetic type."""

from __future__ import annotations

import math

from tilec import dtypes
from tilec.codegen import packed
from tilec.codegen.arithmetic import apply
from tilec.codegen.assembly import Assembly
from tilec.codegen.elements import Element, Literal, Offset, Part, class_of, number_type, register
from tilec.dtypes import DType
from tilec.hardware.targets import Target


def convert(asm: Assembly, element: Element, source: DType, result: DType, target: Target) -> Element:
    if source is result:
        return element
    if source.is_float and source.bits <= 8:
        part = element if isinstance(element, Part) else Part(register(asm, element, source), 0)
        if source is not dtypes.f4e2m1:
            return convert(asm, packed.decode_fp8(asm, part, source, target), dtypes.f16, result, target)
        half = dtypes.bf16 if result is dtypes.bf16 else dtypes.f16
        return convert(asm, packed.decode_fp4(asm, part, half), half, result, target)
    if source.is_integer and source.bits < 32 and result.is_float and result is not dtypes.f64:
        # Adding to the bits of 1.5 · 2²³ converts exactly, at four times the rate of `cvt`.
        whole = register(asm, _widen(asm, element, source), dtypes.i32)
        biased = asm.value("r", "add.s32", whole, "0x4b400000")
        exact = apply(asm, "sub", [biased, Literal(1.5 * 2**23)], dtypes.f32)
        return convert(asm, exact, dtypes.f32, result, target)
    if source is not source.wide:
        return convert(asm, _widen(asm, element, source), source.wide, result, target)
    if result is dtypes.bool_:
        return apply(asm, "ne", [element, Literal(0)], source)
    if result is result.wide:
        return _between_wide_types(asm, element, source, result)
    if result.is_integer:
        element = convert(asm, element, source, dtypes.i32, target)
        if source.is_float:
            low, high = map(Literal, result.limits)
            element = apply(asm, "min", [apply(asm, "max", [element, low], dtypes.i32), high], dtypes.i32)
        return Part(register(asm, element, dtypes.i32), 0)
    value = register(asm, _rounded_to_odd(asm, element, source), dtypes.f32)
    if result is not dtypes.tf32:
        return narrow_pair(asm, value, value, result)[0]
    return asm.value("r", "cvt.rn.tf32.f32", value) if target.has_tf32_rounding else _tf32_by_hand(asm, value)


def converted(asm: Assembly, element: Element, source: DType, result: DType, target: Target) -> str:
    """In a register."""
    return register(asm, convert(asm, element, source, result, target), result)


def _tf32_by_hand(asm: Assembly, value: str) -> Element:
    """sm_80's own instruction rounds ties away from zero."""
    odd = asm.value("r", "bfe.u32", value, 13, 1)
    rounded = asm.value("r", "add.u32", asm.value("r", "add.u32", value, 0xFFF), odd)
    is_nan = apply(asm, "ne", [value, value], dtypes.f32)
    kept = asm.value("r", "and.b32", rounded, "0xffffe000")
    return apply(asm, "select", [is_nan, Literal(math.nan), kept], dtypes.f32)


def narrow_pair(asm: Assembly, low: str, high: str, result: DType) -> tuple[Part, Part]:
    """Two f32 into one word, by one instruction."""
    if result in packed.FP8_PAIRS:
        pair = asm.value("h", f"cvt.rn.satfinite.{packed.FP8_PAIRS[result]}.f32", high, low)
        word = asm.value("r", "cvt.u32.u16", pair)
    else:
        word = asm.value("r", f"cvt.rn.{result}x2.f32", high, low)
    return Part(word, 0), Part(word, result.bits)


def _rounded_to_odd(asm: Assembly, element: Element, source: DType) -> Element:
    """An f32 that rounds to a narrower float as the source would: an inexact one has its last bit set."""
    if source is dtypes.f32:
        return element
    value = register(asm, element, source)
    truncated = asm.value("r", f"cvt.rz.f32.{number_type(source)}", value)
    back = _between_wide_types(asm, truncated, dtypes.f32, source)
    odd = asm.value("r", "or.b32", truncated, 1)
    return apply(asm, "select", [apply(asm, "ne", [back, value], source), odd, truncated], dtypes.f32)


def _widen(asm: Assembly, element: Element, source: DType) -> Element:
    if source is dtypes.tf32:
        return register(asm, element, source)
    if source is dtypes.bool_:
        return asm.value("r", "selp.b32", 1, 0, register(asm, element, source))
    word, shift = element if isinstance(element, Part) else (register(asm, element, source), 0)
    if source.is_integer:
        return asm.value("r", f"bfe.{number_type(source)[0]}32", word, shift, source.bits)
    if source is dtypes.bf16:
        return asm.value("r", "and.b32", word, "0xffff0000") if shift else asm.value("r", "shl.b32", word, 16)
    return asm.fresh("r", "cvt.f32.f16", asm.halves("h", word)[shift // 16])


def _between_wide_types(asm: Assembly, element: Element, source: DType, result: DType) -> Element:
    types = f"{number_type(result)}.{number_type(source)}"
    is_integral = source.is_integer and result.is_integer
    if is_integral and isinstance(element, Offset) and (element.exact or result.bits <= source.bits):
        base = _between_wide_types(asm, element.base, source, result)
        return element._replace(base=register(asm, base, result))
    value = register(asm, element, source)
    if is_integral:
        return value if source.bits == result.bits else asm.value(class_of(result), f"cvt.{types}", value)
    if result.is_float:
        rounding = "" if source is dtypes.f32 else ".rn"
        return asm.value(class_of(result), f"cvt{rounding}.{types}", value)
    truncated = asm.value(class_of(result), f"cvt.rzi.{types}", value)
    if source.bits == result.bits == 32:
        return truncated
    # With 64 bits on either side, the hardware turns NaN into the top bit rather than 0.
    return apply(asm, "select", [apply(asm, "ne", [value, value], source), Literal(0), truncated], result)
