"""Room for the walks that recurse deeper than Python's usual 1,000 frames."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from tilec.system.forks import holding_off_forks

_lock = threading.RLock()  # the limit is the process's, so one thread could lower it under another


@contextlib.contextmanager
def room_to_recurse(frames: int) -> Iterator[None]:
    with holding_off_forks(), _lock:
        usual = sys.getrecursionlimit()
        sys.setrecursionlimit(max(usual, frames))
        try:
            yield
        finally:
            sys.setrecursionlimit(usual)
