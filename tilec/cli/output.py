"""Writes a command's result whole or not at all, and never over what the command has read."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import click

from tilec.errors import Error
from tilec.system.files import DRAFT_PREFIX, replace_file

_INPUTS = "tilec.api.inputs"  # the key of their list in click's context


def is_standard_output(path: Path | None) -> bool:
    return path is None or str(path) == "-"


def protect(*files: str | Path | int) -> None:
    """Notes inputs of the running command, by path or by descriptor."""
    _inputs().extend(files)


def _inputs() -> list[str | Path | int]:
    context = click.get_current_context(silent=True)
    return context.meta.setdefault(_INPUTS, []) if context else []


def check_output(path: Path | None) -> None:
    """Raises what writing would. Long work calls it first, so that its result is not lost."""
    if path is None or is_standard_output(path):
        return
    with _writing(path):
        if _is_stream(path):
            return
        real = Path(os.path.realpath(path))
        # Plugins are among the modules, and so is whatever they import.
        modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        for file in (*_inputs(), *(modules if real.exists() else ())):
            if isinstance(file, str | Path | int) and _is_same(real, file):
                name = "the standard input" if isinstance(file, int) else file
                what = "an input" if name == str(path) else f"{name}, an input"
                raise Error(f"cannot write {path}: it is {what} of this command", hint="name another file")
        real.parent.stat()
        if not os.access(real.parent, os.W_OK) or (real.exists() and not os.access(real, os.W_OK)):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _is_stream(path: Path) -> bool:
    """A pipe or a device, which must not be replaced."""
    try:
        return not stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return False


def _is_same(real: Path, file: str | Path | int) -> bool:
    try:
        return os.path.samestat(real.stat(), os.stat(file))
    except OSError:  # tuning records, for one, need not exist yet
        return not isinstance(file, int) and os.path.realpath(file) == str(real)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def write_output(path: Path | None, contents: bytes) -> None:
    if path is None or is_standard_output(path):
        click.echo(contents, nl=False)
        return
    check_output(path)
    with _writing(path):
        # /dev/stdout may lead to a log that the shell appends to.
        if _is_stream(path) or _is_same(path, 1) or _is_same(path, 2):
            with path.open("ab") as stream:
                stream.write(contents)
        else:
            replace_file(Path(os.path.realpath(path)), contents)


def write_together(files: Mapping[Path, bytes]) -> None:
    """All the files or none: each is drafted beside its place, and a failed move undoes the earlier ones."""
    with contextlib.ExitStack() as folders, contextlib.ExitStack() as undo:
        drafts: dict[Path, tuple[Path, Path]] = {}
        for path, contents in files.items():
            check_output(path)
            with _writing(path):
                if _is_stream(path):
                    raise OSError(errno.EINVAL, "it is not a plain file")
                real = Path(os.path.realpath(path))
                for other in (other for other, (_, taken) in drafts.items() if taken == real):
                    raise OSError(errno.EINVAL, f"it is the same file as {other}")
                folder = tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=real.parent)
                draft = Path(folders.enter_context(folder), "new")
                replace_file(draft, contents)
                if real.exists():
                    shutil.copy2(real, draft.with_name("old"))
                    shutil.copymode(real, draft)
                drafts[path] = draft, real
        for path, (draft, real) in drafts.items():
            with _writing(path):
                draft.replace(real)
            old = draft.with_name("old")
            undo.callback(functools.partial(old.replace, real) if old.exists() else real.unlink)
        undo.pop_all()
