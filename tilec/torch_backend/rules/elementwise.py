"""Elementwise operators. As in PyTorch, the operands first take one type, and the result has its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilec.torch_backend.elements import TYPE_NAMES, converted, literal, wide
from tilec.torch_backend.operations import Map, Scalar, Unsupported
from tilec.torch_backend.recorder import RULES, Recorder, aten, decomposition, rule
from tilec.torch_backend.sizes import is_symbolic

# With about how many instructions each takes.
_FUNCTIONS = {
    "exp": ("exp({0})", 4),
    "expm1": ("where(abs({0}) < 1, 2 / (1 / tanh({0} / 2) - 1), exp({0}) - 1)", 30),
    "log": ("log({0})", 16),
    "log1p": ("log1p({0})", 16),
    "sin": ("sin({0})", 40),
    "cos": ("cos({0})", 40),
    "tanh": ("tanh({0})", 16),
    "sigmoid": ("sigmoid({0})", 8),
    "erf": ("erf({0})", 20),
}
_ROUNDINGS = {
    "floor": "floor({0})",
    "ceil": "ceil({0})",
    "trunc": "where({0} < 0, ceil({0}), floor({0}))",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"}
_POWERS = {0.5: "sqrt({0})", -1: "1 / {0}", -2: "1 / ({0} * {0})"}
_LONGEST_POWER = 8  # whole exponents up to this are multiplied out


def apply(
    recorder: Recorder,
    result: Tensor,
    name: str,
    expression: str,
    operands: Sequence[Any],
    types: Sequence[torch.dtype] | None = None,
    gives: torch.dtype | None = None,
    **traits: Any,
) -> None:
    """By default it is arithmetic: tensors take the result's type, and numbers the type it is computed in."""
    buffer = recorder.new(result)
    tensors = [x for x in operands if isinstance(x, Tensor) and not recorder.scalar(x)]
    scalars: list[Scalar] = []
    texts = []
    for number, operand in enumerate(operands):
        dtype = types[number] if types else result.dtype
        held = dtype if types else wide(dtype)
        scalar = recorder.scalar(operand)
        if isinstance(operand, Tensor) and not scalar:
            slot = next(slot for slot, tensor in enumerate(tensors) if tensor is operand)
            is_number = dtype.is_floating_point and operand.dtype != dtype and _is_cpu_scalar(operand)
            texts.append(converted(f"{{{slot}}}", operand.dtype, held if is_number else dtype))
        elif scalar:
            texts.append(converted(f"{{{len(tensors) + len(scalars)}}}", scalar.dtype, held))
            scalars.append(scalar)
        else:
            text = literal(operand, held)
            texts.append(text if wide(held) == held and tensors else _typed(text, held))

    def finished(text: str) -> str:
        text, dtype = text.format(*texts), gives or wide(result.dtype)
        return text if dtype == result.dtype else converted(f"({text})", dtype, result.dtype)

    if exact := traits.pop("exact", None):
        traits["exact_expression"] = finished(_with_every_bit(exact, wide(result.dtype)))
    if result.is_floating_point() and not gives and wide(result.dtype) != result.dtype:
        traits["unrounded_expression"] = expression.format(*texts)
    reads = tuple(recorder.broadcast(tensor, buffer.shape) for tensor in tensors)
    recorder.add(Map(reads, (buffer,), name, finished(expression), tuple(scalars), **traits))


def _with_every_bit(text: str, dtype: torch.dtype) -> str:
    """The compiler sees the steps of one kernel only. A bitcast is a step that costs nothing."""
    return f"({text}).bitcast(i{8 * dtype.itemsize}).bitcast({TYPE_NAMES[dtype]})"


def _is_cpu_scalar(tensor: Tensor) -> bool:
    """Dynamo passes a float that changes so, and it must keep its digits as a constant does."""
    return tensor.is_cpu and tensor.ndim == 0


def _typed(text: str, dtype: torch.dtype) -> str:
    return f"{text if text.startswith('(') else f'({text})'}.to({TYPE_NAMES[dtype]})"


def _enter(operator: str, expression: str, **traits: Any) -> None:
    def record(recorder: Recorder, result: Tensor, *operands: Any) -> None:
        apply(recorder, result, operator, expression, operands, **traits)

    RULES[getattr(aten, operator)] = record


def _enter_comparison(operator: str, sign: str) -> None:
    def record(recorder: Recorder, result: Tensor, a: Tensor, b: Any) -> None:
        common = torch.result_type(a, (0.0 if isinstance(b, torch.SymFloat) else 0) if is_symbolic(b) else b)
        apply(recorder, result, operator, f"{{0}} {sign} {{1}}", (a, b), [common] * 2, torch.bool)

    RULES[getattr(aten, operator)] = record


def _enter_bitwise(operator: str, expression: str) -> None:
    def record(recorder: Recorder, result: Tensor, *operands: Any) -> None:
        gives = torch.bool if result.dtype == torch.bool else None
        apply(recorder, result, operator, expression, operands, [result.dtype] * len(operands), gives)

    RULES[getattr(aten, f"bitwise_{operator}")] = RULES[getattr(aten, f"logical_{operator}")] = record


for _name, (_expression, _cost) in _FUNCTIONS.items():
    _enter(_name, _expression, cost=_cost)
for _name, _expression in _ROUNDINGS.items():
    _enter(_name, _expression, is_step=True)
for _name, _sign in _COMPARISONS.items():
    _enter_comparison(_name, _sign)
for _name, _expression in _BITWISE.items():
    _enter_bitwise(_name, _expression)
_enter("neg", "-{0}")
_enter("abs", "abs({0})")
_enter("maximum", "maximum({0}, {1})")
_enter("minimum", "minimum({0}, {1})")
_enter("relu", "maximum({0}, 0)")
_enter("sqrt", "sqrt({0})", cost=4, exact="sqrt({0})")
_enter("reciprocal", "1 / {0}", cost=4, exact="1 / {0}")
_enter("log2", "log2({0})", cost=4, exact="log2({0})")
_enter("exp2", "exp2({0})", cost=4, exact="2 ** {0}")


def _rounded(text: str, dtype: torch.dtype) -> str:
    return converted(f"({text}).to({TYPE_NAMES[wide(dtype)]})", wide(dtype), dtype)


@rule(aten.mul)
def _mul(recorder: Recorder, result: Tensor, a: Any, b: Any) -> None:
    # Eager PyTorch rounds a product that is an operator by itself. A cast to a narrow type does so anyway.
    may_fuse = result.dtype in (torch.float32, torch.float64) and recorder.origin == "mul"
    apply(recorder, result, "mul", "{0} * {1}", (a, b), exact=may_fuse and "{0} * {1}")


@rule(aten.sign, aten.sgn)
def _sign_of(recorder: Recorder, result: Tensor, x: Tensor) -> None:
    apply(recorder, result, "sign", "({0} > 0) - ({0} < 0)", [x], gives=torch.int32, is_step=True)


@rule(aten.round.default)
def _round(recorder: Recorder, result: Tensor, x: Tensor) -> None:
    apply(recorder, result, "round", "round({0})", [x], is_step=True)


@rule(aten.rsqrt)
def _rsqrt(recorder: Recorder, result: Tensor, x: Tensor) -> None:
    expression = "1 / sqrt({0})" if result.dtype == torch.float64 else "rsqrt({0})"
    apply(recorder, result, "rsqrt", expression, [x], cost=4, exact="1 / sqrt({0})")


@rule(aten.isnan)
def _isnan(recorder: Recorder, result: Tensor, x: Tensor) -> None:
    apply(recorder, result, "isnan", "{0} != {0}", [x], [x.dtype], torch.bool)


def _scaled(recorder: Recorder, result: Tensor, name: str, sign: str, a: Any, b: Any, alpha: Any) -> None:
    if not is_symbolic(alpha) and alpha == 1:
        # On the CPU, and only there, PyTorch first rounds a number to the tensor's type.
        rounds = result.is_cpu and result.dtype in (torch.float16, torch.bfloat16)
        exact = rounds and f" {sign} ".join(_rounded(x, result.dtype) for x in ("{0}", "{1}"))
        apply(recorder, result, name, f"{{0}} {sign} {{1}}", (a, b), exact=exact)
    else:
        apply(recorder, result, name, f"{{0}} {sign} {{2}} * {{1}}", (a, b, alpha))


@rule(aten.add)
def _add(recorder: Recorder, result: Tensor, a: Any, b: Any, alpha: Any = 1) -> None:
    _scaled(recorder, result, "add", "+", a, b, alpha)


@rule(aten.sub)
def _sub(recorder: Recorder, result: Tensor, a: Any, b: Any, alpha: Any = 1) -> None:
    _scaled(recorder, result, "sub", "-", a, b, alpha)


@rule(aten.rsub)
def _rsub(recorder: Recorder, result: Tensor, a: Any, b: Any, alpha: Any = 1) -> None:
    _scaled(recorder, result, "sub", "-", b, a, alpha)


def _whole_division(recorder: Recorder, result: Tensor, name: str, expression: str, a: Any, b: Any) -> None:
    if result.dtype.is_floating_point:
        raise Unsupported("it rounds a quotient of floats")
    if isinstance(b, Tensor) or (b.node.expr.is_zero is not False if is_symbolic(b) else b == 0):
        raise Unsupported("its divisor may be 0, for which the language has no error")
    apply(recorder, result, name, expression, (a, b), [result.dtype] * 2, cost=4)


@rule(aten.div)
def _div(recorder: Recorder, result: Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> None:
    if rounding_mode is None:
        # A variance computes on with its quotients, but a row has only two, so they can be exact.
        is_moment = recorder.origin in ("var", "var_mean", "std", "std_mean")
        expression = _with_every_bit("{0} / {1}", wide(result.dtype)) if is_moment else "{0} / {1}"
        apply(recorder, result, "div", expression, (a, b), cost=2, exact="{0} / {1}")
    else:
        toward_zero = " + (({0} % {1} != 0) & (({0} < 0) != ({1} < 0)))" if rounding_mode == "trunc" else ""
        _whole_division(recorder, result, "div", "{0} // {1}" + toward_zero, a, b)


@rule(aten.floor_divide)
def _floor_divide(recorder: Recorder, result: Tensor, a: Any, b: Any) -> None:
    _whole_division(recorder, result, "div", "{0} // {1}", a, b)


@rule(aten.remainder)
def _remainder(recorder: Recorder, result: Tensor, a: Any, b: Any) -> None:
    _whole_division(recorder, result, "remainder", "{0} % {1}", a, b)


def _as_eager_power(result: Tensor, exponent: int) -> str:
    """PyTorch multiplies up to a cube out in the tensor's type, but for f16 on the CPU. Others round once."""
    if exponent > 3:
        return _rounded(f"{{0}}.to(f64) ** {exponent}", wide(result.dtype))
    is_widened = result.is_cpu and result.dtype == torch.float16
    square = "({0} * {0})" if is_widened else _rounded("{0} * {0}", result.dtype)
    return {2: "{0} * {0}", 3: f"{square} * {{0}}", -2: f"1 / {square}"}[exponent]


@rule(aten.pow)
def _pow(recorder: Recorder, result: Tensor, base: Any, exponent: Any) -> None:
    is_float = result.dtype.is_floating_point
    constant = exponent if isinstance(exponent, int | float) else math.nan
    if constant in range(2, _LONGEST_POWER + 1):
        exact = is_float and _as_eager_power(result, int(constant))
        apply(recorder, result, "pow", " * ".join(["{0}"] * int(constant)), [base], exact=exact)
    elif constant == 1:
        recorder.copy(recorder.view(base), result)
    elif not is_float:
        raise Unsupported("it is a power of integers")
    elif constant == -0.5:
        _rsqrt(recorder, result, base)
    elif constant in _POWERS:
        exact = _as_eager_power(result, -2) if constant == -2 else _POWERS[constant]
        apply(recorder, result, "pow", _POWERS[constant], [base], cost=4, exact=exact)
    else:
        apply(recorder, result, "pow", "{0} ** {1}", (base, exponent), cost=24, exact="{0} ** {1}")


@rule(aten.where.self)
def _where(recorder: Recorder, result: Tensor, condition: Tensor, a: Any, b: Any) -> None:
    types = [torch.bool, result.dtype, result.dtype]
    apply(recorder, result, "where", "where({0}, {1}, {2})", (condition, a, b), types, result.dtype)


@rule(aten.masked_fill)
def _masked_fill(recorder: Recorder, result: Tensor, x: Tensor, mask: Tensor, value: Any) -> None:
    _where(recorder, result, mask, value, x)


@rule(aten.clamp, aten.clamp_min)
def _clamp(recorder: Recorder, result: Tensor, x: Tensor, min: Any = None, max: Any = None) -> None:
    expression, operands = "{0}", [x]
    for function, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            expression = f"{function}({expression}, {{{len(operands)}}})"
            operands.append(bound)
    apply(recorder, result, "clamp", expression, operands, [result.dtype] * len(operands))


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
