"""Whether the trips of a loop access different elements, from the slope of a start in the loop's counter."""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from tilec.analysis.bounds import Bounds, is_integral
from tilec.analysis.dataflow import defining_op
from tilec.dialects import tile
from tilec.dialects.types import is_tile, shape_of

_DEEPEST = 12  # operations from a start to the counter


def moves_on(access: tile.Access, loop: scf.ForOp, bounds: Bounds) -> bool:
    """After `pad-tiles`: whether each trip starts past all that the last one took, along some axis."""
    for start, step, axis in access.indices:
        slope = None if is_tile(start) else _slope(start, loop, bounds)
        farthest = (
            max(-bounds(step).low, bounds(step).high) * (shape_of(access.tile)[axis] - 1) if axis >= 0 else 0
        )
        stays_linear = _slope(step, loop, bounds) == 0
        if slope and stays_linear and abs(slope) > farthest:
            return True
    return False


def _slope(value: SSAValue, loop: scf.ForOp, bounds: Bounds, depth: int = _DEEPEST) -> int | None:
    """By how much a scalar grows from one trip to the next, if that is constant."""
    if value is loop.body.block.args[0]:
        step = tile.constant_of(loop.step)
        return step if isinstance(step, int) else None
    if not loop.is_ancestor(defining_op(value)) or tile.constant_of(value) is not None:
        return 0
    op = value.owner if depth else None
    if isinstance(op, tile.AssumeOp):
        return _slope(op.source, loop, bounds, depth - 1)
    if not isinstance(op, tile.MapOp) or not all(map(is_integral, (value, *op.of))) or bounds.may_wrap(value):
        return None
    if op.kind.data not in ("cast", "add", "sub", "mul"):
        return None
    match op.kind.data, *(_slope(x, loop, bounds, depth - 1) for x in op.of):
        case "cast", slope:
            return slope
        case "add", int(a), int(b):
            return a + b
        case "sub", int(a), int(b):
            return a - b
        case "mul", int(a), int(b) if not (a and b):
            factor = tile.constant_of(op.of[bool(a)])
            return (a + b) * factor if isinstance(factor, int) else None
    return None
