"""The cache's folder: a file for each entry, which appears whole by a rename, so processes need no lock.

A file is HEADING, the SHA-256 of its name and payload, and the payload.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from tilec.errors import TileWarning
from tilec.system.files import DRAFT_PREFIX, replace_file

HEADING = b"tilec cache 1\n"
DEFAULT_LIMIT = 1 << 29
_SUFFIX = ".tilec"
_OUR_NAMES = re.compile(rf"[0-9a-f]{{64}}{re.escape(_SUFFIX)}|{re.escape(DRAFT_PREFIX)}[0-9a-f]{{16}}")
_BLOCK_BYTES = 4096  # what the least file takes of a disk
_DRAFT_SECONDS = 3600  # an older draft was left by a process that died
_HEADROOM = 16  # trimming frees this fraction of the limit, so that the folder is seldom listed

_room_left: dict[tuple[Path, int], int] = {}  # for a folder and a limit, the bytes to write before trimming


class StoredFile(NamedTuple):
    used_at: float
    bytes: int
    path: Path


def limit() -> int:
    text = os.environ.get("TILEC_CACHE_BYTES", "").strip()
    if re.fullmatch("[0-9]{1,20}", text):
        return int(text)
    if text:
        warnings.warn(
            f"TILEC_CACHE_BYTES is ignored: {text!r} is no number of bytes", TileWarning, stacklevel=1
        )
    return DEFAULT_LIMIT


def folder() -> Path | None:
    """None if there is to be no cache."""
    if not limit():
        return None
    if chosen := os.environ.get("TILEC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    caches = (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"))
    return next((Path(place, "tilec") for place in caches if os.path.isabs(place)), None)


def is_writable(home: Path) -> bool:
    nearest = next(place for place in (home, *home.absolute().parents) if os.path.exists(place))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _start_of(name: str, payload: bytes) -> bytes:
    return HEADING + hashlib.sha256(name.encode() + payload).digest()


def read(name: str) -> bytes | None:
    """None or an OSError, unless the entry is there and whole."""
    if (home := folder()) is None:
        return None
    path = home / (name + _SUFFIX)
    contents = path.read_bytes()
    payload = contents[len(_start_of("", b"")) :]
    if not contents.startswith(_start_of(name, payload)):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return payload


def write(name: str, payload: bytes) -> None:
    home, most, contents = folder(), limit(), _start_of(name, payload) + payload
    size = _on_disk(len(contents))
    if home is None or size > most:
        return
    home.mkdir(parents=True, exist_ok=True)
    if _room_left.get((home, most), 0) < size:
        _room_left[home, most] = max(most // _HEADROOM, size)
        _trim(home, most - _room_left[home, most])
    _room_left[home, most] -= size
    replace_file(home / (name + _SUFFIX), contents, durable=False)


def files_in(home: Path) -> list[StoredFile]:
    """Ours alone: the folder may hold the user's files too."""
    found = []
    with contextlib.suppress(OSError), os.scandir(home) as entries:
        for entry in entries:
            if _OUR_NAMES.fullmatch(entry.name):
                with contextlib.suppress(OSError):  # another process has just removed it
                    status = entry.stat()
                    found.append(StoredFile(status.st_mtime, _on_disk(status.st_size), Path(entry.path)))
    return found


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _trim(home: Path, most: int) -> None:
    """Keeps the entries that were used last."""
    total = 0
    for file in sorted(files_in(home), reverse=True):
        if file.path.suffix == _SUFFIX:
            total += file.bytes
            is_spare = total > most
        else:
            is_spare = time.time() - file.used_at > _DRAFT_SECONDS
        if is_spare:
            with contextlib.suppress(OSError):
                file.path.unlink()
