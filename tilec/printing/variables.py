"""Which terms get a variable, and how long each variable is needed.

A term gets one if the program named it, if it is used twice or in another block, if it reads memory that
changes before its use, or if its line would be too long. Every other is written where it is used.
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Iterator, Sequence

from tilec.printing import statements as st
from tilec.printing.statements import Statement
from tilec.printing.terms import Child, Term

_WIDEST = 84  # characters of one expression
_USUAL_NAME = 5
_NOT_WORTH_A_LINE = 24


class Variables:
    def __init__(self, body: Sequence[Statement]) -> None:
        self._statements: list[Statement] = []
        self._number(body, None)
        self._defines = {x.term: x for x in self._statements if isinstance(x, st.Define)}
        self.kept: set[Term] = set()
        self._used: set[Term] = set()
        self._widths: dict[Term, int] = {}
        self._choose()
        self._shorten()
        self._uses: dict[Term, list[int]] = collections.defaultdict(list)
        self._find_uses()

    def _number(self, body: Sequence[Statement], parent: Statement | None) -> None:
        for statement in body:
            self._statements.append(statement)
            statement.parent, statement.position = parent, len(self._statements)
            for inner in statement.bodies:
                self._number(inner, statement)
            statement.end = len(self._statements)

    def _choose(self) -> None:
        effects = [statement.position for statement in self._statements if statement.has_effect]
        readers: dict[Term, list[Statement]] = collections.defaultdict(list)

        def read(term: Term, by: Sequence[Statement]) -> None:
            if term in self._defines:
                readers[term] += by
            else:
                for child in term.children:
                    read(child, by)

        for statement in reversed(self._statements):
            for term in statement.reads:
                read(term, [statement])
            if isinstance(statement, st.Define) and (by := readers.pop(term := statement.term, None)):
                self._used.add(term)
                moves_far = len(by) > 1 or by[0].parent is not statement.parent
                ends = (bisect.bisect_left(effects, x.position) for x in (statement, by[0]))
                if term.hint or (moves_far and not term.is_cheap) or (term.is_volatile and len({*ends}) > 1):
                    self.kept.add(term)
                for child in term.children:
                    read(child, [statement] if term in self.kept else by)

    def _shorten(self) -> None:
        for statement in self._statements:  # in order, so that no chain is measured by recursion
            if isinstance(statement, st.Define) and statement.term in self._used:
                self._widths[statement.term] = self._shortened(statement.term)
            for term in statement.reads:
                if term not in self._defines:
                    self._shortened(term)

    def _width(self, term: Term) -> int:
        if not term.parts or term in self.kept:
            return len(term.name or term.hint or "") or _USUAL_NAME
        return self._widths[term] if term in self._widths else self._own_width(term)

    def _own_width(self, term: Term) -> int:
        return sum(
            self._width(x.term) if isinstance(x, Child) else len(x if isinstance(x, str) else x.name)
            for x in term.parts
        )

    def _pieces(self, term: Term) -> Iterator[Term]:
        """The nearest terms inside it that could get a variable."""
        for child in term.children:
            if child not in self._defines:
                yield from self._pieces(child)
            elif child not in self.kept:
                yield child

    def _shortened(self, term: Term) -> int:
        while (width := self._own_width(term)) > _WIDEST:
            piece = max(self._pieces(term), key=self._width, default=None)
            if piece is None or self._width(piece) < _NOT_WORTH_A_LINE:
                break
            self.kept.add(piece)
        return width

    def variables_in(self, term: Term) -> Iterator[Term]:
        if not term.parts or term in self.kept:
            yield term
        else:
            for child in term.children:
                yield from self.variables_in(child)

    def is_needed(self, variable: Term, after: int, until: int) -> bool:
        return any(after < position <= until for position in self._uses[variable])

    def _find_uses(self) -> None:
        made: dict[Term, int] = collections.defaultdict(int)
        for statement in self._statements:
            for term in (*statement.makes, *(variable.inside for variable in statement.carried)):
                made[term] = statement.position
            made.update({variable.after: statement.end for variable in statement.carried})
            reads = statement.reads
            if isinstance(statement, st.Define) and statement.term in self.kept:
                made[statement.term], reads = statement.position, list(statement.term.children)
            for variable in (x for term in reads for x in self.variables_in(term)):
                last, around = statement.position, statement.parent
                while around is not None and around.position > made[variable]:
                    last = (
                        last if isinstance(around, st.If | st.Once) else around.end
                    )  # the next trip reads it too
                    around = around.parent
                self._uses[variable].append(last)
