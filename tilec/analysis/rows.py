"""Stages that only map and reduce along rows, such as a softmax, a norm or a loss, and their layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation

from tilec.abi.plan import LARGE_CLUSTER, PORTABLE_CLUSTER
from tilec.analysis.accesses import contiguous_axis
from tilec.analysis.dataflow import inner_loops_around, is_cheap
from tilec.analysis.liveness import Timeline
from tilec.dialects import tile
from tilec.dialects.decisions import SplitAttr, search_of
from tilec.dialects.layout import WARP, Digit, Layout
from tilec.dialects.queries import ops_in, target_of, values_in
from tilec.dialects.traits import Elementwise, WritesTensor
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of, is_tile, shape_of

_COALESCED_BYTES = 64  # two sectors, which DRAM reads together


def runs_shares(stage: tile.StageOp) -> bool:
    """Then `split-reductions` has cut its loops to fill the GPU, a block to a share."""
    split = stage.attributes.get("split")
    return isinstance(split, SplitAttr) and split.data.does in ("parts", "spread")


def coalescing_extents(stage: tile.StageOp) -> set[Extent]:
    """Those along which the stage's main accesses are contiguous: `x[m, n]` counts, and `scale[m]` not."""
    accesses = [op for op in ops_in(stage, tile.Access) if not runs_shares(stage) or inner_loops_around(op)]
    spanned = {op: frozenset(extents_of(op.tile)) - {1} for op in accesses}
    kinds = set(spanned.values())
    main = [op for op, extents in spanned.items() if not any(extents < others for others in kinds)]
    return {extents_of(op.tile)[axis] for op in main if (axis := contiguous_axis(op)) is not None}


def only_maps_and_reduces(stage: tile.StageOp) -> bool:
    """And reduces something. Its threads then exchange nothing but totals."""

    def is_plain(op: Operation) -> bool:
        if isinstance(op, tile.LoadOp | tile.StoreOp):
            return not is_tile(op.base)
        if op.has_trait(Elementwise) or isinstance(op, tile.ReduceOp | tile.GridOp | scf.ForOp):
            return True
        return not op.regions and not op.has_trait(WritesTensor) and not any(map(is_tile, op.results))

    ops = [op for op in stage.body.walk() if not isinstance(op, scf.YieldOp)]
    speaks = any(isinstance(op, tile.PrintOp | tile.AssertOp) for op in ops)
    return not speaks and all(map(is_plain, ops)) and any(isinstance(op, tile.ReduceOp) for op in ops)


def row_extents(stage: tile.StageOp) -> set[Extent]:
    """One whole axis, or the ranges of the loops that sweep it. None for a stage that does other work."""
    if not only_maps_and_reduces(stage):
        return set()
    contiguous, ranges = coalescing_extents(stage), ops_in(stage, tile.RangeOp)
    swept = {op.axis.data for op in ranges if inner_loops_around(op)}
    across = {a for op in ranges if (a := op.axis.data) not in swept and not (a.size and a in contiguous)}
    shapes = {tuple(e for e in extents_of(x) if e != 1 and e not in across) for x in values_in(stage)} - {()}
    along = {shape[0] for shape in shapes}
    is_one_row = along <= swept if ops_in(stage, scf.ForOp) else len(along) == 1
    return along if is_one_row and contiguous <= along and all(len(x) == 1 for x in shapes) else set()


def walked_rows(stage: tile.StageOp) -> tuple[Axis, Extent] | None:
    """A loop's range and a whole axis, if the loop takes rows in turn, reduces each and sums the columns."""
    loops = ops_in(stage, scf.ForOp)
    if len(loops) != 1 or runs_shares(stage) or not only_maps_and_reduces(stage):
        return None
    match list({(extents_of(op.source), op.axis.data) for op in ops_in(loops[0], tile.ReduceOp)}):
        case [[[Axis() as rows, width], axis], [shape, other]] if shape == (rows, width) and axis != other:
            is_walked = any(op.axis.data == rows for op in ops_in(loops[0], tile.RangeOp))
            is_whole = not isinstance(width, Axis) and coalescing_extents(stage) == {width}
            return (rows, width) if is_walked and is_whole else None
        case _:
            return None


def can_span_a_cluster(stage: tile.StageOp) -> bool:
    """Whether a cluster can take one row at a time."""
    along = row_extents(stage) if target_of(stage).has_clusters else set()
    axes = (op.axis.data for op in ops_in(stage, tile.RangeOp))
    return bool(along) and all(axis in along or (axis.size or 1) == 1 for axis in axes)


def largest_cluster(stage: tile.StageOp) -> int:
    """The most blocks that can share a row."""
    if not can_span_a_cluster(stage):
        return 1
    return PORTABLE_CLUSTER if search_of(tile.kernel_of(stage)).portable_clusters else LARGE_CLUSTER


def held_bytes(stage: tile.StageOp, along: set[Extent]) -> int:
    """For each element of a row: what is loaded, or the most that outlives a reduction."""
    timeline = Timeline(stage)
    rows = [x for x in values_in(stage) if not along.isdisjoint(extents_of(x)) and not is_cheap(x)]
    lives = {value: timeline.lifetime(value) for value in rows}

    def across(op: tile.ReduceOp) -> int:
        alive = [value for value, (first, last) in lives.items() if first < timeline.start[op] < last]
        # A maximum is taken before the cast.
        narrow = tile.operands_of(op.source, "cast") if op.kind.data in ("max", "min") else ()
        return sum(dtype_of(narrow[0] if narrow and x is op.source else x).bytes for x in alive)

    loaded = (dtype_of(x).bytes for x in rows if isinstance(x.owner, tile.LoadOp))
    return max([1, *loaded, *map(across, ops_in(stage, tile.ReduceOp))])


def reduced_rows(stage: tile.StageOp) -> set[tuple[tuple[int, ...], int]]:
    """After `pad-tiles`: the shapes that get `row_layout`, each with its axis."""
    reductions = ops_in(stage, tile.ReduceOp) if only_maps_and_reduces(stage) else []
    return {(shape_of(op.source), op.axis.data) for op in reductions}


def row_layout(shape: Sequence[int], warps: int, inner: int, vector: int, element_bytes: int) -> Layout:
    """Coalesced, but a row gets no more threads than it must, since each repeats the work on its totals."""
    rows, runs = math.prod(shape) // shape[inner], shape[inner] // math.gcd(shape[inner], vector)
    lanes = max(1, _COALESCED_BYTES // (vector * element_bytes), warps * WARP // (rows & -rows))
    if lanes >= math.gcd(runs, WARP):
        return Layout.coalesced(shape, warps, inner, vector)
    first = [extent // (runs // lanes) if axis == inner else extent for axis, extent in enumerate(shape)]
    layout = Layout.coalesced(first, warps, inner, vector)
    return layout.with_axis(inner, [*layout.axes[inner], Digit(runs // lanes)])


def widest_share(shape: Sequence[int], warps: int, vector: int) -> int:
    """The longest run, up to `vector`, that leaves no thread idle. Threads cannot share an odd factor."""
    return min(vector, max(1, math.prod(extent & -extent for extent in shape) // (warps * WARP)))
