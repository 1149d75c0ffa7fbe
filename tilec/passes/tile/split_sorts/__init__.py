"""Rewrites the sorts that one network should not do: a top-k as a selection, a long sort as radix passes.

    tile.stage {                              tile.stage { tile.store %sorted[0], load %x }
      %y = tile.sort (load %x)        ─►      scf.for %pass = 0 to 4 { count; scan; scatter }
      tile.store %out, %y                     tile.stage { tile.store %out, load %sorted[0] }
    }

The steps become stages of their own, over the whole GPU. Where the sort is in a loop or a branch, or needs
what its own stage has written, they stay in its block as loops.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.dataflow import has_effect
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of, is_tile
from tilec.passes.rewriting import erase, kernels_in, ops_in, remove_dead_code, replace
from tilec.passes.tile.simplify import simplify
from tilec.passes.tile.split_sorts.radix import sort_by_radix
from tilec.passes.tile.split_sorts.reindexing import Reindexer, is_identity, made_along
from tilec.passes.tile.split_sorts.rows import Rows, Sizes, spans_of_grid
from tilec.passes.tile.split_sorts.selection import selection_for
from tilec.passes.tile.split_sorts.stages import can_come_first, detach, spread_stores


@dataclass(frozen=True)
class SplitSorts(ModulePass):
    name = "split-sorts"
    needs = Form.REPORTED

    temps: bool = True
    """Without them, a sort stays within its block."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            stages = [stage for stage in tile.stages_in(kernel) if ops_in(stage, tile.SortOp)]
            if any([_Splitter(stage, self.temps).run() for stage in stages]):
                simplify(kernel)


class _Splitter:
    def __init__(self, stage: tile.StageOp, temps: bool) -> None:
        self.stage, self.sizes = stage, Sizes(stage)
        self.may_use_temps = temps and spans_of_grid(stage) is not None
        self.uses_temps = False
        self.settled: list[tile.SortOp] = []

    def run(self) -> bool:
        """Says whether it changed the stage."""
        changed = False
        while any(
            self._select(sort) or self._sort_by_radix(sort) for sort in ops_in(self.stage, tile.SortOp)
        ):
            remove_dead_code(self.stage)
            changed = True
        if self.uses_temps:
            self._index_in_memory()
            self._spread_stores()
        return changed

    def _is_long(self, extent: Extent) -> bool:
        return not isinstance(extent, Axis) and self.sizes.bound(extent).high > tunables.LONGEST_BLOCK_SORT

    def _select(self, sort: tile.SortOp) -> bool:
        if sort in self.settled or (selection := selection_for(sort, self.sizes)) is None:
            return False
        if self._is_long(extent := selection.extent):
            self._index_in_memory(before=sort)
        selection.remade = remade = made_along(sort.source, extent, sort) or ()
        sizes = (self.sizes.elements(extents_of(x)) * dtype_of(x).wide.bytes for x in remade or [sort.source])
        fits = max(sizes) <= (tunables.MOST_SELECTED_BYTES if remade else tunables.MOST_PARKED_BYTES)
        may_store = self.may_use_temps and self.sizes.bound(extent).high > tunables.CANDIDATES
        # Whole rows would leave a product, or a sum like one, too few of them at a time to share its loads.
        sums = (op for op in self.stage.walk() if isinstance(op, tile.DotOp | tile.ReduceOp))
        is_product = any(extent in extents_of(op.result) for op in sums)
        if may_store and not remade and (is_product or not fits):
            rows, self.uses_temps = Rows(sort, self.sizes), True
            (temp,) = self._write(rows, [sort.source], sides=1)
            sort.operands[0] = self._read(rows, temp, 0, sort.source)
        elif fits:
            selection.within_the_block()
        elif may_store:
            selection.by_way_of_a_temp(Rows(sort, self.sizes))
            self.uses_temps = True
        self.settled += selection.settled
        return fits or may_store

    def _sort_by_radix(self, sort: tile.SortOp) -> bool:
        axis, builder = sort.axis.data, Builder.before(sort)
        if not (self.may_use_temps and self._is_long(extent := extents_of(sort.source)[axis])):
            return False
        self._index_in_memory(before=sort)
        rows, tiles = Rows(sort, self.sizes), [sort.source]
        if sort.positions.uses:
            dtype = dtypes.i32 if self.sizes.bound(extent).high < 1 << 31 else dtypes.i64
            tiles.append(
                builder.broadcast(builder.iota(extents_of(sort.source), axis, dtype), extents_of(sort.source))
            )
        is_apart = can_come_first(sort, self.stage)
        temps = self._write(rows, tiles, sides=2)
        side = sort_by_radix(rows, temps, is_apart)
        for temp, result in zip(temps, sort.results):
            result.replace_all_uses_with(self._read(rows, temp, side, result))
        erase(sort)
        self.uses_temps = True
        return True

    def _write(self, rows: Rows, tiles: Sequence[SSAValue], sides: int) -> list[SSAValue]:
        """Each tile into the first side of a new temp."""
        builder, extent, stores = Builder.before(rows.sort), extents_of(tiles[0])[rows.axis], []
        assert not isinstance(extent, Axis)
        is_apart = can_come_first(rows.sort, self.stage)
        indices = [tile.Index(builder.constant(0), builder.constant(1)), *rows.indices(builder)]
        for label, value in zip(("sorted", "order"), tiles):
            value = (
                builder.cast(value, dtypes.f16) if dtype_of(value) is dtypes.f4e2m1 else value
            )  # for tiles only
            temp = self.sizes.temp(label, dtype_of(value), [sides, rows.count, extent])
            stores.append(builder.add(tile.StoreOp(temp, indices, value)))
        temps = [store.base for store in stores]
        if is_apart and not spread_stores(stores, rows.axis, self.sizes):
            detach(stores, self.stage, axes=0)
        return temps

    def _read(self, rows: Rows, temp: SSAValue, side: int, like: SSAValue) -> SSAValue:
        builder = Builder.before(rows.sort)
        return builder.cast(rows.load(builder, temp, extents_of(like)[rows.axis], side), dtype_of(like))

    def _index_in_memory(self, before: tile.SortOp | None = None) -> None:
        """A long tile is not on the chip to be indexed, so its elements are loaded where they came from."""
        for op in list(self.stage.walk()):
            if op is before:
                break
            if not isinstance(op, tile.LoadOp) or not is_tile(op.base):
                continue
            extent = next(filter(self._is_long, extents_of(op.base)), None)
            if extent is None or (remade := made_along(op.base, extent, op)) is None:
                continue
            builder, extents, conditions = (
                Builder.before(op),
                extents_of(op.result),
                [op.mask] if op.mask else [],
            )
            for index, own in zip(op.indices, extents_of(op.base)):
                if not is_identity(index, own, extents):
                    position, length = builder.position(index, extents), self.sizes.length(builder, own)
                    conditions += [builder.map("ge", position, 0), builder.map("lt", position, length)]
            value = Reindexer(builder, extents, remade).whole(op.base, op.indices)
            is_inside = builder.all_of(conditions)
            replace(op, [builder.map("select", is_inside, value, op.value) if is_inside else value])
        remove_dead_code(self.stage)

    def _spread_stores(self) -> None:
        """One block would be slow to write a long row."""
        for store in ops_in(self.stage, tile.StoreOp):
            axis = next(
                (i for i, extent in enumerate(extents_of(store.value)) if self._is_long(extent)), None
            )
            is_alone = all(op is store or op.base is not store.base for op in ops_in(self.stage, tile.Access))
            if axis is not None and is_alone and can_come_first(store, self.stage):
                spread_stores([store], axis, self.sizes)
                remove_dead_code(self.stage)
        if not any(has_effect(op) and not isinstance(op, tile.RangeOp) for op in self.stage.body.walk()):
            erase(self.stage)
