"""Every error that a user can cause. All classes here are public."""

from __future__ import annotations

from typing import NamedTuple


class Place(NamedTuple):
    """A position in a source file; lines and columns count from 1."""

    file: str
    line: int
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class Error(Exception):
    """The base of tilec's errors: a message and, where they exist, a place and a remedy."""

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

    def __str__(self) -> str:
        lines = [f"{self.place}: error: {self.message}" if self.place else f"error: {self.message}"]
        if self.place and self.source_line is not None:
            before = self.source_line[: self.place.column - 1]
            lines += [self.source_line.expandtabs(), " " * len(before.expandtabs()) + "^"]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


class CompileError(Error):
    """The program is wrong, or past a limit."""


class ArgumentError(Error):
    """The arguments of a call do not fit the kernel."""


class DeviceError(Error):
    """The driver, the GPU or the assembler is missing or has failed."""


class ExecutionError(Error):
    """A run went wrong: a race, a deadlock, an access out of bounds, a failed `assert`."""


class TileWarning(UserWarning):
    """The program compiles, but probably not to what its author wants."""
