"""What the compiler may assume of a call's arguments. Calls with equal variants share a binary."""

from __future__ import annotations

from dataclasses import dataclass, field

# Sizes up to this leave room for sums and differences of positions in 32 bits.
NARROW_LIMIT = 1 << 28
THREE_QUARTERS_ABOVE, FINE_PADDING_ABOVE = 64, 4096


def padded_length(length: int, least: int = 1) -> int:
    """What an axis is padded to: a power of two, or for a long one a multiple of an eighth of that."""
    power = 1 << (max(length, least) - 1).bit_length()
    return power if length <= FINE_PADDING_ABOVE else -(-length // (power // 8)) * (power // 8)


def padded_row(length: int) -> int:
    """A row that is only mapped and reduced may also be padded to 96, 192, … 3072."""
    padded = padded_length(length)
    less = padded * 3 // 4
    return less if THREE_QUARTERS_ABOVE < length <= less < FINE_PADDING_ABOVE else padded


# By the stage's number: its tile sizes, its warps, and how blocks share its work.
Choices = tuple[tuple[int, tuple[tuple[str, int], ...]], ...]


@dataclass(frozen=True)
class TensorClass:
    unit_axis: int | None = None  # an axis of stride 1
    alignment: int = 1  # divides the address and every other stride, in bytes; at most 16
    mappable: bool = False  # a tensor map can describe it: not empty, strides within (0, 2⁴⁰) bytes


@dataclass(frozen=True)
class SizeClass:
    low: int
    high: int  # inclusive
    divisor: int = 1


@dataclass(frozen=True)
class Variant:
    target: str
    tensors: tuple[tuple[str, TensorClass], ...]
    sizes: tuple[tuple[str, SizeClass], ...]  # every size, and the integer scalars that shape something
    check: bool = False  # whether `assert` counts
    choices: Choices = ()  # from tuning
    picked: Choices = ()  # by the call's own sizes; a stage that a user's pass has changed may ignore its own
    # Where `sizes` were widened after fusion: the classes that it went by, and a digest of what it made.
    fused_for: tuple[tuple[str, SizeClass], ...] = field(default=(), compare=False)
    fused: str = ""
    portable_clusters: bool = False  # for a card, or a MIG slice of one, that has no room for larger ones
