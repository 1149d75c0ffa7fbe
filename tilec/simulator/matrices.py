"""Matrices in shared memory, as the descriptors of `wgmma` and `tcgen05` lay them out."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from tilec.simulator.faults import Fault
from tilec.simulator.shared import SHARED_BASE
from tilec.simulator.tensor_map import swizzle

CHUNK = 16  # the bytes that stay together in every layout
K_BYTES = 32  # the depth of every product

_WGMMA_SWIZZLES = (0, 128, 64, 32)
# The span of each mode, and the unit that it moves.
_TCGEN05_SWIZZLES = {0: (0, CHUNK), 1: (128, 32), 2: (128, CHUNK), 4: (64, CHUNK), 6: (32, CHUNK)}
_TCGEN05_FIELDS = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 7 << 46 | 7 << 49 | 7 << 61


class SharedMatrix(NamedTuple):
    """All in bytes."""

    start: int
    leading: int
    stride: int
    swizzle_span: int
    swizzle_unit: int = CHUNK


def refuse_reserved_bits(descriptor: int, allowed: int, what: str) -> None:
    if stray := descriptor & ~allowed:
        bit = (stray & -stray).bit_length() - 1
        raise Fault(f"invalid descriptor: bit {bit} of {what} {descriptor:#x} must be 0")


def _addresses(descriptor: int) -> tuple[int, int, int]:
    if descriptor >> 49 & 7:
        raise Fault("the simulator does not model a matrix descriptor's base offset")
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    return start, leading, stride


@functools.lru_cache(maxsize=4096)
def wgmma_matrix(descriptor: int) -> SharedMatrix:
    return SharedMatrix(*_addresses(descriptor), _WGMMA_SWIZZLES[descriptor >> 62])


@functools.lru_cache(maxsize=4096)
def tcgen05_matrix(descriptor: int) -> SharedMatrix:
    what = "the shared-memory descriptor"
    refuse_reserved_bits(descriptor, _TCGEN05_FIELDS, what)
    if descriptor >> 46 & 7 != 1:
        raise Fault(f"invalid descriptor: bits 46-48 of {what} {descriptor:#x} must hold 1")
    if descriptor >> 61 not in _TCGEN05_SWIZZLES:
        raise Fault(f"invalid descriptor: {what} {descriptor:#x} has no swizzle mode {descriptor >> 61}")
    return SharedMatrix(*_addresses(descriptor), *_TCGEN05_SWIZZLES[descriptor >> 61])


@functools.lru_cache(maxsize=4096)
def k_major_chunks(matrix: SharedMatrix, rows: int, row_bytes: int = K_BYTES) -> np.ndarray:
    """The offsets in shared memory of a matrix whose k is contiguous: [row, chunk along k]."""
    _check_swizzle_unit(matrix, CHUNK)
    row, chunk = np.ogrid[:rows, : row_bytes // CHUNK]
    row_pitch, chunk_pitch = (matrix.swizzle_span, CHUNK) if matrix.swizzle_span else (CHUNK, matrix.leading)
    return _placed(matrix, row // 8 * matrix.stride + row % 8 * row_pitch + chunk * chunk_pitch)


@functools.lru_cache(maxsize=4096)
def mn_major_chunks(matrix: SharedMatrix, rows: int, element_bytes: int) -> np.ndarray:
    """The offsets of one whose m or n is contiguous: [chunk along m or n, k]."""
    _check_swizzle_unit(matrix, 32 if element_bytes == 4 else CHUNK)
    chunk, k = np.ogrid[: rows * element_bytes // CHUNK, : K_BYTES // element_bytes]
    span = matrix.swizzle_span
    if not span:
        return _placed(matrix, chunk * matrix.stride + k % 8 * CHUNK + k // 8 * matrix.leading)
    atom, inside = np.divmod(chunk * CHUNK, span)
    depth = 128 // matrix.swizzle_unit  # of an atom
    return _placed(matrix, atom * matrix.leading + inside + k % depth * span + k // depth * matrix.stride)


def chunks_of(matrix: SharedMatrix, rows: int, element_bytes: int, is_mn_major: bool) -> np.ndarray:
    return mn_major_chunks(matrix, rows, element_bytes) if is_mn_major else k_major_chunks(matrix, rows)


def _check_swizzle_unit(matrix: SharedMatrix, needed: int) -> None:
    if matrix.swizzle_unit != needed:
        raise Fault(
            "invalid descriptor: a transposed tf32 operand needs swizzle mode 1 "
            "(128 bytes in units of 32), and no other operand may have it"
        )


def _placed(matrix: SharedMatrix, offsets: np.ndarray) -> np.ndarray:
    addresses = matrix.start + offsets
    if matrix.swizzle_unit == 32:
        return (addresses ^ (addresses >> 2 & 0x60)) - SHARED_BASE
    return swizzle(addresses, matrix.swizzle_span) - SHARED_BASE
