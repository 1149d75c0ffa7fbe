"""Calls into the prelude: prelude.tile, and the files beside it, which fewer programs need."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from importlib import resources
from typing import cast

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.types import dtype_of, value_type
from tilec.frontend.files import File, Loader
from tilec.frontend.lowering.broadcasting import combined_extents, with_rank
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.values import Value

_KEEPS_WHOLE = ContextVar("keeps_whole", default=False)
_APPROXIMATIONS = (
    *("log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf", "power", "rsqrt", "exp", "exp2", "log2"),
    *("expm1", "sinh", "cosh", "log10", "hypot", "erfc", "lgamma", "atan", "atan2", "asin", "acos"),
)


@functools.cache
def prelude_file(name: str) -> File:
    text = resources.files("tilec.frontend").joinpath(f"{name}.tile").read_text(encoding="utf-8")
    return Loader().load(f"<{name}>", text)


@contextlib.contextmanager
def functions_kept_whole() -> Iterator[None]:
    """What is built inside names true functions, not their approximations. It cannot be compiled."""
    token = _KEEPS_WHOLE.set(True)
    try:
        yield
    finally:
        _KEEPS_WHOLE.reset(token)


def call_prelude(emit: Emitter, name: str, *arguments: Value, file: str = "prelude") -> Value:
    if _KEEPS_WHOLE.get() and (whole := _whole(emit, name, *cast(tuple[SSAValue, ...], arguments))):
        return whole
    outer, emit.in_prelude = emit.in_prelude, True
    try:
        return emit.inline(prelude_file(file).names[name], arguments, {})
    finally:
        emit.in_prelude = outer


class _TrueFunction(tile.MapOp):
    """A map of a kind that only the error analysis knows."""

    def verify_(self) -> None:
        pass


def _whole(emit: Emitter, name: str, *operands: SSAValue) -> Value:
    def true(kind: str, *of: SSAValue) -> SSAValue:
        extents = combined_extents(emit, of)
        aligned = [with_rank(emit, x, len(extents)) for x in of]
        return emit.add(_TrueFunction(kind, aligned, value_type(dtype_of(of[0]), extents))).result

    if name == "divmod":
        return true("floordiv", *operands), true("mod", *operands)
    if name == "randn":
        seed, i = operands
        pair = [
            call_prelude(emit, "rand", seed, emit.map(kind, i, bits))
            for kind, bits in (("and", -2), ("or", 1))
        ]
        return true("box_muller", *cast(list[SSAValue], pair), emit.cast(emit.map("and", i, 1), dtypes.f32))
    return true(name, *operands) if name in _APPROXIMATIONS else None
