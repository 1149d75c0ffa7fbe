"""Integer polynomials over named sizes, in a normal form, so that equal polynomials compare equal."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "cdiv": lambda a, b: -(-a // b) if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Call:
    """A factor that is no polynomial, such as `cdiv(K, 128)`."""

    function: str
    left: Size
    right: Size

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


Factor = str | Call
Monomial = tuple[Factor, ...]


@dataclass(frozen=True)
class Size:
    """A sum of terms, each a product of factors with its coefficient. Build one with `Size.of`."""

    terms: tuple[tuple[Monomial, int], ...]

    @staticmethod
    def of(value: Size | Factor | int) -> Size:
        if isinstance(value, Size):
            return value
        return _collect([((), int(value))] if isinstance(value, int) else [((value,), 1)])

    @staticmethod
    def call(function: str, left: Size | int, right: Size | int) -> Size:
        """One of FUNCTIONS, folded where it can be."""
        left, right = Size.of(left), Size.of(right)
        divisor = right.constant
        if left.constant is not None and divisor is not None:
            return Size.of(FUNCTIONS[function](left.constant, divisor))
        if function in ("min", "max"):
            if (gap := (left - right).constant) is not None:
                return left if (gap < 0) == (function == "min") else right
            left, right = sorted((left, right), key=str)
        elif divisor and all(coefficient % divisor == 0 for _, coefficient in left.terms):
            return _collect((m, 0 if function == "mod" else c // divisor) for m, c in left.terms)
        return Size.of(Call(function, left, right))

    @staticmethod
    def parse(text: str) -> Size:
        """The inverse of `str`; raises ValueError."""
        try:
            return _from_syntax(ast.parse(text, mode="eval").body)
        except SyntaxError:
            raise ValueError(f"{text!r} is not a size expression") from None

    @property
    def constant(self) -> int | None:
        if any(monomial for monomial, _ in self.terms):
            return None
        return self.terms[0][1] if self.terms else 0

    @property
    def symbols(self) -> frozenset[str]:
        found: set[str] = set()
        for monomial, _ in self.terms:
            for factor in monomial:
                found |= {factor} if isinstance(factor, str) else factor.left.symbols | factor.right.symbols
        return frozenset(found)

    def linear_in(self, symbol: str) -> tuple[Size, Size] | None:
        """`(a, b)` such that this is `a * symbol + b` and neither mentions the symbol."""
        rest = _collect(term for term in self.terms if symbol not in term[0])
        slope = _collect(
            (m[: m.index(symbol)] + m[m.index(symbol) + 1 :], c) for m, c in self.terms if symbol in m
        )
        return None if symbol in slope.symbols | rest.symbols else (slope, rest)

    def substitute(self, values: Mapping[str, Size | int]) -> Size:
        def apply(kind: str, a: Size, b: Size) -> Size:
            return a + b if kind == "add" else a * b if kind == "mul" else Size.call(kind, a, b)

        return self.fold(lambda x: Size.of(values.get(x, x) if isinstance(x, str) else x), apply)

    def evaluate(self, values: Mapping[str, int]) -> int:
        total = 0
        for monomial, product in self.terms:
            for factor in monomial:
                if isinstance(factor, str):
                    product *= values[factor]
                else:
                    left, right = factor.left.evaluate(values), factor.right.evaluate(values)
                    product *= FUNCTIONS[factor.function](left, right)
            total += product
        return total

    def fold(self, leaf: Callable[[str | int], T], apply: Callable[[str, T, T], T]) -> T:
        """Computes it in some other arithmetic, whose `apply` takes `add`, `mul` and the FUNCTIONS."""

        def value(x: Factor | int) -> T:
            if isinstance(x, Call):
                return apply(x.function, x.left.fold(leaf, apply), x.right.fold(leaf, apply))
            return leaf(x)

        def product(monomial: Monomial, coefficient: int) -> T:
            factors = monomial if coefficient == 1 and monomial else (coefficient, *monomial)
            return functools.reduce(lambda a, b: apply("mul", a, b), map(value, factors))

        products = (product(*term) for term in self.terms or [((), 0)])
        return functools.reduce(lambda a, b: apply("add", a, b), products)

    def __add__(self, other: Size | int) -> Size:
        return _collect(self.terms + Size.of(other).terms)

    def __mul__(self, other: Size | int) -> Size:
        return _collect(
            (tuple(sorted(m + n, key=str)), c * d) for m, c in self.terms for n, d in Size.of(other).terms
        )

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size | int) -> Size:
        return self + -Size.of(other)

    def __str__(self) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            factors = monomial if abs(coefficient) == 1 and monomial else (abs(coefficient), *monomial)
            signs = (" + ", " - ") if text else ("", "-")
            text += signs[coefficient < 0] + " * ".join(map(str, factors))
        return text or "0"


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    return Size(tuple(sorted(kept, key=lambda term: (-len(term[0]), tuple(map(str, term[0]))))))


def _from_syntax(node: ast.expr) -> Size:
    match node:
        case ast.Constant(value=int(value)) | ast.Name(id=str(value)):
            return Size.of(value)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_from_syntax(operand)
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _from_syntax(left) + _from_syntax(right)
        case ast.BinOp(left=left, op=ast.Sub(), right=right):
            return _from_syntax(left) - _from_syntax(right)
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            return _from_syntax(left) * _from_syntax(right)
        case ast.Call(func=ast.Name(id=function), args=[left, right]) if function in FUNCTIONS:
            return Size.call(function, _from_syntax(left), _from_syntax(right))
    raise ValueError(f"{ast.unparse(node)!r} is not a size expression")
