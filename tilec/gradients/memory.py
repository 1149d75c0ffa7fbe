"""Tensors as values: each stage that writes one makes a new *version*, and a load names the one it reads.

A load of what the same iteration has stored becomes that value. Where that cannot be worked out, the load
is *opaque*: the forward kernel saves what it gave, and no gradient can pass through it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from tilec.gradients import building as b
from tilec.gradients.graph import Access, Buffer, Level, Node, Scope, Write, within
from tilec.gradients.positions import are_apart, covers, inside, is_whole, polynomial, told_apart
from tilec.gradients.rewriting import Image, Rewriter
from tilec.gradients.tilings import mixes


@dataclass(eq=False)
class Version:
    """A tensor of the forward kernel after one stage's `writes`. An input has none."""

    tensor: SSAValue
    buffer: Buffer
    previous: Version | None = None
    grid: Scope = ()
    writes: list[Write] = field(default_factory=list)

    @property
    def history(self) -> list[Version]:
        return [*(self.previous.history if self.previous else ()), self]


class Opaque(Exception):
    """A load that has been read already may see a store of an earlier trip."""

    def __init__(self, load: Operation) -> None:
        self.load = load


def loops_of(scope: Scope) -> Scope:
    return tuple(level for level in scope if not level.source.is_grid)


def matching_axes(first: Access, second: Access) -> list[int] | None:
    """The view that turns a tile of the first into one of the second, if they touch the same elements."""
    if first.indices == second.indices and first.extents == second.extents:
        return list(range(len(first.extents)))
    axes = [-1] * len(second.extents)
    for one, other in zip(first.indices, second.indices):
        extents = [
            access.extents[x.axis] if x.axis >= 0 else 1 for access, x in ((first, one), (second, other))
        ]
        if one.start.extents or other.start.extents or extents[0] != extents[1]:
            return None
        if polynomial(one.start) != polynomial(other.start) or (
            extents[0] != 1 and one.step is not other.step
        ):
            return None
        if extents[0] != 1:
            axes[other.axis] = one.axis
    is_complete = all(extent == 1 or axis in axes for axis, extent in enumerate(first.extents))
    return axes if is_complete else None


def as_tile_of(node: Node, axes: Sequence[int]) -> Node:
    return b.view(node, axes) if node.extents else node


def _meet_in_one_trip(first: Access, second: Access, loops: Scope) -> bool:
    """Whether they can share an element only while these loops, which are round both, stand still."""

    def shape(access: Access, axis: int) -> object:
        where = access.indices[axis]
        return where.start, where.step, where.axis >= 0 and access.extents[where.axis]

    alike = [x for axis, x in enumerate(first.indices) if shape(first, axis) == shape(second, axis)]
    return len(told_apart(first._replace(indices=tuple(alike)), loops)) == len(loops)


def never_meet(write: Write, access: Access, scope: Scope) -> bool:
    """Within one iteration of the grid."""
    common = tuple(level for level in loops_of(scope) if level in write.scope)
    at_once = _meet_in_one_trip(write.access, access, common) and are_apart(
        write.access, access, at_once=True
    )
    return at_once or are_apart(write.access, access)


def seen_from(write: Write, access: Access, scope: Scope) -> tuple[Node, Node] | None:
    """The mask and the value of a store to all the elements of the access, in the access's own trip.

    A loop that has ended may stand for a later one over the same range.
    """
    ended = [level for level in write.scope if level not in scope]
    later = [level for level in scope if level not in write.scope]
    if write.kind != "store" or len(ended) > len(later):
        return None
    if ended:
        if len(told_apart(write.access, ended)) < len(ended) or _depends_on_trips(write, ended):
            return None
        rewriter = Rewriter()
        for old, new in zip(ended, later):
            is_alike = (old.is_tiles, old.source.size) == (new.is_tiles, new.source.size)
            if not is_alike or (rewriter.node(old.low), rewriter.node(old.high)) != (new.low, new.high):
                return None
            rewriter.images[old] = Image.of(new)
        write = rewriter.write(write)
    common = tuple(level for level in loops_of(scope) if level in write.scope and level not in later)
    if not _meet_in_one_trip(write.access, access, common):
        return None
    if (axes := matching_axes(write.access, access)) is None:
        return _part_of(write, access)
    return as_tile_of(write.access.mask, axes), as_tile_of(write.value, axes)


def _part_of(write: Write, access: Access) -> tuple[Node, Node] | None:
    """Where the access differs only along axes that are stored whole, it indexes the stored tile."""
    stored = write.access
    indices = [b.at() for _ in stored.extents]
    for own, other, size in zip(stored.indices, access.indices, write.buffer.shape):
        extents = [
            x.extents[where.axis] if where.axis >= 0 else None
            for x, where in ((stored, own), (access, other))
        ]
        if own.axis >= 0 and is_whole(own, stored.extents, size):
            indices[own.axis] = other
        elif own.start.extents or own[:2] != other[:2] or extents[0] != extents[1]:
            return None
        elif own.axis >= 0:
            indices[own.axis] = b.at(0, other.axis)
    axes = [x.axis for x in stored.indices if x.axis >= 0]
    if stored.mask.number != 1 or len(set(axes)) < len(axes):
        return None
    return stored.mask, b.index(b.broadcast(write.value, stored.extents), b.elements(indices, access.extents))


def _depends_on_trips(write: Write, levels: Sequence[Level]) -> bool:
    """Whether what it stores depends on the trips of these loops, and not just on the positions."""
    for level in levels:
        if level.is_tiles and mixes(level, write.nodes):
            return True
        if any(x.kind == "carried" and x.detail[0].level is level for x in within(level, write.nodes)):
            return True
    return False


def loaded(
    version: Version | None, writes: Sequence[Write], access: Access, scope: Scope, fill: Node
) -> Node | None:
    """What a load gives after the stage's `writes` so far; None if it is opaque."""
    value = b.load(version.buffer, access, fill) if version else b.broadcast(fill, access.extents)
    is_known = True
    for write in writes:
        if never_meet(write, access, scope):
            continue
        if (seen := seen_from(write, access, scope)) is None:
            is_known = False
        elif seen[0].number == 1:
            value, is_known = b.select(inside(access, write.buffer.shape), seen[1], fill), True
        else:
            value = b.select(b.all_of([inside(access, write.buffer.shape), seen[0]]), seen[1], value)
    return b.broadcast(value, access.extents) if is_known else None


def stands(write: Write, version: Version) -> bool:
    """Whether its stage leaves each element as the write left it."""
    # Tiles of a free size cannot overlap, as they might all be one.
    loops = [x for x in loops_of(write.scope) if x.source.size or x not in write.access.extents]
    others = (other for other in version.writes if other is not write)
    is_once = len(told_apart(write.access, loops_of(write.scope)).keys() & loops) == len(loops)
    return is_once and all(never_meet(other, write.access, write.scope) for other in others)


def replaces_all(version: Version) -> bool:
    return any(x.kind == "store" and covers(x.access, x.scope, version.buffer.shape) for x in version.writes)
