"""A stage's registers, shared memory and waves for given tile sizes, estimated from the `tile` dialect."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.abi.variant import padded_length, padded_row
from tilec.analysis.accesses import contiguous_axis, passes_through_registers
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import (
    Slice,
    defining_op,
    inner_loops_around,
    without_views,
)
from tilec.analysis.decodes import copies_read, decode_of, is_decoded, reads_codes
from tilec.analysis.rows import coalescing_extents, row_extents, walked_rows
from tilec.cost import buffers, tunables
from tilec.cost.live_tiles import (
    goes_to_shared_memory,
    late_operands,
    live_sets,
    made_in_bands,
    stays_in_registers,
)
from tilec.cost.occupancy import shared_bytes_each
from tilec.dialects import sm, tile
from tilec.dialects.queries import ops_in, target_of, values_in
from tilec.dialects.traits import Elementwise
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of, is_tile
from tilec.hardware.targets import MmaUnit, Target

WARP_ROWS = 16
WARPGROUP_ROWS = 64
_MMA_DEPTH_BYTES = 32
MMA_COLUMNS = 256  # the most of one instruction, and so of one accumulator

Sizes = Mapping[Axis, int]


@dataclass(frozen=True)
class Config:
    sizes: Sizes  # of the free axes
    warps: int
    across: int = 1  # of the warps, side by side along an MMA's N
    cluster: int = 1  # blocks that the warps are spread over
    resident: int = 0  # blocks on a multiprocessor; 0 leaves it to the number of waves
    swapped: bool = False  # `a @ b` runs as `(b.T @ a.T).T`
    multicast: int = 1  # blocks of a cluster, on neighbouring tiles, that fetch an operand together
    multicast_a: bool = False  # they are neighbours along N and share A, rather than along M sharing B
    split_k: int = 1  # blocks of a cluster that share one tile's main loop
    bundled: bool = False  # the resident blocks of split-K are launched as one
    stream_k: bool = False  # the last waves' steps are dealt out evenly, across the edges of tiles
    queued: bool = False  # uneven tiles each have a block, longest first, as they also do under split-K
    ping_pong: bool = False  # each consumer warpgroup has tiles of its own


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def _for_tensor_cores(dots: Iterable[tile.DotOp], target: Target) -> list[tile.DotOp]:
    """A stage has one kind of MMA, so those of f64 give way to any others."""
    matrices = [dot for dot in dots if 1 not in sides_of(dot)]
    narrow = [dot for dot in matrices if dtype_of(dot.a) in target.mma_types]
    return narrow or [dot for dot in matrices if dtype_of(dot.a) is dtypes.f64 and target.f64_mma]


def sides_of(dot: tile.DotOp) -> tuple[Extent, Extent, Extent]:
    """M, K and N: its rows, its summed axis and its columns."""
    return extents_of(dot.a)[-2], extents_of(dot.a)[-1], extents_of(dot.b)[-1]


def _is_in_a_ring(operand: SSAValue) -> bool:
    return goes_to_shared_memory(operand) and bool(inner_loops_around(defining_op(without_views(operand))))


def can_be_transposed(op: Operation) -> bool:
    """Whether it treats all axes alike, but for their numbers."""
    if tile.REGROUPS in op.attributes or (isinstance(op, tile.DotOp) and op.scales):
        return False
    is_flat = all(len(extents_of(x)) < 2 for x in (*op.operands, *op.results))
    is_control = isinstance(op, scf.ForOp | scf.WhileOp | scf.IfOp | scf.YieldOp | scf.ConditionOp)
    is_known = isinstance(op, tile.Access | tile.DotOp | tile.ReduceOp) or op.has_trait(Elementwise)
    return is_flat or is_control or is_known


def _contiguous_extent(value: SSAValue) -> Extent | None:
    """Of a tile that is loaded, and at most viewed."""
    load = without_views(value).owner
    if not isinstance(load, tile.LoadOp) or (axis := contiguous_axis(load)) is None:
        return None
    return extents_of(load.result)[axis]


class StageModel:
    """With `swapped`, of the stage as it would be with each product's operands exchanged."""

    def __init__(
        self, stage: tile.StageOp, bounds: Bounds, tensor_cores: bool = True, swapped: bool = False
    ) -> None:
        self.stage, self.bounds, self.target, self.swapped = stage, bounds, target_of(stage), swapped
        # Hundreds of tiles ask these, and reading an access's operands is slow.
        self._contiguous_extent = functools.cache(_contiguous_extent)
        self.is_mn_major = functools.cache(self._is_mn_major)
        self.sides_of, self.operands_of = functools.cache(self._sides_of), functools.cache(self._operands_of)
        self._is_in_a_ring = functools.cache(_is_in_a_ring)
        self._padded, self._stored = functools.cache(self._padded_of), functools.cache(self._stored_of)
        self._form = functools.cache(lambda value: (extents_of(value), dtype_of(value).bytes))
        self._in_shared_memory = functools.cache(self._in_shared_memory_of)
        self._symbols = tile.symbols_of(tile.kernel_of(stage))
        self.tiles = list(filter(is_tile, values_in(stage)))
        ranges = ops_in(stage, tile.RangeOp)
        self.spans = {op.axis.data: max(1, bounds(op.high).high - bounds(op.low).low) for op in ranges}
        self.free_axes = [axis for axis in self.spans if axis.size is None]
        self.shapes = list(dict.fromkeys(map(extents_of, self.tiles)))
        self.extents = list(dict.fromkeys([*self.spans, *(e for shape in self.shapes for e in shape)]))
        self.grids = ops_in(stage, tile.GridOp)
        self.dots = ops_in(stage, tile.DotOp)
        self.mmas = _for_tensor_cores(self.dots, self.target) if tensor_cores else []
        self.is_of_f64 = any(dtype_of(dot.a) is dtypes.f64 for dot in self.mmas)
        self.target = self.target.with_warp_mma if self.is_of_f64 else self.target
        self.rows = {self.sides_of(dot)[0] for dot in self.mmas}
        self.depths = {self.sides_of(dot)[1] for dot in self.mmas}
        self.columns = {self.sides_of(dot)[2] for dot in self.mmas}
        self.contiguous, self.along = coalescing_extents(stage), row_extents(stage)
        self.walked = walked_rows(stage)
        self._multiples: dict[Extent, int] = {}
        self._steps: dict[Extent, int] = {}
        for dot in self.mmas:
            depth = sm.F64_MMA_DEPTH if self.is_of_f64 else _MMA_DEPTH_BYTES // dtype_of(dot.a).bytes
            columns = self.target.mma_rows if dot.scales else 16  # either side's scales come so many at once
            for extent, multiple in zip(self.sides_of(dot), (self.target.mma_rows, depth, columns)):
                self._multiples[extent] = max(multiple, self._multiples.get(extent, 1))
            for extent, step in zip(
                self.sides_of(dot), (64, max(depth, 16), 8 if dtype_of(dot.a).is_float else 16)
            ):
                is_short = swapped and extent is sides_of(dot)[0] and self.computes_one_row
                if self.target.has_wgmma and (extent in self.free_axes or is_short):
                    self._steps[extent] = max(step, self._steps.get(extent, 1))
        wgmmas = self.mmas * self.target.has_wgmma
        # What makes the A operands, in a GEMM that has them all from packed or narrow numbers.
        decodes = {} if swapped else {dot: decode_of(dot.a) for dot in wgmmas}
        self.decodes = decodes if all(decodes.values()) else {}
        self.live_sets = live_sets(stage, late_operands(wgmmas, swapped), self.decodes)
        self.banded = made_in_bands(wgmmas)

    @functools.cached_property
    def can_swap(self) -> bool:
        return bool(self.mmas) and all(map(can_be_transposed, self.stage.walk()))

    @functools.cached_property
    def grid_inputs(self) -> set[SSAValue]:
        """All that the lengths of the grid's axes are made of."""
        return Slice(self.grids).values

    @functools.cached_property
    def misaligned_operands(self) -> set[SSAValue]:
        return {x for dot in self.mmas for x in (dot.a, dot.b) if passes_through_registers(x)}

    @functools.cached_property
    def computes_one_row(self) -> bool:
        """Whether a main loop makes its left operands, of one row. `wgmma` takes those best swapped."""

        def suits(dot: tile.DotOp) -> bool:
            rows, depth, _ = sides_of(dot)
            is_one = isinstance(rows, Axis) and rows.size == 1
            is_new = isinstance(depth, Axis) and _is_in_a_ring(dot.b) and depth not in extents_of(dot.result)
            return is_one and is_new and stays_in_registers(dot.a) and not is_decoded(dot.a)

        return self.target.has_wgmma and self.can_swap and all(map(suits, self.mmas))

    @functools.cached_property
    def _shares_a_computed_operand(self) -> bool:
        """Whether one MMA reads from shared memory what another takes from registers."""
        lefts, rights = ({self.operands_of(dot)[side] for dot in self.mmas} for side in (0, 1))
        turned = {x.owner.source for x in lefts if isinstance(x.owner, tile.ViewOp)}
        return any(map(stays_in_registers, lefts & (rights | turned)))

    @functools.cached_property
    def _opposite(self) -> StageModel:
        return StageModel(self.stage, self.bounds, bool(self.mmas), not self.swapped)

    def oriented(self, swapped: bool) -> StageModel:
        """The model for configurations that are swapped, or are not."""
        return self if swapped == self.swapped else self._opposite

    def _sides_of(self, dot: tile.DotOp) -> tuple[Extent, Extent, Extent]:
        """The instruction's M, K and N."""
        m, k, n = sides_of(dot)
        return (n, k, m) if self.swapped else (m, k, n)

    def _operands_of(self, dot: tile.DotOp) -> tuple[SSAValue, SSAValue]:
        """The instruction's A and B."""
        return (dot.b, dot.a) if self.swapped else (dot.a, dot.b)

    def _is_mn_major(self, operand: SSAValue) -> bool:
        """Whether the instruction reads it transposed, as it lies in its tensor."""
        dots = (dot for dot in self.mmas if operand in (dot.a, dot.b))
        kept = {sides_of(dot)[0 if operand is dot.a else 2] for dot in dots}
        return dtype_of(operand).bits == 16 and _contiguous_extent(operand) in kept

    def step(self, extent: Extent) -> int | None:
        """With `wgmma`, a free axis needs no padding at any multiple of this."""
        return self._steps.get(extent)

    def arrangements(self, sizes: Sizes) -> list[Config]:
        """The ways for warps to share out the MMAs' M and N."""
        return [
            Config(sizes, down * across, across, swapped=self.swapped)
            for down, across in itertools.product((1, 2, 4, 8), repeat=2)
            if self.target.mma_rows // WARP_ROWS <= down <= 8 // across
            and all(self.padded(rows, sizes) % (down * WARP_ROWS) == 0 for rows in self.rows)
            and all(self._can_share_columns(dot, sizes, across) for dot in self.mmas)
        ]

    def _can_share_columns(self, dot: tile.DotOp, sizes: Sizes, across: int) -> bool:
        columns = self.sides_of(dot)[2]
        width = self.padded(columns, sizes)
        if width % (16 * across) == 0 and (width.bit_count() == 1 or not self.target.has_wgmma):
            return True
        if across == 1:
            return width <= MMA_COLUMNS or not self.step(columns)
        # Each warpgroup's part of an MN-major operand starts with a swizzled chunk, of 32 bytes or more.
        step = max(self.step(columns) or width, 16 * self.is_mn_major(self.operands_of(dot)[1]))
        return columns not in self.depths and width % (step * across) == 0

    def is_last_resort(self, config: Config) -> bool:
        """Split along N, warps get every A operand from shared memory, and there is no ping-pong."""
        pays = self.target.has_wgmma or any(stays_in_registers(self.operands_of(x)[0]) for x in self.mmas)
        return config.across > 1 and pays

    def least_padded(self, extent: Extent) -> int:
        return self._multiples.get(extent, 1)

    def padded(self, extent: Extent, sizes: Sizes) -> int:
        """The constant that an extent is padded to."""
        return self._padded(extent, extent.size or sizes[extent] if isinstance(extent, Axis) else 0)

    def _padded_of(self, extent: Extent, chosen: int) -> int:
        if isinstance(extent, Size):
            longest = max(2, self.bounds.of_size(extent, self._symbols).high)  # 1 would broadcast
        elif isinstance(extent, Axis):
            longest = chosen
            if (step := self.step(extent)) and (longest % step == 0 or extent.size):
                return -(-longest // step) * step
        else:
            longest = extent or 2
        if extent in self.along or (self.walked and extent == self.walked[1]):
            return padded_row(longest)
        longest = padded_length(longest) if isinstance(extent, Size) else longest
        multiple = self.least_padded(extent)
        if multiple > 1 and extent not in self.rows and longest <= MMA_COLUMNS:
            return -(-longest // max(multiple, 16)) * max(multiple, 16)
        return padded_length(longest) if multiple == 1 else next_power_of_two(max(longest, multiple))

    def elements(self, extents: Iterable[Extent], sizes: Sizes) -> int:
        return math.prod(self.padded(extent, sizes) for extent in extents)

    def bytes(self, values: Iterable[SSAValue], sizes: Sizes) -> int:
        return sum(self.elements(extents, sizes) * each for extents, each in map(self._form, values))

    def registers(self, config: Config) -> list[float]:
        """For each thread, at each point where tiles must exist whole."""

        def held(value: SSAValue) -> float:
            rows = self.padded(extents_of(value)[self.swapped], config.sizes) if value in self.banded else 1
            return self.bytes([value], config.sizes) * min(1, WARP_ROWS * config.warps / config.across / rows)

        return [sum(map(held, live_set)) / (4 * 32 * config.warps) for live_set in self.live_sets]

    def _shared_operands(self, config: Config) -> list[SSAValue]:
        return self._in_shared_memory(self.target.mma is not MmaUnit.TCGEN05 and config.across == 1)

    def _in_shared_memory_of(self, reads_registers: bool) -> list[SSAValue]:
        pairs = {dot: self.operands_of(dot) for dot in self.dots}
        lefts = [
            a
            for dot, (a, _) in pairs.items()
            if not (reads_registers and dot in self.mmas and stays_in_registers(a))
        ]
        return [b for _, b in pairs.values()] + lefts

    def stored_bytes(self, operand: SSAValue, config: Config) -> int:
        """In shared memory, where the last chunk of a loaded operand may overhang it."""
        exact, columns = self.bytes([operand], config.sizes), self._contiguous_extent(operand)
        if not (self.target.has_wgmma and config.across == 1 and columns):
            return exact
        return self._stored(operand, exact, self.padded(columns, config.sizes))

    def _stored_of(self, operand: SSAValue, exact: int, width: int) -> int:
        dtype = dtype_of(operand)
        if self._contiguous_extent(operand) in self.depths:
            rows = buffers.summed_along_rows(sm.Shared.swizzled(dtype, [8, width]))
        elif self.is_mn_major(operand):
            rows = sm.Shared.overhanging(dtype, [8, width])
        else:
            return exact
        return exact // width * rows.bytes // (8 * dtype.bytes)

    def step_bytes(self, config: Config) -> int:
        """One slot of each ring that a main loop goes round."""
        operands = {without_views(x): x for x in self._shared_operands(config) if self._is_in_a_ring(x)}
        return sum(self.stored_bytes(x, config) for x in operands.values()) + self._code_bytes(config)

    def _code_bytes(self, config: Config) -> int:
        """One slot of each ring that a decode reads."""
        return sum(self.bytes([load.result], config.sizes) // copies for load, copies in self._codes)

    @functools.cached_property
    def _codes(self) -> list[tuple[tile.LoadOp, int]]:
        ops = dict.fromkeys(op for ops in self.decodes.values() for op in ops)
        return [(op, copies_read(op)) for op in ops if isinstance(op, tile.LoadOp) and reads_codes(op)]

    def staging_bytes(self, config: Config) -> int:
        """For the epilogue's TMA stores, if their tensors suit them."""
        results, shapes = {extents_of(dot.result): self.sides_of(dot) for dot in self.mmas}, []
        for extents, axis in self._stores if self.target.has_tma else ():
            if (sides := results.get(extents)) and axis is not None:
                rows, columns = (self.padded(extent, config.sizes) for extent in sides[::2])
                if buffers.is_worth_staging(rows * columns, config.warps, axis == self.swapped):
                    shapes.append((rows, columns))
        staging = buffers.staging_for(shapes, config.warps, config.across).bytes if shapes else 0
        staging *= 2 if config.ping_pong else 1
        rings = tunables.LEAST_SLOTS_BESIDE_STAGING * self.step_bytes(config) if config.across > 1 else 0
        return staging if staging + rings + tunables.SCRATCH_BYTES <= self.target.shared_bytes else 0

    @functools.cached_property
    def _stores(self) -> list[tuple[tuple[Extent, ...], int | None]]:
        """The extents and the contiguous axis of each that TMA might make."""
        stores = (op for op in ops_in(self.stage, tile.StoreOp) if not inner_loops_around(op))
        return [(extents_of(op.value), contiguous_axis(op)) for op in stores if dtype_of(op.value).bits == 16]

    def ring_slots(self, config: Config, resident: int = 1) -> int:
        """How many steps the main loop's rings would hold, with so many blocks on a multiprocessor."""
        step = self.step_bytes(config)
        once = {without_views(x): x for x in self._shared_operands(config)}.values()
        others = sum(self.stored_bytes(x, config) for x in once) - step + self.staging_bytes(config)
        spare = shared_bytes_each(self.target, resident) - others
        most = buffers.ring_slots(step) if self.target.has_tma else tunables.COPY_SLOTS
        return max(0, min(most, spare // (step + 2 * sm.MBARRIER_BYTES * len(once))))

    def operand_bytes(self, config: Config) -> int:
        """The shared memory of all dots' operands, with those that a loop renews double-buffered."""
        operands = self._shared_operands(config)
        renewed = [x for x in operands if isinstance(x.owner, Operation) and inner_loops_around(x.owner)]
        if self.is_last_resort(config) or self._shares_a_computed_operand:
            # Memory is short, so count closely: a transpose shares its tile's ring; threads write no ring.
            transposed = {
                x for x in operands if isinstance(x.owner, tile.ViewOp) and x.owner.source in operands
            }
            operands = set(operands) - transposed
            renewed = filter(goes_to_shared_memory, set(renewed) - transposed)
        stored = sum(self.stored_bytes(x, config) for x in (*set(operands), *set(renewed)))
        return stored + 2 * self._code_bytes(config)

    def trips(self, count: SSAValue, sizes: Sizes) -> int:
        """An estimate of a loop's or a grid axis's iterations."""
        if isinstance(count.owner, tile.CountOp) and (axis := count.owner.axis.data) in self.spans:
            return -(-min(self.spans[axis], tunables.TYPICAL_SPAN) // (axis.size or sizes[axis]))
        return max(1, min(self.bounds(count).high, tunables.TYPICAL_SPAN))

    def blocks(self, sizes: Sizes) -> int:
        return math.prod(self.trips(grid.count, sizes) for grid in self.grids)

    def waves(self, sizes: Sizes) -> int:
        """With one block on each multiprocessor."""
        return -(-self.blocks(sizes) // self.target.multiprocessors)

    def repeats(self, op: Operation, sizes: Sizes) -> int:
        return math.prod(self.trips(x.ub, sizes) for x in inner_loops_around(op) if isinstance(x, scf.ForOp))
