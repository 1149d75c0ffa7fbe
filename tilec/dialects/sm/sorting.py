"""The steps of a sorting network, and the tally and the scatter of a radix pass."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import IntAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure

from tilec import dtypes
from tilec.dialects.layout import WARP, Digit
from tilec.dialects.sm.memory import Allocation, Shared, SharedType
from tilec.dialects.syntax import IntsAttr, Op, check
from tilec.dialects.tile.sorting import DIGITS
from tilec.dialects.types import TileType, dtype_of, layout_of, shape_of


@irdl_op_definition
class RenumberOp(Op):
    """Each thread keeps its `u32` elements, at the positions of another layout. New ones are all 1s."""

    name = "sm.renumber"
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, source: SSAValue, type: Attribute) -> None:
        super().__init__(operands=[source], result_types=[type])

    def verify_(self) -> None:
        old, new = layout_of(self.source), layout_of(self.result)
        check(dtype_of(self.source) is dtype_of(self.result) is dtypes.u32, "it takes and gives u32")
        check(old.thread_bits == new.thread_bits, "an element would leave its thread")
        check(all(a <= b for a, b in zip(old.local_shape, new.local_shape)), "elements would be lost")


@irdl_op_definition
class CompareExchangeOp(Op):
    """For each of `flips` in turn, positions `i` and `i ^ flip` along `axis` meet; the lower gets the lesser.

    An element is one `u32` from each of `words`, most significant first. Pairs stay within a warp.
    """

    name = "sm.compare_exchange"
    words = var_operand_def(TileType)
    axis = prop_def(IntAttr)
    flips = prop_def(IntsAttr)
    outputs = var_result_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, words: Sequence[SSAValue], axis: int, flips: Sequence[int]) -> None:
        super().__init__(
            operands=[words],
            properties={"axis": IntAttr(axis), "flips": IntsAttr(tuple(flips))},
            result_types=[[word.type for word in words]],
        )

    def verify_(self) -> None:
        types = {x.type for x in (*self.words, *self.outputs)}
        check(len(types) == 1 and dtype_of(self.words[0]) is dtypes.u32, "its words must be alike, and u32")
        layout, axis = layout_of(self.words[0]), self.axis.data
        check(layout.run_length(axis) == layout.local_shape[axis], "a thread's positions must be one run")
        check(all(0 < flip < layout.shape[axis] for flip in self.flips.data), "a flip is out of range")
        check(all(self.thread_flip(flip) < WARP for flip in self.flips.data), "a pair spans two warps")

    def thread_flip(self, flip: int) -> int:
        """The bits in which the ids of a pair's threads differ."""
        digits = layout_of(self.words[0]).thread_digits(self.axis.data)
        return sum(flip // weight % digit.size * digit.stride for digit, weight in digits)


@irdl_op_definition
class CountersOp(Allocation):
    """A counter for each warp and each digit, which only `sm.warp_tally` touches."""

    name = "sm.counters"
    traits = traits_def(Pure())

    def __init__(self, warps: int) -> None:
        super().__init__(result_types=[SharedType(Shared(dtypes.i32, (warps, DIGITS)))])


@irdl_op_definition
class WarpTallyOp(Op):
    """`tile.tally`, where each row is in one warp. For `earlier`, its lanes take the digits in turn."""

    name = "sm.warp_tally"
    digits = operand_def(TileType)
    counters = operand_def(SharedType)
    counts = result_def(TileType)
    earlier = result_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, digits: SSAValue, counters: SSAValue, counts: Attribute) -> None:
        super().__init__(operands=[digits, counters], result_types=[counts, digits.type])

    def verify_(self) -> None:
        lanes, layout = Digit(WARP, 1), layout_of(self.digits)
        check([digit for digit, _ in layout.thread_digits(1)] == [lanes], "each row must fill one warp")
        check(layout.run_length(1) == 1 or not self.earlier.uses, "lanes must take the digits in turn")
        counts = layout.with_axis(1, [Digit(DIGITS // WARP), lanes])
        check(layout_of(self.counts) == counts, f'the counts must have the layout "{counts}"')


@irdl_op_definition
class ScatterOp(Allocation):
    """`to_shared` for a vector, each of whose elements goes to its entry of `places`."""

    name = "sm.scatter"
    source = operand_def(TileType)
    places = operand_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, source: SSAValue, places: SSAValue) -> None:
        buffer = SharedType(Shared(dtype_of(source), shape_of(source)))
        super().__init__(operands=[source, places], result_types=[buffer])

    def verify_(self) -> None:
        layout = layout_of(self.source)
        check(len(layout.axes) == 1 and layout_of(self.places) == layout, "it takes vectors of one layout")
