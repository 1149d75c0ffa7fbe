"""Integer, bit and predicate arithmetic."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilec.simulator.decoder import Decoder, define
from tilec.simulator.faults import Fault
from tilec.simulator.formats import INTEGERS, PRED, S32, S64, U8, U32, U64, UNSIGNED, bits_of, join, split
from tilec.simulator.program import Action
from tilec.simulator.warpgroup import Warpgroup

Binary = Callable[[np.ndarray, np.ndarray], np.ndarray]

_NUMBERS = ("u16", "u32", "u64", "s16", "s32", "s64")
_BITS = ("b16", "b32", "b64")
LOGIC: dict[str, np.ufunc] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
COMPARISONS: dict[str, Binary] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def _dtype(decoder: Decoder, names: tuple[str, ...]) -> np.dtype:
    return INTEGERS[decoder.choice(names)]


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # PTX truncates where NumPy floors. Division by zero does not trap, and gives all ones.
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(b == 0, ~np.zeros_like(a), np.fmod(a, b))


_BINARY: dict[str, Binary] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "div": _divide,
    "rem": _remainder,
}


@define(*_BINARY)
def _binary(decoder: Decoder) -> Action:
    dtype, function = _dtype(decoder, _NUMBERS), _BINARY[decoder.opcode]

    def saturating(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.clip(function(a.astype(S64), b), -(2**31), 2**31 - 1).astype(S32)

    saturates = decoder.opcode in ("add", "sub") and dtype == S32 and decoder.flag("sat")
    return decoder.elementwise(saturating if saturates else function, dtype, dtype, dtype)


@define("abs", "neg")
def _sign(decoder: Decoder) -> Action:
    dtype = _dtype(decoder, ("s16", "s32", "s64"))
    return decoder.elementwise(np.abs if decoder.opcode == "abs" else np.negative, dtype, dtype)


def _doubled(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _multiply_wide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a.astype(_doubled(a.dtype)) * b


def _multiply_high(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.itemsize == 8:
        return ((a.astype(object) * b.astype(object)) >> 64).astype(a.dtype)
    return (_multiply_wide(a, b) >> bits_of(a.dtype)).astype(a.dtype)


@define("mul", "mad")
def _multiply(decoder: Decoder) -> Action:
    products: dict[str, Binary] = {"lo": np.multiply, "hi": _multiply_high, "wide": _multiply_wide}
    half = decoder.choice(products)
    dtype, product = _dtype(decoder, _NUMBERS), products[half]
    if half == "wide" and dtype.itemsize == 8:
        raise Fault("`.wide` takes operands of 16 or 32 bits")
    result = _doubled(dtype) if half == "wide" else dtype
    if decoder.opcode == "mul":
        return decoder.elementwise(product, result, dtype, dtype)
    return decoder.elementwise(lambda a, b, c: product(a, b) + c, result, dtype, dtype, result)


@define(*LOGIC, "not")
def _logic(decoder: Decoder) -> Action:
    dtype = PRED if decoder.flag("pred") else _dtype(decoder, _BITS)
    if decoder.opcode == "not":
        return decoder.elementwise(np.invert, dtype, dtype)
    return decoder.elementwise(LOGIC[decoder.opcode], dtype, dtype, dtype)


@define("lop3")
def _three_way_logic(decoder: Decoder) -> Action:
    decoder.expect("b32")
    table = decoder.integer(decoder.operands(5)[4])

    def look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray, _: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return decoder.elementwise(look_up, U32, U32, U32, U32, U32)


@define("shl", "shr")
def _shift(decoder: Decoder) -> Action:
    # Like PTX, NumPy shifts everything out when the amount is the width or more.
    dtype = _dtype(decoder, _BITS if decoder.opcode == "shl" else _BITS + _NUMBERS)
    shift = np.left_shift if decoder.opcode == "shl" else np.right_shift

    def clamped(a: np.ndarray, amount: np.ndarray) -> np.ndarray:
        return shift(a, np.minimum(amount, 64).astype(dtype))

    return decoder.elementwise(shift if dtype == U32 else clamped, dtype, dtype, U32)


@define("shf")
def _funnel_shift(decoder: Decoder) -> Action:
    leftwards = decoder.choice(("l", "r")) == "l"
    wraps = decoder.choice(("wrap", "clamp")) == "wrap"
    decoder.expect("b32")

    def shift(low: np.ndarray, high: np.ndarray, amount: np.ndarray) -> np.ndarray:
        both = high.astype(U64) << 32 | low
        amount = amount & 31 if wraps else np.minimum(amount, 32)
        return (both << amount >> 32 if leftwards else both >> amount).astype(U32)

    return decoder.elementwise(shift, U32, U32, U32, U32)


def _low_ones(count: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return ~(~dtype.type(0) << count.astype(dtype))


@define("bfe")
def _extract_field(decoder: Decoder) -> Action:
    dtype = _dtype(decoder, ("u32", "u64", "s32", "s64"))

    def extract(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = (start & 255).astype(dtype), (length & 255).astype(dtype)
        shifted, mask = a >> start, _low_ones(length, dtype)
        if dtype.kind == "u":
            return shifted & mask
        is_negative = (length > 0) & (shifted >> (length - 1) & 1 == 1)
        return np.where(is_negative, shifted | ~mask, shifted & mask)

    return decoder.elementwise(extract, dtype, dtype, U32, U32)


@define("bfi")
def _insert_field(decoder: Decoder) -> Action:
    dtype = _dtype(decoder, ("b32", "b64"))

    def insert(field: np.ndarray, base: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start = (start & 255).astype(dtype)
        mask = _low_ones(length & 255, dtype) << start
        return base & ~mask | field << start & mask

    return decoder.elementwise(insert, dtype, dtype, dtype, U32, U32)


@define("prmt")
def _permute_bytes(decoder: Decoder) -> Action:
    decoder.expect("b32")
    nibbles = np.arange(0, 16, 4, dtype=U32)

    def permute(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
        choices = selector[:, None] >> nibbles
        chosen = np.take_along_axis(np.hstack([split(a, U8), split(b, U8)]), choices & 7, axis=1)
        return join(np.where(choices & 8, (chosen >> 7) * 255, chosen))

    return decoder.elementwise(permute, U32, U32, U32, U32)


@define("dp4a")
def _dot_bytes(decoder: Decoder) -> Action:
    first, second = (np.dtype("i1" if decoder.choice(("u32", "s32")) == "s32" else "u1") for _ in range(2))

    def dot(a: np.ndarray, b: np.ndarray, addend: np.ndarray) -> np.ndarray:
        products = split(a, U8).view(first).astype(np.int32) * split(b, U8).view(second)
        return products.sum(axis=1).astype(U32) + addend

    return decoder.elementwise(dot, U32, U32, U32, U32)


def _bit_length(a: np.ndarray) -> np.ndarray:
    for distance in (1, 2, 4, 8, 16, 32):
        a = a | a >> distance
    return np.bitwise_count(a).astype(U32)


@define("popc", "clz")
def _count_bits(decoder: Decoder) -> Action:
    dtype = _dtype(decoder, ("b32", "b64"))
    if decoder.opcode == "popc":
        return decoder.elementwise(lambda a: np.bitwise_count(a).astype(U32), U32, dtype)
    return decoder.elementwise(lambda a: bits_of(dtype) - _bit_length(a), U32, dtype)


@define("bfind")
def _find_leading_bit(decoder: Decoder) -> Action:
    as_shift = decoder.flag("shiftamt")
    dtype = _dtype(decoder, ("u32", "u64", "s32", "s64"))

    def find(a: np.ndarray) -> np.ndarray:
        length = _bit_length(np.where(a < 0, ~a, a).view(UNSIGNED[bits_of(dtype)]))
        return np.where((length > 0) & as_shift, bits_of(dtype) - length, length - 1)

    return decoder.elementwise(find, U32, dtype)


@define("brev")
def _reverse_bits(decoder: Decoder) -> Action:
    dtype = _dtype(decoder, ("b32", "b64"))

    def reverse(a: np.ndarray) -> np.ndarray:
        bits = np.unpackbits(split(a, U8), axis=1, bitorder="little")
        return join(np.packbits(bits[:, ::-1], axis=1, bitorder="little"))

    return decoder.elementwise(reverse, dtype, dtype)


@define("setp")
def _compare(decoder: Decoder) -> Action:
    relation = decoder.choice([*COMPARISONS, *_UNSIGNED_COMPARISONS])
    dtype = _dtype(decoder, _NUMBERS + _BITS)
    if relation in _UNSIGNED_COMPARISONS:
        relation, dtype = _UNSIGNED_COMPARISONS[relation], UNSIGNED[bits_of(dtype)]
    return set_predicates(decoder, COMPARISONS[relation], dtype)


def set_predicates(decoder: Decoder, compare: Binary, dtype: np.dtype) -> Action:
    """`setp p|q, a, b, c`: q gets the opposite of p, and both may be combined with c."""
    logic = decoder.option(LOGIC)
    operands = decoder.operands(4 if logic else 3)
    first, second = decoder.pair(operands[0])
    if not logic and second == "_":
        return decoder.elementwise(compare, PRED, dtype, dtype)
    write_first, write_second = decoder.writer(first, PRED), decoder.writer(second, PRED)
    a, b = (decoder.reader(operand, dtype) for operand in operands[1:3])
    combine, c = LOGIC[logic or "and"], decoder.reader(operands[3] if logic else "1", PRED)

    def set_both(group: Warpgroup, lanes: np.ndarray) -> None:
        holds, other = compare(a(group), b(group)), c(group)
        write_first(group, lanes, combine(holds, other))
        write_second(group, lanes, combine(~holds, other))

    return set_both
