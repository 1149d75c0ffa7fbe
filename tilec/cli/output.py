"""Writes a command's result whole, or not at all."""

from __future__ import annotations

from pathlib import Path

import click

from tilec.errors import Error
from tilec.files import replace_file


def is_standard_output(path: Path | None) -> bool:
    return path is None or str(path) == "-"


def write_output(path: Path | None, contents: bytes) -> None:
    if path is None or is_standard_output(path):
        click.echo(contents, nl=False)
        return
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            path.write_bytes(contents)
        else:
            replace_file(path.resolve(), contents)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
