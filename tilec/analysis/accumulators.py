"""Which of a loop's variables are running totals, so that its trips may be dealt out and added up later."""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue, Use

from tilec.analysis.dataflow import has_effect, terminator_of
from tilec.dialects import tile

# For each kind of map, the reduction that it continues when the total is one of these operands.
_UPDATES = {
    "add": ("add", (0, 1)),
    "sub": ("add", (0,)),
    "fma": ("add", (2,)),
    "min": ("min", (0, 1)),
    "max": ("max", (0, 1)),
}


def reduction_of(carried: SSAValue, loop: scf.ForOp, nested: bool = False) -> str | None:
    """Each running total has one use, the next update, so no term can depend on a total.

    With `nested`, an inner loop that carries the total on may be an update.
    """
    end, kinds, total = terminator_of(loop.body.block), set(), carried
    while (use := total.get_unique_use()) is not None:
        if (user := use.operation) is end:
            returns_home = loop.body.block.args[1 + use.index] is carried
            return kinds.pop() if returns_home and len(kinds) == 1 else None
        if nested and isinstance(user, scf.ForOp) and use.index >= 3:
            kind, total = (
                reduction_of(user.body.block.args[use.index - 2], user, nested),
                user.res[use.index - 3],
            )
        elif kind := _update_by(use):
            total = user.results[0]
        if user.parent is not end.parent or kind is None:
            return None
        kinds.add(kind)
    return None


def _update_by(use: Use) -> str | None:
    op = use.operation
    if isinstance(op, tile.DotOp):
        return "add" if op.addend is op.operands[use.index] else None
    if isinstance(op, tile.MapOp) and op.kind.data in _UPDATES:
        kind, places = _UPDATES[op.kind.data]
        return kind if use.index in places else None
    return None


def effects_up_to(loop: scf.ForOp, stage: tile.StageOp) -> list[Operation]:
    """Before the loop or within it: each block that has a share of the loop would repeat them."""
    ops: list[Operation] = list(stage.walk())
    last = ops.index(terminator_of(loop.body.block))
    return [op for op in ops[:last] if has_effect(op) and not isinstance(op, tile.RangeOp)]
