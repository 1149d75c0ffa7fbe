"""From the bytes of a file, however an editor saved them, to text with plain newlines."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Collection

from tilec.errors import CompileError, Place
from tilec.frontend import limits
from tilec.system.files import plain_lines, text_of

# Starts the name of a file in an installed package, which is then the same in every environment.
PACKAGES = "<packages>"


def is_ir(file: str) -> bool:
    return file.endswith(".mlir")


def path_of(file: str) -> str:
    """Where the file of this name is. A package is found without running any of its code."""
    root, *parts = file.split(os.sep)
    if root != PACKAGES or len(parts) < 2 or not parts[0].isidentifier():
        return file
    try:
        spec = importlib.util.find_spec(parts[0])
    except (ImportError, ValueError):
        return file
    paths = (os.path.join(folder, *parts[1:]) for folder in (spec and spec.submodule_search_locations) or ())
    return next(filter(os.path.exists, paths), file)


def may_hide_a_package(files: Collection[str]) -> bool:
    """Whether a folder beside one of the files now has what some were imported from a package for."""
    installed = [file.removeprefix(PACKAGES + os.sep) for file in files if file.startswith(PACKAGES)]
    folders = {os.path.dirname(file) for file in files if not file.startswith("<")}
    return any(os.path.exists(os.path.join(folder, file)) for folder in folders for file in installed)


def read_source(file: str, wanted_at: Place | None = None) -> str:
    try:
        with open(path_of(file), "rb") as stream:
            data = stream.read((limits.IR_BYTES if is_ir(file) else limits.SOURCE_BYTES) + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise CompileError(f"cannot read {file}: {reason}", wanted_at) from None
    check_length(len(data), file)
    return text_of(data, errors="replace")  # a stray byte does no harm in a comment, and is an error in code


def checked_text(source: str, file: str) -> str:
    """What `read_source` would make of a file that held this."""
    check_length(len(source.encode(errors="replace")), file)
    return plain_lines(source)


def check_length(length: int, file: str) -> None:
    if is_ir(file):
        if length > limits.IR_BYTES:
            raise CompileError("the IR is longer than 64 MiB, which is the limit", Place(file, 1))
    elif length > limits.SOURCE_BYTES:
        message = "the source is longer than 1 MiB, which is the limit"
        raise CompileError(message, Place(file, 1), "split it into files, and use `from other import name`")
