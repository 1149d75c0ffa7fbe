"""Which floats may be one value of the program, made twice by streaming, fusion or a change of layout.

A *formula* says how a value follows from the arguments, leaving out positions, masks, layouts and types.
Twins have one formula, up to their signs. So may values that differ, such as two rows of one tensor.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from xdsl.dialects import func, scf
from xdsl.ir import Operation, SSAValue

from tilec.analysis.copies import copies_in
from tilec.analysis.signs import kind_of
from tilec.dialects import sm, tile
from tilec.dialects.types import dtype_of


class Formula(NamedTuple):
    kind: str  # of its last operation
    number: int
    sign: int = 1


class Twins:
    def __init__(self, kernel: func.FuncOp) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._formulas: dict[SSAValue, Formula] = {x: self._formula("argument", x) for x in kernel.args}
        # A producer may stand after its consumer.
        fills = (op for op in kernel.walk() if isinstance(op, sm.FetchOp | sm.CopyOp))
        self._tensors = {channel: tensor for op in fills for tensor, channel in copies_in(op)}
        for scan in (op for op in kernel.walk() if isinstance(op, tile.ScanOp)):
            self._formulas |= {x: self._formula("scanned", x.index) for x in scan.combine.block.args}
        for op in kernel.walk(region_first=True):
            copies = list(copies_in(op))
            for source, copy in copies:
                if not isinstance(op, scf.ForOp | scf.WhileOp) or copy.owner is op:
                    self._formulas[copy] = self(source)
            if not copies and len(op.results) == 1:
                self._formulas[op.results[0]] = self._made_by(op)

    def __call__(self, value: SSAValue) -> Formula:
        value = self._tensors.get(value, value)
        return self._formulas.get(value) or self._formula("variable", value.type)

    def _formula(self, kind: str, *parts: Hashable, sign: int = 1) -> Formula:
        return Formula(kind, self._numbers.setdefault((kind, *parts), len(self._numbers)), sign)

    def _made_by(self, op: Operation) -> Formula:
        if isinstance(op, tile.ConstantOp):
            return self._formula("constant", repr(abs(op.number)), sign=-1 if op.number < 0 else 1)
        if isinstance(op, sm.Accumulator | sm.FmaDotOp | tile.DotOp):
            return self._formula("dot")
        kind, operands = kind_of(op), [self(x) for x in op.operands]
        if kind is None or not dtype_of(op.results[0]).is_float:
            return self._formula("other", op if isinstance(op, tile.TempOp) else None)
        if not isinstance(op, tile.MapOp):  # a reduction, perhaps in several steps
            name = f"reduce {kind}"
            return operands[0] if operands[0].kind == name else self._formula(name, operands[0])
        if kind == "fma" and tile.constant_of(op.of[2]) == 0:
            kind, operands = "mul", operands[:2]
        if kind == "cast":
            return operands[0]
        if kind == "neg":
            return operands[0]._replace(sign=-operands[0].sign)
        if kind == "select" and "constant" in (operands[1].kind, operands[2].kind):
            return operands[2 if operands[1].kind == "constant" else 1]
        if kind in ("add", "mul", "min", "max"):
            operands.sort()
        if kind in ("mul", "div", "quick_div"):
            return self._formula(
                kind, *(x.number for x in operands), sign=math.prod(x.sign for x in operands)
            )
        return self._formula(kind, *operands)
