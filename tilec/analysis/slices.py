"""Backward slices through operands, above all along one axis, to find what makes a chunk of an operation.

A trace follows positions, not extents: in `x[:, None] * x[None, :]`, the rows lead to `x` by one way and
the columns by another.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple, cast

from xdsl.dialects.builtin import IntAttr
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import defining_op
from tilec.dialects import tile
from tilec.dialects.traits import AlongAnAxis, Elementwise
from tilec.dialects.types import Axis, Extent, extents_of, is_tile


def operand_slice(values: Iterable[SSAValue], through: Callable[[SSAValue], bool]) -> set[SSAValue]:
    """With what they are made of, as far as `through` allows. Unlike a `Slice`, it ignores control flow."""
    found, waiting = set[SSAValue](), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += defining_op(value).operands if through(value) else ()
    return found


def axis_of(op: Operation) -> int:
    """Of an operation with the trait AlongAnAxis."""
    return cast(IntAttr, op.properties["axis"]).data


def extents_combined(op: Operation) -> tuple[Extent, ...]:
    """The extents along which an operation mixes elements."""
    if op.has_trait(AlongAnAxis):
        return (extents_of(op.operands[0])[axis_of(op)],)
    if isinstance(op, tile.DotOp):
        return (extents_of(op.a)[-1],)
    if isinstance(op, tile.ScaledDotOp):
        return extents_of(op.a)[-1], extents_of(op.a_scale)[-1]
    if isinstance(op, tile.LoadOp) and is_tile(op.base):
        kept = extents_of(op.result)
        return tuple(
            extent
            for extent, index in zip(extents_of(op.base), op.indices)
            if index.axis < 0
            or (kept[index.axis], tile.constant_of(index.start), tile.constant_of(index.step))
            != (extent, 0, 1)
        )
    if op.has_trait(Elementwise) or isinstance(op, tile.Access) or op.dialect_name() == "scf":
        return ()
    # A regrouping leaves ranges alone. Of any other operation, nothing is known.
    extents = (extent for value in (*op.operands, *op.results) for extent in extents_of(value))
    return tuple(e for e in extents if not (isinstance(op, tile.Regrouping) and isinstance(e, Axis)))


def is_recomputable(op: Operation) -> bool:
    return op.has_trait(Elementwise) or op.has_trait(AlongAnAxis) or isinstance(op, tile.LoadOp | tile.DotOp)


class Step(NamedTuple):
    """An operation, done a chunk at a time along `axis`. A GEMM's K comes after its result's axes."""

    op: Operation
    axis: int

    @property
    def extent(self) -> Extent:
        op = self.op
        if isinstance(op, tile.DotOp):
            return (*extents_of(op.result), extents_of(op.a)[-1])[self.axis]
        if isinstance(op, tile.ReduceOp | tile.FoldOp):
            return extents_of(op.operands[0])[self.axis]
        return extents_of(op.tile if isinstance(op, tile.Access) else op.results[0])[self.axis]

    @property
    def scan(self) -> tile.ScanOp | None:
        """The operation, if it is a scan that runs from chunk to chunk."""
        return self.op if isinstance(self.op, tile.ScanOp) and self.op.axis.data == self.axis else None

    def operands(self) -> list[tuple[SSAValue, int | None]]:
        """Each operand with its own axis that is cut, or None where every chunk needs all of it."""
        op, axis = self
        axes = [axis if is_tile(x) and extents_of(x)[axis : axis + 1] != (1,) else None for x in op.operands]
        if isinstance(op, tile.ViewOp):
            axes = [op.axes.data[axis]]
        elif isinstance(op, tile.DotOp):
            rows, columns, depth = (len(extents_of(op.a)) + i for i in (-2, -1, 0))
            special = {
                rows: [rows, None, rows],
                columns: [None, columns, columns],
                depth: [columns, rows, None],
            }
            *sides, addend = special.get(axis, [axis] * 3)
            axes = sides + [addend] * (op.addend is not None) + sides * bool(op.scales)
        elif isinstance(op, tile.Access):
            axes[0] = self._untouched_base_axis(op)
        return list(zip(op.operands, axes, strict=True))

    def source(self, operand: SSAValue, axis: int) -> Step | None:
        """How to make a chunk of an operand from chunks, if there is a way."""
        op = operand.owner
        if not isinstance(op, Operation) or (isinstance(op, tile.SortOp) and op.axis.data == axis):
            return None
        return Step(op, axis) if is_recomputable(op) else None

    def _untouched_base_axis(self, access: tile.Access) -> int | None:
        """Indexing a tile along some axes, as in `t[:, 0]`, leaves the others free to be cut."""
        along = [(i, index) for i, index in enumerate(access.indices) if index.axis == self.axis]
        if not is_tile(access.base) or len(along) != 1:
            return None
        ((i, index),) = along
        whole = (tile.constant_of(index.start), tile.constant_of(index.step)) == (0, 1)
        return i if whole and extents_of(access.base)[i] == self.extent else None


def sinks_of(op: Operation) -> Iterator[Step]:
    """The whole axes that end at this operation: it writes them, or sums them away."""
    axes: Collection[int] = ()
    if isinstance(op, tile.StoreOp) or (isinstance(op, tile.AtomicOp) and not op.result.uses):
        axes = range(len(extents_of(op.tile)))
    elif isinstance(op, tile.ReduceOp | tile.FoldOp):
        axes = [op.axis.data]
    elif isinstance(op, tile.DotOp) and not op.scales:  # a chunk would not end where a scale's block does
        axes = [len(extents_of(op.a))]
    steps = (Step(op, axis) for axis in axes)
    return (step for step in steps if step.extent != 1 and not isinstance(step.extent, Axis))


class Trace:
    """The steps that make a chunk of `root`, and what they take from outside. `kept` are not repeated."""

    def __init__(self, root: Step, kept: Collection[Step] = ()) -> None:
        self.root = root
        self.steps = {root: None}  # an ordered set
        self.sliced: list[SSAValue] = []  # along the axis, but there is no way to make a chunk alone
        self.inputs: set[SSAValue] = set()
        waiting = [root]
        while waiting:
            user = waiting.pop()
            for operand, axis in user.operands():
                step = None if axis is None else user.source(operand, axis)
                if step is None or step in kept:
                    self.inputs.add(operand)
                    self.sliced += [] if axis is None else [operand]
                elif step not in self.steps:
                    self.steps[step] = None
                    waiting.append(step)
        directions = [bool(step.scan.reverse.data) for step in self.steps if step.scan]
        self.backwards = directions[0] if directions else None  # the way of the scan nearest to the root
        self.scans_both_ways = len(set(directions)) > 1
