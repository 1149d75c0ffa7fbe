"""The GPU timer of `bench`, `tune` and the benchmarks: events around work on a stream, sampled in turn.

It uses the thread's current context.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tilec.runtime.driver import _call, _cuda

T = TypeVar("T")


@contextlib.contextmanager
def _owned(handle: Any, destroy: str) -> Iterator[Any]:
    try:
        yield handle
    finally:
        getattr(_cuda(), destroy)(handle)  # after a fault this fails too, and must not hide the fault


def wait_for_all_streams() -> None:
    _call("cuCtxSynchronize", doing="waiting for the GPU")


def device_seconds(stream: int, enqueue: Callable[[], object]) -> float:
    """The device's time for what the function puts on the stream."""
    with (
        _owned(_call("cuEventCreate", 0), "cuEventDestroy") as start,
        _owned(_call("cuEventCreate", 0), "cuEventDestroy") as end,
    ):
        _call("cuEventRecord", start, stream)
        enqueue()
        _call("cuEventRecord", end, stream)
        _call("cuEventSynchronize", end, doing="running the kernel")
        return _call("cuEventElapsedTime", start, end) / 1000


def samples_in_turn(samplers: Sequence[Callable[[], T]], rounds: int, rest_seconds: float) -> list[list[T]]:
    """Those of each sampler, taken forwards and backwards in alternate rounds, with a rest before each.

    A card that works without pause lowers its clock, and whoever ran last would lose.
    """
    taken: list[tuple[Callable[[], T], list[T]]] = [(sample, []) for sample in samplers]
    for number in range(rounds):
        for sample, samples in reversed(taken) if number % 2 else taken:
            time.sleep(rest_seconds)
            samples.append(sample())
    return [samples for _, samples in taken]


class PrivateStream:
    """It waits for no other, so that a capture does not disturb the rest of the process."""

    def __init__(self, lifetime: contextlib.ExitStack) -> None:
        flags = _cuda().CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self._stream = lifetime.enter_context(_owned(_call("cuStreamCreate", flags), "cuStreamDestroy"))
        self.handle = int(self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            _call("cuMemcpyDtoDAsync", target, source, size, self._stream)

    def fill(self, address: int, size: int, byte: int) -> None:
        if size:
            _call("cuMemsetD8Async", address, byte, size, self._stream)

    @contextlib.contextmanager
    def captured(self, enqueue: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Gives a function that enqueues the same launches as one graph, with no gaps for the host."""
        mode = _cuda().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _call("cuStreamBeginCapture", self._stream, mode)
        try:
            enqueue()
        except BaseException:
            _cuda().cuStreamEndCapture(self._stream)
            raise
        with _owned(_call("cuStreamEndCapture", self._stream), "cuGraphDestroy") as graph:
            executable = _call("cuGraphInstantiate", graph, 0)
        with _owned(executable, "cuGraphExecDestroy"):
            yield lambda: _call("cuGraphLaunch", executable, self._stream)
