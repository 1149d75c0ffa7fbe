"""Runs products of f32 on the tensor cores, as six of bf16 (BF16x6), where that is quicker and as exact.

                                        tile.stage { %a0, %a1, %a2 = the parts of %a; note its range }
    tile.stage {                        tile.stage { likewise for %b }
      %new = tile.dot %a, %b            scf.if the ranges are safe {
             addend(%acc)        ─►       tile.stage {
    }                                       %step = a2 @ b0 + a0 @ b2 + a1 @ b1 + a1 @ b0 + a0 @ b1 + a0 @ b0
                                            %new = tile.map add(%acc, %step)
                                          }
                                        } else { the stage as it was }

Three bf16 hold an f32 exactly, and the three products that are left out come to an ulp of their term at most.
Tensor cores truncate as they add, so the small products come first, and the long sum is carried outside them.
`parts.py` says for which numbers all that holds. For any others, infinities and NaN among them, FMAs run.

A whole tensor is split once, into temps, so an operand may be any load of it: transposed, masked or gathered.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import without_views, written_tensors
from tilec.cost import split_products
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of, extents_of, is_tile, value_type
from tilec.passes.rewriting import (
    add_if,
    erase,
    kernels_in,
    maker,
    move,
    ops_in,
    remove_dead_code,
    replace,
    target_of,
)
from tilec.passes.tile.simplify import simplify
from tilec.passes.tile.split_products.parts import Parts, Splitter
from tilec.passes.tile.strip_mining import AxisNames, rename_axes

_PAIRS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))  # of the left and the right parts, smallest first


@dataclass(frozen=True)
class SplitProducts(ModulePass):
    name = "split-products"
    needs = Form.STREAMED

    always: bool = False
    """Splits even products that are too small to gain from it."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            if any([self._split(stage) for stage in tile.stages_in(kernel)]):
                simplify(kernel)

    def _split(self, stage: tile.StageOp) -> bool:
        pairs = [(_tensor_of(dot.a, stage), _tensor_of(dot.b, stage)) for dot in ops_in(stage, tile.DotOp)]
        loaded = [(a, b) for a, b in pairs if a is not None and b is not None]
        if not pairs or loaded != pairs or dtypes.bf16 not in target_of(stage).mma_types:
            return False
        tensors, kernel = list(dict.fromkeys(x for pair in loaded for x in pair)), tile.kernel_of(stage)
        if not split_products.has_long_sums(stage, bounds := Bounds(kernel)):
            return False
        if not (self.always or split_products.pays(stage, tensors, bounds)):
            return False
        splitter, quick = Splitter(stage, tensors), Builder.before(stage).add(stage.clone())
        for dot in ops_in(quick, tile.DotOp):
            _multiply_parts(dot, splitter.parts)
        remove_dead_code(quick)
        if not split_products.fits(quick, Bounds(kernel)):
            erase(quick)
            splitter.withdraw()
            return False
        names, ranges = AxisNames(kernel), (*ops_in(stage, tile.CountOp), *ops_in(stage, tile.RangeOp))
        cut = dict.fromkeys(op.axis.data for op in ranges)
        rename_axes(stage, {axis: names.new(f"{axis.name}_", 2, axis.size) for axis in cut})
        host = Builder.before(quick)
        _, then, otherwise = add_if(host, splitter.run(host, loaded))
        for each, side in ((quick, then), (stage, otherwise)):
            move(each, side)
            side.add(scf.YieldOp())
        return True


def _tensor_of(operand: SSAValue, stage: tile.StageOp) -> SSAValue | None:
    """If the operand is f32, loaded as it is from a tensor that the stage leaves alone."""
    load = without_views(operand).owner
    if dtype_of(operand) is not dtypes.f32 or not isinstance(load, tile.LoadOp) or is_tile(load.base):
        return None
    is_plain = load.indices and tile.constant_of(load.value) == 0
    return load.base if is_plain and load.base not in written_tensors(stage) else None


def _multiply_parts(dot: tile.DotOp, parts: Mapping[SSAValue, Parts]) -> None:
    builder, step = Builder.before(dot), None
    lefts, rights = _parts_of(dot.a, parts), _parts_of(dot.b, parts)
    for left, right in _PAIRS:
        product = builder.add(tile.DotOp(lefts[left], rights[right], step))
        product.promoted, step = UnitAttr(), product.result
    assert step is not None
    replace(dot, [step if dot.addend is None else builder.map("add", dot.addend, step)])


def _parts_of(operand: SSAValue, parts: Mapping[SSAValue, Parts]) -> list[SSAValue]:
    builder = Builder.after_definition(operand)
    if isinstance(view := operand.owner, tile.ViewOp):
        return [builder.view(part, view.axes.data) for part in _parts_of(view.source, parts)]
    load = maker(operand, tile.LoadOp)
    zero, type = builder.constant(0, dtypes.bf16), value_type(dtypes.bf16, extents_of(operand))
    indices = [load.indices[axis] for axis in parts[load.base].order]
    return [
        builder.add(tile.LoadOp(x, indices, zero, type, load.mask)).result for x in parts[load.base].temps
    ]
