"""The tensors of a command line, from .npy files, and its results to an .npz file."""

from __future__ import annotations

import io
import math
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

import tilec
from tilec import dtypes
from tilec.abi.signature import Constant, Signature, TensorParameter
from tilec.api.inputs import Inputs, complete_inputs, rounded_array, rounded_number
from tilec.cli.output import protect
from tilec.errors import ArgumentError
from tilec.runtime.binding import arguments
from tilec.runtime.binding.constants import choose_constants, describe_tensors
from tilec.runtime.frameworks import dtype_like


def gather_inputs(
    kernel: tilec.Kernel, definitions: Mapping[str, Constant], files: Mapping[str, str], seed: int
) -> Inputs:
    named, origins = read_arguments(kernel, definitions, files)
    inputs = complete_inputs(kernel, named, seed)
    return replace(inputs, origins={**inputs.origins, **origins})


def read_arguments(
    kernel: tilec.Kernel, definitions: Mapping[str, Constant], files: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The definitions and the files' arrays, each in its type; and where each array came from, in words."""
    names = [parameter.name for parameter in kernel.declaration.parameters if parameter.shape is not None]
    for name in files:
        if name not in names:
            raise ArgumentError(
                f"`{kernel.name}` has no tensor named `{name}`", hint=arguments.suggestion(name, names)
            )
    for name in definitions.keys() & names:
        if name not in kernel.declaration.optional or not isinstance(definitions[name], bool):
            raise ArgumentError(f"`{name}` is a tensor, which -D cannot set", hint=f"pass {name}=PATH.npy")
    tensors = {name: _read_npy(path) for name, path in files.items()}
    scalars, origins = convert_scalars(kernel, definitions, tensors), {}
    for tensor in arguments.tensors_of(_signature(kernel, definitions, tensors)):
        if (name := tensor.name) in files:
            array = tensors[name]
            if _is_raw(array, tensor.dtype.bytes) and tensor.dtype.is_float:
                array = array.view(tensor.dtype.numpy)
            converted = f", converted from {array.dtype}" * (array.dtype != tensor.dtype.numpy)
            origins[name] = f"from {files[name]}{converted}"
            tensors[name] = _converted(array, tensor, files[name])
    return scalars | tensors, origins


def convert_scalars(
    kernel: tilec.Kernel, definitions: Mapping[str, Constant], tensors: Mapping[str, np.ndarray] | None = None
) -> dict[str, Any]:
    """The definitions, with those of float scalars rounded as a file's numbers are."""
    converted = dict(definitions)
    for scalar in arguments.scalars_of(_signature(kernel, definitions, tensors or {})):
        if scalar.dtype.is_float and isinstance(number := definitions.get(scalar.name), int | float):
            rounded = rounded_number(number, scalar.dtype)
            converted[scalar.name] = (
                number if math.isinf(rounded) else rounded
            )  # the call refuses an overflow
    return converted


def _signature(
    kernel: tilec.Kernel, definitions: Mapping[str, Constant], tensors: Mapping[str, np.ndarray]
) -> Signature:
    arrays = describe_tensors(kernel.declaration, tensors)
    return kernel.kernel_cache.instance(choose_constants(kernel.declaration, definitions, arrays)).signature


def _read_npy(path: str) -> np.ndarray:
    protect(path)
    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            # NumPy would seek in a real file, and this may be a pipe.
            array = np.lib.format.read_array(cast(Any, SimpleNamespace(read=file.read)), allow_pickle=False)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise ArgumentError(f"cannot read {path}: its header states more than fits in memory") from None
    except Exception as error:  # NumPy parses the header as Python, which fails in many ways
        reason = str(error).partition("\n")[0][:200]
        raise ArgumentError(f"{path} is not a .npy file of numbers: {reason}") from None
    if _is_raw(array, dtypes.bf16.bytes):  # no other type of its width is saved so
        return array.view(dtypes.bf16.numpy)
    if _is_raw(array, array.itemsize) and array.itemsize in (1, 4, 8):
        return array
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"{path} is not a .npy file of numbers: it holds {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _is_raw(array: np.ndarray, width: int) -> bool:
    """What `numpy.save` makes of a narrow float: bytes with no type."""
    return array.dtype == np.dtype(f"V{width}")


def _converted(array: np.ndarray, tensor: TensorParameter, path: str) -> np.ndarray:
    """Numbers are rounded to a float type. To any other type they must convert exactly."""
    if (source := dtype_like(array.dtype)) is not None:
        if tensor.dtype.is_float:
            return rounded_array(array, source, tensor.dtype)
        with np.errstate(all="ignore"):
            converted = array.astype(tensor.dtype.numpy)
        if np.array_equal(converted, array):
            return converted
    raise ArgumentError(
        f"`{tensor.name}` holds {tensor.dtype}, and the {array.dtype} values of {path} do not fit it",
        tensor.place,
    )


def npz_bytes(tensors: Mapping[str, np.ndarray]) -> bytes:
    """Floats for which the format has no name are widened to float32, which loses nothing."""
    contents = io.BytesIO()
    # Not `numpy.savez`, which would take a tensor named `file` for its own parameter.
    with zipfile.ZipFile(contents, "w") as archive:
        for name, array in tensors.items():
            is_nameless = array.dtype.type.__module__ != "numpy"
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.astype(np.float32) if is_nameless else array)
    return contents.getvalue()
