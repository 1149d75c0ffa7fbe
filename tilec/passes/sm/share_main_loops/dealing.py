"""Which trips of which tiles a block runs. The host works the shares out, so one binary serves all sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from tilec.analysis.bounds import MAX_BLOCKS, Bounds
from tilec.analysis.dataflow import GRID_LOOP
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.tile.structure import configured
from tilec.passes.rewriting import add_for

_MOST_STREAMED_TRIPS = 1 << 28  # in all, so that the blocks count them in 32 bits


class Work(NamedTuple):
    stage: tile.StageOp
    tiles: SSAValue  # this and the next are on the host
    trips: SSAValue  # of each tile
    bounds: Bounds


class Share(NamedTuple):
    builder: Builder  # for the code that runs it
    tile: SSAValue
    start: SSAValue  # in trips
    stop: SSAValue
    is_first: SSAValue  # of its tile's shares
    add_up: Callable[[Builder, Sequence[SSAValue]], sm.PartialSums]


def deal_in_clusters(work: Work, builder: Builder) -> Share:
    """Split-K: a cluster for each tile. 14 trips among 4 blocks are 4, 4, 3 and 3."""
    host, blocks = Builder.before(work.stage), configured(work.stage.split_k).data
    most = min(MAX_BLOCKS // blocks, work.bounds(work.tiles).high)
    if work.bounds(work.tiles).high > most:
        message = f"a grid with split-K in {blocks} may have at most {most} iterations"
        host.add(tile.RequireOp(host.map("le", work.tiles, most), message))
    work.stage.operands = [host.map("mul", work.tiles, blocks)]
    each, left_over = host.map("udiv", work.trips, blocks), host.map("urem", work.trips, blocks)
    block = _at_most(builder, builder.add(sm.QueryOp(sm.Query.BLOCK)).result, most * blocks - 1)
    rank = builder.map("urem", block, blocks)
    start, stop = (
        builder.map("add", builder.map("mul", earlier, each), builder.map("min", earlier, left_over))
        for earlier in (rank, builder.map("add", rank, 1))
    )
    number, is_first = builder.map("udiv", block, blocks), builder.map("eq", rank, 0)
    return Share(builder, number, start, stop, is_first, lambda _, parts: sm.ClusterSumOp(parts))


def deal_in_streams(work: Work, builder: Builder) -> Share:
    """Stream-K: whole waves first, and then an equal stretch of the remaining tiles' trips, laid end to end.

        tiles    |   0    |   1    |   2    |   3    |   4    |
        blocks   |      0       |      1       |      2       |

    Block 1 runs tile 2, then the head of tile 3, then the tail of tile 1. In this order, blocks that are at
    the same kind of piece are at the same K, and share their operands in L2. And a head is there long before
    the block with the tail wants it.

    A few tiles with long sums are all cut at the same places, though that leaves some blocks idle. Otherwise
    no two blocks would be at the same K, and each tile would read its operands from memory anew. The blocks
    are then numbered so that neighbours have the same share of different tiles, and their loads merge.
    """
    deal, one = _Streams(work), builder.constant(1)
    block = _at_most(builder, builder.add(sm.QueryOp(sm.Query.BLOCK)).result, work.bounds(deal.blocks).high)
    first = builder.map("mul", builder.map("urem", block, deal.abreast), deal.shares)
    block = builder.map("add", first, builder.map("udiv", block, deal.abreast))
    block = _at_most(builder, block, work.bounds(deal.blocks).high)
    waves = builder.map("udiv", deal.whole, deal.blocks)
    is_in_last_wave = builder.map("lt", block, builder.map("urem", deal.whole, deal.blocks))
    waves = builder.map("select", is_in_last_wave, builder.map("add", waves, one), waves)
    begin, end = (
        builder.map("min", builder.map("mul", earlier, deal.stretch), deal.streamed)
        for earlier in (block, builder.map("add", block, one))
    )
    lowest = builder.map("udiv", begin, deal.trips)
    pieces = builder.map("sub", builder.map("cdiv", end, deal.trips), lowest)
    turns = builder.map("add", waves, pieces)
    loop, body = add_for(builder, builder.constant(0), turns, one)
    loop.attributes[GRID_LOOP] = UnitAttr()
    body, turn = Builder.before(body.add(scf.YieldOp())), body.block.args[0]

    is_streamed, following = body.map("ge", turn, waves), body.map("add", turn, one)
    onwards = body.map("select", body.map("lt", following, turns), body.map("sub", following, waves), 0)
    piece = _at_most(
        body, body.map("add", lowest, body.map("max", onwards, 0)), 2 * work.bounds(deal.blocks).high
    )
    origin = _at_most(body, body.map("mul", piece, deal.trips), work.bounds(deal.streamed).high)
    in_a_wave = body.map("add", block, body.map("mul", turn, deal.blocks))
    number = body.map("select", is_streamed, body.map("add", deal.whole, piece), in_a_wave)
    start = body.map("select", is_streamed, body.map("max", body.map("sub", begin, origin), 0), 0)
    stop = body.map(
        "select", is_streamed, body.map("min", body.map("sub", end, origin), deal.real), work.trips
    )

    def add_up(after: Builder, parts: Sequence[SSAValue]) -> sm.PartialSums:
        ends = origin, after.map("add", origin, after.map("sub", deal.trips, 1))
        holders = [after.map("select", is_streamed, after.map("udiv", x, deal.stretch), block) for x in ends]
        return sm.StreamSumOp(parts, [block, *holders, deal.sharers])

    return Share(body, number, start, stop, body.map("eq", start, 0), add_up)


class _Streams:
    """The host's part. Of 300 tiles on 132 blocks, 132 are `whole` and the trips of 168 are `streamed`."""

    def __init__(self, work: Work) -> None:
        host, tiles = Builder.before(work.stage), work.tiles
        wave = host.map(
            "mul", host.add(sm.QueryOp(sm.Query.MULTIPROCESSORS)).result, work.stage.resident_blocks
        )
        left_over = host.map("urem", tiles, wave)
        # With a full wave beside them, no tile is cut twice.
        cut = host.map("min", host.map("add", left_over, wave), tiles)
        self.real = host.map("min", host.map("max", work.trips, 1), _MOST_STREAMED_TRIPS)
        # Where all tiles are cut alike, each counts as many `trips` as make whole stretches.
        shares = host.map("udiv", wave, host.map("max", tiles, 1))
        are_alike = host.map("ge", shares, tunables.LEAST_ALIGNED_SHARES)
        share = host.map("select", are_alike, host.map("cdiv", self.real, host.map("max", shares, 1)), 1)
        self.trips = host.map("mul", host.map("cdiv", self.real, share), share)
        self.trips = host.map("min", host.map("max", self.trips, 1), _MOST_STREAMED_TRIPS)
        streamed = host.map("mul", cut, self.trips)
        pays = host.map("and", host.map("gt", left_over, 0), host.map("gt", work.trips, 1))
        streams = host.map("and", pays, host.map("lt", streamed, _MOST_STREAMED_TRIPS))
        self.whole = host.map("max", host.map("sub", tiles, host.map("select", streams, cut, 0)), 0)
        self.streamed = host.map("select", streams, host.map("min", streamed, _MOST_STREAMED_TRIPS), 0)
        self.stretch = host.map("max", host.map("cdiv", self.streamed, wave), host.map("max", share, 1))
        self.sharers = host.map("min", host.map("cdiv", self.streamed, self.stretch), wave)
        abreast = host.map("select", host.map("and", streams, are_alike), host.map("min", tiles, wave), 1)
        self.abreast = host.map("max", abreast, 1)  # neighbouring blocks at one K
        self.shares = host.map("udiv", self.sharers, self.abreast)
        launched = host.map("max", host.map("min", self.whole, wave), self.sharers)
        work.stage.operands = [launched]
        self.blocks = host.map("max", launched, 1)


def _at_most(builder: Builder, value: SSAValue, most: int) -> SSAValue:
    return builder.add(tile.AssumeOp(value, 0, max(most, 0))).result
