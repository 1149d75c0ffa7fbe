"""Times functions against each other on the GPU.

Each is captured in a CUDA graph, so the host's time does not count. The graphs are replayed in turn, in short
bursts, under the timer of `tilec bench`. PyTorch does the capture, since its allocator has to know of it.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Sequence

import torch

from tilec.runtime.launch.stopwatch import device_seconds, samples_in_turn

ROUNDS = 7
BURST_SECONDS = 0.004
REST_SECONDS = 0.025  # after a burst of arithmetic; moving bytes draws less power, and rests a fifth of this
COLD_BYTES = 256 << 20  # five times the H100's L2

Arguments = tuple[torch.Tensor, ...]


def outsizing_l2(arguments: Arguments) -> list[Arguments]:
    """Enough copies that L2 has lost each before its next turn."""
    count = min(16, math.ceil(COLD_BYTES / sum(argument.nbytes for argument in arguments)))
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


def _sampler(
    function: Callable[..., object], inputs: Sequence[Arguments], graphs: bool
) -> Callable[[], float]:
    """A function that runs one burst, and gives the seconds of a call in it."""
    once = functools.partial(function, *inputs[0])
    once()  # compiles, loads and picks algorithms, none of which a capture allows
    torch.cuda.synchronize()
    estimate = min(seconds_of(once) for _ in range(2))
    turns = math.ceil(max(3, min(100, round(BURST_SECONDS / estimate))) / len(inputs))

    def burst() -> None:
        for arguments in turns * list(inputs):
            function(*arguments)

    def behind_a_call() -> float:
        once()  # keeps the GPU busy while the host gets ahead
        return seconds_of(burst) / (turns * len(inputs))

    if not graphs:
        return behind_a_call
    replay = captured(burst)
    return lambda: seconds_of(replay) / (turns * len(inputs))


def median_seconds(
    functions: Sequence[Callable[..., object]], inputs: Sequence[Arguments], graphs: bool, arithmetic: bool
) -> list[float]:
    """For one call of each function. The calls take the `inputs` in turn."""
    samplers = [_sampler(function, inputs, graphs) for function in functions]
    rest = REST_SECONDS if arithmetic else REST_SECONDS / 5
    return list(map(statistics.median, samples_in_turn(samplers, ROUNDS, rest)))
