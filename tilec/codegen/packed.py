"""Instructions on all the narrow elements of a register at once: decoding, sums and products.

A decoder is asked for one element, but decodes its neighbours too. `Assembly.value` lets them share the work.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilec import dtypes
from tilec.codegen.assembly import Assembly
from tilec.codegen.elements import Part
from tilec.dtypes import DType
from tilec.hardware.targets import Target

FP8_PAIRS = {dtypes.f8e4m3: "e4m3x2", dtypes.f8e5m2: "e5m2x2"}
_FP4_SIZES = np.arange(8, dtype=np.uint8).view(dtypes.f4e2m1.numpy)


def permute(asm: Assembly, first: str | int, second: str | int, selector: str | int) -> str:
    """Each of the selector's low four nibbles picks one of the eight bytes."""
    return asm.value(
        "r", "prmt.b32", *(hex(x) if isinstance(x, int) else x for x in (first, second, selector))
    )


def _look_up(asm: Assembly, table: np.ndarray, selector: str) -> str:
    """Four of a table's eight bytes."""
    low, high = np.ascontiguousarray(table).view("<u4").tolist()
    return permute(asm, kept_constant(asm, low), high, selector)


def kept_constant(asm: Assembly, word: int) -> str:
    """ptxas would make a constant again for every use. It does not see that this bit is always clear."""
    return _with_bits(asm, hex(word), asm.value("r", "mov.u32", "%lanemask_gt"), 1)


def _with_bits(asm: Assembly, word: str, other: str, mask: int) -> str:
    """`word | other & mask`."""
    return asm.value("r", "lop3.b32", word, other, hex(mask), hex(0xF0 | 0xCC & 0xAA))


def decode_fp4(asm: Assembly, element: Part, result: DType) -> Part:
    """To f16 or bf16. Three bits of each element select its bytes from a table of eight, four at a time."""
    word, (half, within) = element.word, divmod(element.shift, 16)
    tables = _FP4_SIZES.astype(result.numpy).view(np.uint8).reshape(8, 2).T
    sizes = asm.value("r", "and.b32", word, "0x77777777")
    sizes = asm.value("r", "shr.u32", sizes, 16) if half else sizes
    low, high = (_look_up(asm, table, sizes) if table.any() else 0 for table in tables)
    signs = permute(asm, asm.value("r", "shl.b32", word, 4), word, 0x7362 if half else 0x5140)
    high = _with_bits(asm, str(high), signs, 0x80808080)
    return Part(permute(asm, low, high, 0x7362 if within >= 8 else 0x5140), within % 8 * 4)


def decode_fp8(asm: Assembly, element: Part, source: DType, target: Target) -> Part:
    """To f16, whose fields these are but for their widths; so subnormals need no care."""
    half, within = divmod(element.shift, 16)
    if target.has_fp8 and source is dtypes.f8e4m3:
        packed = asm.half(element.word, half)
        return Part(asm.value("r", f"cvt.rn.f16x2.{FP8_PAIRS[source]}", packed), 2 * within)
    pair = permute(asm, 0, element.word, 0x7060 if half else 0x5040)
    if source is dtypes.f8e4m3:
        sizes = asm.value("r", "shr.u32", asm.value("r", "and.b32", pair, "0x7f007f00"), 1)
        # Only NaN, with all seven bits set, carries into the top bit of the exponent.
        sizes = _with_bits(asm, sizes, asm.value("r", "add.u32", sizes, "0x00800080"), 0x40004000)
        rebias = asm.value("r", "mov.b32", "0x5c005c00")  # 2⁸: the exponent's bias is 7 where f16's is 15
        pair = multiply(asm, _with_bits(asm, sizes, pair, 0x80008000), rebias, dtypes.f16)
    return Part(pair, 2 * within)


def decode_byte(asm: Assembly, element: Part, source: DType, result: DType) -> Part:
    """An i8 or a u8 to f16 or bf16, exactly, as the low bits of a float. A signed one moves up by 128."""
    half, within = divmod(element.shift, 16)
    is_signed, selector = source.kind == "signed", 0x4342 if half else 0x4140
    word = asm.value("r", "xor.b32", element.word, "0x80808080") if is_signed else element.word
    if result is dtypes.f16:  # 1024 + x
        bias = asm.value("r", "mov.b32", "0xe480e480" if is_signed else "0xe400e400")
        return Part(add(asm, permute(asm, word, 0x64, selector), bias, result), 2 * within)
    # Only the least bf16 have eight bits of equal steps: x · 2⁻¹³³. That takes two factors, 2¹²⁷ and 64.
    first, second, bias = (
        asm.value("r", "mov.b32", x) for x in ("0x7f007f00", "0x42804280", "0xc300c300" if is_signed else 0)
    )
    normal = multiply(asm, permute(asm, word, 0, selector), first, result)
    return Part(asm.value("r", "fma.rn.bf16x2", normal, second, bias), 2 * within)


def multiply(asm: Assembly, first: str, second: str, dtype: DType) -> str:
    if dtype is dtypes.f16:
        return asm.value("r", "mul.rn.f16x2", first, second)
    # sm_80 has no plain product of bf16. Adding -0 changes nothing.
    return asm.value("r", "fma.rn.bf16x2", first, second, asm.value("r", "mov.b32", "0x80008000"))


def add(asm: Assembly, first: str, second: str, dtype: DType) -> str:
    if dtype is dtypes.f16:
        return asm.value("r", "add.rn.f16x2", first, second)
    # sm_80 has no plain sum of bf16, so one term is multiplied by 1.
    return asm.value("r", "fma.rn.bf16x2", first, asm.value("r", "mov.b32", "0x3f803f80"), second)


def subtract(asm: Assembly, first: str, second: str, dtype: DType) -> str:
    if dtype is dtypes.f16:
        return asm.value("r", "sub.rn.f16x2", first, second)
    return asm.value("r", "fma.rn.bf16x2", second, asm.value("r", "mov.b32", "0xbf80bf80"), first)


def multiply_add(asm: Assembly, first: str, second: str, third: str, dtype: DType) -> str:
    return asm.value("r", f"fma.rn.{dtype}x2", first, second, third)


ARITHMETIC: dict[str, Callable[..., str]] = {
    "add": add,
    "sub": subtract,
    "mul": multiply,
    "fma": multiply_add,
}


def dot_fp4(asm: Assembly, first: str, second: str) -> str:
    """Twice an f4e2m1 is an integer, so `dp4a` can multiply them.

    A nibble that selects from the table of sizes gives 0 if its top bit is set. With each product's sign
    there, one look-up finds the sizes of the positive terms, and one with the signs flipped the others.
    """
    table = (_FP4_SIZES.astype(np.float32) * 2).astype(np.uint8)

    def sizes(word: str) -> list[str]:
        return [_look_up(asm, table, half) for half in (word, asm.value("r", "shr.u32", word, 16))]

    factors, sums = sizes(asm.value("r", "and.b32", second, "0x77777777")), []
    for flip in (0, 0xFF):
        signed = asm.value("r", "lop3.b32", first, second, "0x88888888", hex(0xF0 ^ (0xCC ^ flip) & 0xAA))
        total = 0
        for four, others in zip(sizes(signed), factors):
            total = asm.value("r", "dp4a.u32.u32", four, others, total)
        sums.append(total)
    return asm.value("r", "sub.s32", *sums)
