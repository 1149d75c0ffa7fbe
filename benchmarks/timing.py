"""Times functions against each other on the GPU.

Each is captured in a CUDA graph, so the host's time does not count. The graphs are replayed in turn, in short
bursts with rests between: a card that works without pause lowers its clock, and whoever ran last would lose.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import torch

ROUNDS = 9
BURST_SECONDS = 0.004
REST_SECONDS = 0.03


def _device_seconds(work: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _captured(function: Callable[[], object], calls: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            function()
    graph.replay()  # the first replay also uploads the graph
    torch.cuda.synchronize()
    return graph


def median_seconds(functions: Sequence[Callable[[], object]]) -> list[float]:
    """For one call of each."""
    bursts = []
    for function in functions:
        function()  # compiles, loads and picks algorithms, none of which a capture allows
        torch.cuda.synchronize()
        estimate = min(_device_seconds(function) for _ in range(2))
        calls = max(3, min(100, round(BURST_SECONDS / estimate)))
        bursts.append((_captured(function, calls), calls, []))
    for number in range(ROUNDS):
        for graph, calls, samples in reversed(bursts) if number % 2 else bursts:
            time.sleep(REST_SECONDS)
            samples.append(_device_seconds(graph.replay) / calls)
    return [statistics.median(samples) for _, _, samples in bursts]
