"""Loops, and the axes of grids: what is counted, and which variables go from one trip to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import i64
from xdsl.ir import Block, Region, SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.types import dtype_of, extents_of
from tilec.frontend import tree
from tilec.frontend.folding import Number
from tilec.frontend.lowering.branches import BROKEN, SKIPPING, choose
from tilec.frontend.lowering.conversions import as_condition, fits, materialize, own_type
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.indexing import spread
from tilec.frontend.lowering.operators import arithmetic, offset, unary
from tilec.frontend.lowering.scope import Scope, Unavailable, name_value
from tilec.frontend.lowering.values import Counter, Operand, Range, Tiles, Value, describe

RunBody = Callable[[Scope], None]


class Trips(NamedTuple):
    """A counter runs from `first` to below `limit`; `item` emits the loop variable's value from it."""

    first: Operand
    limit: SSAValue
    item: Callable[[SSAValue], Value]


def trips_of(emit: Emitter, variable: str, sequence: Value, from_zero: bool) -> Trips:
    if isinstance(sequence, Tiles):
        return _trips_of_tiles(emit, variable, sequence)
    if not isinstance(sequence, Counter):
        message = f"expected `range(…)` or `tiles(…)` after `in`, not {describe(sequence)}"
        raise emit.error(message, "count with `range(n)`; cut an axis into ranges with `tiles(n)`")
    start, stop, step = sequence.start, sequence.stop, sequence.step
    if step == 1 and not from_zero:
        return Trips(start, materialize(emit, stop), lambda counter: counter)
    span = stop if start == 0 else arithmetic(emit, "sub", stop, start)
    count = span if step == 1 else arithmetic(emit, "cdiv", span, step)
    limit = emit.at_least_zero(count) if isinstance(count, SSAValue) else materialize(emit, max(count, 0))
    return Trips(0, limit, lambda counter: offset(emit, start, step, counter))


def _trips_of_tiles(emit: Emitter, variable: str, tiles: Tiles) -> Trips:
    axis, place = emit.new_axis(variable, tiles.size), emit.place
    low, high = materialize(emit, tiles.low), materialize(emit, tiles.high)

    def item(number: SSAValue) -> Range:
        emit.place = place
        op = emit.add(tile.RangeOp(low, high, number, axis))
        for value, suffix in ((number, ""), (op.start, "_start"), (op.stop, "_stop")):
            name_value(value, axis.name + suffix)
        emit.ranges[axis] = Range(axis, op.start, op.stop, 1, number)
        return emit.ranges[axis]

    return Trips(0, emit.add(tile.CountOp(low, high, axis)).result, item)


class _Retype(Exception):
    """A variable entered the loop as a constant, and the body has shown which type it should have."""


class _Carried:
    """The variables that exist before a loop and are assigned in it, flattened to scalars and tiles."""

    def __init__(self, emit: Emitter, scope: Scope, body: tree.Body, variable: str | None) -> None:
        self.emit, self.scope, self.place = emit, scope, emit.place
        nodes = list(tree.walk(body, skip=(tree.Grid, tree.Expression)))
        targets = [t for node in nodes if isinstance(node, tree.Assign) for t in node.targets]
        targets += [node.target for node in nodes if isinstance(node, tree.Update)]
        names = [n.name for n in tree.walk(targets, skip=tree.Subscript) if isinstance(n, tree.Name)]
        # An inner loop's variable, like this one's, ends with its loop.
        self.ended = {node.head.name for node in nodes if isinstance(node, tree.For)}
        self.before: dict[str, Value] = {}
        for name in names:
            value = scope.variables.get(name, Unavailable(""))
            if not isinstance(value, Unavailable) and name != variable and name not in self.ended:
                self.before[name] = value
        self.initial = [leaf for value in self.before.values() for leaf in _leaves(value)]
        self.types = [own_type(leaf) for leaf in self.initial]
        self._retyped: set[int] = set()

    def entering(self) -> list[SSAValue]:
        return [materialize(self.emit, leaf, dtype) for leaf, dtype in zip(self.initial, self.types)]

    def bind(self, scope: Scope, values: Sequence[SSAValue]) -> None:
        leaves = iter(values)
        for name, value in self.before.items():
            scope.bind(name, _with_leaves(value, leaves))

    def body_scope(self, values: Sequence[SSAValue]) -> Scope:
        layer = self.scope.layer(is_loop=True)
        self.bind(layer, values)
        layer.variables.update({SKIPPING: False, BROKEN: False})
        return layer

    def leaving(self, layer: Scope, values: Sequence[SSAValue]) -> list[SSAValue]:
        """What the body, which began with `values`, hands to the next trip."""
        self.emit.place = self.place
        leaves, known = iter(values), len(self._retyped)
        result: list[SSAValue] = []
        for name, value in self.before.items():
            last = layer.variables[name]
            if isinstance(last, Unavailable):
                raise self.emit.error(last.message, last.hint)
            self._hand_on(name, _with_leaves(value, leaves), last, result)
        if len(self._retyped) > known:
            raise _Retype
        return result

    def _hand_on(self, name: str, first: Value, last: Value, result: list[SSAValue]) -> None:
        emit, position = self.emit, len(result)
        if isinstance(first, tuple) and isinstance(last, tuple) and len(first) == len(last):
            for a, b in zip(first, last):
                self._hand_on(name, a, b, result)
        elif not isinstance(first, SSAValue):
            if first != last:
                message = f"`{name}` is {describe(first)}, which cannot change from one trip to the next"
                raise emit.error(message, "a loop carries scalars and tiles alone: use a new name inside it")
        elif isinstance(last, Number) and fits(last, dtype_of(first)):
            result.append(spread(emit, materialize(emit, last, dtype_of(first)), extents_of(first)))
        elif isinstance(last, SSAValue) and last.type == first.type:
            result.append(last)
        elif isinstance(last, Number | SSAValue) and self._retype(position, last):
            result.append(first)
        else:
            message = f"`{name}` is {describe(first)} before this loop, but {describe(last)} after its body"
            hint = "a variable keeps its type and extents across a loop: start it with `zeros(shape, T)` or `full`"
            raise emit.error(message, f"{hint}, or convert with `.to(T)`")

    def _retype(self, position: int, last: Operand) -> bool:
        start, dtype = self.initial[position], own_type(last)
        is_scalar = isinstance(last, Number) or not extents_of(last)
        if position in self._retyped or not (isinstance(start, Number) and is_scalar and fits(start, dtype)):
            return False
        self._retyped.add(position)
        self.types[position] = dtype
        return True

    def build(self, attempt: Callable[[], tuple[Scope, Sequence[SSAValue]]]) -> None:
        """Builds the loop, again if a type was guessed wrong, and gives the outer scope its results."""
        axis_names = self.emit.axis_names
        while True:
            known = len(axis_names)
            try:
                layer, results = attempt()
                break
            except _Retype:
                while len(axis_names) > known:
                    axis_names.popitem()
        for name in layer.assigned.keys() - self.before.keys() - {SKIPPING, BROKEN}:
            message = f"`{name}` has a value only inside the loop on line {self.place.line}"
            self.scope.bind(
                name,
                Unavailable(message, "to keep a value, assign it to a variable that is set before the loop"),
            )
        self.bind(self.scope, results)


def _leaves(value: Value) -> Iterator[Operand]:
    if isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, Number | SSAValue):
        yield value


def _with_leaves(value: Value, leaves: Iterator[SSAValue]) -> Value:
    if isinstance(value, tuple):
        return tuple([_with_leaves(item, leaves) for item in value])
    return next(leaves) if isinstance(value, Number | SSAValue) else value


def _breaks(body: tree.Body) -> bool:
    nodes = tree.walk(body, skip=(tree.For, tree.While, tree.Grid, tree.Expression))
    return any(isinstance(node, tree.Jump) and node.keyword == "break" for node in nodes)


def for_loop(emit: Emitter, scope: Scope, node: tree.For, sequence: Value, run_body: RunBody) -> None:
    variable = node.head.name
    trips = trips_of(emit, variable, sequence, from_zero=False)
    first = materialize(emit, trips.first)
    emit.at(node)
    carried = _Carried(emit, scope, node.body, variable)

    def run_trip(layer: Scope, counter: SSAValue) -> None:
        layer.bind(variable, trips.item(counter))
        run_body(layer)

    def attempt() -> tuple[Scope, Sequence[SSAValue]]:
        entering = carried.entering()
        block = Block(arg_types=[i64, *(value.type for value in entering)])
        layer = carried.body_scope(block.args[1:])
        with emit.region(block):
            run_trip(layer, block.args[0])
            emit.add(scf.YieldOp(*carried.leaving(layer, block.args[1:])))
        return layer, emit.add(scf.ForOp(first, trips.limit, emit.constant(1), entering, block)).results

    if _breaks(node.body):
        _while(carried, [first], True, lambda _, own: emit.map("lt", own[0], trips.limit), run_trip)
    else:
        carried.build(attempt)


def while_loop(
    emit: Emitter, scope: Scope, node: tree.While, test: Callable[[Scope], Value], run_body: RunBody
) -> None:
    carried = _Carried(emit, scope, node.body, None)
    _while(carried, [], _breaks(node.body), lambda layer, _: test(layer), run_body)


def _while(
    carried: _Carried,
    counters: list[SSAValue],
    breaks: bool,
    test: Callable[[Scope, Sequence[SSAValue]], Value],
    run_trip: Callable[..., None],
) -> None:
    """An `scf.while` that carries a counter if there is one, a flag if the body breaks, then the variables."""
    emit, own = carried.emit, len(counters) + breaks

    def attempt() -> tuple[Scope, Sequence[SSAValue]]:
        entering = [*counters, *[emit.constant(False, dtypes.bool_)] * breaks, *carried.entering()]
        types = [value.type for value in entering]
        before, after = Block(arg_types=types), Block(arg_types=types)
        with emit.region(before):
            head = carried.body_scope(before.args[own:])
            is_live = as_condition(emit, unary(emit, "not", before.args[own - 1])) if breaks else True
            goes_on = choose(
                emit, is_live, lambda: as_condition(emit, test(head, before.args)), lambda: False
            )
            emit.add(scf.ConditionOp(materialize(emit, cast(Operand, goes_on)), *before.args))
        with emit.region(after):
            layer = carried.body_scope(after.args[own:])
            run_trip(layer, *after.args[: len(counters)])
            leaving = carried.leaving(layer, after.args[own:])
            stepped = [emit.map("add", counter, 1) for counter in after.args[: len(counters)]]
            flags = [materialize(emit, cast(Operand, layer.variables[BROKEN]))] * breaks
            emit.add(scf.YieldOp(*stepped, *flags, *leaving))
        return layer, emit.add(scf.WhileOp(entering, types, Region(before), Region(after))).results[own:]

    carried.build(attempt)
