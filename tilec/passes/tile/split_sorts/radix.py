"""A least-significant-digit radix sort of long rows, between the two sides of a temp.

Each pass takes 8 bits of the keys, in three steps. Every *share* of a row counts its digits; a scan turns the
counts into the places where each share's elements of each digit begin; and every share orders its chunks by
the digit, so that it writes them in runs. No block waits for another, and nothing has to be zeroed.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.cost import tunables
from tilec.cost.stage_model import next_power_of_two
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.tile.sorting import DIGIT_BITS, DIGITS
from tilec.dialects.types import dtype_of, extent_from, tensor_of, value_type
from tilec.passes.rewriting import add_for
from tilec.passes.sort_keys import key_of
from tilec.passes.tile.split_sorts.rows import Rows, load
from tilec.passes.tile.split_sorts.stages import add_loop


def sort_by_radix(rows: Rows, temps: Sequence[SSAValue], is_apart: bool) -> int:
    """The first temp has the elements, and others go along. Gives the side on which they end.

    The steps are stages of their own if `is_apart`, and else loops where the sort stands.
    """
    passes, radix = -(-dtype_of(temps[0]).bits // DIGIT_BITS), _Radix(rows, temps, is_apart)
    outside = Builder.before(rows.sizes.stage if is_apart else rows.sort)
    builder, number = add_loop(outside, outside.constant(passes))
    builder.location = rows.sort.location
    radix.count(builder, number)
    radix.scan(builder)
    radix.scatter(builder, number)
    return passes % 2


def _sums_before(builder: Builder, x: SSAValue, axis: int) -> SSAValue:
    combine = builder.inside(Block(arg_types=[value_type(dtype_of(x))] * 2))
    combine.add(tile.YieldOp([combine.map("add", *combine.block.args)]))
    return builder.map("sub", builder.add(tile.ScanOp([x], axis, False, combine.block)).outputs[0], x)


def _index(builder: Builder, start: SSAValue, axis: int = -1) -> tile.Index:
    return tile.Index(start, builder.constant(1), axis)


class _Radix:
    def __init__(self, rows: Rows, temps: Sequence[SSAValue], is_apart: bool) -> None:
        self.rows, self.sizes, self.temps, self.is_apart = rows, rows.sizes, temps, is_apart
        is_one_word = len(temps) == 1 and dtype_of(temps[0]).bytes <= 4  # more would not fit the registers
        self.length, self.chunk = tensor_of(temps[0]).shape[-1], tunables.RADIX_CHUNK * (1 + is_one_word)
        self.chunks = Size.call("cdiv", self.length, self.chunk)
        most = Size.call("cdiv", tunables.RADIX_SHARES, Size.call("max", rows.count, 1)) if is_apart else 1
        self.shares = Size.call("min", self.chunks, most)
        self.dtype = dtypes.i32 if self.sizes.bound(self.length).high < (1 << 31) - self.chunk else dtypes.i64
        self.counts = self.sizes.temp("counts", self.dtype, [rows.count, self.shares * DIGITS])
        self.totals = self.sizes.temp("totals", self.dtype, [rows.count, DIGITS])

    def count(self, outside: Builder, number: SSAValue) -> None:
        builder, row, share = self._each_row(outside, self.shares)
        zeros = builder.constant(0, self.dtype, [tunables.RADIX_WARPS, DIGITS])
        loop, body, first = self._each_chunk(builder, share, zeros)
        elements = self._load(body, self.temps[0], number, row, first)
        counts = body.add(
            tile.TallyOp(self._by_warp(body, self._digits(body, elements, number, first)))
        ).counts
        body.add(scf.YieldOp(body.map("add", body.block.args[1], body.cast(counts, self.dtype))))
        total = builder.add(tile.ReduceOp("add", loop.res[0], 0)).result
        builder.add(tile.StoreOp(self.counts, self._counts_of(builder, row, share), total))

    def scan(self, outside: Builder) -> None:
        most = next_power_of_two(self.sizes.bound(self.shares).high)
        together = min(DIGITS, max(1, tunables.RADIX_SHARES // most))
        builder, row, part = self._each_row(outside, Size.of(DIGITS // together))
        extents, first = [together, extent_from(self.shares)], builder.map("mul", part, together)
        digits = builder.map("add", first, builder.iota(extents, 0))
        starts = builder.map("mul", digits, self.sizes.length(builder, self.shares))
        indices = [_index(builder, row), _index(builder, starts, 1)]
        counts = load(builder, self.counts, indices, extents)
        builder.add(tile.StoreOp(self.counts, indices, _sums_before(builder, counts, 1)))
        totals = builder.add(tile.ReduceOp("add", counts, 1)).result
        builder.add(tile.StoreOp(self.totals, [_index(builder, row), _index(builder, first, 0)], totals))

    def scatter(self, outside: Builder, number: SSAValue) -> None:
        builder, row, share = self._each_row(outside, self.shares)
        totals = load(
            builder, self.totals, [_index(builder, row), _index(builder, builder.constant(0), 1)], [1, DIGITS]
        )
        in_digit = load(builder, self.counts, self._counts_of(builder, row, share), [1, DIGITS])
        _, body, first = self._each_chunk(
            builder, share, builder.map("add", _sums_before(builder, totals, 1), in_digit)
        )
        in_row = body.block.args[1]  # where the next element of each digit goes
        tiles = [self._load(body, temp, number, row, first) for temp in self.temps]
        digits = self._by_warp(body, self._digits(body, tiles[0], number, first))
        tally = body.add(tile.TallyOp(digits))
        counts = body.add(tile.ReduceOp("add", tally.counts, 0)).result
        in_chunk = _sums_before(body, counts, 1)
        starts = body.map("add", in_chunk, _sums_before(body, tally.counts, 0))
        places = body.map("add", body.gather(starts, 1, body.cast(digits, dtypes.i64)), tally.earlier)
        places = body.add(tile.ReshapeOp(places, [self.chunk])).result
        tiles = [body.add(tile.PermuteOp(x, places)).result for x in tiles]
        gaps = body.view(body.map("sub", in_row, body.cast(in_chunk, self.dtype)), [1])
        gaps = body.gather(gaps, 0, body.cast(self._digits(body, tiles[0], number, first), dtypes.i64))
        ends = body.cast(body.map("add", gaps, body.iota([self.chunk], 0, self.dtype)), dtypes.i64)
        side = body.map("and", body.map("add", number, 1), 1)
        for temp, ordered in zip(self.temps, tiles):  # the padding comes last of all, past the row's end
            body.add(tile.StoreOp(temp, [_index(body, x) for x in (side, row, ends)], ordered))
        body.add(scf.YieldOp(body.map("add", in_row, body.cast(counts, self.dtype))))

    def _each_row(self, builder: Builder, parts: Size) -> tuple[Builder, SSAValue, SSAValue]:
        """A builder for each part of each row, with the numbers of both."""
        count = self.sizes.length(builder, parts)
        if self.is_apart:
            rows = self.sizes.length(builder, self.rows.count)
            stage = builder.add(tile.StageOp(self.sizes.stage.label.data))
            outer = builder.inside(stage.body.block).add(tile.GridOp(rows)).body.block
            inner = builder.inside(outer).add(tile.GridOp(count)).body.block
            return builder.inside(inner), outer.args[0], inner.args[0]
        positions: dict[int, SSAValue] = {}
        for axis, extent in self.rows.others.items():
            builder, positions[axis] = add_loop(builder, self.sizes.length(builder, extent))
        builder, part = add_loop(builder, count)
        return builder, self.rows.number(builder, positions), part

    def _each_chunk(
        self, builder: Builder, share: SSAValue, carried: SSAValue
    ) -> tuple[scf.ForOp, Builder, SSAValue]:
        """A loop over those of a share, a builder for its body, and the chunk's first position."""
        chunks = self.sizes.length(builder, self.chunks)
        each = builder.map("cdiv", chunks, self.sizes.length(builder, self.shares))
        low = builder.map("mul", share, each)
        high = builder.map("min", builder.map("add", low, each), chunks)
        loop, body = add_for(builder, builder.map("min", low, chunks), high, builder.constant(1), [carried])
        return loop, body, body.map("mul", body.block.args[0], self.chunk)

    def _counts_of(self, builder: Builder, row: SSAValue, share: SSAValue) -> list[tile.Index]:
        return [_index(builder, row), tile.Index(share, self.sizes.length(builder, self.shares), 1)]

    def _load(
        self, builder: Builder, temp: SSAValue, number: SSAValue, row: SSAValue, first: SSAValue
    ) -> SSAValue:
        indices = [
            _index(builder, builder.map("and", number, 1)),
            _index(builder, row),
            _index(builder, first, 0),
        ]
        return load(builder, temp, indices, [self.chunk])

    def _digits(self, builder: Builder, elements: SSAValue, number: SSAValue, first: SSAValue) -> SSAValue:
        """Past the row's end, the last one."""
        key = key_of(builder, elements, bool(self.rows.sort.descending.data))
        shift = builder.cast(builder.map("mul", number, DIGIT_BITS), dtype_of(key))
        digits = builder.cast(builder.map("and", builder.map("shr", key, shift), DIGITS - 1), dtypes.i32)
        left = builder.map("sub", self.sizes.length(builder, self.length), first)
        return builder.map(
            "select", builder.map("lt", builder.iota([self.chunk], 0), left), digits, DIGITS - 1
        )

    def _by_warp(self, builder: Builder, digits: SSAValue) -> SSAValue:
        shape = [tunables.RADIX_WARPS, self.chunk // tunables.RADIX_WARPS]
        return builder.add(tile.ReshapeOp(digits, shape)).result
