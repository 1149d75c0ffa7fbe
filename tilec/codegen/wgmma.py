"""Hopper's warpgroup MMA. One `wgmma` multiplies 64 rows by 32 bytes of K by up to 256 columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Block

from tilec.codegen.assembly import Assembly, vector
from tilec.codegen.channels import peek
from tilec.codegen.descriptors import Descriptors
from tilec.codegen.elements import Element, Fragment, LocalIndex, operand, to_words
from tilec.codegen.emitter import Emitter, emit
from tilec.codegen.mma import Shape
from tilec.dialects import sm
from tilec.dialects.types import dtype_of, is_tile, layout_of

_ROWS, _MAX_COLUMNS = 64, 256


def _accumulator(op: sm.WgmmaOp, out: Emitter) -> Fragment:
    """The addend's own registers where nothing else needs them: a pending value must not be copied."""
    shape, addend = layout_of(op.result).local_shape, op.addend
    if op.banded is not None:  # all bands take the same registers
        band = Fragment((2, shape[1]), lambda _: out.asm.new("r"))
        return Fragment(shape, lambda index: band[index[0] % 2, index[1]])
    if addend is None:
        return Fragment(shape, lambda _: out.asm.new("r"))
    owner = addend.owner
    has_own_registers = isinstance(owner, Block | sm.WgmmaOp | sm.AwaitOp | scf.ForOp)
    is_local = op.parent is (owner if isinstance(owner, Block) else owner.parent)
    if has_own_registers and is_local and addend.has_one_use():
        return out[addend]
    sources = [operand(out.asm, element, dtype_of(addend)) for element in out[addend].elements()]
    return Fragment.of(shape, [out.asm.fresh("r", "mov.b32", source) for source in sources])


@emit.register
def _mma(op: sm.WgmmaOp, out: Emitter) -> None:
    out.settle()
    asm, shape, accumulator = out.asm, Shape(op, out), _accumulator(op, out)
    a_contracted, b_contracted = op.contracted.data
    own_rows, own_columns = (_ROWS, 0) if out.stage.warps_across == 1 else (0, shape.columns)
    a = None if is_tile(op.a) else Descriptors(out, op.a, a_contracted, own_rows)
    b = Descriptors(out, op.b, b_contracted, own_columns)
    width = min(shape.columns, _MAX_COLUMNS)

    def left(batch: LocalIndex, row: int, k: int) -> str:
        if a is not None:
            return a.at(batch, row, k)
        return vector(to_words(asm, shape.elements(out[op.a], batch, row, k, shape.step), shape.a_type))

    options = [1, 1] if shape.a_type.is_float else []  # neither operand is negated
    if shape.a_type.bits == 16:  # whether each operand in shared memory is transposed
        options += [1 - b_contracted] if a is None else [1 - a_contracted, 1 - b_contracted]
    opcode = f"wgmma.mma_async.sync.aligned.m{_ROWS}n{width}k{shape.step}.{shape.types}"

    def start(rows: Sequence[int]) -> None:
        # Every register is written before the fence.
        instructions = [
            (
                vector(map(str, shape.elements(accumulator, batch, row, column, width))),
                left(batch, row, k),
                b.at(batch, column, k),
                int(k > 0 or op.addend is not None),
            )
            for batch, k in shape.steps
            for row in rows
            for column in range(0, shape.columns, width)
        ]
        asm.emit("wgmma.fence.sync.aligned")
        for operands in instructions:
            asm.emit(opcode, *operands, *options)
        asm.emit("wgmma.commit_group.sync.aligned")

    start(shape.rows if op.banded is None else [0])
    for take in (x.owner for x in (op.a, op.b)):
        if isinstance(take, sm.TakeOp) and take.peeks is not None:
            peek(take.channel, out)
    out[op.result] = accumulator if op.banded is None else _band_by_band(asm, accumulator, shape, start)


def _band_by_band(
    asm: Assembly, accumulator: Fragment, shape: Shape, start: Callable[[Sequence[int]], None]
) -> Fragment:
    """fp8 promotion. The first band has started; each later one starts when its first element is wanted."""
    finished = 0

    def element(index: LocalIndex) -> Element:
        nonlocal finished
        band = index[0] // 2
        if band == finished:
            asm.forget()
            if band:
                start([shape.rows[band]])
            asm.emit("wgmma.wait_group.sync.aligned", 0)
            finished += 1
        assert band == finished - 1, "bands must be wanted in order, since each overwrites the last"
        return accumulator[index]

    return Fragment(accumulator.shape, element)


@emit.register
def _await(op: sm.AwaitOp, out: Emitter) -> None:
    out.settle()
    out.asm.emit("wgmma.wait_group.sync.aligned", op.pending.data)
    for pending, done in zip(op.values, op.outputs):
        out[done] = out[pending]
