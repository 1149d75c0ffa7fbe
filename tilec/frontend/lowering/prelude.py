"""Calls into the prelude: prelude.tile, and the files beside it, which fewer programs need.

A function of one element, such as `tanh`, becomes one `tile.map`. Its text in the prelude is its *expansion*,
which the pass `expand-functions` puts in its place.
"""

from __future__ import annotations

import functools
from importlib import resources
from typing import cast

from xdsl.ir import Block, SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.types import dtype_of, value_type
from tilec.dtypes import DType
from tilec.errors import Place
from tilec.frontend.files import File, Loader
from tilec.frontend.lowering.broadcasting import elementwise
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.values import Value

# The file that has each expansion, for f32 and for f64. All others are in elementary.tile.
_FILES = {
    **dict.fromkeys(("log", "log1p", "tanh", "sigmoid", "erf"), ("prelude", "elementary")),
    **dict.fromkeys(("sin", "cos", "power", "remainder"), ("prelude", "double")),
    **dict.fromkeys(("floor_divide", "short_remainder", "rand", "randn"), ("prelude", "prelude")),
    "lgamma": ("elementary", "double"),
}


@functools.cache
def prelude_file(name: str) -> File:
    text = resources.files("tilec.frontend").joinpath(f"{name}.tile").read_text(encoding="utf-8")
    return Loader().load(f"<{name}>", text)


def call_prelude(emit: Emitter, name: str, *arguments: Value, file: str = "prelude") -> Value:
    outer, emit.in_prelude = emit.in_prelude, True
    try:
        return emit.inline(prelude_file(file).names[name], arguments, {})
    finally:
        emit.in_prelude = outer


def function(emit: Emitter, kind: str, *operands: SSAValue) -> SSAValue:
    """A map of a kind that may have an expansion. Its operands are of one type."""
    dtype = dtype_of(operands[0])
    if tile.has_expansion(kind, dtype):
        if emit.expands_functions:
            return _expanded(emit, kind, *operands)
        emit.count_operations(sum(isinstance(op, tile.MapOp) for op in expansion_of(kind, dtype).ops))
    return elementwise(emit, kind, *operands)


def _expanded(emit: Emitter, kind: str, *operands: SSAValue) -> SSAValue:
    file = _FILES[kind][dtype_of(operands[0]) is dtypes.f64] if kind in _FILES else "elementary"
    return cast(SSAValue, call_prelude(emit, kind, *operands, file=file))


@functools.cache
def expansion_of(kind: str, dtype: DType) -> Block:
    """The function on scalars, as constants and maps with no expansion, and a yield. Nobody changes it."""
    from tilec.frontend.lowering.inlining import inline  # which imports the built-in functions, and so this

    emit = Emitter(Place("<prelude>", 1), inline)
    emit.expands_functions = True
    arity = tile.arity_of(kind.removeprefix("short_"))
    operands = [emit.block.insert_arg(value_type(dtype), i) for i in range(arity)]
    emit.add(tile.YieldOp([_expanded(emit, kind, *operands)]))
    for op in reversed(list(emit.block.ops)[:-1]):
        if not op.results[0].uses:
            emit.block.erase_op(op)
    return emit.block
