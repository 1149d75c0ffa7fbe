"""Which atomics go to copies of their target in shared memory, and the blocks that suit them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import SSAValue

from tilec.analysis.bounds import Bounds
from tilec.cost import tunables
from tilec.cost.occupancy import shared_bytes_each
from tilec.cost.stage_model import Config, StageModel, next_power_of_two
from tilec.dialects import tile
from tilec.dialects.layout import WARP
from tilec.dialects.queries import ops_in
from tilec.dialects.types import Axis, dtype_of, extents_of, is_tile, tensor_of


class Privatization(NamedTuple):
    atomics: list[tile.AtomicOp]
    copies: int  # of each target
    resident: int  # blocks on a multiprocessor


def largest_shape(atomic: tile.AtomicOp, bounds: Bounds) -> tuple[int, ...]:
    """Of its target, within the sizes' classes."""
    symbols = tile.symbols_of(tile.kernel_of(atomic))
    return tuple(max(1, bounds.of_size(size, symbols).high) for size in tensor_of(atomic.base).shape)


def privatization(model: StageModel, warps: int) -> Privatization | None:
    atomics, needed = _small_targets(model)
    if not atomics:
        return None

    def room(blocks: int) -> int:
        return shared_bytes_each(model.target, blocks) - tunables.SCRATCH_BYTES

    wanted = min(tunables.RESIDENT_BLOCKS, max(1, tunables.PRIVATE_RESIDENT_WARPS // warps))
    resident = next(blocks for blocks in range(wanted, 0, -1) if needed <= room(blocks))
    copies = max(1, min(WARP, min(room(resident), tunables.PRIVATE_BYTES_A_WARP * warps) // needed))
    return Privatization(atomics, 1 << (copies.bit_length() - 1), resident)


def _small_targets(model: StageModel) -> tuple[list[tile.AtomicOp], int]:
    """The scatters whose targets fit, the smallest first, and the bytes of one copy of each."""
    uses: dict[SSAValue, list[tile.Access]] = {}
    for access in ops_in(model.stage, tile.Access) if not model.dots else ():
        uses.setdefault(access.base, []).append(access)
    found: list[tuple[int, list[tile.AtomicOp]]] = []
    for base, accesses in uses.items():
        atomics = [op for op in accesses if isinstance(op, tile.AtomicOp) and not op.result.uses]
        if len(atomics) < len(accesses) or len({op.kind.data for op in atomics}) > 1:
            continue
        if atomics[0].kind.data not in ("add", "min", "max") or dtype_of(base).bits < 32:
            continue
        elements = math.prod(largest_shape(atomics[0], model.bounds))
        if elements == 1 and all(map(_raises_a_flag, atomics)):
            continue
        updates = sum(_updates(model, op) for op in atomics if any(map(is_tile, op.starts)))
        if updates >= max(tunables.LEAST_UPDATES_A_BIN * elements, tunables.LEAST_PRIVATE_UPDATES):
            found.append((elements * dtype_of(base).bytes, atomics))
    chosen, total = list[tile.AtomicOp](), 0
    for size, atomics in sorted(found, key=lambda x: x[0]):
        if total + size <= shared_bytes_each(model.target, 1) - tunables.SCRATCH_BYTES:
            chosen, total = chosen + atomics, total + size
    return chosen, total


def _raises_a_flag(atomic: tile.AtomicOp) -> bool:
    """As a check does, whose mask seldom holds."""
    return (
        atomic.kind.data != "add" and atomic.mask is not None and tile.constant_of(atomic.value) is not None
    )


def _updates(model: StageModel, atomic: tile.AtomicOp) -> int:
    """In the whole launch, at most."""
    ranges = [op for op in ops_in(model.stage, tile.RangeOp) if op.parent and op.parent.is_ancestor(atomic)]
    counts = (grid.count for grid in model.grids if not isinstance(grid.count.owner, tile.CountOp))
    whole = model.elements((e for e in extents_of(atomic.value) if not isinstance(e, Axis)), {})
    spans = [*(model.spans[op.axis.data] for op in ranges), *(model.bounds(count).high for count in counts)]
    return whole * math.prod(spans)


def scattering(model: StageModel) -> Iterator[Config]:
    """Few large blocks, since each clears and flushes its copies, with many bytes on their way."""
    atomics, needed = _small_targets(model)
    if not atomics:
        return
    shape = extents_of(atomics[0].value)
    loads = [op for op in ops_in(model.stage, tile.LoadOp) if extents_of(op.result) == shape]
    each = max(1, tunables.PRIVATE_BYTES_A_THREAD // max(1, sum(dtype_of(op.result).bytes for op in loads)))
    is_alone = needed > shared_bytes_each(model.target, 2) - tunables.SCRATCH_BYTES
    most_warps = tunables.PRIVATE_RESIDENT_WARPS // (1 if is_alone else 2)
    for shrinking in (1, 4):
        sizes = _filling(model, most_warps * WARP * each // shrinking)
        largest = max(model.elements(shape, sizes) for shape in model.shapes)
        yield Config(sizes, min(most_warps, next_power_of_two(largest // (4 * WARP))))


def _filling(model: StageModel, most_elements: int) -> dict[Axis, int]:
    sizes = dict.fromkeys(model.free_axes, 1)
    for axis in sorted(reversed(model.free_axes), key=lambda axis: axis not in model.contiguous):
        while sizes[axis] < model.spans[axis]:
            doubled = {**sizes, axis: 2 * sizes[axis]}
            if any(model.elements(shape, doubled) > most_elements for shape in model.shapes if axis in shape):
                break
            sizes = doubled
    return sizes
