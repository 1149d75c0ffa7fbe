"""Writes what the variant knows into the kernel, where the analyses find it.

    func.func @f(%x: !tile.tensor<f16["N"]>, %N: i64)
becomes
    func.func @f(%x: !tile.tensor<f16["N"] unit 0 align 16 mappable>, %N: i64) {
      %0 = tile.assume %N low=2049 high=4096 divisor=16 : i64

The variant comes as the kernel's attribute `variant`. Without one, as in `tilec opt`, tensors are
row-major and aligned, and sizes large multiples of 16, or up to 128 where a tile spans them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, i64
from xdsl.passes import ModulePass

from tilec.abi.plan import TEMP_ROW_ALIGNMENT
from tilec.abi.sizes import Size
from tilec.abi.variant import NARROW_LIMIT, SizeClass, TensorClass, Variant
from tilec.analysis.bounds import Bounds
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.decisions import Retry, Search, SearchAttr, VariantAttr, variant_of
from tilec.dialects.forms import Form
from tilec.dialects.types import TensorType, extents_of, retype, tensor_of
from tilec.hardware.targets import DEFAULT_TARGET
from tilec.passes.rewriting import erase, kernels_in, ops_in


def attach_variant(kernel: func.FuncOp, variant: Variant, retries: Sequence[Retry] = ()) -> None:
    search = Search(variant.choices, variant.picked, tuple(retries), variant.portable_clusters)
    variant = replace(variant, choices=(), picked=(), fused="", portable_clusters=False)
    kernel.attributes["variant"] = VariantAttr(variant)
    kernel.attributes["target"] = StringAttr(variant.target)
    if search != Search():
        kernel.attributes["search"] = SearchAttr(search)


def _plain_variant(kernel: func.FuncOp) -> Variant:
    extents = {extent for op in kernel.walk() for result in op.results for extent in extents_of(result)}
    spanned = {name for extent in extents if isinstance(extent, Size) for name in extent.symbols}
    tensors, sizes = [], []
    for name, argument in zip(tile.argument_names(kernel), kernel.args):
        if isinstance(argument.type, TensorType) and (rank := len(argument.type.data.shape)):
            tensors.append((name, TensorClass(rank - 1, 16, mappable=True)))
        elif argument.type == i64:
            sizes.append(
                (name, SizeClass(65, 128, 16) if name in spanned else SizeClass(1025, NARROW_LIMIT, 16))
            )
    target = kernel.attributes.get("target")
    return Variant(
        target.data if isinstance(target, StringAttr) else DEFAULT_TARGET, tuple(tensors), tuple(sizes)
    )


class Specialize(ModulePass):
    name = "specialize"
    needs = Form.WRITTEN
    leaves = Form.SPECIALIZED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            variant = variant_of(kernel) or _plain_variant(kernel)
            kernel.attributes.pop("variant", None)
            kernel.attributes["target"] = StringAttr(variant.target)
            _refine_arguments(kernel, variant)
            refine_temps(kernel)
            if not variant.check:
                for assertion in ops_in(kernel, tile.AssertOp):
                    erase(assertion)


def _refine_arguments(kernel: func.FuncOp, variant: Variant) -> None:
    builder = Builder(kernel.body.block, kernel.body.block.first_op, kernel.location)
    tensors, sizes = dict(variant.tensors), dict(variant.sizes)
    for name, argument in zip(tile.argument_names(kernel), kernel.args):
        if name in tensors:
            retype(argument, TensorType(replace(tensor_of(argument), known=tensors[name])))
        elif size := sizes.get(name):
            assume = builder.add(tile.AssumeOp(argument, size.low, size.high, size.divisor))
            argument.replace_all_uses_with(assume.result)
            assume.operands = [argument]
            assume.result.name_hint = argument.name_hint
    kernel.update_function_type()


def refine_temps(kernel: func.FuncOp) -> None:
    bounds, symbols = Bounds(kernel), tile.symbols_of(kernel)
    for temp in ops_in(kernel, tile.TempOp):
        tensor = tensor_of(temp.result)
        if tensor.shape:
            never_empty = all(bounds.of_size(size, symbols).low > 0 for size in tensor.shape)
            known = TensorClass(len(tensor.shape) - 1, TEMP_ROW_ALIGNMENT, never_empty)
            retype(temp.result, TensorType(replace(tensor, known=known)))
