"""Plainer forms of a site, which are easier to give owners."""

from __future__ import annotations

from collections.abc import Sequence

from tilec.abi.sizes import Size
from tilec.analysis.polynomials import is_of_arguments
from tilec.gradients import building as b
from tilec.gradients.graph import Access, Index, Level, Node, Source, interned, level_of, reachable
from tilec.gradients.memory import matching_axes
from tilec.gradients.positions import (
    as_range,
    exact_quotient,
    is_whole,
    own_level,
    polynomial,
    spans_all,
    value_of,
)
from tilec.gradients.products import total
from tilec.gradients.reverse import Site
from tilec.gradients.rewriting import Image, Rewriter


def tidied(site: Site) -> Site:
    """With `m.index` as the range `m`, and no axis of the tile that no index runs along."""
    indices, extents = [as_range(x) for x in site.access.indices], site.access.extents
    kept = [
        axis
        for axis, extent in enumerate(extents)
        if extent != 1 and any(x.axis == axis or x.start.varies_along(axis) for x in indices)
    ]
    target = [extent if axis in kept else 1 for axis, extent in enumerate(extents)]
    gradient = site.gradient.summed_to(extents, target, site.buffer.dtype.wide).view(kept)

    def index(where: Index) -> Index:
        start = b.view(where.start, kept) if where.start.extents else where.start
        if all(extent == 1 for extent in start.extents):
            start = b.view(start, ()) if start.extents else start
        return Index(start, where.step, kept.index(where.axis)) if where.axis in kept else b.at(start)

    return site._replace(
        access=b.elements(map(index, indices), [extents[x] for x in kept]), gradient=gradient
    )


def merged(sites: Sequence[Site]) -> list[Site]:
    """A site joins another that writes all its elements anyway, as `x[m.index, label]` joins `x[m, :]`."""
    hosts: list[Site] = []
    for site in sorted(sites, key=lambda x: -len(x.access.extents)):
        for i, host in enumerate(hosts):
            if host.buffer is site.buffer and (joined := _joined(host, site)):
                hosts[i] = joined
                break
        else:
            hosts.append(site)
    return hosts


def _joined(host: Site, guest: Site) -> Site | None:
    if host.scope[: len(guest.scope)] != guest.scope:
        return None
    spare, points = set(host.scope[len(guest.scope) :]), list[int]()
    for axis, (own, other) in enumerate(zip(host.access.indices, guest.access.indices)):
        level, size = own_level(own, host.access.extents), host.buffer.shape[axis]
        is_spanned = level in spare and level is not None and spans_all(level, size)
        if own.axis >= 0 and other.axis < 0 and (is_spanned or is_whole(own, host.access.extents, size)):
            points.append(axis)
            spare.discard(level) if level else None

    def rest(access: Access) -> Access:
        return access._replace(
            indices=tuple(x for axis, x in enumerate(access.indices) if axis not in points)
        )

    if spare or (axes := matching_axes(rest(guest.access), rest(host.access))) is None:
        return None
    gradient = guest.gradient.view(axes)
    for axis in points:
        start = guest.access.indices[axis].start
        own = b.position(host.access.indices[axis], host.access.extents)
        gradient = gradient.where(b.apply("eq", own, b.view(start, axes) if start.extents else start))
    return host._replace(gradient=total([host.gradient, gradient], host.buffer.dtype.wide))


def with_digits(site: Site) -> tuple[Site, list[Rewriter]]:
    """A counter of which an index takes `h // r` or `h % r` becomes two, with `h = q * r + j`.

    The rewriters, in turn, take the site's old levels to the new.
    """
    for node in reachable([x.start for x in site.access.indices], lambda x: b.is_map(x)):
        if node.kind in ("floordiv", "mod") and not node.extents and node.operands[0].kind == "start":
            level: Level = node.operands[0].detail
            if level in site.scope and (split := _digits(level, polynomial(node.operands[1]))):
                rewriter, digits = split
                scope = [
                    new for old in site.scope for new in (digits if old is level else [rewriter.level(old)])
                ]
                access, gradient = rewriter.access(site.access), site.gradient.map(rewriter.node)
                site, later = with_digits(site._replace(scope=tuple(scope), access=access, gradient=gradient))
                return site, [rewriter, *later]
    return site, []


def _digits(level: Level, radix: Size) -> tuple[Rewriter, list[Level]] | None:
    high = polynomial(level.high)
    if level.is_tiles or level.low.number != 0 or not is_of_arguments(high + radix):
        return None
    count = exact_quotient(high, radix)
    if count is None and (radix.constant or 0) < 1:
        return None

    def digit(suffix: str, stop: Size) -> Level:
        source = interned((level.source, radix, suffix), lambda: Source(level.source.name + suffix, False))
        source.is_grid = level.source.is_grid
        return level_of(source, b.constant(0), value_of(stop))

    major = digit("_major", count or Size.call("cdiv", high, radix))
    first = polynomial(major.start) * radix
    minor = digit("_minor", radix if count else Size.call("min", radix, high - first))

    def replace(node: Node) -> Node | None:
        if node.kind in ("floordiv", "mod") and node.operands[0] is level.start and not node.extents:
            return (
                (major if node.kind == "floordiv" else minor).start
                if polynomial(node.operands[1]) == radix
                else None
            )
        return None

    start = value_of(first + polynomial(minor.start))
    start.name = start.name or level.source.name
    return interned((level, radix), lambda: Rewriter(replace, {level: Image(minor, start, start, start)})), [
        major,
        minor,
    ]
