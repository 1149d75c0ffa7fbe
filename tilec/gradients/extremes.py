"""Finds again the elements that a maximum or a minimum came from.

Comparing with it is not enough if they are sums: another stage may add in another order, and then none
is equal. So the position of one of them goes along.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilec import dtypes
from tilec.dialects import tile
from tilec.gradients import building as b
from tilec.gradients.graph import Combiner, Level, Node, Recurrence, Write, make, reachable
from tilec.gradients.products import Product, reciprocal

_SUMS = ("dot", "final", "carried", "scan", "fold")


def is_summed(node: Node) -> bool:
    """Whether its bits may depend on the order of a sum."""
    return any(
        x.dtype.is_float
        and (x.kind in _SUMS or (x.kind in ("reduce", "loop") and x.detail[1] in ("add", "mul")))
        for x in reachable([node], lambda x: x.kind != "load")
    )


def shares_in_tile(kind: str, source: Node, axis: int, best: Node | None) -> Product:
    """Each element's part of the gradient of a reduction. `best` is its result, if that is at hand."""
    if is_summed(source):
        positions = b.iota(source.extents, axis)
        return _shares(source, positions, _winners(kind, source, positions, axis))
    is_best = _equals(source, best or b.reduce(kind, source, axis))
    return reciprocal(b.reduce("add", b.cast(is_best, source.dtype), axis)).where(is_best)


def shares_in_loop(kind: str, source: Node, axis: int, level: Level, guard: Node) -> Product:
    """The same over the tiles of a level, in the trips in which the guard holds."""
    if not is_summed(source):
        own = b.select(guard, b.reduce(kind, source, axis), _nobody(kind, source)[0])
        is_best = b.all_of([guard, _equals(source, b.over(level, own, kind))])
        return reciprocal(b.over(level, b.reduce("add", b.cast(is_best, source.dtype), axis))).where(is_best)
    positions = b.position(b.at(level.start, axis), source.extents)
    own = _winners(kind, source, positions, axis)
    around = (source.levels | guard.levels) - {level}
    loop = Recurrence(level, around, [(x.dtype, x.extents) for x in own], descends=False)
    loop.initial = [b.broadcast(x, own[0].extents) for x in _nobody(kind, source)]
    joined = _joined(kind, loop.carried, own)
    loop.following = [b.select(guard, new, old) for new, old in zip(joined, loop.carried)]
    return _shares(source, positions, [loop.final(i) for i in range(len(own))]).where(guard)


def _shares(source: Node, positions: Node, winners: Sequence[Node]) -> Product:
    best, ties, first = winners
    first = b.cast(first, dtypes.f64)  # as which it can be spilled
    best.name, ties.name, first.name = "best", "ties", "first"
    is_first = b.apply("eq", positions, b.cast(first, dtypes.i64))
    return reciprocal(ties).where(b.apply("or", is_first, _equals(source, best)))


def _winners(kind: str, source: Node, positions: Node, axis: int) -> list[Node]:
    """The best element, how many equal it and where the first is, from one reading of the source."""
    each = [source, b.constant(1, source.dtype, source.extents), b.broadcast(positions, source.extents)]
    parameters, extents = b.parameters([x.dtype for x in each]), b.with_item(source.extents, axis, 1)
    combiner = Combiner(parameters, _joined(kind, parameters[:3], parameters[3:]))
    whole = make("fold", [*each, *_nobody(kind, source)], (axis, False, combiner), source.dtype, extents)
    return [make("item", [whole], i, x.dtype, extents) for i, x in enumerate(each)]


def _nobody(kind: str, source: Node) -> list[Node]:
    worst = -math.inf if kind == "max" else math.inf
    return [b.constant(worst, source.dtype), b.constant(0, source.dtype), b.constant(-1)]


def _joined(kind: str, earlier: Sequence[Node], later: Sequence[Node]) -> tuple[Node, ...]:
    best = b.apply(kind, earlier[0], later[0])
    ties = (b.select(_equals(side[0], best), side[1], 0) for side in (earlier, later))
    return best, b.add(*ties), b.select(_equals(earlier[0], best), earlier[2], later[2])


def _equals(elements: Node, best: Node) -> Node:
    """A NaN is the best."""
    return b.apply("or", b.apply("eq", elements, best), b.apply("ne", elements, elements))


def deciding(nodes: Sequence[Node], writes: Sequence[Write]) -> list[Node]:
    """Those on whose last bits much can hang, as on `s >= topk(s, k)[0][k - 1]`, a tie by design."""

    def is_data(node: Node) -> bool:
        return node.dtype.is_float and any(x.kind == "load" for x in reachable([node]))

    comparisons = (x for x in nodes if x.kind in tile.COMPARISONS and len(set(x.operands)) == 2)
    contenders = (b.without_views(x.value) for x in writes if x.kind in ("atomic_max", "atomic_min"))
    return [*filter(is_data, contenders), *(x for x in comparisons if all(map(is_data, x.operands)))]
