"""Atomics on global memory, by the threads themselves. `bound-accesses` has made them safe."""

from __future__ import annotations

from tilec import dtypes
from tilec.codegen.arithmetic import apply
from tilec.codegen.assembly import Assembly, vector
from tilec.codegen.elements import Fragment, class_of, copy_of, in_register, number_type, register
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.places import Places
from tilec.dialects import tile
from tilec.dialects.types import dtype_of
from tilec.dtypes import DType


@emit.register
def _atomic(op: tile.AtomicOp, out: Emitter) -> None:
    asm, places, value, dtype = out.asm, Places(op, out), out[op.value], dtype_of(op.value)
    if places.transfer.count > 1:
        for run, where, guard in places:
            terms = vector([register(asm, value[index], dtype) for index in run])
            asm.emit(f"red.global.add.v{len(run)}.f32", where, terms, guard=guard)
        return
    kind, olds = op.kind.data, {}
    operation = f"{'exch' if kind == 'exchange' else kind}.{atomic_type(kind, dtype)}"
    for (index,), where, guard in places:
        data = register(asm, value[index], dtype)
        if dtype.bits == 16:
            olds[index] = in_register(_add_half(op, out, where, asm.half(data, 0), guard), dtype)
        elif dtype.is_float and kind in ("min", "max"):
            olds[index] = float_extreme(asm, kind, where, data, dtype, guard)
        elif op.result.uses or not op.commutes:  # `red` has no swaps
            expected = [register(asm, out[op.expected][index], dtype)] if op.expected else []
            olds[index] = old = copy_of(asm, 0, dtype)
            asm.emit(f"atom.global.{operation}", old, where, *expected, data, guard=guard)
        else:
            asm.emit(f"red.global.{operation}", where, data, guard=guard)
    out[op.result] = Fragment(places.layout.local_shape, olds.__getitem__)


def atomic_type(kind: str, dtype: DType) -> str:
    if kind not in ("add", "min", "max"):
        return f"b{dtype.bits}"
    return f"u{dtype.bits}" if kind == "add" and dtype.is_integer else number_type(dtype)


def _add_half(op: tile.AtomicOp, out: Emitter, where: str, term: str, guard: str | None) -> str:
    """Adds an f16 or a bf16, and gives the old one in the low bits of a word."""
    asm, dtype = out.asm, dtype_of(op.value)
    old = asm.fresh("h", "mov.b16", 0)
    if dtype is dtypes.bf16 and not out.target.has_bf16_atomics:
        _add_bf16_by_swapping(asm, old, where, term, guard)
    elif op.result.uses:
        asm.emit(f"atom.global.add.noftz.{dtype}", old, where, term, guard=guard)
    else:
        asm.emit(f"red.global.add.noftz.{dtype}", where, term, guard=guard)
    return asm.fresh("r", "mov.b32", vector([old, old]))


def _add_bf16_by_swapping(asm: Assembly, old: str, where: str, term: str, guard: str | None) -> None:
    """Compare-and-swap, from the guess in `old`, until it succeeds. The warp loops as one."""
    zero, is_pending = asm.fresh("h", "mov.b16", 0), asm.fresh("p", "setp.eq.u32", 0, 0)
    if guard:
        asm.emit("and.pred", is_pending, is_pending, guard)
    again = asm.mark(asm.new_label("swap"))
    guess = asm.fresh("h", "mov.b16", old)
    total = asm.fresh("r", "add.rn.f32", *(asm.fresh("r", "mov.b32", vector([zero, x])) for x in (old, term)))
    new = asm.fresh("h", "cvt.rn.bf16.f32", total)
    asm.emit("atom.global.cas.b16", old, where, guess, new, guard=is_pending)
    asm.emit("setp.ne.b16", is_pending, old, guess)
    asm.emit("bra.uni", again, guard=asm.fresh("p", "vote.sync.any.pred", is_pending, -1))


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
