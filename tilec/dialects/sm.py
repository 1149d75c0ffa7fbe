"""The sm dialect: what one multiprocessor does. It mixes with the tile dialect, whose tiles get layouts.

A *channel* is a ring of slots in shared memory, used first in, first out: `fetch` or `copy` fills the next
free slot, `take` waits for the next full one, `release` frees the oldest taken. Each role keeps its own
place in the ring for the whole launch, so these operations move without any change to their operands.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, StringAttr, i1, i64
from xdsl.ir import Attribute, Block, Data, Dialect, Region, SSAValue, TypeAttribute
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator, Pure

from tilec.dialects.syntax import IntsAttr, Op, check
from tilec.dialects.tile import Access, Index
from tilec.dialects.types import TensorType, TileType, extents_of, parse_dtype_and_extents
from tilec.dtypes import DType

MBARRIER_BYTES = 8


@dataclass(frozen=True)
class Shared:
    """A tile in shared memory.

    With no swizzle it is row-major. Otherwise its last axis is cut into chunks of `swizzle` bytes, stored
    one whole chunk after another, and the 16-byte pieces of each row are permuted as TMA and wgmma expect.
    """

    dtype: DType
    shape: tuple[int, ...]
    swizzle: int = 0

    @staticmethod
    def swizzled(dtype: DType, shape: Sequence[int]) -> Shared:
        """With the widest swizzle that the shape allows."""
        width = math.gcd(shape[-1] * dtype.bytes, 128)
        return Shared(dtype, tuple(shape), width if width >= 32 and math.prod(shape[:-1]) % 8 == 0 else 0)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bytes

    @property
    def alignment(self) -> int:
        return 1024 if self.swizzle else 16

    @property
    def pitch(self) -> int:
        """Bytes from one row to the next."""
        return self.swizzle or self.shape[-1] * self.dtype.bytes

    @property
    def chunk_columns(self) -> int:
        return self.pitch // self.dtype.bytes

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.pitch

    def offset(self, axis: int, position: int) -> int:
        """The bytes that a position along one axis is worth, before swizzling."""
        if axis < len(self.shape) - 1:
            return position * math.prod(self.shape[axis + 1 : -1]) * self.pitch
        chunk, column = divmod(position, self.chunk_columns)
        return chunk * self.chunk_bytes + column * self.dtype.bytes


class _SharedData(Data[Shared], TypeAttribute):
    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Shared:
        with parser.in_angle_brackets():
            dtype, extents = parse_dtype_and_extents(parser)
            shape = tuple(extent for extent in extents if isinstance(extent, int))
            if not shape or shape != extents:
                parser.raise_error("shared memory has constant extents")
            return Shared(
                dtype, shape, parser.parse_integer() if parser.parse_optional_keyword("swizzle") else 0
            )

    def print_parameter(self, printer: Printer) -> None:
        swizzle = f" swizzle {self.data.swizzle}" if self.data.swizzle else ""
        printer.print_string(f"<{self.data.dtype}{list(self.data.shape)}{swizzle}>")


@irdl_attr_definition
class SharedType(_SharedData):
    name = "sm.shared"


@irdl_attr_definition
class ChannelType(_SharedData):
    """A ring of such tiles."""

    name = "sm.channel"


def shared_of(value: SSAValue) -> Shared:
    assert isinstance(value.type, _SharedData)
    return value.type.data


@irdl_op_definition
class QueryOp(Op):
    """This `block`'s number, how many `blocks` there are, or on the host the GPU's `multiprocessors`.

    A cluster counts as one large block, with a copy of its shared memory on each multiprocessor.
    """

    name = "sm.query"
    what = prop_def(StringAttr)
    result = result_def(i64)
    traits = traits_def(Pure())

    def __init__(self, what: str) -> None:
        super().__init__(properties={"what": StringAttr(what)}, result_types=[i64])


@irdl_op_definition
class RoleOp(Op):
    """Code for some of a block's threads: the `consumer` warps that hold tiles, or one `producer` thread."""

    name = "sm.role"
    kind = prop_def(StringAttr)
    threads = prop_def(IntAttr)
    registers = opt_prop_def(IntAttr)  # for each thread, where the roles trade them
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, kind: str, threads: int, registers: int | None) -> None:
        traded = None if registers is None else IntAttr(registers)
        properties = {"kind": StringAttr(kind), "threads": IntAttr(threads), "registers": traded}
        super().__init__(properties=properties, regions=[Region(Block())])


class Allocation(Op):
    """An operation whose result needs shared memory; `plan-shared-memory` gives it an offset."""

    offset = opt_prop_def(IntAttr)
    result = result_def()

    @property
    def bytes(self) -> int:
        return shared_of(self.result).bytes

    @property
    def start(self) -> int:
        assert self.offset is not None, "plan-shared-memory has not run"
        return self.offset.data


@irdl_op_definition
class ChannelOp(Allocation):
    """A ring. The planner may cut `slots` down to `least`, below which the schedule would deadlock."""

    name = "sm.channel"
    slots = prop_def(IntAttr)
    least = prop_def(IntAttr)
    barriers = opt_prop_def(IntAttr)  # the offset of a `full` and an `empty` mbarrier for each slot

    def __init__(self, slot: Shared) -> None:
        super().__init__(
            properties={"slots": IntAttr(1), "least": IntAttr(1)}, result_types=[ChannelType(slot)]
        )

    @property
    def bytes(self) -> int:
        return self.slots.data * self.slot_bytes

    @property
    def slot_bytes(self) -> int:
        slot = shared_of(self.result)
        return -(-slot.bytes // slot.alignment) * slot.alignment


@irdl_op_definition
class OpenChannelsOp(Op):
    """Makes the channels before it usable by every thread of the block."""

    name = "sm.open_channels"


@irdl_op_definition
class AwaitLaunchOp(Op):
    """Waits for the launch before, whose end this one's start may overlap. No tensor is touched earlier."""

    name = "sm.await_launch"


@irdl_op_definition
class AcquireOp(Op):
    """Waits until the slot that the next `copy` fills is free."""

    name = "sm.acquire"
    channel = operand_def(ChannelType)

    def __init__(self, channel: SSAValue) -> None:
        super().__init__(operands=[channel])


@irdl_op_definition
class FetchOp(Op):
    """Waits for a free slot and has TMA fill it. `axes` are the tensor's axes for its rows and columns."""

    name = "sm.fetch"
    channel = operand_def(ChannelType)
    tensor = operand_def(TensorType)
    starts = var_operand_def()
    axes = prop_def(IntsAttr)

    def __init__(
        self, channel: SSAValue, tensor: SSAValue, starts: Sequence[SSAValue], axes: Sequence[int]
    ) -> None:
        super().__init__(operands=[channel, tensor, starts], properties={"axes": IntsAttr(tuple(axes))})


@irdl_op_definition
class CopyOp(Access):
    """All consumers fill an acquired slot, as a load would. `value` is a tile of zeros."""

    name = "sm.copy"
    channel = operand_def(ChannelType)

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
class TakeOp(Op):
    name = "sm.take"
    channel = operand_def(ChannelType)
    result = result_def(SharedType)

    def __init__(self, channel: SSAValue) -> None:
        super().__init__(operands=[channel], result_types=[SharedType(shared_of(channel))])


@irdl_op_definition
class ReleaseOp(Op):
    name = "sm.release"
    channel = operand_def(ChannelType)
    when = opt_operand_def(i1)

    def __init__(self, channel: SSAValue, when: SSAValue | None = None) -> None:
        super().__init__(operands=[channel, when])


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
class ToSharedOp(Allocation):
    name = "sm.to_shared"
    source = operand_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, source: SSAValue, shared: Shared) -> None:
        super().__init__(operands=[source], result_types=[SharedType(shared)])

    def verify_(self) -> None:
        check(extents_of(self.source) == shared_of(self.result).shape, "the shapes differ")


@irdl_op_definition
class AllGatherOp(Allocation):
    """`to_shared` for a cluster, once in a launch. Its own mbarrier spares the cluster's slow barrier."""

    name = "sm.all_gather"
    source = operand_def(TileType)

    def __init__(self, source: SSAValue, shared: Shared) -> None:
        super().__init__(operands=[source], result_types=[SharedType(shared)])

    @property
    def bytes(self) -> int:
        return -(-shared_of(self.result).bytes // MBARRIER_BYTES) * MBARRIER_BYTES + MBARRIER_BYTES


@irdl_op_definition
class FromSharedOp(Op):
    """Reads a whole buffer, or gathers at `indices`: one for each axis, inside it, and they broadcast."""

    name = "sm.from_shared"
    source = operand_def(SharedType)
    indices = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, source: SSAValue, type: Attribute, indices: Sequence[SSAValue] = ()) -> None:
        super().__init__(operands=[source, indices], result_types=[type])


@irdl_op_definition
class ConvertOp(Op):
    """The same tile in another layout."""

    name = "sm.convert"
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, source: SSAValue, type: Attribute) -> None:
        super().__init__(operands=[source], result_types=[type])


@irdl_op_definition
class WarpReduceOp(Op):
    """Reduces `axis` over registers, and over the lanes that the result's layout no longer tells apart."""

    name = "sm.warp_reduce"
    source = operand_def(TileType)
    kind = prop_def(StringAttr)
    axis = prop_def(IntAttr)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, kind: str, source: SSAValue, axis: int, type: Attribute) -> None:
        properties = {"kind": StringAttr(kind), "axis": IntAttr(axis)}
        super().__init__(operands=[source], properties=properties, result_types=[type])


@irdl_op_definition
class FmaDotOp(Op):
    """A product on the ordinary arithmetic units, of operands in unswizzled shared memory."""

    name = "sm.fma_dot"
    a = operand_def(SharedType)
    b = operand_def(SharedType)
    addend = opt_operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def __init__(self, a: SSAValue, b: SSAValue, addend: SSAValue | None, type: Attribute) -> None:
        super().__init__(operands=[a, b, addend], result_types=[type])


class Product(Op):
    """A product on the tensor cores. `b` is in shared memory, `a` there or in registers.

    `contracted` says which of each one's last two axes is summed.
    """

    a = operand_def()
    b = operand_def(SharedType)
    addend = opt_operand_def(TileType)
    contracted = prop_def(IntsAttr)
    result = result_def(TileType)

    def __init__(
        self, a: SSAValue, b: SSAValue, addend: SSAValue | None, contracted: Sequence[int], type: Attribute
    ) -> None:
        properties = {"contracted": IntsAttr(tuple(contracted))}
        super().__init__(operands=[a, b, addend], properties=properties, result_types=[type])


@irdl_op_definition
class WarpMmaOp(Product):
    """By `mma.sync`, with operands read through registers."""

    name = "sm.warp_mma"


@irdl_op_definition
class MmaOp(Product):
    """By `wgmma`, which only starts it: the result is pending until an `await`."""

    name = "sm.mma"

    def verify_(self) -> None:
        _check_stays_pending(self.result)


def _check_stays_pending(value: SSAValue) -> None:
    """The hardware writes a pending value's registers at any time, so nothing may read or copy them."""
    for use in value.uses:
        user = use.operation
        if isinstance(user, scf.YieldOp) and isinstance(loop := user.parent_op(), scf.ForOp):
            _check_stays_pending(loop.res[use.index])
        else:
            accumulates = isinstance(user, MmaOp) and user.addend is value and user.a is not value
            check(accumulates or isinstance(user, AwaitOp), f"{user.name} uses a pending accumulator")


@irdl_op_definition
class AwaitOp(Op):
    """Waits until at most the latest `pending` products are unfinished, and gives `values` back."""

    name = "sm.await"
    values = var_operand_def(TileType)
    pending = prop_def(IntAttr)
    outputs = var_result_def(TileType)

    def __init__(self, values: Sequence[SSAValue], pending: int = 0) -> None:
        types = [[value.type for value in values]]
        super().__init__(operands=[values], properties={"pending": IntAttr(pending)}, result_types=types)


@irdl_op_definition
class TurnOp(Op):
    """Two consumer warpgroups alternate: after one `start`, each may `take` the turn and must `pass` it."""

    name = "sm.turn"
    action = prop_def(StringAttr)

    def __init__(self, action: str) -> None:
        super().__init__(properties={"action": StringAttr(action)})


@irdl_op_definition
class StagingOp(Allocation):
    """Where results wait for TMA, for the whole launch: `[warp, buffer, 16 rows, 128 bytes]`."""

    name = "sm.staging"

    def __init__(self, shared: Shared) -> None:
        super().__init__(result_types=[SharedType(shared)])


@irdl_op_definition
class StoreAsyncOp(Op):
    """Stores an accumulator through `staging` and TMA. Each warp sends its own rows, so none waits."""

    name = "sm.store_async"
    value = operand_def(TileType)
    staging = operand_def(SharedType)
    tensor = operand_def(TensorType)
    starts = var_operand_def()
    axes = prop_def(IntsAttr)

    def __init__(
        self,
        value: SSAValue,
        staging: SSAValue,
        tensor: SSAValue,
        starts: Sequence[SSAValue],
        axes: Sequence[int],
    ) -> None:
        super().__init__(
            operands=[value, staging, tensor, starts], properties={"axes": IntsAttr(tuple(axes))}
        )


@irdl_op_definition
class DrainStoresOp(Op):
    """Waits until TMA has read `staging`, which dies with the block."""

    name = "sm.drain_stores"
    staging = operand_def(SharedType)

    def __init__(self, staging: SSAValue) -> None:
        super().__init__(operands=[staging])


@irdl_op_definition
class BarrierOp(Op):
    """All consumer threads meet, and see each other's earlier accesses."""

    name = "sm.barrier"


@irdl_op_definition
class ProxyFenceOp(Op):
    """Orders the writes to shared memory that this thread has made or seen before `wgmma`'s reads."""

    name = "sm.proxy_fence"


SmDialect = Dialect(
    "sm",
    [
        *(QueryOp, RoleOp, AwaitLaunchOp, BarrierOp, ProxyFenceOp),
        *(ChannelOp, OpenChannelsOp, FetchOp, AcquireOp, CopyOp, TakeOp, ReleaseOp, ZeroTailOp),
        *(ToSharedOp, AllGatherOp, FromSharedOp, ConvertOp, WarpReduceOp),
        *(FmaDotOp, WarpMmaOp, MmaOp, AwaitOp, TurnOp, StagingOp, StoreAsyncOp, DrainStoresOp),
    ],
    [SharedType, ChannelType],
)
