"""Trips that each give one row of a gradient, by a matrix times a vector, make one product of matrices.

    for r: da[r, :] += m @ v          ─►          for r: vs[r, :] += v
                                                  da = vs @ m.T

That leaves the loop of a triangular solve's gradient as light as the solve's own.
"""

from __future__ import annotations

from tilec.gradients import building as b
from tilec.gradients.costs import is_long
from tilec.gradients.graph import Level, Node
from tilec.gradients.products import Product
from tilec.gradients.rewriting import on_tiles


def stacked(gradient: Product, level: Level) -> Product | None:
    """Its sum over the level, if it is of that form."""
    factors, masks = ([x for x in own if level in x.levels] for own in (gradient.factors, gradient.masks))
    if level.is_tiles or level.outer or len(factors) != 1 or len(masks) != 1 or masks[0].kind != "eq":
        return None
    (rows, counter), total = masks[0].operands, b.without_views(factors[0])
    if counter is not level.start or rows.kind != "iota" or rows.detail != 0 or len(rows.extents) != 2:
        return None
    if total.kind != "reduce" or total.detail != (1, "add") or factors[0] is not b.view(total, (-1, 0)):
        return None
    if (terms := total.operands[0]).kind != "mul" or any(map(is_long, (*terms.extents, *rows.extents))):
        return None
    vector, matrix = sorted(terms.operands, key=b.rank_of)
    if len(matrix.extents) != 2 or b.rank_of(matrix) != 2 or vector.extents != (1, matrix.extents[1]):
        return None
    vectors = b.over(level, b.select(masks[0], vector, 0))
    vectors.name = vectors.name or "rows"
    if (product := _times(vectors, matrix, level, rows)) is None:
        return None
    has_trip = b.all_of([b.apply("ge", rows, level.low), b.apply("lt", rows, level.high)])
    rest = gradient.split(lambda x: x in factors)[1]
    return (
        Product(rest.factors, tuple(x for x in rest.masks if x not in masks), rest.scale) * product
    ).where(has_trip)


def _times(vectors: Node, matrix: Node, level: Level, rows: Node) -> Node | None:
    """The matrix may take each of its rows from one of two, as the trip says."""
    if level not in matrix.levels:
        return b.dot(vectors, b.transposed(matrix))
    if matrix.kind != "select" or matrix.operands[0].varies_along(1):
        return None
    condition, *sides = matrix.operands
    products = [_times(vectors, b.broadcast(x, matrix.extents), level, rows) for x in sides]
    chosen, other, is_chosen = *products, _for_all_trips(condition, level, rows)
    return chosen and other and is_chosen and b.select(is_chosen, chosen, other)


def _for_all_trips(node: Node, level: Level, rows: Node) -> Node | None:
    """A column that changes with the trip, as a matrix with a row for each."""
    if node is level.start:
        return rows
    if level not in node.levels:
        return b.transposed(node)
    operands = [_for_all_trips(x, level, rows) for x in node.operands]
    if not b.is_map(node) or None in operands:
        return None
    return on_tiles(node, {x: y for x, y in zip(node.operands, operands) if y})
