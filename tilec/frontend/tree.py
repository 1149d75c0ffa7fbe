"""The syntax tree."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from types import EllipsisType
from typing import dataclass_transform

from tilec.abi.signature import Access
from tilec.errors import Place


@dataclass_transform(eq_default=False)
class _Record:
    """Each subclass is a dataclass that compares by identity, so that a node can be a key."""

    def __init_subclass__(cls) -> None:
        dataclass(eq=False)(cls)


class Node(_Record):
    place: Place  # an operator's own place; otherwise where the construct starts


class Expression(Node):
    pass


class Statement(Node):
    pass


Body = list[Statement]


class Literal(Expression):
    value: bool | int | float | str | EllipsisType | None


class Name(Expression):
    name: str


class Tuple(Expression):
    items: list[Expression]
    is_list: bool = False  # written in square brackets


class Unary(Expression):
    operator: str
    operand: Expression


class Binary(Expression):
    operator: str
    left: Expression
    right: Expression


class Comparison(Expression):
    operators: list[str]
    operands: list[Expression]


class Conditional(Expression):
    condition: Expression
    then: Expression
    otherwise: Expression


class Binding(Node):
    """`name = value`, or in the head of a loop or a grid, `name in value`."""

    name: str
    value: Expression


class Call(Expression):
    callee: Expression
    arguments: list[Expression]
    keywords: list[Binding]


class Slice(Expression):
    low: Expression | None
    high: Expression | None
    step: Expression | None


class Subscript(Expression):
    base: Expression
    indices: list[Expression]


class Attribute(Expression):
    base: Expression
    name: str


class Evaluate(Statement):
    value: Expression


class Assign(Statement):
    targets: list[Expression]
    value: Expression


class Update(Statement):
    """`target += value` and its like; `operator` is without the `=`."""

    operator: str
    target: Expression
    value: Expression


class If(Statement):
    condition: Expression
    then: Body
    otherwise: Body


class For(Statement):
    head: Binding
    body: Body


class While(Statement):
    condition: Expression
    body: Body


class Jump(Statement):
    keyword: str  # break, continue or pass


class Return(Statement):
    value: Expression | None


class Check(Statement):
    keyword: str  # require or assert
    condition: Expression
    message: Expression | None


class Grid(Statement):
    axes: list[Binding]
    body: Body


class Temp(Statement):
    name: str
    element: Expression
    shape: list[Expression]
    fill: Expression | None


class Tune(Statement):
    name: str
    default: Expression
    choices: Expression


class Example(Statement):
    values: list[Binding]


class Hint(Statement):
    values: list[Binding]


class Parameter(Node):
    name: str
    access: Access
    element: Expression
    shape: list[Expression] | None  # None for a scalar
    default: Expression | None  # for an `out` tensor, its fill

    @property
    def is_optional(self) -> bool:
        is_none = isinstance(self.default, Literal) and self.default.value is None
        return is_none and self.shape is not None and self.access == "in"


class Kernel(Node):
    name: str
    constants: list[Binding]
    parameters: list[Parameter]
    body: Body


class FnParameter(Node):
    name: str
    default: Expression | None


class Fn(Node):
    name: str
    parameters: list[FnParameter]
    body: Body


class Const(Node):
    name: str
    value: Expression


class Import(Node):
    name: str  # in this file
    module: str  # as written, with its dots
    original: str


Definition = Kernel | Fn | Const


def children(node: Node) -> Iterator[Node]:
    for field in vars(node).values():
        if isinstance(field, Node):
            yield field
        elif isinstance(field, list):
            yield from (item for item in field if isinstance(item, Node))


def walk(nodes: Iterable[Node], skip: type | tuple[type, ...] = ()) -> Iterator[Node]:
    """The nodes and all below them, in source order, without looking inside those of the `skip` types."""
    pending = list(nodes)[::-1]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, skip):
            pending += list(children(node))[::-1]


def assigned_names(statements: Iterable[Node], tiles: Container[str] = ()) -> list[str]:
    """The variables that these statements set themselves, not by those inside them.

    `t[i] = v` sets `t`, if that is one of the `tiles`.
    """
    targets: list[Expression] = []
    for node in statements:
        if isinstance(node, Assign | Update):
            targets += node.targets if isinstance(node, Assign) else [node.target]
    names = []
    for node in walk(targets, skip=Subscript):
        variable = node.base if isinstance(node, Subscript) else node
        if isinstance(variable, Name) and (variable is node or variable.name in tiles):
            names.append(variable.name)
    return names
