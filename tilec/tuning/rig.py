"""Runs and times binaries on private copies of one call's tensors. The caller's own are only read."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from tilec.abi.plan import Compiled
from tilec.errors import ArgumentError, DeviceError
from tilec.runtime.binding.arguments import Binding
from tilec.runtime.driver import Device
from tilec.runtime.frameworks import POISON, WIDEST_ACCESS
from tilec.runtime.gpu import enqueuer
from tilec.runtime.launch.schedule import make_schedule
from tilec.runtime.launch.stopwatch import (
    PrivateStream,
    device_seconds,
    samples_in_turn,
    wait_for_all_streams,
)

BURST_SECONDS = 0.003
REST_SECONDS = 0.02  # before each burst
MOST_CALLS = 256  # in a burst
MOST_COPIES = 64
_TIMES_L2 = 4  # so many bytes between two uses leave nothing of the first in L2

Tensors = dict[str, np.ndarray]
_Addresses = dict[str, int]


@contextlib.contextmanager
def open_rig(binding: Binding, addresses: Mapping[str, int], device: Device) -> Iterator[Rig]:
    """`addresses` are those of the tensors that were passed, on the host or on the device."""
    with device.activated(), contextlib.ExitStack() as lifetime:
        yield Rig(binding, addresses, device, lifetime)


class Rig:
    def __init__(
        self, binding: Binding, addresses: Mapping[str, int], device: Device, lifetime: contextlib.ExitStack
    ) -> None:
        self.binding, self.device = binding, device
        self._stream = PrivateStream(lifetime)
        self._spans = {name: array.strided.span for name, array in binding.arrays.items()}
        self._originals = dict(addresses)
        if binding.gpu is None:
            for name, address in addresses.items():
                self._originals[name] = self._allocate(name, lifetime)
                host_bytes = binding.arrays[name].strided.span_view(address)
                device.upload(self._originals[name] + self._spans[name][0], host_bytes)
        wait_for_all_streams()  # the caller's work may still be writing them

        # Calls take turns among copies, so that none finds its tensors in L2.
        size = sum(high - low for low, high in self._spans.values())
        wanted = math.ceil(_TIMES_L2 * device.attribute("L2_CACHE_SIZE") / max(size, 1))
        self.is_cold = wanted <= MOST_COPIES
        self._copies = [
            {
                name: self._allocate(name, lifetime)
                if number or name in binding.written
                else self._originals[name]
                for name in binding.arrays
            }
            for number in range(wanted if self.is_cold else 1)
        ]
        for number, copy in enumerate(self._copies):
            self._reset(copy, binding.arrays if number else binding.written)

    def _allocate(self, name: str, lifetime: contextlib.ExitStack) -> int:
        """With the original's strides and alignment, so that the same variant serves."""
        low, high = self._spans[name]
        lead = (self.binding.arrays[name].misalignment + low) % WIDEST_ACCESS if high else 0
        return lifetime.enter_context(self.device.allocated(lead + high - low)) + lead - low

    def _reset(self, copy: _Addresses, names: Iterable[str]) -> None:
        for name in names:
            low, high = self._spans[name]
            if name in self._originals:
                self._stream.copy(copy[name] + low, self._originals[name] + low, high - low)
            else:
                self._stream.fill(copy[name] + low, high - low, POISON)

    def _loaded(self, compiled: Compiled, lifetime: contextlib.ExitStack) -> Callable[[_Addresses], None]:
        schedule = make_schedule(compiled, self.binding, self.device.multiprocessors)
        name = self.binding.signature.name
        if schedule.report:
            raise ArgumentError(f"`{name}` prints, so it cannot be timed", hint="take out its `print`")
        if not schedule.launches:
            raise ArgumentError(f"`{name}` launches nothing for these sizes, so there is nothing to time")
        enqueue = enqueuer(schedule, self.binding, self.device, self.device.load(compiled))
        workspace = lifetime.enter_context(self.device.allocated(schedule.workspace_bytes))
        self._stream.fill(workspace, schedule.workspace_bytes, POISON)
        return lambda copy: enqueue(tuple(copy.values()), workspace, self._stream.handle)

    def answer(self, compiled: Compiled) -> Tensors:
        """The written tensors after one call, on the host."""
        copy, results = self._copies[0], {}
        with contextlib.ExitStack() as lifetime:
            call = self._loaded(compiled, lifetime)
            self._reset(copy, self.binding.written)
            call(copy)
            self.device.synchronize(self._stream.handle)
        for name in self.binding.written:
            strided, (low, high) = self.binding.arrays[name].strided, self._spans[name]
            span = self.device.download(copy[name] + low, high - low)
            results[name] = np.ndarray(strided.shape, strided.dtype, span, -low, strided.strides)
        return results

    def seconds(self, binaries: Sequence[Compiled], rounds: int) -> list[float]:
        """For one call of each: the median of bursts, which the binaries run in turn."""
        with contextlib.ExitStack() as lifetime:
            samplers = [self._sampler(compiled, lifetime) for compiled in binaries]
            medians = list(map(statistics.median, samples_in_turn(samplers, rounds, REST_SECONDS)))
        if min(medians) <= 0:
            raise DeviceError(f"the clock of {self.device.name} measured no time")
        return medians

    def _sampler(self, compiled: Compiled, lifetime: contextlib.ExitStack) -> Callable[[], float]:
        call = self._loaded(compiled, lifetime)
        once = functools.partial(call, self._copies[0])
        quickest = min(device_seconds(self._stream.handle, once) for _ in range(2))
        estimate = max(quickest, BURST_SECONDS / MOST_CALLS)
        turns = list(itertools.islice(itertools.cycle(self._copies), math.ceil(BURST_SECONDS / estimate)))

        def burst() -> None:
            for copy in turns:
                call(copy)

        replay = lifetime.enter_context(self._stream.captured(burst))
        replay()  # the first replay also uploads the graph
        self.device.synchronize(self._stream.handle)
        updated = [name for name in self.binding.written if name in self._originals]

        def sample() -> float:
            for copy in self._copies:  # values that are updated call after call could overflow
                self._reset(copy, updated)
            return device_seconds(self._stream.handle, replay) / len(turns)

        return sample
