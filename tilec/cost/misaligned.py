"""GEMMs whose rows are so misaligned that threads must move them an element at a time."""

from __future__ import annotations

from tilec.analysis.accesses import piece_bytes
from tilec.analysis.dataflow import inner_loops_around
from tilec.cost import tunables
from tilec.cost.stage_model import Config, StageModel
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.types import is_tile
from tilec.hardware.targets import LEAST_ASYNC_BYTES


def has_room_for_its_result(model: StageModel, config: Config) -> bool:
    """Such operands favour the largest tiles, but a misaligned result changes places in shared memory.

    It lies beside rings that cannot be cut down for it, or beside the partial sums of split-K.
    """
    operands, copied = {x for dot in model.mmas for x in (dot.a, dot.b)}, model.misaligned_operands
    stores = (op for op in ops_in(model.stage, tile.StoreOp) if not inner_loops_around(op)) if copied else ()
    results = [op.value for op in stores if not is_tile(op.base) and piece_bytes(op) < LEAST_ASYNC_BYTES]
    if not results:
        return True
    room = model.target.shared_bytes
    slots = min(tunables.COPY_SLOTS, room // max(model.step_bytes(config), 1))
    rings = sum(model.stored_bytes(x, config) * (slots if x in copied else 2) for x in operands)
    sums = model.bytes([dot.result for dot in model.mmas], config.sizes) * (config.split_k > 1)
    return max(rings, sums) + max(model.bytes([x], config.sizes) for x in results) < room
