"""The kinds of array that a kernel takes and returns, one to a file. None but NumPy is imported here."""

from __future__ import annotations

import functools
import sys

import numpy as np

from tilec.errors import ArgumentError
from tilec.runtime.frameworks.base import POISON, WIDEST_ACCESS, Array, Framework, dtype_like
from tilec.runtime.frameworks.cupy import CuPy
from tilec.runtime.frameworks.foreign import CUDA_INTERFACE, DLPACK
from tilec.runtime.frameworks.jax import Jax
from tilec.runtime.frameworks.numpy import NUMPY
from tilec.runtime.frameworks.pytorch import PyTorch

__all__ = ["NUMPY", "POISON", "WIDEST_ACCESS", "Array", "Framework", "describe", "dtype_like", "framework_of"]


def framework_of(value: object) -> Framework | None:
    if framework := _framework_of_type(type(value)):
        return framework
    if isinstance(value, int | float | str | type | np.generic):
        return None
    if hasattr(value, "__dlpack__"):
        return DLPACK
    return CUDA_INTERFACE if hasattr(value, "__cuda_array_interface__") else None


@functools.lru_cache(maxsize=256)
def _framework_of_type(kind: type) -> Framework | None:
    """A framework that the process has not imported can have made no array."""
    if issubclass(kind, np.ndarray):
        return NUMPY
    for framework in (PyTorch, CuPy, Jax):
        if (module := sys.modules.get(framework.module_name)) and framework.owns(module, kind):
            return framework(module)
    return None


def describe(name: str, value: object) -> Array:
    """An Array stands for itself, where the array that it describes is gone."""
    if isinstance(value, Array):
        return value
    if framework := framework_of(value):
        return framework.describe(name, value)
    raise ArgumentError(
        f"`{name}` must be an array, not {type(value).__name__}",
        hint="an array is NumPy's, PyTorch's, CuPy's or JAX's, or has DLPack or `__cuda_array_interface__`",
    )
