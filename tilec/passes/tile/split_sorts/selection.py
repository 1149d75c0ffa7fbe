"""The first `k` of a sorted row, without sorting the row.

Cut the row into groups of neighbours, and rank each by its best element. The first `k` elements lie in the
first `k` groups, so only those are read again, and sorted. Ranking the groups is the same problem on a
shorter row. The work does not depend on the data.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.dataflow import defining_op
from tilec.cost import tunables
from tilec.cost.stage_model import next_power_of_two
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, Extent, dtype_of, extent_from, extents_of
from tilec.passes.rewriting import replace
from tilec.passes.sort_keys import UNSIGNED, key_of
from tilec.passes.tile.split_sorts.reindexing import Reindexer
from tilec.passes.tile.split_sorts.rows import Rows, Sizes, load
from tilec.passes.tile.split_sorts.stages import add_loop, can_come_first, detach, is_light

_WITH_A_MAXIMUM = (dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.f64)  # which passes NaN on, as the largest


def _places_wanted(sort: tile.SortOp, sizes: Sizes) -> int | None:
    """How far along the axis its users look, if they only index it."""
    farthest = 0
    for use in (*sort.values.uses, *sort.positions.uses):
        if not isinstance(user := use.operation, tile.LoadOp) or use.index != 0:
            return None
        start, step, axis = user.indices[sort.axis.data]
        extent = extents_of(user.result)[axis] if axis >= 0 else 1
        if isinstance(extent, Axis):
            return None
        reach = max(0, sizes.bounds(step).high) * max(0, sizes.bound(extent).high - 1)
        farthest = max(farthest, sizes.bounds(start).high + reach)
    return farthest + 1


def _most_candidates(count: int) -> int:
    return min(max(tunables.CANDIDATES, tunables.GROUP * count), tunables.LONGEST_BLOCK_SORT)


def selection_for(sort: tile.SortOp, sizes: Sizes) -> Selection | None:
    """None where it would not pay."""
    extent = extents_of(sort.source)[sort.axis.data]
    if isinstance(extent, Axis) or (wanted := _places_wanted(sort, sizes)) is None:
        return None
    count, longest = next_power_of_two(wanted), sizes.bound(extent).high
    group = min(_most_candidates(count) // count, next_power_of_two(math.isqrt(max(longest, 0) // count)))
    pays = group >= tunables.LEAST_GROUP and longest >= tunables.LEAST_SELECTED_FROM
    return Selection(sort, sizes, count, group) if pays else None


class Selection:
    """`count` groups of `group` elements become candidates. `remade` tiles are made again for those."""

    def __init__(self, sort: tile.SortOp, sizes: Sizes, count: int, group: int) -> None:
        self.sort, self.sizes, self.count, self.group = sort, sizes, count, group
        self.axis, self.dtype, self.descending = (
            sort.axis.data,
            dtype_of(sort.source),
            bool(sort.descending.data),
        )
        self.extent = extents_of(sort.source)[self.axis]
        self.remade: Collection[SSAValue] = ()
        self.settled: list[tile.SortOp] = []  # its own sorts that are too short to select from again
        self.builder = Builder.before(sort)

    def within_the_block(self) -> None:
        builder, length = self.builder, next_power_of_two(self.sizes.bound(self.extent).high)
        self._finish(self._best_of_groups(builder, self._indices(builder), self._extents(length)))

    def by_way_of_a_temp(self, rows: Rows) -> None:
        """Where it can, a stage of its own finds each group's best. The last chunk's empty groups lose."""
        assert not isinstance(self.extent, Axis)
        sizes, builder, is_apart = self.sizes, self.builder, can_come_first(self.sort, self.sizes.stage)
        looped = {axis: extent for axis, extent in rows.others.items() if not isinstance(extent, Axis)}
        cut = (self.extent, *looped.values())
        beside = max(sizes.elements([e for e in extents_of(x) if e not in cut]) for x in self.remade)
        chunk = max(self.group, tunables.TILE_ELEMENTS // next_power_of_two(beside))
        chunks, groups = Size.call("cdiv", self.extent, chunk), chunk // self.group
        if sizes.bound(chunks).low * groups < self.count:
            chunks = Size.call("max", chunks, -(-self.count // groups))
        temp = sizes.temp("best", UNSIGNED[self.dtype.bits], [rows.count, chunks * groups])
        counts = [sizes.length(builder, extent) for extent in (*looped.values(), chunks)]
        indices, extents, body, numbers = self._indices(builder), self._extents(chunk), builder, []
        for count in counts:
            body, number = add_loop(body, count)
            numbers.append(number)
        for axis, number in zip(looped, numbers):
            indices[axis], extents[axis] = indices[axis]._replace(start=number, axis=-1), 1
        row = rows.number(body, {axis: body.position(indices[axis], extents) for axis in rows.others})
        along = indices[self.axis]
        place = [tile.Index(row, along.step), along._replace(start=body.map("mul", numbers[-1], groups))]
        indices[self.axis] = along._replace(start=body.map("mul", numbers[-1], chunk))
        body.add(tile.StoreOp(temp, place, self._best_of_groups(body, indices, extents)))
        if is_apart and (nest := self.sort.prev_op):
            inputs = {x for value in self.remade for x in defining_op(value).operands}.difference(self.remade)
            detach([nest], sizes.stage, axes=len(counts) if is_light(inputs, sizes) else 0)
        self._finish(rows.load(builder, temp, extent_from(chunks * groups)))

    def _extents(self, length: Extent) -> list[Extent]:
        return [length if i == self.axis else e for i, e in enumerate(extents_of(self.sort.source))]

    def _indices(self, builder: Builder) -> list[tile.Index]:
        zero, one = builder.constant(0), builder.constant(1)
        return [tile.Index(zero, one, axis) for axis in range(len(extents_of(self.sort.source)))]

    def _elements(
        self, builder: Builder, indices: Sequence[tile.Index], extents: Sequence[Extent]
    ) -> tuple[SSAValue, SSAValue]:
        """Of the row, and whether each lies inside it."""
        elements = Reindexer(builder, extents, self.remade).whole(self.sort.source, indices)
        positions = builder.position(indices[self.axis], extents)
        return elements, builder.map("lt", positions, self.sizes.length(builder, self.extent))

    def _keys(self, builder: Builder, elements: SSAValue, is_inside: SSAValue) -> SSAValue:
        return builder.map(
            "select", is_inside, key_of(builder, elements, self.descending), (1 << self.dtype.bits) - 1
        )

    def _best_of_groups(
        self, builder: Builder, indices: Sequence[tile.Index], extents: Sequence[Extent]
    ) -> SSAValue:
        """As keys."""
        axis, length = self.axis, extents[self.axis]
        assert isinstance(length, int)

        def reduced(kind: str, x: SSAValue) -> SSAValue:
            grouped = [*extents[:axis], length // self.group, self.group, *extents[axis + 1 :]]
            best = builder.add(tile.ReduceOp(kind, builder.add(tile.ReshapeOp(x, grouped)).result, axis + 1))
            return builder.view(best.result, [i for i in range(len(grouped)) if i != axis + 1])

        elements, is_inside = self._elements(builder, indices, extents)
        if self.descending and self.dtype in _WITH_A_MAXIMUM:  # then only each group needs a key
            best = reduced(
                "max", builder.map("select", is_inside, builder.cast(elements, self.dtype.wide), -math.inf)
            )
            keys = key_of(builder, builder.cast(best, self.dtype), descending=True)
        else:
            keys = reduced("min", self._keys(builder, elements, is_inside))
        return builder.cast(keys, UNSIGNED[self.dtype.bits])

    def _first_positions(self, keys: SSAValue) -> SSAValue:
        sort = self.builder.add(tile.SortOp(keys, self.axis, descending=False))
        if self.sizes.bound(extents_of(keys)[self.axis]).high <= _most_candidates(self.count):
            self.settled.append(sort)
        return load(self.builder, sort.positions, self._indices(self.builder), self._extents(self.count))

    def _finish(self, best: SSAValue) -> None:
        """The candidates stay in the row's order, which settles their ties."""
        builder, axis, extents = self.builder, self.axis, self._extents(self.count * self.group)
        groups = Size.call("cdiv", self.sizes.bound(self.extent).high, self.group).constant or 0
        chosen = builder.cast(self._first_positions(best), dtypes.u32 if groups < 1 << 32 else dtypes.i64)
        chosen = builder.add(tile.SortOp(chosen, axis, descending=False)).values

        def in_the_row(candidate: SSAValue) -> SSAValue:
            group = builder.cast(
                builder.gather(chosen, axis, builder.map("floordiv", candidate, self.group)), dtypes.i64
            )
            first = builder.map("mul", builder.map("min", group, groups), self.group)  # which tells its range
            return builder.map("add", first, builder.map("mod", candidate, self.group))

        indices = self._indices(builder)
        indices[axis] = indices[axis]._replace(start=in_the_row(builder.iota(extents, axis)), axis=-1)
        elements, is_inside = self._elements(builder, indices, extents)
        keys = builder.cast(self._keys(builder, elements, is_inside), UNSIGNED[self.dtype.bits])
        first = self._first_positions(keys)
        if self.sizes.bound(self.extent).low < self.count:
            self._keep_users_inside()
        replace(self.sort, [builder.gather(elements, axis, first), in_the_row(first)])

    def _keep_users_inside(self) -> None:
        """Past the end of a short row they get their fill, and not a candidate."""
        for use in (*self.sort.values.uses, *self.sort.positions.uses):
            user = use.operation
            assert isinstance(user, tile.LoadOp)
            builder = Builder.before(user)
            position = builder.position(user.indices[self.axis], extents_of(user.result))
            is_inside = builder.map("lt", position, self.sizes.length(builder, self.extent))
            user.update(builder.all_of([is_inside, *filter(None, [user.mask])]), user.lengths)
