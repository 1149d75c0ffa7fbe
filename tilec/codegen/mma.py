"""`mma.sync`, 16 rows by 32 bytes of K by 8 columns, with `ldmatrix`; and what `wgmma` shares with it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.codegen.assembly import Assembly, vector
from tilec.codegen.conversions import converted
from tilec.codegen.elements import (
    Element,
    Fragment,
    Literal,
    LocalIndex,
    class_of,
    local_indices,
    number_type,
    register,
    to_words,
)
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.shared_memory import advance, swizzled_address
from tilec.dialects import sm
from tilec.dialects.types import dtype_of, is_tile, layout_of, shape_of
from tilec.dtypes import DType
from tilec.hardware.targets import Target

_DEPTH_BYTES = 32
_TYPE_NAMES = {dtypes.f8e4m3: "e4m3", dtypes.f8e5m2: "e5m2", dtypes.i8: "s8"}


def _element_type(value: SSAValue) -> DType:
    dtype = dtype_of(value) if is_tile(value) else sm.shared_of(value).dtype
    return dtypes.tf32 if dtype is dtypes.f32 else dtype


def squares(tile: Fragment, batch: LocalIndex, first_row: int, column: int, width: int) -> list[Element]:
    """A thread's part of 16 rows by some columns, as 8 × 8 matrices. `first_row` counts its own rows."""
    pairs = range(column // 4, (column + width) // 4, 2)
    return [tile[(*batch, first_row + half, pair + i)] for pair in pairs for half in (0, 1) for i in (0, 1)]


class Shape:
    """How an MMA divides into instructions."""

    def __init__(self, op: sm.Mma, out: Emitter) -> None:
        *batch, rows, columns = shape_of(op.result)
        self.columns = columns // out.stage.warps_across  # of one warp
        self.a_type, b_type = _element_type(op.a), _element_type(op.b)
        self.d_type = number_type(self.a_type.wide)
        self.types = ".".join([self.d_type, *(_TYPE_NAMES.get(x, x.name) for x in (self.a_type, b_type))])
        f64_mma = out.target.f64_mma if self.a_type is dtypes.f64 else None
        self.step = f64_mma[1] if f64_mma else _DEPTH_BYTES // self.a_type.bytes
        self.rows_at_once = out.stage.warp_count // out.stage.warps_across * 16  # of all warps
        depth = sm.shared_of(op.b).shape[op.contracted.data[1] - 2]
        self.steps = list(itertools.product(local_indices(tuple(batch)), range(0, depth, self.step)))
        self.rows = range(0, rows, self.rows_at_once)

    def elements(self, tile: Fragment, batch: LocalIndex, row: int, column: int, width: int) -> list[Element]:
        """A thread's part of some columns of one of `rows`, in the instructions' order."""
        return squares(tile, batch, row // self.rows_at_once * 2, column, width)


def byte_offset(shared: sm.Shared, contracted: int, batch: LocalIndex, kept: int, summed: int) -> int:
    position = (*batch, kept, summed) if contracted else (*batch, summed, kept)
    return sum(itertools.starmap(shared.offset, enumerate(position)))


def _first_of_the_warp(out: Emitter, is_left: bool, within: str) -> str:
    """A position along an operand's kept axis, of which the warps take 16 each in turn."""
    down = out.stage.warp_count // out.stage.warps_across
    opcode, number = ("and.b32", down - 1) if is_left else ("shr.u32", down.bit_length() - 1)
    return out.asm.value("r", "mad.lo.u32", out.asm.value("r", opcode, out.warp, number), 16, within)


def _offset_of(asm: Assembly, shared: sm.Shared, row: str, column: str) -> str:
    last = len(shared.shape) - 1
    return advance(asm, advance(asm, 0, shared, last - 1, row), shared, last, column)


class _Matrices:
    """Reads an operand by `ldmatrix`, four 8-row matrices at a time: 16 rows or columns by one step.

    Each lane points at one row of one matrix. Bits 3 and 4 of its number choose the matrix: for the left
    operand bit 3 moves on along the kept axis, for the right one along the sum.
    """

    def __init__(self, out: Emitter, buffer: SSAValue, contracted: int, is_left: bool) -> None:
        self.asm, self.shared, self.contracted = out.asm, sm.shared_of(buffer), contracted
        self.base, self.target, asm = out.shared_address(buffer), out.target, out.asm
        third, fourth = (asm.value("r", "bfe.u32", out.thread, bit, 1) for bit in (3, 4))
        kept = _first_of_the_warp(out, is_left, asm.value("r", "shl.b32", third if is_left else fourth, 3))
        summed = asm.value("r", "mul.lo.u32", fourth if is_left else third, 16 // self.shared.dtype.bytes)
        row, column = (kept, summed) if contracted else (summed, kept)
        row = asm.value("r", "add.u32", row, asm.value("r", "and.b32", out.thread, 7))
        self.offset = _offset_of(asm, self.shared, row, column)

    def read(self, batch: LocalIndex, kept: int, summed: int) -> Sequence[str]:
        constant = byte_offset(self.shared, self.contracted, batch, kept, summed)
        where = swizzled_address(self.asm, self.base, self.shared.swizzle, self.offset, constant)
        words, turn = [self.asm.new("r") for _ in range(4)], "" if self.contracted else ".trans"
        self.asm.emit(f"ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16", vector(words), where)
        if self.shared.dtype is dtypes.f32:  # the tensor cores would truncate it
            return [converted(self.asm, word, dtypes.f32, dtypes.tf32, self.target) for word in words]
        return words


class _Doubles:
    """Reads an operand of f64 by plain loads, in the order of `_Matrices`.

    Which lane has which term of the sum is free, if both operands agree. Of every 16, lane 4g + q takes
    terms 0, 1, 4 and 5, each with 3 xor-ed in for q's low bit and 12 for its high one. A half-warp then
    meets no bank twice, whether the terms lie along a swizzled row or down a column.
    """

    def __init__(self, out: Emitter, buffer: SSAValue, contracted: int, is_left: bool, step: int) -> None:
        self.asm, self.shared, self.contracted = out.asm, sm.shared_of(buffer), contracted
        self.base, self.is_left, self.step, asm = out.shared_address(buffer), is_left, step, out.asm
        kept = _first_of_the_warp(out, is_left, asm.bit_field(out.thread, 4, 8))
        low, high = (asm.bit_field(out.thread, stride, 2) for stride in (1, 2))
        first = asm.value("r", "mad.lo.u32", high, 12, asm.value("r", "mul.lo.u32", low, 3))
        terms = (asm.value("r", "xor.b32", first, term) for term in (0, 1, 4, 5))
        self.offsets = [
            _offset_of(asm, self.shared, *((kept, x) if contracted else (x, kept))) for x in terms
        ]

    def read(self, batch: LocalIndex, kept: int, summed: int) -> Sequence[str]:
        within = summed % sm.F64_MMA_DEPTH

        def load(offset: str, half: int) -> str:
            constant = byte_offset(self.shared, self.contracted, batch, kept + half, summed - within)
            where = swizzled_address(self.asm, self.base, self.shared.swizzle, offset, constant)
            return self.asm.fresh("d", "ld.shared.b64", where)

        offsets = self.offsets[within // 4 :][: self.step // 4]
        if self.is_left:
            return [load(offset, half) for offset in offsets for half in (0, 8)]
        return [load(offset, half) for half in (0, 8) for offset in offsets]


def _instruction(shape: Shape, target: Target) -> tuple[int, int]:
    """Its rows and its depth. Several may make up a step of 16 rows."""
    if shape.a_type is dtypes.f64 and target.f64_mma:
        return target.f64_mma
    if target.has_ampere_mma:
        return 16, shape.step
    return 16 if shape.a_type.is_float else 8, shape.step // 2


@emit.register
def _warp_mma(op: sm.WarpMmaOp, out: Emitter) -> None:
    asm, shape, dtype = out.asm, Shape(op, out), dtype_of(op.result)
    accumulator = Fragment(layout_of(op.result).local_shape, lambda _: asm.new(class_of(dtype)))
    addend = Fragment((), lambda _: Literal(0)) if op.addend is None else out[op.addend]
    reader = functools.partial(_Doubles, step=shape.step) if dtype is dtypes.f64 else _Matrices
    a = None if is_tile(op.a) else reader(out, op.a, op.contracted.data[0], is_left=True)
    b = reader(out, op.b, op.contracted.data[1], is_left=False)
    height, depth = _instruction(shape, out.target)
    opcode = f"mma.sync.aligned.m{height}n8k{depth}.row.col.{shape.types}.{shape.d_type}"

    def left(batch: LocalIndex, row: int, k: int) -> Sequence[str]:
        if a is not None:
            return a.read(batch, row, k)
        return to_words(asm, shape.elements(out[op.a], batch, row, k, shape.step), shape.a_type)

    def sums(tile: Fragment, batch: LocalIndex, row: int, column: int) -> list[str]:
        return [register(asm, x, dtype) for x in shape.elements(tile, batch, row, column, 8)]

    def multiply(total: list[str], lefts: Sequence[str], rights: Sequence[str], earlier: list[str]) -> None:
        """16 rows by 8 columns by one step. The left registers take the upper and lower 8 rows in turn."""
        pieces, bands = shape.step // depth, 16 // height
        for piece, band in itertools.product(range(pieces), range(bands)):
            result, start = (_part(x, band, bands) for x in (total, total if piece else earlier))
            operands = _part(lefts, piece, pieces)[band::bands], _part(rights, piece, pieces)
            asm.emit(opcode, *map(vector, (result, *operands, start)))

    for batch, k in shape.steps:
        lefts = {row: left(batch, row, k) for row in shape.rows}
        for column in range(0, shape.columns, 16):
            right = b.read(batch, column * out.stage.warps_across, k)
            for row, half in itertools.product(shape.rows, (0, 1)):
                total = sums(accumulator, batch, row, column + 8 * half)
                earlier = total if k else sums(addend, batch, row, column + 8 * half)
                multiply(total, lefts[row], _part(right, half, 2), earlier)
    out[op.result] = accumulator


def _part(registers: Sequence[str], number: int, parts: int) -> Sequence[str]:
    length = len(registers) // parts
    return registers[number * length :][:length]
