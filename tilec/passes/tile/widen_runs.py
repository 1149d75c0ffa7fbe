"""Gives a block several neighbouring iterations, where each alone would read short runs of a long tile.

    tile.grid g in range(32) {                       tile.grid h in range(2) {
      %v = tile.load %x[:, g * W :] : [P, W]   ─►      %v = tile.load %x[:, 16 * h * W :] : [P, 1, 16 * W]
      %s = tile.reduce (tile.reduce %v)                %s = each run's total of (tile.reduce %v axis=0)

All that differs between the iterations gets a last axis of *columns*, their runs end to end. What an
iteration has once, each of its columns holds. So long tiles meet only in maps, and in reductions downwards.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.abi.sizes import Size
from tilec.analysis.accesses import contiguous_axis
from tilec.analysis.bounds import Bound, Bounds
from tilec.analysis.dataflow import has_effect, innermost_block
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import Axis, Extent, dtype_of, extent_from, extents_of, is_tile, value_type
from tilec.passes.rewriting import erase, kernels_in, ops_in, remove_dead_code
from tilec.passes.tile.simplify import simplify

_SECTOR_BYTES = 32
_Widened = (
    tile.MapOp | tile.ViewOp | tile.ConstantOp | tile.IotaOp | tile.ReduceOp | tile.LoadOp | tile.StoreOp
)


class WidenRuns(ModulePass):
    name = "widen-runs"
    needs = Form.REPORTED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            if any([_widen(stage) for stage in tile.stages_in(kernel)]):
                simplify(kernel)


def _widen(stage: tile.StageOp) -> bool:
    grids = [grid for grid in ops_in(stage, tile.GridOp) if not isinstance(grid.count.owner, tile.CountOp)]
    if not grids or any(op.regions for op in innermost_block(stage).ops):
        return False
    for grid in reversed(grids):
        for access in ops_in(grid, tile.Access):
            if (axis := contiguous_axis(access)) is None or isinstance(
                run := extents_of(access.tile)[axis], Axis
            ):
                continue
            runs = _Runs(stage, grid, run)
            if (together := runs.how_many_pay(access, axis)) > 1 and runs.can_be_widened():
                _Widening(runs, together, stage).run()
                remove_dead_code(stage)
                return True
    return False


def _goes_on(op: tile.ReduceOp) -> bool:
    """Into another reduction of its kind, so that the two may change places."""
    user = op.result.get_user_of_unique_use()
    return isinstance(user, tile.ReduceOp) and user.kind == op.kind


class _Runs:
    """A grid axis, whose iterations may each have `run` neighbours in memory."""

    def __init__(self, stage: tile.StageOp, grid: tile.GridOp, run: int | Size) -> None:
        self.grid, self.run, self.kernel = grid, run, tile.kernel_of(grid)
        self.polynomials, self.number = ScalarPolynomials(self.kernel), grid.body.block.args[0]
        known = Bounds(self.kernel).of_size(Size.of(run), tile.symbols_of(self.kernel))
        # Where its class has one value, `simplify` has put that in the positions.
        self.lengths = {Size.of(run), Size.of(known.low if known.low == known.high else run)}
        self.varying: set[SSAValue] = {self.number}
        self.ops: list[Operation] = []
        for op in stage.walk():
            if not self.varying.isdisjoint(op.operands) or any(run in extents_of(x) for x in op.results):
                self.varying.update(op.results)
                self.ops.append(op)

    def goes_end_to_end(self, access: tile.Access, index: tile.Index) -> bool:
        """Whether each iteration's positions follow on from those of the one before."""
        follows = index.axis >= 0 and extents_of(access.tile)[index.axis] == self.run
        if not follows or is_tile(index.start) or tile.constant_of(index.step) != 1:
            return False
        (number,) = self.polynomials(self.number).symbols
        slope, rest = self.polynomials(index.start).linear_in(number) or (None, Size.of(0))
        return slope in self.lengths and self.varying.isdisjoint(
            map(self.polynomials.symbols.get, rest.symbols)
        )

    def how_many_pay(self, access: tile.Access, axis: int) -> int:
        if not any(index.axis == axis and self.goes_end_to_end(access, index) for index in access.indices):
            return 1
        bounds, size = Bounds(self.kernel), dtype_of(access.base).bytes

        def bound(extent: int | Size) -> Bound:
            return bounds.of_size(Size.of(extent), tile.symbols_of(self.kernel))

        others = (e for i, e in enumerate(extents_of(access.tile)) if i != axis and not isinstance(e, Axis))
        run, rows = bound(self.run), math.prod(bound(extent).high for extent in others)
        wastes_nothing = run.divisor * size % _SECTOR_BYTES == 0 and rows * run.high <= tunables.MOST_HELD
        if (
            run.low < 2
            or run.low * size >= tunables.SHORT_RUN_BYTES
            or rows < tunables.LEAST_WIDENED_ROWS
            or wastes_nothing
        ):
            return 1
        most = min(tunables.WIDE_RUN_BYTES // size, tunables.SHORT_AXIS) // run.high
        if rows <= tunables.SHORT_AXIS:  # which is never streamed
            most = min(most, tunables.MOST_HELD // 2 // (rows * run.high))
        return max((n for n in range(1, most + 1) if bounds(self.grid.count).divisible_by(n)), default=1)

    def can_be_widened(self) -> bool:
        alike = (op for op in self.grid.walk() if op not in self.ops and not isinstance(op, tile.RangeOp))
        if any(map(has_effect, alike)):
            return False  # an atomic or a `print` would happen once for several iterations
        for op in self.ops:
            if not isinstance(op, _Widened) or any(extents_of(x).count(self.run) > 1 for x in op.results):
                return False
            if isinstance(op, tile.Access) and (is_tile(op.base) or not self.varying.isdisjoint(op.steps)):
                return False
            if isinstance(op, tile.ReduceOp) and extents_of(op.source)[op.axis.data] == self.run:
                last: Operation | None = op
                while isinstance(last, tile.ReduceOp) and _goes_on(last):
                    last = last.result.get_user_of_unique_use()
                if last and any(e != 1 and not isinstance(e, Axis) for e in extents_of(last.results[0])):
                    return False  # the runs of a whole long tile would pass through shared memory
        return True


class _Widening:
    def __init__(self, runs: _Runs, together: int, stage: tile.StageOp) -> None:
        self.runs, self.together, self.block = runs, together, innermost_block(stage)
        self.columns = extent_from(Size.of(runs.run) * together)
        self.builder = builder = Builder(self.block, self.block.first_op, stage.location)
        self.length = builder.size(runs.run, tile.symbols_of(runs.kernel))
        self.owner, self.place = (
            builder.map(x, builder.iota([self.columns], 0), self.length) for x in ("floordiv", "mod")
        )
        self.wide: dict[SSAValue, SSAValue] = {}
        self.unjoined: dict[SSAValue, int] = {}  # reductions whose runs, along this axis, are not yet joined

    def run(self) -> None:
        grid, number, top = self.runs.grid, self.runs.number, self.builder
        indices = {op: self._are_end_to_end(op) for op in self.runs.ops if isinstance(op, tile.Access)}
        grid.operands = [Builder.before(grid).map("floordiv", grid.count, self.together)]
        uses = set(number.uses)
        first = Builder.after_definition(number).map("mul", number, self.together)
        number.replace_uses_with_if(first, lambda use: use in uses)
        self.wide[first] = top.map("add", self.owner, first)
        for op in self.runs.ops:
            self.builder = Builder.before(op) if op.parent is self.block else top
            made = self._access(op, indices[op]) if isinstance(op, tile.Access) else self._computed(op)
            self.wide |= zip(op.results, made)
        for store in (op for op in self.runs.ops if isinstance(op, tile.StoreOp)):
            erase(store)

    def _are_end_to_end(self, access: tile.Access) -> list[bool]:
        return [self.runs.goes_end_to_end(access, index) for index in access.indices]

    def _extents(self, value: SSAValue) -> list[Extent]:
        return [*(1 if extent == self.runs.run else extent for extent in extents_of(value)), self.columns]

    def _along_columns(self, vector: SSAValue, rank: int) -> SSAValue:
        return self.builder.view(vector, [*[-1] * rank, 0])

    def _operand(self, value: SSAValue, rank: int) -> SSAValue:
        """For an operation that had this rank."""
        if value in self.wide:
            return self.wide[value] if is_tile(value) else self._along_columns(self.wide[value], rank)
        return self.builder.view(value, [*range(rank), -1]) if is_tile(value) else value

    def _computed(self, op: Operation) -> Sequence[SSAValue]:
        builder, (result,) = self.builder, op.results
        rank, type = len(extents_of(result)), value_type(dtype_of(result), self._extents(result))
        if isinstance(op, tile.IotaOp):
            return [builder.cast(self._along_columns(self.place, rank), dtype_of(result))]
        if isinstance(op, tile.ViewOp):
            return [builder.view(self.wide[op.source], [*op.axes.data, len(extents_of(op.source))])]
        if isinstance(op, tile.ReduceOp):
            return [self._reduced(op)]
        operands = [self._operand(operand, rank) for operand in op.operands]
        copy = op.create(
            operands=operands,
            result_types=[type],
            properties=dict(op.properties),
            attributes=dict(op.attributes),
        )
        return builder.add(copy).results

    def _reduced(self, op: tile.ReduceOp) -> SSAValue:
        builder, kind, value = self.builder, op.kind.data, self.wide[op.source]
        if extents_of(op.source)[op.axis.data] == self.runs.run:
            axis = op.axis.data
        else:
            value, axis = (
                builder.add(tile.ReduceOp(kind, value, op.axis.data)).result,
                self.unjoined.get(op.source),
            )
        if axis is None:
            return value
        if _goes_on(op):
            self.unjoined[op.result] = axis
            return value
        *extents, _ = extents_of(value)
        last, extents[axis] = len(extents), self.runs.run
        zero, one, extents = builder.constant(0), builder.constant(1), [*extents, self.together]
        indices = [tile.Index(zero, one, -1 if i == axis else i) for i in range(last)]
        indices.append(tile.Index(builder.map("mul", builder.iota(extents, last), self.length), one, axis))
        fill, type = builder.constant(0, dtype_of(value)), value_type(dtype_of(value), extents)
        by_run = builder.add(tile.LoadOp(value, indices, fill, type)).result
        totals = builder.add(tile.ReduceOp(kind, by_run, axis)).result
        return builder.gather(totals, last, self._along_columns(self.owner, last))

    def _access(self, op: tile.Access, are_end_to_end: list[bool]) -> Sequence[SSAValue]:
        builder, extents, indices = self.builder, extents_of(op.tile), []
        rank, place = len(extents), self._along_columns(self.place, len(extents))
        for index, is_end_to_end in zip(op.indices, are_end_to_end):
            start = self._operand(index.start, rank)
            if is_end_to_end:
                indices.append(index._replace(axis=rank))
            elif index.axis >= 0 and extents[index.axis] == self.runs.run:
                indices.append(
                    tile.Index(builder.map("add", start, builder.map("mul", place, index.step)), index.step)
                )
            else:
                indices.append(index._replace(start=start))
        masks, value = (
            [self._operand(x, rank) for x in filter(None, [op.mask])],
            self._operand(op.value, rank),
        )
        if isinstance(op, tile.LoadOp):
            type = value_type(dtype_of(op.tile), self._extents(op.tile))
            new = tile.LoadOp(op.base, indices, value, type, builder.all_of(masks))
        else:
            masks += [builder.map("eq", place, 0)] if self.runs.run not in extents else []
            value = builder.broadcast(value, self._extents(op.tile))
            new = tile.StoreOp(op.base, indices, value, builder.all_of(masks))
        new.attributes |= tile.cache_hints_of(op)
        return builder.add(new).results
