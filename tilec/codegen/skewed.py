"""Accesses to one row that `skew-rows` has shifted.

A run may be misaligned, though all by the same amount, and at the row's ends only part of it may be valid.
"""

from __future__ import annotations

from tilec.analysis.accesses import contiguous_axis
from tilec.codegen.assembly import address
from tilec.codegen.elements import Element, LocalIndex, Transfer, from_words, to_words
from tilec.codegen.places import Places
from tilec.dialects.types import tensor_of

Run = tuple[LocalIndex, ...]
_WORD = 4


class _Row:
    def __init__(self, places: Places) -> None:
        self.places, self.asm, self.op = places, places.asm, places.op
        self.axis = contiguous_axis(self.op) or 0
        self.positions, self.dtype = places.positions[self.axis], places.transfer.dtype
        self.runs = [tuple(run) for run in places.runs()]
        self.low_bits = self.asm.value("r", "cvt.u32.u64", places.origin)
        self.is_aligned = self.asm.has_none_of(self.low_bits, places.transfer.count * self.dtype.bytes - 1)

    def guard(self, index: LocalIndex) -> str | None:
        out, guard, position = self.places.out, self.places.guard(index), self.positions[index[self.axis]]
        start = self.op.starts[self.op.axes.data.index(self.axis)]
        if position + out.bounds(start).low >= 0:
            return guard
        own = out.thread_position(self.places.layout, self.axis)
        first = self.asm.value("r", "add.s32", own, out.low_word(start))
        return self.asm.both(guard, self.asm.value("p", "setp.ge.s32", first, -position))

    def is_amid(self, run: Run) -> bool:
        """Whether every thread's is valid, with a word's worth on either side."""
        assert self.op.skewed is not None
        margin, length = _WORD // self.dtype.bytes, self.places.out.bounds(self.op.lengths[self.axis]).low
        last = self.places.layout.farthest(self.axis, run[-1][self.axis])
        return self.positions[run[0][self.axis]] >= self.op.skewed.data + margin and last + margin < length


def load(places: Places) -> dict[LocalIndex, Element]:
    row, asm, transfer = _Row(places), places.asm, places.transfer
    has_words = transfer.count * row.dtype.bytes >= _WORD
    amid = {run: transfer.new_words(asm) for run in row.runs if has_words and row.is_amid(run)}
    loaded: dict[LocalIndex, Element] = {}
    for index in (index for run in row.runs if run not in amid for index in run):
        words = places.load([index], places.address(index), row.guard(index))
        loaded[index] = from_words(asm, words, row.dtype, 1)[0]
    # A vector that all rows share is aligned for few of them, which is not worth a branch.
    if len(tensor_of(places.op.base).shape) == 1:
        _load_by_words(row, amid)
    else:
        misaligned, done = asm.new_label("misaligned"), asm.new_label("loaded")
        asm.emit("bra.uni", misaligned, guard=f"!{row.is_aligned}")
        for run, words in amid.items():
            asm.emit(f"{places.load_opcode}.{transfer.suffix}", transfer.data(words), places.address(run[0]))
        asm.emit("bra.uni", done)
        asm.mark(misaligned)
        _load_by_words(row, amid)
        asm.mark(done)
    for run, words in amid.items():
        loaded |= zip(run, from_words(asm, words, row.dtype, len(run)))
    return loaded


def _load_by_words(row: _Row, amid: dict[Run, list[str]]) -> None:
    """The aligned words that a run lies in, shifted."""
    asm, opcode = row.asm, f"{row.places.load_opcode}.b32"
    start = asm.value("d", "and.b64", row.places.origin, -_WORD)
    fits = asm.has_none_of(row.low_bits, _WORD - 1)
    shift = asm.value("r", "and.b32", row.low_bits, _WORD - 1)
    selector = asm.value("r", "mad.lo.u32", shift, "0x1111", "0x3210")
    for run, words in amid.items():
        offset = row.positions[run[0][row.axis]] * row.dtype.bytes
        parts = [asm.fresh("r", opcode, address(start, offset + _WORD * i)) for i in range(len(words))]
        parts.append(asm.fresh("r", "mov.b32", 0))
        if row.dtype.bytes < _WORD:
            asm.emit(opcode, parts[-1], address(start, offset + _WORD * len(words)), guard=f"!{fits}")
        for word, low, high in zip(words, parts, parts[1:]):
            asm.emit("prmt.b32", word, low, high, selector)


def store(places: Places) -> None:
    row, asm, transfer = _Row(places), places.asm, places.transfer
    value, single = places.out[places.op.value], Transfer(row.dtype, 1)
    packed = {run: to_words(asm, [value[index] for index in run], row.dtype) for run in row.runs}

    def whole(run: Run) -> str:
        return asm.both(row.is_aligned, asm.both(row.guard(run[0]), row.guard(run[-1]))) or row.is_aligned

    def store_the_rest_of(run: Run) -> None:
        is_left = asm.value("p", "not.pred", whole(run))
        for index, element in zip(run, from_words(asm, packed[run], row.dtype, len(run))):
            (word,), guard = to_words(asm, [element], row.dtype), asm.both(is_left, row.guard(index))
            asm.emit(f"st.global.{single.suffix}", places.address(index), word, guard=guard)

    for run, words in packed.items():
        where = places.address(run[0])
        asm.emit(f"st.global.{transfer.suffix}", where, transfer.data(words), guard=whole(run))
        if not row.is_amid(run):
            store_the_rest_of(run)
    done = asm.new_label("stored")
    asm.emit("bra.uni", done, guard=row.is_aligned)
    for run in filter(row.is_amid, packed):
        store_the_rest_of(run)
    asm.mark(done)
