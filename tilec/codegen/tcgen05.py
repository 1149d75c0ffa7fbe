"""Blackwell's `tcgen05.mma`, with block scaling: 128 rows by 32 bytes of K by up to 256 columns."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from tilec import dtypes
from tilec.codegen.assembly import Operand, address, vector
from tilec.codegen.channels import Cursor
from tilec.codegen.descriptors import Descriptors
from tilec.codegen.elements import local_indices, to_words
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.tensor_memory import fence, first_column, own_lanes
from tilec.dialects import sm
from tilec.dialects.layout import WARP, WARPGROUP
from tilec.dtypes import DType

_DEPTH_BYTES, _MAX_COLUMNS = 32, 256
# Each type's kind of instruction, and its code there.
_TYPES = {
    dtypes.f16: ("f16", 0),
    dtypes.bf16: ("f16", 1),
    dtypes.tf32: ("tf32", 2),
    dtypes.f8e4m3: ("f8f6f4", 0),
    dtypes.f8e5m2: ("f8f6f4", 1),
    dtypes.u8: ("i8", 0),
    dtypes.i8: ("i8", 1),
}
# By the scales that a row has in one instruction.
_SCALED_KINDS = {
    1: "mxf8f6f4.block_scale.scale_vec::1X",
    2: "mxf4.block_scale.scale_vec::2X",
    4: "mxf4nvf4.block_scale.scale_vec::4X",
}
_NEGATED = 1 << 13
_SCALES_IN_A_WORD = 4


def _packed(fields: dict[int, int]) -> int:
    return sum(value << bit for bit, value in fields.items())


def instruction_descriptor(a: DType, b: DType, contracted: tuple[int, ...], columns: int) -> int:
    d_type = 1 if a.is_float else 2  # f32, or i32
    transposed = {15: 1 - contracted[0], 16: 1 - contracted[1]}
    return _packed(
        {4: d_type, 7: _TYPES[a][1], 10: _TYPES[b][1], **transposed, 17: columns >> 3, 24: sm.LANES >> 4}
    )


def scaled_descriptor(a: DType, b: DType, scale: DType, columns: int, first_byte: int) -> int:
    """`first_byte` is where in their word the scales of this step start. Pairs of fp4 have the code 1."""
    types = {7: _TYPES[a][1] if a.is_float else 1, 10: _TYPES[b][1] if b.is_float else 1}
    is_mx = int(scale is dtypes.f8e8m0)
    return _packed({4: first_byte, **types, 17: columns >> 3, 23: is_mx, 27: sm.LANES >> 7, 29: first_byte})


@emit.register
def _tensor_mma(op: sm.TensorMmaOp, out: Emitter) -> None:
    with out.one_thread():
        _multiply(op, out, out.register(op.adds), (0, 0))
        if op.scales and op.scales[0] in out.sign_flags:
            _add_negative_parts(op, out)


def _add_negative_parts(op: sm.TensorMmaOp, out: Emitter) -> None:
    """(a⁺ - a⁻)(b⁺ - b⁻) has three more terms. Quantisers make no negative scales, so these seldom run."""
    asm = out.asm
    flags = [asm.fresh("r", "ld.shared.b32", address(out.sign_flags[scales])) for scales in op.scales]
    for parts in ((1, 0), (0, 1), (1, 1)):
        skip = asm.new_label("positive")
        for flag in itertools.compress(flags, parts):
            asm.emit("bra", skip, guard=asm.fresh("p", "setp.eq.u32", flag, 0))
        _multiply(op, out, 1, parts)
        asm.mark(skip)


def _multiply(op: sm.TensorMmaOp, out: Emitter, adds: Operand, parts: tuple[int, int]) -> None:
    """`parts` says of each operand whether its negative scales are meant."""
    accumulator, left, right = map(sm.shared_of, (op.sums, op.a, op.b))
    *batches, rows, columns = accumulator.shape
    contracted, width = op.contracted.data, min(columns, _MAX_COLUMNS)
    depth = right.shape[contracted[1] - 2]
    slot = Cursor(out, op.sums, "fetch").buffer()
    a, b = Descriptors(out, op.a, contracted[0]), Descriptors(out, op.b, contracted[1])
    for batch, row, column, k in itertools.product(
        local_indices(tuple(batches)),
        range(0, rows, sm.LANES),
        range(0, columns, width),
        range(0, depth, _DEPTH_BYTES // right.dtype.bytes),
    ):
        kind, scales = _TYPES[left.dtype][0], list[str]()
        meaning = instruction_descriptor(left.dtype, right.dtype, contracted, width)
        if op.scales:
            slots = [sm.shared_of(x) for x in op.scales]
            count = slots[0].shape[-1]
            word, byte = divmod(k * count // depth, _SCALES_IN_A_WORD)
            kind = _SCALED_KINDS[count * _DEPTH_BYTES // depth]
            meaning = scaled_descriptor(left.dtype, right.dtype, slots[0].dtype, width, byte)
            meaning |= _NEGATED * (parts[0] ^ parts[1])
            scales = [
                address(out.shared_address(x), _column_of_scales(shared, part, word, first))
                for x, shared, part, first in zip(op.scales, slots, parts, (row, column))
            ]
        where = address(slot, first_column(accumulator, batch, row // sm.LANES) + column)
        operands = where, a.at(batch, row, k), b.at(batch, column, k), hex(meaning), *scales, 1 if k else adds
        out.asm.emit(f"tcgen05.mma.cta_group::1.kind::{kind}", *operands)


def _column_of_scales(slot: sm.Shared, part: int, word: int, row: int) -> int:
    """A cell holds a word of one row's scales, and a column those of 32 rows."""
    _, rows, count = slot.shape
    return ((part * count // _SCALES_IN_A_WORD + word) * rows + row) // WARP


@emit.register
def _put_scales(op: sm.PutScalesOp, out: Emitter) -> None:
    asm, cursor, slot = out.asm, Cursor(out, op.channel, "fetch"), sm.shared_of(op.channel)
    source, done = out[op.source], asm.new_label("scaled")
    rows = [
        to_words(asm, [source[row, i] for i in range(source.shape[1])], slot.dtype)
        for row in range(source.shape[0])
    ]
    words = [word for column in zip(*rows) for word in column]
    asm.emit("bra.uni", done, guard=asm.fresh("p", "setp.ge.u32", out.warp, WARPGROUP // WARP))
    start = own_lanes(out, cursor.buffer())

    def store(part: int, cells: Sequence[str]) -> None:
        where = address(start, _column_of_scales(slot, part, 0, 0))
        asm.emit(f"tcgen05.st.sync.aligned.32x32b.x{len(cells)}.b32", where, vector(cells))

    if not cursor.ring.has_sign_flags:
        store(0, words)
    else:
        signs = [asm.fresh("r", "prmt.b32", word, 0, "0xba98") for word in words]  # each fills its byte
        negatives = [asm.fresh("r", "and.b32", *pair) for pair in zip(words, signs)]
        store(0, [asm.fresh("r", "xor.b32", *pair) for pair in zip(words, negatives)])
        seen = functools.reduce(lambda a, b: asm.fresh("r", "or.b32", a, b), signs)
        anywhere = asm.fresh("p", "vote.sync.any.pred", asm.fresh("p", "setp.ne.u32", seen, 0), -1)
        flag = asm.fresh("r", "selp.b32", 1, 0, anywhere)
        asm.emit("st.shared.b32", address(cursor.sign_flag()), flag, guard=out.is_first_of(out.threads - 1))
        asm.emit("bra.uni", done, guard=f"!{anywhere}")
        store(1, [asm.fresh("r", "and.b32", word, "0x7f7f7f7f") for word in negatives])
    asm.mark(done)
    asm.emit("tcgen05.wait::st.sync.aligned")
    fence(out, "before")
    asm.emit("mbarrier.arrive.shared::cta.b64", "_", cursor.full())
    cursor.advance()
