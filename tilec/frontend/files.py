"""Parsed files, with their imports resolved."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from tilec.errors import CompileError
from tilec.frontend import limits, tree
from tilec.frontend.parser import parse
from tilec.frontend.source import read_source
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

    def _import(self, node: tree.Import, importer: File) -> Defined:
        if importer.name.startswith("<"):
            hint = "save the source in a file beside it, and use `tilec.load`"
            raise CompileError(f"a string has no folder to find {node.module}.tile in", node.place, hint)
        name = os.path.join(os.path.dirname(importer.name), f"{node.module}.tile")
        file = self._files.get(os.path.realpath(name))
        if file in self._open:
            circle = " imports ".join(os.path.basename(f.name) for f in self._open[self._open.index(file) :])
            hint = "move what they share into a file of its own"
            raise CompileError(
                f"imports go in a circle: {circle} imports {node.module}.tile", node.place, hint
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
