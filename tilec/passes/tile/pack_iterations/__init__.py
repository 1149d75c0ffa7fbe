"""Lets short iterations of a grid share a block, each as a row of its tiles.

    grid r in range(R):                              grid r in tiles(R):
        for j in tiles(starts[r], starts[r + 1]):        for t in range(trips):   (the short rows together)
            total += sum(values[j])             ─►           total += sum(values[starts[r] + 16 * t + :16], 1)
        y[r] = total                                     y[r] = total where the row is short
                                                         for each long row: the iteration as it was

A block finds from its rows' own lengths how many trips they had best take together. A row that needs more
then has the whole block to itself, so a few very long ones do little harm.
"""

from __future__ import annotations

import math

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import defined_inside, innermost_block, is_pure, written_tensors
from tilec.analysis.slices import operand_slice
from tilec.cost import tunables
from tilec.cost.stage_model import StageModel
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import Axis, extents_of
from tilec.passes.rewriting import add_for, add_if, kernels_in, maker, move, ops_in, remove_dead_code, replace
from tilec.passes.tile.pack_iterations.widening import Widener, can_widen
from tilec.passes.tile.strip_mining import AxisNames, rename_axes

_CANDIDATES = 16  # for the number of trips together


class PackIterations(ModulePass):
    name = "pack-iterations"
    needs = Form.STREAMED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            for stage in tile.stages_in(kernel):
                grid = innermost_block(stage).parent_op()
                if isinstance(grid, tile.GridOp) and not isinstance(grid.count.owner, tile.CountOp):
                    _Packing(StageModel(stage, Bounds(kernel)), grid).run()


class _Packing:
    def __init__(self, model: StageModel, grid: tile.GridOp) -> None:
        self.model, self.grid, self.body = model, grid, list(grid.body.ops)
        self.number = grid.body.block.args[0]
        loops = ops_in(grid, scf.ForOp)
        self.loops = [
            op for op in loops if any(defined_inside(x, grid) for x in op.operands[:3])
        ]  # that vary
        ranges = ops_in(grid, tile.RangeOp)
        self.cut = ranges[0] if ranges else None

    def _sources(self, loop: scf.ForOp) -> set[SSAValue]:
        """Of its bounds."""
        return operand_slice(loop.operands[:3], lambda value: value.owner in self.body)

    def run(self) -> None:
        if (rows := self._rows()) < 2:
            return
        taken = {op.axis.data.name for op in ops_in(tile.kernel_of(self.grid), tile.RangeOp)}
        name = self.number.name_hint or "i"
        name = next(x for x in (name, *(f"{name}{n}" for n in range(2, len(taken) + 3))) if x not in taken)
        axis, outside = Axis(name, rows if self.loops else None), Builder.before(self.grid)
        zero, count = outside.constant(0), self.grid.count
        packed = outside.add(tile.GridOp(outside.add(tile.CountOp(zero, count, axis)).result))
        builder = outside.inside(packed.body.block)
        first = builder.add(tile.RangeOp(zero, count, builder.block.args[0], axis)).start
        widener = Widener(builder, axis, self.number, first, self.cut)
        if self.loops:
            self._share_the_loop(widener, first)
        else:
            widener.copy(self.body)
        self.grid.detach()
        self.grid.erase(safe_erase=False)
        remove_dead_code(self.model.stage)

    def _rows(self) -> int:
        """How many iterations a block takes; 0 if they are long, few, or do what no row of a tile can."""
        model, cut = self.model, self.cut
        if model.dots or not all(map(can_widen, self.grid.body.walk())):
            return 0
        if len(self.loops) > 1 or len(model.spans) > bool(cut) or not self._has_a_plain_loop():
            return 0
        sizes = {cut.axis.data: tunables.PACKED_WIDTH} if cut else {}
        elements = max((model.elements(shape, sizes) for shape in model.shapes), default=1)
        work = elements * max(model.repeats(op, {}) for op in self.grid.walk()) if not self.loops else 0
        if work > tunables.SHORT_ITERATION or elements > tunables.SHORT_ITERATION:
            return 0
        most = tunables.PACKED_ELEMENTS // elements
        spare = min(model.trips(self.grid.count, {}), model.blocks(sizes) // tunables.LEAST_PACKED_BLOCKS)
        return 1 << int(math.log2(max(1, min(most, tunables.MOST_PACKED_ROWS, spare))))

    def _has_a_plain_loop(self) -> bool:
        """If one varies in length, then by data, in constant steps, and known before anything is written."""
        if not self.loops:
            return self.cut is None
        (loop,), written = self.loops, written_tensors(self.model.stage)
        makers = [op for x in self._sources(loop) if isinstance(op := x.owner, Operation) and op in self.body]
        is_early = loop in self.body and all(is_pure(op, written) for op in makers)
        if not is_early or not any(isinstance(op, tile.LoadOp) for op in makers):
            return False
        if self.cut is None:
            return (tile.constant_of(loop.step) or 0) > 0
        count, cut = loop.ub.owner, self.cut
        return (
            isinstance(count, tile.CountOp)
            and (count.low, count.high, loop.body.block.args[0]) == tuple(cut.operands)
            and (cut.parent is loop.body.block and cut.axis.data.size is None)
            and (tile.constant_of(loop.lb), tile.constant_of(loop.step)) == (0, 1)
        )

    def _share_the_loop(self, widener: Widener, first: SSAValue) -> None:
        (loop,), builder = self.loops, widener.builder
        sources = self._sources(loop)
        early = [op for op in self.body if not sources.isdisjoint(op.results)]
        widener.copy(early)
        trips = widener.trips_of(loop)
        together = _best_number_of_trips(builder, trips) if self.cut else _reduced(builder, "max", trips)
        widener.share(loop, trips, together)
        widener.copy([op for op in self.body if op not in early])
        if self.cut:
            self._run_alone(builder, first, builder.map("gt", trips, together))

    def _run_alone(self, builder: Builder, first: SSAValue, is_long: SSAValue) -> None:
        assert self.cut is not None
        places, zero = builder.iota(extents_of(is_long), 0), builder.constant(0)
        count = _reduced(builder, "add", builder.cast(is_long, dtypes.i32))
        _, inside = add_for(builder, zero, count, builder.constant(1), [zero])
        is_left = inside.map("and", is_long, inside.map("ge", places, inside.block.args[1]))
        most = tunables.MOST_PACKED_ROWS
        place = _reduced(inside, "min", inside.cast(inside.map("select", is_left, places, most), dtypes.i32))
        place = inside.add(tile.AssumeOp(place, 0, most)).result
        self.number.replace_all_uses_with(inside.map("add", first, place))
        for op in self.body:
            move(op, inside)
        inside.add(scf.YieldOp(inside.map("add", place, 1)))
        self._size_lone_tiles(self.cut)

    def _size_lone_tiles(self, cut: tile.RangeOp) -> None:
        """Blocks share the memory system by their loads in flight, so a very long row takes larger steps, or
        all others would end before it.
        """
        (loop,), old = self.loops, cut.axis.data
        elements = max(self.model.elements(x, {old: 1}) for x in self.model.shapes)
        usual, large = (1 << int(math.log2(x // elements)) for x in tunables.LONE_ELEMENTS)
        builder, count = Builder.before(loop), maker(loop.ub, tile.CountOp)
        is_very_long = builder.map("gt", builder.map("sub", cut.high, cut.low), large)
        branch, *sides = add_if(builder, is_very_long, loop.res)
        axes = AxisNames(tile.kernel_of(loop)).new(f"{old.name}_", 2, large), Axis(old.name, usual)
        for side, axis in zip(sides, axes):
            copies: dict[SSAValue, SSAValue] = {}
            ops = [side.add(op.clone(copies)) for op in (count, loop)]
            for op in ops:
                rename_axes(op, {old: axis})
            side.add(scf.YieldOp(*ops[-1].results))
        replace(loop, branch.results)


def _reduced(builder: Builder, kind: str, vector: SSAValue) -> SSAValue:
    """As an i64 scalar."""
    return builder.cast(builder.view(builder.add(tile.ReduceOp(kind, vector, 0)).result, []), dtypes.i64)


def _best_number_of_trips(builder: Builder, trips: SSAValue) -> SSAValue:
    """A trip together takes about as long as a row alone, so their sum is to be least."""

    def candidate(number: SSAValue) -> SSAValue:  # 0, 1, 2, 3, 5, 6, 9, … 67
        cube = builder.map("mul", builder.map("mul", number, number), number)
        return builder.map("add", number, builder.map("shr", cube, 6))

    numbers = builder.iota([_CANDIDATES], 0, dtypes.i32)
    lengths = builder.cast(builder.map("min", trips, dtypes.i32.limits[1]), dtypes.i32)
    is_long = builder.map("gt", builder.view(lengths, [0, -1]), builder.view(candidate(numbers), [-1, 0]))
    alone = builder.view(builder.add(tile.ReduceOp("add", builder.cast(is_long, dtypes.i32), 0)).result, [1])
    costs = builder.map("mul", builder.map("add", alone, candidate(numbers)), _CANDIDATES)
    best = _reduced(builder, "min", builder.map("add", costs, numbers))
    return candidate(builder.map("and", best, _CANDIDATES - 1))
