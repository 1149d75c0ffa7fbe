"""Tile sizes, warps and clusters for a stage without tensor cores, best first."""

from __future__ import annotations

from collections.abc import Iterator

from tilec.analysis.dataflow import inner_loops_around
from tilec.analysis.rows import runs_shares
from tilec.cost import tunables
from tilec.cost.patches import Patches
from tilec.cost.private_atomics import scattering
from tilec.cost.row_timing import RowModel
from tilec.cost.stage_model import Config, StageModel, next_power_of_two
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.types import Axis, extents_of

MAX_WARPS = 32


def growing(model: StageModel) -> Iterator[Config]:
    """Such stages are bound by memory: small blocks, whose rows are long enough to coalesce."""
    if model.along and not runs_shares(model.stage) and (timed := list(RowModel(model).best_first())):
        yield from timed
        return
    yield from scattering(model)
    if patched := list(Patches(model).configs()):
        yield from patched
        return
    yield from _for_lone_warps(model)
    elements = tunables.TILE_ELEMENTS
    sizes = _grow(model, elements)
    # With no other block to hide its loads, a loop takes longer steps.
    if model.waves(sizes) <= 1 and model.blocks(longer := _grow(model, 4 * elements)) == model.blocks(sizes):
        elements, sizes = 4 * elements, longer
    warps = min(_warps_for(model, sizes), MAX_WARPS)
    if _loads_too_little(model, sizes) and model.blocks(longer := _grow(model, 2 * elements)) == model.blocks(
        sizes
    ):
        yield Config(longer, warps)  # with more warps, the shares would not all be resident
    yield Config(sizes, warps)
    while elements > 64:
        elements //= 4
        if (smaller := _grow(model, elements)) != sizes:
            sizes = smaller
            yield Config(sizes, warps)
    # Fewer threads may each have more registers, and more threads each need fewer.
    yield from (Config(sizes, other) for other in (warps * 2, warps // 2) if 4 <= other <= MAX_WARPS)


def _loads_too_little(model: StageModel, sizes: dict[Axis, int]) -> bool:
    """In one step of a share of a split loop, of which a multiprocessor has few."""
    loaded = [op.result for op in ops_in(model.stage, tile.LoadOp) if inner_loops_around(op)]
    return (
        runs_shares(model.stage)
        and not model.dots
        and 0 < model.bytes(loaded, sizes) < tunables.SHARE_BYTES_IN_FLIGHT
    )


def _for_lone_warps(model: StageModel) -> Iterator[Config]:
    """A loop of scans meets no barrier in blocks of one warp, if those are enough to fill the GPU."""
    scans = [op for op in ops_in(model.stage, tile.ScanOp) if inner_loops_around(op)]
    if scans and not model.dots:
        sizes = _grow(model, tunables.LONE_WARP_ELEMENTS)
        is_small = all(model.elements(x, sizes) <= tunables.LONE_WARP_ELEMENTS for x in model.shapes)
        if is_small and model.waves(sizes) >= tunables.LONE_WARPS:
            yield Config(sizes, 1)


def _grow(model: StageModel, most_elements: int) -> dict[Axis, int]:
    summed = {extents_of(dot.a)[-1] for dot in model.dots}
    reused = {extent for dot in model.dots for extent in extents_of(dot.result)[-2:]}
    coalescing = dict.fromkeys(model.contiguous | reused, tunables.COALESCED)
    coalescing |= dict.fromkeys(summed - reused, tunables.COALESCED_IF_SUMMED)
    lengthening = {axis: most_elements for axis in model.contiguous if not model.dots}
    filling = {axis: most_elements for axis in model.free_axes if not model.dots}
    sizes = dict.fromkeys(model.free_axes, 1)
    for wishes in (coalescing, lengthening, filling):
        growing = [axis for axis in reversed(model.free_axes) if axis in wishes]
        while growing:
            axis = min(growing, key=lambda axis: sizes[axis])
            doubled = {**sizes, axis: 2 * sizes[axis]}
            is_short = sizes[axis] < min(wishes[axis], model.spans[axis])
            if is_short and _may_grow(model, doubled, axis, most_elements):
                sizes = doubled
            else:
                growing.remove(axis)
    return sizes


def _may_grow(model: StageModel, sizes: dict[Axis, int], axis: Axis, most_elements: int) -> bool:
    largest = max((model.elements(shape, sizes) for shape in model.shapes if axis in shape), default=1)
    blocks, before = model.blocks(sizes), model.blocks({**sizes, axis: sizes[axis] // 2})
    if blocks >= min(before, tunables.FULL_WAVES * model.target.multiprocessors):
        return largest <= most_elements
    # Fewer blocks would leave some of the GPU idle: for long, if each of them loops.
    loops = any(inner_loops_around(op) for op in ops_in(model.stage, tile.LoadOp))
    least = tunables.LEAST_COALESCED if axis in model.contiguous or model.dots else 1
    if not loops and axis in model.contiguous and sizes[axis] <= tunables.LEAST_COLUMNS:
        return largest <= most_elements
    return largest <= most_elements and sizes[axis] <= least if loops else largest <= most_elements // 4


def _warps_for(model: StageModel, sizes: dict[Axis, int]) -> int:
    largest = max((model.elements(shape, sizes) for shape in model.shapes), default=1)
    wanted = max(model.registers(Config(sizes, 1)), default=0) / tunables.TILE_REGISTERS
    ordered = (op.operands[0] for op in model.stage.walk() if isinstance(op, tile.SortOp | tile.TallyOp))
    most = max((model.elements(extents_of(x), sizes) for x in ordered), default=0)
    by_order = most / (32 * tunables.SORTED_IN_A_THREAD)
    # A tally has a row for each warp, and more warps would only repeat them.
    wanted = by_order if ops_in(model.stage, tile.TallyOp) else max(wanted, by_order)
    return next_power_of_two(max(int(wanted), min(4, largest // 32), largest // tunables.WARP_ELEMENTS))
