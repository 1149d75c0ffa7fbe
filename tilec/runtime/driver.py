"""The CUDA driver, through cuda-bindings. Every failure leaves here as a DeviceError."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import json
import os
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tilec.abi.plan import TENSOR_MAP_BYTES, Compiled, Launch, MapShape
from tilec.errors import DeviceError
from tilec.hardware.cards import DataSheet
from tilec.hardware.targets import DEFAULT_TARGET, TARGETS, Target, data_sheet_of, default_for, target_named

DEFAULT_STREAM = 0
_WITHOUT_A_GPU = 'the simulator needs no GPU: use `--on sim`, or `using(backend="sim")`'
_LEAST_CAPABILITY = (7, 5)
_LEAST_DRIVER = (12, 8)  # the first that reads our PTX, of ISA 8.7
_LEAST_DRIVER_FOR_CUBINS = (13, 0)  # that of the assembler, whose binaries an older driver refuses
_ATTRIBUTES = (
    "COMPUTE_CAPABILITY_MAJOR",
    "COMPUTE_CAPABILITY_MINOR",
    "MULTIPROCESSOR_COUNT",
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "CLOCK_RATE",
    "MEMORY_CLOCK_RATE",
    "GLOBAL_MEMORY_BUS_WIDTH",
    "L2_CACHE_SIZE",
)

Facts = dict[str, Any]  # of one GPU, as JSON can hold them
Entries = Callable[[], dict[str, Any]]  # gives a binary's functions in the current context, by name


@functools.cache
def _bindings() -> Any:
    """The driver's module, or why there is none: looking for it again would be slow, and no use."""
    try:
        cuda: Any = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        return f"cuda-bindings, which talks to the NVIDIA driver, is not installed ({error})"
    try:
        cuda.cuDriverGetVersion()
    except RuntimeError:  # it raises when it cannot load the library
        return "there is no NVIDIA driver on this machine"
    return cuda


@functools.cache
def _start() -> Any:
    if isinstance(cuda := _bindings(), str):
        return cuda
    (status,) = cuda.cuInit(0)
    if status == cuda.CUresult.CUDA_ERROR_NO_DEVICE:
        return "the NVIDIA driver finds no GPU"
    return f"the NVIDIA driver does not start: {status.name}" if status else cuda


def _cuda() -> Any:
    if isinstance(cuda := _start(), str):
        raise DeviceError(cuda, hint=_WITHOUT_A_GPU)
    return cuda


def _is_unstarted() -> bool:
    """Whether there is a driver, and nobody in this process has initialised it."""
    cuda = _bindings()
    return (
        not isinstance(cuda, str) and cuda.cuDeviceGetCount()[0] == cuda.CUresult.CUDA_ERROR_NOT_INITIALIZED
    )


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
    major, minor = _LEAST_DRIVER
    address = _call("cuGetProcAddress", function.encode(), major * 1000 + minor * 10, 0)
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


def current_gpu() -> int | None:
    """The ordinal of the device whose context is current in this thread."""
    status, handle = _cuda().cuCtxGetDevice()
    return None if status else int(handle)


def device(ordinal: int | None = None) -> Device:
    """By default the thread's current GPU, or else the first.

    Asking about it does not initialise CUDA, after which no forked child could use it.
    """
    if not _is_unstarted():
        return opened_device(ordinal)
    settings = tuple(item for item in os.environ.items() if item[0].startswith("CUDA_"))
    if isinstance(facts := _facts_from_a_child(ordinal or 0, settings), str):
        raise DeviceError(facts, hint=_WITHOUT_A_GPU)
    return Device(ordinal or 0, facts)


def opened_device(ordinal: int | None = None) -> Device:
    """`device`, for those who are about to run on it."""
    return _opened((current_gpu() or 0) if ordinal is None else ordinal)


@functools.cache
def _opened(ordinal: int) -> Device:
    return Device(ordinal, _facts(ordinal))


def _facts(ordinal: int) -> Facts:
    handle = _call("cuDeviceGet", ordinal, doing=f"opening GPU {ordinal}")
    facts = {
        "name": _call("cuDeviceGetName", 256, handle).split(b"\0")[0].decode(),
        "driver": driver_version(),
    }
    for name in _ATTRIBUTES:
        attribute = getattr(_cuda().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        facts[name] = _call("cuDeviceGetAttribute", attribute, handle)
    return facts


@functools.cache
def _facts_from_a_child(ordinal: int, settings: object) -> Facts | str:
    """Or why there are none. The answer holds while the `settings` do, which choose the visible GPUs."""
    command = [sys.executable, "-P", "-c", f"import {__name__} as driver; driver._print_facts({ordinal:d})"]
    same_imports = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=same_imports, check=True
        )
        return json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.CalledProcessError) as error:
        return f"the process that asks about the GPU failed: {error}"


def _print_facts(ordinal: int) -> None:
    try:
        print(json.dumps(_facts(ordinal)))
    except DeviceError as error:
        print(json.dumps(error.message))


def why_no_gpu(ordinal: int | None = None) -> str | None:
    """None if kernels can run on that `device`."""
    try:
        device(ordinal).check_usable()
    except DeviceError as error:
        return error.message
    return None


def device_for_timing(ordinal: int | None, target: str | None) -> Device:
    try:
        found = opened_device(ordinal)
        found.check_usable(target)
    except DeviceError as error:
        if error.hint == _WITHOUT_A_GPU:
            error.hint = "timing needs a GPU: the simulator checks answers, but keeps no time"
        raise
    return found


def card_for(target: str, ordinal: int | None) -> DataSheet:
    """This machine's GPU, if it can run the target's code; else the target's usual card."""
    can_run = not why_no_gpu(ordinal) and target_named(target) in device(ordinal).targets
    return data_sheet_of(device(ordinal)) if can_run else target_named(target).card


def default_target() -> str:
    return DEFAULT_TARGET if why_no_gpu() else device().target


def _clusters_at_once(function: Any, launch: Launch) -> int:
    config = _cuda().CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = (
        launch.cluster,
        launch.threads,
        launch.shared_bytes,
    )
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    status, count = _cuda().cuOccupancyMaxActiveClusters(function, config)
    if status and status != _cuda().CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
        raise failure(f"placing the clusters of `{launch.name}`", status)
    return 0 if status else count


class Device:
    """One GPU. Its methods that take or give device memory or code run under `activated`."""

    def __init__(self, ordinal: int, facts: Facts) -> None:
        self.ordinal, self._facts = ordinal, facts
        self.name: str = facts["name"]
        self.driver_version: tuple[int, ...] = tuple(facts["driver"])
        self.capability = (
            self.attribute("COMPUTE_CAPABILITY_MAJOR"),
            self.attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        self.multiprocessors = self.attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.target = default_for(self.capability, self.shared_bytes).name
        self._functions: weakref.WeakKeyDictionary[Compiled, dict[tuple[int, int], dict[str, Any]]]
        self._functions = weakref.WeakKeyDictionary()  # for each binary, by context

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"

    def attribute(self, name: str) -> int:
        return self._facts[name]

    @property
    def targets(self) -> list[Target]:
        """Those of which it can run every kernel."""
        later = (target for target in TARGETS.values() if target.runs_on(self.capability))
        return [target for target in later if target.shared_bytes <= self.shared_bytes]

    @property
    def loads_cubins(self) -> bool:
        return self.driver_version >= _LEAST_DRIVER_FOR_CUBINS

    def check_usable(self, target: str | None = None) -> None:
        if self.capability < _LEAST_CAPABILITY:
            raise DeviceError(f"{self} is too old: tilec needs 7.5 or more", hint=_WITHOUT_A_GPU)
        if (version := self.driver_version) < _LEAST_DRIVER:
            raise DeviceError(
                f"the NVIDIA driver supports CUDA {version[0]}.{version[1]}, but tilec needs 12.8",
                hint="install a driver of the 570 series or later",
            )
        if target is not None and not target_named(target).runs_on(self.capability):
            raise DeviceError(f"{self} cannot run code for {target}", hint=f"its target is {self.target}")

    @functools.cached_property
    def primary_context(self) -> Any:
        """The one that PyTorch and the other frameworks use, unless they are told otherwise."""
        return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", self.ordinal))

    def is_current(self) -> bool:
        return current_gpu() == self.ordinal

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        """Makes this the calling thread's device, and afterwards restores the one that was.

        Any context of this device stays current, since each has its own default stream.
        """
        if self.is_current():
            yield
            return
        _call("cuCtxPushCurrent", self.primary_context)
        try:
            yield
        finally:
            _cuda().cuCtxPopCurrent()

    def load(self, compiled: Compiled) -> Entries:
        """Into the current context now, and into others when they ask.

        Code is never unloaded, because a captured graph may outlive its kernel.
        """
        by_context = self._functions.setdefault(compiled, {})
        # An entry that is launched twice keeps the limit of the launch that needs more.
        launches = sorted(compiled.launches, key=lambda launch: launch.shared_bytes)

        def entries() -> dict[str, Any]:
            context = _call("cuCtxGetCurrent")
            key = int(context), int(_call("cuCtxGetId", context))  # a new context may get an old address
            if key not in by_context:
                with _beside_any_capture():
                    module = self._module(compiled)
                    by_context[key] = {launch.name: self._function(module, launch) for launch in launches}
            return by_context[key]

        entries()
        return entries

    def has_room_for_clusters(self, compiled: Compiled) -> bool:
        """A cluster lies within one GPC, and those of a MIG slice or a cut-down card may be too small."""
        if not (large := [launch for launch in compiled.launches if launch.has_large_cluster]):
            return True
        with self.activated():
            functions = self.load(compiled)()
            return all(_clusters_at_once(functions[launch.name], launch) for launch in large)

    def _module(self, compiled: Compiled) -> Any:
        """Machine code suits only its own generation, and not all of it. The PTX serves the rest."""
        if self.loads_cubins and target_named(compiled.target).capability[0] == self.capability[0]:
            status, module = _cuda().cuModuleLoadData(compiled.cubin)
            if not status:
                return module
            if status != _cuda().CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU:
                raise failure("loading the kernel", status)
        return _call("cuModuleLoadData", compiled.ptx.encode() + b"\0", doing="loading the kernel's PTX")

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
        limit = _cuda().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", function, limit, launch.shared_bytes)
        if launch.has_large_cluster:
            allowed = _cuda().CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            _call("cuFuncSetAttribute", function, allowed, 1)
        return function

    def make_wait(self, stream: int, other: int) -> None:
        """What `stream` is given from now on runs after all that `other` has now."""
        event = _call("cuEventCreate", _cuda().CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        try:
            _call("cuEventRecord", event, other)
            _call("cuStreamWaitEvent", stream, event, 0, doing="ordering the streams of two libraries")
        finally:
            _cuda().cuEventDestroy(event)

    def is_capturing(self, stream: int) -> bool:
        return bool(_call("cuStreamIsCapturing", stream))

    @contextlib.contextmanager
    def allocated_on(self, stream: int, size: int) -> Iterator[int]:
        """Memory for the work that the stream is given meanwhile."""
        pointer = _call("cuMemAllocAsync", size, stream, doing=f"allocating {size} bytes on {self.name}")
        try:
            yield int(pointer)
        finally:
            _cuda().cuMemFreeAsync(pointer, stream)

    def synchronize(self, stream: int) -> None:
        _call("cuStreamSynchronize", stream, doing="running the kernel")

    @contextlib.contextmanager
    def allocated(self, size: int) -> Iterator[int]:
        pointer = _call("cuMemAlloc", max(size, 1), doing=f"allocating {size} bytes on {self.name}")
        try:
            yield int(pointer)
        finally:
            _cuda().cuMemFree(pointer)  # after a fault this fails too, and must not hide the fault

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


# A plain copy moves bits, so only the size of the type matters. A reduction adds f32.
_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "FLOAT32", 8: "INT64"}
_SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}


def is_misencoded(map: MapShape, device: Device) -> bool:
    """For 10.x, drivers up to 13.1 set a bit under which TMA sporadically faults on a small tensor."""
    steps = zip(map.shape, (map.element_bytes, *map.strides))
    span = map.element_bytes + sum((length - 1) * stride for length, stride in steps)
    return device.capability[0] == 10 and span < 128 * 1024


@functools.lru_cache(maxsize=4096)
def encode_tensor_map(address: int, map: MapShape) -> bytes:
    cuda = _cuda()
    kind = "TFLOAT32" if map.rounds_to_tf32 else _MAP_TYPES[map.element_bytes]
    if map.bounding_box:
        lower, upper, strides = zip(*map.bounding_box)
        mode, box, steps = "Im2col", (list(lower), list(upper), *map.box), (1, *strides, 1)
    else:
        mode, box, steps = "Tiled", ([cuda.cuuint32_t(length) for length in map.box],), [1] * len(map.box)
    encoded = _call(
        f"cuTensorMapEncode{mode}",
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        len(map.shape),
        address,
        [cuda.cuuint64_t(length) for length in map.shape],
        [cuda.cuuint64_t(stride) for stride in map.strides or (0,)],  # unread at rank 1, but never null
        *box,
        [cuda.cuuint32_t(step) for step in steps],
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[map.swizzle_bytes]}"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # "none" fills with zeros
        doing=f"encoding {map} at {address:#x}",
    )
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
