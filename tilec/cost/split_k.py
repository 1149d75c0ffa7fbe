"""Split-K: into how many shares to deal a loop, with or without tensor cores."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from xdsl.dialects import scf

from tilec import dtypes
from tilec.abi.plan import PORTABLE_CLUSTER
from tilec.abi.sizes import Size
from tilec.analysis.bounds import Bound, Bounds, combine
from tilec.analysis.rows import can_span_a_cluster
from tilec.cost import sketches, tunables
from tilec.cost.stage_model import StageModel, next_power_of_two
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of

_FAR_FROM_OVERFLOW = 1 << 60

Grid = Sequence[tuple[Axis | None, Size]]  # each axis's range, if it has one, and its span


def share_multiple(loop_axis: Axis) -> int:
    """No share ends within a K step, nor within a range of a given `size=`, which a program can see."""
    return math.lcm(tunables.DEEPEST_K_STEP, loop_axis.size or 1)


def splits_for(
    stage: tile.StageOp,
    grid: Grid,
    loop: scf.ForOp,
    cut: tile.RangeOp,
    bounds: Bounds,
    room: int,
    plain: bool,
) -> int:
    """Less than 2 where splitting does not pay. `cut` is the loop's range, and `room` the parts' bytes."""
    ends, multiple = [bounds(cut.high), bounds(cut.low)], share_multiple(cut.axis.data)
    span = combine("sub", ends)
    most = _typical(span) // multiple
    if span.low <= 0 or most < 2 or not all(x.within(-_FAR_FROM_OVERFLOW, _FAR_FROM_OVERFLOW) for x in ends):
        return 1
    estimate = _Estimate(stage, grid, loop, bounds, plain)
    wanted = estimate.for_gemm(span) if estimate.is_gemm else estimate.for_memory(span, cut.axis.data)
    splits = min(wanted, most, estimate.most_that_fit(room) if loop.res else most)
    if splits > 1 and span.low == span.high and not estimate.is_gemm:  # no share need be empty
        return -(-span.high // (-(-span.high // (multiple * splits)) * multiple))
    return splits


def crawls(stage: tile.StageOp, grid: Grid, loop: scf.ForOp, bounds: Bounds) -> bool:
    """Whether a loop over a `range` is long, while most of the GPU has nothing to do."""
    is_long = bounds(loop.ub).low - bounds(loop.lb).high >= tunables.LEAST_SHARE_ELEMENTS
    return is_long and _Estimate(stage, grid, loop, bounds).leaves_the_gpu_idle


def never_fills_the_gpu(stage: tile.StageOp, grid: Grid, loop: scf.ForOp, bounds: Bounds) -> bool:
    return _Estimate(stage, grid, loop, bounds, plain=True).never_fills_the_gpu


def are_worth_a_launch(stage: tile.StageOp, grid: Grid, loop: scf.ForOp, bounds: Bounds, splits: int) -> bool:
    """Whether the parts are so many that they should be combined once, and not by each later share."""
    return splits * _Estimate(stage, grid, loop, bounds).total_elements > tunables.MOST_PARTS_FOR_EACH_SHARE


def _typical(span: Bound) -> int:
    is_open_ended = span.high > 4 * span.low
    return min(span.high, max(span.low, tunables.OPEN_ENDED_SPAN)) if is_open_ended else span.high


class _Estimate:
    def __init__(
        self, stage: tile.StageOp, grid: Grid, loop: scf.ForOp, bounds: Bounds, plain: bool = False
    ) -> None:
        """In `plain` stages, f64 counts as by FMAs, which tuning records may name."""
        self._loop, self._bounds = loop, bounds
        self._symbols = tile.symbols_of(tile.kernel_of(stage))
        self._model = StageModel(stage, bounds)
        if plain and self._model.is_of_f64:
            self._model = StageModel(stage, bounds, tensor_cores=False)
        self._multiprocessors = self._model.target.multiprocessors
        self.is_gemm = any(map(loop.is_ancestor, self._model.mmas))
        self._tiles = {axis: self._tile(axis, span) for axis, span in grid if axis}
        self._blocks = math.prod(-(-self._longest(span) // self._tile(axis, span)) for axis, span in grid)
        self._fewest = math.prod(-(-self._shortest(span) // self._tile(axis, span)) for axis, span in grid)
        self.total_elements = sum(self._elements(extents_of(x)) for x in loop.res)

    @property
    def never_fills_the_gpu(self) -> bool:
        return self._blocks < self._multiprocessors

    @property
    def leaves_the_gpu_idle(self) -> bool:
        """Clusters can take a row's several sweeps in one launch."""
        in_clusters = len(ops_in(self._model.stage, scf.ForOp)) > 1 and can_span_a_cluster(self._model.stage)
        return self._fewest * (PORTABLE_CLUSTER if in_clusters else 1) < self._multiprocessors

    def for_gemm(self, span: Bound) -> int:
        """The quickest number of shares, up to one wave of large tiles."""
        is_long = span.high >= tunables.LEAST_K and span.low >= tunables.LEAST_K // 2
        if not is_long or tunables.SPLIT_K_BELOW * self._blocks > self._multiprocessors:
            return 1
        target, results = self._model.target, self._blocks * max(self.total_elements, 1)

        def seconds(splits: int) -> float:
            adding = sketches.of_a_sweep(target, splits * results, 2 * dtypes.f32.bytes)  # stored, and loaded
            return sketches.of_a_product(target, results, _typical(span), self._blocks, splits) + adding

        most = min(tunables.MOST_K_SPLITS, self._multiprocessors // self._blocks)
        return min(range(2, most + 1), key=seconds)

    def for_memory(self, span: Bound, axis: Axis) -> int:
        shapes = (shape for shape in self._model.shapes if axis in shape)
        width = max((self._elements(e for e in shape if e != axis) for shape in shapes), default=1)
        if not self.leaves_the_gpu_idle or span.low * width < 2 * tunables.LEAST_SHARE_ELEMENTS:
            return 1
        fill = tunables.SPLIT_BLOCKS_PER_MULTIPROCESSOR * self._multiprocessors // self._fewest
        return min(fill, span.high * width // tunables.LEAST_SHARE_ELEMENTS)

    def most_that_fit(self, room: int) -> int:
        """In the temps, and on the chip while they are combined."""
        totals = self._loop.res
        part_bytes = self._blocks * sum(self._elements(extents_of(x)) * dtype_of(x).bytes for x in totals)
        # A range without a size can shrink to make room.
        least = [[e.size or 1 if isinstance(e, Axis) else e for e in extents_of(x)] for x in totals]
        held = sum(math.prod(next_power_of_two(self._longest(e)) for e in shape) for shape in least)
        return min(
            room // part_bytes,
            max(tunables.MOST_UNROLLED_PARTS, tunables.MOST_REDUCED // next_power_of_two(held)),
        )

    def _tile(self, axis: Axis | None, span: Size) -> int:
        """How many positions of a grid axis one block is reckoned to take."""
        if axis is None:
            return 1
        if self.is_gemm:
            usual = tunables.GEMM_TILE if axis in self._model.rows | self._model.columns else 1
        else:
            usual = tunables.CONTIGUOUS_TILE if axis in self._model.contiguous else 1
        return min(axis.size or usual, self._longest(span))

    def _longest(self, size: Size | int) -> int:
        return max(1, self._bounds.of_size(Size.of(size), self._symbols).high)

    def _shortest(self, size: Size) -> int:
        return max(1, self._bounds.of_size(size, self._symbols).low)

    def _elements(self, extents: Iterable[Extent]) -> int:
        return math.prod(
            self._tiles.get(e, e.size or 1) if isinstance(e, Axis) else self._longest(e) for e in extents
        )
