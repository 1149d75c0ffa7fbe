"""Functions of each element. Those that need more than a few operations are in prelude.tile."""

from __future__ import annotations

import math
from functools import partial

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.tile.elementwise import SMOOTH
from tilec.frontend.folding import Number, fold_function
from tilec.frontend.library.registry import builtin, register
from tilec.frontend.lowering.broadcasting import elementwise
from tilec.frontend.lowering.conversions import arithmetic_type, as_operand, convert, materialize, own_type
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.operators import arithmetic, select
from tilec.frontend.lowering.prelude import call_prelude
from tilec.frontend.lowering.values import Operand, Value, describe

_PRIMITIVES = ("sqrt", "rsqrt", "exp", "exp2", "log2")
_IN_PRELUDE = ("log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf")


def _float_function(name: str, emit: Emitter, x: Value) -> Value:
    operand = as_operand(emit, x)
    if isinstance(operand, Number):
        return fold_function(name, operand)
    is_double = own_type(operand) is dtypes.f64
    if is_double and name != "sqrt":
        raise emit.error(f"`{name}` does not take f64", f"convert first: `{name}(x.to(f32))`")
    operand = operand if is_double else convert(emit, operand, dtypes.f32)
    return emit.map(name, operand) if name in _PRIMITIVES else call_prelude(emit, name, operand)


def _rounding(name: str, emit: Emitter, x: Value) -> Value:
    operand = as_operand(emit, x)
    if isinstance(operand, Number):
        return fold_function(name, operand) if isinstance(operand, float) else int(operand)
    operand = convert(emit, operand, own_type(operand).wide)
    return emit.map(name, operand) if own_type(operand).is_float else operand


def _binary(kind: str, emit: Emitter, a: Value, b: Value) -> Value:
    return arithmetic(emit, kind, as_operand(emit, a), as_operand(emit, b))


def _random(name: str, emit: Emitter, seed: Value, i: Value) -> Value:
    key, position = as_operand(emit, seed), as_operand(emit, i)
    for operand in (key, position):
        if not own_type(operand).is_integer:
            raise emit.error(f"`{name}` takes integers, not {describe(operand)}")
    return call_prelude(emit, name, convert(emit, key, dtypes.u64), materialize(emit, position, dtypes.i64))


for _name in (*_PRIMITIVES, *_IN_PRELUDE):
    register(_name, partial(_float_function, _name))
for _name in ("floor", "ceil", "round"):
    register(_name, partial(_rounding, _name))
for _name, _kind in (("minimum", "min"), ("maximum", "max"), ("cdiv", "cdiv")):
    register(_name, partial(_binary, _kind))
for _name in ("rand", "randn"):
    register(_name, partial(_random, _name))


@builtin
def abs_(emit: Emitter, x: Value) -> Operand:
    operand = as_operand(emit, x)
    if isinstance(operand, Number):
        return abs(operand)
    return emit.map("abs", convert(emit, operand, own_type(operand).wide))


@builtin
def clip(emit: Emitter, x: Value, low: Value, high: Value) -> Value:
    result = as_operand(emit, x)
    for kind, bound in (("max", low), ("min", high)):
        if bound is not None:
            result = arithmetic(emit, kind, result, as_operand(emit, bound))
    return result


@builtin
def where(emit: Emitter, condition: Value, a: Value, b: Value) -> Value:
    return select(emit, condition, a, b)


@builtin
def isnan(emit: Emitter, x: Value) -> Value:
    operand = as_operand(emit, x)
    return arithmetic(emit, "ne", operand, operand)


@builtin
def isinf(emit: Emitter, x: Value) -> Value:
    return arithmetic(emit, "eq", abs_(emit, x), math.inf)


@builtin
def _smooth(emit: Emitter, x: Operand) -> Operand:
    if isinstance(x, SSAValue) and isinstance(x.owner, tile.MapOp):
        x.owner.attributes[SMOOTH] = UnitAttr()
    return x


@builtin
def fma(emit: Emitter, a: Value, b: Value, c: Value) -> SSAValue:
    operands = [as_operand(emit, x) for x in (a, b, c)]
    dtype = arithmetic_type(emit, operands)
    return elementwise(
        emit, "fma", *(materialize(emit, x, dtype if dtype.is_float else dtypes.f32) for x in operands)
    )
