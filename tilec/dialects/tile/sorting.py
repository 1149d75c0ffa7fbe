"""The steps of a radix sort within one tile. Only passes make them."""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, result_def, traits_def
from xdsl.traits import Pure

from tilec import dtypes
from tilec.dialects.layout import WARP
from tilec.dialects.syntax import Op, check
from tilec.dialects.types import TileType, dtype_of, extents_of, value_type

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS


@irdl_op_definition
class TallyOp(Op):
    """For each row of `digits`, which are below 256: how many it has of each, and the equals before each."""

    name = "tile.tally"
    digits = operand_def(TileType)
    counts = result_def(TileType)
    earlier = result_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, digits: SSAValue) -> None:
        counts = value_type(dtypes.i32, [extents_of(digits)[0], DIGITS])
        super().__init__(operands=[digits], result_types=[counts, digits.type])

    def verify_(self) -> None:
        shape = extents_of(self.digits)
        is_round = len(shape) == 2 and all(isinstance(e, int) and e.bit_count() == 1 for e in shape)
        check(is_round and shape[1] not in range(WARP), "it takes 2ⁱ rows of 2ʲ digits, at least 32")
        check(all(dtype_of(x) is dtypes.i32 for x in (self.digits, *self.results)), "all its tiles are i32")
        check(
            (extents_of(self.counts), extents_of(self.earlier)) == ((shape[0], DIGITS), shape),
            "a result has the wrong extents",
        )


@irdl_op_definition
class PermuteOp(Op):
    """A vector with each element of `source` at its entry of `places`, which names every place once."""

    name = "tile.permute"
    source = operand_def(TileType)
    places = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, source: SSAValue, places: SSAValue) -> None:
        super().__init__(operands=[source, places], result_types=[source.type])

    def verify_(self) -> None:
        shapes = {extents_of(x) for x in (*self.operands, self.result)}
        check(len(shapes) == 1 == len(extents_of(self.source)), "it takes and gives vectors of one length")
        check(dtype_of(self.places) is dtypes.i32, "the places must be i32")
