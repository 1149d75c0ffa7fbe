"""Copies an iteration's operations so that each serves a range of iterations, along a new first axis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, UnitAttr
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import has_effect
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.traits import Elementwise
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of, is_tile, retype, value_type
from tilec.passes.rewriting import add_for


def can_widen(op: Operation) -> bool:
    if isinstance(op, tile.Access):
        has_constant_steps = all(tile.constant_of(step) is not None for step in op.steps)
        return not is_tile(op.base) and has_constant_steps and len(op.data) == 1
    kinds = tile.ReduceOp | tile.AssumeOp | tile.CountOp | tile.RangeOp | scf.ForOp | scf.YieldOp
    return op.has_trait(Elementwise) or isinstance(op, kinds)


class Widener:
    """`cut` is the range, if any, of the loop whose length varies. Its tiles become `PACKED_WIDTH` long."""

    def __init__(
        self, builder: Builder, rows: Axis, number: SSAValue, first: SSAValue, cut: tile.RangeOp | None
    ) -> None:
        self.builder, self.rows, self.number, self.first = builder, rows, number, first
        self.swept = cut.axis.data if cut else None
        self.wide = {number: builder.map("add", first, builder.iota([rows], 0))}
        self.same: dict[SSAValue, SSAValue] = {}  # the copies of what all rows share
        self.active: SSAValue | None = None  # the rows that take part
        self.length: SSAValue | None = None  # of each row's range; 0 where it takes no part
        self.shared: dict[Operation, tuple[SSAValue, SSAValue]] = {}

    def trips_of(self, loop: scf.ForOp) -> SSAValue:
        return self._count(loop.lb, loop.ub, int(tile.constant_of(loop.step) or 1))

    def share(self, loop: scf.ForOp, trips: SSAValue, together: SSAValue) -> None:
        """The loop will take so many trips. Rows that need more take no part in anything from now on."""
        self.shared[loop] = trips, together
        self.active = self.builder.map("le", trips, together) if self.swept else None

    def copy(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            extents = [e for x in (*op.operands, *op.results) for e in extents_of(x)]
            is_swept = isinstance(op, tile.Access | tile.ReduceOp) and self.swept in extents
            if isinstance(op, scf.ForOp):
                self.wide |= zip(op.res, self._loop(op))
            elif is_swept or has_effect(op) or not self.wide.keys().isdisjoint(op.operands):
                self.wide |= zip(op.results, self._widened(op))
            else:
                for result in self.builder.add(op.clone(self.same)).results:
                    retype(result, value_type(dtype_of(result), self._extents(result)))

    def _extents(self, value: SSAValue) -> tuple[Extent, ...]:
        return tuple(tunables.PACKED_WIDTH if e == self.swept else e for e in extents_of(value))

    def _lifted(self, value: SSAValue, rank: int) -> SSAValue:
        """As an operand of the wider form of an operation of this rank."""
        if value in self.wide:
            return self.wide[value] if is_tile(value) else self._by_row(self.wide[value], rank)
        copy = self.same.get(value, value)
        return self.builder.view(copy, range(-1, rank)) if is_tile(copy) else copy

    def _by_row(self, vector: SSAValue, rank: int) -> SSAValue:
        return self.builder.view(vector, [0, *[-1] * rank])

    def _whole(self, value: SSAValue) -> SSAValue:
        lifted = self._lifted(value, len(extents_of(value)))
        return self.builder.broadcast(lifted, (self.rows, *self._extents(value)))

    def _count(self, low: SSAValue, high: SSAValue, step: int) -> SSAValue:
        builder, low, high = self.builder, self._whole(low), self._whole(high)
        span = builder.map("max", builder.map("sub", builder.map("max", high, low), low), 0)
        return builder.map("cdiv", span, step)

    def _is_in_range(self, value: SSAValue) -> SSAValue:
        assert self.length is not None
        extents = extents_of(value)
        tests = []
        for axis in (axis for axis, extent in enumerate(extents) if extent == self.swept):
            places = self.builder.iota((self.rows, *self._extents(value)), 1 + axis)
            tests.append(self.builder.map("lt", places, self._by_row(self.length, len(extents))))
        return self.builder.all_of(tests) or tests[0]

    def _widened(self, op: Operation) -> Sequence[SSAValue]:
        builder = self.builder
        match op:
            case tile.AssumeOp():  # it may be false in a row that takes no part
                return [self.wide[op.source]]
            case tile.ViewOp():
                return [builder.view(self.wide[op.source], [0, *(x + (x >= 0) for x in op.axes.data)])]
            case tile.CountOp():
                return [self._count(op.low, op.high, tunables.PACKED_WIDTH)]
            case tile.RangeOp():
                return self._range(op)
            case tile.Access():
                copy = self._access(op)
            case tile.ReduceOp():
                source, copy = self._whole(op.source), op.clone()
                if extents_of(op.source)[op.axis.data] == self.swept:
                    identity = tile.identity_of(op.kind.data, dtype_of(source))
                    source = builder.map("select", self._is_in_range(op.source), source, identity)
                copy.operands, copy.axis = [source], IntAttr(op.axis.data + 1)
            case _:
                copy = op.clone()
                copy.operands = [self._lifted(x, len(extents_of(op.results[0]))) for x in op.operands]
        for result, old in zip(copy.results, op.results):
            retype(result, value_type(dtype_of(old), (self.rows, *self._extents(old))))
        return builder.add(copy).results

    def _range(self, op: tile.RangeOp) -> list[SSAValue]:
        builder, width = self.builder, tunables.PACKED_WIDTH
        assert self.active is not None
        start = builder.map("add", self._whole(op.low), builder.map("mul", self._lifted(op.number, 0), width))
        left = builder.map(
            "max", builder.map("min", builder.map("sub", self._whole(op.high), start), width), 0
        )
        self.length = builder.map("select", self.active, left, 0)
        return [start, builder.map("add", start, self.length)]

    def _access(self, op: tile.Access) -> tile.Access:
        rank, copy = len(extents_of(op.tile)), op.clone()
        masks = [] if op.mask is None else [self._lifted(op.mask, rank)]
        if self.swept in extents_of(op.tile):
            masks.append(self._is_in_range(op.tile))
            copy.attributes[tile.RAGGED] = UnitAttr()
        elif self.active is not None:
            masks.append(self._by_row(self.active, rank))
        indices = [
            tile.Index(self.first, self.builder.constant(1), 0)
            if start is self.number and axis < 0
            else tile.Index(self._lifted(start, rank), self.same.get(step, step), axis + (axis >= 0))
            for start, step, axis in op.indices
        ]
        value = self._lifted(op.value, rank) if isinstance(op, tile.LoadOp) else self._whole(op.value)
        copy.operands[len(copy.operands) - 1] = value
        copy.update(self.builder.all_of(masks), (), indices)
        return copy

    def _loop(self, loop: scf.ForOp) -> Sequence[SSAValue]:
        outside, before, (counter, *variables) = self.builder, self.active, loop.body.block.args
        bounds = [self.same.get(x, x) for x in loop.operands[:3]]
        if loop in self.shared:
            bounds = [outside.constant(0), self.shared[loop][1], outside.constant(1)]
        copy, self.builder = add_for(
            outside, bounds[0], bounds[1], bounds[2], list(map(self._whole, loop.iter_args))
        )
        builder, (trip, *carried) = self.builder, self.builder.block.args
        self.same[counter] = trip
        self.wide |= zip(variables, carried)
        if loop in self.shared:
            is_running = builder.map("gt", self.shared[loop][0], trip)
            self.active = is_running if before is None else builder.map("and", is_running, before)
            if not self.swept:
                passed = builder.map("mul", trip, self._lifted(loop.step, 0))
                self.wide[counter] = builder.map("add", self._whole(loop.lb), passed)
        *work, end = loop.body.ops
        self.copy(work)
        results = list(map(self._whole, end.operands))
        if loop in self.shared and self.active is not None:
            running = [self._by_row(self.active, len(extents_of(x))) for x in end.operands]
            results = [builder.map("select", *choice) for choice in zip(running, results, carried)]
        builder.add(scf.YieldOp(*results))
        self.builder, self.active = outside, before
        return copy.res
