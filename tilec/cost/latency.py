"""The unit that runs each operation of the `sm` dialect, and for how long, for scheduling a loop."""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import Enum, auto

from xdsl.ir import Operation

from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.types import is_tile, shape_of


class Unit(Enum):
    """The three run side by side. Each does its own work in order."""

    COPY_ENGINE, TENSOR_CORES, ARITHMETIC = auto(), auto(), auto()


def unit_of(op: Operation) -> Unit:
    if isinstance(op, sm.FetchOp | sm.CopyOp):
        return Unit.COPY_ENGINE
    return Unit.TENSOR_CORES if isinstance(op, sm.Mma) else Unit.ARITHMETIC


def latency_of(op: Operation) -> float:
    """Cycles of a multiprocessor's unit. Scalars and waits count as none, and a ring hides a copy's."""
    if isinstance(op, sm.Mma):
        b = sm.shared_of(op.b)
        depth = b.shape[op.contracted.data[1] - 2] * b.dtype.bytes
        return math.prod(shape_of(op.result)) * depth / tunables.PRODUCT_BYTES_A_CYCLE
    if unit_of(op) is Unit.COPY_ENGINE or isinstance(op, tile.ViewOp | tile.ConstantOp | sm.AwaitOp):
        return 0
    if op.regions:
        return total_latency(inner for region in op.regions for inner in region.ops)
    elements = max((math.prod(shape_of(x)) for x in (*op.operands, *op.results) if is_tile(x)), default=0)
    work = tunables.SLOW_OPERATIONS.get(op.kind.data, 1) if isinstance(op, tile.MapOp) else 1
    return elements * work / tunables.ELEMENTS_A_CYCLE


def total_latency(ops: Iterable[Operation], unit: Unit = Unit.ARITHMETIC) -> float:
    return sum(latency_of(op) for op in ops if unit_of(op) is unit)
