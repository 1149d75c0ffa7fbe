"""What an error in a float's last bits can do, judged by where the value goes in its kernel.

It follows values through loops, branches, temps and later stages, before or after they have layouts.
"""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from tilec.analysis.copies import copies_in
from tilec.analysis.dataflow import defining_op
from tilec.analysis.signs import Signs, kind_of
from tilec.analysis.twins import Twins
from tilec.dialects import sm, tile
from tilec.dialects.tile.elementwise import SMOOTH
from tilec.dialects.types import TensorType, dtype_of, extents_of, is_scalar


class Fate(enum.Flag):
    NONE = 0
    KEPT = enum.auto()  # stored as it is, in 32 or 64 bits
    CENTRE = enum.auto()  # subtracted as it is from many elements, like a mean
    QUANTISED = enum.auto()  # reaches a float of 8 bits or fewer, where ties are common and steps are large
    DECIDES = enum.auto()  # reaches a step: a rounding to a whole number, a comparison, a sort, a bitcast
    EXPONENT = enum.auto()  # reaches `exp`, which turns an absolute error into a relative one
    POLE = enum.auto()  # reaches a root, a logarithm, a divisor or a test of the sign, where 0 must stay 0
    CANCELS = enum.auto()  # reaches a pole through a sum that may cancel
    SHIFTED = enum.auto()  # reaches `exp` through a sum, like a softmax's scores
    MAXIMUM = enum.auto()  # reaches the largest or least element along an axis
    RECORD = enum.auto()  # reaches one that is kept, which another kernel may subtract

    @property
    def needs_exact(self) -> bool:
        """Whether a quick form, a few ulp off, would show. It cancels in scores less their own maximum."""
        return bool(self & _INEXACT_SHOWS) or (Fate.SHIFTED in self and Fate.MAXIMUM not in self)


_Effects = dict[Fate, Fate]
_INEXACT_SHOWS = Fate.KEPT | Fate.CENTRE | Fate.QUANTISED | Fate.DECIDES | Fate.CANCELS | Fate.RECORD
_COMPUTED_ON = ~(Fate.KEPT | Fate.CENTRE)
_CHOICES = ("select", "neg", "abs", "min", "max")
_POLES = {"div": 1, "reciprocal": 0, "sqrt": 0, "rsqrt": 0, "log2": 0}  # and which operand has it


def needing_exact(ops: Sequence[tile.MapOp], kernel: func.FuncOp) -> set[tile.MapOp]:
    """Those that may not take a quick form. Twins are judged together, so that they agree."""
    fate, formula = Sensitivity(kernel), Twins(kernel)
    together: defaultdict[int, Fate] = defaultdict(lambda: Fate.NONE)
    for op in ops:
        together[formula(op.result).number] |= fate(op.result)
    return {op for op in ops if together[formula(op.result).number].needs_exact}


class Sensitivity:
    def __init__(self, kernel: func.FuncOp) -> None:
        self.signs = Signs(kernel)
        self._fates: defaultdict[SSAValue, Fate] = defaultdict(lambda: Fate.NONE)
        self._waiting: list[SSAValue] = []
        # For each value: what it comes from, which of its fates they share, and what others those give them.
        self._sources: defaultdict[SSAValue, list[tuple[SSAValue, Fate, _Effects]]] = defaultdict(list)
        for argument in kernel.args:
            if isinstance(argument.type, TensorType) and dtype_of(argument).bits >= 32:
                self._add(argument, Fate.KEPT)
        for op in kernel.walk():
            self._read(op)
        while self._waiting:
            value = self._waiting.pop()
            for source, shared, follows in self._sources[value]:
                fate = self._fates[value] & shared
                for cause, effect in follows.items():
                    fate |= effect if cause in fate else Fate.NONE
                self._add(source, fate)

    def __call__(self, value: SSAValue) -> Fate:
        return self._fates[value]

    def _add(self, value: SSAValue, fate: Fate) -> None:
        if fate not in self._fates[value]:
            self._fates[value] |= fate
            self._waiting.append(value)

    def _read(self, op: Operation) -> None:
        if copies := list(copies_in(op)):
            for source, copy in copies:
                self._sources[copy].append((source, ~Fate.NONE, {}))
        elif isinstance(op, tile.MapOp) and op.is_inline_ptx:
            for operand in op.of:
                self._add(operand, Fate.DECIDES)
        elif kind := kind_of(op):
            if dtype_of(op.operands[-1]).is_float:
                self._read_arithmetic(op, kind.removeprefix("quick_"))
        elif isinstance(op, tile.SortOp | tile.PrintOp):
            for operand in op.operands:
                self._add(operand, Fate.DECIDES)
        elif not op.regions:
            addend = op.addend if isinstance(op, tile.DotOp | sm.Mma | sm.FmaDotOp) else None
            for result in [op.sums] if isinstance(op, sm.TensorMmaOp) else op.results:
                self._sources[result] += (
                    (x, _COMPUTED_ON if x is addend else Fate.DECIDES, {}) for x in op.operands
                )

    def _read_arithmetic(self, op: Operation, kind: str) -> None:
        result, is_smooth = op.results[0], SMOOTH in op.attributes
        if kind == "log2" or not is_smooth:
            for operand, fate in _fates_at(op, kind):
                self._add(operand, fate)
        if not dtype_of(result).is_float:
            return
        if is_smooth or kind in ("exp", "exp2", "log2"):
            shared = Fate.DECIDES
        elif kind in _CHOICES or (kind == "cast" and dtype_of(result).bits >= 32):
            shared = ~Fate.CENTRE if kind in ("min", "max") else ~Fate.NONE  # a maximum cancels in any form
        else:
            shared = _COMPUTED_ON
        follows: dict[Fate, Fate] = {}
        if self.signs.may_cancel(op) and not self._adds_an_epsilon(op):
            follows[Fate.POLE] = Fate.CANCELS
        if kind in ("add", "sub"):
            follows[Fate.EXPONENT] = Fate.SHIFTED
        elif kind in ("min", "max") and not isinstance(op, tile.MapOp):
            self._add(op.operands[0], Fate.MAXIMUM)
            follows[Fate.KEPT] = Fate.RECORD
        self._sources[result] += ((operand, shared, follows) for operand in op.operands)

    def _adds_an_epsilon(self, op: Operation) -> bool:
        """A scalar parameter, added to what is not negative, is there to keep it from 0."""
        signed = [x for x in op.operands if self.signs.may_be_negative(x)]
        is_parameter = (is_scalar(x) and isinstance(defining_op(x), func.FuncOp) for x in signed)
        return kind_of(op) == "add" and len(signed) == 1 and all(is_parameter)


def _fates_at(op: Operation, kind: str) -> list[tuple[SSAValue, Fate]]:
    """What the operation itself does to its float operands."""
    first, result = op.operands[0], dtype_of(op.results[0])
    if tile.has_expansion(kind, dtype_of(first)):  # only that will tell
        return [(x, Fate.DECIDES) for x in op.operands]
    if kind in tile.COMPARISONS:
        numbers = [tile.constant_of(x) for x in op.operands]
        if first is op.operands[1] or any(math.isinf(number or 0) for number in numbers):
            return []
        return [(x, Fate.POLE if 0 in numbers else Fate.DECIDES) for x in op.operands]
    if kind in ("floor", "ceil", "round", "bitcast") or not result.is_float:
        return [(first, Fate.DECIDES)]
    if kind == "cast" and result.bits <= 8:
        return [(first, Fate.QUANTISED)]
    if kind == "sub":
        return [(x, Fate.CENTRE) for x in op.operands if extents_of(x) != extents_of(op.results[0])]
    if kind in ("exp", "exp2"):
        return [(first, Fate.EXPONENT)]
    return [(op.operands[_POLES[kind]], Fate.POLE)] if kind in _POLES else []
