"""Where in a tensor a value is kept, for every trip of the levels that it depends on.

A tile lies at its positions, so that its reader may cut the axis differently. A value without the extent of
one of its levels of tiles lies at the tile's number, and that level is pinned.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilec.abi.sizes import Size
from tilec.analysis.polynomials import is_of_arguments
from tilec.dtypes import DType
from tilec.gradients import building as b
from tilec.gradients.graph import Access, Buffer, Extent, Index, Level, Node, Scope, Source, Write, reachable
from tilec.gradients.positions import greatest, is_at_most, mentioned, own_level, trips, value_of
from tilec.gradients.tilings import mixes


class Layout(NamedTuple):
    shape: tuple[Size, ...]
    access: Access
    pins: list[Source]
    is_full: bool  # every element is written
    fits: Node  # false in the trips that a guessed size leaves no room for

    def buffer(self, name: str, dtype: DType) -> Buffer:
        return Buffer(name, dtype, self.shape, pins=self.pins)


class Ragged(NamedTuple):
    """A store shows that a level's positions are below `size`, and tell the `implied` levels' values."""

    size: Size
    implied: frozenset[Level]


def ragged(level: Level, writes: Sequence[Write], known: Sequence[Level]) -> Ragged | None:
    """With `o[m, :] = …` for `m in tiles(starts[b], starts[b + 1])`, two `b` cannot share a position."""
    for write in writes:
        if write.kind != "store" or write.access.mask.number != 1:
            continue
        for where, size in zip(write.access.indices, write.buffer.shape):
            own = own_level(where, write.access.extents)
            if own and (own.low, own.high) == (level.low, level.high):
                others = mentioned(x.start for x in write.access.indices) - {own}
                implied = frozenset(x for x in level.outer if x.source.is_grid and x not in others)
                is_apart = all(implied.isdisjoint(x.outer) for x in others)
                is_apart &= all(x in known or is_of_arguments(trips(x)) for x in others)
                if is_apart:
                    return Ragged(size, implied)
    return None


def _guessed_size(level: Level, writes: Sequence[Write]) -> Size | None:
    """That of an axis which the level runs along."""
    loads = [
        (x.access, x.detail[0]) for x in reachable(n for w in writes for n in w.nodes) if x.kind == "load"
    ]
    for access, buffer in [*loads, *((w.access, w.buffer) for w in writes)]:
        for where, size in zip(access.indices, buffer.shape):
            if any(x.source is level.source for x in mentioned([where.start])):
                return size
    return None


def layout_of(
    scope: Scope,
    extents: Sequence[Extent],
    nodes: Sequence[Node],
    writes: Sequence[Write],
    may_guess: bool = False,
) -> Layout | None:
    """For a tile of these extents that is made of `nodes`, in a stage with these writes."""
    leading: list[tuple[Index, Size]] = []
    axes = {
        axis: (b.at(0, axis), Size.of(e))
        for axis, e in enumerate(extents)
        if not isinstance(e, Level) and e != 1
    }
    pins, fits, implied, is_full = list[Source](), list[Node](), set[Level](), True
    for level in reversed(scope):
        if level in implied:
            continue
        is_placed = not level.is_tiles or extents.count(level) == 1
        is_free = level.is_tiles and not level.source.size
        if is_free and (not is_placed or mixes(level, nodes) or any(level in inner.outer for inner in scope)):
            pins.append(level.source)
        offset, size = level.low, greatest(trips(level))
        if size is None:
            if is_placed and (found := ragged(level, writes, scope)):
                offset, size = b.constant(0), found.size
                implied |= {x for x in found.implied if all(x not in y.outer or y is level for y in scope)}
            elif not may_guess or (size := _guessed_size(level, writes)) is None:
                return None
            end = b.sub(level.stop if level.is_tiles else b.add(level.start, 1), offset)
            fits += [b.apply("ge", level.start, offset), b.apply("le", end, value_of(size))]
        is_full &= size == trips(level)
        size = size if is_at_most(0, size) else Size.call("max", size, 0)
        if not level.is_tiles:
            leading.append((b.at(b.sub(level.start, offset)), size))
        elif is_placed:
            axes[extents.index(level)] = b.at(b.sub(level.start, offset), extents.index(level)), size
        else:
            leading.append((b.at(level.number), Size.call("cdiv", size, level.fixed_size)))
            axes |= {
                axis: (b.at(0, axis), Size.of(level.fixed_size))
                for axis, e in enumerate(extents)
                if e is level
            }
            is_full &= level not in extents
    places = [*reversed(leading), *(axes[axis] for axis in sorted(axes))]
    access = b.elements((where for where, _ in places), extents)
    return Layout(tuple(size for _, size in places), access, pins, is_full, b.all_of(fits))
