"""GEMMs whose rows are so misaligned that threads must move them an element at a time."""

from __future__ import annotations

from xdsl.ir import SSAValue

from tilec.analysis.accesses import contiguous_axis
from tilec.analysis.dataflow import inner_loops_around, only_multiplied, without_views
from tilec.cost import tunables
from tilec.cost.stage_model import Config, StageModel
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.types import dtype_of, is_tile, tensor_of
from tilec.hardware.targets import LEAST_ASYNC_BYTES


def piece_bytes(access: tile.Access) -> int:
    """The most of a tensor that one instruction can move."""
    each = dtype_of(access.base).bytes
    return each if contiguous_axis(access) is None else max(each, tensor_of(access.base).known.alignment)


def passes_through_registers(operand: SSAValue) -> bool:
    """On its way from a tensor to shared memory, since no asynchronous copy moves so little."""
    load = without_views(operand).owner
    return (
        isinstance(load, tile.LoadOp)
        and not is_tile(load.base)
        and piece_bytes(load) < LEAST_ASYNC_BYTES
        and only_multiplied(load.result)
    )


def misaligned_operands(model: StageModel) -> set[SSAValue]:
    return {x for dot in model.mmas for x in (dot.a, dot.b) if passes_through_registers(x)}


def has_room_for_its_result(model: StageModel, config: Config) -> bool:
    """Such operands favour the largest tiles, but a misaligned result changes places in shared memory.

    It lies beside rings that cannot be cut down for it, or beside the partial sums of split-K.
    """
    operands, copied = {x for dot in model.mmas for x in (dot.a, dot.b)}, misaligned_operands(model)
    stores = (op for op in ops_in(model.stage, tile.StoreOp) if not inner_loops_around(op)) if copied else ()
    results = [op.value for op in stores if not is_tile(op.base) and piece_bytes(op) < LEAST_ASYNC_BYTES]
    if not results:
        return True
    room = model.target.shared_bytes
    slots = min(tunables.COPY_SLOTS, room // max(model.step_bytes(config), 1))
    rings = sum(model.stored_bytes(x, config) * (slots if x in copied else 2) for x in operands)
    sums = model.bytes([dot.result for dot in model.mmas], config.sizes) * (config.split_k > 1)
    return max(rings, sums) + max(model.bytes([x], config.sizes) for x in results) < room
