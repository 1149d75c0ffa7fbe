"""Our xDSL dialects, and IR to text and back."""

from __future__ import annotations

import io

from xdsl.context import Context
from xdsl.dialects import builtin, func, scf
from xdsl.ir import Operation
from xdsl.parser import Parser
from xdsl.printer import Printer

from tilec.dialects.sm import SmDialect
from tilec.dialects.syntax import place_of
from tilec.dialects.tile import TileDialect
from tilec.errors import Place


def new_context() -> Context:
    context = Context()
    for dialect in (builtin.Builtin, func.Func, scf.Scf, TileDialect, SmDialect):
        context.load_dialect(dialect)
    return context


class _Printer(Printer):
    def print_string_literal(self, string: str) -> None:
        """xDSL would escape what is not ASCII, and then parse it back as bytes."""
        if string.isprintable() and '"' not in string and "\\" not in string:
            self.print_string(f'"{string}"')
        else:
            super().print_string_literal(string)

    def print_operation_type(self, op: Operation) -> None:
        """xDSL would print a location in the middle of an `scf.while`, where it cannot parse one."""
        if isinstance(op, scf.WhileOp):
            self.print_function_type(op.operand_types, op.result_types)
        else:
            super().print_operation_type(op)


def print_ir(op: Operation, locations: bool = False) -> str:
    text = io.StringIO()
    _Printer(text, print_debuginfo=locations).print_op(op)
    return text.getvalue() + "\n"


def print_ir_with_places(root: Operation) -> list[tuple[str, Place | None]]:
    """Each line of `print_ir`, and the place of the operation that starts on it."""
    text, starts = io.StringIO(), dict[int, Place | None]()

    class Noting(_Printer):
        def print_op(self, op: Operation) -> None:
            starts[text.tell()] = place_of(op)
            super().print_op(op)

    Noting(text).print_op(root)
    lines, offset = [], 0
    for line in text.getvalue().split("\n"):
        lines.append((line, starts.get(offset + len(line) - len(line.lstrip()))))
        offset += len(line) + 1
    return lines


def parse_ir(text: str, file: str = "<string>") -> builtin.ModuleOp:
    """Raises xDSL's ParseError."""
    return Parser(new_context(), text, file).parse_module()
