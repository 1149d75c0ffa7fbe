"""When a stage's tiles can go to two warpgroups in turn (ping-pong), or to a cluster that multicasts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from xdsl.ir import SSAValue

from tilec.analysis.accesses import VECTOR_BYTES, Box, box_of, box_or_obstacle
from tilec.analysis.bounds import Bound, Bounds
from tilec.analysis.dataflow import Slice, without_views, written_tensors
from tilec.analysis.im2col import is_storable
from tilec.analysis.polynomials import Polynomials
from tilec.cost.stage_model import Config, StageModel, sides_of
from tilec.dialects import sm, tile
from tilec.dialects.layout import WARP, WARPGROUP
from tilec.dialects.queries import ops_in
from tilec.dialects.types import dtype_of, extents_of, is_tile

MULTICAST_BLOCKS = (2, 4)


class _Operand(NamedTuple):
    """One that an MMA takes as it is loaded."""

    load: tile.LoadOp
    box: Box | str  # or why TMA cannot fetch it
    inputs: set[SSAValue]  # all that says where it is, and how often it is loaded


class _AlignedRanges(Bounds):
    """Before a tile has its size, that is known to be a multiple of what an MMA's operand needs."""

    def _unwrapped(self, value: SSAValue) -> Bound:
        bound = super()._unwrapped(value)
        if isinstance(cut := value.owner, tile.RangeOp) and value is cut.start:
            return bound._replace(divisor=math.gcd(self(cut.low).divisor, cut.axis.data.size or VECTOR_BYTES))
        return bound


_OPERANDS: WeakKeyDictionary[StageModel, list[_Operand]] = WeakKeyDictionary()  # each is asked many times


def _operands_of(model: StageModel) -> list[_Operand]:
    if model not in _OPERANDS:
        polynomials = Polynomials(tile.kernel_of(model.stage), _AlignedRanges(model.stage))
        _OPERANDS[model] = [
            _Operand(load, _box_for(load, dot, model, polynomials), Slice([load]).values)
            for dot in model.mmas
            for load in (without_views(dot.a).owner, without_views(dot.b).owner)
            if isinstance(load, tile.LoadOp)
        ]
    return _OPERANDS[model]


def fetches_pixels(model: StageModel, load: tile.LoadOp) -> bool:
    """Whether TMA fetches this operand, though its positions are computed."""
    boxes = (x.box for x in _operands_of(model) if x.load is load)
    return model.target.has_tma and any(isinstance(box, Box) for box in boxes)


def scatters_pixels(model: StageModel) -> bool:
    """Whether threads store a result at computed positions. That is slow for a transposed one."""
    stores = [op for op in ops_in(model.stage, tile.StoreOp) if any(map(is_tile, op.starts))]
    if not stores:
        return False
    polynomials = Polynomials(tile.kernel_of(model.stage), _AlignedRanges(model.stage))
    boxes = ((op, box_of(op, polynomials)) for op in stores)
    return not all(box and box.pixels and is_storable(box.pixels, op, polynomials) for op, box in boxes)


def _box_for(load: tile.LoadOp, dot: tile.DotOp, model: StageModel, polynomials: Polynomials) -> Box | str:
    box = box_or_obstacle(load, polynomials)
    if isinstance(box, str):
        return box
    if load.base in written_tensors(model.stage):
        return "the stage also writes its tensor"
    if tile.constant_of(load.value) != 0:
        return "it is padded with other than zeros"
    is_k_major = extents_of(load.result)[box.tile_axes[1]] == sides_of(dot)[1]
    return box if is_k_major or dtype_of(load.result).bits == 16 else "it must be transposed in registers"


def _common_obstacle(model: StageModel, config: Config) -> str | None:
    if not (model.mmas and model.target.has_wgmma):
        return "its products do not run on wgmma"
    if config.split_k != 1 or config.stream_k:
        return "its main loop is split between blocks"
    return None if model.grids else "it has no grid"


def ping_pong_obstacles(model: StageModel, config: Config) -> Iterator[str]:
    model = model.oriented(config.swapped)
    if config.ping_pong and (reason := _common_obstacle(model, config) or _against_ping_pong(model, config)):
        yield f"the stage cannot use ping-pong: {reason}"


def _against_ping_pong(model: StageModel, config: Config) -> str | None:
    if config.warps * WARP != WARPGROUP:
        return f"each tile needs one warpgroup, not {config.warps} warps"
    if not (operands := _operands_of(model)):
        return "no operand is fetched by TMA"
    reasons = (x.box for x in operands if isinstance(x.box, str))
    return next((f"TMA cannot fetch an operand, since {reason}" for reason in reasons), None)


def multicast_grid(model: StageModel, config: Config) -> tile.GridOp | None:
    """The axis of the grid along which a cluster's blocks are neighbours."""
    extents = model.columns if config.multicast_a else model.rows
    for grid in model.grids:
        if isinstance(count := grid.count.owner, tile.CountOp) and extents == {count.axis.data}:
            return grid
    return None


def multicast_obstacles(model: StageModel, config: Config) -> Iterator[str]:
    if config.multicast == 1 and not config.multicast_a:
        return
    model = model.oriented(config.swapped)
    if reason := _common_obstacle(model, config) or _against_multicast(model, config):
        yield f"the stage cannot use multicast: {reason}"


def _against_multicast(model: StageModel, config: Config) -> str | None:
    if config.multicast not in MULTICAST_BLOCKS:
        return f"a cluster has {' or '.join(map(str, MULTICAST_BLOCKS))} blocks, not {config.multicast}"
    if (grid := multicast_grid(model, config)) is None:
        return f"its MMAs' {'columns' if config.multicast_a else 'rows'} are no axis of its grid"
    number = grid.body.block.args[0]
    if number in model.grid_inputs:
        return "the length of another axis of the grid differs between neighbouring tiles"
    if not (common := [x for x in _operands_of(model) if number not in x.inputs]):
        return "neighbouring tiles load no operand alike"
    boxes = [(x.load.result, x.box) for x in common if isinstance(x.box, Box)]
    if not boxes:
        return f"TMA cannot fetch the common operand, since {common[0].box}"
    for value, box in boxes:
        shape = [model.padded(extents_of(value)[axis], config.sizes) for axis in box.tile_axes]
        if sm.can_be_fetched_in_parts(sm.Shared.swizzled(dtype_of(value), shape), config.multicast):
            return None
    return f"the common operand is too small to fetch in {config.multicast} parts"
