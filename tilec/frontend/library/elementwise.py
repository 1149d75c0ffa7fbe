"""Functions of each element. Those that need more than a few operations are in the prelude."""

from __future__ import annotations

import math
from functools import partial

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.queries import maker
from tilec.dialects.tile.elementwise import CLIPS, SMOOTH, STOP_GRADIENT
from tilec.frontend.folding import Number, fold_function
from tilec.frontend.library.registry import builtin, register
from tilec.frontend.lowering.broadcasting import elementwise
from tilec.frontend.lowering.conversions import (
    arithmetic_type,
    as_operand,
    check_fits,
    convert,
    materialize,
    own_type,
)
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.operators import arithmetic, select
from tilec.frontend.lowering.prelude import call_prelude, function
from tilec.frontend.lowering.values import Operand, Value, describe

_OF_ONE_FLOAT = (
    *("sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sigmoid", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "lgamma"),
)


def as_floats(emit: Emitter, *values: Value) -> list[SSAValue]:
    """In f64 if one of them is, and else in f32."""
    operands = [as_operand(emit, x) for x in values]
    dtype = dtypes.f64 if dtypes.f64 in map(own_type, operands) else dtypes.f32
    return [materialize(emit, x, dtype) for x in operands]


def _float_function(name: str, emit: Emitter, x: Value) -> Value:
    if isinstance(x, Number):
        return fold_function(name, x)
    return function(emit, name, *as_floats(emit, x))


def _of_two_floats(name: str, emit: Emitter, a: Value, b: Value) -> Value:
    if isinstance(a, Number) and isinstance(b, Number):
        return fold_function(name, a, b)
    if name == "copysign":
        return call_prelude(emit, name, *as_floats(emit, a, b), file="elementary")
    return function(emit, name, *as_floats(emit, a, b))


def _bit_count(name: str, emit: Emitter, x: Value) -> Value:
    operand = as_operand(emit, x)
    if own_type(operand).is_float:
        raise emit.error(
            f"`{name}` takes integers, not {describe(operand)}", "`bitcast` gives a float's bits"
        )
    if isinstance(operand, int):
        check_fits(emit, operand, dtypes.i64 if operand < 0 else dtypes.u64)
        bits = operand % (1 << 64)
        return bits.bit_count() if name == "popcount" else 64 - bits.bit_length()
    return call_prelude(emit, name, convert(emit, operand, own_type(operand).wide), file="elementary")


def _rounding(name: str, emit: Emitter, x: Value) -> Value:
    operand = as_operand(emit, x)
    if isinstance(operand, Number):
        return fold_function(name, operand) if isinstance(operand, float) else int(operand)
    operand = convert(emit, operand, own_type(operand).wide)
    if not own_type(operand).is_float:
        return operand
    if name == "trunc":
        return select(emit, emit.map("lt", operand, 0), emit.map("ceil", operand), emit.map("floor", operand))
    return emit.map(name, operand)


def _binary(kind: str, emit: Emitter, a: Value, b: Value) -> Value:
    return arithmetic(emit, kind, as_operand(emit, a), as_operand(emit, b))


def _random(name: str, emit: Emitter, seed: Value, i: Value) -> Value:
    key, position = as_operand(emit, seed), as_operand(emit, i)
    for operand in (key, position):
        if not own_type(operand).is_integer:
            raise emit.error(f"`{name}` takes integers, not {describe(operand)}")
    bits = emit.cast(convert(emit, key, dtypes.u64), dtypes.i64)
    return function(emit, name, bits, materialize(emit, position, dtypes.i64))


for _name in _OF_ONE_FLOAT:
    register(_name, partial(_float_function, _name))
for _name in ("atan2", "hypot", "copysign"):
    register(_name, partial(_of_two_floats, _name))
for _name in ("popcount", "clz"):
    register(_name, partial(_bit_count, _name))
for _name in ("floor", "ceil", "round", "trunc"):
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
def sign(emit: Emitter, x: Value) -> Operand:
    operand = as_operand(emit, x)
    if own_type(operand).is_float:  # what is neither above nor below 0 is a zero or NaN
        rest = select(emit, arithmetic(emit, "lt", operand, 0), -1.0, abs_(emit, operand))
        return select(emit, arithmetic(emit, "gt", operand, 0), 1.0, rest)
    at_most_1 = arithmetic(emit, "min", operand, 1)
    return arithmetic(emit, "max", at_most_1, -1) if own_type(operand).kind == "signed" else at_most_1


@builtin
def clip(emit: Emitter, x: Value, low: Value, high: Value) -> Value:
    result = as_operand(emit, x)
    for kind, bound in (("max", low), ("min", high)):
        if bound is not None:
            result = arithmetic(emit, kind, result, as_operand(emit, bound))
            if isinstance(result, SSAValue) and own_type(result).is_float:
                maker(result, tile.MapOp).attributes[CLIPS] = UnitAttr()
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
def stop_gradient(emit: Emitter, x: Value) -> Operand:
    operand = as_operand(emit, x)
    if isinstance(operand, Number):
        return operand
    op = emit.add(tile.MapOp("cast", [operand], operand.type))
    op.attributes[STOP_GRADIENT] = UnitAttr()
    return op.result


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
