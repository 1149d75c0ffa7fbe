"""From a stage's sites to jobs: what is added to a tensor, and in which nest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tilec.abi.sizes import Size
from tilec.analysis.polynomials import is_of_arguments
from tilec.cost import tunables
from tilec.gradients import building as b
from tilec.gradients import sites
from tilec.gradients.exponents import Exponents
from tilec.gradients.graph import Access, Level, Node, Scope, current, reachable
from tilec.gradients.keeping import Keeper
from tilec.gradients.limits import limited
from tilec.gradients.owners import Plan, new_access, new_levels, plan_of
from tilec.gradients.positions import covers, is_data, own_level, polynomial, told_apart
from tilec.gradients.products import Product
from tilec.gradients.rejoining import rejoined
from tilec.gradients.reverse import Site
from tilec.gradients.rewriting import Rewriter
from tilec.gradients.shares import Shares, with_products_shared
from tilec.gradients.spilling import Nest, Spiller
from tilec.gradients.totals import Job


class _Planned(NamedTuple):
    site: Site
    digits: list[Rewriter]  # from the site's levels to the plan's
    plan: Plan
    new: Nest
    old: Nest


class Placer:
    """For one stage of the forward kernel."""

    def __init__(self, keeper: Keeper, unordered: bool) -> None:
        self._keeper, self._unordered = keeper, unordered
        self.spiller, self._shares = Spiller(keeper, self.jobs), Shares()
        self._exponents = Exponents(self.spiller.originals)

    def jobs(self, found: Sequence[Site], but: Node | None = None) -> list[Job]:
        """`but` is the value of a site that spills it."""
        whole = [self._with_tapes(site) for site in sites.merged([sites.tidied(x) for x in found])]
        whole = rejoined(whole, self._keeper.loops, self._keeper.stage.writes)
        planned = [self._planned(self._with_axes_cut(site, but), site.scope) for site in whole]
        hosts = [self._host(x, planned) for x in planned]
        for own, host in zip(planned, hosts):  # first all that is spilled, since then every site reads it
            self.spiller.cut(own.site.gradient, host.new, host.old, but)
        jobs = with_products_shared([self._job(own.site, host, but) for own, host in zip(planned, hosts)])
        for i, (site, own) in enumerate(zip(whole, planned)):
            if self._shares.suits(jobs[i]):
                uncut = jobs[i] if own.site is site else self._job(site, self._planned(site, site.scope), but)
                jobs[i] = jobs[i]._replace(
                    alternative=self._shares.summing(uncut, is_whole=own.site is not site)
                )
        return [job._replace(alternative=job.alternative or self._shares.joining(job)) for job in jobs]

    def _with_tapes(self, site: Site) -> Site:
        """For the variables of loops, unless they can be carried in the loop that sums the site."""
        levels = {x.detail[0].level for x in reachable(site.gradient.nodes) if x.kind == "carried"}
        depth = min((site.scope.index(x) for x in levels if x in site.scope), default=len(site.scope))
        owners = {own_level(x, site.access.extents) for x in site.access.indices}
        named = {level for x in site.access.nodes for level in x.levels}
        if depth == len(site.scope) or owners >= set(site.scope[:depth]) == named:
            return site
        return site._replace(gradient=site.gradient.map(self._keeper.taped.node))

    def _with_axes_cut(self, site: Site, but: Node | None) -> Site:
        is_summed = len(told_apart(site.access, site.scope)) < len(site.scope)
        return self.spiller.with_axes_cut(site) if is_summed or (but and but.kind == "loop") else site

    def _planned(self, site: Site, old_scope: Scope) -> _Planned:
        split, digits = sites.with_digits(site)
        plan = plan_of(split, self._keeper.writes)
        order = [*plan.grid, *plan.loops, *plan.summed]

        def place(level: Level) -> int:
            """That of its last digit."""
            start = level.start
            for rewriter in digits:
                start = rewriter.node(start)
            return max(order.index(x.detail) for x in reachable([start], b.is_map) if x.kind == "start")

        depth = sum(place(level) < len(plan.grid) for level in site.scope)
        new = Nest(tuple(sorted(site.scope, key=place)), depth, plan.moving)
        return _Planned(site, digits, plan, new, Nest(old_scope, sum(x.source.is_grid for x in old_scope)))

    def _host(self, own: _Planned, planned: Sequence[_Planned]) -> _Planned:
        """The site in whose nest this one runs: with `unordered`, one that has its products anyway."""
        if not self._unordered or not own.plan.summed or own.plan.kind != "store":
            return own
        if tunables.ADDED_WIDTHS.isdisjoint(own.site.access.extents):
            return own
        if any(is_data(polynomial(x.low)) for x in own.site.scope):  # TMA cannot add at a negative start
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
                current().added_spans.append(_mean_span(own.plan, plan))
                return other
        return own

    def _job(self, site: Site, host: _Planned, but: Node | None) -> Job:
        plan, access = host.plan, site.access
        for rewriter in host.digits:
            access = rewriter.access(access)

        def placed(gradient: Product) -> Product:
            for rewriter in host.digits:
                gradient = gradient.map(rewriter.node)
            for limit in plan.limits:
                gradient = limited(gradient, limit, access.extents)
            return gradient.map(plan.rewriter.node).where(*plan.conditions)

        gradient = self.spiller.cut(site.gradient, host.new, host.old, but)
        grid = (*plan.phases, *new_levels(plan, plan.grid))
        scope, summed = (*grid, *new_levels(plan, plan.loops)), new_levels(plan, plan.summed)
        job = Job(
            plan.kind, site.buffer, grid, scope, new_access(plan, access), placed(gradient), site.location
        )
        if but is None and (quick := self._exponents.quickened(gradient)):
            quick = self.spiller.cut(quick, host.new, host.old, but)
            job = job._replace(quick=(placed(quick), self._exponents.is_unsafe))
        if host.site is not site:
            return job._replace(
                kind="atomic_add", scope=(*scope, *summed), access=plan.rewriter.access(access)
            )
        is_covering = plan.kind == "store" and _covers(plan, job.access, scope, site.buffer.shape)
        return job._replace(summed=summed, is_covering=is_covering, pins=plan.pins)


def _mean_span(own: Plan, host: Plan) -> Size | None:
    """Of a site's innermost sum. One whose ends move is taken for a triangle in the host's grid."""
    inner = own.summed[-1]
    if is_of_arguments(span := polynomial(inner.high) - polynomial(inner.low)):
        return span
    if inner not in host.grid:
        return None
    made = host.rewriter.level(inner)
    span = polynomial(made.high) - polynomial(made.low)
    return Size.call("cdiv", span, 2) if is_of_arguments(span) else None


def _covers(plan: Plan, access: Access, scope: Scope, shape: Sequence[Size]) -> bool:
    """An axis that is dealt out in phases is covered."""
    strided = [axis for axis, x in plan.indices.items() if not own_level(x, access.extents)]
    dealt = {level for axis in strided for level in access.indices[axis].start.levels}
    kept = [axis for axis in range(len(shape)) if axis not in strided]
    rest = access._replace(indices=tuple(access.indices[axis] for axis in kept))
    return covers(rest, tuple(x for x in scope if x not in dealt), [shape[axis] for axis in kept])
