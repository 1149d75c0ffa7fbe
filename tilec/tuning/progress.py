"""A bar on the terminal that follows a search."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

Progress = Callable[[str, int, int], None]  # told the kernel's name, the candidates done, and those known
_WIDTH = 30
_ERASE_LINE = "\r\x1b[K"


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """It shows nothing where standard error is no terminal."""

    def write(text: str) -> None:
        if sys.stderr is not None and sys.stderr.isatty():
            print(_ERASE_LINE + text, end="", file=sys.stderr, flush=True)

    def show(kernel: str, done: int, known: int) -> None:
        bar = ("#" * (_WIDTH * done // known)).ljust(_WIDTH, ".")
        write(f"tuning {kernel} [{bar}] {done}/{known} candidates")

    try:
        yield show
    finally:
        write("")
