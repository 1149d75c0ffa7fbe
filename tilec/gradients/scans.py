"""The gradient of a scan with any function is a scan the other way, of a linear recurrence.

With `h[t] = f(h[t - 1], x[t])`, let A and B be the Jacobians of `f` by its earlier and its later argument:

    dh[t] = given[t] + A[t + 1].T @ dh[t + 1]            dx[t] = B[t].T @ dh[t]

Only the entries that are not 0 take part, so a `cumsum` gives a `cumsum`. Nothing is divided.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.gradients import building as b
from tilec.gradients.activity import sources_of
from tilec.gradients.derivatives import DERIVATIVES, partials_of
from tilec.gradients.graph import Combiner, Node, reachable, refusal
from tilec.gradients.infinities import times_unless_hidden
from tilec.gradients.positions import length, value_of
from tilec.gradients.products import ONE, Product, total
from tilec.gradients.rewriting import on_tiles
from tilec.gradients.sections import Section

Matrix = dict[tuple[int, int], Node]  # without its zeros


def scan_gradients(
    combiner: Combiner,
    sources: Sequence[Node],
    axis: int,
    is_reversed: bool,
    given: Mapping[int, Product],
    may_hide: bool,
) -> dict[int, Product]:
    """Those of the sources, from those of some results. If it `may_hide` infinities, 0 times one is 0."""
    count, extents = len(sources), sources[0].extents
    results, jacobian = b.scan(combiner, sources, axis, is_reversed), _jacobian(combiner)
    live = set(given)
    for _ in sources:
        live |= {j for i, j in jacobian if i in live and j < count}

    def tiles(earlier: Sequence[Node], later: Sequence[Node]) -> dict[Node, Node]:
        return dict(zip(combiner.parameters, (*earlier, *later)))

    step = -1 if is_reversed else 1
    ahead = tiles(results, [_shifted(x, axis, step) for x in sources])
    transitions = {
        (j, i): on_tiles(x.value(results[j].dtype), ahead)
        for (i, j), x in jacobian.items()
        if i in live and j < count
    }
    seeds = {i: given.get(i, ONE * 0).value(results[i].dtype, extents) for i in sorted(live)}
    totals = _linear_scan(transitions, seeds, axis, not is_reversed, may_hide)

    here = tiles([_shifted(x, axis, -step) for x in results], sources)
    is_first = b.apply("eq", b.iota(extents, axis), value_of(length(extents[axis]) - 1) if is_reversed else 0)
    gradients: dict[int, Product] = {}
    for j, source in enumerate(sources):
        column = {i: x for (i, k), x in jacobian.items() if i in live and k == count + j}
        if column == {j: ONE}:
            gradients[j] = ONE * totals[j]
            continue
        slopes = [(x.map(lambda node: on_tiles(node, here)), ONE * totals[i]) for i, x in column.items()]
        terms = [(x * own).where(own.shows(x) if may_hide else b.truth()) for x, own in slopes]
        terms = [term.where(b.apply("not", is_first)) for term in terms]
        terms += [(ONE * totals[j]).where(is_first)] if j in live else []
        gradients |= {j: total(terms, source.dtype)} if terms else {}
    return gradients


def _jacobian(combiner: Combiner) -> dict[tuple[int, int], Product]:
    """By result and parameter."""
    entries: dict[tuple[int, int], Product] = {}
    for i, result in enumerate(combiner.results):
        terms = {result: [ONE]}
        for node in reversed(reachable([result])):
            if node not in terms or not node.dtype.is_float:
                continue
            gradient = total(terms[node], node.dtype.wide)
            if node.kind == "parameter":
                entries[i, node.detail] = gradient
            elif sources_of(node):
                if node.kind not in DERIVATIVES:
                    raise refusal(
                        f"`{node.kind}` in the function of a scan has no derivative", None, node.location
                    )
                for operand, partial in zip(node.operands, partials_of(node, node, node.operands)):
                    terms.setdefault(operand, []).extend([gradient * partial] if partial else [])
                terms = {x: found for x, found in terms.items() if found}
    return entries


def _linear_scan(
    matrix: Matrix, seeds: dict[int, Node], axis: int, is_reversed: bool, may_hide: bool
) -> dict[int, Node]:
    """`h[t] = matrix[t] @ h[t - 1] + seeds[t]`."""
    extents, dtype = next(iter(seeds.values())).extents, _widest([*matrix.values(), *seeds.values()])
    if all(i == j for i, j in matrix):  # equal entries then stay equal, and ones stay ones
        entries = list(dict.fromkeys(x for x in matrix.values() if x.number != 1))
        slots = {key: entries.index(x) for key, x in matrix.items() if x.number != 1}
    else:
        for k, i, j in itertools.product(seeds, repeat=3):
            if (i, k) in matrix and (k, j) in matrix:
                matrix.setdefault((i, j), b.constant(0, dtype))
        entries, slots = list(matrix.values()), {key: slot for slot, key in enumerate(matrix)}
    sources = [b.broadcast(b.cast(x, dtype), extents) for x in (*entries, *seeds.values())]
    parameters = b.parameters([dtype] * len(sources))
    earlier, later = parameters[: len(sources)], parameters[len(sources) :]

    def times(i: int, column: Mapping[int, Node]) -> list[Node]:
        """The terms of a row of the later matrix, times a column."""
        multiply = times_unless_hidden if may_hide else b.mul
        return [
            multiply(x, later[slots[i, k]]) if (i, k) in slots else x
            for k, x in column.items()
            if (i, k) in matrix
        ]

    products: dict[int, Node] = {}
    for (i, j), slot in slots.items():
        terms = times(i, {k: earlier[own] for (k, other), own in slots.items() if other == j})
        products[slot] = functools.reduce(b.add, terms, b.constant(0, dtype))
    state = dict(zip(seeds, earlier[len(entries) :]))
    sums = [functools.reduce(b.add, [*times(i, state), x]) for i, x in zip(seeds, later[len(entries) :])]
    combiner = Combiner(parameters, (*(products[slot] for slot in range(len(entries))), *sums))
    return dict(zip(seeds, b.scan(combiner, sources, axis, is_reversed)[len(entries) :]))


def _widest(nodes: Sequence[Node]) -> dtypes.DType:
    return max((x.dtype for x in nodes), key=lambda dtype: dtype.bits)


def _shifted(node: Node, axis: int, step: int) -> Node:
    """At each position, the element `step` further on. What lies past the end is anything."""

    def moved(section: Section, source: Node, own: int) -> Node:
        extent = source.extents[own]
        if not isinstance(extent, Size):
            return b.index(source, b.along(source.extents, own, b.at(step, own), extent))
        # A scan can move elements along any length: it holds a run's last two, and whether it has two.
        parameters = b.parameters([source.dtype.wide] * 2 + [dtypes.i32])
        _, last, _, before_last, newest, has_two = parameters
        second = b.select(b.apply("ne", has_two, 0), before_last, last)
        combiner = Combiner(parameters, (second, newest, b.constant(1, dtypes.i32)))
        wide = b.cast(source, source.dtype.wide)
        runs = [wide, wide, b.constant(0, dtypes.i32, source.extents)]
        return b.cast(b.scan(combiner, runs, own, step > 0)[0], source.dtype)

    return Section(b.constant(step), node.extents[axis], moved, is_cheap=True).of(node, axis)
