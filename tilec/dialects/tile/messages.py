"""What speaks to the user: requirements, assertions and printing."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import StringAttr, i1
from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    prop_def,
    var_operand_def,
)

from tilec.dialects.syntax import IntsAttr, Op
from tilec.dialects.types import (
    TensorType,
    dtype_of,
    extents_of,
)


class _Condition(Op):
    condition = operand_def(i1)
    message = prop_def(StringAttr)

    def __init__(self, condition: SSAValue, message: str) -> None:
        super().__init__(operands=[condition], properties={"message": StringAttr(message)})


@irdl_op_definition
class RequireOp(_Condition):
    """Outside stages: the call is refused, before any stage runs, unless the condition holds."""

    name = "tile.require"


@irdl_op_definition
class AssertOp(_Condition):
    """Fails the call with `message` unless the condition holds. `specialize` drops it if checks are off."""

    name = "tile.assert"


@irdl_op_definition
class PrintOp(Op):
    """Prints `format`, a `str.format` string with one `{}` for each value."""

    name = "tile.print"
    values = var_operand_def()
    format = prop_def(StringAttr)

    def __init__(self, format: str, values: Sequence[SSAValue]) -> None:
        super().__init__(operands=[values], properties={"format": StringAttr(format)})


@irdl_op_definition
class MessageOp(Op):
    """From `lower-messages`: tells the host how to read the next message of a report, counting from 0."""

    name = "tile.message"
    report = operand_def(TensorType)
    text = prop_def(StringAttr)
    types = prop_def(StringAttr)  # of the printed values' elements, with spaces between
    ranks = prop_def(IntsAttr)

    def __init__(self, report: SSAValue, text: str, values: Sequence[SSAValue]) -> None:
        types = StringAttr(" ".join(dtype_of(value).name for value in values))
        ranks = IntsAttr(tuple(len(extents_of(value)) for value in values))
        super().__init__(
            operands=[report], properties={"text": StringAttr(text), "types": types, "ranks": ranks}
        )
