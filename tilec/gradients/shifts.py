"""Finds the values that a result does not depend on, though it is computed from them.

A softmax is the same whatever is subtracted from its scores, and a variance whatever pivot its sums are taken
from. The gradient of such a value is 0, and computing it would cost a reduction and give rounding errors.

Let the value grow by `d`. Then `x - top` *shifts* by `-d`, its `exp` is *scaled* by `exp(-d)`, so is a sum of
those, and their quotient is as it was.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from tilec.abi.sizes import Size
from tilec.gradients import building as b
from tilec.gradients.graph import Node, reachable
from tilec.gradients.positions import length, polynomial

_HUGE = 1e30  # masks scores as an infinity does
_TINY = 1e-9  # keeps a sum from 0, and is below any that holds a maximum's 1
_LOGARITHMS = {"exp": 1, "exp2": math.log(2), "log": 1, "log2": 1 / math.log(2)}


class Response(NamedTuple):
    """A value grows by `rate * d`, or if it `scales`, by a factor of `exp(rate * d)`."""

    scales: bool
    rate: float
    symbols: frozenset[tuple[Hashable, int]]  # more factors of the rate, with their powers
    axes: frozenset[tuple[int, int]]  # those along which `d` varies, each with the source's

    def times(self, rate: float, symbols: Collection[tuple[Hashable, int]] = ()) -> Response:
        powers = Counter(dict(self.symbols))
        for name, power in symbols:
            powers[name] += power
        return self._replace(rate=self.rate * rate, symbols=frozenset(x for x in powers.items() if x[1]))

    def cancels(self, other: Response) -> bool:
        is_alike = self._replace(rate=0) == other._replace(rate=0)
        return is_alike and math.isclose(self.rate, -other.rate, rel_tol=1e-6)


class Irregular(Exception):
    """The value neither shifts nor scales."""


def _plus(first: Response | None, second: Response | None) -> Response | None:
    if first is None or second is None:
        return first or second
    if first._replace(rate=0) != second._replace(rate=0):
        raise Irregular
    return None if first.cancels(second) else first._replace(rate=first.rate + second.rate)


def _times(response: Response | None, rate: float) -> Response | None:
    return response and response.times(rate)


def _as_rate(factor: Node, power: int) -> tuple[float, list[tuple[Hashable, int]]]:
    if factor.number:
        return factor.number**power, []
    if factor.extents:
        raise Irregular
    if factor.kind == "cast" and factor.operands[0].dtype.is_integer:
        return _size_as_rate(polynomial(factor.operands[0]), power)
    return 1, [(factor, power)]


def _size_as_rate(size: Size, power: int) -> tuple[float, list[tuple[Hashable, int]]]:
    rate = size.terms[0][1] if len(size.terms) == 1 else 1
    factors = size.terms[0][0] if len(size.terms) == 1 else [size]
    return rate**power, [(factor, power) for factor in factors]


def usual_side(choice: Node) -> Node | None:
    """Of a `where` that only guards against an infinity or a sum of 0."""
    condition, chosen, other = choice.operands
    if condition.kind not in ("eq", "ne", "gt", "lt"):
        return None
    tested, limit = condition.operands
    is_sum = limit.number == 0 and tested.dtype.is_float and _is_sum_of_powers(tested)
    if not is_sum and abs(limit.number or 0) < _HUGE:
        return None
    is_usual = {"eq": False, "ne": True, "gt": (limit.number or 0) <= 0, "lt": (limit.number or 0) > 0}
    return chosen if is_usual[condition.kind] else other


def _is_greatest(node: Node) -> bool:
    if node.kind == "select" and (side := usual_side(node)):
        return _is_greatest(b.without_views(side))
    return node.kind in ("max", "final") or (node.kind in ("reduce", "loop") and node.detail[1] == "max")


def _is_sum_of_powers(node: Node) -> bool:
    """So that it is 0 only if every term is."""
    if node.kind in ("view", "broadcast", "reduce", "loop", "add"):
        return all(map(_is_sum_of_powers, node.operands))
    if node.kind == "select":
        return all(x.number == 0 or _is_sum_of_powers(x) for x in node.operands[1:])
    return node.kind in ("exp", "exp2")


class Responses:
    """To a small change in `source`, with the `fixed` nodes held. None stands for no change."""

    def __init__(self, source: Node, fixed: Collection[Node] = ()) -> None:
        self._source = source
        axes = frozenset((axis, axis) for axis, extent in enumerate(source.extents) if extent != 1)
        self._known: dict[Node, Response | None] = dict.fromkeys(fixed)
        self._known[source] = Response(False, 1, frozenset(), axes)

    def of(self, node: Node) -> Response | None:
        if node not in self._known:
            is_steady = not node.dtype.is_float or node.kind == "frozen"
            self._known[node] = None if is_steady else self._of(node)
        return self._known[node]

    def _of(self, node: Node) -> Response | None:
        kind = node.kind
        if kind in ("carried", "final"):
            self._known[node] = None  # by induction over the trips
            loop, i = node.detail
            if any(map(self.of, (*loop.initial[i : i + 1], *loop.following[i : i + 1]))):
                raise Irregular
            return None
        if kind == "select" and (side := usual_side(node)) and self._is_guarded_by(node):
            return self.of(side)
        found = [self.of(x) for x in node.operands]
        if not any(found):
            return None
        first = next(filter(None, found))
        match kind:
            case "cast" | "broadcast":
                return first
            case "view":
                return first._replace(axes=frozenset((node.detail.index(i), own) for i, own in first.axes))
            case "neg":
                return first if first.scales else first.times(-1)
            case "add" | "sub" if not first.scales:
                return _plus(found[0], _times(found[1], 1 if kind == "add" else -1))
            case "add" | "sub" | "max" | "min":
                return self._alike(node.operands, kind)
            case "select":
                return self._alike(node.operands[1:], kind)
            case "mul" | "div" if first.scales:
                return _plus(found[0], _times(found[1], 1 if kind == "mul" else -1))
            case "mul" | "div" if not found[1] or (kind == "mul" and not found[0]):
                return first.times(*_as_rate(node.operands[bool(found[0])], 1 if kind == "mul" else -1))
            case "fma":
                return self.of(b.add(b.mul(*node.operands[:2]), node.operands[2]))
            case "exp" | "exp2" | "log" | "log2" if first.scales == kind.startswith("log"):
                return first.times(_LOGARITHMS[kind])._replace(scales=not first.scales)
            case "reduce" if node.detail[0] not in dict(first.axes) and node.detail[1] != "mul":
                count = length(node.operands[0].extents[node.detail[0]])
                return (
                    first
                    if first.scales or node.detail[1] != "add"
                    else first.times(*_size_as_rate(count, 1))
                )
            case "loop" if node.detail[0] not in self._source.levels:
                if first.scales or node.detail[1] != "add":
                    return first
            case "dot":
                rank = len(node.extents)
                summed = zip(found, (rank - 1, rank - 2))
                if all(x is None or (x.scales and axis not in dict(x.axes)) for x, axis in summed):
                    return _plus(*found)
            case _:
                pass
        raise Irregular

    def _is_guarded_by(self, choice: Node) -> bool:
        """Whether the other side is for where the source has no say: it is infinite, or its sum is empty."""
        tested, limit = choice.operands[0].operands
        if b.rank_of(tested) > b.rank_of(self._source) or self._source not in reachable([tested]):
            return False
        other = choice.operands[1 + (usual_side(choice) is choice.operands[1])]
        return limit.number != 0 or self._source not in reachable([other])

    def _alike(self, nodes: Sequence[Node], kind: str) -> Response:
        first = next(filter(None, map(self.of, nodes)))
        for node in nodes:
            if node.number is not None:
                limit = _TINY if kind == "max" and _is_greatest(self._source) else 0
                is_alike = 0 <= node.number <= limit if first.scales else abs(node.number) >= _HUGE
            else:
                is_alike = (own := self.of(node)) is not None and own.cancels(first.times(-1))
            if not is_alike:
                raise Irregular
        return first


def _candidates(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.kind == "sub" and node.operands[1].extents != node.extents:
            yield b.without_views(node.operands[1])
        elif (
            (node.kind == "reduce" and node.detail[1] != "add")
            or (node.kind == "max" and node.operands[1].kind == "loop")
            or node.kind == "final"
        ):
            yield node


def idle_values(results: Sequence[Node], active: Collection[Node]) -> set[Node]:
    """Those of the `active` nodes that only shift or scale things that cancel on the way to the results."""

    def is_idle(node: Node) -> bool:
        responses = Responses(node)
        try:
            return not any(map(responses.of, results))
        except Irregular:
            return False

    return {x for x in set(_candidates(reachable(results))) if x in active and is_idle(x)}
