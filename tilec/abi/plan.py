"""The launch plan: what the host does for one call. Code generation writes it, the runtime runs it.

A plan is plain data. Its variables start as the kernel's scalars and sizes under their own names,
and MULTIPROCESSORS; all other variables, and temps, have names that no program can use.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilec.errors import Place

MULTIPROCESSORS = "$multiprocessors"

# A temp is row-major, with the address and each row rounded up to this many bytes.
PORTABLE_CLUSTER, LARGE_CLUSTER = 8, 16  # blocks; only some cards have room for the second
TEMP_ROW_ALIGNMENT = 16
TENSOR_MAP_BYTES = 128
# By the axes of an image: how far the im2col mode's corners may be from its ends, and its taps apart.
IM2COL_REACH = {1: 1 << 15, 2: 1 << 7, 3: 1 << 4}
MOST_IM2COL_STRIDE = 8

Operand = str | bool | int | float  # a string names a variable


@dataclass(frozen=True)
class Assign:
    """`target = kind(*operands)`: a kind of `tile.map`, from operands of `source` to a `dtype`."""

    target: str
    kind: str
    dtype: str
    source: str  # the type of the last operand
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Require:
    condition: Operand
    message: str
    place: Place | None


@dataclass(frozen=True)
class Temp:
    tensor: str
    dtype: str
    shape: tuple[Operand, ...]


@dataclass(frozen=True)
class Message:
    """A `print` with its format, or an `assert` with its message."""

    text: str
    values: tuple[tuple[str, int], ...]  # each printed value's element type and rank
    place: Place | None


@dataclass(frozen=True)
class Report:
    """The temp of i64 words through which the launches print and fail.

    The host zeroes the words before LOG, and reads the report back after the last launch. A record in the
    log is a message's number, then for each value its lengths and its elements' bits, row by row.
    """

    tensor: str
    messages: tuple[Message, ...]

    USED = 0  # the words of the log that were asked for, which may be more than it has
    PRINTS = 1  # the records that were begun
    FAILURE = 2  # 0, or of the first failed `assert`: FAILURE_BASE + USED then * len(messages) + its number
    LOG = 3
    LOG_WORDS = 1 << 18
    FAILURE_BASE = -(1 << 62)


@dataclass(frozen=True)
class Address:
    """A launch argument: the address of the tensor's element at position 0, as 8 bytes."""

    tensor: str


@dataclass(frozen=True)
class Stride:
    """A launch argument: a stride in bytes, as 8 bytes."""

    tensor: str
    axis: int


@dataclass(frozen=True)
class Scalar:
    """A launch argument: the value's bits, zero-extended to 4 bytes if it is shorter."""

    value: Operand
    dtype: str


@dataclass(frozen=True)
class Side:
    """Of the im2col mode's bounding box: `count` places along an axis, `stride` apart, from `lower` on."""

    count: Operand
    stride: int
    lower: int


@dataclass(frozen=True)
class TensorMap:
    """A launch argument: a tensor map of 128 bytes that fills with zeros.

    With `sides`, one for each axis but the first and the last, it is for the im2col mode. `box` then has the
    channels and the pixels, and the last axis may be -1, for one of length 1.
    """

    tensor: str
    axes: tuple[int, ...]  # the tensor's axes, innermost first
    box: tuple[int, ...]  # in the same order
    swizzle_bytes: int
    rounds_to_tf32: bool = False
    sides: tuple[Side, ...] = ()


@dataclass(frozen=True)
class MapShape:
    """A tensor map, less its address. Everything is innermost first, and `strides` omits the unit one."""

    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int
    rounds_to_tf32: bool = False
    # For the im2col mode, along each axis of an image: the lower corner, the upper one, and the stride.
    bounding_box: tuple[tuple[int, int, int], ...] = ()


Argument = Address | Stride | Scalar | TensorMap


@dataclass(frozen=True)
class Launch:
    """One GPU launch; none is made for `blocks <= 0`.

    `name`, `threads`, `shared_bytes`, `registers` and `spill_bytes` are public.
    """

    name: str
    blocks: Operand
    threads: int
    shared_bytes: int
    arguments: tuple[Argument, ...]
    registers: int = 0
    spill_bytes: int = 0
    overlaps: bool = False  # it may start before the launch before has ended, and waits for that by itself
    cluster: int = 1  # blocks

    @property
    def has_large_cluster(self) -> bool:
        """The driver must be told to allow it."""
        return self.cluster > PORTABLE_CLUSTER

    is_stage: bool = True  # or else it only zeroes counters for the next


@dataclass(frozen=True)
class Branch:
    condition: Operand
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


@dataclass(frozen=True)
class Loop:
    """`for variable in range(start, stop, step)`, with a positive step."""

    variable: str
    start: Operand
    stop: Operand
    step: Operand
    body: tuple[Step, ...]


Step = Assign | Require | Temp | Report | Launch | Branch | Loop


def launches_in(steps: tuple[Step, ...]) -> Iterator[Launch]:
    for step in steps:
        if isinstance(step, Launch):
            yield step
        elif isinstance(step, Branch):
            yield from launches_in(step.then + step.otherwise)
        elif isinstance(step, Loop):
            yield from launches_in(step.body)


def temps_in(steps: tuple[Step, ...]) -> Iterator[Temp]:
    for step in steps:
        if isinstance(step, Temp):
            yield step
        elif isinstance(step, Branch):
            yield from temps_in(step.then + step.otherwise)
        elif isinstance(step, Loop):
            yield from temps_in(step.body)


@dataclass(frozen=True)
class Compiled:
    """One variant of a kernel, ready to run. `ptx`, `cubin` and `launches` are public."""

    target: str
    ptx: str
    cubin: bytes
    steps: tuple[Step, ...]
    assembler_notes: tuple[str, ...] = ()  # ptxas's C75xx notes, each a loss of speed

    @property
    def launches(self) -> tuple[Launch, ...]:
        return tuple(launches_in(self.steps))

    @property
    def stage_launches(self) -> tuple[Launch, ...]:
        """One for each stage, in order."""
        return tuple(launch for launch in self.launches if launch.is_stage)
