"""Blackwell's MMA. One instruction multiplies 128 rows by 32 bytes of depth by up to 256 columns."""

from __future__ import annotations

import itertools

from tilec import dtypes
from tilec.codegen.assembly import address
from tilec.codegen.channels import Cursor
from tilec.codegen.descriptors import Descriptors
from tilec.codegen.elements import local_indices
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.tensor_memory import first_column
from tilec.dialects import sm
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


def instruction_descriptor(a: DType, b: DType, contracted: tuple[int, ...], columns: int) -> int:
    fields = {
        4: 1 if a.is_float else 2,  # the sums are f32, or i32
        7: _TYPES[a][1],
        10: _TYPES[b][1],
        15: 1 - contracted[0],  # whether each is transposed
        16: 1 - contracted[1],
        17: columns >> 3,
        24: sm.LANES >> 4,
    }
    return sum(value << bit for bit, value in fields.items())


@emit.register
def _tensor_mma(op: sm.TensorMmaOp, out: Emitter) -> None:
    sums, left, right = map(sm.shared_of, (op.sums, op.a, op.b))
    *batches, rows, columns = sums.shape
    contracted, width = op.contracted.data, min(columns, _MAX_COLUMNS)
    steps = range(0, right.shape[contracted[1] - 2], _DEPTH_BYTES // right.dtype.bytes)
    opcode = f"tcgen05.mma.cta_group::1.kind::{_TYPES[left.dtype][0]}"
    meaning = hex(instruction_descriptor(left.dtype, right.dtype, contracted, width))
    with out.one_thread():
        slot, adds = Cursor(out, op.sums, "fetch").buffer(), out.register(op.adds)
        a, b = Descriptors(out, op.a, contracted[0]), Descriptors(out, op.b, contracted[1])
        for batch, row, column, k in itertools.product(
            local_indices(tuple(batches)), range(0, rows, sm.LANES), range(0, columns, width), steps
        ):
            where = address(slot, first_column(sums, batch, row // sm.LANES) + column)
            out.asm.emit(
                opcode, where, a.at(batch, row, k), b.at(batch, column, k), meaning, 1 if k else adds
            )
