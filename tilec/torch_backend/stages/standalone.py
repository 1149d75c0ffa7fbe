"""What GEMMs, attention and their like share: each is a stage by itself, on operands that are in memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilec.torch_backend.operations import Operation, View
from tilec.torch_backend.sizes import Size
from tilec.torch_backend.writer import Index, Writer


class Indexed(NamedTuple):
    view: View
    names: list[str]  # of the indices; `:` takes a dimension whole

    def at(self, **indices: Index) -> tuple[View, list[Index]]:
        return self.view, [slice(None) if name == ":" else indices[name] for name in self.names]


def indexed(view: View, indices: str, kept: str = "") -> Indexed:
    """Pairs the dimensions with the last of `indices`, and drops those that are broadcast, unless `kept`."""
    names = indices.split()[-len(view.shape) :]
    moves = [size != 1 and stride != 0 for size, stride in zip(view.shape, view.strides)]
    dims = [dim for dim, name in enumerate(names) if moves[dim] or name in kept.split()]
    return Indexed(view.dims(dims), [names[dim] for dim in dims])


class Standalone(Operation, ABC):
    def operands(self) -> list[Indexed]:
        return [Indexed(view, []) for view in self.reads]

    def targets(self) -> list[Indexed]:
        return [Indexed(buffer.whole, []) for buffer in self.results]

    @property
    def loads(self) -> Sequence[View]:
        return [view.in_memory_order for view, _ in self.operands()]

    @property
    def stores(self) -> Sequence[View]:
        return [view.in_memory_order for view, _ in self.targets()]

    @property
    def origins(self) -> Sequence[str]:
        return [self.origin]

    @property
    def long_sizes(self) -> Collection[Size]:
        return ()

    @abstractmethod
    def write(self, writer: Writer) -> None: ...
