"""Channels: ring buffers with a full and an empty mbarrier to a slot, and their filling by `cp.async`."""

from __future__ import annotations

import contextlib
import itertools

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.analysis.dataflow import ancestors
from tilec.codegen import tensor_memory
from tilec.codegen.assembly import address
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.places import Places
from tilec.codegen.shared_memory import address_in, write
from tilec.cost import tunables
from tilec.dialects import sm
from tilec.dialects.layout import WARP
from tilec.dialects.queries import maker, ops_in
from tilec.dialects.traits import FillsSlot
from tilec.hardware.targets import LEAST_ASYNC_BYTES

_BARRIERS_OF_A_WARP = 24


def _sharers(ring: sm.ChannelOp) -> list[sm.ChannelOp]:
    """The rings that have its mbarriers, and so go round with it."""
    assert ring.parent is not None
    return [op for op in ring.parent.ops if isinstance(op, sm.ChannelOp) and op.barriers == ring.barriers]


def ends_of_a_step(op: sm.FetchOp | sm.TakeOp | sm.ReleaseOp) -> tuple[bool, bool]:
    """Whether it is the first, and whether the last, of its kind for the rings that share its mbarriers."""
    if len(rings := _sharers(maker(op.channel, sm.ChannelOp))) == 1 or op.parent is None:
        return True, True
    alike = [x for x in op.parent.ops if isinstance(x, type(op)) and x.channel.owner in rings]
    return op is alike[0], op is alike[-1]


class Cursor:
    """One side's place in a ring: a slot, and the parity of the times round."""

    def __init__(self, out: Emitter, channel: SSAValue, side: str) -> None:
        assert isinstance(channel.owner, sm.ChannelOp) and channel.owner.barriers is not None
        self.out, self.ring, self.barriers = out, channel.owner, channel.owner.barriers.data
        self.slot, self.phase = out.cursors[_sharers(self.ring)[0].result, side]

    def _at(self, start: int, size: int) -> str:
        return self.out.asm.fresh("r", "mad.lo.u32", self.slot, size, self.out.shared_memory(start))

    def buffer(self) -> str:
        if sm.shared_of(self.ring.result).in_tensor_memory:
            first, columns = self.ring.start // sm.COLUMN_BYTES, self.ring.slot_bytes // sm.COLUMN_BYTES
            start = self.out.asm.value("r", "add.u32", self.out.tensor_memory, first)
            return self.out.asm.fresh("r", "mad.lo.u32", self.slot, columns, start)
        return self._at(self.ring.start, self.ring.slot_bytes)

    def full(self) -> str:
        return address(self._at(self.barriers, 2 * sm.MBARRIER_BYTES))

    def empty(self) -> str:
        return address(self._at(self.barriers + sm.MBARRIER_BYTES, 2 * sm.MBARRIER_BYTES))

    def empty_by_lane(self) -> str:
        """The first lanes each get that of another block, so that one instruction arrives at all."""
        asm, own = self.out.asm, self._at(self.barriers + sm.MBARRIER_BYTES, 2 * sm.MBARRIER_BYTES)
        rank = asm.value("r", "and.b32", self.out.thread, self.ring.blocks - 1)
        return address(asm.fresh("r", "mapa.shared::cluster.u32", own, rank))

    def sign_flag(self) -> str:
        return self._at(self.barriers + 2 * sm.MBARRIER_BYTES * self.ring.slots.data, sm.MBARRIER_BYTES)

    def wait(self, barrier: str) -> None:
        self.out.wait_for_phase(barrier, self.phase)
        if self.ring.issuer:
            tensor_memory.fence(self.out, "after")

    def advance(self, when: str | None = None) -> None:
        asm = self.out.asm
        if self.ring.slots.data == 1:  # the slot stays 0, and so needs no register
            asm.emit("xor.b32", self.phase, self.phase, 1, guard=when)
            return
        asm.emit("add.u32", self.slot, self.slot, asm.fresh("r", "selp.b32", 1, 0, when) if when else 1)
        wraps = asm.fresh("p", "setp.eq.u32", self.slot, self.ring.slots.data)
        asm.emit("selp.b32", self.slot, 0, self.slot, wraps)
        asm.emit("xor.b32", self.phase, self.phase, asm.fresh("r", "selp.b32", 1, 0, wraps))

    def advance_by(self, count: str) -> None:
        """It divides by a multiplication, which is exact below 2³¹."""
        asm, slots = self.out.asm, self.ring.slots.data
        place, shift = asm.fresh("r", "add.u32", self.slot, count), (slots - 1).bit_length()
        laps = place
        if slots.bit_count() > 1:
            laps, shift = asm.fresh("r", "mul.hi.u32", place, -(-(1 << 31 + shift) // slots)), shift - 1
        laps = asm.fresh("r", "shr.u32", laps, shift)
        asm.emit("mad.lo.s32", self.slot, laps, -slots, place)
        asm.emit("xor.b32", self.phase, self.phase, asm.fresh("r", "and.b32", laps, 1))


@emit.register
def _channel(op: sm.ChannelOp, out: Emitter) -> None:
    asm = out.asm
    if any(take.channel is op.result and take.peeks is not None for take in ops_in(out.stage, sm.TakeOp)):
        out.seen_full[op.result] = asm.fresh("p", "setp.ne.u32", out.thread, out.thread)
    for side, phase in (("fetch", 1), ("take", 0), ("release", 0)):
        # A new mbarrier counts as having finished phase 1, so the first fetches do not wait.
        out.cursors[op.result, side] = asm.fresh("r", "mov.b32", 0), asm.fresh("r", "mov.b32", phase)


def _fillers_of(ring: sm.ChannelOp, out: Emitter) -> int:
    """How many threads arrive at its full barrier: one for each fetch or the issuer, else the whole role."""
    for filler in (use.operation for use in ring.result.uses):
        if filler.has_trait(FillsSlot) and not isinstance(filler, sm.FetchOp):
            roles = (op for op in ancestors(filler) if isinstance(op, sm.RoleOp))
            return next((role.threads.data for role in roles), out.threads)
    return len(_sharers(ring))


def _readers_of(ring: sm.ChannelOp, out: Emitter) -> int:
    """The threads that share a tile, or else a producer that converts it."""
    takes = (use.operation for use in ring.result.uses if isinstance(use.operation, sm.TakeOp))
    roles = (op for take in takes for op in ancestors(take) if isinstance(op, sm.RoleOp))
    return next((role.threads.data for role in roles if role.kind.data is sm.Role.PRODUCER), out.threads)


@emit.register
def _open_channels(op: sm.OpenChannelsOp, out: Emitter) -> None:
    barriers: list[tuple[int, int]] = []
    for ring in (ring for ring in ops_in(out.stage, sm.ChannelOp) if ring is _sharers(ring)[0]):
        assert ring.barriers is not None
        # By the issuer's MMAs and its reading of the sign flag, or by each warp that reads the slot.
        by_issuer = ring.issuer_side == sm.IssuerSide.TAKES
        warps = ring.blocks * _readers_of(ring, out) // WARP
        arrivals = [_fillers_of(ring, out), 1 + ring.has_sign_flags if by_issuer else warps]
        barriers += zip(itertools.count(ring.barriers.data, sm.MBARRIER_BYTES), arrivals * ring.slots.data)
    # A warp makes them one after another, and the first fetch waits for all, so deep rings take several.
    makers = min(-(-len(barriers) // _BARRIERS_OF_A_WARP), out.stage.warp_count // out.stage.cluster_size)
    for warp in range(makers):
        with out.one_thread(warp):
            for offset, count in barriers[warp::makers]:
                out.asm.emit("mbarrier.init.shared::cta.b64", address(out.shared_memory(0), offset), count)
            if out.target.has_clusters:
                out.asm.emit("fence.mbarrier_init.release.cluster")
    out.asm.emit("bar.sync", 0)
    if any(ring.multicast for ring in ops_in(out.stage, sm.ChannelOp)):
        out.asm.emit("barrier.cluster.arrive.relaxed.aligned")  # the fence has released all that matters
        out.asm.emit("barrier.cluster.wait.aligned")


def _whoever_runs(op: sm.TakeOp | sm.AcquireOp, out: Emitter) -> contextlib.AbstractContextManager[None]:
    """A thread that only waited, and never arrived, could fall a whole round behind."""
    return out.one_thread() if sm.is_the_issuers(op) else contextlib.nullcontext()


def peek(channel: SSAValue, out: Emitter) -> None:
    """Tests the next slot without waiting. Its take can then go straight on, if it was full."""
    cursor = Cursor(out, channel, "take")
    out.asm.emit(
        "mbarrier.test_wait.parity.shared::cta.b64", out.seen_full[channel], cursor.full(), cursor.phase
    )


@emit.register
def _take(op: sm.TakeOp, out: Emitter) -> None:
    out.settle()
    cursor, (is_first, is_last) = Cursor(out, op.channel, "take"), ends_of_a_step(op)
    if op.peeks is not None:
        out.asm.emit("bra", full := out.asm.new_label("full"), guard=out.seen_full[op.channel])
        cursor.wait(cursor.full())
        out.asm.mark(full)
    elif is_first:
        with _whoever_runs(op, out):
            cursor.wait(cursor.full())
    out[op.result] = cursor.buffer()
    if cursor.ring.has_sign_flags:
        out.sign_flags[op.result] = cursor.sign_flag()
    if is_last:
        cursor.advance()


def _is_read_by_threads(ring: sm.ChannelOp) -> bool:
    slots = [slot for use in ring.result.uses for slot in use.operation.results]
    readers = [use.operation for slot in slots for use in slot.uses]
    has_doubles = sm.shared_of(ring.result).dtype is dtypes.f64  # which `ldmatrix` cannot read
    return has_doubles or any(isinstance(op, sm.FromSharedOp | sm.FmaDotOp) for op in readers)


def _is_copied_into(ring: sm.ChannelOp) -> bool:
    return any(isinstance(use.operation, sm.CopyOp) for use in ring.result.uses)


def _follows_a_fence(release: sm.ReleaseOp) -> bool:
    """A put ends with a proxy fence, and the release of what threads have read starts with one."""
    if not isinstance(before := release.prev_op, sm.ReleaseOp):
        return isinstance(before, sm.PutOp)
    ring = maker(before.channel, sm.ChannelOp)
    is_fenced = not sm.is_the_issuers(before) and _is_read_by_threads(ring) and not _is_copied_into(ring)
    return is_fenced or _follows_a_fence(before)


def _is_releasing_lane(release: sm.ReleaseOp, ring: sm.ChannelOp, out: Emitter) -> str | None:
    """Any lane will do. After a vote, that picks one, so that ptxas cannot lift the release above it."""
    if ring.blocks > 1 or not isinstance(vote := release.prev_op, sm.AnyInWarpOp):
        return out.is_first_of(WARP - ring.blocks)
    picked = out.asm.fresh("r", "selp.b32", 1, 0, out.register(vote.result))
    return out.asm.fresh("p", "setp.eq.u32", out.asm.fresh("r", "and.b32", out.thread, WARP - 1), picked)


@emit.register
def _release(op: sm.ReleaseOp, out: Emitter) -> None:
    cursor, when = Cursor(out, op.channel, "release"), None if op.when is None else out.register(op.when)
    if sm.is_the_issuers(op):
        with out.one_thread():
            tensor_memory.commit(out, cursor.empty(), when)
            if cursor.ring.has_sign_flags:
                out.asm.emit("mbarrier.arrive.shared::cta.b64", "_", cursor.empty(), guard=when)
    else:
        if cursor.ring.issuer:  # the accumulator is read only when it is wanted
            out.settle()
            tensor_memory.fence(out, "before")
        if _is_read_by_threads(cursor.ring):
            # Or TMA may fill the slot again while the loads still queue.
            if out.target.has_tma and not (_follows_a_fence(op) or _is_copied_into(cursor.ring)):
                out.asm.emit("fence.proxy.async.shared::cta")
            out.asm.emit("bar.warp.sync", -1)  # one lane releases the slot for all
        if not ends_of_a_step(op)[1]:
            return
        guard = out.asm.both(_is_releasing_lane(op, cursor.ring, out), when)
        if cursor.ring.multicast:
            out.asm.emit("mbarrier.arrive.shared::cluster.b64", "_", cursor.empty_by_lane(), guard=guard)
        else:
            out.asm.emit("mbarrier.arrive.shared::cta.b64", "_", cursor.empty(), guard=guard)
    cursor.advance(when)


@emit.register
def _skip(op: sm.SkipOp, out: Emitter) -> None:
    for side in ("take", "release"):
        Cursor(out, op.channel, side).advance_by(out.low_word(op.count))
    if op.channel in out.seen_full:  # what it saw was the other warpgroup's slot
        out.asm.emit("setp.ne.u32", out.seen_full[op.channel], out.thread, out.thread)


@emit.register
def _drain_ring(op: sm.DrainRingOp, out: Emitter) -> None:
    cursor = Cursor(out, op.channel, "fetch")
    with out.one_thread():
        for _ in range(cursor.ring.slots.data):
            cursor.wait(cursor.empty())
            cursor.advance()


@emit.register
def _acquire(op: sm.AcquireOp, out: Emitter) -> None:
    cursor = Cursor(out, op.channel, "fetch")
    with _whoever_runs(op, out):
        cursor.wait(cursor.empty())


@emit.register
def _publish(op: sm.PublishOp, out: Emitter) -> None:
    cursor = Cursor(out, op.channel, "fetch")
    with out.one_thread():
        tensor_memory.commit(out, cursor.full())
    cursor.advance()


@emit.register
def _put(op: sm.PutOp, out: Emitter) -> None:
    cursor = Cursor(out, op.channel, "fetch")
    write(out, cursor.buffer(), sm.shared_of(op.channel), op.source)
    out.asm.emit("fence.proxy.async.shared::cta")
    out.asm.emit("mbarrier.arrive.shared::cta.b64", "_", cursor.full())
    cursor.advance()


@emit.register
def _copy(op: sm.CopyOp, out: Emitter) -> None:
    """By `cp.async`, which writes zeros when it reads no bytes. Smaller pieces go through registers."""
    asm, cursor = out.asm, Cursor(out, op.channel, "fetch")
    places, buffer, slot = Places(op, out), cursor.buffer(), sm.shared_of(op.channel)
    size, owner, pieces = places.transfer.count * slot.dtype.bytes, out.owns(places.layout), iter(places)
    if size >= LEAST_ASYNC_BYTES:
        # With a cache policy, an H200 has stopped at it as at an illegal instruction.
        opcode = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global"
        for run, source, valid in pieces:
            target = address_in(out, buffer, slot, places.layout, run[0])
            read = [asm.value("r", "selp.b32", size, 0, valid)] if valid else []
            asm.emit(opcode, target, source, size, *read, guard=owner)
        asm.emit("cp.async.mbarrier.arrive.noinc.shared::cta.b64", cursor.full())
    else:
        while batch := [
            (x[0][0], places.load(*x)) for x in itertools.islice(pieces, tunables.LOADS_IN_FLIGHT)
        ]:
            for index, (word,) in batch:
                target = address_in(out, buffer, slot, places.layout, index)
                asm.emit(f"st.shared.{places.transfer.suffix}", target, word, guard=owner)
        asm.emit("mbarrier.arrive.shared::cta.b64", "_", cursor.full())
    cursor.advance()
