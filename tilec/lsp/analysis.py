"""Runs the frontend on a buffer, as `tilec compile` would on its file, and keeps what it found."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tilec.errors import CompileError, Error, Place, noting_warnings
from tilec.frontend import tree
from tilec.frontend.files import File, Loader
from tilec.frontend.lowering.values import Value
from tilec.frontend.lowering.watching import Seen, watching
from tilec.frontend.program import Program
from tilec.frontend.source import checked_text, path_of
from tilec.lsp.text import Text
from tilec.system.files import plain_lines

_MOST_REPAIRS = 4


class Problem(NamedTuple):
    message: str
    place: Place  # in the buffer
    origin: Place | None = None  # where the compiler points, if that is in another file
    is_warning: bool = False


@dataclass
class Analysis:
    text: Text
    file: File  # without the lines that do not parse
    sources: Mapping[str, str] = field(default_factory=dict)  # of the buffer and its imports
    problems: list[Problem] = field(default_factory=list)
    is_whole: bool = True  # whether no line had to be left out
    # By the place and the class of an expression, or by a block's place and the name of a variable.
    values: dict[tuple[Place, type | str], list[Value]] = field(default_factory=lambda: defaultdict(list))

    def report(self, message: str, place: Place | None, otherwise: Place, is_warning: bool = False) -> Place:
        """What is wrong in another file is shown at the call that leads there, or else at `otherwise`."""
        origin = None
        if place is None or place.file != self.text.file:
            call = re.search(rf"used at {re.escape(self.text.file)}:(\d+):(\d+)", message)
            origin, place = place, Place(self.text.file, int(call[1]), int(call[2])) if call else otherwise
            message = f"{origin}: {message}" if origin else message
        if (problem := Problem(message, place, origin, is_warning)) not in self.problems:
            self.problems.append(problem)
        return place


def analyze(name: str, buffers: Mapping[str, str]) -> Analysis:
    """`buffers` has the text of the open files, `name` among them, which counts before what is saved."""
    analysis = Analysis(Text(name, buffers[name]), File(name))
    lines = list(analysis.text.lines)
    for _ in range(_MOST_REPAIRS + 1):
        try:
            analysis.file, analysis.sources = _load(name, checked_text("\n".join(lines), name), buffers)
            program = Program(analysis.sources[name], name, analysis.sources)
        except Error as error:
            # Only the first is reported, but the rest of the text must still answer while a line is typed.
            reporter = analysis if analysis.is_whole else Analysis(analysis.text, analysis.file)
            place = reporter.report(_words_of(error), error.place, _import_of(error, analysis.text))
            analysis.is_whole = False
            _leave_out(lines, min(place.line, len(lines)) - 1)
        else:
            for kernel in program.declarations:
                _build(analysis, program, kernel)
            break
    return analysis


def _load(name: str, text: str, buffers: Mapping[str, str]) -> tuple[File, dict[str, str]]:
    known = {other: plain_lines(source) for other, source in buffers.items()}
    by_path = {os.path.realpath(other): source for other, source in known.items() if other != name}
    while True:
        loader, failure = Loader(known), None
        try:
            file = loader.load(name, text)
        except CompileError as error:
            file, failure = File(name), error
        # An import may reach an open file by another name, as through `..` or a link.
        read = {other: os.path.realpath(path_of(other)) for other in loader.sources.keys() - known.keys()}
        if aliases := {other: by_path[path] for other, path in read.items() if path in by_path}:
            known |= aliases
        elif failure:
            raise failure
        else:
            return file, loader.sources


def _words_of(error: Error) -> str:
    return f"{error.message}\nhint: {error.hint}" if error.hint else error.message


def _import_of(error: Error, text: Text) -> Place:
    """The line that imports the error's file; or the first import, if it came by way of another file."""
    stem = os.path.basename(error.file or "").removesuffix(".tile")
    imports = [
        (found[1].rpartition(".")[2] != stem, Place(text.file, number, found.start(1) + 1))
        for number, line in enumerate(text.lines, 1)
        if (found := re.match(r"\s*from\s+([\w.]+)", line))
    ]
    return min(imports)[1] if imports else Place(text.file, 1)


def _leave_out(lines: list[str], index: int) -> None:
    """Puts a line that means nothing in its stead, and that opens a block if one follows."""

    def indent(line: str) -> str:
        return line[: len(line) - len(line.lstrip())]

    code = [(number, indent(line)) for number, line in enumerate(lines) if line.strip()[:1] not in ("", "#")]
    own, following = indent(lines[index]), next((blanks for number, blanks in code if number > index), "")
    opens = len(following) > len(own)
    if code and len(own) > len(code[0][1]):
        lines[index] = own + ("if True:" if opens else "pass")
    else:
        lines[index] = f"{own}fn _line_{index}():" if opens else ""


def _build(analysis: Analysis, program: Program, kernel: str) -> None:
    reporter = analysis if analysis.is_whole else Analysis(analysis.text, analysis.file)
    home = program.declarations[kernel].place
    with watching() as seen, noting_warnings() as warnings:
        try:
            program.build(kernel, {})
        except Error as error:
            reporter.report(_words_of(error), error.place, home)
    for warning in warnings:
        found = re.fullmatch(r"(.*?):(\d+):(\d+): (.*)", warning, re.DOTALL)
        place = Place(found[1], int(found[2]), int(found[3])) if found else None
        reporter.report(found[4] if found else warning, place, home, is_warning=True)
    for item in seen:
        # A kernel's text shows its own defaults, not what its callers pass.
        if item.node.place.file == analysis.text.file and item.kernel in (None, kernel):
            _keep(analysis, item)


def _keep(analysis: Analysis, seen: Seen) -> None:
    node = seen.node
    if isinstance(node, tree.Name) and not node.name.isidentifier():  # the item that `for a, b in` unpacks
        return
    # In `a[i][j]` both subscripts have the place of `a`, and only the first is shown there.
    inner = (
        node.base
        if isinstance(node, tree.Subscript)
        else node.callee
        if isinstance(node, tree.Call)
        else None
    )
    if inner is None or isinstance(inner, tree.Name | tree.Attribute):
        analysis.values[node.place, seen.name or type(node)].append(seen.value)
