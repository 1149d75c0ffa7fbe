"""One thread's share of a value, and how its elements sit in registers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilec import dtypes
from tilec.codegen.assembly import Assembly, RegisterClass, address, vector
from tilec.dtypes import DType
from tilec.reference.elementwise import typed


class Literal(NamedTuple):
    number: int | float


class Part(NamedTuple):
    """A 4-, 8- or 16-bit element in a 32-bit register. Parts stay packed for as long as they can."""

    word: str
    shift: int


class Offset(NamedTuple):
    """`base + delta`, not added up yet: a thread's positions differ only by constants."""

    base: str
    delta: int
    exact: bool = False  # the sum is known not to wrap


class Unread(NamedTuple):
    """A word that is still in shared memory, at `pointer + offset`. Only a `field` takes one."""

    pointer: str
    offset: int


Element = str | Literal | Part | Offset | Unread  # a string names a register
LocalIndex = tuple[int, ...]
Source = tuple["Fragment", Callable[[LocalIndex], LocalIndex]]  # and which of its elements an index reads

_MAX_RECURSION = 40


class Fragment:
    """A thread's elements, each made when it is first wanted.

    A chain of elementwise operations therefore runs an element at a time, as its consumer asks, and its
    intermediate tiles never exist whole.
    """

    def __init__(
        self, shape: LocalIndex, make: Callable[[LocalIndex], Element], sources: Sequence[Source] = ()
    ) -> None:
        self.shape, self._make = shape, make
        self._depth: int = 1 + max((fragment._depth for fragment, _ in sources), default=0)
        self._deep_sources = [source for source in sources if source[0]._depth > _MAX_RECURSION]
        self._made: dict[LocalIndex, Element] = {}

    @staticmethod
    def of(shape: LocalIndex, elements: Sequence[Element]) -> Fragment:
        """From its elements in row-major order."""
        return Fragment(shape, dict(zip(local_indices(shape), elements, strict=True)).__getitem__)

    def __getitem__(self, index: LocalIndex) -> Element:
        """The element at an index into this fragment, or into one that it broadcasts to."""
        index = self._own(index)
        # `make` recurses into its sources, so those at the end of a long chain are made first, by this loop.
        pending: list[tuple[Fragment, LocalIndex]] = [(self, index)]
        while index not in self._made:
            fragment, at = pending[-1]
            for source, locate in fragment._deep_sources:
                if (wanted := source._own(locate(at))) not in source._made:
                    pending.append((source, wanted))
                    break
            else:
                fragment._made[at] = fragment._make(at)
                pending.pop()
        return self._made[index]

    def _own(self, index: LocalIndex) -> LocalIndex:
        return tuple(i if extent > 1 else 0 for i, extent in zip(index, self.shape))

    def elements(self) -> list[Element]:
        return [self[index] for index in local_indices(self.shape)]


def local_indices(shape: LocalIndex) -> Iterator[LocalIndex]:
    return itertools.product(*map(range, shape))


def with_entry(index: LocalIndex, axis: int, entry: int) -> LocalIndex:
    return (*index[:axis], entry, *index[axis + 1 :])


def runs(shape: LocalIndex, axis: int, length: int) -> Iterator[list[LocalIndex]]:
    """All indices, in runs of `length` along an axis."""
    for index in local_indices(shape):
        if length == 1:
            yield [index]
        elif index[axis] % length == 0:
            yield [with_entry(index, axis, index[axis] + i) for i in range(length)]


def in_runs(
    axis: int, length: int, make_run: Callable[[Sequence[LocalIndex]], Sequence[Element]]
) -> Callable[[LocalIndex], Element]:
    """Makes a whole run of neighbours along an axis, when the first of its elements is wanted."""

    @functools.cache
    def run_from(first: LocalIndex) -> Sequence[Element]:
        return make_run([with_entry(first, axis, first[axis] + i) for i in range(length)])

    def make(index: LocalIndex) -> Element:
        within = index[axis] % length
        return run_from(with_entry(index, axis, index[axis] - within))[within]

    return make


def class_of(dtype: DType) -> RegisterClass:
    return "p" if dtype is dtypes.bool_ else "d" if dtype.bits == 64 else "r"


def bits_type(dtype: DType) -> str:
    return "pred" if dtype is dtypes.bool_ else "b64" if dtype.bits == 64 else "b32"


def number_type(dtype: DType) -> str:
    """PTX's name for an arithmetic type."""
    return f"{ {'float': 'f', 'signed': 's', 'unsigned': 'u'}[dtype.kind] }{dtype.bits}"


def _literal_text(number: int | float, dtype: DType) -> str:
    if not dtype.is_float:
        return str(number) if abs(number) < 1 << 31 else hex(int(number) & ((1 << dtype.bits) - 1))
    bits = int.from_bytes(typed(number, dtype).tobytes(), "little")
    return f"0d{bits:016X}" if dtype.bits == 64 else f"0f{bits:08X}" if dtype.bits == 32 else hex(bits)


def register(asm: Assembly, element: Element, dtype: DType) -> str:
    """A register with the element in its low bits; a narrow one's other bits are anything."""
    match element:
        case Literal(number) if dtype is dtypes.bool_:
            return asm.value("p", "setp.ne.u32", asm.value("r", "mov.b32", int(number)), 0)
        case Literal(number):
            return asm.value(class_of(dtype), f"mov.{bits_type(dtype)}", _literal_text(number, dtype))
        case Part(word, shift):
            return asm.value("r", "shr.u32", word, shift) if shift else word
        case Offset(base, delta):
            return asm.value(class_of(dtype), f"add.s{dtype.bits}", base, delta) if delta else base
        case Unread(pointer, offset):
            return asm.fresh("r", f"ld.shared.u{dtype.bits}", address(pointer, offset))
    return element


def operand(asm: Assembly, element: Element, dtype: DType) -> str:
    """A register, or an immediate."""
    if isinstance(element, Literal) and dtype is not dtypes.bool_:
        return _literal_text(element.number, dtype)
    return register(asm, element, dtype)


def copy_of(asm: Assembly, source: str | int, dtype: DType) -> str:
    """A new register, which may be assigned to."""
    return asm.fresh(class_of(dtype), f"mov.{bits_type(dtype)}", source)


def in_register(name: str, dtype: DType) -> Element:
    """The inverse of `register`."""
    return Part(name, 0) if 4 <= dtype.bits < 32 else name


def to_words(asm: Assembly, elements: Sequence[Element], dtype: DType) -> list[str]:
    """Registers that hold the elements as memory would. In shared memory, an f4e2m1 has a byte of its own."""
    if dtype.bits >= 32:
        return [register(asm, element, dtype) for element in elements]
    if (
        dtype.bits in (8, 16)
        and isinstance(fill := elements[0], Literal)
        and len({*map(repr, elements)}) == 1
    ):
        word = int.from_bytes(typed(fill.number, dtype).tobytes() * (4 // dtype.bytes), "little")
        return [asm.value("r", "mov.b32", hex(word))] * -(-len(elements) * dtype.bytes // 4)
    if dtype is dtypes.bool_:
        elements = [asm.value("r", "selp.b32", 1, 0, register(asm, x, dtype)) for x in elements]
    parts = [
        x
        if isinstance(x, Part) and x.shift % 8 == 0
        else Part(register(asm, x, dtypes.u8 if dtype.bits == 1 else dtype), 0)
        for x in elements
    ]
    count = 4 // dtype.bytes
    return [_pack(asm, parts[i : i + count], dtype.bytes) for i in range(0, len(parts), count)]


def _pack(asm: Assembly, parts: list[Part], size: int) -> str:
    word = parts[0].word
    if all(part == Part(word, 8 * size * i) for i, part in enumerate(parts)):
        return word
    if len(parts) == 1:
        return asm.value("r", "shr.u32", word, parts[0].shift)
    kept = [parts[0].shift // 8 + byte for byte in range(size)]
    for part in parts[1:]:
        sources = kept + [4 + part.shift // 8 + byte for byte in range(size)]
        selector = sum(source << (4 * position) for position, source in enumerate(sources))
        word = asm.value("r", "prmt.b32", word, part.word, hex(selector))
        kept = list(range(len(sources)))
    return word


def from_words(asm: Assembly, words: Sequence[str], dtype: DType, count: int) -> list[Element]:
    if dtype.bits >= 32:
        return list(words)
    parts = [Part(word, shift) for word in words for shift in range(0, 32, 8 * dtype.bytes)][:count]
    if dtype is not dtypes.bool_:
        return list(parts)
    flags = (asm.fresh("r", "and.b32", word, 0xFF << shift) for word, shift in parts)
    return [asm.fresh("p", "setp.ne.u32", flag, 0) for flag in flags]


@dataclass(frozen=True)
class Transfer:
    """One load or store of `count` neighbouring elements."""

    dtype: DType
    count: int

    @property
    def words(self) -> int:
        return self.count if self.dtype.bits >= 32 else -(-self.count * self.dtype.bytes // 4)

    def new_words(self, asm: Assembly) -> list[str]:
        return [asm.new("d" if self.dtype.bits == 64 else "r") for _ in range(self.words)]

    @property
    def suffix(self) -> str:
        bits = 8 * self.count * self.dtype.bytes
        if self.words == 1:
            return f"u{bits}" if bits < 32 else f"b{bits}"
        return f"v{self.words}.b{bits // self.words}"

    def data(self, words: Sequence[str]) -> str:
        return words[0] if self.words == 1 else vector(words)
