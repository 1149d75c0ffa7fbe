"""A loop's results as sums over its trips, where they are such. The trips then need no order and no tape.

    acc = acc + term                                 ─►   initial + Σ term
    top = maximum(top, max(s))                       ─►   maximum(initial, the greatest max(s))
    acc = acc * exp(top - new_top) + f(new_top)      ─►   initial * exp(…) + Σ f(the last top)

The last is the online softmax. It holds wherever `f` scales as `exp(-new_top)` does, which `shifts.py`
checks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilec.gradients import building as b
from tilec.gradients.graph import Node, Recurrence, reachable
from tilec.gradients.rewriting import Rewriter
from tilec.gradients.shifts import Irregular, Responses, usual_side


def results_of(loop: Recurrence) -> list[Node]:
    results = [_sum(loop, i) or _extreme(loop, i) or loop.final(i) for i in range(len(loop.carried))]
    for i, carried in enumerate(loop.carried):
        if results[i].kind == "final" and carried.dtype.is_float:
            others = [j for j in _variables_in(loop, loop.following[i]) if j != i]
            sums = (_rescaled_sum(loop, i, j, results[j]) for j in others)
            results[i] = next(filter(None, sums), results[i])
    return results


def _variables_in(loop: Recurrence, node: Node, but: Node | None = None) -> list[int]:
    """Those that one trip reads for it, other than through `but`."""
    found = reachable([node], lambda x: loop.level in x.levels and x not in loop.carried and x is not but)
    return [i for i, carried in enumerate(loop.carried) if carried in found]


class _Line(NamedTuple):
    """`variable * factors + rest`."""

    factors: tuple[Node, ...] = ()
    rest: Node | None = None

    def plus(self, term: Node) -> _Line:
        return self._replace(rest=term if self.rest is None else b.add(self.rest, term))


def _line(loop: Recurrence, i: int, node: Node) -> _Line | None:
    if node is loop.carried[i]:
        return _Line()
    if node.kind == "fma":
        node = b.add(b.mul(*node.operands[:2]), node.operands[2])
    if node.kind not in ("add", "sub", "mul", "select"):
        return None
    own = [x for x in node.operands if i in _variables_in(loop, x)]
    lines = [_line(loop, i, x) for x in own]
    if node.kind == "select":
        if own != list(node.operands[1:]) or any(line is None or line.factors for line in lines):
            return None
        zero = b.constant(0, node.dtype)
        return _Line((), b.select(node.operands[0], *(line.rest or zero for line in lines if line)))
    if len(own) != 1 or (line := lines[0]) is None:
        return None
    other = node.operands[own[0] is node.operands[0]]
    if node.kind == "mul":
        return _Line((*line.factors, other), line.rest and b.mul(line.rest, other))
    if node.kind == "add":
        return line.plus(other)
    return line.plus(b.apply("neg", other)) if other is node.operands[1] else None


def _sum(loop: Recurrence, i: int) -> Node | None:
    if (line := _line(loop, i, loop.following[i])) is None or line.factors:
        return None
    if line.rest is None:
        return loop.initial[i]
    return b.add(loop.initial[i], b.over(loop.level, b.broadcast(line.rest, loop.carried[i].extents)))


def _unguarded(loop: Recurrence, i: int) -> tuple[list[Node], Node]:
    """The conditions on which a trip changes a variable, and what it becomes then."""
    conditions, node = list[Node](), loop.following[i]
    while node.kind == "select" and not node.operands[0].extents and loop.carried[i] in node.operands[1:]:
        condition, chosen, other = node.operands
        is_skipped = chosen is loop.carried[i]
        conditions.append(b.apply("not", condition) if is_skipped else condition)
        node = other if is_skipped else chosen
    return conditions, node


def _extreme(loop: Recurrence, i: int) -> Node | None:
    conditions, node = _unguarded(loop, i)
    if node.kind not in ("max", "min") or loop.carried[i] not in node.operands or not node.dtype.is_float:
        return None
    term = node.operands[node.operands[0] is loop.carried[i]]
    if any(_variables_in(loop, x) for x in (term, *conditions)) or not _reduces_tiles(term, node, loop):
        return None
    term = b.select(b.all_of(conditions), term, -math.inf if node.kind == "max" else math.inf)
    return b.apply(node.kind, loop.initial[i], b.over(loop.level, term, node.kind))


def _reduces_tiles(term: Node, result: Node, loop: Recurrence) -> bool:
    """Then ties share the gradient as in one `max`, whatever the tiles' size."""
    inner = term.operands[0] if term.kind == "view" else term
    if inner.kind != "reduce" or inner.detail[1] != result.kind or term.extents != result.extents:
        return False
    return inner.operands[0].extents[inner.detail[0]] is loop.level


def _rescaled_sum(loop: Recurrence, i: int, j: int, last_top: Node) -> Node | None:
    """Variable `i` as a sum that is kept relative to variable `j`."""
    (conditions, node), (its_conditions, new_top), top = (
        _unguarded(loop, i),
        _unguarded(loop, j),
        loop.carried[j],
    )
    line = _line(loop, i, node)
    if line is None or line.rest is None or len(line.factors) != 1 or conditions != its_conditions:
        return None
    keep = line.factors[0]
    if _variables_in(loop, new_top) != [j] or not _only_rises(new_top, top):
        return None
    if any(_variables_in(loop, x, but=new_top) for x in (line.rest, *conditions)):
        return None
    power = b.without_views(keep)
    if power.kind not in ("exp", "exp2") or not _is_linear(power.operands[0], (top, new_top), loop):
        return None
    try:
        to_old, to_new = Responses(top, [new_top]).of(keep), Responses(new_top, [top])
        is_sum = all((found := to_new.of(x)) and to_old and found.cancels(to_old) for x in (keep, line.rest))
    except Irregular:
        return None
    if not is_sum:
        return None
    rewriter = Rewriter({new_top: last_top, top: loop.initial[j]}.get)
    term = b.select(b.all_of(conditions), rewriter.node(line.rest), 0)
    total = b.over(loop.level, b.broadcast(term, node.extents))
    return total if loop.initial[i].number == 0 else b.add(b.mul(loop.initial[i], rewriter.node(keep)), total)


def _only_rises(new_top: Node, top: Node) -> bool:
    """So that no term overflows beside the last one. A cap on it does no harm."""
    if new_top.kind == "min" and new_top.operands[1].number is not None:
        new_top = new_top.operands[0]
    return new_top.kind == "max" and any(x is top or _only_rises(x, top) for x in new_top.operands)


def _is_linear(node: Node, leaves: Sequence[Node], loop: Recurrence) -> bool:
    """Whether it is a sum of multiples of the leaves, with no constant."""
    recurse = functools.partial(_is_linear, leaves=leaves, loop=loop)
    if node in leaves:
        return True
    if node.kind == "select":
        return (side := usual_side(node)) is not None and recurse(side)
    if node.kind in ("mul", "div"):
        varying = [x for x in node.operands if x.extents or loop.level in x.levels]
        return len(varying) == 1 and recurse(varying[0])
    return node.kind in ("view", "broadcast", "neg", "add", "sub") and all(map(recurse, node.operands))
