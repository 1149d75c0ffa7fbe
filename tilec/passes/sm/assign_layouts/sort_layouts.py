"""The layouts of a sort, and of a tally, each of whose rows one warp takes."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from tilec.dialects import tile
from tilec.dialects.layout import WARP, Digit, Layout
from tilec.dialects.tile.sorting import DIGITS
from tilec.dialects.types import shape_of

_RUN = 4  # of a wide load


def of_sort(op: tile.SortOp, warps: int, source: Layout) -> Layout:
    """Its source's, unless threads would repeat each other's work, as after a reduction."""
    dealt = Layout.coalesced(source.shape, warps, op.axis.data, 1)
    return min(source, dealt, key=lambda layout: math.prod(layout.local_shape))


def of_tally(op: tile.TallyOp, warps: int) -> tuple[Layout, Layout]:
    """Of its digits and of its counts. Where it only counts, the order of the digits is free."""
    (rows, length), lanes = shape_of(op.digits), Digit(WARP, 1)
    down = [Digit(min(rows, warps), WARP), Digit(rows // min(rows, warps))]
    run = 1 if op.earlier.uses else math.gcd(_RUN, length // WARP)
    digits = Layout.of([down, [Digit(run), lanes, Digit(length // (run * WARP))]])
    return digits, Layout.of([down, [Digit(DIGITS // WARP), lanes]])


def around_tally(op: tile.TallyOp, warps: int) -> list[tuple[SSAValue, Layout]]:
    """For its tiles' groups. To rank, the rows' counts are added up, so one thread has all of a digit's."""
    digits, counts = of_tally(op, warps)
    threads = min(DIGITS, warps * WARP)
    by_digit = Layout.of([[Digit(counts.shape[0])], [Digit(threads, 1), Digit(DIGITS // threads)]])
    return [(op.digits, digits), (op.earlier, digits), (op.counts, by_digit if op.earlier.uses else counts)]
