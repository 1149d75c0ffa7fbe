"""Strip-mining: does the steps of an axis's backward slice a chunk at a time.

The caller picks the order of the steps, and says how a reduction goes on from one chunk to the next.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import i64
from xdsl.ir import Attribute, Block, Operation, SSAValue

from tilec.analysis.slices import Step
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, AxisAttr, Extent, dtype_of, extents_of, retype, value_type
from tilec.passes.rewriting import rename_extents, shift_positions


class AxisNames:
    """An axis's name is unique in the kernel, and stands for one choice of size."""

    def __init__(self, kernel: func.FuncOp) -> None:
        self._taken = {x.axis.data.name for x in kernel.walk() if isinstance(x, tile.CountOp | tile.RangeOp)}

    def new(self, stem: str, first: int, size: int | None = None) -> Axis:
        name = next(name for n in itertools.count(first) if (name := f"{stem}{n}") not in self._taken)
        self._taken.add(name)
        return Axis(name, size)


def rename_axes(root: Operation, axes: Mapping[Axis, Axis]) -> None:
    """Gives some of the ranges within it another name or `size=`."""
    for op in root.walk():
        if isinstance(op, tile.CountOp | tile.RangeOp) and op.axis.data in axes:
            op.axis = AxisAttr(axes[op.axis.data])
    if axes:
        rename_extents(root, {**axes})


def resized(value: SSAValue, axis: int, extent: Extent) -> Attribute:
    return value_type(dtype_of(value), [extent if i == axis else e for i, e in enumerate(extents_of(value))])


class Chunk:
    """Copies of operations, added to `body`, that work on one part of an axis."""

    def __init__(self, body: Builder) -> None:
        self.body = body
        self.parts: dict[tuple[SSAValue, int | None], SSAValue] = {}  # by whole value and axis

    def part_of(self, value: SSAValue, axis: int | None) -> SSAValue:
        if axis is not None and (value, axis) not in self.parts:
            self.parts[value, axis] = self.make_missing(value, axis)
        return self.parts.get((value, axis), value)

    def make_missing(self, value: SSAValue, axis: int) -> SSAValue:
        raise NotImplementedError

    def copy(self, step: Step) -> Operation:
        """With its result types as they were, which suits a step that reduces the axis."""
        copy = step.op.clone()
        copy.operands = [self.part_of(*operand) for operand in step.operands()]
        return self.body.add(copy)

    def cut(self, step: Step, extent: Axis, start: SSAValue) -> Sequence[SSAValue]:
        """The parts of a step's results that begin at `start`."""
        copy = self.copy(step)
        for result in copy.results:
            retype(result, resized(result, step.axis, extent))
        results = shift_positions(copy, extent, start)
        self.record(step, results)
        return results

    def record(self, step: Step, results: Sequence[SSAValue]) -> None:
        self.parts |= {(whole, step.axis): part for whole, part in zip(step.op.results, results)}


class ChunkLoop(Chunk):
    """A loop over [`low`, `high`) in ranges of `axis`."""

    def __init__(
        self, outside: Builder, low: SSAValue, high: SSAValue, axis: Axis, backwards: bool = False
    ) -> None:
        super().__init__(outside.inside(Block(arg_types=[i64])))
        self.outside, self.axis, self.backwards = outside, axis, backwards
        self.count = outside.add(tile.CountOp(low, high, axis)).result
        number = self.trip = self.body.block.args[0]
        if backwards:
            number = self.body.map("sub", outside.map("sub", self.count, 1), self.trip)
        self.range = self.body.add(tile.RangeOp(low, high, number, axis))
        self.updated: dict[Step, Sequence[SSAValue]] = {}  # what each step carries on to the next chunk
        self._initial: list[SSAValue] = []

    def carry(self, initial: SSAValue) -> SSAValue:
        self._initial.append(initial)
        return self.body.block.insert_arg(initial.type, len(self._initial))

    def accumulator(self, kind: str, like: SSAValue) -> SSAValue:
        dtype = dtype_of(like)
        return self.carry(self.outside.constant(tile.identity_of(kind, dtype), dtype, extents_of(like)))

    def finish(self) -> dict[Step, Sequence[SSAValue]]:
        """Adds the loop, and gives what each step carries out of it."""
        self.body.add(scf.YieldOp(*(value for values in self.updated.values() for value in values)))
        zero, one = self.outside.constant(0), self.outside.constant(1)
        results = iter(self.outside.add(scf.ForOp(zero, self.count, one, self._initial, self.body.block)).res)
        return {step: [next(results) for _ in values] for step, values in self.updated.items()}

    def make_missing(self, value: SSAValue, axis: int) -> SSAValue:
        """No step makes it, so it exists whole."""
        return self.extract(value, axis, self.range.start, self.axis)

    def extract(self, value: SSAValue, axis: int, start: SSAValue, extent: Extent) -> SSAValue:
        zero, one = self.body.constant(0), self.body.constant(1)
        indices = [tile.Index(start if i == axis else zero, one, i) for i in range(len(extents_of(value)))]
        fill = self.body.constant(0, dtype_of(value))
        return self.body.add(tile.LoadOp(value, indices, fill, resized(value, axis, extent))).result
