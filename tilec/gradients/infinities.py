"""Keeps an infinity that no result shows out of the gradients, where it would give `0 * inf`.

    y[0:8] = cumsum(log(x[0:8]) * u)          with 5 elements in each tensor

The last three logarithms are *padding*: they are `-inf`, and their gradient is 0. Under elementwise
operations a mask says so, but after a scan, a sum or a gather only the value does. So a gradient of 0 hides
a factor that padding may have made infinite. It hides no finite one, which the second derivative needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from tilec.abi.sizes import Size
from tilec.analysis.polynomials import is_of_arguments
from tilec.gradients import building as b
from tilec.gradients.graph import (
    Access,
    Buffer,
    Extent,
    Index,
    Level,
    Node,
    Write,
    current,
    interned,
    reachable,
)
from tilec.gradients.positions import as_range, atoms, edges, length, polynomial, value_of

_DIVISIONS = ("div", "remainder", "floor_divide")
_POLES = ("sqrt", "rsqrt", "power", "log", "log2", "log10", "log1p", "lgamma", "asin", "acos")
_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh")
_HUGE = 1e18  # whose square is at the end of f32's range


def is_singular(values: Iterable[Node]) -> bool:
    """Whether one of them, or its derivative, may be infinite where a tensor or a counter gives 0."""
    nodes = reachable(values)
    varying = (x.levels or x.kind in ("load", "iota") for x in reachable(_at_poles(nodes)))
    return any(varying) or any(map(_overflows, nodes))


def is_infinite_in_padding(values: Iterable[Node]) -> bool:
    """The same for what is read past an edge."""
    nodes = reachable(values)
    return _has_padding(_at_poles(nodes), _is_computed) or any(map(_overflows, nodes))


def note_infinities(writes: Iterable[Write]) -> None:
    """For the later stages that load what these store."""
    for write in (x for x in writes if is_infinite_in_padding([x.value])):
        interned(("holds infinities", write.buffer), lambda: True)


def note_results(gradients: Iterable[Buffer]) -> None:
    """A size that they all have needs no care at 0."""
    for size in set.intersection(*(set(x.shape) for x in gradients)):
        interned(("empties all", size), lambda: True)


def has_terms(count: Size, factors: Sequence[Node]) -> Node:
    """A mask for what multiplies a sum of so many terms, if it may be `1 / count`."""
    if ("empties all", count) in current().interned or not is_of_arguments(count):
        return b.truth()
    divisors = reachable(
        _at_poles(reachable(factors, _is_computed)), lambda x: _is_computed(x) and not x.extents
    )
    return b.apply("gt", value_of(count), 0) if set(atoms(count)) & set(divisors) else b.truth()


def _at_poles(nodes: Iterable[Node]) -> Iterator[Node]:
    """The operands that some value makes a result or a slope infinite for."""
    for node in nodes:
        if node.kind in _DIVISIONS and node.dtype.is_float:
            yield node.operands[1]
        elif node.kind in _POLES:
            yield from node.operands
        elif node.kind in ("scan", "fold"):
            kinds = {x.kind for x in reachable(node.detail[2].results)}
            yield from node.operands if kinds & {*_DIVISIONS, *_POLES, *_EXPONENTIALS} else ()


def _overflows(node: Node) -> bool:
    if node.kind in _EXPONENTIALS:  # as in `exp(0 - top)`
        return _has_padding([node], lambda x: _is_computed(x) and not _repeats_its_end(x))
    if node.kind == "load" and ("holds infinities", node.detail[0]) in current().interned:
        return True
    if node.kind == "select" and any(map(_is_huge, node.operands[1:])):  # a row of padding may be all masked
        return _has_padding([node], _is_computed)
    return _is_padded(node) and _is_huge(node.operands[0])


def _is_huge(node: Node) -> bool:
    return node.dtype.is_float and not abs(node.number or 0) < _HUGE


def _has_padding(values: Iterable[Node], enters: Callable[[Node], bool]) -> bool:
    return any(map(_is_padded, reachable(values, enters)))


def _is_computed(node: Node) -> bool:
    return node.kind not in ("load", "start", "stop", "number")


def _repeats_its_end(node: Node) -> bool:
    """A running sum of a load adds only zeros past the edge, so it has no new value there."""
    if node.kind != "scan" or node.detail[1] or [x.kind for x in node.detail[2].results] != ["add"]:
        return False
    source = b.uncast(node.operands[0])
    return source.kind == "load" and source.operands[0].number == 0


def _is_padded(node: Node) -> bool:
    if node.kind == "index":
        is_slice = not node.detail[0] and any(
            x.axis >= 0 and x.start.number is not None for x in node.access.indices
        )
        return is_slice and _strays(node.access, node.operands[-1].extents)
    return node.kind == "load" and _strays(node.access, node.detail[0].shape)


def may_be_dropped(write: Write) -> bool:
    is_scatter = any(as_range(x).start.extents for x in write.access.indices)
    return is_scatter or _strays(write.access, write.buffer.shape)


def _strays(access: Access, shape: Sequence[Extent]) -> bool:
    """Whether its slices or counters may run past an edge. A fixed position or a gather is taken not to."""

    def counts(where: Index) -> bool:
        kinds = {x.kind for x in reachable([where.start], _is_computed)}
        return where.axis >= 0 or "iota" in kinds or (bool(where.start.levels) and "load" not in kinds)

    def is_past(where: Index, dimension: Extent) -> bool:
        extents = access.extents
        if not where.start.extents and polynomial(where.start).constant is not None:
            extents = [
                (x.source.size or x) if isinstance(x, Level) and x is not dimension else x for x in extents
            ]
        return next(edges(b.elements([where], extents), [length(dimension)]), b.truth()).number != 1

    return any(counts(x) and is_past(as_range(x), size) for x, size in zip(access.indices, shape))


def is_finite(node: Node) -> Node:
    return b.apply("lt", b.apply("abs", b.cast(node, node.dtype.wide)), math.inf)


def are_live(factors: Sequence[Node]) -> list[Node]:
    """For each factor of a gradient that may be 0 because an element was dropped, where it is not 0."""

    def drops(node: Node) -> bool:
        if node.kind == "select":
            return 0 in (x.number for x in node.operands[1:])
        return node.kind in ("index", "carried") or (node.kind == "load" and node.detail[0].tasks is not None)

    return [b.apply("ne", b.cast(x, x.dtype.wide), 0) for x in factors if any(map(drops, reachable([x])))]


def times_unless_hidden(gradient: Node, partial: Node) -> Node:
    shows = b.apply("or", b.apply("ne", gradient, 0), is_finite(partial))
    return b.select(shows, b.mul(gradient, partial), 0)
