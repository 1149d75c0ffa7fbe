"""Hopper's warpgroup MMA. One instruction multiplies 64 rows by 32 bytes of depth by up to 256 columns."""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Block, SSAValue

from tilec import dtypes
from tilec.codegen.assembly import vector
from tilec.codegen.elements import Element, Fragment, local_indices, operand, to_words
from tilec.codegen.emitter import Emitter, emit
from tilec.dialects import sm
from tilec.dialects.layout import WARP
from tilec.dialects.types import dtype_of, is_tile, layout_of, shape_of
from tilec.dtypes import DType

_ROWS, _DEPTH_BYTES, _MAX_COLUMNS = 64, 32, 256
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_TYPE_NAMES = {dtypes.f8e4m3: "e4m3", dtypes.f8e5m2: "e5m2", dtypes.i8: "s8"}


class _Descriptors:
    """Matrix descriptors for the parts of an operand in shared memory.

    The low word has the address and the *leading* offset, the high word the *stride* offset and the swizzle,
    all in units of 16 bytes. The stride offset steps over 8 rows of the buffer. The leading offset steps
    from chunk to chunk, and counts only when the summed axis runs down the rows.
    """

    def __init__(self, out: Emitter, buffer: SSAValue, contracted: int, split_among_warpgroups: bool) -> None:
        self.asm, self.shared, self.contracted = out.asm, sm.shared_of(buffer), contracted
        start = out.shared_address(buffer)
        if split_among_warpgroups:
            group = self.asm.value("r", "shr.u32", out.warp, 2)
            start = self.asm.value("r", "mad.lo.u32", group, self.shared.offset(1 - contracted, _ROWS), start)
        leading = self.shared.chunk_bytes if contracted == 0 else 16
        self.low = self.asm.value("r", "or.b32", self.asm.value("r", "shr.u32", start, 4), leading >> 4 << 16)
        self.high = 8 * self.shared.pitch >> 4 | _SWIZZLE_CODES[self.shared.swizzle] << 30

    def at(self, kept: int, summed: int) -> str:
        offset = self.shared.offset(1 - self.contracted, kept) + self.shared.offset(self.contracted, summed)
        low = self.asm.value("r", "add.u32", self.low, offset >> 4)
        return self.asm.value("d", "mov.b64", vector([low, self.asm.value("r", "mov.b32", hex(self.high))]))


def _element_type(value: SSAValue) -> DType:
    return dtype_of(value) if is_tile(value) else sm.shared_of(value).dtype


def _accumulator(op: sm.MmaOp, out: Emitter) -> Fragment:
    """The addend's own registers where nothing else needs them: a pending value must not be copied."""
    shape, addend = layout_of(op.result).local_shape, op.addend
    if addend is None:
        return Fragment.of(shape, [out.asm.new("r") for _ in local_indices(shape)])
    owner = addend.owner
    has_own_registers = isinstance(owner, Block | sm.MmaOp | sm.AwaitOp | scf.ForOp)
    if (
        has_own_registers
        and addend.has_one_use()
        and op.parent is (owner if isinstance(owner, Block) else owner.parent)
    ):
        return out[addend]
    sources = [operand(out.asm, element, dtype_of(addend)) for element in out[addend].elements()]
    return Fragment.of(shape, [out.asm.fresh("r", "mov.b32", source) for source in sources])


@emit.register
def _mma(op: sm.MmaOp, out: Emitter) -> None:
    out.settle()
    asm, sums, (a_contracted, b_contracted) = out.asm, _accumulator(op, out), op.contracted.data
    a_type, b_type = _element_type(op.a), _element_type(op.b)
    (rows, columns), depth = shape_of(op.result), sm.shared_of(op.b).shape[b_contracted]
    step, width, band = _DEPTH_BYTES // a_type.bytes, min(columns, _MAX_COLUMNS), out.threads // WARP * 16
    parts = [
        (k, row, column)
        for k in range(0, depth, step)
        for row in range(0, rows, band)
        for column in range(0, columns, width)
    ]

    def square(fragment: Fragment, row: int, first: int, last: int) -> list[Element]:
        """Columns `first` to `last` of a band of rows, in the instruction's order."""
        return [
            fragment[row // band * 2 + half, j + i]
            for j in range(first // 4, last // 4, 2)
            for half in (0, 1)
            for i in (0, 1)
        ]

    if is_tile(op.a):
        left = [vector(to_words(asm, square(out[op.a], row, k, k + step), a_type)) for k, row, _ in parts]
    else:
        a = _Descriptors(out, op.a, a_contracted, split_among_warpgroups=True)
        left = [a.at(row, k) for k, row, _ in parts]
    b = _Descriptors(out, op.b, b_contracted, split_among_warpgroups=False)
    right = [b.at(column, k) for k, _, column in parts]

    options = [1, 1] if a_type.is_float else []  # neither operand is negated
    if a_type.bits == 16:
        options += [1 - b_contracted] if is_tile(op.a) else [1 - a_contracted, 1 - b_contracted]
    types = ".".join(
        ["f32" if a_type.is_float else "s32", *(_TYPE_NAMES.get(x, x.name) for x in (a_type, b_type))]
    )
    asm.emit("wgmma.fence.sync.aligned")
    for (k, row, column), x, y in zip(parts, left, right):
        keeps = int(k > 0 or op.addend is not None)
        registers = vector(map(str, square(sums, row, column, column + width)))
        asm.emit(
            f"wgmma.mma_async.sync.aligned.m{_ROWS}n{width}k{step}.{types}", registers, x, y, keeps, *options
        )
    asm.emit("wgmma.commit_group.sync.aligned")
    out[op.result] = sums


@emit.register
def _await(op: sm.AwaitOp, out: Emitter) -> None:
    out.settle()
    out.asm.emit("wgmma.wait_group.sync.aligned", op.pending.data)
    for pending, done in zip(op.values, op.outputs):
        out[done] = out[pending]
