"""The kinds that operations come in. In text each is a string, and constructors take one too."""

from __future__ import annotations

from enum import StrEnum, auto


class MapKind(StrEnum):
    """What a `tile.map` computes."""

    ADD, SUB, MUL, NEG, ABS, MIN, MAX = auto(), auto(), auto(), auto(), auto(), auto(), auto()
    LT, LE, GT, GE, EQ, NE = auto(), auto(), auto(), auto(), auto(), auto()
    FLOORDIV, CDIV, MOD, SHL, SHR, UDIV, UREM = auto(), auto(), auto(), auto(), auto(), auto(), auto()
    AND, OR, XOR, NOT = auto(), auto(), auto(), auto()
    DIV, FMA, FLOOR, CEIL, ROUND, SQRT = auto(), auto(), auto(), auto(), auto(), auto()
    RSQRT, EXP, EXP2, LOG2 = auto(), auto(), auto(), auto()
    QUICK_DIV, QUICK_RECIPROCAL, QUICK_SQRT = auto(), auto(), auto()
    QUICK_RSQRT, QUICK_EXP2, QUICK_LOG2 = auto(), auto(), auto()
    SELECT, CAST, BITCAST, BROADCAST, DOT_FP4, OVERFLOW_F16 = auto(), auto(), auto(), auto(), auto(), auto()


class ReduceKind(StrEnum):
    ADD, MUL, MIN, MAX = auto(), auto(), auto(), auto()


class AtomicKind(StrEnum):
    ADD, MIN, MAX = auto(), auto(), auto()


class Query(StrEnum):
    BLOCK = auto()  # this block's number
    BLOCKS = auto()  # how many the launch has
    MULTIPROCESSORS = auto()  # the GPU's, on the host


class Role(StrEnum):
    """What some warps specialise in."""

    PRODUCER = auto()  # fills rings
    ISSUER = auto()  # starts `tcgen05` MMAs
    CONSUMER = auto()  # holds tiles


class Turn(StrEnum):
    """A step of ping-pong."""

    START, TAKE, PASS = auto(), auto(), auto()


class IssuerSide(StrEnum):
    """What the issuer does with a ring."""

    TAKES, FILLS = auto(), auto()


class Overlap(StrEnum):
    """How a loop's MMAs overlap its other work."""

    SERIAL = auto()  # they do not: each is awaited at once
    ACCUMULATING = auto()  # a GEMM's main loop: each MMA runs on into the next trip
    INTERLEAVED = auto()  # independent MMAs start together, and each is awaited late
    CHAINED = auto()  # the second of two is a trip late, under the next softmax, as in FlashAttention-3
    PROMOTED = auto()  # each is added into an f32 accumulator apart, a band of rows at a time
