"""If-converts the part of a branch that gives a tile too large to hold, so that a sweep can recompute it.

    %v = scf.if %c {                           %s = scf.if %c { … scf.yield %sum } else { scf.yield %zero }
      %x = tile.load …                 ─►      %x = tile.load … mask(%c)
      … scf.yield div(%x, %sum)                %v = tile.map select(%c, div(%x, %s), %other)
    } else { scf.yield %other }

Only the work on large tiles leaves the branch. What it takes from the rest becomes the branch's results.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import defined_inside, defining_op, terminator_of
from tilec.analysis.slices import is_recomputable, operand_slice
from tilec.cost.capacity import Capacity
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, extents_of, is_tile
from tilec.passes.rewriting import replace
from tilec.passes.tile.stream_long_axes.reloads import Conflicts
from tilec.transforms.if_conversion import if_convert, yielded_for


def select_large_result(branch: scf.IfOp, capacity: Capacity, conflicts: Conflicts) -> bool:
    """Rewrites one result, and says whether there was one that could be rewritten."""

    def is_large(value: SSAValue) -> bool:
        return capacity.is_too_large(value) and defined_inside(value, branch)

    for result in filter(capacity.is_too_large, branch.results):
        leaving = {defining_op(x) for x in operand_slice(yielded_for(result), is_large) if is_large(x)}
        if all(_can_leave(op, conflicts) for op in leaving):
            # The side that is not taken reads nothing.
            loads = {op for op in leaving if isinstance(op, tile.LoadOp) and not is_tile(op.base)}
            result.replace_all_uses_with(*if_convert(branch, leaving, loads, [result]))
            _export(branch)
            return True
    return False


def _can_leave(op: Operation, conflicts: Conflicts) -> bool:
    assert op.parent is not None
    later = (write for write in conflicts.of(op) if conflicts.time[write] > conflicts.time[op])
    return is_recomputable(op) and not any(map(op.parent.is_ancestor, later))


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
