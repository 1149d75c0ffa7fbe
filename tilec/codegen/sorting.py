"""Compare-exchanges in registers and by shuffles, tallies by votes, and scatters to shared memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilec import dtypes
from tilec.codegen.assembly import Assembly, address, vector
from tilec.codegen.elements import (
    Element,
    Fragment,
    Literal,
    LocalIndex,
    Transfer,
    local_indices,
    register,
    to_words,
    with_entry,
)
from tilec.codegen.emitter import Emitter, emit
from tilec.dialects import sm
from tilec.dialects.layout import WARP
from tilec.dialects.tile.sorting import DIGIT_BITS, DIGITS
from tilec.dialects.types import dtype_of, layout_of

_Key = Sequence[str]  # the registers of its words, most significant first
_COUNTER_BYTES = 4


@emit.register
def _renumber(op: sm.RenumberOp, out: Emitter) -> None:
    source, shape = out[op.source], layout_of(op.result).local_shape
    old, ones = dict(zip(local_indices(source.shape), source.elements())), Literal(dtypes.u32.limits[1])
    out[op.result] = Fragment.of(shape, [old.get(index, ones) for index in local_indices(shape)])


@emit.register
def _compare_exchange(op: sm.CompareExchangeOp, out: Emitter) -> None:
    asm, axis, shape = out.asm, op.axis.data, layout_of(op.words[0]).local_shape
    keys: dict[LocalIndex, _Key] = {
        index: [register(asm, out[word][index], dtypes.u32) for word in op.words]
        for index in local_indices(shape)
    }
    for flip in op.flips.data:
        lanes, top = op.thread_flip(flip), op.thread_flip(1 << flip.bit_length() - 1)
        for index in keys:
            other = with_entry(index, axis, index[axis] ^ flip % shape[axis])
            if other < index:
                continue
            if not lanes:
                keys[index], keys[other] = _in_order(asm, keys[index], keys[other])
                continue
            is_lower = asm.has_none_of(out.thread, top)
            keys |= {
                own: _met(asm, keys[own], keys[given], lanes, is_lower)
                for own, given in {index: other, other: index}.items()
            }
    for number, result in enumerate(op.outputs):
        out[result] = Fragment.of(shape, [key[number] for key in keys.values()])


def _in_order(asm: Assembly, a: _Key, b: _Key) -> tuple[_Key, _Key]:
    if len(a) == 1:
        return [asm.fresh("r", "min.u32", *a, *b)], [asm.fresh("r", "max.u32", *a, *b)]
    stays = _is_less(asm, a, b)
    return _either(asm, stays, a, b), _either(asm, stays, b, a)


def _met(asm: Assembly, own: _Key, given: _Key, lanes: int, is_lower: str) -> _Key:
    """What becomes of a key that meets the one that another lane gives."""
    theirs = [asm.fresh("r", "shfl.sync.bfly.b32", word, lanes, 31, -1) for word in given]
    return _either(asm, asm.fresh("p", "xor.pred", _is_less(asm, own, theirs), is_lower), theirs, own)


def _either(asm: Assembly, condition: str, yes: _Key, no: _Key) -> _Key:
    return [asm.fresh("r", "selp.b32", x, y, condition) for x, y in zip(yes, no)]


def _is_less(asm: Assembly, a: _Key, b: _Key) -> str:
    if len(a) == 1:
        return asm.fresh("p", "setp.lt.u32", *a, *b)
    x, y = (asm.fresh("d", "mov.b64", vector([key[1], key[0]])) for key in (a, b))
    less = asm.fresh("p", "setp.lt.u64", x, y)
    if len(a) == 2:
        return less
    by_the_rest = asm.fresh("p", "setp.eq.and.u64", x, y, _is_less(asm, a[2:], b[2:]))
    return asm.fresh("p", "or.pred", less, by_the_rest)


@emit.register
def _counters(op: sm.CountersOp, out: Emitter) -> None:
    out[op.result] = out.own_buffer(op)


@emit.register
def _warp_tally(op: sm.WarpTallyOp, out: Emitter) -> None:
    asm, source, each = out.asm, out[op.digits], DIGITS // WARP
    warp, lane = asm.bit_field(out.thread, WARP, out.stage.warp_count), asm.bit_field(out.thread, 1, WARP)
    base = asm.value("r", "mad.lo.u32", warp, DIGITS * _COUNTER_BYTES, out.shared_address(op.counters))
    first = asm.value("r", "mad.lo.u32", lane, each * _COUNTER_BYTES, base)
    own = [address(first, i * _COUNTER_BYTES) for i in range(0, each, 4)]
    counts: list[Element] = []
    earlier: list[Element] = []
    for row in range(source.shape[0]):
        for where in own:
            asm.emit("st.shared.v4.b32", where, vector([register(asm, Literal(0), dtypes.i32)] * 4))
        asm.emit("bar.warp.sync", -1)
        for column in range(source.shape[1]):
            digit = register(asm, source[row, column], dtypes.i32)
            counter = address(asm.fresh("r", "mad.lo.u32", digit, _COUNTER_BYTES, base))
            if op.earlier.uses:
                earlier.append(_take_numbers(asm, digit, counter))
            else:
                asm.emit("red.shared.add.u32", counter, 1)
        asm.emit("bar.warp.sync", -1)
        for where in own:
            counts += (words := [asm.new("r") for _ in range(4)])
            asm.emit("ld.shared.v4.b32", vector(words), where)
    out[op.counts] = Fragment.of(layout_of(op.counts).local_shape, counts)
    if earlier:
        out[op.earlier] = Fragment.of(source.shape, earlier)


def _take_numbers(asm: Assembly, digit: str, counter: str) -> str:
    """Lanes with one digit find each other by a vote on each bit, and take their counter's next numbers."""

    def agreeing(bit: int) -> str:
        is_clear = asm.has_none_of(digit, 1 << bit)
        lanes = asm.fresh("r", "vote.sync.ballot.b32", is_clear, -1)
        asm.emit("not.b32", lanes, lanes, guard=f"!{is_clear}")
        return lanes

    peers = functools.reduce(lambda a, b: asm.fresh("r", "and.b32", a, b), map(agreeing, range(DIGIT_BITS)))
    before, after = (
        asm.fresh("r", "and.b32", peers, asm.value("r", "mov.u32", f"%lanemask_{side}"))
        for side in ("lt", "gt")
    )
    number = asm.fresh(
        "r", "add.u32", asm.fresh("r", "ld.shared.b32", counter), asm.fresh("r", "popc.b32", before)
    )
    is_last = asm.fresh("p", "setp.eq.u32", after, 0)
    asm.emit("bar.warp.sync", -1)
    asm.emit("st.shared.b32", counter, asm.fresh("r", "add.u32", number, 1), guard=is_last)
    asm.emit("bar.warp.sync", -1)
    return number


@emit.register
def _scatter(op: sm.ScatterOp, out: Emitter) -> None:
    asm, transfer = out.asm, Transfer(dtype_of(op.source), 1)
    out[op.result] = base = out.own_buffer(op)
    for element, place in zip(out[op.source].elements(), out[op.places].elements()):
        where = asm.value("r", "mad.lo.u32", register(asm, place, dtypes.i32), transfer.dtype.bytes, base)
        (data,) = to_words(asm, [element], transfer.dtype)
        asm.emit(f"st.shared.{transfer.suffix}", address(where), data, guard=out.owns(layout_of(op.source)))
