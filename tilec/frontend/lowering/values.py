"""What an expression can evaluate to.

Besides the classes here: a Python number is a constant that has no type yet, an SSAValue is a scalar or a
tile, a `Defined` is a fn or a kernel; and types, tuples, strings, slices and `None` stand for themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import TypeAlias

from xdsl.ir import SSAValue

from tilec.abi.signature import Access
from tilec.abi.sizes import Size
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of
from tilec.dtypes import DType
from tilec.frontend import tree
from tilec.frontend.files import Defined
from tilec.frontend.folding import Number

Operand: TypeAlias = Number | SSAValue


@dataclass(frozen=True)
class Tensor:
    """A tensor as one kernel declares it; a callee has its own name, shape and rights for the same memory."""

    name: str
    memory: SSAValue
    shape: tuple[Size, ...]
    access: Access

    @property
    def dtype(self) -> DType:
        return dtype_of(self.memory)


@dataclass(frozen=True)
class Range:
    """One of the ranges of `tiles`, perhaps shifted or scaled since."""

    axis: Axis
    start: Operand
    stop: Operand
    step: Operand
    number: SSAValue


@dataclass(frozen=True)
class Tiles:
    """`tiles(low, high, size=size)`."""

    low: Operand
    high: Operand
    size: int | None


@dataclass(frozen=True)
class Counter:
    """`range(start, stop, step)`."""

    start: Operand
    stop: Operand
    step: Operand


@dataclass(frozen=True)
class Elements:
    """`x[i, j]`, before it is read or written."""

    base: Tensor | SSAValue
    indices: tuple[Value, ...]


@dataclass(frozen=True)
class Builtin:
    name: str
    build: Callable[..., Value]  # takes the Emitter, then the arguments as the user wrote them
    takes_elements: bool = False  # its first argument is not read, as in `store(y[i], v)`


_Static: TypeAlias = Tensor | Range | Tiles | Counter | Elements | Builtin | Defined | DType
Value: TypeAlias = "Operand | _Static | tuple[Value, ...] | str | slice | EllipsisType | None"


def is_function(value: Value) -> bool:
    return isinstance(value, Builtin) or (isinstance(value, Defined) and isinstance(value.node, tree.Fn))


def shape_of(value: Value) -> tuple[Extent, ...]:
    """The extents of a tile, and none for anything else."""
    return extents_of(value) if isinstance(value, SSAValue) else ()


def show_extent(extent: Extent) -> str:
    return extent.name if isinstance(extent, Axis) else str(extent)


def show_extents(extents: Sequence[Extent]) -> str:
    return f"[{', '.join(map(show_extent, extents))}]"


def describe(value: Value) -> str:
    """A value in the words of an error message."""
    match value:
        case bool() | int() | float():
            return f"the constant {value}"
        case SSAValue() if extents_of(value):
            return f"a tile {dtype_of(value)}{show_extents(extents_of(value))}"
        case SSAValue():
            return f"a scalar {dtype_of(value)}"
        case Tensor():
            return f"the tensor `{value.name}`"
        case Range():
            return f"the range `{value.axis.name}`"
        case DType():
            return f"the type {value}"
        case Builtin():
            return f"the function `{value.name}`"
        case Defined():
            return f"the {'fn' if is_function(value) else 'kernel'} `{value.node.name}`"
        case tuple():
            return f"a tuple of {len(value)}"
        case Tiles() | Counter():
            return "`tiles(…)`" if isinstance(value, Tiles) else "`range(…)`"
        case str():
            return "a string"
    return "`None`" if value is None else "a slice"
