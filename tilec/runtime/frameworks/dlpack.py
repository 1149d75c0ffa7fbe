"""Reads the tensor in a DLPack capsule. It is never consumed, so it frees the tensor when it dies."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from tilec import dtypes
from tilec.runtime.frameworks.strided import Strided

NO_WAITING = -1  # as a stream: the producer orders nothing
_HOST_DEVICES, _CUDA_DEVICES = (1, 3), (2, 13)  # plain and pinned memory; plain and managed
_READ_ONLY, _COPIED = 1, 2
# By DLPack's code and bits.
_TYPES = {
    **{(int(dtype.kind == "unsigned"), dtype.bits): dtype for dtype in dtypes.INTEGERS},
    **{(2, dtype.bits): dtype for dtype in (dtypes.f16, dtypes.f32, dtypes.f64)},
    (4, 16): dtypes.bf16,
    (6, 8): dtypes.bool_,
    (10, 8): dtypes.f8e4m3,
    (12, 8): dtypes.f8e5m2,
    (14, 8): dtypes.f8e8m0,
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),  # in elements; null for row-major
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class HeldAddress(int):
    """An address that keeps its memory alive."""

    owner: object


class Exported(NamedTuple):
    address: int
    strided: Strided
    writable: bool
    gpu: int | None


def capsule_of(array: Any, stream: int | None) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__() if stream is None else array.__dlpack__(stream=stream)


def export(array: Any) -> Exported:
    """Raises ValueError, or whatever the producer does."""
    device_type, _ = array.__dlpack_device__()
    if device_type not in _HOST_DEVICES + _CUDA_DEVICES:
        raise ValueError(f"its device, of type {int(device_type)}, is neither a CPU nor a CUDA GPU")
    capsule = capsule_of(array, NO_WAITING if device_type in _CUDA_DEVICES else None)
    tensor, flags = _tensor_in(capsule)
    dtype = _TYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise ValueError(f"its type (code {tensor.code}, {tensor.bits} bits) is no type of the language")
    strided = Strided.row_major(dtype.numpy, tensor.shape[: tensor.rank])
    if tensor.strides:
        strided = Strided(
            dtype.numpy, strided.shape, tuple(s * dtype.bytes for s in tensor.strides[: tensor.rank])
        )
    address = HeldAddress(tensor.data + tensor.byte_offset)
    address.owner = capsule
    gpu = tensor.device_id if device_type in _CUDA_DEVICES else None
    return Exported(address, strided, not flags & (_READ_ONLY | _COPIED), gpu)


def _tensor_in(capsule: object) -> tuple[_Tensor, int]:
    """With its flags."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_in(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise ValueError(f"its capsule is named {name!r}")
    versioned = _VersionedTensor.from_address(_pointer_in(capsule, name))
    if versioned.version[0] != 1:
        raise ValueError(f"it is of DLPack {versioned.version[0]}, not 1")
    return versioned.tensor, versioned.flags
