"""Gives each channel of interleaved pixels or points a tile of its own.

    %p = tile.load %x[i, j, :] : [i, j, 3]            %r = tile.load %x[i, j, 0] : [i, j, 1]
    %s = tile.reduce %p axis=2                 ─►     %g = …, %b = …
                                                      %s = add(add(%r, %g), %b)

As an axis, three channels would be padded to four, dealt out to lanes and moved an element at a time. Apart,
they stay in one thread, and `share-loads` moves whole runs of pixels.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.accesses import channels_of, contiguous_axis
from tilec.analysis.dataflow import innermost_block
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import Extent, dtype_of, extents_of, is_tile, retype, tensor_of, value_type
from tilec.passes.rewriting import add_for, erase, kernels_in, move, ops_in
from tilec.passes.tile.simplify import simplify
from tilec.passes.tile.split_sorts.reindexing import is_identity

Place = tuple[int, ...]  # for each axis of a tile: its channel, or 0


class UnrollChannels(ModulePass):
    name = "unroll-channels"
    needs = Form.REPORTED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            if any([_unroll(stage) for stage in tile.stages_in(kernel)]):
                simplify(kernel)


def _whole_channels(access: tile.Access) -> int | None:
    """If it takes whole pixels, and their alignment allows no wide access."""
    if (axis := contiguous_axis(access)) is None:
        return None
    count, extents = channels_of(access.base), extents_of(access.tile)
    is_narrow = tensor_of(access.base).known.alignment < tunables.SKEWED_BELOW_BYTES
    has_pixels = any(not isinstance(e, int) or e > tunables.MOST_CHANNELS for e in extents)
    return count if count and count == extents[axis] and is_narrow and has_pixels else None


def _unroll(stage: tile.StageOp) -> bool:
    counts = set(filter(None, map(_whole_channels, ops_in(stage, tile.Access))))
    if not counts or ops_in(stage, tile.DotOp):
        return False
    unroller = _Unroller(counts)
    ops = list(filter(unroller.concerns, stage.walk()))
    copies = sum(len(list(unroller.places(x))) for op in ops for x in op.results)
    if copies > tunables.MOST_UNROLLED_OPERATIONS or not all(map(unroller.can_unroll, ops)):
        return False
    if not all(map(innermost_block(stage).is_ancestor, ops)):
        return False
    unroller.visit(innermost_block(stage))
    for op in reversed(unroller.replaced):
        erase(op)
    return True


class _Unroller:
    """Every axis whose extent is one of the `counts` becomes 1."""

    def __init__(self, counts: set[int]) -> None:
        self.counts = counts
        self.parts: dict[SSAValue, dict[Place, SSAValue]] = {}
        self.replaced: list[Operation] = []

    def _has_channels(self, value: SSAValue) -> bool:
        return not self.counts.isdisjoint(extents_of(value))

    def concerns(self, op: Operation) -> bool:
        return any(map(self._has_channels, (*op.operands, *op.results)))

    def can_unroll(self, op: Operation) -> bool:
        if isinstance(op, tile.LoadOp) and self._has_channels(op.base):
            return all(
                None not in map(tile.constant_of, index[:2])
                and not is_tile(index.start)
                and (index.axis < 0 or extents_of(op.result)[index.axis] in (1, *self.counts))
                for index, extent in zip(op.indices, extents_of(op.base))
                if extent in self.counts
            )
        if isinstance(op, scf.YieldOp):
            return isinstance(op.parent_op(), scf.ForOp)
        kinds = tile.MapOp | tile.ViewOp | tile.ConstantOp | tile.IotaOp | tile.ReduceOp | tile.Access
        return isinstance(op, kinds | scf.ForOp) and tile.REGROUPS not in op.attributes

    def places(self, value: SSAValue) -> Iterator[Place]:
        extents = extents_of(value)
        return itertools.product(
            *(range(e if isinstance(e, int) and e in self.counts else 1) for e in extents)
        )

    def _extents(self, value: SSAValue) -> list[Extent]:
        return [1 if extent in self.counts else extent for extent in extents_of(value)]

    def _part(self, value: SSAValue, place: Place) -> SSAValue:
        """For a place of a tile that it broadcasts to."""
        if value not in self.parts:
            return value
        return self.parts[value][tuple(x * (e != 1) for x, e in zip(place, extents_of(value)))]

    def _all_parts(self, values: Sequence[SSAValue]) -> list[SSAValue]:
        return [self._part(value, place) for value in values for place in self.places(value)]

    def _bind(self, values: Sequence[SSAValue], parts: Sequence[SSAValue]) -> None:
        left = iter(parts)
        for value in values:
            if self._has_channels(value):
                self.parts[value] = {place: next(left) for place in self.places(value)}
            else:
                value.replace_all_uses_with(next(left))

    def visit(self, block: Block) -> None:
        for op in list(block.ops):
            if not self.concerns(op):
                for inner in (inner for region in op.regions for inner in region.blocks):
                    self.visit(inner)
                continue
            builder = Builder.before(op)
            self.replaced.append(op)
            if isinstance(op, scf.ForOp):
                self._loop(op, builder)
                continue
            main = op.tile if isinstance(op, tile.Access) else op.results[0]
            self._bind(op.results, [x for place in self.places(main) for x in self._at(op, place, builder)])

    def _loop(self, loop: scf.ForOp, builder: Builder) -> None:
        copy, body = add_for(builder, loop.lb, loop.ub, loop.step, self._all_parts(loop.iter_args))
        self._bind(loop.body.block.args, body.block.args)
        *work, end = loop.body.ops
        for op in work:
            move(op, body)
        self.visit(body.block)
        body.add(scf.YieldOp(*self._all_parts(end.operands)))
        self._bind(loop.res, copy.res)
        end.operands = []

    def _at(self, op: Operation, place: Place, builder: Builder) -> Sequence[SSAValue]:
        if isinstance(op, tile.IotaOp):
            return [builder.constant(place[op.axis.data], dtype_of(op.result), self._extents(op.result))]
        if isinstance(op, tile.ReduceOp) and extents_of(op.source)[axis := op.axis.data] in self.counts:
            row = (x for x in self.places(op.source) if (*x[:axis], 0, *x[axis + 1 :]) == place)
            terms = (self._part(op.source, x) for x in row)
            return [functools.reduce(functools.partial(builder.map, op.kind.data), terms)]
        copy = op.clone()
        if isinstance(op, tile.ViewOp):
            by_axis = dict(zip(op.axes.data, place))
            place = tuple(by_axis.get(axis, 0) for axis in range(len(extents_of(op.source))))
        is_indexing = isinstance(op, tile.LoadOp) and op.base in self.parts
        copy.operands = [
            x if is_indexing and i == 0 else self._part(x, place) for i, x in enumerate(op.operands)
        ]
        for result in copy.results:
            retype(result, value_type(dtype_of(result), self._extents(result)))
        if isinstance(op, tile.Access) and isinstance(copy, tile.Access):
            if is_indexing:
                return [self._indexed(op, copy, place, builder)]
            copy.update(copy.mask, (), [self._index(x, op, place, builder) for x in copy.indices])
        return builder.add(copy).results

    def _index(self, index: tile.Index, op: tile.Access, place: Place, builder: Builder) -> tile.Index:
        if index.axis < 0 or extents_of(op.tile)[index.axis] not in self.counts:
            return index
        offset = builder.map("mul", index.step, place[index.axis])
        return tile.Index(builder.map("add", index.start, offset), builder.constant(1))

    def _indexed(self, op: tile.Access, copy: tile.Access, place: Place, builder: Builder) -> SSAValue:
        """One part of a tile, indexed along its other axes."""
        channels, indices, extents = list[int](), list[tile.Index](), self._extents(op.tile)
        for index, extent in zip(copy.indices, extents_of(op.base)):
            if extent in self.counts:
                start, step = (int(tile.constant_of(x) or 0) for x in index[:2])
                channels.append(start + step * (place[index.axis] if index.axis >= 0 else 0))
                indices.append(tile.Index(builder.constant(0), builder.constant(1)))
            else:
                channels.append(0)
                indices.append(self._index(index, op, place, builder))
        base, fill, mask = self.parts[op.base].get(tuple(channels)), copy.value, copy.mask
        copy.erase()
        if base is None:
            return builder.broadcast(fill, extents)
        if not all(is_identity(index, extent, extents) for index, extent in zip(indices, extents_of(base))):
            return builder.add(
                tile.LoadOp(base, indices, fill, value_type(dtype_of(base), extents), mask)
            ).result
        sources = {index.axis: axis for axis, index in enumerate(indices)}
        taken = builder.view(base, [sources.get(axis, -1) for axis in range(len(extents))])
        return builder.broadcast(taken if mask is None else builder.map("select", mask, taken, fill), extents)
