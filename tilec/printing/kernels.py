"""A file: its kernels with their parameters, and the fns and constants that they need."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from tilec import dtypes
from tilec.abi.signature import ScalarParameter, Signature, TensorParameter
from tilec.dialects.queries import kernels_in
from tilec.printing import statements as st
from tilec.printing import terms
from tilec.printing.structure import Structure, tensor_type
from tilec.printing.terms import BuiltIn, Term, text
from tilec.printing.writing import Writer

_WIDTH = 110


def print_kernels(kernels: Sequence[tuple[ModuleOp, Signature, str]]) -> str:
    """Each is a module that no pass has changed, its signature, and its docstring."""
    printed = [_Kernel(next(kernels_in(module)), signature, doc) for module, signature, doc in kernels]
    parameters = {
        name for kernel in printed for name in (kernel.signature.name, *kernel.signature.argument_names)
    }
    used = {name for kernel in printed for name in kernel.built_ins()}
    aliases = {name: _unused(f"{name}_", parameters) for name in sorted(used & parameters)}
    taken = parameters | used | set(aliases.values())
    fns: dict[tuple[str, ...], str] = {}  # equal ones are written once
    for fn in (fn for kernel in printed for fn in kernel.structure.fns):
        body = Writer(fn.body, used, aliases).lines(fn.parameters)
        lines = (f"({', '.join(x.name or '' for x in fn.parameters)}):", *body)
        fn.name.name = fns.setdefault(lines, _unused("combine", taken))
        taken.add(fn.name.name)
    parts = ["\n".join(f"const {alias} = {name}" for name, alias in aliases.items())] * bool(aliases)
    parts += [f"fn {name}" + "\n".join(lines) for lines, name in fns.items()]
    parts += ["\n".join(kernel.lines({*used, *fns.values()}, aliases)) for kernel in printed]
    return "\n\n".join(parts) + "\n"


def _unused(stem: str, taken: Collection[str]) -> str:
    return next(name for n in itertools.count(1) if (name := f"{stem}{n if n > 1 else ''}") not in taken)


class _Kernel:
    def __init__(self, function: func.FuncOp, signature: Signature, doc: str) -> None:
        self.signature, self._doc = signature, doc
        tensors = [p for p in signature.parameters if isinstance(p, TensorParameter)]
        self.structure = Structure(function, [p.name for p in tensors if p.access == "out"])
        self._parameters = []
        for parameter, argument in zip(signature.parameters, function.args):
            if isinstance(parameter, ScalarParameter):
                head = text(f"{parameter.name}: ", BuiltIn(parameter.dtype.name))
                default = None if parameter.default is None else _plain(parameter.default)
            else:
                access = f"{parameter.access} " * (parameter.access != "in")
                head = text(f"{access}{parameter.name}: ", tensor_type(argument))
                default = self.structure.fills.get(argument)
            self._parameters.append(head if default is None else text(head, " = ", default))
        # A size is declared by the dimensions that mention it.
        mentioned = {name for p in tensors for dimension in p.shape for name in dimension.symbols}
        self._parameters += [
            text(f"{name}: ", BuiltIn("i64")) for name in signature.sizes if name not in mentioned
        ]
        example = [
            text(f"{name} = ", _plain(x))
            for name, x in signature.example.items()
            if name in signature.argument_names
        ]
        self._example = [text("example ", terms.joined(example))] * bool(example)

    def built_ins(self) -> set[str]:
        bodies = (self.structure.body, *(fn.body for fn in self.structure.fns))
        waiting = [*self._parameters, *self._example]
        for statement in (x for body in bodies for x in st.walk(body)):
            waiting += statement.reads
        seen: set[Term] = set()
        while waiting:
            if (term := waiting.pop()) not in seen:
                seen.add(term)
                waiting += term.children
        return {part.name for term in seen for part in term.parts if isinstance(part, BuiltIn)}

    def lines(self, taken: Collection[str], aliases: dict[str, str]) -> Iterator[str]:
        name = self.signature.name
        writer = Writer(self.structure.body, {*taken, *self.signature.argument_names}, aliases)
        parameters = list(map(writer.text, self._parameters))
        if len(head := f"kernel {name}({', '.join(parameters)}):") <= _WIDTH:
            yield head
        else:
            yield from (f"kernel {name}(", *_packed(parameters), "):")
        if self._doc:
            escaped = self._doc.replace("\\", "\\\\").replace('"', '\\"')
            yield textwrap.indent(f'"""{escaped}{chr(10) * (chr(10) in escaped)}"""', "    ")
        yield from (f"    {writer.text(line)}" for line in self._example)
        yield from writer.lines()


def _packed(items: Sequence[str]) -> list[str]:
    lines: list[str] = []
    for item in items:
        if not lines or len(lines[-1]) + len(item) + 2 > _WIDTH:
            lines.append("   ")
        lines[-1] += f" {item},"
    return lines


def _plain(value: Any) -> Term:
    """A default or an example, as the program gave it."""
    if isinstance(value, list | tuple):
        return terms.listed(map(_plain, value))
    return terms.literal(value, {bool: dtypes.bool_, int: dtypes.i64}.get(type(value), dtypes.f64))
