"""Partial sums on their way between blocks: through distributed shared memory, or through workspace.

All blocks have one layout, so a thread's registers go, 16 bytes at a time, to the thread with its number.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilec.abi import plan
from tilec.codegen.assembly import Assembly, address, vector
from tilec.codegen.elements import Fragment, Literal, copy_of, local_indices, operand
from tilec.codegen.emitter import CONSUMER_BARRIER, Emitter, emit
from tilec.dialects import sm
from tilec.dialects.layout import WARP
from tilec.dialects.queries import maker
from tilec.dialects.tile.structure import configured
from tilec.dialects.types import dtype_of
from tilec.dtypes import DType

_PIECE_BYTES = 4 * sm.PIECE_WORDS
_MOST_UNROLLED_WORDS = 128  # more are added in a loop, since code that runs once comes from a cold cache


class _Sums:
    """The registers of a thread's parts, which become its totals in place."""

    def __init__(self, op: sm.PartialSums, out: Emitter) -> None:
        out.settle()
        self.asm, self.registers, self.words = out.asm, list[tuple[str, DType]](), op.words
        # Those of f64 come first, so that none straddles two pieces.
        for part, total in sorted(zip(op.parts, op.totals), key=lambda pair: -dtype_of(pair[0]).bits):
            dtype, given = dtype_of(part), out[part]
            # By squares of 2×2, as an MMA has them in neighbouring registers.
            order = sorted(local_indices(given.shape), key=lambda index: [i // 2 for i in index])
            own = {index: copy_of(out.asm, operand(out.asm, given[index], dtype), dtype) for index in order}
            out[total] = Fragment(given.shape, own.__getitem__)
            self.registers += [(name, dtype) for name in own.values()]

    def pieces(self) -> list[str]:
        halves = (
            self.asm.halves("r", name) if dtype.bits == 64 else [name] for name, dtype in self.registers
        )
        words = list(itertools.chain.from_iterable(halves))
        words += words[-1:] * (self.words - len(words))
        return [vector(words[i : i + sm.PIECE_WORDS]) for i in range(0, self.words, sm.PIECE_WORDS)]

    def add(self, opcode: str, base: str, offset: int, pitch: int) -> None:
        """Those in memory, whose pieces are `pitch` bytes apart."""

        def loaded() -> Iterator[str]:
            for number in itertools.count():
                words = [self.asm.new("r") for _ in range(sm.PIECE_WORDS)]
                self.asm.emit(f"{opcode}.v4.b32", vector(words), address(base, offset + number * pitch))
                yield from words

        words = loaded()
        for name, dtype in self.registers:
            term = next(words)
            term = self.asm.fresh("d", "mov.b64", vector([term, next(words)])) if dtype.bits == 64 else term
            self.asm.emit(f"add.rn.{dtype}" if dtype.is_float else "add.s32", name, name, term)

    def clear(self) -> None:
        """To -0, which changes no bit of what is added to it."""
        for name, dtype in self.registers:
            zero = operand(self.asm, Literal(-0.0 if dtype.is_float else 0), dtype)
            self.asm.emit(f"mov.b{dtype.bits}", name, zero)


def _mbarriers(inbox: sm.InboxOp, out: Emitter) -> tuple[str, str]:
    """This warp's: `full` counts the bytes that come to it, and `invited` lets it send."""
    start = out.shared_memory(configured(inbox.barriers).data)
    full = out.asm.value("r", "mad.lo.u32", out.warp, 2 * sm.MBARRIER_BYTES, start)
    return full, out.asm.value("r", "add.u32", full, sm.MBARRIER_BYTES)


@emit.register
def _inbox(op: sm.InboxOp, out: Emitter) -> None:
    asm = out.asm
    out[op.result] = out.shared_memory(op.start)
    leads = asm.both(out.is_first_of(WARP - 1), asm.value("p", "setp.lt.u32", out.warp, out.stage.warp_count))
    for barrier in _mbarriers(op, out):
        asm.emit("mbarrier.init.shared::cta.b64", address(barrier), 1, guard=leads)
    asm.emit("fence.mbarrier_init.release.cluster")
    asm.emit("bar.warp.sync", -1)
    asm.emit("barrier.cluster.arrive.relaxed.aligned")


class _ClusterSum:
    """A warp's *owner* is the block that finishes its rows. The others send, and are numbered by rank."""

    def __init__(self, op: sm.ClusterSumOp, out: Emitter) -> None:
        self.out, self.asm, self.sums = out, out.asm, _Sums(op, out)
        asm, inbox = out.asm, maker(configured(op.inbox), sm.InboxOp)
        shared = sm.shared_of(inbox.result)
        warps, self.slots, _, _ = shared.shape
        self.senders, self.slot_bytes = configured(out.stage.split_k).data - 1, shared.offset(1, 1)
        self.invites = bool(inbox.over) or self.slots < self.senders
        if inbox.over:  # every warp's MMAs have read the rings
            out.barrier()
        self.rank = self._in_the_cluster = out.counting_members("%cluster_ctarank")
        if out.member:  # a cluster of bundles may have several tiles
            parts = self.senders + 1
            self.rank = asm.fresh("r", "mad.lo.s32", _quotient(asm, self.rank, parts), -parts, self.rank)
        self.owner = _quotient(asm, out.warp, warps)
        self.lane = asm.value("r", "and.b32", out.thread, WARP - 1)
        own = asm.value("r", "mad.lo.s32", self.owner, -warps, out.warp)
        base = asm.value("r", "mad.lo.u32", own, shared.offset(0, 1), out.shared_address(inbox.result))
        self.base = asm.value("r", "mad.lo.u32", self.lane, _PIECE_BYTES, base)
        self.full, self.invited = _mbarriers(inbox, out)

    def _at_rank(self, local: str, rank: str) -> str:
        """The same place in another block's shared memory."""
        asm, out, members = self.asm, self.out, self.out.stage.bundle_size
        if out.member:
            other = asm.value(
                "r", "add.u32", asm.value("r", "sub.u32", self._in_the_cluster, self.rank), rank
            )
            rank = _quotient(asm, other, members)
            apart = asm.value("r", "sub.s32", asm.value("r", "mad.lo.s32", rank, -members, other), out.member)
            local = asm.value("r", "mad.lo.s32", apart, out.member_bytes, local)
        return asm.value("r", "mapa.shared::cluster.u32", local, rank)

    def send(self) -> None:
        asm = self.asm
        is_later = asm.value("r", "selp.b32", 1, 0, asm.value("p", "setp.gt.u32", self.rank, self.owner))
        slot = asm.value("r", "sub.u32", self.rank, is_later)
        if self.slots < self.senders:
            slot = asm.value("r", "mad.lo.s32", _quotient(asm, slot, self.slots), -self.slots, slot)
        here = asm.value("r", "mad.lo.u32", slot, self.slot_bytes, self.base)
        there, full = (self._at_rank(x, self.owner) for x in (here, self.full))
        if self.invites:
            self.out.wait_for_phase(address(self.invited), 0)
        opcode = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        for number, piece in enumerate(self.sums.pieces()):
            asm.emit(opcode, address(there, number * WARP * _PIECE_BYTES), piece, address(full))

    def receive(self) -> None:
        asm = self.asm
        for phase, first in enumerate(range(0, self.senders, self.slots)):
            count, leads = min(self.slots, self.senders - first), self.out.is_first_of(WARP - 1)
            if phase:  # every lane has read the round before
                asm.emit("bar.warp.sync", -1)
            opcode = "mbarrier.arrive.expect_tx.shared::cta.b64"
            asm.emit(opcode, "_", address(self.full), count * self.slot_bytes, guard=leads)
            if self.invites:
                self._invite(first, count)
            self.out.wait_for_phase(address(self.full), phase % 2)
            self._add(count)

    def _invite(self, first: int, count: int) -> None:
        """A lane for each sender."""
        asm = self.asm
        sender = asm.value("r", "add.u32", asm.value("r", "min.u32", self.lane, count - 1), first)
        is_later = asm.value("r", "selp.b32", 1, 0, asm.value("p", "setp.ge.u32", sender, self.rank))
        rank = asm.value("r", "add.u32", sender, is_later)
        there = self._at_rank(self.invited, rank)
        has_one = asm.value("p", "setp.lt.u32", self.lane, count)
        asm.emit("mbarrier.arrive.shared::cluster.b64", "_", address(there), guard=has_one)

    def _add(self, count: int) -> None:
        asm, pitch = self.asm, WARP * _PIECE_BYTES
        if count == 1 or count * self.sums.words <= _MOST_UNROLLED_WORDS:
            for slot in range(count):
                self.sums.add("ld.shared", self.base, slot * self.slot_bytes, pitch)
            return
        passed = asm.fresh("r", "mov.b32", 0)
        top = asm.mark(asm.new_label("add"))
        self.sums.add("ld.shared", asm.fresh("r", "add.u32", self.base, passed), 0, pitch)
        asm.emit("add.u32", passed, passed, self.slot_bytes)
        asm.emit("bra.uni", top, guard=asm.fresh("p", "setp.lt.u32", passed, count * self.slot_bytes))


def _quotient(asm: Assembly, small: str, divisor: int) -> str:
    """Exact for numbers up to 32."""
    return asm.value("r", "shr.u32", asm.value("r", "mul.lo.u32", small, -(-(1 << 16) // divisor)), 16)


@emit.register
def _cluster_sum(op: sm.ClusterSumOp, out: Emitter) -> None:
    asm, exchange = out.asm, _ClusterSum(op, out)
    receiving, done = asm.new_label("receive"), asm.new_label("summed")
    out[op.finishes] = owns = asm.fresh("p", "setp.eq.u32", exchange.rank, exchange.owner)
    asm.emit("bra.uni", receiving, guard=owns)
    exchange.send()
    asm.emit("bra.uni", done)
    asm.mark(receiving)
    exchange.receive()
    asm.mark(done)


@emit.register
def _stream_sum(op: sm.StreamSumOp, out: Emitter) -> None:
    """A block has row `2 * block` for a tile's tail, and the next for any other part. The tail's counts."""
    asm, sums, pitch = out.asm, _Sums(op, out), out.threads * _PIECE_BYTES
    block, first, last = map(out.low_word, (op.block, op.first, op.last))
    leaving, adding, done = map(asm.new_label, ("leave", "add", "summed"))
    out[op.finishes] = finishes = asm.fresh("p", "setp.eq.u32", first, last)
    asm.emit("bra.uni", done, guard=finishes)
    rows, counters = (
        out.long_parameter(plan.Address(out.host_name(configured(x)))) for x in (op.workspace, op.counters)
    )
    rows = asm.fresh("d", "mad.wide.u32", out.thread, _PIECE_BYTES, rows)
    counter = address(asm.fresh("d", "mad.wide.u32", last, 4, counters))
    others, leads = asm.fresh("r", "sub.u32", last, first), asm.fresh("p", "setp.eq.u32", out.thread, 0)
    is_tail = asm.fresh("p", "setp.eq.u32", block, last)
    row = asm.fresh(
        "r", "mad.lo.s32", last, 2, asm.fresh("r", "selp.b32", -1, 0, is_tail)
    )  # the first to add

    def row_at(number: str) -> str:
        return asm.fresh("d", "mad.wide.u32", number, pitch * sums.words // sm.PIECE_WORDS, rows)

    def count(opcode: str, *operands: int) -> None:
        """One thread reads the counter, and the barrier passes on what that has made visible."""
        seen = asm.fresh("r", "mov.b32", 0)
        asm.emit(opcode, seen, counter, *operands, guard=leads)
        are_there = asm.fresh("p", "setp.eq.u32", seen, others)
        asm.emit("bar.red.or.pred", finishes, CONSUMER_BARRIER, out.threads, are_there)

    asm.emit("bra.uni", leaving, guard=f"!{is_tail}")
    count("ld.acquire.gpu.global.u32")
    asm.emit("bra.uni", adding, guard=finishes)
    asm.mark(leaving)
    own = row_at(asm.fresh("r", "mad.lo.u32", block, 2, asm.fresh("r", "selp.b32", 0, 1, is_tail)))
    for number, piece in enumerate(sums.pieces()):
        asm.emit("st.global.cg.v4.b32", address(own, number * pitch), piece)
    out.barrier()
    count("atom.acq_rel.gpu.global.add.u32", 1)
    asm.emit("bra.uni", done, guard=f"!{finishes}")
    asm.emit("bra.uni", adding, guard=is_tail)
    sums.clear()  # the order must not depend on who comes last
    asm.mark(adding)
    sums.add("ld.global.cg", row_at(row), 0, pitch)
    asm.emit("or.b32", row, asm.fresh("r", "sub.s32", row, 2), 1)
    asm.emit("bra.uni", adding, guard=asm.fresh("p", "setp.gt.s32", row, asm.fresh("r", "shl.b32", first, 1)))
    asm.mark(done)


def clearing(words: int, parameter: str, waits: bool) -> Assembly:
    """The body of an entry that zeroes workspace. A memset would end a chain of dependent launches."""
    asm = Assembly()
    block, thread = (asm.fresh("r", "mov.u32", special) for special in ("%ctaid.x", "%tid.x"))
    word = asm.fresh("r", "mad.lo.u32", block, words, thread)
    where = asm.fresh("d", "mad.wide.u32", word, 4, asm.fresh("d", "ld.param.b64", address(parameter)))
    if waits:
        asm.emit("griddepcontrol.wait")
    asm.emit("st.global.b32", address(where), 0)
    asm.emit("ret")
    return asm
