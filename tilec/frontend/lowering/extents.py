"""What the language adds to the polynomials by which extents and the lengths of slices are compared."""

from __future__ import annotations

from collections.abc import Hashable

from xdsl.ir import SSAValue

from tilec.abi.sizes import Size
from tilec.analysis.bounds import is_integral
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.dialects import tile
from tilec.dialects.types import dtype_of, is_scalar
from tilec.frontend.folding import fold_sizes


class ExtentPolynomials(ScalarPolynomials):
    """Arithmetic in any integer type counts as exact, so `x[i : i + 4]` has 4 elements whatever `i` is."""

    _fold = staticmethod(fold_sizes)

    def __init__(self) -> None:
        super().__init__()
        self.sizes: set[str] = set()  # the arguments that cannot be negative
        self.steady_loads: set[SSAValue] = set()  # from read-only tensors: the same index, the same value
        self._first_loads: dict[Hashable, SSAValue] = {}

    def add_steady_load(self, load: tile.LoadOp) -> None:
        self.steady_loads.add(load.result)
        if is_scalar(load.result) and is_integral(load.result):
            first = self._first_loads.setdefault((load.base, *map(self, load.starts)), load.result)
            self._cases[load.result] = self._cases_of(first)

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

    def _is_exact(self, op: tile.MapOp) -> bool:
        if not all(is_scalar(x) and dtype_of(x).is_integer for x in op.of):
            return False
        return op.kind.data != "cast" or dtype_of(op.result).bits >= min(32, dtype_of(op.of[0]).bits + 1)
