"""Finds passes by name: built in, installed under the entry point `tilec.passes`, or in a file."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import itertools
import linecache
import os
import sys
import traceback
from collections.abc import Iterator, Mapping

from xdsl.passes import ModulePass

from tilec.errors import ArgumentError, CompileError, Place
from tilec.passes.order import DEFAULT
from tilec.passes.verifying import reason_of
from tilec.system.files import text_of

ENTRY_POINTS = "tilec.passes"
BUILT_IN: Mapping[str, type[ModulePass]] = {kind.name: kind for kind in DEFAULT}

_module_numbers = itertools.count()


def installed_names() -> list[str]:
    return sorted(importlib.metadata.entry_points(group=ENTRY_POINTS).names - BUILT_IN.keys())


def pass_named(name: str) -> type[ModulePass] | None:
    """A built-in or installed pass. Only the package that has it is imported."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    entries = {e.value: e for e in importlib.metadata.entry_points(group=ENTRY_POINTS, name=name)}
    if len(entries) > 1:
        raise ArgumentError(
            f"several installed passes are named {name}: {', '.join(entries)}", hint="uninstall all but one"
        )
    for value, entry in entries.items():
        with _loading(f"the installed pass {name} ({value})", None):
            kind = entry.load()
        if not _is_pass(kind) or getattr(kind, "name", None) != name:
            raise ArgumentError(f"the entry point {name} = {value} is not a ModulePass class named {name}")
        return kind
    return None


def load_plugin(path: str | os.PathLike[str]) -> list[type[ModulePass]]:
    """Public. Runs a Python file, and gives the passes that it defines, in their order."""
    file, name = os.fspath(path), f"tilec_plugin_{next(_module_numbers)}"
    loader = importlib.machinery.SourceFileLoader(name, file)
    try:
        source = loader.get_data(file)
    except OSError as error:
        raise ArgumentError(f"cannot read {file}: {error.strerror}") from None
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look for it there
    with _loading(f"the plugin {file}", file), _importing_from(os.path.dirname(os.path.abspath(file))):
        # From the source each time: cached bytecode misses an edit that keeps the file's size and second.
        exec(compile(text_of(source, errors="replace"), file, "exec", dont_inherit=True), vars(module))
    own = [x for x in vars(module).values() if _is_pass(x) and x.__module__ == name]
    kinds = [kind for kind in dict.fromkeys(own) if _is_complete(kind, file)]
    if not kinds:
        raise ArgumentError(
            f"{file} defines no pass",
            hint="a pass is a subclass of xDSL's ModulePass, with `name` and `apply`",
        )
    return kinds


def _is_pass(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, ModulePass)


def _is_complete(kind: type[ModulePass], file: str) -> bool:
    """Only a base class may lack something: any other would be left out unnoticed."""
    lacks = sorted(kind.__abstractmethods__) + ["name"] * ("name" not in vars(kind))
    if lacks and not kind.__subclasses__():
        raise ArgumentError(f"the pass {kind.__name__} of {file} has no `{lacks[0]}`")
    return not lacks


@contextlib.contextmanager
def _importing_from(folder: str) -> Iterator[None]:
    """Last in the search, so that no file there hides an installed module."""
    usual = sys.path
    sys.path = [*usual, folder]
    try:
        yield
    finally:
        sys.path = usual


@contextlib.contextmanager
def _loading(what: str, file: str | None) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as cause:
        raise pointing_at(CompileError(f"cannot load {what}: {reason_of(cause)}"), cause, file) from cause


def file_of(step: ModulePass) -> str | None:
    code = getattr(inspect.unwrap(type(step).apply), "__code__", None)
    return code and code.co_filename


def pointing_at(error: CompileError, cause: BaseException, file: str | None) -> CompileError:
    """Gives the error the last line of this Python file that `cause` came through."""
    if isinstance(cause, SyntaxError) and cause.filename and cause.lineno:
        error.place = Place(cause.filename, cause.lineno, cause.offset or 1)
        error.source_line = (cause.text or "").rstrip() or None
        return error
    for frame in traceback.extract_tb(cause.__traceback__):
        if frame.filename == file and frame.lineno:
            error.place = Place(frame.filename, frame.lineno, (frame.colno or 0) + 1)
            error.source_line = linecache.getline(frame.filename, frame.lineno).rstrip() or None
    return error
