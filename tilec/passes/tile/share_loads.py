"""Loads once what several taps read, and gives each thread a patch of the tile, so that its taps overlap.

    %a = tile.load %x starts(%i - 1, %j)          %a, %b = tile.window %x starts(%i, %j) offsets=[-1, 0, 0, 1]
    %b = tile.load %x starts(%i, %j + 1)    ─►    …
    tile.store %y, …                              tile.store %y, … patch=[4, 4]

A thread reads its patch and the halo round it by aligned, wide accesses; the halos of others come from L1.
Interleaved channels, as in `image[i, j, 0]` and `image[i, j, 1]`, make a window too. What the variant does
not know, such as whether pixels lie side by side, is tested as the kernel runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.accesses import VECTOR_BYTES
from tilec.analysis.bounds import Bounds
from tilec.analysis.taps import Tap, is_pointwise, offsets_of
from tilec.cost import tunables
from tilec.cost.patches import Patches
from tilec.cost.stage_model import StageModel
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.syntax import IntsAttr
from tilec.dialects.types import extents_of, tensor_of
from tilec.passes.rewriting import kernels_in, remove_dead_code


class ShareLoads(ModulePass):
    name = "share-loads"
    needs = Form.REGROUPED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            for stage in filter(is_pointwise, tile.stages_in(kernel)):
                if patches := Patches(StageModel(stage, Bounds(kernel))):
                    _record_patch(stage, patches)
                    for window in patches.windows:
                        _Window(window, patches).form()
                    remove_dead_code(stage)


def _record_patch(stage: tile.StageOp, patches: Patches) -> None:
    patch = patches.within({e: stage.padded_extent(e) for e in patches.shape}, stage.warp_count)
    for store in patches.stores:
        if extents_of(store.value) == patches.shape:
            store.patch = IntsAttr(tuple(patch.get(extent, 1) for extent in patches.shape))


def is_multiple(builder: Builder, number: SSAValue, power_of_two: int) -> SSAValue:
    return builder.map("eq", builder.map("and", number, power_of_two - 1), 0)


def pixels_are_dense(builder: Builder, base: SSAValue, vector: int) -> list[SSAValue]:
    """The conditions under which they lie side by side, in rows that start at multiples of `vector`."""
    shape, unit = tensor_of(base).shape, tensor_of(base).known.unit_axis or 0
    strides = {x: builder.add(sm.StrideOp(base, x)).result for x in range(len(shape)) if x != unit}
    adjoin = builder.map("eq", strides.pop(unit - 1), shape[unit].constant or 0)
    origins = (builder.add(sm.AddressOp(base)).result, *strides.values())
    return [adjoin, *(is_multiple(builder, x, vector) for x in origins)]


class _Window:
    def __init__(self, taps: Sequence[Tap], patches: Patches) -> None:
        loads = {tap.load for tap in taps}
        self.taps, self.model, self.lines = taps, patches.model, taps[0].lines
        self.first = next(op for op in self.model.stage.walk() if isinstance(op, tile.LoadOp) and op in loads)
        self.base, self.tensor = self.first.base, tensor_of(self.first.base)
        self.builder, symbols = Builder.before(self.first), patches.polynomials.symbols
        self.starts = [self.builder.size(line.start, symbols) for line in self.lines]
        self.limits = [self.builder.size(dimension, symbols) for dimension in self.tensor.shape]

    def form(self) -> None:
        pitch, (vector, conditions) = self._pitch(), self._runs()
        clamped = tuple(axis for axis, line in enumerate(self.lines) if line.clamped)
        offsets = list(dict.fromkeys(offsets_of(self.taps)))
        window = tile.WindowOp(
            self.base,
            self.first.value,
            self.starts,
            self.limits,
            self.builder.all_of(conditions),
            [self.first.result.type] * len(offsets),
            axes=IntsAttr(tuple(line.axis for line in self.lines)),
            steps=IntsAttr(tuple(line.step for line in self.lines)),
            offsets=IntsAttr(tuple(x for own in offsets for x in own)),
            clamped=IntsAttr(clamped) if clamped else None,
            pitch=IntAttr(pitch) if pitch else None,
            vector=IntAttr(vector),
        )
        self.builder.add(window)
        for tap, own in zip(self.taps, offsets_of(self.taps)):
            tap.load.result.replace_all_uses_with(window.taps[offsets.index(own)])

    def _pitch(self) -> int | None:
        """The channels of a pixel, if the taps pick among a few, and alignment allows no wide access."""
        known = self.tensor.known
        if not (unit := known.unit_axis) or known.alignment >= tunables.SKEWED_BELOW_BYTES:
            return None
        channels, pixels, count = self.lines[unit], self.lines[unit - 1], self.tensor.shape[unit].constant
        if not count or count > tunables.FARTHEST_TAP or channels.axis >= 0 or channels.start.constant != 0:
            return None
        are_inside = all(0 <= own[unit] < count for own in offsets_of(self.taps))
        return count if are_inside and pixels.axis >= 0 else None

    def _runs(self) -> tuple[int, list[SSAValue]]:
        """The longest that can move together, and the conditions for that."""
        builder, known, pitch = self.builder, self.tensor.known, self._pitch()
        if known.unit_axis is None:
            return 1, []
        vector = max(1, (VECTOR_BYTES if pitch else known.alignment) // self.tensor.dtype.bytes)
        axis = known.unit_axis - bool(pitch)
        conditions = pixels_are_dense(builder, self.base, vector) if pitch else []
        line, row = self.lines[axis], builder.map("mul", self.limits[axis], pitch or 1)
        whole = math.gcd(vector, self.model.bounds(row).divisor)
        if line.axis < 0:
            return whole, []
        if vector == 1 or (whole == vector and not line.clamped):
            return vector, conditions
        is_inside = self._is_far_from_the_ends(axis, vector)
        is_even = (
            is_inside if line.clamped else builder.map("or", is_inside, is_multiple(builder, row, vector))
        )
        return vector, [*conditions, is_even]

    def _is_far_from_the_ends(self, axis: int, vector: int) -> SSAValue:
        """No run straddles the start of a row, so that end matters only to clamped positions."""
        builder, line, offsets = self.builder, self.lines[axis], [own[axis] for own in offsets_of(self.taps)]
        places = self.model.stage.padded_extent(extents_of(self.first.result)[line.axis])
        reach = line.step * (places - 1) + max(offsets) + vector
        is_before = builder.map("le", self.starts[axis], builder.map("sub", self.limits[axis], reach))
        if not line.clamped:
            return is_before
        return builder.map("and", is_before, builder.map("ge", self.starts[axis], -min(offsets)))
