"""Integer tiles whose low bits are those of their position, such as `row * width + arange(width)`."""

from __future__ import annotations

from xdsl.ir import SSAValue

from tilec.analysis.bounds import Bounds, is_integral
from tilec.dialects import tile
from tilec.dialects.types import dtype_of, extents_of, is_tile

_MOST_BITS, _DEEPEST = 5, 32


def low_bits_of(op: tile.MapOp) -> int:
    """How many a shift to the right drops, or an `and` may keep; 0 for other maps, and for many."""
    number = tile.constant_of(op.of[1]) if op.kind.data in ("shr", "and") else None
    if not isinstance(number, int) or number < 0 or dtype_of(op.result).bits < 32:
        return 0
    bits = number if op.kind.data == "shr" else number.bit_length()
    return bits if bits <= _MOST_BITS else 0


def counting_axis(value: SSAValue, bits: int, bounds: Bounds, depth: int = _DEEPEST) -> int | None:
    """The axis along which it counts up by one, from a start whose low `bits` are 0."""
    match value.owner if depth else None:
        case tile.IotaOp() as op:
            return op.axis.data
        case tile.ViewOp() as op:
            axis = counting_axis(op.source, bits, bounds, depth - 1)
            return op.axes.data.index(axis) if axis in op.axes.data else None
        case tile.MapOp() as op if op.kind.data in ("add", "cast", "broadcast") and all(
            is_integral(x) and dtype_of(x).bits > _MOST_BITS for x in (*op.of, value)
        ):
            terms = [x for x in op.of if not bounds(x).divisible_by(1 << bits)]
            axis = counting_axis(terms[0], bits, bounds, depth - 1) if len(terms) == 1 else None
            if axis is not None and [x for x in op.of if is_tile(x) and extents_of(x)[axis] != 1] == terms:
                return axis if extents_of(terms[0])[axis] == extents_of(value)[axis] else None
    return None
