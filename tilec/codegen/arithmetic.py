"""The kinds of `tile.map` on single elements of an arithmetic type."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilec import dtypes
from tilec.codegen.assembly import Assembly
from tilec.codegen.elements import (
    Element,
    Literal,
    Offset,
    bits_type,
    class_of,
    in_register,
    number_type,
    operand,
    register,
)
from tilec.codegen.functions import EXACT
from tilec.dialects.tile import COMPARISONS
from tilec.dtypes import DType

# {t} is the number type, {s} the signed type of its width, {b} the bits type.
_INTEGER = {
    **{kind: kind + ".{t}" for kind in ("add", "sub", "min", "max")},
    **{kind: kind + ".{b}" for kind in ("and", "or", "xor", "not")},
    "mul": "mul.lo.{t}",
    "neg": "neg.{s}",
    "abs": "abs.{s}",
    "udiv": "div.{u}",
    "urem": "rem.{u}",
}
_FLOAT = {
    # ptxas fuses a product and a sum only if they name no rounding.
    **{kind: kind + ".rn.{t}" for kind in ("add", "sub", "mul")},
    **{kind: kind + ".{t}" for kind in ("neg", "abs")},
    "min": "min.NaN.f32",
    "max": "max.NaN.f32",
    "fma": "fma.rn.{t}",
    "div": "div.rn.{t}",
    "sqrt": "sqrt.rn.{t}",
    "floor": "cvt.rmi.{t}.{t}",
    "ceil": "cvt.rpi.{t}.{t}",
    "round": "cvt.rni.{t}.{t}",
    "quick_div": "div.full.f32",
    "quick_reciprocal": "rcp.approx.ftz.f32",
    "quick_sqrt": "sqrt.approx.f32",
    "quick_rsqrt": "rsqrt.approx.f32",
    "quick_exp2": "ex2.approx.ftz.f32",
    "quick_log2": "lg2.approx.f32",
}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_LARGEST_DELTA = 1 << 22


def apply(asm: Assembly, kind: str, elements: Sequence[Element], dtype: DType) -> Element:
    """`dtype` is that of the last operand."""
    if kind == "select" and isinstance(elements[0], Literal):
        return elements[1 if elements[0].number else 2]
    if kind == "select":
        return _select(asm, register(asm, elements[0], dtypes.bool_), elements[1], elements[2], dtype)
    if kind == "and" and dtype is dtypes.bool_ and Literal(1) in elements:
        return elements[elements[0] == Literal(1)]
    if dtype.is_integer and dtype.bits == 32 and (negated := _negated(kind, elements)):
        # ptxas 13.0 loses a plain negation when it joins two minima or maxima into one instruction.
        return asm.value("r", "add.s32", asm.value("r", "not.b32", register(asm, negated, dtype)), 1)
    if dtype.is_integer and (shifted := _on_offsets(asm, kind, elements, dtype)):
        return shifted
    if kind == "quick_div" and elements[0] == Literal(1):
        return asm.value(class_of(dtype), "rcp.approx.f32", register(asm, elements[1], dtype))
    first, *rest = register(asm, elements[0], dtype), *(operand(asm, x, dtype) for x in elements[1:])
    if kind in COMPARISONS:
        test = "neu" if kind == "ne" and dtype.is_float else kind
        return asm.value("p", f"setp.{test}.{number_type(dtype)}", first, *rest)
    if dtype is dtypes.bool_:
        return asm.value("p", f"{kind}.pred", first, *rest)
    if kind in ("floordiv", "cdiv", "mod"):
        return _divide(asm, kind, first, register(asm, elements[1], dtype), dtype)
    if kind in ("shl", "shr"):
        return _shift(asm, kind, first, elements[1], dtype)
    if kind == "exp":
        exponent = apply(asm, "mul", [first, Literal(math.log2(math.e))], dtype)
        return apply(asm, "quick_exp2", [exponent], dtype)
    if kind in EXACT:
        return EXACT[kind](asm, first)
    if kind == "overflow_f16":
        fits = apply(asm, "lt", [apply(asm, "abs", [first], dtype), Literal(dtypes.F16_OVERFLOW)], dtype)
        infinite = apply(asm, "mul", [first, Literal(math.inf)], dtype)
        return apply(asm, "select", [fits, first, infinite], dtype)
    if kind == "abs" and dtype.kind == "unsigned":
        return first
    if kind in ("min", "max") and dtype is dtypes.f64:
        has_nan = asm.value("p", "setp.nan.f64", first, *rest)
        extreme = asm.value("d", f"{kind}.f64", first, *rest)
        return _select(asm, has_nan, Literal(math.nan), extreme, dtype)
    opcode = (_FLOAT if dtype.is_float else _INTEGER)[kind]
    types = {"t": number_type(dtype), "s": f"s{dtype.bits}", "u": f"u{dtype.bits}", "b": bits_type(dtype)}
    return asm.value(class_of(dtype), opcode.format(**types), first, *rest)


def _negated(kind: str, elements: Sequence[Element]) -> Element | None:
    """The operand of an operation that only changes its sign."""
    match kind, *elements:
        case ("neg", x) | ("sub", Literal(0), x):
            return x
        case ("mul", x, Literal(-1 | 0xFFFFFFFF)) | ("mul", Literal(-1 | 0xFFFFFFFF), x):
            return x
    return None


def _select(asm: Assembly, condition: str, yes: Element, no: Element, dtype: DType) -> Element:
    if dtype is dtypes.bool_:
        taken = asm.value("p", "and.pred", condition, register(asm, yes, dtype))
        other = asm.value("p", "and.pred", asm.value("p", "not.pred", condition), register(asm, no, dtype))
        return asm.value("p", "or.pred", taken, other)
    choices = (operand(asm, choice, dtype) for choice in (yes, no))
    return in_register(asm.value(class_of(dtype), f"selp.{bits_type(dtype)}", *choices, condition), dtype)


def _as_offset(asm: Assembly, element: Element, dtype: DType) -> Offset:
    return element if isinstance(element, Offset) else Offset(register(asm, element, dtype), 0)


def _on_offsets(asm: Assembly, kind: str, elements: Sequence[Element], dtype: DType) -> Offset | None:
    """Sums and multiples of positions work on the base once, and on the constants at compile time."""
    if kind not in ("add", "sub", "mul") or not any(isinstance(x, Offset) for x in elements):
        return None
    a, b = (_as_offset(asm, element, dtype) for element in elements)
    if kind != "mul":
        delta = a.delta + b.delta if kind == "add" else a.delta - b.delta
    elif factors := [x.number for x in elements if isinstance(x, Literal)]:
        delta = (a.delta + b.delta) * int(factors[0])
    else:
        return None
    if abs(delta) > _LARGEST_DELTA:
        return None
    return Offset(
        asm.value(class_of(dtype), _INTEGER[kind].format(t=number_type(dtype)), a.base, b.base), delta
    )


def compare_without_wrap(asm: Assembly, kind: str, elements: Sequence[Element], dtype: DType) -> Element:
    """`a + c < b + d` as `b - a > c - d`: the difference is shared, and the constant is an immediate."""
    if not any(isinstance(element, Offset) for element in elements):
        return apply(asm, kind, elements, dtype)
    a, b = (_as_offset(asm, element, dtype) for element in elements)
    gap = asm.value(class_of(dtype), f"sub.s{dtype.bits}", b.base, a.base)
    return asm.value("p", f"setp.{_MIRRORED[kind]}.s{dtype.bits}", gap, a.delta - b.delta)


def _divide(asm: Assembly, kind: str, a: str, b: str, dtype: DType) -> Element:
    """The hardware rounds towards zero, and leaves division by zero open."""

    def do(kind: str, *elements: Element) -> Element:
        return apply(asm, kind, elements, dtype)

    def logic(kind: str, *elements: Element) -> Element:
        return apply(asm, kind, elements, dtypes.bool_)

    zero, one = Literal(0), Literal(1)
    by_zero = do("eq", b, zero)
    divisor = register(asm, do("select", by_zero, one, b), dtype)
    quotient = asm.value(class_of(dtype), f"div.{number_type(dtype)}", a, divisor)
    remainder = do("sub", a, do("mul", quotient, divisor))
    inexact = do("ne", remainder, zero)
    negative = do("lt", do("xor", remainder, b), zero)  # never, for an unsigned type
    needs_a_step = logic("and", inexact, logic("not", negative) if kind == "cdiv" else negative)
    truncated, step = (remainder, b) if kind == "mod" else (quotient, one)
    stepped = do("sub" if kind == "floordiv" else "add", truncated, step)
    return do("select", by_zero, zero, do("select", needs_a_step, stepped, truncated))


def _shift(asm: Assembly, kind: str, value: str, amount: Element, dtype: DType) -> Element:
    """PTX takes 32 bits of amount, and shifts everything out from the width on."""
    if isinstance(amount, Literal):
        count = str(amount.number if 0 <= amount.number < 64 else 64)
    elif dtype.bits == 64:
        count = asm.value("r", "cvt.u32.u64", asm.value("d", "min.u64", register(asm, amount, dtype), 64))
    else:
        count = register(asm, amount, dtype)
    opcode = f"shl.{bits_type(dtype)}" if kind == "shl" else f"shr.{number_type(dtype)}"
    return asm.value(class_of(dtype), opcode, value, count)
