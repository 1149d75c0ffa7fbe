"""The arithmetic that came with Ampere, spelled out for Turing: bf16, paired rounding, and `max.NaN`.

Emitters write the later instruction, and `Assembly` puts these in its place. Each gives the same bits, but
for an `fma` of bf16 whose product and sum are both inexact, which the emitters never ask for.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from tilec.codegen.assembly import Assembly, Operand, Substitute, vector

_NAN = "0x7fffffff"


def _rounded_to_bf16(asm: Assembly, value: Operand) -> str:
    """In the high half of a word. Just under half a step rounds to nearest; the kept bit tips a tie."""
    value = asm.fresh("r", "mov.b32", value)
    odd = asm.fresh("r", "bfe.u32", value, 16, 1)
    rounded = asm.fresh("r", "add.u32", asm.fresh("r", "add.u32", value, 0x7FFF), odd)
    return asm.fresh("r", "selp.b32", _NAN, rounded, asm.fresh("p", "setp.nan.f32", value, value))


def _to_bf16(asm: Assembly, value: Operand) -> str:
    return asm.halves("h", _rounded_to_bf16(asm, value))[1]


def _to_pair(half: str, asm: Assembly, high: Operand, low: Operand) -> str:
    if half == "bf16":
        return asm.fresh("r", "prmt.b32", *(_rounded_to_bf16(asm, x) for x in (low, high)), "0x7632")
    return asm.fresh("r", "mov.b32", vector([asm.fresh("h", "cvt.rn.f16.f32", x) for x in (low, high)]))


def _widened(half: str, asm: Assembly, word: Operand) -> list[str]:
    """The low element and the high one."""
    if half == "bf16":
        return [asm.fresh("r", "shl.b32", word, 16), asm.fresh("r", "and.b32", word, "0xffff0000")]
    return [asm.fresh("r", "cvt.f32.f16", x) for x in asm.halves("h", str(word))]


def _in_f32(opcode: str, half: str, asm: Assembly, *words: Operand) -> str:
    sides = zip(*[_widened(half, asm, word) for word in words])
    low, high = (asm.fresh("r", opcode, *operands) for operands in sides)
    return _to_pair(half, asm, high, low)


def _extreme(kind: str, asm: Assembly, first: Operand, second: Operand) -> str:
    found = asm.fresh("r", f"{kind}.f32", first, second)
    return asm.fresh("r", "selp.b32", _NAN, found, asm.fresh("p", "setp.nan.f32", first, second))


SUBSTITUTES: Mapping[str, Substitute] = {
    "cvt.rn.bf16.f32": _to_bf16,
    "fma.rn.bf16x2": partial(_in_f32, "fma.rn.f32", "bf16"),
    **{f"cvt.rn.{half}x2.f32": partial(_to_pair, half) for half in ("f16", "bf16")},
    **{f"{kind}.NaN.f32": partial(_extreme, kind) for kind in ("min", "max")},
    **{
        f"{kind}.NaN.{half}x2": partial(_in_f32, f"{kind}.NaN.f32", half)
        for kind in ("min", "max")
        for half in ("f16", "bf16")
    },
}
