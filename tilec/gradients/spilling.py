"""Values that an earlier stage of the backward kernel writes to a temp.

A new nest may repeat work that the forward did once: `dy * gelu'(h)` would be computed for every tile of K.
Such a value is *spilled*, by one more site. So is one that a whole axis cannot be cut through.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilec.abi.sizes import Size
from tilec.gradients import building as b
from tilec.gradients.costs import HEAVY, is_long
from tilec.gradients.graph import Access, Extent, Level, Node, Scope, Source, in_order, level_of, reachable
from tilec.gradients.keeping import Keeper
from tilec.gradients.layouts import layout_of
from tilec.gradients.positions import length, value_of
from tilec.gradients.products import Product
from tilec.gradients.reverse import Site, composed
from tilec.gradients.rewriting import Image, Rewriter
from tilec.gradients.sections import Section
from tilec.gradients.totals import Job, Total


class Nest(NamedTuple):
    levels: Scope
    depth: int  # of the grid, whose every iteration computes all that it needs
    moving: Mapping[Level, set[Level]] = {}  # the levels that move with others

    def around(self, node: Node) -> set[Level]:
        """The levels in whose every trip it is computed."""
        own = {*node.levels, *(x for level in node.levels for x in self.moving.get(level, ()))}
        return set(self.levels[: max([self.depth, *(i + 1 for i, x in enumerate(self.levels) if x in own)])])


class _Uncuttable(Exception):
    pass


class Spiller:
    """For one stage. `place` gives the jobs of a site, which is the node's own if one is given."""

    def __init__(self, keeper: Keeper, place: Callable[[Sequence[Site], Node | None], list[Job]]) -> None:
        self._keeper, self._place = keeper, place
        self._spills: dict[Node, Node | None] = {}
        self._sections: dict[tuple[Size, int], Section] = {}
        self.originals: dict[Node, Node] = {}  # by their loads

    def cut(self, gradient: Product, new: Nest, old: Nest, but: Node | None) -> Product:
        """With loads for what is spilled."""
        nodes = reachable(gradient.nodes)
        has_products, rank = any(x.kind == "dot" for x in nodes), max(map(b.rank_of, nodes), default=0)

        def replace(node: Node) -> Node | None:
            if node is but or node.kind in ("view", "broadcast", "scan", "fold", "sort", "carried"):
                return None
            if node in self._spills or (node.kind == "loop" and any(map(self._is_too_long, node.extents))):
                return self.spilled(node)
            is_repeated = new.around(node) - node.levels - old.around(node)
            if is_repeated and _is_work(node, has_products or b.rank_of(node) == rank):
                return self.spilled(node)
            return None

        kept = {level: Image.of(level) for level in new.levels}  # whatever their bounds are made of
        return gradient.map(Rewriter(replace, kept).node)

    def spilled(self, node: Node) -> Node | None:
        """Its load, unless it depends on the tiles' sizes or on a bound from data."""
        if node not in self._spills:
            scope = in_order(node.levels)
            layout = layout_of(scope, node.extents, [node], self._keeper.writes)
            self._spills[node] = None
            if layout and not layout.pins and node.dtype.is_float and node.dtype.bits >= 8:
                buffer = layout.buffer(b.without_views(b.uncast(node)).name or "part", node.dtype)
                site = Site(buffer, scope, layout.access, Product((node,)), node.location)
                Total(buffer).add(lambda: self._place([site], node))
                load = self._spills[node] = b.load(buffer, layout.access)
                self.originals[load] = node
        return self._spills[node]

    def scatter(self, like: Node, scope: Scope, gradient: Product, access: Access) -> Node | None:
        """A tile of zeros with the gradient added at some places, by way of a temp."""
        nodes = [*gradient.nodes, *access.nodes, like]
        if any(x.kind == "carried" and x.detail[0].descends for x in reachable(nodes)):
            return None
        layout = layout_of(scope, like.extents, [*nodes, b.index(like, access)], self._keeper.writes)
        if layout is None:
            return None
        buffer = layout.buffer(f"d{like.name or 'tile'}", like.dtype.wide)
        site = Site(buffer, scope, composed(layout.access, access), gradient, like.location)
        Total(buffer).add(lambda: self._place([site], None))
        return b.load(buffer, layout.access)

    def _is_too_long(self, extent: Extent) -> bool:
        """For an accumulator."""
        return is_long(extent) and extent not in self._keeper.stage.carried_extents

    def with_axes_cut(self, site: Site) -> Site:
        """A whole axis that is too long to be summed into becomes a level of tiles."""
        for axis, extent in enumerate(site.access.extents):
            if self._is_too_long(extent) and not any(x.start.varies_along(axis) for x in site.access.indices):
                section = self._section(length(extent), axis)
                try:
                    gradient = site.gradient.map(lambda x, axis=axis, section=section: section.of(x, axis))
                except _Uncuttable:
                    continue
                assert isinstance(section.extent, Level)
                scope = (*site.scope, section.extent)
                site = site._replace(scope=scope, access=section.access(site.access, axis), gradient=gradient)
        return site

    def _section(self, size: Size, axis: int) -> Section:
        def blocked(section: Section, node: Node, axis: int) -> Node:
            if (spilled := self.spilled(node)) is None:
                raise _Uncuttable
            return section.of(spilled, axis)

        if (size, axis) not in self._sections:
            name = str(size).lower() if str(size).isidentifier() else "part"
            level = level_of(Source(name, is_tiles=True), b.constant(0), value_of(size))
            self._sections[size, axis] = Section(level.start, level, blocked)
        return self._sections[size, axis]


def _is_work(node: Node, counts_arithmetic: bool) -> bool:
    """More than loads, conversions and positions."""
    nodes = reachable([node], lambda x: x.kind not in ("start", "stop", "number"))
    if any(x.kind in HEAVY for x in nodes):
        return True
    is_loaded = any(x.kind == "load" and x.extents and x.dtype.is_float for x in nodes)
    arithmetic = (x for x in nodes if b.is_map(x) and x.kind not in ("cast", "broadcast"))
    is_computed = any(x.extents and x.dtype.is_float for x in arithmetic)
    return counts_arithmetic and node.dtype.is_float and is_loaded and is_computed
