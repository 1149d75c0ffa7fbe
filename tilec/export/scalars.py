"""The scalar operations of a plan as C expressions. The helpers that they call are in numbers.c."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.dtypes import DType
from tilec.errors import CompileError
from tilec.reference.elementwise import typed

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_DIVISIONS = {"floordiv": "floordiv", "udiv": "floordiv", "mod": "mod", "urem": "mod", "cdiv": "cdiv"}
_ON_FLOATS = {
    "neg": "-{0}",
    "abs": "fabs{f}({0})",
    # NaN is passed on, and -0 is below 0.
    "min": "{0} < {1} || {0} != {0} || ({0} == {1} && signbit({0})) ? {0} : {1}",
    "max": "{0} > {1} || {0} != {0} || ({0} == {1} && signbit({1})) ? {0} : {1}",
    "fma": "fma{f}({0}, {1}, {2})",
    "round": "rint{f}({0})",
    **{kind: kind + "{f}({0})" for kind in ("floor", "ceil", "sqrt")},
    # In double, as on `ref`: the rounded result then does not depend on the C library.
    "rsqrt": "1 / sqrt((double){0})",
    **{kind: kind + "((double){0})" for kind in ("exp", "exp2", "log2")},
}
_ON_INTEGERS = {
    "neg": "0 - (uint64_t){0}",
    "abs": "{0} < 0 ? 0 - (uint64_t){0} : (uint64_t){0}",
    "not": "~{0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "shl": "tilec_shl((uint64_t){0}, (uint64_t){1})",
    "shr": "tilec_{u}shr({0}, (uint64_t){1})",
    **{kind: "tilec_{u}" + name + "({0}, {1})" for kind, name in _DIVISIONS.items()},
}


def is_narrow_float(dtype: DType) -> bool:
    return dtype.is_float and dtype is not dtype.wide


def c_type(dtype: DType) -> str:
    """C has no narrow floats, so a variable holds their bits."""
    if dtype in (dtypes.f8e8m0, dtypes.f4e2m1):
        raise CompileError(
            f"C cannot be given a scalar of {dtype} outside a grid", hint="convert it in the grid"
        )
    if dtype in (dtypes.f64, dtypes.f32, dtypes.bool_):
        return {"f64": "double", "f32": "float", "bool": "bool"}[dtype.name]
    return f"{'u' * (dtype.kind != 'signed')}int{8 * dtype.bytes}_t"


def format_of(dtype: DType) -> str:
    return f"TILEC_{dtype.name.upper()}"


def integer(number: int) -> str:
    if number == dtypes.i64.limits[0]:
        return "INT64_MIN"
    return f"{number}u" if number > dtypes.i64.limits[1] else f"({number})" if number < 0 else str(number)


def literal(number: bool | int | float, dtype: DType) -> str:
    if dtype is dtypes.bool_:
        return "true" if number else "false"
    if dtype.is_integer:
        return integer(int(number)) if dtype is dtypes.i64 else f"({c_type(dtype)}){integer(int(number))}"
    bits = int.from_bytes(typed(number, dtype).tobytes(), "little")
    return from_bits(f"{bits:#x}u /* {number!r} */", dtype)


def to_bits(value: str, dtype: DType) -> str:
    if dtype in (dtypes.f32, dtypes.f64):
        return f"tilec_{dtype}_bits({value})"
    return f"(uint{8 * dtype.bytes}_t){value}"


def from_bits(bits: str, dtype: DType) -> str:
    return f"tilec_{dtype}_of({bits})" if dtype in (dtypes.f32, dtypes.f64) else f"({c_type(dtype)}){bits}"


def expression(kind: str, operands: Sequence[str], source: DType, result: DType) -> str:
    """One `tile.map`. Each operand is a variable or a literal."""
    return f"({c_type(result)})({_unconverted(kind, operands, source, result)})"


def _unconverted(kind: str, operands: Sequence[str], source: DType, result: DType) -> str:
    if kind == "broadcast":
        return operands[0]
    if kind == "select":
        return "{} ? {} : {}".format(*operands)
    if kind == "bitcast":
        return from_bits(to_bits(operands[0], source), result)
    if kind == "cast":
        return _cast(operands[0], source, result)
    if kind == "fma" and is_narrow_float(source):
        a, b, c = (_cast(operand, source, dtypes.f32) for operand in operands)
        return _cast(f"tilec_sum_to_odd((double){a} * {b}, {c})", dtypes.f64, result)
    if is_narrow_float(source):  # f32 has over twice their bits, so rounding twice gives the same
        wide = dtypes.f32 if result.is_float else result
        widened = [_cast(operand, source, dtypes.f32) for operand in operands]
        return _cast(expression(kind, widened, dtypes.f32, wide), wide, result)
    if kind in _COMPARISONS:
        return f" {_COMPARISONS[kind]} ".join(operands)
    if kind in _OPERATORS:
        wraps = "(uint64_t)" * source.is_integer  # a signed overflow would be undefined
        return f" {_OPERATORS[kind]} ".join(wraps + operand for operand in operands)
    if source is dtypes.bool_:
        return f"!{operands[0]}"
    pattern = (_ON_FLOATS if source.is_float else _ON_INTEGERS)[kind]
    return pattern.format(
        *operands, f="f" * (source is dtypes.f32), u="unsigned_" * (source.kind == "unsigned")
    )


def _cast(value: str, source: DType, result: DType) -> str:
    if is_narrow_float(source):
        value = f"tilec_widen({value}, {format_of(source)})"
    if result is dtypes.bool_:
        return f"{value} != 0"
    if is_narrow_float(result):
        return f"tilec_narrow((long double){value}, {format_of(result)})"
    if source.is_float and result.is_integer:
        low, high = map(integer, result.limits)
        is_signed = result.kind == "signed"
        return (
            f"tilec_truncate({value}, {low}, {high})"
            if is_signed
            else f"tilec_unsigned_truncate({value}, {high})"
        )
    return value


def size_expression(size: Size, symbols: Mapping[str, str]) -> str:
    """A dimension. Unlike a plan's arithmetic it must not wrap, so an overflow fails the `call`."""

    def apply(kind: str, a: str, b: str) -> str:
        checked = {"add": "plus", "mul": "times"}.get(kind)
        return f"tilec_{checked}(call, {a}, {b})" if checked else f"tilec_{kind}({a}, {b})"

    return size.fold(lambda leaf: symbols[leaf] if isinstance(leaf, str) else integer(leaf), apply)
