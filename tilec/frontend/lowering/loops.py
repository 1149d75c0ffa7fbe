"""Loops, and what they and the axes of grids count."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import i64
from xdsl.ir import Block, Region, SSAValue

from tilec import dtypes
from tilec.analysis.polynomials import is_of_arguments
from tilec.dialects import tile
from tilec.frontend import tree
from tilec.frontend.lowering.branches import BROKEN, SKIPPING, branch, choose
from tilec.frontend.lowering.carried import Carried
from tilec.frontend.lowering.conversions import as_condition, materialize
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.operators import arithmetic, offset, select, unary
from tilec.frontend.lowering.scope import Scope, name_value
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
        hint = "count with `range(n)`; cut an axis into ranges with `tiles(n)`"
        raise emit.error(message, hint if from_zero else f"{hint}; a loop over a tuple is unrolled")
    start, stop, step = sequence.start, sequence.stop, sequence.step
    if step == 1 and not from_zero:
        return Trips(start, materialize(emit, stop), lambda counter: counter)
    span = stop if start == 0 else _span(emit, sequence)
    count = span if step == 1 else arithmetic(emit, "cdiv", span, step)
    limit = emit.at_least_zero(count) if isinstance(count, SSAValue) else materialize(emit, max(count, 0))
    return Trips(0, limit, lambda counter: offset(emit, start, step, counter))


def _span(emit: Emitter, counter: Counter) -> Operand:
    """`stop - start`. From data the two can be so far the wrong way round that this would wrap."""
    start, stop, step = counter.start, counter.stop, counter.step
    span = arithmetic(emit, "sub", stop, start)
    if not isinstance(span, SSAValue) or is_of_arguments(emit.polynomials(span)):
        return span
    if isinstance(step, SSAValue):
        ends = (arithmetic(emit, kind, stop, start) for kind in ("min", "max"))
        stop = select(emit, arithmetic(emit, "lt", step, 0), *ends)
    else:
        stop = arithmetic(emit, "min" if step < 0 else "max", stop, start)
    return arithmetic(emit, "sub", stop, start)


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


def _breaks(body: tree.Body) -> bool:
    nodes = tree.walk(body, skip=(tree.For, tree.While, tree.Grid, tree.Expression))
    return any(isinstance(node, tree.Jump) and node.keyword == "break" for node in nodes)


def for_loop(emit: Emitter, scope: Scope, node: tree.For, sequence: Value, run_body: RunBody) -> None:
    variable = node.head.name
    trips = trips_of(emit, variable, sequence, from_zero=False)
    first = materialize(emit, trips.first)
    emit.at(node)
    carried = Carried(emit, scope, node.body, variable)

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


def unrolled_loop(emit: Emitter, scope: Scope, node: tree.For, items: Value, run_body: RunBody) -> None:
    """The body once for each item of a tuple. After a `break` that depends on data, each trip is a branch."""
    own = scope.variables.maps[0]
    outer_flags = {name: own[name] for name in (SKIPPING, BROKEN) if name in own}
    inside = replace(scope, in_loop=True)

    def run_trip(item: Value, layer: Scope) -> None:
        layer.variables[BROKEN] = False
        layer.bind(node.head.name, item)
        run_body(layer)
        layer.variables[SKIPPING] = False

    own.update({SKIPPING: False, BROKEN: False})
    for item in cast(tuple[Value, ...], items):
        emit.at(node)
        emit.count_step()
        if isinstance(broken := own[BROKEN], SSAValue):
            branch(emit, inside, broken, lambda layer: layer.bind(BROKEN, True), partial(run_trip, item))
        elif not broken:
            run_trip(item, inside)
    del own[SKIPPING], own[BROKEN]
    own.update(outer_flags)


def while_loop(
    emit: Emitter, scope: Scope, node: tree.While, test: Callable[[Scope], Value], run_body: RunBody
) -> None:
    carried = Carried(emit, scope, node.body, None)
    _while(carried, [], _breaks(node.body), lambda layer, _: test(layer), run_body)


def _while(
    carried: Carried,
    counters: list[SSAValue],
    breaks: bool,
    test: Callable[[Scope, Sequence[SSAValue]], Value],
    run_trip: Callable[..., None],
) -> None:
    """An `scf.while` that carries any counter, a flag if the body breaks, then the variables."""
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
