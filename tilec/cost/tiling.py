"""The configurations of a stage with MMAs: which there are, and which of them can be the quickest."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tilec.abi.menu import Menu, Workload
from tilec.analysis.bounds import Bound, is_integral
from tilec.analysis.dataflow import without_views
from tilec.cost import hints, timing, tunables
from tilec.cost.live_tiles import stays_in_registers
from tilec.cost.misaligned import has_room_for_its_result
from tilec.cost.rates import RATES, Rates
from tilec.cost.search_space import choice_of, obstacles, sizes_for
from tilec.cost.sharing import fetches_pixels, scatters_pixels
from tilec.cost.stage_model import (
    MMA_COLUMNS,
    WARPGROUP_ROWS,
    Config,
    StageModel,
    next_power_of_two,
)
from tilec.cost.workload import growth_of, has_known_grid, workload_of
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.types import Axis, dtype_of, extents_of, is_tile
from tilec.hardware.cards import DataSheet

# How blocks and warpgroups may share out a stage's tiles. Which of them a stage allows, `obstacles` says.
WAYS: tuple[Mapping[str, int], ...] = (
    {},
    {"resident": 2},
    {"resident": 4},
    {"resident": 8},
    {"ping_pong": True},
    *({"multicast": 2, "multicast_a": a, "ping_pong": x} for a in (False, True) for x in (False, True)),
    *({"multicast": 4, "multicast_a": a} for a in (False, True)),
    {"stream_k": True},
    *({"split_k": blocks} for blocks in (2, 3, 4, 6, 8)),
    *({"split_k": blocks, "resident": 2} for blocks in (2, 4, 8)),
)
_BUNDLES = (2, 2), (2, 4), (3, 2), (3, 3), (3, 6), (4, 2), (4, 4), (4, 8)
# Where an operand is decoded, more warps hide each other's stalls. A few rows leave the registers for them.
_CROWDED: tuple[Mapping[str, int], ...] = (
    *({"resident": blocks, "split_k": parts} for blocks in (3, 4) for parts in (1, 2, 3, 4, 6)),
    *({"resident": blocks, "stream_k": True} for blocks in (2, 3)),
    *({"resident": blocks, "split_k": parts, "bundled": True} for blocks, parts in _BUNDLES),
)
_PROBES = 40  # sizes within a variant, at which the candidates are weeded out
_UPPER_HALF = np.linspace(0.5, 1, _PROBES)[:, None]
_SECTOR = 16  # elements of 16 bits. Tiles that start within one cost up to twice as much to multicast.
_LANES_IN_A_ROW = 4  # of an accumulator
_ROUND = 64  # divides most widths that 16 does


class Candidates:
    """Each tile that fits the chip, in each of the WAYS. There are none if plain arithmetic serves better.

    After a configuration has `failed`, only smaller ones: they free the spilled bytes, or else shared memory.
    """

    def __init__(self, model: StageModel, failed: Config | None = None, spilled_bytes: int = 0) -> None:
        self.model, self._failed, self._spilled_bytes = model, failed, spilled_bytes
        self._is_allowed = functools.cache(lambda i: not any(self._obstacles(self._config(i))))
        self._ways = (*WAYS, *(_CROWDED if model.decodes else ()), *hints.ways_for(model.stage))
        self._ways += ({"queued": True},) if model.mmas and growth_of(model) else ()
        if hints.hints_of(model.stage) and self and not failed:
            self._check_hints()

    def _check_hints(self) -> None:
        indices = range(len(self._pairs))
        if not any(map(self._is_allowed, indices)):
            tried = [(x, next(self._obstacles(x))) for x in map(self._config, indices)]
            raise hints.why_not_on_tensor_cores(self.model, tried)

    def __bool__(self) -> bool:
        return bool(self._tiles)

    def in_order(self, sizes: Mapping[str, int], card: DataSheet, rates: Rates = RATES) -> Iterator[Config]:
        """Quickest first. A size that is not given is its class's largest, if that has an end."""
        sizes = {
            name: x.high if x.high < tunables.TYPICAL_SPAN else max(x.low, tunables.USUAL_SIZE)
            for name, x in self._ranges.items()
        } | dict(sizes)
        order = np.argsort(self._ranks(sizes, card, rates), kind="stable").tolist() if self else []
        return map(self._config, filter(self._is_allowed, order))

    def best_for_the_variant(self) -> Config | None:
        """For its largest sizes. It needs no workspace, which a caller in C may not have."""
        return next((x for x in self.in_order({}, self.model.target.card) if not x.stream_k), None)

    def best_after_a_failure(self) -> Config | None:
        """The call's sizes chose how blocks share the work, so that stays if it can."""

        def way(config: Config | None) -> object:
            return config and (config.split_k, config.stream_k, config.queued)

        def grows(config: Config) -> bool:
            """The variant's largest sizes would ask for more rows than the call has."""
            before = self._failed.sizes if self._failed and self.model.decodes else {}
            return any(config.sizes[axis] > size for axis, size in before.items())

        ordered = self.in_order({}, self.model.target.card)
        alike = (x for x in ordered if way(x) == way(self._failed) and not grows(x))
        return next(alike, None) or self.best_for_the_variant()

    def menu(self, number: int) -> Menu:
        """Those that come near the best at some of the variant's sizes."""
        # Misaligned operands leave no limit of memory's to level the times, so the probes tell less.
        is_steep = bool(self.model.misaligned_operands)
        nearness = tunables.NEAR_THE_BEST_IF_MISALIGNED if is_steep else tunables.NEAR_THE_BEST
        near = np.flatnonzero(self._relative_ranks().min(axis=0) <= nearness).tolist()
        rows = np.stack(list(self._table.values()), axis=1)[list(filter(self._is_allowed, near))]
        counting = self.workload.row_tiles.symbols & self._ranges.keys()
        tokens = [x for x in counting if self._ranges[x][:2] == (1, tunables.TYPICAL_SPAN)]
        table = rows.astype(np.int32).tobytes()
        return Menu(number, self.workload, tuple(self._table), table, min(tokens, default=""))

    def _relative_ranks(self) -> np.ndarray:
        """A row for each of some sizes, spread evenly over their logarithms; 1 for the best in each."""
        dice, sizes = np.random.default_rng(0), {}
        factors = self.workload.row_tiles.symbols & self._ranges.keys()
        for name, (low, high, divisor) in self._ranges.items():
            places = dice.permutation(np.linspace(0, 1, _PROBES))[:, None]
            if len(factors) > 1:  # by chance, the rows' factors would seldom all be large together
                places = np.vstack([places, _UPPER_HALF if name in factors else places])
            step = _ROUND if low > _ROUND and divisor % 16 == 0 else max(divisor, 1)
            size = max(low, 1) * (max(high, 1) / max(low, 1)) ** places
            sizes[name] = (np.maximum(np.round(size / step), 1) * step).astype(np.float32)
        ranks = self._ranks(sizes, self.model.target.card)
        ranks = np.broadcast_to(ranks, (max(map(len, sizes.values()), default=1), len(self._pairs)))
        orders = np.argsort(ranks, axis=1)
        best = [next(filter(self._is_allowed, map(int, order))) for order in orders]
        return ranks / ranks[range(len(best)), best][:, None]

    def _ranks(self, sizes: timing.Table, card: DataSheet, rates: Rates = RATES) -> np.ndarray:
        return timing.ranks(self.workload, self._table, sizes, self.model.target, card, rates)

    @functools.cached_property
    def workload(self) -> Workload:
        return workload_of(self.model)

    @functools.cached_property
    def _ranges(self) -> dict[str, Bound]:
        symbols = tile.symbols_of(tile.kernel_of(self.model.stage)).items()
        bounds = {name: self.model.bounds(value) for name, value in symbols if is_integral(value)}
        most = tunables.TYPICAL_SPAN
        return {
            name: Bound(min(max(x.low, 0), most), min(x.high, most), x.divisor) for name, x in bounds.items()
        }

    @functools.cached_property
    def _pairs(self) -> list[tuple[int, int]]:
        pairs = itertools.product(range(len(self._tiles)), range(len(self._ways)))
        is_plain = _is_plain(self.model)

        def may_pay(way: int, warps: int) -> bool:
            if way < len(WAYS):
                return _may_pay(WAYS[way], warps, is_plain)
            return warps == 4 or self._ways[way] not in _CROWDED

        return [(i, way) for i, way in pairs if may_pay(way, self._tiles[i].warps)]

    @functools.cached_property
    def _table(self) -> dict[str, np.ndarray]:
        tiles = timing.table_of([choice_of(config) for config in self._tiles])
        ways = timing.table_of([{"resident": 1, "split_k": 1, **way} for way in self._ways])
        of_tiles, of_ways = np.array(self._pairs).T
        return {key: x[of_tiles] for key, x in tiles.items()} | {key: x[of_ways] for key, x in ways.items()}

    def _config(self, index: int) -> Config:
        number, way = self._pairs[index]
        return replace(self._tiles[number], **{"resident": 1, **self._ways[way]})

    def _obstacles(self, config: Config) -> Iterator[str]:
        model = self.model.oriented(config.swapped)
        registers = self._registers(config) + tunables.F64_OPERAND_REGISTERS * model.is_of_f64
        if config.resident > 1 and model.target.has_tma and registers > tunables.SHARED_TILE_REGISTERS:
            yield "two blocks with their producers would leave it too few registers"
        most = tunables.CROWDED_TILE_REGISTERS[config.resident > 3]
        if config.bundled and all(dot.addend is None for dot in model.mmas):
            most = max(most, tunables.BUNDLED_TILE_REGISTERS)
        if config.resident > 2 and model.decodes and registers > most:
            yield f"{config.resident} blocks with their producers would leave it too few registers"
        is_chain = bool(model.depths & model.columns)
        if config.stream_k and is_chain and self._registers(config) > tunables.STREAMED_CHAIN_REGISTERS:
            yield "stream-K would leave it too few registers"
        if config.ping_pong and any(dot.promoted for dot in model.mmas):
            yield "alone in its main loop, a warpgroup would leave the tensor cores idle while it adds"
        if config.ping_pong and registers + _held_over_a_store(model, config) > tunables.MMA_TILE_REGISTERS:
            yield "one warpgroup could not hold its tile and a row of the epilogue while it stores"
        if config.stream_k and model.target.has_clusters and model.misaligned_operands:
            yield "stream-K would leave too few registers to copy through, and split-K serves as well"
        if config.split_k > 1 and not has_room_for_its_result(model, config):
            yield "its result would not fit beside the partial sums"
        yield from obstacles(model, config)

    @functools.cached_property
    def _tiles(self) -> list[Config]:
        model = self.model
        if not model.mmas:
            return []
        may_swap = (
            model.target.has_wgmma and _is_plain(model) and model.can_swap and not scatters_pixels(model)
        )
        is_thorough = self._failed is not None or hints.hints_of(model.stage).slots > 2
        sides = [model, model.oriented(True)] if may_swap else [model]
        sides = [model.oriented(True)] if model.computes_one_row else sides
        tiles = [found for side in sides for found in _tiles_of(side, is_thorough)]
        if hints.hints_of(model.stage):
            hinted = [x for x in tiles if not any(hints.tile_obstacles(model, x[1]))]
            tiles = hinted if hinted or self._failed else tiles  # whose obstacles then say why
        if self._failed:
            tiles = self._smaller(tiles, self._failed)
        least = min((misfit for misfit, _ in tiles), default=None)
        best = [config for misfit, config in tiles if misfit == least]
        if model.computes_one_row:  # each trip waits for its operand, and more warps only share out less
            most = max((_depth_for_each_warp(model, config) for config in best), default=0)
            best = [config for config in best if _depth_for_each_warp(model, config) == most]
        # Padding to the instruction's shape can swell a stage past all hope; plain arithmetic pads nothing.
        is_hopeless = best and self._registers(best[0]) > 2 * tunables.MMA_TILE_REGISTERS
        return [] if is_hopeless and not any(dot.scales for dot in model.mmas) else best

    def _registers(self, config: Config) -> float:
        return max(self.model.oriented(config.swapped).registers(config))

    def _smaller(self, tiles: list[_Tile], failed: Config) -> list[_Tile]:
        if not self._spilled_bytes:
            before = _shared_bytes(self.model.oriented(failed.swapped), failed)
            tiles = [x for x in tiles if math.prod(x[1].sizes.values()) < math.prod(failed.sizes.values())]
            return [
                x for x in tiles if _shared_bytes(self.model.oriented(x[1].swapped), x[1]) < before
            ] or tiles
        tiles = [x for x in tiles if x[1].warps >= failed.warps] or tiles
        freed = [self._registers(failed) - self._registers(config) for _, config in tiles]
        wanted = min(self._spilled_bytes / tunables.SPILLED_BYTES_A_REGISTER, max(freed, default=0))
        return [x for x, count in zip(tiles, freed) if count >= wanted > 0]


_Misfit = tuple[float, bool]  # how far it is from fitting, and whether its arrangement is a last resort
_Tile = tuple[_Misfit, Config]


def _depth_for_each_warp(model: StageModel, config: Config) -> float:
    return sum(model.padded(depth, config.sizes) for depth in model.depths) / config.warps


def _held_over_a_store(model: StageModel, config: Config) -> int:
    """The registers of vectors such as a bias, where the accumulator outlives a store, as in training."""
    stored, loaded = (
        [set(extents_of(op.tile)) - {1} for op in ops_in(model.stage, kind)]
        for kind in (tile.StoreOp, tile.LoadOp)
    )
    if stored.count(model.rows | model.columns) < 2:
        return 0
    row = sum(model.padded(columns, config.sizes) for columns in model.columns) // _LANES_IN_A_ROW
    return loaded.count(model.columns) * row + loaded.count(model.rows) * tunables.HELD_COLUMN_REGISTERS


def _may_pay(way: Mapping[str, int], warps: int, is_plain: bool) -> bool:
    """Eight warps fill a multiprocessor. Ping-pong and multicast serve loops of nothing but MMAs."""
    together = warps * way.get("resident", 1) * (1 + way.get("ping_pong", 0))
    if not is_plain and ("multicast" in way or "ping_pong" in way):
        return False
    return together in (warps, 8)


def _is_computed(dot: tile.DotOp) -> bool:
    return stays_in_registers(dot.a) or stays_in_registers(dot.b)


@functools.lru_cache(maxsize=2)
def _is_plain(model: StageModel) -> bool:
    """Whether its MMAs only accumulate operands that TMA could fetch, so that any shape of tile does."""
    loads = (without_views(x).owner for dot in model.mmas for x in (dot.a, dot.b))
    is_fetched = all(
        isinstance(x, tile.LoadOp)
        and (not any(map(is_tile, x.starts)) or fetches_pixels(model, x))
        and not x.mask
        for x in loads
    )
    return is_fetched and not model.banded and not model.depths & model.columns


def _shared_bytes(model: StageModel, config: Config) -> int:
    is_staged = config.across == 1 or _is_plain(model)  # a last resort does without
    staging = model.staging_bytes(config) * is_staged
    if not _is_plain(model):  # a large tile is worth the second buffer, which the planner can take away
        staging = min(staging, config.warps * tunables.STAGING_BYTES_A_WARP // 2)
    return model.operand_bytes(config) + staging


def _misfit(model: StageModel, config: Config) -> _Misfit:
    is_crowded = not model.target.has_async_mma and any(stays_in_registers(dot.a) for dot in model.mmas)
    budget = tunables.WARP_CHAIN_REGISTERS if is_crowded else tunables.MMA_TILE_REGISTERS
    budget -= tunables.LOADS_IN_FLIGHT * (model.target.has_wgmma and bool(model.misaligned_operands))
    registers = sum(max(0, count - budget) for count in model.registers(config))
    shared = max(0, _shared_bytes(model, config) - model.target.shared_bytes)
    if len(model.mmas) > 1 and _is_plain(model) and model.target.has_wgmma:  # a third slot for each ring
        shared = max(0, _shared_bytes(model, config) + model.step_bytes(config) - model.target.shared_bytes)
    shared += not has_room_for_its_result(model, config)
    return registers + shared / 1024, model.is_last_resort(config) and not _is_plain(model)


def _tiles_of(model: StageModel, is_thorough: bool) -> Iterator[_Tile]:
    """A K step is shorter than usual only to help a tile fit, and longer only if it stays small."""
    steps = {
        axis: _usual_step(model, axis)
        for axis in model.free_axes
        if axis in model.depths - model.rows - model.columns
    }
    options = {axis: _useful_sizes(model, axis, is_thorough) for axis in model.free_axes if axis not in steps}
    while math.prod(map(len, options.values())) > tunables.MOST_TILES:  # every other size of the longest list
        longest = max(options.values(), key=len)
        longest[:] = longest[::-2][::-1] if len(longest) > 2 else longest[1:]
    for sizes in itertools.product(*options.values()):
        usual = {axis: (dict(zip(options, sizes)) | steps)[axis] for axis in model.free_axes}
        for config in _arrangements(model, usual):
            yield (misfit := _misfit(model, config)), config
            is_light = model.computes_one_row or not any(map(_is_computed, model.mmas))
            if not misfit[0] and model.target.has_tma and is_light:
                deeper = _with_steps(model, config, steps, 2)
                small = itertools.takewhile(lambda x: model.step_bytes(x) <= tunables.MOST_STEP_BYTES, deeper)
                yield from ((_misfit(model, other), other) for other in small)
            for other in _with_steps(model, config, steps, 0.5):
                if not (misfit[0] or is_thorough) or (less := _misfit(model, other)) >= misfit > (0, True):
                    break
                yield (misfit := less), other


def _arrangements(model: StageModel, sizes: dict[Axis, int]) -> list[Config]:
    """Two warpgroups of a plain GEMM lie side by side only on rows that are many, and cannot be halved."""
    found, warps = model.arrangements(sizes), hints.hints_of(model.stage).warps
    if hinted := [config for config in found if config.warps == warps]:
        return hinted
    if not model.target.has_async_mma:  # each warp reads its own operands, so square parts are best

        def reads(config: Config) -> float:
            sides = (model.sides_of(dot)[::2] for dot in model.mmas)
            down = config.warps / config.across
            return sum(
                model.padded(m, sizes) * config.across + model.padded(n, sizes) * down for m, n in sides
            )

        return list({(x.warps, model.is_last_resort(x)): x for x in sorted(found, key=reads)[::-1]}.values())
    if not (model.target.has_wgmma and _is_plain(model)):
        return found
    is_odd = all(model.padded(rows, sizes) > 2 * WARPGROUP_ROWS for rows in model.rows)
    is_needed = is_odd and not any(config.warps == 8 and config.across == 1 for config in found)
    is_wide = any(model.padded(columns, sizes) >= MMA_COLUMNS for columns in model.columns - {*sizes})
    return [config for config in found if config.across == 1 or is_needed or is_wide]


def _with_steps(
    model: StageModel, config: Config, axes: Mapping[Axis, int], factor: float
) -> Iterator[Config]:
    """With K steps that change by this factor, again and again."""
    while True:
        sizes = dict(config.sizes)
        for axis in axes:
            most = min(tunables.DEEPEST_K_STEP, next_power_of_two(model.spans[axis]))
            sizes[axis] = max(model.least_padded(axis), min(int(sizes[axis] * factor), most))
        if sizes == config.sizes:
            return
        yield (config := replace(config, sizes=sizes))


def _usual_step(model: StageModel, axis: Axis) -> int:
    widths = (dtype_of(dot.a).bytes for dot in model.mmas if model.sides_of(dot)[1] == axis)
    usual = tunables.DECODED_K_STEP if model.decodes else tunables.GEMM_DEPTH_BYTES // min(widths)
    usual = tunables.F64_K_STEP if model.is_of_f64 and model.target.has_tma else usual
    step = min(usual, next_power_of_two(model.spans[axis]))
    return max(model.least_padded(axis), step)


def _useful_sizes(model: StageModel, axis: Axis, is_thorough: bool) -> list[int]:
    """Largest first. One that covers the axis is enough, unless hinted warps need larger tiles."""
    sizes, is_free = sizes_for(model, axis), _is_plain(model) and model.target.has_wgmma
    if axis not in model.rows | model.columns:
        sizes = [size for size in sizes if size <= tunables.COALESCED]
    elif axis in model.depths or (axis in model.rows and not is_free):
        # A K step of odd size would seldom end on a tile's edge.
        # More rows share the work of computing a B operand.
        is_tall = (
            model.banded
            or model.decodes
            or all(stays_in_registers(x.b) and not stays_in_registers(x.a) for x in model.mmas)
        )
        most = tunables.GEMM_TILE * (2 if is_tall and axis not in model.depths else 1)
        between = (48, 96) if axis in model.depths and (is_thorough or not model.target.has_async_mma) else ()
        sizes = [size for size in sizes if (size.bit_count() == 1 or size in between) and size <= most]
    else:
        others = tunables.GEMM_SIDES if is_free or model.decodes else (96, 192) * model.target.has_async_mma
        sizes = [size for size in sizes if size <= MMA_COLUMNS and (size.bit_count() == 1 or size in others)]
        if any(axis in extents_of(x) and model.is_mn_major(x) for dot in model.mmas for x in (dot.a, dot.b)):
            sizes = [size for size in sizes if size % _SECTOR == 0 or size < 2 * _SECTOR]
        if model.decodes and not has_known_grid(model):  # an expert's tokens are a guess
            sizes = [size for size in sizes if size <= tunables.GEMM_TILE and size.bit_count() == 1]
    covering = [size for size in sizes if size >= model.spans[axis]]
    covering = covering[::-1] if hints.hints_of(model.stage).warps else covering[:1]
    return [*covering, *(size for size in reversed(sizes) if size < model.spans[axis])]
