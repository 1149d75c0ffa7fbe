"""Where a product of f32 is quicker as six of bf16, counting the work of splitting its operands."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import ancestors, without_views, written_tensors
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.cost import tunables
from tilec.cost.stage_model import StageModel, sides_of
from tilec.cost.tiling import Candidates
from tilec.cost.workload import axis_of
from tilec.dialects import tile
from tilec.dialects.queries import ops_in, target_of
from tilec.dialects.types import Axis, Extent, extents_of, is_tile, tensor_of
from tilec.dtypes import DType
from tilec.errors import CompileError

Sources = tuple[SSAValue | None, SSAValue | None]  # of a product's operands: the tensors split ahead of it

PARTS, PRODUCTS = 3, 6
_LAUNCH = tunables.EMPTY_LAUNCH_SECONDS
_LEAST_TERMS = 16  # with fewer, the products that are left out could exceed the bound on a sum's error
_WIDEST_CLASS = 16  # its greatest size over its least, if it has an end; a batch's is from 1 to 16


def source_tensor(operand: SSAValue, stage: tile.StageOp) -> SSAValue | None:
    """If the operand is loaded as it is, from a tensor that the stage leaves alone."""
    load = without_views(operand).owner
    if not isinstance(load, tile.LoadOp) or is_tile(load.base) or not load.indices:
        return None
    return (
        load.base if tile.constant_of(load.value) == 0 and load.base not in written_tensors(stage) else None
    )


class Estimate:
    """At the geometric mean of each class, and mid-grid; at the least of what has no end, or is data."""

    def __init__(self, stage: tile.StageOp) -> None:
        self._stage, self._dots, self._target = stage, ops_in(stage, tile.DotOp), target_of(stage)
        self._bounds, self._polynomials = Bounds(kernel := tile.kernel_of(stage)), ScalarPolynomials(kernel)
        self._ranges = {op.axis.data: op for op in ops_in(stage, tile.RangeOp)}

    @property
    def is_possible(self) -> bool:
        depths = [sides_of(dot)[1] for dot in self._dots]
        terms = [*map(self._length, depths), *(x.size for x in depths if isinstance(x, Axis) and x.size)]
        return dtypes.bf16 in self._target.mma_types and min(terms) >= _LEAST_TERMS

    def sources(self, may_run_twice: bool) -> list[Sources]:
        """A large tensor that one row of tiles reads is split in registers, if its partner is not."""
        found = [(source_tensor(x.a, self._stage), source_tensor(x.b, self._stage)) for x in self._dots]
        tensors = dict.fromkeys(x for pair in found for x in pair if x is not None and may_run_twice)
        for tensor in sorted(tensors, key=self._elements, reverse=True):
            uses = [(i, side) for i, pair in enumerate(found) for side in (0, 1) if pair[side] is tensor]
            partners = {found[i][1 - side] for i, side in uses}
            inside = sum(self._in_registers(self._dots[i], side) for i, side in uses)
            is_read_once = all(self._reuse(self._dots[i], side) <= tunables.GEMM_TILE for i, side in uses)
            if is_read_once and inside + _LAUNCH < self._ahead(tensor) and not partners & {None, tensor}:
                found = [(None if a is tensor else a, None if b is tensor else b) for a, b in found]
        return found

    def pays(self, sources: Sequence[Sources]) -> bool:
        tensors = {x for pair in sources for x in pair if x is not None}
        seconds = sum(map(self._ahead, tensors)) + (len(tensors) + 2) * _LAUNCH
        for dot, pair in zip(self._dots, sources):
            rows, _, columns = map(self._length, sides_of(dot))
            padding = max(self._target.mma_rows / rows, 1) * max(16 / columns, 1)
            seconds += PRODUCTS * padding * self._least(dot, dtypes.bf16) / tunables.SHARE_OF_THE_PEAK
            seconds += sum(self._in_registers(dot, side) for side in (0, 1) if pair[side] is None)
        has_room = sum(map(self._elements, tensors)) <= tunables.MOST_SPLIT_ELEMENTS
        return has_room and seconds < sum(map(self._by_fmas, self._dots)) < math.inf

    def _least(self, dot: tile.DotOp, dtype: DType) -> float:
        """The seconds of its work at that type's peak rate."""
        work = 2 * self._volume((*extents_of(dot.result), sides_of(dot)[1])) * self._repeats(dot)
        rate = self._target.card.most_operations_per_second(dtype)
        return work / rate if rate else math.inf

    def _by_fmas(self, dot: tile.DotOp) -> float:
        """With few results their tiles are small, and shared memory sets the pace."""
        results = self._volume(extents_of(dot.result)) * self._repeats(dot) / self._target.multiprocessors
        least, most = tunables.FMA_SHARES_OF_THE_PEAK
        share = most * min(1, math.sqrt(results) / tunables.GEMM_TILE)
        return self._least(dot, dtypes.f32) / max(share, least)

    def _in_registers(self, dot: tile.DotOp, side: int) -> float:
        """The seconds to split an operand anew for each tile."""
        reuse = min(self._reuse(dot, side), tunables.GEMM_TILE)
        fmas = self._least(dot, dtypes.f32) / tunables.SHARE_OF_THE_PEAK
        return fmas * tunables.SPLITTING_INSTRUCTIONS / reuse

    def _reuse(self, dot: tile.DotOp, side: int) -> int:
        """How many terms each element of that operand is in."""
        return self._length(sides_of(dot)[0 if side else 2])

    def _ahead(self, tensor: SSAValue) -> float:
        """The seconds to split all of it once."""
        moved = self._elements(tensor) * (dtypes.f32.bytes + PARTS * dtypes.bf16.bytes)
        return moved / (self._target.card.most_bytes_per_second or 1) / tunables.SHARE_OF_THE_PEAK

    def _elements(self, tensor: SSAValue) -> int:
        return self._volume(tensor_of(tensor).shape)

    def _volume(self, extents: Iterable[Extent]) -> int:
        return math.prod(map(self._length, extents))

    def _length(self, extent: Extent) -> int:
        """Of a range, over all its tiles."""
        if isinstance(extent, Axis):
            return self._span(self._ranges[extent].low, self._ranges[extent].high)
        return max(1, self._likely(Size.of(extent)))

    def _span(self, low: SSAValue | int, high: SSAValue) -> int:
        return max(1, self._likely(self._polynomials(high) - self._polynomials(low)))

    def _likely(self, size: Size) -> int:
        def of(value: SSAValue) -> int:
            if isinstance(cut := value.owner, tile.RangeOp):
                return self._likely(self._polynomials(cut.low) + self._polynomials(cut.high)) // 2
            low, high, _ = self._bounds(value)
            return math.isqrt(low * high) if 0 < low <= high <= _WIDEST_CLASS * low else max(low, 0)

        return size.evaluate({name: of(self._polynomials.symbols[name]) for name in size.symbols})

    def _repeats(self, dot: tile.DotOp) -> float:
        """By the grid's axes and the loops that are not over `tiles`."""
        repeats = 1.0
        for loop in filter(self._stage.is_ancestor, ancestors(dot)):
            if isinstance(loop, tile.GridOp) and not axis_of(loop.count):
                repeats *= self._span(0, loop.count)
            elif isinstance(loop, scf.ForOp) and not axis_of(loop.ub):
                repeats *= max(1, self._span(loop.lb, loop.ub) / abs(tile.constant_of(loop.step) or math.inf))
        return repeats


def fits(stage: tile.StageOp, bounds: Bounds) -> bool:
    """Whether the parts and a second accumulator have room, where the program fixes tiles' sizes or hints."""
    model = StageModel(stage, bounds)
    try:
        if stage.hints and not Candidates(model):
            return False
    except CompileError:
        return False
    least = {axis: model.least_padded(axis) for axis in model.free_axes}
    return any(
        max(model.registers(config)) <= tunables.MMA_TILE_REGISTERS
        and model.operand_bytes(config) + tunables.SCRATCH_BYTES <= model.target.shared_bytes
        for config in model.arrangements(least)
    )
