"""The configurations among which a call from C picks.

Python asks the model at each call, and compiles what it picks. A file holds only a few binaries, so they are
those that between them lose least over many sizes of the variant. An estimate for each says which to run.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilec.abi.menu import Menu
from tilec.abi.variant import Choices, Variant
from tilec.cost import timing, tunables
from tilec.cost.picking import rows_of
from tilec.export.estimates import Estimate, fitted
from tilec.hardware.cards import DataSheet
from tilec.hardware.targets import Target, target_named

_PROBES = 4096
_LEAST_PROBE, _MOST_PROBE = 8, 16384  # of a size whose class goes beyond them
_LEAST_WIDTH = 128  # of one that counts no rows: narrower products take little time in any binary
_MOST_CANDIDATES = 400
_SEVERITY = 8  # the power of a loss that counts: one large loss is worse than several small ones
_WEIGHT_OF_TIME = 0.25  # a long call counts for more than a short one, by this power of its time
_LEAST_GAIN = 0.01  # of that, for which another binary is worth its bytes

_Sizes = Mapping[str, np.ndarray]  # each at every probe


def picks_for(menus: Sequence[Menu], variant: Variant, most: int) -> tuple[list[Choices], list[Estimate]]:
    target, counts = target_named(variant.target), {name for menu in menus for name in _counts(menu)}
    # Whole menus are long, so they are tried at fewer sizes.
    candidates = _candidates(menus, _probes(variant, counts, _PROBES // 4), target)
    times = _times(menus, candidates, sizes := _probes(variant, counts, _PROBES), target)
    best = times.min(axis=1, keepdims=True)
    kept = _shortlist((times / best) ** _SEVERITY * best**_WEIGHT_OF_TIME, most)
    picks = [
        tuple((x.stage, tuple(zip(x.keys, map(int, rows_of(x)[i])))) for x, i in zip(menus, numbers))
        for numbers in candidates[kept]
    ]
    least = times[:, kept].min(axis=1)
    return picks, [fitted(menus, x, target.card, sizes, times[:, i], least) for x, i in zip(picks, kept)]


def _counts(menu: Menu) -> frozenset[str]:
    """The sizes of the grid, but for its columns: tokens, batches and the like."""
    work = menu.workload  # a decode has changed places with them
    return work.tiles.symbols - (work.row_tiles if work.decodes else work.column_tiles).symbols


def _probes(variant: Variant, counts: Collection[str], probes: int) -> _Sizes:
    """Spread evenly over their logarithms. Half are powers of two, as users' sizes are."""
    dice, found = np.random.default_rng(0), {}
    for name, known in variant.sizes:
        low = min(max(known.low, _LEAST_PROBE if name in counts else _LEAST_WIDTH), max(known.high, 1))
        high = max(min(known.high, _MOST_PROBE), min(known.high, 4 * low), low)
        exponents = dice.uniform(math.log2(low), math.log2(high), probes)
        exponents[::2] = exponents[::2].round()
        step = max(known.divisor, 1)
        found[name] = np.clip(np.ceil(2**exponents / step) * step, low, high)
    return found


def _seconds(menu: Menu, rows: np.ndarray, sizes: _Sizes, target: Target, card: DataSheet) -> np.ndarray:
    """Of each configuration at each probe. Stream-K is out, since it needs a workspace."""
    table = dict(zip(menu.keys, rows.T.astype(np.float32)))
    seconds = timing.seconds(
        menu.workload, table, {name: x[:, None] for name, x in sizes.items()}, target, card
    )
    handicap = np.where(table.get("stream_k", 0), tunables.TYPICAL_SPAN, 1)
    return np.broadcast_to(seconds * handicap, (max(map(len, sizes.values()), default=1), len(rows)))


def _candidates(menus: Sequence[Menu], sizes: _Sizes, target: Target) -> np.ndarray:
    """Those that are the quickest at some probe: for each, a row of every menu, by its number."""
    best = [_seconds(menu, rows_of(menu), sizes, target, target.card).argmin(axis=1) for menu in menus]
    combinations, counts = np.unique(np.stack(best, axis=1), axis=0, return_counts=True)
    return combinations[np.argsort(-counts, kind="stable")[:_MOST_CANDIDATES]]


def _times(menus: Sequence[Menu], candidates: np.ndarray, sizes: _Sizes, target: Target) -> np.ndarray:
    """Midway between operands in memory and in L2: waiting for memory would hide that half the GPU idles."""
    cards = target.card, replace(target.card, memory_megahertz=math.inf)
    stages = list(zip(menus, candidates.T))
    times = [_seconds(menu, rows_of(menu)[i], sizes, target, card) for menu, i in stages for card in cards]
    return np.sum(times, axis=0, dtype=float) / len(cards)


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
