"""Arithmetic on constants, which have no type: integers are exact, and floats are Python's."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilec.abi.sizes import FUNCTIONS, Size
from tilec.analysis.arithmetic import polynomial_of
from tilec.errors import CompileError, Place
from tilec.frontend import limits
from tilec.reference import functions

Number = bool | int | float

# Each operator's kind of `tile.map`; `pow` is none, and is composed from others.
BINARY_KINDS = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "div", "//": "floordiv", "%": "mod", "**": "pow"},
    **{"&": "and", "|": "or", "^": "xor", "<<": "shl", ">>": "shr"},
    **{"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"},
}
SPELLINGS = {kind: symbol for symbol, kind in BINARY_KINDS.items()}
BITWISE = ("and", "or", "xor", "shl", "shr")

_EXACT: dict[str, Callable[[Any, Any], Any]] = {
    **{kind: getattr(operator, kind) for kind in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne")},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
}
_ON_FLOATS = {
    **{"div": np.divide, "floordiv": np.floor_divide, "mod": np.mod, "pow": np.power},
    **{"min": np.minimum, "max": np.maximum},
}
# NumPy's own may be an ulp off on some processors, and round long integers first. These raise at poles.
_KEEP_EXACT_RESULTS: dict[str, Callable[..., float]] = {
    "div": operator.truediv,
    "pow": math.pow,
    "exp2": math.exp2,
    "log2": math.log2,
    "log10": math.log10,
}


def fold(kind: str, a: Number, b: Number, place: Place) -> Number:
    on_floats = isinstance(a, float) or isinstance(b, float)
    if on_floats and kind in (*BITWISE, "cdiv"):
        raise CompileError(f"`{SPELLINGS.get(kind, kind)}` needs integers, not floats", place)
    if kind in _EXACT:
        result = _EXACT[kind](a, b)
    elif on_floats or kind == "div" or (kind == "pow" and b < 0):
        result = _on_floats(kind, _ON_FLOATS[kind], a, b)
    elif kind in FUNCTIONS:
        result = int(FUNCTIONS[kind](int(a), int(b)))
    elif b < 0:
        raise CompileError(f"cannot shift by {b}, a negative count", place)
    else:
        # Past this count the result is settled, or too big anyway; a power of -1 still needs the parity.
        count = int(min(b, 2 * limits.CONSTANT_BITS + b % 2))
        result = {"pow": pow, "shl": operator.lshift, "shr": operator.rshift}[kind](int(a), count)
    return check_bits(result, place)


def check_bits(number: Number, place: Place) -> Number:
    if isinstance(number, int) and number.bit_length() > limits.CONSTANT_BITS:
        raise CompileError(f"a constant of more than {limits.CONSTANT_BITS} bits, which is the limit", place)
    return number


def fold_function(name: str, *numbers: Number) -> float:
    """A function from floats to floats, such as `sqrt`."""
    return _on_floats(name, functions.FUNCTIONS[name], *numbers)


def _on_floats(name: str, function: Callable[..., Any], *numbers: Number) -> float:
    with np.errstate(all="ignore"):
        result = float(function(*map(np.float64, numbers)))
    if name in _KEEP_EXACT_RESULTS and math.isfinite(result):
        with contextlib.suppress(OverflowError):
            return _KEEP_EXACT_RESULTS[name](*numbers)
    return result


def fold_sizes(kind: str, *operands: Size) -> Size | None:
    """As `polynomial_of`, but in a size a shift by a constant is a product or a quotient."""
    if kind in ("shl", "shr") and (count := operands[1].constant) is not None and 0 <= count < 63:
        return polynomial_of("mul" if kind == "shl" else "floordiv", operands[0], Size.of(1 << count))
    return polynomial_of(kind, *operands)
