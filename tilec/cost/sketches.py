"""The time of a launch that has no tiles yet, for the passes that decide which launches there are.

Fusion and split-K describe their alternatives in round numbers, and `launch_timing.py` times each, as it
does a finished launch for `explain`. The card is the target's usual one.
"""

from __future__ import annotations

import math

from tilec import dtypes
from tilec.cost import tunables
from tilec.cost.launch_timing import Load, seconds_of
from tilec.hardware.targets import Target


def of_a_sweep(
    target: Target, elements: float, element_bytes: float, blocks: int | None = None, step: int = 0
) -> float:
    """One pass that memory bounds. Given `blocks` share it, `step` elements at a time; else enough do."""
    enough = math.ceil(elements / tunables.TILE_ELEMENTS)
    blocks, moved = min(blocks or enough, enough), elements * element_bytes
    trips = max(blocks, math.ceil(elements / (step or tunables.TILE_ELEMENTS)))
    at_once = target.multiprocessors * tunables.RESIDENT_BLOCKS
    memory = moved / (target.card.most_bytes_per_second or math.inf)
    return seconds_of(Load(fetched_bytes=moved), 0, memory, blocks, at_once, trips, target.card)


def of_a_product(target: Target, results: float, depth: int, tiles: int, splits: float = 1) -> float:
    """So many sums of 16-bit products, in so many tiles, each of which `splits` blocks share."""
    card, blocks = target.card, round(tiles * splits)
    least = 2 * results * depth / (card.most_operations_per_second(dtypes.bf16) or math.inf)
    waits = blocks + tiles * depth / tunables.GEMM_TILE / tunables.COPY_SLOTS  # a ring hides the others
    return seconds_of(Load(), least, 0, blocks, target.multiprocessors, waits, card)


def of_instructions(target: Target, count: float) -> float:
    """What they add to a launch that fills the GPU, if nothing hides them. They count for each lane."""
    cycles = Load(instructions=count).arithmetic_cycles() / tunables.ARITHMETIC_REACHES
    return cycles / target.multiprocessors / target.card.megahertz / 1e6
