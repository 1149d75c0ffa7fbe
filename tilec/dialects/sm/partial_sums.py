"""Adding up the accumulators of blocks that have shared one tile's main loop."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, UnitAttr, i1, i64
from xdsl.ir import Attribute, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import (
    AttrSizedOperandSegments,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
    var_result_def,
)

from tilec import dtypes
from tilec.dialects.layout import WARP
from tilec.dialects.sm.memory import MBARRIER_BYTES, Allocation, ChannelType, Shared, SharedType, shared_of
from tilec.dialects.sm.threads import BarrierOp
from tilec.dialects.syntax import Op, check
from tilec.dialects.tile.structure import stage_of
from tilec.dialects.types import TileType, dtype_of, layout_of
from tilec.hardware.targets import MOST_THREADS

SUMMED_TYPES = (dtypes.f32, dtypes.f64, dtypes.i32)
PIECE_WORDS = 4  # a thread's registers travel so many at a time


class PartialSums(Op):
    """Gives whether this thread `finishes` the tile and then, if it does, the total of each of `parts`."""

    parts = var_operand_def(TileType)
    outputs = var_result_def()
    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    @staticmethod
    def _types_for(parts: Sequence[SSAValue]) -> list[Attribute]:
        return [i1, *(part.type for part in parts)]

    @property
    def finishes(self) -> SSAValue:
        return self.outputs[0]

    @property
    def totals(self) -> Sequence[SSAValue]:
        return self.outputs[1:]

    @property
    def words(self) -> int:
        """Of each thread, in whole pieces."""
        count = sum(math.prod(layout_of(x).local_shape) * dtype_of(x).bytes // 4 for x in self.parts)
        return -(-count // PIECE_WORDS) * PIECE_WORDS

    @property
    def epilogues(self) -> list[scf.IfOp]:
        return [use.operation for use in self.finishes.uses if isinstance(use.operation, scf.IfOp)]

    def verify_(self) -> None:
        check(
            list(self.result_types) == self._types_for(self.parts), "its results are an i1, then as `parts`"
        )
        check(all(dtype_of(x) in SUMMED_TYPES for x in self.parts), "it adds only f32, f64 and i32")


@irdl_op_definition
class InboxOp(Allocation):
    """Where a cluster's partial sums arrive: `[warp, slot, word, lane]`. It starts the cluster's barrier.

    It may lie `over` rings, which must be drained for good by then.
    """

    name = "sm.inbox"
    over = var_operand_def(ChannelType)
    barriers = opt_prop_def(IntAttr)  # the offset of a `full` and an `invited` mbarrier for each warp

    def __init__(self, warps: int, slots: int, words: int, over: Sequence[SSAValue]) -> None:
        shared = Shared(dtypes.u32, (warps, slots, words, WARP))
        super().__init__(operands=[over], result_types=[SharedType(shared)])

    @property
    def signal_bytes(self) -> int:
        stage = stage_of(self)
        assert stage is not None
        return 2 * MBARRIER_BYTES * stage.warp_count


@irdl_op_definition
class ClusterSumOp(PartialSums):
    """Split-K: adds up `parts` over the cluster's blocks, in a fixed order, once in a launch.

    Its first result is whether this warp finishes its share of the tile; only then are the others totals.
    The first block finishes the shares of as many warps as `inbox` has, the second the next, and so on.
    """

    name = "sm.cluster_sum"
    inbox = opt_operand_def(SharedType)  # from `place-partial-sums`

    def __init__(self, parts: Sequence[SSAValue], inbox: SSAValue | None = None) -> None:
        super().__init__(operands=[inbox, parts], result_types=[self._types_for(parts)])

    def verify_(self) -> None:
        super().verify_()
        stage = stage_of(self)
        check(stage and stage.split_k, "it needs a stage with `split_k`")
        if stage is None or stage.split_k is None or self.inbox is None:
            return
        check(isinstance(self.inbox.owner, InboxOp), "its inbox must come straight from an sm.inbox")
        warps, slots, words, _ = shared_of(self.inbox).shape
        check(words == self.words, f"a thread has {self.words} words, but the inbox takes {words}")
        check(slots < stage.split_k.data, "the inbox has more slots than there are other blocks")
        check(warps * stage.split_k.data >= stage.warp_count, "the inboxes are too few for the warps")
        meets = any(isinstance(op, BarrierOp) for branch in self.epilogues for op in branch.walk())
        check(warps == stage.warp_count or not meets, "warps that finish in different blocks cannot meet")


@irdl_attr_definition
class WorkspaceType(ParametrizedAttribute, TypeAttribute):
    """Words of global memory that an `sm.workspace` has set aside."""

    name = "sm.workspace"


@irdl_op_definition
class WorkspaceOp(Op):
    """On the host: `rows` of so many `words` in the call's workspace. If `zeroed`, a launch clears them."""

    name = "sm.workspace"
    rows = operand_def(i64)
    words = prop_def(IntAttr)
    zeroed = opt_prop_def(UnitAttr)
    result = result_def(WorkspaceType)

    def __init__(self, rows: SSAValue, words: int, zeroed: bool = False) -> None:
        properties = {"words": IntAttr(words), "zeroed": UnitAttr() if zeroed else None}
        super().__init__(operands=[rows], properties=properties, result_types=[WorkspaceType()])

    def verify_(self) -> None:
        words = self.words.data
        check(stage_of(self) is None, "it belongs outside the stages")
        check(words > 0 and words % PIECE_WORDS == 0, f"words={words} is no multiple of {PIECE_WORDS}")
        check(self.zeroed is None or words <= MOST_THREADS, "a block clears a row, with a word to a thread")


@irdl_op_definition
class StreamSumOp(PartialSums):
    """Stream-K: adds up `parts` over the blocks from `first` to `last`, of which this is `block`.

    No block waits. The last to come adds all, from `last` down, and only for it is the first result true.
    The others leave theirs in `workspace`, which has two rows for each block, and count that in `counters`.
    """

    name = "sm.stream_sum"
    block = operand_def(i64)
    first = operand_def(i64)
    last = operand_def(i64)
    sharers = operand_def(i64)  # how many blocks may have a part of any tile; on the host
    workspace = opt_operand_def(WorkspaceType)  # this and the next are from `place-partial-sums`
    counters = opt_operand_def(WorkspaceType)

    def __init__(
        self, parts: Sequence[SSAValue], numbers: Sequence[SSAValue], memory: Sequence[SSAValue] = ()
    ) -> None:
        operands = [*numbers, *(memory or (None, None)), parts]
        super().__init__(operands=operands, result_types=[self._types_for(parts)])

    def verify_(self) -> None:
        super().verify_()
        stage = stage_of(self)
        check(stage and stage.stream_k, "it needs a stage with `stream_k`")
        check((self.workspace is None) == (self.counters is None), "`workspace` and `counters` go together")
        if stage is None or self.workspace is None or self.counters is None:
            return
        rows, counters, words = (
            self.workspace.owner,
            self.counters.owner,
            self.words * stage.warp_count * WARP,
        )
        check(isinstance(counters, WorkspaceOp) and counters.zeroed, "its counters must be `zeroed`")
        check(isinstance(rows, WorkspaceOp) and rows.words.data == words, f"a row needs {words} words")
