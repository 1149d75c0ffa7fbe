"""What the compiler decided, as plain data. Every class here is public."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tilec.errors import Place

StepKind = Literal["load", "store", "wait", "free", "product", "arithmetic", "loop", "branch"]


@dataclass(frozen=True)
class Tile:
    """An axis of the launch's tiles."""

    name: str  # the variable of a `tiles`, or the size of a whole axis
    size: int
    padded: int  # its padded extent
    origin: Literal["chosen", "stated", "whole", "streamed"]  # a streamed axis has one for each sweep
    place: Place | None


@dataclass(frozen=True)
class Product:
    """A matrix product (GEMM) of tiles."""

    place: Place | None
    dtype: str
    shape: tuple[int, ...]  # of one tile, padded: any batch axes, rows, depth, columns
    unit: str  # `wgmma`, `mma.sync` or `fma`
    instruction: str  # on the tensor cores: the PTX's opcode, less `.sync.aligned`
    why_not_tensor_cores: str | None
    swapped: bool = False  # `a @ b` runs as `(b.T @ a.T).T`, which is what `shape` describes


@dataclass(frozen=True)
class Transfer:
    """A load, a store or an atomic."""

    place: Place | None
    tensor: str
    kind: Literal["load", "store", "atomic"]
    by: Literal["tma", "copy", "threads"]  # a copy goes straight to shared memory
    vector_bytes: int | None  # what a thread moves at once; None for TMA
    why_not_tma: str | None


@dataclass(frozen=True)
class Split:
    """A long sum is cut into `shares`. One launch makes the partial sums and the next adds them; or the
    blocks of a cluster do both, perhaps in bundles; or, by stream-K, `shares` is 0 and blocks take equal
    stretches of the tiles. A loop that only stores is "spread". A long one that few blocks run "whole"
    has a reason.
    """

    shares: int
    does: Literal["parts", "total", "cluster", "bundles", "stream", "spread", "whole"]
    why_whole: str | None = None


@dataclass(frozen=True)
class MainLoop:
    """The software pipeline that `pipeline-loops` gave a loop of MMAs."""

    place: Place | None
    overlap: str  # `serial`, `accumulating`, `interleaved`, `chained` or `promoted`
    multistage: bool  # whether its `cp.async` start some trips ahead
    ping_pong: bool  # whether two consumer warpgroups take turns at the tensor cores
    obstacle: str | None = None  # why a serial one has no overlap


@dataclass(frozen=True)
class Step:
    """Something that a role does, from step `start` up to `stop`. An MMA may outlast later steps."""

    kind: StepKind
    label: str
    detail: str
    start: int
    stop: int
    place: Place | None


@dataclass(frozen=True)
class Role:
    name: str  # `producer`, `issuer` or `consumer`, or `all` without warp specialisation
    threads: int
    registers: int | None  # for each thread, where the roles trade them
    steps: tuple[Step, ...]  # in the program's order


@dataclass(frozen=True)
class Buffer:
    """Some shared or tensor memory, alive from `start` up to `stop`, in the steps of the last role."""

    name: str
    kind: Literal["ring", "staging", "tile", "barriers", "tensor memory"]
    contents: str  # of one slot
    slots: int
    offset: int
    bytes: int
    start: int
    stop: int
    place: Place | None


@dataclass(frozen=True)
class Occupancy:
    blocks_per_multiprocessor: int
    limits: Mapping[str, int]  # the blocks that each resource allows

    @property
    def limited_by(self) -> list[str]:
        return [name for name, blocks in self.limits.items() if blocks == self.blocks_per_multiprocessor]


@dataclass(frozen=True)
class Waves:
    iterations: int  # of the grid, with a long and a short one as one where they are paired
    at_once: int
    count: int
    last_fill: float  # from 0 to 1


@dataclass(frozen=True)
class Work:
    """Of one run of a launch: the mean, where it runs several times."""

    operations: float  # two for each multiply-add of `@`
    memory_bytes: float  # each element once
    requested_bytes: float  # as often as the blocks ask for them
    is_exact: bool  # False if iterations were sampled, or depend on data that is not at hand
    most_operations_per_second: float  # of the card, for these products
    compute_seconds: float  # at the card's limits
    memory_seconds: float
    bound: Literal["compute", "memory", "atomics", "shared memory"] | None  # None if an input is lacking
    arithmetic: float  # operations on an element, outside GEMMs
    arithmetic_seconds: float  # with the instructions that load and store
    atomics: float
    exchanged_bytes: float  # through shared memory, but for GEMMs' operands
    idle_multiprocessors: int  # for want of blocks
    lacking: tuple[str, ...]  # the tensors whose contents bound a loop, and are not at hand


@dataclass(frozen=True)
class Launch:
    name: str  # of the PTX entry
    place: Place | None
    kernels: tuple[str, ...]  # whose text it came from; several if they fused
    why_unfused: str | None
    split: Split | None
    tiles: tuple[Tile, ...]
    products: tuple[Product, ...]
    main_loops: tuple[MainLoop, ...]
    transfers: tuple[Transfer, ...]
    roles: tuple[Role, ...]
    threads: int
    cluster: int
    multicast: tuple[str, ...]  # the tensors that a cluster's blocks, on neighbouring tiles, fetch together
    ping_pong: bool  # whether two consumer warpgroups take alternate tiles
    registers: int
    spill_bytes: int
    shared_bytes: int
    buffers: tuple[Buffer, ...]
    occupancy: Occupancy
    runs: int  # in one call: 0 in a branch that is not taken, and more than 1 in a loop
    blocks: int  # the most of any run
    is_persistent: bool  # whether a block may run several iterations of the grid
    waves: Waves | None  # None if it never runs, or if its grid depends on data that is not at hand
    work: Work | None  # None if it never runs
    estimated_seconds: float | None  # None if it never runs, or if an input is lacking
    stands_by: bool = False  # it ends at once, unless the operands of a split product turn out unfit


@dataclass(frozen=True)
class Card:
    """The GPU that waves and bounds are worked out for."""

    name: str
    multiprocessors: int
    most_bytes_per_second: float
