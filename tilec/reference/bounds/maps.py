"""Which rule bounds each `tile.map`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.tile.elementwise import COMPARISONS, RANDOM
from tilec.dialects.types import dtype_of
from tilec.reference.bounds import arithmetic, elementary, functions, roundings
from tilec.reference.bounds.freedoms import Freedoms, kind_of, may_fuse, must_be_precise
from tilec.reference.bounds.intervals import ULP, Analysis, Interval, finite, interval
from tilec.reference.elementwise import map_function

# In `exp(a - b)` the subtraction may take in the factor log2(e), for as long as `b` is no larger than this.
_LARGEST_FUSED = 512

Rule = Callable[..., Interval]


def rule_of(op: tile.MapOp, freedoms: Freedoms, analysis: Analysis, values: Mapping[SSAValue, Any]) -> Rule:
    kind, source, result = op.kind.data, dtype_of(op.of[-1]), dtype_of(op.result)
    if kind in ("broadcast", "ptx"):
        return lambda *operands: operands[-1]
    if kind == "select":
        return lambda condition, a, b: arithmetic.selected(condition, a, b, analysis)
    if kind in COMPARISONS:
        return lambda a, b: arithmetic.compared(kind, a, b, source)
    if kind in ("min", "max"):
        return lambda a, b: arithmetic.extreme(kind, a, b, analysis)
    if kind == "cast" and result is dtypes.bool_:
        return lambda x: arithmetic.compared("ne", x, interval(np.zeros((), x.low.dtype)), source)
    if op in freedoms.loose:
        return lambda x: roundings.loosely_rounded(x, source, result, analysis)
    if kind in ("cast", "bitcast"):
        convert = roundings.converted if kind == "cast" else roundings.reinterpreted
        return lambda x: convert(x, source, result, analysis)
    if kind in RANDOM:
        return functions.uniform if kind == "rand" else functions.normal
    if not source.is_float:
        function = map_function(kind, source, result)
        return lambda *operands: arithmetic.on_integers(kind, function, list(operands), source)
    return _on_floats(op, analysis, values)


def _on_floats(op: tile.MapOp, analysis: Analysis, values: Mapping[SSAValue, Any]) -> Rule:
    kind, dtype = op.kind.data, dtype_of(op.result)
    if kind in elementary.ULPS or (dtype is dtypes.f64 and kind in elementary.ULPS_IN_F64):
        return lambda *operands: elementary.bounded(kind, dtype, *operands)
    is_precise = kind in (*functions.INVERSES, "div") and must_be_precise(op)
    if kind in ("exp", "exp2"):
        return lambda x: functions.monotonic(
            kind, x, dtype, is_precise, 2 * ULP * np.minimum(_cancelled(op.of[0], values), _LARGEST_FUSED)
        )
    if kind == "sub":
        cancels = not may_fuse(op)
        return lambda a, b: arithmetic.subtract(a, b, dtype, analysis, cancels)
    if kind in ("floor", "ceil", "round"):
        return lambda x: analysis.distinct(x.moved(map_function(kind, dtype, dtype)))
    if kind in functions.MONOTONIC:
        return lambda x: functions.monotonic(kind, x, dtype, is_precise)
    rules: dict[str, Rule] = {
        "neg": arithmetic.negated,
        "abs": arithmetic.absolute,
        "add": lambda a, b: arithmetic.add(a, b, dtype, analysis),
        "mul": lambda a, b: arithmetic.multiply(a, b, dtype, analysis),
        "fma": lambda a, b, c: arithmetic.add(arithmetic.multiply(a, b, dtype, analysis), c, dtype, analysis),
        "div": lambda a, b: functions.quotient(a, b, dtype, is_precise),
        "power": lambda x, y: functions.power(x, y, dtype),
        "tan": lambda x: functions.quotient(
            functions.sine("sin", x, dtype), functions.sine("cos", x, dtype), dtype, False
        ),
        **dict.fromkeys(("sin", "cos"), lambda x: functions.sine(kind, x, dtype)),
        **dict.fromkeys(
            ("floor_divide", "remainder"), lambda a, b: analysis.distinct(functions.floored(kind, a, b))
        ),
    }
    return rules[kind]


def _cancelled(value: SSAValue, values: Mapping[SSAValue, Any]) -> Any:
    """The size of what cancels in a difference, or in a multiple of one."""
    op = value.owner
    if not isinstance(op, tile.MapOp) or kind_of(op) not in ("add", "sub", "mul"):
        return 0.0
    a, b = (finite(values[x].magnitude) for x in op.of)
    if kind_of(op) != "mul":
        return np.minimum(a, b)
    first, second = (_cancelled(x, values) if kind_of(x.owner) != "mul" else 0.0 for x in op.of)
    return first * b + second * a
