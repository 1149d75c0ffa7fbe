"""Replaces each function that the hardware lacks by the arithmetic that approximates it.

                                              %e = tile.map exp(neg(%x))
    %y = tile.map sigmoid(%x)          ─►     %y = tile.map div(%one, add(%one, %e)) {smooth}

The formulas are written in the language, in frontend/prelude.tile and frontend/elementary.tile. Until here a
function is one operation, which a pass can match and `ref` takes from NumPy.
The new operations are simplified. Inline PTX loses its meaning here, which is then dead code.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.dataflow import without_views
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of, extents_of
from tilec.frontend.lowering.prelude import expansion_of
from tilec.passes.rewriting import inline_combine, kernels_in, ops_in, replace
from tilec.passes.tile.simplify import simplify


class ExpandFunctions(ModulePass):
    name = "expand-functions"
    needs = Form.WRITTEN.up_to(Form.NATIVE)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            if expand_functions(kernel):
                simplify(kernel)


def expand_functions(root: Operation) -> bool:
    """Whether there were any."""
    functions = [(call, body) for call in root.walk() if (body := expansion(call))]
    for call, body in functions:
        builder = Builder.before(call)
        (result,) = inline_combine(builder, body, call.operands)
        replace(call, [builder.broadcast(result, extents_of(call.results[0]))])
    claims = [op for op in ops_in(root, tile.MapOp) if op.kind.data == "ptx"]
    for op in claims:
        op.kind, op.operands = StringAttr("asm"), op.of[:-1]
    return bool(functions or claims)


def expansion(op: Operation) -> Block | None:
    """What this pass will make of an operation, on scalars. None if it stays."""
    if isinstance(op, tile.MapOp) and tile.has_expansion(op.kind.data, dtype := dtype_of(op.of[-1])):
        is_short = op.kind.data == "remainder" and all(map(_is_in_the_range_of_f32, op.of))
        return expansion_of("short_remainder" if is_short else op.kind.data, dtype)
    return None


def _is_in_the_range_of_f32(value: SSAValue) -> bool:
    if (number := tile.constant_of(value)) is not None:
        return 2.0**-149 <= abs(number) < 2.0**128
    sources = tile.operands_of(without_views(value), "cast")
    return bool(sources) and dtype_of(sources[0]).bits <= 32
