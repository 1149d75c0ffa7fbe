"""The gradient of indexing a tile: each element goes back to the place that it came from."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from tilec.dtypes import DType
from tilec.gradients import building as b
from tilec.gradients.graph import Access, Extent, Index, Node, Source, level_of
from tilec.gradients.positions import is_whole, length, value_of
from tilec.gradients.products import ONE, Product

_MOST_UNROLLED = 8  # gathered positions that are each compared with the whole axis

# Adds a gradient into a tile of zeros by way of a tensor, if that can be done.
ThroughMemory = Callable[[Product, Access], Node | None]


def put_back(
    gradient: Product, access: Access, extents: Sequence[Extent], dtype: DType, through_memory: ThroughMemory
) -> Product:
    """The gradient of a tile of these extents."""
    gradient = gradient.where(access.mask)
    axes = [x.axis for x in access.indices if x.axis >= 0]
    is_affine = all(not x.start.extents and (x.axis < 0 or x.step.number) for x in access.indices)
    if is_affine and len(set(axes)) == len(axes):
        return _unsliced(gradient, access, extents, dtype)
    # The axes that are taken whole stay in place, and each position along the others is dealt with in turn.
    whole = [
        x.axis if is_whole(x, access.extents, e) and axes.count(x.axis) == 1 else -1
        for x, e in zip(access.indices, extents)
    ]
    others = [axis for axis, extent in enumerate(access.extents) if extent != 1 and axis not in whole]
    lengths = [access.extents[axis] for axis in others]

    def one_place(place: Sequence[b.Operand]) -> Node:
        def there(node: Node) -> Node:
            for axis, position in zip(others, place):
                if node.varies_along(axis):
                    node = b.index(node, b.along(node.extents, axis, b.at(position), 1))
            return b.view(node, whole) if node.extents else node

        masks = [
            b.apply("eq", b.iota(extents, i), there(b.position(x, access.extents)))
            for i, x in enumerate(access.indices)
            if whole[i] < 0
        ]
        return (ONE * there(gradient.value(dtype))).where(*masks).value(dtype, extents)

    if (
        all(isinstance(e, int) for e in lengths)
        and 0 < math.prod(length(e).constant or 0 for e in lengths) <= _MOST_UNROLLED
    ):
        places = itertools.product(*(range(length(e).constant or 0) for e in lengths))
        return ONE * functools.reduce(b.add, map(one_place, places))
    if scattered := through_memory(gradient, access):
        return ONE * scattered
    levels = [level_of(Source("place", False), b.constant(0), value_of(length(e))) for e in lengths]
    return ONE * functools.reduce(
        lambda x, level: b.over(level, x), levels, one_place([x.start for x in levels])
    )


def _unsliced(gradient: Product, access: Access, extents: Sequence[Extent], dtype: DType) -> Product:
    axes = [x.axis for x in access.indices]
    kept = [extent if axis in axes else 1 for axis, extent in enumerate(access.extents)]
    gradient, masks, places = gradient.summed_to(access.extents, kept, dtype), list[Node](), list[Index]()
    for i, where in enumerate(access.indices):
        positions = b.iota(extents, i)
        if is_whole(where, access.extents, extents[i]):
            places.append(b.at(0, i))
        elif where.axis < 0 or kept[where.axis] == 1:
            places.append(b.at(0, i))
            masks.append(b.apply("eq", positions, where.start))
        elif where.step.number == 1:
            places.append(b.at(b.sub(0, where.start), i))
        else:
            places.append(b.at(b.apply("floordiv", b.sub(positions, where.start), where.step)))
            masks.append(b.apply("eq", b.apply("mod", b.sub(positions, where.start), where.step), 0))
    moved = [
        i
        for i, x in enumerate(access.indices)
        if x.axis >= 0 and kept[x.axis] != 1 and not is_whole(x, kept, extents[i])
    ]
    gradient = gradient.view(axes)
    if moved:
        inner, outer = gradient.split(lambda x: any(map(x.varies_along, moved)))
        own = [kept[axis] if axis >= 0 else 1 for axis in axes]
        result = [extents[i] if i in moved else e for i, e in enumerate(own)]
        # Outside the slice the gradient is 0, whatever else it is multiplied by later.
        masks += [b.all_of(_is_within(places[i], result, own[i])) for i in moved]
        gradient = outer * b.index(inner.value(dtype, own), b.elements(places, result))
    return gradient.where(*masks)


def _is_within(where: Index, extents: Sequence[Extent], extent: Extent) -> list[Node]:
    position = b.position(where, extents)
    return [b.apply("ge", position, 0), b.apply("lt", position, value_of(length(extent)))]


def unrepeated(
    gradient: Product, repeated: Sequence[Extent], extents: Sequence[Extent], dtype: DType
) -> Product:
    for axis, (long, short) in enumerate(zip(repeated, extents)):
        if isinstance(long, int) and isinstance(short, int) and long != short:
            groups = b.reshape(
                gradient.value(dtype, repeated), [*extents[: axis + 1], long // short, *extents[axis + 1 :]]
            )
            return ONE * b.view(
                b.reduce("add", groups, axis + 1), [i for i in range(len(extents) + 1) if i != axis + 1]
            )
    return gradient
