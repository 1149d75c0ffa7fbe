"""Lets `/`, roots, `exp2` and `log2` take the hardware's approximations wherever a few ulp cannot show.

    %q = tile.map div(%x, %y)                ─►      %q = tile.map quick_div(%x, %y)
    %h = tile.map cast(%q) : bf16                    %h = tile.map cast(%q) : bf16

`analysis/sensitivity.py` says where they can. A divisor that many elements share is inverted once; where they
can show, to twice f32's digits, and each quotient is rounded from a product with that.
"""

from __future__ import annotations

import functools
import math

import numpy as np
from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.bounds import Bounds, is_integral
from tilec.analysis.copies import copies_in
from tilec.analysis.sensitivity import needing_exact
from tilec.analysis.twins import Twins
from tilec.dialects import tile
from tilec.dialects.build import Builder, Operand
from tilec.dialects.forms import Form
from tilec.dialects.tile.elementwise import HAVE_QUICK_FORMS, OF_EXP, SMOOTH
from tilec.dialects.types import dtype_of, is_scalar, is_tile, shape_of
from tilec.passes.rewriting import kernels_in, ops_in, replace
from tilec.reference.elementwise import evaluate_map

_LOG2_E = (math.log2(math.e), float(np.float32(math.log2(math.e))))
_FAR = 2.0**96  # within this factor of 1, both parts of a divisor's reciprocal are normal numbers


class ChooseQuickForms(ModulePass):
    name = "choose-quick-forms"
    needs = Form.EXCHANGED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            bounds = Bounds(kernel)
            for candidate, is_exact in _choices(kernel):
                if candidate.kind.data == "div":
                    _choose_division(candidate, is_exact, bounds)
                elif not is_exact and (is_tile(candidate.result) or candidate.kind.data != "sqrt"):
                    candidate.kind = StringAttr(f"quick_{candidate.kind.data}")


def _choices(kernel: func.FuncOp) -> list[tuple[tile.MapOp, bool]]:
    """Each operation that has a quick form, and whether it must be exact. Twins agree."""
    candidates = [
        op
        for stage in tile.stages_in(kernel)
        for op in ops_in(stage, tile.MapOp)
        if op.kind.data in HAVE_QUICK_FORMS and dtype_of(op.result) is dtypes.f32
    ]
    if not candidates:
        return []
    strict = [op for op in candidates if SMOOTH not in op.attributes]
    exact, formula = needing_exact([op for op in strict if op.kind.data != "exp2"], kernel), Twins(kernel)
    powers = {  # which may be a scale, and subnormal
        formula(op.result)
        for op in strict
        if op.kind.data == "exp2"
        and OF_EXP not in op.attributes
        and not _is_whole_by_chance(op.of[0], formula)
    }
    exact |= {op for op in strict if formula(op.result) in powers}
    return [(op, op in exact) for op in candidates]


def _is_whole_by_chance(exponent: SSAValue, formula: Twins) -> bool:
    """Whether it is `exp`'s, or comes from a matrix product. Then only 0 matters, and 2⁰ is always exact."""
    waiting, seen = [exponent], {exponent}
    while waiting:
        value = waiting.pop()
        number, op = tile.constant_of(value), value.owner
        if formula(value).kind == "dot" or abs(number or 0) in _LOG2_E:
            return True
        if isinstance(op, tile.MapOp):
            sources = () if op.kind.data in ("floor", "ceil", "round") else op.of
        else:
            sources = [x for x, copy in copies_in(op) if copy is value] if isinstance(op, Operation) else ()
        found = {x for x in sources if (is_tile(x) or is_scalar(x)) and dtype_of(x).is_float} - seen
        seen |= found
        waiting += found
    return False


def _choose_division(op: tile.MapOp, is_exact: bool, bounds: Bounds) -> None:
    builder, (dividend, divisor) = Builder.before(op), op.of
    while source := tile.operands_of(divisor, "broadcast"):
        divisor = source[0]
    number = tile.constant_of(divisor)
    counts = [bounds(x) for x in tile.operands_of(divisor, "cast") if is_integral(x)]  # as of a mean
    if counts and counts[0].low == counts[0].high < 1 << 53:
        number = counts[0].low

    def finish(kind: str, *operands: Operand) -> None:
        values = [x if isinstance(x, SSAValue) else builder.constant(x, dtypes.f32) for x in operands]
        result = builder.add(tile.MapOp(kind, values, op.result.type))
        result.attributes |= op.attributes
        replace(op, result.results)

    if SMOOTH in op.attributes and tile.constant_of(dividend) == 1:
        op.kind = StringAttr("quick_div")
    elif SMOOTH in op.attributes:
        inverse = builder.add(tile.MapOp("quick_reciprocal", [divisor], divisor.type))
        inverse.attributes |= op.attributes
        finish("mul", dividend, inverse.result)
    elif not is_tile(op.result):  # scalars are few
        return
    elif number and 1 / _FAR < abs(number) < _FAR and (not is_exact or abs(math.frexp(number)[0]) == 0.5):
        finish("mul", dividend, 1 / float(np.float32(number)))
    elif number is not None or is_scalar(divisor) or shape_of(divisor) != shape_of(op.result):
        is_moderate, shared = bool(counts) and counts[0].low > 0, divisor if number is None else number
        if not is_moderate and (scale := _moderating(builder, shared)) != 1:
            dividend, shared = _map(builder, "mul", dividend, scale), _map(builder, "mul", shared, scale)
        if is_exact:
            high, low = _reciprocal(builder, shared, is_moderate)
            finish("fma", dividend, high, _map(builder, "mul", dividend, low))
        else:
            finish("mul", dividend, _map(builder, "quick_reciprocal", shared))
    elif not is_exact:
        op.kind = StringAttr("quick_div")


def _moderating(builder: Builder, divisor: Operand) -> Operand:
    """A power of two that brings the divisor within `_FAR` of 1."""
    do = functools.partial(_map, builder)
    size = do("abs", divisor)
    return do("select", do("gt", size, _FAR), 2.0**-64, do("select", do("lt", size, 1 / _FAR), 2.0**64, 1.0))


def _reciprocal(builder: Builder, divisor: Operand, is_moderate: bool) -> tuple[Operand, Operand]:
    """In two parts of one sign, so that infinities and zeros come out as from a division."""
    do = functools.partial(_map, builder)
    estimate, negated = do("quick_reciprocal", divisor), do("neg", divisor)
    nearest = do("fma", do("fma", negated, estimate, 1.0), estimate, estimate)
    high = do("mul", nearest, 1 - 2.0**-24)
    low = do("mul", do("fma", negated, high, 1.0), nearest)
    if is_moderate:
        return high, low
    is_ordinary = do("eq", low, low)  # not for a divisor of 0 or infinity
    return do("select", is_ordinary, high, estimate), do("select", is_ordinary, low, estimate)


def _map(builder: Builder, kind: str, *operands: Operand) -> Operand:
    """On f32, and worked out now if it can be."""
    if not any(isinstance(x, SSAValue) for x in operands):
        return evaluate_map(kind, operands, dtypes.f32, dtypes.f32).item()
    values = [x if isinstance(x, SSAValue) else builder.constant(x, dtypes.f32) for x in operands]
    return builder.map(kind, *values)
