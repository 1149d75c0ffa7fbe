"""Finds the reads of global memory that no release and acquire order after another cluster's write.

Only entries that name the scope `.gpu` or `.sys` are watched. What one cluster
knows of another is a vector clock over that one's threads. A release leaves such knowledge at its address,
and an acquire hands it to the thread, and through barriers to the rest of the cluster.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tilec.simulator.clocks import AGENT_MASK, GENERIC_PROXY
from tilec.simulator.faults import Fault
from tilec.simulator.memory import Buffer, Memory
from tilec.simulator.syntax import Entry, Instruction

if TYPE_CHECKING:
    from tilec.simulator.cluster import Cluster
    from tilec.simulator.warpgroup import Warpgroup

_CELL_BYTES = 4  # narrower stores are not watched
_WIDE_SCOPES = {"gpu", "sys", "gl"}

Knowledge = dict[tuple[int, ...], np.ndarray]  # by the cluster's index


def spans_the_gpu(instruction: Instruction) -> bool:
    return not _WIDE_SCOPES.isdisjoint(instruction.modifiers)


def blocks_communicate(entry: Entry) -> bool:
    return any(map(spans_the_gpu, entry.instructions))


def blocks_wait(entry: Entry) -> bool:
    """For each other: they communicate, and sleep between their looks."""
    return blocks_communicate(entry) and any(x.opcode == "nanosleep" for x in entry.instructions)


def _merged(*parts: Knowledge) -> Knowledge:
    whole: Knowledge = {}
    for index, clock in (item for part in parts for item in part.items()):
        whole[index] = np.maximum(whole[index], clock) if index in whole else clock
    return whole


def _orders(instruction: Instruction, *orderings: str) -> bool:
    """An atomic's scope is the GPU unless it names another."""
    modifiers = set(instruction.modifiers)
    return bool(modifiers & {*orderings, "acq_rel"}) and modifiers.isdisjoint(("cta", "cluster"))


class _Heard(NamedTuple):
    """What one cluster knows of the others."""

    acquired: list[tuple[int, Knowledge]]  # each with the stamp of its acquire
    observed: dict[int, Knowledge]  # by a thread's relaxed reads; a fence would acquire it
    fenced: dict[int, Knowledge]  # what a thread's relaxed writes release


class GlobalRaces:
    """Of one launch. `threads` and `addresses` have an entry for each active lane."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._stores: list[tuple[tuple[int, ...], str, Instruction]] = []  # the cluster, the block, and what
        self._cells: dict[Buffer, np.ndarray] = {}  # for each, its last store's number from 1, and its stamp
        self._released: dict[int, Knowledge] = {}
        self._heard: WeakKeyDictionary[Cluster, _Heard] = WeakKeyDictionary()
        self.publications = 0  # so far: a block that polls has no reason to look again until there is another

    def _heard_by(self, group: Warpgroup) -> _Heard:
        return self._heard.setdefault(group.cluster, _Heard([], {}, {}))

    def store(self, group: Warpgroup, threads: np.ndarray, addresses: np.ndarray, size: int) -> None:
        for address in self._released.keys() & set(addresses.tolist()):
            del self._released[address]
        if spans_the_gpu(group.instruction):
            self.publish(group, threads, addresses)
        elif size >= _CELL_BYTES:
            self._stores.append((group.cluster.index, group.block.name, group.instruction))
            buffer = self._memory.nearest(int(addresses[0]))
            if buffer not in self._cells:
                self._cells[buffer] = np.zeros((2, len(buffer.data) // _CELL_BYTES + 1), np.int64)
            cells, (numbers, stamps) = _cells_of(buffer, addresses, size), self._cells[buffer]
            numbers[cells] = len(self._stores)
            stamps[cells] = threads[:, None] + group.clocks.tick(group.instruction)

    def load(self, group: Warpgroup, threads: np.ndarray, addresses: np.ndarray, size: int) -> None:
        if spans_the_gpu(group.instruction):
            self.observe(group, threads, addresses)
        elif (buffer := self._memory.nearest(int(addresses[0]))) in self._cells:
            numbers, stamps = self._cells[buffer][:, _cells_of(buffer, addresses, size)]
            for number in np.unique(numbers[numbers > 0]):
                index, writer, instruction = self._stores[number - 1]
                if index == group.cluster.index:
                    continue
                late = (numbers == number) & ~self._are_ordered(
                    group, threads, index, stamps * (numbers == number)
                )
                if late.any():
                    row = int(late.any(axis=1).argmax())
                    raise Fault(
                        f"global-memory race: {group.clocks.name_thread(int(threads[row]))} reads byte "
                        f"{int(addresses[row]) - buffer.address} of `{buffer.name}`, and nothing orders that "
                        f"after the write by {writer}\n  the write: {instruction.cited()}",
                        "a barrier and a `.release.gpu` must follow the write; "
                        "an `.acquire.gpu` of that address and a barrier must precede the read",
                    )

    def observe(self, group: Warpgroup, threads: np.ndarray, addresses: np.ndarray) -> None:
        """The read of an atomic, or a load that names a scope."""
        for thread, address in zip(threads.tolist(), addresses.tolist()):
            if found := self._released.get(address):
                self._heard_by(group).observed[thread] = _merged(
                    self._heard_by(group).observed.get(thread, {}), found
                )
                if _orders(group.instruction, "acquire"):
                    self._heard_by(group).acquired.append(
                        (group.clocks.tick(group.instruction) + thread, found)
                    )

    def publish(self, group: Warpgroup, threads: np.ndarray, addresses: np.ndarray) -> None:
        """The write of an atomic, which passes on what earlier ones released, or such a store."""
        self.publications += 1
        for thread, address in zip(threads.tolist(), addresses.tolist()):
            releases = _orders(group.instruction, "release")
            if (
                known := self._known_to(group, thread)
                if releases
                else self._heard_by(group).fenced.get(thread)
            ):
                self._released[address] = _merged(self._released.get(address, {}), known)

    def fence(self, group: Warpgroup, threads: np.ndarray) -> None:
        modifiers = group.instruction.modifiers
        for thread in threads.tolist() if spans_the_gpu(group.instruction) else ():
            if "release" not in modifiers and thread in self._heard_by(group).observed:
                self._heard_by(group).acquired.append(
                    (
                        group.clocks.tick(group.instruction) + thread,
                        self._heard_by(group).observed.pop(thread),
                    )
                )
            if "acquire" not in modifiers:
                self._heard_by(group).fenced[thread] = self._known_to(group, thread)

    def _known_to(self, group: Warpgroup, thread: int) -> Knowledge:
        clocks, own = group.clocks, np.array([thread])
        earlier = [
            known
            for stamp, known in self._heard_by(group).acquired
            if not clocks.unordered(own, np.array([stamp]))[0]
        ]
        return _merged(*earlier, {group.cluster.index: clocks.release(own)[GENERIC_PROXY]})

    def _are_ordered(
        self, group: Warpgroup, threads: np.ndarray, writer: tuple[int, ...], stamps: np.ndarray
    ) -> np.ndarray:
        ordered = np.zeros(stamps.shape, np.bool_)
        for acquire, known in self._heard_by(group).acquired:
            if writer in known:
                has_heard = ~group.clocks.unordered(threads[:, None], np.array(acquire))
                ordered |= has_heard & (stamps <= known[writer][stamps & AGENT_MASK])
        return ordered


def _cells_of(buffer: Buffer, addresses: np.ndarray, size: int) -> np.ndarray:
    """A row for each address. An address in another buffer than the first lane's gets a spare cell."""
    cells = ((addresses - buffer.address) // _CELL_BYTES)[:, None] + np.arange(max(1, size // _CELL_BYTES))
    return np.where((cells >= 0) & (cells * _CELL_BYTES < len(buffer.data)), cells, -1)
