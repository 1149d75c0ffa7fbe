"""Vectors that take much work, such as a softplus or a gate, and are then broadcast against a tile.

In the tile's layout, every thread of a column would repeat that work. In a layout of their own they are
worked out once, and passed through shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from xdsl.ir import SSAValue

from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.layout import WARP, Layout


def is_worth_its_own_layout(group: Iterable[SSAValue], projected: Layout, warps: int) -> bool:
    maps = (x.owner for x in group if isinstance(x.owner, tile.MapOp))
    work = sum(tunables.SLOW_OPERATIONS.get(op.kind.data, 1) for op in maps)
    repeats = math.prod(projected.local_shape) - -(-math.prod(projected.shape) // (warps * WARP))
    return work >= tunables.COSTLY_VECTOR and work * repeats >= tunables.WORTH_AN_EXCHANGE
