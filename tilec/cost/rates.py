"""The constants of `timing.py`. Times are in cycles at the card's top clock.

`benchmarks/calibrate.py` fits them to timings of drawn GEMMs and attentions in many configurations, and
docs/performance.md says how well they do. These are an H200's. All targets share them, scaled by each card's
own multiprocessors, tensor cores and memory. They are fitted together, so no one of them is a measurement
of the hardware alone.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    # For a launch
    launch: float = 4910  # from the end of the one before until the first operands are there
    cluster: float = 169  # more, for one of clusters
    multicast: float = 844  # more, where they multicast
    fix_up: float = 6410  # more, for stream-K's counters
    fix_up_bytes_a_cycle: float = 17.2  # of its partial sums, through L2
    further_bytes_a_cycle: float = 64.3  # of those past the first two, whose loads overlap
    memory: float = 1.12  # memory's time, over the data sheet's
    straying: float = 0.00178  # more of it for each slot, by which a block can run ahead of its neighbours
    rereading: float = 0.825  # more of it for an operand that stream-K's blocks read at different times

    # For a tile
    restart: float = 2430  # of a cluster that splits K, in a later wave
    exchange_bytes_a_cycle: float = 10.8  # of its partial sums
    store_bytes_a_cycle: float = 25.4
    epilogue: float = 0.964  # its instructions' time, over one for each lane and cycle
    exposed: float = 0.391  # the share of an epilogue that another block's loop does not hide
    exposed_in_turn: float = 0.278  # the same under ping-pong
    doubling: float = 0.0842  # tiles more for the busiest multiprocessor, if it has room for them
    chain_start: float = 9.76  # of a chain of MMAs, whose first and last trips overlap nothing
    chain_drain: float = 0.226  # more, in trips
    exposed_start: float = 2.34  # what that costs two blocks, over one with two warpgroups

    # For a trip of a loop
    step: float = 313  # the least that a warpgroup needs
    issue: float = 7.97  # more, for each MMA instruction
    stall: float = 539  # with `mma.sync`: at its barrier and its first loads
    chain: float = 207  # for each MMA, where one waits for arithmetic
    exposed_chain: float = 0.643  # the share of that which another block does not hide
    in_turns: float = 0.0411  # of the time that could overlap, lost as two warpgroups wait for their turns
    latency: float = 1990  # from a slot's release until TMA has filled it again
    copy_latency: float = 1620  # the same for `cp.async`
    tensor: float = 1.08  # the tensor cores' time, over the data sheet's
    throttle: float = 0.151  # more, when every multiprocessor draws power
    warp_tensor: float = 1.2  # the same with `mma.sync`
    arithmetic: float = 1.43  # other instructions' time, over one for each lane and cycle
    shared_bytes_a_cycle: float = 168  # from shared memory to the tensor cores
    ldmatrix_bytes_a_cycle: float = 285  # to the registers of `mma.sync`, which adds to its time
    filling: float = 1.31  # the cost of a byte that goes into it, over that

    # For its loads
    fetch_bytes_a_cycle: float = 119  # into one multiprocessor
    request: float = 1.5  # of TMA, for each line of the cache that a row of a box fills
    second_line: float = 1.15  # more, over that, for a row that straddles two
    l2_bytes_a_cycle: float = 38.1  # out of L2, for each multiprocessor
    padding: float = 0.922  # the cost to TMA of a byte past the tensor's edge, over a real one's
    zeros: float = 2.2  # and its cost to L2
    short_runs: float = 0.571  # a run that fills 1 / n of its lines costs n to this power
    overhang: float = 1.94  # the same for one of several lines, whose last box is fetched whole
    straddle: float = 0.483  # more, if runs start anywhere in a line
    sector: float = 0.0192  # more, if they start within a sector
    crowding: float = 0.689  # L2's time goes by this power of the share of multiprocessors at work
    uneven: float = 0.37  # how far that share is the fullest GPC's, not the whole card's
    neighbours: float = 10.7  # the later blocks whose loads can merge with a block's
    merging: float = 0.635  # the share of those that do
    merging_of_clusters: float = 0.266
    merging_of_two: float = 0.861  # the share of that which is left with two blocks to a multiprocessor
    unmerged: float = 0.892  # the share of that which runs lose if they start within a sector
    parting: float = 0.288  # the share of that which a long loop loses, as its blocks fall out of step
    parting_trips: float = 123  # at which it has lost half of that
    drift: float = 0.779  # the share of the merging which stream-K loses

    # How nearly the slowest of overlapping parts alone decides their time
    sharpness: float = 16.3
    sharpness_of_l2: float = 10.5
    sharpness_of_memory: float = 3.95

    novelty: float = 1.005  # not fitted: a handicap for each departure from the code that most calls share


RATES = Rates()
# An `mma.sync` of f64 takes so long that the loads of its operands mostly run under the one before, and that
# eight warps hide each other's stalls. These fit timings of 33 configurations on an H200.
OF_F64 = {"warp_tensor": 1.02, "ldmatrix_bytes_a_cycle": 1500, "chain": 125, "exposed_chain": 1, "stall": 500}
# A `wgmma` whose A is decoded in registers: the decoding adds to its time, and L2 has little to do.
# These fit about 370 timings of 34 shapes on an H200, of which they pick within 2% of the best on average.
OF_DECODES = {"tensor": 0.88, "throttle": 0.045, "arithmetic": 0.98, "chain": 0}
OF_DECODES |= {"exchange_bytes_a_cycle": 7.3, "restart": 690, "l2_bytes_a_cycle": 310}
