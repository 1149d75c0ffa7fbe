"""Integer scalars as polynomials, which is how extents and the lengths of slices are compared."""

from __future__ import annotations

from collections.abc import Hashable

from xdsl.ir import SSAValue

from tilec.abi.sizes import Size
from tilec.dialects import tile
from tilec.dialects.types import dtype_of, is_scalar
from tilec.frontend.folding import fold_sizes

_DEEPEST = 100  # operations looked through from one value


class Polynomials:
    """What is no polynomial of the kernel's arguments gets a symbol of its own, so `(i + 4) - i` is 4."""

    def __init__(self) -> None:
        self.symbols: dict[str, SSAValue] = {}  # the sizes and the integer scalar parameters
        self.sizes: set[str] = set()  # those that cannot be negative
        self.steady_loads: set[SSAValue] = set()  # from read-only tensors: the same index, the same value
        self._known: dict[SSAValue, Size] = {}
        self._unknowns: dict[Hashable, Size] = {}

    def declare(self, name: str, value: SSAValue) -> None:
        self.symbols[name] = value
        self._known[value] = Size.of(name)

    def of(self, value: SSAValue | int, depth: int = 0) -> Size:
        if isinstance(value, int):
            return Size.of(value)
        if value not in self._known:
            found = self._look_through(value, depth + 1) if depth < _DEEPEST else None
            self._known[value] = found or self._unknown(value)
        return self._known[value]

    def is_fixed(self, size: Size) -> bool:
        """Whether it depends on constants, sizes and scalar parameters alone."""
        return size.symbols <= self.symbols.keys()

    def is_never_negative(self, size: Size) -> bool:
        return all(
            coefficient > 0
            and all(
                factor in self.sizes
                if isinstance(factor, str)
                else self.is_never_negative(factor.left) and self.is_never_negative(factor.right)
                for factor in monomial
            )
            for monomial, coefficient in size.terms
        )

    def _look_through(self, value: SSAValue, depth: int) -> Size | None:
        op = value.owner
        if isinstance(op, tile.ConstantOp):
            return Size.of(int(op.number))
        if isinstance(op, tile.LoadOp) and value in self.steady_loads:
            return self._unknown((op.base, *(self.of(start, depth) for start in op.starts)))
        if not isinstance(op, tile.MapOp) or not all(is_scalar(x) and dtype_of(x).is_integer for x in op.of):
            return None
        kind, operands = op.kind.data, [self.of(x, depth) for x in op.of]
        if kind == "cast":
            keeps_value = dtype_of(value).bits >= min(32, dtype_of(op.of[0]).bits + 1)
            return operands[0] if keeps_value else None
        if kind == "neg":
            return -operands[0]
        return fold_sizes(kind, operands[0], operands[1]) if len(operands) == 2 else None

    def _unknown(self, key: Hashable) -> Size:
        return self._unknowns.setdefault(key, Size.of(f"?{len(self._unknowns)}"))
