"""The layouts on both sides of a reshape, a repeat or a repacking that moves nothing between threads.

Of the columns `r2 t4:1 r16` of a [128, 128] tile, the low digits that make 16 are `r2 t4:1 r2`. So the tile
reshapes to [128, 8, 16] as `r8, r2 t4:1 r2`, and is the 16-fold repeat of a [128, 8] tile with columns `r8`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from tilec.dialects import tile
from tilec.dialects.layout import WARP, Digit, Layout
from tilec.dialects.types import shape_of


def for_decoding(shape: Sequence[int], warps: int) -> Layout | None:
    """For packed bytes on their way to a product, if the shape allows.

    Decoded, a row's neighbouring threads would meet in the banks of shared memory. Eight rows never do.
    """
    if len(shape) != 2 or shape[0] % (8 * warps) or shape[1] % 64:
        return None
    rows = [Digit(8, 1), Digit(warps, WARP), Digit(shape[0] // (8 * warps))]
    return Layout.of([rows, [Digit(16), Digit(4, 8), Digit(shape[1] // 64)]])


def regrouped(op: tile.Regrouping, layout: Layout, side: SSAValue) -> Layout:
    """The layout of its source or its result, given that of the other."""
    shape = shape_of(side)
    if isinstance(op, tile.ReshapeOp):
        digits, axes = [digit for axis in reversed(layout.axes) for digit in axis], []
        for extent in reversed(shape):
            low, digits = _split(digits, extent)
            axes.append(low)
        return Layout.of(reversed(axes))
    axis = op.axis.data if isinstance(op, tile.RepeatOp) else len(shape) - 1
    old, new = layout.shape[axis], shape[axis]
    if new > old:
        return layout.with_axis(axis, [Digit(new // old), *layout.axes[axis]])
    return layout.with_axis(axis, _split(layout.axes[axis], old // new)[1])


def _split(digits: Sequence[Digit], count: int) -> tuple[list[Digit], list[Digit]]:
    """The lowest digits, which count up to `count`, and the others."""
    low, high = [], list(digits)
    while count > 1:
        size, stride = high.pop(0)
        part = math.gcd(size, count)
        assert part in (size, count), "only powers of two are regrouped"
        low.append(Digit(part, stride))
        high[:0] = [Digit(size // part, stride * part)] if part < size else []
        count //= part
    return low, high
