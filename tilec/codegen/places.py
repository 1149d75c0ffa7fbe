"""Where a thread's elements of an access are in global memory, and their predicates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi import plan
from tilec.analysis.accesses import contiguous_axis
from tilec.codegen.assembly import Operand, address
from tilec.codegen.cache_hints import caching_of
from tilec.codegen.elements import (
    Literal,
    LocalIndex,
    Offset,
    Transfer,
    number_type,
    register,
    runs,
    to_words,
)
from tilec.codegen.emitter import Emitter
from tilec.dialects import sm, tile
from tilec.dialects.tile.structure import is_mailbox
from tilec.dialects.types import dtype_of, is_tile, layout_of, tensor_of
from tilec.dtypes import DType


def _terms(start: SSAValue) -> Sequence[SSAValue]:
    """A tile and a scalar that add up to it, so that the scalar counts once; or else itself."""
    terms = tile.operands_of(start, "add")
    return terms if sum(map(is_tile, terms)) == 1 and dtype_of(start).bits == 64 else [start]


def guard_of(op: tile.Access, out: Emitter, local: LocalIndex) -> str | None:
    asm, layout = out.asm, layout_of(op.tile)
    guard = out.owns(layout) if not isinstance(op, tile.LoadOp | sm.CopyOp) else None
    if op.mask is not None and (holds := out[op.mask][local]) != Literal(1):
        guard = asm.both(guard, register(asm, holds, dtypes.bool_))
    for axis, length in enumerate(op.lengths):
        if layout.farthest(axis, local[axis]) >= out.bounds(length).low:
            left = asm.value("r", "sub.s32", out.low_word(length), out.thread_position(layout, axis))
            # Neighbours that are valid together share a predicate.
            together = math.gcd(layout.run_length(axis), out.bounds(length).divisor)
            place = layout.register_positions(axis)[local[axis]] // together * together
            guard = asm.both(guard, asm.value("p", "setp.gt.s32", left, place))
    return guard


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
        # ptxas may move a `.nc` load above the wait for the launch before.
        self.load_opcode = "ld.global" if op.base in out.written or out.overlaps else "ld.global.nc"
        self.caching = caching_of(op, out)
        self.gathers: list[SSAValue | None] = []
        for start, stride in zip(op.starts, self.strides):
            self.gathers.append(next(filter(is_tile, terms := _terms(start)), None))
            for term in (term for term in terms if not is_tile(term) and tile.constant_of(term) != 0):
                self.origin = self._advance(self.origin, out.register(term), dtype_of(term), stride)

    def __iter__(self) -> Iterator[tuple[list[LocalIndex], str, str | None]]:
        """Each run of elements that move together, with its address and its guard."""
        for run in self.runs():
            yield run, self.address(run[0]), self.guard(run[0])

    def runs(self) -> Iterator[list[LocalIndex]]:
        return runs(self.layout.local_shape, contiguous_axis(self.op) or 0, self.transfer.count)

    def _advance(self, pointer: str, count: str, dtype: DType, stride: Operand) -> str:
        if dtype.bits == 32 and isinstance(stride, int):
            return self.asm.value("d", f"mad.wide.{number_type(dtype)}", count, stride, pointer)
        count = self.asm.value("d", "cvt.s64.s32", count) if dtype.bits == 32 else count
        return self.asm.value("d", "mad.lo.s64", count, stride, pointer)

    def address(self, local: LocalIndex) -> str:
        return address(*self._base_and_offset(local))

    def pointer(self, local: LocalIndex) -> str:
        """The address in one register."""
        base, offset = self._base_and_offset(local)
        return self.asm.value("d", "add.s64", base, offset) if offset else base

    def _base_and_offset(self, local: LocalIndex) -> tuple[str, int]:
        pointer, immediate = self.origin, 0
        for index, gather, stride in zip(self.op.indices, self.gathers, self.strides):
            passed = self.positions[index.axis][: local[index.axis] + 1] if index.axis >= 0 else [0]
            if gather is not None:
                start, dtype = self.out[gather][local], dtype_of(gather)
                # A skewed row's positions are never negative, and are far from overflow.
                dtype = dtypes.u32 if self.op.skewed and dtype.bits == 32 else dtype
                if isinstance(start, Offset) and (dtype.bits == 64 or self.op.skewed):
                    start, passed = start.base, [0, start.delta]
                pointer = self._advance(pointer, register(self.asm, start, dtype), dtype, stride)
            if isinstance(stride, int):
                immediate += passed[-1] * stride
                continue
            # From row to row: ptxas would keep each multiple of the stride in registers of its own.
            for last, position in itertools.pairwise(passed):
                pointer = self.asm.value("d", "mad.lo.s64", stride, position - last, pointer)
        return pointer, immediate

    def guard(self, local: LocalIndex) -> str | None:
        return guard_of(self.op, self.out, local)

    def load(self, run: list[LocalIndex], where: str, guard: str | None) -> list[str]:
        """The words of a run; where the guard fails, those of the fill value."""
        asm, transfer = self.asm, Transfer(self.transfer.dtype, len(run))
        words = transfer.new_words(asm)
        if guard:
            fills = to_words(asm, [self.out[self.op.value][index] for index in run], transfer.dtype)
            for word, fill in zip(words, fills):
                asm.emit("mov.b64" if transfer.dtype.bits == 64 else "mov.b32", word, fill)
        opcode = f"{self.load_opcode}{self.caching.qualifiers}.{transfer.suffix}"
        asm.emit(opcode, transfer.data(words), where, *self.caching.policy, guard=guard)
        return words

    def store(self, transfer: Transfer, where: str, words: Sequence[str], guard: str | None) -> None:
        opcode = (
            "st.relaxed.gpu.global" if is_mailbox(self.op.base) else f"st.global{self.caching.qualifiers}"
        )
        self.asm.emit(
            f"{opcode}.{transfer.suffix}", where, transfer.data(words), *self.caching.policy, guard=guard
        )
