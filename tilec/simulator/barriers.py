"""The state of barriers: those that count warps, and mbarriers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilec.simulator.clocks import Clocks
from tilec.simulator.faults import Fault
from tilec.simulator.syntax import Instruction

_MAX_COUNT = 2**20 - 1


@dataclass
class Round:
    """One use of a barrier, from the first arrival to the last."""

    clock: np.ndarray
    expected: int | None  # warps; None for all that have not exited
    arrived: int = 0
    is_over: bool = False
    votes_for: int = 0  # for `bar.red`
    votes_against: int = 0


class WarpBarrier:
    """A named barrier of a block, or the barrier of a cluster."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.round: Round | None = None

    def arrive(self, clock: np.ndarray, expected: int | None, live_warps: int) -> Round:
        """One warp arrives."""
        if self.round is None:
            self.round = Round(clock.copy(), expected)
        current = self.round
        if (expected or live_warps) != (current.expected or live_warps):
            raise Fault(
                f"{self.name} is given {32 * (expected or live_warps)} threads here, "
                f"while others are waiting on it for {32 * (current.expected or live_warps)}"
            )
        np.maximum(current.clock, clock, out=current.clock)
        current.arrived += 1
        self.settle(live_warps)
        return current

    def settle(self, live_warps: int) -> None:
        if self.round and self.round.arrived >= (self.round.expected or live_warps):
            self.round.is_over = True
            self.round = None

    def describe(self, waited: Round, live_warps: int) -> str:
        return f"{self.name}, where {waited.arrived} of {waited.expected or live_warps} warps have arrived"


class MBarrier:
    def __init__(self, clocks: Clocks, offset: int, count: int, agent: int, initialised: int) -> None:
        if not 1 <= count <= _MAX_COUNT:
            raise Fault(f"an mbarrier cannot count {count} arrivals")
        self.clocks = clocks
        self.offset = offset
        self.agent = agent
        self.initialised = initialised  # a stamp
        self.count = count
        self.pending = count
        self.pending_bytes = 0
        self.phase = 0
        self.last_load = 0  # the time of the last copy that signalled it
        self.visits: dict[int, int] = {}  # the time of the last arrival by each thread of another block
        self.released = clocks.blank()  # what a wait learns: the arrivals of completed phases
        self._gathered = clocks.blank()

    def has_passed(self, parity: int) -> bool:
        return self.phase & 1 != parity

    def publish(self, clock: np.ndarray) -> None:
        np.maximum(self._gathered, clock, out=self._gathered)

    def note_visitors(self, threads: np.ndarray, instruction: Instruction) -> None:
        self.visits |= dict.fromkeys(threads.tolist(), self.clocks.tick(instruction))

    def arrive(self, count: int) -> None:
        if count > self.pending:
            raise Fault(f"too many arrivals: {count} more on {self.describe()}")
        self.pending -= count
        self._settle()

    def expect_bytes(self, count: int) -> None:
        """A negative count is bytes that have come."""
        self.pending_bytes += count
        if abs(self.pending_bytes) > _MAX_COUNT:
            raise Fault(f"the byte count overflows on {self.describe()}")
        self._settle()

    def receive(self, count: int, senders: np.ndarray) -> None:
        """Bytes have been written by this barrier's agent, on behalf of some threads."""
        self.last_load = self.clocks.now
        self.publish(self.clocks.release(senders))
        self.expect_bytes(-count)

    def _settle(self) -> None:
        if self.pending == 0 and self.pending_bytes == 0:
            self.phase += 1
            self.pending = self.count
            self._gathered[:, self.agent] = self.clocks.now
            self.released = self._gathered.copy()

    def describe(self) -> str:
        return (
            f"the mbarrier at byte {self.offset}, whose phase {self.phase} lacks "
            f"{self.pending} of {self.count} arrivals and {self.pending_bytes} bytes"
        )
