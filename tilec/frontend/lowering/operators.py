"""Python's operators on constants, scalars, tiles and ranges."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.types import dtype_of, extents_of
from tilec.dtypes import DType
from tilec.frontend.files import Defined
from tilec.frontend.folding import BITWISE, SPELLINGS, Number, check_bits, fold
from tilec.frontend.lowering.broadcasting import combined_extents, elementwise, mismatch, with_rank
from tilec.frontend.lowering.conversions import (
    arithmetic_type,
    as_condition,
    as_operand,
    as_position,
    as_tile,
    as_truth,
    materialize,
    own_type,
    shared_type,
)
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.prelude import function
from tilec.frontend.lowering.values import Builtin, Operand, Range, Value, describe, shape_of
from tilec.frontend.suggestions import for_mixed_product

_EIGHT_BIT_FLOATS = {dtypes.f8e4m3, dtypes.f8e5m2}
_LONGEST_PRODUCT = 64  # a larger whole power of a float is not multiplied out


def binary(emit: Emitter, kind: str, left: Value, right: Value) -> Value:
    """An operator on any values. `kind` is as in BINARY_KINDS."""
    if kind in ("add", "sub", "mul") and (isinstance(left, Range) or isinstance(right, Range)):
        return _move_range(emit, kind, left, right)
    if kind == "add" and isinstance(left, tuple) and isinstance(right, tuple):
        return checked_tuple(emit, left + right)
    if kind in ("eq", "ne") and any(
        x is None or isinstance(x, DType | Builtin | Defined) for x in (left, right)
    ):
        return (left == right) == (kind == "eq")
    return arithmetic(emit, kind, as_operand(emit, left), as_operand(emit, right))


def checked_tuple(emit: Emitter, items: tuple[Value, ...]) -> tuple[Value, ...]:
    """Counts its leaves as work, since `t = (t, t)` doubles them for nothing."""
    pending = list(items)
    while pending:
        emit.count_step()
        item = pending.pop()
        pending += item if isinstance(item, tuple) else ()
    return items


def arithmetic(emit: Emitter, kind: str, left: Operand, right: Operand) -> Operand:
    if isinstance(left, Number) and isinstance(right, Number):
        return fold(kind, left, right, emit.place)
    dtype = arithmetic_type(emit, (left, right))
    if kind in ("and", "or", "xor") and own_type(left) is own_type(right) is dtypes.bool_:
        dtype = dtypes.bool_
    elif kind == "div" and not dtype.is_float:
        dtype = dtypes.f32
    elif kind in (*BITWISE, "cdiv") and dtype.is_float:
        hint = "put comparisons in brackets: `(a < b) & (c < d)`" if kind in ("and", "or") else None
        hint = "for a power, write `**`" if kind == "xor" else hint
        raise emit.error(f"`{SPELLINGS.get(kind, kind)}` needs integers, not {dtype}", hint)
    if kind == "pow":
        return _power(emit, left, right, dtype)
    a, b = materialize(emit, left, dtype), materialize(emit, right, dtype)
    if kind in ("floordiv", "mod") and dtype.is_float:
        wide = (emit.cast(x, dtypes.f64) for x in (a, b))
        return emit.cast(function(emit, "remainder" if kind == "mod" else "floor_divide", *wide), dtype)
    return elementwise(emit, kind, a, b)


def unary(emit: Emitter, operator: str, value: Value) -> Operand:
    if operator == "not":
        truth = as_condition(emit, value)
        return not truth if isinstance(truth, bool) else emit.map("not", truth)
    value = as_operand(emit, value)
    dtype = own_type(value)
    if operator == "~" and dtype.is_float:
        raise emit.error(f"`~` needs integers or truth values, not {describe(value)}")
    if isinstance(value, Number):
        if operator == "~":
            return not value if isinstance(value, bool) else check_bits(~int(value), emit.place)
        return -value if operator == "-" else +value
    if operator == "~":
        return emit.map("not", value if dtype is dtypes.bool_ else emit.cast(value, dtype.wide))
    wide = emit.cast(value, dtype.wide)
    return emit.map("neg", wide) if operator == "-" else wide


def select(emit: Emitter, condition: Value, then: Value, otherwise: Value) -> Operand:
    """The language's `where`."""
    truth, branches = as_truth(emit, condition), (as_operand(emit, then), as_operand(emit, otherwise))
    dtype = shared_type(emit, branches)
    if isinstance(truth, bool) and isinstance(branches[0], Number) and isinstance(branches[1], Number):
        chosen = branches[0] if truth else branches[1]
        return float(chosen) if dtype.is_float else chosen
    a, b = (materialize(emit, branch, dtype) for branch in branches)
    return elementwise(emit, "select", materialize(emit, truth), a, b)


def matmul(emit: Emitter, left: Value, right: Value) -> SSAValue:
    a, b = as_tile(emit, left), as_tile(emit, right)
    types = dtype_of(a), dtype_of(b)
    if types[0] is not types[1] and set(types) != _EIGHT_BIT_FLOATS:
        hint = for_mixed_product(*types)
        raise emit.error(f"`@` needs operands of one type, not {types[0]} and {types[1]}", hint)
    if types[0] is dtypes.bool_:
        raise emit.error("`@` does not take bool", "convert both operands, as in `a.to(i8) @ b.to(i8)`")
    if types[0] in (dtypes.f4e2m1, dtypes.f8e8m0):  # no instruction takes them unscaled; bf16 holds them all
        a, b = emit.cast(a, dtypes.bf16), emit.cast(b, dtypes.bf16)
    elif types[0] in (dtypes.i4, dtypes.u4):
        a, b = emit.cast(a, dtypes.i8), emit.cast(b, dtypes.i8)
    a_is_vector, b_is_vector = len(extents_of(a)) == 1, len(extents_of(b)) == 1
    inner = extents_of(a)[-1], extents_of(b)[0 if b_is_vector else -2]
    if inner[0] != inner[1]:
        problem = f"cannot multiply {describe(a)} by {describe(b)}"
        raise mismatch(emit, problem, (inner[0], a), (inner[1], b))
    rank = max(len(extents_of(a)), len(extents_of(b)), 2)
    a, b = with_rank(emit, a, rank), with_rank(emit, emit.view(b, [0, -1]) if b_is_vector else b, rank)
    batch = combined_extents(emit, (a, b), rank - 2)
    a, b = (emit.broadcast(x, (*batch, *extents_of(x)[-2:])) for x in (a, b))
    kept = [*range(rank - 2), *[rank - 2] * (not a_is_vector), *[rank - 1] * (not b_is_vector)]
    return emit.view(emit.add(tile.DotOp(a, b)).result, kept)


def offset(emit: Emitter, start: Operand, step: Operand, count: Operand) -> Operand:
    """`start + step * count`, without adding 0 or multiplying by 1."""
    scaled = count if step == 1 else step if count == 1 else arithmetic(emit, "mul", count, step)
    return scaled if start == 0 else start if scaled == 0 else arithmetic(emit, "add", start, scaled)


def _move_range(emit: Emitter, kind: str, left: Value, right: Value) -> Range:
    span, other = (left, right) if isinstance(left, Range) else (cast(Range, right), left)
    if isinstance(other, Range) or shape_of(other) or own_type(as_operand(emit, other)).is_float:
        hint = "for arithmetic on its positions, use the tile `m.index`"
        raise emit.error(
            f"a range can be shifted or scaled by an integer scalar, not {describe(other)}", hint
        )
    amount = as_position(emit, other, "what moves a range")
    if kind == "sub" and span is not left:
        span, kind = _move_range(emit, "mul", span, -1), "add"
    start, stop = (arithmetic(emit, kind, end, amount) for end in (span.start, span.stop))
    return replace(
        span, start=start, stop=stop, step=offset(emit, 0, span.step, amount) if kind == "mul" else span.step
    )


def _power(emit: Emitter, base: Operand, exponent: Operand, dtype: DType) -> SSAValue:
    x = materialize(emit, base, dtype)
    if isinstance(exponent, int) and not dtype.is_float:
        if exponent < 0:
            raise emit.error("an integer cannot be raised to a negative power", "convert it with `.to(f32)`")
        return _multiply_out(emit, x, exponent)
    if isinstance(exponent, Number) and abs(exponent) <= _LONGEST_PRODUCT and exponent % 1 == 0:
        # Every product rounds, and the errors add up.
        factor = x if -1 <= exponent <= 3 else emit.cast(x, dtypes.f64)
        product = _multiply_out(emit, factor, int(abs(exponent)))
        return emit.cast(emit.map("div", 1, product) if exponent < 0 else product, dtype)
    if exponent == 0.5:
        return emit.map("sqrt", x)
    y = materialize(emit, exponent, dtype)
    if base == 2:
        return emit.map("exp2", y) if dtype.is_float else elementwise(emit, "shl", emit.constant(1, dtype), y)
    return function(emit, "power", x, y) if dtype.is_float else _integer_power(emit, x, y)


def _multiply_out(emit: Emitter, x: SSAValue, exponent: int) -> SSAValue:
    result = x if exponent else emit.constant(1, dtype_of(x), extents_of(x))
    for bit in bin(exponent)[3:]:
        result = emit.map("mul", result, result)
        result = emit.map("mul", result, x) if bit == "1" else result
    return result


def _integer_power(emit: Emitter, x: SSAValue, y: SSAValue) -> SSAValue:
    """Squares and multiplies for each bit of `y`. A negative power is 0, unless the base is 1 or -1."""
    dtype = dtype_of(x)
    result, square = emit.constant(1, dtype), x
    for bit in range(dtype.bits - (dtype.kind == "signed")):
        is_set = emit.map("ne", emit.map("and", y, 1 << bit), 0)
        result = elementwise(emit, "select", is_set, elementwise(emit, "mul", result, square), result)
        square = emit.map("mul", square, square)
    is_fraction = elementwise(emit, "and", emit.map("lt", y, 0), emit.map("ne", emit.map("abs", x), 1))
    return emit.map("select", is_fraction, 0, result)
