"""The dependences among stages: whether some can become neighbours, and the moves that make them so."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from xdsl.ir import Operation

from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.passes.rewriting import move
from tilec.passes.tile.fuse_stages.context import FusionContext
from tilec.passes.tile.fuse_stages.nests import Refusal

_PRINTED = "printed text"  # stands for a tensor that every `print` writes, which keeps them in order


class Footprint:
    """The tensors that some operations of the kernel's own body read and write."""

    def __init__(self) -> None:
        self.read: set[Hashable] = set()
        self.written: set[Hashable] = set()

    @staticmethod
    def of(op: Operation, ctx: FusionContext) -> Footprint:
        found = Footprint()
        if isinstance(op, tile.StageOp):
            nest = ctx.nest(op)
            found.read, found.written = {*nest.read}, {*nest.written}
            found.written.update(_PRINTED for inner in nest.ops if isinstance(inner, tile.PrintOp))
            return found
        for inner in (inner for region in op.regions for inner in region.ops):
            found.add(Footprint.of(inner, ctx))
        return found

    def add(self, other: Footprint) -> None:
        self.read |= other.read
        self.written |= other.written

    def conflicts_with(self, other: Footprint) -> bool:
        return bool(self.written & (other.read | other.written) or self.read & other.written)


def ops_between(first: Operation, last: Operation) -> list[Operation]:
    if first.parent is not last.parent:
        raise Refusal("the two stages are in different branches or loops")
    ops, op = [], first.next_op
    while op is not None and op is not last:
        ops.append(op)
        op = op.next_op
    return ops


def followers(group: Sequence[tile.StageOp], ctx: FusionContext) -> list[Operation]:
    """What stands among the stages, which are in order, and must come after them once they are one."""
    ops = [group[0], *ops_between(group[0], group[-1]), group[-1]]
    if not all(stage in ops for stage in group):
        raise Refusal("the stages are in different branches or loops")
    passed, behind = Footprint(), Footprint()  # of the group so far, and of what has to follow it
    following: list[Operation] = []
    for op in ops:
        own = Footprint.of(op, ctx)
        waits = own.conflicts_with(behind) or any(_uses_a_result(op, other) for other in following)
        if op in group:
            if waits:
                raise Refusal("another stage must run between the two")
            if _PRINTED in own.written & passed.written:
                raise Refusal("both stages print, and their lines would mix")
            passed.add(own)
        elif waits or own.conflicts_with(passed):
            behind.add(own)
            following.append(op)
    return following


def substitute(
    group: Sequence[tile.StageOp], following: Sequence[Operation], fused: tile.StageOp, ctx: FusionContext
) -> None:
    Builder.after(group[-1]).add(fused)
    for op in reversed(following):
        move(op, Builder.after(fused))
    for stage in group:
        ctx.discard(stage)
    ctx.stages = _stages_in(ctx.kernel)


def _stages_in(op: Operation) -> list[tile.StageOp]:
    """Unlike `tile.stages_in`, it does not look inside them."""
    if isinstance(op, tile.StageOp):
        return [op]
    return [stage for region in op.regions for inner in region.ops for stage in _stages_in(inner)]


def _uses_a_result(user: Operation, maker: Operation) -> bool:
    return any(user.is_ancestor(use.operation) for result in maker.results for use in result.uses)
