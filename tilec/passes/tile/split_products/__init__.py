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
`ranges.py` says for which numbers all that holds. For any others, infinities and NaN among them, FMAs run.

A whole tensor is split once, into temps, so an operand may be any load of it: transposed, masked or gathered.
A computed operand is split in registers, as is one of little reuse. If it turns out unfit,
the FMAs do the whole stage again.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import Slice, has_effect, written_tensors
from tilec.cost import split_products
from tilec.cost.split_products import Sources
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of
from tilec.passes.rewriting import add_if, erase, kernels_in, maker, move, ops_in, remove_dead_code, replace
from tilec.passes.tile.simplify import simplify
from tilec.passes.tile.split_products.parts import SplitTensors, parts_of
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
            if any([self._try(stage) for stage in tile.stages_in(kernel)]):
                simplify(kernel)

    def _try(self, stage: tile.StageOp) -> bool:
        dots = ops_in(stage, tile.DotOp)
        if not dots or any(dtype_of(dot.a) is not dtypes.f32 for dot in dots):
            return False
        estimate, may_run_twice = split_products.Estimate(stage), _can_run_twice(stage)
        pairs = estimate.sources(may_run_twice)
        is_possible = estimate.is_possible and (may_run_twice or not any(None in pair for pair in pairs))
        return is_possible and (self.always or estimate.pays(pairs)) and _split(stage, pairs)


def _can_run_twice(stage: tile.StageOp) -> bool:
    """Whether a second run overwrites all that a first one did, whatever the products were in that."""
    effects = [op for op in stage.walk() if has_effect(op) and not isinstance(op, tile.RangeOp)]
    stores = [op for op in effects if isinstance(op, tile.StoreOp)]
    if stores != effects or written_tensors(stage) & {load.base for load in ops_in(stage, tile.LoadOp)}:
        return False
    control = Slice(op for op in stage.walk() if isinstance(op, scf.ForOp | scf.IfOp | scf.WhileOp))
    control.extend(values=(x for op in stores for x in op.operands if x is not op.value))
    return not any(isinstance(op, tile.DotOp) for op in control.ops)


def _split(stage: tile.StageOp, pairs: list[Sources]) -> bool:
    kernel = tile.kernel_of(stage)
    tensors = SplitTensors(stage, list(dict.fromkeys(x for pair in pairs for x in pair if x is not None)))
    quick = Builder.before(stage).add(stage.clone())
    for dot, sources in zip(ops_in(quick, tile.DotOp), pairs):
        _multiply_parts(dot, sources, tensors)
    remove_dead_code(quick)
    if not split_products.fits(quick, Bounds(kernel)):
        erase(quick)
        tensors.withdraw()
        return False
    _give_axes_new_names(stage)
    stage.stands_by, stage.hints = UnitAttr(), None  # they go with the stage that usually runs
    host, loaded = Builder.before(quick), [(a, b) for a, b in pairs if a is not None and b is not None]
    tensors.fill(host)
    is_safe = host.all_of([tensors.has_room(host), *tensors.ranges.tests(host, dict.fromkeys(loaded))])
    assert is_safe is not None
    _branch(is_safe, quick, runs_if=True)
    if loaded != pairs:
        host = Builder.before(stage)
        is_safe = host.map("and", is_safe, tensors.ranges.all_were_fit(host))
    _branch(is_safe, stage, runs_if=False)
    tensors.withdraw()
    return True


def _branch(condition: SSAValue, stage: tile.StageOp, runs_if: bool) -> None:
    _, then, otherwise = add_if(Builder.before(stage), condition)
    move(stage, then if runs_if else otherwise)
    for side in (then, otherwise):
        side.add(scf.YieldOp())


def _give_axes_new_names(stage: tile.StageOp) -> None:
    names, ops = (
        AxisNames(tile.kernel_of(stage)),
        (*ops_in(stage, tile.CountOp), *ops_in(stage, tile.RangeOp)),
    )
    axes = dict.fromkeys(op.axis.data for op in ops)
    rename_axes(stage, {axis: names.new(f"{axis.name}_", 2, axis.size) for axis in axes})


def _multiply_parts(dot: tile.DotOp, sources: Sources, tensors: SplitTensors) -> None:
    def parts(operand: SSAValue, source: SSAValue | None, partner: SSAValue | None) -> list[SSAValue]:
        builder = Builder.after_definition(operand)
        if isinstance(view := operand.owner, tile.ViewOp):
            return [builder.view(part, view.axes.data) for part in parts(view.source, source, partner)]
        if source is not None:
            return tensors.load(builder, maker(operand, tile.LoadOp))
        tensors.ranges.watch(builder, operand, partner)
        return parts_of(builder, operand)

    lefts, rights = parts(dot.a, *sources), parts(dot.b, *sources[::-1])
    builder, step = Builder.before(dot), None
    for left, right in _PAIRS:
        product = builder.add(tile.DotOp(lefts[left], rights[right], step))
        product.promoted, step = UnitAttr(), product.result
    assert step is not None
    replace(dot, [step if dot.addend is None else builder.map("add", dot.addend, step)])
