"""A bitonic sorting network on keys of one or more `u32` words, whose comparators all point the same way.

The order of its input does not matter, so the elements are renumbered where they are: the nearest positions,
which meet most often, are in one thread, then in one warp. Only the farthest go through shared memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.cost.stage_model import next_power_of_two
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.layout import WARP, Digit, Layout
from tilec.dialects.types import dtype_of, layout_of, shape_of, value_type


def positions_in(builder: Builder, layout: Layout, axis: int) -> SSAValue:
    shape = [extent if i == axis else 1 for i, extent in enumerate(layout.shape)]
    return builder.add(tile.IotaOp(axis, value_type(dtypes.i32, shape, layout.projected(shape)))).result


def to_shared(builder: Builder, source: SSAValue) -> SSAValue:
    return builder.add(sm.ToSharedOp(source, sm.Shared(dtype_of(source), shape_of(source)))).result


def gathered(builder: Builder, buffer: SSAValue, layout: Layout, axis: int, positions: SSAValue) -> SSAValue:
    indices = [positions if i == axis else positions_in(builder, layout, i) for i in range(len(layout.axes))]
    type = value_type(sm.shared_of(buffer).dtype, layout.shape, layout)
    return builder.add(sm.FromSharedOp(buffer, type, indices)).result


def _flips(length: int) -> Iterator[int]:
    """To merge two runs, an element meets its mirror image, and then neighbours ever nearer."""
    for bits in range(1, length.bit_length()):
        yield (1 << bits) - 1
        yield from (1 << bit for bit in reversed(range(bits - 1)))


class Network:
    def __init__(self, builder: Builder, layout: Layout, axis: int) -> None:
        self.builder, self.given, self.axis = builder, layout, axis
        bits = sum(digit.thread_bits for digit in layout.axes[axis])
        threads = [Digit(2, 1 << bit) for bit in range(bits.bit_length()) if bits >> bit & 1]
        self.run = next_power_of_two(layout.local_shape[axis])
        self.threads = 1 << len(threads)
        self.in_a_warp = self.run * math.prod(digit.size for digit in threads if digit.stride < WARP)
        self.blocked = layout.with_axis(axis, [Digit(self.run), *threads])
        self.striped = layout.with_axis(axis, [*threads, Digit(self.run)])  # lanes meet in no bank

    def sorted(self, words: Sequence[SSAValue]) -> Sequence[SSAValue]:
        """In the network's own layout, from which `restored` takes each word that is wanted."""
        words = self._renumbered(words, self.blocked)
        for is_near, flips in itertools.groupby(
            _flips(self.run * self.threads), lambda x: x < self.in_a_warp
        ):
            if is_near:
                words = self.builder.add(sm.CompareExchangeOp(words, self.axis, list(flips))).outputs
                continue
            words = self._renumbered(words, self.striped)
            for flip in flips:
                words = self._across_warps(words, flip)
            words = self._renumbered(words, self.blocked)
        return words

    def restored(self, word: SSAValue) -> SSAValue:
        if self.blocked == self.given:
            return word
        type = value_type(dtypes.u32, self.given.shape, self.given)
        return self.builder.add(sm.FromSharedOp(to_shared(self.builder, word), type)).result

    def _renumbered(self, words: Sequence[SSAValue], layout: Layout) -> Sequence[SSAValue]:
        type = value_type(dtypes.u32, layout.shape, layout)
        return [
            x if layout_of(x) == layout else self.builder.add(sm.RenumberOp(x, type)).result for x in words
        ]

    def _across_warps(self, words: Sequence[SSAValue], flip: int) -> Sequence[SSAValue]:
        builder, own = self.builder, positions_in(self.builder, self.striped, self.axis)
        thread_flip, register_flip = divmod(flip, self.run)
        partner = builder.map("xor", own, register_flip * self.threads + thread_flip)
        theirs = [gathered(builder, to_shared(builder, x), self.striped, self.axis, partner) for x in words]
        less = builder.map("lt", words[-1], theirs[-1])
        for a, b in reversed(list(zip(words, theirs))[:-1]):
            less = builder.map(
                "or", builder.map("lt", a, b), builder.map("and", builder.map("eq", a, b), less)
            )
        is_lower = builder.map("eq", builder.map("and", own, 1 << thread_flip.bit_length() - 1), 0)
        swaps = builder.map("xor", less, is_lower)
        return [builder.map("select", swaps, b, a) for a, b in zip(words, theirs)]
