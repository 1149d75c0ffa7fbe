"""Keeps a row that faults or hangs from stopping the others."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

Result = dict[str, Any]  # figures, or an "error"


def _work(measure_row: Callable[[str], Result], names: Sequence[str], results: Connection) -> None:
    for name in names:
        try:
            result = measure_row(name)
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        if "error" in result and context_is_lost():
            results.send(result | {"fatal": True})
            return
        results.send(result)


def context_is_lost() -> bool:
    try:
        if torch := sys.modules.get("torch"):
            torch.cuda.synchronize()
    except Exception:
        return True
    return False


@contextlib.contextmanager
def dying_after(seconds: float) -> Iterator[None]:
    """Ends this process if the block takes longer, even while it waits in the driver. 0 sets no limit."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def measure_apart(
    measure_row: Callable[[str], Result], names: Sequence[str], patience: float, start_method: str = "spawn"
) -> Iterator[tuple[str, Result]]:
    """Rows run in a child process. A new one takes over after a fault or a hang, which spoil a process.

    A `fork` starts at once, but needs a parent that has not started CUDA.
    """
    context = multiprocessing.get_context(start_method)
    left = list(names)
    while left:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(measure_row, tuple(left), sender))
        child.start()
        sender.close()
        try:
            fatal = False
            while left and not fatal:
                result = _receive(receiver, patience)
                fatal = result.pop("fatal", False)
                yield left.pop(0), result
        finally:
            child.kill()
            child.join()


def _receive(receiver: Connection, patience: float) -> Result:
    try:
        return (
            receiver.recv()
            if receiver.poll(patience)
            else {"error": f"no end in {patience:g} s", "fatal": True}
        )
    except EOFError:
        return {"error": "the process died", "fatal": True}
