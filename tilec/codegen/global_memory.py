"""Loads, stores and atomics by the threads themselves. `bound-accesses` has made them safe."""

from __future__ import annotations

from tilec import dtypes
from tilec.abi import plan
from tilec.codegen import mailboxes, skewed
from tilec.codegen.arithmetic import apply
from tilec.codegen.assembly import Assembly, vector
from tilec.codegen.elements import Fragment, class_of, copy_of, from_words, number_type, register, to_words
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.places import Places
from tilec.dialects import sm, tile
from tilec.dialects.tile.structure import is_mailbox
from tilec.dialects.types import dtype_of
from tilec.dtypes import DType


@emit.register
def _load(op: tile.LoadOp, out: Emitter) -> None:
    places, loaded = Places(op, out), {}
    if is_mailbox(op.base):
        out[op.result] = mailboxes.receive(places)
        return
    if op.skewed:
        out.defer(op.result, Fragment(places.layout.local_shape, skewed.load(places)))
        return
    for run, where, guard in places:
        words = places.load(run, where, guard)
        loaded |= zip(run, from_words(out.asm, words, dtype_of(op.tile), len(run)))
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
def _address(op: sm.AddressOp, out: Emitter) -> None:
    in_bytes = out.long_parameter(plan.Address(out.host_name(op.tensor)))
    out[op.result] = out.asm.value("d", "shr.u64", in_bytes, dtype_of(op.tensor).bytes.bit_length() - 1)


@emit.register
def _store(op: tile.StoreOp, out: Emitter) -> None:
    places, value = Places(op, out), out[op.value]
    if op.skewed:
        skewed.store(places)
        return
    opcode = "st.relaxed.gpu.global" if is_mailbox(op.base) else "st.global"
    for run, where, guard in places:
        words = to_words(out.asm, [value[index] for index in run], dtype_of(op.value))
        out.asm.emit(f"{opcode}.{places.transfer.suffix}", where, places.transfer.data(words), guard=guard)


@emit.register
def _atomic(op: tile.AtomicOp, out: Emitter) -> None:
    asm, places, value, dtype = out.asm, Places(op, out), out[op.value], dtype_of(op.value)
    if places.transfer.count > 1:
        for run, where, guard in places:
            terms = vector([register(asm, value[index], dtype) for index in run])
            asm.emit(f"red.global.add.v{len(run)}.f32", where, terms, guard=guard)
        return
    kind, olds = op.kind.data, {}
    type = atomic_type(kind, dtype)
    for (index,), where, guard in places:
        data = register(asm, value[index], dtype)
        if dtype.is_float and kind != "add":
            olds[index] = float_extreme(asm, kind, where, data, dtype, guard)
        elif op.result.uses:
            olds[index] = old = copy_of(asm, 0, dtype)
            asm.emit(f"atom.global.{kind}.{type}", old, where, data, guard=guard)
        else:
            asm.emit(f"red.global.{kind}.{type}", where, data, guard=guard)
    out[op.result] = Fragment(places.layout.local_shape, olds.__getitem__)


def atomic_type(kind: str, dtype: DType) -> str:
    return f"u{dtype.bits}" if kind == "add" and dtype.is_integer else number_type(dtype)


def float_extreme(
    asm: Assembly, kind: str, where: str, value: str, dtype: DType, guard: str | None, space: str = "global"
) -> str:
    """Floats with a clear sign bit order as signed integers, the others in reverse as unsigned ones.

    A NaN becomes the pattern that wins in both orders. One that was there may lose, so it is put back.
    """

    def is_nan(number: str) -> str:
        return register(asm, apply(asm, "ne", [number, number], dtype), dtypes.bool_)

    bits, opposite = dtype.bits, "min" if kind == "max" else "max"
    winner = hex((1 << (bits - (kind == "max"))) - 1)
    value = asm.value(class_of(dtype), f"selp.b{bits}", winner, value, is_nan(value))
    old = copy_of(asm, 0, dtype)
    for operation, test in ((f"{kind}.s{bits}", "ge"), (f"{opposite}.u{bits}", "lt")):
        has_sign = asm.value("p", f"setp.{test}.s{bits}", value, 0)
        asm.emit(f"atom.{space}.{operation}", old, where, value, guard=asm.both(guard, has_sign))
    asm.emit(f"red.{space}.max.{'s' if kind == 'max' else 'u'}{bits}", where, winner, guard=is_nan(old))
    return old
