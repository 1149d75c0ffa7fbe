"""Grids, temps, and the stages that fill tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from xdsl.ir import Operation

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.dataflow import written_tensors
from tilec.dialects import tile, types
from tilec.dialects.syntax import place_of
from tilec.dtypes import DType
from tilec.errors import CompileError
from tilec.frontend import limits, tree
from tilec.frontend.library import BUILTINS
from tilec.frontend.lowering.conversions import as_size, as_type
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.expressions import evaluate
from tilec.frontend.lowering.indexing import write
from tilec.frontend.lowering.loops import trips_of
from tilec.frontend.lowering.scope import Scope, Unavailable, name_value
from tilec.frontend.lowering.values import Counter, Elements, Tensor, Tiles, Value


@contextlib.contextmanager
def new_stage(emit: Emitter, label: str) -> Iterator[tile.StageOp]:
    stage = emit.add(tile.StageOp(label))
    emit.stage = stage
    try:
        with emit.into(stage.body.block):
            yield stage
    finally:
        emit.stage = None


def enter_axis(emit: Emitter, variable: str, sequence: Value) -> Value:
    """Adds an axis to the stage; the rest of the stage goes inside it."""
    trips = trips_of(emit, variable, sequence, from_zero=True)
    emit.block = emit.add(tile.GridOp(trips.limit)).body.block
    return trips.item(emit.block.args[0])


def grid(emit: Emitter, scope: Scope, node: tree.Grid, run_body: Callable[[Scope], None]) -> None:
    if len(node.axes) > limits.NESTING:
        raise emit.error(f"the axes of this grid are {limits.TOO_DEEP}")
    layer = Scope(scope.file, scope.kernel, scope.variables.new_child())
    with new_stage(emit, scope.kernel or "") as stage:
        emit.in_grid_head = True
        for axis in node.axes:
            layer.bind(axis.name, enter_axis(emit, axis.name, evaluate(emit, layer, axis.value)))
        emit.in_grid_head = False
        head = list(stage.body.walk())
        run_body(layer)
    _check_head(head, stage)
    axes = {axis.name for axis in node.axes}
    for name in layer.assigned:
        outer = scope.variables.get(name)
        if outer is None:
            only_hid = name in scope.file.names or name in BUILTINS
        else:
            only_hid = name in axes or isinstance(outer, Tensor)
        if not only_hid:  # reading the outer value now would silently miss what the grid did
            message = (
                f"`{name}` is assigned in the grid on line {node.place.line}, and each iteration has its own"
            )
            scope.bind(name, Unavailable(message, "pass values between grids in a `temp` tensor"))


def _check_head(head: Sequence[Operation], stage: tile.StageOp) -> None:
    written = written_tensors(stage)
    allowed = (tile.ConstantOp, tile.MapOp, tile.LoadOp, tile.CountOp, tile.RangeOp, tile.GridOp)
    for op in head:
        if not isinstance(op, allowed):
            raise CompileError(
                "the axes of a grid can use arithmetic and read tensors, and no more", place_of(op)
            )
        if isinstance(op, tile.LoadOp) and op.base in written:
            message = "the axes of a grid cannot depend on a tensor that the grid writes"
            raise CompileError(message, place_of(op), "write it in an earlier grid")


def tensor_type(
    emit: Emitter, scope: Scope, element: tree.Expression, shape: Sequence[tree.Expression]
) -> tuple[DType, tuple[Size, ...]]:
    dtype = as_type(emit, evaluate(emit, scope, element))
    if dtype in dtypes.IN_TILES_ALONE:
        raise emit.error(f"{dtype} exists in tiles alone", "a tensor holds two of them in each u8")
    return dtype, tuple(as_size(emit, evaluate(emit, scope, node), "a dimension") for node in shape)


def temp(emit: Emitter, name: str, dtype: DType, shape: tuple[Size, ...]) -> Tensor:
    memory = emit.add(tile.TempOp(name, types.TensorType(types.Tensor(dtype, shape)))).result
    name_value(memory, name)
    return Tensor(name, memory, shape, "inout")


def fill(emit: Emitter, label: str, tensor: Tensor, value: Value) -> None:
    """A stage that writes `value` everywhere, in tiles over the last two axes."""
    with new_stage(emit, label):
        indices = []
        for axis, size in enumerate(tensor.shape):
            stop = emit.value_of(size)
            sequence = Tiles(0, stop, None) if axis >= len(tensor.shape) - 2 else Counter(0, stop, 1)
            indices.append(enter_axis(emit, "fill", sequence))
        write(emit, Elements(tensor, tuple(indices)), value)
