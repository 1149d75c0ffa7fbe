"""The time of a stage that maps and reduces rows, for each way to share them out among threads.

Four things limit it: the bytes that memory moves, the instructions that a multiprocessor issues, the rate at
which blocks start, and latency, which only the blocks that fit on a multiprocessor together can hide.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from xdsl.dialects import scf
from xdsl.ir import Operation

from tilec.abi.plan import PORTABLE_CLUSTER
from tilec.analysis.accesses import VECTOR_BYTES
from tilec.analysis.dataflow import inner_loops_around, is_cheap
from tilec.analysis.rows import held_bytes, largest_cluster, row_layout, widest_share
from tilec.cost import tunables
from tilec.cost.occupancy import blocks_allowed
from tilec.cost.stage_model import Config, Sizes, StageModel, next_power_of_two
from tilec.dialects import tile
from tilec.dialects.layout import WARP
from tilec.dialects.queries import ops_in
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of, is_tile, tensor_of
from tilec.hardware.targets import REGISTER_FILES, REGISTERS

_WARPS, _CLUSTERS = (1, 2, 4, 8, 16, 32), (1, 2, 4, 8, 16)
_CHUNKS = tuple(1 << exponent for exponent in range(3, 20))
_MOST_ROWS = 1024  # in a tile


@dataclass
class _Work:
    """What a block does with each tile along one extent."""

    extent: Extent
    instructions: float = 0  # for each element
    loaded: int = 0  # bytes, likewise
    stored: int = 0
    fetched: int = 0  # those loaded, and those of vectors
    accesses: int = 0
    vectors: int = 0  # of the accesses, those that all rows share
    reductions: int = 0  # that need an exchange for each tile
    deferred: int = 0  # that need one after their loop


def soft_maximum(limits: Iterable[float]) -> float:
    return sum(limit**tunables.SOFT_MAXIMUM for limit in limits) ** (1 / tunables.SOFT_MAXIMUM)


def _is_deferred(op: Operation) -> bool:
    """Whether a reduction in a loop only goes into a running total."""
    for _ in range(3):  # a view, the join and the yield
        if (user := op.results[0].get_user_of_unique_use()) is None or not user.results:
            return isinstance(user, scf.YieldOp)
        op = user
    return False


@functools.lru_cache(maxsize=4096)
def _share(rows: int, padded: int, warps: int, vector: int, element_bytes: int) -> tuple[int, ...]:
    """A thread's rows, and its elements of each."""
    return row_layout((rows, padded), warps, 1, vector, element_bytes).local_shape


def skewed_run(padded: int, element_bytes: int, is_stored: bool) -> int:
    """A row's ends are stored in as many parts of sectors as a run is long: too many for a short row."""
    is_short = is_stored and padded <= tunables.SHORT_SKEWED_ROW
    return min(
        tunables.SKEWED_RUN, (tunables.SKEWED_BELOW_BYTES if is_short else VECTOR_BYTES) // element_bytes
    )


def prefetches(loaded: int, cluster: int, stores_skewed: bool) -> bool:
    """Whether a block that loads so many bytes prefetches those of a later one."""
    least = tunables.LEAST_PREFETCHING_IF_SKEWED if stores_skewed else tunables.LEAST_PREFETCHING_BYTES
    return cluster > 1 or loaded >= least


class RowModel:
    def __init__(self, model: StageModel) -> None:
        self.model, self.target = model, model.target
        self.work = {extent: _Work(extent) for extent in model.extents if extent in model.along}
        self.row_instructions = 0  # for each row's totals
        self.element_bytes, self.alignment = VECTOR_BYTES, VECTOR_BYTES  # the least of any access
        for op in model.stage.body.walk():
            self._count(op)
        self.held_bytes = held_bytes(model.stage, model.along)
        self.has_loops = bool(ops_in(model.stage, scf.ForOp))
        self.across = [axis for axis in model.spans if axis not in model.along]
        self.is_skewed = self.alignment < tunables.SKEWED_BELOW_BYTES and self.element_bytes < 4
        self.vector = max(1, (VECTOR_BYTES if self.is_skewed else self.alignment) // self.element_bytes)

    def _count(self, op: Operation) -> None:
        if not isinstance(op, tile.Access | tile.MapOp | tile.ReduceOp):
            return
        value = (
            op.tile
            if isinstance(op, tile.Access)
            else op.source
            if isinstance(op, tile.ReduceOp)
            else op.result
        )
        work = next((self.work[extent] for extent in extents_of(value) if extent in self.work), None)
        if work is None:
            self.row_instructions += is_tile(value) * (4 if isinstance(op, tile.Access) else 1)
        elif isinstance(op, tile.Access):
            tensor, size = tensor_of(op.base), dtype_of(op.base).bytes
            unit = tensor.known.unit_axis
            length = self.model.bounds.of_size(tensor.shape[unit or 0], tile.symbols_of(tile.kernel_of(op)))
            alignment = size if unit is None else math.gcd(tensor.known.alignment, length.divisor * size)
            self.element_bytes, self.alignment = min(self.element_bytes, size), min(self.alignment, alignment)
            is_shared = len(tensor.shape) == 1 and bool(self.model.grids)
            work.accesses, work.vectors = work.accesses + 1, work.vectors + is_shared
            work.loaded += size * (isinstance(op, tile.LoadOp) and not is_shared)
            work.fetched += size * isinstance(op, tile.LoadOp)
            work.stored += size * isinstance(op, tile.StoreOp)
        elif isinstance(op, tile.ReduceOp):
            is_deferred = bool(inner_loops_around(op)) and _is_deferred(op)
            work.deferred, work.reductions = work.deferred + is_deferred, work.reductions + (not is_deferred)
            work.instructions += 1
        elif not is_cheap(value):
            work.instructions += 1

    def best_first(self) -> Iterator[Config]:
        """Each later one needs fewer registers, for when the one before has spilled."""
        last = math.inf
        for config in sorted(self.candidates(), key=lambda x: (self._excess_registers(x), self.cycles(x))):
            if self._registers(config) < last:
                last = self._registers(config)
                yield from self._with_occupancy(config)
                yield config

    def _with_occupancy(self, config: Config) -> Iterator[Config]:
        """Untold, ptxas starts too many shifted loads at once, too few in a loop, or just misses a block."""
        resident = self._resident(config)
        if self.has_loops or (resident > 1 and (self.is_skewed or resident <= tunables.LOW_OCCUPANCY)):
            yield replace(config, resident=resident)

    def candidates(self) -> Iterator[Config]:
        """Those that give each thread some of the tile, and not more than its registers hold."""
        model = self.model
        longest = max((model.spans[axis] for axis in model.free_axes if axis in model.along), default=1)
        chunks = [chunk for chunk in _CHUNKS if chunk < 2 * longest] or _CHUNKS[:1]
        clusters = _CLUSTERS[: largest_cluster(model.stage).bit_length()]
        for rows, chunk in itertools.product(self._rows(), chunks):
            sizes = {axis: rows.get(axis) or self._chunk(axis, chunk) for axis in model.free_axes}
            is_one_row, elements = max(rows.values(), default=1) == 1, self._elements(sizes)
            for cluster, warps in itertools.product(clusters if is_one_row else (1,), _WARPS):
                each = elements / (cluster * warps * WARP)
                least = self.vector if cluster == 1 else 2 * tunables.LEAST_CLUSTER_REGISTERS
                is_busy = each >= least or cluster * warps == 1
                if is_busy and each <= 4 * tunables.MOST_ROW_REGISTERS and (cluster == 1 or warps > 1):
                    yield Config(sizes, cluster * warps, cluster=cluster)

    def _chunk(self, axis: Axis, longest: int) -> int:
        """A trip starts all its loads at once, so a loop that loads more takes shorter chunks."""
        fetched = {extent: max(work.fetched, self.held_bytes) for extent, work in self.work.items()}
        times = -(-fetched.get(axis, 1) // min(fetched.values()))
        return max(longest // next_power_of_two(times), _CHUNKS[0])

    def _rows(self) -> Iterator[dict[Axis, int]]:
        """More and more rows to a tile, from the last axis of the grid first."""
        sizes = {axis: 1 for axis in self.across if axis.size is None}
        yield dict(sizes)
        for axis in reversed(sizes):
            while sizes[axis] < self.model.spans[axis] and math.prod(sizes.values()) < _MOST_ROWS:
                sizes[axis] *= 2
                yield dict(sizes)

    def _length(self, extent: Extent, sizes: Sizes) -> tuple[int, int]:
        """The padded length of a row's tile, and how many of them make the row."""
        padded = self.model.padded(extent, sizes)
        return padded, -(-self._span(extent) // padded)

    def _span(self, extent: Extent) -> int:
        """Of a loop that sweeps it."""
        span = self.model.spans[extent] if isinstance(extent, Axis) and self.has_loops else 1
        return min(span, tunables.OPEN_ENDED_SPAN)

    def _elements(self, sizes: Sizes) -> int:
        return self.model.elements(self.across, sizes) * max(self.model.padded(x, sizes) for x in self.work)

    def _own(self, work: _Work, config: Config) -> tuple[int, ...]:
        """The length of a thread's runs, its rows, and its elements of each."""
        shape = self.model.elements(self.across, config.sizes), self.model.padded(work.extent, config.sizes)
        vector = skewed_run(shape[1], self.element_bytes, work.stored > 0) if self.is_skewed else self.vector
        vector = widest_share(shape, config.warps, vector)
        return vector, *_share(*shape, config.warps, vector, self.element_bytes)

    def _registers(self, config: Config) -> float:
        ends = (self._own(x, config)[1] * x.accesses for x in self.work.values() if self.is_skewed)
        skewing = tunables.SKEW_REGISTERS * max(ends, default=0)
        held = self._elements(config.sizes) * self.held_bytes / (4 * WARP * config.warps)
        return held + tunables.ROW_REGISTERS + skewing

    def _excess_registers(self, config: Config) -> float:
        most = REGISTERS * config.cluster // (config.warps * WARP)
        return max(0, self._registers(config) - min(most, tunables.MOST_ROW_REGISTERS))

    def _resident(self, config: Config) -> int:
        threads = config.warps // config.cluster * WARP
        allowed = blocks_allowed(self.target, threads, math.ceil(self._registers(config)), 0)
        return max(1, min(allowed.values()))

    def cycles(self, config: Config) -> float:
        warps = config.warps // config.cluster
        rows, card = self.model.elements(self.across, config.sizes), self.target.card
        instructions, waiting, moved = tunables.THREAD_INSTRUCTIONS, tunables.BLOCK_START_CYCLES, []
        for work in self.work.values():
            padded, trips = self._length(work.extent, config.sizes)
            own_instructions, own_waiting = self._thread_time(work, config, rows, padded, trips)
            instructions, waiting = instructions + own_instructions, waiting + own_waiting
            # The last chunk's padding takes instructions, but moves nothing.
            length = min(padded * trips, self._span(work.extent)) if trips > 1 else padded
            moved.append((rows * length * work.loaded, rows * length * work.stored))
        resident, clusters = self._resident(config), self.model.blocks(config.sizes)
        blocks = -(
            -clusters * config.cluster // self.target.multiprocessors
        )  # that the busiest multiprocessor runs
        loaded, stored = (sum(parts) for parts in zip(*moved))
        # A later sweep finds the last part of its rows in L2, where it begins.
        first = max(part for part, _ in moved)
        in_flight = first * min(clusters, resident * self.target.multiprocessors / config.cluster)
        missed = 1 - min(1, tunables.L2_BYTES_KEPT / max(1, in_flight))
        bytes_a_cycle = (card.most_bytes_per_second or math.inf) / (card.megahertz * 1e6)
        transfer = (loaded + stored) / config.cluster / tunables.ROW_BYTES_A_CYCLE
        life = waiting + transfer + instructions * max(2, warps / REGISTER_FILES)
        limits = (
            clusters * (first + missed * (loaded - first) + stored) / bytes_a_cycle,
            blocks * instructions * warps / REGISTER_FILES,
            blocks * max(transfer, tunables.BLOCK_RATE_CYCLES),
            max(1, blocks / resident) * life,
        )
        cycles = soft_maximum(limits) + life / 2
        # A cluster waits until all its blocks have room, and a warp for each scheduler packs best.
        doublings = math.log2(config.cluster)
        doublings += tunables.LARGE_CLUSTER_AWKWARDNESS * (config.cluster > PORTABLE_CLUSTER)
        loss = tunables.CLUSTER_LOSS * doublings + tunables.PACKING_LOSS * abs(
            math.log2(warps / REGISTER_FILES)
        )
        return cycles * (1 + loss + tunables.TURNOVER_LOSS / resident)

    def _thread_time(
        self, work: _Work, config: Config, rows: int, padded: int, trips: int
    ) -> tuple[float, float]:
        """A thread's instructions, and the cycles for which it waits."""
        vector, own_rows, elements = self._own(work, config)
        threads = padded // elements
        is_skewed = self.is_skewed and elements > vector and threads >= 4
        run = vector if is_skewed or not self.is_skewed else 1
        # An access is dear for each cache line that a warp touches.
        lines = max(1, WARP // threads, WARP * run * self.element_bytes // 128)
        each = work.instructions + work.accesses * (2 + 2 * lines) / run
        each += is_skewed * work.vectors * tunables.SHIFT_INSTRUCTIONS
        exchange = 2 * math.log2(min(threads, WARP)) + (threads > WARP) * tunables.EXCHANGE_INSTRUCTIONS
        exchange += (config.cluster - 1) * tunables.PEER_INSTRUCTIONS
        exchanges = work.reductions * trips + work.deferred
        ends = is_skewed * work.accesses * tunables.SKEW_INSTRUCTIONS
        totals = self.row_instructions / len(self.work) * (trips if work.reductions else 1)
        instructions = own_rows * (trips * (elements * each + ends) + exchanges * exchange + totals)
        delay = tunables.BLOCK_EXCHANGE_CYCLES * (1 + (threads > WARP))
        if config.cluster > 1:
            delay += tunables.CLUSTER_EXCHANGE_CYCLES + tunables.CYCLES_FOR_EACH_PEER * config.cluster
            delay *= 4 if work.reductions and trips > 1 else 1  # in a loop, by the cluster's barrier
        is_prefetched = not self.has_loops and prefetches(
            rows * padded * work.loaded, config.cluster, is_skewed and work.stored > 0
        )
        latency = tunables.L2_LATENCY if is_prefetched else tunables.MEMORY_LATENCY
        return instructions + (trips - 1) * tunables.THREAD_INSTRUCTIONS, trips * latency + exchanges * delay
