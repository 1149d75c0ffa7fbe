"""Writes what the variant knows into the kernel, where the analyses find it.

    func.func @f(%x: !tile.tensor<f16["N"]>, %N: i64)
becomes
    func.func @f(%x: !tile.tensor<f16["N"] unit 0 align 16 mappable>, %N: i64) {
      %0 = tile.assume %N low=2049 high=4096 divisor=16 : i64

The variant comes as the kernel's attribute `variant`. Without one, as in `tilec opt`, tensors are
row-major and aligned, and sizes large multiples of 16, or up to 128 where a tile spans them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from immutabledict import immutabledict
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
from tilec.dialects.syntax import TableAttr
from tilec.dialects.types import TensorType, extents_of, retype, tensor_of
from tilec.passes.rewriting import erase, kernels_in, ops_in

CHOICE = "choice_"  # with a stage's number, the kernel's attribute for what tuning chose


def attach_variant(kernel: func.FuncOp, variant: Variant) -> None:
    table = {"check": int(variant.check)}
    for name, size in variant.sizes:
        table |= {f"{name}.low": size.low, f"{name}.high": size.high, f"{name}.divisor": size.divisor}
    for name, tensor in variant.tensors:
        unit = -1 if tensor.unit_axis is None else tensor.unit_axis
        table |= {
            f"{name}.unit": unit,
            f"{name}.align": tensor.alignment,
            f"{name}.mappable": int(tensor.mappable),
        }
    kernel.attributes["variant"] = TableAttr(immutabledict(table))
    kernel.attributes["target"] = StringAttr(variant.target)
    for number, choice in variant.choices:
        kernel.attributes[f"{CHOICE}{number}"] = TableAttr(immutabledict(choice))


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
    return Variant(target.data if isinstance(target, StringAttr) else "sm_90a", tuple(tensors), tuple(sizes))


@dataclass(frozen=True)
class Specialize(ModulePass):
    name = "specialize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            if "variant" not in kernel.attributes:
                attach_variant(kernel, _plain_variant(kernel))
            table = kernel.attributes.pop("variant")
            assert isinstance(table, TableAttr)
            _refine_arguments(kernel, table.data)
            _refine_temps(kernel)
            if not table.data["check"]:
                for assertion in ops_in(kernel, tile.AssertOp):
                    erase(assertion)


def _refine_arguments(kernel: func.FuncOp, table: immutabledict[str, int]) -> None:
    builder = Builder(kernel.body.block, kernel.body.block.first_op, kernel.location)
    for name, argument in zip(tile.argument_names(kernel), kernel.args):
        if f"{name}.unit" in table:
            unit = table[f"{name}.unit"]
            known = TensorClass(
                None if unit < 0 else unit, table[f"{name}.align"], bool(table[f"{name}.mappable"])
            )
            retype(argument, TensorType(replace(tensor_of(argument), known=known)))
        elif f"{name}.low" in table:
            facts = (table[f"{name}.{fact}"] for fact in ("low", "high", "divisor"))
            assume = builder.add(tile.AssumeOp(argument, *facts))
            argument.replace_all_uses_with(assume.result)
            assume.operands = [argument]
            assume.result.name_hint = argument.name_hint
    kernel.update_function_type()


def _refine_temps(kernel: func.FuncOp) -> None:
    bounds, symbols = Bounds(kernel), tile.symbols_of(kernel)
    for temp in ops_in(kernel, tile.TempOp):
        tensor = tensor_of(temp.result)
        if tensor.shape:
            never_empty = all(bounds.of_size(size, symbols).low > 0 for size in tensor.shape)
            known = TensorClass(len(tensor.shape) - 1, TEMP_ROW_ALIGNMENT, never_empty)
            retype(temp.result, TensorType(replace(tensor, known=known)))
