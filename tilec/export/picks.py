"""How a call from C picks its configurations: by a decision tree that stands in for the cost model.

Python asks the model at each call, and compiles what it picks. A file holds only a few binaries, so they are
those that between them lose least over many sizes of the variant, and a tree on the sizes says which to run.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilec.abi.menu import Menu
from tilec.abi.variant import Choices, Variant
from tilec.cost import timing, tunables
from tilec.cost.picking import rows_of
from tilec.hardware.targets import target_named

_PROBES = 4096
_LEAST_PROBE, _MOST_PROBE = 8, 16384  # of a size whose class goes beyond them
_LEAST_WIDTH = 128  # of one that counts no rows: narrower products take little time in any binary
_MOST_CANDIDATES = 200
_SEVERITY = 8  # the power of a loss that counts: one large loss is worse than several small ones
_WEIGHT_OF_TIME = 0.25  # a long call counts for more than a short one, by this power of its time
_LEAST_GAIN = 0.01  # of that, for which another binary is worth its bytes
_DEEPEST, _LEAST_LEAF = 12, 3
_LEAST_GAIN_OF_A_TEST = 0.1  # in probes without a loss


@dataclass(frozen=True)
class Test:
    """Whether the product of these sizes is at most `limit`. A leaf is the number of a binary."""

    sizes: tuple[str, ...]
    limit: float
    then: Tree
    otherwise: Tree


Tree = Test | int


def picks_for(menus: Sequence[Menu], variant: Variant, most: int) -> tuple[list[Choices], Tree]:
    sizes = _probes(variant, {name for menu in menus for name in _counts(menu)})
    candidates, times = _candidates(menus, sizes, variant.target)
    best = times.min(axis=1, keepdims=True)
    losses = (times / best) ** _SEVERITY * best**_WEIGHT_OF_TIME / (best**_WEIGHT_OF_TIME).mean()
    kept = _shortlist(losses, most)
    features = {names: math.prod(sizes[x] for x in names) for names in _products(menus, list(sizes))}
    return [candidates[i] for i in kept], _tree(features, losses[:, kept], _DEEPEST)  # type: ignore[arg-type]


def leaf_for(tree: Tree, sizes: Mapping[str, int]) -> int:
    while isinstance(tree, Test):
        tree = tree.then if math.prod(sizes[x] for x in tree.sizes) <= tree.limit else tree.otherwise
    return tree


def _counts(menu: Menu) -> frozenset[str]:
    """The sizes of the grid, but for its columns: tokens, batches and the like."""
    return menu.workload.tiles.symbols - menu.workload.column_tiles.symbols


def _probes(variant: Variant, counts: Collection[str]) -> dict[str, np.ndarray]:
    """Spread evenly over their logarithms. Half are powers of two, as users' sizes are."""
    dice, found = np.random.default_rng(0), {}
    for name, known in variant.sizes:
        low = min(max(known.low, _LEAST_PROBE if name in counts else _LEAST_WIDTH), max(known.high, 1))
        high = max(min(known.high, _MOST_PROBE), min(known.high, 4 * low), low)
        exponents = dice.uniform(math.log2(low), math.log2(high), _PROBES)
        exponents[::2] = exponents[::2].round()
        step = max(known.divisor, 1)
        found[name] = np.clip(np.ceil(2**exponents / step) * step, low, high)
    return found


def _candidates(
    menus: Sequence[Menu], sizes: Mapping[str, np.ndarray], target_name: str
) -> tuple[list[Choices], np.ndarray]:
    """Those that are the quickest at some probe, and the time of each at each. None needs a workspace."""
    target, tables, times = target_named(target_name), [], []
    columns = {name: size[:, None].astype(np.float32) for name, size in sizes.items()}
    for menu in menus:
        rows = rows_of(menu)
        table = dict(zip(menu.keys, rows.T.astype(np.float32)))
        seconds = timing.seconds(menu.workload, table, columns, target, target.card)
        handicap = np.where(table.get("stream_k", 0), tunables.TYPICAL_SPAN, 1)
        tables.append(rows)
        times.append(np.broadcast_to(seconds * handicap, (_PROBES, len(rows))))
    best = np.stack([each.argmin(axis=1) for each in times], axis=1)
    combinations, counts = np.unique(best, axis=0, return_counts=True)
    combinations = combinations[np.argsort(-counts, kind="stable")[:_MOST_CANDIDATES]]
    candidates = [
        tuple((x.stage, tuple(zip(x.keys, map(int, rows[i])))) for x, rows, i in zip(menus, tables, numbers))
        for numbers in combinations
    ]
    return candidates, np.sum([each[:, numbers] for each, numbers in zip(times, combinations.T)], axis=0)


def _shortlist(losses: np.ndarray, most: int) -> list[int]:
    """Greedily; then each gives way to the best beside the others, as the first was chosen to serve alone."""

    def best_beside(others: list[int]) -> tuple[int, float]:
        totals = np.minimum(losses, losses[:, others].min(axis=1, keepdims=True, initial=np.inf)).mean(axis=0)
        return int(totals.argmin()), float(totals.min())

    kept, total = list[int](), math.inf
    while len(kept) < most and (found := best_beside(kept))[1] < total * (1 - _LEAST_GAIN):
        kept, total = [*kept, found[0]], found[1]
    for _ in range(2 * len(kept)):
        kept = [*kept[1:], best_beside(kept[1:])[0]]
    return list(dict.fromkeys(kept))


def _products(menus: Sequence[Menu], names: Sequence[str]) -> list[tuple[str, ...]]:
    """Each size; and those that make up a grid's rows, its columns, all its tiles, or a loop's trips."""
    groups = [{name} for name in names]
    for work in (menu.workload for menu in menus):
        counts = (work.row_tiles, work.column_tiles, work.tiles, *(x.trips_of_two for x in work.loops))
        groups += [set(count.symbols) for count in counts]
    return list(dict.fromkeys(filter(None, (tuple(x for x in names if x in group) for group in groups))))


def _tree(features: Mapping[tuple[str, ...], np.ndarray], losses: np.ndarray, depth: int) -> Tree:
    """Each test is the one that would leave the least loss if both of its sides were leaves."""
    totals, best = losses.sum(axis=0), None
    least = totals.min() - _LEAST_GAIN_OF_A_TEST
    for names, values in features.items() if depth and len(losses) >= 2 * _LEAST_LEAF else ():
        order = np.argsort(values, kind="stable")
        below, ordered = losses[order].cumsum(axis=0)[:-1], values[order]
        split = np.where(ordered[:-1] < ordered[1:], below.min(axis=1) + (totals - below).min(axis=1), np.inf)
        place = _LEAST_LEAF - 1 + int(split[_LEAST_LEAF - 1 : len(split) - _LEAST_LEAF + 1].argmin())
        if split[place] < least:
            least, best = split[place], (names, math.sqrt(ordered[place] * ordered[place + 1]))
    if best is None:
        return int(totals.argmin())
    is_small = features[best[0]] <= best[1]
    then, otherwise = (
        _tree({names: x[side] for names, x in features.items()}, losses[side], depth - 1)
        for side in (is_small, ~is_small)
    )
    return then if then == otherwise else Test(*best, then, otherwise)
