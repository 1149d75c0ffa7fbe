"""Matches the axes of two stages, through the tensors that one writes and the other touches."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from tilec.dialects import tile
from tilec.passes.tile.fuse_stages.nests import Cut, Nest, Refusal, lies_inside, name_of


class Pair(NamedTuple):
    """One axis, as the producer walks it and as the consumer does."""

    produced: Cut
    consumed: Cut


class Meeting(NamedTuple):
    """Two accesses that touch the same elements, so that one iteration has to do both."""

    first: tile.Access
    second: tile.Access
    pairs: list[Pair]

    def refusal(self) -> Refusal:
        name = name_of(self.first.base)
        if isinstance(self.second, tile.LoadOp):
            return Refusal(f"it may read another iteration's tile of {name}")
        if isinstance(self.first, tile.LoadOp):
            return Refusal(f"it overwrites {name}, which other iterations of the producer may still read")
        return Refusal(f"it may write another iteration's tile of {name}")


def meetings_of(producer: Nest, consumer: Nest) -> list[Meeting]:
    for tensor in (load.base for load in consumer.loads if load.base in producer.written):
        check_plainly_stored(producer, [op for op in producer.writes if op.base is tensor])
    shared = (producer.written & consumer.read) | (consumer.written & (producer.read | producer.written))
    return [
        meet(producer, first, consumer, second)
        for second in consumer.accesses
        if second.base in shared
        for first in producer.accesses
        if first.base is second.base
        and not (isinstance(first, tile.LoadOp) and isinstance(second, tile.LoadOp))
    ]


def check_plainly_stored(producer: Nest, writes: list[tile.Access]) -> None:
    name = name_of(writes[0].base)
    if not all(isinstance(op, tile.StoreOp) for op in writes):
        raise Refusal(f"{name} is written atomically, so it is not complete until the producer ends")
    if any(op.parent is not producer.block for op in writes):
        raise Refusal(f"{name} is stored inside a branch or a loop")
    if all(op.mask is not None for op in writes):
        raise Refusal(f"the store to {name} is masked, so some elements keep what they held")
    if any(producer.cuts(op) is None for op in writes):
        raise Refusal(f"{name} is not stored at the producer's own ranges, each used once")


def meet(producer: Nest, first: tile.Access, consumer: Nest, second: tile.Access) -> Meeting:
    ours, theirs, name = producer.cuts(first), consumer.cuts(second), name_of(first.base)
    meeting = Meeting(first, second, [])
    if ours is None or theirs is None:
        raise meeting.refusal()
    for pair in map(Pair, ours, theirs):
        if (pair.produced.low, pair.produced.high) != (pair.consumed.low, pair.consumed.high):
            if isinstance(first, tile.LoadOp) or (pair.produced.loop is None) != (pair.consumed.loop is None):
                raise meeting.refusal()
            raise Refusal(f"the two stages cover different parts of {name}")
        # An axis of one position needs no partner, but a product of one row stays a product in ranges.
        if pair.produced.span.constant != 1 or all(
            isinstance(cut.loop, tile.GridOp) and cut.range for cut in pair
        ):
            meeting.pairs.append(pair)
    if not lies_inside(ours, first.base):
        raise Refusal(f"the ranges may leave {name}")
    return meeting


def pairs_of(meetings: Iterable[Meeting]) -> list[Pair]:
    """Each axis of either stage may meet one axis of the other, always in the same way."""
    pairs: dict[Pair, None] = {}
    seen: dict[tuple[int, Hashable], Pair] = {}
    for meeting in meetings:
        for pair in meeting.pairs:
            for side, cut in enumerate(pair):
                known = seen.setdefault((side, cut.dimension), pair)
                if known != pair and any(x.loop is not None for x in (*known, *pair)):
                    raise meeting.refusal()
            pairs[pair] = None
    return list(pairs)
