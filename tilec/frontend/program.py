"""A loaded file. Loading parses it and reads its declarations; only `build` needs xDSL."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from tilec.abi.signature import Constant, Declaration, Signature
from tilec.errors import ArgumentError, CompileError, Error, Place
from tilec.frontend import limits
from tilec.frontend.source import checked_text, read_source
from tilec.frontend.suggestions import suggest
from tilec.system.recursion import room_to_recurse

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

# Lowering recurses through the syntax tree, and programs within the limits pass Python's usual 1,000 frames.
_FRAMES = 8_000


class Program:
    declarations: dict[str, Declaration]  # the kernels defined in this file, in order
    functions: tuple[str, ...]  # the fns that it defines or imports
    sources: dict[str, str]  # the text of this file and of its imports, by the names in places

    def __init__(self, text: str, file: str, imported: Mapping[str, str] | None = None) -> None:
        """`imported` holds the text of files that were read before."""
        from tilec.frontend import tree
        from tilec.frontend.declarations import declare
        from tilec.frontend.files import Loader  # imports lark, which a warm start does without

        loader = Loader(imported)
        self.sources = loader.sources
        with self._reporting(Place(file, 1)):
            self._file = loader.load(file, text)
            own = (found.node for found in self._file.names.values() if found.file is self._file)
            self._kernels = {node.name: node for node in own if isinstance(node, tree.Kernel)}
            self.functions = tuple(
                name for name, x in self._file.names.items() if isinstance(x.node, tree.Fn)
            )
            self.declarations = {name: declare(node, self._file) for name, node in self._kernels.items()}

    def build(self, kernel: str, constants: Mapping[str, Constant]) -> tuple[ModuleOp, Signature]:
        """A fresh module with the kernel's function. `constants` set compile-time parameters and tunes."""
        from tilec.frontend.lowering.module import build_module

        if kernel not in self._kernels:
            hint = suggest(kernel, self._kernels, habits=False)
            raise ArgumentError(f"{self._file.name} has no kernel `{kernel}`", hint=hint)
        declaration = self.declarations[kernel]
        with self._reporting(declaration.place):
            return build_module(self._kernels[kernel], self._file, declaration, constants)

    @contextlib.contextmanager
    def _reporting(self, place: Place) -> Iterator[None]:
        """Gives errors their source lines, and the work inside room to recurse."""
        with room_to_recurse(_FRAMES):
            try:
                yield
            except RecursionError:
                error = CompileError(f"expressions, blocks and calls together are {limits.TOO_DEEP}", place)
                raise self._with_source_line(error) from None
            except Error as error:
                self._with_source_line(error)
                raise

    def _with_source_line(self, error: Error) -> Error:
        if error.place and error.place.file in self.sources:
            lines = self.sources[error.place.file].split("\n")
            error.source_line = lines[min(error.place.line, len(lines)) - 1]
        return error


def load_file(path: str | os.PathLike[str]) -> Program:
    file = os.fsdecode(path)
    return Program(read_source(file), file)


def load_source(source: str, file: str = "<string>") -> Program:
    return Program(checked_text(source, file), file)
