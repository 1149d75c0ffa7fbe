"""Every error that a user can cause. All classes here are public."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple


class Place(NamedTuple):
    """A position in a source file; lines and columns count from 1."""

    file: str
    line: int
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class Error(Exception):
    """The base of tilec's errors: a message and, where they exist, a place and a remedy."""

    kind: ClassVar[str] = "other"  # for hosts that pass errors on as data

    def __init__(self, message: str, place: Place | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.place = place
        self.hint = hint
        self.source_line: str | None = None  # filled in by whoever holds the source text

    @property
    def file(self) -> str | None:
        return self.place.file if self.place else None

    @property
    def line(self) -> int | None:
        return self.place.line if self.place else None

    @property
    def column(self) -> int | None:
        return self.place.column if self.place else None

    def as_dict(self) -> dict[str, str | int | None]:
        """The error as JSON can hold it."""
        names = ("kind", "message", "file", "line", "column", "source_line", "hint")
        return {name: getattr(self, name) for name in names}

    def __reduce__(self) -> tuple[Any, ...]:
        # Not by way of `__init__`, whose parameters differ among subclasses.
        return _blank_error, (type(self), self.args), vars(self)

    def __str__(self) -> str:
        lines = [f"{self.place}: error: {self.message}" if self.place else f"error: {self.message}"]
        if self.place and self.source_line is not None:
            before = self.source_line[: self.place.column - 1]
            lines += [self.source_line.expandtabs(), " " * len(before.expandtabs()) + "^"]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


def _blank_error(kind: type[Error], arguments: tuple[object, ...]) -> Error:
    error = kind.__new__(kind)
    error.args = arguments
    return error


def explained(problem: str, place: Place, reason: Exception) -> Error:
    """A new error for what follows from `reason`, which keeps its class, its hint and any place."""
    if not isinstance(reason, Error):
        error = Error(f"{problem}, by a fault of tilec's: {reason!r}", place)
        error.__cause__ = reason
        return error
    error = copy.copy(reason)
    error.message, error.place = f"{problem}: {reason.message}", reason.place or place
    error.args = (error.message,)
    return error


class CompileError(Error):
    """The program is wrong, or past a limit."""

    kind = "compile"


class ArgumentError(Error):
    """The arguments of a call do not fit the kernel."""

    kind = "argument"


class DeviceError(Error):
    """The driver, the GPU or the assembler is missing or has failed."""

    kind = "device"


class ExecutionError(Error):
    """A run went wrong: a race, a deadlock, an access out of bounds, a failed `assert`."""

    kind = "execution"


class TileWarning(UserWarning):
    """The program compiles, but probably not to what its author wants."""

    def __init__(self, message: str = "") -> None:
        super().__init__(message)
        if (noted := _NOTED.get()) is not None:
            noted.append(message)


_NOTED: ContextVar[list[str] | None] = ContextVar("noted warnings", default=None)


@contextlib.contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Lists this thread's TileWarnings, whatever the filters make of them.

    `warnings.catch_warnings` would do that by changing the filters of every thread.
    """
    noted: list[str] = []
    token = _NOTED.set(noted)
    try:
        yield noted
    finally:
        _NOTED.reset(token)
