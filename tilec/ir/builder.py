"""Builds one kernel's IR from Python calls, so that a front end need not write source text."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr, i64
from xdsl.ir import Attribute, Block, Region, SSAValue

from tilec import dtypes
from tilec.abi.signature import Access, ScalarParameter, Signature, TensorParameter
from tilec.abi.sizes import Size
from tilec.dialects import types
from tilec.dialects.syntax import location_of, place_of
from tilec.dialects.traits import Elementwise
from tilec.dtypes import DType
from tilec.errors import CompileError
from tilec.frontend.library import basics
from tilec.frontend.lowering import branches, loops, stages, values
from tilec.frontend.lowering.conversions import as_condition, as_size, as_type, check_fits, materialize
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.scope import name_value
from tilec.frontend.lowering.statements import require
from tilec.ir.interface import with_interface
from tilec.ir.rules import problem_in_kernel
from tilec.ir.values import Integer, Lowering, Operand, Range, Shape, Tensor, Value
from tilec.passes.verifying import problem_in
from tilec.transforms.dce import remove_dead_code

# What a loop carries, or a branch gives: a value, a tuple of them, or None.
Carried = TypeVar("Carried", bound=Value | tuple[Value, ...] | None)


class KernelBuilder:
    """Each method is the language's statement or function of that name, and checks its arguments at once.

    An error, now or when the kernel runs, points at the Python line that made the operation.
    """

    def __init__(self, name: str, doc: str = "") -> None:
        self._name, self._doc, self._lowering = name, doc, Lowering()
        self._place = self._lowering.emit.place
        self._parameters: list[TensorParameter | ScalarParameter] = []
        self._sizes: list[str] = []
        self._example: dict[str, Any] = {}

    # Arguments, in the order in which a call takes them

    def size(self, name: str, *, example: int | None = None) -> Value:
        """A length, which a call reads off its tensors."""
        with self._lowering.here() as emit:
            argument = self._argument(emit, name, i64, len(emit.kernel_block.args))
            self._sizes.append(name)
            emit.polynomials.declare(name, argument)
            emit.polynomials.sizes.add(name)
            self._example |= {} if example is None else {name: example}
            return Value(self._lowering, argument)

    def scalar(self, name: str, dtype: DType, *, default: bool | int | float | None = None) -> Value:
        with self._lowering.here() as emit:
            argument = self._argument(
                emit, name, types.value_type(as_type(emit, dtype)), len(self._parameters)
            )
            if default is not None:
                check_fits(emit, default, dtype)
            self._parameters.append(ScalarParameter(name, dtype, default, emit.place))
            if dtype.is_integer:
                emit.polynomials.declare(name, argument)
            return Value(self._lowering, argument)

    def input(self, name: str, dtype: DType, shape: Sequence[Integer]) -> Tensor:
        return self._tensor(name, "in", dtype, shape)

    def output(
        self, name: str, dtype: DType, shape: Sequence[Integer], *, fill: Operand | None = None
    ) -> Tensor:
        return self._filled(self._tensor(name, "out", dtype, shape), fill)

    def inout(self, name: str, dtype: DType, shape: Sequence[Integer]) -> Tensor:
        return self._tensor(name, "inout", dtype, shape)

    # The kernel's own statements

    def temp(
        self, name: str, dtype: DType, shape: Sequence[Integer], *, fill: Operand | None = None
    ) -> Tensor:
        with self._outside_grids("a temp") as emit:
            tensor = stages.temp(emit, name, as_type(emit, dtype), self._dimensions(emit, shape))
        return self._filled(Tensor(self._lowering, tensor), fill)

    def require(self, condition: Operand, message: str) -> None:
        with self._outside_grids("`require`") as emit:
            require(emit, as_condition(emit, self._lowering.unwrapped(condition)), message)

    @contextlib.contextmanager
    def grid(self) -> Iterator[Grid]:
        """One launch. First give it its axes, if any; what follows runs for each of their items."""
        with self._outside_grids("a grid") as emit, stages.new_stage(emit, self._name):
            yield Grid(self._lowering)

    # Control

    def for_tiles(
        self,
        stop: Integer,
        initial: Carried,
        body: Callable[[Range, Carried], Carried],
        *,
        start: Integer = 0,
        size: int | None = None,
        name: str = "k",
    ) -> Carried:
        """`for k in tiles(start, stop, size=size): carried = body(k, carried)`."""
        with self._lowering.here() as emit:
            emit.need_stage("a loop over `tiles`")
            return self._loop(emit, name, _tiles(self._lowering, start, stop, size), initial, body)

    def for_range(
        self,
        stop: Integer,
        initial: Carried,
        body: Callable[[Value, Carried], Carried],
        *,
        start: Integer = 0,
        step: Integer = 1,
    ) -> Carried:
        """`for i in range(start, stop, step): carried = body(i, carried)`. Its body may hold grids."""
        with self._lowering.here() as emit:
            return self._loop(emit, "i", _counter(self._lowering, start, stop, step), initial, body)

    def while_(
        self, holds: Callable[[Carried], Value], initial: Carried, body: Callable[[Carried], Carried]
    ) -> Carried:
        """`while holds(carried): carried = body(carried)`."""
        with self._lowering.here() as emit:
            emit.need_stage("`while`")
            entering, place = self._leaves(emit, initial), emit.place
            before, after = (Block(arg_types=[x.type for x in entering]) for _ in range(2))
            with emit.region(before):
                truth = as_condition(emit, self._lowering.unwrapped(holds(self._like(initial, before.args))))
                emit.add(scf.ConditionOp(materialize(emit, truth), *before.args))
            with emit.region(after):
                leaving = body(self._like(initial, after.args))
                emit.place = place
                self._hand_on(emit, leaving, entering)
            loop = scf.WhileOp(entering, before.arg_types, Region(before), Region(after))
            return self._like(initial, emit.add(loop).results)

    def branch(
        self, condition: Operand, then: Callable[[], Carried], otherwise: Callable[[], Carried] | None = None
    ) -> Carried:
        """`then() if condition else otherwise()`, on a scalar. Either may store."""

        def choose(emit: Emitter, truth: values.Value) -> values.Value:
            sides = (
                lambda side=side: self._lowering.unwrapped(side and side()) for side in (then, otherwise)
            )
            return branches.choose(emit, as_condition(emit, truth), *sides)

        return self._lowering.apply(choose, condition)

    # Functions

    def zeros(self, shape: Shape, dtype: DType = dtypes.f32) -> Value:
        return self.call("zeros", shape, dtype)

    def full(self, shape: Shape, value: Operand, dtype: DType | None = None) -> Value:
        """With no extents, a scalar."""
        return self.call("full", shape, value, dtype)

    def arange(self, length: Integer) -> Value:
        return self.call("arange", length)

    def where(self, condition: Operand, a: Operand, b: Operand) -> Value:
        return self.call("where", condition, a, b)

    def call(self, function: str, /, *arguments: object, **keywords: object) -> Any:
        """Any function of the language, such as `exp` or `scan`. A Python function may stand for a `fn`."""
        return self._lowering.call(function, *arguments, **keywords)

    def module(self) -> ModuleOp:
        """The kernel, for `tilec.from_ir`. Nothing can be added afterwards."""
        with self._outside_grids("`module`") as emit:
            if emit.regions:
                raise emit.error("`module` must be outside loops and branches")
            emit.add(func.ReturnOp())
            self._lowering.is_finished = True
            kernel = func.FuncOp(self._name, (emit.block.arg_types, ()), Region(emit.block))
            signature = Signature(
                self._name, tuple(self._parameters), tuple(self._sizes), frozenset(), {}, self._example, {}
            )
            kernel.attributes["names"] = ArrayAttr(map(StringAttr, signature.argument_names))
            module = ModuleOp([kernel])
            module.location = kernel.location = location_of(self._place)
            if problem := problem_in(module) or problem_in_kernel(kernel):
                raise CompileError(str(problem), place_of(problem.op))
            remove_dead_code(kernel, wanted=lambda op: not op.has_trait(Elementwise))
            return with_interface(module, signature, self._doc)

    @contextlib.contextmanager
    def _outside_grids(self, what: str) -> Iterator[Emitter]:
        with self._lowering.here() as emit:
            if emit.in_stage:
                raise emit.error(f"{what} cannot be inside a grid")
            yield emit

    def _argument(self, emit: Emitter, name: str, type: Attribute, position: int) -> SSAValue:
        if not isinstance(name, str) or not name.isidentifier():
            raise emit.error(f"{name!r} is no identifier")
        if name in (*self._sizes, *(parameter.name for parameter in self._parameters)):
            raise emit.error(f"there is already an argument `{name}`")
        name_value(argument := emit.kernel_block.insert_arg(type, position), name)
        return argument

    def _dimensions(self, emit: Emitter, shape: Sequence[Integer]) -> tuple[Size, ...]:
        return tuple(as_size(emit, self._lowering.unwrapped(length), "a dimension") for length in shape)

    def _tensor(self, name: str, access: Access, dtype: DType, shape: Sequence[Integer]) -> Tensor:
        with self._lowering.here() as emit:
            sizes = self._dimensions(emit, shape)
            type = types.TensorType(types.Tensor(as_type(emit, dtype), sizes))
            memory = self._argument(emit, name, type, len(self._parameters))
            self._parameters.append(TensorParameter(name, access, dtype, sizes, emit.place))
            return Tensor(self._lowering, values.Tensor(name, memory, sizes, access))

    def _filled(self, tensor: Tensor, fill: Operand | None) -> Tensor:
        if fill is not None:
            with self._outside_grids("a filled tensor") as emit:
                stages.fill(emit, self._name, tensor.lowered, self._lowering.unwrapped(fill))
        return tensor

    def _loop(
        self, emit: Emitter, name: str, sequence: values.Value, initial: Carried, body: Callable[..., Carried]
    ) -> Carried:
        trips, place = loops.trips_of(emit, name, sequence, from_zero=False), emit.place
        first, entering = materialize(emit, trips.first), self._leaves(emit, initial)
        block = Block(arg_types=[i64, *(value.type for value in entering)])
        with emit.region(block):
            leaving = body(
                self._lowering.wrapped(trips.item(block.args[0])), self._like(initial, block.args[1:])
            )
            emit.place = place
            self._hand_on(emit, leaving, entering)
        return self._like(
            initial, emit.add(scf.ForOp(first, trips.limit, emit.constant(1), entering, block)).res
        )

    def _leaves(self, emit: Emitter, carried: object) -> list[SSAValue]:
        lowered = self._lowering.unwrapped(carried)
        leaves = lowered if isinstance(lowered, tuple) else () if lowered is None else (lowered,)
        for leaf in (leaf for leaf in leaves if not isinstance(leaf, SSAValue)):
            hint = "give a number its type with `full([], number, dtype)`"
            raise emit.error(f"a loop carries scalars and tiles, not {values.describe(leaf)}", hint)
        return [leaf for leaf in leaves if isinstance(leaf, SSAValue)]

    def _like(self, initial: Carried, leaves: Sequence[SSAValue]) -> Carried:
        is_many = isinstance(initial, tuple | list)
        return self._lowering.wrapped(tuple(leaves) if is_many else next(iter(leaves), None))

    def _hand_on(self, emit: Emitter, carried: object, entering: Sequence[SSAValue]) -> None:
        leaving = self._leaves(emit, carried)
        if [x.type for x in leaving] != [x.type for x in entering]:
            given, taken = (", ".join(map(values.describe, xs)) or "nothing" for xs in (leaving, entering))
            raise emit.error(f"this loop carries {taken}, but its body gives {given}")
        emit.add(scf.YieldOp(*leaving))


class Grid:
    """Gives a launch its axes, the outermost first. Only scalar work may come between them."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering = lowering

    def tiles(self, stop: Integer, *, start: Integer = 0, size: int | None = None, name: str = "m") -> Range:
        return self._axis(name, lambda: _tiles(self._lowering, start, stop, size))

    def range(self, stop: Integer, *, start: Integer = 0, step: Integer = 1) -> Value:
        return self._axis("i", lambda: _counter(self._lowering, start, stop, step))

    def _axis(self, name: str, sequence: Callable[[], values.Value]) -> Any:
        with self._lowering.here() as emit:
            emit.need_stage("an axis")
            return self._lowering.wrapped(stages.enter_axis(emit, name, sequence()))


def _tiles(lowering: Lowering, start: Integer, stop: Integer, size: int | None) -> values.Value:
    return basics.tiles(lowering.emit, lowering.unwrapped(start), lowering.unwrapped(stop), size=size)


def _counter(lowering: Lowering, *bounds: Integer) -> values.Value:
    return basics.range_(lowering.emit, *map(lowering.unwrapped, bounds))
