"""The `sim` backend: the launches of `gpu`, made by the simulator on host arrays in place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import astuple

import numpy as np

from tilec import simulator
from tilec.abi.plan import Compiled, MapShape
from tilec.runtime.binding.arguments import Binding
from tilec.runtime.call import Addresses, Runner
from tilec.runtime.frameworks import NUMPY
from tilec.runtime.frameworks.strided import Strided
from tilec.runtime.launch import reports
from tilec.runtime.launch.schedule import make_schedule

# So few that the loop of a persistent block goes round on small problems too.
MULTIPROCESSORS = 3

# Told a launch's name, its finished blocks and all its blocks.
Progress = Callable[[str, int, int], None]

_parsed = functools.lru_cache(maxsize=32)(simulator.Module)


def sim_runner(
    compiled: Compiled, binding: Binding, seed: int, step_budget: int | None, progress: Progress | None
) -> Runner:
    schedule = make_schedule(compiled, binding, MULTIPROCESSORS)

    def run(addresses: Addresses) -> None:
        memory = simulator.Memory()
        mapped: dict[str, int] = {}
        for (name, array), address in zip(binding.arrays.items(), addresses):
            span = array.strided.span_view(address)
            mapped[name] = memory.map(span, name, name in binding.written) - array.strided.span[0]
        # Each temp is a buffer of its own, so that a stray access cannot land in its neighbour unseen.
        temps: dict[str, np.ndarray] = {}
        for name, (_, size) in schedule.temps.items():
            temps[name], _ = NUMPY.allocator(Strided.row_major(np.dtype(np.uint8), [size]), None)()
            mapped[name] = memory.map(temps[name], name, True)
        if report := schedule.report:
            temps[report.tensor][: reports.HEADER_BYTES] = 0
        for ready in schedule.launches:
            launch = ready.launch
            _parsed(compiled.ptx).launch(
                launch.name,
                (ready.blocks, 1, 1),
                launch.threads,
                launch.shared_bytes,
                ready.pack(mapped, _encode_tensor_map),
                memory,
                overlaps=launch.overlaps,
                seed=seed,
                step_budget=step_budget,
                progress=progress and functools.partial(progress, launch.name),
            )
        if report:
            reports.deliver(report, lambda size: temps[report.tensor][:size])

    return run


def _encode_tensor_map(address: int, map: MapShape) -> bytes:
    return simulator.encode_tensor_map(address, *astuple(map))
