"""Stages over every element of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from tilec.abi.sizes import Size
from tilec.gradients import building as b
from tilec.gradients.graph import (
    Access,
    Buffer,
    Extent,
    Level,
    Scope,
    Source,
    Task,
    Write,
    current,
    interned,
    level_of,
)
from tilec.gradients.positions import value_of


def everywhere(shape: Sequence[Size]) -> tuple[Scope, Access]:
    """A grid with tiles over the last two axes. Tensors of one shape get the same, and share a stage."""

    def level(axis: int) -> Level:
        from_end = len(shape) - axis
        name = "nm"[from_end - 1] if from_end <= 2 else "ijklpq"[axis]
        source = interned(("everywhere", axis, from_end), lambda: Source(name, from_end <= 2, is_grid=True))
        return level_of(source, b.constant(0), value_of(shape[axis]), is_copy=True)

    grid = tuple(map(level, range(len(shape))))
    extents: list[Extent] = [x for x in grid if x.is_tiles]
    return grid, b.elements((b.at(x.start, extents.index(x) if x.is_tiles else -1) for x in grid), extents)


def filling(buffer: Buffer, number: int = 0) -> Task:
    grid, access = everywhere(buffer.shape)
    return Task(
        grid, (Write("store", buffer, grid, access, b.constant(number, buffer.dtype), current().location),)
    )
