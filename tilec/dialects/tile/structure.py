"""A kernel's frame: arguments, stages, grids, ranges and temps."""

from __future__ import annotations

from typing import TypeVar

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, IntAttr, StringAttr, UnitAttr, i64
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.traits import NoTerminator, Pure

from tilec import dtypes
from tilec.dialects.decisions import HintsAttr
from tilec.dialects.syntax import Op, check
from tilec.dialects.traits import Forwards
from tilec.dialects.types import (
    Axis,
    AxisAttr,
    Extent,
    ExtentsAttr,
    TensorType,
    tensor_of,
)
from tilec.errors import CompileError
from tilec.hardware.targets import BUNDLES_IN_A_CLUSTER, MOST_CLUSTER_BLOCKS, bundles_hold_whole_tiles

_A = TypeVar("_A")
MAILBOX_ROW = 128  # the words that one block zeroes


def argument_names(kernel: func.FuncOp) -> list[str]:
    names = kernel.attributes["names"]
    assert isinstance(names, ArrayAttr)
    return [name.data for name in names.data if isinstance(name, StringAttr)]


@irdl_op_definition
class CountOp(Op):
    """How many ranges `tiles(low, high)` has."""

    name = "tile.count"
    low = operand_def(i64)
    high = operand_def(i64)
    axis = prop_def(AxisAttr)
    result = result_def(i64)
    traits = traits_def(Pure())

    def __init__(self, low: SSAValue, high: SSAValue, axis: Axis) -> None:
        super().__init__(operands=[low, high], properties={"axis": AxisAttr(axis)}, result_types=[i64])


@irdl_op_definition
class RangeOp(Op):
    """The range `number` of `tiles(low, high)`, which is never empty.

    Until it runs again, its length is the extent `axis`: so it stands before every tile of that extent,
    there is one for each axis, and it stays even when its results are unused.
    """

    name = "tile.range"
    low = operand_def(i64)
    high = operand_def(i64)
    number = operand_def(i64)
    axis = prop_def(AxisAttr)
    start = result_def(i64)
    stop = result_def(i64)

    def __init__(self, low: SSAValue, high: SSAValue, number: SSAValue, axis: Axis) -> None:
        super().__init__(
            operands=[low, high, number], properties={"axis": AxisAttr(axis)}, result_types=[i64, i64]
        )


@irdl_op_definition
class AssumeOp(Op):
    """Its integer operand, which lies in [`low`, `high`] and is a multiple of `divisor`."""

    name = "tile.assume"
    source = operand_def()
    low = prop_def(IntAttr)
    high = prop_def(IntAttr)
    divisor = prop_def(IntAttr)
    result = result_def()
    traits = traits_def(Pure(), Forwards())

    def __init__(self, source: SSAValue, low: int, high: int, divisor: int = 1) -> None:
        properties = {"low": IntAttr(low), "high": IntAttr(high), "divisor": IntAttr(divisor)}
        super().__init__(operands=[source], properties=properties, result_types=[source.type])


@irdl_op_definition
class GridOp(Op):
    """One axis of a grid: runs its body for each number below `count`, in any order.

    A stage's axes nest. Each is the last operation of the block around it, and only scalar operations,
    loads and ranges come before it there.
    """

    name = "tile.grid"
    count = operand_def(i64)
    group = opt_prop_def(IntAttr)  # from `choose-config`: so many run through the next axis together, for L2
    mirrored = opt_prop_def(UnitAttr)  # from `choose-config`: long iterations are paired with short ones
    queued = opt_prop_def(IntAttr)  # instead, the longest start first: 1 if they are the last, else -1
    clustered = opt_prop_def(UnitAttr)  # from `choose-config`: the blocks that multicast are neighbours on it
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, count: SSAValue) -> None:
        super().__init__(operands=[count], regions=[Region(Block(arg_types=[i64]))])

    def verify_(self) -> None:
        check(isinstance(self.parent_op(), GridOp | StageOp), "a grid axis belongs in a stage")
        check(self.next_op is None, "a grid axis must end its block")
        check(self.group is None or self.group.data >= 1, "`group` must be at least 1")
        if self.queued:
            check(abs(self.queued.data) == 1, "`queued` is 1 or -1")
            check(not (self.mirrored or self.clustered), "`queued` excludes `mirrored` and `clustered`")
        if self.clustered and (stage := stage_of(self)):
            check(
                stage.multicast and not self.mirrored,
                "`clustered` needs `multicast`, and excludes `mirrored`",
            )


@irdl_op_definition
class StageOp(Op):
    """One GPU launch. Its body may use the scalars and tensors defined before it."""

    name = "tile.stage"
    blocks = opt_operand_def(i64)  # how many to launch, from `schedule-grid`
    label = prop_def(StringAttr)  # the kernel whose text it came from
    hints = opt_prop_def(HintsAttr)  # from the program
    warps = opt_prop_def(IntAttr)  # that share each tile; this and the next six are from `choose-config`
    across = opt_prop_def(IntAttr)  # warps side by side on a product's columns, if more than 1
    cluster = opt_prop_def(IntAttr)  # blocks that the warps are spread over, if more than 1
    resident = opt_prop_def(IntAttr)  # blocks to a multiprocessor, where they are persistent
    occupancy = opt_prop_def(IntAttr)  # else the blocks that ptxas must leave registers for
    sizes = opt_prop_def(ExtentsAttr)  # the tile sizes of the axes that have no `size=`
    padded = opt_prop_def(ExtentsAttr)  # each extent's padded length
    split_k = opt_prop_def(IntAttr)  # blocks of a cluster that share each tile's main loop, if more than 1
    bundled = opt_prop_def(UnitAttr)  # the `resident` blocks of a split-K stage are to be launched as one
    bundle = opt_prop_def(IntAttr)  # how many are, from `bundle-blocks`. The launch's blocks are then bundles
    stream_k = opt_prop_def(UnitAttr)  # the last waves' main loops are dealt out evenly, across tiles
    multicast = opt_prop_def(IntAttr)  # blocks of a cluster, on neighbouring tiles, if more than 1
    ping_pong = opt_prop_def(UnitAttr)  # two consumer warpgroups take alternate tiles
    warp_mma = opt_prop_def(UnitAttr)  # its products are of f64, and so by `mma.sync` on any target
    stands_by = opt_prop_def(UnitAttr)  # from `split-products`: it runs only for unusual numbers
    shared_bytes = opt_prop_def(IntAttr)  # from `plan-shared-memory`
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, label: str) -> None:
        super().__init__(operands=[None], properties={"label": StringAttr(label)}, regions=[Region(Block())])

    def verify_(self) -> None:
        if self.hints and (problem := self.hints.data.problem):
            check(False, problem)
        for name in ("warps", "across", "cluster"):
            if isinstance(count := self.properties.get(name), IntAttr):
                check(count.data > 0 and count.data.bit_count() == 1, f"{name}={count.data} is no power of 2")
        if self.split_k:
            check(2 <= self.split_k.data <= MOST_CLUSTER_BLOCKS, "`split_k` is from 2 to 8")
        if self.split_k or self.stream_k:
            ways = {"split_k", "stream_k", "cluster", "multicast", "ping_pong"} & self.properties.keys()
            check(len(ways) == 1, f"{' and '.join(sorted(ways))} exclude each other")
        if self.bundle:
            has_whole_tiles = self.split_k and bundles_hold_whole_tiles(self.bundle.data, self.split_k.data)
            check(has_whole_tiles, "`split_k` must divide the blocks of two bundles")
            check(self.warps == IntAttr(4) and 2 <= self.bundle.data <= 4, "a bundle has 2 to 4 warpgroups")
        if self.multicast:
            check(
                self.multicast.data in (2, 4) and not self.cluster, "`multicast` is 2 or 4, without `cluster`"
            )
        if self.ping_pong:
            check(self.warps == IntAttr(4), "`ping_pong` gives each tile one warpgroup: warps=4")
        check(self.resident_blocks >= 1, "`resident` must be at least 1")
        for lengths in filter(None, (self.sizes, self.padded)):
            check(min(lengths.data.values(), default=1) >= 1, "a size or a padded extent must be at least 1")
        if self.warps is not None:
            check(self.warps_across <= self.warp_count, "`across` is more than `warps`")
            check(1 <= self.warp_count // self.cluster_size <= 32, "a block has from 1 to 32 warps")

    @property
    def cluster_size(self) -> int:
        return self.cluster.data if self.cluster else 1

    @property
    def multicast_size(self) -> int:
        return self.multicast.data if self.multicast else 1

    @property
    def blocks_as_one(self) -> int:
        """Those that walk the grid together, and that `sm.query` counts as one."""
        return self.cluster_size * self.multicast_size

    @property
    def blocks_in_cluster(self) -> int:
        """Of the launch, whether they share a tile or each have their own."""
        if self.bundle:
            return BUNDLES_IN_A_CLUSTER
        return self.split_k.data if self.split_k else self.blocks_as_one

    @property
    def bundle_size(self) -> int:
        return self.bundle.data if self.bundle else 1

    @property
    def resident_blocks(self) -> int:
        return self.resident.data if self.resident else 1

    @property
    def warps_across(self) -> int:
        return self.across.data if self.across else 1

    @property
    def warp_count(self) -> int:
        return configured(self.warps).data

    def padded_extent(self, extent: Extent) -> int:
        return configured(self.padded).data.get(extent, 1)


class Unconfigured(CompileError):
    """A pass needs what `choose-config` decides."""


def configured(decision: _A | None) -> _A:
    if decision is None:
        raise Unconfigured("a stage has no configuration yet", hint="run `choose-config` first")
    return decision


def kernel_of(op: Operation) -> func.FuncOp:
    parent = op.parent_op()
    assert parent is not None, "the operation is in no kernel"
    return parent if isinstance(parent, func.FuncOp) else kernel_of(parent)


def stage_of(op: Operation) -> StageOp | None:
    parent = op.parent_op()
    return parent if parent is None or isinstance(parent, StageOp) else stage_of(parent)


def symbols_of(kernel: func.FuncOp) -> dict[str, SSAValue]:
    """Each argument by name, as `specialize` has refined it."""
    symbols: dict[str, SSAValue] = {}
    for name, argument in zip(argument_names(kernel), kernel.args):
        user = argument.get_user_of_unique_use()
        symbols[name] = user.result if isinstance(user, AssumeOp) else argument
    return symbols


def stages_in(root: Operation) -> list[StageOp]:
    return [op for op in root.walk() if isinstance(op, StageOp)]


@irdl_op_definition
class TempOp(Op):
    """A tensor that lives for this call, with no contents yet.

    A `mailbox` carries u64 words between the blocks of one launch. It is zeroed where it stands. Each word is
    stored once, and a load waits until it is not 0. No other access is ordered by that.
    """

    name = "tile.temp"
    label = prop_def(StringAttr)
    mailbox = opt_prop_def(UnitAttr)
    result = result_def(TensorType)

    def __init__(self, label: str, type: TensorType, is_mailbox: bool = False) -> None:
        properties = {"label": StringAttr(label), "mailbox": UnitAttr() if is_mailbox else None}
        super().__init__(properties=properties, result_types=[type])

    def verify_(self) -> None:
        if self.mailbox:
            tensor = tensor_of(self.result)
            check(tensor.dtype is dtypes.u64 and len(tensor.shape) == 1, "a mailbox is a vector of u64")
            is_rows = all(coefficient % MAILBOX_ROW == 0 for _, coefficient in tensor.shape[0].terms)
            check(is_rows, f"a mailbox has a multiple of {MAILBOX_ROW} words")


def is_mailbox(tensor: SSAValue) -> bool:
    return isinstance(tensor.owner, TempOp) and tensor.owner.mailbox is not None
