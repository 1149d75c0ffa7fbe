"""The CUDA driver, through cuda-python. Every failure leaves here as a DeviceError."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tilec.errors import DeviceError
from tilec.plan import Compiled, Launch
from tilec.runtime.schedule import TENSOR_MAP_BYTES, MapShape
from tilec.targets import DEFAULT_TARGET, default_for, target_named

DEFAULT_STREAM = 0
_WITHOUT_A_GPU = 'the simulator needs no GPU: use `--on sim`, or `using(backend="sim")`'
_LEAST_CAPABILITY = (8, 0)
_LEAST_DRIVER = (13, 0)  # that of the assembler, whose binaries an older driver refuses


@functools.cache
def _start() -> Any:
    """The started driver's module, or why there is none: looking for it again would be slow, and no use."""
    try:
        cuda: Any = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        return f"cuda-python is not installed ({error})"
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError:  # it raises when it cannot load the library
        return "there is no NVIDIA driver on this machine"
    if status == cuda.CUresult.CUDA_ERROR_NO_DEVICE:
        return "the NVIDIA driver finds no GPU"
    return f"the NVIDIA driver does not start: {status.name}" if status else cuda


def _cuda() -> Any:
    if isinstance(cuda := _start(), str):
        raise DeviceError(cuda, hint=_WITHOUT_A_GPU)
    return cuda


def failure(doing: str, code: int) -> DeviceError:
    status = _cuda().CUresult(code)
    _, text = _cuda().cuGetErrorString(status)
    return DeviceError(f"{doing} failed: {text.decode() if text else 'unknown error'} ({status.name})")


def _call(function: str, *arguments: object, doing: str | None = None) -> Any:
    status, *results = getattr(_cuda(), function)(*arguments)
    if status:
        raise failure(doing or function, status)
    return results[0] if results else None


@functools.cache
def direct(function: str) -> Callable[..., int]:
    """The driver's own function, for the few that every call needs. It takes ctypes' pointers, unchecked."""
    address = _call("cuGetProcAddress", function.encode(), _LEAST_DRIVER[0] * 1000, 0)
    if not address:
        raise DeviceError(f"the NVIDIA driver has no {function}")
    unchecked: Any = ctypes.CFUNCTYPE(ctypes.c_int)(int(address))
    unchecked.argtypes = None
    return unchecked


def gpu_at(address: int) -> int:
    """The ordinal of the device whose memory this is."""
    ordinal = _cuda().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_call("cuPointerGetAttribute", ordinal, address, doing=f"finding the GPU of {address:#x}"))


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    number = _call("cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


def device_count() -> int:
    return _call("cuDeviceGetCount")


@functools.cache
def device(ordinal: int = 0) -> Device:
    return Device(ordinal)


def why_no_gpu() -> str | None:
    """None if kernels can run on the first GPU."""
    try:
        device().check_usable()
    except DeviceError as error:
        return error.message
    return None


def device_for_timing(ordinal: int, target: str | None) -> Device:
    try:
        found = device(ordinal)
        found.check_usable(target)
    except DeviceError as error:
        if error.hint == _WITHOUT_A_GPU:
            error.hint = "timing needs a GPU: the simulator checks answers, but keeps no time"
        raise
    return found


def default_target() -> str:
    return DEFAULT_TARGET if why_no_gpu() else device().target


class Device:
    """One GPU. Its methods that take or give device memory or code run under `activated`."""

    def __init__(self, ordinal: int) -> None:
        self._cuda = _cuda()
        self._handle = _call("cuDeviceGet", ordinal, doing=f"opening GPU {ordinal}")
        self.name: str = _call("cuDeviceGetName", 256, self._handle).split(b"\0")[0].decode()
        self.capability = (
            self.attribute("COMPUTE_CAPABILITY_MAJOR"),
            self.attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        self.multiprocessors = self.attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.target = default_for(self.capability).name
        self._functions: weakref.WeakKeyDictionary[Compiled, dict[str, Any]] = weakref.WeakKeyDictionary()

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"

    def attribute(self, name: str) -> int:
        attribute = getattr(self._cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call("cuDeviceGetAttribute", attribute, self._handle)

    def check_usable(self, target: str | None = None) -> None:
        if self.capability < _LEAST_CAPABILITY:
            raise DeviceError(f"{self} is too old: tilec needs 8.0 or more", hint=_WITHOUT_A_GPU)
        if (version := driver_version()) < _LEAST_DRIVER:
            raise DeviceError(
                f"the NVIDIA driver supports CUDA {version[0]}.{version[1]}, but tilec needs 13.0",
                hint="install a driver of the 580 series or later",
            )
        if target is not None and not target_named(target).runs_on(self.capability):
            raise DeviceError(f"{self} cannot run code for {target}", hint=f"its target is {self.target}")

    @functools.cached_property
    def context(self) -> Any:
        """The primary context, which PyTorch and the other frameworks use too."""
        return _call("cuDevicePrimaryCtxRetain", self._handle)

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        """Makes this the calling thread's device, and afterwards restores the one that was."""
        _call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            self._cuda.cuCtxPopCurrent()

    def load(self, compiled: Compiled) -> dict[str, Any]:
        """The entries by name. Code is never unloaded, because a captured graph may outlive its kernel."""
        if compiled not in self._functions:
            # Machine code suits only its own generation; for a later one the driver assembles the PTX.
            cubin_fits = target_named(compiled.target).capability[0] == self.capability[0]
            image = compiled.cubin if cubin_fits else compiled.ptx.encode() + b"\0"
            # An entry that is launched twice keeps the limit of the launch that needs more.
            launches = sorted(compiled.launches, key=lambda launch: launch.shared_bytes)
            with _beside_any_capture():
                module = _call("cuModuleLoadData", image, doing="loading the kernel")
                self._functions[compiled] = {
                    launch.name: self._function(module, launch) for launch in launches
                }
        return self._functions[compiled]

    def _function(self, module: Any, launch: Launch) -> Any:
        if launch.shared_bytes > self.shared_bytes:
            raise DeviceError(
                f"`{launch.name}` needs {launch.shared_bytes} bytes of shared memory, "
                f"but {self} gives a block {self.shared_bytes}",
                hint="give the kernel's `tiles` a smaller `size=`",
            )
        function = _call(
            "cuModuleGetFunction", module, launch.name.encode(), doing=f"finding `{launch.name}`"
        )
        limit = self._cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", function, limit, launch.shared_bytes)
        return function

    def make_wait(self, stream: int, other: int) -> None:
        """What `stream` is given from now on runs after all that `other` has now."""
        event = _call("cuEventCreate", self._cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        try:
            _call("cuEventRecord", event, other)
            _call("cuStreamWaitEvent", stream, event, 0, doing="ordering the streams of two libraries")
        finally:
            self._cuda.cuEventDestroy(event)

    def is_capturing(self, stream: int) -> bool:
        return bool(_call("cuStreamIsCapturing", stream))

    @contextlib.contextmanager
    def allocated_on(self, stream: int, size: int) -> Iterator[int]:
        """Memory for the work that the stream is given meanwhile."""
        pointer = _call("cuMemAllocAsync", size, stream, doing=f"allocating {size} bytes on {self.name}")
        try:
            yield int(pointer)
        finally:
            self._cuda.cuMemFreeAsync(pointer, stream)

    def synchronize(self, stream: int) -> None:
        _call("cuStreamSynchronize", stream, doing="running the kernel")

    @contextlib.contextmanager
    def allocated(self, size: int) -> Iterator[int]:
        pointer = _call("cuMemAlloc", max(size, 1), doing=f"allocating {size} bytes on {self.name}")
        try:
            yield int(pointer)
        finally:
            self._cuda.cuMemFree(pointer)  # after a fault this fails too, and must not hide the fault

    def zero(self, address: int, size: int, stream: int) -> None:
        _call("cuMemsetD8Async", address, 0, size, stream)

    def upload(self, address: int, host_bytes: np.ndarray) -> None:
        if host_bytes.size:
            _call("cuMemcpyHtoD", address, host_bytes.ctypes.data, host_bytes.size)

    def download(self, address: int, size: int) -> np.ndarray:
        host_bytes = np.empty(size, np.uint8)
        if size:
            _call("cuMemcpyDtoH", host_bytes.ctypes.data, address, size)
        return host_bytes


@contextlib.contextmanager
def _beside_any_capture() -> Iterator[None]:
    """Lets this thread do what is no part of a graph while one is being captured."""
    relaxed = _cuda().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = _call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", before)


# A copy moves bits, so only the size of the type matters.
_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "INT64"}
_SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}


@functools.lru_cache(maxsize=4096)
def encode_tensor_map(address: int, map: MapShape) -> bytes:
    cuda = _cuda()
    encoded = _call(
        "cuTensorMapEncodeTiled",
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_MAP_TYPES[map.element_bytes]}"),
        len(map.shape),
        address,
        [cuda.cuuint64_t(length) for length in map.shape],
        [cuda.cuuint64_t(stride) for stride in map.strides or (0,)],  # unread at rank 1, but never null
        [cuda.cuuint32_t(length) for length in map.box],
        [cuda.cuuint32_t(1) for _ in map.box],
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[map.swizzle_bytes]}"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # "none" fills with zeros
        doing=f"encoding {map} at {address:#x}",
    )
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
