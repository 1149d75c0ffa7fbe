"""A gradient, kept as a product whose factors are multiplied only when they must be.

A factor that does not vary along a sum stays outside it. So attention's `do / total` never exists: the tensor
cores read `do` as it lies in memory, and `1 / total` joins the probabilities. A mask is applied last, so that
what a `where` has not chosen gets exactly 0, even if its own derivative is infinite there.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilec import dtypes
from tilec.dtypes import DType
from tilec.gradients import building as b
from tilec.gradients.graph import Extent, Level, Node, current, interned, reachable
from tilec.gradients.infinities import are_live, has_terms, is_finite, is_singular
from tilec.gradients.positions import is_at_most, is_data, length, polynomial, trips, value_of


@dataclass(frozen=True)
class Product:
    """`scale` times the `factors` where all `masks` hold, and else 0. They all broadcast."""

    factors: tuple[Node, ...] = ()
    masks: tuple[Node, ...] = ()
    scale: float = 1
    name: str | None = None

    def __mul__(self, other: Product | Node | float) -> Product:
        if isinstance(other, Product):
            return Product(self.factors + other.factors, self.masks, self.scale * other.scale).where(
                *other.masks
            )
        if not isinstance(other, Node):
            return replace(self, scale=self.scale * other)
        if other.number is not None:
            return self * other.number
        if other.kind == "broadcast" or (
            other.kind == "cast" and other.dtype is other.operands[0].dtype.wide
        ):
            return self * other.operands[0] if other.operands[0].dtype.is_float else self._with(other)
        return self._with(other)

    def _with(self, factor: Node) -> Product:
        return Product((*self.factors, factor), self.masks, self.scale)

    def __neg__(self) -> Product:
        return self * -1

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.factors + self.masks

    @property
    def condition(self) -> Node:
        """A scalar without which it is 0 everywhere."""
        return b.all_of(map(_implied, self.masks))

    def where(self, *masks: Node) -> Product:
        new = (mask for mask in masks if mask.number != 1)
        return replace(self, masks=tuple(dict.fromkeys((*self.masks, *new))))

    def shows(self, partial: Product) -> Node:
        """A mask for its product with a partial derivative, which fails where that is 0 times an infinity."""
        if not partial.factors:
            return b.truth()
        value = Product(partial.factors).value(partial.factors[0].dtype.wide)
        return b.apply("or", b.all_of(are_live(self.factors)), is_finite(value))

    def map(self, change: Callable[[Node], Node]) -> Product:
        product = functools.reduce(Product.__mul__, map(change, self.factors), Product(scale=self.scale))
        return replace(product.where(*map(change, self.masks)), name=self.name)

    def view(self, axes: Sequence[int]) -> Product:
        return self.map(lambda x: b.view(x, axes) if x.extents else x)

    def value(self, dtype: DType, extents: Sequence[Extent] | None = None) -> Node:
        """The small factors are multiplied first."""
        wide = dtypes.f64 if dtypes.f64 in (dtype, *(x.dtype for x in self.factors)) else dtypes.f32
        factors = sorted(self.factors, key=lambda x: (sum(e != 1 for e in x.extents), x.order))
        if self.scale not in (1, -1) or not factors:
            factors.insert(0, b.constant(self.scale, wide))
        result = factors[0] if len(factors) == 1 else _multiplied(factors, wide)
        if self.scale == -1 and self.factors:
            result = b.apply("neg", b.cast(result, wide))
        masks = [x for x in self.masks if len(self.factors) != 1 or not _is_masked(self.factors[0], x)]
        result = b.select(b.all_of(mask for mask in masks if mask.extents), result, 0)
        if result not in self.factors and result.kind != "constant":
            result.name = result.name or self.name
        result = b.cast(result, dtype) if extents is None else b.broadcast(b.cast(result, dtype), extents)
        return b.select(b.all_of(mask for mask in masks if not mask.extents), result, 0)

    def split(self, varies: Callable[[Node], bool]) -> tuple[Product, Product]:
        """What must be inside a sum, and what can stay outside. A mask takes along what it must hide."""
        masks = tuple(filter(varies, self.masks))
        inner = [x for x in self.factors if varies(x) or (masks and (x.extents or _may_be_infinite(x)))]
        outer = tuple(x for x in self.factors if x not in inner)
        other_masks = tuple(mask for mask in self.masks if mask not in masks)
        return Product(tuple(inner), masks, 1, self.name), Product(outer, other_masks, self.scale)

    def summed_along(self, axis: int, extent: Extent, dtype: DType) -> Product:
        inner, outer = self.split(lambda x: x.varies_along(axis))
        outer = outer.where(has_terms(length(extent), outer.factors))
        if inner.nodes:
            result = b.reduce("add", replace(inner, name=None).value(dtype), axis)
            result.name = result.name or self.name
            return replace(outer * result, name=self.name)
        count = length(extent)
        return outer * (b.cast(value_of(count), dtype) if count.constant is None else count.constant)

    def summed_over(self, level: Level, dtype: DType) -> Product:
        inner, outer = self.split(lambda x: level in x.levels)
        result = b.over(level, replace(inner, name=None).value(dtype))
        result.name = result.name or self.name or "acc"
        outer = outer.where(has_trips(level, outer.factors), has_terms(trips(level), outer.factors))
        return replace(outer * result, name=self.name)

    def summed_to(self, extents: Sequence[Extent], target: Sequence[Extent], dtype: DType) -> Product:
        """The gradient of a value of the `target` extents, which was broadcast to `extents`."""
        product = self
        for axis, extent in reversed(list(enumerate(extents))):
            if extent != 1 and (not target or target[axis] == 1):
                product = product.summed_along(axis, extent, dtype)
        return product if target else product.view(())


ONE = Product()


def _multiplied(factors: Sequence[Node], dtype: DType) -> Node:
    """It divides by each element, whose reciprocal would overflow if it is subnormal, as in `p * log(p)`."""
    rank = max(map(b.rank_of, factors))
    inverses = [x for x in factors if x.kind == "div" and x.operands[0].number == 1 and b.rank_of(x) == rank]
    inverses = [x for x in inverses if b.uncast(x.operands[1]).dtype.is_float]
    others = [b.cast(x, dtype) for x in factors if x not in inverses]
    result = functools.reduce(b.mul, others) if others else b.constant(1, dtype)
    return functools.reduce(lambda x, y: b.apply("div", x, b.cast(y.operands[1], dtype)), inverses, result)


def has_trips(level: Level, values: Sequence[Node]) -> Node:
    """A mask for values that all trips of a loop share, since `1 / count` is infinite if there is none."""
    low, high = polynomial(level.low), polynomial(level.high)
    may_be_empty = (level.outer or is_data(high - low)) and not is_at_most(low + 1, high)
    is_needed = may_be_empty and any(map(_may_be_infinite, values))
    return b.apply("lt", level.low, level.high) if is_needed else b.truth()


def _may_be_infinite(factor: Node) -> bool:
    """Of a gradient. One that comes in may be, as the slope of `sqrt` is where a sum was empty."""
    return any(x.kind == "load" and x.dtype.is_float for x in reachable([factor])) or is_singular([factor])


def _implied(mask: Node) -> Node:
    mask = b.without_views(mask)
    if not mask.extents:
        return mask
    return b.apply(mask.kind, *map(_implied, mask.operands)) if mask.kind in ("and", "or") else b.truth()


def _is_masked(node: Node, mask: Node) -> bool:
    return ("is masked", b.without_views(node), b.without_views(mask)) in current().interned


def reciprocal(node: Node) -> Product:
    if node.kind == "broadcast":
        return reciprocal(node.operands[0])
    if node.kind == "view":
        return reciprocal(node.operands[0]).view(node.detail)
    if node.number:
        return ONE * (1 / node.number)
    inverse = b.apply("div", 1, node)
    inverse.name = inverse.name or (node.name and f"inverse_{node.name}")
    return ONE * inverse


def total(products: Sequence[Product], dtype: DType) -> Product:
    """Their sum, with what they have in common outside it."""
    alike: dict[object, Product] = {}
    for product in products:
        key = frozenset(Counter(product.factors).items()), frozenset(product.masks)
        alike[key] = replace(product, scale=product.scale + alike[key].scale) if key in alike else product
    first, *others = products = _without_complements(list(alike.values()))
    if not others:
        return first
    common = functools.reduce(Counter.__and__, (Counter(x.factors) for x in products))
    masks = [mask for mask in first.masks if all(mask in x.masks for x in others)]
    scale = first.scale if first.scale and all(abs(x.scale) == abs(first.scale) for x in others) else 1
    terms = [
        Product(
            tuple((Counter(x.factors) - common).elements()),
            tuple(mask for mask in x.masks if mask not in masks),
            x.scale / scale,
        )
        for x in products
    ]
    outside = Product(tuple(common.elements()), tuple(masks), scale)
    first, *others = sorted(terms, key=lambda term: term.scale < 0)
    result = first.value(dtype)
    for term in others:
        result = _plus(result, term.value(dtype)) if term.scale >= 0 else b.sub(result, (-term).value(dtype))
    if all(term.masks for term in terms):  # so that it still guards what is multiplied in later
        either = b.any_of(b.all_of(term.masks) for term in terms)
        interned(("is masked", result, either), lambda: True)
        outside = outside.where(either)
    return outside * result


def _without_complements(products: list[Product]) -> list[Product]:
    """`where(c, x, 0) + where(c, 0, x)` is `x`."""
    for one, other in itertools.combinations(products, 2):
        odd = sorted(set(one.masks) ^ set(other.masks), key=hash)
        is_alike = one.scale == other.scale and Counter(one.factors) == Counter(other.factors)
        are_opposite = len(odd) == 2 and odd[1].kind == "not" and odd[1].operands[0] is odd[0]
        if is_alike and are_opposite and (odd[0] in one.masks) != (odd[1] in one.masks):
            joint = replace(one, masks=tuple(x for x in one.masks if x not in odd))
            return _without_complements([joint if x is one else x for x in products if x is not other])
    return products


def _plus(first: Node, second: Node) -> Node:
    is_alike = (first.kind, first.detail, first.extents) == (second.kind, second.detail, second.extents)
    if is_alike and first.kind == "loop" and first.detail[1] == "add":
        return b.over(first.detail[0], _plus(first.operands[0], second.operands[0]))
    return b.add(first, second)
