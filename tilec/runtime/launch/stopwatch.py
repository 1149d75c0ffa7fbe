"""What timing needs of the driver: a stream of its own, graphs and events. It runs under `activated`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tilec.runtime.driver import _call, _cuda


@contextlib.contextmanager
def _owned(handle: Any, destroy: str) -> Iterator[Any]:
    try:
        yield handle
    finally:
        getattr(_cuda(), destroy)(handle)  # after a fault this fails too, and must not hide the fault


def wait_for_all_streams() -> None:
    _call("cuCtxSynchronize", doing="waiting for the GPU")


class Stopwatch:
    """Its stream waits for no other, so that a capture does not disturb the rest of the process."""

    def __init__(self, lifetime: contextlib.ExitStack) -> None:
        flags = _cuda().CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self._stream = lifetime.enter_context(_owned(_call("cuStreamCreate", flags), "cuStreamDestroy"))
        self._start, self._end = (
            lifetime.enter_context(_owned(_call("cuEventCreate", 0), "cuEventDestroy")) for _ in range(2)
        )
        self.stream = int(self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            _call("cuMemcpyDtoDAsync", target, source, size, self._stream)

    def fill(self, address: int, size: int, byte: int) -> None:
        if size:
            _call("cuMemsetD8Async", address, byte, size, self._stream)

    def seconds(self, enqueue: Callable[[], None]) -> float:
        """The device's time for what the function puts on the stream."""
        _call("cuEventRecord", self._start, self._stream)
        enqueue()
        _call("cuEventRecord", self._end, self._stream)
        _call("cuEventSynchronize", self._end, doing="running the kernel")
        return _call("cuEventElapsedTime", self._start, self._end) / 1000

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
