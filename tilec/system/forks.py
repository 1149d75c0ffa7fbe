"""Makes a fork wait until no other thread is compiling.

The child has none of those threads, but would inherit their locks, among them Python's own on each module
that they are importing.
"""

from __future__ import annotations

import contextlib
import logging  # noqa: F401  Its handler takes a lock that compiles need; ours must run first.
import os
import threading
from collections.abc import Iterator

_PATIENCE_SECONDS = 10  # a user's pass may be waiting for the thread that forks

_changed = threading.Condition()
_busy: list[int] = []  # threads, each as often as it has entered
_forking: list[int] = []


@contextlib.contextmanager
def holding_off_forks() -> Iterator[None]:
    thread = threading.get_ident()
    with _changed:
        _changed.wait_for(lambda: not _forking or thread in _busy)
        _busy.append(thread)
    try:
        yield
    finally:
        with _changed:
            _busy.remove(thread)
            _changed.notify_all()


def _before_fork() -> None:
    thread = threading.get_ident()
    _changed.acquire()
    _forking.append(thread)
    try:
        _changed.wait_for(lambda: set(_busy) <= {thread}, _PATIENCE_SECONDS)
    finally:
        _forking.remove(thread)
        _changed.notify_all()


def _in_child() -> None:
    _busy[:] = [thread for thread in _busy if thread == threading.get_ident()]
    _forking.clear()
    _changed.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_changed.release, after_in_child=_in_child)
