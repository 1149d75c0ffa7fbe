"""Split-K, for any long accumulating loop: several blocks share it, where the grid cannot fill the GPU.

    tile.stage {                                  %parts = tile.temp : f32[4, "N"]
      tile.grid n in tiles(N) {                   tile.stage {
        %sum = scf.for k in tiles(K)                tile.grid i in range(4), n in tiles(N) {
                 iter_args(%first) { … }   ─►         %part = scf.for k in tiles(share i of K)
        tile.store %y, relu(%sum)                               iter_args(%zero) { … }
      }                                               tile.store %parts, %part starts(i, n)
    }                                               }
                                                  }
                                                  tile.stage {
                                                    tile.grid n2 in tiles(N) {
                                                      %sum = %first + %parts[0, n2] + … + %parts[3, n2]
                                                      tile.store %y, relu(%sum)
                                                    }
                                                  }

There are no atomics, so every run gives the same bits. `accumulation.py` says which stages can
be split, and `cost/split_k.py` into how many shares.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec.abi.plan import TEMP_ROW_ALIGNMENT
from tilec.abi.sizes import Size
from tilec.abi.variant import TensorClass
from tilec.analysis.bounds import Bounds
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.cost import tunables
from tilec.cost.split_k import share_multiple, splits_for
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.decisions import search_of
from tilec.dialects.forms import Form
from tilec.dialects.types import Axis, Extent, Tensor, TensorType, dtype_of, extents_of, value_type
from tilec.passes.rewriting import erase, kernels_in, move, ops_in
from tilec.passes.tile.simplify import simplify
from tilec.passes.tile.split_reductions.accumulation import Accumulation, GridAxis, accumulation_in
from tilec.passes.tile.strip_mining import AxisNames, rename_axes


class SplitReductions(ModulePass):
    name = "split-reductions"
    needs = Form.REPORTED.up_to(Form.STREAMED)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            bounds, polynomials, changed = Bounds(kernel), ScalarPolynomials(kernel), False
            search = search_of(kernel)
            choices = dict(search.picked + search.tuned)
            for stage in tile.stages_in(kernel):
                # A choice that says how blocks share the main loop, even by not at all, has settled it.
                choice = dict(choices.get(tile.stages_in(kernel).index(stage), ()))
                is_settled = "split_k" in choice or "stream_k" in choice
                if not is_settled and (splits := splits_of(stage, bounds, polynomials)) > 1:
                    _split(stage, splits, bounds, polynomials)
                    changed = True
            if changed:
                simplify(kernel)


def splits_of(stage: tile.StageOp, bounds: Bounds, polynomials: ScalarPolynomials) -> int:
    if (found := accumulation_in(stage, polynomials)) is None:
        return 1
    grid = [(axis.extent, axis.span) for axis in found.grid]
    return splits_for(found.stage, grid, found.loop, found.range, bounds)


def _split(stage: tile.StageOp, splits: int, bounds: Bounds, polynomials: ScalarPolynomials) -> None:
    found = accumulation_in(stage, polynomials)
    assert found is not None
    temps = [_add_temp(found, total, splits, bounds) for total in found.loop.res]
    copy = accumulation_in(Builder.after(found.stage).add(found.stage.clone()), polynomials)
    assert copy is not None
    _make_parts(found, temps, splits)
    _combine_parts(copy, temps, splits)
    names = AxisNames(tile.kernel_of(copy.stage))
    ops = (*ops_in(copy.stage, tile.CountOp), *ops_in(copy.stage, tile.RangeOp))
    axes = dict.fromkeys(op.axis.data for op in ops)
    rename_axes(copy.stage, {axis: names.new(f"{axis.name}_", 2, axis.size) for axis in axes})


def _numbered_axes(found: Accumulation, total: SSAValue) -> list[GridAxis]:
    """The grid's axes that the total lacks: each of their iterations has a total of its own."""
    return [axis for axis in found.grid if axis.extent not in extents_of(total)]


def _add_temp(found: Accumulation, total: SSAValue, splits: int, bounds: Bounds) -> SSAValue:
    """Its axes: the share, the numbered axes, and the total's own, less those of length 1."""
    kernel = tile.kernel_of(found.stage)
    symbols, spans = tile.symbols_of(kernel), {axis.extent: axis.span for axis in found.grid}
    shape = [Size.of(splits)]
    for axis in _numbered_axes(found, total):
        shape.append(Size.call("cdiv", axis.span, axis.extent.size or 1) if axis.extent else axis.span)
    shape += [spans[e] if isinstance(e, Axis) else Size.of(e) for e in extents_of(total) if e != 1]
    least = [bounds.of_size(size, symbols).low for size in shape]
    shape = [size if low >= 0 else Size.call("max", size, 0) for size, low in zip(shape, least)]
    known = TensorClass(len(shape) - 1, TEMP_ROW_ALIGNMENT, mappable=min(least) > 0)
    outermost = kernel.body.block.find_ancestor_op_in_block(found.stage)  # one temp serves a loop of launches
    assert outermost is not None
    temp = tile.TempOp("parts", TensorType(Tensor(dtype_of(total), tuple(shape), known)))
    temp.result.name_hint = "parts"
    return Builder.before(outermost).add(temp).result


def _place_in_part(
    builder: Builder, found: Accumulation, total: SSAValue, first_axis: int
) -> list[tile.Index]:
    """The indices that follow the share's, for a tile that has the total's axes from `first_axis` on."""
    zero, one = builder.constant(0), builder.constant(1)
    starts: dict[Extent, SSAValue] = {
        cut.axis.data: builder.map("sub", cut.start, cut.low) for _, cut, _ in found.grid if cut
    }
    return [tile.Index(axis.number, one) for axis in _numbered_axes(found, total)] + [
        tile.Index(starts.get(extent, zero), one, axis)
        for axis, extent in enumerate(extents_of(total), first_axis)
        if extent != 1
    ]


def _make_parts(found: Accumulation, temps: list[SSAValue], splits: int) -> None:
    stage, loop = found.stage, found.loop
    while loop.parent is not None and (last := loop.parent.last_op) is not None and last is not loop:
        erase(last)
    ops, builder = list(stage.body.block.ops), Builder(stage.body.block, None, stage.location)
    shares = builder.add(tile.GridOp(builder.constant(splits))).body.block
    for op in ops:
        move(op, builder.inside(shares))
    (share,) = shares.args
    share.name_hint = "share"
    _keep_to_share(found, share, splits)
    before, after = Builder.before(loop), Builder.after(loop)
    for i, (total, kind, temp) in enumerate(zip(loop.res, found.kinds, temps)):
        identity = tile.identity_of(kind, dtype_of(total))
        loop.operands[3 + i] = before.constant(identity, dtype_of(total), extents_of(total))
        indices = [tile.Index(share, after.constant(1)), *_place_in_part(after, found, total, 0)]
        after.add(tile.StoreOp(temp, indices, total))


def _keep_to_share(found: Accumulation, share: SSAValue, splits: int) -> None:
    loop, cut, axis = found.loop, found.range, found.range.axis.data
    builder, multiple = Builder.before(loop), share_multiple(axis)
    span = builder.map("sub", cut.high, cut.low)
    length = builder.map("mul", builder.map("cdiv", span, multiple * splits), multiple)
    offset = builder.map("mul", share, length)
    low = builder.map("add", cut.low, offset)
    high = builder.map("min", builder.map("add", low, length), cut.high)
    loop.operands[1] = builder.add(tile.CountOp(low, high, axis)).result
    number, other_uses = cut.number, [use for use in cut.number.uses if use.operation is not cut]
    cut.operands = [low, high, number]
    if other_uses:  # `k.number` still counts from the start of the whole loop
        assert axis.size is not None
        earlier = builder.map("floordiv", offset, axis.size)
        overall = Builder.after_definition(number).map("add", number, earlier)
        for use in other_uses:
            use.operation.operands[use.index] = overall


def _combine_parts(found: Accumulation, temps: list[SSAValue], splits: int) -> None:
    builder = Builder.before(found.loop)
    for result, total, kind, temp in zip(found.loop.res, found.loop.iter_args, found.kinds, temps):
        dtype, extents, one = dtype_of(result), extents_of(result), builder.constant(1)
        fill = builder.constant(tile.identity_of(kind, dtype), dtype)
        if splits <= tunables.MOST_UNROLLED_PARTS:
            place = _place_in_part(builder, found, result, 0)
            for share in range(splits):
                indices = [tile.Index(builder.constant(share), one), *place]
                part = builder.add(tile.LoadOp(temp, indices, fill, result.type)).result
                total = builder.map(kind, total, part)
        else:
            indices = [tile.Index(builder.constant(0), one, 0), *_place_in_part(builder, found, result, 1)]
            parts = builder.add(tile.LoadOp(temp, indices, fill, value_type(dtype, [splits, *extents])))
            reduced = builder.add(tile.ReduceOp(kind, parts.result, 0)).result
            total = builder.map(kind, total, builder.view(reduced, range(1, 1 + len(extents))))
        result.replace_all_uses_with(total)
    erase(found.loop)
