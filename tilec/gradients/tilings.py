"""Whether values depend on how a level is cut into tiles.

A kernel's results must not, but its values may: a sum over one tile does. Such a value can pass from one
stage to another only if both cut alike, so its level is *pinned* to one size.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilec.abi.sizes import Size
from tilec.gradients import building as b
from tilec.gradients.graph import Level, Node, Write, reachable, within
from tilec.gradients.positions import ZERO, atoms, is_whole, mentioned, polynomial, symbol


def mixes(level: Level, nodes: Iterable[Node]) -> bool:
    """Whether an element of one of the nodes may depend on where the level's tiles end."""
    for node in within(level, nodes):
        if node is level.number or node.extents.count(level) > 1:
            return True
        if _mixes_places(level, node) or _uses_ends(level, node):
            return True
    return False


def shifting_work(writes: Sequence[Write]) -> list[Level]:
    """The levels of a stage whose tiles' size decides which part of it does some of the work.

    If only `tiles(m.stop)` or `tiles(m.start, …)` depends on that size, a mask must hide what a larger tile
    adds. No such thing follows for `tiles(m.start)` and then the diagonal, whose partial sums differ.
    """
    nodes = [node for write in writes for node in write.nodes]
    levels: list[Level] = [x.detail for x in reachable(nodes) if x.kind == "start"]

    def shifts(level: Level) -> bool:
        bounds = {(x.low, x.high) for x in levels if level in x.outer}
        are_outward = all(
            level.stop not in reachable([low], _is_no_counter)
            and level.start not in reachable([high], _is_no_counter)
            for low, high in bounds
        )
        has_own_results = all(level in x.access.extents for x in writes if level in x.scope)
        is_masked = len(bounds) == 1 and are_outward and has_own_results
        return bool(bounds) and (not is_masked or mixes(level, nodes))

    return [x for x in levels if x.is_tiles and not x.source.size and shifts(x)]


def _is_no_counter(node: Node) -> bool:
    return node.kind not in ("start", "stop", "number")


def _mixes_places(level: Level, node: Node) -> bool:
    if node.kind in ("reduce", "scan", "fold", "sort"):
        return node.operands[0].extents[node.detail[0]] is level
    if node.kind == "dot":
        return node.operands[0].extents[-1] is level
    if node.kind == "index":
        own = zip(node.access.indices, node.operands[-1].extents)
        if any(extent is level and not is_whole(where, node.extents, level) for where, extent in own):
            return True
    if node.kind == "carried":
        return node.detail[0].level is level
    return node.kind == "operation"


def _uses_ends(level: Level, node: Node) -> bool:
    """Other than in `start + iota`, or as the start of a range that it indexes with."""

    def slope(x: Node) -> Size | None:
        """How an integer scalar moves with the tile."""
        if level not in x.levels:
            return ZERO
        if not x.dtype.is_integer or not (line := polynomial(x).linear_in(symbol(level.start))):
            return None
        return None if level in mentioned(atoms(line[0]) + atoms(line[1])) else line[0]

    if node.kind in ("load", "index"):
        bases = node.operands[-1].extents if node.kind == "index" else [None] * len(node.detail[1])
        for where, base in zip(node.access.indices, bases):
            is_along = where.axis >= 0 and node.extents[where.axis] is level and base is not level
            if not where.start.extents and slope(where.start) != (
                polynomial(where.step) if is_along else ZERO
            ):
                return True
        return level in mentioned(x for x in node.operands[:2] if not x.extents)
    if not node.extents or node.kind == "loop":
        return not node.dtype.is_integer and b.is_map(node) and level in mentioned(node.operands)
    if _places(level, node) is not None:
        return False
    if node.kind in ("add", "sub"):
        for places, start in (node.operands, node.operands[::-1]):
            if (step := _places(level, places)) is not None and not start.extents:
                return slope(start) != (step if node.kind == "add" else -step)
    is_loose = any(_places(level, x) is not None for x in node.operands)
    return is_loose or level in mentioned(x for x in node.operands if not x.extents)


def _places(level: Level, node: Node) -> Size | None:
    """The step of a tile that is `step * iota` along the level."""
    if node.kind == "iota":
        return Size.of(1) if level in node.extents else None
    if node.kind == "mul":
        for places, factor in (node.operands, node.operands[::-1]):
            if not factor.extents and level not in factor.levels and (step := _places(level, places)):
                return step * polynomial(factor)
    return None
