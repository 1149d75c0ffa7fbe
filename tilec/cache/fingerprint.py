"""What stands for the compiler in a key: tilec's own files, and the versions of what it runs on."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import sys

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_SOURCE_SUFFIXES = (".py", ".tile", ".lark")
_DEPENDENCIES = ("xdsl", "lark", "networkx", "numpy", "ml_dtypes")


@functools.cache
def of_compiler() -> tuple[object, ...]:
    return _own_files(len(sys.modules)), sys.version_info[:2], _dependencies()


def is_current() -> bool:
    """False once tilec was edited under this process, which may since have imported part of the new code."""
    return of_compiler()[0] == _own_files(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _own_files(modules_imported: int) -> str:
    """A few milliseconds' work, which is done again only when more has been imported."""
    digest = hashlib.sha256()
    for folder, subfolders, names in os.walk(PACKAGE, onerror=_raise):
        subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
        for name in sorted(names):
            if name.endswith(_SOURCE_SUFFIXES) and not name.startswith("."):
                path = os.path.join(folder, name)
                with open(path, "rb", buffering=0) as file:
                    contents = file.read()
                digest.update(os.fsencode(f"{path.removeprefix(PACKAGE)} {len(contents)}\n") + contents)
    return digest.hexdigest()


def _raise(error: OSError) -> None:
    raise error  # from a zip file, say: with no fingerprint there is no cache


def _dependencies() -> list[str]:
    """The names of their `.dist-info` folders, which hold the versions. `importlib.metadata` is slow."""
    specs = [importlib.util.find_spec(name) for name in _DEPENDENCIES]
    sites = {os.path.dirname(os.path.dirname(spec.origin)) for spec in specs if spec and spec.origin}
    prefixes = tuple(f"{name}-" for name in _DEPENDENCIES)
    return sorted(name for site in sites for name in os.listdir(site) if name.lower().startswith(prefixes))
