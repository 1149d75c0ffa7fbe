"""A line on the terminal that follows a long simulation or search."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import click

_QUIET_SECONDS = 0.5  # a run shorter than this shows nothing
_BAR_WIDTH = 30
_ERASE_LINE = "\r\x1b[K"


@contextlib.contextmanager
def progress_line(
    verb: str = "simulating", unit: str = "blocks"
) -> Iterator[Callable[[str, int, int], None] | None]:
    """Gives a kernel's `progress` callback, or None where standard error is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    next_update = time.monotonic() + _QUIET_SECONDS

    def show(name: str, done: int, total: int) -> None:
        nonlocal next_update
        if time.monotonic() >= next_update:
            next_update = time.monotonic() + 0.1
            bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, ".")
            click.echo(f"{_ERASE_LINE}{verb} {name} [{bar}] {done}/{total} {unit}", nl=False, err=True)

    try:
        yield show
    finally:
        click.echo(_ERASE_LINE, nl=False, err=True)
