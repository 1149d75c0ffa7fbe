"""`t[r, :] = v` on a variable that holds a tile: the tile that it holds afterwards."""

from __future__ import annotations

from xdsl.ir import SSAValue

from tilec.dialects import tile
from tilec.dialects.types import extents_of, is_tile
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.indexing import index, locate, value_for
from tilec.frontend.lowering.values import Elements, Value


def updated(emit: Emitter, elements: Elements, value: Value) -> SSAValue:
    """Each element finds its own place in the value, if it has one. Positions outside the tile do nothing."""
    located = locate(emit, elements)
    old, new, extents = located.base, value_for(emit, value, located), extents_of(located.base)
    if any(is_tile(x.start) for x in located.indices):
        hint = "compare positions instead, as in `t = where(arange(n) == i, v, t)`"
        raise emit.error("a tile cannot be assigned into at a tile of indices", hint)
    places, conditions, is_aligned = [index(emit) for _ in located.extents], [], True
    for axis, (start, step, along) in enumerate(located.indices):
        if along < 0:
            conditions.append(emit.map("eq", emit.iota(extents, axis), start))
        elif tile.constant_of(step) == 1:
            places[along] = index(emit, emit.map("sub", 0, start), 1, axis)
            is_aligned &= tile.constant_of(start) == 0 and located.extents[along] == extents[axis]
        else:
            offset, is_aligned = emit.map("sub", emit.iota(extents, axis), start), False
            places[along] = index(emit, emit.map("floordiv", offset, step))
            conditions.append(emit.map("eq", emit.map("mod", offset, step), 0))
    if not is_aligned:
        return emit.add(tile.LoadOp(new, places, old, old.type, emit.all_of(conditions))).result
    new = emit.view(new, [x.axis for x in located.indices]) if is_tile(new) else new
    return emit.map("select", is_meant, new, old) if (is_meant := emit.all_of(conditions)) else new
