"""The tensors of a command line, from .npy files, and its results to an .npz file."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import tilec
from tilec.dtypes import DType
from tilec.errors import ArgumentError
from tilec.inputs import Inputs, complete_inputs
from tilec.runtime import arguments
from tilec.runtime.constants import choose_constants, describe_tensors
from tilec.runtime.frameworks import dtype_like
from tilec.signature import Constant, TensorParameter


def gather_inputs(
    kernel: tilec.Kernel, definitions: Mapping[str, Constant], files: Mapping[str, str], seed: int
) -> Inputs:
    tensors, origins = read_files(kernel, definitions, files)
    inputs = complete_inputs(kernel, {**definitions, **tensors}, seed)
    return replace(inputs, origins={**inputs.origins, **origins})


def read_files(
    kernel: tilec.Kernel, definitions: Mapping[str, Constant], files: Mapping[str, str]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Each file's array in its tensor's type, and where that came from, in words."""
    declaration = kernel.declaration
    names = [parameter.name for parameter in declaration.parameters if parameter.shape is not None]
    for name in files:
        if name not in names:
            raise ArgumentError(
                f"`{kernel.name}` has no tensor named `{name}`", hint=arguments.suggestion(name, names)
            )
    for name in definitions.keys() & names:
        raise ArgumentError(f"`{name}` is a tensor, which -D cannot set", hint=f"pass {name}=PATH.npy")
    tensors = {name: _read_npy(path) for name, path in files.items()}
    constants = choose_constants(declaration, definitions, describe_tensors(declaration, tensors))
    origins = {}
    for tensor in arguments.tensors_of(kernel.builder.instance(constants).signature):
        if (name := tensor.name) in files:
            converted = tensors[name].dtype not in (tensor.dtype.numpy, _raw(tensor.dtype))
            origins[name] = f"from {files[name]}" + (f", converted from {tensors[name].dtype}" * converted)
            tensors[name] = _converted(tensors[name], tensor, files[name])
    return tensors, origins


def _read_npy(path: str) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            array = np.lib.format.read_array(io.BytesIO(file.read()), allow_pickle=False)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, SyntaxError, TypeError, OverflowError) as error:
        raise ArgumentError(f"{path} is not a .npy file of numbers: {error}") from None
    return array.astype(array.dtype.newbyteorder("="))


def _raw(dtype: DType) -> np.dtype[Any]:
    """What `numpy.save` makes of a narrow float: bytes with no type."""
    return np.dtype(f"V{dtype.bytes}")


def _converted(array: np.ndarray, tensor: TensorParameter, path: str) -> np.ndarray:
    """Numbers are rounded to a float type. To any other type they must convert exactly."""
    if array.dtype == _raw(tensor.dtype) and tensor.dtype.is_float:
        return array.view(tensor.dtype.numpy)
    if dtype_like(array.dtype) is not None:
        with np.errstate(all="ignore"):
            converted = array.astype(tensor.dtype.numpy)
        if tensor.dtype.is_float or np.array_equal(converted, array):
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
