"""Times functions against each other on the GPU.

Each is captured in a CUDA graph, so the host's time does not count. The graphs are replayed in turn, in short
bursts, under the timer of `tilec bench`. PyTorch does the capture, since its allocator has to know of it.
"""

from __future__ import annotations

import functools
import gc
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from tilec.runtime.launch.stopwatch import device_seconds, samples_in_turn


@dataclass(frozen=True)
class Pace:
    rounds: int
    burst_seconds: float
    rest_seconds: float  # after arithmetic; moving bytes draws less power, and rests a fifth of this
    least_calls: int  # in a burst
    hang_seconds: float = 0  # after which a first call is taken to hang; 0 leaves that to the row's patience
    compiles_peers: bool = True
    tuning_seconds: float = 20


FULL = Pace(7, 0.004, 0.025, 3)
QUICK = Pace(5, 0.001, 0.003, 1, hang_seconds=5, compiles_peers=False, tuning_seconds=4)
COLD_BYTES = 256 << 20  # five times the H100's L2

Arguments = tuple[torch.Tensor, ...]


def outsizing_l2(arguments: Arguments, most: int = 16) -> list[Arguments]:
    """Enough copies that L2 has lost each before its next turn."""
    count = min(most, math.ceil(COLD_BYTES / sum(argument.nbytes for argument in arguments)))
    return [arguments, *(tuple(argument.clone() for argument in arguments) for _ in range(count - 1))]


def seconds_of(work: Callable[[], object]) -> float:
    return device_seconds(torch.cuda.current_stream().cuda_stream, work)


def captured(work: Callable[[], object]) -> Callable[[], None]:
    """A function that replays the work as one graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    graph.replay()  # the first replay also uploads the graph
    torch.cuda.synchronize()
    return graph.replay


@functools.cache
def _capturing() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream to capture on, and a graph whose life keeps a pool of memory for all later ones."""
    stream, keeper, scratch = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    scratch.neg()  # loads the kernel
    with torch.cuda.graph(keeper, stream=stream):
        scratch.neg()
    return stream, keeper


def captured_lightly(work: Callable[[], object]) -> Callable[[], None]:
    """`captured`, without a first replay and without emptying PyTorch's cache of memory, which is slow.

    These graphs share their memory, so what the work allocates must not be read afterwards.
    """
    stream, keeper = _capturing()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gc.disable()  # destroying an earlier graph would spoil the capture
        graph.capture_begin(pool=keeper.pool())
        try:
            work()
        finally:
            graph.capture_end()
            gc.enable()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


def _sampler(
    function: Callable[..., object], inputs: Sequence[Arguments], graphs: bool, pace: Pace
) -> Callable[[], float]:
    """A function that runs one burst, and gives the seconds of a call in it."""
    once = functools.partial(function, *inputs[0])
    once()  # compiles, loads and picks algorithms, none of which a capture allows
    torch.cuda.synchronize()
    estimate = min(seconds_of(once) for _ in range(2))
    turns = math.ceil(max(pace.least_calls, min(100, round(pace.burst_seconds / estimate))) / len(inputs))

    def burst() -> None:
        for arguments in turns * list(inputs):
            function(*arguments)

    def behind_a_call() -> float:
        once()  # keeps the GPU busy while the host gets ahead
        return seconds_of(burst) / (turns * len(inputs))

    if not graphs:
        return behind_a_call
    replay = captured_lightly(burst)
    seconds_of(replay)  # the first replay also uploads the graph
    return lambda: seconds_of(replay) / (turns * len(inputs))


def median_seconds(
    functions: Sequence[Callable[..., object]],
    inputs: Sequence[Arguments],
    graphs: bool,
    arithmetic: bool,
    pace: Pace = FULL,
) -> list[float]:
    """For one call of each function. The calls take the `inputs` in turn."""
    samplers = [_sampler(function, inputs, graphs, pace) for function in functions]
    rest = pace.rest_seconds if arithmetic else pace.rest_seconds / 5
    return list(map(statistics.median, samples_in_turn(samplers, pace.rounds, rest)))
