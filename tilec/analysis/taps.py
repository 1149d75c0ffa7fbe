"""The taps of a stencil: loads of one tensor whose positions differ by small constants."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.dataflow import written_tensors
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.traits import Elementwise
from tilec.dialects.types import dtype_of, extents_of, is_tile, tensor_of

_LARGEST = 1 << 12  # of an offset or a step, so that both fit an address's constant


class Line(NamedTuple):
    """The positions along one axis of a tensor: `start + offset`, plus `step` for each place along `axis`."""

    start: Size
    offset: int
    step: int  # 0 where `axis` is -1
    axis: int
    clamped: bool  # to the tensor's edges


class Tap(NamedTuple):
    load: tile.LoadOp
    lines: tuple[Line, ...]


def is_pointwise(stage: tile.StageOp) -> bool:
    """Whether it only loads, maps and stores, but for work on small tiles of constant extents."""

    def is_plain(op: Operation) -> bool:
        if isinstance(op, tile.DotOp | tile.AtomicOp):
            return False
        if isinstance(op, tile.LoadOp | tile.StoreOp) and not is_tile(op.base):
            return True
        if op.has_trait(Elementwise) or op.dialect_name() == scf.Scf.name:
            return True
        extents = (e for x in (*op.operands, *op.results) for e in extents_of(x))
        return all(isinstance(extent, int) and extent <= tunables.SHORT_AXIS for extent in extents)

    return all(map(is_plain, stage.body.walk()))


def taps_in(root: Operation, stage: tile.StageOp, polynomials: ScalarPolynomials) -> list[Tap]:
    """The loads of tiles that could be taps: unmasked, along lines, from a tensor that stays as it is."""
    taps, written = [], written_tensors(stage)
    for load in ops_in(root, tile.LoadOp):
        if is_tile(load.base) or load.base in written or load.mask is not None or is_tile(load.value):
            continue
        tensor = tensor_of(load.base)
        if not is_tile(load.result) or tensor.dtype.bits < 8 or dtype_of(load.result) is not tensor.dtype:
            continue
        lines = [line for x in zip(load.indices, tensor.shape) if (line := _line(*x, polynomials))]
        walked = [line.axis for line in lines if line.axis >= 0]
        if len(lines) == len(tensor.shape) and len(set(walked)) == len(walked):
            taps.append(Tap(load, tuple(lines)))
    return taps


def windows_in(stage: tile.StageOp, polynomials: ScalarPolynomials) -> list[list[Tap]]:
    """Sets of taps that read some of the same elements or each other's neighbours."""
    alike: dict[Hashable, list[list[Tap]]] = {}
    for tap in taps_in(stage, stage, polynomials):
        load, lines = tap.load, (line._replace(offset=0) for line in tap.lines)
        fill = load.value if (number := tile.constant_of(load.value)) is None else repr(number)
        windows = alike.setdefault((load.parent, load.base, fill, load.result.type, *lines), [])
        near = [window for window in windows if any(_are_near(tap, other) for other in window)]
        windows[:] = [window for window in windows if window not in near]
        windows.append([*(other for window in near for other in window), tap])
    return [window for windows in alike.values() for window in windows if len(set(offsets_of(window))) > 1]


def offsets_of(window: Sequence[Tap]) -> list[tuple[int, ...]]:
    return [tuple(line.offset for line in tap.lines) for tap in window]


def _are_near(tap: Tap, other: Tap) -> bool:
    unit, extents = tensor_of(tap.load.base).known.unit_axis, extents_of(tap.load.result)
    for axis, (line, theirs) in enumerate(zip(tap.lines, other.lines)):
        reach = tunables.FARTHEST_TAP if line.axis >= 0 or axis == unit else 0
        if line.axis >= 0 and isinstance(extent := extents[line.axis], int):
            reach = min(reach, extent * line.step // 2)
        if abs(line.offset - theirs.offset) > reach:
            return False
    return True


def _line(index: tile.Index, dimension: Size, polynomials: ScalarPolynomials) -> Line | None:
    clamped = index.axis < 0 and _is_clamped(index.start, dimension, polynomials)
    if (found := _linear(index.start, polynomials, 2 * clamped)) is None:
        return None
    start, step, axis = found
    if index.axis >= 0:
        if axis >= 0:
            return None
        step, axis = int(tile.constant_of(index.step) or 0), index.axis
    offset = dict(start.terms).get((), 0)
    if abs(offset) > _LARGEST or (axis >= 0 and not 0 < step <= _LARGEST):
        return None
    return Line(start - offset, offset, step, axis, clamped)


def _is_clamped(position: SSAValue, dimension: Size, polynomials: ScalarPolynomials) -> bool:
    """Whether it is a tile, perhaps viewed, that is held within `0` and `dimension - 1`."""
    value = position.owner.source if isinstance(position.owner, tile.ViewOp) else position
    limits = {"max": Size.of(0), "min": dimension - 1}
    while limits and is_tile(value) and isinstance(op := value.owner, tile.MapOp) and op.kind.data in limits:
        value, limit = op.of if is_tile(op.of[0]) else op.of[::-1]
        if is_tile(limit) or polynomials(limit) != limits.pop(op.kind.data):
            return False
    return not limits


def _linear(value: SSAValue, polynomials: ScalarPolynomials, clamps: int = 0) -> tuple[Size, int, int] | None:
    """Its start, step and axis, under so many `min` and `max`."""
    op = value.owner
    if dtype_of(value) is not dtypes.i64:
        return None
    if not is_tile(value):
        return polynomials(value), 0, -1
    if isinstance(op, tile.IotaOp):
        return None if extents_of(value)[op.axis.data] == 1 else (Size.of(0), 1, op.axis.data)
    if isinstance(op, tile.ViewOp):
        found = _linear(op.source, polynomials, clamps)
        is_kept = found and found[2] >= 0 and found[2] in op.axes.data
        return (*found[:2], op.axes.data.index(found[2])) if found and is_kept else None
    if not isinstance(op, tile.MapOp) or len(op.of) != 2 or sum(map(is_tile, op.of)) != 1:
        return None
    inner, scalar = op.of if is_tile(op.of[0]) else op.of[::-1]
    if clamps:
        return _linear(inner, polynomials, clamps - 1)
    if (found := _linear(inner, polynomials)) is None:
        return None
    (start, step, axis), other = found, polynomials(scalar)
    match op.kind.data:
        case "add":
            return start + other, step, axis
        case "sub" if inner is op.of[0]:
            return start - other, step, axis
        case "mul" if other.constant is not None:
            return start * other, step * other.constant, axis
    return None
