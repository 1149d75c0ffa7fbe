"""Products of narrow numbers that share a scale."""

from __future__ import annotations

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.types import dtype_of, extents_of
from tilec.frontend.library.registry import builtin
from tilec.frontend.lowering.broadcasting import mismatch
from tilec.frontend.lowering.conversions import as_tile
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.values import Value, describe, show_extent, show_extents

_FORMATS = "NVFP4 is f4e2m1 with f8e4m3 scales; MX is f4e2m1, f8e4m3 or f8e5m2 with f8e8m0 scales"


@builtin
def scaled_dot(emit: Emitter, a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    a, a_scale, b, b_scale = operands = [as_tile(emit, x) for x in (a, a_scale, b, b_scale)]
    for operand in operands:
        if len(extents_of(operand)) != 2:
            hint = "make a vector a column, as in `x[:, None]`" if len(extents_of(operand)) == 1 else None
            raise emit.error(f"`scaled_dot` takes tiles of rank 2, not {describe(operand)}", hint)
    if dtype_of(a_scale) is not dtype_of(b_scale):
        raise emit.error(f"the scales need one type, not {dtype_of(a_scale)} and {dtype_of(b_scale)}")
    block, elements = tile.SCALED_FORMATS.get(dtype_of(a_scale), (0, ()))
    for dtype in map(dtype_of, (a, b)):
        if dtype not in elements:
            hint = "unpack u8 with `.bitcast(f4e2m1)`" if dtype is dtypes.u8 else _FORMATS
            raise emit.error(f"`scaled_dot` does not take {dtype} with {dtype_of(a_scale)} scales", hint)
    (rows, depth), (other_depth, columns) = extents_of(a), extents_of(b)
    if depth != other_depth:
        raise mismatch(emit, f"cannot multiply {describe(a)} by {describe(b)}", (depth, a), (other_depth, b))
    if not isinstance(depth, int):
        hint = "cut it with slices of a constant length, or `pad` a range that has a `size=`"
        raise emit.error(f"`scaled_dot` sums over a constant extent, not {show_extent(depth)}", hint)
    if depth % block:
        raise emit.error(
            f"each {dtype_of(a_scale)} scale serves {block} elements, and {depth} is no multiple"
        )
    for values, scales, wanted in (
        (a, a_scale, (rows, depth // block)),
        (b, b_scale, (depth // block, columns)),
    ):
        if extents_of(scales) != wanted:
            hint = "transpose them with `.T`" if extents_of(scales) == wanted[::-1] else None
            message = f"{describe(values)} needs scales of {show_extents(wanted)}, not {describe(scales)}"
            raise emit.error(message, hint)
    return emit.add(tile.ScaledDotOp(a, a_scale, b, b_scale)).result
