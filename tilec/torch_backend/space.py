"""The axes that a loop nest iterates over, and how a buffer's dimensions lie along them.

A loop nest over [48, 64] that reads a buffer [3, 16, 64] cuts its first axis into 3 and 16, so that each
dimension of the buffer is a run of axes. Axes that nothing tells apart in the end are merged again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilec.torch_backend.operations import Buffer, View
from tilec.torch_backend.recorder import MOST_DIMENSIONS
from tilec.torch_backend.sizes import ONE, ZERO, Size, Sizes, quotient, row_major, times, typical


class Axis(NamedTuple):
    length: Size
    is_whole: bool = False  # an iteration sees all of it, because something is reduced along it
    is_inner: bool = False  # it exists only inside reductions: the loop nest's result does not have it


Space = tuple[Axis, ...]
# For each axis, the dimension that it walks and by how many positions a step; None if it walks none.
Coordinates = list[tuple[int, Size] | None]


@dataclass(frozen=True)
class Access:
    """Which element of a buffer belongs to each point of the space."""

    buffer: Buffer
    strides: Sizes  # for each axis
    offset: Size = ZERO


class Refined(Exception):
    """The loop nest must start again, in this space."""

    def __init__(self, space: Space) -> None:
        self.space = space


def walking(space: Space, chosen: Callable[[Axis], bool]) -> Sizes:
    """The strides that count through the chosen axes in order."""
    strides = iter(row_major([axis.length for axis in space if chosen(axis)]))
    return tuple(next(strides) if chosen(axis) else ZERO for axis in space)


def coordinates(space: Space, steps: Sizes, shape: Sizes, strides: Sizes) -> Coordinates | None:
    """None unless `steps` visit just the elements of that layout. Raises Refined to cut an axis."""
    found: Coordinates = [None] * len(space)
    waiting = {step: number for number, step in enumerate(steps) if step != 0}
    if len(waiting) != sum(step != 0 for step in steps):
        return None
    for dim in sorted(range(len(shape)), key=lambda dim: typical(strides[dim])):
        covered = ONE
        while covered != shape[dim]:
            number, rest = waiting.pop(times(covered, strides[dim]), None), quotient(shape[dim], covered)
            if number is None:
                return None
            axis = space[number]
            if quotient(rest, axis.length) is None:
                outer = quotient(axis.length, rest)
                if outer is None or len(space) >= MOST_DIMENSIONS:
                    return None
                halves = axis._replace(length=outer), axis._replace(length=rest)
                raise Refined((*space[:number], *halves, *space[number + 1 :]))
            found[number] = dim, covered
            covered = times(covered, axis.length)
    return None if waiting else found


def access_at(view: View, where: Coordinates) -> Access:
    strides = tuple(ZERO if place is None else times(view.strides[place[0]], place[1]) for place in where)
    return Access(view.buffer, strides, view.offset)


def merged(
    space: Space, accesses: Sequence[Access], tables: Sequence[Access], cuts: Collection[tuple[Buffer, Size]]
) -> dict[int, Axis]:
    """The axes that remain, outermost first. None is merged across a stride of a buffer that is in `cuts`."""
    axes = dict(enumerate(space))

    def continues(outer: int, inner: int) -> bool:
        return axes[outer].is_whole == axes[inner].is_whole and all(
            access.strides[outer] == times(access.strides[inner], axes[inner].length)
            and (access.buffer, access.strides[outer]) not in cuts
            for access in accesses
        )

    while pair := next(((a, b) for a in axes for b in axes if a != b and continues(a, b)), None):
        outer, inner = pair
        axes[inner] = axes[inner]._replace(length=times(axes.pop(outer).length, axes[inner].length))
    leader = max(accesses, key=lambda access: sum(access.strides[number] != 0 for number in axes))
    # Rows of a table are read by wide accesses only if their axes come after those that pick them.
    walked = {
        number for table in tables for number in axes if table.strides[number] == 1 == leader.strides[number]
    }
    return dict(sorted(axes.items(), key=lambda item: (item[0] in walked, -typical(leader.strides[item[0]]))))
