"""Sizes, strides and offsets, as SymPy expressions over the symbols of a graph with dynamic shapes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from tilec.cost import tunables

Size: TypeAlias = Any  # a sympy.Expr, whose arithmetic has no useful annotations
Sizes: TypeAlias = tuple[Size, ...]

ZERO, ONE = sympy.Integer(0), sympy.Integer(1)


def size_of(number: Any) -> Size:
    """From a Python number or a symbolic one. Expanded, so that equal polynomials compare equal."""
    return sympy.expand(number.node.expr) if is_symbolic(number) else sympy.Integer(number)


def sizes_of(numbers: Iterable[Any]) -> Sizes:
    return tuple(map(size_of, numbers))


def is_symbolic(number: object) -> bool:
    return isinstance(number, torch.SymInt | torch.SymFloat)


def times(*factors: Size) -> Size:
    product = sympy.Mul(*factors)
    return product if product.is_Integer else _expanded(product)


_expanded = functools.lru_cache(maxsize=4096)(sympy.expand)


@functools.lru_cache(maxsize=4096)
def quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless it is whole for all values of the symbols."""
    numerator, denominator = sympy.fraction(sympy.together(sympy.cancel(dividend / divisor)))
    return sympy.expand(numerator) if denominator == 1 else None


@functools.lru_cache(maxsize=4096)
def typical(size: Size) -> int:
    """A stand-in for choices that affect speed alone. One program serves all values of the symbols."""
    return abs(int(size.xreplace(dict.fromkeys(size.free_symbols, sympy.Integer(tunables.TYPICAL_SIZE)))))


def row_major(shape: Sequence[Size]) -> Sizes:
    return tuple(times(*shape[dim + 1 :]) for dim in range(len(shape)))


def same_strides(first: Sequence[Size], second: Sequence[Size], shape: Sequence[Size]) -> bool:
    """That of a dimension of 1 does not count."""
    return all(a == b or length == 1 for a, b, length in zip(first, second, shape))


def evaluator(size: Size) -> tuple[Callable[..., Any], list[sympy.Symbol]]:
    """A function that works the size out, and the symbols that it takes."""
    symbols = sorted(size.free_symbols, key=str)
    text = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(size)}"
    function = eval(text, {"math": math, "torch": torch, "__name__": __name__})
    function.__name__ = "size"  # a graph calls functions by name
    return function, symbols
