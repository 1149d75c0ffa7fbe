"""Into how many shares to deal an accumulating loop."""

from tilec.analysis.bounds import Bounds
from tilec.cost import split_k
from tilec.cost.split_k import share_multiple
from tilec.cost.tunables import MOST_UNROLLED_PARTS as MOST_UNROLLED
from tilec.passes.tile.split_reductions.accumulation import Accumulation

__all__ = ["MOST_UNROLLED", "share_multiple", "splits_for"]


def splits_for(found: Accumulation, bounds: Bounds) -> int:
    grid = [(axis.extent, axis.span) for axis in found.grid]
    return split_k.splits_for(found.stage, grid, found.loop, found.range, bounds)
