"""Elementwise operators. As in PyTorch, the operands first take one type, and the result has its own."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilec import dtypes
from tilec.ir import KernelBuilder, Value
from tilec.torch_backend.elements import TYPES, converted, identity, literal, typed, wide
from tilec.torch_backend.operations import Formula, Map, Scalar, Unsupported
from tilec.torch_backend.recorder import RULES, Recorder, aten, decomposition, rule
from tilec.torch_backend.sizes import is_symbolic

# The language's functions of the same names, with about how many instructions each takes.
_FUNCTIONS = {
    **{"abs": 1, "maximum": 1, "minimum": 1, "exp": 4, "sigmoid": 8, "log": 16, "log1p": 16, "tanh": 16},
    **{"erf": 20, "expm1": 30, "sin": 40, "cos": 40},
}
_LONGEST_POWER = 8  # whole exponents up to this are multiplied out


def function(name: str) -> Formula:
    return lambda k, *operands: k.call(name, *operands)


def infix(name: str) -> Formula:
    """By its name in Python's module `operator`."""
    return lambda _, *operands: getattr(operator, name)(*operands)


def _reciprocal(_: KernelBuilder, x: Value) -> Value:
    return 1 / x


def _over_root(k: KernelBuilder, x: Value) -> Value:
    return 1 / k.call("sqrt", x)


_POWERS: dict[float, Formula] = {0.5: function("sqrt"), -1: _reciprocal, -2: lambda _, x: 1 / (x * x)}


def apply(
    recorder: Recorder,
    result: Tensor,
    formula: Formula,
    operands: Sequence[Any],
    types: Sequence[torch.dtype] | None = None,
    gives: torch.dtype | None = None,
    **traits: Any,
) -> None:
    """By default it is arithmetic: tensors take the result's type, and numbers the type it is computed in."""
    buffer = recorder.new(result)
    tensors = [x for x in operands if isinstance(x, Tensor) and not recorder.scalar(x)]
    scalars: list[Scalar] = []
    makers: list[Formula] = []  # of each operand, from the tensors' and the scalars' values
    for number, operand in enumerate(operands):
        dtype = types[number] if types else result.dtype
        held = dtype if types else wide(dtype)
        scalar = recorder.scalar(operand)
        if isinstance(operand, Tensor) and not scalar:
            slot = next(slot for slot, tensor in enumerate(tensors) if tensor is operand)
            is_number = dtype.is_floating_point and operand.dtype != dtype and _is_cpu_scalar(operand)
            makers.append(_picked(slot, operand.dtype, held if is_number else dtype))
        elif scalar:
            makers.append(_picked(len(tensors) + len(scalars), scalar.dtype, held))
            scalars.append(scalar)
        else:
            makers.append(_constant(literal(operand, held), None if wide(held) == held and tensors else held))
    computed = gives or wide(result.dtype)

    def finished(formula: Formula, dtype: torch.dtype = buffer.dtype) -> Formula:
        return lambda k, *xs: converted(formula(k, *(make(k, *xs) for make in makers)), computed, dtype)

    if exact := traits.pop("exact", None):
        traits["exact"] = finished(_with_every_bit(exact, wide(result.dtype)))
    if result.is_floating_point() and not gives and computed != result.dtype:
        traits["unrounded"] = finished(formula, computed)
    reads = tuple(recorder.broadcast(tensor, buffer.shape) for tensor in tensors)
    recorder.add(Map(reads, (buffer,), finished(formula), tuple(scalars), **traits))


def fill(recorder: Recorder, result: Tensor, number: Any) -> None:
    apply(recorder, result, identity, [number], [result.dtype], result.dtype, cost=0)


def _picked(slot: int, source: torch.dtype, target: torch.dtype) -> Formula:
    return lambda _, *values: converted(values[slot], source, target)


def _constant(number: bool | int | float, dtype: torch.dtype | None) -> Formula:
    return lambda k, *_: number if dtype is None else typed(k, number, dtype)


def _with_every_bit(formula: Formula, dtype: torch.dtype) -> Formula:
    """The compiler sees the steps of one kernel only. A bitcast is a step that costs nothing."""
    bits = dtypes.i64 if dtype.itemsize == 8 else dtypes.i32
    return lambda k, *operands: formula(k, *operands).bitcast(bits).bitcast(TYPES[dtype])


def _is_cpu_scalar(tensor: Tensor) -> bool:
    """Dynamo passes a float that changes so, and it must keep its digits as a constant does."""
    return tensor.is_cpu and tensor.ndim == 0


def _enter(name: str, formula: Formula, **traits: Any) -> None:
    def record(recorder: Recorder, result: Tensor, *operands: Any) -> None:
        apply(recorder, result, formula, operands, **traits)

    RULES[getattr(aten, name)] = record


def _enter_comparison(name: str) -> None:
    def record(recorder: Recorder, result: Tensor, a: Tensor, b: Any) -> None:
        common = torch.result_type(a, (0.0 if isinstance(b, torch.SymFloat) else 0) if is_symbolic(b) else b)
        apply(recorder, result, infix(name), (a, b), [common] * 2, torch.bool)

    RULES[getattr(aten, name)] = record


def _enter_bitwise(name: str, formula: Formula) -> None:
    def record(recorder: Recorder, result: Tensor, *operands: Any) -> None:
        gives = torch.bool if result.dtype == torch.bool else None
        apply(recorder, result, formula, operands, [result.dtype] * len(operands), gives)

    RULES[getattr(aten, f"bitwise_{name}")] = RULES[getattr(aten, f"logical_{name}")] = record


for _name, _cost in _FUNCTIONS.items():
    _enter(_name, function(_name), cost=_cost)
for _name in ("floor", "ceil", "trunc"):
    _enter(_name, function(_name), is_step=True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _enter_comparison(_name)
for _name, _sign in {"and": "and_", "or": "or_", "xor": "xor", "not": "invert"}.items():
    _enter_bitwise(_name, infix(_sign))
for _name, _side in {"lshift": "left", "rshift": "right"}.items():
    _enter(f"__{_name}__", infix(_name))
    _enter(f"bitwise_{_side}_shift", infix(_name))
_enter("neg", infix("neg"))
_enter("relu", lambda k, x: k.call("maximum", x, 0))
_enter("sqrt", function("sqrt"), cost=4, exact=function("sqrt"))
_enter("reciprocal", _reciprocal, cost=4, exact=_reciprocal)
_enter("log2", function("log2"), cost=4, exact=function("log2"))
_enter("exp2", function("exp2"), cost=4, exact=lambda _, x: 2**x)


def _rounded(k: KernelBuilder, x: Any, dtype: torch.dtype) -> Value:
    return converted(typed(k, x, wide(dtype)), wide(dtype), dtype)


@rule(aten.mul)
def _mul(recorder: Recorder, result: Tensor, a: Any, b: Any) -> None:
    # Eager PyTorch rounds a product that is an operator by itself. A cast to a narrow type does so anyway.
    may_fuse = result.dtype in (torch.float32, torch.float64) and recorder.origin == "mul"
    apply(recorder, result, infix("mul"), (a, b), exact=may_fuse and infix("mul"))


@rule(aten.sign, aten.sgn)
def _sign_of(recorder: Recorder, result: Tensor, x: Tensor) -> None:
    apply(recorder, result, lambda _, x: (x > 0) - (x < 0), [x], gives=torch.int32, is_step=True)


@rule(aten.round.default)
def _round(recorder: Recorder, result: Tensor, x: Tensor) -> None:
    apply(recorder, result, function("round"), [x], is_step=True)


@rule(aten.rsqrt)
def _rsqrt(recorder: Recorder, result: Tensor, x: Tensor) -> None:
    formula = _over_root if result.dtype == torch.float64 else function("rsqrt")
    apply(recorder, result, formula, [x], cost=4, exact=_over_root)


@rule(aten.isnan)
def _isnan(recorder: Recorder, result: Tensor, x: Tensor) -> None:
    apply(recorder, result, lambda _, x: x != x, [x], [x.dtype], torch.bool)


def _scaled(recorder: Recorder, result: Tensor, combine: Formula, a: Any, b: Any, alpha: Any) -> None:
    dtype = result.dtype

    def of_rounded(k: KernelBuilder, *operands: Any) -> Value:
        return combine(k, *(_rounded(k, x, dtype) for x in operands))

    if not is_symbolic(alpha) and alpha == 1:
        # On the CPU, and only there, PyTorch first rounds a number to the tensor's type.
        rounds = result.is_cpu and dtype in (torch.float16, torch.bfloat16)
        apply(recorder, result, combine, (a, b), exact=rounds and of_rounded)
    else:
        apply(recorder, result, lambda k, a, b, alpha: combine(k, a, alpha * b), (a, b, alpha))


@rule(aten.add)
def _add(recorder: Recorder, result: Tensor, a: Any, b: Any, alpha: Any = 1) -> None:
    _scaled(recorder, result, infix("add"), a, b, alpha)


@rule(aten.sub)
def _sub(recorder: Recorder, result: Tensor, a: Any, b: Any, alpha: Any = 1) -> None:
    _scaled(recorder, result, infix("sub"), a, b, alpha)


@rule(aten.rsub)
def _rsub(recorder: Recorder, result: Tensor, a: Any, b: Any, alpha: Any = 1) -> None:
    _scaled(recorder, result, infix("sub"), b, a, alpha)


def _whole_division(recorder: Recorder, result: Tensor, formula: Formula, a: Any, b: Any) -> None:
    if result.dtype.is_floating_point:
        raise Unsupported("it rounds a quotient of floats")
    may_be_zero = isinstance(b, Tensor) or (b.node.expr.is_zero is not False if is_symbolic(b) else b == 0)
    if may_be_zero and not recorder.is_inner:
        raise Unsupported("its divisor may be 0, for which the language has no error")
    apply(recorder, result, formula, (a, b), [result.dtype] * 2, cost=4)


def _toward_zero(_: KernelBuilder, a: Any, b: Any) -> Value:
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


@rule(aten.div, aten.true_divide)
def _div(recorder: Recorder, result: Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> None:
    if rounding_mode is None:
        # A variance computes on with its quotients, but a row has only two, so they can be exact.
        is_moment, divide = recorder.origin in ("var", "var_mean", "std", "std_mean"), infix("truediv")
        formula = _with_every_bit(divide, wide(result.dtype)) if is_moment else divide
        apply(recorder, result, formula, (a, b), cost=2, exact=divide)
    else:
        formula = _toward_zero if rounding_mode == "trunc" else infix("floordiv")
        _whole_division(recorder, result, formula, a, b)


@rule(aten.floor_divide)
def _floor_divide(recorder: Recorder, result: Tensor, a: Any, b: Any) -> None:
    _whole_division(recorder, result, infix("floordiv"), a, b)


@rule(aten.remainder)
def _remainder(recorder: Recorder, result: Tensor, a: Any, b: Any) -> None:
    _whole_division(recorder, result, infix("mod"), a, b)


def _as_eager_power(result: Tensor, exponent: int) -> Formula:
    """PyTorch multiplies up to a cube out in the tensor's type, but for f16 on the CPU. Others round once."""
    dtype, is_widened = result.dtype, result.is_cpu and result.dtype == torch.float16

    def power(k: KernelBuilder, x: Value) -> Value:
        if exponent > 3:
            return _rounded(k, x.to(dtypes.f64) ** exponent, wide(dtype))
        square = x * x if is_widened or exponent == 2 else _rounded(k, x * x, dtype)
        return square if exponent == 2 else square * x if exponent == 3 else 1 / square

    return power


def _multiplied_out(exponent: int) -> Formula:
    return lambda _, x: functools.reduce(operator.mul, [x] * exponent)


@rule(aten.pow)
def _pow(recorder: Recorder, result: Tensor, base: Any, exponent: Any) -> None:
    is_float = result.dtype.is_floating_point
    constant = exponent if isinstance(exponent, int | float) else math.nan
    if constant in range(2, _LONGEST_POWER + 1):
        exact = is_float and _as_eager_power(result, int(constant))
        apply(recorder, result, _multiplied_out(int(constant)), [base], exact=exact)
    elif constant == 1:
        recorder.copy(recorder.view(base), result)
    elif not is_float:
        raise Unsupported("it is a power of integers")
    elif constant == -0.5:
        _rsqrt(recorder, result, base)
    elif constant in _POWERS:
        exact = _as_eager_power(result, -2) if constant == -2 else _POWERS[constant]
        apply(recorder, result, _POWERS[constant], [base], cost=4, exact=exact)
    else:
        apply(recorder, result, infix("pow"), (base, exponent), cost=24, exact=infix("pow"))


@rule(aten.where.self)
def _where(recorder: Recorder, result: Tensor, condition: Tensor, a: Any, b: Any) -> None:
    types = [torch.bool, result.dtype, result.dtype]
    apply(recorder, result, function("where"), (condition, a, b), types, result.dtype)


@rule(aten.masked_fill)
def _masked_fill(recorder: Recorder, result: Tensor, x: Tensor, mask: Tensor, value: Any) -> None:
    _where(recorder, result, mask, value, x)


@rule(aten.clamp, aten.clamp_min)
def _clamp(recorder: Recorder, result: Tensor, x: Tensor, min: Any = None, max: Any = None) -> None:
    bounds = {name: bound for name, bound in (("maximum", min), ("minimum", max)) if bound is not None}

    def clamp(k: KernelBuilder, x: Value, *limits: Any) -> Value:
        for name, limit in zip(bounds, limits):
            x = k.call(name, x, limit)
        return x

    apply(recorder, result, clamp, [x, *bounds.values()], [result.dtype] * (1 + len(bounds)))


@rule(aten.clamp_max)
def _clamp_max(recorder: Recorder, result: Tensor, x: Tensor, bound: Any) -> None:
    _clamp(recorder, result, x, max=bound)


@decomposition(aten.isinf)
def _isinf(x: Tensor) -> Tensor:
    return x.abs() == torch.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)


@decomposition(aten.isposinf.default)
def _isposinf(x: Tensor) -> Tensor:
    return x.isinf() & (x > 0)


@decomposition(aten.isneginf.default)
def _isneginf(x: Tensor) -> Tensor:
    return x.isinf() & (x < 0)


@decomposition(aten.log10.default)
def _log10(x: Tensor) -> Tensor:
    """The nearest power of ten is divided out in f64, so that its own logarithm is exact."""
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    if dtype == torch.float64:
        return x.log() / math.log(10)
    x = x.to(wide(dtype))
    whole = (x.log2() * math.log10(2)).round().clamp(-45, 38)
    steps, rest = (38 - whole).int(), x.double() * 1e-38
    for bit in (1, 2, 4, 8, 16, 32, 64):
        rest = torch.where(steps & bit != 0, rest * 10.0**bit, rest)
    return (whole + rest.to(x.dtype).log() * math.log10(math.e)).to(dtype)


@decomposition(aten.gelu.default)
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    y = x.to(wide(x.dtype))
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 * u), which is quicker and does not cancel
        scale = math.sqrt(8 / math.pi)
        return (y * torch.sigmoid(y * (scale + scale * 0.044715 * (y * y)))).to(x.dtype)
    return (y * 0.5 * (1 + torch.erf(y * math.sqrt(0.5)))).to(x.dtype)
