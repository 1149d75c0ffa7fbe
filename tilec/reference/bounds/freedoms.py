"""Where in a program the compiler has more freedom than to round each operation."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from xdsl.dialects import func, scf
from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.types import Axis, dtype_of, extents_of

_SENSITIVE = ("exp", "exp2", "sqrt", "rsqrt", "log", "log2")
_STEPS = ("floor", "ceil", "round", "floor_divide", "remainder")


class Freedoms:
    def __init__(self, function: func.FuncOp) -> None:
        ops = list(function.walk())
        casts = {op for op in ops if _is_narrowing(op) and not _is_final(op)}
        # These round a partial result, which depends on where the tiles end.
        partial = casts & _downstream(value for op in ops for value in _partial_results(op))
        # Fusion may skip the rounding of an attention's scores, and round its weights before it divides.
        softmax: set[Operation] = set()
        exponentials = [op.results[0] for op in ops if kind_of(op) in ("exp", "exp2")]
        if exponentials and any(isinstance(op, tile.DotOp) for op in ops):
            temps = [op.result for op in ops if isinstance(op, tile.TempOp)]
            weights = {
                op for op in casts & _downstream([*exponentials, *temps]) if _only_multiplied(op.results[0])
            }
            softmax = weights | {op for op in casts if dtype_of(op.results[0]).bits == 16 and _is_kept(op)}
        self.loose = partial | softmax
        # Then shorter tiles mean more roundings.
        self.rounds_each_step = any(not _only_multiplied(op.results[0]) for op in partial)


def kind_of(op: object) -> str | None:
    return op.kind.data if isinstance(op, tile.MapOp) else None


def _is_narrowing(op: Operation) -> bool:
    if kind_of(op) != "cast":
        return False
    source, result = dtype_of(op.operands[0]), dtype_of(op.results[0])
    return source.is_float and result.is_float and result not in (result.wide, dtypes.f8e8m0)


def must_be_precise(op: tile.MapOp) -> bool:
    """Whether the result is stored as it is, quantised, or met by a step. If not, it may be quick."""
    return any(map(_shows_last_bit, _users(op.result))) or any(
        map(_is_step, _downstream([op.result], as_floats=True))
    )


def may_fuse(op: tile.MapOp) -> bool:
    """Whether one side of this difference may be an unrounded product, though the two sides are equal."""
    products = [x for x in op.of if kind_of(x.owner) == "mul"]
    shows = (
        _is_step(user) or kind_of(user) in _SENSITIVE for user in _downstream([op.result], as_floats=True)
    )
    return len(products) == 1 and products[0].has_one_use() and not any(shows)


def _shows_last_bit(op: Operation) -> bool:
    if isinstance(op, tile.StoreOp):
        return not isinstance(op.base.owner, tile.TempOp)
    return kind_of(op) == "cast" and dtype_of(op.results[0]).is_float and dtype_of(op.results[0]).bits <= 8


def _is_step(op: Operation) -> bool:
    if kind_of(op) in tile.COMPARISONS:  # a quick form keeps the sign, and what is finite
        limits = (0, math.inf, -math.inf)
        return op.operands[0] is not op.operands[1] and not any(
            tile.constant_of(x) in limits for x in op.operands
        )
    return kind_of(op) in _STEPS or (kind_of(op) == "cast" and dtype_of(op.results[0]).is_integer)


def _users(value: SSAValue) -> Iterator[Operation]:
    """Looks through what only rearranges."""
    for use in value.uses:
        if isinstance(use.operation, tile.ViewOp | tile.ReshapeOp) or kind_of(use.operation) == "broadcast":
            yield from _users(use.operation.results[0])
        else:
            yield use.operation


def _only_multiplied(value: SSAValue) -> bool:
    return all(isinstance(user, tile.DotOp) for user in _users(value))


def _is_kept(op: Operation) -> bool:
    return any(
        isinstance(user, tile.StoreOp) and isinstance(user.base.owner, tile.TempOp)
        for user in _users(op.results[0])
    )


def _is_final(op: Operation) -> bool:
    return all(
        isinstance(user, tile.StoreOp)
        and not any(isinstance(use.operation, tile.LoadOp) for use in user.base.uses)
        for user in _users(op.results[0])
    )


def _partial_results(op: Operation) -> Iterable[SSAValue]:
    if isinstance(op, scf.ForOp):  # the compiler may split a loop, whatever its tiles
        return [carried for carried in op.body.block.args[1:] if dtype_of(carried).is_float]
    if isinstance(op, tile.DotOp | tile.ReduceOp | tile.FoldOp | tile.ScanOp):
        extent = extents_of(op.operands[0])[-1 if isinstance(op, tile.DotOp) else op.axis.data]
        return op.results if isinstance(extent, Axis) and extent.size is None else ()
    return ()


def _downstream(values: Iterable[SSAValue], as_floats: bool = False) -> set[Operation]:
    """What uses the values, directly or not, short of a store and of the end of a loop."""
    found: set[Operation] = set()
    pending = list(values)
    while pending:
        for use in pending.pop().uses:
            user, parent = use.operation, use.operation.parent_op()
            if isinstance(user, scf.YieldOp) and isinstance(parent, scf.IfOp):
                user = parent
            if user not in found:
                found.add(user)
                pending += [x for x in user.results if not as_floats or dtype_of(x).is_float]
    return found
