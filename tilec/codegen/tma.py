"""TMA, the tensor memory accelerator: loads into channels, and an epilogue's stores through staging."""

from __future__ import annotations

import itertools
import math

from tilec.abi import plan
from tilec.codegen.assembly import address, vector
from tilec.codegen.channels import Cursor
from tilec.codegen.elements import to_words
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.mma import squares
from tilec.codegen.shared_memory import swizzled_address
from tilec.dialects import sm
from tilec.dialects.layout import WARP, Layout
from tilec.dialects.types import dtype_of, layout_of, shape_of

_MAX_BOX_ROWS = 256
_WARP_ROWS = 16


def _map_of(op: sm.FetchOp | sm.StoreAsyncOp, out: Emitter) -> plan.TensorMap:
    element_bytes, rounds = dtype_of(op.tensor).bytes, False
    if isinstance(op, sm.FetchOp):
        slot = sm.shared_of(op.channel)
        rows, columns, swizzle = min(slot.shape[0], _MAX_BOX_ROWS), slot.chunk_columns, slot.swizzle
        rounds = slot.dtype is not dtype_of(op.tensor)
    else:
        swizzle = math.gcd(shape_of(op.value)[1] * element_bytes, 128)
        rows, columns = _WARP_ROWS, swizzle // element_bytes
    others = [axis for axis in reversed(range(len(op.starts))) if axis not in op.axes.data]
    box = (columns, rows, *[1] * len(op.starts))[: len(op.starts)]
    return plan.TensorMap(out.host_name(op.tensor), (*reversed(op.axes.data), *others), box, swizzle, rounds)


def _address_of(tensor_map: plan.TensorMap, out: Emitter) -> str:
    return out.asm.value("d", "cvta.param.u64", out.asm.value("d", "mov.b64", out.parameter(tensor_map)))


def prefetch_tensor_maps(out: Emitter) -> None:
    """Each would otherwise cost a trip to memory at its first use, one after another."""
    users = [op for op in out.stage.walk() if isinstance(op, sm.FetchOp | sm.StoreAsyncOp)]
    if users:
        with out.one_thread():
            for tensor_map in dict.fromkeys(_map_of(op, out) for op in users):
                out.asm.emit("prefetch.tensormap", address(_address_of(tensor_map, out)))


class _Boxes:
    """A tensor map, and the coordinates of boxes near a tile's corner."""

    def __init__(self, op: sm.FetchOp | sm.StoreAsyncOp, out: Emitter) -> None:
        self.asm, tensor_map = out.asm, _map_of(op, out)
        self.map, self.swizzle = _address_of(tensor_map, out), tensor_map.swizzle_bytes
        self.corner = [out.register(op.starts[axis]) for axis in tensor_map.axes]
        self.opcode = f"cp.async.bulk.tensor.{len(self.corner)}d"

    def at(self, row: int | str, column: int) -> str:
        steps = zip(self.corner, (column, row, *[0] * len(self.corner)))
        moved = (self.asm.value("r", "add.s32", x, step) if step else x for x, step in steps)
        return f"[{self.map}, {vector(moved)}]"


@emit.register
def _fetch(op: sm.FetchOp, out: Emitter) -> None:
    asm, cursor, slot = out.asm, Cursor(out, op.channel, "fetch"), sm.shared_of(op.channel)
    # Only the thread that fills the slot may wait for it: another could fall a whole round behind.
    with out.one_thread():
        cursor.wait(cursor.empty())
        full, buffer = cursor.full(), cursor.buffer()
        asm.emit("mbarrier.arrive.expect_tx.shared::cta.b64", "_", full, slot.bytes)
        boxes = _Boxes(op, out)
        opcode = f"{boxes.opcode}.shared::cluster.global.mbarrier::complete_tx::bytes"
        for column in range(0, slot.shape[1], slot.chunk_columns):
            for row in range(0, slot.shape[0], _MAX_BOX_ROWS):
                target = address(buffer, slot.offset(0, row) + slot.offset(1, column))
                asm.emit(opcode, target, boxes.at(row, column), full)
    cursor.advance()


@emit.register
def _staging(op: sm.StagingOp, out: Emitter) -> None:
    out[op.result] = out.shared_memory(op.start)


def _first_row(out: Emitter, layout: Layout) -> str:
    """Of this warp. It comes from the warp's number, so that ptxas knows that all lanes agree."""
    row = out.asm.value("r", "mov.b32", 0)
    for digit, weight in layout.thread_digits(0):
        if digit.size * digit.stride > WARP:
            field = out.asm.bit_field(out.warp, digit.stride // WARP, digit.size)
            row = out.asm.value("r", "mad.lo.u32", field, weight, row)
    return row


@emit.register
def _store_async(op: sm.StoreAsyncOp, out: Emitter) -> None:
    """A warp writes 16 rows by one chunk of columns while TMA reads the chunk before."""
    asm, value, dtype, staging = out.asm, out[op.value], dtype_of(op.value), sm.shared_of(op.staging)
    columns, buffers = shape_of(op.value)[1], staging.shape[1]
    boxes, leader = _Boxes(op, out), out.elected()
    swizzle = boxes.swizzle
    base = asm.value("r", "mad.lo.u32", out.warp, staging.offset(0, 1), out.shared_address(op.staging))
    # `stmatrix` takes a row's address from each lane: 16 rows, then the same rows 8 columns on.
    lane_row = asm.value("r", "mul.lo.u32", asm.value("r", "and.b32", out.thread, 15), swizzle)
    lane_offset = asm.value("r", "add.u32", lane_row, asm.value("r", "and.b32", out.thread, 16))
    row_positions = layout_of(op.value).register_positions(0)
    chunks = itertools.product(range(0, value.shape[0], 2), range(0, columns, swizzle // 2))
    for number, (row, column) in enumerate(chunks):
        parts = [squares(value, (), row, start, 16) for start in range(column, column + swizzle // 2, 16)]
        words = [to_words(asm, part, dtype) for part in parts]
        buffer = staging.offset(1, number % buffers)
        if number == 0 or number >= buffers:
            asm.emit("cp.async.bulk.wait_group.read", buffers - 1 if number else 0, guard=leader)
            asm.emit("bar.warp.sync", -1)
        for i, square in enumerate(words):
            where = swizzled_address(asm, base, swizzle, lane_offset, buffer + 32 * i)
            asm.emit("stmatrix.sync.aligned.m8n8.x4.shared.b16", where, vector(square))
        asm.emit("fence.proxy.async.shared::cta")
        asm.emit("bar.warp.sync", -1)
        top = asm.value("r", "add.u32", _first_row(out, layout_of(op.value)), row_positions[row])
        box = boxes.at(top, column)
        asm.emit(f"{boxes.opcode}.global.shared::cta.bulk_group", box, address(base, buffer), guard=leader)
        asm.emit("cp.async.bulk.commit_group", guard=leader)


@emit.register
def _drain_stores(op: sm.DrainStoresOp, out: Emitter) -> None:
    out.asm.emit("cp.async.bulk.wait_group.read", 0, guard=out.elected())
