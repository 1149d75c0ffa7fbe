"""Layouts that keep an axis in as few threads as they can, since combining along it is cheapest there."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from tilec.analysis.dataflow import GRID_LOOP, is_cheap
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.layout import WARP, Digit, Layout
from tilec.dialects.types import is_tile, shape_of
from tilec.passes.rewriting import ops_in

Axes = dict[tuple[int, ...], int]  # by the tile's shape


def scanned_axes(stage: tile.StageOp) -> Axes:
    return {shape_of(op.sources[0]): op.axis.data for op in ops_in(stage, tile.ScanOp)}


def detach_reducing_loops(stage: tile.StageOp) -> Axes:
    """A loop that reduces its own variable at each trip, as a substitution does, need not share its layout.

    An accumulator's would cost shuffles and a barrier for each trip, so the variable is converted instead.
    """
    axes: Axes = {}
    for loop in ops_in(stage, scf.ForOp) if ops_in(stage, sm.Accumulator) else ():
        if GRID_LOOP in loop.attributes or ops_in(loop, sm.Accumulator):
            continue
        reduced = {shape_of(op.source): op.axis.data for op in ops_in(loop, tile.ReduceOp)}
        for i, (first, result) in enumerate(zip(loop.iter_args, loop.res)):
            if is_tile(result) and (shape := shape_of(result)) in reduced and len(shape) > 1:
                axes[shape] = reduced[shape]
                convert_for_users(result)
                if not is_cheap(first):
                    loop.operands[3 + i] = Builder.before(loop).add(sm.ConvertOp(first, first.type)).result
    return axes


def convert_for_users(value: SSAValue) -> SSAValue:
    convert = Builder.after_definition(value).add(sm.ConvertOp(value, value.type))
    value.replace_uses_with_if(convert.result, lambda use: use.operation is not convert)
    return convert.result


def serial_layout(shape: Sequence[int], warps: int, axis: int, inner: int | None, vector: int) -> Layout:
    """Lanes coalesce along `inner`. The other threads go to `axis` last, and its warps get one stretch each.

    4,096 `f32` on four warps are `r4 t32:1 r8 t4:32`, and without `inner`, `r32 t128:1`.
    """
    if inner is not None and inner != axis:  # few columns to a thread, as each has its own exchanges
        vector = min(vector, max(2, (shape[inner] & -shape[inner]) // WARP))
    run = [math.gcd(extent, vector) if i == inner else 1 for i, extent in enumerate(shape)]
    left = [extent // length for extent, length in zip(shape, run)]
    digits: dict[tuple[str, int], list[Digit]] = defaultdict(list)
    strides, limits = {"lanes": 1, "warps": WARP}, {"lanes": WARP, "warps": warps * WARP}
    others = sorted((i for i in range(len(shape)) if i != axis), key=lambda i: (i == inner, -i))
    coalescing = [] if inner is None else [inner]
    for kind, order in (
        ("lanes", coalescing),
        ("warps", others),
        ("lanes", [*others, axis]),
        ("warps", [axis]),
    ):
        for i in order:
            threads = math.gcd(left[i], limits[kind] // strides[kind])
            digits[kind, i].append(Digit(threads, strides[kind]))
            left[i], strides[kind] = left[i] // threads, strides[kind] * threads
    lanes, teams = ([digits[kind, i] for i in range(len(shape))] for kind in strides)
    axes = [[Digit(run[i]), *lanes[i], *teams[i], Digit(left[i])] for i in range(len(shape))]
    # An odd factor stays on top, since a swizzle takes positions apart bit by bit.
    serial = Digit(left[axis] & -left[axis])
    low = [Digit(run[axis]), *lanes[axis], serial] if axis == inner else [serial, *lanes[axis]]
    axes[axis] = [*low, *teams[axis], Digit(left[axis] // serial.size)]
    return Layout.of(axes)
