"""Rewrites that are right on small whole numbers, and wrong on other floats.

Each takes an elementwise operation and a builder before it, and gives what replaces it, or None.
"""

import math

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, extents_of
from tilec.passes.rewriting import ops_in, replace
from tilec.passes.tile.fuse_stages import FuseStages


def plant(monkeypatch, rewrite):
    """Makes `fuse-stages` apply it first."""
    fuse = FuseStages.apply

    def apply(self, context, module):
        for op in list(ops_in(module, tile.MapOp)):
            if dtype_of(op.result).is_float and (value := rewrite(op, Builder.before(op))):
                replace(op, [value])
        fuse(self, context, module)

    monkeypatch.setattr(FuseStages, "apply", apply)


def quotient_by_reciprocal(op, b):
    return b.map("mul", op.of[0], b.map("div", 1, op.of[1])) if op.kind.data == "div" else None


def one_of_two_products_fused(op, b):
    if op.kind.data == "sub" and all(tile.operands_of(x, "mul") for x in op.of):
        return b.map("fma", *tile.operands_of(op.of[0], "mul"), b.map("neg", op.of[1]))
    return None


def scale_fused_into_the_shift(op, b):
    """`exp(s * scale - top)` is then not 1 at the maximum."""
    difference = tile.operands_of(op.of[0], "sub") if op.kind.data in ("exp", "exp2") else ()
    if difference and (factors := tile.operands_of(difference[0], "mul")):
        return b.map(op.kind.data, b.map("fma", *factors, b.map("neg", difference[1])))
    return None


def maximum_with_a_finite_floor(op, b):
    """As a running maximum that starts at -1e30 has."""
    if op.kind.data in ("exp", "exp2") and (difference := tile.operands_of(op.of[0], "sub")):
        return b.map(op.kind.data, b.map("sub", difference[0], b.map("max", difference[1], -1e30)))
    return None


def factor_moved_into_a_sum(op, b):
    """`(total + sum(x)) * keep` and `sum(x) * keep`."""
    if op.kind.data != "mul" or extents_of(op.of[1]):
        return None
    *earlier, last = tile.operands_of(op.of[0], "add") or op.of[:1]
    view = last.owner if isinstance(last.owner, tile.ViewOp) else None
    total = view.source.owner if view else last.owner
    if not isinstance(total, tile.ReduceOp) or total.kind.data != "add":
        return None
    scaled = b.add(tile.ReduceOp("add", b.map("mul", total.source, op.of[1]), total.axis.data)).result
    scaled = b.add(tile.ViewOp(scaled, view.axes.data)).result if view else scaled
    return b.map("add", b.map("mul", earlier[0], op.of[1]), scaled) if earlier else scaled


def rounding_skipped(op, b):
    source = tile.operands_of(op.of[0], "cast") if op.kind.data == "cast" else ()
    return source[0] if source and source[0].type == op.result.type else None


def tf32_truncated(op, b):
    if op.kind.data != "cast" or (dtype_of(op.of[0]), dtype_of(op.result)) != (dtypes.f32, dtypes.tf32):
        return None
    if not any(isinstance(use.operation, tile.DotOp) for use in op.result.uses):
        return None
    bits = b.map("and", b.map("bitcast", op.of[0], dtype=dtypes.i32), -(1 << 13))
    return b.cast(b.map("bitcast", bits, dtype=dtypes.f32), dtypes.tf32)


def finite_mask(op, b):
    if op.kind.data == "select" and tile.constant_of(op.of[2]) == -math.inf:
        return b.map("select", *op.of[:2], -1e30)
    return None
