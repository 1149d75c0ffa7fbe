"""What `tilec opt` needs of xDSL, with xDSL's exceptions turned into errors that point into the text."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Iterator

import click
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.parser import Parser
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException, ParseError

from tilec.cli.compile import MODULE_SEPARATOR
from tilec.dialects import new_context
from tilec.dialects.syntax import place_of
from tilec.errors import CompileError, Error, Place
from tilec.runtime.arguments import suggestion


def describe_passes() -> str:
    from tilec.passes.pipeline import PASSES

    lines = []
    for name, kind in PASSES.items():
        # A class with no docstring of its own gets its signature as one from `dataclass`.
        own = kind.__doc__ if kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}(") else None
        summary = inspect.cleandoc(own or sys.modules[kind.__module__].__doc__ or "").split("\n\n")[0]
        options = ", ".join(field.name for field in dataclasses.fields(kind) if field.init)
        lines.append(f"{name:<22}{' '.join(summary.split())}" + f" Options: {options}." * bool(options))
    return "\n".join(lines)


def parse_passes(text: str) -> list[ModulePass]:
    from tilec.passes.pipeline import PASSES

    try:
        specs = list(parse_pipeline(text))
        for spec in specs:
            if spec.name not in PASSES:
                raise ValueError(f"there is no pass `{spec.name}`; {suggestion(spec.name, PASSES)}")
        return [PASSES[spec.name].from_spec(spec) for spec in specs]
    except (ArgSpecParseError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="-p") from None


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
        parser = None
        try:
            parser = _RecordingParser(self._text, self._file, self._starts)
            module = parser.parse_module(allow_implicit_module=True)
        except ParseError as error:
            raise self._error_at(error.span.start, error.msg) from None
        except Exception as error:  # constructors meet unchecked text here, and refuse it in their own ways
            start = parser.latest_start if parser else 0
            raise self._error_at(start, f"cannot parse this operation: {_reason(error)}") from None
        self._verify(module, "")
        return module

    def apply(self, module_pass: ModulePass, module: ModuleOp) -> None:
        try:
            module_pass.apply(new_context(), module)
        except Error:
            raise
        except Exception as error:  # well-formed IR can still be of a stage that the pass does not expect
            raise CompileError(
                f"the pass {module_pass.name} failed on {self._file}: {_reason(error)}",
                hint="a pass expects what the earlier ones leave: see `tilec compile --print-after-all`",
            ) from None
        self._verify(module, f"after {module_pass.name}: ")

    def _verify(self, module: ModuleOp, when: str) -> None:
        if _problem_of(module) is None:
            return
        # Inner operations come first, so the first that fails is to blame.
        for op in module.walk(region_first=True):
            if (problem := _problem_of(op)) is not None:
                message = f"{when}{op.name}: {problem}"
                around: Operation | None = op
                while around is not None and around not in self._starts:
                    around = around.parent_op()
                raise (
                    self._error_at(self._starts[around], message)
                    if around
                    else CompileError(message, place_of(op))
                )

    def _error_at(self, position: int, message: str) -> CompileError:
        before = self._text[:position].split("\n")
        error = CompileError(message, Place(self._file, len(before), len(before[-1]) + 1))
        error.source_line = self._text.split("\n")[len(before) - 1]
        return error


def _problem_of(op: Operation) -> str | None:
    try:
        op.verify()
    except Exception as error:  # a verifier may trip over one fault while it looks for another
        return _reason(error)
    return None


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, DiagnosticException) else f"{type(error).__name__}: {error}"
