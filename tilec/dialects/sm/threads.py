"""A block's threads: warp specialisation, barriers, ping-pong and shuffles."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import IntAttr, StringAttr, i1, i64
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.traits import NoTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from tilec.dialects.kinds import Query, ReduceKind, Role, Turn
from tilec.dialects.layout import WARP, WARPGROUP
from tilec.dialects.syntax import EnumAttr, Op, check, check_kind
from tilec.dialects.tile.structure import StageOp, stage_of
from tilec.dialects.traits import Forwards
from tilec.dialects.types import TileType
from tilec.hardware.targets import MOST_THREADS, REGISTERS

# The attribute of an `scf.if` that is seldom taken, and otherwise only yields. A hint for the code's order.
RARE = "rare"
UNROLLED = "unrolled"  # that of an `scf.for` of constant bounds, whose body is written out for each trip


@irdl_attr_definition
class QueryAttr(EnumAttr[Query]):
    """What an `sm.query` asks for."""

    name = "sm.query"


@irdl_attr_definition
class RoleAttr(EnumAttr[Role]):
    """What the warps of an `sm.role` specialise in."""

    name = "sm.role"


@irdl_attr_definition
class TurnAttr(EnumAttr[Turn]):
    """The step of ping-pong that an `sm.turn` is."""

    name = "sm.turn"


@irdl_op_definition
class QueryOp(Op):
    """This `block`'s number, how many `blocks` there are, or on the host the GPU's `multiprocessors`.

    A cluster counts as one large block. Where its blocks have tiles of their own, `rank` tells them apart.
    """

    name = "sm.query"
    what = prop_def(QueryAttr)
    result = result_def(i64)
    traits = traits_def(Pure())

    def __init__(self, what: Query) -> None:
        super().__init__(properties={"what": QueryAttr.of(what)}, result_types=[i64])


@irdl_op_definition
class RoleOp(Op):
    """Warp specialisation: its body runs on `threads` of the block's threads, beside the other roles.

    A `producer` fills rings, an `issuer` starts `tcgen05` MMAs, and the `consumer` holds the tiles.
    """

    name = "sm.role"
    kind = prop_def(RoleAttr)
    threads = prop_def(IntAttr)
    registers = opt_prop_def(IntAttr)  # for each thread, where the roles trade them by `setmaxnreg`
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, kind: Role, threads: int, registers: int | None) -> None:
        traded = None if registers is None else IntAttr(registers)
        properties = {"kind": RoleAttr.of(kind), "threads": IntAttr(threads), "registers": traded}
        super().__init__(properties=properties, regions=[Region(Block())])

    def verify_(self) -> None:
        stage, threads = self.parent_op(), self.threads.data
        if not isinstance(stage, StageOp) or stage.warps is None:
            raise VerifyException("a role belongs directly in a stage that has its `warps`")
        check(threads > 0 and threads % WARP == 0, f"threads={threads} is no whole number of warps")
        if self.registers is not None:
            count = self.registers.data
            check(count in range(24, 257, 8), f"registers={count}: setmaxnreg takes 24 to 256, in steps of 8")
        roles = [op for op in stage.body.ops if isinstance(op, RoleOp)]
        check(sum(op.kind == self.kind for op in roles) == 1, f"the stage has more than one {self.kind.data}")
        check((self is roles[-1]) == (self.kind.data is Role.CONSUMER), "the consumer must be the last role")
        if self is roles[-1]:
            fits = threads == stage.warp_count * WARP or self.is_ping_pong
            check(fits, f"threads={threads}, but warps={stage.warp_count}")
            check(sum(op.threads.data for op in roles) <= MOST_THREADS, "the roles have over 1024 threads")
            _check_register_trade(roles, stage.bundle_size)

    @property
    def is_ping_pong(self) -> bool:
        """Whether two warpgroups each run the body for themselves, on alternate tiles."""
        stage = stage_of(self)
        is_double = self.kind.data is Role.CONSUMER and self.threads.data == 2 * WARPGROUP
        return is_double and stage is not None and stage.ping_pong is not None


def _check_register_trade(roles: Sequence[RoleOp], blocks: int) -> None:
    """By `setmaxnreg`: the other roles share one warpgroup, which gives registers up to the consumers."""
    counts = [op.registers.data for op in roles if op.registers is not None]
    if not counts:
        return
    check(len(counts) == len(roles), "either every role has `registers`, or none")
    *helpers, consumers = (op.threads.data * blocks for op in roles)
    check(sum(helpers) == WARPGROUP and consumers % WARPGROUP == 0, "only whole warpgroups trade registers")
    check(len(set(counts[:-1])) == 1, "roles that share a warpgroup must have equal `registers`")
    check(counts[0] <= counts[-1], "the consumer has fewer registers than the other roles")
    total = WARPGROUP * counts[0] + consumers * counts[-1]
    check(total <= REGISTERS, f"the roles need {total} registers, but there are {REGISTERS}")


@irdl_op_definition
class AwaitLaunchOp(Op):
    """Waits for the launch before, whose end this one's start may overlap. No tensor is touched earlier."""

    name = "sm.await_launch"


@irdl_op_definition
class ExitUnlessOp(Op):
    """Ends a block, or a role of it, at its start. All the block's threads agree on `condition`."""

    name = "sm.exit_unless"
    condition = operand_def(i1)

    def __init__(self, condition: SSAValue) -> None:
        super().__init__(operands=[condition])


@irdl_op_definition
class AwaitClusterOp(Op):
    """Waits until every block of the cluster has started. None of them is written to, or met, earlier."""

    name = "sm.await_cluster"


@irdl_op_definition
class BarrierOp(Op):
    """All consumer threads that share a tile meet, and see each other's earlier accesses."""

    name = "sm.barrier"


@irdl_op_definition
class ProxyFenceOp(Op):
    """Orders the writes to shared memory that this thread has made or seen before `wgmma`'s reads."""

    name = "sm.proxy_fence"


@irdl_op_definition
class TurnOp(Op):
    """Ping-pong of two consumer warpgroups: after one `start`, each may `take` the turn, then `pass` it."""

    name = "sm.turn"
    action = prop_def(TurnAttr)

    def __init__(self, action: Turn) -> None:
        super().__init__(properties={"action": TurnAttr.of(action)})

    def verify_(self) -> None:
        stage = stage_of(self)
        has_two = stage and (stage.warps == IntAttr(8) or stage.ping_pong)
        check(has_two, "ping-pong needs a stage of two warpgroups: warps=8, or `ping_pong`")


@irdl_op_definition
class OwnsTileOp(Op):
    """Under `ping_pong`: true in one warpgroup, and the next time in the other. The first begins."""

    name = "sm.owns_tile"
    result = result_def(i1)

    def __init__(self) -> None:
        super().__init__(result_types=[i1])


@irdl_op_definition
class ConvertOp(Op):
    """The same tile in another layout."""

    name = "sm.convert"
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure(), Forwards())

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

    def verify_(self) -> None:
        check_kind(self.kind, ReduceKind)


@irdl_op_definition
class AnyInWarpOp(Op):
    """Whether any element that this warp holds is true. Warps may differ, so no barrier may depend on it."""

    name = "sm.any_in_warp"
    source = operand_def(TileType)
    result = result_def(i1)
    traits = traits_def(Pure())

    def __init__(self, source: SSAValue) -> None:
        super().__init__(operands=[source], result_types=[i1])


class WarpTranspose(Op):
    """A `convert` that stays within each warp."""

    source = operand_def(TileType)
    axis = prop_def(IntAttr)
    result = result_def(TileType)
    traits = traits_def(Pure(), Forwards())

    def __init__(self, source: SSAValue, axis: int, type: Attribute) -> None:
        super().__init__(operands=[source], properties={"axis": IntAttr(axis)}, result_types=[type])


@irdl_op_definition
class TransposeQuadsOp(WarpTranspose):
    """A `convert` by shuffles, to or from `Layout.quads_transposed(axis)`."""

    name = "sm.transpose_quads"


@irdl_op_definition
class TransposeSquaresOp(WarpTranspose):
    """A `convert` of 16-bit elements by `movmatrix`, to `Layout.squares_transposed(axis)`."""

    name = "sm.transpose_squares"
