"""Reverse mode over one stage's graph: from the gradients of what it writes to those of what it loads.

A gradient has a *scope*: the levels over whose trips it is still to be summed. It leaves a loop as a sum,
where it reaches a value that does not change in that loop. The gradient of a load keeps its whole scope, as a
`Site`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from xdsl.dialects.builtin import LocationAttr

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.gradients import building as b
from tilec.gradients.activity import on_the_way
from tilec.gradients.derivatives import BOUNDED, DERIVATIVES, PROPORTIONAL, partials_of, without_overflow
from tilec.gradients.extremes import shares_in_loop, shares_in_tile
from tilec.gradients.graph import (
    Access,
    Buffer,
    Combiner,
    Index,
    Level,
    Node,
    Recurrence,
    Scope,
    current,
    in_order,
    refusal,
)
from tilec.gradients.indexing import put_back, unrepeated
from tilec.gradients.infinities import (
    are_live,
    has_terms,
    is_finite,
    is_infinite_in_padding,
    is_singular,
    may_be_dropped,
)
from tilec.gradients.inverses import inverse_in
from tilec.gradients.keeping import Keeper
from tilec.gradients.positions import inside, length, value_of
from tilec.gradients.products import ONE, Product, has_trips, total
from tilec.gradients.scans import scan_gradients
from tilec.gradients.stacking import stacked


class Seed(NamedTuple):
    value: Node
    scope: Scope
    gradient: Product  # in terms of what the backward pass knows


class Site(NamedTuple):
    """For every trip of the scope, the gradient is to be added to these elements."""

    buffer: Buffer
    scope: Scope
    access: Access
    gradient: Product
    location: LocationAttr
    is_distinct: bool = False  # a gather that is known to name no element twice


# Gives a tile of zeros like the node, with a gradient added at some places; None if no tensor can hold it.
Scatter = Callable[[Node, Scope, Product, Access], Node | None]


class Reverse:
    def __init__(self, keeper: Keeper, active: set[Node], scatter: Scatter) -> None:
        self._keeper, self._known, self._active, self._scatter = keeper, keeper.known.node, active, scatter
        self._terms: defaultdict[Node, dict[Scope, list[Product]]] = defaultdict(dict)
        self._items: defaultdict[Node, dict[Scope, dict[int, Product]]] = defaultdict(dict)
        self._adjoints: dict[Node, tuple[Recurrence, int]] = {}  # by the forward's carried value
        self._taken = b.truth()  # whether the branches around the node at hand are
        self._stores_past_edge = any(map(may_be_dropped, keeper.stage.writes))
        self.sites: list[Site] = []

    def run(self, seeds: Sequence[Seed]) -> None:
        nodes = on_the_way((seed.value for seed in seeds), self._active)
        self._begin_recurrences([x for x in reversed(nodes) if x.kind == "carried"])
        for seed in seeds:
            self._send(seed.value, seed.scope, seed.gradient)
        for node in nodes:
            current().location = node.location
            for scope, terms in self._terms.pop(node, {}).items():
                gradient = total(terms, node.dtype.wide)
                self._taken = gradient.condition if node.kind == "index" or _is_product(node) else b.truth()
                self._rule(node, scope, replace(gradient, name=f"d{node.name}") if node.name else gradient)
            for scope, given in self._items.pop(node, {}).items():
                self._taken = b.any_of(gradient.condition for gradient in given.values())
                self._along_an_axis(node, scope, given)
            if node.kind == "carried":
                (forward, own), (loop, i) = node.detail, self._adjoints[node]
                self._taken = self._known(forward.guard)
                self._send(forward.initial[own], in_order(forward.around), ONE * loop.final(i))

    def _begin_recurrences(self, variables: Iterable[Node]) -> None:
        """The gradients of a loop's variables are the variables of a loop that runs the other way."""
        by_loop: dict[Recurrence, list[Node]] = {}
        for variable in variables:
            by_loop.setdefault(variable.detail[0], []).append(variable)
        known = self._keeper.known
        for forward, carried in by_loop.items():
            types = [(x.dtype.wide, known.extents(x.extents)) for x in carried]
            loop = Recurrence(
                known.level(forward.level), map(known.level, forward.around), types, descends=True
            )
            loop.initial = [b.constant(0, *type) for type in types]
            loop.following, guard = list(loop.initial), known.node(forward.guard)
            for i, (variable, adjoint) in enumerate(zip(carried, loop.carried)):
                self._adjoints[variable], adjoint.name = (loop, i), variable.name and f"d{variable.name}"
                scope = (*in_order(forward.around), forward.level)
                self._send(forward.following[variable.detail[1]], scope, (ONE * adjoint).where(guard))

    def _send(self, node: Node, scope: Scope, gradient: Product) -> None:
        if node not in self._active:
            return
        gradient = gradient.where(self._taken)  # a mere 0 would not hide a NaN of a branch that is not taken
        if not _is_loaded(node):
            while scope and not scope[-1].source.is_grid and scope[-1] not in node.levels:
                level = self._keeper.known.level(scope[-1])
                gradient = stacked(gradient, level) or gradient.summed_over(level, node.dtype.wide)
                gradient = gradient.where(has_trips(level, [node]))
                scope = scope[:-1]
        self._terms[node].setdefault(scope, []).append(gradient)

    def _send_broadcast(self, node: Node, user: Node, scope: Scope, gradient: Product) -> None:
        if node in self._active:
            extents, own = (self._keeper.known.extents(x.extents) for x in (user, node))
            if extents != own:
                name = b.without_views(node).name
                gradient = replace(gradient, name=name and f"d{name}")
            self._send(node, scope, gradient.summed_to(extents, own, user.dtype.wide))

    def _rule(self, node: Node, scope: Scope, gradient: Product) -> None:
        if node.kind == "opaque":
            hint = "keep the value in a variable, or read it in a later grid"
            raise refusal("the gradient of what a grid reads back from a tensor like this is not built", hint)
        if not all(
            x.dtype.is_float for x in (node, *node.operands[-1:] * (node.kind in ("cast", "bitcast")))
        ):
            raise refusal("what is made of a float's bits has no derivative", "wrap it in `stop_gradient`")
        if node.kind in DERIVATIVES:
            self._elementwise(node, scope, gradient)
        elif rule := getattr(self, f"_of_{node.kind}", None):
            rule(node, scope, gradient)
        else:
            name = node.detail[0].name if node.kind == "operation" else node.kind
            raise refusal(f"`{name}` has no derivative", "wrap it in `stop_gradient`")

    def _elementwise(self, node: Node, scope: Scope, gradient: Product) -> None:
        result = self._keeper.as_factor(node) if node.kind in PROPORTIONAL else self._known(node)
        partials = partials_of(node, result, [self._known(x) for x in node.operands])
        if node.kind == "cast" and node.dtype is dtypes.f64:
            gradient = ONE * gradient.value(dtypes.f32)
        for i, (operand, partial) in enumerate(zip(node.operands, partials)):
            if partial:
                product = gradient if partial == ONE else self._keeper.shortened(gradient * partial)
                source = node.operands[1 - i] if node.kind in ("mul", "fma") else node
                if partial.factors and node.kind not in BOUNDED and self._may_hide(source):
                    product = product.where(gradient.shows(partial))
                product = without_overflow(product, result) if node.kind in ("exp", "exp2") else product
                self._send_broadcast(operand, node, scope, replace(product, name=gradient.name))

    def _may_hide(self, node: Node) -> bool:
        """Whether it may be infinite in the padding past an edge."""
        return (is_singular if self._stores_past_edge else is_infinite_in_padding)([node])

    def _of_view(self, node: Node, scope: Scope, gradient: Product) -> None:
        self._send(node.operands[0], scope, gradient.view(_undoing(node)))

    def _of_dot(self, node: Node, scope: Scope, gradient: Product) -> None:
        extents = self._keeper.known.extents(node.extents)
        for own, other, is_left in zip(node.operands, node.operands[::-1], (True, False)):
            if own in self._active:
                known = self._known(other)
                if is_singular([other]):
                    known = _where_needed(known, gradient, is_left, self._may_hide(other))
                product = _contracted(gradient, extents, known, is_left)
                outer, summed = Product(product.factors[:-1]), ONE * product.factors[-1]
                product = product.where(has_terms(length(extents[-1 if is_left else -2]), outer.factors))
                self._send(
                    own, scope, product.where(outer.shows(summed)) if self._may_hide(other) else product
                )

    def _of_reduce(self, node: Node, scope: Scope, gradient: Product) -> None:
        (axis, kind), source = node.detail, self._known(node.operands[0])
        if kind == "mul":
            parameters = b.parameters([source.dtype])
            product = Combiner(parameters, (b.mul(*parameters),))
            gradient = scan_gradients(
                product, [source], axis, False, {0: _at_the_end(gradient, source, axis)}, self._may_hide(node)
            )[0]
        elif kind != "add":  # ties share it
            best = self._known(node) if _is_loaded(source) and self._keeper.is_exact(source) else None
            gradient *= shares_in_tile(kind, source, axis, best)
        self._send(node.operands[0], scope, gradient)

    def _of_loop(self, node: Node, scope: Scope, gradient: Product) -> None:
        (level, kind), (term,) = node.detail, node.operands
        if kind == "add":
            self._send(term, (*scope, level), gradient)
            return
        # A maximum of tiles' maxima: the gradient goes straight to the elements, which share it.
        known, guard = self._keeper.known, b.truth()
        if term.kind == "select":
            condition, chosen, other = term.operands
            guard, term = (condition, chosen) if other.number else (b.apply("not", condition), other)
        own = b.without_views(term)
        source, back = (
            self._known(own.operands[0]),
            _undoing(term) if term.kind == "view" else range(len(own.extents)),
        )
        shares = shares_in_loop(kind, source, own.detail[0], known.level(level), self._known(guard))
        self._send(own.operands[0], (*scope, level), gradient.view(back) * shares)

    def _of_carried(self, node: Node, scope: Scope, gradient: Product) -> None:
        loop, i = self._adjoints[node]
        loop.following[i] = b.add(loop.following[i], gradient.value(node.dtype.wide, loop.carried[i].extents))

    def _of_final(self, node: Node, scope: Scope, gradient: Product) -> None:
        if inverse := inverse_in(node):
            dtype = self._keeper.inverse_type(node)
            self._send(inverse.matrix, scope, inverse.gradient(gradient, self._known(node), dtype))
            return
        loop, i = self._adjoints[node.detail[0].carried[node.detail[1]]]
        loop.initial[i] = b.add(loop.initial[i], gradient.value(node.dtype.wide, loop.carried[i].extents))

    def _of_load(self, node: Node, scope: Scope, gradient: Product) -> None:
        own, buffer = self._keeper.known.access(node.access), node.detail[0]
        self._to_the_fill(node, scope, gradient, inside(own, buffer.shape))
        self._add_site(buffer, scope, own, gradient)

    def _add_site(
        self, buffer: Buffer, scope: Scope, access: Access, gradient: Product, is_distinct: bool = False
    ) -> None:
        scope, gradient = tuple(map(self._keeper.known.level, scope)), gradient.where(access.mask)
        self.sites.append(
            Site(buffer, scope, access._replace(mask=b.truth()), gradient, current().location, is_distinct)
        )

    def _to_the_fill(self, node: Node, scope: Scope, gradient: Product, is_read: Node) -> None:
        if is_read.number != 1:
            self._send_broadcast(node.operands[0], node, scope, gradient.where(b.apply("not", is_read)))

    def _of_index(self, node: Node, scope: Scope, gradient: Product) -> None:
        base, known, dtype = node.operands[-1], self._keeper.known, node.dtype.wide
        access, extents = known.access(node.access), known.extents(base.extents)
        if node.operands[0] in self._active:
            self._to_the_fill(node, scope, gradient, inside(access, extents))
        if base not in self._active:
            return
        if node.detail[0] == "reshape":
            self._send(base, scope, ONE * b.reshape(gradient.value(dtype, access.extents), extents))
        elif node.detail[0] == "repeat":
            self._send(base, scope, unrepeated(gradient, access.extents, extents, dtype))
        elif base.kind == "item" and base.operands[0].kind == "sort":  # so a top-k has just k to put back
            sort = base.operands[0]
            taken = b.index(b.sort(sort.operands[0], *sort.detail[:2])[1], node.access)
            indices = b.with_item(access.indices, sort.detail[0], b.at(known.node(taken)))
            is_distinct = not any(x.start.extents for x in access.indices)
            access = Access(indices, access.extents, inside(access, extents))
            self._gathered(sort.operands[0], scope, gradient, access, is_distinct)
        else:
            self._gathered(base, scope, gradient, access, False)

    def _gathered(
        self, base: Node, scope: Scope, gradient: Product, access: Access, is_distinct: bool
    ) -> None:
        known, source = self._keeper.known, base.operands[0] if base.kind == "cast" else base
        extents = known.extents(base.extents)

        def through_memory(gradient: Product, access: Access) -> Node | None:
            gradient = gradient.where(inside(access, extents))
            if source.kind != "load" or source.operands[0] in self._active or source.operands[1].number != 1:
                return self._scatter(known.node(base), tuple(map(known.level, scope)), gradient, access)
            outer = known.access(source.access)
            if any(x.start.extents for x in outer.indices):
                return self._scatter(known.node(base), tuple(map(known.level, scope)), gradient, access)
            self._add_site(source.detail[0], scope, composed(outer, access), gradient, is_distinct)
            return b.constant(0, base.dtype)

        result = put_back(gradient, access, extents, base.dtype.wide, through_memory)
        if result.scale:
            self._send(base, scope, result)

    def _of_item(self, node: Node, scope: Scope, gradient: Product) -> None:
        self._items[node.operands[0]].setdefault(scope, {})[node.detail] = gradient

    def _along_an_axis(self, node: Node, scope: Scope, given: dict[int, Product]) -> None:
        axis, is_reversed, combiner = node.detail
        operands = [self._known(x) for x in node.operands]
        extents = operands[0].extents
        if node.kind == "sort":
            positions = b.sort(operands[0], axis, is_reversed)[1]
            if isinstance(extents[axis], Size):
                self._gathered(
                    node.operands[0],
                    scope,
                    given[0],
                    b.along(extents, axis, b.at(positions), extents[axis]),
                    True,
                )
            else:
                back = b.along(extents, axis, b.at(b.sort(positions, axis, False)[1]), extents[axis])
                self._send(
                    node.operands[0], scope, ONE * b.index(given[0].value(node.dtype.wide, extents), back)
                )
            return
        count = len(combiner.results)
        if node.kind == "fold":
            is_empty = b.apply("le", value_of(length(extents[axis])), 0)
            for i, gradient in given.items():
                self._send_broadcast(node.operands[count + i], node, scope, gradient.where(is_empty))
            given = {i: _at_the_end(gradient, operands[0], axis) for i, gradient in given.items()}
        found = scan_gradients(combiner, operands[:count], axis, is_reversed, given, self._may_hide(node))
        for i, gradient in found.items():
            self._send(node.operands[i], scope, gradient)


def composed(outer: Access, inner: Access) -> Access:
    """The elements of a tensor that `inner` takes from the tile that `outer` loads."""

    def index(where: Index) -> Index:
        if where.axis < 0:
            return where
        own = inner.indices[where.axis]
        return Index(b.add(where.start, b.mul(own.start, where.step)), b.mul(own.step, where.step), own.axis)

    return b.elements(map(index, outer.indices), inner.extents)


def _undoing(view: Node) -> list[int]:
    return [view.detail.index(i) if i in view.detail else -1 for i in range(len(view.operands[0].extents))]


def _is_product(node: Node) -> bool:
    return node.kind == "reduce" and node.detail[1] == "mul"


def _is_loaded(node: Node) -> bool:
    while node.kind in ("view", "cast"):
        node = node.operands[0]
    return node.kind == "load"


def _at_the_end(gradient: Product, source: Node, axis: int) -> Product:
    last = value_of(length(source.extents[axis]) - 1)
    return gradient.where(b.apply("eq", b.iota(source.extents, axis), last))


def _where_needed(other: Node, gradient: Product, is_left: bool, may_hide: bool) -> Node:
    """A product's other operand, with zeros for the infinities that only dropped elements came from."""
    kept = len(other.extents) - (2 if is_left else 1)
    summed = len(other.extents) - (1 if is_left else 2)
    lines = [x for x in gradient.masks if x.varies_along(summed) and not x.varies_along(kept)]
    rest = [*(x for x in gradient.masks if x.varies_along(kept)), *are_live(gradient.factors)]
    if may_hide and any(x.varies_along(summed) for x in rest):
        live = b.reduce("max", b.cast(b.all_of(rest), dtypes.i32), kept)
        lines.append(b.apply("or", b.apply("ne", live, 0), is_finite(other)))
    return b.select(b.all_of(lines), other, 0)


def _scaled_load(node: Node) -> tuple[Node, Node] | None:
    """The 16-bit matrix and the vector of `(x * scales).to(T)`, where `x` is loaded as a `T`."""
    if node.kind != "cast" or node.dtype.bits != 16 or (product := node.operands[0]).kind != "mul":
        return None
    scales, matrix = sorted(product.operands, key=b.rank_of)
    load = b.uncast(matrix)
    is_as_loaded = load.kind == "load" and (load.dtype, load.extents) == (node.dtype, node.extents)
    return (load, scales) if is_as_loaded and b.rank_of(scales) == 1 and not is_singular([scales]) else None


def _contracted(
    gradient: Product, extents: Sequence[Size | int | Level], other: Node, is_left: bool
) -> Product:
    """`gradient @ other.T` for the left operand, and `other.T @ gradient` for the right."""
    summed, kept = (len(extents) - 1, len(extents) - 2) if is_left else (len(extents) - 2, len(extents) - 1)
    # A matrix that is computed takes all vectors along, so that both operands' gradients share it.
    is_computed = any(
        x.varies_along(summed) and x.varies_along(kept) and not _is_loaded(x) for x in gradient.factors
    )
    inner, outer = gradient.split(lambda x: x.varies_along(summed) or (is_computed and x.varies_along(kept)))
    dtype = other.dtype if other.dtype.bits >= 16 else dtypes.bf16
    if (scaled := _scaled_load(other)) and not scaled[1].varies_along(summed):
        other, outer = scaled[0], outer * b.transposed(scaled[1])  # so that it is read as it lies
    vectors = [x for x in inner.factors if not x.varies_along(kept)]
    matrices = [x for x in inner.factors if x.varies_along(kept)]
    if (
        not inner.masks
        and len(matrices) == 1
        and _is_loaded(matrices[0])
        and not _is_loaded(other)
        and vectors
    ):
        # The other operand is in registers anyway, so it takes the vectors, and this one is read as it lies.
        computed = other.operands[0] if other.kind == "cast" and other.dtype.bits >= 16 else other
        other, inner = Product((computed, *vectors)).value(dtype, other.extents), Product((*matrices,))
    own, other = inner.value(dtype, extents), b.transposed(b.cast(other, dtype))
    return outer * (b.dot(own, other) if is_left else b.dot(other, own))
