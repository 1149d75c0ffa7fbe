"""Replaces a file whole, or not at all."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

DRAFT_PREFIX = ".tilec-"


def replace_file(path: Path, contents: bytes, durable: bool = True) -> None:
    """Unless it is `durable`, a loss of power may leave the file damaged."""
    draft = path.with_name(DRAFT_PREFIX + os.urandom(8).hex())
    try:
        with draft.open("xb") as file:
            file.write(contents)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            draft.chmod(stat.S_IMODE(path.stat().st_mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
