"""Programs of the other generators, with random hints in their grids."""

import dataclasses
import re

from tests.fuzz import products, programs
from tests.fuzz.rows import rows
from tests.fuzz.scans import scans
from tests.fuzz.sorts import sorts
from tests.fuzz.spreading import spreading
from tests.fuzz.stencils import stencil


def hinted(dice):
    first = dice.weighted({products.matmul: 4, products.chain: 2, None: 6})
    other = dice.pick([programs.generate, rows, rows, scans, sorts, spreading, stencil])
    case = programs.generate(dice, first) if first else other(dice)

    def with_a_hint(grid):
        is_product = first and "grid" not in case.source[: grid.start()]
        choices = [("warps", [4, 8] if is_product else [1, 2, 4, 8, 16, 32], 70)]
        choices += [("slots", [3, 2, 1, 5, 9], 70 if is_product else 0)]
        choices += [("cluster", [2, 1, 4, 3], 40 if is_product or other is rows else 0)]
        pinned = [
            f"{name} = {dice.pick(values)}" for name, values, percent in choices if dice.chance(percent)
        ]
        return grid[0] + f"{grid[1]}    hint {', '.join(pinned)}\n" * bool(pinned)

    source = re.sub(r"^( +)grid\b.*:\n", with_a_hint, case.source, flags=re.MULTILINE)
    return dataclasses.replace(case, source=source, is_forced=False)
