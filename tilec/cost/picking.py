"""Picks a call's configurations from their menus. Like `timing.py`, it imports no compiler.

Each configuration that is picked is one more binary to compile, and a GEMM's rows are tokens, whose number
changes from call to call. So a long menu is first cut to a *shortlist*: the few that between them best serve
any number of rows, at the call's other sizes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np

from tilec.abi.menu import Menu
from tilec.abi.variant import Choices
from tilec.cost import timing, tunables
from tilec.hardware.cards import DataSheet
from tilec.hardware.targets import Target

_ROUND = 64  # divides most widths
_PROBES_AN_OCTAVE, _LEAST_STEP = 32, 8  # of the rows; no tile's side is finer than that
_ROUNDS, _HOPELESS = 3, 10  # of choosing; a loss past which no more counts
_POWERS_OF_TWO = 10  # are so many times as usual for the rows as the numbers beside them
_SEVERITY = 16  # the power of a loss that counts: one large loss is worse than several small ones


def pick(menus: tuple[Menu, ...], sizes: Mapping[str, int], target: Target, card: DataSheet) -> Choices:
    """Each stage's quickest configuration."""
    picked = []
    for menu in menus:
        rows = rows_of(menu)
        if menu.tokens and len(rows) > tunables.LONGEST_SHORTLIST:
            others = tuple((name, _like(menu, name, x)) for name, x in sizes.items() if name != menu.tokens)
            rows = _shortlist(menu, others, sizes[menu.tokens] > tunables.USUAL_SIZE, target, card)
        best = rows[np.argmin(_ranks(menu, rows, sizes, target, card))]
        picked.append((menu.stage, tuple(zip(menu.keys, map(int, best)))))
    return tuple(picked)


def rows_of(menu: Menu) -> np.ndarray:
    return np.frombuffer(menu.table, np.int32).reshape(-1, len(menu.keys))


def _ranks(menu: Menu, rows: np.ndarray, sizes: timing.Table, target: Target, card: DataSheet) -> np.ndarray:
    table = dict(zip(menu.keys, rows.T.astype(float)))
    return timing.ranks(menu.workload, table, sizes, target, card)


def _like(menu: Menu, name: str, size: int) -> int:
    """A size with about the same tiles and the same alignment, so that near ones share a shortlist."""
    if size <= _ROUND:
        return size
    step = _ROUND if name in menu.workload.tiles.symbols else max(_ROUND, 1 << size.bit_length() - 2)
    return -(-size // step) * step - math.gcd(size, _ROUND) % _ROUND


@functools.lru_cache(maxsize=256)
def _shortlist(
    menu: Menu, others: tuple[tuple[str, int], ...], are_many: bool, target: Target, card: DataSheet
) -> np.ndarray:
    """There is one for up to USUAL_SIZE rows, and a shorter one for more."""
    low, high = (tunables.USUAL_SIZE, tunables.MANY_TOKENS) if are_many else (1, tunables.USUAL_SIZE)
    tokens, rows = _probes(low, high), rows_of(menu)
    ranks = _ranks(menu, rows, dict(others) | {menu.tokens: tokens[:, None]}, target, card)
    losses = ranks / ranks.min(axis=1, keepdims=True)
    is_near = losses.min(axis=0) <= tunables.NEAR_THE_BEST
    weights = np.sqrt(np.diff(np.log(tokens), prepend=np.log(low)))
    weights *= np.where(np.log2(tokens) % 1, 1, _POWERS_OF_TWO)
    costs = np.minimum(losses[:, is_near], _HOPELESS) ** _SEVERITY * weights[:, None].astype(np.float32)
    count = tunables.SHORTLIST_FOR_MANY if are_many else tunables.LONGEST_SHORTLIST
    return rows[is_near][_covering(costs, count)]


def _covering(costs: np.ndarray, count: int) -> list[int]:
    """Columns whose least costs in each row have a small sum. Each is chosen again once all are there."""
    kept = list[int]()
    for _ in range(count * _ROUNDS):
        kept = kept[len(kept) == count :]
        least = costs[:, kept].min(axis=1, keepdims=True, initial=np.inf)
        kept.append(int(np.argmin(np.minimum(costs, least).sum(axis=0))))
    return sorted({*kept})


def _probes(low: int, high: int) -> np.ndarray:
    """Round numbers, since tiles that cover one also cover the numbers just below it."""
    found = [low // _LEAST_STEP * _LEAST_STEP]
    while found[-1] < high:
        found.append(found[-1] + max(_LEAST_STEP, (1 << found[-1].bit_length()) // (2 * _PROBES_AN_OCTAVE)))
    return np.array(found[1:], float)
