"""The interpreter's steps for packed elements, scaled products and regroupings."""

from __future__ import annotations

import numpy as np

from tilec.dialects import tile
from tilec.dialects.types import dtype_of
from tilec.reference import collectives
from tilec.reference.interpreter import Interpreter, Step

__all__ = ["Interpreter"]

_register = Interpreter.__dict__["_step"].register


@_register(tile.RepackOp)
def _repack(_: Interpreter, op: tile.RepackOp) -> Step:
    def pack(values: np.ndarray) -> list[np.ndarray]:
        nibbles = values.view(np.uint8)
        packed = np.ascontiguousarray(nibbles[..., 0::2] | nibbles[..., 1::2] << 4)
        return [packed.view(dtype_of(op.result).numpy)]

    return (lambda packed: [collectives.unpacked(packed)]) if op.unpacks else pack


@_register(tile.RepeatOp)
def _repeat(_: Interpreter, op: tile.RepeatOp) -> Step:
    return lambda x: [np.repeat(x, op.times.data, op.axis.data)]


@_register(tile.ReshapeOp)
def _reshape(interpreter: Interpreter, op: tile.ReshapeOp) -> Step:
    shape = interpreter._shape(op.result)  # pyright: ignore[reportPrivateUsage]
    return lambda x: [x.reshape(shape())]


@_register(tile.ScaledDotOp)
def _scaled_dot(_: Interpreter, op: tile.ScaledDotOp) -> Step:
    return lambda *operands: [collectives.scaled_dot(*operands)]
