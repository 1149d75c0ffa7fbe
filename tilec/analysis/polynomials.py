"""Integer values as polynomials over other values, to prove what ranges alone cannot.

A `min` or a `max` equals one of its operands, so a value has a few *cases*, and what holds in all of
them holds. The end of a range of `tiles(M)` has the cases `128 * i + 128` and `M`.
"""

from __future__ import annotations

import itertools
import operator

from xdsl.dialects import func
from xdsl.ir import SSAValue

from tilec.analysis.bounds import Bound, Bounds, is_integral
from tilec.dialects import tile
from tilec.dialects.types import is_tile
from tilec.sizes import FUNCTIONS, Size

MAX_CASES = 16
MAX_TERMS = 16
MAX_DEPTH = 40
_RING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}


class Polynomials:
    def __init__(self, kernel: func.FuncOp, bounds: Bounds) -> None:
        self.bounds = bounds
        # The kernel's arguments keep their names, so that these polynomials compare with tensors' shapes.
        self.symbols = tile.symbols_of(kernel)
        self._cases = {value: [Size.of(name)] for name, value in self.symbols.items()}

    def cases(self, value: SSAValue, depth: int = 0) -> list[Size]:
        if value not in self._cases:
            cases = self._expand(value, depth + 1) if depth < MAX_DEPTH else []
            simple = 0 < len(cases) <= MAX_CASES and all(len(case.terms) <= MAX_TERMS for case in cases)
            self._cases[value] = cases if simple else [self._new_symbol(value)]
        return self._cases[value]

    def bound(self, size: Size) -> Bound:
        return self.bounds.of_size(size, self.symbols)

    def _new_symbol(self, value: SSAValue) -> Size:
        name = f"%{len(self.symbols)}"
        self.symbols[name] = value
        return Size.of(name)

    def _expand(self, value: SSAValue, depth: int) -> list[Size]:
        bound, op = self.bounds(value), value.owner
        if bound.low == bound.high:
            return [Size.of(bound.low)]
        if isinstance(op, tile.AssumeOp):
            return self.cases(op.source, depth)
        if isinstance(op, tile.ViewOp):
            return [self._with_new_tile_symbols(case) for case in self.cases(op.source, depth)]
        if not isinstance(op, tile.MapOp) or not all(map(is_integral, op.of)) or self.bounds.may_wrap(value):
            return []
        kind, operands = op.kind.data, [self.cases(operand, depth) for operand in op.of]
        if kind in ("cast", "broadcast", "min", "max"):
            return list(dict.fromkeys(itertools.chain(*operands)))
        if kind in _RING:
            return list(dict.fromkeys(_RING[kind](*choice) for choice in itertools.product(*operands)))
        if kind in FUNCTIONS:
            return [Size.call(kind, left, right) for left, right in itertools.product(*operands)]
        return []

    def _with_new_tile_symbols(self, size: Size) -> Size:
        """A tile and its transpose must not cancel."""
        tiles = [name for name in sorted(size.symbols) if is_tile(self.symbols[name])]
        return size.substitute({name: self._new_symbol(self.symbols[name]) for name in tiles})
