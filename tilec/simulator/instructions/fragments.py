"""How the tensor cores spread matrices over registers, for `mma` and `wgmma` alike.

Lane 4g + q of a warp holds, in each register, 4 bytes of row g: those from byte 4q of a 16-byte piece.
"""

from __future__ import annotations

import numpy as np

from tilec.simulator.formats import F32, F64, FLOATS, INTEGERS, S32, U8, U16, U32, decode_e2m1_pairs
from tilec.simulator.matrices import CHUNK, K_BYTES

ELEMENT_BITS = {"f16": 16, "bf16": 16, "tf32": 32, "e4m3": 8, "e5m2": 8, "s8": 8, "u8": 8}
ACCUMULATORS = ("f32", "f16", "s32")


def elements(name: str, data: np.ndarray) -> np.ndarray:
    """Contiguous bytes as numbers that multiply exactly."""
    if name in INTEGERS:
        return data.view(INTEGERS[name]).astype(F64)
    if name == "tf32":
        return (data.view(U32) & 0xFFFFE000).view(F32)  # the low bits are ignored, not rounded
    if name == "bf16":
        return (data.view(U16).astype(U32) << 16).view(F32)
    if name == "e2m1":
        return decode_e2m1_pairs(data)
    return FLOATS[name].decode(data)


def from_chunks(name: str, chunks: np.ndarray, is_mn_major: bool) -> np.ndarray:
    """Bytes in the order of `chunks_of`, as a matrix [row, k]."""
    values = elements(name, chunks)
    depth = K_BYTES * values.size // chunks.size
    if is_mn_major:
        values = values.reshape(-1, depth, depth * CHUNK // K_BYTES).transpose(0, 2, 1)
    return values.reshape(-1, depth)


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Summed in f64: in f32, BLAS would round equal sums differently at different places of a matrix."""
    return (a.astype(F64) @ b.astype(F64)).astype(np.result_type(a, b))


def to_s32(exact: np.ndarray, saturates: bool) -> np.ndarray:
    return (np.clip(exact, -(2**31), 2**31 - 1) if saturates else exact).astype(np.int64).astype(S32)


def gather_a(name: str, registers: np.ndarray) -> np.ndarray:
    """[register, lane] to [warp, 16, k]. Registers take the upper and lower 8 rows in turn."""
    pieces = registers.reshape(-1, 2, 4, 8, 4)  # piece, half, warp, g, q
    rows = np.ascontiguousarray(pieces.transpose(2, 1, 3, 0, 4)).reshape(4, 16, -1)
    return elements(name, rows.view(U8))


def gather_b(name: str, registers: np.ndarray) -> np.ndarray:
    """[register, lane] to [warp, k, 8]."""
    pieces = registers.reshape(-1, 4, 8, 4)  # piece, warp, g, q
    columns = np.ascontiguousarray(pieces.transpose(1, 2, 0, 3)).reshape(4, 8, -1)
    return elements(name, columns.view(U8)).transpose(0, 2, 1)


def gather_accumulator(name: str, registers: np.ndarray) -> np.ndarray:
    """[register, lane] to [warp, 16, n]. A lane holds columns 2q and 2q + 1 of each 8."""
    if name == "f16":
        return gather_a(name, registers)
    values = registers.view(F32 if name == "f32" else S32).reshape(-1, 2, 2, 4, 8, 4)
    return values.transpose(3, 1, 4, 0, 5, 2).reshape(4, 16, -1)


def scatter_accumulator(name: str, matrices: np.ndarray, saturates: bool) -> np.ndarray:
    """The inverse of `gather_accumulator`, rounding or wrapping to the accumulator's type."""
    if name == "f16":
        pairs = FLOATS["f16"].encode(np.ascontiguousarray(matrices)).view(U32).reshape(4, 2, 8, -1, 4)
        return pairs.transpose(3, 1, 0, 2, 4).reshape(-1, 128)
    if name == "s32":
        matrices = to_s32(matrices, saturates)
    return matrices.reshape(4, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, 128)
