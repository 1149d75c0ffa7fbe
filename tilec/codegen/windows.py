"""The taps of a stencil: a thread loads each aligned run that any of them touches, once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilec.abi import plan
from tilec.abi.variant import NARROW_LIMIT
from tilec.codegen.assembly import Operand, address
from tilec.codegen.cache_hints import caching_of
from tilec.codegen.elements import Element, Fragment, Transfer, from_words, local_indices, to_words
from tilec.codegen.emitter import Emitter, emit
from tilec.dialects import tile
from tilec.dialects.types import layout_of, tensor_of

Spot = tuple[int, ...]  # along each axis of the tensor, from the thread's own origin


class _Run(NamedTuple):
    transfer: Transfer
    words: list[str]
    spots: dict[int, Spot]  # of the elements that are wanted, by their places in the run


@emit.register
def _window(op: tile.WindowOp, out: Emitter) -> None:
    asm, layout = out.asm, layout_of(op.taps[0])
    lines = [
        (axis, [step * x for x in layout.register_positions(axis)] if axis >= 0 else [])
        for axis, step in zip(op.axes.data, op.steps.data)
    ]
    own = [
        [xs[local[axis]] if xs else 0 for axis, xs in lines] for local in local_indices(layout.local_shape)
    ]
    taps = {
        tap: [tuple(x + offset for x, offset in zip(spot, offsets)) for spot in own]
        for tap, offsets in zip(op.taps, op.tap_offsets)
        if tap.uses
    }
    runs = _runs(op, out, sorted({spot for spots in taps.values() for spot in spots}))
    if op.wide is None:
        _Reader(op, out, is_wide=True).read(runs)
    else:
        narrow, done = asm.new_label("narrow"), asm.new_label("done")
        asm.emit("bra.uni", narrow, guard=f"!{out.register(op.wide)}")
        _Reader(op, out, is_wide=True).read(runs)
        asm.emit("bra.uni", done)
        asm.mark(narrow)
        _Reader(op, out, is_wide=False).read(runs)
        asm.mark(done)
    loaded: dict[Spot, Element] = {}
    for transfer, words, spots in runs:
        elements = from_words(asm, words, transfer.dtype, transfer.count)
        loaded |= {spot: elements[place] for place, spot in spots.items()}
    for tap, spots in taps.items():
        out[tap] = Fragment.of(layout.local_shape, [loaded[spot] for spot in spots])


def _runs(op: tile.WindowOp, out: Emitter, spots: Sequence[Spot]) -> list[_Run]:
    """Each is the least aligned part of a vector that has all its wanted elements."""
    assert op.phase is not None, "assign-layouts has not run"
    tensor, along = tensor_of(op.base), op.run_axis
    unit = tensor.known.unit_axis or 0
    vectors: dict[tuple[int, ...], dict[int, Spot]] = {}
    for spot in spots:
        flat = op.phase.data + spot[unit] + (op.pitch.data * spot[along] if op.pitch else 0)
        number, place = divmod(flat, op.vector.data)
        vectors.setdefault((*spot[:along], *spot[unit + 1 :], number), {})[place] = spot
    runs = []
    for wanted in vectors.values():
        transfer = Transfer(tensor.dtype, 1 << (min(wanted) ^ max(wanted)).bit_length())
        places = {place % transfer.count: spot for place, spot in wanted.items()}
        runs.append(_Run(transfer, transfer.new_words(out.asm), places))
    return runs


class _Reader:
    def __init__(self, op: tile.WindowOp, out: Emitter, is_wide: bool) -> None:
        self.op, self.out, self.asm, self.is_wide = op, out, out.asm, is_wide
        self.layout, tensor, name = layout_of(op.taps[0]), tensor_of(op.base), out.host_name(op.base)
        self.dtype, known = tensor.dtype, {tensor.known.unit_axis: 1}
        self.clamped = set(op.clamped.data if op.clamped else ())
        if is_wide and op.wide is not None:
            known |= {op.run_axis: op.pitch.data} if op.pitch else {}
            self.clamped.discard(op.run_axis)
        self.strides: list[Operand] = [
            known[axis] * self.dtype.bytes if axis in known else out.long_parameter(plan.Stride(name, axis))
            for axis in range(len(tensor.shape))
        ]
        self.origin = out.long_parameter(plan.Address(name))
        for axis in sorted(set(range(len(tensor.shape))) - self.clamped):
            self.origin = self._advance(self.origin, axis, self._position(axis, 0))
        self.opcode = "ld.global" if out.overlaps else "ld.global.nc"  # as for any load
        self.caching = caching_of(op, out)

    def read(self, runs: Sequence[_Run]) -> None:
        asm, single = self.asm, Transfer(self.dtype, 1)
        for transfer, words, spots in runs:
            if self.is_wide:
                self._load(transfer, words, spots[min(spots)], min(spots))
                continue
            self._fill(transfer, words)
            for place, spot in spots.items():
                if self.dtype.bits >= 32:
                    self._load(single, [words[place]], spot)
                else:
                    number, shift = divmod(place * self.dtype.bits, 32)
                    self._load(single, part := single.new_words(asm), spot)
                    asm.emit("bfi.b32", words[number], *part, words[number], shift, self.dtype.bits)

    def _fill(self, transfer: Transfer, words: Sequence[str]) -> None:
        fills = to_words(self.asm, [self.out[self.op.fill][()]] * transfer.count, self.dtype)
        for word, fill in zip(words, fills):
            self.asm.emit("mov.b64" if self.dtype.bits == 64 else "mov.b32", word, fill)

    def _load(self, transfer: Transfer, words: Sequence[str], spot: Spot, place: int = 0) -> None:
        """The run that has this spot at this place."""
        pointer, immediate, guard = self.origin, -place * self.dtype.bytes, None
        for axis, (offset, stride) in enumerate(zip(spot, self.strides)):
            guard = self.asm.both(guard, self._is_inside(axis, offset))
            if axis in self.clamped:
                pointer = self._advance(pointer, axis, self._position(axis, offset))
            elif isinstance(stride, int):
                immediate += offset * stride
            elif offset:
                pointer = self.asm.value("d", "mad.lo.s64", stride, offset, pointer)
        if guard:
            self._fill(transfer, words)
        where = address(pointer, immediate)
        opcode = f"{self.opcode}{self.caching.qualifiers}.{transfer.suffix}"
        self.asm.emit(opcode, transfer.data(words), where, *self.caching.policy, guard=guard)

    def _bits(self, axis: int) -> int:
        ends = (self.op.starts[axis], self.op.limits[axis])
        is_small = all(self.out.bounds(x).within(-2 * NARROW_LIMIT, 2 * NARROW_LIMIT) for x in ends)
        return 32 if is_small and self._farthest(axis) <= NARROW_LIMIT else 64

    def _farthest(self, axis: int) -> int:
        """The greatest origin of a thread, from the start."""
        walked = self.op.axes.data[axis]
        return self.op.steps.data[axis] * self.layout.farthest(walked, 0) if walked >= 0 else 0

    def _integer(self, axis: int, opcode: str, *operands: Operand) -> str:
        bits = self._bits(axis)
        return self.asm.value("r" if bits == 32 else "d", f"{opcode}{bits}", *operands)

    def _start_and_limit(self, axis: int) -> list[str]:
        read = self.out.low_word if self._bits(axis) == 32 else self.out.register
        return [read(self.op.starts[axis]), read(self.op.limits[axis])]

    def _position(self, axis: int, offset: int) -> str:
        position, limit = self._start_and_limit(axis)
        if self._farthest(axis):
            thread = self.out.thread_position(self.layout, self.op.axes.data[axis])
            opcode = "mad.lo.s32" if self._bits(axis) == 32 else "mad.wide.s32"
            kind = "r" if self._bits(axis) == 32 else "d"
            position = self.asm.value(kind, opcode, thread, self.op.steps.data[axis], position)
        position = self._integer(axis, "add.s", position, offset) if offset else position
        if axis not in self.clamped:
            return position
        last = self._integer(axis, "sub.s", limit, 1)
        return self._integer(axis, "min.s", self._integer(axis, "max.s", position, 0), last)

    def _advance(self, pointer: str, axis: int, position: str) -> str:
        position = self.asm.value("d", "cvt.s64.s32", position) if self._bits(axis) == 32 else position
        return self.asm.value("d", "mad.lo.s64", position, self.strides[axis], pointer)

    def _is_inside(self, axis: int, offset: int) -> str | None:
        start, limit = self.out.bounds(self.op.starts[axis]), self.out.bounds(self.op.limits[axis])
        if start.within(-offset, limit.low - 1 - offset - self._farthest(axis)):
            return None
        if self.op.clamped and axis in self.op.clamped.data and limit.low > 0:
            return None
        position, (_, length) = self._position(axis, offset), self._start_and_limit(axis)
        length = length if limit.low >= 0 else self._integer(axis, "max.s", length, 0)
        return self.asm.value("p", f"setp.lt.u{self._bits(axis)}", position, length)
