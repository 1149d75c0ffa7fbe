"""Masked accesses and atomics. Their first argument is a subscript that is not read."""

from __future__ import annotations

from functools import partial

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.tile.accesses import atomic_types
from tilec.dialects.types import dtype_of
from tilec.frontend.library.registry import register
from tilec.frontend.lowering import indexing
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.values import Elements, Value, describe


def _as_elements(emit: Emitter, value: Value) -> Elements:
    if not isinstance(value, Elements):
        raise emit.error(f"expected a subscript, such as `x[m, n]`, not {describe(value)}")
    return value


def _load(emit: Emitter, elements: Value, *, fill: Value = 0, where: Value = True) -> Value:
    return indexing.read(emit, _as_elements(emit, elements), fill, where)


def _store(emit: Emitter, elements: Value, value: Value, *, where: Value = True) -> None:
    indexing.write(emit, _as_elements(emit, elements), value, where)


def _update(
    kind: str, emit: Emitter, elements: Value, value: Value, where: Value, *expected: Value
) -> SSAValue:
    located = indexing.locate_for_writing(emit, _as_elements(emit, elements))
    dtype, types = dtype_of(located.base), atomic_types(kind)
    if dtype not in types:
        wanted = "a 32- or 64-bit " + ("type" if dtypes.f32 in types else "integer type")
        wanted += ", f16 or bf16" * (dtypes.f16 in types)
        hint = f"accumulate in a `temp` of {dtype.wide}, and convert it in a later grid"
        message = f"`atomic_{kind}` needs a tensor of {wanted}, not {dtype}"
        raise emit.error(message, hint if dtype.wide in types else None)
    operand, *compared = (indexing.value_for(emit, x, located) for x in (value, *expected))
    mask = indexing.mask_for(emit, where, located)
    return emit.add(tile.AtomicOp(kind, located.base, located.indices, operand, mask, (), *compared)).result


def _atomic(kind: str, emit: Emitter, elements: Value, value: Value, *, where: Value = True) -> Value:
    return _update(kind, emit, elements, value, where)


def _cas(emit: Emitter, elements: Value, expected: Value, value: Value, *, where: Value = True) -> Value:
    return _update("cas", emit, elements, value, where, expected)


register("load", _load, takes_elements=True)
register("store", _store, takes_elements=True)
for _kind in tile.AtomicKind:
    register(f"atomic_{_kind}", _cas if _kind == "cas" else partial(_atomic, _kind), takes_elements=True)
