"""Loads, stores and atomics by the threads themselves. `bound-accesses` has made them safe."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from xdsl.ir import SSAValue

from tilec import dtypes, plan
from tilec.analysis.accesses import contiguous_axis
from tilec.codegen.arithmetic import apply
from tilec.codegen.assembly import Assembly, Operand, address
from tilec.codegen.elements import (
    Element,
    Fragment,
    LocalIndex,
    Offset,
    Transfer,
    bits_type,
    class_of,
    from_words,
    number_type,
    register,
    runs,
    to_words,
)
from tilec.codegen.emitter import Emitter, emit
from tilec.dialects import sm, tile
from tilec.dialects.types import dtype_of, is_tile, layout_of, tensor_of
from tilec.dtypes import DType


def _terms(start: SSAValue) -> Sequence[SSAValue]:
    """A tile and a scalar that add up to it, so that the scalar counts once; or else itself."""
    terms = tile.operands_of(start, "add")
    return terms if sum(map(is_tile, terms)) == 1 and dtype_of(start).bits == 64 else [start]


class Places:
    """The address of each of a thread's elements, and whether it may be touched."""

    def __init__(self, op: tile.Access, out: Emitter) -> None:
        self.op, self.out, self.asm = op, out, out.asm
        self.layout, tensor, name = layout_of(op.tile), tensor_of(op.base), out.host_name(op.base)
        self.transfer = Transfer(tensor.dtype, op.vector.data if op.vector else 1)
        self.positions = [self.layout.register_positions(axis) for axis in range(len(self.layout.axes))]
        self.strides: list[Operand] = [
            tensor.dtype.bytes
            if axis == tensor.known.unit_axis
            else out.long_parameter(plan.Stride(name, axis))
            for axis in range(len(tensor.shape))
        ]
        self.origin = out.long_parameter(plan.Address(name))
        for index, stride in zip(op.indices, self.strides):  # first the part that never changes
            if index.axis >= 0 and self.layout.thread_digits(index.axis):
                position = out.thread_position(self.layout, index.axis)
                self.origin = self._advance(self.origin, position, dtypes.i32, stride)
        self.gathers: list[SSAValue | None] = []
        for start, stride in zip(op.starts, self.strides):
            self.gathers.append(next(filter(is_tile, terms := _terms(start)), None))
            for term in (term for term in terms if not is_tile(term) and tile.constant_of(term) != 0):
                self.origin = self._advance(self.origin, out.register(term), dtype_of(term), stride)

    def __iter__(self) -> Iterator[tuple[list[LocalIndex], str, str | None]]:
        """Each run of elements that move together, with its address and its guard."""
        for run in runs(self.layout.local_shape, contiguous_axis(self.op) or 0, self.transfer.count):
            yield run, self._address(run[0]), self._guard(run[0])

    def _advance(self, pointer: str, count: str, dtype: DType, stride: Operand) -> str:
        if dtype.bits == 32 and isinstance(stride, int):
            return self.asm.value("d", "mad.wide.s32", count, stride, pointer)
        count = self.asm.value("d", "cvt.s64.s32", count) if dtype.bits == 32 else count
        return self.asm.value("d", "mad.lo.s64", count, stride, pointer)

    def _address(self, local: LocalIndex) -> str:
        pointer, immediate = self.origin, 0
        for index, gather, stride in zip(self.op.indices, self.gathers, self.strides):
            passed = self.positions[index.axis][: local[index.axis] + 1] if index.axis >= 0 else [0]
            if gather is not None:
                start, dtype = self.out[gather][local], dtype_of(gather)
                if isinstance(start, Offset) and dtype.bits == 64:
                    start, passed = start.base, [0, start.delta]
                pointer = self._advance(pointer, register(self.asm, start, dtype), dtype, stride)
            if isinstance(stride, int):
                immediate += passed[-1] * stride
                continue
            # From row to row: ptxas would keep each multiple of the stride in registers of its own.
            for last, position in itertools.pairwise(passed):
                pointer = self.asm.value("d", "mad.lo.s64", stride, position - last, pointer)
        return address(pointer, immediate)

    def _guard(self, local: LocalIndex) -> str | None:
        asm, out = self.asm, self.out
        guard = out.owns(self.layout) if not isinstance(self.op, tile.LoadOp | sm.CopyOp) else None
        if self.op.mask is not None:
            guard = asm.both(guard, register(asm, out[self.op.mask][local], dtypes.bool_))
        for axis, length in enumerate(self.op.lengths):
            if self.layout.farthest(axis, local[axis]) >= out.bounds(length).low:
                valid = out.register(length)
                valid = asm.value("r", "cvt.s32.s64", valid) if dtype_of(length).bits == 64 else valid
                left = asm.value("r", "sub.s32", valid, out.thread_position(self.layout, axis))
                guard = asm.both(
                    guard, asm.value("p", "setp.gt.s32", left, self.positions[axis][local[axis]])
                )
        return guard


def load_words(places: Places, run: list[LocalIndex], where: str, guard: str | None) -> list[str]:
    op, out, asm, transfer = places.op, places.out, places.asm, places.transfer
    words = [asm.new(transfer.word_class) for _ in range(transfer.words)]
    if guard:
        for word, fill in zip(words, to_words(asm, [out[op.value][index] for index in run], transfer.dtype)):
            asm.emit("mov.b64" if transfer.word_class == "d" else "mov.b32", word, fill)
    # ptxas may move a `.nc` load above the wait for the launch before.
    cache = "" if op.base in out.written or out.overlaps else ".nc"
    asm.emit(f"ld.global{cache}.{transfer.suffix}", transfer.data(words), where, guard=guard)
    return words


@emit.register
def _load(op: tile.LoadOp, out: Emitter) -> None:
    places, loaded = Places(op, out), dict[LocalIndex, Element]()
    for run, where, guard in places:
        words = load_words(places, run, where, guard)
        loaded |= zip(run, from_words(out.asm, words, dtype_of(op.result), len(run)))
    out[op.result] = Fragment(places.layout.local_shape, loaded.__getitem__)


@emit.register
def _prefetch(op: sm.PrefetchOp, out: Emitter) -> None:
    for _, where, guard in Places(op, out):
        out.asm.emit("prefetch.global.L2", where, guard=guard)


@emit.register
def _stride(op: sm.StrideOp, out: Emitter) -> None:
    in_bytes = out.long_parameter(plan.Stride(out.host_name(op.tensor), op.axis.data))
    out[op.result] = out.asm.value("d", "shr.s64", in_bytes, dtype_of(op.tensor).bytes.bit_length() - 1)


@emit.register
def _store(op: tile.StoreOp, out: Emitter) -> None:
    places, value = Places(op, out), out[op.value]
    for run, where, guard in places:
        words = to_words(out.asm, [value[index] for index in run], dtype_of(op.value))
        out.asm.emit(f"st.global.{places.transfer.suffix}", where, places.transfer.data(words), guard=guard)


@emit.register
def _atomic(op: tile.AtomicOp, out: Emitter) -> None:
    asm, places, value, dtype = out.asm, Places(op, out), out[op.value], dtype_of(op.value)
    kind, olds = op.kind.data, dict[LocalIndex, Element]()
    type = f"u{dtype.bits}" if kind == "add" and dtype.is_integer else number_type(dtype)
    for (index,), where, guard in places:
        data = register(asm, value[index], dtype)
        if dtype.is_float and kind != "add":
            olds[index] = _float_extreme(asm, kind, where, data, dtype, guard)
        elif op.result.uses:
            olds[index] = old = asm.fresh(class_of(dtype), f"mov.{bits_type(dtype)}", 0)
            asm.emit(f"atom.global.{kind}.{type}", old, where, data, guard=guard)
        else:
            asm.emit(f"red.global.{kind}.{type}", where, data, guard=guard)
    out[op.result] = Fragment(places.layout.local_shape, olds.__getitem__)


def _float_extreme(asm: Assembly, kind: str, where: str, value: str, dtype: DType, guard: str | None) -> str:
    """Floats with a clear sign bit order as signed integers, the others in reverse as unsigned ones.

    A NaN becomes the pattern that wins in both orders. One that was there may lose, so it is put back.
    """

    def is_nan(number: str) -> str:
        return register(asm, apply(asm, "ne", [number, number], dtype), dtypes.bool_)

    bits, opposite = dtype.bits, "min" if kind == "max" else "max"
    winner = hex((1 << (bits - (kind == "max"))) - 1)
    value = asm.value(class_of(dtype), f"selp.b{bits}", winner, value, is_nan(value))
    old = asm.fresh(class_of(dtype), f"mov.b{bits}", 0)
    for operation, test in ((f"{kind}.s{bits}", "ge"), (f"{opposite}.u{bits}", "lt")):
        has_sign = asm.value("p", f"setp.{test}.s{bits}", value, 0)
        asm.emit(f"atom.global.{operation}", old, where, value, guard=asm.both(guard, has_sign))
    asm.emit(f"red.global.max.{'s' if kind == 'max' else 'u'}{bits}", where, winner, guard=is_nan(old))
    return old
