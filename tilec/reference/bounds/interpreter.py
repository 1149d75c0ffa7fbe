"""The interpreter of `ref`, with intervals for values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.types import Axis, TileType, dtype_of, extents_of, is_scalar, tensor_of
from tilec.reference import FIRST_TILING, collectives
from tilec.reference.bounds import collectives as along
from tilec.reference.bounds import sums
from tilec.reference.bounds.freedoms import Freedoms
from tilec.reference.bounds.intervals import (
    Analysis,
    Interval,
    Terms,
    corners,
    either,
    in_range,
    interval,
    settled,
)
from tilec.reference.bounds.maps import rule_of
from tilec.reference.bounds.memory import BoundedMemory, gathered
from tilec.reference.bounds.roundings import stored_form, with_low_bits_dropped
from tilec.reference.computations import Step, computation
from tilec.reference.interpreter import Interpreter, written_by
from tilec.reference.selection import Scattered, Selection, Shape

# The tiles of a loop. In long ones more errors cancel; in short ones a running total is rounded most.
_LONG_STEP, _SHORT_STEP = 512, 8
_ELEMENTS = 1 << 20  # in a tile of whole rows
_MOST_REPEATS = 128


class BoundingInterpreter(Interpreter):
    """Takes a kernel as the frontend builds it with its functions kept whole. It changes no argument."""

    def __init__(self, module: ModuleOp, analysis: Analysis) -> None:
        super().__init__(module, self._tile_size)
        self._analysis, self._freedoms = analysis, Freedoms(self.function)
        tiles = [x for op in module.walk() for x in op.results if isinstance(x.type, TileType)]
        self._whole_axes = {extent for x in tiles for extent in extents_of(x) if isinstance(extent, Size)}
        self._innermost = {
            op.axis.data
            for op in ops_in(module, tile.RangeOp)
            if isinstance(loop := op.parent_op(), scf.ForOp) and len(ops_in(loop, tile.RangeOp)) == 1
        }

    def _tile_size(self, axis: Axis) -> int:
        step = _SHORT_STEP if self._freedoms.rounds_each_step else _LONG_STEP
        most = max(_ELEMENTS // max([1, *(size.evaluate(self.symbols) for size in self._whole_axes)]), 1)
        return min(step if axis in self._innermost else FIRST_TILING(axis), most)

    def bounds(self, arguments: Sequence[Any]) -> dict[str, BoundedMemory]:
        """The tensors after the kernel has run."""
        values = {
            name: settled(interval(given))
            if is_scalar(x)
            else BoundedMemory(given, dtype_of(x), self._analysis)
            for name, x, given in self.bind(arguments)
        }
        with np.errstate(all="ignore"):
            self.runner_of(self.function.body.block)(*values.values())
        return {name: value for name, value in values.items() if isinstance(value, BoundedMemory)}

    def _plain(self, op: Operation) -> Step:
        return super()._step(op)

    def _lose_track(self, op: Operation) -> None:
        self._analysis.has_lost_track = True
        for tensor in written_by(op) & self.values.keys():
            self.values[tensor].is_lost = True

    @functools.singledispatchmethod
    def _step(self, op: Operation) -> Step:  # pyright: ignore[reportIncompatibleVariableOverride]
        """What makes values, or only moves them, does so with each end."""
        plain = self._plain(op)

        def step(*operands: Any) -> Sequence[Any]:
            if operands and isinstance(x := operands[0], Interval):
                found = x.moved(lambda end: _only(plain(end)))
                if x.terms and isinstance(op, tile.ViewOp):
                    parts = (
                        _only(plain(np.broadcast_to(part, x.low.shape))) for part in vars(x.terms).values()
                    )
                    found = replace(found, terms=Terms(*parts))
                return [found]
            return [settled(interval(x)) for x in plain(*operands) or ()]

        return step

    # Computations

    def _on_intervals(self, op: Operation, rule: Callable[..., Sequence[Interval]]) -> Step:
        """Certain integers that give integers are left to `ref`."""
        has_floats = any(dtype_of(x).is_float for x in (*op.operands, *op.results))
        plain = None if has_floats else computation(op, self)

        def step(*operands: Any) -> Sequence[Any] | None:
            if plain and not any(isinstance(x, Interval) for x in operands):
                return plain(*operands)
            results = [settled(x) for x in rule(*map(interval, operands))]
            self._analysis.has_flips |= any(isinstance(x, Interval) and not x.is_float for x in results)
            return results

        return step

    @_step.register
    def _(self, op: tile.MapOp) -> Step:
        rule, shape_of = rule_of(op, self._freedoms, self._analysis, self.values), self.shape_of(op.result)

        def spread(*operands: Interval) -> list[Interval]:
            found, shape = rule(*operands), shape_of()
            if shape and (np.shape(found.low), np.shape(found.high)) != (shape, shape):
                return [found.moved(lambda end: np.broadcast_to(end, shape))]
            return [found]

        return self._on_intervals(op, spread)

    @_step.register
    def _(self, op: tile.DotOp) -> Step:
        source, mark = dtype_of(op.a), self._analysis.random.random()

        def rule(a: Interval, b: Interval) -> list[Interval]:
            if source is dtypes.tf32:
                a, b = with_low_bits_dropped(a), with_low_bits_dropped(b)
            if source.is_float:
                return [sums.dot(a, b, source, mark, self._analysis)]
            return [sums.integer_dot(a, b, collectives.dot(a.low, b.low, dtype_of(op.result)))]

        return self._on_intervals(op, rule)

    @_step.register
    def _(self, op: tile.ScaledDotOp) -> Step:
        mark = self._analysis.random.random()

        def scaled(x: Interval, scales: Interval, axis: int) -> Interval:
            scales = scales.moved(lambda end: np.repeat(end, op.block, axis))
            found = corners(np.multiply, x, scales)
            return (
                interval(found.low)
                if found.is_point.all() and _is_normal(found.low)
                else in_range(found, dtypes.f32)
            )

        return lambda a, a_scale, b, b_scale: [
            sums.dot(scaled(a, a_scale, 1), scaled(b, b_scale, 0), dtypes.f32, mark, self._analysis)
        ]

    @_step.register
    def _(self, op: tile.ReduceOp) -> Step:
        kind, axis, dtype = op.kind.data, op.axis.data, dtype_of(op.source)
        return self._on_intervals(op, lambda x: [along.reduced(kind, x, axis, dtype, self._analysis)])

    @_step.register
    def _(self, op: tile.SortOp) -> Step:
        return self._on_intervals(
            op, lambda x: along.sort(x, op.axis.data, bool(op.descending.data), self._analysis)
        )

    @_step.register
    def _(self, op: tile.FoldOp | tile.ScanOp) -> Step:
        analysis, axis, count = self._analysis, op.axis.data, len(op.sources)
        block, dtype = op.combine.block, dtype_of(op.sources[0])
        if isinstance(op, tile.ScanOp) and dtype.is_float and _only_adds(block):
            return lambda x: [along.running_sum(x, axis, bool(op.reverse.data), dtype, analysis)]
        run = self.runner_of(block)

        def combine(earlier: collectives.Arrays, later: collectives.Arrays) -> collectives.Arrays:
            found = run(*map(settled, along.from_ends([*earlier, *later])))
            return [np.broadcast_to(x, later[0].shape) for x in along.ends_of(found)]

        def step(*operands: Any) -> Sequence[Any]:
            ends = along.ends_of(operands[:count])
            # This goes by a tree, and a build may go one element at a time.
            analysis.repeats = min(
                max(ends[0].shape[axis] / 2, 1), _MOST_REPEATS if analysis.is_worst_case else 2
            )
            if isinstance(op, tile.ScanOp):
                ends = collectives.scan(combine, ends, axis, bool(op.reverse.data))
            else:
                ends = collectives.fold(combine, ends, along.ends_of(operands[count:]), axis)
            analysis.repeats = 1
            return [settled(analysis.distinct(x)) for x in along.from_ends(ends)]

        return step

    @_step.register
    def _(self, op: tile.RepackOp) -> Step:
        plain, source = self._plain(op), dtype_of(op.source)

        def step(given: Any) -> list[Any]:
            x = interval(given)
            found = interval(_only(plain(stored_form(x.low, source))))
            unsure = np.broadcast_to(~x.is_point, x.low.shape)
            unsure = (
                np.repeat(unsure, op.ratio, -1)
                if op.unpacks
                else unsure.reshape(*found.low.shape, op.ratio).any(-1)
            )
            return [settled(found.or_anything(unsure))]

        return step

    # Memory

    def _locator(self, op: tile.Access) -> Callable[[Shape], tuple[Selection, Any, Any]]:
        """Also gives the places whose position is unsure, and those whose mask is. Those count as active."""
        select, values = self._selector(op), self.values
        positions = [*(x for start, step, _ in op.indices for x in (start, step)), *op.lengths]
        steering = [*positions, *([] if op.mask is None else [op.mask])]

        def locate(base: Shape) -> tuple[Selection, Any, Any]:
            unsure = {x: values[x] for x in steering if isinstance(values[x], Interval)}
            if not unsure:
                return select(base), np.False_, np.False_
            values.update({x: found.high for x, found in unsure.items()})
            selection = select(base)
            values.update(unsure)
            astray = either(~found.is_point for x, found in unsure.items() if x is not op.mask)
            masked = ~unsure[op.mask].is_point if op.mask is not None and op.mask in unsure else np.False_
            return (
                selection,
                np.broadcast_to(astray, selection.shape),
                np.broadcast_to(masked, selection.shape),
            )

        return locate

    @_step.register
    def _(self, op: tile.LoadOp) -> Step:
        locate = self._locator(op)

        def step(base: Any, *rest: Any) -> list[Any]:
            is_tensor, fill = isinstance(base, BoundedMemory), interval(rest[-1])
            selection, astray, masked = locate(base.array.shape if is_tensor else interval(base).low.shape)
            found = base.load(selection, fill) if is_tensor else gathered(interval(base), selection, fill)
            return [settled(found.or_anything(astray | masked))]

        return step

    @_step.register
    def _(self, op: tile.StoreOp | tile.AtomicOp) -> Step:
        locate = self._locator(op)

        def step(*operands: Any) -> list[Any]:
            base: BoundedMemory = self.values[op.base]
            selection, astray, masked = locate(base.array.shape)
            if astray.any():
                self._lose_track(op)
            value = interval(operands[-1]).or_anything(masked)
            if isinstance(op, tile.StoreOp):
                base.store(selection, value)
                return []
            assert isinstance(selection, Scattered)
            if op.commutes:
                base.atomic(op.kind.data, selection, value)
            else:
                base.swap(selection, value, op.expected and interval(self.values[op.expected]))
            self._analysis.has_lost_track |= op.result.first_use is not None
            earlier = interval(np.zeros(selection.shape, value.low.dtype))
            return [settled(earlier.or_anything(selection.active | astray))]

        return step

    @_step.register
    def _(self, op: tile.TempOp) -> Step:
        plain, dtype = self._plain(op), tensor_of(op.result).dtype
        return lambda: [BoundedMemory(_only(plain()).array, dtype, self._analysis)]

    # Control

    @_step.register
    def _(self, op: tile.StageOp) -> Step:
        body = self.runner_of(op.body.block)
        added = {write.base for write in ops_in(op, tile.AtomicOp)}

        def step() -> None:
            body()
            for tensor in added:
                self.values[tensor].finish_atomics()

        return step

    @_step.register
    def _(self, op: tile.CountOp | tile.RangeOp) -> Step:
        plain = self._plain(op)

        def step(*operands: Any) -> Sequence[Any] | None:
            if not any(isinstance(x, Interval) for x in operands):
                return plain(*operands)
            return [_anything(x) for x in plain(*(np.int64(0) for _ in operands)) or ()]

        return step

    @_step.register
    def _(self, op: tile.GridOp | scf.ForOp | scf.IfOp) -> Step:
        plain, steering = self._plain(op), 3 if isinstance(op, scf.ForOp) else 1

        def step(*operands: Any) -> Sequence[Any] | None:
            if not any(isinstance(x, Interval) for x in operands[:steering]):
                return plain(*operands)
            results = (plain(True) or ()) if isinstance(op, scf.IfOp) else operands[steering:]
            self._lose_track(op)
            return [_anything(x) for x in results]

        return step

    @_step.register
    def _(self, op: scf.WhileOp) -> Step:
        before, after = self.runner_of(op.before_region.block), self.runner_of(op.after_region.block)

        def step(*carried: Any) -> Sequence[Any]:
            proceeds, *passed = before(*carried)
            while not isinstance(proceeds, Interval):
                if not proceeds:
                    return passed
                proceeds, *passed = before(*after(*passed))
            self._lose_track(op)
            return [_anything(x) for x in passed]

        return step

    @_step.register
    def _(self, op: tile.RequireOp | tile.AssertOp | tile.PrintOp) -> Step:
        return lambda *_: None


def _only(results: Sequence[Any] | None) -> Any:
    assert results is not None
    return results[0]


def _only_adds(combine: Block) -> bool:
    assert combine.last_op is not None
    return set(tile.operands_of(combine.last_op.operands[0], "add")) == set(combine.args)


def _is_normal(x: Any) -> bool:
    limits, size = np.finfo(np.float32), np.abs(x)
    return bool(((size == 0) | ((size >= limits.tiny) & (size <= limits.max))).all())


def _anything(x: Any) -> Interval:
    return interval(x).or_anything(True)
