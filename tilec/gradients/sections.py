"""A part of a tile along one axis, computed from the same part of what the tile is made of."""

from __future__ import annotations

from collections.abc import Callable

from tilec.gradients import building as b
from tilec.gradients.graph import Access, Extent, Index, Node, make
from tilec.gradients.rewriting import remade


class Section:
    """The positions from `offset` on, as many as `extent`.

    `blocked` gives the part of a tile whose positions depend on each other, along an axis. With `is_cheap` it
    also gets every product and reduction, which would otherwise be computed again.
    """

    def __init__(
        self,
        offset: Node,
        extent: Extent,
        blocked: Callable[[Section, Node, int], Node],
        is_cheap: bool = False,
    ) -> None:
        self.offset, self.extent, self._blocked, self._is_cheap = offset, extent, blocked, is_cheap
        self._done: dict[tuple[Node, int], Node] = {}

    def of(self, node: Node, axis: int) -> Node:
        if not node.varies_along(axis):
            return node
        if (node, axis) not in self._done:
            result = self._done[node, axis] = self._of(node, axis) or self._blocked(self, node, axis)
            result.name = result.name or node.name
        return self._done[node, axis]

    def access(self, access: Access, axis: int) -> Access:
        indices = [
            Index(
                b.add(self.of(x.start, axis), b.mul(self.offset, x.step) if x.axis == axis else 0),
                x.step,
                x.axis,
            )
            for x in access.indices
        ]
        return Access(
            tuple(indices), b.with_item(access.extents, axis, self.extent), self.of(access.mask, axis)
        )

    def _of(self, node: Node, axis: int) -> Node | None:
        extents, rank = b.with_item(node.extents, axis, self.extent), len(node.extents)
        match node.kind:
            case "iota":
                return b.add(b.cast(self.offset, node.dtype), b.iota(extents, axis, node.dtype))
            case "view":
                return b.view(self.of(node.operands[0], node.detail[axis]), node.detail)
            case "load":
                return b.load(node.detail[0], self.access(node.access, axis), self.of(node.operands[0], axis))
            case _ if b.is_map(node) or node.kind in ("constant", "frozen"):
                return remade(node, tuple([self.of(x, axis) for x in node.operands]), extents)
            case _ if self._is_cheap:
                return None
            case "index":
                return self._index(node, axis)
            case "dot":
                left, right = node.operands
                return b.dot(
                    left if axis == rank - 1 else self.of(left, axis),
                    right if axis == rank - 2 else self.of(right, axis),
                )
            case "reduce":
                return b.reduce(node.detail[1], self.of(node.operands[0], axis), node.detail[0])
            case "loop":
                return b.over(node.detail[0], self.of(node.operands[0], axis), node.detail[1])
            case "item" if node.operands[0].detail[0] != axis:
                return make("item", [self.of(node.operands[0], axis)], node.detail, node.dtype, extents)
            case "scan" | "fold" | "sort":
                return make(
                    node.kind, [self.of(x, axis) for x in node.operands], node.detail, node.dtype, extents
                )
            case _:
                return None

    def _index(self, node: Node, axis: int) -> Node | None:
        base, access, fill = node.operands[-1], node.access, self.of(node.operands[0], axis)
        own = [i for i, where in enumerate(access.indices) if where.axis == axis]
        if not own:
            return b.index(base, self.access(access, axis), fill)
        if own[1:] or access.indices[own[0]] != b.at(0, axis) or base.extents[own[0]] != node.extents[axis]:
            return None
        part = self.access(access, axis)
        indices = b.with_item(part.indices, own[0], b.at(0, axis))
        return b.index(self.of(base, own[0]), part._replace(indices=indices), fill, node.detail[0])
