"""A softmax's probabilities from one FMA and one `exp2` each, in a loop of products.

    exp(s * scale - top) / total          ─►          exp2(fma(s, scale * log2(e), -shift))

`shift` has a row's maximum and its sum in one number, as a log-sum-exp does. The FMA's terms are rounded
before they cancel, so this is right to 2⁻¹⁴ only while `|shift|` is moderate, as in `fold-exponents`. A flag
tells when one is not, and then the same stages run again in the exact form.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.gradients import building as b
from tilec.gradients.graph import Access, Buffer, Node, Task, Write, in_order, level_of, reachable
from tilec.gradients.keeping import in_place
from tilec.gradients.limits import is_finite
from tilec.gradients.products import Product
from tilec.gradients.rewriting import Image, Rewriter
from tilec.gradients.whole import filling

_LOG2_E = math.log2(math.e)
_LARGEST_SHIFT = 256 * _LOG2_E


class _Power(NamedTuple):
    """`exp2(scores * slope - top)`, and 0 where the mask does not hold."""

    scores: Node
    slope: Node
    top: Node
    mask: Node


def _unscaled(node: Node, slope: Node) -> tuple[Node, Node]:
    """The tile without its scalar factors, which go into the slope."""
    while node.kind in ("mul", "div"):
        kind, (tile, factor) = node.kind, node.operands
        tile, factor = (factor, tile) if kind == "mul" and not tile.extents else (tile, factor)
        if factor.extents or factor.levels:
            break
        if slope.number and factor.number:
            slope = b.constant(slope.number * factor.number ** (1 if kind == "mul" else -1), dtypes.f32)
        else:
            slope = b.apply(kind, slope, factor)
        node = tile
    return node, slope


def _power(node: Node) -> _Power | None:
    if node.kind not in ("exp", "exp2") or node.dtype is not dtypes.f32:
        return None
    difference, outer = _unscaled(
        node.operands[0], b.constant(_LOG2_E if node.kind == "exp" else 1, dtypes.f32)
    )
    if difference.kind != "sub":
        return None
    scores, top = difference.operands
    if not 0 < b.rank_of(top) < b.rank_of(scores) or not top.levels < scores.levels:
        return None
    is_saved = all(x.kind not in ("dot", "reduce", "loop", "carried") for x in reachable([top]))
    if not is_saved or not any(x.kind == "dot" for x in reachable([scores])):
        return None
    (scores, slope), mask = _unscaled(scores, outer), b.truth()
    if scores.kind == "select" and scores.operands[2].number == -math.inf and (slope.number or 0) > 0:
        mask, (scores, slope) = scores.operands[0], _unscaled(scores.operands[1], slope)
    top = b.view(b.mul(top.operands[0], outer), top.detail) if top.kind == "view" else b.mul(top, outer)
    return _Power(scores, slope, top, mask)


def _vanishes(node: Node, mask: Node) -> bool:
    """Whether it is 0 anyway where the mask does not hold, as a probability times what is finite."""
    if node.kind != "mul":
        return (power := _power(node)) is not None and power.mask is mask
    sides = node.operands, node.operands[::-1]
    return any(_vanishes(x, mask) and (b.rank_of(y) < 2 or is_finite(y)) for x, y in sides)


class Exponents:
    """For one stage. `originals` has what its spilled values are."""

    def __init__(self, originals: Mapping[Node, Node]) -> None:
        self._originals = originals
        self._rewriter = Rewriter(self._quick, enters_loops=True)
        self._shifts: dict[Node, None] = {}
        self._flag = Buffer("is_coarse", dtypes.i32, (Size.of(1),), self._flagging)
        self.is_unsafe = b.load(self._flag, b.elements([b.at()], ()))

    def quickened(self, gradient: Product) -> Product | None:
        if not any(
            x.kind == "dot" and any(map(_power, reachable(x.operands))) for x in reachable(gradient.nodes)
        ):
            return None
        quick = gradient.map(self._rewriter.node)
        return None if quick == gradient else quick

    def _quick(self, node: Node) -> Node | None:
        if node.kind == "select" and node.operands[2].number == 0 and _vanishes(*node.operands[1::-1]):
            return self._rewriter.node(node.operands[1])
        share, own = node.operands if node.kind == "mul" else (None, node)
        if (power := _power(own)) is None:
            return None
        shift = b.without_views(power.top)
        if share:
            axes, share = share.detail if share.kind == "view" else None, b.without_views(share)
            share = self._originals.get(share, share)
            is_alike = (
                axes == (power.top.detail if power.top.kind == "view" else None)
                and share.extents == shift.extents
            )
            if (
                not is_alike
                or share.kind != "div"
                or share.operands[0].number != 1
                or share.levels != shift.levels
            ):
                return None
            shift = b.add(shift, b.apply("log2", share.operands[1]))
        shift = b.apply("neg", shift)
        shift.name = shift.name or "shift"
        self._shifts[shift] = None
        shift = b.view(shift, power.top.detail) if power.top.kind == "view" else shift
        is_rising = (power.slope.number or 0) > 0  # then a masked score stays the least
        scores = b.select(power.mask, power.scores, -math.inf) if is_rising else power.scores
        result = b.apply("exp2", b.apply("fma", scores, power.slope, shift))
        result.name = result.name or own.name
        return result if is_rising else b.select(power.mask, result, 0)

    def _flagging(self) -> list[Task]:
        writes: dict[object, list[Write]] = {}
        for shift in self._shifts:
            rewriter = Rewriter()
            for level in in_order(shift.levels):  # as the stage that spills it has them
                ends = rewriter.node(level.low), rewriter.node(level.high)
                rewriter.images[level] = Image.of(level_of(level.source, *ends, is_copy=True))
            is_large = b.apply("not", b.apply("le", b.apply("abs", shift), _LARGEST_SHIFT))
            access = Access((b.at(b.constant(0, extents=shift.extents)),), shift.extents, is_large)
            one = b.constant(1, dtypes.i32)
            write = rewriter.write(
                Write("atomic_max", self._flag, in_order(shift.levels), access, one, shift.location)
            )
            writes.setdefault(write.scope, []).append(write)
        return [filling(self._flag), *(Task(in_place(own[0]).grid, tuple(own)) for own in writes.values())]
