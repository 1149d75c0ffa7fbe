"""Ctrl-C for the `tilec` command, from its first import on. A program that imports tilec keeps its own."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

_interrupted = False


def abort_while_starting() -> None:
    """Python imports the package, and NumPy with it, before any of the command's own code runs."""
    # A shell starts a background job with the signal ignored.
    if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _abort)


def _is_the_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # as it is until the module is found
        return sys.orig_argv[-len(sys.argv)] in ("tilec", "-mtilec")
    return any(os.path.basename(script).removesuffix(".exe") == "tilec" for script in sys.argv[:1])


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """Inside, Ctrl-C raises KeyboardInterrupt, so that drafts are removed and workers ended."""
    if signal.getsignal(signal.SIGINT) is not _abort:
        yield
        return
    sys.unraisablehook = _unraisable
    try:
        try:
            signal.signal(signal.SIGINT, _interrupt)
            yield
        finally:
            signal.signal(signal.SIGINT, _abort)
    except (Exception, KeyboardInterrupt):
        if _interrupted:  # an import that is cut short may raise anything
            _abort()
        raise


def _interrupt(*_: object) -> None:
    global _interrupted
    _interrupted = True
    raise KeyboardInterrupt


def _abort(*_: object) -> None:
    """Ends at once, with click's words and status."""
    try:
        os.write(2, b"\nAborted!\n")
    finally:
        os._exit(1)


def _unraisable(details: sys.UnraisableHookArgs) -> None:
    """In a finalizer, Python would print the KeyboardInterrupt and carry on."""
    (_abort if _interrupted else sys.__unraisablehook__)(details)
