"""Copies of expressions, with some nodes replaced and some levels in terms of others."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tilec.gradients import building as b
from tilec.gradients.graph import (
    Access,
    Extent,
    Index,
    Level,
    Node,
    Recurrence,
    Write,
    current,
    interned,
    level_of,
    make,
    reachable,
)


class Image(NamedTuple):
    """What a level becomes."""

    extent: Extent
    start: Node
    stop: Node
    number: Node

    @staticmethod
    def of(level: Level) -> Image:
        return Image(level, level.start, level.stop, level.number)


class Rewriter:
    """`replace` is asked first, from the top down; inside a loop, only if it `enters_loops`."""

    def __init__(
        self,
        replace: Callable[[Node], Node | None] = lambda _: None,
        images: Mapping[Level, Image] | None = None,
        enters_loops: bool = False,
    ) -> None:
        self._replace, self._enters_loops = replace, enters_loops
        self.images = dict(images or {})
        self._done: dict[Node, Node] = {}
        self._outside: tuple[Rewriter, Level] | None = None
        self._insides: dict[tuple[Level, Image | None], Rewriter] = {}
        self._recurrences: dict[Recurrence, Recurrence] = {}

    def node(self, node: Node) -> Node:
        if (result := self._done.get(node)) is None:
            if self._outside and self._outside[1] not in node.levels:
                result = self._outside[0].node(node)
            else:
                result = self._replace(node) or self.rebuilt(node)
            result.name = result.name or node.name
            self._done[node] = result
        return result

    def image(self, level: Level) -> Image:
        if level in self.images:
            return self.images[level]
        if self._outside and self._outside[1] not in level.levels:
            return self._outside[0].image(level)
        return Image.of(level_of(level.source, self.node(level.low), self.node(level.high), level.is_copy))

    def level(self, level: Level) -> Level:
        extent = self.image(level).extent
        assert isinstance(extent, Level)
        return extent

    def extents(self, extents: tuple[Extent, ...]) -> tuple[Extent, ...]:
        return tuple(
            [self.image(extent).extent if isinstance(extent, Level) else extent for extent in extents]
        )

    def access(self, access: Access) -> Access:
        indices = [Index(self.node(x.start), self.node(x.step), x.axis) for x in access.indices]
        return Access(tuple(indices), self.extents(access.extents), self.node(access.mask))

    def write(self, write: Write) -> Write:
        scope = tuple(map(self.level, write.scope))
        return write._replace(scope=scope, access=self.access(write.access), value=self.node(write.value))

    def rebuilt(self, node: Node) -> Node:
        """The same operation on rewritten operands."""
        if node.kind in ("start", "stop", "number"):
            return getattr(self.image(node.detail), node.kind)
        if node.kind == "carried":
            recurrence, i = node.detail
            return self._inside(recurrence.level, keeps_image=True).recurrence(recurrence).carried[i]
        if node.kind == "final":
            recurrence, i = node.detail
            return self._inside(recurrence.level).recurrence(recurrence).final(i)
        if node.kind == "loop":
            inside = self._inside(node.detail[0])
            return b.over(inside.level(node.detail[0]), inside.node(node.operands[0]), node.detail[1])
        operands, extents = tuple([self.node(x) for x in node.operands]), self.extents(node.extents)
        if operands == node.operands and extents == node.extents:
            return node
        graph = current()
        outer, graph.location = graph.location, node.location
        result = remade(node, operands, extents)
        graph.location = outer
        return result

    def in_loop(self, level: Level, node: Node) -> Node:
        """As a trip of the level's loop computes it, from the loop's own variables."""
        return self._inside(level, keeps_image=True).node(node)

    def _inside(self, level: Level, keeps_image: bool = False) -> Rewriter:
        """For the body of a loop, whose level is its own whatever becomes of that level outside it."""
        if self._outside and self._outside[1] is level:
            return self
        image = self.images.get(level) if keeps_image else None
        if (level, image) not in self._insides:
            inside = self._insides[level, image] = Rewriter(images={level: image} if image else {})
            inside._outside = self, level
            if self._enters_loops:
                inside._replace, inside._enters_loops = self._replace, True
        return self._insides[level, image]

    def recurrence(self, old: Recurrence) -> Recurrence:
        if old in self._recurrences:
            return self._recurrences[old]
        body = [*old.following, *([old.condition] if old.condition else [])]
        used = reachable(body, lambda x: old.level in x.levels)
        taken = [old.guard, *old.initial, *(x for x in used if old.level not in x.levels)]
        image, around = self.image(old.level), [self.image(level) for level in sorted(old.around, key=hash)]
        key = (old, image, *around, *[self.node(x) for x in taken])
        is_same = all(self.image(x) == Image.of(x) for x in (old.level, *old.around))
        if is_same and all(self.node(x) is x for x in taken):
            self._recurrences[old] = old
            return old
        types = [(x.dtype, self.extents(x.extents)) for x in old.carried]
        levels = [level for x in around for level in x.start.levels]
        initial = [self.node(x) for x in old.initial]
        new = self._recurrences[old] = interned(
            key, lambda: Recurrence(self.level(old.level), levels, types, old.descends)
        )
        if not new.initial:
            new.initial, new.guard = initial, self.node(old.guard)
            for before, after in zip(old.carried, new.carried):
                after.name = before.name
            new.following = [self.node(x) for x in old.following]
            new.condition = old.condition and self.node(old.condition)
        return new


def remade(node: Node, operands: tuple[Node, ...], extents: tuple[Extent, ...]) -> Node:
    """An operation that is no loop, on other operands."""
    if node.kind == "broadcast":
        return b.broadcast(operands[0], extents)
    if node.kind == "cast":
        return b.cast(operands[0], node.dtype)
    if node.kind == "view":
        return b.view(operands[0], node.detail)
    if b.is_map(node) and node.detail is None:
        return b.broadcast(b.apply(node.kind, *operands, dtype=node.dtype), extents)
    return make(node.kind, operands, node.detail, node.dtype, extents)


def on_tiles(node: Node, values: dict[Node, Node]) -> Node:
    """An expression of a combiner, with tiles for its parameters. It adds to `values`."""
    if node not in values:
        operands = [on_tiles(x, values) for x in node.operands]
        values[node] = remade(node, tuple(operands), b.joint_extents(operands)) if operands else node
    return values[node]
