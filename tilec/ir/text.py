"""IR as text, with xDSL's exceptions turned into errors that point into the text."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError

from tilec.dialects import new_context
from tilec.dialects.syntax import place_of
from tilec.errors import CompileError, Place
from tilec.passes.pipeline import PASSES, PassError, Pipeline
from tilec.passes.tile.choose_config import NoConfigLeft
from tilec.passes.verifying import problem_in, reason_of

MODULE_SEPARATOR = "// -----\n"  # MLIR's custom


def split_modules(text: str, file: str) -> Iterator[ModuleText]:
    lines_before = 0
    for part in text.split("\n" + MODULE_SEPARATOR):
        yield ModuleText("\n" * lines_before + part, file)  # blank lines keep the numbering
        lines_before += part.count("\n") + 2


class _RecordingParser(Parser):
    """Remembers where in the text each operation starts."""

    def __init__(self, text: str, file: str, starts: dict[Operation, int]) -> None:
        super().__init__(new_context(), text, file)
        self._starts = starts
        self.latest_start = 0

    def parse_operation(self) -> Operation:
        start = self.latest_start = self.pos
        op = super().parse_operation()
        self._starts[op] = start
        return op


class ModuleText:
    def __init__(self, text: str, file: str) -> None:
        self._text, self._file = text, file
        self._starts: dict[Operation, int] = {}

    def parse(self) -> ModuleOp:
        if not self._text.strip():  # as when the command before a pipe has failed
            raise CompileError(f"expected IR in {self._file}, but found an empty text")
        parser = None
        try:
            parser = _RecordingParser(self._text, self._file, self._starts)
            module = parser.parse_module(allow_implicit_module=True)
        except ParseError as error:
            raise self._error_at(error.span.start, error.msg) from None
        except Exception as error:  # constructors meet unchecked text here, and refuse it in their own ways
            start = parser.latest_start if parser else 0
            raise self._error_at(start, f"cannot parse this operation: {reason_of(error)}") from None
        if problem := problem_in(module):
            raise self.error_in(problem.op, str(problem))
        return module

    def after(self, pipeline: Pipeline) -> ModuleOp:
        module = self.parse()
        try:
            pipeline.run(module)
        except NoConfigLeft:
            raise CompileError(
                f"a stage of {self._file} has no configuration of the rank asked for"
            ) from None
        except PassError as error:
            if error.__cause__ is None and (problem := problem_in(module)):
                raise self.error_in(problem.op, error.message) from None
            # Valid IR can still be of a stage that a built-in pass does not expect.
            if error.culprit.partition("#")[0] in PASSES:
                error.place = error.source_line = None
                error.hint = (
                    "a pass expects what the earlier ones leave: see `tilec compile --print-after-all`"
                )
            raise
        return module

    def place_of(self, op: Operation) -> Place | None:
        """Where in the text it starts, or else the nearest operation around it."""
        around: Operation | None = op
        while around is not None and around not in self._starts:
            around = around.parent_op()
        return around and self._place_at(self._starts[around])

    def error_in(self, op: Operation, message: str) -> CompileError:
        place, origin = self.place_of(op), place_of(op)
        if place is None:
            return CompileError(message, origin)
        is_foreign = origin and origin.file != self._file
        return self._quoting(CompileError(message, place, f"it comes from {origin}" if is_foreign else None))

    def _error_at(self, position: int, message: str) -> CompileError:
        return self._quoting(CompileError(message, self._place_at(position)))

    def _quoting(self, error: CompileError) -> CompileError:
        error.source_line = self._text.split("\n")[(error.line or 1) - 1]
        return error

    @functools.cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(found.end() for found in re.finditer("\n", self._text))]

    def _place_at(self, position: int) -> Place:
        line = bisect.bisect_right(self._line_starts, position)
        return Place(self._file, line, position - self._line_starts[line - 1] + 1)
