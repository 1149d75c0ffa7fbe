"""Where in a program the compiler has more freedom than to round each operation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

from xdsl.dialects import func, scf
from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.types import Axis, TensorType, dtype_of, extents_of

_STEPS = ("floor", "ceil", "round", "floordiv", "mod")


class Freedoms:
    def __init__(self, function: func.FuncOp) -> None:
        ops = list(function.walk())
        casts = {op for op in ops if is_narrowing(op) and not _is_final(op)}
        # The tensor cores may take a loaded tile as it is, and truncate, unless its rounding shows elsewhere.
        loaded = {op: _tensor_of(op.operands[0]) for op in casts if dtype_of(op.results[0]) is dtypes.tf32}
        shown = {tensor for op, tensor in loaded.items() if not _only_multiplied(op.results[0])}
        self.truncated = {op for op, tensor in loaded.items() if tensor is not None and tensor not in shown}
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
        self.loose = partial | softmax | self.truncated
        # Then shorter tiles mean more roundings.
        self.rounds_each_step = any(not _only_multiplied(op.results[0]) for op in partial)


def kind_of(op: object) -> str | None:
    return op.kind.data if isinstance(op, tile.MapOp) else None


def is_narrowing(op: Operation) -> bool:
    if kind_of(op) != "cast":
        return False
    source, result = dtype_of(op.operands[0]), dtype_of(op.results[0])
    return source.is_float and result.is_float and result not in (result.wide, dtypes.f8e8m0)


def must_be_precise(op: tile.MapOp) -> bool:
    """Whether a step, such as `floor`, shows this result's last bit. Elsewhere a quick form may stand."""
    users = _downstream([op.result], through=lambda user: not is_narrowing(user))
    return any(map(_is_step, users))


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


def _tensor_of(value: SSAValue) -> SSAValue | None:
    """The one that it was loaded from."""
    while isinstance(value.owner, tile.ViewOp | tile.ReshapeOp | tile.LoadOp):
        value = value.owner.operands[0]
    return value if isinstance(value.type, TensorType) else None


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


def _downstream(
    values: Iterable[SSAValue], through: Callable[[Operation], bool] = lambda _: True
) -> set[Operation]:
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
                pending += [x for x in user.results if through(user) and not isinstance(x.type, TensorType)]
    return found
