"""Puts a schedule's launches on a stream, with as little work for the host as Python allows.

All that the driver reads is laid out once, in a `_Frame`. A call writes only what differs from the frame's
last use, and reaches the driver through ctypes, which converts nothing. The driver copies it at each launch.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof, byref, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from tilec.abi.plan import TENSOR_MAP_BYTES, MapShape
from tilec.runtime import driver
from tilec.runtime.launch.schedule import Pending, ReadyLaunch, Schedule

# It enqueues all the launches. It takes the tensors' addresses followed by the bits of any varying scalars,
# the workspace's address, and a stream.
Enqueue = Callable[[tuple[int, ...], int, int], None]


class _Attribute(ctypes.Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


_NO_CONTEXT = -1
_OVERLAPPING = _Attribute(6, 0, (1,))  # allows a programmatic dependent launch (PDL)


class _Map:
    """A tensor map, at a multiple of its size."""

    def __init__(self, slot: int, shape: MapShape, device: driver.Device) -> None:
        self.slot, self.shape = slot, shape
        self._is_misencoded = driver.is_misencoded(shape, device)
        self.address: int | None = None  # of the tensor
        self._memory = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        offset = -addressof(self._memory) % TENSOR_MAP_BYTES
        self.location, self._reference = addressof(self._memory) + offset, byref(self._memory, offset)
        self._replace = driver.direct("cuTensorMapReplaceAddress")

    def aim(self, address: int) -> None:
        if self.address is None:
            ctypes.memmove(self.location, driver.encode_tensor_map(address, self.shape), TENSOR_MAP_BYTES)
        elif status := self._replace(self._reference, c_void_p(address)):
            raise driver.failure(f"moving {self.shape} to {address:#x}", status)
        if self._is_misencoded:
            c_uint64.from_address(self.location + 8).value &= ~(1 << 21)
        self.address = address


class _Frame:
    """The arguments of all launches. One call uses it at a time."""

    def __init__(self, schedule: Schedule, tensors: Sequence[str], device: driver.Device) -> None:
        self._device = device
        self._slot_of = {
            name: slot for slot, name in enumerate((*tensors, *schedule.varying.arguments, *schedule.temps))
        }
        self._slots = (c_uint64 * len(self._slot_of))()  # where every launch finds an address or a scalar
        self._fill_slots = struct.Struct(f"{len(self._slots)}Q").pack_into
        self._temp_offsets = [offset for offset, _ in schedule.temps.values()]
        self._constants: dict[bytes, Any] = {}
        self._maps: dict[Pending, _Map] = {}
        self._configs: list[_Config] = []
        self.launches = [self._arguments(ready) for ready in schedule.launches]
        self.addresses: tuple[int, ...] | None = None
        self.workspace = self.stream = 0
        self.context = _NO_CONTEXT  # in which the functions need no looking up

    def _arguments(self, ready: ReadyLaunch) -> tuple[Any, Any, Any, str]:
        launch = ready.launch
        config = _Config((ready.blocks, 1, 1), (launch.threads, 1, 1), launch.shared_bytes)
        if launch.overlaps:
            config.attributes, config.attribute_count = addressof(_OVERLAPPING), 1
        self._configs.append(config)
        table = (c_void_p * len(ready.arguments))(*map(self._location, ready.arguments))
        return byref(config), c_void_p(), byref(table), launch.name

    def _location(self, argument: bytes | Pending) -> int:
        if isinstance(argument, bytes):
            return addressof(self._constants.setdefault(argument, ctypes.create_string_buffer(argument)))
        slot = self._slot_of[argument.tensor]
        if argument.map is None:
            return addressof(self._slots) + slot * ctypes.sizeof(c_uint64)
        return self._maps.setdefault(argument, _Map(slot, argument.map, self._device)).location

    def aim(self, addresses: tuple[int, ...], workspace: int) -> None:
        self.addresses, self.workspace = addresses, workspace
        if self._temp_offsets:
            addresses = (*addresses, *[workspace + offset for offset in self._temp_offsets])
        self._fill_slots(self._slots, 0, *addresses)
        for tensor_map in self._maps.values():
            if tensor_map.address != addresses[tensor_map.slot]:
                tensor_map.aim(addresses[tensor_map.slot])

    def use_functions(self, functions: Mapping[str, Any]) -> None:
        for _, function, _, name in self.launches:
            function.value = int(functions[name])

    def use_stream(self, stream: int) -> None:
        self.stream = stream
        for config in self._configs:
            config.stream = stream


def launcher(
    schedule: Schedule, tensors: Sequence[str], device: driver.Device, entries: driver.Entries
) -> Enqueue:
    """Any thread may call the result, whichever context is current there."""
    launch, get_context = driver.direct("cuLaunchKernelEx"), driver.direct("cuCtxGetCurrent")
    primary = int(device.primary_context)
    idle: list[tuple[_Frame, c_void_p, Any]] = []  # as many as threads have ever been in here at once

    def enqueue(addresses: tuple[int, ...], workspace: int, stream: int) -> None:
        try:
            frame, current, into_current = taken = idle.pop()
        except IndexError:
            current = c_void_p()
            frame, _, into_current = taken = _Frame(schedule, tensors, device), current, byref(current)
        if status := get_context(into_current):
            raise driver.failure("finding the current GPU", status)
        if current.value != frame.context:
            if not device.is_current():
                idle.append(taken)
                with device.activated():
                    return enqueue(addresses, workspace, stream)
            frame.use_functions(entries())
            # Any other context can be destroyed, and its address given to a new one.
            frame.context = primary if current.value == primary else _NO_CONTEXT
        if addresses != frame.addresses or workspace != frame.workspace:
            frame.aim(addresses, workspace)
        if stream != frame.stream:
            frame.use_stream(stream)
        for config, function, table, name in frame.launches:
            if status := launch(config, function, table, None):
                raise driver.failure(f"launching `{name}`", status)
        idle.append(taken)  # not after a failure, which may have left it half written

    return enqueue
