"""The interpreter's steps for packed elements, scaled products and regroupings."""

from __future__ import annotations

import numpy as np

from tilec import dtypes
from tilec.dialects import tile
from tilec.reference.interpreter import Interpreter, Step

__all__ = ["Interpreter"]

_register = Interpreter.__dict__["_step"].register


@_register(tile.RepackOp)
def _repack(_: Interpreter, op: tile.RepackOp) -> Step:
    def unpack(packed: np.ndarray) -> list[np.ndarray]:
        nibbles = np.stack([packed & 15, packed >> 4], axis=-1)
        return [nibbles.reshape(*packed.shape[:-1], 2 * packed.shape[-1]).view(dtypes.f4e2m1.numpy)]

    def pack(values: np.ndarray) -> list[np.ndarray]:
        nibbles = values.view(np.uint8)
        return [nibbles[..., 0::2] | nibbles[..., 1::2] << 4]

    return unpack if op.unpacks else pack


@_register(tile.RepeatOp)
def _repeat(_: Interpreter, op: tile.RepeatOp) -> Step:
    return lambda x: [np.repeat(x, op.times.data, op.axis.data)]


@_register(tile.ReshapeOp)
def _reshape(interpreter: Interpreter, op: tile.ReshapeOp) -> Step:
    shape = interpreter._shape(op.result)  # pyright: ignore[reportPrivateUsage]
    return lambda x: [x.reshape(shape())]


@_register(tile.ScaledDotOp)
def _scaled_dot(_: Interpreter, op: tile.ScaledDotOp) -> Step:
    def scaled(values: np.ndarray, scales: np.ndarray, axis: int) -> np.ndarray:
        return values.astype(np.float32) * np.repeat(scales.astype(np.float32), op.block, axis)

    return lambda a, a_scale, b, b_scale: [scaled(a, a_scale, 1) @ scaled(b, b_scale, 0)]
