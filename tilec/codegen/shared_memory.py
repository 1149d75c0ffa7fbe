"""Tiles between registers and swizzled shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.codegen.assembly import Assembly, address, vector
from tilec.codegen.conversions import converted
from tilec.codegen.elements import (
    Element,
    Fragment,
    Literal,
    LocalIndex,
    Offset,
    Transfer,
    Unread,
    from_words,
    runs,
    to_words,
)
from tilec.codegen.emitter import Emitter, emit
from tilec.dialects import sm, tile
from tilec.dialects.layout import WARP, Digit, Layout
from tilec.dialects.types import dtype_of, is_tile, layout_of, shape_of

# Where a part of a buffer begins: an axis, and a register and a constant, which are higher digits along it.
Start = tuple[int, str | None, int]
_SWIZZLED_ROWS = 8  # after which the pattern repeats


def swizzled_address(asm: Assembly, base: str, swizzle: int, offset: str, constant: int) -> str:
    return address(*_swizzled(asm, base, swizzle, offset, constant))


def _swizzled(asm: Assembly, base: str, swizzle: int, offset: str, constant: int) -> tuple[str, int]:
    """Where byte `offset + constant` of a buffer is: bits 7 and up choose among a row's 16-byte pieces.

    The two terms are different digits of a position, so each can be swizzled alone. One register then
    serves all of a thread's accesses, with an `xor` for each piece and an immediate for the rest.
    """
    pieces = swizzle - 16 if swizzle else 0
    if pieces:
        row = asm.value("r", "and.b32", asm.value("r", "shr.u32", offset, 3), pieces)
        offset = asm.value("r", "xor.b32", offset, row)
    pointer, piece = asm.value("r", "add.u32", base, offset), (constant ^ constant >> 3) & pieces
    return asm.value("r", "xor.b32", pointer, piece) if piece else pointer, constant & ~pieces


def advance(asm: Assembly, offset: str | int, shared: sm.Shared, axis: int, position: str) -> str:
    """`offset + shared.offset(axis, position)`, at run time."""
    if axis == len(shared.shape) - 1 and shared.chunk_columns < shared.shape[-1]:
        chunk = asm.value("r", "shr.u32", position, shared.chunk_columns.bit_length() - 1)
        offset = asm.value("r", "mad.lo.u32", chunk, shared.chunk_bytes, offset)
        position = asm.value("r", "and.b32", position, shared.chunk_columns - 1)
    return asm.value("r", "mad.lo.u32", position, shared.offset(axis, 1), offset)


def address_in(
    out: Emitter, base: str, shared: sm.Shared, layout: Layout, index: LocalIndex, start: Start | None = None
) -> str:
    """Where one of this thread's elements is."""
    return address(*_place_in(out, base, shared, layout, index, start))


def _place_in(
    out: Emitter, base: str, shared: sm.Shared, layout: Layout, index: LocalIndex, start: Start | None = None
) -> tuple[str, int]:
    offset, constant = out.asm.value("r", "mov.b32", 0), 0
    for axis, local in enumerate(index):
        fixed = layout.register_positions(axis)[local]
        if layout.thread_digits(axis):
            position = out.thread_position(layout, axis)
            if carrying := _carrying_part(shared, layout, axis, fixed):
                position, fixed = out.asm.value("r", "add.u32", position, carrying), fixed - carrying
            offset = advance(out.asm, offset, shared, axis, position)
        constant += shared.offset(axis, fixed)
    if start:
        axis, variable, fixed = start
        offset = advance(out.asm, offset, shared, axis, variable) if variable else offset
        constant += shared.offset(axis, fixed)
    return _swizzled(out.asm, base, shared.swizzle, offset, constant)


def _carrying_part(shared: sm.Shared, layout: Layout, axis: int, fixed: int) -> int:
    """Of a register's position: what must be added to the thread's before that is chunked and swizzled.

    As a rule the two have different bits. They do not where, say, each warp has 96 columns.
    """
    if not shared.swizzle:
        return 0
    period = shared.chunk_columns if axis == len(shared.shape) - 1 else _SWIZZLED_ROWS
    positions = {0}
    for digit, weight in layout.thread_digits(axis):
        positions = {(x + step * weight) % period for x in positions for step in range(digit.size)}
    return fixed % period if any(x & fixed for x in positions) else 0


def _places(
    out: Emitter, base: str, shared: sm.Shared, layout: Layout, start: Start | None = None
) -> Iterator[tuple[list[LocalIndex], Transfer, str]]:
    """Each run of a thread's elements that move together, with its address."""
    last = len(shared.shape) - 1
    transfer = Transfer(shared.dtype, math.gcd(layout.run_length(last), 16 // shared.dtype.bytes))
    for run in runs(layout.local_shape, last, transfer.count):
        yield run, transfer, address_in(out, base, shared, layout, run[0], start)


def _load(asm: Assembly, transfer: Transfer, where: str) -> list[Element]:
    words = transfer.new_words(asm)
    asm.emit(f"ld.shared.{transfer.suffix}", transfer.data(words), where)
    return from_words(asm, words, transfer.dtype, transfer.count)


def _squares(
    out: Emitter, base: str, shared: sm.Shared, layout: Layout
) -> list[tuple[list[LocalIndex], str, str]]:
    """Where a warp holds 16-bit pairs as an accumulator does, `ldmatrix` and `stmatrix` move four squares of
    8 × 8 at once. For each four: a thread's elements, the instruction's form, and the row that it addresses.
    """
    last = len(shared.shape) - 1
    if shared.dtype.bits != 16 or not last:
        return []
    match layout.axes[last], layout.axes[last - 1]:
        case (Digit(2, 0), Digit(4, 1), Digit(size, 0), *higher), (Digit(8, 4), Digit(2, 0), *rest) if (
            size % 2 == 0
        ):
            # Down, then along, as in an MMA's left operand: a tile that is one too then needs no copies.
            along = [Digit(8), Digit(2, 16), Digit(size // 2), *higher]
            rows = Layout.of([*layout.axes[:-2], [Digit(16, 1), *rest], along])
            return [
                (
                    [(*batch, row + i, column + j + k) for j in (0, 2) for i in (0, 1) for k in (0, 1)],
                    "sync.aligned.m8n8.x4.shared.b16",
                    address_in(out, base, shared, rows, (*batch, row // 2, column * 2)),
                )
                for (*batch, row, column), *_ in runs(layout.local_shape, last, 4)
                if row % 2 == 0
            ]
    for paired, other in ((last, last - 1), (last - 1, last)):
        match layout.axes[paired], layout.axes[other]:
            case (Digit(2, 0), Digit(4, 1), Digit(size, 0), *higher), (Digit(8, 4), *rest) if size % 4 == 0:
                along, across = [Digit(8), Digit(4, 8)], Digit(8, 1)
                if paired != last:
                    along, across = [Digit(WARP, 1)], Digit(8)
                digits = {paired: [*along, Digit(size // 4), *higher], other: [across, *rest]}
                rows, found = Layout.of(digits.get(i, x) for i, x in enumerate(layout.axes)), []
                form = f"sync.aligned.m8n8.x4{'.trans' * (paired != last)}.shared.b16"
                for run in runs(layout.local_shape, paired, 8):
                    index = run[0]
                    if paired != last:
                        index = (*index[:-2], index[-2] // 8, index[-1] * 8)
                    found.append((run, form, address_in(out, base, shared, rows, index)))
                return found
    return []


def read(out: Emitter, base: str, shared: sm.Shared, layout: Layout, start: Start | None = None) -> Fragment:
    loaded: dict[LocalIndex, Element] = {}
    squares = [] if start else _squares(out, base, shared, layout)
    for run, form, where in squares:
        words = Transfer(shared.dtype, len(run)).new_words(out.asm)
        out.asm.emit(f"ldmatrix.{form}", vector(words), where)
        loaded |= zip(run, from_words(out.asm, words, shared.dtype, len(run)))
    for run, transfer, where in () if squares else _places(out, base, shared, layout, start):
        loaded |= zip(run, _load(out.asm, transfer, where))
    return Fragment(layout.local_shape, loaded.__getitem__)


def _read_as_wanted(out: Emitter, base: str, shared: sm.Shared, layout: Layout, ahead: int) -> Fragment:
    """ptxas moves no load above a store that may alias it, so the loads in flight are counted out here."""
    places, loaded = list(_places(out, base, shared, layout)), dict[LocalIndex, Element]()
    numbers = {index: number for number, (run, _, _) in enumerate(places) for index in run}

    def element(index: LocalIndex) -> Element:
        for run, transfer, where in places[numbers[index] :][: ahead + 1]:
            if run[0] not in loaded:
                loaded.update(zip(run, _load(out.asm, transfer, where)))
        return loaded[index]

    return Fragment(layout.local_shape, element)


def write(out: Emitter, base: str, shared: sm.Shared, tile: SSAValue, space: str = "shared") -> None:
    layout = layout_of(tile)
    if out.target.has_tma and space == "shared" and (squares := _squares(out, base, shared, layout)):
        for run, form, where in squares:
            words = to_words(out.asm, [out[tile][index] for index in run], shared.dtype)
            out.asm.emit(f"stmatrix.{form}", where, vector(words), guard=out.owns(layout))
        return
    for run, transfer, where in _places(out, base, shared, layout):
        words = to_words(out.asm, [out[tile][index] for index in run], shared.dtype)
        out.asm.emit(f"st.{space}.{transfer.suffix}", where, transfer.data(words), guard=out.owns(layout))


@emit.register
def _to_shared(op: sm.ToSharedOp, out: Emitter) -> None:
    out[op.result] = base = out.own_buffer(op)
    if out.stage.cluster_size == 1:
        write(out, base, sm.shared_of(op.result), op.source)
        return
    for rank in range(out.stage.cluster_size):
        there = out.asm.value("r", "mapa.shared::cluster.u32", base, rank)
        write(out, there, sm.shared_of(op.result), op.source, "shared::cluster")


@emit.register
def _from_shared(op: sm.FromSharedOp, out: Emitter) -> None:
    asm = out.asm
    base = out.shared_address(op.source)
    shared = sm.shared_of(op.source)
    layout = layout_of(op.result)
    if op.by_bytes is not None:
        out[op.result] = Fragment(
            layout.local_shape, lambda index: Unread(*_place_in(out, base, shared, layout, index))
        )
        return
    if op.ahead is not None:
        out[op.result] = _read_as_wanted(out, base, shared, layout, op.ahead.data)
        return
    if not op.indices:
        out[op.result] = read(out, base, shared, layout)
        return
    indices, loaded = [(out[index], dtype_of(index)) for index in op.indices], {}
    along, count = _gathered_run(op, out)
    for run in runs(layout.local_shape, along, count):
        pointer, constant = base, 0
        for axis, (index, dtype) in enumerate(indices):
            position, stride = index[run[0]], shared.offset(axis, 1) if shared.shape[axis] > 1 else 0
            if isinstance(position, Offset) and position.exact:
                position, constant = position.base, constant + position.delta * stride
            position = converted(asm, position, dtype, dtypes.i32, out.target)
            pointer = asm.value("r", "mad.lo.u32", position, stride, pointer)
        loaded |= zip(run, _load(asm, Transfer(shared.dtype, count), address(pointer, constant)))
    out[op.result] = Fragment(layout.local_shape, loaded.__getitem__)


def _gathered_run(op: sm.FromSharedOp, out: Emitter) -> tuple[int, int]:
    """The axis along which a gather walks a row, as in `t[r, :]`, and how many elements move together."""
    shared, (*rows, last) = sm.shared_of(op.source), op.indices
    most = 16 // shared.dtype.bytes
    if (terms := tile.operands_of(last, "add")) and not is_tile(terms[1]):
        last, most = terms[0], math.gcd(most, out.bounds(terms[1]).divisor)
    if not isinstance(last.owner, tile.IotaOp):
        return 0, 1
    axis = last.owner.axis.data
    if any(is_tile(row) and shape_of(row)[axis] > 1 for row in rows) or shape_of(last)[axis] == 1:
        return 0, 1
    return axis, math.gcd(layout_of(op.result).run_length(axis), most, shared.shape[-1])


@emit.register
def _proxy_fence(op: sm.ProxyFenceOp, out: Emitter) -> None:
    out.asm.emit("fence.proxy.async.shared::cta")


@emit.register
def _zero_tail(op: sm.ZeroTailOp, out: Emitter) -> None:
    asm, shared, axis, done = out.asm, sm.shared_of(op.slot), op.axis.data, out.asm.new_label("whole")
    out.settle()
    asm.emit("bra.uni", done, guard=f"!{out.register(op.when)}")
    # A tail of rows goes 16 bytes at a time; one of columns, an element at a time.
    together = 16 // shared.dtype.bytes if axis == 0 else 1
    layout = Layout.coalesced(shared.shape, out.threads // WARP, 1, together)
    length = converted(asm, out[op.length][()], dtype_of(op.length), dtypes.i32, out.target)
    left = asm.value("r", "sub.s32", length, out.thread_position(layout, axis))
    positions = layout.register_positions(axis)
    for run, transfer, where in _places(out, out.shared_address(op.slot), shared, layout):
        past = asm.both(out.owns(layout), asm.value("p", "setp.le.s32", left, positions[run[0][axis]]))
        zeros = to_words(asm, [Literal(0)] * len(run), shared.dtype)
        asm.emit(f"st.shared.{transfer.suffix}", where, transfer.data(zeros), guard=past)
    asm.emit("fence.proxy.async.shared::cta")
    out.barrier()
    asm.mark(done)
