"""Rules of `simplify` that never change a value. Each gives what replaces an operation's result, or None."""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.analysis.bounds import Bounds, is_integral
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, extents_of, retype
from tilec.passes.rewriting import target_of
from tilec.reference.elementwise import evaluate_map

_NEUTRAL = {"add": 0, "or": 0, "xor": 0, "mul": 1}
_NEUTRAL_ON_THE_RIGHT = {"sub": 0, "shl": 0, "shr": 0, "floordiv": 1, "cdiv": 1, "udiv": 1, "div": 1}


def rewritten(op: Operation, bounds: Bounds) -> SSAValue | None:
    """By the first rule that applies."""
    if isinstance(op, tile.ViewOp):
        return fold_constants(op) or join_views(op)
    if not isinstance(op, tile.MapOp):
        return fold_constants(op) if isinstance(op, tile.AssumeOp) else None
    if folded := fold_constants(op) or fold_known_integers(op, bounds):
        return folded
    if op.kind.data == "select":
        return decide_select(op) or join_masks(op)
    return drop_neutral_operand(op, bounds) or drop_needless_cast(op)


def _constant(op: Operation, number: tile.Number) -> SSAValue:
    return Builder.before(op).add(tile.ConstantOp(number, op.results[0].type)).result


def fold_constants(op: tile.MapOp | tile.ViewOp | tile.AssumeOp) -> SSAValue | None:
    numbers = [number for operand in op.operands if (number := tile.constant_of(operand)) is not None]
    if len(numbers) < len(op.operands):
        return None
    if not isinstance(op, tile.MapOp) or op.kind.data == "broadcast":
        return _constant(op, numbers[0])
    if op.kind.data == "bitcast" or op.is_inline_ptx:  # a NaN's bits would not survive as text
        return None
    folded = evaluate_map(op.kind.data, numbers, dtype_of(op.of[-1]), dtype_of(op.result))
    return _constant(op, float(folded) if dtype_of(op.result).is_float else int(folded))


def fold_known_integers(op: tile.MapOp, bounds: Bounds) -> SSAValue | None:
    """Such as a comparison that the ranges decide."""
    if is_integral(op.result) and (bound := bounds(op.result)).low == bound.high:
        return _constant(op, bound.low)
    return None


def drop_neutral_operand(op: tile.MapOp, bounds: Bounds) -> SSAValue | None:
    if len(op.of) != 2:
        return None
    kind, (left, right), dtype = op.kind.data, op.of, dtype_of(op.result)
    if dtype.is_float and kind in ("add", "sub"):  # the sign of a zero could change
        return None
    for kept, other in ((left, right), (right, left)):
        number = tile.constant_of(other)
        if dtype is dtypes.bool_ and kind in ("and", "or") and number is not None:
            return kept if bool(number) == (kind == "and") else other
        if number is not None and number == _NEUTRAL.get(kind):
            return kept
        if kind in ("min", "max") and not dtype.is_float and bounds(kept).high <= bounds(other).low:
            return kept if kind == "min" else other
    is_neutral = kind in _NEUTRAL_ON_THE_RIGHT and tile.constant_of(right) == _NEUTRAL_ON_THE_RIGHT[kind]
    return left if is_neutral else None


def decide_select(op: tile.MapOp) -> SSAValue | None:
    if op.of[1] is op.of[2] and op.of[1].type == op.result.type:
        return op.of[1]
    truth = tile.constant_of(op.of[0])
    return None if truth is None else op.of[1 if truth else 2]


def join_masks(op: tile.MapOp) -> SSAValue | None:
    """Two masks with one fill cost one `select`. `mma.sync` tiles leave no registers for that."""
    if not op.of[1].has_one_use():
        return None
    inner = tile.operands_of(op.of[1], "select")
    if not inner or inner[2] is not op.of[2] or not target_of(op).has_async_mma:
        return None
    builder = Builder.before(op)
    return builder.map("select", builder.map("and", op.of[0], inner[0]), inner[1], inner[2])


def drop_needless_cast(op: tile.MapOp) -> SSAValue | None:
    """To the same type, or there and back through a type that holds every value."""
    if op.kind.data not in ("cast", "broadcast"):
        return None
    source, dtype = op.of[0], dtype_of(op.result)
    if source.type == op.result.type:
        return source
    if op.kind.data == "cast" and (inner := tile.operands_of(source, "cast")) and dtype_of(inner[0]) is dtype:
        middle = dtype_of(source)
        if dtype is dtypes.f8e5m2:  # on the way back its infinities saturate
            return None
        if middle is dtype.wide or (dtype.is_integer and middle.is_integer and middle.bits >= dtype.bits):
            return inner[0]
    return None


def join_views(op: tile.ViewOp) -> SSAValue | None:
    if op.axes.data == tuple(range(len(extents_of(op.source)))):
        return op.source
    if isinstance(inner := op.source.owner, tile.ViewOp):
        axes = [inner.axes.data[axis] if axis >= 0 else -1 for axis in op.axes.data]
        joined = Builder.before(op).add(tile.ViewOp(inner.source, axes)).result
        retype(joined, op.result.type)
        return joined
    return None
