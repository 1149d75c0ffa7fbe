"""The patch of a tile that each thread takes in a stage that only loads, maps and stores.

A larger patch shares more: a stencil's halo, and whatever is loaded or computed for a whole row or column.
It also takes more registers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from tilec.analysis.accesses import VECTOR_BYTES, contiguous_axis, pixel_axis, run_axis
from tilec.analysis.bounds import combine
from tilec.analysis.dataflow import inner_loops_around, is_cheap
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.analysis.taps import Tap, is_pointwise, offsets_of, windows_in
from tilec.cost import tunables
from tilec.cost.stage_model import Config, Sizes, StageModel, next_power_of_two
from tilec.dialects import tile
from tilec.dialects.layout import WARP
from tilec.dialects.queries import ops_in
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of, is_tile, tensor_of

Patch = Mapping[Extent, int]
_SIDES = (1, 2, 4, 8, 16)
_LINE_BYTES = 128


class Patches:
    """False for a stage that has nothing to share."""

    def __init__(self, model: StageModel) -> None:
        self.model, stage = model, model.stage
        self.polynomials = ScalarPolynomials(tile.kernel_of(stage))
        self.stores = [op for op in ops_in(stage, tile.StoreOp) if run_axis(op) is not None]
        applies = self.stores and not model.along and is_pointwise(stage)
        self.windows = windows_in(stage, self.polynomials) if applies else []
        self.shape: tuple[Extent, ...] = ()
        if not applies:
            return
        main = max(self.stores, key=lambda op: len(set(extents_of(op.value)) - {1}))
        tensor, self.shape = tensor_of(main.base), extents_of(main.value)
        self.inner, self.element_bytes = self.shape[run_axis(main) or 0], tensor.dtype.bytes
        has_pixels = pixel_axis(main) is not None  # whose alignment is tested as the kernel runs
        alignment = VECTOR_BYTES if has_pixels else min(tensor.known.alignment, VECTOR_BYTES)
        self.longest_run = max(1, alignment // self.element_bytes)
        ends = {
            op.axis.data: [model.bounds(op.high), model.bounds(op.low)] for op in ops_in(stage, tile.RangeOp)
        }
        self.lengths = {axis: combine("sub", both) for axis, both in ends.items()}
        taps = {tap.load for window in self.windows for tap in window}
        self.loads = [op for op in ops_in(stage, tile.LoadOp) if op not in taps]
        self.maps = [op for op in ops_in(stage, tile.MapOp) if is_tile(op.result) and not is_cheap(op.result)]
        sides = set(self.shape) - {1}
        shared = sum(set() < set(extents_of(op.result)) - {1} < sides for op in self.maps)
        is_costly = shared > tunables.CHEAP_WORK and self.longest_run * self.element_bytes == VECTOR_BYTES
        gains = self.windows or is_costly or has_pixels
        if not gains or len(sides) < sum(extent != 1 for extent in self.shape):
            self.shape = ()

    def __bool__(self) -> bool:
        return bool(self.shape)

    def configs(self) -> Iterator[Config]:
        """The best, then ever smaller ones for when it has spilled."""
        if not self:
            return
        enough = tunables.FULL_WAVES * self.model.target.multiprocessors
        patches = self._best_first(lambda _: True)
        filling = [x for x in patches if self._blocks(self._config(x).sizes) >= enough]
        last = math.inf
        for patch in filling or sorted(patches, key=lambda x: math.prod(x.values()) > self.longest_run):
            if self._registers(patch) < last:
                last = self._registers(patch) * 3 / 4
                yield self._config(patch)

    def within(self, padded: Mapping[Extent, int], warps: int) -> Patch:
        """The best that leaves no thread idle."""
        most = max(1, math.prod(padded[e] & -padded[e] for e in self.shape if e != 1) // (warps * WARP))

        def fits(patch: Patch) -> bool:
            return math.prod(patch.values()) <= most and all(padded[e] % x == 0 for e, x in patch.items())

        return self._best_first(fits)[0]

    def _best_first(self, fits: Callable[[Patch], bool]) -> list[Patch]:
        extents = [extent for extent in self.shape if extent != 1]
        options = [
            [x for x in _SIDES if x <= min(self._longest(e), self.longest_run if e == self.inner else x)]
            for e in extents
        ]
        patches = [
            dict(zip(extents, sides))
            for sides in itertools.product(*options)
            if math.prod(sides) <= tunables.MOST_PATCH_ELEMENTS
        ]

        def rank(patch: Patch) -> float:
            registers = self._registers(patch)
            excess = max(0, registers - tunables.PATCH_REGISTERS)
            padded = math.prod(self._padded(extent, side) for extent, side in patch.items())
            return (
                padded * self._instructions(patch) * (1 + registers / tunables.DOUBLING_REGISTERS)
                + 10 * excess
            )

        return sorted(filter(fits, patches), key=rank)

    def _blocks(self, sizes: Sizes) -> int:
        """At the variant's largest sizes."""
        counts = (grid.count for grid in self.model.grids)
        cuts = {x: x.owner.axis.data if isinstance(x.owner, tile.CountOp) else None for x in counts}
        return math.prod(
            -(-self.model.bounds(count).high // ((axis.size or sizes.get(axis, 1)) if axis else 1))
            for count, axis in cuts.items()
        )

    def _padded(self, extent: Extent, size: int) -> float:
        """An axis in tiles of this size, as a multiple of its length, for a usual length of its class."""
        if not isinstance(extent, Axis) or extent.size:
            return 1
        known = self.lengths[extent]
        usual = math.sqrt(max(known.low, known.high / 4, 1) * max(known.high, 1))
        return max(size / usual, 1 + max(0, size - known.divisor) / 2 / usual)

    def _longest(self, extent: Extent) -> int:
        if isinstance(extent, Axis) and extent.size is None:
            return next_power_of_two(self.model.spans[extent])
        padded = self.model.padded(extent, {})
        return padded & -padded

    def _footprint(self, window: Sequence[Tap], patch: Patch) -> tuple[int, int]:
        """The elements that a thread loads, and how many of them are neighbours in memory."""
        (load, lines), sides, taps = window[0], [], 1
        for line, offsets in zip(lines, zip(*offsets_of(window))):
            places = patch.get(extents_of(load.result)[line.axis], 1) if line.axis >= 0 else 1
            sides.append(len({place * line.step + x for place in range(places) for x in set(offsets)}))
            taps *= places
        tensor = tensor_of(load.base)
        run = 1 if tensor.known.unit_axis is None else sides[tensor.known.unit_axis]
        return min(math.prod(sides), taps * len(window)), run

    def _loaded(self, patch: Patch) -> Iterator[tuple[tile.LoadOp, int, int]]:
        for window in self.windows:
            yield window[0].load, *self._footprint(window, patch)
        for load in self.loads:
            extents, axis = extents_of(load.result), contiguous_axis(load)
            yield load, _elements(extents, patch), 1 if axis is None else patch.get(extents[axis], 1)

    def _instructions(self, patch: Patch) -> float:
        """For each element."""
        total: float = tunables.PATCH_INSTRUCTIONS
        total += sum(_elements(extents_of(op.result), patch) for op in self.maps)
        for load, elements, run in self._loaded(patch):
            run = min(run, max(1, VECTOR_BYTES // dtype_of(load.result).bytes))
            total += elements / run * (tunables.ACCESS_INSTRUCTIONS if is_tile(load.result) else 1)
        for store in self.stores:
            elements = _elements(extents_of(store.value), patch)
            total += elements / patch.get(self.inner, 1) * tunables.ACCESS_INSTRUCTIONS
        return total / math.prod(patch.values())

    def _is_in_a_loop(self) -> bool:
        return any(inner_loops_around(window[0].load) for window in self.windows)

    def _registers(self, patch: Patch) -> float:
        """Narrow elements arrive packed, but those that are used again stay widened meanwhile."""
        total: float = math.prod(patch.values()) * self._is_in_a_loop()
        for load, elements, _ in self._loaded(patch):
            words = dtype_of(load.result).bytes / 4
            is_shared = any(x > 1 and e not in extents_of(load.result) for e, x in patch.items())
            total += elements * max(words, 1 if is_shared else (1 + words) / 2)
        return total

    def _config(self, patch: Patch) -> Config:
        """Lanes go along memory, and warps across it, where they share their halos through L1."""
        model, run = self.model, patch.get(self.inner, 1)
        sizes = {axis: patch.get(axis, 1) for axis in model.free_axes}

        def threads() -> int:
            return model.elements(self.shape, sizes) // math.prod(patch.values())

        def grow(axes: Sequence[Extent], most: int, padding: float = math.inf) -> None:
            while threads() < most:
                added = {
                    x: self._padded(x, 2 * n) / self._padded(x, n) - 1 for x, n in sizes.items() if x in axes
                }
                short = [x for x in added if sizes[x] < model.spans[x] and added[x] <= padding]
                if not short:
                    return
                slight = tunables.SLIGHT_PADDING
                sizes[min(reversed(short), key=lambda x: (max(added[x], slight), sizes[x] // patch[x]))] *= 2

        is_short = isinstance(self.inner, Axis) and model.spans[self.inner] <= tunables.SHORT_ROW
        lanes = _LINE_BYTES // (run * self.element_bytes) if is_short else WARP
        wanted = tunables.PATCH_WARPS * WARP
        grow([self.inner], min(lanes, WARP))
        grow([extent for extent in patch if extent != self.inner], wanted, tunables.SLIGHT_PADDING)
        grow(list(patch), wanted)
        warps = min(next_power_of_two(threads() // WARP), 2 * tunables.PATCH_WARPS)
        if self._blocks(sizes) >= tunables.MANY_BLOCKS:  # small patches come several to a thread
            room = tunables.PATCH_REGISTERS // max(1, int(self._registers(patch)))
            least = (
                tunables.LEAST_LOOPING_PATCH_ELEMENTS
                if self._is_in_a_loop()
                else tunables.LEAST_PATCH_ELEMENTS
            )
            repeats = min(least // math.prod(patch.values()), room)
            grow([self.inner], wanted * next_power_of_two(repeats + 1) // 2, tunables.SLIGHT_PADDING)
        return Config(sizes, warps)


def _elements(extents: Sequence[Extent], patch: Patch) -> int:
    return math.prod(patch.get(extent, 1) for extent in extents)
