"""Loads and stores by the threads themselves. `bound-accesses` has made them safe."""

from __future__ import annotations

from tilec.abi import plan
from tilec.codegen import mailboxes, skewed
from tilec.codegen.elements import Fragment, from_words, to_words
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.places import Places
from tilec.dialects import sm, tile
from tilec.dialects.tile.structure import is_mailbox
from tilec.dialects.types import dtype_of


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
    for run, where, guard in places:
        words = to_words(out.asm, [value[index] for index in run], dtype_of(op.value))
        places.store(places.transfer, where, words, guard)
