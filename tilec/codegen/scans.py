"""Scans and slices along an axis that lies within a warp: in a thread's registers, and by shuffles."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.analysis.bounds import Bounds
from tilec.codegen.arithmetic import apply
from tilec.codegen.assembly import Assembly, Operand, vector
from tilec.codegen.conversions import converted
from tilec.codegen.elements import Element, Fragment, in_register, local_indices, register, with_entry
from tilec.codegen.emitter import Emitter, emit
from tilec.dialects import sm, tile
from tilec.dialects.layout import WARP, Digit
from tilec.dialects.types import dtype_of, layout_of
from tilec.dtypes import DType


def _shuffle(asm: Assembly, mode: str, element: Element, dtype: DType, lane: Operand) -> Element:
    def word(own: str) -> str:
        return asm.fresh("r", f"shfl.sync.{mode}.b32", own, lane, 0 if mode == "up" else WARP - 1, -1)

    own = register(asm, element, dtype)
    if dtype is dtypes.bool_:
        return asm.fresh("p", "setp.ne.u32", word(asm.value("r", "selp.b32", 1, 0, own)), 0)
    if dtype.bits == 64:
        return asm.fresh("d", "mov.b64", vector(map(word, asm.halves("r", own))))
    return in_register(word(own), dtype)


class _Span(NamedTuple):
    """Some neighbours along the axis, combined: an element for each of the scan's tiles."""

    elements: tuple[Element, ...]
    exists: str | None = None  # a predicate, if some threads have nothing here; there is no identity


class _Scan:
    def __init__(self, op: tile.ScanOp, out: Emitter) -> None:
        self.op, self.out, self.asm = op, out, out.asm
        self.dtypes, self.is_reversed = list(map(dtype_of, op.sources)), bool(op.reverse.data)
        self.join = functools.cache(self._join)

    def line(self, spans: Sequence[_Span]) -> list[_Span]:
        """The results for a thread's elements along the axis, which are in the order of the scan."""
        digits = layout_of(self.op.sources[0]).axes[self.op.axis.data]
        return list(map(self.join, self._prefixes(spans, digits), spans))

    def _prefixes(self, spans: Sequence[_Span], digits: Sequence[Digit]) -> list[_Span | None]:
        """All that precedes each span. The totals along the lowest digit are scanned along the others."""
        if not digits:
            return [None]
        digit, *higher = digits
        if digit.stride:
            scanned = [self._kogge_stone(span, digit) for span in spans]
            totals = [self._from_last_lane(span, digit) for span in scanned] if higher else scanned
            own = [self._from_earlier_lane(span, digit, 1) for span in scanned]
            return list(map(self.join, self._prefixes(totals, higher), own))
        runs = [spans[i : i + digit.size] for i in range(0, len(spans), digit.size)]
        totals = [functools.reduce(self.join, run) for run in runs] if higher else spans
        return [
            prefix
            for first, run in zip(self._prefixes(totals, higher), runs)
            for prefix in itertools.accumulate([first, *run[:-1]], self.join)
        ]

    def _kogge_stone(self, span: _Span, lanes: Digit) -> _Span:
        for doubling in range(lanes.size.bit_length() - 1):
            span = self.join(self._from_earlier_lane(span, lanes, 1 << doubling), span)
        return span

    def _from_earlier_lane(self, span: _Span, lanes: Digit, distance: int) -> _Span:
        place = self.asm.bit_field(self.out.thread, lanes.stride, lanes.size)
        mode, test, limit = (
            ("down", "lt", lanes.size - distance) if self.is_reversed else ("up", "ge", distance)
        )
        exists = self.asm.value("p", f"setp.{test}.u32", place, limit)
        return _Span(self._shuffled(span, mode, distance * lanes.stride), exists)

    def _from_last_lane(self, span: _Span, lanes: Digit) -> _Span:
        first = self.asm.value("r", "and.b32", self.out.thread, WARP - 1 - lanes.thread_bits)
        last = first if self.is_reversed else self.asm.value("r", "or.b32", first, lanes.thread_bits)
        return _Span(self._shuffled(span, "idx", last))

    def _shuffled(self, span: _Span, mode: str, lane: Operand) -> tuple[Element, ...]:
        return tuple(_shuffle(self.asm, mode, x, dtype, lane) for x, dtype in zip(span.elements, self.dtypes))

    def _join(self, earlier: _Span | None, later: _Span) -> _Span:
        if earlier is None:
            return later
        block = self.op.combine.block
        *work, end = block.ops
        for argument, element in zip(block.args, earlier.elements + later.elements):
            self.out[argument] = element
        for op in work:
            emit(op, self.out)
        joined = tuple(self.out[value][()] for value in end.operands)
        for side, other in ((earlier, later), (later, earlier)):
            if side.exists:
                choices = zip(joined, other.elements, self.dtypes)
                joined = tuple(
                    apply(self.asm, "select", [side.exists, a, b], dtype) for a, b, dtype in choices
                )
        if earlier.exists and later.exists:
            return _Span(joined, self.asm.value("p", "or.pred", earlier.exists, later.exists))
        return _Span(joined)


@emit.register
def _scan(op: tile.ScanOp, out: Emitter) -> None:
    scan, axis, shape = _Scan(op, out), op.axis.data, layout_of(op.sources[0]).local_shape
    sources, results = [out[source] for source in op.sources], {}
    for start in local_indices(with_entry(shape, axis, 1)):
        line = [with_entry(start, axis, i) for i in range(shape[axis])][:: -1 if scan.is_reversed else 1]
        results |= zip(line, scan.line([_Span(tuple(source[i] for source in sources)) for i in line]))
    for number, output in enumerate(op.outputs):
        out[output] = Fragment.of(shape, [results[index].elements[number] for index in local_indices(shape)])


@emit.register
def _slice(op: sm.SliceOp, out: Emitter) -> None:
    """Each thread selects the register that may be meant, and then takes that of the lane that is."""
    asm, layout, axis, dtype = out.asm, layout_of(op.source), op.axis.data, dtype_of(op.source)
    lanes, places = layout.thread_digits(axis), layout.register_positions(axis)
    offsets = list(map(sum, itertools.product(*(range(0, d.size * step, step) for d, step in lanes))))
    modulus, residue = _residue(op.position, out.bounds)
    possible = [i for i, at in enumerate(places) if any((at + x - residue) % modulus == 0 for x in offsets)]
    shape, elements = layout_of(op.result).local_shape, []
    for index in local_indices(shape):
        place = converted(asm, out[op.position][index], dtype_of(op.position), dtypes.i32, out.target)
        lane = asm.value("r", "and.b32", out.thread, WARP - 1 - sum(d.thread_bits for d, _ in lanes))
        for digit, step in lanes:
            is_bits = step.bit_count() == 1
            above = place if is_bits else asm.value("r", "div.u32", place, step)
            field = asm.bit_field(above, step if is_bits else 1, digit.size)
            lane = asm.value("r", "mad.lo.u32", field, digit.stride, lane)
            place = asm.value("r", "mad.lo.s32", field, -step, place)
        first, *others = possible or [0]
        chosen = out[op.source][with_entry(index, axis, first)]
        for i in others:
            is_meant = asm.value("p", "setp.eq.u32", place, places[i])
            chosen = apply(
                asm, "select", [is_meant, out[op.source][with_entry(index, axis, i)], chosen], dtype
            )
        elements.append(_shuffle(asm, "idx", chosen, dtype, lane) if lanes else chosen)
    out[op.result] = Fragment.of(shape, elements)


def _residue(position: SSAValue, bounds: Bounds) -> tuple[int, int]:
    """A power of two, and the position modulo that. `len(t) - 1` ends a run, if the length is whole runs."""
    if (source := tile.operands_of(position, "cast")) and dtype_of(source[0]) in (dtypes.i32, dtypes.i64):
        return _residue(source[0], bounds) if dtype_of(position).bits >= 32 else (1, 0)
    most = 1 << min(dtype_of(position).bits, 32)
    if (known := bounds(position)).low == known.high:
        return most, known.low
    if terms := tile.operands_of(position, "sub") or tile.operands_of(position, "add"):
        (m, a), (n, b) = (_residue(term, bounds) for term in terms)
        return min(m, n), a + b if tile.operands_of(position, "add") else a - b
    return math.gcd(known.divisor, most), 0
