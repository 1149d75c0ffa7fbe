"""The few operations that PyTorch's many become, over buffers and strided views of them.

PyTorch's views compute nothing and so are no operations: each only makes another `View` of one `Buffer`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeAlias

import torch
from torch import fx

from tilec.torch_backend.sizes import ONE, ZERO, Size, Sizes, row_major, times, typical

# Builds an element from a `KernelBuilder` and the operands, which are its values or Python's numbers.
Formula: TypeAlias = Callable[..., Any]


class Unsupported(Exception):
    """Why an operation is left to PyTorch."""


@dataclass(eq=False)
class Buffer:
    """A tensor's memory, laid out as the graph promised. One that no stage needs is never allocated."""

    dtype: torch.dtype
    device: torch.device
    shape: Sizes
    strides: Sizes

    @property
    def whole(self) -> View:
        return View(self, self.shape, self.strides)

    @property
    def count(self) -> Size:
        return times(*self.shape)


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Sizes
    strides: Sizes
    offset: Size = ZERO  # in elements, from the buffer's first

    def dims(self, order: Sequence[int]) -> View:
        """These dimensions, in this order. The others stay at position 0."""
        shape, strides = (tuple(sizes[dim] for dim in order) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast_to(self, shape: Sizes) -> View:
        missing = len(shape) - len(self.shape)
        own = [*[(ONE, ZERO)] * missing, *zip(self.shape, self.strides)]
        if missing < 0 or any(size not in (1, wanted) for (size, _), wanted in zip(own, shape)):
            raise Unsupported("its shapes agree only at run time")
        return replace(self, shape=shape, strides=tuple(ZERO if size == 1 else step for size, step in own))

    @property
    def memory_order(self) -> list[int]:
        """The dimensions from the outermost to the innermost. Those that never move come first."""
        steps = [
            typical(stride) * (size != 1) or float("inf") for size, stride in zip(self.shape, self.strides)
        ]
        return sorted(range(len(steps)), key=lambda dim: -steps[dim])

    @property
    def in_memory_order(self) -> View:
        return self.dims(self.memory_order)

    def dense(self, dtype: torch.dtype) -> Buffer:
        """A new buffer of its shape, with its order in memory."""
        order = self.memory_order
        strides = dict(zip(order, row_major(self.dims(order).shape)))
        return Buffer(dtype, self.buffer.device, self.shape, tuple(strides[dim] for dim in sorted(strides)))

    @property
    def is_complete(self) -> bool:
        return times(*self.shape) == self.buffer.count

    @property
    def bytes(self) -> int:
        """About how many it touches."""
        count = times(*(size for size, stride in zip(self.shape, self.strides) if stride != 0))
        return typical(count) * self.buffer.dtype.itemsize


@dataclass(frozen=True)
class Scalar:
    """A number that follows from dynamic sizes. A kernel takes it as a parameter."""

    value: Size
    dtype: torch.dtype


@dataclass(eq=False)
class Operation:
    reads: tuple[View, ...]
    results: tuple[Buffer, ...]
    origin: str = field(default="", kw_only=True)  # the PyTorch operation that it is part of


@dataclass(eq=False)
class Foreign(Operation):
    """A node of the graph that PyTorch runs."""

    node: fx.Node


@dataclass(eq=False)
class Pointwise(Operation):
    """One result, of which any element can be computed alone from the `reads`, which have its shape."""

    tables: ClassVar[int] = 0  # how many of the first `reads` must be in memory

    @property
    def result(self) -> Buffer:
        return self.results[0]


@dataclass(eq=False)
class Map(Pointwise):
    """The formula takes the `reads`, and then the `scalars`."""

    formula: Formula
    scalars: tuple[Scalar, ...] = ()
    cost: int = 1  # about how many instructions an element takes
    # As `floor`: an operand's last bit can change the result by much. So is any that gives no float.
    is_step: bool = False
    exact: Formula | None = None  # the form that the compiler neither approximates nor fuses
    unrounded: Formula | None = None  # for a narrow float, the form that leaves it in f32


@dataclass(eq=False)
class Position(Pointwise):
    """0, 1, 2…"""


@dataclass(eq=False)
class Reduce(Pointwise):
    """Its one operand has the result's dimensions, and after them those that `function` removes.

    That is one of the language's, or `pivot`: the number nearest to 0 in the span of some of the elements.
    """

    function: str

    @property
    def removed(self) -> Sizes:
        return self.reads[0].shape[len(self.result.shape) :]


@dataclass(eq=False)
class Gather(Pointwise):
    """The first of the `reads` is a table. Each other is a position along one more of its dimensions."""

    lengths: Sizes
    strides: Sizes
    is_checked: bool = field(default=True, kw_only=True)  # else a position outside gives 0, and no error
    tables: ClassVar[int] = 1


@dataclass(eq=False)
class Scatter(Gather):
    """Writes where a gather would read. After the positions it reads the values, and perhaps which to write.

    Its result holds nothing, but a `Piece` of the table reads it, which gives it a place among the stages.
    """

    kind: str = field(kw_only=True)  # "store", or that of an atomic


@dataclass(eq=False)
class Piece(Operation):
    """Copies its operand into part of a buffer. A later piece may overwrite an earlier one."""

    target: View
