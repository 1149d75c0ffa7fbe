"""Whether each iteration of a consumer can take its tiles straight from one iteration of a producer.

The store and the load must cut the same part of the tensor, with each axis of their grids cutting one
axis of the tensor. Where they cut it differently, the consumer takes the producer's pieces, provided
that it cannot tell the difference.
"""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import func, scf
from xdsl.ir import Block, SSAValue

from tilec import dtypes
from tilec.analysis.dataflow import written_tensors
from tilec.dialects import tile
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of, is_scalar, is_tile, tensor_of
from tilec.passes.rewriting import ops_in
from tilec.sizes import FUNCTIONS, Size

_RING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_ELEMENTWISE = (
    *(tile.ConstantOp, tile.IotaOp, tile.MapOp, tile.ViewOp, tile.Access, tile.AssertOp),
    *(tile.CountOp, tile.RangeOp, tile.GridOp, scf.IfOp, scf.YieldOp),
)
_MAX_TERMS = 16


class Refusal(Exception):
    """Why a stage stays apart from its producer."""


class Cut(NamedTuple):
    """How an access walks one axis of its tensor: it covers [`low`, `high`) in pieces of `extent`."""

    low: Size
    high: Size
    extent: Extent
    grid: tile.GridOp | None  # None where one piece is all
    range: tile.RangeOp | None = None


class Pairing(NamedTuple):
    """One axis of a tensor, as the producer stores it and as the consumer loads it."""

    stored: Cut
    loaded: Cut
    start: SSAValue  # of the producer's piece

    @property
    def keeps_pieces(self) -> bool:
        """Whether the producer's pieces are among those that the consumer's text allows."""
        stored, loaded = self.stored.extent, self.loaded.extent
        if isinstance(stored, Axis) and isinstance(loaded, Axis):
            return loaded.size in (None, stored.size)
        return stored == loaded and (self.stored.grid is None) == (self.loaded.grid is None)


@dataclass(frozen=True)
class Forwarding:
    stores: dict[tile.LoadOp, tile.StoreOp]
    pairings: list[Pairing]


class Formulas:
    """Integer scalars as polynomials. Unlike `Polynomials` it needs no bounds, which do not exist yet."""

    def __init__(self, kernel: func.FuncOp) -> None:
        self._known = {value: Size.of(name) for name, value in tile.symbols_of(kernel).items()}
        for op in ops_in(kernel, tile.MapOp):  # in program order, so that no question recurses far
            if is_scalar(op.result):
                self(op.result)

    def __call__(self, value: SSAValue) -> Size:
        if value not in self._known:
            size = self._expand(value)
            simple = size is not None and len(size.terms) <= _MAX_TERMS
            self._known[value] = size if size and simple else Size.of(f"%{len(self._known)}")
        return self._known[value]

    def _expand(self, value: SSAValue) -> Size | None:
        op = value.owner
        if not is_scalar(value) or dtype_of(value) is not dtypes.i64:
            return None
        if isinstance(op, tile.ConstantOp):
            return Size.of(int(op.number))
        if not isinstance(op, tile.MapOp) or not dtype_of(op.of[-1]).is_integer:
            return None
        kind, operands = op.kind.data, [self(operand) for operand in op.of]
        if kind == "cast":
            return operands[0]
        if kind in FUNCTIONS:
            return Size.call(kind, *operands)
        return _RING[kind](*operands) if kind in _RING else None


def innermost_block(stage: tile.StageOp) -> Block:
    return [stage, *ops_in(stage, tile.GridOp)][-1].body.block


def plan_forwarding(producer: tile.StageOp, consumer: tile.StageOp, formulas: Formulas) -> Forwarding:
    """Raises a Refusal unless every load of what the producer writes can be forwarded."""
    if other := next((op for op in consumer.body.walk() if not isinstance(op, _ELEMENTWISE)), None):
        raise Refusal(f"it is not elementwise: it has a {other.name}")
    written = written_tensors(producer)
    loads = [op for op in ops_in(consumer, tile.LoadOp) if op.base in written]
    stores = {load: _only_store(producer, load.base) for load in loads}
    pairings: dict[object, Pairing] = {}
    for load, store in stores.items():
        for pairing in _pair(store, producer, load, consumer, formulas):
            known = pairings.setdefault(pairing.loaded.grid or pairing.loaded.extent, pairing)
            if (known.stored.grid, known.stored.extent) != (pairing.stored.grid, pairing.stored.extent):
                raise Refusal("it reads the tiles of several iterations")
            if not pairing.keeps_pieces and known.loaded != pairing.loaded:
                raise Refusal("it reads the tiles of several iterations")
    _check_no_larger_tiles(consumer, loads)
    for pairing in pairings.values():
        if not pairing.keeps_pieces:
            _check_can_be_recut(consumer, pairing.loaded, formulas)
    return Forwarding(stores, list(pairings.values()))


def _only_store(producer: tile.StageOp, tensor: SSAValue) -> tile.StoreOp:
    writes = [op for op in ops_in(producer, tile.Access) if op.base is tensor]
    store, *others = (op for op in writes if not isinstance(op, tile.LoadOp))
    if others:
        raise Refusal("the tensor is written more than once")
    if not isinstance(store, tile.StoreOp):
        raise Refusal("the tensor is written atomically")
    if store.mask is not None:
        raise Refusal("the store is masked")
    if store.parent is not innermost_block(producer):
        raise Refusal("the store is inside a branch or a loop")
    return store


def _pair(
    store: tile.StoreOp, producer: tile.StageOp, load: tile.LoadOp, consumer: tile.StageOp, formulas: Formulas
) -> list[Pairing]:
    stored, loaded = _cuts(store, producer, formulas), _cuts(load, consumer, formulas)
    if stored is None:
        raise Refusal("the store is not at the producer's own ranges, each used once")
    if loaded is None:
        raise Refusal(
            "the load is not at its own ranges, each used once: it may read another iteration's tile"
        )
    pairings = [Pairing(*parts) for parts in zip(stored, loaded, store.starts)]
    for (ours, theirs, _), dimension in zip(pairings, tensor_of(store.base).shape):
        if (ours.low, ours.high) != (theirs.low, theirs.high):
            raise Refusal("the store and the load cover different parts of the tensor")
        # Outside the tensor the store is dropped, and the load gives its fill.
        if not (_is_natural(ours.low) and _is_natural(dimension - ours.high)):
            raise Refusal("the ranges may leave the tensor")
        if theirs.extent == 1 and (ours.extent != 1 or (ours.grid is None) != (theirs.grid is None)):
            raise Refusal("it reads single elements of the producer's tiles")
    return [pairing for pairing in pairings if pairing.loaded.grid or pairing.loaded.extent != 1]


def _is_natural(size: Size) -> bool:
    return size.constant is not None and size.constant >= 0


def _cuts(access: tile.Access, stage: tile.StageOp, formulas: Formulas) -> list[Cut] | None:
    """None unless the iterations of the stage together touch each element of a box exactly once."""
    cuts = [cut for index in access.indices if (cut := _cut(access, index, stage, formulas))]
    grids = Counter(cut.grid for cut in cuts if cut.grid is not None)
    walked = Counter(axis for axis in access.axes.data if axis >= 0)
    once = all(
        walked[axis] == 1 or (e == 1 and not walked[axis]) for axis, e in enumerate(extents_of(access.tile))
    )
    return (
        cuts
        if once and len(cuts) == len(access.starts) and grids == Counter(ops_in(stage, tile.GridOp))
        else None
    )


def _cut(access: tile.Access, index: tile.Index, stage: tile.StageOp, formulas: Formulas) -> Cut | None:
    if is_tile(index.start) or (index.axis >= 0 and tile.constant_of(index.step) != 1):
        return None
    start, extent = formulas(index.start), extents_of(access.tile)[index.axis] if index.axis >= 0 else 1
    grids = {grid.body.block.args[0]: grid for grid in ops_in(stage, tile.GridOp)}
    if isinstance(extent, Axis):
        own = next(op for op in ops_in(stage, tile.RangeOp) if op.axis.data == extent)
        grid = next((grid for number, grid in grids.items() if number is own.number), None)
        if grid is None or start != formulas(own.start):
            return None
        return Cut(formulas(own.low), formulas(own.high), extent, grid, own)
    for number, grid in grids.items():
        if extent == 1 and start == formulas(number):
            return Cut(Size.of(0), formulas(grid.count), 1, grid)
    return Cut(start, start + extent, extent, None)


def _check_no_larger_tiles(consumer: tile.StageOp, loads: list[tile.LoadOp]) -> None:
    """The producer's tile sizes are chosen for its own tiles, and larger ones might not fit."""
    given = [Counter(extents_of(load.result)) for load in loads]
    for value in (result for op in consumer.walk() for result in op.results):
        if not any(Counter(e for e in extents_of(value) if e != 1) <= extents for extents in given):
            raise Refusal("it has tiles with more axes than those that it would be given")


def _check_can_be_recut(consumer: tile.StageOp, cut: Cut, formulas: Formulas) -> None:
    accesses = ops_in(consumer, tile.Access)
    shapes = [extents_of(result) for op in consumer.walk() for result in op.results]
    writes = [op for op in accesses if not isinstance(op, tile.LoadOp)]

    def place(op: tile.Access) -> object:
        return [
            (formulas(index.start), formulas(index.step), index.axis) for index in op.indices
        ], op.tile.type

    if (
        any(shape.count(cut.extent) > 1 for shape in shapes)
        or any(is_tile(op.base) for op in accesses)
        or any(cut.extent not in extents_of(op.tile) for op in writes)  # each piece would repeat it
        or any(place(op) != place(write) for write in writes for op in accesses if op.base is write.base)
        or ops_in(consumer, tile.AssertOp)
        or (cut.range is not None and _sees_its_ranges(consumer, cut.range, formulas))
    ):
        raise Refusal("it cuts the tensor into other tiles than the producer, and its answer depends on them")


def _sees_its_ranges(consumer: tile.StageOp, own: tile.RangeOp, formulas: Formulas) -> bool:
    """Whether it uses a range for more than the positions of elements."""
    axis, (symbol,) = own.axis.data, formulas(own.start).symbols
    if own.stop.uses or not own.number.has_one_use():
        return True
    iotas = {op.result for op in ops_in(consumer, tile.IotaOp) if axis in extents_of(op.result)}
    moving = {own.start, *iotas}  # what changes with the tiling
    for op in consumer.walk():
        if isinstance(op, tile.Access):
            for index in op.indices:
                along = index.axis >= 0 and extents_of(op.tile)[index.axis] == axis
                line = formulas(index.start).linear_in(symbol)
                if line is None or line[0] != (formulas(index.step) if along else Size.of(0)):
                    return True
            if not moving.isdisjoint((*op.steps, op.value, *iotas.intersection(op.starts))):
                return True
        elif isinstance(op, tile.MapOp) and not moving.isdisjoint(op.of):
            if op.kind.data == "add" and not iotas.isdisjoint(op.of):
                position = next(x for x in op.of if x not in iotas or x is op.of[-1])
                line = formulas(position).linear_in(symbol)
                if line is None or line[0] != Size.of(1):
                    return True
            elif is_scalar(op.result) and symbol in formulas(op.result).symbols:
                moving.add(op.result)
            else:
                return True
        elif not moving.isdisjoint(op.operands):
            return True
    return False
