"""Finds the accesses to one block's shared memory that nothing orders.

Memory is watched in *cells* as wide as the kernel's narrowest shared access. A cell keeps the stamp
of its last write, and for each warp those of its last read, atomic and repeated write.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tilec.simulator.clocks import AGENT_MASK, ASYNC_PROXY, GENERIC_PROXY, Clocks
from tilec.simulator.faults import Fault
from tilec.simulator.syntax import Instruction


@dataclass(frozen=True)
class Access:
    """Who accesses shared memory: a thread of one warpgroup, and its agent, for each row of addresses."""

    instruction: Instruction
    threads: np.ndarray
    agents: np.ndarray
    is_async_proxy: bool = False

    def rows(self, chosen: slice | np.ndarray) -> Access:
        if isinstance(chosen, slice):
            return self
        return replace(self, threads=self.threads[chosen], agents=self.agents[chosen])


def _time_of(stamps: np.ndarray) -> np.ndarray:
    return stamps & ~AGENT_MASK


class _Trail:
    """The last access of one kind to each cell by each warp. A warpgroup's table is made on first use."""

    def __init__(self, verb: str, cells: int) -> None:
        self.verb = verb
        self.cells = cells
        self.tables: dict[tuple[int, str], np.ndarray] = {}

    def record(self, access: Access, cells: np.ndarray, stamps: np.ndarray) -> None:
        # Asynchronous readers outlast their warp's later reads, so they need tables of their own.
        key = (int(access.threads[0]) >> 7, access.instruction.opcode if access.is_async_proxy else "")
        if key not in self.tables:
            self.tables[key] = np.zeros((1 if key[1] == "wgmma" else 4, self.cells), np.int64)
        table = self.tables[key]
        table[(access.threads[:, None] >> 5) % len(table), cells] = stamps


class RaceDetector:
    """Each method takes `cells` with a row for each of the access's threads, and raises or records."""

    def __init__(self, clocks: Clocks, cells: int, cell_bytes: int) -> None:
        self.clocks = clocks
        self.cell_bytes = cell_bytes
        self.written = np.zeros(cells, np.int64)
        self.reads = _Trail("read", cells)
        self.atomics = _Trail("atomic update", cells)
        # Unordered writes of a cell's present value are harmless, and any of them serves a reader.
        self.repeats = _Trail("write", cells)

    def read(self, access: Access, cells: np.ndarray) -> None:
        proxy = ASYNC_PROXY if access.is_async_proxy else GENERIC_PROXY
        self._check_last_write("reads", access, cells, proxy)
        for stamps, late in self._unordered(access, cells, self.atomics, proxy):
            # An update that has been overwritten since needs no proxy fence.
            self._report(
                "reads", access, cells, self.atomics.verb, stamps, late & (stamps > self.written[cells])
            )
        self.reads.record(access, cells, self._stamps(access))

    def update(self, access: Access, cells: np.ndarray) -> None:
        self._check_last_write("updates", access, cells, GENERIC_PROXY)
        for stamps, late in self._unordered(access, cells, self.reads):
            self._report("updates", access, cells, self.reads.verb, stamps, late)
        self.atomics.record(access, cells, self._stamps(access))

    def write(self, access: Access, cells: np.ndarray, unchanged: Callable[[], np.ndarray]) -> bool:
        """`unchanged` says which cells hold the new value already. Returns whether rows overlap."""
        last = self.written[cells]
        repeated = self._check_other_writers(access, cells, last, unchanged)
        if access.is_async_proxy:
            self._check_ordinary_readers(access, cells)
        for trail in (self.reads, self.atomics, self.repeats):
            for stamps, late in self._unordered(access, cells, trail):
                if repeated is not None:
                    # Whoever came after the first write of this value cannot tell that it is repeated.
                    late &= ~repeated | (stamps < _time_of(last))
                self._report("writes", access, cells, trail.verb, stamps, late)
        stamps = self._stamps(access)
        self.written[cells] = stamps if repeated is None else np.where(repeated, last, stamps)
        overlapping = bool((self.written[cells] != stamps).any())
        if overlapping:
            self.repeats.record(access, cells, stamps)
        return overlapping

    def _stamps(self, access: Access) -> np.ndarray:
        return access.agents[:, None] + self.clocks.tick(access.instruction)

    def _check_ordinary_readers(self, access: Access, cells: np.ndarray) -> None:
        """A barrier alone lets TMA overtake loads that are still queued."""
        for (_, asynchronous), table in self.reads.tables.items():
            if not asynchronous:
                stamps = table.take(cells, axis=1)
                late = self.clocks.unordered(access.threads[:, None], stamps, ASYNC_PROXY)
                self._report("writes", access, cells, self.reads.verb, stamps, late)

    def _check_other_writers(
        self, access: Access, cells: np.ndarray, last: np.ndarray, unchanged: Callable[[], np.ndarray]
    ) -> np.ndarray | None:
        """Returns where a write merely repeats one that it is not ordered after, if anywhere."""
        late = contested = self.clocks.unordered(access.threads[:, None], last)
        for stamps, late_repeats in self._unordered(access, cells, self.repeats):
            contested = contested | (late_repeats & (stamps >= _time_of(last))).any(axis=0)
        if not contested.any():
            return None
        repeated = np.zeros_like(late) if access.is_async_proxy else contested & unchanged()
        self._report("writes", access, cells, "write", last, late & ~repeated)
        return repeated

    def _check_last_write(self, verb: str, access: Access, cells: np.ndarray, proxy: int) -> None:
        threads = access.threads[:, None]
        last = self.written[cells]
        late = self.clocks.unordered(threads, last, proxy)
        if not late.any():
            return
        for stamps, late_repeats in self._unordered(access, cells, self.repeats, proxy):
            if proxy == GENERIC_PROXY:
                # Only one of a warp's repeating lanes is remembered, and it stands for them all.
                late_repeats &= (stamps & AGENT_MASK) >> 5 != threads >> 5
            late &= (late_repeats | (stamps < _time_of(last))).all(axis=0)
        self._report(verb, access, cells, "write", last, late)

    def _unordered(
        self, access: Access, cells: np.ndarray, trail: _Trail, proxy: int = GENERIC_PROXY
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each table of a trail: its stamps [warp, row, cell], and which are not known to be over."""
        for table in trail.tables.values():
            stamps = table.take(cells, axis=1)
            yield stamps, self.clocks.unordered(access.threads[:, None], stamps, proxy)

    def _report(
        self, verb: str, access: Access, cells: np.ndarray, earlier: str, stamps: np.ndarray, late: np.ndarray
    ) -> None:
        """Raises a fault for the first late stamp, if there is one."""
        if not late.any():
            return
        clocks = self.clocks
        first = np.unravel_index(late.argmax(), late.shape)
        stamp = int(np.broadcast_to(stamps, late.shape)[first])
        offset = int(np.broadcast_to(cells, late.shape)[first]) * self.cell_bytes
        thread, agent = int(access.threads[first[-2]]), stamp & AGENT_MASK
        this = f"{clocks.name_thread(thread)} {verb} byte {offset} of shared memory"
        other = f"\n  the {earlier}: {clocks.instruction_of(stamp).cited()}"
        if not clocks.unordered(np.array(thread), np.array(stamp)):
            raise Fault(
                f"missing proxy fence: {this} through the async proxy, after an ordinary {earlier}{other}",
                f"put `fence.proxy.async` after the {earlier}, before the barrier that hands it over",
            )
        if agent < clocks.first_copy_agent:
            remedy = "`bar.warp.sync`" if agent >> 5 == thread >> 5 else "a barrier"
            raise Fault(
                f"shared-memory race: {this}, and nothing orders that after "
                f"the {earlier} by {clocks.name_thread(agent)}{other}",
                f"put {remedy} between the two",
            )
        if agent < clocks.first_bulk_agent:
            work, wait = "`cp.async`", "`cp.async.wait_group`"
        elif agent < clocks.first_mma_agent:
            work, wait = "bulk store", "`cp.async.bulk.wait_group.read`"
        elif agent < clocks.first_tensor_agent:
            work, wait = "`wgmma`", "`wgmma.wait_group`"
        elif agent < clocks.first_mbarrier_agent:
            work = f"`tcgen05.{clocks.instruction_of(stamp).modifiers[0]}`"
            wait = "`tcgen05.commit` and a wait on its mbarrier"
        else:
            work, wait = "bulk load", "a wait on the load's mbarrier"
        raise Fault(
            f"missing wait: {this}, which a {work} may still {earlier}{other}",
            f"{wait} must come first, and then a barrier if it is another warp that waits",
        )
