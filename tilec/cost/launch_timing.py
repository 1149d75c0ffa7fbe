"""The time of a launch, from the work that `counting.py` finds for a call's own sizes and data.

The limits are those of `row_timing.py`, which compares the configurations of a class of sizes, and they add
up alike. Atomics and shared memory join them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.analysis.accesses import VECTOR_BYTES, contiguous_axis
from tilec.analysis.bounds import Bounds, is_integral
from tilec.analysis.dataflow import is_cheap, only_multiplied
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.analysis.residues import counting_axis, low_bits_of
from tilec.analysis.signs import kind_of
from tilec.analysis.taps import is_pointwise, windows_in
from tilec.cost import tunables
from tilec.cost.counting import Tally
from tilec.cost.rates import RATES
from tilec.cost.row_timing import soft_maximum
from tilec.dialects import tile
from tilec.dialects.layout import WARP
from tilec.dialects.queries import ops_in
from tilec.dialects.traits import AlongAnAxis
from tilec.dialects.types import dtype_of, extents_of, is_tile, tensor_of
from tilec.hardware.cards import DataSheet
from tilec.hardware.targets import REGISTER_FILES, MmaUnit

_SPECIAL = ("div", "sqrt", "rsqrt", "exp", "exp2", "log2")
_DIVISIONS = ("floordiv", "cdiv", "mod")
_LANES = REGISTER_FILES * WARP


@dataclass
class Load:
    """What one run of a launch asks of the chip, beside its GEMMs and its traffic with memory."""

    arithmetic: float = 0  # operations on an element
    special: float = 0  # those of them that need the special function units
    instructions: float = 0  # for all that and the accesses, counted for each lane
    atomics: float = 0
    atomic_cycles: float = 0  # on a full GPU
    shared_bytes: float = 0  # that threads exchange
    fetched_bytes: float = 0  # through L1

    def arithmetic_cycles(self) -> float:
        """If one multiprocessor had it all."""
        return max(self.instructions / _LANES, self.special / tunables.SPECIAL_A_CYCLE)

    def shared_cycles(self) -> float:
        return self.shared_bytes / RATES.shared_bytes_a_cycle


def load_of(stage: tile.StageOp, tally: Tally, runs: int, sizes: Mapping[str, int], card: DataSheet) -> Load:
    load, polynomials = Load(), ScalarPolynomials(tile.kernel_of(stage))
    windows = windows_in(stage, polynomials) if is_pointwise(stage) else []
    shares = {tap.load: min(1, 2 / len(window)) for window in windows for tap in window}  # with the halo
    has_mmas = any(dot.runs_on not in (None, MmaUnit.FMA) for dot in ops_in(stage, tile.DotOp))
    bounds, shared = Bounds(tile.kernel_of(stage)), dict[SSAValue, int]()
    for op, elements in tally.elements.items():
        count = elements / runs
        if isinstance(op, tile.AtomicOp):
            _add_atomic(load, op, count * (tile.SELDOM not in op.attributes), sizes, card)
        elif isinstance(op, tile.LoadOp) and has_mmas and only_multiplied(op.result):
            continue  # it goes straight to shared memory
        elif isinstance(op, tile.Access):
            share = shares.get(op) if isinstance(op, tile.LoadOp) else None
            _add_access(load, op, count * (share or 1), is_tap=share is not None)
        elif isinstance(op, tile.MapOp):
            shared[op.result] = _neighbours_sharing(op, shared, bounds)
            _add_map(load, op, count / shared[op.result])
        elif op.has_trait(AlongAnAxis):
            _add_collective(load, op, count, stage)
    return load


def _neighbours_sharing(op: tile.MapOp, shared: Mapping[SSAValue, int], bounds: Bounds) -> int:
    """How many have one value, which a thread computes once: four for the rounds of Philox."""
    bits = low_bits_of(op) if op.kind.data == "shr" else 0
    if bits and counting_axis(op.of[0], bits, bounds) is not None:
        return min(1 << bits, VECTOR_BYTES // 4)
    return min((shared.get(x, 1) for x in op.of if is_tile(x)), default=1)


def _add_map(load: Load, op: tile.MapOp, count: float) -> None:
    kind, dtype = op.kind.data, dtype_of(op.of[-1])
    if kind in ("broadcast", "bitcast") or (not dtype.is_float and is_cheap(op.result)):
        return  # positions are mostly constants in a thread
    takes_a_word = kind == "cast" or (kind == "shr" and tile.constant_of(op.of[1]) == 32)
    if takes_a_word and all(is_integral(x) and dtype_of(x).bits >= 32 for x in (op.result, op.of[0])):
        return
    users = (use.operation for use in op.result.uses)
    is_fused = kind == "mul" and all(kind_of(user) in ("add", "sub") for user in users)
    each = tunables.SLOW_INSTRUCTIONS if kind in (*_SPECIAL, *_DIVISIONS) else not is_fused
    load.arithmetic += count
    load.special += count * (kind in _SPECIAL)
    load.instructions += count * each * max(1, dtype.bits // 32)


def _add_access(load: Load, op: tile.Access, count: float, is_tap: bool) -> None:
    size = dtype_of(op.tile).bytes
    if is_tile(op.base):
        moves = tile.REGROUPS not in op.attributes
        load.shared_bytes += 2 * max(4, size) * count * moves
        load.instructions += tunables.ACCESS_INSTRUCTIONS * count * moves
        return
    axis, known = contiguous_axis(op), tensor_of(op.base).known
    start = None if known.unit_axis is None else op.starts[known.unit_axis]
    is_gather = start is not None and is_tile(start) and not is_cheap(start)
    is_wide = is_tap or (axis is not None and start is not None and not is_tile(start))
    run = max(1, (VECTOR_BYTES if is_tap else known.alignment) // size) if is_wide else 1
    load.instructions += count / run * tunables.ACCESS_INSTRUCTIONS
    apart = tunables.GATHER_BYTES if isinstance(op, tile.LoadOp) else tunables.SCATTER_BYTES
    load.fetched_bytes += count * (apart if is_gather else size)


def _add_atomic(
    load: Load, op: tile.AtomicOp, count: float, sizes: Mapping[str, int], card: DataSheet
) -> None:
    load.atomics += count
    load.instructions += count * tunables.ACCESS_INSTRUCTIONS / 2
    if op.copies:
        load.shared_bytes += 2 * dtype_of(op.base).bytes * count
        return
    places = math.prod(max(1, size.evaluate(sizes)) for size in tensor_of(op.base).shape)
    is_dense = contiguous_axis(op) is not None and dtype_of(op.base) is dtypes.f32
    at_once = card.multiprocessors * (tunables.DENSE_ATOMICS_A_CYCLE if is_dense else 1 / 2)
    load.atomic_cycles += count / min(at_once, places / tunables.CYCLES_AN_ATOMIC)


def _add_collective(load: Load, op: Operation, count: float, stage: tile.StageOp) -> None:
    steps: float = max(1, sum(isinstance(x, tile.MapOp) for x in op.walk()))
    if isinstance(op, tile.ScanOp):
        steps *= tunables.SCAN_STEPS
    elif isinstance(op, tile.SortOp):
        levels = math.log2(stage.padded_extent(extents_of(op.source)[op.axis.data])) if stage.padded else 1
        steps = levels * (levels + 1) / 2 * tunables.SORT_STEP_INSTRUCTIONS
        load.shared_bytes += 2 * (dtype_of(op.source).bytes + 4) * levels * count
    load.arithmetic += steps * count
    load.instructions += steps * count


def seconds_of(
    load: Load, products: float, memory: float, blocks: int, at_once: int, trips: float, card: DataSheet
) -> float:
    """`products` and `memory` are seconds at the card's limits. `trips` of all loops each wait for a load."""
    hertz, busy = card.megahertz * 1e6, max(1, min(blocks, card.multiprocessors))
    waiting = (tunables.BLOCK_START_CYCLES * blocks + tunables.MEMORY_LATENCY * trips) / max(
        1, min(blocks, at_once)
    )
    limits = (
        products * hertz * card.multiprocessors / busy / tunables.PRODUCTS_REACH,
        memory * hertz * RATES.memory,
        load.arithmetic_cycles() / busy / tunables.ARITHMETIC_REACHES,
        load.shared_cycles() / busy,
        load.atomic_cycles,
        load.fetched_bytes / busy / tunables.ROW_BYTES_A_CYCLE,
        blocks / busy * tunables.BLOCK_RATE_CYCLES,
        waiting,
    )
    most = max(*limits, 1)  # a sketch of sizes that are not known could overflow
    return most * soft_maximum(x / most for x in limits) / hertz + tunables.EMPTY_LAUNCH_SECONDS
