"""A stage of elementwise work, gathers, and reductions along axes that each iteration sees whole.

Each value is a tile with just the axes that it varies along, and gains the others by `None` where it is used.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from tilec.cost import tunables
from tilec.torch_backend.loop_fusion import Growth
from tilec.torch_backend.operations import Buffer, Gather, Map, Pointwise, Position, Reduce, Scalar, View
from tilec.torch_backend.sizes import Size, times, typical
from tilec.torch_backend.space import Access, merged
from tilec.torch_backend.writer import IN_RANGE, Index, Writer

_TILE_NAMES, _LOOP_NAMES = "nmlpqruv", "ijhgfedc"
# No kernel is named after these, if it does anything else.
_PLUMBING = {"clone", "to_copy", "convert_element_type"}


class Value(NamedTuple):
    text: str
    axes: tuple[int, ...]  # of its tile

    def along(self, axes: Sequence[int]) -> str:
        """Its text, for where it meets tiles of these axes."""
        if not self.axes or len(self.axes) == len(axes):
            return self.text
        return f"{self.text}[{', '.join(':' if axis in self.axes else 'None' for axis in axes)}]"


class LoopNest:
    """Axes go by their numbers in the growth's space. Each is whole, tiled, or else looped over."""

    def __init__(self, growth: Growth, origin: str, cuts: Collection[tuple[Buffer, Size]]) -> None:
        self.growth, self._origin = growth, origin
        self.members = growth.members[::-1]
        self._gathers = [(op, operands[0]) for op, _, operands in self.members if isinstance(op, Gather)]
        in_memory = [*(target for _, target in growth.stores), *growth.loads, *(a for _, a in self._gathers)]
        positions = [access for op, access, _ in self.members if isinstance(op, Position)]
        self.axes = merged(growth.space, [*in_memory, *positions], cuts)
        self.whole = [number for number, axis in self.axes.items() if axis.is_whole]
        self.tiled = self._choose_tiled(in_memory)
        self.reduces = bool(self.whole)
        self.loads = [self.view(access).in_memory_order for access in growth.loads]
        self.loads += [self.gathered(*pair) for pair in self._gathers]
        self.stores = [self.view(target).in_memory_order for _, target in growth.stores]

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
        return [number for number in self.axes if access.strides[number] != 0]

    def view(self, access: Access) -> View:
        moving = self.moving(access)
        shape = tuple(self.axes[number].length for number in moving)
        return View(access.buffer, shape, tuple(access.strides[number] for number in moving), access.offset)

    def gathered(self, gather: Gather, access: Access) -> View:
        view = self.view(access)
        return View(
            view.buffer, (*gather.lengths, *view.shape), (*gather.strides, *view.strides), view.offset
        )

    def tile_axes(self, numbers: Collection[int]) -> tuple[int, ...]:
        return tuple(n for n in self.axes if n in numbers and (n in self.tiled or n in self.whole))

    def write(self, writer: Writer) -> list[str]:
        return _Text(self, writer).lines()


class _Text:
    def __init__(self, nest: LoopNest, writer: Writer) -> None:
        self._nest, self._writer = nest, writer
        looped = [number for number in nest.axes if number not in (*nest.tiled, *nest.whole)]
        self._names = dict(zip(looped, _LOOP_NAMES)) | dict(
            zip(nest.tiled, _TILE_NAMES[: len(nest.tiled)][::-1])
        )
        self._members = {access: (operation, operands) for operation, access, operands in nest.members}
        self._values: dict[Access, Value] = {}
        self._lines: list[str] = []

    def lines(self) -> list[str]:
        nest = self._nest
        ranges = ", ".join(
            f"{name} in {'tiles' if number in nest.tiled else 'range'}({self._length(number)})"
            for number, name in self._names.items()
        )
        for access in self._members:
            self._value(access)
        for source, target in nest.growth.stores:
            value, axes = self._value(source), nest.tile_axes(nest.moving(target))
            text = value.along(axes) if value.axes else self._broadcast(value, axes)
            self._lines.append(self._writer.store(nest.view(target), self._indices(target), "y", text))
        return [f"grid {ranges}:" if ranges else "grid:", *(f"    {line}" for line in self._lines)]

    def _value(self, access: Access) -> Value:
        """What no member computes is loaded."""
        if access in self._members and access not in self._values:
            operation, operands = self._members[access]
            given = [self._value(operand) for operand in operands[operation.tables :]]
            self._values[access] = self._compute(operation, access, operands, given)
        elif access not in self._values:
            nest = self._nest
            text = self._writer.load(nest.view(access), self._indices(access), "x")
            self._values[access] = self._assign("x", text, nest.tile_axes(nest.moving(access)))
        return self._values[access]

    def _length(self, number: int) -> str:
        return self._writer.size(self._nest.axes[number].length)

    def _indices(self, access: Access) -> list[Index]:
        return [
            Index(self._names.get(n, ":"), bool(self._nest.tile_axes([n]))) for n in self._nest.moving(access)
        ]

    def _assign(self, word: str, text: str, axes: tuple[int, ...]) -> Value:
        name = self._writer.variable(word)
        self._lines.append(f"{name} = {text}")
        return Value(name, axes)

    def _broadcast(self, value: Value, axes: Sequence[int]) -> str:
        if len(value.axes) == len(axes):
            return value.text
        extents = ", ".join(self._names.get(number) or self._length(number) for number in axes)
        return f"broadcast_to({value.along(axes)}, [{extents}])"

    def _position(self, number: int) -> Value:
        if number in self._nest.whole:
            return Value(f"arange({self._length(number)})", (number,))
        name = self._names[number]
        return Value(f"{name}.index", (number,)) if number in self._nest.tiled else Value(name, ())

    def _number(self, size: Size) -> str:
        return str(size) if size.is_Integer else self._writer.scalar(Scalar(size, torch.int64))

    def _compute(
        self, operation: Pointwise, access: Access, operands: list[Access], given: list[Value]
    ) -> Value:
        axes = self._nest.tile_axes({axis for value in given for axis in value.axes})
        if isinstance(operation, Map):
            if operation.expression == "{0}" and given:
                return given[0]
            texts = [*(value.along(axes) for value in given), *map(self._writer.scalar, operation.scalars)]
            return self._assign(operation.name, operation.expression.format(*texts), axes)
        if isinstance(operation, Reduce):
            axes = self._nest.tile_axes({*axes, *self._nest.whole})
            removed = tuple(axes.index(number) for number in self._nest.whole)
            along = removed if len(removed) > 1 else axes.index(self._nest.whole[0])
            arguments = f"({self._broadcast(given[0], axes)}, axis={along})"
            is_pivot = operation.function == "pivot"
            text = self._pivot(operands[0], arguments, axes) if is_pivot else operation.function + arguments
            return self._assign(operation.name, text, tuple(n for n in axes if n not in self._nest.whole))
        if isinstance(operation, Gather):
            return self._gather(operation, operands[0], given, axes)
        return self._count(operation.name, access)

    def _pivot(self, operand: Access, arguments: str, axes: Sequence[int]) -> str:
        """Each row's two ends are computed again from their own loads, so that no threads exchange them."""
        nest = self._nest
        is_short = typical(times(*(nest.axes[n].length for n in nest.whole))) <= tunables.SHORT_AXIS
        if is_short and any(view.buffer in self._writer.written for view in nest.loads):
            return f"clip(0, min{arguments}, max{arguments})"  # those loads would keep the stages apart
        kept = [number for number in axes if number not in nest.whole]
        first, last = (
            self._broadcast(self._pinned(places)._value(operand), kept)
            for places in (
                {n: "0" for n in nest.whole},
                {n: f"({self._length(n)} - 1)" for n in nest.whole},
            )
        )
        return f"clip(0, minimum({first}, {last}), maximum({first}, {last}))"

    def _pinned(self, places: dict[int, str]) -> _Text:
        """Goes on with the same lines, but sees one place along the whole axes."""
        pinned = copy.copy(self)
        pinned._nest = copy.copy(self._nest)
        pinned._nest.whole, pinned._names = [], self._names | places
        pinned._values = {key: x for key, x in self._values.items() if places.keys().isdisjoint(x.axes)}
        return pinned

    def _count(self, name: str, access: Access) -> Value:
        """An element of 0, 1, 2… is its own address."""
        moving = self._nest.moving(access)
        axes, terms = self._nest.tile_axes(moving), []
        for number in moving:
            position, stride = self._position(number).along(axes), access.strides[number]
            terms.append(position if stride == 1 else f"{position} * {self._number(stride)}")
        if access.offset != 0 or not terms:
            terms.append(f"({self._number(access.offset)}).to(i64)")
        return self._assign(name, " + ".join(terms), axes)

    def _gather(
        self, gather: Gather, access: Access, indices: list[Value], indexed: tuple[int, ...]
    ) -> Value:
        self._writer.checks_indices = True
        for index, length in zip(indices, gather.lengths):
            outside = f"({index.text} < 0) | ({index.text} >= {self._writer.size(length)})"
            self._lines.append(f"atomic_min({IN_RANGE}[{index.text} * 0], 0, where={outside})")
        walked = self._nest.tile_axes(self._nest.moving(access))
        axes = self._nest.tile_axes({*indexed, *walked})
        if (*indexed, *walked) == axes:  # whole rows, which are read with wide accesses
            texts = [index.along(indexed) for index in indices] + [i.text for i in self._indices(access)]
        else:
            texts = [
                value.along(axes) for value in (*indices, *map(self._position, self._nest.moving(access)))
            ]
        table = self._writer.tensor(self._nest.gathered(gather, access), "table")
        return self._assign(gather.name, f"{table}[{', '.join(texts)}]", axes)
