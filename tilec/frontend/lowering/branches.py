"""Choices made at run time: each side is built in a block of its own, then their values are joined."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.dialects import scf
from xdsl.ir import Block, Region, SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.types import dtype_of, extents_of, is_scalar
from tilec.frontend.folding import Number
from tilec.frontend.lowering.conversions import fits, materialize, shared_type
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.indexing import spread
from tilec.frontend.lowering.scope import Scope, Unavailable
from tilec.frontend.lowering.values import Value, describe, shape_of

# Jumps are hidden variables, so branches and loops carry them like any other.
SKIPPING = "$skipping"  # the rest of this loop body, or of this fn, is not to run
BROKEN = "$broken"
RESULT = "$result"

_MISSING = Unavailable("")
_Later = Callable[[list[SSAValue]], Value]  # a joined value, once the results of the choice exist


class _Join:
    """Two blocks, and the pairs of values that leave them."""

    def __init__(self, emit: Emitter, condition: SSAValue) -> None:
        self.emit = emit
        self.condition = condition
        self.place = emit.place
        self.blocks = Block(), Block()
        self.pairs: list[tuple[SSAValue, SSAValue]] = []

    def join(self, a: Value, b: Value, converts: bool) -> _Later | None:
        """None if no one type serves both. With `converts`, types mix as they do in `where`."""
        if not isinstance(a, tuple) and a == b and (not isinstance(a, Number) or repr(a) == repr(b)):
            return lambda _: a
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            items = [later for x, y in zip(a, b) if (later := self.join(x, y, converts))]
            return (lambda results: tuple(item(results) for item in items)) if len(items) == len(a) else None
        if not isinstance(a, Number | SSAValue) or not isinstance(b, Number | SSAValue):
            return None
        typed = [x for x in (a, b) if isinstance(x, SSAValue)]
        if len({extents_of(x) for x in typed}) > 1:
            return None
        if typed and not converts:
            dtype = dtype_of(typed[0])
            if not all(fits(x, dtype) if isinstance(x, Number) else dtype_of(x) is dtype for x in (a, b)):
                self.emit.revise_guess(a, b)
                self.emit.revise_guess(b, a)
                return None
        else:
            dtype = shared_type(self.emit, (a, b))
        pair = []
        for block, value in zip(self.blocks, (a, b)):
            with self.emit.into(block):
                pair.append(
                    spread(self.emit, materialize(self.emit, value, dtype), shape_of(a) or shape_of(b))
                )
        self.pairs.append((pair[0], pair[1]))
        position = len(self.pairs) - 1
        return lambda results: results[position]

    def finish(self) -> list[SSAValue]:
        emit = self.emit
        if not self._can_speculate():
            for side, block in enumerate(self.blocks):
                with emit.into(block):
                    emit.add(scf.YieldOp(*(pair[side] for pair in self.pairs)))
            types = [a.type for a, _ in self.pairs]
            then, otherwise = map(Region, self.blocks)
            return list(emit.add(scf.IfOp(self.condition, types, then, otherwise)).results)
        for op in [op for block in self.blocks for op in block.ops]:
            op.detach()
            emit.block.add_op(op)
        return [self._select(a, b) for a, b in self.pairs]

    def _can_speculate(self) -> bool:
        """Whether to if-convert at once, with no `scf.if`: both sides are a little arithmetic on scalars."""
        emit = self.emit
        return all(is_scalar(a) for a, _ in self.pairs) and all(
            isinstance(op, tile.ConstantOp | tile.MapOp | tile.LoadOp)
            and is_scalar(op.result)
            and (not isinstance(op, tile.LoadOp) or emit.in_grid_head)
            for block in self.blocks
            for op in block.ops
        )

    def _select(self, a: SSAValue, b: SSAValue) -> SSAValue:
        if dtype_of(a) is dtypes.bool_:
            truths = [x.owner.number if isinstance(x.owner, tile.ConstantOp) else None for x in (a, b)]
            if truths == [1, 0]:
                return self.condition
            if truths[0] == 1 or truths[1] == 0:
                return self.emit.map(
                    "or" if truths[0] == 1 else "and", self.condition, b if truths[0] == 1 else a
                )
        return self.emit.map("select", self.condition, a, b)


def choose(
    emit: Emitter, condition: bool | SSAValue, then: Callable[[], Value], otherwise: Callable[[], Value]
) -> Value:
    """`then() if condition else otherwise()`."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    choice, sides = _Join(emit, condition), []
    for block, side in zip(choice.blocks, (then, otherwise)):
        with emit.region(block):
            sides.append(side())
    emit.place = choice.place
    joined = choice.join(sides[0], sides[1], converts=True)
    if joined is None:
        hint = "a choice made at run time is between scalars, or between tiles of the same extents"
        raise emit.error(f"one side is {describe(sides[0])}, and the other {describe(sides[1])}", hint)
    return joined(choice.finish())


def branch(
    emit: Emitter,
    scope: Scope,
    condition: SSAValue,
    then: Callable[[Scope], None],
    otherwise: Callable[[Scope], None],
) -> None:
    """An `if` statement. Afterwards `scope` has the variables that either side assigned."""
    choice, layers = _Join(emit, condition), (scope.layer(), scope.layer())
    for block, side, layer in zip(choice.blocks, (then, otherwise), layers):
        with emit.region(block):
            side(layer)
    emit.place = choice.place
    names = layers[0].assigned | layers[1].assigned
    joined = {name: _join_variable(choice, name, layers) for name in names}
    results = choice.finish()
    for name, later in joined.items():
        scope.bind(name, later if isinstance(later, Unavailable) else later(results))


def _join_variable(choice: _Join, name: str, layers: tuple[Scope, Scope]) -> _Later | Unavailable:
    line = choice.place.line
    values = [layer.variables.get(name, _MISSING) for layer in layers]
    for side, layer in enumerate(layers):
        # What a side leaves undefined does not matter if that side jumps away, or has yet to return.
        is_moot = name == RESULT or layer.variables.get(SKIPPING) is True
        other = values[1 - side]
        if values[side] is _MISSING and is_moot and not isinstance(other, Unavailable):
            with choice.emit.into(choice.blocks[side]):
                values[side] = _stand_in(choice.emit, other)
    a, b = values
    if isinstance(a, Unavailable) or isinstance(b, Unavailable):
        message = f"`{name}` gets a value on only one side of the `if` on line {line}"
        reasons = (x for x in values if isinstance(x, Unavailable) and x is not _MISSING)
        return next(reasons, Unavailable(message, "give it a value before the `if`"))
    if joined := choice.join(a, b, converts=name == RESULT):
        return joined
    subject = "the result" if name == RESULT else f"`{name}`"
    message = (
        f"{subject} is {describe(a)} on one side of the `if` on line {line}, and {describe(b)} on the other"
    )
    return Unavailable(message, "a variable keeps its type and extents across a run-time `if`")


def _stand_in(emit: Emitter, like: Value) -> Value | Unavailable:
    if isinstance(like, tuple):
        items = [_stand_in(emit, item) for item in like]
        usable = tuple(item for item in items if not isinstance(item, Unavailable))
        return usable if len(usable) == len(like) else _MISSING
    if isinstance(like, SSAValue):
        return emit.constant(0, dtype_of(like), extents_of(like))
    return like if like is None or isinstance(like, Number | dtypes.DType) else _MISSING
