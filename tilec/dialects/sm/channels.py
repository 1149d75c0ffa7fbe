"""Rings that operands arrive in, and the staging that results leave through."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from xdsl.dialects.builtin import IntAttr, UnitAttr, i1
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)

from tilec.dialects.kinds import IssuerSide
from tilec.dialects.sm.memory import MBARRIER_BYTES, Allocation, ChannelType, Shared, SharedType, shared_of
from tilec.dialects.syntax import EnumAttr, IntsAttr, Op, check
from tilec.dialects.tile import Access, Index
from tilec.dialects.tile.structure import stage_of
from tilec.dialects.traits import FillsSlot, Forwards, ReadsTensor, WritesTensor
from tilec.dialects.types import TensorType, TileType


@irdl_attr_definition
class IssuerSideAttr(EnumAttr[IssuerSide]):
    """What the issuer of `tcgen05` MMAs does with a ring."""

    name = "sm.issuer"


def can_be_fetched_in_parts(slot: Shared, blocks: int) -> bool:
    """Each block takes as many rows, and TMA writes from multiples of 128 bytes."""
    return len(slot.shape) == 2 and slot.shape[0] % blocks == 0 and slot.chunk_bytes // blocks % 128 == 0


@irdl_op_definition
class ChannelOp(Allocation):
    """A ring of `slots` buffers: the stages of a software pipeline.

    The planner may cut `slots` down to `least`, below which the schedule would deadlock. With `multicast`,
    each of the cluster's blocks fetches a part of a slot for all, once all have released it.
    """

    name = "sm.channel"
    slots = prop_def(IntAttr)
    least = prop_def(IntAttr)
    barriers = opt_prop_def(IntAttr)  # the offset of a `full` and an `empty` mbarrier for each slot
    issuer = opt_prop_def(IssuerSideAttr)  # whether the issuer of MMAs `takes` from it or `fills` it
    multicast = opt_prop_def(IntAttr)

    def __init__(self, slot: Shared, issuer: IssuerSide | None = None) -> None:
        properties = {
            "slots": IntAttr(1),
            "least": IntAttr(1),
            "issuer": IssuerSideAttr.of(issuer) if issuer else None,
        }
        super().__init__(properties=properties, result_types=[ChannelType(slot)])

    def verify_(self) -> None:
        slots, least = self.slots.data, self.least.data
        check(isinstance(self.result.type, ChannelType), "its result must be a channel")
        check(slots >= 1, f"slots={slots}, but a ring needs at least 1")
        check(1 <= least <= slots, f"least={least} must be from 1 to slots={slots}")
        if self.multicast:
            stage, blocks = stage_of(self), self.multicast.data
            check(stage and stage.multicast == self.multicast, f"multicast={blocks}, but not in its stage")
            check(
                can_be_fetched_in_parts(shared_of(self.result), blocks), f"a slot has no {blocks} equal parts"
            )

    @property
    def blocks(self) -> int:
        """That fill and release each slot."""
        return self.multicast.data if self.multicast else 1

    @property
    def has_sign_flags(self) -> bool:
        """A slot of signed scales has a word of shared memory beside it: see `put_scales`."""
        slot = shared_of(self.result)
        return slot.in_tensor_memory and self.issuer_side == IssuerSide.TAKES and slot.shape[0] == 2

    @property
    def signal_bytes(self) -> int:
        """At `barriers`: the mbarriers, then the notes."""
        return (2 + self.has_sign_flags) * MBARRIER_BYTES * self.slots.data

    @property
    def issuer_side(self) -> IssuerSide | None:
        return self.issuer.data if self.issuer else None

    @property
    def bytes(self) -> int:
        return self.slots.data * self.slot_bytes

    @property
    def slot_bytes(self) -> int:
        slot = shared_of(self.result)
        return -(-slot.bytes // slot.alignment) * slot.alignment


@irdl_op_definition
class OpenChannelsOp(Op):
    """Makes the channels before it usable by every thread of the block, and by the blocks that multicast."""

    name = "sm.open_channels"


@irdl_op_definition
class AcquireOp(Op):
    """Waits until the slot that is filled next is free."""

    name = "sm.acquire"
    channel = operand_def(ChannelType)

    def __init__(self, channel: SSAValue) -> None:
        super().__init__(operands=[channel])


class Im2col(NamedTuple):
    """The operands and properties of TMA's im2col mode. All but `first` are known to the host."""

    first: SSAValue
    counts: Sequence[SSAValue]
    reciprocals: Sequence[SSAValue]
    strides: Sequence[int]
    lower: Sequence[int]
    digits: int


class TmaOp(Op):
    """A transfer by TMA, of a rectangle or in the im2col mode."""

    first = opt_operand_def()
    counts = var_operand_def()
    reciprocals = var_operand_def()  # the type's largest number over each count that takes a digit
    strides = opt_prop_def(IntsAttr)
    lower = opt_prop_def(IntsAttr)
    digits = opt_prop_def(IntAttr)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    def _initialize(
        self,
        operands: Sequence[SSAValue | Sequence[SSAValue]],
        im2col: Im2col | None,
        **properties: Attribute | None,
    ) -> None:
        if im2col:
            properties["strides"], properties["lower"] = (IntsAttr(tuple(x)) for x in im2col[3:5])
            properties["digits"] = IntAttr(im2col.digits)
        super().__init__(operands=[*operands, *(im2col[:3] if im2col else [None] * 3)], properties=properties)

    @property
    def im2col(self) -> Im2col | None:
        if not (self.first and self.strides and self.lower and self.digits):
            return None
        facts = self.strides.data, self.lower.data, self.digits.data
        return Im2col(self.first, self.counts, self.reciprocals, *facts)

    def _verify_mode(self, axes: IntsAttr) -> None:
        if not (mode := self.im2col):
            check(not (self.first or self.counts or self.digits), "the im2col mode lacks an operand")
            return
        sides = {len(axes.data) - 2, len(mode.counts), len(mode.strides), len(mode.lower)}
        check(len(sides) == 1, "each axis of an image needs a count, a stride and a lower corner")
        check(1 <= mode.digits < len(axes.data), "`digits` must count some of the axes before the channels")
        check(len(mode.reciprocals) == min(mode.digits, len(mode.counts)), "each digit needs a reciprocal")


@irdl_op_definition
class FetchOp(TmaOp):
    """Has TMA fill a slot once it is free. `axes` are the tensor's, for its rows (if any) and columns.

    In the im2col mode the rows are pixels, from number `first` on, and `axes` are those of the images (-1 for
    one image), of an image, and of the channels. An image has `counts` pixels, `strides` apart from `lower`
    on. The last `digits` axes before the channels count the pixels, and there `starts` are added to them.

    Where a whole warpgroup runs it, `warp` says which of the four does the work. Where `done` holds, an
    `sm.fetch_early` has filled the slot.
    """

    name = "sm.fetch"
    channel = operand_def(ChannelType)
    tensor = operand_def(TensorType)
    starts = var_operand_def()
    done = opt_operand_def(i1)
    axes = prop_def(IntsAttr)
    warp = opt_prop_def(IntAttr)
    traits = traits_def(ReadsTensor(), FillsSlot())

    def __init__(
        self,
        channel: SSAValue,
        tensor: SSAValue,
        starts: Sequence[SSAValue],
        axes: Sequence[int],
        im2col: Im2col | None = None,
        done: SSAValue | None = None,
    ) -> None:
        self._initialize(
            [channel, tensor, starts, [done] if done else []], im2col, axes=IntsAttr(tuple(axes))
        )

    def verify_(self) -> None:
        self._verify_mode(self.axes)
        check(self.warp is None or self.warp.data in range(4), "`warp` must be one of a warpgroup's four")


@irdl_op_definition
class CopyOp(Access):
    """A role's threads fill an acquired slot by `cp.async`, as a load would. `value` is a tile of zeros."""

    name = "sm.copy"
    channel = operand_def(ChannelType)
    traits = traits_def(ReadsTensor(), FillsSlot())

    def __init__(
        self,
        channel: SSAValue,
        base: SSAValue,
        indices: Sequence[Index],
        zeros: SSAValue,
        mask: SSAValue | None,
        lengths: Sequence[SSAValue],
    ) -> None:
        self._initialize(base, indices, lengths, mask, zeros, [], own_operands=[channel])


@irdl_op_definition
class PutOp(Op):
    """A role's threads fill an acquired slot with a tile from their registers."""

    name = "sm.put"
    channel = operand_def(ChannelType)
    source = operand_def(TileType)
    traits = traits_def(FillsSlot())

    def __init__(self, channel: SSAValue, source: SSAValue) -> None:
        super().__init__(operands=[channel, source])


@irdl_op_definition
class TakeOp(Op):
    """Waits until the next slot is full, and gives it. It may be read until its `release`.

    With `peeks`, the MMA that reads the slot also tests the next one, to spare its take the wait.
    """

    name = "sm.take"
    channel = operand_def(ChannelType)
    peeks = opt_prop_def(UnitAttr)
    result = result_def(SharedType)
    traits = traits_def(Forwards())

    def __init__(self, channel: SSAValue) -> None:
        super().__init__(operands=[channel], result_types=[SharedType(shared_of(channel))])

    def verify_(self) -> None:
        check(shared_of(self.result) == shared_of(self.channel), "its result is not the channel's slot")


@irdl_op_definition
class ReleaseOp(Op):
    """Frees the oldest taken slot, to be filled again. With `when`, only if that holds."""

    name = "sm.release"
    channel = operand_def(ChannelType)
    when = opt_operand_def(i1)

    def __init__(self, channel: SSAValue, when: SSAValue | None = None) -> None:
        super().__init__(operands=[channel, when])


@irdl_op_definition
class SkipOp(Op):
    """Under `ping_pong`: passes over `count` slots, which the other warpgroup takes and releases."""

    name = "sm.skip"
    channel = operand_def(ChannelType)
    count = operand_def()
    MOST: ClassVar[int] = 1 << 30

    def __init__(self, channel: SSAValue, count: SSAValue) -> None:
        super().__init__(operands=[channel, count])


@irdl_op_definition
class DrainRingOp(Op):
    """Waits until every slot is free, so that no other block of the cluster will signal the ring again."""

    name = "sm.drain_ring"
    channel = operand_def(ChannelType)

    def __init__(self, channel: SSAValue) -> None:
        super().__init__(operands=[channel])


@irdl_op_definition
class ZeroTailOp(Op):
    """Where `when` holds, zeroes a slot from `length` on along `axis`, for all consumers to see."""

    name = "sm.zero_tail"
    slot = operand_def(SharedType)
    length = operand_def()
    when = operand_def(i1)
    axis = prop_def(IntAttr)

    def __init__(self, slot: SSAValue, length: SSAValue, when: SSAValue, axis: int) -> None:
        super().__init__(operands=[slot, length, when], properties={"axis": IntAttr(axis)})


@irdl_op_definition
class StagingOp(Allocation):
    """Where results wait for TMA, for the whole launch: `[warp, buffer, up to 16 rows, 128 bytes]`."""

    name = "sm.staging"

    def __init__(self, shared: Shared) -> None:
        super().__init__(result_types=[SharedType(shared)])


@irdl_op_definition
class StoreAsyncOp(TmaOp):
    """Stores an accumulator through `staging` and TMA. Each warp sends its own rows, so none waits.

    `axes` are the tensor's, the contiguous one last. If `transposed`, the accumulator's rows run along that
    one, and the four warps of a warpgroup send their 64 together, unless each is to do so `alone`.
    The im2col mode is as for `sm.fetch`. If it `adds`, TMA adds f32 to the tensor atomically.
    """

    name = "sm.store_async"
    value = operand_def(TileType)
    staging = operand_def(SharedType)
    tensor = operand_def(TensorType)
    starts = var_operand_def()
    axes = prop_def(IntsAttr)
    paced = opt_prop_def(UnitAttr)  # each chunk is worked out only once the one before is on its way
    transposed = opt_prop_def(UnitAttr)
    alone = opt_prop_def(UnitAttr)
    adds = opt_prop_def(UnitAttr)
    traits = traits_def(WritesTensor())

    def __init__(
        self,
        value: SSAValue,
        staging: SSAValue,
        tensor: SSAValue,
        starts: Sequence[SSAValue],
        axes: Sequence[int],
        im2col: Im2col | None = None,
        transposed: bool = False,
    ) -> None:
        properties = {"axes": IntsAttr(tuple(axes)), "transposed": UnitAttr() if transposed else None}
        self._initialize([value, staging, tensor, starts], im2col, **properties)

    def verify_(self) -> None:
        self._verify_mode(self.axes)

    @property
    def team_warps(self) -> int:
        """That send their rows together."""
        return 4 if self.transposed and not self.alone else 1


@irdl_op_definition
class DrainStoresOp(Op):
    """Waits until TMA has read `staging`, which dies with the block."""

    name = "sm.drain_stores"
    staging = operand_def(SharedType)

    def __init__(self, staging: SSAValue) -> None:
        super().__init__(operands=[staging])
