"""The syntax tree."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import EllipsisType

from tilec.abi.signature import Access
from tilec.errors import Place


@dataclass(eq=False)
class Node:
    place: Place  # an operator's own place; otherwise where the construct starts


class Expression(Node):
    pass


class Statement(Node):
    pass


Body = list[Statement]


@dataclass(eq=False)
class Literal(Expression):
    value: bool | int | float | str | EllipsisType | None


@dataclass(eq=False)
class Name(Expression):
    name: str


@dataclass(eq=False)
class Tuple(Expression):
    items: list[Expression]
    is_list: bool = False  # written in square brackets


@dataclass(eq=False)
class Unary(Expression):
    operator: str
    operand: Expression


@dataclass(eq=False)
class Binary(Expression):
    operator: str
    left: Expression
    right: Expression


@dataclass(eq=False)
class Comparison(Expression):
    operators: list[str]
    operands: list[Expression]


@dataclass(eq=False)
class Conditional(Expression):
    condition: Expression
    then: Expression
    otherwise: Expression


@dataclass(eq=False)
class Binding(Node):
    """`name = value`, or in the head of a loop or a grid, `name in value`."""

    name: str
    value: Expression


@dataclass(eq=False)
class Call(Expression):
    callee: Expression
    arguments: list[Expression]
    keywords: list[Binding]


@dataclass(eq=False)
class Slice(Expression):
    low: Expression | None
    high: Expression | None
    step: Expression | None


@dataclass(eq=False)
class Subscript(Expression):
    base: Expression
    indices: list[Expression]


@dataclass(eq=False)
class Attribute(Expression):
    base: Expression
    name: str


@dataclass(eq=False)
class Evaluate(Statement):
    value: Expression


@dataclass(eq=False)
class Assign(Statement):
    targets: list[Expression]
    value: Expression


@dataclass(eq=False)
class Update(Statement):
    """`target += value` and its like; `operator` is without the `=`."""

    operator: str
    target: Expression
    value: Expression


@dataclass(eq=False)
class If(Statement):
    condition: Expression
    then: Body
    otherwise: Body


@dataclass(eq=False)
class For(Statement):
    head: Binding
    body: Body


@dataclass(eq=False)
class While(Statement):
    condition: Expression
    body: Body


@dataclass(eq=False)
class Jump(Statement):
    keyword: str  # break, continue or pass


@dataclass(eq=False)
class Return(Statement):
    value: Expression | None


@dataclass(eq=False)
class Check(Statement):
    keyword: str  # require or assert
    condition: Expression
    message: Expression | None


@dataclass(eq=False)
class Grid(Statement):
    axes: list[Binding]
    body: Body


@dataclass(eq=False)
class Temp(Statement):
    name: str
    element: Expression
    shape: list[Expression]
    fill: Expression | None


@dataclass(eq=False)
class Tune(Statement):
    name: str
    default: Expression
    choices: Expression


@dataclass(eq=False)
class Example(Statement):
    values: list[Binding]


@dataclass(eq=False)
class Parameter(Node):
    name: str
    access: Access
    element: Expression
    shape: list[Expression] | None  # None for a scalar
    default: Expression | None  # for an `out` tensor, its fill


@dataclass(eq=False)
class Kernel(Node):
    name: str
    constants: list[Binding]
    parameters: list[Parameter]
    body: Body


@dataclass(eq=False)
class FnParameter(Node):
    name: str
    default: Expression | None


@dataclass(eq=False)
class Fn(Node):
    name: str
    parameters: list[FnParameter]
    body: Body


@dataclass(eq=False)
class Const(Node):
    name: str
    value: Expression


@dataclass(eq=False)
class Import(Node):
    name: str  # in this file
    module: str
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
