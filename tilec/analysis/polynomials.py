"""Symbolic analysis: integer values as polynomials over other values, so that `(i + 4) - i` is 4.

`ScalarPolynomials` needs no bounds, which come late. `Polynomials` adds them, to prove what ranges alone
cannot. There a `min` or a `max` equals one of its operands, so a value has a few *cases*, and what holds in
all of them holds. The end of a range of `tiles(M)` has the cases `128 * i + 128` and `M`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import i64
from xdsl.ir import Operation, SSAValue

from tilec.abi.sizes import Size
from tilec.analysis.arithmetic import polynomial_of
from tilec.analysis.bounds import Bound, Bounds, is_integral
from tilec.dialects import tile
from tilec.dialects.types import dtype_of, is_scalar, is_tile

_MAX_CASES = 16


class _Case(NamedTuple):
    size: Size
    choices: dict[Operation, int]  # which operand each scalar `min` or `max` equals


def _consistent(operands: Sequence[list[_Case]]) -> Iterator[tuple[list[Size], dict[Operation, int]]]:
    for cases in itertools.product(*operands):
        choices = {op: side for case in cases for op, side in case.choices.items()}
        if all(choices[op] == side for case in cases for op, side in case.choices.items()):
            yield [case.size for case in cases], choices


def is_of_arguments(size: Size) -> bool:
    """Whether it mentions the kernel's arguments alone, so that it may stand in a type."""
    return not any(symbol.startswith("%") for symbol in size.symbols)


class ScalarPolynomials:
    """Call it on a value. What is no polynomial of others gets a symbol of its own, like `%7`."""

    _fold = staticmethod(polynomial_of)

    def __init__(self, kernel: func.FuncOp | None = None) -> None:
        self.symbols: dict[str, SSAValue] = {}
        self._names: dict[SSAValue, str] = {}
        self._cases: dict[SSAValue, list[_Case]] = {}
        for name, value in tile.symbols_of(kernel).items() if kernel else ():
            self.declare(name, value)

    def declare(self, name: str, argument: SSAValue) -> None:
        """The kernel's arguments keep their names, so that polynomials compare with tensors' shapes."""
        self.symbols[name], self._names[argument] = argument, name
        self._cases[argument] = [_Case(Size.of(name), {})]

    def __call__(self, value: SSAValue | int) -> Size:
        return Size.of(value) if isinstance(value, int) else self._as_one_case(value).size

    def _cases_of(self, value: SSAValue) -> list[_Case]:
        waiting = [value]  # a stack, since a chain of operations may be longer than Python's
        while waiting:
            if (top := waiting.pop()) in self._cases:
                continue
            operands = self._operands(top)
            if unknown := [operand for operand in operands if operand not in self._cases]:
                waiting += [top, *reversed(unknown)]
                continue
            cases = self._expand(top, operands)
            self._cases[top] = cases if 0 < len(cases) <= _MAX_CASES else [self._as_symbol(top)]
        return self._cases[value]

    def _as_one_case(self, value: SSAValue) -> _Case:
        first, *others = self._cases_of(value)
        return self._as_symbol(value) if others else first

    def _as_symbol(self, value: SSAValue) -> _Case:
        if value not in self._names:
            self._names[value] = self._new_name(value)
        return _Case(Size.of(self._names[value]), {})

    def _new_name(self, value: SSAValue) -> str:
        name = f"%{len(self.symbols)}"
        self.symbols[name] = value
        return name

    def _is_exact(self, op: tile.MapOp) -> bool:
        """Whether it gives what unlimited integers would. Without bounds, positions are trusted to."""
        return op.result.type == i64 and dtype_of(op.of[-1]).is_integer

    def _operands(self, value: SSAValue) -> Sequence[SSAValue]:
        """Those to look through to."""
        op = value.owner
        return op.of if isinstance(op, tile.MapOp) and self._is_exact(op) else ()

    def _expand(self, value: SSAValue, operands: Sequence[SSAValue]) -> list[_Case]:
        """No cases where it is no polynomial."""
        op = value.owner
        if isinstance(op, tile.ConstantOp) and is_scalar(value) and is_integral(value):
            return [_Case(Size.of(int(op.number)), {})]
        if not isinstance(op, tile.MapOp) or not operands:
            return []
        if (kind := op.kind.data) in ("cast", "broadcast"):
            return self._cases[operands[0]]
        # Cases within a factor, such as a tile's number, prove nothing.
        is_sum = kind in ("add", "sub", "neg")
        sides = [self._cases[x] if is_sum else [self._as_one_case(x)] for x in operands]
        folded = [(self._fold(kind, *sizes), choices) for sizes, choices in _consistent(sides)]
        cases = [_Case(size, choices) for size, choices in folded if size is not None]
        return cases if len(cases) == len(folded) else []


class Polynomials(ScalarPolynomials):
    """Of any integer tile or scalar. `opaque` picks values that stay symbols, however they are made."""

    def __init__(
        self, kernel: func.FuncOp, bounds: Bounds, opaque: Callable[[SSAValue], bool] = lambda _: False
    ) -> None:
        super().__init__(kernel)
        self.bounds, self._opaque = bounds, opaque

    def cases(self, *values: SSAValue) -> list[list[Size]]:
        """In each case, a polynomial for each of the values."""
        return [sizes for sizes, _ in _consistent([self._cases_of(value) for value in values])]

    def bound(self, size: Size) -> Bound:
        return self.bounds.of_size(size, self.symbols)

    def _is_exact(self, op: tile.MapOp) -> bool:
        return all(map(is_integral, op.of)) and not self.bounds.may_wrap(op.result)

    def _operands(self, value: SSAValue) -> Sequence[SSAValue]:
        bound, op = self.bounds(value), value.owner
        if bound.low == bound.high or self._opaque(value):
            return ()
        return [op.source] if isinstance(op, tile.AssumeOp | tile.ViewOp) else super()._operands(value)

    def _expand(self, value: SSAValue, operands: Sequence[SSAValue]) -> list[_Case]:
        bound, op, sides = self.bounds(value), value.owner, [self._cases[x] for x in operands]
        if bound.low == bound.high:
            return [_Case(Size.of(bound.low), {})]
        if isinstance(op, tile.AssumeOp | tile.ViewOp):
            cases = sides[0] if sides else []
            return list(map(self._with_new_tile_symbols, cases)) if isinstance(op, tile.ViewOp) else cases
        if isinstance(op, tile.MapOp) and op.kind.data in ("min", "max"):
            # A tile's elements each choose for themselves.
            choices = [{} if is_tile(value) else {op: side} for side in (0, 1)]
            return [_Case(x.size, {**x.choices, **own}) for own, xs in zip(choices, sides) for x in xs]
        return super()._expand(value, operands)

    def _with_new_tile_symbols(self, case: _Case) -> _Case:
        """A tile and its transpose must not cancel."""
        tiles = [name for name in sorted(case.size.symbols) if is_tile(self.symbols[name])]
        renamed = {name: Size.of(self._new_name(self.symbols[name])) for name in tiles}
        return _Case(case.size.substitute(renamed), case.choices)
