"""Accesses to rows that `skew-rows` has reordered: runs in the body, and single elements after it.

Unless the access is `aligned`, a row's runs may all be misaligned by some amount.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilec.analysis.accesses import contiguous_axis
from tilec.codegen.assembly import address
from tilec.codegen.elements import Element, LocalIndex, Transfer, from_words, to_words, with_entry
from tilec.codegen.places import Places
from tilec.cost import tunables
from tilec.dialects.types import tensor_of

_WORD = 4


class _Run(NamedTuple):
    indices: list[LocalIndex]
    offset: int  # in bytes, from the thread's first run of the row
    guard: str | None


def _split(places: Places) -> tuple[list[tuple[str, list[_Run]]], list[LocalIndex]]:
    """The body of each of a thread's rows, with its address; and the rest."""
    assert places.op.body is not None
    axis, rows, rest = contiguous_axis(places.op) or 0, dict[LocalIndex, list[_Run]](), []
    is_wide = places.transfer.count * places.transfer.dtype.bytes >= _WORD
    for run in places.runs():
        if is_wide and places.layout.farthest(axis, run[-1][axis]) < places.op.body.data:
            offset = places.positions[axis][run[0][axis]] * places.transfer.dtype.bytes
            rows.setdefault(with_entry(run[0], axis, 0), []).append(_Run(run, offset, places.guard(run[0])))
        else:
            rest += run
    return [(places.pointer(first), runs) for first, runs in rows.items()], rest


def _if_aligned_or_not(places: Places, pointer: str) -> Iterator[bool]:
    """Gives the cases that need code, and puts each on its side of a branch."""
    asm, size = places.asm, places.transfer.count * places.transfer.dtype.bytes
    if places.op.aligned:
        yield True
        return
    misaligned, done = asm.new_label("misaligned"), asm.new_label("moved")
    asm.emit("bra", misaligned, guard=f"!{asm.has_none_of(asm.value('r', 'cvt.u32.u64', pointer), size - 1)}")
    yield True
    asm.emit("bra", done)
    asm.mark(misaligned)
    yield False
    asm.mark(done)


def load(places: Places) -> Callable[[LocalIndex], Element]:
    asm, transfer, loaded = places.asm, places.transfer, dict[LocalIndex, Element]()
    rows, rest = _split(places)
    for index in rest:
        words = places.load([index], places.address(index), places.guard(index))
        (loaded[index],) = from_words(asm, words, transfer.dtype, 1)
    # A vector that all rows share is aligned for few of them, which is not worth a branch.
    is_shared = len(tensor_of(places.op.base).shape) == 1 and not places.op.aligned
    late = rows if is_shared and places.op.base not in places.out.written else []
    for pointer, runs in [] if late else rows:
        results = [transfer.new_words(asm) for _ in runs]
        for is_aligned in _if_aligned_or_not(places, pointer):
            for run, result in zip(runs, results):
                if is_aligned:
                    words = places.load(run.indices, address(pointer, run.offset), run.guard)
                else:
                    words = _shifted(places, pointer, _pieces_around(places, pointer, run))
                for name, word in zip(result, words):
                    asm.emit("mov.b32", name, word)
        for run, result in zip(runs, results):
            loaded |= zip(run.indices, from_words(asm, result, transfer.dtype, transfer.count))
    return _just_in_time(places, [(pointer, run) for pointer, runs in late for run in runs], loaded)


def _just_in_time(
    places: Places, runs: Sequence[tuple[str, _Run]], loaded: dict[LocalIndex, Element]
) -> Callable[[LocalIndex], Element]:
    """Loads each run a little before its use. ptxas would load all at once, and need their registers."""
    numbers = {index: number for number, (_, run) in enumerate(runs) for index in run.indices}
    pieces: list[list[str]] = []
    places.load_opcode = "ld.global"  # which stays behind the stores before it

    def make(index: LocalIndex) -> Element:
        if index not in loaded:
            number, transfer = numbers[index], places.transfer
            wanted = runs[len(pieces) : number + 2 + int(number * tunables.SHIFTED_RUNS_FREED)]
            pieces.extend(_pieces_around(places, *run) for run in wanted)
            words = _shifted(places, runs[number][0], pieces[number])
            loaded.update(
                zip(runs[number][1].indices, from_words(places.asm, words, transfer.dtype, transfer.count))
            )
        return loaded[index]

    return make


def _piece_bytes(places: Places) -> int:
    """Wider pieces save loads, and cost selections and registers."""
    assert places.op.body is not None
    size = next(size for longest, size in tunables.SHIFTED_PIECE_BYTES if places.op.body.data <= longest)
    return min(places.transfer.count * places.transfer.dtype.bytes, size)


def _pieces_around(places: Places, pointer: str, run: _Run) -> list[str]:
    """The words of the aligned pieces that a run lies in."""
    size = _piece_bytes(places)
    start, count = places.asm.value("d", "and.b64", pointer, -size), size // places.transfer.dtype.bytes
    offsets = range(run.offset, run.offset + (len(run.indices) // count + 1) * size, size)
    return [
        word for at in offsets for word in places.load(run.indices[:count], address(start, at), run.guard)
    ]


def _shifted(places: Places, pointer: str, words: Sequence[str]) -> list[str]:
    """A run from the pieces around it. Each bit of its distance from their start is a round of selections."""
    asm, count, low_bits = places.asm, places.transfer.words, places.asm.value("r", "cvt.u32.u64", pointer)
    step = _piece_bytes(places) // _WORD
    while step := step // 2:
        stays, pairs = asm.has_none_of(low_bits, step * _WORD), zip(words[: count + step], words[step:])
        words = [asm.value("r", "selp.b32", own, later, stays) for own, later in pairs]
    if places.transfer.dtype.bytes == _WORD:
        return list(words[:count])
    selector = asm.value(
        "r", "mad.lo.u32", asm.value("r", "and.b32", low_bits, _WORD - 1), "0x1111", "0x3210"
    )
    return [
        asm.value("r", "prmt.b32", low, high, selector)
        for low, high in itertools.pairwise(words[: count + 1])
    ]


def store(places: Places) -> None:
    asm, transfer, value = places.asm, places.transfer, places.out[places.op.value]
    rows, rest = _split(places)

    def put(elements: Sequence[Element], where: str, guard: str | None) -> None:
        moved, words = Transfer(transfer.dtype, len(elements)), to_words(asm, elements, transfer.dtype)
        places.store(moved, where, words, guard)

    for pointer, runs in rows:
        for run in runs:
            elements = [value[index] for index in run.indices]
            for is_aligned in _if_aligned_or_not(places, pointer):
                for i, piece in enumerate([elements] if is_aligned else [[x] for x in elements]):
                    put(piece, address(pointer, run.offset + i * transfer.dtype.bytes), run.guard)
    for index in rest:
        put([value[index]], places.address(index), places.guard(index))
