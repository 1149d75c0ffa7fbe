"""Plainer forms of a site, which are easier to give owners."""

from __future__ import annotations

from collections.abc import Sequence

from tilec.abi.sizes import Size
from tilec.analysis.polynomials import is_of_arguments
from tilec.gradients import building as b
from tilec.gradients.graph import Access, Index, Level, Node, Source, interned, level_of, reachable
from tilec.gradients.memory import matching_axes
from tilec.gradients.positions import exact_quotient, is_whole, own_level, polynomial, spans_all, value_of
from tilec.gradients.products import total
from tilec.gradients.reverse import Site
from tilec.gradients.rewriting import Image, Rewriter


def tidied(site: Site) -> Site:
    """With `m.index` as the range `m`, and no axis of the tile that no index runs along."""
    indices, extents = [_as_range(x) for x in site.access.indices], site.access.extents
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


def _as_range(where: Index) -> Index:
    found = _line(where.start) if where.start.extents and where.axis < 0 else None
    return Index(value_of(found[0]), value_of(found[1]), found[2]) if found and found[1].constant else where


def _line(node: Node) -> tuple[Size, Size, int] | None:
    """The start, the step and the axis of a tile of positions."""
    if not node.extents:
        return polynomial(node), Size.of(0), -1
    if node.kind == "iota":
        return Size.of(0), Size.of(1), node.detail
    if node.kind not in ("view", "add", "sub", "mul"):
        return None
    first, *others = (_line(x) for x in node.operands)
    if first is None or node.kind == "view":
        return first and (*first[:2], node.detail.index(first[2]) if first[2] in node.detail else -1)
    if (second := others[0]) is None or min(first[2], second[2]) >= 0:
        return None
    axis = max(first[2], second[2])
    if node.kind == "mul":
        return first[0] * second[0], first[1] * second[0] + first[0] * second[1], axis
    sign = 1 if node.kind == "add" else -1
    return first[0] + second[0] * sign, first[1] + second[1] * sign, axis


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
