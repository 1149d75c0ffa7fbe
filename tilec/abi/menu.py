"""What a stage with MMAs does, and the configurations that it may have, as plain data.

The compiler writes it once for each variant. Each call's own sizes then pick a configuration, by
`cost/picking.py`, and a warm start needs no compiler for that.

Every quantity is a `Size` over the kernel's sizes and the stage's tile sizes, such as `cdiv(K, @k)`.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilec.abi.sizes import Size
from tilec.abi.variant import SizeClass


@dataclass(frozen=True)
class Mma:
    """A `dot` on the tensor cores, with its sides as the source has them."""

    batch: Size
    rows: Size
    depth_bytes: Size
    columns: Size
    a_is_computed: bool  # so that it stays in registers, and the MMA waits for arithmetic


@dataclass(frozen=True)
class Transfer:
    """A load or a store."""

    tile_bytes: Size
    real_bytes: Size  # those of them that are no padding, on average
    edge_bytes: Size  # and at the grid's far corner
    run_bytes: Size  # of its tile, along the contiguous axis
    pitch_bytes: Size  # of its tensor along that axis, were it dense
    total_bytes: Size  # over the whole launch, with each element once
    spans_rows: bool  # of the MMAs' result
    spans_columns: bool
    runs_down_rows: bool  # whether that axis is the contiguous one
    runs_along_columns: bool
    is_store: bool
    is_operand: bool  # of MMAs alone, so that it lies in shared memory
    single_loads: Size  # of such an operand, if it is too misaligned for an asynchronous copy; else 0


@dataclass(frozen=True)
class Body:
    """The work that stands directly in a loop, or in an iteration of the grid."""

    trips_of_two: Size  # in two average iterations of the grid: a causal one has half a trip more
    mmas: tuple[Mma, ...]
    transfers: tuple[Transfer, ...]
    arithmetic: Size  # instructions, over all threads
    rounds: Size | None = None  # of a loop around it, if blocks that share the work can only take whole ones


@dataclass(frozen=True)
class Workload:
    tiles: Size  # the grid's iterations
    row_tiles: Size  # those of them along the MMAs' rows
    column_tiles: Size
    tile_rows: Size
    is_paired: bool  # whether a block takes a long iteration together with a short one, unless it is queued
    paired_tiles: Size  # along the axis on which it does
    accumulator_bytes: Size
    loops: tuple[Body, ...]
    epilogue: Body  # all that is outside the loops
    is_of_f64: bool = False  # its MMAs
    decodes: bool = False  # whether each is a `wgmma` whose A is made from packed or narrow numbers
    follows_a_launch: bool = False  # of the same call, so that it could start early


@dataclass(frozen=True)
class Menu:
    stage: int  # its number, as in `Variant.choices`
    workload: Workload
    keys: tuple[str, ...]  # of a choice
    table: bytes  # of int32: for each configuration, a value for each key
    tokens: str = ""  # the size that counts the MMAs' rows, if the menu serves any number of them


@dataclass(frozen=True)
class Survey:
    """What the first passes find out about a variant."""

    menus: tuple[Menu, ...] = ()
    sizes: tuple[tuple[str, SizeClass], ...] = ()  # wider classes, for sizes that only steer the pick
    fused: str = ""  # a digest of the IR after fusion, if there were several stages
