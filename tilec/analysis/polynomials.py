"""Integer values as polynomials over other values, to prove what ranges alone cannot.

A `min` or a `max` equals one of its operands, so a value has a few *cases*, and what holds in all of
them holds. The end of a range of `tiles(M)` has the cases `128 * i + 128` and `M`.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from tilec.abi.sizes import FUNCTIONS, Size
from tilec.analysis.bounds import Bound, Bounds, is_integral
from tilec.dialects import tile
from tilec.dialects.types import is_tile

_MAX_CASES = 16
_MAX_TERMS = 16
_MAX_DEPTH = 40
_RING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}


class _Case(NamedTuple):
    size: Size
    choices: dict[Operation, int]  # which operand each scalar `min` or `max` equals


def _consistent(operands: Sequence[list[_Case]]) -> Iterator[tuple[list[Size], dict[Operation, int]]]:
    for cases in itertools.product(*operands):
        choices = {op: side for case in cases for op, side in case.choices.items()}
        if all(choices[op] == side for case in cases for op, side in case.choices.items()):
            yield [case.size for case in cases], choices


class Polynomials:
    """`opaque` picks values that stay symbols, however they are made."""

    def __init__(
        self, kernel: func.FuncOp, bounds: Bounds, opaque: Callable[[SSAValue], bool] = lambda _: False
    ) -> None:
        self.bounds, self._opaque = bounds, opaque
        # The kernel's arguments keep their names, so that these polynomials compare with tensors' shapes.
        self.symbols = tile.symbols_of(kernel)
        self._names = {value: name for name, value in self.symbols.items()}
        self._cases = {value: [_Case(Size.of(name), {})] for value, name in self._names.items()}

    def cases(self, *values: SSAValue) -> list[list[Size]]:
        """In each case, a polynomial for each of the values."""
        return [sizes for sizes, _ in _consistent([self._cases_of(value, 0) for value in values])]

    def bound(self, size: Size) -> Bound:
        return self.bounds.of_size(size, self.symbols)

    def _cases_of(self, value: SSAValue, depth: int) -> list[_Case]:
        if value not in self._cases:
            cases = self._expand(value, depth + 1) if depth < _MAX_DEPTH else []
            simple = 0 < len(cases) <= _MAX_CASES and all(
                len(case.size.terms) <= _MAX_TERMS for case in cases
            )
            self._cases[value] = cases if simple else self._as_symbol(value)
        return self._cases[value]

    def _as_symbol(self, value: SSAValue) -> list[_Case]:
        if value not in self._names:
            self._names[value] = self._new_name(value)
        return [_Case(Size.of(self._names[value]), {})]

    def _new_name(self, value: SSAValue) -> str:
        name = f"%{len(self.symbols)}"
        self.symbols[name] = value
        return name

    def _expand(self, value: SSAValue, depth: int) -> list[_Case]:
        bound, op = self.bounds(value), value.owner
        if bound.low == bound.high:
            return [_Case(Size.of(bound.low), {})]
        if self._opaque(value):
            return []
        if isinstance(op, tile.AssumeOp):
            return self._cases_of(op.source, depth)
        if isinstance(op, tile.ViewOp):
            return [self._with_new_tile_symbols(case) for case in self._cases_of(op.source, depth)]
        if not isinstance(op, tile.MapOp) or not all(map(is_integral, op.of)) or self.bounds.may_wrap(value):
            return []
        kind, operands = op.kind.data, [self._cases_of(operand, depth) for operand in op.of]
        if kind in ("cast", "broadcast"):
            return operands[0]
        if kind in ("min", "max"):
            # A tile's elements each choose for themselves.
            choices = [{} if is_tile(value) else {op: side} for side in (0, 1)]
            return [_Case(x.size, {**x.choices, **own}) for own, xs in zip(choices, operands) for x in xs]
        if kind not in ("add", "sub", "neg"):  # cases within a factor, such as a tile's number, prove nothing
            operands = [cases if len(cases) == 1 else self._as_symbol(x) for x, cases in zip(op.of, operands)]
        if kind in _RING:
            return [_Case(_RING[kind](*sizes), choices) for sizes, choices in _consistent(operands)]
        if kind in FUNCTIONS:
            return [_Case(Size.call(kind, *sizes), choices) for sizes, choices in _consistent(operands)]
        return []

    def _with_new_tile_symbols(self, case: _Case) -> _Case:
        """A tile and its transpose must not cancel."""
        tiles = [name for name in sorted(case.size.symbols) if is_tile(self.symbols[name])]
        renamed = {name: Size.of(self._new_name(self.symbols[name])) for name in tiles}
        return _Case(case.size.substitute(renamed), case.choices)
