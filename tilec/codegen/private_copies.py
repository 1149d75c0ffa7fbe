"""Atomics on a block's own copies of a tensor, in shared memory."""

from __future__ import annotations

from tilec import dtypes
from tilec.codegen.arithmetic import apply
from tilec.codegen.assembly import address
from tilec.codegen.atomics import atomic_type, float_extreme
from tilec.codegen.conversions import converted
from tilec.codegen.elements import (
    Element,
    Fragment,
    Literal,
    bits_type,
    class_of,
    in_register,
    local_indices,
    operand,
    register,
)
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.places import guard_of
from tilec.dialects import sm
from tilec.dialects.layout import WARP
from tilec.dialects.types import dtype_of, layout_of


@emit.register
def _private_copies(op: sm.PrivateCopiesOp, out: Emitter) -> None:
    asm, dtype = out.asm, sm.shared_of(op.result).dtype
    out[op.result] = base = out.own_buffer(op)
    identity, end = register(asm, Literal(op.identity), dtype), asm.value("r", "add.u32", base, op.bytes)
    pointer = asm.fresh("r", "mad.lo.u32", out.thread, dtype.bytes, base)
    left = asm.fresh("r", "mov.b32", -(-op.bytes // (out.threads * dtype.bytes)))
    top = asm.mark(asm.new_label("clear"))
    is_inside = asm.fresh("p", "setp.lt.u32", pointer, end)
    asm.emit(f"st.shared.{bits_type(dtype)}", address(pointer), identity, guard=is_inside)
    asm.emit("add.u32", pointer, pointer, out.threads * dtype.bytes)
    asm.emit("sub.u32", left, left, 1)
    asm.emit("bra.uni", top, guard=asm.fresh("p", "setp.ne.u32", left, 0))
    asm.forget()


def _copy_for_lane(out: Emitter, copies: sm.PrivateCopiesOp, turn: int = 0) -> str:
    shared = sm.shared_of(copies.result)
    lane = out.asm.value("r", "xor.b32", out.thread, turn) if turn else out.thread
    number = out.asm.value("r", "and.b32", lane, shared.shape[-1] - 1)
    return out.asm.value("r", "mad.lo.u32", number, shared.dtype.bytes, out.shared_address(copies.result))


@emit.register
def _private_atomic(op: sm.PrivateAtomicOp, out: Emitter) -> None:
    asm, layout, dtype, copies = out.asm, layout_of(op.value), dtype_of(op.value), sm.copies_of(op.copies)
    kind, shared = copies.kind.data, sm.shared_of(op.copies)
    for local in local_indices(layout.local_shape):
        pointer, constant = _copy_for_lane(out, copies), 0
        for axis, index in enumerate(op.indices):
            stride = shared.offset(axis, 1)
            start = converted(asm, out[index.start][local], dtype_of(index.start), dtypes.i32, out.target)
            pointer = asm.value("r", "mad.lo.u32", start, stride, pointer)
            if index.axis >= 0:
                pointer = asm.value(
                    "r", "mad.lo.u32", out.thread_position(layout, index.axis), stride, pointer
                )
                constant += stride * layout.register_positions(index.axis)[local[index.axis]]
        where, value, guard = address(pointer, constant), out[op.value][local], guard_of(op, out, local)
        if guard and dtype.is_integer and dtype.bits == 32:  # ptxas would branch round each one
            lane = asm.value("r", "and.b32", out.thread, WARP - 1)
            spare = asm.value("r", "mad.lo.u32", lane, dtype.bytes, out.shared_address(op.copies))
            spare = asm.value("r", "add.u32", spare, shared.bytes - constant)
            where, guard = address(asm.value("r", "selp.b32", pointer, spare, guard), constant), None
        if dtype.is_float and kind != "add":
            float_extreme(asm, kind, where, register(asm, value, dtype), dtype, guard, "shared")
        else:
            opcode = f"red.shared.{kind}.{atomic_type(kind, dtype)}"
            asm.emit(opcode, where, operand(asm, value, dtype), guard=guard)


@emit.register
def _join_copies(op: sm.JoinCopiesOp, out: Emitter) -> None:
    """Each lane starts at its own copy, so that lanes read different banks."""
    asm, layout, dtype, copies = out.asm, layout_of(op.result), dtype_of(op.result), sm.copies_of(op.copies)
    shared, totals = sm.shared_of(op.copies), []
    for local in local_indices(layout.local_shape):
        position = converted(asm, out[op.positions][local], dtype_of(op.positions), dtypes.i32, out.target)
        total: Element | None = None
        for turn in range(shared.shape[-1]):
            pointer = asm.value("r", "mad.lo.u32", position, shared.pitch, _copy_for_lane(out, copies, turn))
            part = in_register(
                asm.fresh(class_of(dtype), f"ld.shared.{bits_type(dtype)}", address(pointer)), dtype
            )
            total = part if total is None else apply(asm, copies.kind.data, [total, part], dtype)
        totals.append(total)
    out[op.result] = Fragment.of(layout.local_shape, totals)
