"""Expressions of the language, as a graph: a term that several others use is one object."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Attribute

from tilec import dtypes
from tilec.abi.sizes import Call, Factor, Size
from tilec.dtypes import DType
from tilec.reference.elementwise import typed

# Precedences, from the loosest.
NEGATION, COMPARISON, BITWISE, SUM, PRODUCT, SIGNED, POWER, ATOM = range(8)
OPERATORS = {
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), COMPARISON),
    **dict.fromkeys(("|", "^", "&", "<<", ">>"), BITWISE),
    **dict.fromkeys("+-", SUM),
    **dict.fromkeys(("*", "/", "//", "%", "@"), PRODUCT),
    "**": POWER,
}


class BuiltIn(NamedTuple):
    """A built-in name, which a parameter may hide."""

    name: str


class Child(NamedTuple):
    term: Term
    precedence: int = NEGATION  # what binds more loosely is put in brackets


Part = str | BuiltIn | Child


@dataclass(eq=False)
class Term:
    parts: tuple[Part, ...] = ()  # none for a variable
    precedence: int = ATOM
    operator: str | None = None  # if it is a binary operation
    hint: str | None = None  # the name that the program gave it
    stem: str = "t"  # what it is called if it needs a name and has none
    type: Attribute | None = None
    is_cheap: bool = False  # better written twice than named
    is_volatile: bool = False  # it reads what its stage writes
    name: str | None = None  # once a variable holds it

    @property
    def children(self) -> Iterator[Term]:
        return (part.term for part in self.parts if isinstance(part, Child))


def text(*parts: Part | Term, precedence: int = ATOM) -> Term:
    return Term(tuple(Child(part) if isinstance(part, Term) else part for part in parts), precedence)


def built_in(name: str) -> Term:
    return text(BuiltIn(name))


def joined(terms: Iterable[Term]) -> Term:
    return text(*[part for term in terms for part in (", ", term)][1:] or [""], precedence=NEGATION)


def listed(items: Iterable[Term | int]) -> Term:
    return text("[", joined(text(str(x)) if isinstance(x, int) else x for x in items), "]")


def call(function: str, *arguments: Term, **keywords: Term | int | None) -> Term:
    """A keyword that is None is left out."""
    named = [
        text(f"{key}=", x if isinstance(x, Term) else str(x)) for key, x in keywords.items() if x is not None
    ]
    return text(BuiltIn(function), "(", joined([*arguments, *named]), ")")


def postfix(term: Term, *parts: Part | Term) -> Term:
    return text(Child(term, ATOM), *parts)


def converted(term: Term, dtype: DType, method: str = "to") -> Term:
    return postfix(term, f".{method}(", BuiltIn(dtype.name), ")")


def subscript(base: Term, items: Sequence[Term]) -> Term:
    return postfix(base, "[", joined(items) if items else "()", "]")


def unary(operator: str, term: Term) -> Term:
    return text(operator, Child(term, POWER), precedence=SIGNED)


def binary(operator: str, left: Term, right: Term) -> Term:
    own = OPERATORS[operator]
    # Few readers know how comparisons, bitwise operators and powers rank, so their like get brackets.
    wanted = (ATOM, ATOM) if own == POWER else (SUM, SUM) if own <= BITWISE else (own, own + 1)
    if own == BITWISE and left.operator == operator:
        wanted = (own, SUM)
    return Term((Child(left, wanted[0]), f" {operator} ", Child(right, wanted[1])), own, operator)


def string(value: str) -> Term:
    return text(json.dumps(value, ensure_ascii=False))


def literal(number: bool | int | float, dtype: DType = dtypes.i64, may_be_whole: bool = False) -> Term:
    """The shortest that gives this value in `dtype`. Beside a float, `2` serves for `2.0`."""
    if not dtype.is_float:
        digits = str(bool(number) if dtype is dtypes.bool_ else int(number))
    elif not math.isfinite(value := float(typed(number, dtype)) if number else float(number)):
        name = built_in("nan" if math.isnan(value) else "inf")
        return unary("-", name) if value < 0 else name
    else:
        shorter = (float(f"{value:.{count}g}") for count in range(1, 10) if dtype.bits > 8)
        digits = repr(next((x for x in shorter if float(typed(x, dtype)) == value), value))
        digits = digits.removesuffix(".0") if may_be_whole and digits != "-0.0" else digits
    return text(digits, precedence=SIGNED if digits[0] == "-" else POWER)  # `2.to(f32)` needs brackets


def size_term(size: Size | int) -> Term:
    total = None
    for monomial, coefficient in sorted(Size.of(size).terms, key=lambda term: term[1] < 0):
        shown = coefficient if total is None else abs(coefficient)
        product, *others = [*[literal(shown)] * (shown != 1 or not monomial), *map(_factor, monomial)]
        for factor in others:
            product = binary("*", product, factor)
        total = product if total is None else binary("-" if coefficient < 0 else "+", total, product)
    return total or literal(0)


def _factor(factor: Factor) -> Term:
    if not isinstance(factor, Call):
        return text(factor)
    left, right = size_term(factor.left), size_term(factor.right)
    if operator := {"floordiv": "//", "mod": "%"}.get(factor.function):
        return binary(operator, left, right)
    return call({"min": "minimum", "max": "maximum"}.get(factor.function, factor.function), left, right)
