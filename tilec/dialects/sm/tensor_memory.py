"""Blackwell's `tcgen05` MMAs: one thread, the *issuer*, starts them, and their sums stay in tensor memory.

They see nothing but channels: operands arrive in rings that the issuer takes from, and sums leave through a
ring that it fills. So the issuer can be a role of its own.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import IntAttr, i1
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, traits_def, var_operand_def

from tilec import dtypes
from tilec.dialects.kinds import IssuerSide
from tilec.dialects.sm.channels import AcquireOp, ChannelOp, ReleaseOp, TakeOp
from tilec.dialects.sm.memory import Allocation, ChannelType, Shared, SharedType, shared_of
from tilec.dialects.sm.products import Accumulator, check_contraction
from tilec.dialects.syntax import IntsAttr, Op, check
from tilec.dialects.traits import FillsSlot
from tilec.dialects.types import TileType, value_type


@irdl_op_definition
class TensorMemoryOp(Allocation):
    """Allocates `columns` of tensor memory. In shared memory it has an mbarrier, then the claim's address."""

    name = "sm.tensor_memory"
    columns = opt_prop_def(IntAttr)

    def __init__(self) -> None:
        super().__init__(result_types=[SharedType(Shared(dtypes.u64, (2,)))])


@irdl_op_definition
class TensorMmaOp(Op):
    """Starts `a @ b` into the acquired slot of `sums`, or on top of it where `adds` holds.

    `contracted` is as for any MMA. `scales` are none, or one slot of tensor memory for each operand.
    """

    name = "sm.tensor_mma"
    sums = operand_def(ChannelType)
    a = operand_def(SharedType)
    b = operand_def(SharedType)
    adds = operand_def(i1)
    scales = var_operand_def(SharedType)
    contracted = prop_def(IntsAttr)

    def __init__(
        self,
        sums: SSAValue,
        a: SSAValue,
        b: SSAValue,
        adds: SSAValue,
        contracted: Sequence[int],
        scales: Sequence[SSAValue] = (),
    ) -> None:
        properties = {"contracted": IntsAttr(tuple(contracted))}
        super().__init__(operands=[sums, a, b, adds, scales], properties=properties)

    def verify_(self) -> None:
        check(all(shared_of(x).in_tensor_memory for x in (self.sums, *self.scales)), "needs tensor memory")
        check_contraction(self.a, self.b, self.contracted, shared_of(self.sums).shape)


@irdl_op_definition
class PutScalesOp(Op):
    """The consumers fill an acquired slot of tensor memory with a tile of [rows, scales in a row].

    The tensor cores take scales to have no sign. So a slot for a type that has one is [2, rows, scales]: the
    positive scales, then the negative ones' magnitudes. The slot's *note* says if there are any of those.
    """

    name = "sm.put_scales"
    channel = operand_def(ChannelType)
    source = operand_def(TileType)
    traits = traits_def(FillsSlot())

    def __init__(self, channel: SSAValue, source: SSAValue) -> None:
        super().__init__(operands=[channel, source])


@irdl_op_definition
class PublishOp(Op):
    """The acquired slot becomes full once the issuer's MMAs so far have finished."""

    name = "sm.publish"
    channel = operand_def(ChannelType)

    def __init__(self, channel: SSAValue) -> None:
        super().__init__(operands=[channel])


@irdl_op_definition
class ReadSumsOp(Accumulator):
    """Reads the accumulator in a taken slot of tensor memory into the consumers' registers."""

    name = "sm.read_sums"
    slot = operand_def(SharedType)

    def __init__(self, slot: SSAValue) -> None:
        super().__init__(
            operands=[slot], result_types=[value_type(shared_of(slot).dtype, shared_of(slot).shape)]
        )


class _OnClaim(Op):
    claim = operand_def(SharedType)

    def __init__(self, claim: SSAValue) -> None:
        super().__init__(operands=[claim])


@irdl_op_definition
class FinishProductsOp(_OnClaim):
    """The issuer waits for its last signals, which must not outlive the block's shared memory."""

    name = "sm.finish_products"


@irdl_op_definition
class FreeTensorMemoryOp(_OnClaim):
    """Gives the block's tensor memory back, which it must do before it ends."""

    name = "sm.free_tensor_memory"


def is_the_issuers(op: Operation) -> bool:
    if isinstance(op, TakeOp | ReleaseOp | AcquireOp) and isinstance(ring := op.channel.owner, ChannelOp):
        return ring.issuer_side == (IssuerSide.FILLS if isinstance(op, AcquireOp) else IssuerSide.TAKES)
    return isinstance(op, TensorMmaOp | PublishOp | FinishProductsOp)
