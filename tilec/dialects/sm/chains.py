"""Launches that overlap the one before."""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, var_operand_def

from tilec.dialects.sm.channels import ChannelType, FetchOp, TmaOp
from tilec.dialects.syntax import IntsAttr, Op
from tilec.dialects.types import TensorType


@irdl_op_definition
class LaunchNextOp(Op):
    """Lets the next launch start once every block has come here. That one still waits for this one's end."""

    name = "sm.launch_next"


@irdl_op_definition
class FetchEarlyOp(TmaOp):
    """Does the work of an `sm.fetch` in a ring's first round, which needs no wait, and moves no cursor."""

    name = "sm.fetch_early"
    channel = operand_def(ChannelType)
    tensor = operand_def(TensorType)
    starts = var_operand_def()
    slot = operand_def()
    axes = prop_def(IntsAttr)

    def __init__(self, fetch: FetchOp, slot: SSAValue) -> None:
        self._initialize([fetch.channel, fetch.tensor, fetch.starts, slot], None, axes=fetch.axes)
        self.attributes.update(fetch.attributes)
