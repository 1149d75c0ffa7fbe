"""The global address space: the caller's own buffers, used in place."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tilec.simulator.faults import Fault
from tilec.simulator.formats import U8

# Each buffer sits in the middle of a region of its own, so a stray address still names its buffer.
_REGION_BITS = 40
# Generic addresses of the other spaces lie in region 0, where no buffer does.
WINDOW_BYTES = 1 << 32
SHARED_WINDOW = 0x70 * WINDOW_BYTES
PARAMETER_WINDOW = 0x71 * WINDOW_BYTES


def check_alignment(addresses: np.ndarray, size: int, space: str) -> None:
    if size > 1 and np.count_nonzero(addresses & (size - 1)):
        address = int(addresses[addresses & (size - 1) != 0][0])
        raise Fault(f"misaligned access: the {space} address {address:#x} is not a multiple of {size}")


class Buffer:
    """Bytes at a simulated address."""

    def __init__(self, data: np.ndarray, name: str, address: int, writable: bool) -> None:
        self.data = data
        self.name = name
        self.address = address
        self.writable = writable
        self.is_written = False  # by this launch
        self.is_in_flux = True  # a launch that may still be running has written it
        self._units: dict[int, np.ndarray] = {}

    def check(self, first: int, end: int, writing: bool) -> None:
        """Faults unless the addresses from `first` up to `end` may be accessed."""
        if first < self.address or end > self.address + len(self.data):
            offset = first - self.address if first < self.address else end - 1 - self.address
            raise Fault(
                f"out of bounds: a {'write' if writing else 'read'} of byte {offset} "
                f"of `{self.name}`, which has {len(self.data)} bytes"
            )
        if writing and not self.writable:
            raise Fault(f"a write to byte {first - self.address} of `{self.name}`, which is read-only")
        self.is_written |= writing

    def span(self, address: int, size: int, writing: bool) -> np.ndarray:
        self.check(address, address + size, writing)
        return self.data[address - self.address :][:size]

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        units, indices = self._locate(addresses, size, writing=False)
        return units[indices].view(U8).reshape(-1, size)

    def store(self, addresses: np.ndarray, data: np.ndarray) -> None:
        units, indices = self._locate(addresses, data.shape[1], writing=True)
        units[indices] = data.view(units.dtype).reshape(-1)

    def _locate(self, addresses: np.ndarray, size: int, writing: bool) -> tuple[np.ndarray, np.ndarray]:
        """The buffer as aligned units of `size` bytes, and the addresses as indices of those."""
        self.check(int(addresses.min()), int(addresses.max()) + size, writing)
        check_alignment(addresses, size, f"`{self.name}`")
        if size not in self._units:
            aligned = self.data[-self.address % size :]
            self._units[size] = aligned[: len(aligned) // size * size].view(f"V{size}")
        return self._units[size], (addresses - self.address) // size


class Memory:
    """The global address space."""

    def __init__(self) -> None:
        self._buffers: list[Buffer] = []

    def map(self, buffer: np.ndarray, name: str, writable: bool = True) -> int:
        """Gives a contiguous `uint8` vector an address, congruent to its host address modulo 1024."""
        if buffer.dtype != U8 or buffer.ndim != 1 or not buffer.flags.c_contiguous:
            raise ValueError(f"`{name}` must be a contiguous vector of uint8")
        region = len(self._buffers) + 1
        address = (region << _REGION_BITS) + (1 << _REGION_BITS - 1) + buffer.ctypes.data % 1024
        self._buffers.append(Buffer(buffer, name, address, writable and buffer.flags.writeable))
        return address

    def nearest(self, address: int) -> Buffer:
        if not self._buffers:
            raise Fault(f"out of bounds: the address {address:#x}, and no buffer is mapped")
        index = (address >> _REGION_BITS) - 1
        return self._buffers[min(max(index, 0), len(self._buffers) - 1)]

    def end_launch(self, earlier_may_run: bool) -> None:
        """The next launch may start beside this one, and perhaps beside those before it."""
        for buffer in self._buffers:
            buffer.is_in_flux = buffer.is_written or (earlier_may_run and buffer.is_in_flux)
            buffer.is_written = False

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """A row of `size` bytes from each address."""
        data = np.empty((len(addresses), size), U8)
        for buffer, chosen in self._by_buffer(addresses):
            data[chosen] = buffer.load(addresses[chosen], size)
        return data

    def store(self, addresses: np.ndarray, data: np.ndarray) -> None:
        """Each row of `data` to its address."""
        for buffer, chosen in self._by_buffer(addresses):
            buffer.store(addresses[chosen], data[chosen])

    def _by_buffer(self, addresses: np.ndarray) -> Iterator[tuple[Buffer, slice | np.ndarray]]:
        for region, chosen in partition(addresses >> _REGION_BITS):
            yield self.nearest(region << _REGION_BITS), chosen


def partition(keys: np.ndarray) -> list[tuple[int, slice | np.ndarray]]:
    """Each distinct key, with an index that selects its holders. Nearly always there is one."""
    if not np.count_nonzero(keys != keys[0]):
        return [(int(keys[0]), slice(None))]
    return [(int(key), keys == key) for key in np.unique(keys)]
