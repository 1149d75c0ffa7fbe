"""From a stage's sites to writes with a nest each.

A new nest may repeat work that the forward did once: `dy * gelu'(h)` would be computed for every tile of K.
Such a value is *spilled*: an earlier stage writes it to a temp, as one more site.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tilec.abi.sizes import Size
from tilec.gradients import building as b
from tilec.gradients import sites
from tilec.gradients.costs import HEAVY, is_long
from tilec.gradients.graph import (
    Access,
    Extent,
    Level,
    Node,
    Scope,
    Source,
    in_order,
    level_of,
    reachable,
)
from tilec.gradients.keeping import Keeper
from tilec.gradients.layouts import layout_of
from tilec.gradients.owners import Limit, Plan, new_access, new_levels, plan_of
from tilec.gradients.positions import (
    covers,
    is_at_most,
    length,
    own_level,
    told_apart,
    value_of,
)
from tilec.gradients.products import ONE, Product
from tilec.gradients.reverse import Site, composed
from tilec.gradients.rewriting import Rewriter
from tilec.gradients.sections import Section
from tilec.gradients.totals import Job, Total


class _Unsplittable(Exception):
    pass


class _Planned(NamedTuple):
    site: Site
    plan: Plan
    old_scope: Scope  # before whole axes were cut


class Placer:
    """For one stage of the forward kernel."""

    def __init__(self, keeper: Keeper, unordered: bool) -> None:
        self._keeper, self._unordered = keeper, unordered
        self._spills: dict[Node, Node | None] = {}
        self._sections: dict[tuple[Size, int], Section] = {}

    def jobs(self, found: Sequence[Site], but: Node | None = None) -> list[Job]:
        planned = [self._planned(site, but) for site in sites.merged([sites.tidied(x) for x in found])]
        hosts = [self._host(x, planned) for x in planned]
        for own, host in zip(planned, hosts):  # first all that is spilled, since then every site reads it
            self._cut(own.site.gradient, host, but)
        return [self._job(own.site, host, but) for own, host in zip(planned, hosts)]

    def _planned(self, site: Site, but: Node | None) -> _Planned:
        old_scope = site.scope
        if not self._can_run_in_order(site):
            site = site._replace(gradient=site.gradient.map(self._keeper.taped.node))
        site = self._with_axes_cut(site, but)
        return _Planned(site, plan_of(sites.with_digits(site)[0], self._keeper.writes), old_scope)

    def _can_run_in_order(self, site: Site) -> bool:
        """Whether any loop's variables that it uses can be carried in the loop that sums it."""
        levels = {x.detail[0].level for x in reachable(site.gradient.nodes) if x.kind == "carried"}
        depth = min((site.scope.index(x) for x in levels if x in site.scope), default=len(site.scope))
        owners = {own_level(x, site.access.extents) for x in site.access.indices}
        named = {level for x in site.access.nodes for level in x.levels}
        return depth == len(site.scope) or (owners >= set(site.scope[:depth]) == named)

    def _is_too_long(self, extent: Extent) -> bool:
        """For an accumulator."""
        return is_long(extent) and extent not in self._keeper.stage.carried_extents

    def _with_axes_cut(self, site: Site, but: Node | None) -> Site:
        """A whole axis that is summed into becomes a level of tiles."""
        is_summed = len(told_apart(site.access, site.scope)) < len(site.scope)
        if not is_summed and not (but and but.kind == "loop"):
            return site
        for axis, extent in enumerate(site.access.extents):
            if self._is_too_long(extent) and not any(x.start.varies_along(axis) for x in site.access.indices):
                section = self._section(length(extent), axis)
                try:
                    gradient = site.gradient.map(lambda x, axis=axis, section=section: section.of(x, axis))
                except _Unsplittable:
                    continue
                assert isinstance(section.extent, Level)
                scope = (*site.scope, section.extent)
                site = site._replace(scope=scope, access=section.access(site.access, axis), gradient=gradient)
        return site

    def _section(self, size: Size, axis: int) -> Section:
        def blocked(section: Section, node: Node, axis: int) -> Node:
            if (spilled := self._spilled(node)) is None:
                raise _Unsplittable
            return section.of(spilled, axis)

        if (size, axis) not in self._sections:
            name = str(size).lower() if str(size).isidentifier() else "part"
            level = level_of(Source(name, is_tiles=True), b.constant(0), value_of(size))
            self._sections[size, axis] = Section(level.start, level, blocked)
        return self._sections[size, axis]

    def _host(self, own: _Planned, planned: Sequence[_Planned]) -> _Planned:
        """The site in whose nest this one runs: with `unordered`, one that has its products anyway."""
        if not self._unordered or not own.plan.summed or own.plan.kind != "store":
            return own

        def nest(x: _Planned) -> Scope:
            return new_levels(x.plan, [*x.plan.grid, *x.plan.summed])

        def products(x: _Planned) -> set[Node]:
            nodes = reachable(x.site.gradient.nodes, lambda node: node.kind not in ("carried", "final"))
            return {node for node in nodes if node.kind == "dot" and node.levels == set(x.site.scope)}

        counts = Counter(map(nest, planned))
        for other in planned:
            plan = other.plan
            is_plain = plan.kind == "store" and not (plan.limits or plan.loops or plan.moving)
            is_busier = other.site.scope == own.site.scope and counts[nest(other)] > counts[nest(own)]
            if is_plain and is_busier and products(own) & products(other):
                return other
        return own

    def _cut(self, gradient: Product, planned: _Planned, but: Node | None) -> Product:
        """With loads for what is spilled."""
        site, plan, old_scope = planned
        nest = self._nest(site, plan)
        grid = [x for x in nest if x not in self._old(site, plan.loops + plan.summed)]
        old_grid = [x for x in old_scope if x.source.is_grid]
        nodes = reachable(gradient.nodes)
        has_products = any(x.kind == "dot" for x in nodes)
        rank = max((_rank(x) for x in nodes), default=0)

        def around(node: Node, scope: Sequence[Level], least: int) -> set[Level]:
            levels = {*node.levels, *(x for own in node.levels for x in plan.moving.get(own, ()))}
            return set(scope[: max([least, *(i + 1 for i, x in enumerate(scope) if x in levels)])])

        def replace(node: Node) -> Node | None:
            if node is but or node.kind in ("view", "broadcast", "scan", "fold", "sort", "carried"):
                return None
            if node in self._spills:
                return self._spills[node]
            if node.kind == "loop" and any(map(self._is_too_long, node.extents)):
                return self._spilled(node)
            repeats = around(node, nest, len(grid)) - node.levels - around(node, old_scope, len(old_grid))
            if repeats and _is_work(node, has_products or _rank(node) == rank):
                return self._spilled(node)
            return None

        return gradient.map(Rewriter(replace).node)

    def _old(self, site: Site, levels: Sequence[Level]) -> list[Level]:
        """The site's levels that these are, or are digits of."""
        rewriters = sites.with_digits(site._replace(gradient=ONE))[1]
        if not rewriters:
            return list(levels)

        def parts(level: Level) -> set[Level]:
            start = level.start
            for rewriter in rewriters:
                start = rewriter.node(start)
            return {x.detail for x in reachable([start], b.is_map) if x.kind == "start"}

        last = {
            level: max((i for i, x in enumerate(levels) if x in parts(level)), default=-1)
            for level in site.scope
        }
        return sorted((level for level in site.scope if last[level] >= 0), key=last.__getitem__)

    def _nest(self, site: Site, plan: Plan) -> list[Level]:
        return self._old(site, [*plan.grid, *plan.loops, *plan.summed])

    def _spilled(self, node: Node) -> Node | None:
        if node not in self._spills:
            scope = in_order(node.levels)
            layout = layout_of(scope, node.extents, [node], self._keeper.writes)
            self._spills[node] = None
            if layout and not layout.pins and node.dtype.is_float and node.dtype.bits >= 8:
                buffer = layout.buffer(b.without_views(_uncast(node)).name or "part", node.dtype)
                site = Site(buffer, scope, layout.access, Product((node,)), node.location)
                Total(buffer).add(lambda: self.jobs([site], but=node))
                self._spills[node] = b.load(buffer, layout.access)
        return self._spills[node]

    def scatter(self, like: Node, scope: Scope, gradient: Product, access: Access) -> Node | None:
        nodes = [*gradient.nodes, *access.nodes, like]
        if any(x.kind == "carried" and x.detail[0].descends for x in reachable(nodes)):
            return None
        layout = layout_of(scope, like.extents, [*nodes, b.index(like, access)], self._keeper.writes)
        if layout is None:
            return None
        buffer = layout.buffer(f"d{like.name or 'tile'}", like.dtype.wide)
        site = Site(buffer, scope, composed(layout.access, access), gradient, like.location)
        Total(buffer).add(lambda: self.jobs([site]))
        return b.load(buffer, layout.access)

    def _job(self, site: Site, host: _Planned, but: Node | None) -> Job:
        plan, dtype = host.plan, site.buffer.dtype.wide
        gradient, access = self._cut(site.gradient, host, but), site.access
        for rewriter in sites.with_digits(host.site._replace(gradient=ONE))[1]:
            gradient, access = gradient.map(rewriter.node), rewriter.access(access)
        for limit in plan.limits:
            gradient = _limited(gradient, limit, access.extents)
        gradient = gradient.map(plan.rewriter.node).where(*plan.conditions)
        grid = (*plan.phases, *new_levels(plan, plan.grid))
        scope, summed = (*grid, *new_levels(plan, plan.loops)), new_levels(plan, plan.summed)
        if host.site is not site:
            access = plan.rewriter.access(access)
            return Job(
                "atomic_add", site.buffer, grid, (*scope, *summed), access, gradient, False, site.location, []
            )
        for level in reversed(summed):
            gradient = gradient.summed_over(level, dtype)
        access = new_access(plan, access)
        is_covering = plan.kind == "store" and _covers(plan, access, scope, site.buffer.shape)
        return Job(
            plan.kind, site.buffer, grid, scope, access, gradient, is_covering, site.location, plan.pins
        )


def _covers(plan: Plan, access: Access, scope: Scope, shape: Sequence[Size]) -> bool:
    """An axis that is dealt out in phases is covered."""
    strided = [axis for axis, x in plan.indices.items() if not own_level(x, access.extents)]
    dealt = {level for axis in strided for level in access.indices[axis].start.levels}
    kept = [axis for axis in range(len(shape)) if axis not in strided]
    rest = access._replace(indices=tuple(access.indices[axis] for axis in kept))
    return covers(rest, tuple(x for x in scope if x not in dealt), [shape[axis] for axis in kept])


def _rank(node: Node) -> int:
    return sum(extent != 1 for extent in node.extents)


def _uncast(node: Node) -> Node:
    return node.operands[0] if node.kind == "cast" else node


def _is_work(node: Node, counts_arithmetic: bool) -> bool:
    """More than loads, conversions and positions."""
    nodes = reachable([node], lambda x: x.kind not in ("start", "stop", "number"))
    if any(x.kind in HEAVY for x in nodes):
        return True
    is_loaded = any(x.kind == "load" and x.extents and x.dtype.is_float for x in nodes)
    arithmetic = (x for x in nodes if b.is_map(x) and x.kind not in ("cast", "broadcast"))
    is_computed = any(x.extents and x.dtype.is_float for x in arithmetic)
    return counts_arithmetic and node.dtype.is_float and is_loaded and is_computed


def _limited(gradient: Product, limit: Limit, extents: Sequence[Extent]) -> Product:
    """0 beyond the limit. A product gets the mask on an operand, so that it can still accumulate in place."""
    level, bound, is_high = limit
    if (
        not gradient.masks
        and any(_vanishes(x, limit) for x in gradient.factors)
        and all(map(_is_finite, gradient.factors))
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
        masked = b.cast(b.select(mask(operand.extents, axis), _uncast(operand), 0), operand.dtype)
        if level not in product.operands[1 - side].levels:
            return gradient.map(
                lambda x: b.dot(*b.with_item(product.operands, side, masked)) if x is product else x
            )
    return gradient.where(mask(extents, axis))


def _is_finite(node: Node) -> bool:
    """As far as the tensors are."""
    if node.kind in ("view", "cast", "broadcast", "dot", "mul", "add", "reduce", "loop"):
        return all(map(_is_finite, node.operands))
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
