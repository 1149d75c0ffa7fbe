"""For `lower-collectives`: scans and slices along an axis that spans warps, by one exchange.

The axis is cut into *segments*, the longest that each lie within a warp: `r4 t128:1 r2` has 8 of 128.

    %y = tile.scan %x     ─►     %parts = tile.scan %x                      within each segment
                                 %totals = sm.slice %parts, 127
                                 %all = tile.scan (sm.from_shared (sm.to_shared %totals))     in every thread
                                 %y = select(segment > 0, combine(sm.slice %all, segment - 1; %parts), %parts)
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.layout import WARP, Digit, Layout
from tilec.dialects.types import dtype_of, layout_of, shape_of, value_type
from tilec.passes.rewriting import inline_combine, replace
from tilec.passes.sm.assign_layouts import set_layout


def _segmented(layout: Layout, axis: int) -> Layout | None:
    """With two axes for this one: the segments, and the places in each. None if one warp has it all."""
    digits = layout.axes[axis]
    for i, (size, stride) in enumerate(digits):
        if size * stride > WARP:
            lanes = max(1, WARP // stride)
            within, segments = [*digits[:i], Digit(lanes, stride)], [Digit(size // lanes, stride * lanes)]
            return Layout.of(
                [*layout.axes[:axis], [*segments, *digits[i + 1 :]], within, *layout.axes[axis + 1 :]]
            )
    return None


def _reshaped(builder: Builder, value: SSAValue, layout: Layout) -> SSAValue:
    result = builder.add(tile.ReshapeOp(value, layout.shape)).result
    set_layout(result, layout)
    return result


def _iota(builder: Builder, layout: Layout, axis: int) -> SSAValue:
    positions = builder.iota(layout.shape, axis, dtypes.i32)
    set_layout(positions, layout.projected(shape_of(positions)))
    return positions


def _share_one_of_each(builder: Builder, segments: SSAValue, axis: int, place: SSAValue) -> SSAValue:
    """The element at one place of every segment, in shared memory."""
    taken = builder.add(sm.SliceOp(segments, place, axis + 1)).result
    axes = layout_of(taken).axes
    taken = _reshaped(builder, taken, Layout((*axes[: axis + 1], *axes[axis + 2 :])))
    return builder.add(sm.ToSharedOp(taken, sm.Shared(dtype_of(taken), shape_of(taken)))).result


def lower_slice(op: sm.SliceOp) -> None:
    builder, axis, result = Builder.before(op), op.axis.data, layout_of(op.result)
    if (layout := _segmented(layout_of(op.source), axis)) is None:
        return
    position = builder.map("max", builder.map("min", op.position, shape_of(op.source)[axis] - 1), 0)
    segment, place = (builder.map(kind, position, layout.shape[axis + 1]) for kind in ("floordiv", "mod"))
    shared = _share_one_of_each(builder, _reshaped(builder, op.source, layout), axis, place)
    indices = [segment if i == axis else _iota(builder, result, i) for i in range(len(result.axes))]
    replace(op, builder.add(sm.FromSharedOp(shared, op.result.type, indices)).results)


def lower_scan(op: tile.ScanOp) -> None:
    builder, axis, is_reversed = Builder.before(op), op.axis.data, bool(op.reverse.data)
    whole = layout_of(op.sources[0])
    if (layout := _segmented(whole, axis)) is None:
        return

    def scanned(sources: Sequence[SSAValue], along: int) -> Sequence[SSAValue]:
        return builder.add(
            tile.ScanOp(sources, along, is_reversed, op.combine.clone().detach_block(0))
        ).outputs

    count, length = layout.shape[axis : axis + 2]
    parts = scanned([_reshaped(builder, source, layout) for source in op.sources], axis + 1)
    last, totals = builder.constant(0 if is_reversed else length - 1), []
    gathered = whole.with_axis(axis, [Digit(count)])
    for shared in [_share_one_of_each(builder, part, axis, last) for part in parts]:  # one barrier for all
        type = value_type(sm.shared_of(shared).dtype, gathered.shape, gathered)
        total = builder.add(sm.FromSharedOp(shared, type)).result
        totals.append(
            _reshaped(builder, total, layout.with_axis(axis, [Digit(count)]).with_axis(axis + 1, ()))
        )
    segment = _iota(builder, layout, axis)
    previous = builder.map("add", segment, 1 if is_reversed else -1)
    earlier = [builder.add(sm.SliceOp(total, previous, axis)).result for total in scanned(totals, axis)]
    has_earlier = builder.map("ne", segment, count - 1 if is_reversed else 0)
    joined = inline_combine(builder, op.combine.block, [*earlier, *parts])
    results = [builder.map("select", has_earlier, new, part) for new, part in zip(joined, parts)]
    replace(op, [_reshaped(builder, result, whole) for result in results])
