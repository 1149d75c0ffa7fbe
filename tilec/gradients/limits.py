"""Masks for the trips that a new nest has and the forward did not."""

from __future__ import annotations

from collections.abc import Sequence

from tilec.gradients import building as b
from tilec.gradients.graph import Extent, Node
from tilec.gradients.owners import Limit
from tilec.gradients.positions import is_at_most, own_level, value_of
from tilec.gradients.products import Product


def limited(gradient: Product, limit: Limit, extents: Sequence[Extent]) -> Product:
    """0 beyond the limit. A product gets the mask on an operand, so that it can still accumulate in place."""
    level, bound, is_high = limit
    if (
        not gradient.masks
        and any(_vanishes(x, limit) for x in gradient.factors)
        and all(map(is_finite, gradient.factors))
    ):
        return gradient

    def mask(extents: Sequence[Extent], axis: int) -> Node:
        position = b.position(b.at(level.start, axis), extents)
        return b.apply("lt" if is_high else "ge", position, value_of(bound))

    axis = extents.index(level) if level.is_tiles else -1
    varying = [x for x in gradient.nodes if level in x.levels]
    if level.is_tiles and len(varying) == 1 and varying[0].kind == "dot" and axis >= len(extents) - 2:
        product, side = varying[0], axis - len(extents) + 2
        operand = product.operands[side]
        masked = b.cast(b.select(mask(operand.extents, axis), b.uncast(operand), 0), operand.dtype)
        if level not in product.operands[1 - side].levels:
            return gradient.map(
                lambda x: b.dot(*b.with_item(product.operands, side, masked)) if x is product else x
            )
    return gradient.where(mask(extents, axis))


def is_finite(node: Node) -> bool:
    """As far as the tensors are."""
    if node.kind in ("view", "cast", "broadcast", "dot", "mul", "add", "sub", "reduce", "loop"):
        return all(map(is_finite, node.operands))
    return node.kind in ("load", "constant", "argument")


def _vanishes(node: Node, limit: Limit) -> bool:
    """Whether it is 0 beyond the limit, as a load is beyond its tensor."""
    if node.kind == "load":
        ends = zip(node.access.indices, node.detail[0].shape)
        sizes = [size for where, size in ends if own_level(where, node.extents) is limit.level]
        is_outside = any(
            is_at_most(x, limit.bound) if limit.is_high else is_at_most(limit.bound, 0) for x in sizes
        )
        return is_outside and node.operands[0].number == 0
    if node.kind in ("view", "cast", "broadcast", "dot", "mul", "reduce", "loop"):
        return any(_vanishes(x, limit) for x in node.operands)
    return False
