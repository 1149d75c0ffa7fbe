"""Writes a command's result whole, or not at all."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import tempfile
from collections.abc import Mapping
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


def write_together(files: Mapping[Path, bytes]) -> None:
    """All the files or none: each is drafted beside its place, and a failed move undoes the earlier ones."""
    path = None
    try:
        with contextlib.ExitStack() as folders, contextlib.ExitStack() as undo:
            drafts = {}
            for path, contents in files.items():
                real = Path(os.path.realpath(path))
                if real.exists() and not real.is_file():
                    raise OSError(errno.EINVAL, "it is not a plain file")
                folder = folders.enter_context(tempfile.TemporaryDirectory(prefix=".tilec-", dir=real.parent))
                draft = Path(folder, "new")
                replace_file(draft, contents)
                if real.exists():
                    shutil.copy2(real, draft.with_name("old"))
                    shutil.copymode(real, draft)
                drafts[path] = draft, real
            for path in files:
                draft, real = drafts[path]
                draft.replace(real)
                old = draft.with_name("old")
                undo.callback(functools.partial(old.replace, real) if old.exists() else real.unlink)
            undo.pop_all()
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
