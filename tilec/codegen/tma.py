"""TMA, the tensor memory accelerator: loads into channels, and an epilogue's stores through staging."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from xdsl.ir import SSAValue

from tilec.abi import plan
from tilec.codegen.assembly import address, vector
from tilec.codegen.cache_hints import caching_of
from tilec.codegen.channels import Cursor, ends_of_a_step
from tilec.codegen.elements import register, to_words
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.mma import squares
from tilec.codegen.shared_memory import swizzled_address
from tilec.codegen.tma_boxes import Boxes, Load, address_of, map_for
from tilec.dialects import sm
from tilec.dialects.layout import WARP, WARPGROUP, Layout
from tilec.dialects.queries import maker, ops_in
from tilec.dialects.sm.memory import ADDED_COLUMNS, STAGED_COLUMNS
from tilec.dialects.types import dtype_of, layout_of, shape_of
from tilec.dtypes import f32

_MAX_BOX_ROWS = 256
_WARP_ROWS, _LINE_BYTES = 16, 128
_FIRST_STAGING_BARRIER = 8  # one to a warpgroup, above those that `control.py` uses


def _rows_to_fetch(op: Load) -> int:
    """Of a slot, by this block."""
    return sm.shared_of(op.channel).shape[0] // maker(op.channel, sm.ChannelOp).blocks


def _box_rows(op: Load) -> int:
    return _rows_to_fetch(op) // -(-_rows_to_fetch(op) // _MAX_BOX_ROWS)


def _map_of(op: Load, out: Emitter) -> plan.TensorMap:
    slot = sm.shared_of(op.channel)
    return map_for(op, out, _box_rows(op), slot.chunk_columns, slot.swizzle)


def _chunks_of(op: sm.StoreAsyncOp, out: Emitter) -> list[tuple[range, plan.TensorMap]]:
    """A warp's columns, as they leave. The last chunk has a narrower box, and so stays within the tile."""
    share, chunks = shape_of(op.value)[1] // out.stage.warps_across, []
    if op.adds:
        added = map_for(op, out, _WARP_ROWS, ADDED_COLUMNS, _LINE_BYTES)
        return [(range(start, start + ADDED_COLUMNS), added) for start in range(0, share, ADDED_COLUMNS)]
    for start in range(0, share, STAGED_COLUMNS):
        width = min(STAGED_COLUMNS, share - start)
        swizzle = 2 * width if width in (16, 32, 64) else 0  # other pitches mostly avoid bank conflicts
        rows = _WARP_ROWS * op.team_warps
        box = (width, rows, 2 * rows) if op.transposed else (_WARP_ROWS, width, swizzle)
        chunks.append((range(start, start + width), map_for(op, out, *box)))
    return chunks


def prefetch_tensor_maps(out: Emitter) -> None:
    """Each would otherwise cost a trip to memory at its first use, one after another."""
    maps = [_map_of(op, out) for op in ops_in(out.stage, sm.FetchOp)]
    maps += [x for op in ops_in(out.stage, sm.StoreAsyncOp) for _, x in _chunks_of(op, out)]
    if maps:
        with out.one_thread():
            for tensor_map in dict.fromkeys(maps):
                out.asm.emit("prefetch.tensormap", address(address_of(tensor_map, out)))


@emit.register
def _fetch(op: sm.FetchOp, out: Emitter) -> None:
    cursor, (is_first, is_last) = Cursor(out, op.channel, "fetch"), ends_of_a_step(op)
    # Only the thread that fills the slot may wait for it, or a warp that then meets: another could fall a
    # whole round behind. A warp that never diverges keeps its cursors in the uniform registers.
    with out.one_thread() if op.warp is None else out.one_warp(op.warp.data), _unless(op.done, out):
        if is_first:
            cursor.wait(cursor.empty())
        _fill(op, cursor, out, guard=None if op.warp is None else out.elected())
    if is_last:
        cursor.advance()


@contextlib.contextmanager
def _unless(condition: SSAValue | None, out: Emitter) -> Iterator[None]:
    if condition is None:
        yield
        return
    out.asm.emit("bra", done := out.asm.new_label("fetched"), guard=out.register(condition))
    yield
    out.asm.mark(done)


@emit.register
def _fetch_early(op: sm.FetchEarlyOp, out: Emitter) -> None:
    cursor = Cursor(out, op.channel, "fetch")
    cursor.slot = out.register(op.slot)
    with out.one_thread():
        _fill(op, cursor, out, guard=None)


def _fill(op: Load, cursor: Cursor, out: Emitter, guard: str | None) -> None:
    asm, slot = out.asm, sm.shared_of(op.channel)
    full, buffer = cursor.full(), cursor.buffer()
    asm.emit("mbarrier.arrive.expect_tx.shared::cta.b64", "_", full, slot.bytes, guard=guard)
    boxes, mode = Boxes(op, _map_of(op, out), out), ".im2col" if op.im2col else ""
    opcode = f"{boxes.opcode}.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
    rows, receivers = _rows_to_fetch(op), []
    if cursor.ring.multicast:  # the other rows come from the other blocks
        opcode += ".multicast::cluster"
        receivers = [asm.value("h", "mov.b16", (1 << cursor.ring.blocks) - 1)]
        buffer = asm.value("r", "mad.lo.u32", out.rank, slot.offset(0, rows), buffer)
        boxes.move_down(out.rank, rows)
    _, hint, policy = caching_of(op, out)
    for column in range(0, slot.shape[1], slot.chunk_columns):
        for row in range(0, rows, _box_rows(op)):
            target = address(buffer, slot.offset(0, row) + slot.offset(1, column))
            box = boxes.at(row, column)
            asm.emit(opcode + hint, target, box, full, *boxes.offsets(), *receivers, *policy, guard=guard)


@emit.register
def _staging(op: sm.StagingOp, out: Emitter) -> None:
    out[op.result] = out.shared_memory(op.start)


def _first_position(out: Emitter, layout: Layout, axis: int, constant: int) -> str | int:
    """Of this warp, plus a constant. It comes from the warp's number, so ptxas knows that all lanes agree."""
    position = None
    for digit, weight in layout.thread_digits(axis):
        if digit.size * digit.stride > WARP:
            field = out.asm.bit_field(out.warp, digit.stride // WARP, digit.size)
            position = out.asm.value("r", "mad.lo.u32", field, weight, position or 0)
    return out.asm.value("r", "add.u32", position, constant) if position else constant


def _lane_offset(out: Emitter, pitch: int, is_transposed: bool) -> str:
    """`stmatrix` takes a row's address from each lane. Its four matrices go down, then 8 columns on."""
    asm = out.asm
    if not is_transposed:
        row = asm.value("r", "and.b32", out.thread, 15)
        return asm.value("r", "mad.lo.u32", row, pitch, asm.value("r", "and.b32", out.thread, 16))
    offset = asm.value("r", "mul.lo.u32", asm.value("r", "and.b32", out.thread, 7), pitch)
    for stride, size, weight in ((8, 2, 16), (16, 2, 8 * pitch), (WARP, pitch // 32, 2 * _WARP_ROWS)):
        if size > 1:
            offset = asm.value("r", "mad.lo.u32", asm.bit_field(out.thread, stride, size), weight, offset)
    return offset


@emit.register
def _store_async(op: sm.StoreAsyncOp, out: Emitter) -> None:
    """A team writes one chunk of its columns while TMA reads the chunk before.

    The team is one warp; or for a transposed result as a rule a warpgroup, whose 64 rows then make 128 bytes.
    """
    if op.adds:
        _add_async(op, out)
        return
    asm, value, dtype, staging = out.asm, out[op.value], dtype_of(op.value), sm.shared_of(op.staging)
    layout, buffers, is_transposed = layout_of(op.value), staging.shape[1], op.transposed is not None
    warps = op.team_warps
    team = asm.value("r", "shr.u32", out.warp, 2) if warps > 1 else out.warp
    base = asm.value("r", "mad.lo.u32", team, staging.offset(0, warps), out.shared_address(op.staging))
    elected = out.elected()

    chunks = itertools.product(range(0, value.shape[0], 2), _chunks_of(op, out))
    for number, (row, (columns, tensor_map)) in enumerate(chunks):
        parts = (squares(value, (), row, start, min(16, columns.stop - start)) for start in columns[::16])
        # The accumulator fills the registers until the first chunk has left, so that goes piece by piece.
        is_tight = op.paced and number == 0
        words = (to_words(asm, part, dtype) for part in (parts if is_tight else list(parts)))
        words = words if is_tight else list(words)
        buffer, pitch = warps * staging.offset(1, number % buffers), tensor_map.box[0] * dtype.bytes
        if number == 0 or number >= buffers:
            asm.emit("cp.async.bulk.wait_group.read", buffers - 1 if number else 0, guard=elected)
            _meet(op, out)
        lane_offset = _lane_offset(out, pitch, is_transposed)
        for i, square in enumerate(words):
            onward = 16 * i * (pitch if is_transposed else dtype.bytes)
            where = swizzled_address(asm, base, tensor_map.swizzle_bytes, lane_offset, buffer + onward)
            form = f"x{len(square)}{'.trans' * is_transposed}"
            with _wall(out) if is_tight else contextlib.nullcontext():
                asm.emit(f"stmatrix.sync.aligned.m8n8.{form}.shared.b16", where, vector(square))
        asm.emit("fence.proxy.async.shared::cta")
        _meet(op, out)
        top = _first_position(out, layout, 0, layout.register_positions(0)[row])
        left, boxes = _first_position(out, layout, 1, columns.start), Boxes(op, tensor_map, out)
        box = boxes.at(left, top) if is_transposed else boxes.at(top, left)
        sends = asm.both(elected, asm.has_none_of(out.warp, 3) if warps > 1 else None)
        opcode = f"{boxes.opcode}.global.shared::cta{'.im2col_no_offs' if op.im2col else ''}.bulk_group"
        _, hint, policy = caching_of(op, out)
        asm.emit(opcode + hint, box, address(base, buffer), *policy, guard=sends)
        with _wall(out) if op.paced else contextlib.nullcontext():
            asm.emit("cp.async.bulk.commit_group", guard=elected)


def _meet(op: sm.StoreAsyncOp, out: Emitter) -> None:
    """Of the warps that write each other's buffers."""
    if op.team_warps == 1:
        out.asm.emit("bar.warp.sync", -1)
        return
    group = out.warpgroup or out.member or out.asm.value("r", "shr.u32", out.warp, 2)
    out.asm.emit("bar.sync", out.asm.value("r", "add.u32", group, _FIRST_STAGING_BARRIER), WARPGROUP)


def _add_async(op: sm.StoreAsyncOp, out: Emitter) -> None:
    """All buffers are filled, and then each warp sends its own, as boxes of 16 lines of 128 bytes."""
    asm, layout, staging = out.asm, layout_of(op.value), sm.shared_of(op.staging)
    base = asm.value("r", "mad.lo.u32", out.warp, staging.offset(0, 1), out.shared_address(op.staging))
    elected, buffers = out.elected(), staging.shape[1]
    chunks = list(itertools.product(range(0, layout.local_shape[0], 2), _chunks_of(op, out)))
    for first in range(0, len(chunks), buffers):
        batch = [(staging.offset(1, i), *chunk) for i, chunk in enumerate(chunks[first : first + buffers])]
        asm.emit("cp.async.bulk.wait_group.read", 0, guard=elected)
        _meet(op, out)
        for buffer, row, (columns, _) in batch:
            (_stage_columns if op.transposed else _stage_rows)(op, out, base, buffer, row, columns.start // 4)
        asm.emit("fence.proxy.async.shared::cta")
        _meet(op, out)
        for buffer, row, (columns, tensor_map) in batch:
            top, left = _first_position(out, layout, 0, layout.register_positions(0)[row]), columns.start
            if op.transposed:
                second = asm.value("r", "mul.lo.u32", asm.value("r", "and.b32", out.warp, 1), _WARP_ROWS)
                top, left = asm.value("r", "add.u32", second, left), asm.value("r", "sub.u32", top, second)
            boxes = Boxes(op, tensor_map, out)
            opcode = f"{boxes.opcode.replace('cp.', 'cp.reduce.')}.global.shared::cta.add.bulk_group"
            asm.emit(opcode, boxes.at(top, left), address(base, buffer), guard=elected)
        asm.emit("cp.async.bulk.commit_group", guard=elected)


def _stage_columns(op: sm.StoreAsyncOp, out: Emitter, base: str, buffer: int, row: int, column: int) -> None:
    """A column of two warps' 32 rows is a line. The first warp's buffer takes a chunk's first 16."""
    asm, value, next_warp = out.asm, out[op.value], sm.shared_of(op.staging).offset(0, 1)
    down, across = asm.bit_field(out.thread, 4, 8), asm.bit_field(out.thread, 1, 4)
    is_second = asm.value("r", "and.b32", out.warp, 1)
    base = asm.value("r", "mad.lo.s32", is_second, -next_warp, base)
    offset = asm.value("r", "mad.lo.u32", across, 2 * _LINE_BYTES, asm.value("r", "mul.lo.u32", down, 4))
    offset = asm.value("r", "mad.lo.u32", is_second, 4 * _WARP_ROWS, offset)
    for half, place in itertools.product(range(2), range(8)):
        warp, line = divmod(place // 2 * 8 + place % 2, _WARP_ROWS)
        constant = warp * next_warp + buffer + line * _LINE_BYTES + half * 32
        where = swizzled_address(asm, base, _LINE_BYTES, offset, constant)
        asm.emit("st.shared.b32", where, register(asm, value[row + half, column + place], f32))


def _stage_rows(op: sm.StoreAsyncOp, out: Emitter, base: str, buffer: int, row: int, column: int) -> None:
    """A warp's 16 rows of a chunk, from a thread's `row` and `column` on.

    Under the swizzle, the lanes would meet in half of the banks. So those of every other line exchange each
    of their pairs with the one that lies 64 bytes away.
    """
    asm, value = out.asm, out[op.value]
    line, across = asm.bit_field(out.thread, 4, 8), asm.bit_field(out.thread, 1, 4)
    odd = asm.value("r", "and.b32", line, 1)
    is_odd, pieces = asm.value("p", "setp.ne.u32", odd, 0), asm.value("r", "mad.lo.u32", odd, 4, 0)
    pieces = asm.value("r", "shl.b32", asm.value("r", "xor.b32", pieces, line), 4)
    offset = asm.value("r", "xor.b32", asm.value("r", "mul.lo.u32", across, 8), pieces)
    pointer = asm.value("r", "add.u32", asm.value("r", "mad.lo.u32", line, _LINE_BYTES, offset), base)
    for half, place in itertools.product(range(2), range(0, 8, 2)):
        pairs = ([value[row + half, column + x] for x in (own ^ 4, own)] for own in (place, place + 1))
        words = [asm.value("r", "selp.b32", *(register(asm, x, f32) for x in pair), is_odd) for pair in pairs]
        where = address(asm.value("r", "xor.b32", pointer, place * 16), buffer + half * 8 * _LINE_BYTES)
        asm.emit("st.shared.v2.b32", where, vector(words))


@contextlib.contextmanager
def _wall(out: Emitter) -> Iterator[None]:
    """A loop of one trip, which ptxas cannot tell. It would hoist a whole epilogue above its first store."""
    asm = out.asm
    left, again = asm.fresh("r", "mov.b32", out.warpgroup or out.warp), asm.mark(asm.new_label("once"))
    yield
    asm.emit("shr.u32", left, left, 8)
    asm.emit("bra.uni", again, guard=asm.fresh("p", "setp.ne.u32", left, 0))


@emit.register
def _drain_stores(op: sm.DrainStoresOp, out: Emitter) -> None:
    out.asm.emit("cp.async.bulk.wait_group.read", 0, guard=out.elected())
