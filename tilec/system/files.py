"""A file's bytes as text, and its replacement, whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from pathlib import Path

DRAFT_PREFIX = ".tilec-"


def text_of(contents: bytes, errors: str = "strict") -> str:
    """From UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return plain_lines(contents.decode(json.detect_encoding(contents), errors))


def plain_lines(text: str) -> str:
    """Drops the byte order mark and DOS's end-of-file mark, and makes every line end in `\\n`."""
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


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
