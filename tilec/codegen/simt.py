"""The SIMT GEMM: FMAs on operands that each thread reads from shared memory with plain loads."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from tilec.abi.variant import padded_length
from tilec.codegen.conversions import converted
from tilec.codegen.elements import Fragment, Literal, copy_of, local_indices, number_type, operand
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.shared_memory import read
from tilec.cost import tunables
from tilec.dialects import sm
from tilec.dialects.layout import Digit
from tilec.dialects.types import dtype_of, layout_of


@emit.register
def _fma_dot(op: sm.FmaDotOp, out: Emitter) -> None:
    """A loop over K, in which each thread reads just its own rows and columns, and widens them."""
    asm, layout, dtype = out.asm, layout_of(op.result), dtype_of(op.result)
    depth, last = sm.shared_of(op.a).shape[-1], len(layout.axes) - 1
    addend = Fragment((), lambda _: Literal(0)) if op.addend is None else out[op.addend]
    indices = list(local_indices(layout.local_shape))
    sums = [copy_of(asm, operand(asm, addend[i], dtype), dtype) for i in indices]
    is_large = len(indices) >= tunables.LEAST_UNROLLED_SUMS and isinstance(op.b.owner, sm.TakeOp)
    step = math.gcd(depth, tunables.FMA_UNROLL)
    steps = math.gcd(depth // step, padded_length(tunables.MOST_UNROLLED_FMAS // len(indices) // step))
    steps = steps if is_large else 1
    k = asm.fresh("r", "mov.b32", 0) if step * steps < depth else None
    top = asm.mark(asm.new_label("sum")) if k else ""

    def factors(buffer: SSAValue, axis: int, first: int) -> Fragment:
        shared, own = sm.shared_of(buffer), layout.with_axis(axis, [Digit(step)])
        narrow = read(out, out.shared_address(buffer), shared, own, (axis, k, first))
        return Fragment(own.local_shape, lambda i: converted(asm, narrow[i], shared.dtype, dtype, out.target))

    opcode = f"{'fma.rn' if dtype.is_float else 'mad.lo'}.{number_type(dtype)}"
    for first in range(0, step * steps, step):
        rows, columns = factors(op.a, last, first), factors(op.b, last - 1, first)
        for j in range(step):
            for (*batch, row, column), total in zip(indices, sums):
                asm.emit(opcode, total, str(rows[(*batch, row, j)]), str(columns[(*batch, j, column)]), total)
    if k:
        asm.emit("add.u32", k, k, step * steps)
        asm.emit("bra.uni", top, guard=asm.fresh("p", "setp.lt.u32", k, depth))
        asm.forget()
    out[op.result] = Fragment.of(layout.local_shape, sums)
