"""Integer scalars as polynomials. Unlike `Polynomials` it needs no bounds, which come late."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import FUNCTIONS, Size
from tilec.dialects import tile
from tilec.dialects.types import dtype_of, is_scalar

_RING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_MAX_TERMS = 16


class Formulas:
    """Call it on a value. Arguments keep their names; what is no polynomial gets one like `%7`."""

    def __init__(self, kernel: func.FuncOp) -> None:
        self._known = {value: Size.of(name) for name, value in tile.symbols_of(kernel).items()}

    def __call__(self, value: SSAValue) -> Size:
        waiting = [value]  # a stack, since a chain of operations may be longer than Python's
        while waiting:
            top = waiting.pop()
            if top in self._known:
                continue
            if unknown := [operand for operand in _operands(top) if operand not in self._known]:
                waiting += [top, *unknown]
                continue
            size = self._expand(top)
            simple = size is not None and len(size.terms) <= _MAX_TERMS
            self._known[top] = size if size and simple else Size.of(f"%{len(self._known)}")
        return self._known[value]

    def _expand(self, value: SSAValue) -> Size | None:
        op = value.owner
        if isinstance(op, tile.ConstantOp) and _is_position(value):
            return Size.of(int(op.number))
        if not isinstance(op, tile.MapOp) or not _operands(value):
            return None
        kind, operands = op.kind.data, [self._known[operand] for operand in op.of]
        if kind == "cast":
            return operands[0]
        if kind in FUNCTIONS:
            return Size.call(kind, *operands)
        return _RING[kind](*operands) if kind in _RING else None


def is_of_arguments(size: Size) -> bool:
    """Whether it mentions the kernel's arguments alone, so that it may stand in a type."""
    return not any(symbol.startswith("%") for symbol in size.symbols)


def _is_position(value: SSAValue) -> bool:
    return is_scalar(value) and dtype_of(value) is dtypes.i64


def _operands(value: SSAValue) -> Sequence[SSAValue]:
    op = value.owner
    return (
        op.of if isinstance(op, tile.MapOp) and _is_position(value) and dtype_of(op.of[-1]).is_integer else ()
    )
