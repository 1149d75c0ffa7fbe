"""The arguments of `tilec run`: from files, else from the kernel's `example`, else at random."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilec
from tilec import dtypes
from tilec.builder import Instance
from tilec.dtypes import DType
from tilec.errors import ArgumentError
from tilec.runtime import arguments
from tilec.runtime.constants import choose_constants, describe_tensors
from tilec.runtime.frameworks import dtype_like
from tilec.runtime.scalars import Number, checked_scalar
from tilec.signature import Constant, Signature, TensorParameter

UNSTATED_SIZE = 32  # small enough to simulate at rank 4
_MEAN = 0.25  # not 0, where a term that is dropped or counted twice would hide in the noise
_INTEGERS_BELOW = 16


@dataclass(frozen=True)
class Inputs:
    instance: Instance
    numbers: Mapping[str, Constant]  # the constants that were set or read off, all scalars and all sizes
    tensors: Mapping[str, np.ndarray]
    origins: Mapping[str, str]  # where each tensor came from, in words


def gather_inputs(
    kernel: tilec.Kernel, definitions: Mapping[str, Constant], files: Mapping[str, str], seed: int
) -> Inputs:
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
    instance = kernel.builder.instance(constants)
    signature = instance.signature
    values = arguments.given_values(declaration, signature, definitions)
    values = _unstated_scalars(signature, values) | values
    values |= _unstated_sizes(signature, arguments.integers_in(values), tensors)
    origins = {}
    for position, tensor in enumerate(arguments.tensors_of(signature)):
        name = tensor.name
        if name in files:
            converted = tensors[name].dtype not in (tensor.dtype.numpy, _raw(tensor.dtype))
            origins[name] = f"from {files[name]}" + (f", converted from {tensors[name].dtype}" * converted)
            tensors[name] = _converted(tensors[name], tensor, files[name])
        elif name in signature.example:
            origins[name] = "from the example"
            tensors[name] = np.array(signature.example[name]).astype(tensor.dtype.numpy)
        elif tensor.access != "out":
            origins[name] = "random"
            shape = arguments.row_major(tensor, arguments.integers_in(values)).shape
            tensors[name] = random_array(np.random.default_rng([seed, position]), shape, tensor.dtype)
    return Inputs(instance, {**constants, **values}, tensors, origins)


def random_array(generator: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    try:
        if not dtype.is_float:
            return generator.integers(0, min(_INTEGERS_BELOW, dtype.limits[1] + 1), shape).astype(dtype.numpy)
        normal = generator.normal(_MEAN, 1, shape)
    except ValueError:
        raise ArgumentError(f"a tensor of the shape {shape} is too large for any memory") from None
    return np.asarray(np.abs(normal) if dtype is dtypes.f8e8m0 else normal).astype(dtype.numpy)


def _unstated_scalars(signature: Signature, given: Mapping[str, Number]) -> dict[str, Number]:
    found = {}
    for scalar in arguments.scalars_of(signature):
        if scalar.name not in given:
            value = signature.example.get(scalar.name, scalar.default)
            if value is None:
                raise ArgumentError(
                    f"`{scalar.name}` has no default and no `example` value",
                    scalar.place,
                    f"pass -D {scalar.name}=VALUE",
                )
            found[scalar.name] = checked_scalar(scalar.name, value, scalar.dtype, scalar.place)
    return found


def _unstated_sizes(
    signature: Signature, given: Mapping[str, int], tensors: Mapping[str, np.ndarray]
) -> dict[str, int]:
    """From the files' shapes, else the example's sizes, else the shapes of the example's tensors."""
    shapes = {name: array.shape for name, array in tensors.items()}
    known = {**given, **arguments.solve_sizes(signature, shapes, given)}
    example = signature.example
    known = {name: int(example[name]) for name in signature.sizes if name in example} | known
    shapes = {
        t.name: np.shape(example[t.name]) for t in arguments.tensors_of(signature) if t.name in example
    } | shapes
    known |= arguments.solve_sizes(signature, shapes, known)
    return {name: known.get(name, UNSTATED_SIZE) for name in signature.sizes}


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
