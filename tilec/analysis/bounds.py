"""Integer range and divisibility analysis. For a tile its facts hold of each element, padding too."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from tilec.abi.sizes import Size
from tilec.dialects import sm, tile
from tilec.dialects.types import dtype_of, extents_of, is_scalar, is_tile

MAX_BLOCKS, MAX_CLUSTER = 1 << 29, 8


class Bound(NamedTuple):
    low: int
    high: int
    divisor: int = 1  # 0 for the value 0, which everything divides

    @staticmethod
    def exactly(value: int) -> Bound:
        return Bound(value, value, abs(value))

    def within(self, low: int, high: int) -> bool:
        return low <= self.low and self.high <= high

    def divisible_by(self, divisor: int) -> bool:
        return self.divisor % divisor == 0


_TRUTH = Bound(0, 1)
_ANYTHING = Bound(-(1 << 128), 1 << 128)


def _decided(always: bool, never: bool) -> Bound:
    return Bound.exactly(int(always)) if always or never else _TRUTH


def _quotient(a: Bound, b: Bound, up: bool) -> Bound:
    if b.low < 0:
        return Bound(-max(-a.low, a.high), max(-a.low, a.high))
    ends = [-(-x // y) if up else x // y for x in (a.low, a.high) for y in (max(b.low, 1), max(b.high, 1))]
    ends += [0] if b.low == 0 else []
    exact = b.low == b.high > 0 and a.divisible_by(b.low)
    return Bound(min(ends), max(ends), a.divisor // b.low if exact else 1)


def combine(kind: str, operands: Sequence[Bound]) -> Bound:
    """The bound of a map's result, were integers unlimited."""
    a, b = operands[-2:] if len(operands) > 1 else (operands[0], operands[0])
    common = math.gcd(a.divisor, b.divisor)
    match kind:
        case "cast" | "broadcast":
            return a
        case "neg":
            return Bound(-a.high, -a.low, a.divisor)
        case "abs":
            return Bound(0, max(-a.low, a.high), a.divisor)
        case "add":
            return Bound(a.low + b.low, a.high + b.high, common)
        case "sub":
            return Bound(a.low - b.high, a.high - b.low, common)
        case "mul":
            ends = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
            return Bound(min(ends), max(ends), a.divisor * b.divisor)
        case "min":
            return Bound(min(a.low, b.low), min(a.high, b.high), common)
        case "max":
            return Bound(max(a.low, b.low), max(a.high, b.high), common)
        case "select":
            return Bound(min(a.low, b.low), max(a.high, b.high), common)
        case "floordiv" | "udiv" | "cdiv":
            return _quotient(a, b, up=kind == "cdiv")
        case "mod" | "urem" if b.low >= 0:
            return Bound(0, max(0, min(b.high - 1, a.high if a.low >= 0 else b.high)), common)
        case "and" if a.low >= 0 or b.low >= 0:
            return Bound(0, min(x.high for x in (a, b) if x.low >= 0))
        case "or" | "xor" if a.low >= 0 and b.low >= 0:
            return Bound(0, (1 << max(a.high, b.high).bit_length()) - 1)
        case "shr" if b.low == b.high and 0 <= b.low < 64:
            return _quotient(a, Bound.exactly(1 << b.low), up=False)
        case "shl" if b.low == b.high and 0 <= b.low < 64:
            return combine("mul", [a, Bound.exactly(1 << b.low)])
        case "lt" | "ge":
            less, not_less = a.high < b.low, a.low >= b.high
            return _decided(less, not_less) if kind == "lt" else _decided(not_less, less)
        case "gt" | "le":
            return combine("lt" if kind == "gt" else "ge", [b, a])
        case "eq" | "ne":
            equal, apart = a.low == a.high == b.low == b.high, a.high < b.low or b.high < a.low
            return _decided(equal, apart) if kind == "eq" else _decided(apart, equal)
    return _ANYTHING


def is_integral(value: SSAValue) -> bool:
    return (is_tile(value) or is_scalar(value)) and not dtype_of(value).is_float


class Bounds:
    """Call it on a value. It also answers for values made after it."""

    def __init__(self, root: Operation) -> None:
        self._known: dict[SSAValue, Bound] = {}
        for op in root.walk():  # in program order, so that no question recurses far
            for result in filter(is_integral, op.results):
                self(result)

    def __call__(self, value: SSAValue) -> Bound:
        if value not in self._known:
            bound, limits = self._unwrapped(value), dtype_of(value).limits
            if not bound.within(*limits):
                bound = Bound(*limits, math.gcd(bound.divisor, 1 << (dtype_of(value).bits - 1)))
            self._known[value] = bound
        return self._known[value]

    def may_wrap(self, value: SSAValue) -> bool:
        return not self._unwrapped(value).within(*dtype_of(value).limits)

    def of_size(self, size: Size, symbols: Mapping[str, SSAValue]) -> Bound:
        total = Bound.exactly(0)
        for monomial, coefficient in size.terms:
            product = Bound.exactly(coefficient)
            for factor in monomial:
                if isinstance(factor, str):
                    bound = self(symbols[factor])
                else:
                    sides = [self.of_size(side, symbols) for side in (factor.left, factor.right)]
                    bound = combine(factor.function, sides)
                product = combine("mul", [product, bound])
            total = combine("add", [total, product])
        return total

    def _unwrapped(self, value: SSAValue) -> Bound:
        match value.owner:
            case Block() as block:
                return self._of_argument(value, block)
            case tile.ConstantOp() as op:
                return Bound.exactly(int(op.number))
            case tile.MapOp() as op if all(map(is_integral, op.of)):
                return combine(op.kind.data, [self(operand) for operand in op.of])
            case tile.ViewOp() | tile.ReshapeOp() | tile.RepeatOp() | sm.ConvertOp() as op:
                return self(op.source)
            case tile.IotaOp() as op:
                extent = extents_of(value)[op.axis.data]
                return Bound(0, extent - 1 if isinstance(extent, int) else 1 << 62)
            case tile.AssumeOp() as op:
                source = self(op.source)
                low, high = max(source.low, op.low.data), min(source.high, op.high.data)
                # The two contradict each other only in code that never runs.
                return Bound(low, max(low, high), math.lcm(source.divisor, op.divisor.data))
            case tile.RangeOp() as op:
                return Bound(self(op.low).low, max(self(op.low).low, self(op.high).high))
            case tile.CountOp() as op:
                return Bound(0, max(0, self(op.high).high - self(op.low).low))
            case sm.QueryOp() as op if op.what.data is sm.Query.RANK:
                return Bound(0, MAX_CLUSTER - 1)
            case sm.QueryOp() as op:
                return Bound(
                    int(op.what.data is not sm.Query.BLOCK),
                    1024 if op.what.data is sm.Query.MULTIPROCESSORS else MAX_BLOCKS,
                )
        return _ANYTHING

    def _of_argument(self, value: SSAValue, block: Block) -> Bound:
        match block.parent_op():
            case scf.ForOp() as loop if value is block.args[0]:
                first, step = self(loop.lb), self(loop.step)
                last = max(first.low, self(loop.ub).high - 1)
                return Bound(first.low, last, math.gcd(first.divisor, step.divisor))
            case tile.GridOp() as grid:
                return Bound(0, max(0, self(grid.count).high - 1))
        return _ANYTHING
