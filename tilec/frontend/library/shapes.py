"""Functions that move elements. Each is a view, or a load whose base is the tile."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import cast

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.build import mark_regrouping
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of, tensor_of
from tilec.frontend.library.registry import builtin
from tilec.frontend.lowering.broadcasting import mismatch
from tilec.frontend.lowering.conversions import (
    as_axis,
    as_constant_integer,
    as_extent,
    as_operand,
    as_tile,
    as_type,
    materialize,
    shared_type,
)
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.indexing import Located, index, take
from tilec.frontend.lowering.operators import offset
from tilec.frontend.lowering.values import Operand, Value, describe, show_extent, show_extents


def _along(emit: Emitter, x: SSAValue, axis: int, position: tile.Index, extent: Extent) -> Located:
    """`x` with one axis indexed by `position`, and the others as they are."""
    own = extents_of(x)
    indices = [position if i == axis else index(emit, axis=i) for i in range(len(own))]
    return Located(x, indices, (*own[:axis], extent, *own[axis + 1 :]))


def _constant_extent(emit: Emitter, function: str, x: SSAValue, axis: int) -> int:
    extent = extents_of(x)[axis]
    if not isinstance(extent, int):
        message = f"`{function}` changes constant extents only, but axis {axis} is {show_extent(extent)}"
        raise emit.error(message, "`pad` makes the extent of a range with a `size=` constant")
    return extent


def _alike(emit: Emitter, function: str, tiles: Value) -> list[SSAValue]:
    """The values of a list, in one type."""
    if not isinstance(tiles, tuple) or not tiles:
        raise emit.error(
            f"`{function}` takes a list of tiles, not {describe(tiles)}",
            f"write `{function}([a, b], axis=0)`",
        )
    operands = [as_operand(emit, item) for item in tiles]
    dtype = shared_type(emit, operands)
    return [materialize(emit, operand, dtype) for operand in operands]


def _check_equal(emit: Emitter, function: str, a: SSAValue, b: SSAValue, but: int = -1) -> None:
    problem = f"cannot {function} {describe(a)} and {describe(b)}"
    if len(extents_of(a)) != len(extents_of(b)):
        raise emit.error(f"{problem}: their ranks differ")
    for axis, (first, second) in enumerate(zip(extents_of(a), extents_of(b))):
        if axis != but and first != second:
            raise mismatch(emit, problem, (first, a), (second, b))


@builtin
def transpose(emit: Emitter, x: Value, axes: Value = None) -> Value:
    source = as_tile(emit, x)
    rank = len(extents_of(source))
    if axes is None:
        return emit.view(source, range(rank)[::-1])
    order = [as_axis(emit, axis, rank) for axis in axes] if isinstance(axes, tuple) else []
    if sorted(order) != list(range(rank)):
        raise emit.error(
            f"`axes` must list each of the tile's {rank} axes once", "as in `transpose(x, [1, 0, 2])`"
        )
    return emit.view(source, order)


@builtin
def take_along_axis(emit: Emitter, x: Value, indices: Value, axis: Value = -1) -> Value:
    source, positions = as_tile(emit, x), as_tile(emit, indices)
    own, theirs = extents_of(source), extents_of(positions)
    if not dtype_of(positions).is_integer or len(own) != len(theirs):
        raise emit.error(f"the indices must be an integer tile of rank {len(own)}, not {describe(positions)}")
    along = as_axis(emit, axis, len(own))
    found, extents = [], []
    for i, (extent, other) in enumerate(zip(own, theirs)):
        if i == along or extent == 1:
            found.append(index(emit, emit.cast(positions, dtypes.i64) if i == along else 0))
            extents.append(other)
        elif other in (1, extent):
            found.append(index(emit, axis=i))
            extents.append(extent)
        else:
            problem = f"cannot index {describe(source)} with {describe(positions)}"
            raise mismatch(emit, problem, (extent, source), (other, positions))
    return take(emit, Located(source, found, tuple(extents)))


@builtin
def concat(emit: Emitter, tiles: Value, axis: Value = 0) -> Value:
    parts = [as_tile(emit, part) for part in _alike(emit, "concat", tiles)]
    along = as_axis(emit, axis, len(extents_of(parts[0])))
    for part in parts:
        _check_equal(emit, "concat", parts[0], part, but=along)
    lengths = [_constant_extent(emit, "concat", part, along) for part in parts]
    result: Operand = 0
    start, total = 0, sum(lengths)
    for part, length in zip(parts, lengths):  # each part is read shifted, and the earlier ones fill the rest
        result = take(emit, _along(emit, part, along, index(emit, -start, axis=along), total), fill=result)
        start += length
    return result


@builtin
def stack(emit: Emitter, tiles: Value, axis: Value = 0) -> Value:
    parts = _alike(emit, "stack", tiles)
    own = extents_of(parts[0])
    along = as_axis(emit, axis, len(own) + 1)
    for part in parts:
        _check_equal(emit, "stack", parts[0], part)
    extents = (*own[:along], len(parts), *own[along:])
    result, *others = (emit.view(part, [*range(along), -1, *range(along, len(own))]) for part in parts)
    positions = emit.iota(extents, along)
    for number, part in enumerate(others, 1):
        result = emit.map("select", emit.map("eq", positions, number), part, result)
    return result


@builtin
def array(emit: Emitter, values: Value, dtype: Value = None) -> Value:
    def leaves(value: Value) -> list[Operand]:
        if isinstance(value, tuple):
            return [leaf for item in value for leaf in leaves(item)]
        return [as_operand(emit, value)]

    def build(value: Value) -> SSAValue:
        if not isinstance(value, tuple):
            return materialize(emit, as_operand(emit, value), element)
        rows = tuple(map(build, value))
        if len({extents_of(row) for row in rows}) > 1:
            raise emit.error("the rows of an `array` differ in length")
        return cast(SSAValue, stack(emit, rows)) if rows else emit.constant(0, element, [0])

    element = shared_type(emit, leaves(values) or [0.0]) if dtype is None else as_type(emit, dtype)
    return build(values)


@builtin
def repeat(emit: Emitter, x: Value, repeats: Value, axis: Value = None) -> Value:
    source, times = as_tile(emit, x), as_constant_integer(emit, repeats, "`repeats`", least=0)
    if axis is None:
        source = reshape(emit, source, -1)
    along = as_axis(emit, axis or 0, len(extents_of(source)))
    _constant_extent(emit, "repeat", source, along)
    return emit.repeat(source, along, times)


@builtin
def pad(emit: Emitter, x: Value, fill: Value = 0, axis: Value = None) -> Value:
    source = as_tile(emit, x)
    extents = list(extents_of(source))
    named = axis if isinstance(axis, tuple) else (axis,)
    for along in range(len(extents)) if axis is None else [as_axis(emit, a, len(extents)) for a in named]:
        extent = extents[along]
        if isinstance(extent, Axis) and extent.size is not None:
            extents[along] = extent.size
        elif not isinstance(extent, int):
            message = f"`pad` needs a range with a size, but axis {along} is {show_extent(extent)}"
            raise emit.error(
                message, "give the size, as in `tiles(N, size=128)`, or choose the axis with `axis=`"
            )
    if repr(fill) == "0" and (load := _load_that_pads_itself(emit, source, extents)):
        return take(emit, Located(load.base, load.indices, tuple(extents)))
    indices = [index(emit, axis=i) for i in range(len(extents))]
    return take(emit, Located(source, indices, tuple(extents)), as_operand(emit, fill))


def _load_that_pads_itself(emit: Emitter, x: SSAValue, padded: Sequence[Extent]) -> tile.LoadOp | None:
    """The load of `x`, if its ranges are short only at the tensor's end: a longer one would find zeros."""
    if x not in emit.polynomials.steady_loads or not isinstance(load := x.owner, tile.LoadOp):
        return None
    own, shape = extents_of(x), tensor_of(load.base).shape
    changed = {axis for axis, extent in enumerate(own) if extent != padded[axis]}
    for (start, step, axis), dimension in zip(load.indices, shape):
        cut = start.owner
        if axis in changed and isinstance(cut, tile.RangeOp) and cut.axis.data == own[axis]:
            is_plain = start is cut.start and tile.constant_of(step) == 1
            changed -= {axis} if is_plain and emit.polynomials(cut.high) == dimension else set()
    return None if changed else load


@builtin
def reshape(emit: Emitter, x: Value, shape: Value) -> SSAValue:
    source = materialize(emit, as_operand(emit, x))
    own = extents_of(source)
    extents = _new_extents(emit, own, shape if isinstance(shape, tuple) else (shape,))
    groups = _groups(own, extents)
    if groups is None:
        hint = (
            "it changes constant extents only: the others stay, in order, with as many elements between them"
        )
        raise emit.error(f"cannot reshape {describe(source)} to {show_extents(extents)}", hint)
    if 0 in extents:
        return emit.constant(0, dtype_of(source), extents)
    if all(len(old) == len(new) == 1 for old, new in groups):
        sources = {new[0]: old[0] for old, new in groups}
        return emit.view(source, [sources.get(axis, -1) for axis in range(len(extents))])
    indices = [index(emit) for _ in own]
    for old, new in groups:
        if len(old) == len(new) == 1:
            indices[old[0]] = index(emit, axis=new[0])
            continue
        flat: Operand = emit.iota(extents, new[0])
        for axis in new[1:]:
            flat = offset(emit, emit.iota(extents, axis), flat, cast(int, extents[axis]))
        for axis in reversed(old[1:]):
            indices[axis] = index(emit, emit.map("mod", flat, cast(int, own[axis])))
            flat = emit.map("floordiv", flat, cast(int, own[axis]))
        indices[old[0]] = index(emit, flat)
    return mark_regrouping(take(emit, Located(source, indices, extents)), "reshape")


def _constant_product(extents: Sequence[Extent]) -> int:
    return math.prod(extent for extent in extents if isinstance(extent, int))


def _new_extents(emit: Emitter, own: Sequence[Extent], shape: tuple[Value, ...]) -> tuple[Extent, ...]:
    """The shape, with a -1 worked out: the range or size that the others leave, or else a constant."""
    if shape.count(-1) > 1:
        raise emit.error("only one extent can be -1")
    extents = [1 if item == -1 else as_extent(emit, item) for item in shape]
    if -1 in shape:
        unnamed = Counter(own) - Counter(extents)
        rest = _constant_product(own) // (_constant_product(extents) or 1)
        extents[shape.index(-1)] = next((extent for extent in unnamed if not isinstance(extent, int)), rest)
    return tuple(extents)


def _groups(old: Sequence[Extent], new: Sequence[Extent]) -> list[tuple[list[int], list[int]]] | None:
    """The smallest runs of old and of new axes that hold the same elements. Axes of 1 are in none."""
    if 0 in old and 0 in new:
        return []
    left, right = ([axis for axis, extent in enumerate(side) if extent != 1] for side in (old, new))
    groups = []
    while left and right:
        a, b = [left.pop(0)], [right.pop(0)]
        while [old[i] for i in a] != [new[i] for i in b]:
            if not all(isinstance(extent, int) for extent in (old[a[-1]], new[b[-1]])):
                return None
            surplus = _constant_product([old[i] for i in a]) - _constant_product([new[i] for i in b])
            if not surplus:
                break
            run, rest = (b, right) if surplus > 0 else (a, left)
            if not rest:
                return None
            run.append(rest.pop(0))
        groups.append((a, b))
    return None if left or right else groups
