"""`%%tile`, for IPython. Each cell is a file of its own, which imports what it uses of the earlier ones."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from tilec.api.compile_cache import CachedProgram
from tilec.api.library import Kernels
from tilec.errors import ArgumentError, Error
from tilec.frontend import tree
from tilec.frontend.files import Loader
from tilec.frontend.lexer import tokenize
from tilec.frontend.parser import parse
from tilec.frontend.source import checked_text
from tilec.tuning.records import Records


class Cells:
    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._homes: dict[str, str] = {}  # the latest cell to define each name
        self._texts: dict[str, dict[str, str]] = {}  # for each cell, its text and that of the cells it needs

    def tile(self, line: str, cell: str) -> None:
        """Makes a variable of each kernel in the cell, which may use what earlier cells define.

        `%%tile --explain` also shows what the compiler decides for each.
        """
        if line.split() not in ([], ["--explain"]):
            raise UsageError(f"%%tile takes only --explain, not `{line.strip()}`")
        name = self._new_name()
        file, text = f"{name}.tile", "\n" + cell  # the first line was `%%tile`
        loader = Loader({file: text})
        with _without_traceback(loader.sources):
            text = checked_text(text, file)
            defined = [node.name for node in parse(text, file)]
            texts = self._with_imports(file, text)
            loader.sources |= texts
            loader.load(file, texts[file])  # reads the files that it imports as they are now
            kernels = Kernels(CachedProgram(texts[file], file, loader.sources), Records())
            for kernel in kernels:
                # Errors belong under this cell, but a `require` may be meant for other constants.
                with contextlib.suppress(ArgumentError):
                    kernels[kernel].kernel_cache.instance({})
            self._texts[name] = texts
            self._homes |= dict.fromkeys(defined, name)
            self._shell.push({kernel: kernels[kernel] for kernel in kernels})
            for kernel in kernels if line.split() else ():
                display(kernels[kernel].explain())

    def _new_name(self) -> str:
        """After the number in the cell's prompt."""
        number = len(self._shell.user_ns.get("In", ())) - 1
        names = (f"cell_{number}" + f"_{again}" * (again > 1) for again in itertools.count(1))
        return next(name for name in names if name not in self._texts)

    def _with_imports(self, file: str, text: str) -> dict[str, str]:
        """The imports go last, so that the lines keep their numbers."""
        nodes, tokens = parse(text, file), tokenize(text, file)
        used = {node.name for node in tree.walk(nodes) if isinstance(node, tree.Name)}
        wanted = sorted(used & self._homes.keys() - {node.name for node in nodes})
        first = tokens[0].place
        indent = text.split("\n")[first.line - 1][: first.column - 1]
        text += "".join(f"\n{indent}from {self._homes[name]} import {name}" for name in wanted)
        needed = (self._texts[self._homes[name]] for name in wanted)
        return {other: source for texts in needed for other, source in texts.items()} | {file: text}


@contextlib.contextmanager
def _without_traceback(sources: dict[str, str]) -> Iterator[None]:
    """The error has its place in the cell, and our own frames would bury that."""
    try:
        yield
    except Error as error:
        if error.place and error.source_line is None and error.place.file in sources:
            lines = sources[error.place.file].split("\n")
            error.source_line = lines[min(error.place.line, len(lines)) - 1]
        shown: Any = error
        shown._render_traceback_ = str(error).splitlines
        raise


def register(shell: Any) -> None:
    shell.magics_manager.register_function(Cells(shell).tile, "cell", "tile")
