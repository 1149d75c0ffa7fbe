"""Names the variables and writes the lines.

A name is used again once its value is no longer needed, so a loop's variable is updated where the program
updated it. No name of an outer block is assigned to, but for the variables of the loop or the branch at hand.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from tilec.frontend.lexer import KEYWORDS, SOFT_KEYWORDS
from tilec.printing import statements as st
from tilec.printing.statements import Carried, Statement
from tilec.printing.terms import BuiltIn, Child, Term
from tilec.printing.variables import Variables

_INDENT = "    "


@dataclass
class _Scope:
    outer: frozenset[str]
    # The names that may be assigned to, with their values.
    holders: dict[str, Term] = field(default_factory=dict[str, Term])
    # Those among them that a loop or a branch carries, which must keep the type of this term.
    fixed: dict[str, Term] = field(default_factory=dict[str, Term])
    end: int = 0  # of its block: what the other side of a branch reads does not count here

    def inner(self, carried: Sequence[Carried] = ()) -> _Scope:
        own = {x.after.name: x for x in carried if x.after.name}
        holders = {name: x.inside if x.start else self.holders.get(name, x.inside) for name, x in own.items()}
        outer = self.outer.union(self.holders).difference(own)
        return _Scope(outer, holders, {name: x.after for name, x in own.items()})


class Writer:
    """For one kernel or fn. `taken` are the names that its variables may not have."""

    def __init__(self, body: Sequence[Statement], taken: Collection[str], aliases: dict[str, str]) -> None:
        self._body, self._variables, self._aliases = body, Variables(body), aliases
        self._taken = frozenset((*taken, *KEYWORDS, *SOFT_KEYWORDS, *aliases.values()))
        self._targets = {
            term: variable.after
            for statement in st.walk(body)
            if isinstance(statement, st.Yield)
            for term, variable in zip(statement.reads, statement.targets)
        }

    def lines(self, parameters: Sequence[Term] = ()) -> list[str]:
        scope = _Scope(self._taken)
        self._names(parameters, scope, -1)
        return self._block(self._body, scope)

    def text(self, term: Term, precedence: int = 0) -> str:
        if term.name is not None:
            return term.name
        assert term.parts, "a variable is read before it is assigned"
        text = "".join(
            self.text(*part)
            if isinstance(part, Child)
            else self._aliases.get(part.name, part.name)
            if isinstance(part, BuiltIn)
            else part
            for part in term.parts
        )
        return f"({text})" if term.precedence < precedence else text

    def _name(self, term: Term, scope: _Scope, position: int, avoided: Collection[str] = ()) -> str:
        """It may take the name of a value that is not needed after `position`, unless that is -1."""

        def is_free(name: str) -> bool:
            if name in scope.outer or name in avoided or (position < 0 and name in scope.holders):
                return False
            if name in scope.fixed and term.type is not None and scope.fixed[name].type != term.type:
                return False
            return name not in scope.holders or not self._variables.is_needed(
                scope.holders[name], position, scope.end
            )

        target = self._targets.get(term)
        wanted = [term.hint] if term.hint else []
        if target and target.name in scope.fixed and term.hint in (None, target.hint):
            wanted.insert(0, target.name)
        wanted += [name for name, fixed in scope.fixed.items() if term.hint and fixed.hint == term.hint]
        stem = term.hint or term.stem
        numbered = (
            f"{stem}{'_' * stem[-1].isdigit()}{n if n > 1 else ''}"
            for n in itertools.count(1 + bool(term.hint))
        )
        unused = (name for name in numbered if name not in scope.holders)
        term.name = next(filter(is_free, itertools.chain(wanted, unused)))
        scope.holders[term.name] = term
        return term.name

    def _block(self, body: Sequence[Statement], scope: _Scope) -> list[str]:
        scope.end = body[-1].end if body else 0
        lines = [line for statement in body for line in self._statement(statement, scope)]
        return [_INDENT + line for line in lines or ["pass"]]

    def _assignment(self, target: str, term: Term) -> str:
        if term.name is None and term.operator in ("+", "-", "*", "/"):
            left, right = term.children
            if self.text(left) == target:
                return f"{target} {term.operator}= {self.text(right)}"
        return f"{target} = {self.text(term)}"

    def _statement(self, statement: Statement, scope: _Scope) -> Iterable[str]:
        reads, position = statement.reads, statement.position
        match statement:
            case st.Define(term=term) if term in self._variables.kept:
                unnamed = Term(term.parts, term.precedence, term.operator)
                return [self._assignment(self._name(term, scope, position), unnamed)]
            case st.Line():
                names = self._names(statement.makes, scope, position)
                return [f"{', '.join(names)} = " * bool(names) + self.text(reads[0])]
            case st.Store():
                return [self._assignment(self.text(reads[0]), reads[1])]
            case st.Temp():
                return [
                    f"temp {self._name(statement.makes[0], scope, -1)}: {' = '.join(map(self.text, reads))}"
                ]
            case st.Grid():
                inner = scope.inner()
                names = self._names(statement.makes, inner, -1)
                axes = ",".join(f" {name} in {self.text(term)}" for name, term in zip(names, reads))
                return [f"grid{axes}:", *self._block(statement.bodies[0], inner.inner())]
            case st.For() | st.While():
                return self._loop(statement, scope)
            case st.If():
                return self._branch(statement, scope)
            case st.Yield():
                return self._updates(statement)
        return []

    def _names(self, variables: Sequence[Term], scope: _Scope, position: int) -> list[str]:
        names: list[str] = []
        for variable in variables:
            names.append(self._name(variable, scope, position, names))
        return names

    def _start(self, statement: Statement, scope: _Scope) -> list[str]:
        """Names the variables of a loop or a branch, and gives the lines that start them."""
        lines, names = [], list[str]()
        after = _Scope(scope.outer, dict(scope.holders), scope.fixed, scope.end)
        for start, inside, result in statement.carried:
            result.hint = result.hint or inside.hint or (start.hint if start else None)
            if start is None:
                self._name(result, after, statement.end, names)
            elif (
                start.name is not None
                and start.name not in names
                and scope.holders.get(start.name) is start
                and not self._variables.is_needed(start, statement.position, scope.end)
                and start.hint in (None, result.hint)
            ):
                result.name = start.name
            else:
                lines.append(
                    f"{self._name(result, after, statement.position - 1, names)} = {self.text(start)}"
                )
            inside.name = result.name
            names.append(result.name or "")
        return lines

    def _finish(self, statement: Statement, scope: _Scope) -> None:
        scope.holders.update({x.after.name: x.after for x in statement.carried if x.after.name})

    def _loop(self, statement: Statement, scope: _Scope) -> list[str]:
        lines, (body,) = self._start(statement, scope), statement.bodies
        inner = scope.inner(statement.carried)
        if isinstance(statement, st.Once):
            kept = {name: scope.holders[name] for name in scope.fixed}
            inner = _Scope(inner.outer.difference(kept), kept, scope.fixed)
        if isinstance(statement, st.For):
            name = self._name(statement.makes[0], inner, -1)
            del inner.holders[name]
            inner.outer |= {name}
            lines.append(f"for {name} in {self.text(statement.reads[0])}:")
        else:
            lines.append(f"while {self.text(body[0].reads[0]) if isinstance(body[0], st.Test) else True}:")
        lines += self._block(body, inner)
        self._finish(statement, scope)
        return lines

    def _branch(self, statement: Statement, scope: _Scope) -> list[str]:
        lines = self._start(statement, scope)
        sides = [scope.inner(statement.carried) for _ in statement.bodies]
        then, *others = (self._block(body, side) for body, side in zip(statement.bodies, sides))
        lines += [f"if {self.text(statement.reads[0])}:", *then]
        for otherwise, side in zip(others, sides[1:]):
            lines += ["else:", *otherwise] if otherwise != [_INDENT + "pass"] else []
            # What both sides assign lives on, and a later loop would carry it.
            scope.holders.update({name: Term() for name in side.holders if name in sides[0].holders})
        self._finish(statement, scope)
        return lines

    def _updates(self, statement: st.Yield) -> list[str]:
        """One by one as far as no later one needs the old value, and the rest at once."""
        pairs = zip(statement.targets, statement.reads)
        waiting = {x.after.name: term for x, term in pairs if x.after.name and x.after.name != term.name}
        lines = []
        while waiting:
            needs = {
                name: {x.name for x in self._variables.variables_in(term)} for name, term in waiting.items()
            }
            ready = (
                name
                for name in waiting
                if not any(name in needs[other] for other in waiting if other != name)
            )
            if (name := next(ready, None)) is None:
                return [*lines, f"{', '.join(waiting)} = {', '.join(map(self.text, waiting.values()))}"]
            lines.append(self._assignment(name, waiting.pop(name)))
        return lines
