"""Tiles for a GEMM without tensor cores, where there is enough of it to fill the GPU with large ones."""

from __future__ import annotations

from collections.abc import Iterator

from tilec.analysis.dataflow import inner_loops_around
from tilec.cost import tunables
from tilec.cost.stage_model import Config, StageModel, sides_of
from tilec.dialects.types import Axis


def blocked_in_registers(model: StageModel) -> Iterator[Config]:
    """Largest first. With 64 sums in each thread, one load from shared memory feeds a dozen FMAs."""
    sides = {sides_of(dot) for dot in model.dots}
    if len(sides) != 1 or not all(map(inner_loops_around, model.dots)):
        return
    axes = [axis for axis in sides.pop() if isinstance(axis, Axis) and axis in model.free_axes]
    for rows, columns, warps, resident in tunables.FMA_TILES if len(set(axes)) == 3 else ():
        sizes = dict.fromkeys(model.free_axes, 1) | dict(zip(axes, (rows, tunables.FMA_STEP, columns)))
        config, is_inside = (
            Config(sizes, warps, resident=resident),
            all(sizes[axis] < 2 * model.spans[axis] for axis in axes),
        )
        fills = model.blocks(sizes) * warps >= tunables.LEAST_FMA_WARPS * model.target.multiprocessors
        if is_inside and fills and max(model.registers(config)) <= tunables.FMA_TILE_REGISTERS:
            yield config
