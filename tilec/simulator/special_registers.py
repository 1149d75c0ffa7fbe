"""The read-only registers that tell a thread where it is. Blocks have one axis."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tilec.simulator.program import LANE_INDEX, WARP
from tilec.simulator.warpgroup import Warpgroup

Special = Callable[[Warpgroup], np.ndarray | int]

_LANE = LANE_INDEX % WARP

SPECIAL_REGISTERS: dict[str, Special] = {
    "WARP_SZ": lambda group: WARP,
    "%laneid": lambda group: _LANE,
    "%warpid": lambda group: group.thread_in_block // WARP,
    "%lanemask_eq": lambda group: 1 << _LANE,
    "%lanemask_lt": lambda group: (1 << _LANE) - 1,
    "%lanemask_le": lambda group: (2 << _LANE) - 1,
    "%lanemask_gt": lambda group: -(2 << _LANE),
    "%lanemask_ge": lambda group: -(1 << _LANE),
    "%cluster_ctarank": lambda group: group.block.rank,
    "%cluster_nctarank": lambda group: math.prod(group.cluster.launch.cluster_shape),
    "%dynamic_smem_size": lambda group: group.block.shared.size - group.program.static_shared_bytes,
}


def _along(axis: int) -> dict[str, Special]:
    def blocks(group: Warpgroup) -> int:
        return group.cluster.launch.grid[axis]

    def cluster_side(group: Warpgroup) -> int:
        return group.cluster.launch.cluster_shape[axis]

    return {
        "%tid": lambda group: group.thread_in_block if axis == 0 else 0,
        "%ntid": lambda group: group.cluster.launch.threads if axis == 0 else 1,
        "%ctaid": lambda group: group.block.index[axis],
        "%nctaid": blocks,
        "%clusterid": lambda group: group.cluster.index[axis],
        "%nclusterid": lambda group: blocks(group) // cluster_side(group),
        "%cluster_ctaid": lambda group: group.block.index[axis] % cluster_side(group),
        "%cluster_nctaid": cluster_side,
    }


SPECIAL_REGISTERS.update(
    (f"{name}.{letter}", special)
    for axis, letter in enumerate("xyz")
    for name, special in _along(axis).items()
)
