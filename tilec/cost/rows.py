"""Tile sizes, warps and clusters for a stage without tensor cores, best first."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from xdsl.dialects import scf

from tilec.analysis.dataflow import inner_loops_around
from tilec.analysis.rows import only_maps_and_reduces, runs_shares
from tilec.analysis.slices import operand_slice
from tilec.cost import tunables
from tilec.cost.patches import Patches
from tilec.cost.private_atomics import scattering
from tilec.cost.row_timing import RowModel
from tilec.cost.simt import blocked_in_registers
from tilec.cost.stage_model import Config, StageModel, next_power_of_two
from tilec.dialects import tile
from tilec.dialects.layout import WARP
from tilec.dialects.queries import ops_in
from tilec.dialects.tile.structure import is_mailbox
from tilec.dialects.types import Axis, Extent, extents_of, is_tile

MAX_WARPS = 32


def growing(model: StageModel) -> Iterator[Config]:
    """Such stages are bound by memory: small blocks, whose rows are long enough to coalesce."""
    if model.along and not runs_shares(model.stage) and (timed := list(RowModel(model).best_first())):
        yield from timed
        return
    yield from _for_walked_rows(model)
    yield from blocked_in_registers(model)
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
    if (paired := _sharing_loads(model, sizes)) != sizes:
        yield Config(paired, max(warps, tunables.PAIRING_WARPS))
    if any(op.earlier.uses for op in ops_in(model.stage, tile.TallyOp)):  # untold, ptxas spills a few words
        yield Config(sizes, warps, resident=tunables.RANKING_BLOCKS)
    yield Config(sizes, warps)
    if model.dots:  # ptxas may have spilled only to fit one more block
        yield Config(sizes, warps, resident=1)
    while elements > 64:
        elements //= 4
        if (smaller := _grow(model, elements)) != sizes:
            sizes = smaller
            yield Config(sizes, warps)
    # Fewer threads may each have more registers, and more threads each need fewer.
    yield from (Config(sizes, other) for other in (warps * 2, warps // 2) if 4 <= other <= MAX_WARPS)


def _sharing_loads(model: StageModel, sizes: dict[Axis, int]) -> dict[Axis, int]:
    """Where all pairs of two tiles' rows are reduced, as distances are, the pairs never exist together. So
    several rows of the smaller tile can share each load of the larger.
    """
    stage, elements = model.stage, functools.partial(model.elements, sizes=sizes)
    reduced = [{*extents_of(op.source)} - {1} for op in ops_in(stage, tile.ReduceOp)]
    loaded = [{*extents_of(op.result)} - {1} for op in ops_in(stage, tile.LoadOp) if not is_tile(op.base)]
    if not (loaded and only_maps_and_reduces(stage)):
        return sizes
    spanned = {extent for shape in loaded for extent in shape}
    for axis in (x for x in model.free_axes if x in spanned - max(loaded, key=elements)):
        is_paired = any(axis in shape for shape in reduced)
        while is_paired and sizes[axis] < min(tunables.PAIRED_ROWS, model.spans[axis]):
            if model.waves(more := {**sizes, axis: 2 * sizes[axis]}) < tunables.FULL_WAVES:
                break
            sizes = more
    return sizes


def _for_walked_rows(model: StageModel) -> Iterator[Config]:
    """A row gets few threads, since each repeats the work on its totals, and a block few warps."""
    if not model.walked or model.free_axes != [model.walked[0]]:
        return
    rows, width = model.walked[0], model.padded(model.walked[1], {})
    for each in (tunables.WALKED_ELEMENTS, tunables.WALKED_ELEMENTS // 2):
        threads = next_power_of_two(-(-width // each))
        if (warps := max(4, threads // WARP)) <= MAX_WARPS:
            resident = max(1, tunables.WALKING_WARPS // warps)
            yield Config({rows: warps * WARP // threads}, warps, resident=resident)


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
            yield Config(sizes, 1, resident=tunables.LONE_RESIDENT)  # or ptxas starts its loads late
            yield Config(sizes, 1)


def _grow(model: StageModel, most_elements: int) -> dict[Axis, int]:
    summed = {extents_of(dot.a)[-1] for dot in model.dots}
    reused = {extent for dot in model.dots for extent in extents_of(dot.result)[-2:]}
    coalescing = dict.fromkeys(model.contiguous | reused, tunables.COALESCED)
    coalescing |= dict.fromkeys(summed - reused, tunables.COALESCED_IF_SUMMED)
    lengthening = {axis: most_elements for axis in model.contiguous if not model.dots}
    filling = {axis: most_elements for axis in model.free_axes if not model.dots}
    if scanned := _scanned_across(model):  # its chunks follow one another, so they should be few
        coalescing = dict.fromkeys(model.contiguous, tunables.LEAST_COALESCED)
        lengthening = dict.fromkeys(scanned, most_elements)
    # The rows of a sort would only wait for each other at its barriers.
    most_filled = (
        min(most_elements, tunables.SORTED_TOGETHER) if ops_in(model.stage, tile.SortOp) else most_elements
    )
    sizes = dict.fromkeys(model.free_axes, 1)
    for wishes in (coalescing, _summed_for_atomics(model), lengthening, filling):
        most = most_filled if wishes is filling else most_elements
        growing = [axis for axis in reversed(model.free_axes) if axis in wishes]
        while growing:
            axis = min(growing, key=lambda axis: sizes[axis])
            doubled = {**sizes, axis: 2 * sizes[axis]}
            is_short = sizes[axis] < min(wishes[axis], model.spans[axis])
            if is_short and _may_grow(model, doubled, axis, most):
                sizes = doubled
            else:
                growing.remove(axis)
    return sizes


def _scanned_across(model: StageModel) -> set[Extent]:
    """The free axes along which a loop scans, if memory runs along another free axis."""
    scans = (op for op in ops_in(model.stage, tile.ScanOp) if inner_loops_around(op) and not model.dots)
    axes = {extents_of(op.sources[0])[op.axis.data] for op in scans} & {*model.free_axes}
    return axes if axes.isdisjoint(model.contiguous) and model.contiguous & {*model.free_axes} else set()


def _summed_for_atomics(model: StageModel) -> dict[Extent, int]:
    """The longer these axes are, the fewer atomics a reduction along them leaves."""
    updates = [op.value for op in ops_in(model.stage, tile.AtomicOp) if is_tile(op.value) and not model.dots]
    sources = (x.owner for x in operand_slice(updates, is_tile)) if updates else ()
    summed = {extents_of(op.source)[op.axis.data] for op in sources if isinstance(op, tile.ReduceOp)}
    return dict.fromkeys(summed, tunables.SUMMED_FOR_AN_ATOMIC)


def _loops_long(model: StageModel, sizes: dict[Axis, int], axis: Axis) -> bool:
    """A few trips do not count along an axis that may well be long enough to fill the GPU."""
    loads = [op for op in ops_in(model.stage, tile.LoadOp) if inner_loops_around(op)]
    if model.spans[axis] <= tunables.TYPICAL_SPAN or ops_in(model.stage, scf.WhileOp):
        return bool(loads)
    return any(model.repeats(op, sizes) > tunables.FEW_TRIPS for op in loads)


def _may_grow(model: StageModel, sizes: dict[Axis, int], axis: Axis, most_elements: int) -> bool:
    largest = max((model.elements(shape, sizes) for shape in model.shapes if axis in shape), default=1)
    blocks, before = model.blocks(sizes), model.blocks({**sizes, axis: sizes[axis] // 2})
    if blocks >= min(before, tunables.FULL_WAVES * model.target.multiprocessors):
        return largest <= most_elements
    # Fewer blocks would leave some of the GPU idle: for long, if each of them loops.
    loops = _loops_long(model, sizes, axis)
    least = tunables.LEAST_COALESCED if axis in model.contiguous or model.dots else 1
    if not loops and axis in model.contiguous and sizes[axis] <= tunables.LEAST_COLUMNS:
        return largest <= most_elements
    return largest <= most_elements and sizes[axis] <= least if loops else largest <= most_elements // 4


def _warps_for(model: StageModel, sizes: dict[Axis, int]) -> int:
    largest = max((model.elements(shape, sizes) for shape in model.shapes), default=1)
    if tallies := ops_in(model.stage, tile.TallyOp):  # it has a row for each warp, and more would repeat them
        rows = max(model.padded(extents_of(op.operands[0])[0], sizes) for op in tallies)
        return next_power_of_two(max(rows, largest // tunables.WARP_ELEMENTS))
    looks_back = any(is_mailbox(op.base) for op in ops_in(model.stage, tile.LoadOp))
    each = tunables.LOOK_BACK_TILE_REGISTERS if looks_back else tunables.TILE_REGISTERS
    wanted = max(model.registers(Config(sizes, 1)), default=0) / each
    sorts = ops_in(model.stage, tile.SortOp)
    keys = max((model.elements(extents_of(op.source), sizes) for op in sorts), default=0) / WARP
    by_sort = min(keys / tunables.SORTED_IN_A_THREAD, tunables.SORTING_WARPS)
    wanted = max(wanted, by_sort, keys / tunables.MOST_SORTED_IN_A_THREAD)
    return next_power_of_two(max(int(wanted), min(4, largest // WARP), largest // tunables.WARP_ELEMENTS))
