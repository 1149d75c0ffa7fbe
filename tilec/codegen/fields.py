"""Bit fields of words, two at a time, into the halves of a register."""

from __future__ import annotations

from collections.abc import Sequence

from tilec import dtypes
from tilec.codegen.assembly import Assembly, address
from tilec.codegen.elements import Element, Literal, Part, Unread, register
from tilec.codegen.packed import kept_constant, permute
from tilec.dtypes import DType

_BOTH = 0x10001


def two_fields(
    asm: Assembly,
    sources: Sequence[Element],
    dtype: DType,
    amounts: Sequence[Element],
    mask: int,
    pattern: int,
    step: int,
    are_nibbles: bool,
) -> str:
    """`word >> amount & mask ^ pattern` of each. `step` divides the amounts.

    `are_nibbles` says that the first amount is a byte's, and the second 4 more.
    """
    if are_nibbles and isinstance(word := sources[0], Unread) and word == sources[1]:
        place = asm.value(
            "r", "add.u32", word.pointer, _selector(asm, amounts[0], 1, 0) if dtype.bits > 8 else 0
        )
        return _masked(
            asm, _spread(asm, asm.fresh("r", "ld.shared.u8", address(place, word.offset))), mask, pattern
        )
    words = [x if isinstance(x, Part) else Part(register(asm, x, dtype), 0) for x in sources]
    # A field that starts at a multiple of its length lies within one byte.
    is_in_a_byte = mask.bit_length() <= 8 and step % (1 << (mask.bit_length() - 1).bit_length()) == 0
    if are_nibbles and words[0] == words[1] and words[0].shift % 8 == 0:
        byte = permute(asm, words[0].word, 0, _selector(asm, amounts[0], 1, 0x4440 + words[0].shift // 8))
        pair = _spread(asm, byte)
    elif amounts[0] == amounts[1] and words == [Part(words[0].word, 0), Part(words[0].word, 16)]:
        pair = _shifted(asm, words[0].word, amounts[0])
    elif is_in_a_byte and amounts[0] == amounts[1] and not any(word.shift % 8 for word in words):
        first = words[0].shift // 8 + (4 + words[1].shift // 8 << 8)
        pair = permute(asm, words[0].word, words[1].word, _selector(asm, amounts[0], 0x101, first))
        if isinstance(amounts[0], Literal):
            pair = _shifted(asm, pair, Literal(amounts[0].number % 8))
        elif step % 8:
            pair = _shifted(asm, pair, asm.value("r", "and.b32", register(asm, amounts[0], dtypes.i32), 7))
    else:
        low, high = (
            _shifted(asm, register(asm, word, dtypes.i32), amount) for word, amount in zip(words, amounts)
        )
        pair = permute(asm, low, high, 0x5410)
    return _masked(asm, pair, mask, pattern)


def _spread(asm: Assembly, byte: str) -> str:
    """Its high half is then at bit 16 too."""
    return asm.value("r", "mul.lo.u32", byte, 0x1001)


def _masked(asm: Assembly, pair: str, mask: int, pattern: int) -> str:
    kept = kept_constant(asm, pattern * _BOTH)
    return asm.value("r", "lop3.b32", pair, hex(mask * _BOTH), kept, hex(0xF0 & 0xCC ^ 0xAA))


def _selector(asm: Assembly, amount: Element, places: int, first: int) -> str | int:
    """For `permute`: `first`, with the number of the amount's byte added at these places."""
    if isinstance(amount, Literal):
        return first + int(amount.number) // 8 * places
    byte = asm.value("r", "shr.u32", register(asm, amount, dtypes.i32), 3)
    return asm.value("r", "mad.lo.u32", byte, places, first)


def _shifted(asm: Assembly, word: str, amount: Element) -> str:
    if isinstance(amount, Literal):
        return asm.value("r", "shr.u32", word, int(amount.number)) if amount.number else word
    return asm.value("r", "shr.u32", word, register(asm, amount, dtypes.i32))
