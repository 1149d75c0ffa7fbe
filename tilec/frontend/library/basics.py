"""Sequences to loop over, new tiles, and `print`."""

from __future__ import annotations

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.types import extent_from
from tilec.frontend import limits
from tilec.frontend.library.registry import builtin
from tilec.frontend.lowering.conversions import (
    as_constant_integer,
    as_extent,
    as_operand,
    as_position,
    as_shape,
    as_type,
    materialize,
)
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.indexing import spread
from tilec.frontend.lowering.operators import checked_tuple
from tilec.frontend.lowering.values import Counter, Range, Tensor, Tiles, Value, describe, shape_of


@builtin
def range_(emit: Emitter, start: Value, stop: Value = None, step: Value = 1) -> Value:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if step == 0:
        raise emit.error("the step of `range` cannot be 0")
    return Counter(*(as_position(emit, bound, "a bound of `range`") for bound in bounds))


@builtin
def unroll(emit: Emitter, start: Value, stop: Value = None, step: Value = 1) -> Value:
    given = (0, start, step) if stop is None else (start, stop, step)
    first, limit, stride = (as_constant_integer(emit, bound, "a bound of `unroll`") for bound in given)
    if stride == 0:
        raise emit.error("the step of `unroll` cannot be 0")
    numbers = range(first, limit, stride)
    if numbers[limits.OPERATIONS :]:
        raise emit.error(limits.TOO_MANY_OPERATIONS, limits.TOO_MANY_OPERATIONS_HINT)
    return checked_tuple(emit, tuple(numbers))


@builtin
def zip_(emit: Emitter, *tuples: Value) -> Value:
    return checked_tuple(emit, tuple(zip(*(_as_tuple(emit, "zip", items) for items in tuples))))


@builtin
def enumerate_(emit: Emitter, items: Value) -> Value:
    return checked_tuple(emit, tuple(enumerate(_as_tuple(emit, "enumerate", items))))


def _as_tuple(emit: Emitter, function: str, value: Value) -> tuple[Value, ...]:
    if not isinstance(value, tuple):
        raise emit.error(f"`{function}` takes tuples, lists and `unroll(…)`, not {describe(value)}")
    return value


@builtin
def tiles(emit: Emitter, start: Value, stop: Value = None, *, size: Value = None) -> Value:
    low, high = (
        as_position(emit, x, "a bound of `tiles`") for x in ((0, start) if stop is None else (start, stop))
    )
    if isinstance(high, int) and (first := str(emit.polynomials(low))) in emit.polynomials.sizes:
        emit.warn(f"this runs from {first} up to {high}; for tiles of {high}, write `size={high}`")
    return Tiles(low, high, None if size is None else as_constant_integer(emit, size, "`size`", least=1))


@builtin
def len_(emit: Emitter, x: Value) -> Value:
    if isinstance(x, tuple):
        return len(x)
    extents = (x.axis,) if isinstance(x, Range) else shape_of(x)
    extents = tuple(map(extent_from, x.shape)) if isinstance(x, Tensor) else extents
    if not extents:
        raise emit.error(f"{describe(x)} has no length")
    return extents[0] if isinstance(extents[0], int) else emit.length(extents[0])


@builtin
def wide(emit: Emitter, dtype: Value) -> Value:
    return as_type(emit, dtype).wide


@builtin
def zeros(emit: Emitter, shape: Value, dtype: Value = dtypes.f32) -> Value:
    return full(emit, shape, 0, dtype)


@builtin
def full(emit: Emitter, shape: Value, value: Value, dtype: Value = None) -> Value:
    operand = materialize(emit, as_operand(emit, value), None if dtype is None else as_type(emit, dtype))
    return spread(emit, operand, as_shape(emit, shape))


@builtin
def broadcast_to(emit: Emitter, x: Value, shape: Value) -> Value:
    return full(emit, shape, x)


@builtin
def arange(emit: Emitter, n: Value) -> Value:
    return emit.iota([as_extent(emit, n)], 0)


@builtin
def print_(emit: Emitter, *values: Value) -> None:
    emit.need_stage("`print`")
    printed: list[SSAValue] = []

    def text(value: Value) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(text, value))})"
        if isinstance(value, Range):
            return f"{text(value.start)}:{text(value.stop)}"
        if not isinstance(value, str | dtypes.DType) and isinstance(
            operand := as_operand(emit, value), SSAValue
        ):
            printed.append(operand)
            return "{}"
        return str(value).replace("{", "{{").replace("}", "}}")

    emit.add(tile.PrintOp(" ".join(map(text, values)), printed))
