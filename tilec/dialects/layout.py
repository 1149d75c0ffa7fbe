"""Which thread holds which element of a tile.

A position along an axis is a mixed-radix number. Each digit is either a register digit, which counts
within one thread, or a thread digit, read from the thread's id as `id // stride % size`. The columns of
a 64-wide MMA accumulator are `r2 t4:1 r8`: thread 5 holds columns 2, 3, 10, 11, … 58, 59. Bits of the
id that no digit reads mean that several threads hold the same element.

A thread's elements form a dense array of `local_shape`, so transposing or broadcasting a tile is the
same operation on that array.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

WARP = 32
WARPGROUP = 128


class Digit(NamedTuple):
    size: int
    stride: int = 0  # in thread ids; 0 for a register digit

    def __str__(self) -> str:
        return f"t{self.size}:{self.stride}" if self.stride else f"r{self.size}"

    @property
    def thread_bits(self) -> int:
        return (self.size - 1) * self.stride


@dataclass(frozen=True)
class Layout:
    """For each axis its digits, least significant first. Build one with `Layout.of`."""

    axes: tuple[tuple[Digit, ...], ...]

    def __post_init__(self) -> None:
        seen = 0
        for digit in (digit for axis in self.axes for digit in axis if digit.stride):
            if (digit.size * digit.stride).bit_count() != 1 or seen & digit.thread_bits:
                raise ValueError(f"the thread digits of {self} must be distinct bits of the thread id")
            seen |= digit.thread_bits

    @staticmethod
    def of(axes: Iterable[Iterable[Digit]]) -> Layout:
        return Layout(tuple(_merged(axis) for axis in axes))

    @staticmethod
    def parse(text: str) -> Layout:
        return Layout.of(
            [Digit(*map(int, digit[1:].split(":"))) for digit in axis.split() if digit != "-"]
            for axis in text.split(",")
        )

    def __str__(self) -> str:
        return ", ".join(" ".join(map(str, axis)) or "-" for axis in self.axes)

    @staticmethod
    def accumulator(shape: Sequence[int], warps: int, across: int = 1) -> Layout:
        """Where tensor cores keep a result: 16 rows to a warp, pairs of columns to a lane.

        `across` of the warps stand side by side, taking 16 columns each in turn.
        """
        *batch, rows, columns = shape
        down = warps // across
        in_turn = [Digit(2), Digit(across, WARP * down), Digit(columns // (16 * across))]
        eights = in_turn if across > 1 else [Digit(columns // 8)]
        return Layout.of(
            [
                *([Digit(extent)] for extent in batch),
                [Digit(8, 4), Digit(2), Digit(down, WARP), Digit(rows // (16 * down))],
                [Digit(2), Digit(4, 1), *eights],
            ]
        )

    @staticmethod
    def accumulator_in_halves(shape: Sequence[int]) -> Layout:
        """On two warpgroups side by side, each of which has one half of the columns."""
        columns = [Digit(2), Digit(4, 1), Digit(shape[-1] // 16), Digit(2, WARPGROUP)]
        return Layout.accumulator(shape, 4).with_axis(len(shape) - 1, columns)

    @staticmethod
    def from_tensor_memory(shape: Sequence[int]) -> Layout:
        """An accumulator on 8 warps, each of which can reach only one quarter of every 128 rows."""
        rows = [Digit(8, 4), Digit(2), Digit(2, WARPGROUP), Digit(4, WARP), Digit(shape[-2] // 128)]
        return Layout.accumulator(shape, 8).with_axis(len(shape) - 2, rows)

    @staticmethod
    def scales(shape: Sequence[int]) -> Layout:
        """For tensor memory, where each warp's quarter needs them all: whole rows, dealt to the lanes."""
        return Layout.of([[Digit(WARP, 1), Digit(shape[0] // WARP)], [Digit(shape[1])]])

    @staticmethod
    def coalesced(shape: Sequence[int], warps: int, inner: int, vector: int) -> Layout:
        """Neighbouring lanes hold neighbouring runs of `vector` elements along the axis `inner`.

        Warps take different rows if they can, so that a reduction along a row stays within one.
        """
        axes: list[list[Digit]] = [[] for _ in shape]
        axes[inner].append(Digit(math.gcd(shape[inner], vector)))
        left = [
            extent // axes[inner][0].size if axis == inner else extent for axis, extent in enumerate(shape)
        ]
        others, used = [axis for axis in reversed(range(len(shape))) if axis != inner], 1
        for order, limit in (([inner, *others], WARP), ([*others, inner], warps * WARP)):
            for axis in order:
                threads = math.gcd(left[axis], limit // used)
                axes[axis].append(Digit(threads, used))
                left[axis], used = left[axis] // threads, used * threads
        for digits, registers in zip(axes, left):
            digits.append(Digit(registers))
        return Layout.of(axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(digit.size for digit in axis) for axis in self.axes)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(math.prod(digit.size for digit in axis if not digit.stride) for axis in self.axes)

    @property
    def thread_bits(self) -> int:
        """The bits of the thread id that choose among elements."""
        return sum(digit.thread_bits for axis in self.axes for digit in axis)

    def run_length(self, axis: int) -> int:
        """How many consecutive positions a thread holds."""
        digits = self.axes[axis]
        return digits[0].size if digits and not digits[0].stride else 1

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (layouts are few and small)
    def register_positions(self, axis: int) -> list[int]:
        """The positions that thread 0 holds. Any other thread's are these plus its own offset."""
        positions, weight = [0], 1
        for digit in self.axes[axis]:
            if not digit.stride:
                positions = [high * weight + low for high in range(digit.size) for low in positions]
            weight *= digit.size
        return positions

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def thread_digits(self, axis: int) -> list[tuple[Digit, int]]:
        """The thread digits of an axis, each with the positions that one step of it is worth."""
        digits = self.axes[axis]
        return [(d, math.prod(low.size for low in digits[:i])) for i, d in enumerate(digits) if d.stride]

    def is_a_thread_position(self, axis: int, position: int) -> bool:
        """Whether it is the first that some thread holds."""
        return position == sum(position // weight % d.size * weight for d, weight in self.thread_digits(axis))

    def farthest(self, axis: int, local: int) -> int:
        """The greatest position that any thread holds at this local index."""
        return self.register_positions(axis)[local] + sum(
            (d.size - 1) * weight for d, weight in self.thread_digits(axis)
        )

    def projected(self, shape: Sequence[int]) -> Layout:
        """The layout in which a tile of `shape` broadcasts to this one with no exchange of data."""
        return Layout(tuple(axis if extent != 1 else () for axis, extent in zip(self.axes, shape)))

    def viewed(self, sources: Sequence[int]) -> Layout:
        """Axes reordered; a source of -1 is a new axis of length 1."""
        return Layout(tuple(self.axes[source] if source >= 0 else () for source in sources))

    def quads_transposed(self, axis: int) -> Layout | None:
        """Where four lanes hold a pair each in turn, the layout in which each holds eight neighbours."""
        match self.axes[axis]:
            case (Digit(2, 0), Digit(4, 1) as lanes, Digit(size, 0), *rest) if size % 4 == 0:
                return self.with_axis(axis, [Digit(8), lanes, Digit(size // 4), *rest])
        return None

    def squares_transposed(self, axis: int) -> Layout | None:
        """Where a warp holds 8 × 8 squares in pairs across this axis, the layout with the pairs along it."""
        eight, pairs = (Digit(8, 4),), (Digit(2), Digit(4, 1))
        other = next((i for i, digits in enumerate(self.axes) if digits[:2] == pairs), None)
        if other is None or self.axes[axis][:1] != eight:
            return None
        turned = list(self.axes)
        turned[axis], turned[other] = (*pairs, *turned[axis][1:]), (*eight, *turned[other][2:])
        return Layout.of(turned)

    def on_threads(self, threads: int) -> Layout:
        """For fewer threads: each also holds the elements of those whose ids have its low bits."""

        def split(digit: Digit) -> tuple[Digit, Digit]:
            kept = max(1, min(digit.size, threads // digit.stride)) if digit.stride else 1
            return Digit(kept, digit.stride), Digit(digit.size // kept)

        return Layout.of([part for digit in axis for part in split(digit)] for axis in self.axes)

    def with_axis(self, axis: int, digits: Iterable[Digit]) -> Layout:
        return Layout.of([*self.axes[:axis], digits, *self.axes[axis + 1 :]])


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """The normal form: no digit of size 1, and no two neighbours that could be one."""
    merged: list[Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        if merged and digit.stride == merged[-1].stride * merged[-1].size:
            merged[-1] = Digit(merged[-1].size * digit.size, merged[-1].stride)
        else:
            merged.append(digit)
    return tuple(merged)
