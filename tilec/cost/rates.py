"""The constants of `timing.py`, in cycles at the card's top clock unless their names say otherwise."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    launch: float = 3500  # from the end of one launch to the first operands of the next
    tile: float = 600  # fixed, in each iteration of the grid
    step: float = 70  # fixed, in each trip of a loop
    issue: float = 10  # for each MMA instruction of a trip
    latency: float = 2200  # from a slot's release until it is full again
    tensor: float = 1.22  # the tensor cores' time under load, over the data sheet's
    arithmetic: float = 1.3  # a loop's other instructions, over one for each lane and cycle
    chain: float = 100  # fixed, for each MMA of a trip that waits for arithmetic
    out_of_turn: float = 1.25  # such a trip, without ping-pong
    exposed: float = 0.3  # the share of an epilogue that another tile's loop cannot hide
    stall: float = 250  # in each trip of `mma.sync`, at its barrier and its first loads
    shared_bytes_a_cycle: float = 128  # between shared memory and the tensor cores
    fetch_bytes_a_cycle: float = 64  # from L2 into one multiprocessor
    l2_bytes_a_cycle: float = 55  # the same, while all of them fetch
    store_bytes_a_cycle: float = 48  # out of one multiprocessor
    epilogue: float = 2.0  # an epilogue's instructions, over one for each lane and cycle
    memory: float = 1.1  # memory's time, over the data sheet's
    cluster: float = 500  # to start one
    exchange: float = 1200  # of partial sums within a cluster
    exchange_bytes_a_cycle: float = 32
    fix_up: float = 5000  # of stream-K: zeroing its counters, and the last partial sums' way through L2
    sharpness: float = 6  # how nearly the slowest of overlapping parts alone decides the time
    novelty: float = 1.02  # a handicap for each departure from the plainest code, which more calls share


RATES = Rates()
