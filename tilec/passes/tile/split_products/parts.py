"""An f32 as three of bf16, and the stages that split whole tensors so."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.plan import TEMP_ROW_ALIGNMENT
from tilec.abi.sizes import Size
from tilec.abi.variant import TensorClass
from tilec.analysis.bounds import Bounds
from tilec.cost import tunables
from tilec.cost.split_products import PARTS
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, Tensor, TensorType, extents_of, tensor_of, value_type
from tilec.dtypes import DType
from tilec.passes.rewriting import erase, maker
from tilec.passes.tile.split_products.ranges import Ranges
from tilec.passes.tile.strip_mining import AxisNames


def parts_of(builder: Builder, rest: SSAValue) -> list[SSAValue]:
    """Largest first. Each is the rounded rest of those before it."""
    parts = [builder.cast(rest, dtypes.bf16)]
    while len(parts) < PARTS:
        rest = builder.map("sub", rest, builder.cast(parts[-1], dtypes.f32))
        parts.append(builder.cast(rest, dtypes.bf16))
    return parts


def _order_of(tensor: SSAValue) -> list[int]:
    """For each axis of its parts, the tensor's. The contiguous one comes last."""
    known = tensor_of(tensor)
    return sorted(range(len(known.shape)), key=lambda axis: axis == known.known.unit_axis)


class SplitTensors:
    """Declares the temps at once. `fill` adds the stages that write them."""

    def __init__(self, stage: tile.StageOp, tensors: Sequence[SSAValue]) -> None:
        self.stage, self.kernel, self._temps = stage, tile.kernel_of(stage), list[SSAValue]()
        self.bounds, self.symbols = Bounds(self.kernel), tile.symbols_of(self.kernel)
        elements = sum((math.prod(tensor_of(x).shape, start=Size.of(1)) for x in tensors), Size.of(0))
        self._has_room = Size.of(1)  # or 0: a class of sizes may have no end, and workspace must
        if self.bounds.of_size(elements, self.symbols).high > 2 * tunables.MOST_SPLIT_ELEMENTS:
            times = Size.call("floordiv", Size.of(tunables.MOST_SPLIT_ELEMENTS), elements)
            self._has_room = Size.call("min", times, 1)
        self._parts = {tensor: self._declare(tensor) for tensor in tensors}
        extremes = self._temp("ranges", dtypes.u32, [Size.of(2 * max(len(tensors), 1))])
        self.ranges = Ranges(tensors, extremes, self._temp("misfit", dtypes.u32, [Size.of(1)]))

    def _declare(self, tensor: SSAValue) -> list[SSAValue]:
        shape = [self._kept(tensor_of(tensor).shape[axis]) for axis in _order_of(tensor)]
        return [
            self._temp(f"{tensor.name_hint or 'operand'}_part{i}", dtypes.bf16, shape) for i in range(PARTS)
        ]

    def _kept(self, size: Size) -> Size:
        known = self.bounds.of_size(size, self.symbols)
        if self._has_room == Size.of(1) or known.high <= 2 * known.low:
            return size
        return Size.call("min", size, self._has_room * (size - 1) + 1)

    def _temp(self, label: str, dtype: DType, shape: Sequence[Size]) -> SSAValue:
        """One serves a whole loop of launches."""
        never_empty = all(self.bounds.of_size(x, self.symbols).low > 0 for x in shape)
        type = TensorType(
            Tensor(dtype, tuple(shape), TensorClass(len(shape) - 1, TEMP_ROW_ALIGNMENT, never_empty))
        )
        outermost = self.kernel.body.block.find_ancestor_op_in_block(self.stage)
        assert outermost is not None
        self._temps.append(temp := Builder.before(outermost).add(tile.TempOp(label, type)).result)
        temp.name_hint = label
        return temp

    def withdraw(self) -> None:
        """The temps that nothing uses."""
        for temp in (x for x in self._temps if not x.uses):
            erase(maker(temp, tile.TempOp))

    def load(self, builder: Builder, whole: tile.LoadOp) -> list[SSAValue]:
        """The parts of what it loads."""
        zero, type = builder.constant(0, dtypes.bf16), value_type(dtypes.bf16, extents_of(whole.result))
        indices = [whole.indices[axis] for axis in _order_of(whole.base)]
        loads = (tile.LoadOp(part, indices, zero, type, whole.mask) for part in self._parts[whole.base])
        return [builder.add(load).result for load in loads]

    def has_room(self, host: Builder) -> SSAValue:
        return host.map("gt", host.size(self._has_room, self.symbols), 0)

    def fill(self, host: Builder) -> None:
        # With an axis of its own, this stage takes no tuned choice that was meant for the product.
        extremes, axis = self.ranges.extremes, AxisNames(self.kernel).new("range", 1, None)
        body, indices = self._over(self._new_stage(host), tensor_of(extremes).shape, [axis])
        for words in (extremes, self.ranges.misfit):
            if words.uses or (words is extremes and self._parts):
                body.add(tile.StoreOp(words, indices, body.constant(0, dtypes.u32, [axis])))
        for tensor in self._parts:
            self._split(self._new_stage(host), tensor)

    def _new_stage(self, host: Builder) -> Builder:
        return host.inside(host.add(tile.StageOp(self.stage.label.data)).body.block)

    def _over(
        self, body: Builder, shape: Sequence[Size], axes: Sequence[Axis]
    ) -> tuple[Builder, list[tile.Index]]:
        """Inside a grid of tiles that cover the shape."""
        zero, one, lengths = body.constant(0), body.constant(1), [body.size(x, self.symbols) for x in shape]
        indices: list[tile.Index] = []
        for axis, length in zip(axes, lengths):
            count = body.add(tile.CountOp(zero, length, axis)).result
            body = body.inside(body.add(tile.GridOp(count)).body.block)
            start = body.add(tile.RangeOp(zero, length, body.block.args[0], axis)).start
            indices.append(tile.Index(start, one, len(indices)))
        return body, indices

    def _split(self, body: Builder, tensor: SSAValue) -> None:
        temps, names, order = self._parts[tensor], AxisNames(self.kernel), _order_of(tensor)
        shape = tensor_of(temps[0]).shape
        longest = [self.bounds.of_size(x, self.symbols).high for x in shape]
        is_outer = (
            i < len(shape) - 2 and math.prod(longest[i + 1 :]) >= tunables.TILE_ELEMENTS
            for i in range(len(shape))
        )
        axes = [names.new("split", 1, 1 if outer else None) for outer in is_outer]
        body, indices = self._over(body, shape, axes)
        own, fill = [indices[order.index(axis)] for axis in range(len(order))], body.constant(0, dtypes.f32)
        whole = body.add(tile.LoadOp(tensor, own, fill, value_type(dtypes.f32, axes))).result
        for temp, part in zip(temps, parts_of(body, whole)):
            body.add(tile.StoreOp(temp, indices, part))
        self.ranges.note(body, tensor, whole)
