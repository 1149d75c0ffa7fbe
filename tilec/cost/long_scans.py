"""Whether to spread a long scan over the grid, and in what chunks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tilec.abi.sizes import Size
from tilec.analysis.bounds import Bounds
from tilec.cost import tunables
from tilec.cost.split_k import Grid
from tilec.cost.stage_model import StageModel, next_power_of_two
from tilec.dialects import tile
from tilec.dialects.types import Axis, Extent


class Spread(NamedTuple):
    sizes: Mapping[Axis, int]  # of the chunk, and of the grid's free axes: the workspace depends on them
    longest: Mapping[Extent, int]  # of each extent of the stage
    window: int  # the most entries that a block looks back at
    most_chunks: int

    def elements(self, extents: Iterable[Extent], but_for: Axis) -> int:
        return math.prod(self.longest[extent] for extent in extents if extent != but_for)


def spread_for(
    stage: tile.StageOp, grid: Grid, axis: Axis, span: Size, words: int, bounds: Bounds
) -> Spread | None:
    """`axis` cuts the `span` into chunks, and the scan has so many `words` for each element."""
    model, symbols = StageModel(stage, bounds), tile.symbols_of(tile.kernel_of(stage))
    sizes = {
        x: min(tunables.LEAST_COALESCED, next_power_of_two(model.spans[x])) if x in model.contiguous else 1
        for x in model.free_axes
    }
    if model.dots or set(sizes) != {axis, *(x for x, _ in grid if x and x.size is None)}:
        return None
    longest = {extent: model.padded(extent, sizes) for extent in (1, *model.extents)}
    width = max(math.prod(longest[e] for e in shape if e != axis) for shape in model.shapes if axis in shape)
    chunk = tunables.SPREAD_WORDS // next_power_of_two(width * words)
    length = bounds.of_size(span, symbols)
    if (
        width * words > tunables.WIDEST_SPREAD
        or length.low <= 0
        or length.high * width <= tunables.LONGEST_SERIAL_SCAN
    ):
        return None
    if model.blocks(sizes) > tunables.FULL_WAVES * model.target.multiprocessors:
        return None
    window = min(tunables.LOOK_BACK_WINDOW, tunables.LOOK_BACK_WORDS // next_power_of_two(width * words))
    return Spread({**sizes, axis: chunk}, longest, window, -(-length.high // chunk))
