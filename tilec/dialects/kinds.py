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
    FIELD = auto()
    PTX, ASM = auto(), auto()
    # Those that `expand-functions` replaces, as it does `rsqrt`, `exp`, `exp2` and `log2` on f64.
    LOG, LOG1P, LOG10, EXPM1, POWER, HYPOT = auto(), auto(), auto(), auto(), auto(), auto()
    SIN, COS, TAN, ASIN, ACOS, ATAN, ATAN2 = auto(), auto(), auto(), auto(), auto(), auto(), auto()
    SINH, COSH, TANH, SIGMOID, ERF, ERFC, LGAMMA = auto(), auto(), auto(), auto(), auto(), auto(), auto()
    FLOOR_DIVIDE, REMAINDER, RAND, RANDN = auto(), auto(), auto(), auto()


class ReduceKind(StrEnum):
    ADD, MUL, MIN, MAX = auto(), auto(), auto(), auto()


class AtomicKind(StrEnum):
    ADD, MIN, MAX, AND, OR, XOR = auto(), auto(), auto(), auto(), auto(), auto()
    EXCHANGE, CAS = auto(), auto()


class Eviction(StrEnum):
    """When a cache should let go of what an access has moved."""

    EVICT_FIRST, EVICT_NORMAL, EVICT_LAST = auto(), auto(), auto()
    NO_ALLOCATE = auto()  # L1 does not take it at all


class Query(StrEnum):
    BLOCK = auto()  # this block's number
    BLOCKS = auto()  # how many the launch has
    RANK = auto()  # this block's place in a cluster that multicasts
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
    INTERLEAVED = auto()  # each starts early, and is awaited late
    CHAINED = (
        auto()
    )  # those that accumulate are a trip late, under the next arithmetic, as in FlashAttention-3
    DECODING = auto()  # each runs while other warps decode their operands
    PROMOTED = auto()  # each is added into an f32 accumulator apart, a band of rows at a time


class Obstacle(StrEnum):
    """Why a loop's MMAs overlap nothing."""

    NONE = auto()
    SYNCHRONOUS = auto()  # they are `mma.sync`, or FMAs
    CONTROL_FLOW = auto()  # one is in a branch or an inner loop, or the loop's step is not 1
    FETCH = auto()  # no producer could take over a fetch
    COPIES = auto()  # the consumers copy their own operands, in the slots that a late MMA would hold
    OPERAND = auto()  # the loop writes an operand to a buffer that has no second copy
    RESULT = auto()  # all else needs their results
    REGISTERS = auto()  # a late MMA's operand would not fit
    SLOTS = auto()  # a ring has no room for a second slot


class Unsplit(StrEnum):
    """Why a long loop is not shared among blocks, though the grid leaves the GPU idle."""

    NONE = auto()
    CARRIED = auto()  # a variable is no plain running reduction
    NUMBERED = auto()  # it runs backwards, or looks at its ranges' numbers, which have no `size=`
    EFFECTS = auto()  # it needs what its stage has written
    TILING = auto()  # its totals depend on the grid's tile sizes, which each stage picks for itself
    ORDERED = auto()  # its iterations, or the rest of the stage, may touch the same elements
    PRODUCTS = auto()  # the stage has products, and another loop or an earlier write
    RANGE = auto()  # it is over a `range`
