"""A short axis that the forward's grid cuts only to give a recurrence more blocks is taken whole again.

    grid b, t:                                      grid b, t:
        for j in tiles(128, size=64):      ─►           dq[b, t, :] = do[b, t, :] @ tape[b, t, :, :].T
            acc += do[b, t, j] @ tape[b, t, :, j].T

With tapes, the trips are blocks enough. No work is then repeated for each tile, and the sums need not all be
held at once.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from tilec.cost import tunables
from tilec.gradients import building as b
from tilec.gradients.graph import Level, Node, Write, within
from tilec.gradients.positions import told_apart, trips
from tilec.gradients.reverse import Site
from tilec.gradients.rewriting import Image, Rewriter
from tilec.gradients.tilings import mixes


def rejoined(sites: Sequence[Site], loops: Collection[Level], writes: Sequence[Write]) -> list[Site]:
    """`loops` are the levels of the forward stage's recurrences, and `writes` are that stage's."""
    sites = list(sites)
    for level in dict.fromkeys(x for site in sites for x in _summed(site)):
        if level.is_tiles and level.source.is_grid and not level.outer and not _is_felt(level, writes):
            own = [
                x
                for x in sites
                if level in x.scope and any(y in loops for y in told_apart(x.access, x.scope))
            ]
            if any(level in _summed(x) for x in own) and all(_fits(x, level) for x in own):
                sites = [_whole(x, level) if x in own else x for x in sites]
    return sites


def _summed(site: Site) -> list[Level]:
    return [x for x in site.scope if x not in told_apart(site.access, site.scope)]


def _is_felt(level: Level, writes: Sequence[Write]) -> bool:
    """Whether the forward's results could depend on its tiles' size."""
    nodes = (node for x in writes for node in (*x.nodes, b.load(x.buffer, x.access)))
    return not all(level in x.scope and level in x.access.extents for x in writes) or mixes(level, nodes)


def _fits(site: Site, level: Level) -> bool:
    length, nodes = trips(level).constant, within(level, [*site.gradient.nodes, *site.access.nodes])
    if not length or length < 0 or any(level in x.outer for x in site.scope):
        return False
    if any(x is level.number or x.kind in ("carried", "final") for x in nodes):
        return False

    def elements(node: Node) -> float:
        sizes = (length if e is level else e.fixed_size if isinstance(e, Level) else e for e in node.extents)
        return math.prod(x if isinstance(x, int) else math.inf for x in sizes)

    return max(map(elements, nodes), default=0) <= tunables.GEMM_TILE**2


def _whole(site: Site, level: Level) -> Site:
    image = Image(trips(level).constant or 0, level.low, level.high, b.constant(0))
    rewriter = Rewriter(images={level: image})
    return site._replace(
        scope=tuple(x for x in site.scope if x is not level),
        access=rewriter.access(site.access),
        gradient=site.gradient.map(rewriter.node),
    )
