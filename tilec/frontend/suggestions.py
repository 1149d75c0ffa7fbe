"""Remedies for a name that is not defined, or for types that do not mix. None changes what is computed."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable

import ml_dtypes
import numpy as np

from tilec import dtypes
from tilec.dtypes import DType

_NO_MODULES = "there are no modules: write `exp(x)`, `zeros(…)` and so on, with no prefix"
_NO_IDS = "a kernel states its own grid: `grid i in range(B), m in tiles(M):`"
_CONVERSIONS = {"float": "f32", "double": "f64", "half": "f16", "int": "i64", "long": "i64"}

# What people who know NumPy, PyTorch, Triton or CUDA are likely to write.
HABITS = {
    "tl": "this is not Triton: read with `x[m, n]`, write with `y[m, n] = v`, and call functions unprefixed",
    **dict.fromkeys(("np", "numpy", "jnp", "torch", "math", "triton", "ct"), _NO_MODULES),
    **dict.fromkeys(("program_id", "blockIdx", "threadIdx", "num_programs"), _NO_IDS),
    **dict.fromkeys(("dot", "matmul", "mma"), "multiply tiles with `a @ b`"),
    **dict.fromkeys(("astype", "cast"), "convert with `.to` and a type, as in `x.to(f32)`"),
    **{old: f"convert with `x.to({new})`" for old, new in _CONVERSIONS.items()},
    **dict.fromkeys(("pow", "power"), "write `x ** y`"),
    **dict.fromkeys(("expand_dims", "unsqueeze", "newaxis"), "add an axis with `None`: `x[:, None]`"),
    **{f"float{bits}": f"write `f{bits}`" for bits in (16, 32, 64)},
    **{f"int{bits}": f"write `i{bits}`" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"write `u{bits}`" for bits in (8, 16, 32, 64)},
    "bfloat16": "write `bf16`",
    "concatenate": "write `concat`",
    "ones": "write `full(shape, 1, f32)`",
    "zeros_like": "write `zeros(x.shape, x.dtype)`",
    "relu": "write `maximum(x, 0)`",
}
# Other libraries' names for just what ours do. They count only where ours is among the known names.
_SYNONYMS = {
    **{"clamp": "clip", "cat": "concat", "rint": "round"},
    **{"absolute": "abs", "fabs": "abs", "amax": "max", "amin": "min", "permute": "transpose"},
    **{"broadcast": "broadcast_to", "take_along_dim": "take_along_axis", "ceil_div": "cdiv"},
    **{f"{name}f": name for name in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "tanh")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2")},
    **{"atomic_xchg": "atomic_exchange", "atomic_exch": "atomic_exchange", "popc": "popcount"},
    **{"float8_e4m3fn": "f8e4m3", "f8e4m3fn": "f8e4m3", "float8_e5m2": "f8e5m2"},
}
_KEYWORDS = {"dim": "axis", "mask": "where", "other": "fill"}
# Whoever writes one of these means it, however like one of ours it looks.
_OTHER_FUNCTIONS = {
    *np.__all__,
    *dir(math),
    *"""erfcx asinh acosh atanh
    atomic_mul atomic_inc cummax cummin div fdiv idiv fma mad map mix mul neg norm rank rcp sqr
    sub logit randint srand sech topp unpad sorted""".split(),  # noqa: SIM905
}
_ACTIVATION = re.compile(r"([cgrs]?e|[pr]re|si|[gr]eg|swig|g)lu")  # users define these, and each is another
# Mathematics names a family by a letter before or after these: asin, sinh, erfc, fmax, logb.
_STEMS = ("sin", "cos", "tanh", "exp", "exp2", "log", "log2", "erf", "max", "min", "sum", "sqrt", "rand")


def suggest(name: str, known: Iterable[str], habits: bool = True) -> str | None:
    """`habits` is for where a value is wanted, not a keyword or a name of the user's own."""
    names = sorted({other for other in known if other[0] not in "_$" and other != name})
    if _SYNONYMS.get(name) in names:
        return f"write `{_SYNONYMS[name]}`"
    if habits and name in HABITS:
        return HABITS[name]
    close = [other for other in names if _folded(other) == _folded(name)]
    typos = [other for other in names if _is_typo(name.lower(), other.lower())]
    close = close or [other for other in typos if sorted(other) == sorted(name)] or typos
    return f"did you mean {' or '.join(f'`{other}`' for other in close[:3])}?" if close else None


def suggest_keyword(name: str, known: Collection[str]) -> str | None:
    if _KEYWORDS.get(name) in known:
        return f"write `{_KEYWORDS[name]}=`"
    return suggest(name, known, habits=False)


def _folded(name: str) -> str:
    return name.lower().replace("_", "")


def _is_typo(written: str, meant: str) -> bool:
    if max(len(written), len(meant)) < 3 or sorted(_digits(written)) != sorted(_digits(meant)):
        return False  # `log10` is not `log1p`, nor `k1` `k2`
    if _ACTIVATION.fullmatch(written) and _ACTIVATION.fullmatch(meant):
        return False
    if written in _OTHER_FUNCTIONS:
        return meant == f"{written}s"
    if meant in _STEMS and meant in (written[1:], written[:-1]):
        return set(written) == set(meant) and written[0] == meant[0] and written[-1] == meant[-1]
    is_jumbled = set(written) == set(meant) and written[0] == meant[0] and _digits(written) == _digits(meant)
    is_long_enough = len(meant) > 4 and abs(len(written) - len(meant)) <= 1
    return _is_one_slip(written, meant) or (is_jumbled and is_long_enough)


def _digits(name: str) -> str:
    return re.sub(r"\D", "", name)


def _is_one_slip(a: str, b: str) -> bool:
    """A letter added, dropped or changed, or two swapped."""
    same = next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))
    a, b = a[same:], b[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])


def holds(wide: DType, narrow: DType) -> bool:
    """Whether each value of `narrow` is one of `wide`."""
    if not narrow.is_float:
        least, greatest = narrow.limits
        if not wide.is_float:
            return wide.limits[0] <= least and greatest <= wide.limits[1]
        return wide.bits > 8 and greatest.bit_length() <= _precision(wide)
    if not wide.is_float or wide.bits <= 8:
        return wide is narrow
    outer, inner = ml_dtypes.finfo(wide.numpy), ml_dtypes.finfo(narrow.numpy)
    return _precision(wide) >= _precision(narrow) and outer.maxexp >= inner.maxexp


def _precision(dtype: DType) -> int:
    return 11 if dtype is dtypes.tf32 else int(ml_dtypes.finfo(dtype.numpy).nmant) + 1


def for_mixed_product(left: DType, right: DType) -> str:
    wider = (dtypes.i16, dtypes.i32, dtypes.i64, dtypes.bf16, dtypes.f16, dtypes.f32, dtypes.f64)
    common = next((t for t in (left, right, *wider) if holds(t, left) and holds(t, right)), None)
    if common is None:
        return "no type holds all the values of both: choose which operand to round, with `.to(…)`"
    a, b = (name if own is common else f"{name}.to({common})" for name, own in (("a", left), ("b", right)))
    hint = f"`{a} @ {b}` loses nothing"
    narrow = right if left is common else left
    if common is dtypes.f32 and common in (left, right) and narrow.is_float:
        hint += f"; arithmetic widens to f32, and if that operand may be rounded to {narrow}, that is faster"
    return hint
