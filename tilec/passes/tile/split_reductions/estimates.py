"""Into how many shares to deal an accumulating loop."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilec.abi.sizes import Size
from tilec.analysis.bounds import Bound, Bounds, combine
from tilec.cost.stage_model import StageModel, next_power_of_two
from tilec.dialects import tile
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of
from tilec.passes.tile.split_reductions.accumulation import Accumulation, GridAxis

MOST_UNROLLED = 16  # more parts than this are loaded as one tile, and reduced

_SHARE_MULTIPLE = 256  # every depth of a tensor-core tile divides it, so no share ends within a tile
_OPEN_ENDED_SPAN = 1 << 20  # stands for a loop of which only a lower bound is known
_FAR_FROM_OVERFLOW = 1 << 60
_MOST_TEMP_BYTES = 32 << 20
_MOST_REDUCED = 16384  # elements of that one tile

_MMA_TILE = 128
_LEAST_MMA_SPAN = 4096
_LEAST_MMA_SHARE = 1024
_MOST_MMA_SPLITS = 16

_CONTIGUOUS_TILE = 256
_BLOCKS_PER_MULTIPROCESSOR = 4
_LEAST_SHARE_ELEMENTS = 16384


def share_multiple(loop_axis: Axis) -> int:
    """A program can see the ranges of a given `size=`, so shares hold whole ones."""
    return math.lcm(_SHARE_MULTIPLE, loop_axis.size or 1)


def splits_for(found: Accumulation, bounds: Bounds) -> int:
    """Less than 2 where splitting does not pay."""
    ends = [bounds(found.range.high), bounds(found.range.low)]
    span = combine("sub", ends)
    most = _typical(span) // share_multiple(found.range.axis.data)
    if span.low <= 0 or most < 2 or not all(x.within(-_FAR_FROM_OVERFLOW, _FAR_FROM_OVERFLOW) for x in ends):
        return 1
    estimate = _Estimate(found, bounds)
    wanted = estimate.for_tensor_cores(span) if estimate.uses_tensor_cores else estimate.for_memory(span)
    return min(wanted, most, estimate.most_that_fit())


def _typical(span: Bound) -> int:
    is_open_ended = span.high > 4 * span.low
    return min(span.high, max(span.low, _OPEN_ENDED_SPAN)) if is_open_ended else span.high


class _Estimate:
    def __init__(self, found: Accumulation, bounds: Bounds) -> None:
        self._found, self._bounds = found, bounds
        self._symbols = tile.symbols_of(tile.kernel_of(found.stage))
        self._model = StageModel(found.stage, bounds)
        self._multiprocessors = self._model.target.multiprocessors
        self.uses_tensor_cores = any(map(found.loop.is_ancestor, self._model.mmas))
        self._tiles = {axis.extent: self._tile(axis) for axis in found.grid if axis.extent}
        self._blocks = math.prod(-(-self._longest(axis.span) // self._tile(axis)) for axis in found.grid)

    def for_tensor_cores(self, span: Bound) -> int:
        """One wave of large tiles. Where they fill a third of the GPU, smaller ones do as well."""
        is_long = span.high >= _LEAST_MMA_SPAN and span.low >= _LEAST_MMA_SPAN // 2
        if not is_long or 3 * self._blocks > self._multiprocessors:
            return 1
        fill = self._multiprocessors // self._blocks
        return min(_MOST_MMA_SPLITS, fill, _typical(span) // _LEAST_MMA_SHARE)

    def for_memory(self, span: Bound) -> int:
        axis = self._found.range.axis.data
        shapes = (shape for shape in self._model.shapes if axis in shape)
        width = max((self._elements(e for e in shape if e != axis) for shape in shapes), default=1)
        if self._blocks >= self._multiprocessors or span.low * width < 2 * _LEAST_SHARE_ELEMENTS:
            return 1
        fill = _BLOCKS_PER_MULTIPROCESSOR * self._multiprocessors // self._blocks
        return min(fill, _typical(span) * width // _LEAST_SHARE_ELEMENTS)

    def most_that_fit(self) -> int:
        """In the temps, and on the chip while they are combined."""
        totals = self._found.loop.res
        part_bytes = self._blocks * sum(self._elements(extents_of(x)) * dtype_of(x).bytes for x in totals)
        # A range without a size can shrink to make room.
        least = [[e.size or 1 if isinstance(e, Axis) else e for e in extents_of(x)] for x in totals]
        held = sum(math.prod(next_power_of_two(self._longest(e)) for e in shape) for shape in least)
        return min(
            _MOST_TEMP_BYTES // part_bytes, max(MOST_UNROLLED, _MOST_REDUCED // next_power_of_two(held))
        )

    def _tile(self, axis: GridAxis) -> int:
        """How many positions of a grid axis one block is reckoned to take."""
        if axis.extent is None:
            return 1
        if self.uses_tensor_cores:
            usual = _MMA_TILE if axis.extent in self._model.rows | self._model.columns else 1
        else:
            usual = _CONTIGUOUS_TILE if axis.extent in self._model.contiguous else 1
        return min(axis.extent.size or usual, self._longest(axis.span))

    def _longest(self, size: Size | int) -> int:
        return max(1, self._bounds.of_size(Size.of(size), self._symbols).high)

    def _elements(self, extents: Iterable[Extent]) -> int:
        return math.prod(
            self._tiles.get(e, e.size or 1) if isinstance(e, Axis) else self._longest(e) for e in extents
        )
