"""What a layout tells of a thread's positions, so that a mask costs nothing, or one comparison for a run."""

from __future__ import annotations

from collections.abc import Sequence

from tilec.analysis.dataflow import without_views
from tilec.analysis.residues import counting_axis, low_bits_of
from tilec.codegen.arithmetic import apply, compare_without_wrap
from tilec.codegen.elements import Element, Literal, LocalIndex, Offset, register, with_entry
from tilec.codegen.emitter import Emitter
from tilec.dialects import tile
from tilec.dialects.queries import maker
from tilec.dialects.types import dtype_of, is_tile, layout_of, shape_of
from tilec.reference.elementwise import evaluate_map

_NEAR = 1 << 20


def on_positions(
    op: tile.MapOp, index: LocalIndex, elements: Sequence[Element], out: Emitter
) -> Element | None:
    """An element of a map of integers, if there is a short way to it."""
    if op.kind.data == "eq" and (found := _is_one_position(op, elements, out)):
        return found
    if isinstance(op.of[0].owner, tile.IotaOp) and (found := _of_an_iota(op, index, elements, out)):
        return found
    if found := _within_a_run(op, index, elements, out):
        return found
    is_known = [isinstance(x, Literal) and tile.constant_of(y) is None for x, y in zip(elements, op.of)]
    if not any(is_known):
        return None
    match op.kind.data, *elements:  # one of them follows from the element's place in its thread
        case kind, Literal(a), Literal(b):
            return Literal(int(evaluate_map(kind, (a, b), dtype_of(op.of[-1]), dtype_of(op.result))))
        case "and", Literal(0), _:
            return Literal(0)
        case "add", Offset(base, delta), Literal(more) if abs(more) < _NEAR:
            return Offset(base, delta + int(more))
    return None


def _within_a_run(
    op: tile.MapOp, index: LocalIndex, elements: Sequence[Element], out: Emitter
) -> Element | None:
    """Neighbours get one register for `i >> 2`, so that CSE shares all that follows, such as Philox."""
    source, bits = op.of[0], low_bits_of(op)
    axis = counting_axis(source, bits, out.bounds) if bits else None
    if axis is None or layout_of(source).run_length(axis) % (1 << bits):
        return None
    within = index[axis] % (1 << bits)
    if op.kind.data == "and":
        return Literal(within & out.bounds(op.of[1]).low)
    first = out[source][with_entry(index, axis, index[axis] - within)]
    return apply(out.asm, "shr", [first, elements[1]], dtype_of(source))


def _is_one_position(op: tile.MapOp, elements: Sequence[Element], out: Emitter) -> Element | None:
    """`i == r` as a bit of a word: ptxas turns seven bits into predicates with one instruction."""
    own, other, asm = elements[0], op.of[1], out.asm
    if not isinstance(own, Offset) or not own.exact or is_tile(other) or dtype_of(other).bits != 32:
        return None
    if isinstance(wanted := elements[1], Literal) and isinstance(
        iota := without_views(op.of[0]).owner, tile.IotaOp
    ):
        if not layout_of(iota.result).is_a_thread_position(iota.axis.data, int(wanted.number) - own.delta):
            return Literal(0)
        return asm.value("p", "setp.eq.u32", own.base, int(wanted.number) - own.delta)
    first, bit = own.delta - own.delta % 32, own.delta % 32
    place = asm.value(
        "r", "sub.u32", out.register(other), register(asm, own._replace(delta=first), dtype_of(other))
    )
    word = asm.value("r", "shl.b32", asm.value("r", "mov.b32", 1), place)  # 0 from 32 places on
    return asm.value("p", "setp.ne.u32", asm.value("r", "and.b32", word, hex(1 << bit)), 0)


def _of_an_iota(
    op: tile.MapOp, index: LocalIndex, elements: Sequence[Element], out: Emitter
) -> Element | None:
    kind, own = op.kind.data, elements[0]
    if kind not in ("lt", "ge", "shr", "and") or not isinstance(own, Offset):
        return None
    iota, dtype, other = maker(op.of[0], tile.IotaOp), dtype_of(op.of[0]), out.bounds(op.of[1])
    layout, axis = layout_of(iota.result), iota.axis.data
    run = layout.run_length(axis)  # which divides the part that differs among threads
    if kind in ("lt", "ge"):
        farthest = layout.farthest(axis, index[axis] if shape_of(iota.result)[axis] > 1 else 0)
        if farthest < other.low or own.delta >= other.high:
            return Literal(int((farthest < other.low) == (kind == "lt")))
        if tile.NO_WRAP in op.attributes and other.divisible_by(run):
            first = own._replace(delta=own.delta - own.delta % run)
            return compare_without_wrap(out.asm, kind, [first, elements[1]], dtype)
    elif kind == "and":  # the two parts of a position have no bit in common
        if other.low == other.high >= 0 and run % (1 << other.low.bit_length()) == 0:
            return Literal(own.delta & other.low)
        if other.low == other.high >= 0 and layout.shape[axis].bit_count() == 1:
            base = register(out.asm, apply(out.asm, kind, [own.base, elements[1]], dtype), dtype)
            return Offset(base, own.delta & other.low, True)
    elif other.low == other.high and 0 <= other.low < 32 == dtype.bits and run % (1 << other.low) == 0:
        return Offset(out.asm.value("r", "shr.u32", own.base, other.low), own.delta >> other.low, True)
    return None
