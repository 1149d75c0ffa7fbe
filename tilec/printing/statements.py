"""Statements of the language, before it is settled which terms get variables, and under which names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilec.printing.terms import Term


class Carried(NamedTuple):
    """One variable of a loop or a branch."""

    start: Term | None  # a branch's needs none
    inside: Term
    after: Term


@dataclass(eq=False, kw_only=True)
class Statement:
    reads: Sequence[Term] = ()
    makes: Sequence[Term] = ()  # variables
    bodies: Sequence[list[Statement]] = ()
    carried: Sequence[Carried] = ()
    has_effect: bool = False
    parent: Statement | None = field(default=None, repr=False)
    position: int = 0  # in the order of the text
    end: int = 0  # the position of the last statement inside it


@dataclass(eq=False)
class Define(Statement):
    """Where a term is assigned to a variable, if it gets one."""

    term: Term


class Line(Statement):
    """Its first term, assigned to any variables that it makes."""


class Store(Statement):
    """Its second term, assigned to its first."""


class Temp(Statement):
    """Its terms are the type and any fill."""


class Grid(Statement):
    """It reads a sequence for each variable that it makes."""


class For(Statement):
    """It reads its sequence, and then its variables' starts."""


class Once(For):
    """A loop of one trip over the rest of a block, for a range that no loop counts."""


class While(Statement):
    """Its body starts with a Test, unless it has a `break`."""


class Test(Statement):
    """The condition of a While."""


class If(Statement):
    pass


@dataclass(eq=False)
class Yield(Statement):
    """Assigns its terms to the variables of the loop or the branch that it ends."""

    targets: Sequence[Carried]


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        for inner in statement.bodies:
            yield from walk(inner)
