"""Matrix products (MMAs), and the waits for them."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, UnitAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure

from tilec.dialects.sm.memory import SharedType, shared_of
from tilec.dialects.syntax import IntsAttr, Op, check
from tilec.dialects.tile.elementwise import MapOp
from tilec.dialects.tile.structure import stage_of
from tilec.dialects.traits import MatrixProduct
from tilec.dialects.types import TileType, extents_of, is_tile

F64_MMA_DEPTH = 16  # the terms that a warp's lanes share out among them: one swizzled row


@irdl_op_definition
class FmaDotOp(Op):
    """`a @ b`, plus `addend`, by FMAs without tensor cores, of operands in shared memory, widened."""

    name = "sm.fma_dot"
    a = operand_def(SharedType)
    b = operand_def(SharedType)
    addend = opt_operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure(), MatrixProduct())

    def __init__(self, a: SSAValue, b: SSAValue, addend: SSAValue | None, type: Attribute) -> None:
        super().__init__(operands=[a, b, addend], result_types=[type])


class Accumulator(Op):
    """Gives the tensor cores' results to the threads, in the layout that the hardware dictates."""

    result = result_def(TileType)
    traits = traits_def(MatrixProduct())


class Mma(Accumulator):
    """`a @ b`, plus `addend`, on the tensor cores. `b` is in shared memory, `a` there or in registers.

    `contracted` says which of each one's last two axes is summed: `[1, 0]` for [m, k] and [k, n].
    """

    a = operand_def()
    b = operand_def(SharedType)
    addend = opt_operand_def(TileType)
    contracted = prop_def(IntsAttr)

    def __init__(
        self, a: SSAValue, b: SSAValue, addend: SSAValue | None, contracted: Sequence[int], type: Attribute
    ) -> None:
        properties = {"contracted": IntsAttr(tuple(contracted))}
        super().__init__(operands=[a, b, addend], properties=properties, result_types=[type])

    def verify_(self) -> None:
        check_contraction(self.a, self.b, self.contracted, extents_of(self.result))
        check(self.addend is None or self.addend.type == self.result.type, "the addend has the wrong type")


def check_contraction(a: SSAValue, b: SSAValue, contracted: IntsAttr, result: Sequence[object]) -> None:
    axes, text = contracted.data, f"contracted={list(contracted.data)}"
    check(len(axes) == 2 and set(axes) <= {0, 1}, f"{text} must be a 0 or a 1 for each operand")
    check(
        not is_tile(a) or axes[0] == 1, f"{text}, but an operand in registers is summed along its last axis"
    )
    kept, summed = [], []
    for operand, axis in zip((a, b), axes):
        shape = extents_of(operand) or shared_of(operand).shape
        check(len(shape) >= 2, "an operand has rank 2 or more")
        can_transpose = axis or shared_of(operand).dtype.bits in (16, 64)
        check(can_transpose, f"{text}, but only 16-bit types and f64 can be transposed")
        kept.append(shape[-1 - axis])
        summed.append(shape[axis - 2])
    check(summed[0] == summed[1], f"{text} sums {summed[0]} elements against {summed[1]}")
    check(list(result[-2:]) == kept, f"{text} gives {kept}, which the result is not")


@irdl_op_definition
class WarpMmaOp(Mma):
    """An MMA by `mma.sync`, with operands read through registers. Its result is ready at once."""

    name = "sm.warp_mma"


@irdl_op_definition
class WgmmaOp(Mma):
    """An MMA by `wgmma`, which only starts it: the result is pending until an `await`.

    If `banded`, it starts only the first band of rows. The maps that follow await each band as they need it,
    and start the next; an `await` of their result ends the MMA.
    """

    name = "sm.mma"
    banded = opt_prop_def(UnitAttr)

    def verify_(self) -> None:
        super().verify_()
        if (stage := stage_of(self)) and stage.warps is not None:
            check(stage.warp_count % 4 == 0, f"wgmma needs whole warpgroups, but warps={stage.warp_count}")
        # The hardware writes a pending value's registers at any time, so nothing may read or copy them.
        pending: list[SSAValue] = [self.result]
        for value in pending:
            for use in value.uses:
                user, heirs = use.operation, ()
                if isinstance(user, scf.YieldOp) and isinstance(loop := user.parent_op(), scf.ForOp):
                    heirs = loop.res[use.index], loop.body.block.args[1 + use.index]
                elif isinstance(user, MapOp) and self.banded is not None:
                    heirs = user.results
                else:
                    accumulates = isinstance(user, WgmmaOp) and user.addend is value and user.a is not value
                    check(accumulates or isinstance(user, AwaitOp), f"{user.name} uses a pending accumulator")
                pending += [heir for heir in heirs if heir not in pending]


@irdl_op_definition
class AwaitOp(Op):
    """Waits until at most the latest `pending` MMAs are unfinished, and gives `values` back."""

    name = "sm.await"
    values = var_operand_def(TileType)
    pending = prop_def(IntAttr)
    outputs = var_result_def(TileType)

    def __init__(self, values: Sequence[SSAValue], pending: int = 0) -> None:
        types = [[value.type for value in values]]
        super().__init__(operands=[values], properties={"pending": IntAttr(pending)}, result_types=types)

    def verify_(self) -> None:
        check(self.pending.data >= 0, "`pending` cannot be negative")
        check(self.operand_types == self.result_types, "its results must have the types of `values`")
