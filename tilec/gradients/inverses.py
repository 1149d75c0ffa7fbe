"""A substitution that starts from the identity inverts a matrix, so its gradient needs no loop.

    for r: x[r, :] -= a[r, :] @ x          ─►          x = (1 + a)⁻¹,  da = -x.T @ dx @ x.T

That holds if each row takes only from the rows before it, which the masks of `a` must show.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilec import dtypes
from tilec.dtypes import DType
from tilec.gradients import building as b
from tilec.gradients.costs import is_long
from tilec.gradients.graph import Level, Node, interned
from tilec.gradients.products import ONE, Product

_FUNCTIONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
}


class Inverse(NamedTuple):
    """Of `1 - sign * matrix`, in which only the rows that the level counts are not taken for 0."""

    matrix: Node
    sign: int
    level: Level

    def gradient(self, given: Product, inverse: Node, dtype: DType) -> Product:
        """That of the matrix, by products in this type."""
        inner, outer = given.split(lambda x: bool(x.extents))
        turned = b.transposed(b.cast(inverse, dtype))
        product = b.dot(turned, b.cast(b.dot(inner.value(dtype, inverse.extents), turned), dtype))
        rows = b.iota(inverse.extents, 0)
        first, stop = self.level.low.number or 0, self.level.high.number
        masks = [b.apply("ge", rows, first)] if first > 1 else []  # row 0 has no element that counts
        masks += [b.apply("lt", rows, self.level.high)] if stop != inverse.extents[0] else []
        return (outer * (ONE * product) * self.sign).where(*masks)


def inverse_in(node: Node) -> Inverse | None:
    return interned(("inverse", node), lambda: _inverse_in(node)) if node.kind == "final" else None


def _inverse_in(final: Node) -> Inverse | None:
    loop, i = final.detail
    level, variable, update, size = loop.level, loop.carried[i], loop.following[i], final.extents[:1]
    if level.is_tiles or loop.descends or loop.condition or None in (level.low.number, level.high.number):
        return None
    if final.extents != size * 2 or not isinstance(size[0], int) or is_long(size[0]):
        return None
    if update.kind != "select" or update.operands[2] is not variable or not final.dtype.is_float:
        return None
    test, change = update.operands[0], update.operands[1]
    if test.kind != "eq" or level.start not in test.operands:
        return None
    rows, axes = test.operands[test.operands[0] is level.start], (0, 1)
    if change.kind == "view" and change.detail == (-1, 0):  # as `x[r, :] -= …` has it
        change, axes = change.operands[0], (-1, 0)
    if change.kind not in ("add", "sub") or not all(x.extents for x in change.operands):
        return None

    def row_of(matrix: Node) -> Node:
        return b.index(matrix, b.elements([b.at(level.start), b.at(0, 0)], size))

    old, total = (b.view(x, axes) for x in change.operands)
    if old not in (variable, b.view(row_of(variable), (-1, 0))):
        return None
    if total.kind != "reduce" or total.detail != (0, "add"):
        return None
    if (terms := total.operands[0]).kind != "mul" or variable not in terms.operands:
        return None
    column = terms.operands[terms.operands[0] is variable]
    if (row := b.without_views(column)).kind != "index" or (matrix := row.operands[-1]).extents != size * 2:
        return None
    if column is not b.view(row_of(matrix), (0, -1)) or level in matrix.levels:
        return None
    is_identity = np.all(_elements(loop.initial[i]) == np.eye(size[0]))
    is_lower = np.all(np.triu(_elements(matrix)) == 0)
    are_rows = np.all(_elements(rows) == np.arange(size[0])[:, None])
    sign = 1 if change.kind == "add" else -1
    return Inverse(matrix, sign, level) if is_identity and is_lower and are_rows else None


def _elements(node: Node) -> NDArray[np.float64]:
    """As far as they follow from positions and constants; NaN for the others."""
    shape = [extent if isinstance(extent, int) else 1 for extent in node.extents]
    is_constant = shape == list(node.extents)
    return interned(
        ("elements", node),
        lambda: np.broadcast_to(np.asarray(_evaluated(node, shape) if is_constant else np.nan, float), shape),
    )


def _evaluated(node: Node, shape: list[int]) -> object:
    if node.number is not None:
        return node.number
    if node.kind == "iota":
        return np.arange(shape[node.detail]).reshape(shape)
    if node.kind not in ("view", "broadcast", "cast", "select", *_FUNCTIONS):
        return np.nan
    first, *others = operands = [_elements(x) for x in node.operands]
    if node.kind == "view":
        kept = [axis for axis in node.detail if axis >= 0]
        return np.moveaxis(first, kept, range(len(kept))).reshape(shape)
    if node.kind == "select":
        return np.where(np.isnan(first), np.nan, np.where(first == 0, others[1], others[0]))
    if node.kind == "broadcast":
        return first
    result = first if node.kind == "cast" else _FUNCTIONS[node.kind](*operands)
    is_exact = (result == 0) | (result == 1)
    if node.dtype in (dtypes.i32, dtypes.i64):
        is_exact |= (result == np.round(result)) & (abs(result) < 1 << 31)
    known = np.where(is_exact & ~np.isnan(sum(operands)), result, np.nan)
    return np.where((first == 0) | (others[0] == 0), 0, known) if node.kind == "mul" else known
