"""What a kernel's text says about its parameters. A call whose binary is cached needs no more than this."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection

from tilec import dtypes
from tilec.abi.signature import Constant, Declaration, DeclaredParameter
from tilec.abi.sizes import Size
from tilec.frontend import limits, tree
from tilec.frontend.files import Defined, File
from tilec.frontend.folding import BINARY_KINDS, Number, fold, fold_sizes

_SIZE_FUNCTIONS = {"cdiv": "cdiv", "minimum": "min", "maximum": "max"}


def declare(kernel: tree.Kernel, file: File) -> Declaration:
    constants = _defaults(kernel, file) | {p.name: False for p in kernel.parameters if p.is_optional}
    return Declaration(
        name=kernel.name,
        doc=_docstring(kernel.body),
        place=kernel.place,
        constants=constants,
        tunables=tunable_names(kernel, file),
        parameters=declared_parameters(kernel, file),
    )


def size_names(kernel: tree.Kernel, file: File, absent: Collection[str] = ()) -> list[str]:
    """The run-time sizes: the names in dimensions that mean nothing else, in order of appearance."""
    present = (p for p in kernel.parameters if p.name not in absent)
    nodes = list(tree.walk(dimension for p in present for dimension in p.shape or ()))
    callees = {node.callee for node in nodes if isinstance(node, tree.Call)}
    taken = {item.name for item in (*kernel.constants, *kernel.parameters)} | dtypes.BY_NAME.keys()
    taken |= {name for name, found in file.names.items() if isinstance(found.node, tree.Const)}
    names = (node.name for node in nodes if isinstance(node, tree.Name) and node not in callees)
    return list(dict.fromkeys(name for name in names if name not in taken))


def declared_parameters(kernel: tree.Kernel, file: File) -> tuple[DeclaredParameter, ...]:
    symbols = {item.name for item in (*kernel.constants, *kernel.parameters)} | set(size_names(kernel, file))
    reader = _PlainReader()

    def dimension(node: tree.Expression) -> Size | None:
        value = reader.read(node, file, symbols)
        return Size.of(value) if isinstance(value, int | Size) else None

    def type_name(node: tree.Expression) -> str | None:
        if isinstance(node, tree.Name) and node.name in symbols:
            return node.name
        value = reader.read(node, file, symbols)
        return value if isinstance(value, str) and value in dtypes.BY_NAME else None

    return tuple(
        DeclaredParameter(
            p.name,
            p.access,
            type_name(p.element),
            None if p.shape is None else tuple(map(dimension, p.shape)),
            p.is_optional,
        )
        for p in kernel.parameters
    )


def _defaults(kernel: tree.Kernel, file: File) -> dict[str, Constant]:
    names = {constant.name for constant in kernel.constants}
    values = {c.name: _PlainReader().read(c.value, file, names) for c in kernel.constants}
    plain = {name: value for name, value in values.items() if isinstance(value, Constant)}
    if len(plain) == len(values):
        return plain
    from tilec.frontend.lowering.module import evaluate_defaults  # slow to import, and seldom needed here

    return evaluate_defaults(kernel, file)


class _PlainReader:
    """Evaluates names and arithmetic without building IR. Anything else is None: the lowering will know."""

    def __init__(self) -> None:
        self._consts: dict[tree.Const, Constant | Size | None] = {}
        self._depth = 0

    def read(self, node: tree.Expression, file: File, symbols: Collection[str]) -> Constant | Size | None:
        read = functools.partial(self.read, file=file, symbols=symbols)
        match node:
            case tree.Literal(value=bool() | int() | float() as number):
                return number
            case tree.Name(name=name) if name in symbols:
                return Size.of(name)
            case tree.Name(name=name) if name in file.names:
                return self._read_definition(name, file.names[name])
            case tree.Name(name=name) if name in dtypes.BY_NAME:
                return name
            case tree.Unary(operator="-"):
                return self._combine("mul", -1, read(node.operand), node)
            case tree.Binary(operator=operator) if operator in BINARY_KINDS:
                return self._combine(BINARY_KINDS[operator], read(node.left), read(node.right), node)
            case tree.Call(callee=tree.Name(name=name), arguments=[a, b], keywords=[]):
                if name in _SIZE_FUNCTIONS and name not in file.names:
                    return self._combine(_SIZE_FUNCTIONS[name], read(a), read(b), node)
        return None

    def _read_definition(self, name: str, found: Defined) -> Constant | Size | None:
        if not isinstance(found.node, tree.Const):
            return name if isinstance(found.node, tree.Fn) else None
        if found.node not in self._consts and self._depth < limits.NESTING:
            self._consts[found.node] = None  # what a circular definition finds
            self._depth += 1
            value = self.read(found.node.value, found.file, ())
            self._depth -= 1
            names_fn = isinstance(value, str) and value in found.file.names
            self._consts[found.node] = name if names_fn else value
        return self._consts.get(found.node)

    def _combine(self, kind: str, a: object, b: object, node: tree.Node) -> Number | Size | None:
        if isinstance(a, Number) and isinstance(b, Number):
            return fold(kind, a, b, node.place)
        if isinstance(a, int | Size) and isinstance(b, int | Size):
            return fold_sizes(kind, Size.of(a), Size.of(b))
        return None


def _docstring(body: tree.Body) -> str:
    match body[0]:
        case tree.Evaluate(value=tree.Literal(value=str(text))):
            return inspect.cleandoc(text)
    return ""


def tunable_names(kernel: tree.Kernel, file: File) -> tuple[str, ...]:
    names: dict[str, None] = {}
    reached, seen = [(kernel, file)], {kernel}
    for current, home in reached:  # grows as calls are found
        for node in tree.walk(current.body, skip=tree.Grid):
            if isinstance(node, tree.Tune):
                names[node.name] = None
            found = home.names.get(node.name) if isinstance(node, tree.Name) else None
            if found and isinstance(found.node, tree.Kernel) and found.node not in seen:
                seen.add(found.node)
                reached.append((found.node, found.file))
    return tuple(names)
