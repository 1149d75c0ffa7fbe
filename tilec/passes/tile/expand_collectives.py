"""Leaves only scans that the padding cannot change, for `lower-collectives` to spell out.

    %f = tile.fold %x empty(%e) { combine }    ─►    %s = tile.scan %x { combine }
                                                     %f = tile.load %s, %e starts(length - 1)

A scan in reverse meets the padding first. Its function need not have an identity to fill that with, so a flag
goes along that says which elements are real.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, i1
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.bounds import Bounds
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.tile.structure import stage_of
from tilec.dialects.types import Axis, Extent, extents_of
from tilec.passes.rewriting import inline_combine, kernels_in, ops_in, replace


class ExpandCollectives(ModulePass):
    name = "expand-collectives"
    needs = Form.CONFIGURED
    leaves = Form.EXPANDED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            for scan in ops_in(kernel, tile.ScanOp):
                if scan.reverse.data:
                    _skip_padding(scan, Bounds(kernel))
            for fold in ops_in(kernel, tile.FoldOp):
                _expand_fold(fold)


def _length(builder: Builder, stage: tile.StageOp, extent: Extent) -> SSAValue:
    if not isinstance(extent, Axis):
        return builder.size(extent, tile.symbols_of(tile.kernel_of(stage)))
    span = next(op for op in ops_in(stage, tile.RangeOp) if op.axis.data == extent)
    return builder.map("sub", span.stop, span.start)


def _expand_fold(fold: tile.FoldOp) -> None:
    builder, axis, stage = Builder.before(fold), fold.axis.data, stage_of(fold)
    assert stage is not None
    scan = builder.add(tile.ScanOp(fold.sources, axis, False, fold.combine.detach_block(0)))
    last = builder.map("sub", _length(builder, stage, extents_of(fold.sources[0])[axis]), 1)
    replace(fold, [builder.slice(x, axis, last, empty) for x, empty in zip(scan.outputs, fold.empty)])


def _skip_padding(scan: tile.ScanOp, bounds: Bounds) -> None:
    builder, axis, stage = Builder.before(scan), scan.axis.data, stage_of(scan)
    assert stage is not None
    extents, count = extents_of(scan.sources[0]), len(scan.sources)
    length = _length(builder, stage, extents[axis])
    if bounds(length).low >= stage.padded_extent(extents[axis]):
        return
    is_real = builder.broadcast(builder.map("lt", builder.iota(extents, axis), length), extents)
    combine = Block(arg_types=[*scan.combine.block.arg_types[:count], i1] * 2)
    (*earlier, earlier_is_real), (*later, later_is_real) = (
        combine.args[: count + 1],
        combine.args[count + 1 :],
    )
    body = builder.inside(combine)
    joined = inline_combine(body, scan.combine.block, [*earlier, *later])
    kept = [body.map("select", earlier_is_real, new, old) for new, old in zip(joined, later)]
    body.add(tile.YieldOp([*kept, later_is_real]))
    replace(scan, builder.add(tile.ScanOp([*scan.sources, is_real], axis, True, combine)).outputs[:count])
