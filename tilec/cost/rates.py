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
    launch: float = 4760  # from the end of the one before until the first operands are there
    cluster: float = 326  # more, for one of clusters
    multicast: float = 648  # more, where they multicast
    fix_up: float = 2400  # more, for stream-K's counters
    fix_up_bytes_a_cycle: float = 13.9  # of its partial sums, through L2
    memory: float = 1.13  # memory's time, over the data sheet's
    straying: float = 0.00429  # more of it for each slot, by which a block can run ahead of its neighbours

    # For a tile
    restart: float = 1330  # of a cluster that splits K, in a later wave
    exchange_bytes_a_cycle: float = 15.4  # of its partial sums
    store_bytes_a_cycle: float = 19.4
    epilogue: float = 0.964  # its instructions' time, over one for each lane and cycle
    exposed: float = 0.526  # the share of an epilogue that another block's loop does not hide
    exposed_in_turn: float = 0.227  # the same under ping-pong

    # For a trip of a loop
    step: float = 181  # the least that a warpgroup needs
    issue: float = 22.3  # more, for each MMA instruction
    stall: float = 539  # with `mma.sync`: at its barrier and its first loads
    chain: float = 227  # for each MMA, where one waits for arithmetic
    exposed_chain: float = 0.456  # the share of that which another block does not hide
    latency: float = 1870  # from a slot's release until TMA has filled it again
    copy_latency: float = 1620  # the same for `cp.async`
    tensor: float = 1.08  # the tensor cores' time, over the data sheet's
    throttle: float = 0.143  # more, when every multiprocessor draws power
    warp_tensor: float = 1.2  # the same with `mma.sync`
    arithmetic: float = 1.47  # other instructions' time, over one for each lane and cycle
    shared_bytes_a_cycle: float = 249  # from shared memory to the tensor cores
    ldmatrix_bytes_a_cycle: float = 285  # to the registers of `mma.sync`, which adds to its time
    filling: float = 2.4  # the cost of a byte that goes into it, over that

    # For its loads
    fetch_bytes_a_cycle: float = 135  # into one multiprocessor
    l2_bytes_a_cycle: float = 30.4  # out of L2, for each multiprocessor
    padding: float = 2.49  # the cost to TMA of a byte past the tensor's edge, over a real one's
    zeros: float = 1.72  # and its cost to L2
    short_runs: float = 0.357  # a run that fills 1 / n of its lines costs n to this power
    straddle: float = 0.496  # more, if runs start anywhere in a line
    sector: float = 0.0938  # more, if they start within a sector
    wasting: float = 2.97  # TMA's own time goes by this power of those costs
    crowding: float = 0.798  # and L2's by this power of the share of multiprocessors at work
    neighbours: float = 10.7  # the later blocks whose loads can merge with a block's
    merging: float = 0.555  # the share of those that do
    merging_of_clusters: float = 0.102
    unmerged: float = 0.794  # the share of that which runs lose if they start within a sector
    drift: float = 0.444  # the share of that which stream-K loses

    # How nearly the slowest of overlapping parts alone decides their time
    sharpness: float = 14
    sharpness_of_memory: float = 4.77

    novelty: float = 1.005  # not fitted: a handicap for each departure from the code that most calls share


RATES = Rates()
# An `mma.sync` of f64 takes so long that the loads of its operands mostly run under the one before, and that
# eight warps hide each other's stalls. These fit timings of 33 configurations on an H200.
OF_F64 = {"warp_tensor": 1.02, "ldmatrix_bytes_a_cycle": 1500, "chain": 125, "exposed_chain": 1, "stall": 500}
