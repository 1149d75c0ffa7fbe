"""The work of one call, counted from the program with its real sizes, and without running its tiles.

A scalar is a NumPy array with an element for each iteration of the loops around it. An axis that has no tile
size yet is cut into one tile, since its size changes only how often things are done again; but where another
loop's bounds follow its range, as in causal attention, into tiles of 1, so that no work past the diagonal is
counted.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.dataflow import ancestors, terminator_of, written_tensors
from tilec.analysis.slices import operand_slice
from tilec.dialects import tile
from tilec.dialects.traits import AlongAnAxis, ReadsTensor, WritesTensor
from tilec.dialects.types import Axis, Extent, TensorType, dtype_of, extents_of, is_tile, tensor_of
from tilec.reference.elementwise import evaluate_map, typed

_MOST_ITERATIONS = 1 << 20  # of more, a sample of so many stands for all
_WHOLE = 1 << 60


@dataclass
class Tally:
    """Of all runs of a stage together."""

    operations: Counter[Any] = field(default_factory=Counter)  # two for each multiply-add of `@`, by type
    read: Counter[Any] = field(default_factory=Counter)  # elements, by tensor
    written: Counter[Any] = field(default_factory=Counter)
    elements: Counter[Any] = field(default_factory=Counter)  # by operation: those of its largest tile
    trips: float = 0.0  # of the blocks of code that load a tile, so that a thread waits
    lacking: set[SSAValue] = field(default_factory=set)  # the inputs that bound a loop, and are not at hand
    iterations: float | None = 0.0  # of its grid; None if only a run could tell
    is_exact: bool = True  # False if iterations were sampled, or depend on what the kernel computes


def count_work(
    kernel: func.FuncOp, values: Mapping[str, Any], inputs: Mapping[str, np.ndarray]
) -> dict[Operation, Tally]:
    """For each stage, and under `kernel` for the host's code around them.

    `values` has the sizes and scalars, and `inputs` the tensors that are only read, for bounds in them.
    """
    arguments, top = dict(zip(tile.argument_names(kernel), kernel.args)), Iterations(np.ones(1))
    for name, value in values.items():
        top.values[arguments[name]] = typed(value, dtype_of(arguments[name])).reshape(1)
    walk = _Walk(kernel, {arguments[name]: array for name, array in inputs.items()}, values)
    walk.block(kernel.body.block, top)
    return walk.tallies


def bytes_once(tensor: SSAValue, elements: float, sizes: Mapping[str, Any]) -> float:
    """The memory traffic for so many elements, if L2 catches every repeat."""
    whole = math.prod(max(dimension.evaluate(sizes), 0) for dimension in tensor_of(tensor).shape)
    return min(elements, whole) * dtype_of(tensor).bytes


@dataclass
class Iterations:
    """All the times that a block runs."""

    weights: np.ndarray  # how many real iterations each stands for
    outer: Iterations | None = None
    parents: Any = None  # for each, its position among the outer ones
    values: dict[SSAValue | Axis, np.ndarray] = field(default_factory=dict)  # an axis has its length

    def get(self, key: SSAValue | Axis) -> np.ndarray | None:
        """None for a tile, and for a scalar that only a run could tell."""
        if key not in self.values and self.outer and (found := self.outer.get(key)) is not None:
            self.values[key] = found[self.parents]
        return self.values.get(key)


def _steering_axes(kernel: Operation) -> set[Axis]:
    """Those whose ranges a loop's bounds or a branch depend on."""
    steering = [x for op in kernel.walk() if isinstance(op, tile.CountOp | scf.IfOp) for x in op.operands]
    steering += [x for op in kernel.walk() if isinstance(op, scf.ForOp) for x in op.operands[:3]]
    sources = operand_slice(steering, lambda value: isinstance(value.owner, Operation))
    return {x.owner.axis.data for x in sources if isinstance(x.owner, tile.RangeOp)}


class _Walk:
    def __init__(
        self, kernel: func.FuncOp, inputs: Mapping[Any, np.ndarray], symbols: Mapping[str, int]
    ) -> None:
        self._inputs, self._symbols, self._steering = inputs, symbols, _steering_axes(kernel)
        self._read_only = {x for x in kernel.args if isinstance(x.type, TensorType)} - written_tensors(kernel)
        stages = tile.stages_in(kernel)
        self._chosen = [stage.sizes.data for stage in stages if stage.sizes is not None]
        self.tallies: dict[Operation, Tally] = {op: Tally() for op in (kernel, *stages)}
        self._tally = self.tallies[kernel]

    def block(self, block: Block, here: Iterations) -> None:
        owner = block.parent_op()
        if isinstance(owner, tile.StageOp | tile.GridOp) and not isinstance(block.last_op, tile.GridOp):
            self._count_iterations(owner, here)
        elements = functools.cache(lambda extents: self._elements(extents, here))
        if any(isinstance(op, tile.LoadOp) and is_tile(op.result) > is_tile(op.base) for op in block.ops):
            self._tally.trips += float(here.weights.sum())
        for op in block.ops if here.weights.size else ():
            if isinstance(op, tile.DotOp | tile.ScaledDotOp):
                sides = (*extents_of(op.result), extents_of(op.a)[-1])
                pairs = isinstance(op, tile.DotOp) and op.holds_pairs
                dtype = dtypes.f4e2m1 if pairs else dtype_of(op.a)
                self._tally.operations[dtype] += 2 * (1 + pairs) * elements(sides)
            elif isinstance(op, tile.Access):
                self._tally.elements[op] += (count := elements(extents_of(op.tile)))
                if op.has_trait(ReadsTensor):
                    self._tally.read[op.base] += count
                if op.has_trait(WritesTensor):
                    self._tally.written[op.base] += count
            elif isinstance(op, tile.MapOp) or op.has_trait(AlongAnAxis):
                self._tally.elements[op] += max(elements(extents_of(x)) for x in (*op.operands, *op.results))
            if op.regions:
                self._control(op, here)
            elif op.results and not is_tile(op.results[0]):
                self._scalar(op, here)

    def _count_iterations(self, innermost: Operation, here: Iterations) -> None:
        tally, weights = self._tally, here.weights
        for grid in (op for op in (innermost, *ancestors(innermost)) if isinstance(op, tile.GridOp)):
            if (count := here.get(grid.count)) is None:
                tally.iterations = None
            elif grid.mirrored:
                weights = weights * ((count + 1) // 2 / count)
        if tally.iterations is not None:
            tally.iterations += float(weights.sum())

    def _elements(self, extents: tuple[Extent, ...], here: Iterations) -> Any:
        total = here.weights
        for extent in extents:
            if isinstance(extent, Axis):
                length = here.get(extent)
                length = (extent.size or 1) if length is None else length
            else:
                length = max(Size.of(extent).evaluate(self._symbols), 0)
            total = total * length
        return float(total.sum())

    def size(self, axis: Axis) -> int:
        chosen = next((sizes[axis] for sizes in self._chosen if axis in sizes), None)
        return axis.size or chosen or (1 if axis in self._steering else _WHOLE)

    def _scalar(self, op: Operation, here: Iterations) -> None:
        sources = op.starts if isinstance(op, tile.LoadOp) else op.operands
        known = [found for source in sources if (found := here.get(source)) is not None]
        if len(known) < len(sources):
            return
        results: list[Any] = []
        if isinstance(op, tile.ConstantOp):
            results = [typed(op.number, dtype_of(op.result))]
        elif isinstance(op, tile.AssumeOp):
            results = known
        elif isinstance(op, tile.MapOp) and op.kind.data != "asm":
            results = [evaluate_map(op.kind.data, known, dtype_of(op.of[-1]), dtype_of(op.result))]
        elif isinstance(op, tile.CountOp):
            results = [np.maximum(-((known[0] - known[1]) // self.size(op.axis.data)), 0)]
        elif isinstance(op, tile.RangeOp):
            low, high, number = known
            start = low + number * self.size(op.axis.data)
            results = [start, np.minimum(start + self.size(op.axis.data), high)]
            here.values[op.axis.data] = np.maximum(results[1] - start, 0)
        elif isinstance(op, tile.LoadOp) and op.base in self._inputs and op.mask is None:
            results = _loaded(self._inputs[op.base], known, here.get(op.value))
        for result, array in zip(op.results, results):
            here.values[result] = np.broadcast_to(array, here.weights.shape)

    def _control(self, op: Operation, here: Iterations) -> None:
        if isinstance(op, tile.StageOp):
            host, self._tally = self._tally, self.tallies[op]
            self._tally.is_exact &= host.is_exact
            self.block(op.body.block, here)
            self._tally = host
        elif isinstance(op, tile.GridOp) and (count := here.get(op.count)) is not None:
            inside, numbers = self._repeated(here, np.maximum(count, 0))
            inside.values[op.body.block.args[0]] = numbers
            self.block(op.body.block, inside)
        elif isinstance(op, scf.ForOp) and all(here.get(x) is not None for x in op.operands[:3]):
            low, high, step = (here.values[x] for x in op.operands[:3])
            inside, numbers = self._repeated(here, np.maximum(-((low - high) // step), 0))
            inside.values[op.body.block.args[0]] = low[inside.parents] + numbers * step[inside.parents]
            self.block(op.body.block, inside)
        elif isinstance(op, scf.IfOp) and (condition := here.get(op.cond)) is not None:
            self._branch(op, condition, here)
        elif isinstance(op, tile.GridOp | scf.ForOp | scf.IfOp | scf.WhileOp):
            self._tally.is_exact = False  # each of its blocks is counted once
            if isinstance(op, tile.GridOp | scf.ForOp):
                self._tally.lacking |= self._unread_inputs(op.operands[:3])
            for block in (block for region in op.regions for block in region.blocks):
                self.block(block, here)

    def _unread_inputs(self, bounds: Sequence[SSAValue]) -> set[SSAValue]:
        sources = operand_slice(bounds, lambda value: isinstance(value.owner, Operation))
        return {x for x in sources if x in self._read_only and x not in self._inputs}

    def _branch(self, op: scf.IfOp, condition: np.ndarray, here: Iterations) -> None:
        merged = {result: np.zeros(condition.shape, dtype_of(result).numpy) for result in op.results}
        for region, taken in zip(op.regions, (condition, ~condition)):
            if not region.blocks or not taken.any():
                continue
            inside = Iterations(here.weights[taken], here, np.flatnonzero(taken))
            self.block(region.block, inside)
            for result, yielded in zip(op.results, terminator_of(region.block).operands):
                if result in merged and (found := inside.get(yielded)) is not None:
                    merged[result][taken] = found
                else:
                    merged.pop(result, None)
        here.values.update(merged.items())

    def _repeated(self, here: Iterations, trips: np.ndarray) -> tuple[Iterations, np.ndarray]:
        """The iterations of a loop's body, and the number of each within its loop."""
        ends = np.cumsum(trips, dtype=np.int64)
        total = int(ends[-1])
        if total <= _MOST_ITERATIONS:
            picked, share = np.arange(total), 1.0
        else:
            picked = np.sort(np.random.default_rng(0).integers(total, size=_MOST_ITERATIONS))
            share, self._tally.is_exact = total / _MOST_ITERATIONS, False
        parents = np.searchsorted(ends, picked, side="right")
        return Iterations(here.weights[parents] * share, here, parents), picked - (ends - trips)[parents]


def _loaded(array: np.ndarray, positions: list[np.ndarray], fill: np.ndarray | None) -> list[Any]:
    if fill is None or array.size == 0:
        return []
    clipped = tuple(np.clip(position, 0, length - 1) for position, length in zip(positions, array.shape))
    inside = np.all([near == position for near, position in zip(clipped, positions)], axis=0)
    return [np.where(inside, array[clipped], fill)]
