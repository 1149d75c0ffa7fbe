"""What a KernelBuilder gives and takes. Operators, subscripts and types mean what they do in the language."""

from __future__ import annotations

import contextlib
import linecache
import sys
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np
from xdsl.ir import SSAValue

from tilec.dialects.types import Extent, dtype_of, extents_of
from tilec.dtypes import DType
from tilec.errors import Error, Place
from tilec.frontend.library import BUILTINS
from tilec.frontend.lowering import operators, values
from tilec.frontend.lowering.attributes import attribute
from tilec.frontend.lowering.calls import call
from tilec.frontend.lowering.conversions import as_operand, materialize
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.expressions import apply_operator
from tilec.frontend.lowering.indexing import read
from tilec.frontend.lowering.inlining import inline
from tilec.frontend.suggestions import suggest

Operand: TypeAlias = "Value | bool | int | float"
Integer: TypeAlias = "Value | int"
Shape: TypeAlias = "Sequence[Range | Value | int]"
Index: TypeAlias = "Range | Value | int | slice | EllipsisType | None"
Indices: TypeAlias = "Index | tuple[Index, ...]"
Axes: TypeAlias = int | Sequence[int] | None


class Lowering:
    """Hands Python's calls to the frontend, which checks them as it does a program's text."""

    def __init__(self) -> None:
        self.emit = Emitter(_caller(), inline)
        self.is_finished = False

    @contextlib.contextmanager
    def here(self) -> Iterator[Emitter]:
        """What is built or refused inside has the place of the Python line that asked for it."""
        self.emit.place = _caller()
        try:
            if self.is_finished:
                raise self.emit.error("this kernel is finished: `module` has been called")
            yield self.emit
        except Error as error:
            if error.place and error.source_line is None:
                error.source_line = linecache.getline(error.place.file, error.place.line).rstrip() or None
            raise

    def apply(self, function: Callable[..., values.Value], *arguments: object) -> Any:
        with self.here() as emit:
            return self.wrapped(function(emit, *map(self.unwrapped, arguments)))

    def call(self, name: str, *arguments: object, **keywords: object) -> Any:
        def build(emit: Emitter, *given: values.Value) -> values.Value:
            if name not in BUILTINS:
                raise emit.error(f"the language has no function `{name}`", suggest(name, BUILTINS))
            return call(emit, BUILTINS[name], given, {key: self.unwrapped(x) for key, x in keywords.items()})

        return self.apply(build, *arguments)

    def unwrapped(self, given: object) -> values.Value:
        match given:
            case Value() | Range() | Tensor():
                if given.lowering is not self:
                    raise self.emit.error("this value belongs to another kernel")
                return given.lowered
            case list() | tuple():
                return tuple(map(self.unwrapped, given))
            case slice():
                return slice(*map(self.unwrapped, (given.start, given.stop, given.step)))
            case np.bool_() | np.integer() | np.floating():
                return given.item()
            case int() | float() | str() | DType() | EllipsisType() | None:
                return given
            case _Elements(base=base, indices=indices):
                items = self.unwrapped(indices if isinstance(indices, tuple) else (indices,))
                return values.Elements(cast(Any, self.unwrapped(base)), cast(Any, items))
        if isinstance(given, type) or not callable(given):
            kind = given if isinstance(given, type) else type(given)
            raise self.emit.error(
                f"expected a number, a type of `tilec.dtypes` or a builder's value, not {kind.__name__}"
            )
        name = getattr(given, "__name__", "function")
        return values.Builtin(name, lambda _, *xs: self.unwrapped(given(*map(self.wrapped, xs))))

    def wrapped(self, lowered: values.Value) -> Any:
        match lowered:
            case tuple():
                return tuple(map(self.wrapped, lowered))
            case values.Range():
                return Range(self, lowered)
            case None:
                return None
        return Value(self, materialize(self.emit, as_operand(self.emit, lowered)))


def _caller() -> Place:
    frame = sys._getframe()  # pyright: ignore[reportPrivateUsage]
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("tilec", "contextlib"):
        frame = frame.f_back
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return Place(frame.f_code.co_filename, frame.f_lineno, len(line) - len(line.lstrip()) + 1)


class _Elements:
    """A subscript that is not read yet."""

    def __init__(self, base: Tensor | Value, indices: Indices) -> None:
        self.base, self.indices = base, indices


def _binary(symbol: str, is_reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        if isinstance(other, Range):
            return NotImplemented
        return self.lowering.apply(
            apply_operator, symbol, *((other, self) if is_reflected else (self, other))
        )

    return method


class Value:
    """A scalar or a tile. `lowered` is its value in the IR."""

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operator to this class

    def __init__(self, lowering: Lowering, lowered: SSAValue) -> None:
        self.lowering, self.lowered = lowering, lowered

    def __repr__(self) -> str:
        return f"<{values.describe(self.lowered)}>"

    @property
    def dtype(self) -> DType:
        return dtype_of(self.lowered)

    @property
    def extents(self) -> tuple[Extent, ...]:
        """As the IR's types have them. A scalar has none."""
        return extents_of(self.lowered)

    def to(self, dtype: DType) -> Value:
        return self.lowering.apply(
            lambda emit, x, to: call(emit, attribute(emit, x, "to"), [to], {}), self, dtype
        )

    def bitcast(self, dtype: DType) -> Value:
        return self.lowering.apply(
            lambda emit, x, to: call(emit, attribute(emit, x, "bitcast"), [to], {}), self, dtype
        )

    def transpose(self, axes: Sequence[int] | None = None) -> Value:
        return self.lowering.call("transpose", self, axes)

    def reshape(self, shape: Shape) -> Value:
        return self.lowering.call("reshape", self, shape)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.lowering.call("sum", self, axis=axis, keepdims=keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.lowering.call("max", self, axis=axis, keepdims=keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.lowering.call("min", self, axis=axis, keepdims=keepdims)

    def __getitem__(self, indices: Indices) -> Value:
        return self.lowering.apply(read, _Elements(self, indices))

    def __neg__(self) -> Value:
        return self.lowering.apply(operators.unary, "-", self)

    def __invert__(self) -> Value:
        return self.lowering.apply(operators.unary, "~", self)

    def __abs__(self) -> Value:
        return self.lowering.call("abs", self)

    def __bool__(self) -> NoReturn:
        with self.lowering.here() as emit:
            raise emit.error(
                "a kernel's value is not known while it is built", "choose with `where` or `branch`"
            )

    __iter__ = None  # or Python would index it for ever
    __add__, __radd__ = _binary("+"), _binary("+", True)
    __sub__, __rsub__ = _binary("-"), _binary("-", True)
    __mul__, __rmul__ = _binary("*"), _binary("*", True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", True)
    __floordiv__, __rfloordiv__ = _binary("//"), _binary("//", True)
    __mod__, __rmod__ = _binary("%"), _binary("%", True)
    __pow__, __rpow__ = _binary("**"), _binary("**", True)
    __and__, __rand__ = _binary("&"), _binary("&", True)
    __or__, __ror__ = _binary("|"), _binary("|", True)
    __xor__, __rxor__ = _binary("^"), _binary("^", True)
    __lshift__, __rlshift__ = _binary("<<"), _binary("<<", True)
    __rshift__, __rrshift__ = _binary(">>"), _binary(">>", True)
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")
    __eq__, __ne__ = _binary("=="), _binary("!=")  # pyright: ignore[reportAssignmentType]
    __matmul__ = _binary("@")
    __hash__ = object.__hash__


class Range:
    """One of the ranges that `tiles` cuts. It indexes an axis, and stands for its length in a shape."""

    def __init__(self, lowering: Lowering, lowered: values.Range) -> None:
        self.lowering, self.lowered = lowering, lowered

    @property
    def start(self) -> Value:
        return self.lowering.apply(attribute, self, "start")

    @property
    def stop(self) -> Value:
        return self.lowering.apply(attribute, self, "stop")

    @property
    def number(self) -> Value:
        return self.lowering.apply(attribute, self, "number")

    @property
    def index(self) -> Value:
        """The tile of its positions."""
        return self.lowering.apply(attribute, self, "index")

    def __add__(self, shift: Integer) -> Range:
        return self.lowering.apply(apply_operator, "+", self, shift)

    def __sub__(self, shift: Integer) -> Range:
        return self.lowering.apply(apply_operator, "-", self, shift)

    def __mul__(self, factor: Integer) -> Range:
        return self.lowering.apply(apply_operator, "*", self, factor)

    __radd__, __rmul__ = __add__, __mul__


class Tensor:
    """An argument or a temp. Subscripts read and write it."""

    __iter__ = None

    def __init__(self, lowering: Lowering, lowered: values.Tensor) -> None:
        self.lowering, self.lowered = lowering, lowered

    @property
    def dtype(self) -> DType:
        return self.lowered.dtype

    def __getitem__(self, indices: Indices) -> Value:
        return self.load(indices)

    def __setitem__(self, indices: Indices, value: Operand) -> None:
        self.store(indices, value)

    def load(self, indices: Indices, *, fill: Operand = 0, where: Operand = True) -> Value:
        return self.lowering.call("load", _Elements(self, indices), fill=fill, where=where)

    def store(self, indices: Indices, value: Operand, *, where: Operand = True) -> None:
        self.lowering.call("store", _Elements(self, indices), value, where=where)

    def atomic(self, kind: str, indices: Indices, *operands: Operand, where: Operand = True) -> Value:
        """The language's `atomic_KIND`, for a `tile.AtomicKind`. It gives the old values."""
        return self.lowering.call(f"atomic_{kind}", _Elements(self, indices), *operands, where=where)
