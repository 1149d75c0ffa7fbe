"""Describes a stage's work as formulas over the kernel's sizes and its tile sizes, for `timing.py`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from tilec.abi.menu import Body, Mma, Transfer, Workload
from tilec.abi.sizes import Size
from tilec.analysis.accesses import contiguous_axis, passes_through_registers, piece_bytes
from tilec.analysis.dataflow import (
    Slice,
    defined_inside,
    inner_loops_around,
    is_cheap,
    maps_float_tiles,
    only_multiplied,
)
from tilec.analysis.decodes import copies_read
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.analysis.slices import operand_slice
from tilec.cost import tunables
from tilec.cost.live_tiles import stays_in_registers
from tilec.cost.stage_model import StageModel, sides_of
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of, is_tile, tensor_of

_ONE = Size.of(1)


def axis_of(count: SSAValue) -> Axis | None:
    return count.owner.axis.data if isinstance(count.owner, tile.CountOp) else None


def grid_to_mirror(model: StageModel) -> tile.GridOp | None:
    """The axis along which the main loops grow, as a causal grid's do."""
    loops = [loop for dot in model.mmas for loop in inner_loops_around(dot) if isinstance(loop, scf.ForOp)]
    work = Slice(loops).values
    return next((x for x in reversed(model.grids) if axis_of(x.count) and x.body.block.args[0] in work), None)


def growth_of(model: StageModel) -> int:
    """1 if the main loops lengthen along the grid to mirror, -1 if they shorten, and 0 if that is unclear."""
    grid, polynomials, signs = grid_to_mirror(model), ScalarPolynomials(tile.kernel_of(model.stage)), {0}
    for loop in (x for dot in model.mmas for x in inner_loops_around(dot) if isinstance(x, scf.ForOp)):
        cut = loop.ub.owner
        low, high = (cut.low, cut.high) if isinstance(cut, tile.CountOp) else (loop.lb, loop.ub)
        span, slope = polynomials(high) - polynomials(low), 0
        for name in span.symbols:
            own = polynomials.symbols[name].owner
            if grid and isinstance(own, tile.RangeOp) and own.axis.data == axis_of(grid.count):
                if not (line := span.linear_in(name)) or line[0].constant is None:
                    return 0
                slope += line[0].constant
        signs.add((slope > 0) - (slope < 0))
    return sum(signs)


def stays_nested(model: StageModel, loop: Operation) -> bool:
    """Whether it has a chain of products, which `collapse-loops` does not join with the loops around it."""
    return maps_float_tiles(loop) and bool(model.depths & model.columns)


def has_known_grid(model: StageModel) -> bool:
    """Whether the kernel's sizes tell how many tiles there are."""
    ends = (x.count.owner.operands if axis_of(x.count) else [x.count] for x in model.grids)  # type: ignore[union-attr]
    return not any(
        isinstance(value.owner, Block | tile.LoadOp) and defined_inside(value, model.stage)
        for value in operand_slice((x for end in ends for x in end), lambda _: True)
    )


def has_estimated_grid(model: StageModel) -> bool:
    """Whether they tell at least roughly. Decodes need that, to keep few tokens out of large tiles."""
    return has_known_grid(model) or (bool(model.decodes) and bool(_Describing(model).shares))


def has_known_trips(model: StageModel) -> bool:
    """Whether they tell how long each loop is in the middle of the grid. If not, the workload has a guess."""
    return all(map(_Describing(model).knows_trips, ops_in(model.stage, scf.ForOp)))


def workload_of(model: StageModel) -> Workload:
    return _Describing(model).workload()


def _product(factors: Iterable[Size]) -> Size:
    return math.prod(factors, start=_ONE)


class _Describing:
    def __init__(self, model: StageModel) -> None:
        self._model, self._mmas = model, set(model.mmas)
        self._polynomials = ScalarPolynomials(tile.kernel_of(model.stage))
        # Other scalars may change from call to call without a new pick.
        symbols = self._polynomials.symbols.items()
        self._sizes = {name for name, value in symbols if isinstance(value.owner, tile.AssumeOp)}
        rows, _, columns = sides_of(model.mmas[-1])
        self._rows, self._columns = rows, columns
        self._decoding = {op for ops in model.decodes.values() for op in ops}

    def workload(self) -> Workload:
        model, bodies = self._model, dict[Operation | None, list[Operation]]({None: []})
        for op in model.stage.body.walk():
            bodies.setdefault(next(iter(inner_loops_around(op)), None), []).append(op)
        epilogue, *loops = (self._body(loop, ops) for loop, ops in bodies.items())
        counts = [(axis_of(grid.count), self._trips(grid)) for grid in model.grids]
        paired = grid_to_mirror(model)
        return Workload(
            tiles=_product(count for _, count in counts),
            row_tiles=_product(count for axis, count in counts if axis == self._rows),
            column_tiles=_product(count for axis, count in counts if axis == self._columns),
            tile_rows=self._padded(self._rows),
            is_paired=paired is not None,
            paired_tiles=self._trips(paired) if paired else _ONE,
            accumulator_bytes=sum((self._bytes(dot.result) for dot in model.mmas), Size.of(0)),
            loops=tuple(loops),
            epilogue=epilogue,
            is_of_f64=model.is_of_f64,
            decodes=bool(model.decodes),
            follows_a_launch=tile.stages_in(tile.kernel_of(model.stage))[0] is not model.stage,
        )

    def _body(self, loop: Operation | None, ops: Sequence[Operation]) -> Body:
        nest = [loop, *inner_loops_around(loop)] if loop else []
        accesses = [
            op for op in ops if isinstance(op, tile.Access) and is_tile(op.tile) and not is_tile(op.base)
        ]
        return Body(
            trips_of_two=_product(self._trips(each, 1 + (each is loop)) for each in nest)
            if nest
            else Size.of(2),
            mmas=tuple(self._mma(op) for op in ops if isinstance(op, tile.DotOp) and op in self._mmas),
            transfers=tuple(self._each_once(op, self._transfer(op)) for op in accesses),
            arithmetic=sum(map(self._instructions, ops), Size.of(0)),
            rounds=self._trips(nest[-1]) if nest[1:] and stays_nested(self._model, nest[0]) else None,
        )

    def _mma(self, dot: tile.DotOp) -> Mma:
        rows, depth, columns = map(self._padded, sides_of(dot))
        batch = self._elements(extents_of(dot.a)[:-2])
        return Mma(batch, rows, depth * dtype_of(dot.a).bytes, columns, stays_in_registers(dot.a))

    def _transfer(self, access: tile.Access) -> Transfer:
        extents, each = extents_of(access.tile), dtype_of(access.base).bytes
        positions = operand_slice(access.starts, lambda value: not isinstance(value.owner, Block))
        distinct, elements, edges = _ONE, _ONE, dict[Extent, Size]()
        for loop in (*self._model.grids, *inner_loops_around(access)):
            if isinstance(loop, tile.GridOp | scf.ForOp) and loop.body.block.args[0] in positions:
                axis = axis_of(count := loop.count if isinstance(loop, tile.GridOp) else loop.ub)
                distinct *= (trips := self._trips(loop))
                elements *= self._span(count) if axis in extents else trips
                if axis in extents and isinstance(loop, tile.GridOp):
                    edges[axis] = self._span(count) - (trips - 1) * self._padded(axis)
                extents = tuple(extent for extent in extents if extent != axis)
        contiguous, tensor = contiguous_axis(access), tensor_of(access.base)
        elements, whole = elements * self._elements(extents), _product(tensor.shape)
        total = Size.call("min", elements, whole) if whole.symbols <= self._sizes else elements
        pitch = None if tensor.known.unit_axis is None else tensor.shape[tensor.known.unit_axis]
        along = None if contiguous is None else extents_of(access.tile)[contiguous]
        return Transfer(
            tile_bytes=self._elements(extents_of(access.tile)) * each,
            real_bytes=Size.call("cdiv", elements * each, distinct),
            edge_bytes=_product(edges.get(e, self._padded(e)) for e in extents_of(access.tile) if e != 1)
            * each,
            run_bytes=Size.of(tunables.GEMM_DEPTH_BYTES) if along is None else self._padded(along) * each,
            pitch_bytes=pitch * each
            if pitch and pitch.symbols <= self._sizes
            else Size.of(tunables.GEMM_DEPTH_BYTES),
            total_bytes=total * each,
            spans_rows=self._rows in extents_of(access.tile),
            spans_columns=self._columns in extents_of(access.tile),
            runs_down_rows=along == self._rows,
            runs_along_columns=along == self._columns,
            is_store=not isinstance(access, tile.LoadOp),
            is_operand=isinstance(access, tile.LoadOp) and only_multiplied(access.result),
            single_loads=Size.call("cdiv", self._bytes(access.tile), piece_bytes(access))
            if isinstance(access, tile.LoadOp) and passes_through_registers(access.result)
            else Size.of(0),
        )

    def _each_once(self, access: tile.Access, transfer: Transfer) -> Transfer:
        """A decode's gather of packed words becomes a plain load."""
        if (
            not (access in self._decoding and isinstance(access, tile.LoadOp))
            or (copies := copies_read(access)) == 1
        ):
            return transfer
        names = ("tile_bytes", "real_bytes", "edge_bytes")
        return replace(
            transfer, **{name: Size.call("cdiv", getattr(transfer, name), copies) for name in names}
        )

    def _instructions(self, op: Operation) -> Size:
        if op in self._decoding:
            return Size.of(0)
        if isinstance(op, tile.DotOp) and op in self._model.decodes:
            return self._elements(extents_of(op.a)) * tunables.DECODING_INSTRUCTIONS
        if isinstance(op, tile.MapOp) and is_tile(op.result) and not is_cheap(op.result):
            return self._elements(extents_of(op.result)) * tunables.SLOW_OPERATIONS.get(op.kind.data, 1)
        if isinstance(op, tile.DotOp) and op not in self._mmas:
            return self._elements([*extents_of(op.result), sides_of(op)[1]])
        return self._elements(extents_of(op.source)) if isinstance(op, tile.ReduceOp) else Size.of(0)

    def _padded(self, extent: Extent) -> Size:
        is_free = isinstance(extent, Axis) and extent.size is None
        return Size.of(str(extent) if is_free else self._model.padded(extent, {}))

    def _elements(self, extents: Iterable[Extent]) -> Size:
        return _product(self._padded(extent) for extent in extents if extent != 1)

    def _bytes(self, value: SSAValue) -> Size:
        return self._elements(extents_of(value)) * dtype_of(value).bytes

    def _trips(self, loop: Operation, iterations: int = 1) -> Size:
        """In so many average iterations of the grid."""
        if not isinstance(loop, scf.ForOp | tile.GridOp):
            return Size.of(iterations)
        if axis := axis_of(count := loop.count if isinstance(loop, tile.GridOp) else loop.ub):
            span, step = self._span(count), Size.of(axis.size or str(axis))
        elif isinstance(loop, scf.ForOp):
            span, step = self._estimate(count, loop.lb), Size.of(abs(int(tile.constant_of(loop.step) or 1)))
        else:
            span, step = self._estimate(count), _ONE
        if any(name.startswith("@") for name in span.symbols):  # it follows the grid, and rounds differently
            return Size.call("cdiv", span * iterations, step)
        return Size.call("cdiv", span, step) * iterations

    def knows_trips(self, loop: scf.ForOp) -> bool:
        cut = loop.ub.owner
        low, high = (cut.low, cut.high) if isinstance(cut, tile.CountOp) else (loop.lb, loop.ub)
        return self._in_the_middle(self._polynomials(high) - self._polynomials(low)) is not None

    def _span(self, count: SSAValue) -> Size:
        assert isinstance(count.owner, tile.CountOp)
        if self._model.decodes and count in self.shares:
            return self.shares[count]
        return self._estimate(count.owner.high, count.owner.low)

    @functools.cached_property
    def shares(self) -> dict[SSAValue, Size]:
        """The spans of ragged axes, such as `tiles(starts[e], starts[e + 1])`, by their counts.

        The earlier axes share out the rows of a tensor. They do so unevenly, so a span is above the mean.
        """
        found, grids = {}, self._model.grids
        for number, grid in enumerate(grids):
            if not isinstance(cut := grid.count.owner, tile.CountOp):
                continue
            ends = [
                operand_slice([x], lambda value: not isinstance(value.owner, Block)) for x in cut.operands
            ]
            groups = [x.count for x in grids[:number] if x.body.block.args[0] in ends[0]]
            is_loaded = all(any(isinstance(x.owner, tile.LoadOp) for x in end) for end in ends)
            # Where nothing bounds their number, it would be taken for as large as the rows'.
            are_few = all(self._model.bounds(count).high < tunables.TYPICAL_SPAN for count in groups)
            rows, parts = (
                next(self._lengths_along(cut.axis.data), None),
                _product(map(self._polynomials, groups)),
            )
            if groups and is_loaded and are_few and rows and (rows * parts).symbols <= self._sizes:
                found[grid.count] = Size.call("cdiv", rows * tunables.UNEVEN_PERCENT, parts * 100)
        return found

    def _lengths_along(self, axis: Axis) -> Iterator[Size]:
        """Of the tensors' axes that a range of it indexes."""
        for access in ops_in(self._model.stage, tile.Access):
            for number, index in enumerate(() if is_tile(access.base) else access.indices):
                if index.axis >= 0 and extents_of(access.tile)[index.axis] == axis:
                    yield tensor_of(access.base).shape[number]

    def _estimate(self, high: SSAValue, low: SSAValue | None = None) -> Size:
        """Their difference in the middle of the grid; where it depends on data, a guess."""
        bounds = self._model.bounds
        span = self._in_the_middle(self._polynomials(high) - self._polynomials(low or 0))
        most = bounds(high).high - (bounds(low).low if low else 0)
        return Size.of(max(1, min(most, tunables.USUAL_SIZE))) if span is None else span

    def _in_the_middle(self, size: Size) -> Size | None:
        values: dict[str, Size] = {}
        for name in size.symbols - self._sizes:
            value = self._polynomials.symbols[name]
            if not isinstance(cut := value.owner, tile.RangeOp):
                return None
            low, high, axis = self._polynomials(cut.low), self._polynomials(cut.high), cut.axis.data
            if not low.symbols | high.symbols <= self._sizes:
                return None
            length = Size.of(axis.size or str(axis)) * (1 if value is cut.stop else -1)
            values[name] = Size.call("floordiv", low + high + length, 2)
        return size.substitute(values)
