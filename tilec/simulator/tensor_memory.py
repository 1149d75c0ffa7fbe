"""One block's tensor memory: 128 lanes of 512 columns of 32 bits, every access checked.

An address has the lane in its upper half and the column in its lower.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilec.simulator.clocks import Clocks
from tilec.simulator.faults import Fault
from tilec.simulator.formats import U32
from tilec.simulator.program import LANES, WARP
from tilec.simulator.syntax import Instruction
from tilec.simulator.tensor_races import COLUMNS, LANE_GROUP, Region, TensorAccess, TensorRaceDetector

_LANE_GROUPS = LANES // LANE_GROUP


@dataclass(frozen=True)
class Allocation:
    columns: int
    instruction: Instruction


def warp_region(address: int, warp: int, lanes: int, columns: int) -> Region:
    """What an `ld` or an `st` covers. `warp` is counted within its warpgroup."""
    lane, column = divmod(address, 1 << 16)
    if lane // WARP != warp:
        raise Fault(
            f"out of bounds: warp {warp} of a warpgroup addresses lane {lane} of tensor memory, "
            f"and reaches only lanes {warp * WARP}-{warp * WARP + WARP - 1}"
        )
    if lane % lanes:
        raise Fault(f"misaligned access: {lanes} lanes of tensor memory cannot start at lane {lane}")
    return Region(slice(lane // LANE_GROUP, (lane + lanes) // LANE_GROUP), slice(column, column + columns))


def matrix_region(address: int, rows: int, columns: int, alignment: int = 4) -> Region:
    """A row to a lane. A matrix of 64 rows takes the lower or the upper half of each warp's lanes."""
    lane, column = divmod(address, 1 << 16)
    if lane not in ((0, LANE_GROUP) if rows == 64 else (0,)):
        raise Fault(f"misaligned access: {rows} rows in tensor memory cannot start at lane {lane}")
    if column % alignment:
        raise Fault(f"misaligned access: column {column} of tensor memory is not a multiple of {alignment}")
    return Region(slice(lane // LANE_GROUP, _LANE_GROUPS, LANES // rows), slice(column, column + columns))


class TensorMemory:
    def __init__(self, clocks: Clocks, rank: int) -> None:
        self.races = TensorRaceDetector(clocks, rank)
        self._cells = np.zeros((_LANE_GROUPS, LANE_GROUP, COLUMNS), U32)
        self._allocations: dict[int, Allocation] = {}  # by first column
        self._is_allocated = np.zeros(COLUMNS, np.bool_)
        self._last_request = COLUMNS
        self.may_allocate = True

    def request(self, columns: int) -> None:
        """Checks an allocation, which may then have to wait for room."""
        if columns not in (32, 64, 128, 256, 512):
            raise Fault(f"cannot allocate {columns} columns of tensor memory: a power of two from 32 to 512")
        if not self.may_allocate:
            raise Fault("tensor memory is allocated after `tcgen05.relinquish_alloc_permit`")
        if columns > self._last_request:
            raise Fault(
                f"cannot allocate {columns} columns of tensor memory after {self._last_request}: "
                "a block's allocations must not grow"
            )
        self._last_request = columns

    def room_for(self, columns: int) -> list[int]:
        """The columns at which an allocation could start."""
        return (np.flatnonzero(~self._is_allocated.reshape(-1, columns).any(axis=1)) * columns).tolist()

    def allocate(self, columns: int, instruction: Instruction) -> int:
        # The highest place, so that a kernel fails if it takes its address to be 0.
        start = self.room_for(columns)[-1]
        self._allocations[start] = Allocation(columns, instruction)
        self._is_allocated[start : start + columns] = True
        return start

    def free(self, access: TensorAccess, address: int, columns: int) -> None:
        if address not in self._allocations or self._allocations[address].columns != columns:
            raise Fault(f"no allocation of tensor memory has {columns} columns at the address {address:#x}")
        region = matrix_region(address, LANES, columns)
        self.races.write(access, region, "frees")
        self.races.written[region] = 0
        self._is_allocated[region.columns] = False
        del self._allocations[address]

    def check_all_freed(self) -> None:
        for allocation in self._allocations.values():
            raise Fault(
                f"the block exits with {allocation.columns} columns of tensor memory still allocated"
                f"\n  the allocation: {allocation.instruction.cited()}",
                "free them with `tcgen05.dealloc`",
            )

    def load(self, access: TensorAccess, region: Region) -> np.ndarray:
        """The cells as [lane, column]."""
        self._check_allocated(region)
        self.races.read(access, region)
        return self._contents(region)

    def store(self, access: TensorAccess, region: Region, cells: np.ndarray) -> None:
        self._check_allocated(region)
        self.races.write(access, region)
        self._cells[region.lane_groups, :, region.columns] = cells.reshape(-1, LANE_GROUP, cells.shape[1])

    def accumulator(self, region: Region) -> np.ndarray:
        """Like `load`, for cells whose races the `store` that follows will find."""
        self._check_allocated(region)
        return self._contents(region)

    def _contents(self, region: Region) -> np.ndarray:
        stamps = self.races.written[region]
        if not stamps.all():
            group, column = np.argwhere(stamps == 0)[0].tolist()
            raise Fault(
                f"uninitialised read: nothing has written column {region.columns.start + column} "
                f"of tensor memory in lane {range(_LANE_GROUPS)[region.lane_groups][group] * LANE_GROUP}",
                "a barrier may be missing, or the first product must turn `enable-input-d` off",
            )
        return self._cells[region.lane_groups, :, region.columns].copy().reshape(-1, stamps.shape[1])

    def _check_allocated(self, region: Region) -> None:
        columns = region.columns
        if columns.stop > COLUMNS or not self._is_allocated[columns].all():
            owned = ", ".join(f"{at}-{at + held.columns - 1}" for at, held in self._allocations.items())
            raise Fault(
                f"out of bounds: columns {columns.start}-{columns.stop - 1} of tensor memory, "
                f"where the block has allocated {owned or 'none'}"
            )
