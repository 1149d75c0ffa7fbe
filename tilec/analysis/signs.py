"""Which floats cannot be negative, and so which sums cannot cancel."""

from __future__ import annotations

from collections import defaultdict

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from tilec.analysis.bounds import Bounds, is_integral
from tilec.analysis.copies import copies_in
from tilec.dialects import sm, tile
from tilec.dialects.types import dtype_of

_NEVER_NEGATIVE = ("abs", "exp", "exp2", "sqrt", "rsqrt", "quick_exp2", "quick_sqrt", "quick_rsqrt")
_KEEP_THE_SIGN = ("add", "mul", "div", "quick_div", "quick_reciprocal", "fma", "min", "max", "select", "cast")


class Signs:
    def __init__(self, kernel: func.FuncOp) -> None:
        follows: defaultdict[SSAValue, list[SSAValue]] = defaultdict(list)
        waiting: list[SSAValue] = list(kernel.args)
        bounds = Bounds(kernel)
        for op in kernel.walk():
            copies = list(copies_in(op))
            for source, copy in copies:
                follows[source].append(copy)
            if (sources := _sources_of_sign(op, bounds)) is not None:
                for source in sources:
                    follows[source] += op.results
            elif not copies:
                waiting += op.results
                waiting += (x for region in op.regions for block in region.blocks for x in block.args)
        self._signed: set[SSAValue] = set()
        while waiting:
            if (value := waiting.pop()) not in self._signed:
                self._signed.add(value)
                waiting += follows[value]

    def may_be_negative(self, value: SSAValue) -> bool:
        return value in self._signed

    def may_cancel(self, op: Operation) -> bool:
        """Whether it adds terms whose signs may differ."""
        kind = kind_of(op)
        return kind == "sub" or (kind in ("add", "fma") and self.may_be_negative(op.results[0]))


def kind_of(op: Operation) -> str | None:
    """Of a map or a reduction."""
    return op.kind.data if isinstance(op, tile.MapOp | tile.ReduceOp | sm.WarpReduceOp) else None


def _sources_of_sign(op: Operation, bounds: Bounds) -> list[SSAValue] | None:
    """The operands of which one must be negative if the result is; None if it can be so anyway."""
    kind = kind_of(op)
    if isinstance(op, tile.ConstantOp):
        return None if op.number < 0 else []
    if kind in _NEVER_NEGATIVE or isinstance(op, tile.TempOp):
        return []
    if kind not in _KEEP_THE_SIGN or not dtype_of(op.results[0]).is_float:
        return None
    if kind == "cast" and is_integral(op.operands[0]):
        return None if bounds(op.operands[0]).low < 0 else []
    is_square = kind in ("mul", "fma") and isinstance(op, tile.MapOp) and op.operands[0] is op.operands[1]
    return list(op.operands[2 if is_square else 1 if kind == "select" else 0 :])
