"""Tile sizes and warps for a stage, best first. Later ones are for when the first does not fit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from tilec.analysis.accesses import contiguous_axis
from tilec.analysis.bounds import Bounds
from tilec.cost import tunables
from tilec.cost.rows import growing
from tilec.cost.stage_model import (
    MMA_COLUMNS,
    Config,
    StageModel,
    next_power_of_two,
    sides_of,
    stays_in_registers,
)
from tilec.dialects import tile
from tilec.dialects.types import Axis, dtype_of, extents_of


def configs_for(stage: tile.StageOp, bounds: Bounds) -> Iterator[tuple[StageModel, Config]]:
    model = StageModel(stage, bounds)
    if any(dot.scales for dot in model.mmas):
        yield from ((model, config) for config in _shrinking(model))
        return
    if model.mmas:
        # Padding to the instruction's shape can swell a stage past all hope; plain arithmetic pads nothing.
        most = 2 * tunables.MMA_TILE_REGISTERS
        yield from ((model, config) for config in _shrinking(model) if max(model.registers(config)) <= most)
        model = StageModel(stage, bounds, tensor_cores=False)
    yield from ((model, config) for config in growing(model))


def _shrinking(model: StageModel) -> Iterator[Config]:
    """Tensor cores want the largest tiles that fit and still fill the GPU."""

    def neighbours(current: Config) -> Iterator[Config]:
        # Rows and columns trade against each other, so two axes change at once where there are few.
        for axes in itertools.combinations(options, min(len(options), 2 if len(options) <= 4 else 1)):
            for sizes in itertools.product(*(options[axis] for axis in axes)):
                yield _with_warps(model, {**current.sizes, **dict(zip(axes, sizes))})

    def rank(candidate: Config) -> tuple[float, bool, float]:
        staging = tunables.STAGING_BYTES if model.target.has_tma and candidate.across == 1 else 0
        shared = model.operand_bytes(candidate) + staging - model.target.shared_bytes
        excess = _excess_registers(model, candidate) + max(0, shared) / 1024
        return excess, model.is_last_resort(candidate), _cycles(model, candidate)

    options = {axis: _useful_sizes(model, axis) for axis in model.free_axes}
    current = _with_warps(model, {axis: sizes[0] for axis, sizes in options.items()})
    while rank(better := min(neighbours(current), key=rank)) < rank(current):
        current = better
    current = _deepened(model, current)
    while current is not None:
        yield current
        # The estimate was too kind. Give up as little as will free some registers.
        sizes, registers = current.sizes, sum(model.registers(current))
        steps = [{**sizes, axis: less} for axis in sizes if (less := _next_smaller(model, axis, sizes[axis]))]
        candidates = [_with_warps(model, smaller) for smaller in steps]
        current = min(candidates, key=lambda c: (sum(model.registers(c)) >= registers, rank(c)), default=None)


def _next_smaller(model: StageModel, axis: Axis, size: int) -> int:
    """128, 96, 64, 48, 32, … as far as the instructions allow; then 0."""
    between = size * 3 // 4
    if size.bit_count() == 1 and axis in model.columns and model.padded(axis, {axis: between}) == between:
        return between
    smaller = next_power_of_two(size) // 2
    return smaller if smaller >= model.least_padded(axis) else 0


def _excess_registers(model: StageModel, config: Config) -> float:
    return sum(max(0, count - tunables.MMA_TILE_REGISTERS) for count in model.registers(config))


def _with_warps(model: StageModel, sizes: dict[Axis, int]) -> Config:
    """The most warps; but with `mma.sync` each reads its own operands, so square parts are best."""

    def rank(config: Config) -> tuple[float, ...]:
        first = _excess_registers(model, config), model.is_last_resort(config)
        if not model.target.has_async_mma:
            return *first, max(0, 4 - config.warps), _cycles(model, config)
        return *first, -config.warps

    return min(model.arrangements(sizes), key=rank)


def _useful_sizes(model: StageModel, axis: Axis) -> list[int]:
    """Largest first."""
    summing = [dot for dot in model.mmas if sides_of(dot)[1] == axis]
    depths = [tunables.GEMM_DEPTH_BYTES // dtype_of(dot.a).bytes for dot in summing]
    if axis in model.rows or (axis in model.columns and depths):
        largest = tunables.GEMM_TILE * (2 if model.banded and not depths else 1)
    else:
        largest = MMA_COLUMNS if axis in model.columns else max(depths, default=tunables.COALESCED)
    sizes = [max(model.least_padded(axis), min(largest, next_power_of_two(model.spans[axis])))]
    while smaller := _next_smaller(model, axis, sizes[-1]):
        sizes.append(smaller)
    # A K step of odd size would seldom end on a tile's edge, and rows of 32 bytes are slow to fetch.
    may_be_odd = model.target.has_async_mma and not depths
    return [size for size in sizes if size.bit_count() == 1 or (may_be_odd and size % 32 == 0)]


def _deepened(model: StageModel, config: Config) -> Config:
    """Small tiles take longer steps along K, to keep enough bytes in flight."""
    summed = {sides_of(dot)[1] for dot in model.mmas} - model.rows - model.columns
    for axis in (axis for axis in model.free_axes if axis in summed and model.target.has_tma):
        # Where the MMAs take longer than the fetches, a long first step only delays them.
        is_full = any(model.filled(m, config.sizes) == model.padded(m, config.sizes) for m in model.rows)
        steps = tunables.LEAST_K_STEPS if is_full else tunables.LEAST_K_STEPS_IF_SKINNY
        while steps * (size := config.sizes[axis]) <= model.spans[axis] and size < tunables.DEEPEST_K_STEP:
            deeper = Config({**config.sizes, axis: 2 * size}, config.warps, config.across)
            too_large = 2 * model.operand_bytes(deeper) + tunables.STAGING_BYTES > model.target.shared_bytes
            if too_large or _excess_registers(model, deeper) or model.waves(config.sizes) > 1:
                break
            config = deeper
    return config


def _cycles(model: StageModel, config: Config) -> float:
    """A rough time for the stage. Only its order among configurations matters."""
    sizes, tile_cycles = config.sizes, float(tunables.TILE_CYCLES)
    for block in dict.fromkeys(dot.parent for dot in model.mmas):
        dots = [dot for dot in model.mmas if dot.parent is block]
        multiplying, feeding = 0.0, dict[object, float]()  # by operand, so that a shared one counts once
        for dot in dots:
            m, k, n = (model.padded(extent, sizes) for extent in sides_of(dot))
            batch = model.elements(extents_of(dot.a)[:-2], sizes)
            depth_bytes = batch * dtype_of(dot.a).bytes * k
            multiplying += depth_bytes * m * n / tunables.MMA_BYTES_A_CYCLE
            tile_cycles += batch * m * n / tunables.EPILOGUE_ELEMENTS_A_CYCLE
            if model.target.has_async_mma:
                rows = 0 if stays_in_registers(dot.a) else model.filled(sides_of(dot)[0], sizes)
                feeding[dot.a] = depth_bytes * rows / tunables.L2_BYTES_A_CYCLE
                feeding[dot.b] = depth_bytes * _fetched_columns(dot, n) / tunables.L2_BYTES_A_CYCLE
            else:  # written once, and read by each warp that needs it
                reads = config.across * m + config.warps // config.across * n
                feeding[dot] = depth_bytes * (m + n + reads) / tunables.SHARED_BYTES_A_CYCLE
        faster, slower = sorted((multiplying, sum(feeding.values())))
        step_cycles = slower + faster / tunables.OVERLAP + tunables.MMA_ISSUE_CYCLES * len(dots)
        tile_cycles += model.repeats(dots[0], sizes) * step_cycles
    # Work overlaps only between warpgroups, or with `mma.sync` between blocks. A chain has much to overlap.
    if config.warps == (4 if model.target.has_async_mma else 8):
        is_chained = model.target.has_wgmma and any(stays_in_registers(dot.a) for dot in model.mmas)
        tile_cycles *= tunables.NO_OVERLAP_IF_CHAINED if is_chained else tunables.NO_OVERLAP
    return model.waves(sizes) * tile_cycles


def _fetched_columns(dot: tile.DotOp, columns: int) -> int:
    """TMA takes as long for a row of a box as for 128 bytes, and an odd width needs narrower boxes."""
    load = dot.b.owner
    if not isinstance(load, tile.LoadOp) or contiguous_axis(load) != len(extents_of(dot.b)) - 1:
        return columns
    return columns * 128 // math.gcd(columns * dtype_of(dot.b).bytes, 128) if columns > 64 else columns
