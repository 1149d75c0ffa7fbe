"""How each tensor is read and written. The finished IR tells how, and the IR before `lower-to-sm` why."""

from __future__ import annotations

import math
from typing import Literal

from xdsl.ir import Operation, SSAValue

from tilec.analysis.accesses import VECTOR_BYTES, box_or_obstacle, contiguous_axis
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import inner_loops_around, only_multiplied, written_tensors
from tilec.analysis.im2col import is_storable
from tilec.analysis.polynomials import Polynomials
from tilec.cost.buffers import is_worth_staging
from tilec.dialects import sm, tile
from tilec.dialects.queries import maker, ops_in, target_of
from tilec.dialects.syntax import place_of
from tilec.dialects.traits import ReadsTensor, WritesTensor
from tilec.dialects.types import TensorType, dtype_of, is_tile, shape_of, tensor_of
from tilec.errors import Place
from tilec.explaining.facts import Transfer
from tilec.explaining.history import History, name_of
from tilec.hardware.targets import MmaUnit

Kind = Literal["load", "store", "atomic"]


def tensor_moved_by(op: Operation) -> SSAValue | None:
    if not (op.has_trait(ReadsTensor) or op.has_trait(WritesTensor)):
        return None
    return next((x for x in op.operands if isinstance(x.type, TensorType)), None)


def kind_of(op: Operation) -> Kind:
    if isinstance(op, tile.AtomicOp) or (isinstance(op, sm.StoreAsyncOp) and op.adds):
        return "atomic"
    return "store" if op.has_trait(WritesTensor) else "load"


def multicast_tensors(stage: tile.StageOp) -> tuple[str, ...]:
    fetches = (op for op in ops_in(stage, sm.FetchOp) if maker(op.channel, sm.ChannelOp).multicast)
    return tuple(dict.fromkeys(name_of(op.tensor) or "?" for op in fetches))


def transfers_of(stage: tile.StageOp, history: History) -> list[Transfer]:
    before = history.earlier(stage, history.before("lower-to-sm"))
    kernel = tile.kernel_of(before)
    polynomials = Polynomials(kernel, Bounds(kernel))
    origins = {_identity(op): op for op in ops_in(before, tile.Access) if not is_tile(op.base)}
    ops = [op for op in stage.walk() if tensor_moved_by(op) is not None]
    by_tma = {_identity(op) for op in ops if not isinstance(op, tile.Access | tile.WindowOp)}
    transfers = []
    for op in ops:
        identity = _identity(op)
        if isinstance(op, tile.WindowOp):
            reason = f"each thread loads a window for its {len(op.taps)} taps"
            transfers.append(Transfer(*identity, "threads", dtype_of(op.base).bytes * op.vector.data, reason))
            continue
        if not isinstance(op, tile.Access):
            transfers.append(Transfer(*identity, "tma", None, None))
            continue
        if identity in by_tma and isinstance(op, tile.StoreOp):
            reason = "only for a short tile inside the tensor, which TMA would overrun"
        else:
            reason = _why_not_tma(origins.get(identity, op), before, polynomials)
        width = dtype_of(op.base).bytes * (op.vector.data if op.vector else 1)
        transfers.append(
            Transfer(*identity, "copy" if isinstance(op, sm.CopyOp) else "threads", width, reason)
        )
    order = list(origins)
    return sorted(
        dict.fromkeys(transfers),
        key=lambda t: order.index(key) if (key := (t.place, t.tensor, t.kind)) in origins else len(order),
    )


def _identity(op: Operation) -> tuple[Place | None, str, Kind]:
    """What an access keeps through all passes."""
    tensor = tensor_moved_by(op)
    assert tensor is not None
    return place_of(op), name_of(tensor) or "?", kind_of(op)


def _why_not_tma(access: tile.Access, stage: tile.StageOp, polynomials: Polynomials) -> str:
    """Called only where TMA was not used, so it explains and never decides."""
    target, dots = target_of(stage), ops_in(stage, tile.DotOp)
    if not target.has_tma:
        return f"{target.name} has no TMA"
    if all(dot.runs_on is MmaUnit.FMA for dot in dots):
        return "the launch has no tensor-core GEMM to feed"
    if isinstance(access, tile.AtomicOp):
        return "TMA adds only f32 results of a main loop's GEMM"
    if not (rank := sum(extent > 1 for extent in shape_of(access.tile))):
        return "it is a single element"
    is_vector = rank == 1 and isinstance(access, tile.LoadOp)
    if isinstance(obstacle := box_or_obstacle(access, polynomials, 1 if is_vector else 2), str):
        return obstacle
    if isinstance(access, tile.LoadOp):
        return _why_not_fetched(access, stage)
    if obstacle.pixels and not is_storable(obstacle.pixels, access, polynomials):
        return "its pixels do not cover whole images"
    shape, is_transposed = shape_of(access.value), contiguous_axis(access) != 1
    if shape not in [shape_of(dot.result) for dot in dots] or (is_transposed and not target.has_wgmma):
        return "the tile does not have the shape and the orientation of a GEMM's result"
    if not is_worth_staging(math.prod(shape), stage.warp_count, is_transposed):
        return "each thread has too few elements to be worth staging"
    tensor = tensor_of(access.base)
    width = polynomials.bound(tensor.shape[obstacle.tensor_axes[1]])
    if not width.divisible_by(VECTOR_BYTES // tensor.dtype.bytes):
        return f"the tensor's width is no multiple of {VECTOR_BYTES} bytes, and TMA would write past it"
    if tensor.dtype.bits != 16:
        return f"results of {tensor.dtype} are not staged for TMA"
    others = [op for op in ops_in(stage, tile.Access) if op.base is access.base and op is not access]
    if others or inner_loops_around(access):
        return "it is in a loop, or the tensor has other accesses, and TMA's writes are unordered"
    return "there is no room to stage it"


def _why_not_fetched(load: tile.LoadOp, stage: tile.StageOp) -> str:
    if load.base in written_tensors(stage):
        return "the launch also writes this tensor"
    if tile.constant_of(load.value) != 0:
        return "its fill is not zero"
    if only_multiplied(load.result):
        if target_of(stage).mma is MmaUnit.TCGEN05:
            return "its range may end inside the tensor, or the GEMM needs it in another arrangement"
        if dtype_of(load.result).bits not in (16, 64):
            return f"tensor cores take {dtype_of(load.result)} only with the summed axis contiguous"
        return "the GEMM needs it in another arrangement"
    if not any(ops_in(loop, tile.DotOp) for loop in inner_loops_around(load)):
        return "no GEMM takes it unchanged, and it is outside the main loops"
    return "no GEMM takes it unchanged, and its edges, its width or a lack of room rule out a ring"
