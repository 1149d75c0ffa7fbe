"""Makes any elements of a tile again from the loads that it came from, so that it need not exist whole."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import ancestors, defining_op
from tilec.analysis.liveness import Timeline
from tilec.analysis.slices import operand_slice
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.tile.structure import stage_of
from tilec.dialects.traits import Elementwise, WritesTensor
from tilec.dialects.types import Extent, dtype_of, extents_of, is_tile, value_type
from tilec.passes.rewriting import ops_in


def made_along(value: SSAValue, extent: Extent, user: Operation) -> set[SSAValue] | None:
    """The tiles of this extent that lead to `value`, if each can be made again where `user` stands."""

    def spans(x: SSAValue) -> bool:
        return extent in extents_of(x)

    def can_repeat(op: Operation) -> bool:
        if isinstance(op, tile.LoadOp):
            return not spans(op.base) and not _is_overwritten(op, user)
        if isinstance(op, tile.ReduceOp):
            length = extents_of(op.source)[op.axis.data]
            return isinstance(length, int) and length <= tunables.LONGEST_REPEATED_REDUCTION
        return op.has_trait(Elementwise)

    found = set(filter(spans, operand_slice([value], spans)))
    return found if all(can_repeat(defining_op(x)) for x in found) else None


def _is_overwritten(load: tile.LoadOp, user: Operation) -> bool:
    stage = stage_of(load)
    assert stage is not None
    time = Timeline(stage).start
    loops = [x for x in ancestors(user) if isinstance(x, scf.ForOp | scf.WhileOp) and not x.is_ancestor(load)]
    return any(
        time[load] < time[op] < time[user] or any(loop.is_ancestor(op) for loop in loops)
        for op in ops_in(stage, tile.Access)
        if op.base is load.base and op.has_trait(WritesTensor)
    )


def is_identity(index: tile.Index, extent: Extent, extents: Sequence[Extent]) -> bool:
    """Whether it takes an axis of this extent as it is, into a tile of `extents`."""
    is_plain = (tile.constant_of(index.start), tile.constant_of(index.step)) == (0, 1)
    return is_plain and (extents[index.axis] if index.axis >= 0 else 1) == extent


class Reindexer:
    """Its results broadcast to `extents`. It repeats the `remade` tiles, and indexes any other."""

    def __init__(self, builder: Builder, extents: Sequence[Extent], remade: Collection[SSAValue]) -> None:
        self.builder, self.extents, self.remade = builder, extents, remade
        self._first = tile.Index(builder.constant(0), builder.constant(1))
        self._made: dict[tuple[SSAValue, tuple[tile.Index, ...]], SSAValue] = {}

    def whole(self, value: SSAValue, indices: Sequence[tile.Index]) -> SSAValue:
        return self.builder.broadcast(self._at(value, indices), self.extents)

    def _at(self, value: SSAValue, indices: Sequence[tile.Index]) -> SSAValue:
        if not is_tile(value):
            return value
        own = tuple(self._first if extent == 1 else x for extent, x in zip(extents_of(value), indices))
        if (value, own) not in self._made:
            self._made[value, own] = (self._again if value in self.remade else self._indexed)(value, own)
        return self._made[value, own]

    def _again(self, value: SSAValue, indices: Sequence[tile.Index]) -> SSAValue:
        builder, dtype = self.builder, dtype_of(value)
        match op := value.owner:
            case tile.ConstantOp():
                return builder.constant(op.number, dtype)
            case tile.IotaOp():
                return builder.cast(builder.position(indices[op.axis.data], self.extents), dtype)
            case tile.ViewOp():
                by_axis = dict(zip(op.axes.data, indices))
                rank = len(extents_of(op.source))
                return self._at(op.source, [by_axis.get(axis, self._first) for axis in range(rank)])
            case tile.ReduceOp():
                return self._reduced(op, indices)
            case tile.LoadOp():
                composed = [self._composed(index, indices) for index in op.indices]
                mask = None if op.mask is None else self._at(op.mask, indices)
                type = value_type(dtype, self._spanned(indices))
                return builder.add(
                    tile.LoadOp(op.base, composed, self._at(op.value, indices), type, mask)
                ).result
        assert isinstance(op, tile.MapOp)
        result = builder.map(op.kind.data, *(self._at(x, indices) for x in op.of), dtype=dtype)
        defining_op(result).attributes |= op.attributes
        return result

    def _composed(self, index: tile.Index, outer: Sequence[tile.Index]) -> tile.Index:
        start = self._at(index.start, outer)
        if index.axis < 0:
            return index._replace(start=start)
        offset, step, axis = outer[index.axis]
        start = self.builder.map("add", start, self.builder.map("mul", offset, index.step))
        return tile.Index(start, self.builder.map("mul", step, index.step), axis)

    def _reduced(self, op: tile.ReduceOp, indices: Sequence[tile.Index]) -> SSAValue:
        """The reduced axis comes after all others."""
        builder, rank, axis = self.builder, len(self.extents), op.axis.data
        wider = [
            x._replace(start=builder.view(x.start, [*range(rank), -1])) if is_tile(x.start) else x
            for x in indices
        ]
        wider[axis] = self._first._replace(axis=rank)
        inner = Reindexer(builder, [*self._spanned(indices), extents_of(op.source)[axis]], self.remade)
        total = builder.add(tile.ReduceOp(op.kind.data, inner.whole(op.source, wider), rank)).result
        return builder.view(total, range(rank))

    def _indexed(self, value: SSAValue, indices: Sequence[tile.Index]) -> SSAValue:
        builder, dtype = self.builder, dtype_of(value)
        if all(is_identity(index, extent, self.extents) for index, extent in zip(indices, extents_of(value))):
            sources = {index.axis: axis for axis, index in enumerate(indices)}
            return builder.view(value, [sources.get(axis, -1) for axis in range(len(self.extents))])
        type = value_type(dtype, self._spanned(indices))
        return builder.add(tile.LoadOp(value, indices, builder.constant(0, dtype), type)).result

    def _spanned(self, indices: Sequence[tile.Index]) -> list[Extent]:
        """The extents along which these indices move, and 1 for the others."""
        axes = {index.axis for index in indices}
        axes |= {
            axis for index in indices for axis, extent in enumerate(extents_of(index.start)) if extent != 1
        }
        return [extent if axis in axes else 1 for axis, extent in enumerate(self.extents)]
