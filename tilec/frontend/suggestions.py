"""Remedies for a name that is not defined."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

_NO_MODULES = "there are no modules: write `exp(x)`, `zeros(…)` and so on, with no prefix"
_NO_IDS = "a kernel states its own grid: `grid i in range(B), m in tiles(M):`"

# What people who know NumPy, PyTorch, Triton or CUDA are likely to write.
HABITS = {
    "tl": "this is not Triton: read with `x[m, n]`, write with `y[m, n] = v`, and call functions unprefixed",
    **dict.fromkeys(("np", "numpy", "jnp", "torch", "math", "triton", "ct"), _NO_MODULES),
    **dict.fromkeys(("program_id", "blockIdx", "threadIdx", "num_programs"), _NO_IDS),
    **dict.fromkeys(("dot", "matmul", "mma"), "multiply tiles with `a @ b`"),
    **dict.fromkeys(("astype", "cast", "float", "int"), "convert with `x.to(f32)`"),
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
    "dim": "write `axis=`",
    "mask": "write `where=`",
    "other": "write `fill=`",
}


def suggest(name: str, known: Iterable[str], habits: bool = True) -> str | None:
    if habits and name in HABITS:
        return HABITS[name]
    by_lowercase = {other.lower(): other for other in sorted(known) if other[0] not in "_$"}
    close = difflib.get_close_matches(name.lower()[:100], by_lowercase, n=1)
    return f"did you mean `{by_lowercase[close[0]]}`?" if close else None
