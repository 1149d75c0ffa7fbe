"""PyTorch's tensors.

Where PyTorch has them, this calls the private functions that its own compiled code calls, which take a
fraction of the public ones' time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tilec.errors import ArgumentError
from tilec.runtime.frameworks.autograd import refuse_tracing
from tilec.runtime.frameworks.base import WIDEST_ACCESS, Allocator, Array, Framework, Guard, element_type
from tilec.runtime.frameworks.strided import Strided


class PyTorch(Framework):
    module_name, has_streams, knows_graphs = "torch", True, True

    @staticmethod
    def owns(torch: Any, kind: type) -> bool:
        return issubclass(kind, torch.Tensor)

    def __init__(self, torch: Any) -> None:
        self.module = torch
        self._private: Any = getattr(getattr(torch._C, "_dynamo", None), "guards", None)

    def glance(self, array: Any) -> tuple[int, Hashable]:
        try:
            address = array.data_ptr()
            if not address and array.numel():
                return 0, None  # a tracer's stand-in, or a tensor whose storage was freed
            return address, (
                array.dtype,
                array.shape,
                array.stride(),
                array.device,
                array.is_neg(),
                address & 15,
            )
        except RuntimeError:
            return 0, None  # it has no plain memory, as `describe` will say

    def describe(self, name: str, array: Any) -> Array:
        refuse_tracing(self.module)  # under which lengths are tensors
        address, key = self.glance(array)
        if key is None or array.is_neg() or array.device.type not in ("cpu", "cuda"):
            raise ArgumentError(
                f"`{name}` is not a plain strided tensor in CPU or CUDA memory",
                hint="sparse, nested, meta and lazily negated tensors are not supported; "
                "where PyTorch traces, call what `kernel.as_torch_op()` gives",
            )
        dtype = element_type(name, array.dtype)
        strided = Strided(dtype, tuple(array.shape), tuple(s * dtype.itemsize for s in array.stride()))
        gpu = array.device.index if array.device.type == "cuda" else None
        return Array(strided, address % WIDEST_ACCESS, True, self, gpu)

    def guard(self, arrays: Sequence[Any]) -> Guard | None:
        """It compares class, type, device, shape, strides, dispatch keys and `requires_grad`."""
        if not hasattr(self._private, "TensorGuards"):
            return None
        if any(type(array) not in (self.module.Tensor, self.module.nn.Parameter) for array in arrays):
            return None
        if len(set(map(id, arrays))) < len(arrays):  # one guard refuses a tensor that comes twice
            each = [self._guard([array]) for array in arrays]
            return lambda *others: all(guard(other) for guard, other in zip(each, others))
        return self._guard(arrays)

    def _guard(self, arrays: Sequence[Any]) -> Guard:
        return self._private.TensorGuards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def type_for(self, dtype: np.dtype[Any]) -> Any:
        if not hasattr(self.module, dtype.name):
            raise ArgumentError(f"PyTorch {self.module.__version__} has no type {dtype.name}")
        return getattr(self.module, dtype.name)

    def allocator(self, strided: Strided, gpu: int | None) -> Allocator:
        torch, shape, dtype = self.module, strided.shape, self.type_for(strided.dtype)
        device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)

        def allocate() -> tuple[Any, int]:
            array = torch.empty(shape, dtype=dtype, device=device)
            return array, array.data_ptr()

        on_current_device = getattr(self._private, "_empty_strided_cuda", None)
        if gpu is None or on_current_device is None or not all(shape):
            return allocate
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        is_only_device, current_device = torch.cuda.device_count() == 1, torch.cuda.current_device

        def allocate_quickly() -> tuple[Any, int]:
            if is_only_device or current_device() == gpu:
                array = on_current_device(shape, strides, dtype)
                return array, array.data_ptr()
            return allocate()

        return allocate_quickly

    def stream_getter(self, gpu: int) -> Callable[[], int]:
        if raw := getattr(self.module._C, "_cuda_getCurrentRawStream", None):
            return functools.partial(raw, gpu)
        return lambda: self.module.cuda.current_stream(gpu).cuda_stream
