"""A kernel as a smooth function: `ref`, with every float an f64 and no rounding between them."""

from __future__ import annotations

import collections
import contextlib
import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.abi.signature import Signature
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.queries import values_in
from tilec.dialects.tile.elementwise import STOP_GRADIENT
from tilec.dialects.types import Axis, Tensor, TensorType, dtype_of, extents_of, retype, tensor_of, value_type
from tilec.reference import FIRST_TILING
from tilec.reference.computations import Step
from tilec.reference.interpreter import Interpreter
from tilec.runtime.binding.arguments import integers_in, row_major, tensors_of

Tiling = Callable[[Axis], int]
_Held = dict[Operation, list[Any]]  # what each `stop_gradient` gave, in order


def _reads_bits(op: Operation) -> bool:
    return isinstance(op, tile.RepackOp) or (isinstance(op, tile.MapOp) and op.kind.data == "bitcast")


def _widened(module: ModuleOp) -> ModuleOp:
    """Only what reads or makes a float's bits keeps its type, between two conversions."""
    module, narrow = module.clone(), set[SSAValue]()
    for op in list(filter(_reads_bits, module.walk())):
        (source,), (result,) = op.operands, op.results
        if dtype_of(source).is_float:
            op.operands[0] = Builder.before(op).map("cast", source, dtype=dtype_of(source))
            narrow.add(op.operands[0])
        if dtype_of(result).is_float:
            uses, wide = list(result.uses), Builder.after(op).map("cast", result, dtype=dtypes.f64)
            for use in uses:
                use.operation.operands[use.index] = wide
            narrow.add(result)
    for value in values_in(module):
        if dtype_of(value).is_float and value not in narrow:
            is_tensor = isinstance(value.type, TensorType)
            retype(
                value,
                TensorType(Tensor(dtypes.f64, tensor_of(value).shape))
                if is_tensor
                else value_type(dtypes.f64, extents_of(value)),
            )
    return module


class _Interpreter(Interpreter):
    def __init__(self, module: ModuleOp, tiling: Tiling, held: _Held, replays: bool) -> None:
        super().__init__(module, tiling)
        self._held, self._replays = held, replays

    def _step(self, op: Operation) -> Step:  # pyright: ignore[reportIncompatibleVariableOverride]
        if isinstance(op, tile.ScaledDotOp):
            return _scaled_dot
        if STOP_GRADIENT not in op.attributes:
            return super()._step(op)
        held = self._held[op]
        earlier = iter(held)

        def step(x: Any) -> list[Any]:
            if self._replays:
                first = next(earlier, x)
                return [first if np.shape(first) == np.shape(x) else x]
            held.append(np.array(x))
            return [x]

        return step


def _scaled_dot(a: np.ndarray, a_scale: np.ndarray, b: np.ndarray, b_scale: np.ndarray) -> list[np.ndarray]:
    block = a.shape[1] // max(a_scale.shape[1], 1)
    return [(a * np.repeat(a_scale, block, 1)) @ (b * np.repeat(b_scale, block, 0))]


class ExactKernel:
    def __init__(self, module: ModuleOp, signature: Signature, tiling: Tiling = FIRST_TILING) -> None:
        self.signature, self._module, self._tiling = signature, _widened(module), tiling
        self._held: _Held = {}

    def __call__(self, arguments: Mapping[str, Any], is_nearby: bool = False) -> dict[str, np.ndarray]:
        """The `out` tensors, which start as zeros.

        At a point that `is_nearby`, each `stop_gradient` gives what it gave at the last other point.
        """
        values, outputs = dict(arguments), {}
        for tensor in tensors_of(self.signature):
            dtype = np.float64 if tensor.dtype.is_float else tensor.dtype.numpy
            if tensor.access == "out":
                shape = row_major(tensor, integers_in(arguments)).shape
                values[tensor.name] = outputs[tensor.name] = np.zeros(shape, dtype)
            else:
                values[tensor.name] = np.asarray(values[tensor.name], dtype)
        if not is_nearby:
            self._held = collections.defaultdict(list)
        with contextlib.redirect_stdout(io.StringIO()):
            _Interpreter(self._module, self._tiling, self._held, is_nearby).run(
                [values[x] for x in self.signature.argument_names], ()
            )
        return outputs
