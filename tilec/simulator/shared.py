"""One block's shared memory, every access checked."""

from __future__ import annotations

import numpy as np

from tilec.simulator.clocks import Clocks
from tilec.simulator.faults import Fault
from tilec.simulator.formats import POISON, U8, U16
from tilec.simulator.memory import check_alignment
from tilec.simulator.races import Access, RaceDetector

# As on an H100: the system keeps the first kilobyte, and a block's rank in its cluster is the top byte.
SHARED_BASE = 1024
RANK_SHIFT = 24


def offsets_of(addresses: np.ndarray) -> np.ndarray:
    return (addresses & ((1 << RANK_SHIFT) - 1)) - SHARED_BASE


class SharedMemory:
    """`offsets` has a row for each of the access's threads, of one unit of `size` bytes or of several."""

    def __init__(self, size: int, cell_bytes: int, clocks: Clocks) -> None:
        self.size = size
        self.data = np.full(-(-size // 16) * 8, POISON, U16).view(U8)
        self._cell_bytes = cell_bytes
        self._cells = self.data.view(f"V{cell_bytes}")
        self._races = RaceDetector(clocks, len(self._cells), cell_bytes)

    def check(self, offsets: np.ndarray, size: int) -> None:
        lowest, highest = int(offsets.min()), int(offsets.max())
        if lowest < 0 or highest + size > self.size:
            offset = lowest if lowest < 0 else highest + size - 1
            raise Fault(f"out of bounds: byte {offset} of shared memory, of which the block has {self.size}")
        check_alignment(offsets, size, "shared")

    def load(self, access: Access, offsets: np.ndarray, size: int) -> np.ndarray:
        """A row of bytes for each row of offsets. One row of offsets may stand for all threads."""
        cells = self._cells_of(offsets, size)
        self._races.read(access, cells)
        return self._cells[cells].view(U8)

    def store(self, access: Access, offsets: np.ndarray, size: int, data: np.ndarray) -> None:
        cells = self._cells_of(offsets, size)
        values = data.view(self._cells.dtype).reshape(cells.shape)
        overlapping = self._races.write(access, cells, unchanged=lambda: self._cells[cells] == values)
        self._cells[cells] = values
        if overlapping and (lost := self._cells[cells] != values).any():
            offset = int(cells[lost][0]) * self._cell_bytes
            raise Fault(f"shared-memory race: threads write different values to byte {offset} at once")

    def claim_for_atomic(self, access: Access, offsets: np.ndarray, size: int) -> None:
        """Checks and records an atomic access, which the caller then makes on `data`."""
        self._races.update(access, self._cells_of(offsets, size))

    def _cells_of(self, offsets: np.ndarray, size: int) -> np.ndarray:
        self.check(offsets, size)
        cells = offsets // self._cell_bytes
        if size > self._cell_bytes:
            cells = cells[..., None] + np.arange(size // self._cell_bytes)
        return cells.reshape(len(offsets), -1)
