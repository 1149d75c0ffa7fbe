"""The constants of `timing.py`. Times are in cycles at the card's top clock.

`benchmarks/calibrate.py` fits them to timings of drawn GEMMs and attentions in many configurations, and
docs/performance.md says how well they do. These are an H100's. All targets share them, scaled by each card's
own multiprocessors, tensor cores and memory. They are fitted together, so no one of them is a measurement
of the hardware alone.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    # For a launch
    launch: float = 4710  # from the end of the one before until the first operands are there
    cluster: float = 433  # more, for one of clusters
    fix_up: float = 2380  # more, for stream-K's counters
    fix_up_bytes_a_cycle: float = 14.7  # of its partial sums, through L2
    memory: float = 1.14  # memory's time, over the data sheet's
    straying: float = 0.00383  # more of it for each slot, by which a block can run ahead of its neighbours

    # For a tile
    tile: float = 31.7
    restart: float = 1840  # of a cluster that splits K, in a later wave
    exchange_bytes_a_cycle: float = 15.6  # of its partial sums
    store_bytes_a_cycle: float = 18.8
    epilogue: float = 0.926  # its instructions' time, over one for each lane and cycle
    exposed: float = 0.521  # the share of an epilogue that another block's loop does not hide
    exposed_in_turn: float = 0.28  # the same under ping-pong

    # For a trip of a loop
    step: float = 203  # the least that a warpgroup needs
    issue: float = 19.1  # more, for each MMA instruction
    stall: float = 532  # with `mma.sync`: at its barrier and its first loads
    chain: float = 147  # for each MMA, where one waits for arithmetic
    out_of_turn: float = 0.869  # such a trip's time, without ping-pong
    coupling: float = 26.5  # where multicast ties blocks together
    latency: float = 1940  # from a slot's release until TMA has filled it again
    copy_latency: float = 1630  # the same for `cp.async`
    tensor: float = 1.06  # the tensor cores' time, over the data sheet's
    throttle: float = 0.138  # more, when every multiprocessor draws power
    warp_tensor: float = 1.95  # the same with `mma.sync`
    arithmetic: float = 1.59  # other instructions' time, over one for each lane and cycle
    shared_bytes_a_cycle: float = 259  # from shared memory to the tensor cores
    filling: float = 3.02  # the cost of a byte that goes into it, over that

    # For its loads
    fetch_bytes_a_cycle: float = 88.7  # into one multiprocessor
    l2_bytes_a_cycle: float = 32.4  # out of L2, for each multiprocessor
    padding: float = 1.92  # the cost to TMA of a byte past the tensor's edge, over a real one's
    zeros: float = 1.97  # and its cost to L2
    short_runs: float = 0.43  # a run that fills 1 / n of its lines costs n to this power
    straddle: float = 0.573  # more, if runs start anywhere in a line
    sector: float = 0.18  # more, if they start within a sector
    neighbours: float = 11.1  # the later blocks whose loads can merge with a block's
    merging: float = 0.428  # the share of those that do
    merging_of_clusters: float = 0.097
    drift: float = 0.421  # the share of that which stream-K loses

    # How nearly the slowest of overlapping parts alone decides their time
    sharpness: float = 11.6
    sharpness_of_memory: float = 4.54

    novelty: float = 1.02  # not fitted: a handicap for each departure from the code that most calls share


RATES = Rates()
