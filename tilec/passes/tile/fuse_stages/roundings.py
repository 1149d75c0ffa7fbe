"""Keeps the roundings of the stores that fusion removed, at the least cost.

    %h = tile.map cast(%acc) : bf16                          %h = tile.map cast(%acc) : bf16
    %s = tile.map add(cast(%h), cast(%bias)) : f32    ─►     %y = tile.map add(%h, %bias) : bf16
    %y = tile.map cast(%s) : bf16

The two agree bit for bit, since f32 has more than twice the digits, and the second takes one instruction for
two elements. That counts after a GEMM, where the tensor cores wait for the epilogue.
"""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, is_tile
from tilec.passes.rewriting import ops_in, replace
from tilec.passes.tile.expand_functions import expansion
from tilec.passes.tile.fuse_stages.forwarding import ROUNDED


def settle_roundings(stage: tile.StageOp, has_products: bool) -> None:
    """Also removes the marks that forwarding left."""
    marked = [op for op in ops_in(stage, tile.MapOp) if op.attributes.pop(ROUNDED, None) is not None]
    for op in marked:
        # `form-fmas` may merge `a * b` into a later sum unrounded, but not `fma(a, b, -0)`.
        if op.kind.data == "mul" and _is_added(op.result):
            replace(op, [Builder.before(op).map("fma", *op.of, -0.0)])
    for op in ops_in(stage, tile.MapOp) if marked and has_products else ():
        if terms := _narrow_terms(op):
            replace(op, [Builder.before(op).map("add", *terms)])


def _is_added(value: SSAValue) -> bool:
    def adds(user: Operation) -> bool:
        if body := expansion(user):
            return any(_is_added(inner) for inner, x in zip(body.args, user.operands) if x is value)
        kind = user.kind.data if isinstance(user, tile.MapOp | tile.ReduceOp) else None
        passes_on = isinstance(user, tile.ViewOp) or kind in ("broadcast", "neg")
        return kind in ("add", "sub") or (passes_on and _is_added(user.results[0]))

    return any(adds(use.operation) for use in value.uses)


def _narrow_terms(op: tile.MapOp) -> list[SSAValue]:
    """Of the sum of two 16-bit tiles that this rounds to their own type; none if it does something else."""
    dtype = dtype_of(op.result)
    if op.kind.data != "cast" or dtype not in (dtypes.f16, dtypes.bf16) or not op.of[0].has_one_use():
        return []
    terms = [term for wide in tile.operands_of(op.of[0], "add") for term in tile.operands_of(wide, "cast")]
    is_narrow = len(terms) == 2 and all(is_tile(term) and dtype_of(term) is dtype for term in terms)
    return terms if is_narrow and dtype_of(op.of[0]) is dtypes.f32 else []
