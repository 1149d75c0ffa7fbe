"""The variables that a loop carries from one trip to the next."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from xdsl.ir import Block, SSAValue

from tilec.dialects.types import dtype_of, extents_of
from tilec.errors import CompileError
from tilec.frontend import tree
from tilec.frontend.folding import Number
from tilec.frontend.lowering.branches import BROKEN, SKIPPING
from tilec.frontend.lowering.conversions import fits, materialize, own_type
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.expressions import evaluate
from tilec.frontend.lowering.indexing import spread
from tilec.frontend.lowering.scope import Scope, Unavailable
from tilec.frontend.lowering.values import Operand, Tensor, Value, describe, shape_of
from tilec.frontend.lowering.watching import seen_so_far


class _Rebuild(Exception):
    """The body has shown that this Carried guessed a type wrong, and it has corrected itself."""


class Carried:
    """The variables that exist before a loop and are assigned in it, flattened to scalars and tiles.

    The type of one that starts as a constant, as in `total = 0`, is a guess until the body has been seen.
    """

    def __init__(self, emit: Emitter, scope: Scope, body: tree.Body, variable: str | None) -> None:
        self.emit, self.scope, self.place = emit, scope, emit.place
        statements = list(tree.walk(body, skip=(tree.Grid, tree.Expression)))
        self._inner_variables = {node.head.name: node for node in statements if isinstance(node, tree.For)}
        tiles = {name for name, value in scope.variables.items() if isinstance(value, SSAValue)}
        varying = {variable, *self._inner_variables, *tree.assigned_names(statements, tiles)}
        self._before: dict[str, Value] = {}
        for name in tree.assigned_names(self._reachable(body, varying), tiles):
            value = scope.variables.get(name, Unavailable(""))
            if not isinstance(value, Unavailable) and name != variable and name not in self._inner_variables:
                self._before[name] = value
        emit.place = self.place
        self._initial = [leaf for value in self._before.values() for leaf in _leaves(value)]
        self._types = [own_type(leaf) for leaf in self._initial]
        self._settled: set[int] = set()

    def _reachable(self, body: tree.Body, varying: set[str | None]) -> Iterator[tree.Statement]:
        """The statements, less those that an `if` on constants from outside the loop skips."""
        for node in body:
            yield node
            if isinstance(node, tree.For | tree.While):
                yield from self._reachable(node.body, varying)
            elif isinstance(node, tree.If):
                truth = self._constant_truth(node.condition, varying)
                yield from self._reachable(node.then if truth is not False else [], varying)
                yield from self._reachable(node.otherwise if truth is not True else [], varying)

    def _constant_truth(self, condition: tree.Expression, varying: set[str | None]) -> bool | None:
        for node in tree.walk([condition]):
            if isinstance(node, tree.Name) and node.name in varying:
                return None
            if isinstance(node, tree.Call | tree.Subscript):
                return None
        try:
            with self.emit.into(Block()):  # what it emits is dropped
                value = evaluate(self.emit, self.scope, condition)
        except CompileError:  # reported later, if the body gets there
            return None
        return bool(value) if isinstance(value, Number) else None

    def entering(self) -> list[SSAValue]:
        return [materialize(self.emit, leaf, dtype) for leaf, dtype in zip(self._initial, self._types)]

    def body_scope(self, values: Sequence[SSAValue]) -> Scope:
        layer = self.scope.layer(is_loop=True)
        self._bind(layer, values)
        for name, loop in self._inner_variables.items():
            if name in layer.variables:  # on the next trip it would be what the inner loop left
                layer.bind(name, _ended(name, loop.place.line))
        for position, value in enumerate(values):
            self.emit.guessed_types[value] = functools.partial(self._retype, position)
        layer.variables.update({SKIPPING: False, BROKEN: False})
        return layer

    def leaving(self, layer: Scope, values: Sequence[SSAValue]) -> list[SSAValue]:
        """What the body, which began with `values`, hands to the next trip."""
        self.emit.place = self.place
        leaves, result = iter(values), []
        for name, value in self._before.items():
            if isinstance(last := layer.variables[name], Unavailable):
                raise self.emit.error(last.message, last.hint)
            result += self._hand_on(name, _with_leaves(value, leaves), last)
        return result

    def build(self, attempt: Callable[[], tuple[Scope, Sequence[SSAValue]]]) -> None:
        """`attempt` emits the loop, and gives its body's scope and its results, for the outer scope."""
        axis_names, known = self.emit.axis_names, len(self.emit.axis_names)
        seen = len(seen_so_far())
        while True:
            try:
                layer, results = attempt()
                break
            except _Rebuild as rebuild:
                if rebuild.args[0] is not self:
                    raise
                while len(axis_names) > known:
                    axis_names.popitem()
                del seen_so_far()[seen:]
        for name in layer.assigned:
            if name not in (SKIPPING, BROKEN):
                self.scope.bind(name, _ended(name, self.place.line))
        self._bind(self.scope, results)

    def _bind(self, scope: Scope, values: Sequence[SSAValue]) -> None:
        leaves = iter(values)
        for name, value in self._before.items():
            scope.bind(name, _with_leaves(value, leaves))

    def _hand_on(self, name: str, first: Value, last: Value) -> list[SSAValue]:
        emit = self.emit
        if isinstance(first, tuple) and isinstance(last, tuple) and len(first) == len(last):
            return [leaf for a, b in zip(first, last) for leaf in self._hand_on(name, a, b)]
        if not isinstance(first, SSAValue):
            if first != last:
                message = f"`{name}` is {describe(first)}, which cannot change from one trip to the next"
                remedy = "write into it in place" if isinstance(first, Tensor) else "use a new name inside it"
                raise emit.error(message, f"a loop carries scalars and tiles alone: {remedy}")
            return []
        if isinstance(last, Number) and fits(last, dtype_of(first)):
            return [spread(emit, materialize(emit, last, dtype_of(first)), extents_of(first))]
        if isinstance(last, SSAValue) and last.type == first.type:
            return [last]
        emit.revise_guess(first, last)
        raise emit.error(
            f"`{name}` is {describe(first)} before this loop, but {describe(last)} after its body",
            "a variable keeps its type and extents across a loop: start it as `zeros(shape, T)` or "
            "`full(shape, v, T)`, or convert it with `.to(T)`",
        )

    def _retype(self, position: int, like: Value) -> None:
        if not isinstance(like, Number | SSAValue) or shape_of(like) or position in self._settled:
            return
        start = self._initial[position]
        if isinstance(start, SSAValue):  # it may be an outer loop's guess
            self.emit.revise_guess(start, like)
        elif fits(start, own_type(like)):
            self._settled.add(position)
            self._types[position] = own_type(like)
            raise _Rebuild(self)


def _ended(name: str, line: int) -> Unavailable:
    hint = "to keep a value, assign it to a variable that is set before the loop"
    return Unavailable(f"`{name}` has a value only inside the loop on line {line}", hint)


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
