"""Where a tensor's elements are, and hints that they will be wanted."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import IntAttr, i64
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def, traits_def
from xdsl.traits import Pure

from tilec.dialects.syntax import Op
from tilec.dialects.tile import Access, Index
from tilec.dialects.types import TensorType


@irdl_op_definition
class StrideOp(Op):
    """How many elements apart a tensor's neighbours along `axis` are."""

    name = "sm.stride"
    tensor = operand_def(TensorType)
    axis = prop_def(IntAttr)
    result = result_def(i64)
    traits = traits_def(Pure())

    def __init__(self, tensor: SSAValue, axis: int) -> None:
        super().__init__(operands=[tensor], properties={"axis": IntAttr(axis)}, result_types=[i64])


@irdl_op_definition
class AddressOp(Op):
    """A tensor's address, counted in elements."""

    name = "sm.address"
    tensor = operand_def(TensorType)
    result = result_def(i64)
    traits = traits_def(Pure())

    def __init__(self, tensor: SSAValue) -> None:
        super().__init__(operands=[tensor], result_types=[i64])


@irdl_op_definition
class PrefetchOp(Access):
    """Asks L2 for the line of every `vector`-th element. `value` only has the shape and the layout."""

    name = "sm.prefetch"

    def __init__(
        self,
        base: SSAValue,
        indices: Sequence[Index],
        like: SSAValue,
        mask: SSAValue | None,
        lengths: Sequence[SSAValue],
        vector: int,
    ) -> None:
        self._initialize(base, indices, lengths, mask, like, [], vector=IntAttr(vector))
