"""What each launch has to do for one call's sizes, and how that compares with the card's limits."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects import func
from xdsl.ir import Block, SSAValue

from tilec import dtypes
from tilec.analysis.dataflow import ancestors
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.types import Axis, dtype_of, is_tile, tensor_of
from tilec.dtypes import DType
from tilec.explaining.calls import Call
from tilec.explaining.cards import card_of, most_operations_per_second
from tilec.explaining.facts import Waves, Work
from tilec.hardware.targets import MmaUnit
from tilec.reference.elementwise import typed
from tilec.runtime.binding.arguments import integers_in
from tilec.runtime.driver import Device
from tilec.tuning.counting import Iterations, Walk


@dataclass
class Tally:
    """Of all runs of a stage together."""

    operations: Counter[DType] = field(default_factory=Counter)
    read: Counter[SSAValue] = field(default_factory=Counter)
    written: Counter[SSAValue] = field(default_factory=Counter)
    iterations: float | None = 0.0  # None if only a run could tell
    is_exact: bool = True


def tally_stages(kernel: func.FuncOp, call: Call) -> dict[tile.StageOp, Tally]:
    """`kernel` is as `choose-config` left it."""
    binding, arguments = call.binding, dict(zip(tile.argument_names(kernel), kernel.args))
    inputs = {arguments[name]: array for name, array in call.contents.items() if name not in binding.written}
    walk, top = _StageWalk(kernel, inputs, integers_in(binding.values)), Iterations(np.ones(1))
    walk.tallies = {stage: Tally() for stage in tile.stages_in(kernel)}
    for name, value in binding.values.items():
        top.values[arguments[name]] = typed(value, dtype_of(arguments[name])).reshape(1)
    walk.block(kernel.body.block, top)
    return walk.tallies


class _StageWalk(Walk):
    """Counts each stage by itself, with the tile sizes that it really has."""

    tallies: dict[tile.StageOp, Tally]
    _tally: Tally

    def size(self, axis: Axis) -> int:
        sizes = (stage.sizes.data for stage in self.tallies if stage.sizes is not None)
        return axis.size or next((table[axis] for table in sizes if axis in table), 1)

    def block(self, block: Block, here: Iterations) -> None:
        owner = block.parent_op()
        if not isinstance(owner, tile.StageOp):
            if isinstance(owner, tile.GridOp) and not isinstance(block.last_op, tile.GridOp):
                self._count_iterations(owner, here)
            return super().block(block, here)
        self._tally = tally = self.tallies[owner]
        self.operations, self.read, self.written = tally.operations, tally.read, tally.written
        if not isinstance(block.last_op, tile.GridOp):
            self._count_iterations(owner, here)
        was_exact = self.is_exact
        super().block(block, here)
        tally.is_exact, self.is_exact = tally.is_exact and self.is_exact, was_exact

    def _count_iterations(self, innermost: tile.GridOp | tile.StageOp, here: Iterations) -> None:
        tally, weights = self._tally, here.weights
        for grid in (op for op in (innermost, *ancestors(innermost)) if isinstance(op, tile.GridOp)):
            if (count := here.get(grid.count)) is None:
                tally.iterations = None
            elif grid.mirrored:
                weights = weights * ((count + 1) // 2 / count)
        if tally.iterations is not None:
            tally.iterations += float(weights.sum())


def waves_of(iterations: int, at_once: int) -> Waves:
    count = math.ceil(iterations / at_once)
    return Waves(iterations, at_once, count, (iterations - (count - 1) * at_once) / at_once if count else 0.0)


def work_of(stage: tile.StageOp, tally: Tally, runs: int, call: Call, device: Device) -> Work:
    sizes = integers_in(call.binding.values)
    moved = requested = 0.0
    for tensor, elements in (*tally.read.items(), *tally.written.items()):
        if not is_tile(tensor):
            whole = math.prod(max(dimension.evaluate(sizes), 0) for dimension in tensor_of(tensor).shape)
            moved += min(elements / runs, whole) * dtype_of(tensor).bytes
            requested += elements / runs * dtype_of(tensor).bytes
    # Away from the tensor cores, operands are widened first.
    on_tensor_cores = {
        dtypes.f4e2m1 if dot.holds_pairs else dtype_of(dot.a)
        for dot in ops_in(stage, tile.DotOp)
        if dot.runs_on not in (None, MmaUnit.FMA)
    }
    compute = sum(
        count / runs / most_operations_per_second(device, dtype if dtype in on_tensor_cores else dtype.wide)
        for dtype, count in tally.operations.items()
    )
    operations, memory = sum(tally.operations.values()) / runs, moved / card_of(device).most_bytes_per_second
    most = operations / compute if compute else most_operations_per_second(device, dtypes.f32)
    bound = "compute" if compute > memory else "memory"
    return Work(operations, moved, requested, tally.is_exact, most, float(compute), memory, bound)
