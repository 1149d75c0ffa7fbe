"""Writes a command's result whole, or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
from pathlib import Path

import click

from tilec.errors import Error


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
            _replace(path.resolve(), contents)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _replace(path: Path, contents: bytes) -> None:
    draft = path.with_name(f".tilec-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
