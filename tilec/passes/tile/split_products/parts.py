"""The stages that split tensors of f32 into three of bf16, and the test of whether those may stand for them.

Each part is the rounded rest of those before it. The products of parts are as good as FMAs if

- no element but 0 is below 2⁻¹⁰³, where its last part could be subnormal;
- none reaches 2¹²⁷, where its first could round to infinity. Infinities and NaN fail here too;
- no term but 0 can be below 2⁻¹⁰², where a tensor core may flush what still counts;
- no term can reach 2⁹⁶. No sum of parts overflows then, which could give NaN in place of an infinity.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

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
from tilec.dialects.types import Tensor, TensorType, tensor_of, value_type
from tilec.dtypes import DType
from tilec.passes.rewriting import erase, maker
from tilec.passes.tile.strip_mining import AxisNames

_BIAS, _FRACTION_BITS = 127, 23
_ELEMENT_EXPONENTS, _TERM_EXPONENTS = (-103, 126), (-102, 94)  # a term's is the sum of its factors'


class Parts(NamedTuple):
    temps: list[SSAValue]  # largest first
    order: list[int]  # for each of their axes, the tensor's; its contiguous one comes last


class Splitter:
    """Declares the temps at once. `run` adds the stages that fill them."""

    def __init__(self, stage: tile.StageOp, tensors: Sequence[SSAValue]) -> None:
        self.stage, self.kernel = stage, tile.kernel_of(stage)
        self.bounds, self.symbols = Bounds(self.kernel), tile.symbols_of(self.kernel)
        elements = sum((math.prod(tensor_of(x).shape, start=Size.of(1)) for x in tensors), Size.of(0))
        # 1 or 0. A class of sizes may have no end, and workspace must.
        self.has_room = Size.call(
            "min", Size.call("floordiv", Size.of(tunables.MOST_SPLIT_ELEMENTS), elements), 1
        )
        if self.bounds.of_size(elements, self.symbols).high <= 2 * tunables.MOST_SPLIT_ELEMENTS:
            self.has_room = Size.of(1)
        self.parts = {tensor: self._declare(tensor) for tensor in tensors}

    def _declare(self, tensor: SSAValue) -> Parts:
        shape, unit = tensor_of(tensor).shape, tensor_of(tensor).known.unit_axis
        order = sorted(range(len(shape)), key=lambda axis: axis == unit)
        sizes = [self._kept(shape[axis]) for axis in order]
        label = f"{tensor.name_hint or 'operand'}_part"
        return Parts([self._temp(f"{label}{i}", dtypes.bf16, sizes) for i in range(PARTS)], order)

    def _kept(self, size: Size) -> Size:
        known = self.bounds.of_size(size, self.symbols)
        if self.has_room == Size.of(1) or known.high <= 2 * known.low:
            return size
        return Size.call("min", size, self.has_room * (size - 1) + 1)

    def _temp(self, label: str, dtype: DType, shape: Sequence[Size]) -> SSAValue:
        never_empty = all(self.bounds.of_size(x, self.symbols).low > 0 for x in shape)
        type = TensorType(
            Tensor(dtype, tuple(shape), TensorClass(len(shape) - 1, TEMP_ROW_ALIGNMENT, never_empty))
        )
        outermost = self.kernel.body.block.find_ancestor_op_in_block(
            self.stage
        )  # it serves a loop of launches
        assert outermost is not None
        temp = Builder.before(outermost).add(tile.TempOp(label, type)).result
        temp.name_hint = label
        return temp

    def withdraw(self) -> None:
        for temp in (x for parts in self.parts.values() for x in parts.temps):
            erase(maker(temp, tile.TempOp))

    def run(self, host: Builder, pairs: Sequence[tuple[SSAValue, SSAValue]]) -> SSAValue:
        """Gives the condition under which these pairs of tensors may be multiplied by parts."""
        # Two maxima for each tensor: of its magnitudes' bits, and of their negatives, which leave 0 out.
        ranges = host.add(tile.TempOp("ranges", _vector_of_words(2 * len(self.parts)))).result
        everywhere, body = tile.Index(host.constant(0), host.constant(1), 0), self._new_stage(host)
        body.add(tile.StoreOp(ranges, [everywhere], body.constant(0, dtypes.u32, [2 * len(self.parts)])))
        for number, tensor in enumerate(self.parts):
            self._split(self._new_stage(host), tensor, ranges, 2 * number)

        def exponent(place: int) -> SSAValue:
            word = host.add(
                tile.LoadOp(
                    ranges, _at(host, place), host.constant(0, dtypes.u32), value_type(dtypes.u32, ())
                )
            ).result
            bits = host.map("shr", host.map("not", word) if place % 2 else word, _FRACTION_BITS)
            return host.map("sub", host.cast(bits, dtypes.i32), _BIAS)

        def within(least: SSAValue, most: SSAValue, limits: tuple[int, int]) -> SSAValue:
            return host.map("and", host.map("ge", least, limits[0]), host.map("le", most, limits[1]))

        found = {tensor: (exponent(2 * i + 1), exponent(2 * i)) for i, tensor in enumerate(self.parts)}
        tests = [within(*ends, _ELEMENT_EXPONENTS) for ends in found.values()]
        for a, b in dict.fromkeys(pairs):
            least, most = (host.map("add", *ends) for ends in zip(found[a], found[b]))
            tests.append(within(least, most, _TERM_EXPONENTS))
        is_safe = host.all_of([*tests, host.map("gt", host.size(self.has_room, self.symbols), 0)])
        assert is_safe is not None
        return is_safe

    def _new_stage(self, host: Builder) -> Builder:
        return host.inside(host.add(tile.StageOp(self.stage.label.data)).body.block)

    def _split(self, body: Builder, tensor: SSAValue, ranges: SSAValue, place: int) -> None:
        (temps, order), names = self.parts[tensor], AxisNames(self.kernel)
        shape, zero, one = tensor_of(temps[0]).shape, body.constant(0), body.constant(1)
        axes, lengths = [names.new("split", 1) for _ in shape], [body.size(x, self.symbols) for x in shape]
        indices: list[tile.Index] = []
        for axis, length in zip(axes, lengths):
            body = body.inside(
                body.add(tile.GridOp(body.add(tile.CountOp(zero, length, axis)).result)).body.block
            )
            start = body.add(tile.RangeOp(zero, length, body.block.args[0], axis)).start
            indices.append(tile.Index(start, one, len(indices)))
        own = [indices[order.index(axis)] for axis in range(len(order))]
        rest = body.add(
            tile.LoadOp(tensor, own, body.constant(0, dtypes.f32), value_type(dtypes.f32, axes))
        ).result
        bits = body.map("and", body.map("bitcast", rest, dtype=dtypes.u32), (1 << 31) - 1)
        for temp in temps:
            body.add(tile.StoreOp(temp, indices, part := body.cast(rest, dtypes.bf16)))
            rest = body.map("sub", rest, body.cast(part, dtypes.f32))
        for offset, most in enumerate((bits, body.map("neg", bits))):
            for axis in reversed(range(len(axes))):
                most = body.add(tile.ReduceOp("max", most, axis)).result
            body.add(tile.AtomicOp("max", ranges, _at(body, place + offset), most))


def _vector_of_words(length: int) -> TensorType:
    return TensorType(Tensor(dtypes.u32, (Size.of(length),), TensorClass(0, TEMP_ROW_ALIGNMENT)))


def _at(builder: Builder, place: int) -> list[tile.Index]:
    return [tile.Index(builder.constant(place), builder.constant(1))]
