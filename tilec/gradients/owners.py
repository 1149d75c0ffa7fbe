"""A nest in which one iteration owns each element of a gradient, and sums all that belongs there.

    grid m, n:                               grid k, n:
        for k:                      ─►           db[k, n] = Σ over m of a[m, k].T @ dc[m, n]
            db[k, n] += …

A level that the site's indices tell apart is an *owner*, and goes into the grid. The others are summed,
inside. Where an index is `i + d`, the grid runs over the tensor and `i` is worked out from that. What is left
over goes by atomics if the forward gathers, and else in a loop that adds in order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilec.abi.sizes import Size
from tilec.analysis.polynomials import is_of_arguments
from tilec.gradients import building as b
from tilec.gradients.graph import Access, Index, Level, Node, Scope, Source, Write, interned, level_of
from tilec.gradients.keeping import suits_a_grid
from tilec.gradients.layouts import ragged
from tilec.gradients.positions import (
    ZERO,
    atoms,
    extreme,
    is_at_most,
    is_data,
    mentioned,
    own_level,
    polynomial,
    sides,
    symbol,
    told_apart,
    value_of,
)
from tilec.gradients.reverse import Site
from tilec.gradients.rewriting import Image, Rewriter
from tilec.gradients.tilings import mixes


class Limit(NamedTuple):
    """`bound <= position`, or if it is `high`, `position < bound`."""

    level: Level
    bound: Size
    is_high: bool


@dataclass
class Plan:
    """The levels are the site's own; `rewriter` gives the new ones. The `limits` are still to be masked."""

    rewriter: Rewriter
    grid: list[Level] = field(default_factory=list)
    loops: list[Level] = field(default_factory=list)
    summed: list[Level] = field(default_factory=list)
    kind: str = "store"
    limits: list[Limit] = field(default_factory=list)
    conditions: list[Node] = field(default_factory=list)  # in the new levels
    indices: dict[int, Index] = field(default_factory=dict)  # those that are new
    phases: list[Level] = field(default_factory=list)  # more axes of the grid
    moving: dict[Level, set[Level]] = field(default_factory=dict)  # the owners that move with summed levels
    pins: list[Source] = field(default_factory=list)


class _Line(NamedTuple):
    """An index that is `slope * position + offset`."""

    axis: int
    slope: int
    offset: Size


class _Circular(Exception):
    pass


def plan_of(site: Site, writes: Sequence[Write]) -> Plan:
    """`writes` are the forward stage's, which show what cannot overlap."""
    try:
        return _Planner(site, writes, may_invert=True).plan
    except _Circular:
        return _Planner(site, writes, may_invert=False).plan


def _levels_in(size: Size) -> set[Level]:
    return mentioned(atoms(size))


class _Planner(Rewriter):
    def __init__(self, site: Site, writes: Sequence[Write], may_invert: bool) -> None:
        super().__init__()
        self._site, self.plan = site, Plan(self)
        self._told = told_apart(site.access, site.scope)
        self._lines = self._find_lines() if may_invert else {}
        self._owners = self._told.keys() | self._lines.keys()
        self._tied: set[Level] = set()  # in the grid because data that they pick bounds an owner
        self._ends: dict[Level, tuple[list[Size], list[Size]]] = {}
        self._narrowing: dict[Level, list[tuple[Limit, bool, Size, Size]]] = {}
        self._open: set[Level] = set()
        self._made: dict[Level, Level] = {}
        self._settle_owners()
        self._arrange(writes)

    def _find_lines(self) -> dict[Level, _Line]:
        access, lines, used = self._site.access, dict[Level, _Line](), set[Level]()
        scalar = [(axis, x) for axis, x in enumerate(access.indices) if not x.start.extents]
        for axis, where in sorted(scalar, key=lambda x: len(mentioned([x[1].start]))):
            start, extent = polynomial(where.start), access.extents[where.axis] if where.axis >= 0 else None
            named = [x for x in self._site.scope if x in _levels_in(start) and x not in used]
            for level in (x for x in named if (x is extent if x.is_tiles else extent is None)):
                slope, offset = start.linear_in(symbol(level.start)) or (ZERO, ZERO)
                step = slope.constant
                if (
                    not step
                    or (level.is_tiles and not 0 < step == where.step.number)
                    or level in _levels_in(offset)
                ):
                    continue
                if is_data(offset) or (level in self._told and (abs(step) != 1 or _levels_in(offset))):
                    continue
                is_packed = (
                    step == 1 and offset.constant is None and is_at_most(polynomial(level.high), offset)
                )
                if level in self._told and is_packed:  # as in `x[n + N]`, a part that `x[n]` never meets
                    continue
                if level.is_tiles and (mixes(level, self._site.gradient.nodes) or self._is_shared(where)):
                    continue
                lines[level] = _Line(axis, step, offset)
                used |= _levels_in(start)
                break
        return lines

    def _is_shared(self, where: Index) -> bool:
        """Whether another index runs along the same axis of the tile."""
        return (
            sum(x.axis == where.axis or x.start.varies_along(where.axis) for x in self._site.access.indices)
            > 1
        )

    def _settle_owners(self) -> None:
        """An owner's bounds may depend only on the grid."""
        for level in self._site.scope:
            if level not in self._owners:
                continue
            line = self._lines.get(level)
            if line and line[1:] != (1, ZERO):
                self.plan.limits += [
                    Limit(level, polynomial(x), bool(i)) for i, x in enumerate((level.low, level.high))
                ]
                self.plan.moving[level] = _levels_in(line.offset)
                continue
            lows = sides(polynomial(level.low), "max")
            for low in filter(is_data, lows):
                self._tied |= {x for outer in _levels_in(low) for x in outer.levels} - self._owners
            if level.outer <= self._owners | self._tied:
                self._lines.pop(level, None)
            elif line:
                self._ends[level] = [], []
                for bound in lows:
                    self._limit(Limit(level, bound, False))
                for bound in sides(polynomial(level.high), "min"):
                    self._limit(Limit(level, bound, True))
            else:
                self._owners.remove(level)
        for level in list(self._told):  # it was told apart only given the others
            where = self._site.access.indices[self._told[level]]
            if level not in self._lines and not mentioned([where.start]) <= self._owners:
                self._owners.discard(level)

    def _limit(self, limit: Limit, is_implied: bool = False) -> None:
        """A bound that moves with a summed level bounds that level instead."""
        level, bound, is_high = limit
        moving = _levels_in(bound) - self._owners - self._tied
        if not moving and all(x.outer <= self._owners | self._tied for x in _levels_in(bound)):
            if is_high or not is_implied or not is_of_arguments(bound):  # else 0 serves, and needs no fill
                self._ends[level][is_high].append(bound)
            return
        other = next(iter(moving), None)
        ends = (
            []
            if other is None or len(moving) > 1
            else [x for x in (other.start, other.stop) if x in atoms(bound)]
        )
        line = bound.linear_in(symbol(ends[0])) if len(ends) == 1 else None
        is_rising = (
            line and is_of_arguments(line[0]) and is_at_most(0, line[0]) and other not in _levels_in(line[1])
        )
        is_free = False
        if other and line and is_rising:
            slope, rest = line
            # No result depends on the tiles' sizes, so what a larger tile adds to a loop is masked.
            is_free = all(x.is_tiles and not x.source.size for x in (level, other))
            is_free &= slope.constant == 1 and ends[0] is (other.stop if is_high else other.start)
            if not is_implied:
                self._narrowing.setdefault(other, []).append((limit, is_free, slope, rest))
            for end in (
                sides(polynomial(other.high), "min") if is_high else sides(polynomial(other.low), "max")
            ):
                end += (ends[0] is other.stop) - is_high
                self._limit(Limit(level, slope * end + rest, is_high), is_implied=True)
        if not is_free and not is_implied:
            self.plan.limits.append(limit)
            self.plan.pins += [x.source for x in moving if x.is_tiles]

    def _arrange(self, writes: Sequence[Write]) -> None:
        site, plan = self._site, self.plan
        indices = site.access.indices
        named = mentioned(
            x for axis, where in enumerate(indices) if not self._is_new(axis) for x in where[:2]
        )
        loose = {x for level in named - self._owners for x in level.levels} - self._owners - self._tied
        is_gather = any(x.start.extents or is_data(polynomial(x.start)) for x in indices)
        is_gather |= any(is_data(polynomial(x.low)) for x in loose)
        stepped = {x.axis for x in indices if not x.start.extents and x.step.number}
        repeats = any(e != 1 and axis not in stepped for axis, e in enumerate(site.access.extents))
        if (repeats and not site.is_distinct) or (loose and is_gather) or not self._are_tied_apart(writes):
            plan.kind = "atomic_add"
        elif loose:
            plan.kind = "add"
        parallel = self._owners | self._tied | (loose if plan.kind == "atomic_add" else set())
        axes = self._told | {level: line.axis for level, line in self._lines.items()}
        is_exchanged = len(parallel) < len(site.scope)
        order = (
            sorted(site.scope, key=lambda x: (x.is_tiles, axes.get(x, -1))) if is_exchanged else site.scope
        )
        for level in (x for x in order if x in parallel):
            for own in (x for x in site.scope if x is level or (x in level.outer and x in parallel)):
                if own in parallel and own not in plan.grid:
                    plan.grid.append(own)
        plan.summed = [x for x in site.scope if x not in parallel and x not in loose]
        plan.loops = [x for x in site.scope if x in loose and x not in parallel]
        for level in site.scope:
            self.image(level)
        placed = set(plan.phases)
        for level in list(plan.grid):
            if not suits_a_grid(self.made(level)) or not self.made(level).outer <= placed:
                plan.grid.remove(level)
                plan.loops.append(level)
            else:
                placed.add(self.made(level))
        plan.loops.sort(key=site.scope.index)
        for level in (*plan.loops, *plan.summed):
            if not self.made(level).outer <= placed:
                raise _Circular
            placed.add(self.made(level))
        kept = (x for x in self._owners if x.is_tiles and x not in self._lines)
        plan.pins += [x.source for x in kept if mixes(x, site.gradient.nodes)]

    def _is_new(self, axis: int) -> bool:
        return any(line.axis == axis for line in self._lines.values())

    def _are_tied_apart(self, writes: Sequence[Write]) -> bool:
        untold = set(self._tied)
        for level in (x for x in self._owners if x.outer & self._tied):
            low, high = map(value_of, self._bounds(level))
            hull = level_of(level.source, low, high) if level in self._ends else level
            axis = self._lines[level].axis if level in self._lines else self._told[level]
            found = ragged(hull, writes, list(self._owners))
            is_own = own_level(self._site.access.indices[axis], self._site.access.extents) is level
            if found and is_own and found.size == self._site.buffer.shape[axis]:
                untold -= found.implied
        return not untold

    def _bounds(self, level: Level) -> tuple[Size, Size]:
        if level not in self._ends:
            return polynomial(level.low), polynomial(level.high)
        (lows, highs), size = self._ends[level], self._site.buffer.shape[self._lines[level].axis]
        is_from_0 = not lows or all(is_at_most(x, 0) for x in lows)
        return ZERO if is_from_0 else extreme("max", lows), extreme("min", highs or [size])

    def made(self, level: Level) -> Level:
        """The new level that runs in its place."""
        if level not in self._made:
            if level in self._open:
                raise _Circular
            self._open.add(level)
            if level in self._ends:
                ends = [self.node(value_of(x)) for x in self._bounds(level)]
            elif level in self._lines:
                line = self._lines[level]
                count = Size.call("cdiv", self._site.buffer.shape[line.axis], abs(line.slope))
                ends = [b.constant(0), value_of(count)]
            else:
                ends = self._narrowed(level)
            self._made[level] = level_of(level.source, *ends, is_copy=True)
        return self._made[level]

    def _narrowed(self, level: Level) -> list[Node]:
        """To the trips that can reach the owner's positions. Tiles of a fixed size stay as they were cut."""
        low, high = self.node(level.low), self.node(level.high)
        ends = [low, high]
        for limit, is_free, slope, rest in self._narrowing.get(level, ()):
            own = self.made(limit.level)
            edge = polynomial(own.start if limit.is_high or not own.is_tiles else own.stop)
            edge -= polynomial(self.node(value_of(rest))) + (own.is_tiles and not limit.is_high)
            edge = (edge if slope.constant == 1 else Size.call("floordiv", edge, slope)) + (not limit.is_high)
            if level.is_tiles and not is_free:
                tiles = Size.call(
                    "floordiv" if limit.is_high else "cdiv", edge - polynomial(low), level.fixed_size
                )
                edge = polynomial(low) + tiles * level.fixed_size
            side, function = (0, "max") if limit.is_high else (1, "min")
            narrower = value_of(extreme(function, [polynomial(ends[side]), edge]))
            ends[side] = b.select(b.apply("gt", value_of(slope), 0), narrower, ends[side])
        return ends

    def image(self, level: Level) -> Image:
        if level in self.images or level not in self._site.scope:
            return super().image(level)
        own, line = self.made(level), self._lines.get(level)
        image = Image.of(own)
        if level in self._narrowing and level.is_tiles:
            skipped = b.apply("floordiv", b.sub(own.low, self.node(level.low)), level.fixed_size)
            image = image._replace(number=b.add(own.number, skipped))
        if line:
            image = self._inverted(level, own, line)
        self.images[level] = image
        return image

    def _inverted(self, level: Level, own: Level, line: _Line) -> Image:
        """With a stride, positions are `stride * own + phase`, and each phase takes some offsets."""
        stride, phase = abs(line.slope), ZERO
        if stride > 1:
            source = interned((level.source, "phase"), lambda: Source("phase", False))
            self.plan.phases.append(level_of(source, b.constant(0), b.constant(stride), is_copy=True))
            phase = polynomial(self.plan.phases[-1].start)
        where = self._site.access.indices[line.axis]
        self.plan.indices[line.axis] = b.at(
            value_of(polynomial(own.start) * stride + phase), where.axis, stride
        )
        shift = phase - polynomial(self.node(value_of(line.offset)))
        if stride > 1:
            self.plan.conditions.append(b.apply("eq", value_of(Size.call("mod", shift, stride)), 0))
            shift = Size.call("floordiv", shift, stride)
        start, stop = (
            value_of((polynomial(x) + shift) * (1 if line.slope > 0 else -1)) for x in (own.start, own.stop)
        )
        return Image(own, start, stop, own.number)


def new_levels(plan: Plan, levels: Sequence[Level]) -> Scope:
    return tuple(plan.rewriter.level(level) for level in levels)


def new_access(plan: Plan, access: Access) -> Access:
    moved = plan.rewriter.access(access)
    return moved._replace(indices=tuple(plan.indices.get(i, x) for i, x in enumerate(moved.indices)))
