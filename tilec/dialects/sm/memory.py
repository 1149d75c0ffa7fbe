"""Tiles in shared memory, and their way to and from registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import IntAttr, UnitAttr
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import Pure

from tilec.dialects.syntax import Op, check
from tilec.dialects.tile.structure import stage_of
from tilec.dialects.traits import Forwards
from tilec.dialects.types import TileType, extents_of, parse_dtype_and_extents
from tilec.dtypes import DType

MBARRIER_BYTES = 8
STAGED_COLUMNS = 64  # of an accumulator, that leave together: 128 bytes of a 16-bit result
ADDED_COLUMNS = STAGED_COLUMNS // 2  # of f32, in the same bytes
LANES, COLUMNS, COLUMN_BYTES = 128, 512, 512  # of tensor memory


@dataclass(frozen=True)
class Shared:
    """A tile in shared memory.

    With no swizzle it is row-major. Otherwise its last axis is cut into chunks of `swizzle` bytes, stored
    one whole chunk after another, and the 16-byte pieces of each row are permuted as TMA and wgmma expect.
    The last chunk may overhang the tile; what lies there means nothing.
    A ring's slots may be in tensor memory instead, where each element takes a cell of 4 bytes.
    """

    dtype: DType
    shape: tuple[int, ...]
    swizzle: int = 0
    in_tensor_memory: bool = False

    @staticmethod
    def swizzled(dtype: DType, shape: Sequence[int]) -> Shared:
        """With the widest swizzle that the shape allows."""
        width = math.gcd(shape[-1] * dtype.bytes, 128)
        return Shared(dtype, tuple(shape), width if width >= 32 and math.prod(shape[:-1]) % 8 == 0 else 0)

    @staticmethod
    def overhanging(dtype: DType, shape: Sequence[int]) -> Shared:
        """With the fewest chunks: 104 columns of 16 bits take two of 128 bytes, and 24 one of 64."""
        return Shared(dtype, tuple(shape), next((x for x in (32, 64) if x >= shape[-1] * dtype.bytes), 128))

    def narrowed_to(self, columns: int) -> Shared:
        """With chunks that end at every multiple of `columns`."""
        return Shared(
            self.dtype, self.shape, self.swizzle and math.gcd(self.swizzle, columns * self.dtype.bytes)
        )

    @property
    def bytes(self) -> int:
        if self.swizzle:
            return -(-self.shape[-1] // self.chunk_columns) * self.chunk_bytes
        return math.prod(self.shape) * (4 if self.in_tensor_memory else self.dtype.bytes)

    @property
    def alignment(self) -> int:
        if self.in_tensor_memory:
            return 16 * COLUMN_BYTES
        return 1024 if self.swizzle else 128 if self.suits_tma else 16

    @property
    def suits_tma(self) -> bool:
        """Unswizzled, only rows that are one box wide, and several only if they end on TMA's alignment."""
        has_short_rows = self.shape[-1] <= 256 and self.pitch % 16 == 0
        return bool(self.swizzle) or (has_short_rows and (self.bytes == self.pitch or self.bytes % 128 == 0))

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
            swizzle = parser.parse_integer() if parser.parse_optional_keyword("swizzle") else 0
            return Shared(dtype, shape, swizzle, parser.parse_optional_keyword("tensor_memory") is not None)

    def print_parameter(self, printer: Printer) -> None:
        place = f" swizzle {self.data.swizzle}" if self.data.swizzle else ""
        place += " tensor_memory" if self.data.in_tensor_memory else ""
        printer.print_string(f"<{self.data.dtype}{list(self.data.shape)}{place}>")


@irdl_attr_definition
class SharedType(_SharedData):
    """A tile in shared memory: `!sm.shared<bf16[128, 64] swizzle 128>`.

    It is row-major, or has the `swizzle` of so many bytes that TMA and wgmma expect. With `tensor_memory`
    it is in Blackwell's tensor memory instead.
    """

    name = "sm.shared"


@irdl_attr_definition
class ChannelType(_SharedData):
    """A ring whose slots are such tiles: `!sm.channel<bf16[128, 64] swizzle 128>`."""

    name = "sm.channel"


def shared_of(value: SSAValue) -> Shared:
    assert isinstance(value.type, _SharedData)
    return value.type.data


class Allocation(Op):
    """An operation whose result needs shared memory; `plan-shared-memory` gives it an offset."""

    offset = opt_prop_def(IntAttr)
    result = result_def()

    @property
    def bytes(self) -> int:
        return self.second_copy + shared_of(self.result).bytes

    @property
    def second_copy(self) -> int:
        """Under `ping_pong` each warpgroup has its own buffer, and this is how far apart they are. Else 0."""
        stage, shared = stage_of(self), shared_of(self.result)
        return -(-shared.bytes // shared.alignment) * shared.alignment if stage and stage.ping_pong else 0

    @property
    def start(self) -> int:
        assert self.offset is not None, "plan-shared-memory has not run"
        return self.offset.data


@irdl_op_definition
class ToSharedOp(Allocation):
    """Writes a tile from the threads' registers to a buffer of its own."""

    name = "sm.to_shared"
    source = operand_def(TileType)
    traits = traits_def(Pure(), Forwards())

    def __init__(self, source: SSAValue, shared: Shared) -> None:
        super().__init__(operands=[source], result_types=[SharedType(shared)])

    def verify_(self) -> None:
        check(extents_of(self.source) == shared_of(self.result).shape, "the shapes differ")


@irdl_op_definition
class AllGatherOp(Allocation):
    """`to_shared` for a cluster, once in a launch. Its own mbarrier spares the cluster's slow barrier."""

    name = "sm.all_gather"
    source = operand_def(TileType)
    traits = traits_def(Forwards())

    def __init__(self, source: SSAValue, shared: Shared) -> None:
        super().__init__(operands=[source], result_types=[SharedType(shared)])

    @property
    def bytes(self) -> int:
        return -(-shared_of(self.result).bytes // MBARRIER_BYTES) * MBARRIER_BYTES + MBARRIER_BYTES


@irdl_op_definition
class FromSharedOp(Op):
    """Reads a whole buffer, or gathers at `indices`: one for each axis, inside it, and they broadcast.

    With `ahead`, it reads each run of elements only when the one so many before is wanted. The buffer must
    then last until the result's last use. So it must with `by_bytes`, where each `field` that the words go
    into reads the byte that it wants.
    """

    name = "sm.from_shared"
    source = operand_def(SharedType)
    indices = var_operand_def()
    ahead = opt_prop_def(IntAttr)
    by_bytes = opt_prop_def(UnitAttr)
    result = result_def()
    traits = traits_def(Pure(), Forwards())

    def __init__(self, source: SSAValue, type: Attribute, indices: Sequence[SSAValue] = ()) -> None:
        super().__init__(operands=[source, indices], result_types=[type])
