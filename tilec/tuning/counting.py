"""The work of one call, counted from the program with its real sizes, and without running its tiles.

A scalar is a NumPy array with an element for each iteration of the loops around it. A free axis is cut into
one tile, since its size changes only how often things are done again; but where another loop's bounds follow
its range, as in causal attention, into tiles of 1, so that no work past the diagonal is counted.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from tilec import dtypes
from tilec.analysis.dataflow import terminator_of
from tilec.api.compile_cache import Instance
from tilec.dialects import tile
from tilec.dialects.queries import kernels_in
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of, is_tile
from tilec.dtypes import DType
from tilec.reference.elementwise import evaluate_map, typed
from tilec.runtime.binding.arguments import Binding, integers_in

_MOST_ITERATIONS = 1 << 20  # of more, a sample of so many stands for all
_WHOLE = 1 << 60


@dataclass(frozen=True)
class Work:
    operations: Mapping[DType, float]  # two for each multiply-add of `@`, by the operands' type
    bytes_read: float  # of the arguments, each element at most once
    bytes_written: float
    is_exact: bool  # False if iterations were sampled, or depend on what the kernel computes


def count_work(instance: Instance, binding: Binding, tensors: Mapping[str, np.ndarray]) -> Work:
    """`tensors` holds the inputs, from which bounds may be read."""
    (kernel,) = kernels_in(instance.module)
    arguments = dict(zip(tile.argument_names(kernel), kernel.args))
    inputs = {arguments[name]: array for name, array in tensors.items() if name not in binding.written}
    walk = Walk(kernel, inputs, integers_in(binding.values))
    top = Iterations(np.ones(1))
    for name, value in binding.values.items():
        top.values[arguments[name]] = typed(value, dtype_of(arguments[name])).reshape(1)
    walk.block(kernel.body.block, top)

    def moved(elements: Counter[SSAValue]) -> float:
        return sum(
            min(elements[arguments[name]], math.prod(array.strided.shape)) * array.strided.dtype.itemsize
            for name, array in binding.arrays.items()
        )

    return Work(dict(walk.operations), moved(walk.read), moved(walk.written), walk.is_exact)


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
    pending = [x for op in kernel.walk() if isinstance(op, tile.CountOp | scf.IfOp) for x in op.operands]
    pending += [x for op in kernel.walk() if isinstance(op, scf.ForOp) for x in op.operands[:3]]
    seen: set[Operation] = set()
    while pending:
        if isinstance(op := pending.pop().owner, Operation) and op not in seen:
            seen.add(op)
            pending += op.operands
    return {op.axis.data for op in seen if isinstance(op, tile.RangeOp)}


class Walk:
    def __init__(
        self, kernel: Operation, inputs: Mapping[Any, np.ndarray], symbols: Mapping[str, int]
    ) -> None:
        self._inputs, self._symbols, self._steering = inputs, symbols, _steering_axes(kernel)
        self.operations: Counter[Any] = Counter()
        self.read: Counter[Any] = Counter()  # elements, by tensor
        self.written: Counter[Any] = Counter()
        self.is_exact = True

    def block(self, block: Block, here: Iterations) -> None:
        for op in block.ops if here.weights.size else ():
            if isinstance(op, tile.DotOp | tile.ScaledDotOp):
                sides = (*extents_of(op.result), extents_of(op.a)[-1])
                pairs = isinstance(op, tile.DotOp) and op.holds_pairs
                dtype = dtypes.f4e2m1 if pairs else dtype_of(op.a)
                self.operations[dtype] += 2 * (1 + pairs) * self._elements(sides, here)
            if isinstance(op, tile.LoadOp | tile.AtomicOp):
                self.read[op.base] += self._elements(extents_of(op.tile), here)
            if isinstance(op, tile.StoreOp | tile.AtomicOp):
                self.written[op.base] += self._elements(extents_of(op.tile), here)
            if op.regions:
                self._control(op, here)
            elif op.results and not is_tile(op.results[0]):
                self._scalar(op, here)

    def _elements(self, extents: tuple[Extent, ...], here: Iterations) -> Any:
        total = here.weights
        for extent in extents:
            if isinstance(extent, Axis):
                length = here.get(extent)
                total = total * ((extent.size or 1) if length is None else length)
            else:
                total = total * (
                    extent if isinstance(extent, int) else max(extent.evaluate(self._symbols), 0)
                )
        return float(total.sum())

    def size(self, axis: Axis) -> int:
        return axis.size or (1 if axis in self._steering else _WHOLE)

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
        elif isinstance(op, tile.MapOp):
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
            self.block(op.body.block, here)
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
            self.is_exact = False  # each of its blocks is counted once
            for block in (block for region in op.regions for block in region.blocks):
                self.block(block, here)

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
            share, self.is_exact = total / _MOST_ITERATIONS, False
        parents = np.searchsorted(ends, picked, side="right")
        return Iterations(here.weights[parents] * share, here, parents), picked - (ends - trips)[parents]


def _loaded(array: np.ndarray, positions: list[np.ndarray], fill: np.ndarray | None) -> list[Any]:
    if fill is None or array.size == 0:
        return []
    clipped = tuple(np.clip(position, 0, length - 1) for position, length in zip(positions, array.shape))
    inside = np.all([near == position for near, position in zip(clipped, positions)], axis=0)
    return [np.where(inside, array[clipped], fill)]
