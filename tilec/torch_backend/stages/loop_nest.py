"""A stage of elementwise work, gathers, and reductions along axes that each iteration sees whole.

Each value is a tile with just the axes that it varies along, and gains the others by `None` where it is used.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tilec import dtypes
from tilec.cost import tunables
from tilec.ir import Range, Tensor, Value
from tilec.torch_backend.elements import TYPES, identity
from tilec.torch_backend.loop_fusion import Growth
from tilec.torch_backend.operations import (
    Buffer,
    Gather,
    Map,
    Pointwise,
    Position,
    Reduce,
    Scatter,
    View,
)
from tilec.torch_backend.sizes import ONE, Size, times, typical
from tilec.torch_backend.space import Access, Axis, merged
from tilec.torch_backend.writer import Index, Writer

_TILE_NAMES = "nmlpqruv"
_ROW = -1  # an axis of length 1, without which it could not fuse with a GEMM of one row
# No kernel is named after these, if it does anything else.
_PLUMBING = {"clone", "to_copy", "convert_element_type"}


class Tile(NamedTuple):
    value: Value
    axes: tuple[int, ...]

    def along(self, axes: Sequence[int]) -> Value:
        """For where it meets tiles of these axes."""
        if not self.axes or len(self.axes) == len(axes):
            return self.value
        return self.value[tuple(slice(None) if axis in self.axes else None for axis in axes)]


class LoopNest:
    """Axes go by their numbers in the growth's space. Each is whole, tiled, or else looped over."""

    def __init__(
        self, growth: Growth, origin: str, cuts: Collection[tuple[Buffer, Size]], rows: Collection[Buffer]
    ) -> None:
        """`cuts` and `rows` describe the matrices of GEMMs: their strides, and which have one row."""
        self.growth, self._origin = growth, origin
        self.members = growth.members[::-1]
        self._gathers = [(op, operands[0]) for op, _, operands in self.members if isinstance(op, Gather)]
        in_memory = [*(target for _, target in growth.stores), *growth.loads, *(a for _, a in self._gathers)]
        positions = [access for op, access, _ in self.members if isinstance(op, Position)]
        self.axes = merged(growth.space, [*in_memory, *positions], [a for _, a in self._gathers], cuts)
        self.whole = [number for number, axis in self.axes.items() if axis.is_whole]
        self.tiled = self._choose_tiled(in_memory)
        self.reduces = bool(self.whole)
        if len(self.axes) == 1 and not self._gathers and any(x.buffer in rows for x in in_memory):
            self.axes, self.tiled = {_ROW: Axis(ONE), **self.axes}, [_ROW, *self.tiled]
        self.loads = [self.view(access).in_memory_order for access in growth.loads]
        self.loads += [self.gathered(*pair) for pair in self._gathers]
        self.tables = {access.buffer for _, access in self._gathers}
        scatters = {
            op.result: self.gathered(op, access) for op, access in self._gathers if isinstance(op, Scatter)
        }
        self.copies = [(source, target) for source, target in growth.stores if source.buffer not in scatters]
        self.stores = [*(self.view(target).in_memory_order for _, target in self.copies), *scatters.values()]

    @property
    def origins(self) -> list[str]:
        origins = [*(operation.origin for operation, _, _ in self.members), self._origin]
        return [origin for origin in origins if origin not in _PLUMBING] or ["copy"]

    @property
    def long_sizes(self) -> list[Size]:
        lengths = [self.axes[number].length for number in self.whole]
        total = times(*lengths)
        # Constant extents are not streamed, so they must fit the chip.
        return [] if total.is_Integer and total <= tunables.SURELY_HELD else lengths

    def _choose_tiled(self, accesses: Sequence[Access]) -> list[int]:
        """Those that some access is contiguous along, and more from the inside until a tile can be large."""
        free = [number for number in self.axes if number not in self.whole]
        tiled = {number for number in free if any(access.strides[number] == 1 for access in accesses)}
        for number in reversed(free):
            chosen = [self.axes[n].length for n in (*tiled, *self.whole)]
            if len(chosen) < 2 or typical(times(*chosen)) < tunables.ENOUGH_ELEMENTS:
                tiled.add(number)
        return [number for number in free if number in tiled]

    def moving(self, access: Access) -> list[int]:
        return [number for number in self.axes if number == _ROW or access.strides[number] != 0]

    def view(self, access: Access) -> View:
        moving = self.moving(access)
        shape = tuple(self.axes[number].length for number in moving)
        strides = [access.strides[number] for number in moving if number != _ROW]
        row = [times(*shape, *strides)] if _ROW in moving else []
        return View(access.buffer, shape, (*row, *strides), access.offset)

    def gathered(self, gather: Gather, access: Access) -> View:
        view = self.view(access)
        return View(
            view.buffer, (*gather.lengths, *view.shape), (*gather.strides, *view.strides), view.offset
        )

    def tile_axes(self, numbers: Collection[int]) -> tuple[int, ...]:
        return tuple(n for n in self.axes if n in numbers and (n in self.tiled or n in self.whole))

    def write(self, writer: Writer) -> None:
        lengths = {number: axis.length for number, axis in self.axes.items()}
        with writer.k.grid() as grid:
            looped = [number for number in self.axes if number not in (*self.tiled, *self.whole)]
            at: dict[int, Range | Value] = {n: grid.range(writer.size(lengths[n])) for n in looped}
            for number, name in zip(self.tiled, _TILE_NAMES[: len(self.tiled)][::-1]):
                at[number] = grid.tiles(writer.size(lengths[number]), name=name)
            Body(self, writer, at).write()


class Body:
    def __init__(
        self,
        nest: LoopNest,
        writer: Writer,
        at: dict[int, Range | Value],
        known: Mapping[Access, Tile] | None = None,
    ) -> None:
        """`at` has this iteration's place along each axis that is not whole."""
        self._nest, self._writer, self._k, self._at = nest, writer, writer.k, at
        self._members = {access: (operation, operands) for operation, access, operands in nest.members}
        self._tiles = dict(known or {})

    def write(self) -> dict[View, Value]:
        for access in self._members:
            self.tile(access)
        return self.store()

    def store(self) -> dict[View, Value]:
        """Gives what a load of each view would."""
        nest, stored = self._nest, dict[View, Value]()
        # Every load comes before a store, which may be to the same memory.
        for tile, target in [(self.tile(source), target) for source, target in nest.copies]:
            axes = nest.tile_axes(nest.moving(target))
            value = tile.along(axes) if tile.axes else self.broadcast(tile, axes)
            self._writer.store(nest.view(target), self._indices(target), "y", value)
            stored[nest.view(target)] = value.to(TYPES[target.buffer.dtype])
        return stored

    def tile(self, access: Access) -> Tile:
        """What no member computes is loaded."""
        if access in self._members and access not in self._tiles:
            operation, operands = self._members[access]
            given = [self.tile(operand) for operand in operands[operation.tables :]]
            self._tiles[access] = self._compute(operation, access, operands, given)
        elif access not in self._tiles:
            nest = self._nest
            value = self._writer.load(nest.view(access), self._indices(access), "x")
            self._tiles[access] = Tile(value, nest.tile_axes(nest.moving(access)))
        return self._tiles[access]

    def _length(self, number: int) -> Value | int:
        return self._writer.size(self._nest.axes[number].length)

    def _indices(self, access: Access) -> list[Index]:
        return [self._at.get(number, slice(None)) for number in self._nest.moving(access)]

    def broadcast(self, tile: Tile, axes: Sequence[int]) -> Value:
        if len(tile.axes) == len(axes):
            return tile.value
        extents = [self._at[number] if number in self._at else self._length(number) for number in axes]
        return self._k.call("broadcast_to", tile.along(axes), extents)

    def _position(self, number: int) -> Tile:
        if number in self._nest.whole:
            return Tile(self._k.arange(self._length(number)), (number,))
        index = self._at[number]
        return Tile(index.index, (number,)) if isinstance(index, Range) else Tile(index, ())

    def _compute(
        self, operation: Pointwise, access: Access, operands: list[Access], given: list[Tile]
    ) -> Tile:
        axes = self._nest.tile_axes({axis for tile in given for axis in tile.axes})
        if isinstance(operation, Map):
            if operation.formula is identity:
                return given[0]
            values = [*(tile.along(axes) for tile in given), *map(self._writer.scalar, operation.scalars)]
            return Tile(operation.formula(self._k, *values), axes)
        if isinstance(operation, Reduce):
            axes = self._nest.tile_axes({*axes, *self._nest.whole})
            removed = tuple(axes.index(number) for number in self._nest.whole)
            rows = self.broadcast(given[0], axes)
            if operation.function == "pivot":
                value = self._pivot(operands[0], rows, removed, axes)
            else:
                value = self._k.call(operation.function, rows, axis=removed)
            return Tile(value, tuple(number for number in axes if number not in self._nest.whole))
        if isinstance(operation, Scatter):
            return self._scatter(
                operation, operands[0], given, self._nest.tile_axes(self._nest.moving(access))
            )
        if isinstance(operation, Gather):
            table, subscript, axes = self._picked(operation, operands[0], given)
            return Tile(table[subscript], axes)
        return self._count(access)

    def _pivot(self, operand: Access, rows: Value, removed: Sequence[int], axes: Sequence[int]) -> Value:
        """Each row's two ends are computed again from their own loads, so that no threads exchange them."""
        nest, k = self._nest, self._k
        is_short = typical(times(*(nest.axes[n].length for n in nest.whole))) <= tunables.SHORT_AXIS
        if is_short and any(map(self._writer.writes, nest.loads)):  # those loads would keep the stages apart
            return k.call("clip", 0, rows.min(removed), rows.max(removed))
        kept = [number for number in axes if number not in nest.whole]
        ends = [
            self.broadcast(self._pinned(places).tile(operand), kept)
            for places in (
                {n: k.full([], 0, dtypes.i64) for n in nest.whole},
                {n: k.full([], self._length(n) - 1, dtypes.i64) for n in nest.whole},
            )
        ]
        return k.call("clip", 0, k.call("minimum", *ends), k.call("maximum", *ends))

    def _pinned(self, places: dict[int, Value]) -> Body:
        """Goes on in the same grid, but sees one place along the whole axes."""
        pinned = copy.copy(self)
        pinned._nest = copy.copy(self._nest)
        pinned._nest.whole, pinned._at = [], self._at | places
        pinned._tiles = {key: x for key, x in self._tiles.items() if places.keys().isdisjoint(x.axes)}
        return pinned

    def _count(self, access: Access) -> Tile:
        """An element of 0, 1, 2… is its own address."""
        moving = [number for number in self._nest.moving(access) if number != _ROW]
        axes, terms = self._nest.tile_axes(moving), list[Value]()
        for number in moving:
            position, stride = self._position(number).along(axes), access.strides[number]
            terms.append(position if stride == 1 else position * self._writer.number(stride))
        if access.offset != 0 or not terms:
            terms.append(self._writer.number(access.offset))
        return Tile(sum(terms[1:], terms[0]), axes)

    def _picked(
        self, gather: Gather, access: Access, indices: Sequence[Tile]
    ) -> tuple[Tensor, tuple[Index, ...], tuple[int, ...]]:
        """The table, its subscript, and the axes of that."""
        for index, length in zip(indices, gather.lengths if gather.is_checked else ()):
            self._writer.check_index(index.value, length)
        indexed = self._nest.tile_axes({axis for index in indices for axis in index.axes})
        walked = self._nest.tile_axes(self._nest.moving(access))
        axes = self._nest.tile_axes({*indexed, *walked})
        if (*indexed, *walked) == axes:  # whole rows, which are read with wide accesses
            subscript = [index.along(indexed) for index in indices] + self._indices(access)
        else:
            subscript = [x.along(axes) for x in (*indices, *map(self._position, self._nest.moving(access)))]
        return self._writer.tensor(self._nest.gathered(gather, access), "table"), tuple(subscript), axes

    def _scatter(self, scatter: Scatter, access: Access, given: list[Tile], axes: tuple[int, ...]) -> Tile:
        indices, (value, *wanted) = given[: len(scatter.lengths)], given[len(scatter.lengths) :]
        covered = {*self._nest.moving(access), *(axis for index in indices for axis in index.axes)}
        if missing := set(axes) - covered:  # along these, all write to one element
            own = self._nest.tile_axes({*indices[0].axes, *missing})
            indices[0] = Tile(self.broadcast(indices[0], own), own)
        table, subscript, _ = self._picked(scatter, access, indices)
        where = wanted[0].along(axes) if wanted else True
        if scatter.kind == "store":
            table.store(subscript, value.along(axes), where=where)
        else:
            table.atomic(scatter.kind, subscript, value.along(axes), where=where)
        return value
