"""Turns a branch that gives a tile too large to hold into a `select`, which a sweep can recompute.

    %v = scf.if %c {                           %s = scf.if %c { … scf.yield %sum } else { scf.yield %zero }
      %x = tile.load …                 ─►      %x = tile.load … mask(%c)
      … scf.yield div(%x, %sum)                %v = tile.map select(%c, div(%x, %s), %other)
    } else { scf.yield %other }

Only the work on large tiles leaves the branch. What it takes from the rest becomes the branch's results.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import defined_inside, terminator_of
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, extents_of, is_tile
from tilec.passes.rewriting import replace
from tilec.passes.tile.stream_long_axes.capacity import Capacity
from tilec.passes.tile.stream_long_axes.reloads import Conflicts
from tilec.passes.tile.stream_long_axes.tracing import RECOMPUTABLE


def select_large_result(branch: scf.IfOp, capacity: Capacity, conflicts: Conflicts) -> bool:
    """Rewrites one result, and says whether there was one that could be rewritten."""
    for result in filter(capacity.is_too_large, branch.results):
        sides = [terminator_of(region.block).operands[result.index] for region in branch.regions]
        leaving = _large_work(branch, sides, capacity)
        if all(_can_leave(op, conflicts) for op in leaving):
            builder = Builder.after(branch)
            copies = _copy_out(branch, sorted(leaving, key=conflicts.time.__getitem__), builder)
            chosen = builder.map("select", branch.cond, *(copies.get(side, side) for side in sides))
            result.replace_all_uses_with(chosen)
            _export(branch)
            return True
    return False


def _large_work(branch: scf.IfOp, values: Sequence[SSAValue], capacity: Capacity) -> set[Operation]:
    work, waiting = set(), list(values)
    while waiting:
        value = waiting.pop()
        if capacity.is_too_large(value) and defined_inside(value, branch) and value.owner not in work:
            assert isinstance(value.owner, Operation)
            work.add(value.owner)
            waiting += value.owner.operands
    return work


def _can_leave(op: Operation, conflicts: Conflicts) -> bool:
    assert op.parent is not None
    later = (write for write in conflicts.of(op) if conflicts.time[write] > conflicts.time[op])
    return isinstance(op, RECOMPUTABLE) and not any(map(op.parent.is_ancestor, later))


def _copy_out(branch: scf.IfOp, ops: Sequence[Operation], builder: Builder) -> dict[SSAValue, SSAValue]:
    """The loads are masked, so that the side that is not taken reads nothing."""
    copies: dict[SSAValue, SSAValue] = {}
    for op in ops:
        copy = op.clone(copies)
        if isinstance(copy, tile.LoadOp) and not is_tile(copy.base):
            taken = branch.cond if op.parent is branch.true_region.block else builder.map("not", branch.cond)
            mask = taken if copy.mask is None else builder.map("and", taken, copy.mask)
            copy.update(mask, copy.lengths)
        builder.add(copy)
    return copies


def _export(branch: scf.IfOp) -> None:
    """Makes results of the values inside the branch that operations below it now use."""
    inner = [result for region in branch.regions for op in region.block.ops for result in op.results]
    uses = [(x, use.operation) for x in inner for use in x.uses if not branch.is_ancestor(use.operation)]
    wanted = list(dict.fromkeys(value for value, _ in uses))
    for region in branch.regions:
        end = terminator_of(region.block)
        own = [
            x if region.is_ancestor(x.owner) else Builder.before(end).constant(0, dtype_of(x), extents_of(x))
            for x in wanted
        ]
        end.operands = [*end.operands, *own]
    types = [value.type for value in (*branch.results, *wanted)]
    then, otherwise = [branch.detach_region(region) for region in branch.regions]
    wider = Builder.before(branch).add(scf.IfOp(branch.cond, types, then, otherwise))
    exported: dict[SSAValue, SSAValue] = dict(zip(wanted, wider.results[len(branch.results) :]))
    replace(branch, wider.results[: len(branch.results)])
    for _, op in uses:
        op.operands = [exported.get(operand, operand) for operand in op.operands]
