"""The `gpu` backend: launches on arrays that are on the device, or on copies of arrays that are not."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from tilec.abi.plan import Compiled
from tilec.errors import ArgumentError
from tilec.runtime.binding.arguments import Binding
from tilec.runtime.binding.dynamic_scalars import varying_scalars
from tilec.runtime.call import Addresses, Runner
from tilec.runtime.driver import DEFAULT_STREAM, Device, Entries
from tilec.runtime.frameworks import WIDEST_ACCESS
from tilec.runtime.frameworks.strided import Strided
from tilec.runtime.launch import reports
from tilec.runtime.launch.launching import Enqueue, launcher
from tilec.runtime.launch.schedule import Schedule, make_schedule
from tilec.runtime.launch.streams import stream_getter


@dataclass(frozen=True)
class InPlaceRunner:
    """A Runner, with its parts for a host that brings its own stream and workspace."""

    run: Runner
    enqueue: Enqueue
    schedule: Schedule

    def __call__(self, addresses: Addresses) -> None:
        self.run(addresses)


def gpu_runner(
    compiled: Compiled, binding: Binding, device: Device, stream: int | None, may_vary: Collection[str]
) -> Runner:
    """Of the scalars in `may_vary`, those that can are left to each call of an InPlaceRunner."""
    varying = [] if binding.gpu is None else varying_scalars(binding.signature, compiled.steps, may_vary)
    schedule = make_schedule(compiled, binding, device.multiprocessors, varying)
    with device.activated():
        enqueue = enqueuer(schedule, binding, device, device.load(compiled))
    if binding.gpu is None:
        return functools.partial(_run_on_copies, enqueue, schedule, binding, device)
    run = _with_workspace(enqueue, schedule.workspace_bytes, binding, device, stream_getter(binding, stream))
    return InPlaceRunner(run, enqueue, schedule)


def _with_workspace(
    enqueue: Enqueue, size: int, binding: Binding, device: Device, current_stream: Callable[[], int]
) -> Runner:
    if not size:
        return lambda addresses: enqueue(addresses, 0, current_stream())

    def run_on_drivers_memory(addresses: Addresses) -> None:
        stream = current_stream()
        with device.activated(), device.allocated_on(stream, size) as workspace:
            enqueue(addresses, workspace, stream)

    if not binding.framework.has_streams:
        return run_on_drivers_memory
    allocate = binding.framework.allocator(Strided.row_major(np.dtype(np.uint8), [size]), binding.gpu)

    def run_on_frameworks_memory(addresses: Addresses) -> None:
        # The owner dies with this call; the allocator gives its memory only to later work on this stream.
        _owner, workspace = allocate()
        enqueue(addresses, workspace, current_stream())

    def run_on_memory_that_a_graph_keeps(addresses: Addresses) -> None:
        with device.activated():
            is_captured = device.is_capturing(current_stream())
            (run_on_drivers_memory if is_captured else run_on_frameworks_memory)(addresses)

    return run_on_frameworks_memory if binding.framework.knows_graphs else run_on_memory_that_a_graph_keeps


def enqueuer(schedule: Schedule, binding: Binding, device: Device, entries: Entries) -> Enqueue:
    enqueue = launcher(schedule, list(binding.arrays), device, entries)

    def enqueue_and_report(addresses: Addresses, workspace: int, stream: int) -> None:
        assert schedule.report is not None
        report = workspace + schedule.temps[schedule.report.tensor][0]
        with device.activated():
            if device.is_capturing(stream):
                raise ArgumentError(
                    f"`{binding.signature.name}` waits for its stream, so a graph cannot capture it",
                    schedule.report.messages[0].place,
                    "take out its `print`, and turn `check` off",
                )
            device.zero(report, reports.HEADER_BYTES, stream)
            enqueue(addresses, workspace, stream)
            device.synchronize(stream)
            reports.deliver(schedule.report, functools.partial(device.download, report))

    return enqueue_and_report if schedule.report else enqueue


def _run_on_copies(
    enqueue: Enqueue, schedule: Schedule, binding: Binding, device: Device, addresses: Addresses
) -> None:
    """Each copy has its original's strides and alignment, so it runs the variant that the original would."""
    on_host = dict(zip(binding.arrays, addresses))
    on_device: dict[str, int] = {}
    results: dict[str, np.ndarray] = {}
    with device.activated(), contextlib.ExitStack() as allocations:
        for name, array in binding.arrays.items():
            low, high = array.strided.span
            lead = (on_host[name] + low) % WIDEST_ACCESS if high else 0
            start = allocations.enter_context(device.allocated(lead + high - low)) + lead
            device.upload(start, array.strided.span_view(on_host[name]))
            on_device[name] = start - low
        workspace = allocations.enter_context(device.allocated(schedule.workspace_bytes))
        enqueue(tuple(on_device.values()), workspace, DEFAULT_STREAM)
        device.synchronize(DEFAULT_STREAM)
        for name in binding.written:
            low, high = binding.arrays[name].strided.span
            results[name] = device.download(on_device[name] + low, high - low)
    # Only now, with nothing left to fail, and only the elements: the gaps may belong to another tensor.
    for name, result in results.items():
        strided = binding.arrays[name].strided
        strided.view(on_host[name])[...] = strided.view(result.ctypes.data - strided.span[0])
