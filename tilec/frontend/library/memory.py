"""Masked accesses and atomics. Their first argument is a subscript that is not read."""

from __future__ import annotations

from functools import partial

from tilec.dialects import tile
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


def _atomic(kind: str, emit: Emitter, elements: Value, value: Value, *, where: Value = True) -> Value:
    located = indexing.locate_for_writing(emit, _as_elements(emit, elements))
    dtype = dtype_of(located.base)
    if dtype is not dtype.wide:
        hint = f"accumulate in a `temp` of {dtype.wide}, and convert it in a later grid"
        raise emit.error(f"`atomic_{kind}` needs a tensor of a 32- or 64-bit type, not {dtype}", hint)
    operand, mask = indexing.value_for(emit, value, located), indexing.mask_for(emit, where, located)
    return emit.add(tile.AtomicOp(kind, located.base, located.indices, operand, mask)).result


register("load", _load, takes_elements=True)
register("store", _store, takes_elements=True)
for _kind in tile.AtomicKind:
    register(f"atomic_{_kind}", partial(_atomic, _kind), takes_elements=True)
