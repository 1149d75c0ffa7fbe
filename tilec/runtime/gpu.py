"""The `gpu` backend: launches on arrays that are on the device, or on copies of arrays that are not."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tilec.plan import Compiled, Launch
from tilec.runtime import reports
from tilec.runtime.arguments import Binding
from tilec.runtime.call import Addresses, Runner
from tilec.runtime.driver import ArgumentTable, Device, encode_tensor_map
from tilec.runtime.frameworks import WIDEST_ACCESS
from tilec.runtime.schedule import Schedule, make_schedule
from tilec.runtime.strided import Strided

_DEFAULT_STREAM = 0

# Given the tensors' addresses, the workspace's address and a stream, it enqueues all the launches.
Enqueue = Callable[[Addresses, int, int], None]


def gpu_runner(compiled: Compiled, binding: Binding, device: Device) -> Runner:
    schedule = make_schedule(compiled, binding, device.multiprocessors)
    with device.activated():
        enqueue = enqueuer(schedule, binding, device, device.load(compiled))
    if binding.gpu is None:
        return functools.partial(_run_on_copies, enqueue, schedule, binding, device)
    current_stream = binding.framework.stream_getter(binding.gpu)
    workspace = Strided.row_major(np.dtype(np.uint8), [schedule.workspace_bytes])
    allocate_workspace = binding.framework.allocator(workspace, binding.gpu)

    def run_in_place(addresses: Addresses) -> None:
        # The owner dies with this call; the allocator gives its memory only to later work on this stream.
        _owner, workspace_address = allocate_workspace() if schedule.workspace_bytes else (None, 0)
        if device.is_active():
            enqueue(addresses, workspace_address, current_stream())
        else:
            with device.activated():
                enqueue(addresses, workspace_address, current_stream())

    return run_in_place


def enqueuer(schedule: Schedule, binding: Binding, device: Device, functions: dict[str, Any]) -> Enqueue:
    # Allocators hand out the same addresses step after step, so most calls find their arguments packed.
    @functools.lru_cache(maxsize=256)
    def packed(addresses: Addresses, workspace: int) -> list[tuple[Any, Launch, int, ArgumentTable]]:
        by_name = dict(zip(binding.arrays, addresses))
        by_name |= {name: workspace + offset for name, (offset, _) in schedule.temps.items()}
        return [
            (functions[r.launch.name], r.launch, r.blocks, ArgumentTable(r.pack(by_name, encode_tensor_map)))
            for r in schedule.launches
        ]

    def enqueue(addresses: Addresses, workspace: int, stream: int) -> None:
        for function, launch, blocks, arguments in packed(addresses, workspace):
            device.launch(function, launch, blocks, arguments, stream)

    def enqueue_and_report(addresses: Addresses, workspace: int, stream: int) -> None:
        assert schedule.report is not None
        report = workspace + schedule.temps[schedule.report.tensor][0]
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
        enqueue(tuple(on_device.values()), workspace, _DEFAULT_STREAM)
        device.synchronize(_DEFAULT_STREAM)
        for name in binding.written:
            low, high = binding.arrays[name].strided.span
            results[name] = device.download(on_device[name] + low, high - low)
    # Only now, with nothing left to fail, and only the elements: the gaps may belong to another tensor.
    for name, result in results.items():
        strided = binding.arrays[name].strided
        strided.view(on_host[name])[...] = strided.view(result.ctypes.data - strided.span[0])
