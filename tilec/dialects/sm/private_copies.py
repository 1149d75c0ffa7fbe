"""A block's own copies of a tensor, which take its atomics in shared memory."""

from __future__ import annotations

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def

from tilec.dialects.kinds import AtomicKind
from tilec.dialects.layout import WARP
from tilec.dialects.sm.memory import Allocation, Shared, SharedType, shared_of
from tilec.dialects.syntax import Op, check, check_kind
from tilec.dialects.tile import Access, AtomicOp, Number, identity_of
from tilec.dialects.types import TileType, dtype_of, extents_of


@irdl_op_definition
class PrivateCopiesOp(Allocation):
    """Copies of a tensor for atomics of an AtomicKind, filled with its identity.

    The last axis counts the copies. Lanes take them in turn, so with 32 each lane has a bank of its own.
    """

    name = "sm.private_copies"
    kind = prop_def(StringAttr)

    def __init__(self, kind: str, shared: Shared) -> None:
        super().__init__(properties={"kind": StringAttr(kind)}, result_types=[SharedType(shared)])

    @property
    def bytes(self) -> int:
        """With a spare element for each lane, which may take the updates that are left out."""
        return shared_of(self.result).bytes + WARP * shared_of(self.result).dtype.bytes

    @property
    def identity(self) -> Number:
        """Of a sum of floats it is -0, since -0 + 0 is 0."""
        kind, dtype = self.kind.data, shared_of(self.result).dtype
        return -0.0 if kind == "add" and dtype.is_float else identity_of(kind, dtype)

    def verify_(self) -> None:
        check_kind(self.kind, AtomicKind)
        check(WARP % shared_of(self.result).shape[-1] == 0, "the copies must divide a warp")


def copies_of(buffer: SSAValue) -> PrivateCopiesOp:
    check(isinstance(buffer.owner, PrivateCopiesOp), "its buffer must come from sm.private_copies")
    assert isinstance(buffer.owner, PrivateCopiesOp)
    return buffer.owner


@irdl_op_definition
class PrivateAtomicOp(Access):
    """A `tile.atomic` on the lane's copy of `base`, with no old values. `base` itself is left alone."""

    name = "sm.private_atomic"
    copies = operand_def(SharedType)

    def __init__(self, copies: SSAValue, like: AtomicOp) -> None:
        self._initialize(like.base, like.indices, like.lengths, like.mask, like.value, [], [copies])

    def verify_(self) -> None:
        super().verify_()
        shared = shared_of(copies_of(self.copies).result)
        is_alike = (shared.dtype, len(shared.shape) - 1) == (dtype_of(self.base), len(self.starts))
        check(is_alike, "the copies must have the tensor's type and axes")


@irdl_op_definition
class JoinCopiesOp(Op):
    """What all copies together hold at row-major `positions`, which are inside one."""

    name = "sm.join_copies"
    copies = operand_def(SharedType)
    positions = operand_def(TileType)
    result = result_def(TileType)

    def __init__(self, copies: SSAValue, positions: SSAValue, type: Attribute) -> None:
        super().__init__(operands=[copies, positions], result_types=[type])

    def verify_(self) -> None:
        check(shared_of(copies_of(self.copies).result).dtype is dtype_of(self.result), "element types differ")
        check(extents_of(self.positions) == extents_of(self.result), "the shapes differ")
