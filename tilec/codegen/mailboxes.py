"""Waiting for what other blocks of the launch post to a mailbox."""

from __future__ import annotations

import functools

from tilec.codegen.elements import Fragment, Literal, copy_of, operand, register
from tilec.codegen.places import Places
from tilec.cost import tunables
from tilec.dialects.types import dtype_of
from tilec.dtypes import bool_


def receive(places: Places) -> Fragment:
    """A warp goes round until it has all its words. Each is read again only while it is 0."""
    asm, op, words = places.asm, places.op, {}
    reads: list[tuple[str, str, str]] = []
    for (index,), where, guard in places:
        fill = places.out[op.value][index]
        words[index] = copy_of(asm, operand(asm, fill, dtype_of(op.value)), dtype_of(op.value))
        reads.append(
            (words[index], where, asm.fresh("p", "mov.pred", guard or register(asm, Literal(1), bool_)))
        )
    done, again = asm.new_label("received"), asm.mark(asm.new_label("poll"))
    for word, where, is_missing in reads:
        asm.emit("ld.relaxed.gpu.global.b64", word, where, guard=is_missing)
    for word, _, is_missing in reads:
        asm.emit("and.pred", is_missing, is_missing, asm.fresh("p", "setp.eq.u64", word, 0))
    waits = functools.reduce(lambda a, b: asm.fresh("p", "or.pred", a, b), (read[2] for read in reads))
    asm.emit("bra.uni", done, guard=f"!{asm.fresh('p', 'vote.sync.any.pred', waits, -1)}")
    asm.emit("nanosleep.u32", tunables.POLL_NANOSECONDS)
    asm.emit("bra.uni", again)
    asm.mark(done)
    return Fragment(places.layout.local_shape, words.__getitem__)
