"""Where a product of f32 is quicker as six of bf16, counting the launches that split its operands."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.bounds import Bound, Bounds, combine
from tilec.analysis.dataflow import ancestors
from tilec.cost import tunables
from tilec.cost.stage_model import StageModel
from tilec.cost.workload import axis_of
from tilec.dialects import tile
from tilec.dialects.queries import ops_in, target_of
from tilec.dialects.types import Axis, Extent, extents_of, tensor_of

PARTS, PRODUCTS = 3, 6
_LEAST_TERMS = 16  # with fewer, the products that are left out could exceed the bound on a sum's error


def _length(extent: Extent, stage: tile.StageOp, bounds: Bounds) -> Bound:
    """Of a range, over all its tiles."""
    if not isinstance(extent, Axis):
        return bounds.of_size(Size.of(extent), tile.symbols_of(tile.kernel_of(stage)))
    cut = next(op for op in ops_in(stage, tile.RangeOp) if op.axis.data == extent)
    return combine("sub", [bounds(cut.high), bounds(cut.low)])


def has_long_sums(stage: tile.StageOp, bounds: Bounds) -> bool:
    depths = [extents_of(dot.a)[-1] for dot in ops_in(stage, tile.DotOp)]
    steps = [x.size for x in depths if isinstance(x, Axis) and x.size]
    return min([*steps, *(_length(x, stage, bounds).low for x in depths)]) >= _LEAST_TERMS


def pays(stage: tile.StageOp, tensors: Collection[SSAValue], bounds: Bounds) -> bool:
    card = target_of(stage).card
    fma, mma = map(card.most_operations_per_second, (dtypes.f32, dtypes.bf16))
    if not (fma and mma and card.most_bytes_per_second):
        return False

    def volume(extents: Iterable[Extent]) -> float:
        return math.prod(_likely(_length(x, stage, bounds)) for x in extents)

    work = sum(
        2 * volume((*extents_of(dot.result), extents_of(dot.a)[-1])) * _repeats(dot, stage, bounds)
        for dot in ops_in(stage, tile.DotOp)
    )
    elements = sum(volume(tensor_of(tensor).shape) for tensor in tensors)
    moved = elements * (dtypes.f32.bytes + PARTS * dtypes.bf16.bytes)
    at_peak = PRODUCTS * work / mma + moved / card.most_bytes_per_second
    launches = (len(tensors) + 2) * tunables.EMPTY_LAUNCH_SECONDS
    is_affordable = elements <= tunables.MOST_SPLIT_ELEMENTS
    return is_affordable and at_peak + launches * tunables.SHARE_OF_THE_PEAK < work / fma


def _repeats(dot: tile.DotOp, stage: tile.StageOp, bounds: Bounds) -> float:
    """By the grid's axes and the loops that are not over `tiles`."""
    repeats = 1.0
    for loop in filter(stage.is_ancestor, ancestors(dot)):
        if isinstance(loop, tile.GridOp) and not axis_of(loop.count):
            repeats *= _likely(bounds(loop.count))
        elif isinstance(loop, scf.ForOp) and not axis_of(loop.ub):
            step = abs(tile.constant_of(loop.step) or math.inf)
            repeats *= max(1, _likely(combine("sub", [bounds(loop.ub), bounds(loop.lb)])) / step)
    return repeats


def _likely(span: Bound) -> float:
    """The middle of a class; the least, if it has no end or depends on data."""
    return max(1, (span.low + span.high) / 2 if span.high <= 4 * span.low else span.low)


def fits(stage: tile.StageOp, bounds: Bounds) -> bool:
    """Whether the parts and a second accumulator have room, where the program fixes the tiles' sizes."""
    model = StageModel(stage, bounds)
    least = {axis: model.least_padded(axis) for axis in model.free_axes}
    return any(
        max(model.registers(config)) <= tunables.MMA_TILE_REGISTERS
        and model.operand_bytes(config) + tunables.SCRATCH_BYTES <= model.target.shared_bytes
        for config in model.arrangements(least)
    )
