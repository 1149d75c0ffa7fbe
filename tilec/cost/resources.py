"""The registers and shared memory of a stage in the `sm` dialect. `stage_model.py` estimates them earlier."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import inner_loops_around, maps_float_tiles
from tilec.analysis.decodes import is_decoded
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.decisions import Cause, search_of
from tilec.dialects.queries import maker, ops_in, target_of
from tilec.dialects.types import dtype_of, is_tile, layout_of


def registers_of(value: SSAValue, together: int = 1) -> int:
    """In each thread. Narrow elements share one only if they were loaded together."""
    each = max(dtype_of(value).bytes * together, 4)
    return -(-math.prod(layout_of(value).local_shape) * each // (4 * together))


def spare_registers(loop: scf.ForOp, total: int) -> int:
    """Of `total`, across a main loop: none if it has other work than asynchronous MMAs and decodes."""
    carried, mmas = sum(map(registers_of, filter(is_tile, loop.res))), ops_in(loop, sm.WgmmaOp)
    if mmas and all(is_tile(mma.a) and is_decoded(mma.a) for mma in mmas):
        return tunables.DECODING_LOOP_REGISTERS - carried - operand_registers(loop)
    if maps_float_tiles(loop) or ops_in(loop, sm.WarpMmaOp):
        return 0
    return total - carried


def packed_registers(value: SSAValue) -> int:
    return registers_of(value, together=4 // min(4, dtype_of(value).bytes))


def accumulator_registers(loop: scf.ForOp) -> int:
    """With all of its MMAs in flight at once: for what it carries, and for those that start from zero."""
    fresh = [mma.result for mma in ops_in(loop, sm.WgmmaOp) if mma.addend is None]
    return sum(map(registers_of, (*fresh, *filter(is_tile, loop.res))))


def operand_registers(loop: scf.ForOp) -> int:
    return sum(map(packed_registers, {mma.a for mma in ops_in(loop, sm.WgmmaOp) if is_tile(mma.a)}))


def _is_crowded(loop: scf.ForOp) -> bool:
    """By its tiles alone, or because one result is in flight while the arithmetic on another needs room."""
    fresh = [registers_of(mma.result) for mma in ops_in(loop, sm.WgmmaOp) if mma.addend is None]
    in_tiles = accumulator_registers(loop) + operand_registers(loop)
    return in_tiles >= tunables.CROWDED_REGISTERS or sum(fresh) > max(fresh, default=0)


def register_split(stage: tile.StageOp, fillers: Sequence[Operation]) -> tuple[int, int]:
    """The producer gives up all it can only to a crowded chain of MMAs, since it may then spill."""
    if any(isinstance(filler, sm.CopyOp) for filler in fillers):
        return tunables.REGISTER_SPLIT_FOR_COPIES
    if len(fillers) > tunables.MOST_USUAL_RINGS and not any(isinstance(x, sm.PutOp) for x in fillers):
        return tunables.REGISTER_SPLIT_FOR_MANY_RINGS
    kernel = tile.kernel_of(stage)
    number = tile.stages_in(kernel).index(stage)
    # Only as the latest remedy: if it did not help, the producer may be what spills.
    if [x.cause for x in search_of(kernel).retries if x.stage == number][-1:] == [Cause.PRODUCER]:
        return tunables.REGISTER_SPLIT_FOR_MANY_MMAS
    chains = [loop for loop in ops_in(stage, scf.ForOp) if operand_registers(loop)]
    if any(isinstance(filler, sm.PutOp) for filler in fillers):
        loops = ops_in(stage, scf.ForOp)
        is_light = not chains and max(map(accumulator_registers, loops)) <= tunables.MAIN_LOOP_REGISTERS
        return tunables.REGISTER_SPLIT_FOR_COPIES if is_light else tunables.REGISTER_SPLIT
    is_worth_it = any(map(_is_crowded, chains)) and len(fillers) <= tunables.MOST_RINGS
    return tunables.REGISTER_SPLIT_FOR_MANY_MMAS if is_worth_it else tunables.REGISTER_SPLIT


def _bytes_left(stage: tile.StageOp, blocks: int, buffers: Iterable[SSAValue]) -> int:
    """In one of so many blocks on a multiprocessor, beside one slot of each of these buffers."""
    return target_of(stage).shared_bytes // blocks - sum(sm.shared_of(buffer).bytes for buffer in buffers)


def spare_shared_bytes(stage: tile.StageOp, double_buffered: Iterable[SSAValue]) -> int:
    buffers = [*(op.result for op in ops_in(stage, sm.Allocation)), *double_buffered]
    return _bytes_left(stage, stage.resident_blocks, buffers) - tunables.SCRATCH_BYTES


def can_double_buffer(stage: tile.StageOp) -> bool:
    ring_bytes = sum(op.slot_bytes for op in ops_in(stage, sm.ChannelOp) if op.slots.data > 2)
    return 2 * ring_bytes <= target_of(stage).shared_bytes


def affordable_copy_slots(stage: tile.StageOp) -> int:
    """A multistage pipeline's distance is part of the code, so its rings cannot be cut down afterwards."""
    fillers = [op for op in stage.walk() if isinstance(op, sm.FetchOp | sm.CopyOp) and inner_loops_around(op)]
    rings = {maker(op.channel, sm.ChannelOp) for op in fillers}
    others = [op.result for op in ops_in(stage, sm.Allocation) if op not in rings]
    each = max(1, sum(ring.slot_bytes for ring in rings))
    sharing, alone = (_bytes_left(stage, blocks, others) // each for blocks in (stage.resident_blocks, 1))
    return min(tunables.COPY_SLOTS, max(sharing, min(2, alone)))
