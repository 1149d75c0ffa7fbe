"""Parsed files, with their imports resolved."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from tilec.errors import CompileError
from tilec.frontend import limits, tree
from tilec.frontend.parser import parse
from tilec.frontend.source import PACKAGES, path_of, read_source
from tilec.frontend.suggestions import suggest


@dataclass(eq=False)
class File:
    name: str
    names: dict[str, Defined] = field(default_factory=dict)  # its own definitions and those it imports


@dataclass(frozen=True)
class Defined:
    """A kernel, fn or const, with the file in which its free names are looked up."""

    node: tree.Definition
    file: File


class Loader:
    """Loads a file and those that it imports, each once. One that is in `sources` is not read again."""

    def __init__(self, sources: Mapping[str, str] | None = None) -> None:
        self.sources = dict(sources or {})
        self._files: dict[str, File] = {}  # by real path
        self._open: list[File] = []

    def load(self, name: str, text: str) -> File:
        self.sources[name] = text
        file = self._files[os.path.realpath(name)] = File(name)
        self._open.append(file)
        for node in parse(text, name):
            is_import = isinstance(node, tree.Import)
            file.names[node.name] = self._import(node, file) if is_import else Defined(node, file)
        return self._open.pop()

    def _find(self, node: tree.Import, importer: str) -> str:
        """The name of the file: in a folder beside or above the importer, or else in an installed package."""
        dotted = node.module.lstrip(".")
        dots, path = len(node.module) - len(dotted), os.path.join(*dotted.split(".")) + ".tile"
        nearby = os.path.join(os.path.dirname(importer), *[os.pardir] * (dots - 1), path)
        if importer.startswith(PACKAGES):
            nearby = os.path.normpath(nearby)
            if not os.path.dirname(nearby).startswith(PACKAGES + os.sep):
                raise CompileError(f"`{node.module}` leads out of the package", node.place)
        is_string = importer.startswith("<") and not importer.startswith(PACKAGES)
        names = [nearby] * (not is_string) + [os.path.join(PACKAGES, path)] * (not dots)
        for is_there in (self.sources.__contains__, lambda name: os.path.exists(path_of(name))):
            if found := next(filter(is_there, names), None):
                return found
        if is_string:
            hint = "save the source in a file beside it, and use `tilec.load`"
            raise CompileError(f"a string has no folder to find {path} in", node.place, hint)
        return nearby  # reading it says what is wrong

    def _import(self, node: tree.Import, importer: File) -> Defined:
        name = self._find(node, importer.name)
        file = self._files.get(os.path.realpath(name))
        if file in self._open:
            circle = " imports ".join(os.path.basename(f.name) for f in self._open[self._open.index(file) :])
            hint = "move what they share into a file of its own"
            raise CompileError(
                f"imports go in a circle: {circle} imports {os.path.basename(name)}", node.place, hint
            )
        if len(self._open) > limits.NESTING:
            raise CompileError(f"imports are {limits.TOO_DEEP}", node.place)
        if name not in self.sources:
            self.sources[name] = read_source(name, node.place)
        file = file or self.load(name, self.sources[name])
        if node.original not in file.names:
            hint = suggest(node.original, file.names, habits=False)
            raise CompileError(f"{name} does not define `{node.original}`", node.place, hint)
        return file.names[node.original]
