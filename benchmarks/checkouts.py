"""Compiles with another checkout of tilec, such as the last release, for this one's runtime to launch."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from tilec import Kernel, errors
from tilec.abi import plan

ROOT = Path(__file__).resolve().parent.parent
_modules_of: dict[str, dict[str, ModuleType]] = {}


def _take_out_tilec() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "tilec"}


@contextlib.contextmanager
def _tilec_of(tree: str) -> Iterator[ModuleType]:
    if not Path(tree, "tilec", "__init__.py").is_file():
        raise FileNotFoundError(f"{tree} is no checkout of tilec")
    ours = _take_out_tilec()
    sys.modules.update(_modules_of.get(tree, {}))
    sys.path.insert(0, tree)
    try:
        yield importlib.import_module("tilec")
    finally:
        sys.path.remove(tree)
        _modules_of[tree] = _take_out_tilec()
        sys.modules.update(ours)


def _in_our_classes(value: Any) -> Any:
    """By the names of classes and fields. One that we lack is an error."""
    if dataclasses.is_dataclass(value):
        kind = getattr(plan, type(value).__name__)
        return kind(**{f.name: _in_our_classes(getattr(value, f.name)) for f in dataclasses.fields(value)})
    if type(value).__name__ == errors.Place.__name__:
        return errors.Place(*value)
    return tuple(map(_in_our_classes, value)) if isinstance(value, tuple) else value


def compile_with(
    tree: Path | str, kernel: Kernel, positional: Sequence[object], keywords: Mapping[str, object]
) -> plan.Compiled:
    """Through the other's public interface alone, from its own copy of the kernel's file if it has one."""
    program, tree = kernel.kernel_cache.program, Path(tree).resolve()
    file = Path(program.file)
    copy = tree / file.relative_to(ROOT) if file.is_relative_to(ROOT) else None
    with _tilec_of(str(tree)) as other:
        if copy and copy.is_file():
            library = other.load(copy)
        else:
            library = other.loads(program.sources[program.file], program.file)
        theirs = library[kernel.name].using(tuning=False, target=kernel.options.target)
        return _in_our_classes(theirs.compile(*positional, **keywords))
