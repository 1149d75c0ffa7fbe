"""The disk cache: plain data, filed under all that it depends on. Whatever goes wrong is only a miss.

`encoding` turns values into JSON, `store` keeps the files, and `fingerprint` stands for the compiler itself.
"""

from __future__ import annotations

import hashlib
from typing import Any

from tilec.cache import fingerprint, store
from tilec.cache.encoding import decode, encode


def digest_of(value: object) -> str:
    return hashlib.sha256(encode(value)).hexdigest()


def _name_of(key: object) -> str:
    return digest_of((fingerprint.of_compiler(), key))


def get(key: object) -> Any:
    """What was put under the key by a compiler like this one, or None."""
    try:
        payload = store.folder() and store.read(_name_of(key))
        return None if payload is None else decode(payload)
    except (OSError, ValueError):
        return None


def put(key: object, value: object) -> None:
    try:
        if store.folder() is not None and fingerprint.is_current():
            store.write(_name_of(key), encode(value))
    except (OSError, ValueError):
        pass  # the value is made again next time
