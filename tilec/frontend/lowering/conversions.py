"""From any value to the kind that an operation needs, or to the error that says why not."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.polynomials import is_of_arguments
from tilec.dialects import tile
from tilec.dialects.types import Extent, dtype_of, extent_from, extents_of
from tilec.dtypes import DType
from tilec.frontend.folding import Number
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.values import Operand, Range, Tensor, Value, describe, shape_of
from tilec.frontend.suggestions import holds
from tilec.reference.elementwise import cast, typed


def as_operand(emit: Emitter, value: Value) -> Operand:
    if isinstance(value, Number | SSAValue):
        return value
    hint = None
    if isinstance(value, Tensor):
        hint = f"index it to read it: `{value.name}[{', '.join(':' * len(value.shape)) or '()'}]`"
    elif isinstance(value, Range):
        hint = "a range has `.index`, the tile of its positions, and `.start` and `.stop`"
    elif value is None:
        hint = "a fn that reaches no `return` gives `None`"
    raise emit.error(f"expected a number or a tile, not {describe(value)}", hint)


def as_tile(emit: Emitter, value: Value) -> SSAValue:
    value = as_operand(emit, value)
    if not isinstance(value, SSAValue) or not extents_of(value):
        raise emit.error(f"expected a tile, not {describe(value)}")
    return value


def as_type(emit: Emitter, value: Value) -> DType:
    if not isinstance(value, DType):
        raise emit.error(f"expected a type, such as f32, not {describe(value)}")
    return value


def as_integer(emit: Emitter, value: Value, what: str) -> int | SSAValue:
    """An integer constant or scalar."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if isinstance(value, SSAValue) and not extents_of(value) and dtype_of(value).is_integer:
        return value
    is_float = isinstance(value, float) or (isinstance(value, SSAValue) and dtype_of(value).is_float)
    hint = "`//` rounds a quotient down and `cdiv` up; `.to(i64)` drops a fraction" if is_float else None
    hint = "a range has `.start`, `.stop` and `len(…)`" if isinstance(value, Range) else hint
    raise emit.error(f"{what} must be an integer, not {describe(value)}", hint)


def as_position(emit: Emitter, value: Value, what: str) -> int | SSAValue:
    """An integer constant that fits i64, or an i64 scalar."""
    integer = as_integer(emit, value, what)
    if isinstance(integer, int):
        check_fits(emit, integer, dtypes.i64)
        return integer
    return emit.cast(integer, dtypes.i64)


def as_constant_integer(emit: Emitter, value: Value, what: str, least: int | None = None) -> int:
    number = emit.polynomials(as_position(emit, value, what)).constant
    if number is None:
        hint = "use a compile-time parameter, a `const` or a `tune` constant"
        raise emit.error(f"{what} must be known at compile time", hint)
    if least is not None and number < least:
        raise emit.error(f"{what} must be at least {least}, not {number}")
    return number


def as_flag(emit: Emitter, value: Value, keyword: str) -> bool:
    if not isinstance(value, int):
        raise emit.error(f"`{keyword}` must be True or False, not {describe(value)}")
    return bool(value)


def as_size(emit: Emitter, value: Value, what: str) -> Size:
    size = emit.polynomials(as_position(emit, value, what))
    if not is_of_arguments(size):
        hint = "for a tile as long as the range `m`, write `m` itself; cover any other span with `tiles`"
        raise emit.error(f"{what} can depend on constants, sizes and scalar parameters alone", hint)
    if (size.constant or 0) < 0:
        raise emit.error(f"{what} cannot be negative, but is {size}")
    return size


def as_extent(emit: Emitter, value: Value) -> Extent:
    return value.axis if isinstance(value, Range) else extent_from(as_size(emit, value, "an extent"))


def as_shape(emit: Emitter, value: Value) -> tuple[Extent, ...]:
    return tuple(as_extent(emit, item) for item in (value if isinstance(value, tuple) else (value,)))


def as_axis(emit: Emitter, value: Value, rank: int) -> int:
    """An axis of a tile; a negative one counts from the last."""
    axis = as_constant_integer(emit, value, "an axis")
    if not -rank <= axis < rank:
        raise emit.error(f"a tile of rank {rank} has no axis {axis}")
    return axis % rank


def as_truth(emit: Emitter, value: Value) -> bool | SSAValue:
    """Whether each element is other than 0."""
    value = as_operand(emit, value)
    return convert(emit, value, dtypes.bool_) if isinstance(value, SSAValue) else bool(value)


def as_condition(emit: Emitter, value: Value) -> bool | SSAValue:
    if shape_of(value):
        hint = "on tiles, choose with `where`, combine bools with `&`, `|` and `~`, or use `any` or `all`"
        raise emit.error(f"a condition must be a scalar, not {describe(value)}", hint)
    return as_truth(emit, value)


def own_type(value: Operand) -> DType:
    """A value's type, or the one that a constant has when it is alone."""
    if isinstance(value, SSAValue):
        return dtype_of(value)
    return dtypes.bool_ if isinstance(value, bool) else dtypes.i64 if isinstance(value, int) else dtypes.f32


def fits(number: Number, dtype: DType) -> bool:
    if not dtype.is_float:
        return not isinstance(number, float) and dtype.limits[0] <= number <= dtype.limits[1]
    if dtype is dtypes.f64 or (dtype is dtypes.f32 and abs(number) < 1e38):
        return True
    if dtype is dtypes.f8e8m0 and number == 0:  # it has no zero, and its least value stands in
        return True
    with np.errstate(all="ignore"):
        unsaturated = float(np.float64(number).astype(dtype.numpy))
    if dtype is dtypes.f4e2m1:  # it has no value to overflow to
        return abs(number) < 7
    return math.isfinite(unsaturated) if math.isfinite(number) else repr(unsaturated) == repr(float(number))


def check_fits(emit: Emitter, number: Number, dtype: DType) -> None:
    if not fits(number, dtype):
        wider = (dtypes.f32, dtypes.f64) if dtype.is_float else (dtypes.i64, dtypes.u64, dtypes.f64)
        roomy = next((other for other in wider if holds(other, dtype) and fits(number, other)), None)
        hint = f"a constant takes the type of what it meets; convert that first, as in `x.to({roomy})`"
        raise emit.error(f"the constant {number} does not fit {dtype}", hint if roomy else None)


def materialize(emit: Emitter, value: Operand, dtype: DType | None = None) -> SSAValue:
    """The value in `dtype`, or else in its own type. A constant must fit."""
    dtype = dtype or own_type(value)
    if isinstance(value, Number):
        check_fits(emit, value, dtype)
    return convert(emit, value, dtype)


def convert(emit: Emitter, value: Operand, dtype: DType) -> SSAValue:
    """The language's `.to`."""
    if isinstance(value, Number):
        return emit.constant(convert_number(value, dtype), dtype)
    source = dtype_of(value)
    if source is dtype:
        return value
    if isinstance(value.owner, tile.ConstantOp):
        return emit.constant(convert_number(value.owner.number, dtype), dtype, extents_of(value))
    if dtype is dtypes.bool_:
        return emit.map("ne", emit.cast(value, source.wide), 0)
    return emit.cast(value, dtype)


def convert_number(number: Number, dtype: DType) -> Number:
    if dtype is dtypes.bool_:
        return bool(number)
    if dtype.is_float:
        return float(typed(float(number), dtype))
    if isinstance(number, float):
        return int(cast(np.float64(number), dtypes.f64, dtype))
    least, greatest = dtype.limits
    return (number - least) % (greatest - least + 1) + least


def arithmetic_type(emit: Emitter, operands: Sequence[Operand]) -> DType:
    """The type in which mixed operands are combined."""
    types = {dtype_of(x) for x in operands if isinstance(x, SSAValue)}
    wide = {dtype.wide for dtype in types}
    if dtypes.f64 in wide:
        return dtypes.f64
    if dtypes.f32 in wide or any(isinstance(x, float) for x in operands):
        return dtypes.f32
    if dtypes.u64 in wide:
        if signed := sorted(dtype.name for dtype in types if dtype.kind == "signed"):
            raise emit.error(f"no type holds both u64 and {signed[0]}", "convert one of them with `.to(…)`")
        return dtypes.u64
    return wide.pop() if len(wide) == 1 else dtypes.i64


def shared_type(emit: Emitter, operands: Sequence[Operand]) -> DType:
    """The type of a choice between operands, as in `where`: theirs if they agree, narrow or not."""
    types = {dtype_of(x) for x in operands if isinstance(x, SSAValue)}
    constants = [x for x in operands if isinstance(x, Number)]
    (dtype, *others) = types or {dtypes.bool_}
    if dtype is dtypes.bool_:
        agree = all(isinstance(x, bool) for x in constants)
    else:
        agree = dtype.is_float or not any(isinstance(x, float) for x in constants)
    return dtype if agree and not others else arithmetic_type(emit, operands)
